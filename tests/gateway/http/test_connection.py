"""A reply's head waits for its body, and must never be left behind."""

import socket
from urllib.parse import urlsplit

from support.gate import PATIENCE_S


def connect(server):
    url = urlsplit(server.url)
    return socket.create_connection((url.hostname, url.port), PATIENCE_S)


def test_pipelined_replies_come_in_order_with_or_without_a_body(server):
    with connect(server) as connection:
        connection.sendall(
            b"HEAD /health HTTP/1.1\r\nHost: a\r\n\r\n"
            b"GET /nowhere HTTP/1.1\r\nHost: a\r\n\r\n"
            b"GET /ready HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
        )
        replies = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [(reply[:3], reply[-1:]) for reply in replies] == [(b"200", b"\n"), (b"404", b"}"), (b"200", b"}")]


def test_a_caller_who_waits_for_leave_to_send_the_body_gets_it(server):
    with connect(server) as connection, connection.makefile("rb") as replies:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        assert replies.readline() + replies.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"{}")
        assert replies.readline().startswith(b"HTTP/1.1 400")
