"""HTTP to an upstream, as the bytes on a socket: framing, reuse, TLS, and servers that break the rules."""

import asyncio
import datetime
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
import uvloop
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kvgate.gateway.backends.upstream import connections
from kvgate.gateway.backends.upstream.client import Address, UpstreamClient
from kvgate.gateway.backends.upstream.connections import MAX_REPLY_HEAD_BYTES, ConnectionPool
from kvgate.gateway.backends.upstream.dialects import DIALECTS
from kvgate.gateway.backends.upstream.errors import UpstreamError
from kvgate.policies.contract.model import UpstreamKind
from support.gate import PATIENCE_S

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n"
CLOSE = None


@asynccontextmanager
async def scripted(*replies, tls=None, name=None):
    """Each reply is a list of writes. Yields a client, and each connection's request heads."""
    replies, heads = list(replies), []

    async def serve(reader, writer):
        heads.append(own := [])
        with suppress(asyncio.IncompleteReadError, OSError):
            while not writer.is_closing():
                own.append(await reader.readuntil(b"\r\n\r\n"))
                for piece in replies.pop(0):
                    writer.close() if piece is CLOSE else writer.write(piece)
                    await asyncio.sleep(0.001)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server, ConnectionPool() as pool:
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        yield UpstreamClient(pool, Address(url, name), "m", DIALECTS[UpstreamKind.VLLM], None), heads


def pages(*replies, count=None, **options):
    """The pages or the errors, and how many requests each connection had."""

    async def run():
        results = []
        async with scripted(*replies, **options) as (client, heads):
            for _ in range(count or len(replies)):
                try:
                    results.append(await client.get("models", PATIENCE_S))
                except UpstreamError as error:
                    results.append(error.in_full)
        return results, list(map(len, heads))

    return uvloop.run(run())


@pytest.mark.parametrize(
    "reply",
    [HELLO, CHUNKED + b"0\r\n\r\n", CHUNKED + b"0\r\nA: b\r\n\r\n", b"HTTP/1.1 103 Early Hints\r\n\r\n" + HELLO],
    ids=["length", "chunks", "trailer", "hints"],
)
def test_a_reply_reads_the_same_whole_and_byte_by_byte_and_leaves_its_connection_for_the_next(reply):
    assert pages([reply], [bytes([byte]) for byte in reply], [reply]) == ([b"hello"] * 3, [3])


def test_a_reply_with_no_length_ends_with_its_connection():
    assert pages([OK + b"\r\nhel", b"lo", CLOSE], [HELLO]) == ([b"hello"] * 2, [1, 1])


def test_lines_may_end_without_a_carriage_return():
    assert pages([HELLO.replace(b"\r", b"")])[0] == [b"hello"]


@pytest.mark.parametrize(
    ("writes", "cause"),
    [
        ([CLOSE], "it closed before it answered"),
        ([HELLO[:-1], CLOSE], "it closed in the middle of its reply"),
        ([CHUNKED, CLOSE], "it closed in the middle of its reply"),
        ([b"SSH-2.0\r\n"], "it sent what is not an HTTP reply"),
        ([CHUNKED + b"zz\r\n"], "it sent what is not an HTTP reply"),
        ([OK + b"A: " + b"b" * MAX_REPLY_HEAD_BYTES], f"it sent over {MAX_REPLY_HEAD_BYTES} bytes of headers"),
    ],
    ids=["silent", "short", "unended", "not http", "bad chunk", "endless head"],
)
def test_a_broken_reply_is_an_error_and_the_next_request_has_a_new_connection(writes, cause):
    assert pages(writes, [HELLO]) == ([f"its connection broke: {cause}", b"hello"], [1, 1])


def test_a_line_break_on_an_idle_connection_does_not_stall_the_next_request():
    async def run():
        async with scripted([HELLO, b"\r\n"], [HELLO]) as (client, heads):
            first = await client.get("models", PATIENCE_S)
            await asyncio.sleep(0.05)
            return first == await client.get("models", PATIENCE_S), list(map(len, heads))

    assert uvloop.run(run()) == (True, [2])


def test_a_folded_header_is_read_past():
    assert pages([OK + b"X-A: a\r\n b\r\nContent-Length: 5\r\n\r\nhello"]) == pages([HELLO])


def test_a_reply_that_nobody_asked_for_is_not_given_to_the_next_request():
    assert pages([HELLO + HELLO.replace(b"hello", b"stale")], [HELLO]) == ([b"hello"] * 2, [1, 1])


def test_a_connection_that_the_server_will_close_is_not_used_again():
    assert pages([HELLO.replace(OK, OK + b"Connection: close\r\n")], [HELLO])[1] == [1, 1]


def test_a_page_is_asked_for_again_if_a_kept_connection_closes_under_it():
    assert pages([HELLO], [CLOSE], [HELLO], count=2) == ([b"hello"] * 2, [2, 1])


def test_a_post_is_never_sent_twice():
    async def run():
        async with scripted([HELLO], [CLOSE], [HELLO]) as (client, heads):
            await client.get("models", PATIENCE_S)
            with pytest.raises(UpstreamError, match="its connection broke"):
                await client.post("embeddings", b"", {}, print, list)
            assert list(map(len, heads)) == [2]

    uvloop.run(run())


def test_tls_takes_only_a_trusted_certificate_for_the_servers_name(tmp_path, monkeypatch, request):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=model.test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("model.test")]), critical=False)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := tmp_path / "server.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(path)

    assert "TLS failed" in pages([HELLO], tls=tls, name="model.test")[0][0]
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    connections._tls_context.cache_clear()
    request.addfinalizer(connections._tls_context.cache_clear)
    assert pages([HELLO], [CHUNKED, b"0\r\n\r\n"], tls=tls, name="model.test") == ([b"hello"] * 2, [2])
    assert pages([OK + b"\r\nhello", CLOSE], tls=tls, name="model.test")[0] == [b"hello"]
    assert "TLS failed" in pages([HELLO], tls=tls, name="other.test")[0][0]
