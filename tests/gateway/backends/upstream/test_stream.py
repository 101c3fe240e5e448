"""Reading an upstream's event stream and its errors."""

import json

import pytest

from kvgate.engine.text.tools import whole_calls
from kvgate.gateway.backends.upstream.errors import MAX_PAUSE_S, FailureKind, UpstreamError, error_of_reply
from kvgate.gateway.backends.upstream.extra_fields import MAX_EXTRA_BYTES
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


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_a_stream_cut_at_any_byte_gives_the_same_text_and_usage(line_end):
    stream = STREAM.replace(b'"usage": {', b'\ndata: "usage": {').replace(b"\n", line_end)
    cuts = [[stream[:at], stream[at:]] for at in range(len(stream))] + [[bytes([byte]) for byte in stream]]
    for pieces in cuts:
        answer = read(*pieces)
        found = answer.take()[0], answer.prompt_tokens, answer.tokens, answer.cached_tokens, answer.finish_reason
        assert (*found, answer.is_over) == ("日本🙂\u2028é", 7, 5, 3, "stop", True)


def delta(**fields):
    return event({"choices": [{"delta": fields}]})


def call(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def read_whole(stream, **options):
    """Byte by byte too, which must make no difference."""
    results = []
    for pieces in ([stream], [bytes([byte]) for byte in stream]):
        parser = StreamParser(options.get("max_tokens", 100), tool_names=("get_time", "get_date"))
        for piece in pieces:
            parser.feed(piece)
        parser.end()
        calls = [tuple(each["function"].values()) for each in whole_calls(parser.take_calls())]
        results.append((*parser.take()[:2], calls, parser.finish_reason, parser.is_over))
    assert results[0] == results[1]
    assert results[0][-1]
    return results[0][:-1]


A, B, STOP = chunk("a"), chunk("b", "stop"), chunk("", "stop")
WHOLE = {"choices": [{"message": {"role": "assistant", "content": "ab"}, "finish_reason": "stop"}]}
DEPARTURES = {
    "no finish_reason": A + chunk("b") + DONE,
    "an empty finish_reason": chunk("a", "") + chunk("b", "null") + DONE,
    "no [DONE]": A + B,
    "only the usage to end it": A + chunk("b") + usage(1, 2),
    "a cut in the usage": A + B + usage(1, 2)[:20],
    "a BOM": b"\xef\xbb\xbf" + A + B,
    "no blank lines": (A + B + DONE).replace(b"\n\n", b"\n"),
    "no line end after the last": (A + B).rstrip(),
    "no space after the colon": (A + B + DONE).replace(b"data: ", b"data:"),
    "named events": b"event: chunk\nid: 1\nretry: 5\n" + A + b"event: message\n" + B,
    "pings": A + b'event: ping\ndata: 12:00 UTC\n\ndata: {"type": "ping"}\n\ndata: ping\n\ndata:\n\n' + B,
    "nulls": A + b"data: null\n\n" + event({"choices": None}) + event({"choices": [{"delta": None}]}) + B,
    "parts": delta(content=[{"type": "text", "text": "a"}, "b"]) + STOP,
    "a message for a delta": ROLE + event(WHOLE),
    "a message after the deltas": A + chunk("b") + event(WHOLE),
    "plain JSON": json.dumps(WHOLE).encode(),
    "plain JSON on many lines": b"\n \n" + json.dumps(WHOLE, indent=1).encode() + b"\n",
    "plain JSON without a finish_reason": b'{"choices": [{"text": "ab"}]}',
    "lines of JSON": (A + B).replace(b"data: ", b""),
}


@pytest.mark.parametrize("name", DEPARTURES)
def test_a_small_departure_from_the_format_changes_nothing(name):
    assert read_whole(DEPARTURES[name]) == ("ab", "", [], "stop")


@pytest.mark.parametrize(
    ("stated", "meant"),
    [
        *((stated, "stop") for stated in ("STOP", "eos", "end_turn", "tool_use", "function_call", "COMPLETE")),
        *((stated, "length") for stated in ("MAX_TOKENS", "model_length", "max_output_tokens")),
        *((stated, "content_filter") for stated in ("SAFETY", "refusal")),
    ],
)
def test_another_apis_finish_reason_becomes_the_nearest_one_and_is_kept_beside_it(stated, meant):
    parser = read(chunk("a", stated), DONE)
    assert (parser.finish_reason, parser.extras.take().choice) == (meant, {"native_finish_reason": stated})


def test_a_reply_that_ends_at_its_limit_is_cut_there_whatever_the_server_says_next():
    assert read_whole(A + A + DONE, max_tokens=2)[-1] == read_whole(chunk("a", "length") + STOP)[-1] == "length"


def test_thinking_in_a_list_of_parts_is_reasoning():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    assert read_whole(delta(content=[thought]) + B)[:2] == ("b", "Hm")


TIME, DATE = ("get_time", '{"a": 1}'), ("get_date", "{}")
CALLS = {
    "arguments as an object": (call("get_time", {"a": 1}, index=0), [TIME]),
    "a late name": (call(id="x", index=0) + call(None, '{"a"', index=0) + call("get_time", ": 1}", index=0), [TIME]),
    "a name in pieces": (call("get_", "", index=0) + call("time", index=0) + call(None, TIME[1], index=0), [TIME]),
    "a repeated name": (call("get_time", '{"a": ', index=0) + call("get_time", "1}", index=0), [TIME]),
    "a new id for each piece": (call("get_time", '{"a"', index=0, id="x") + call("", ": 1}", index=0, id="y"), [TIME]),
    "one index and no ids": (call(*TIME, index=0) * 2 + call(*DATE, index=0), [TIME, TIME, DATE]),
    "one id for all": (call(*TIME, index=0, id="x") + call(*DATE, index=1, id="x"), [TIME, DATE]),
    "ids and no index": (call("get_time", id="x") + call(*DATE, id="y") + call(None, TIME[1], id="x"), [TIME, DATE]),
    "an unknown tool with no arguments": (call("other", index=0), [("other", "")]),
    "the older field": (delta(function_call={"name": "get_date"}) + delta(function_call={"arguments": "{}"}), [DATE]),
}


@pytest.mark.parametrize("name", CALLS)
def test_tool_calls_come_out_whole_however_they_are_cut_up(name):
    stream, calls = CALLS[name]
    assert read_whole(stream + DONE) == read_whole(stream + STOP) == ("", "", calls, "tool_calls")


@pytest.mark.parametrize(
    "stream",
    [
        b"",
        A,
        A + B[:-10],
        usage(1, 1) + A,
        json.dumps(WHOLE).encode()[:-5],
        b'{"detail": "Try later."}',
        b"<html>Bad gateway</html>",
        call("get_time", '{"a": {}', index=0) + DONE,
        call(None, "{}", index=0) + STOP,
        A + chunk("", "insufficient_system_resource") + DONE,
        A + b"event: error\ndata: Overloaded\n\n" + DONE,
        A + b'event: error\ndata: {"message": "Overloaded"}\n\n' + DONE,
        A + b'{"error": "Overloaded"}\n' + DONE,
    ],
    ids=lambda stream: repr(stream[-40:]),
)
def test_a_reply_that_was_cut_off_is_still_the_servers_failure(stream):
    with pytest.raises(UpstreamError) as caught:
        read(stream).end()
    assert caught.value.fault is FailureKind.BROKEN


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (delta(audio={"data": "a" * (MAX_EXTRA_BYTES // 4)}) * 5, "bytes of extra fields"),
        (delta(deep=json.loads("[" * 40 + "]" * 40)), "nested more than 32 deep"),
    ],
    ids=["size", "depth"],
)
def test_extra_fields_have_limits(stream, cause):
    with pytest.raises(UpstreamError, match=cause):
        read(stream)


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
