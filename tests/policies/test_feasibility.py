"""What is said on paper of a contract and a profile, checked against the real policy and scheduler."""

import re

import pytest

from kvgate.costs.profile import Origin, Profile, ProfileCapacity
from kvgate.lab.traffic import SteadySource, generate
from kvgate.policies.contract.model import Mode
from kvgate.policies.feasibility import (
    TARGET_UTILIZATION,
    feasibility_findings,
    oversized_limits,
    size_backend,
    unkeepable_budgets,
)
from kvgate.policies.request import BackendLimits
from support.virtual import COSTS, contract_of, request, simulation_of, traffic_class

ROOMY = {"default": BackendLimits(8192, 2048, 16)}


def profile_of(blocks=2048, sequences=128):
    return Profile("m", "cpu", Origin.MEASURED, COSTS, ProfileCapacity(16 * blocks, 8192, 512, sequences, 1))


def findings(blocks=2048, **keys):
    return list(feasibility_findings(contract_of({"chat": traffic_class(**keys)}), {"default": profile_of(blocks)}))


def number_after(words, text):
    return int(re.search(rf"{words} ([\d,]*\d)", text)[1].replace(",", ""))


def test_budgets_that_an_idle_backend_could_keep_get_no_warning():
    contract = contract_of({"chat": traffic_class(p95_ttft_ms=15000, p95_tpot_ms=30), "any": traffic_class()})
    assert unkeepable_budgets(contract, {"default": COSTS}, ROOMY) == []


def test_an_observed_class_gets_no_warning_of_refusals():
    contract = contract_of({"chat": traffic_class(p95_ttft_ms=1000, max_prompt_tokens=9000)})

    def warnings(of):
        return [len(unkeepable_budgets(of, {"default": COSTS}, ROOMY)), len(oversized_limits(of, ROOMY))]

    assert (warnings(contract), warnings(contract.with_mode(Mode.OBSERVE))) == ([1, 1], [0, 0])


def test_each_budget_out_of_reach_gets_a_warning_with_the_numbers():
    contract = contract_of({"chat": traffic_class(p95_ttft_ms=1000, p95_tpot_ms=10)})
    first, tpot = unkeepable_budgets(contract, {"default": COSTS}, ROOMY)
    assert first.startswith("chat needs 4,000 prompt tokens a second for a 4,000-token prompt; backend default does ")
    assert "takes 25.7 ms" in tpot
    assert "no prompt is short enough" in tpot


@pytest.mark.parametrize("limits", [BackendLimits(128, 2048, 16), BackendLimits(8192, 8, 16)], ids=["window", "pool"])
def test_a_prompt_that_the_backend_cannot_hold_is_not_said_to_be_late(limits):
    contract = contract_of({"chat": traffic_class(p95_ttft_ms=1000)})
    assert unkeepable_budgets(contract, {"default": COSTS}, ROOMY)
    assert unkeepable_budgets(contract, {"default": COSTS}, {"default": limits}) == []


@pytest.mark.parametrize("budget", [{"p95_ttft_ms": 2000}, {"p95_tpot_ms": 20, "max_output_tokens": 100}])
def test_the_largest_prompt_said_to_fit_is_where_the_engine_starts_to_be_late(budget):
    [found] = findings(**budget)
    fits = number_after("fits is", found.message)
    arrivals = [request(100 * i, "chat", int(share * fits), 100) for i, share in enumerate((0.85, 1.15))]
    attempts = simulation_of({"chat": traffic_class(**budget)}).run(arrivals)
    assert [attempt.kept_promise for attempt in attempts] == [True, False]
    assert findings(**budget, max_prompt_tokens=fits) == []
    assert len(findings(**budget, max_prompt_tokens=fits + 1)) == 1


@pytest.mark.parametrize("key", ["p95_ttft_ms", "p95_tpot_ms"])
@pytest.mark.parametrize("budget_ms", [10, 20])
def test_the_budget_that_is_suggested_passes(key, budget_ms):
    [found] = findings(**{key: budget_ms})
    assert findings(**{key: number_after("at least", found.help)}) == []


@pytest.mark.parametrize(
    ("keys", "holder"),
    [
        ({"max_prompt_tokens": 8000}, "window on backend default holds 8,192"),
        ({"blocks": 100}, "KV pool of backend default holds 1,600"),
        ({"max_kv_percent": 10}, "max_kv_percent of the KV pool of backend default holds 3,276"),
    ],
)
def test_a_request_too_large_for_its_backend_is_found_unless_its_prompt_may_be_cut(keys, holder):
    [found] = findings(**keys)
    assert (found.code, holder in found.message) == ("too-large", True)
    assert findings(**keys, reduce={"prompt": "keep_tail"}) == []


def test_a_route_to_a_larger_backend_makes_room():
    classes = {"chat": traffic_class(backend="small", queue_policy="route", route_to=["large"])}
    contract = contract_of(classes, backends={"small": {}, "large": {}})
    assert not list(feasibility_findings(contract, {"small": profile_of(100), "large": profile_of()}))


@pytest.mark.parametrize(
    ("limit", "prompt", "output", "sizes"),
    [
        ("prefill", 300, 8, {}),
        ("decode", 20, 80, {}),
        ("kv", 90, 30, {"blocks": 18}),
        ("sequences", 10, 30, {"sequences": 2}),
    ],
)
def test_traffic_at_the_target_utilization_is_served_and_traffic_past_full_is_not(limit, prompt, output, sizes):
    promise = traffic_class(max_prompt_tokens=prompt, max_output_tokens=output, p95_ttft_ms=3000, p95_tpot_ms=100)
    expected = {"requests_per_minute": 60, "prompt_tokens": prompt, "output_tokens": output}
    sizing = size_backend(contract_of({"chat": promise | {"expected": expected}}), "default", profile_of(**sizes), 1)
    assert sizing.limited_by == limit

    def attainment(utilization):
        per_s = utilization / sizing.utilization
        arrivals = generate([SteadySource("chat", per_s, (prompt, prompt), (output, output))], 80 / per_s, seed=1)
        attempts = simulation_of({"chat": promise}, **sizes).run(arrivals)
        return sum(attempt.kept_promise for attempt in attempts) / len(attempts)

    assert attainment(TARGET_UTILIZATION) >= 0.95 > attainment(1.5)


def test_expected_traffic_counts_on_its_classs_backend_or_else_the_first():
    expected = {"requests_per_minute": 30, "prompt_tokens": 300, "output_tokens": 50}
    classes = {"a": traffic_class(expected=expected), "b": traffic_class(expected=expected, backend="two")}
    contract = contract_of(classes, backends={"one": {}, "two": {}, "three": {}})
    one, two, three = (size_backend(contract, name, profile_of(), n) for n, name in enumerate(contract.backends, 1))
    assert one.utilization == pytest.approx(2 * two.utilization)
    assert (one.replicas_needed, two.replicas_needed, three.replicas_needed) == (1, 1, None)
