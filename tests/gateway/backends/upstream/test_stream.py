"""Reading an upstream's event stream and its errors."""

import pytest

from kvgate.gateway.backends.upstream.errors import MAX_PAUSE_S, FailureKind, UpstreamError, error_of_reply
from kvgate.gateway.backends.upstream.stream import MAX_EVENT_BYTES, StreamParser
from support.upstream import DONE, chunk, event, usage

ROLE = event({"choices": [{"delta": {"role": "assistant", "content": ""}}], "usage": None})
USAGE = usage(7, 5, prompt_tokens_details={"cached_tokens": 3})
STREAM = b"".join([b": ping\n\n", ROLE, chunk("日本"), chunk("🙂\u2028"), chunk("é", "stop"), USAGE, DONE])


def read(*pieces, max_tokens=100):
    answer = StreamParser(max_tokens)
    for piece in pieces:
        answer.feed(piece)
    return answer


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_stream_cut_at_any_byte_gives_the_same_text_and_usage(line_end):
    stream = STREAM.replace(b"\n", line_end)
    cuts = [[stream[:at], stream[at:]] for at in range(len(stream))] + [[bytes([byte]) for byte in stream]]
    for pieces in cuts:
        answer = read(*pieces)
        found = answer.take()[0], answer.prompt_tokens, answer.tokens, answer.cached_tokens, answer.finish_reason
        assert (*found, answer.is_over) == ("日本🙂\u2028é", 7, 5, 3, "stop", True)


def test_bytes_that_are_not_utf8_become_the_replacement_character():
    assert read(chunk("a#b").replace(b"#", b"\xff")).take()[0] == "a\ufffdb"


def test_a_chunk_with_only_the_role_is_no_token():
    assert read(ROLE).tokens == 0


def test_only_what_the_server_has_not_counted_is_counted_here():
    assert read(chunk("ab"), usage(1, 9), chunk("cde")).recount(len) == 12


def test_a_server_that_ignores_max_tokens_is_cut_off_at_it():
    answer = read(*[chunk("a")] * 9, max_tokens=3)
    assert (answer.take()[0], answer.finish_reason, answer.is_over) == ("aaa", "length", True)


@pytest.mark.parametrize(
    "stream",
    [
        ROLE + DONE,
        chunk("a", "abort"),
        (chunk("a" * 1000) + usage(1, 1)) * 100,
        b"data: {broken\n\n",
        b"data: [1]\n\n",
        b"data: " + b"[" * 100_000 + b"\n\n",
        event({"choices": [{"text": 5}]}),
        event({"choices": "abc"}),
        event({"error": {"message": "out of memory"}}),
        b'error: {"code": 500, "message": "older llama.cpp"}\n\n',
        b"data: " + b"a" * MAX_EVENT_BYTES + b"a",
    ],
    ids=lambda stream: repr(stream[:40]),
)
def test_a_stream_that_is_not_a_whole_reply_is_the_servers_failure(stream):
    with pytest.raises(UpstreamError) as caught:
        read(stream)
    assert caught.value.fault is FailureKind.BROKEN


@pytest.mark.parametrize(
    "body",
    [b'{"error": {"message": "too long", "code": 400}}', b'{"object": "error", "message": "too long"}', b"too long"],
)
def test_each_kinds_error_body_gives_its_message(body):
    assert error_of_reply(400, body, {}).detail == "too long"


@pytest.mark.parametrize(
    ("headers", "pause_s"),
    [
        ({"retry-after": "2", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "2"}, 2),
        ({"retry-after": "inf"}, MAX_PAUSE_S),
        ({"retry-after": "Fri, 31 Dec 9999 23:59:59 GMT"}, MAX_PAUSE_S),
        ({"retry-after": "nan", "retry-after-ms": "-1"}, 0.5),
        ({}, 0.5),
    ],
)
def test_a_busy_server_gets_the_pause_that_it_asks_for_within_reason(headers, pause_s):
    assert error_of_reply(429, b"", headers).pause_s == pause_s


@pytest.mark.parametrize(
    ("reason", "fault"),
    [
        ("queue_timeout", FailureKind.BUSY),
        ("exceeds_model_context", FailureKind.REQUEST),
        ("backend_unavailable", FailureKind.BROKEN),
    ],
)
def test_another_kvgates_refusal_after_a_long_wait_counts_as_its_status_would(reason, fault):
    with pytest.raises(UpstreamError) as raised:
        read(b": keep-alive\n\n" + event({"error": {"message": "No.", "code": reason, "reason": reason}}))
    assert raised.value.fault is fault


def test_half_of_a_surrogate_pair_becomes_the_replacement_character_and_a_whole_one_stays():
    assert read(chunk("#").replace(b"#", rb"\uD83D \ud83d\ude42 \\ud83d")).take()[0] == "\ufffd 🙂 \\ud83d"
