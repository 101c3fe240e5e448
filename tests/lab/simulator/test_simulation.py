from dataclasses import replace
from random import Random

import pytest

from kvgate.costs.step import StepCosts
from kvgate.lab.results import Collector, Outcome, RequestResult
from kvgate.lab.simulator import Replay, Simulation
from kvgate.lab.simulator.backend import Hardware
from kvgate.lab.traffic import Arrival, Prefix, SteadySource, generate
from kvgate.lab.traffic.trace import Trace
from support.virtual import COSTS, assert_idle, contract_of, hardware, request, simulation_of, traffic_class

CHAT = {"chat": traffic_class(p95_ttft_ms=2000, p95_tpot_ms=200)}


def samples_of(arrivals, classes=CHAT, **keys):
    samples, contract = [], contract_of(classes, **keys)
    Replay(Trace(arrivals)).run(contract, {"default": hardware()}, lambda _, sample: samples.append(sample))
    return sorted(samples, key=lambda sample: sample.arrival.at_s)


def steady(per_second, seconds=30):
    return Trace(generate([SteadySource("chat", per_second, (100, 300), (10, 40))], seconds, seed=0))


def test_one_seed_gives_one_result():
    def play(seed):
        return Replay(steady(3, 10), seed=seed).run(contract_of(CHAT), {"default": hardware()})

    assert play(1) == play(1) != play(2)


def test_a_lone_request_takes_what_the_costs_say():
    [sample] = samples_of([request(0, "chat", prompt=400, output=200)])
    assert sample.ttft_s == pytest.approx(COSTS.step_s + COSTS.of_prefill(0, 400), rel=0.2)
    assert sample.tpot_s == pytest.approx(COSTS.step_s + COSTS.of_decodes(1, 500), rel=0.02)
    assert (sample.generated_tokens, sample.outcome) == (200, Outcome.WITHIN_BUDGET)


def test_chats_are_not_admitted_late_where_any_chunk_costs_several_steps_of_slack():
    costs = StepCosts(0.0033, 5e-6, 1.4e-9, 4.5e-6, 3.7e-8, prefill_floor_s=0.055, bends=((8, 0.0078), (32, 0.0195)))
    contract = contract_of({"chat": traffic_class(p95_ttft_ms=300, p95_tpot_ms=25)})
    trace, outcomes = Trace(generate([SteadySource("chat", 30, (100, 460), (64, 192))], 30, seed=0)), []
    mixture = {"default": Hardware(costs, replace(hardware().capacity, step_tokens=8192, step_sequences=256))}
    Replay(trace).run(contract, mixture, lambda _, sample: outcomes.append(sample.outcome))
    assert outcomes.count(Outcome.LATE) < 0.05 * outcomes.count(Outcome.WITHIN_BUDGET)


@pytest.mark.parametrize("n", [1, 2])
def test_a_list_of_prompts_that_is_cut_short_is_charged_only_for_those_computed(n):
    simulation = simulation_of({"any": traffic_class()}, tenants={"*": {"quotas": {"tokens_per_day": 100_000}}})
    [attempt] = simulation.run([request(0, "any", prompt=2000, output=500, prompts=4, n=n, leaves_after_s=7)])
    first, second, *rest = attempt.admission.sequences[::n]
    assert (bool(first.usage.generated_tokens), second.usage.generated_tokens) == (True, 0)
    assert [part.usage.computed_tokens for part in rest] == [0, 0]
    left = simulation.quotas.allowances(attempt.lease.caller, simulation.clock())["tokens_per_day"].remaining
    assert 100_000 - left == 2000 + second.usage.computed_tokens + attempt.admission.usage.generated_tokens
    assert_idle(simulation, "any")


@pytest.mark.parametrize("blocks", [2048, 40], ids=["roomy", "preempting"])
def test_fast_forwarding_ends_where_single_steps_do(blocks):
    rng = Random(0)
    arrivals = [Arrival(rng.uniform(0, 40), rng.randint(5, 60), rng.randint(1, 250), 200) for _ in range(40)]
    arrivals[::8] = [replace(arrival, leaves_after_s=1) for arrival in arrivals[::8]]
    noiseless = replace(hardware(blocks), costs=replace(COSTS, error=0))

    def play(fast_forward):
        simulation = Simulation(
            contract_of({"any": traffic_class()}), {"default": noiseless}, fast_forward=fast_forward
        )
        backend, steps = simulation.backends["default"], []
        backend.run = lambda plan, run=backend.run: steps.append(plan) or run(plan)
        samples = [attempt.result() for attempt in simulation.run(arrivals)]
        assert_idle(simulation, "any")
        return samples, len(steps), backend.busy_s

    (single, steps, busy_s), (skipped, fewer_steps, skipped_busy_s) = play(False), play(True)
    assert fewer_steps < 0.6 * steps
    assert skipped_busy_s == pytest.approx(busy_s, rel=0.02)
    for one, other in zip(single, skipped, strict=True):
        if blocks == 2048:
            assert (other.ttft_s, other.tpot_s) == pytest.approx((one.ttft_s, one.tpot_s))
        if blocks == 2048 or one.arrival.leaves_after_s is None:
            assert (other.generated_tokens, other.outcome) == (one.generated_tokens, one.outcome)


def test_a_ceiling_is_lowered_to_what_is_left_of_the_day():
    arrivals = [request(at_s, "chat", output=30, max_tokens_is_ceiling=True) for at_s in (0, 60, 120)]
    samples = samples_of(arrivals, tenants={"*": {"quotas": {"tokens_per_day": 240}}})
    assert [sample.generated_tokens for sample in samples] == [30, 10, 0]


def test_a_quota_rejects_and_the_retry_comes_when_it_has_room():
    tenants = {"*": {"quotas": {"requests_per_minute": 2}}}
    *_, rejected, retry = samples_of([request(at_s, "chat", retries=1) for at_s in (0, 1, 2)], tenants=tenants)
    assert (rejected.outcome, rejected.reason) == (Outcome.REJECTED, "quota_exceeded")
    assert (retry.outcome, retry.arrival.attempt) == (Outcome.WITHIN_BUDGET, 1)
    assert retry.arrival.at_s == pytest.approx(30, abs=1)


def test_a_client_that_times_out_tries_again_and_finds_its_prompt_cached():
    first, second = samples_of([request(0, "chat", prompt=1000, timeout_s=1.5, retries=3)])
    assert (first.generated_tokens, second.generated_tokens, second.arrival.at_s) == (0, 10, 2)
    assert second.cached_tokens > 0


def test_a_tenants_name_stands_for_its_key():
    tenants = {"acme": {"api_keys": [{"env": "UNSET"}]}}
    known, unknown = samples_of([request(0, "chat", tenant="acme"), request(1, "chat", tenant="x")], tenants=tenants)
    assert (known.reason, unknown.reason) == (None, "invalid_api_key")


@pytest.mark.parametrize(("sharing", "cached"), [("tenant", [0, 64, 0]), ("all", [0, 64, 64]), ("none", [0, 0, 0])])
def test_prefixes_are_shared_as_the_contract_says(sharing, cached):
    arrivals = [request(at_s, "chat", tenant=tenant, prefix=Prefix((1,), 64)) for at_s, tenant in enumerate("aab")]
    samples = samples_of(arrivals, backends={"default": {"engine": {"kv_cache": {"prefix_sharing": sharing}}}})
    assert [sample.cached_tokens for sample in samples] == cached


def test_sizing_finds_a_fleet_that_keeps_the_contract_where_one_fewer_does_not():
    tried = Replay(steady(5, 20)).size_fleet(contract_of(CHAT), {"default": hardware()}, "default", most=64)
    fewest = min(count for count, result in tried.items() if result.summary.kept)
    assert fewest > 2
    assert not tried[fewest - 1].summary.kept
    assert tried[fewest].backends["default"].replicas == fewest


def test_sizing_stops_when_more_replicas_do_not_help():
    contract = contract_of({"chat": traffic_class(p95_ttft_ms=10)})
    tried = Replay(steady(0.2)).size_fleet(contract, {"default": hardware()}, "default", most=64)
    assert [(count, result.summary.kept) for count, result in tried.items()] == [(1, False), (2, False)]


def test_a_summary_counts_refusals_as_misses_and_leaves_out_what_callers_caused():
    collector = Collector(contract_of(CHAT).traffic_classes)
    for index in range(1, 101):
        collector.add(RequestResult(Arrival(10 * index, 1, 1), Outcome.WITHIN_BUDGET, "chat", ttft_s=index / 1000))
    for outcome in [Outcome.REJECTED, Outcome.CANCELLED, *[Outcome.REFUSED] * 5]:
        collector.add(RequestResult(Arrival(0, 1, 1), outcome, "chat"))
    summary = collector.summary()
    assert (summary.kept, summary.total.attainment, summary.total.ttft.p95_ms) == (True, 100 / 105, 95)
    assert sum(slot.total.requests for slot in summary.timeline) == 107
    collector.add(RequestResult(Arrival(0, 1, 1), Outcome.LATE, "chat"))
    assert collector.summary().missed == ["chat"]
