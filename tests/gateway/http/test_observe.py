import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvgate.gateway.requests import preprocess
from support.gate import PATIENCE_S, until
from support.llama import SLOTS, WINDOW_TOKENS, llama_server, write_gguf
from support.server import CHAT, HOUR_MS, reply_to, serving, text_of, user
from support.tokenizer import write_tokenizer
from support.upstream import (
    DONE,
    HANG,
    backend,
    chunk,
    error,
    event,
    fronting,
    honest,
    upstreams,
    usage,
    wait_for_states,
)

SMALL = {"max_prompt_tokens": 10, "max_output_tokens": 5}
LONG = "a long prompt of more than ten bytes"


def decided(reply):
    return reply.headers["x-kvgate-decision"], reply.headers.get("x-kvgate-would")


def observing(**of_class):
    return {
        "mode": "observe",
        "traffic_classes": {"chat": {"max_prompt_tokens": 1000, "max_output_tokens": 1000, **of_class}},
    }


@pytest.mark.parametrize(
    ("sections", "would", "reason"),
    [
        (observing(), "accept", None),
        (observing(**SMALL), "refuse", "prompt_exceeds_class_budget"),
        (observing(max_output_tokens=5), "reduce", "output_exceeds_class_budget"),
        (observing(max_prompt_tokens=10, reduce={"prompt": "keep_tail"}), "reduce", "prompt_exceeds_class_budget"),
        (observing() | {"tenants": {"*": {"quotas": {"max_prompt_tokens": 10}}}}, "refuse", "exceeds_tenant_limit"),
        (
            observing(max_output_tokens=5) | {"guards": {"reject_if_output_exceeds_class_budget": True}},
            "refuse",
            "output_exceeds_class_budget",
        ),
    ],
)
def test_a_request_is_served_whole_and_told_what_its_size_would_have_led_to(tmp_path, sections, would, reason):
    with serving(tmp_path, **sections) as server:
        reply = server.complete(LONG, max_tokens=12, request_id="r")
        assert reply.json()["choices"][0]["text"] == reply_to(LONG, 12)
        assert decided(reply) == ("accept", would)
        record = server.record("r")
        assert (record["would_decide"], record["would_reason"], record["outcome"]) == (would, reason, "within_budget")
        assert record["forecast_ttft"] > 0
        assert server.metric("kvgate_would_total", f'decision="{would}"') == 1
        assert server.metric("kvgate_class_observed") == 1
        status = server.status()
        chat = status["classes"]["chat"]
        assert (chat["mode"], chat["would"]["observed"], chat["would"][would]) == ("observe", 1, 1)
        assert chat["forecast"]["median_ratio"] == pytest.approx(
            record["time_to_first_token"] / record["forecast_ttft"], rel=0.01, abs=0.001
        )
        assert status["decisions"][0]["would"]["reason"] == reason


def test_a_quota_refuses_nothing_and_binds_as_soon_as_it_is_enforced(tmp_path):
    tenants = {"*": {"quotas": {"requests_per_minute": 1}}}
    with serving(tmp_path, **observing(), tenants=tenants) as server:
        replies = [server.complete(tenant_id="t") for _ in range(3)]
        assert [decided(reply) for reply in replies] == [("accept", "accept"), *[("accept", "refuse")] * 2]
        server.reload(tenants=tenants)
        assert server.complete(tenant_id="t").status_code == 429


def test_identity_and_access_rules_still_hold(tmp_path):
    classes = {"chat": CHAT, "other": CHAT, "json": CHAT | {"require_structured_output": True}}
    tenants = {"anonymous": {"classes": ["chat", "json"]}}
    with serving(tmp_path, mode="observe", traffic_classes=classes, tenants=tenants) as server:
        asked = [{"tenant_id": "stranger"}, {"task_type": "other"}, {"task_type": "nope"}, {"task_type": "json"}]
        reasons = [server.complete(**fields).headers["x-kvgate-reason"] for fields in asked]
        assert reasons == ["unknown_tenant", "class_not_allowed", "unknown_class", "invalid_request"]


def test_an_engine_still_refuses_what_it_could_never_run(tmp_path):
    with serving(tmp_path, **observing(), sizes={"context_tokens": 64}) as server:
        assert server.complete("x" * 100).headers["x-kvgate-reason"] == "exceeds_model_context"


@pytest.mark.parametrize("n", [1, 2])
def test_an_engine_ends_a_reply_at_its_window_rather_than_refuse_a_large_max_tokens(tmp_path, n):
    with serving(tmp_path, **observing(max_output_tokens=5), sizes={"context_tokens": 64}) as server:
        reply = server.complete("x" * 10, max_tokens=4096, n=n)
        assert (reply.status_code, reply.json()["usage"]["completion_tokens"]) == (200, n * 54)
        assert (reply.headers["x-kvgate-decision"], reply.headers["x-kvgate-reason"]) == (
            "reduce",
            "exceeds_model_context",
        )


@pytest.mark.parametrize(("max_output_tokens", "would"), [(5, "accept"), (1000, "refuse")])
@pytest.mark.parametrize("is_upstream", [False, True])
def test_the_limit_on_logprobs_ends_a_reply_whatever_its_class_allows(
    tmp_path, monkeypatch, is_upstream, max_output_tokens, would
):
    monkeypatch.setattr(preprocess, "MAX_LOGPROBS", 30)
    logprobs = {"content": [{"token": "a", "logprob": -1.0, "top_logprobs": []}]}
    with upstreams(1) as [upstream]:
        upstream.script.append([*[event({"choices": [{"index": 0, "text": "a", "logprobs": logprobs}]})] * 99, HANG])
        backends = {"main": backend(upstream)} if is_upstream else None
        with serving(tmp_path, **observing(max_output_tokens=max_output_tokens), backends=backends) as server:
            reply = server.complete(max_tokens=None, logprobs=2)
            assert decided(reply) == ("accept", would)
            [choice] = reply.json()["choices"]
            assert (len(choice["text"]), choice["finish_reason"]) == (10, "length")


def test_a_request_that_would_move_to_another_class_is_judged_by_that_class(tmp_path):
    classes = {"small": SMALL | {"queue_policy": "refuse"}, "chat": CHAT}
    sections = {"traffic_classes": classes, "guards": {"reject_if_prompt_exceeds_class_budget": False}}
    with fronting(tmp_path, keys={"max_concurrent_requests": 1}, mode="observe", **sections) as (server, upstream):
        upstream.script.append([chunk("a"), HANG])
        server.begin_stream(max_tokens=4).event()
        assert [decided(server.complete(prompt, task_type="small"))[1] for prompt in ("Hi", LONG)] == [
            "refuse",
            "delay",
        ]


@pytest.mark.parametrize(
    ("of_class", "would"),
    [
        ({"p95_ttft_ms": HOUR_MS}, "delay"),
        ({"queue_policy": "refuse"}, "refuse"),
        ({"queue_policy": "route", "route_to": ["b"]}, "route"),
    ],
)
def test_a_full_backend_is_sent_the_request_at_once(tmp_path, of_class, would):
    with upstreams(2) as (full, spare):
        backends = {
            "a": backend(full, max_concurrent_requests=1),
            "b": backend(spare, tokenizer=str(tmp_path / "model")),
        }
        with serving(tmp_path, **observing(**of_class), backends=backends) as server:
            full.script.append([chunk("a"), HANG])
            server.begin_stream(max_tokens=4).event()
            reply = server.complete()
            assert (reply.status_code, *decided(reply)) == (200, "accept", would)
            assert (len(full.requests), spare.requests) == (2, [])


@pytest.mark.parametrize("prompt", ["Hello", LONG])
def test_an_outage_still_takes_a_route_whatever_the_size(tmp_path, prompt):
    with upstreams(2) as (lost, spare):
        sections = observing(queue_policy="delay_or_route", route_to=["b"], **SMALL)
        with serving(
            tmp_path, **sections, backends={"a": backend(lost), "b": backend(spare, tokenizer=str(tmp_path / "model"))}
        ) as server:
            lost.stop()
            wait_for_states(server, "down")
            assert decided(server.complete(prompt, max_tokens=9))[0] == "route"
            assert spare.requests[0]["max_tokens"] == 9
            lost.start()
            wait_for_states(server, "up")


def test_an_oversized_request_whose_only_engine_dies_takes_a_route(tmp_path):
    with upstreams(1) as [spare]:
        backends = {"a": {"engine": {}}, "b": backend(spare, tokenizer=str(tmp_path / "model"))}
        sections = observing(queue_policy="route", route_to=["b"], **SMALL)
        with serving(tmp_path, **sections, backends=backends, limits={"restart_pause_s": 0.2}) as server:
            server.gate.shut()
            call = server.begin(LONG, max_tokens=4)
            server.gate.wait_for_a_step()
            os.kill(server.backend("a")["pid"], signal.SIGKILL)
            assert (call.response.status, len(spare.requests)) == (200, 1)


def test_a_deadline_cuts_nothing(tmp_path):
    with fronting(tmp_path, **observing()) as (server, upstream):
        upstream.script.append([chunk("a"), go_on := threading.Event(), chunk("b", "stop"), DONE])
        call = server.begin_stream(max_tokens=4, deadline_ms=1000)
        first = call.event()
        server.skip(2)
        asked = upstream.asked["/health"]
        until(lambda: upstream.asked["/health"] > asked + 3, "admission's clock to tick")
        go_on.set()
        assert text_of([first, *call.events()]) == "ab"


def test_an_upstream_gets_no_probe_no_priority_and_no_limit_but_the_callers(tmp_path):
    with fronting(tmp_path, **observing(priority="low", **SMALL)) as (server, upstream):
        upstream.script.append([*[chunk("a")] * 20, chunk("", "stop"), usage(3, 20), DONE])
        reply = server.http.post("/v1/chat/completions", json={"messages": user("Hi")})
        assert reply.json()["choices"][0]["message"]["content"] == "a" * 20
        assert server.complete("x" * 5000, max_tokens=9000).status_code == 200
        unstated, beyond_the_window = upstream.requests
        assert not {"priority", "max_tokens"} & unstated.keys()
        assert (len(beyond_the_window["prompt"]), beyond_the_window["max_tokens"]) == (5000, 9000)
        assert upstream.probes == []


def test_a_request_that_is_queued_in_a_working_server_never_times_out(tmp_path):
    with fronting(tmp_path, **observing()) as (server, upstream):
        upstream.script.append([its_turn := threading.Event(), chunk("a", "stop"), DONE])
        queued = server.begin(max_tokens=1)
        upstream.wait_for_open(1)
        for _ in range(10):
            server.skip(20)
            asked = upstream.asked["/health"]
            assert server.complete().status_code == 200
            until(lambda asked=asked: upstream.asked["/health"] > asked + 1, "a check")
        its_turn.set()
        assert queued.json()["choices"][0]["text"] == "a"
        assert len(upstream.requests) == 11


def test_a_request_with_no_limit_is_given_up_once_a_silent_server_could_have_filled_its_window(tmp_path):
    with fronting(tmp_path, **observing()) as (server, upstream):
        upstream.script.append([chunk("a"), HANG])
        call = server.begin_stream()
        call.event()
        server.skip(20_000)
        assert call.events()[-1]["error"]["reason"] == "backend_unavailable"


def test_a_server_that_says_it_is_busy_is_not_asked_again(tmp_path):
    with fronting(tmp_path, **observing()) as (server, upstream):
        upstream.script.append(error(429, retry_after="30"))
        assert server.complete().status_code == 503
        assert server.complete().status_code == 200
        assert len(upstream.requests) == 2


def test_a_reload_enforces_one_class_at_a_time(tmp_path):
    classes = {"first": SMALL, "second": SMALL}
    with fronting(tmp_path, mode="observe", traffic_classes=classes) as (server, upstream):

        def statuses():
            return [server.complete(LONG, task_type=name).status_code for name in classes]

        assert statuses() == [200, 200]
        classes["first"] = SMALL | {"mode": "enforce"}
        backends = {"main": backend(upstream)}
        assert server.reload(mode="observe", traffic_classes=classes, backends=backends)["outcome"] == "applied"
        assert statuses() == [400, 200]
        assert "x-kvgate-would" not in server.complete(task_type="first").headers
        server.reload(traffic_classes=classes, backends=backends)
        assert statuses() == [400, 400]
        assert upstream.probes == []


def test_a_server_that_refuses_priorities_is_found_out_without_a_probe(tmp_path):
    with fronting(tmp_path, **observing()) as (server, upstream):
        upstream.otherwise = lambda body: error(400, "Priority is not enabled") if "priority" in body else honest(body)
        server.reload(backends={"main": backend(upstream)})
        assert [server.complete().status_code for _ in range(2)] == [200, 200]
        assert ["priority" in request for request in upstream.requests] == [True, False, False]


def test_decide_says_what_would_be_done(tmp_path):
    with serving(tmp_path, **observing(**SMALL)) as server:
        answer = server.http.post("/kvgate/decide", json={"prompt_tokens": 50}).json()
        assert (answer["decision"], answer["would"][0]["reason"]) == ("accept", "prompt_exceeds_class_budget")


def test_far_over_capacity_every_reply_is_llama_servers_own(tmp_path):
    bodies = [
        {"messages": user(f"Question {index}. " * (1 + index % 5)), "temperature": 0, "max_tokens": 40 + index}
        for index in range(6 * SLOTS)
    ]
    bodies[0] = {"messages": user("x" * (WINDOW_TOKENS - 100)), "temperature": 0}  # it ends with the window
    bodies[1] |= {"max_tokens": 10 * WINDOW_TOKENS, "messages": bodies[0]["messages"]}
    sections = observing(p95_ttft_ms=1, p95_tpot_ms=1, max_queue_ms=1, queue_policy="refuse", max_output_tokens=8)
    with llama_server(write_gguf(tmp_path)) as llama, ThreadPoolExecutor(len(bodies)) as pool:

        def replies(http):
            answers = list(
                pool.map(lambda body: http.post("/v1/chat/completions", json=body, timeout=PATIENCE_S), bodies)
            )
            choices = [answer.raise_for_status().json()["choices"][0] for answer in answers]
            return [(each["message"]["content"], each["finish_reason"]) for each in choices]

        backends = {"main": backend(llama, kind="llama.cpp", tokenizer=str(write_tokenizer(tmp_path / "tokenizer")))}
        with serving(tmp_path, **sections, backends=backends) as server:
            assert replies(server.http) == replies(llama.http)
            records = until(lambda: len(found := server.records()) == len(bodies) and found, "every record")
            assert {record["decision"] for record in records} == {"accept"}
            assert any("refuse" in record["would_decide"] for record in records)
            penalized = server.complete("x" * (WINDOW_TOKENS - 9), max_tokens=2**31 - 1, repetition_penalty=1.1)
            assert penalized.status_code == 200, penalized.text
