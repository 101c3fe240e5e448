"""Servers that are not kvgate, and that misbehave."""

import itertools
import threading
import time

import pytest

from kvgate.lab.load import checks, run, target
from kvgate.lab.load.checks import ValidityCheck
from kvgate.lab.load.judge import Classifier
from kvgate.lab.load.result import BenchResult
from kvgate.lab.load.text import bench_text
from kvgate.lab.results import Collector, Outcome, RequestResult
from kvgate.lab.traffic import Arrival, Prefix
from support.bench import contract_of, outcomes, play
from support.gate import PATIENCE_S
from support.scripted import event, scripted, token, whole

ONE = [Arrival(0, 40, 4)]
REFUSED_LATE = [b": keep-alive\n\n", event(error={"reason": "queue_timeout"})]  # by a kvgate, after a long wait
ROUTED_LATE = [b": keep-alive\n\n", b": x-kvgate-backend: batch\n\n"]


def test_requests_go_out_while_earlier_ones_are_unanswered():
    everyone = threading.Barrier(110)  # more than an HTTP client's usual pool

    def answer(body):
        everyone.wait(PATIENCE_S)
        return 200, whole(body)

    with scripted(answer) as server:
        result = play(server.url, [Arrival(index / 1000, 8, 2) for index in range(everyone.parties)])
    assert outcomes(result) == {"within_budget": everyone.parties}
    assert not any("Too few" in warning for warning in result.warnings)


def test_prompts_share_what_the_traffic_says_and_no_run_repeats_another():
    parts = [(1, 2), (1, 3), (1, 2)]
    arrivals = [Arrival(0, 30 + index, 1, prefix=Prefix(each, 10)) for index, each in enumerate(parts)]
    with scripted() as server:
        play(server.url, arrivals)
        play(server.url, arrivals[:1])
    first, second, third = sorted((body["prompt"] for _, body in server.requests[1:4]), key=len)
    again = server.requests[-1][1]["prompt"]
    assert [len(first), len(second), len(third), len(again)] == [30, 31, 32, 30]
    assert first[:10] == second[:10] != again[:10]
    assert first[10:20] == third[10:20] != second[10:20]
    assert first[20:] != third[20:30]
    assert {body["model"] for _, body in server.requests} == {"their-model"}


@pytest.mark.parametrize(
    ("answer", "outcome", "cause"),
    [
        (lambda body: (429, [b'{"error": {"message": "busy"}}']), "refused", "http_429"),
        (lambda body: (400, [b'{"object": "error", "message": "too long"}']), "failed", "http_400"),
        (lambda body: (200, REFUSED_LATE, {"x-kvgate-decision": "delay"}), "refused", "queue_timeout"),
        (lambda body: (200, [*ROUTED_LATE, *whole(body)], {"x-kvgate-decision": "delay"}), "batch_lane", "batch_lane"),
        (lambda body: (502, [b"<html>\xff"]), "failed", "http_502"),
        (lambda body: (307, [], {"location": "/v1/completions"}), "failed", "http_307"),
        (lambda body: (200, [token(), b"data: [DONE]\n\n"]), "failed", "cut_short"),
        (lambda body: (200, [b'{"choices": []}']), "failed", "cut_short"),
        (lambda body: (200, [token(), event(error={"message": "out of memory"})]), "failed", "stream_error"),
        (lambda body: (200, [token("", "abort")]), "failed", "stream_error"),
        (lambda body: (200, [b"data: [1, 2\n\n"]), "failed", "bad_stream"),
        (lambda body: (200, [event(choices=7)]), "failed", "bad_stream"),
        (lambda body: (200, [b"data: " + b"x" * 2**22]), "failed", "bad_stream"),
        (lambda body: (200, itertools.repeat(token())), "failed", "endless"),
        (lambda body: (200, whole(body, tokens=2)), "reduced", "reduced"),
        (lambda body: (200, whole(body, prompt_tokens=16)), "reduced", "reduced"),
    ],
)
def test_a_reply_that_is_not_whole_is_a_miss_with_its_cause(answer, outcome, cause):
    with scripted(answer) as server:
        result = play(server.url, ONE)
    assert (outcomes(result), result.misses) == ({outcome: 1}, {"chat": {cause: 1}})
    assert not result.summary.kept


def test_ttft_and_tpot_are_judged_apart_and_a_role_is_no_token():
    def pieces(body):
        yield event(choices=[{"delta": {"role": "assistant", "content": ""}}])
        time.sleep(0.2)
        yield event(choices=[{"delta": {"content": "a"}}])
        time.sleep(0.2)
        yield event(choices=[{"delta": {"content": "b"}, "finish_reason": "stop"}])

    with scripted(lambda body: (200, pieces(body))) as server:
        assert play(server.url, ONE, contract_of(p95_ttft_ms=150)).misses == {"chat": {"ttft": 1}}
    with scripted(lambda body: (200, pieces(body))) as server:
        result = play(server.url, ONE, contract_of(p95_tpot_ms=1e-9))
    assert result.misses == {"chat": {"tpot": 1}}
    assert "Replies had 50% of the tokens" in str(result.warnings)
    assert "1 replies came without usage" in str(result.warnings)


def test_a_refusal_is_retried_with_the_same_prompt_unless_the_server_says_not_to():
    headers = iter([{"retry-after-ms": "20"}, {"retry-after": "1", "x-should-retry": "false"}])
    with scripted(lambda body: (503, [], next(headers))) as server:
        result = play(server.url, [Arrival(0, 40, 4, retries=5)])
    assert (outcomes(result), result.summary.total.retries) == ({"refused": 2}, 1)
    assert server.requests[1][1] == server.requests[2][1]


def test_the_time_that_a_refusal_takes_is_given_for_each_class_that_had_one():
    def answer(body):
        time.sleep(0.05)
        return (503, []) if len(body["prompt"]) > 100 else (200, whole(body))

    with scripted(answer) as server:
        result = play(server.url, [*ONE, Arrival(0, 500, 4)])
    [(name, took_ms)] = result.as_json()["refusal_p95_ms"].items()
    assert (name, took_ms >= 50) == ("long", True)
    assert f"Time to refuse, at p95: long {took_ms:,} ms." in bench_text(BenchResult(server.url, False, [result]))


def test_clients_who_give_up_are_misses_once_the_budget_has_passed(monkeypatch):
    def metrics():  # read after the first, small request, which may take longer
        monkeypatch.setattr(target, "SILENCE_S", 0.3)
        return ""

    arrivals = [
        Arrival(0, 40, 4, timeout_s=0.05, retries=1),
        Arrival(0, 500, 4, leaves_after_s=0.05, retries=1),
        Arrival(0, 500, 4),
    ]
    with scripted(lambda body: server.over.wait() and (200, []), metrics) as server:
        result = play(server.url, arrivals, contract_of(p95_ttft_ms=10))
    assert outcomes(result) == {"late": 2, "cancelled": 1, "failed": 1}
    assert result.misses == {"chat": {"ttft": 2}, "long": {"no_reply": 1}}


def test_a_server_that_dies_under_load_ends_the_search():
    def answer(body):
        server.shutdown()
        server.socket.close()
        return 200, [token()]

    with scripted(answer) as server:
        bench = BenchResult(server.url, True, [play(server.url, ONE)])
    assert (bench.next_rate(), bench.passed) == (None, False)
    assert "The search stopped at rate 1. The server stopped answering." in bench_text(bench)


@pytest.mark.parametrize(("ttft_s", "warns"), [(lambda at_s: at_s / 10, True), (lambda at_s: 0.8, False)])
def test_a_kept_run_whose_queue_is_growing_gets_a_warning(ttft_s, warns):
    contract = contract_of(p95_ttft_ms=1000)
    collector = Collector(contract.traffic_classes)
    for at_s in range(9):
        collector.add(RequestResult(Arrival(at_s, 9, 1), Outcome.WITHIN_BUDGET, "chat", ttft_s=ttft_s(at_s)))
    warnings = ValidityCheck(target.ServerUnderTest(None, "", Classifier(contract), {})).warnings(collector.summary())
    assert ("still rising at the end for chat" in str(warnings)) is warns


def test_no_connection_to_llama_cpp_is_used_twice():
    with scripted() as server:
        server.model["owned_by"] = "llamacpp"
        play(server.url, ONE)
    assert [headers["connection"] for headers, _ in server.requests] == ["close"] * 2


def test_a_key_that_an_error_repeats_is_hidden():
    with scripted(lambda body: (401, [b'{"error": {"message": "sk-marker is wrong\\u001b[2J"}}'])) as server:
        result = play(server.url, ONE, keys={None: "sk-marker"})
    assert server.requests[1][0]["authorization"] == "Bearer sk-marker"
    assert "A request ended with http_401: *** is wrong\ufffd[2J" in result.warnings


def test_a_generator_that_cannot_keep_up_says_so_and_gives_no_verdict(monkeypatch):
    monkeypatch.setattr(run, "MAX_OPEN", 1)

    def answer(body):
        time.sleep(0.1)
        return 200, whole(body)

    with scripted(answer) as server:
        result = play(server.url, ONE * 2, contract_of(p95_ttft_ms=600))
    assert result.fell_behind
    assert "The generator fell behind" in result.warnings[0]
    assert not BenchResult(server.url, False, [result]).passed


@pytest.mark.parametrize(
    ("gauge", "before", "during", "after", "came_back", "detail"),
    [
        ('vllm:kv_cache_usage_perc{engine="0"}', 0, 0.5, 0, True, "is back at 0"),
        ('sglang:token_usage{name="a b"}', 0, 0.5, 2e-05, False, "was 0 before the run and 2e-05"),
        ("llamacpp:requests_processing", 1, 2, 2, None, "others are using the server"),
        ("vllm:gpu_cache_usage_perc", 0, 0, 0, None, "never rose"),
        ("vllm:kv_cache_usage_perc_created", 0, 0, 0, None, "has no gauge"),
    ],
)
def test_the_servers_metrics_say_whether_blocks_came_back(monkeypatch, gauge, before, during, after, came_back, detail):
    monkeypatch.setattr(checks, "WAIT_S", 0.0)
    readings, has_seen_it_rise, watch = [before], threading.Event(), checks.LeakCheck.watch

    async def watch_and_tell(self):
        await watch(self)
        has_seen_it_rise.set()

    monkeypatch.setattr(checks.LeakCheck, "watch", watch_and_tell)

    def metrics():
        return f"# HELP {gauge} 1\n{gauge} {readings[-1]}\n"

    def answer(body):
        readings.append(during)
        assert during == before or has_seen_it_rise.wait(PATIENCE_S)
        readings.append(after)
        return 200, whole(body)

    with scripted(answer, metrics) as server:
        result = play(server.url, ONE)
    assert result.blocks.came_back is came_back
    assert detail in result.blocks.detail
