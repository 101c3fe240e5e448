"""A request with `n` or a list of prompts is one request: sized, admitted, charged and ended as one."""

from dataclasses import replace
from random import Random

import pytest

from kvgate.lab.simulator import Simulation
from kvgate.policies.attainment import tpot_s
from kvgate.policies.decisions import RefusedError
from kvgate.policies.quotas import tokens_to_reserve
from kvgate.policies.request import AdmissionParams, BackendLimits, Caller, StatedPrompt
from kvgate.policies.rules.classify import Rules
from support.virtual import assert_idle, contract_of, decisions, hardware, request, simulation_of, traffic_class

CLASSES = {
    "short": traffic_class(max_prompt_tokens=100),
    "long": traffic_class(),
    "pliant": traffic_class(max_prompt_tokens=400, reduce={"prompt": "keep_tail", "output": {"min_tokens": 8}}),
}
TENANTS = {"*": {}, "metered": {"quotas": {"tokens_per_day": 1000, "max_concurrent_requests": 1}}}


def classify(*lengths, tenant="*", **params):
    """In a window of 1,000 tokens and a pool of 100 blocks."""
    contract, limits = contract_of(CLASSES, tenants=TENANTS), {"default": BackendLimits(1000, 100, 16)}
    caller = Caller(tenant, contract.tenants[tenant].terms)
    return Rules(contract).classify(caller, AdmissionParams(**params), tuple(map(StatedPrompt, lengths)), limits)


def refusal(*lengths, **params):
    with pytest.raises(RefusedError) as caught:
        classify(*lengths, **params)
    return caught.value.ruling


def test_the_longest_prompt_chooses_the_class_and_each_prompt_is_reserved_once():
    placed = classify(20, 300, 50, n=2, max_tokens=10)
    assert (placed.traffic_class.name, placed.primary.sequences, tokens_to_reserve(placed)) == ("long", 6, 370 + 6 * 10)


def test_choices_share_their_prompts_full_blocks_in_the_size_rules():
    assert classify(801, n=25, max_tokens=31).primary.max_tokens == 31  # 50 shared blocks, and 2 for each
    ruling = refusal(801, n=25, max_tokens=32)
    assert (ruling.reason, ruling.param, ruling.retry_after_s) == ("exceeds_kv_capacity", "n", None)
    assert ruling.message.endswith("Lower n, or lower max_tokens to 31.")
    assert refusal(801, 801, max_tokens=1).param == "prompt"


def test_the_window_limits_each_sequence_and_a_quota_limits_their_sum():
    assert refusal(10, 990, max_tokens=11).reason == "exceeds_model_context"
    assert refusal(100, n=4, max_tokens=226, tenant="metered").reason == "exceeds_tenant_limit"
    assert classify(100, n=4, traffic_class="long", tenant="metered").primary.max_tokens == 225


def test_a_class_that_may_reduce_cuts_each_prompt_and_lowers_every_reply():
    candidate = classify(600, 100, 500, max_tokens=100, traffic_class="pliant", tenant="metered").primary
    assert [len(prompt.tokens) for prompt in candidate.prompts] == [400, 100, 400]
    assert [str(ruling.reduction) for ruling in candidate.rulings] == ["prompt_tokens=600->400", "max_tokens=100->33"]


@pytest.mark.parametrize("sharing", ["tenant", "none"])
def test_choices_are_forecast_and_run_with_one_prefill(sharing):
    backends = {"main": {"engine": {"kv_cache": {"prefix_sharing": sharing}}}}
    [one], [four] = (simulation_of(CLASSES, backends=backends).run([request(0, "long", 800, 40, n=n)]) for n in (1, 4))
    forecast, admission = four.admission.rulings[0].forecast, four.admission
    assert forecast.ttft_ms < 1.15 * one.admission.rulings[0].forecast.ttft_ms
    assert forecast.total_ms == pytest.approx(1000 * four.ended_s, rel=0.2)
    assert forecast.tpot_ms == pytest.approx(1000 * tpot_s(admission), rel=0.2)
    simulation = simulation_of(CLASSES, backends=backends)
    previewed = simulation.dispatcher.preview(simulation.classify(request(0, "long", 800, 40, n=4)))
    assert previewed.rulings[0].forecast.kv_peak_percent == pytest.approx(
        100 * admission.usage.peak_blocks / 2048, rel=0.1
    )
    assert (admission.prompt_tokens, admission.usage.cached_tokens, admission.usage.generated_tokens) == (800, 0, 160)


def test_it_takes_one_lease_and_is_charged_for_each_prompt_once_and_for_every_reply():
    simulation = simulation_of(CLASSES, tenants=TENANTS)
    [attempt] = simulation.run([request(0, "long", 100, 20, prompts=2, n=3, tenant="metered")])
    left = simulation.quotas.allowances(attempt.admission.classified.caller, simulation.clock())
    assert [allowance.remaining for allowance in left.values()] == [1000 - 200 - 120, 1]


def test_its_sequences_start_together_on_one_replica_once_there_are_slots_for_all():
    simulation = Simulation(contract_of(CLASSES), {"default": replace(hardware(sequences=4), replicas=2)})
    *earlier, several = simulation.run([*[request(0, "long", 20, 50)] * 4, request(0.3, "long", 20, 5, n=3)])
    assert decisions(several) == [("delay", "backend_busy")]
    assert several.admission.started_s >= min(attempt.ended_s for attempt in earlier)
    assert len({(child.replica, child.started_s) for child in several.admission.children}) == 1
    assert_idle(simulation, "long")


def test_a_tenant_gains_no_share_by_asking_for_many_replies_at_once():
    asked = [request(0, "long", 10, 40, n=n, tenant=f"n{n}") for n in (4, 1, 1, 1, 1) * 30]
    attempts = simulation_of(CLASSES, sequences=8).run(asked)
    early = [attempt for attempt in attempts if attempt.finish and attempt.ended_s < 15]
    several, single = (
        sum(each.admission.usage.generated_tokens for each in early if each.arrival.n == n) for n in (4, 1)
    )
    assert several == pytest.approx(single, rel=0.35)


def test_one_sequence_can_be_stopped_while_the_others_go_on():
    simulation = simulation_of(CLASSES)
    attempt = simulation.add(request(0, "long", 40, 100, n=3))
    simulation.clock.run(0.5)
    first = attempt.admission.children[0]
    stopped_at, attempt.finished_sequences = first.usage.generated_tokens, 1
    simulation.dispatcher.release(first)
    simulation.clock.run()
    assert 0 < stopped_at < 100
    assert [child.usage.generated_tokens for child in attempt.admission.children] == [stopped_at, 100, 100]
    assert_idle(simulation, "long")


@pytest.mark.parametrize(("at_s", "generated"), [(0.05, 200), (1.0, None)])
def test_a_sequence_given_back_restarts_the_request_only_if_none_has_answered(at_s, generated):
    simulation = simulation_of(CLASSES)
    attempt = simulation.add(request(0, "long", 100, 100, n=2))
    simulation.clock.run(at_s)
    simulation.dispatcher.job_returned("default", "", attempt.admission.children[1].id, None)
    simulation.clock.run()
    assert (attempt.finish and attempt.admission.usage.generated_tokens) == generated
    assert generated or attempt.refusal.reason == "backend_unavailable"
    assert_idle(simulation, "long")


@pytest.mark.parametrize("seed", range(4))
def test_with_cancels_deadlines_preemptions_and_a_crash_every_request_ends_once_and_nothing_leaks(seed):
    rng, ended = Random(seed), []
    classes = {
        "chat": traffic_class(priority="high", p95_ttft_ms=2000, p95_tpot_ms=200),
        "rest": traffic_class(p95_ttft_ms=3000, max_kv_percent=80, queue_policy="delay_or_route", route_to=["batch"]),
    }
    fleet = {"default": replace(hardware(blocks=80, sequences=8), replicas=2)}
    simulation = Simulation(contract_of(classes), fleet, seed, ended.append)
    simulation.clock.call_at(10, simulation.backends["default"].crash)
    simulation.clock.call_at(12, simulation.backends["default"].start)
    attempts = simulation.run(
        request(
            rng.uniform(0, 30),
            rng.choice(list(classes)),
            rng.randint(1, 150),
            rng.randint(1, 50),
            n=rng.choice([1, 2, 5]),
            prompts=rng.choice([1, 1, 3]),
            batch=rng.random() < 0.2,
            deadline_ms=rng.choice([None, None, None, 2500]),
            leaves_after_s=rng.choice([None, None, rng.uniform(0, 3)]),
        )
        for _ in range(100)
    )
    assert sorted(attempt.serial for attempt in ended) == list(range(100))
    served = [attempt for attempt in attempts if attempt.finish]
    assert len(served) > 30
    assert all(
        each.admission.usage.generated_tokens == each.arrival.sequences * each.arrival.output_tokens for each in served
    )
    assert_idle(simulation, "chat")
