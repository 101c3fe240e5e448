"""Whatever an upstream says, its caller gets a sound reply or a clear error, and the next caller is served."""

import io
import json
from contextlib import redirect_stdout

import pytest
from aiohttp import web
from hypothesis import example, given
from hypothesis import strategies as st

from kvgate.cli import main
from support.damage import damaged, examples, written
from support.gate import until
from support.server import serving, user
from support.soundness import assert_answered, no_error_logged, objects_of, strict_json
from support.tokenizer import write_tokenizer
from support.tools import CLOCK
from support.upstream import DONE, backend, upstreams, vllm_metrics

MAX_TOKENS = 5
USAGE = {"prompt_tokens": 20, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 16}}
TOKEN = {"token": "a", "logprob": -0.5, "bytes": [97]}
CALL = {"index": 0, "id": "c", "function": {"name": "clock", "arguments": "{"}}
OLD_SCORES = {"tokens": ["Hi", "a"], "token_logprobs": [None, -1], "top_logprobs": [None, {"a": -1}]}
DETAIL = {"type": "reasoning.text", "index": 0, "text": "Hm"}
LABELS = {"system_fingerprint": "fp", "service_tier": "default"}
ERROR = {"error": {"message": "The maximum context length is 8.", "code": 400}}


def choice(**fields):
    return {"choices": [fields]}


def last(**fields):
    return choice(**fields, finish_reason="stop")


CHAT = {"messages": user("Hi")}
EXCHANGES = {
    "text": ({"prompt": "Hi"}, [choice(text="a") | {"usage": USAGE}, last(), {"usage": USAGE}]),
    "scores": (
        CHAT | {"logprobs": True, "top_logprobs": 1},
        [
            choice(
                delta={"content": "a"}, logprobs={"content": [TOKEN | {"top_logprobs": [TOKEN]}]}, finish_reason="stop"
            )
        ],
    ),
    "echo": (
        {"prompt": "Hi", "echo": True, "logprobs": 1},
        [last(text="Hia", logprobs=OLD_SCORES)],
    ),
    "calls": (
        CHAT | {"tools": [CLOCK], "tool_choice": "required"},
        [
            choice(delta={"reasoning_content": "Hm.", "tool_calls": [CALL]}),
            choice(delta={"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]}, finish_reason="tool_calls"),
        ],
    ),
    "json": (
        CHAT | {"response_format": {"type": "json_object"}},
        [last(delta={"content": "{}"})],
    ),
    "extra fields": (
        CHAT | {"tools": [CLOCK]},
        [
            choice(delta={"content": "a", "reasoning_details": [DETAIL]}, token_ids=[97]) | LABELS,
            choice(delta={"reasoning_details": [DETAIL], "audio": {"id": "a", "data": "YQ=="}}, token_ids=[98]),
            last(delta={"audio": {"data": "Yg=="}, "tool_calls": [CALL | {"extra_content": {"é": 1}}]}, stop_reason=7),
            {"choices": [], "usage": USAGE | {"cost": 0.5, "completion_tokens_details": {"a": 1}}, "timings": {"n": 1}},
        ],
    ),
    "departures": (
        CHAT | {"tools": [CLOCK]},
        [
            choice(message={"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"text": "a"}]}),
            choice(delta={"tool_calls": [{"id": "c"}]}, logprobs={"content": [TOKEN]}),
            choice(delta={"tool_calls": [{"function": {"name": "clock", "arguments": {}}}]}, usage=USAGE),
            choice(finish_reason="tool_use"),
        ],
    ),
    "error": (CHAT, [ERROR]),
    "late error": (CHAT, [choice(delta={"content": "a"}), ERROR]),
}
LINES = [json.dumps(event).encode() for event in (choice(text="a"), last(), {"usage": USAGE})]
KINDS = ("vllm", "sglang", "llama.cpp", "kvgate")
KV = {"total_blocks": 500, "block_tokens": 16, "pressure_percent": 10}
QUEUES = {"admission": 0, "prefill": 0, "decode": 1, "swapped": 0}
PAGES = {
    "/v1/models": {"data": [{"id": "m", "max_model_len": 4096}]},
    "/server_info": {"max_total_num_tokens": 8000, "internal_states": [{"effective_max_running_requests_per_dp": 8}]},
    "/props": {"default_generation_settings": {"n_ctx": 4096}, "total_slots": 2},
    "/kvgate/status": {"backends": {"m": {"model": "m", "context_tokens": 4096, "kv": KV, "queues": QUEUES}}},
}


def stream_of(events):
    return "".join(f"data: {written(event)}\n\n" for event in events).encode() + DONE


def metrics_of(figures):
    running, waiting, share, blocks, *_ = *map(written, figures), 0, 0, 0, 0
    return vllm_metrics(running, waiting, share).replace("500", str(blocks)).encode()


@pytest.fixture(scope="module")
def fronted(tmp_path_factory):
    model = str(write_tokenizer(tmp_path_factory.mktemp("model")))
    with upstreams(1) as [upstream]:
        backends = {kind.replace(".", ""): backend(upstream, kind=kind, tokenizer=model) for kind in KINDS}
        with serving(tmp_path_factory.mktemp("fronted"), backends=backends) as server:
            yield server, upstream
        upstream.wait_for_open(0)


def relay(fronted, asked, answer, *, stream=False):
    """The caller's reply. If the gateway tries again, the upstream behaves."""
    server, upstream = fronted
    upstream.script.append(answer)
    path = "/v1/completions" if "prompt" in asked else "/v1/chat/completions"
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with no_error_logged():
        reply = server.http.post(path, json={"max_tokens": MAX_TOKENS, **asked, **streaming})
        assert not upstream.script
        if reply.headers.get("x-kvgate-reason") != "backend_unavailable":
            assert_answered(reply)
        for usage in filter(None, (each.get("usage") for each in objects_of(reply))):
            assert usage["completion_tokens"] > 0
            assert usage["prompt_tokens_details"]["cached_tokens"] <= usage["prompt_tokens"]
        server.check_idle()
    return reply


@pytest.mark.parametrize("kind", EXCHANGES)
def test_the_streams_that_get_damaged_are_understood(fronted, kind):
    asked, events = EXCHANGES[kind]
    before = len(fronted[1].requests)
    reply = relay(fronted, asked, [stream_of(events)])
    assert (reply.status_code == 200) == ("error" not in kind)
    assert len(fronted[1].requests) == before + 2  # with the idle check's, so it was not tried again


@examples(75)
@given(
    st.one_of(st.tuples(st.just(asked), damaged(events, stream_of)) for asked, events in EXCHANGES.values()),
    st.booleans(),
)
@example((CHAT, stream_of([last(delta={"content": "\ud83d"})])), True)
@example((CHAT, stream_of([last(text="a"), {"usage": USAGE | {"prompt_tokens": 1}}])), False)
@example((CHAT, stream_of([last(text="a", odd=["\ud83d", float("nan")]) | {"\u2028": 10**40}])), True)
def test_any_stream_is_passed_on_soundly(fronted, exchange, stream):
    asked, content = exchange
    relay(fronted, asked, [content], stream=stream)


@examples(20)
@given(
    st.lists(st.sampled_from([b"\n", b"\r", b"data:", b"event: error", b"event: ping", b"null", b"{", DONE, *LINES])),
    st.booleans(),
)
def test_any_framing_is_passed_on_soundly(fronted, pieces, stream):
    relay(fronted, CHAT, [b"".join(pieces)], stream=stream)


@examples(20)
@given(st.sampled_from([200, 200, 202, 302, 400, 400, 401, 422, 500]), damaged(ERROR | choice(text="a")))
@example(400, written({"error": {"message": "\ud800"}}).encode())
def test_any_whole_reply_is_passed_on_soundly(fronted, status, body):
    relay(fronted, CHAT, web.Response(status=status, body=body, content_type="application/json"))


FORWARDED = CHAT | {"max_tokens": 2, "min_tokens": 1, "reasoning_effort": "low", "reasoning_budget_tokens": 1}
FORWARDED |= {"chat_template_kwargs": {"a": ["b"]}, "mirostat": 2, "bad_words": ["a"], "tools": [CLOCK]}
FORWARDED |= {"json_schema": {"type": "object"}, "add_generation_prompt": False, "extra_body": {"n": 2}}


@examples(40)
@given(st.sampled_from(KINDS), damaged(FORWARDED, words=["suffix", "documents", "prompt_logprobs", "grammar"]))
def test_any_request_is_passed_on_or_refused(fronted, kind, body):
    server, _ = fronted
    with no_error_logged():
        named = body.replace(b"{", b'{"model": "%b", ' % kind.replace(".", "").encode(), 1)
        assert_answered(server.http.post("/v1/chat/completions", content=named))
        server.check_idle()


@examples(8)
@given(
    st.fixed_dictionaries(
        {"/metrics": damaged([1, 1, 0.5, 500], metrics_of), **{path: damaged(page) for path, page in PAGES.items()}}
    )
)
@example({"/props": b'{"default_generation_settings": {"n_ctx": "4096"}, "total_slots": 100000000000000000}'})
def test_a_replica_is_let_in_whatever_it_says_of_itself_unless_that_is_another_model(fronted, pages):
    server, upstream = fronted

    def restart_with(pages):
        upstream.stop()
        until(lambda: all(each["state"] != "up" for each in server.status()["backends"].values()), "an outage")
        upstream.pages = pages
        upstream.start()
        until(lambda: all(map(is_back, server.status()["backends"].values())), "a recovery")

    def is_back(backend):
        return backend["state"] == "up" or (upstream.pages is not honest and "another model" in backend["last_failure"])

    honest = upstream.pages
    with no_error_logged():
        try:
            restart_with(honest | {path: page.decode(errors="replace") for path, page in pages.items()})
            assert server.metrics()
            for name in strict_json(server.http.get("/kvgate/status").content)["backends"]:
                asked = {"model": name, "prompt_tokens": 20, "max_tokens": 5, "deadline_ms": 9000}
                assert_answered(server.http.post("/kvgate/decide", json=asked))
        finally:
            restart_with(honest)
        server.check_idle()


RECENT = {"within_budget": 5, "late": 20, "p95_ttft_ms": 950.5, "p95_tpot_ms": 20}
RECENT["missed_in"] = {"admission": 15, "prefill": 5, "decode": 0, "kv": 0, "backend": 0}
STATUS = {
    "classes": {"chat": {"recent": RECENT, "budget": {"p95_ttft_ms": 900}}},
    "tenants": {"acme": {"recent": RECENT}},
    "backends": {"main": {"state": "up", "kv": KV, "queues": QUEUES}},
}


@examples(20)
@given(damaged(STATUS), st.booleans())
@example(written(STATUS).encode(), True)
@example(written(STATUS).replace("950.5", "NaN").encode(), True)
@example(written(STATUS).replace('"late": 20', '"late": 1e999').encode(), False)
def test_any_status_is_diagnosed_or_called_no_status(fronted, page, as_json):
    upstream = fronted[1]
    upstream.pages["/other/kvgate/status"] = page.decode(errors="replace")
    with redirect_stdout(io.StringIO()) as out:
        status = main(["diagnose", upstream.url.replace("/v1", "/other"), *["--json"] * as_json])
    assert status == 1 or page != written(STATUS).encode()
    assert (status == 2) == (not out.getvalue())
    if as_json and status != 2:
        json.loads(out.getvalue(), parse_constant=pytest.fail)
