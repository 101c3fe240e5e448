"""Connections and heads are bounded. A reply's head waits for its body, and must never be left behind."""

import json
import re
import socket
import time
from http.client import parse_headers
from math import inf
from urllib.parse import urlsplit

import pytest

from kvgate.gateway.http.connection import MAX_HEAD_BYTES, MAX_HEADERS, MAX_PIPELINED
from support.gate import PATIENCE_S, until
from support.server import reply_to, serving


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


BODY = b'{"prompt": "Hello", "max_tokens": 4, "temperature": 0}'
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"  # as Java sends it
FRAMED_BODIES = (
    b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY),
    b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY),
)


@pytest.mark.parametrize("body", FRAMED_BODIES, ids=["length", "chunked"])
def test_an_offer_to_upgrade_is_ignored_and_the_body_is_read(server, body, caplog):
    post = b"POST /v1/completions HTTP/1.1\r\n" + OFFER
    with connect(server) as peer, peer.makefile("rb") as replies:
        peer.sendall(b"GET /ready HTTP/1.1\r\n%b\r\n" % OFFER + post + body + post + b"Connection: close\r\n" + body)
        answered = replies.read().decode()
    assert re.findall(r"HTTP/1.1 (\d+)", answered) == ["200"] * 3
    assert answered.count(reply_to("Hello", 4)) == 2
    assert not caplog.records


@pytest.mark.parametrize("body", FRAMED_BODIES, ids=["length", "chunked"])
def test_a_body_may_come_some_time_after_an_offer_to_upgrade(server, body):
    framing, blank, content = body.partition(b"\r\n\r\n")
    with connect(server) as peer, peer.makefile("rb") as replies:
        peer.sendall(b"POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\n" + OFFER + framing + blank)
        assert replies.readline() + replies.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        peer.sendall(content)
        assert replies.readline().startswith(b"HTTP/1.1 200")


def exchange(server, sent):
    with connect(server) as peer, peer.makefile("rb") as replies:
        peer.sendall(sent)
        return replies.read1()


def test_a_head_is_held_to_its_limits_even_if_it_comes_whole(server):
    start = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
    assert exchange(server, start + b"a: b\r\n" * (MAX_HEADERS - 1) + b"\r\n").startswith(b"HTTP/1.1 200")
    assert exchange(server, start + b"a: b\r\n" * MAX_HEADERS + b"\r\n").endswith(b"over 256 headers.")
    assert exchange(server, start + b"a: " + b"b" * MAX_HEAD_BYTES + b"\r\n\r\n").endswith(b"limit of 65536 bytes.")


def test_a_request_is_cancelled_with_its_connection_though_others_were_sent_behind_it(server):
    server.gate.shut()
    with connect(server) as peer, peer.makefile("rb") as replies:
        peer.sendall(b'POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 15\r\n\r\n{"prompt": "a"}')
        server.gate.wait_for_a_step()
        peer.sendall(b"GET /health HTTP/1.1\r\n\r\n" * MAX_PIPELINED)
        assert replies.read().endswith(b"without reading a reply.")
    server.wait_for_requests(0)


def test_a_connection_past_the_limit_gets_a_503_until_another_closes(tmp_path, monkeypatch):
    with serving(tmp_path) as server, monkeypatch.context() as patch:
        patch.setattr("kvgate.gateway.http.connection.MAX_CONNECTIONS", 2)  # the server's own client has one
        with connect(server), connect(server) as refused, refused.makefile("rb") as reply:
            assert reply.read().startswith(b"HTTP/1.1 503")
            assert server.complete().status_code == 200
        until(lambda: exchange(server, b"GET /health HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 200"))


COMPLETION = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n%b" + FRAMED_BODIES[0]


def read_reply(replies):
    status, headers = replies.readline(), parse_headers(replies)
    return status, headers, replies.read(int(headers["content-length"]))


def test_a_whole_reply_has_the_same_head_whether_or_not_it_ends_its_connection(server):
    with connect(server) as peer, peer.makefile("rb") as replies:
        peer.sendall(COMPLETION % b"" + COMPLETION % b"Connection: close\r\n")
        (status, kept, body), (last_status, last, _) = read_reply(replies), read_reply(replies)
        assert replies.read() == b""
    assert (status, [*kept.keys(), "connection"]) == (last_status, last.keys())
    assert json.loads(body)["choices"][0]["text"] == reply_to("Hello", 4)


def test_a_connection_is_closed_once_it_is_idle_but_not_while_a_request_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("kvgate.gateway.http.server._KEEP_ALIVE_S", 0.5)
    with serving(tmp_path) as server, connect(server) as peer, peer.makefile("rb") as replies:
        peer.sendall(COMPLETION % b"")
        read_reply(replies)
        server.gate.shut()
        peer.sendall(COMPLETION % b"")
        time.sleep(0.75)
        server.gate.open()
        assert read_reply(replies)[0].startswith(b"HTTP/1.1 200")
        assert replies.read() == b""


@pytest.mark.parametrize(
    "fields",
    [{}, {"task_type": "nowhere"}, {"prompt": "long " * 600}, {"prompt": [10**9]}, {"logit_bias": {"999999": 1}}],
)
def test_a_request_gets_the_same_answer_in_a_burst_as_alone(server, monkeypatch, fields):
    answers = []
    for together_s in (0, inf):
        monkeypatch.setattr("kvgate.gateway.burst._TOGETHER_S", together_s)
        for _ in range(2):
            reply = server.http.post("/v1/completions", json=json.loads(BODY) | fields)
        answers.append((reply.status_code, reply.json().get("choices"), reply.json().get("error")))
    assert answers[0] == answers[1]
