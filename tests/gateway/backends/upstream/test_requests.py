"""What reaches an upstream of each kind, and what comes back to the caller."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.server import CHAT, serving, user
from support.upstream import DONE, backend, chunk, error, event, fronting, upstreams, usage

CLASSES = {"chat": CHAT | {"priority": "high"}, "bulk": CHAT | {"priority": "low"}}
TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"


@pytest.mark.parametrize(
    ("kind", "priorities", "is_salted"),
    [
        ("vllm", [0, 2], True),
        ("sglang", [3, 1], True),
        ("kvgate", ["high", "low"], True),
        ("llama.cpp", [None, None], False),
        ("openai", [None, None], False),
    ],
)
def test_each_kind_gets_the_priority_and_the_tenants_salt_in_its_own_terms(tmp_path, kind, priorities, is_salted):
    with fronting(tmp_path, keys={"kind": kind}, traffic_classes=CLASSES) as (server, upstream):
        for name, tenant in [("chat", "a"), ("bulk", "a"), ("chat", "b")]:
            reply = server.complete(task_type=name, tenant_id=tenant, max_tokens=3)
            assert reply.json()["choices"][0]["text"] == "aaa"
        assert [request.get("priority") for request in upstream.requests[:2]] == priorities
        first, same_tenant, other_tenant = (request.get("cache_salt") for request in upstream.requests)
        assert (first == same_tenant, first != other_tenant, first is not None) == (True, is_salted, is_salted)
        assert bool(upstream.probes) == (kind != "openai")


def test_nothing_of_the_callers_passes_through_but_the_trace(tmp_path, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", "ours")
    with fronting(tmp_path, keys={"api_key": {"env": "UPSTREAM_KEY"}}) as (server, upstream):
        sent = {"Authorization": "Bearer theirs", "X-Vllm-Priority": "-9", "Cookie": "a=b", "traceparent": TRACEPARENT}
        sent["tracestate"] = "vendor=state"
        reply = server.complete(headers=sent, max_tokens=5000, seed=2**64 - 1, stop="x", user="someone")
        [request] = upstream.requests
        headers = request.pop("headers")
        assert (headers["authorization"], headers["traceparent"]) == ("Bearer ours", TRACEPARENT)
        assert headers["tracestate"] == "vendor=state"
        assert headers["x-request-id"] == reply.json()["id"]
        assert not {"x-vllm-priority", "cookie"} & set(headers)
        assert request | {"cache_salt": ""} == {
            "path": "/v1/completions",
            "model": server.model,
            "prompt": "Hello",
            "max_tokens": CHAT["max_output_tokens"],
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "temperature": 0,
            "seed": -1,
            "stop": ["x"],
            "priority": 1,
            "cache_salt": "",
        }


@pytest.mark.parametrize(
    ("kind", "adapter", "is_apart"),
    [("vllm", "legal", False), ("sglang", "legal", True), ("sglang", "m:legal", False)],
)
def test_an_adapter_is_named_where_each_kind_looks_for_it(tmp_path, kind, adapter, is_apart):
    with fronting(tmp_path, keys={"kind": kind, "adapters": [adapter]}) as (server, upstream):
        assert server.complete(model=adapter).json()["model"] == adapter
        server.complete()
        named = [(request["model"], request.get("lora_path")) for request in upstream.requests]
        assert named == [(server.model, adapter) if is_apart else (adapter, None), (server.model, None)]


def test_a_chat_arrives_as_messages_with_only_the_turns_that_fit(tmp_path):
    classes = {"chat": CHAT | {"max_prompt_tokens": 250, "reduce": {"prompt": "drop_oldest_turns"}}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    kept = [*user("Hi"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    kept.append({"role": "tool", "content": "2", "tool_call_id": "1"})
    with fronting(tmp_path, keys={"kind": "openai"}, traffic_classes=classes) as (server, upstream):
        old = [*user("x" * 200), {"role": "assistant", "content": "y"}]
        server.openai.chat.completions.create(model="", messages=old + kept, max_tokens=7)
        [request] = upstream.requests
        assert (request["path"], request["messages"]) == ("/v1/chat/completions", kept)
        assert (request["max_tokens"], "temperature" in request) == (7, False)


def test_text_reasoning_usage_and_finish_reach_the_official_client_streamed_or_whole(tmp_path):
    thought = event({"choices": [{"delta": {"reasoning": "Hm"}}]})
    counts = usage(40, 6, prompt_tokens_details={"cached_tokens": 32})
    stream = b"".join([thought, chunk("日本"), chunk("語"), chunk("", "content_filter"), counts, DONE])
    in_pieces = [step for at in range(0, len(stream), 41) for step in (stream[at : at + 41], 0.001)]
    with fronting(tmp_path) as (server, upstream):
        upstream.script.extend([in_pieces] * 2)
        whole = server.openai.chat.completions.create(model="", messages=user("Hi"))
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = server.openai.chat.completions.create(model="", messages=user("Hi"), **options)
        [choice], choices = whole.choices, [each.choices[0] for each in chunks]
        assert choice.message.content == "".join(each.delta.content for each in choices) == "日本語"
        assert choice.message.reasoning_content == choices[0].delta.reasoning_content == "Hm"
        assert choice.message.reasoning == choices[0].delta.reasoning == "Hm"
        assert choice.finish_reason == choices[-1].finish_reason == "content_filter"
        assert whole.usage == last.usage
        assert (last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (46, 32)

        upstream.script.append([chunk("", "stop"), DONE])
        [only] = server.openai.chat.completions.create(model="", messages=user("Hi"), stream=True)
        assert (only.choices[0].delta.content, only.choices[0].finish_reason) == ("", "stop")


def test_an_upstream_takes_what_the_embedded_engine_cannot_hold(tmp_path):
    classes = {"chat": CHAT | {"backend": "own", "queue_policy": "delay_or_route", "route_to": ["far"]}}
    with upstreams(1) as [upstream]:
        far = backend(upstream, tokenizer=str(tmp_path / "model"))
        backends = {"own": {"engine": {"model": "x"}}, "far": far}
        with serving(tmp_path, backends=backends, traffic_classes=classes, sizes={"total_blocks": 8}) as server:
            small, large = server.complete(), server.complete("x" * 500)
            assert [reply.headers["x-kvgate-backend"] for reply in (small, large)] == ["own", "far"]
            assert (large.headers["x-kvgate-decision"], large.json()["model"]) == ("route", "m")


def test_a_key_that_a_reload_replaces_in_mid_request_stays_hidden(tmp_path):
    (tmp_path / "key").write_text("marker-Zq81")
    with fronting(tmp_path, keys={"api_key": {"file": "key"}}) as (server, upstream):
        rotated = threading.Event()
        upstream.script.append([rotated, event({"error": {"message": "bad marker-Zq81", "code": 400}})])
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(server.complete)
            upstream.wait_for_open(1)
            (tmp_path / "key").write_text("rotated")
            server.reload(lambda: server.contract.write_text(server.contract.read_text() + "#"))
            rotated.set()
        assert "bad ***" in reply.result().text


def test_a_size_that_the_upstream_does_not_give_shows_as_unknown(tmp_path):
    with fronting(tmp_path, keys={"kind": "openai"}) as (server, _):
        found = server.backend()
        assert found["context_tokens"] is None
        for kv in (found["kv"], found["replicas"][0]["kv"]):
            assert (kv["total_blocks"], kv["free_blocks"], kv["held_blocks"]) == (None, None, 0)
        assert 'kvgate_state="held"' in server.metrics()
        assert 'kvgate_state="free"' not in server.metrics()


def test_the_upstreams_key_shows_nowhere_even_if_the_server_repeats_it(tmp_path, caplog):
    (tmp_path / "key").write_text("marker-Zq81\n")
    caplog.set_level(logging.DEBUG)
    with fronting(tmp_path, keys={"api_key": {"file": "key"}}) as (server, upstream):
        upstream.script.extend([error(400, "bad marker-Zq81"), error(401, "marker-Zq81"), error(401, "marker-Zq81")])
        seen = [server.complete().text, server.complete().text, json.dumps(server.status()), server.metrics()]
        assert "bad ***" in seen[0]
        assert "it answered 401" in seen[1]
        assert "Zq81" not in repr([seen, server.records(), caplog.text])

        (tmp_path / "key").write_text("rotated")
        assert (
            server.reload(lambda: server.contract.write_text(server.contract.read_text() + "#"))["outcome"] == "applied"
        )
        server.complete()
        assert upstream.requests[-1]["headers"]["authorization"] == "Bearer rotated"
