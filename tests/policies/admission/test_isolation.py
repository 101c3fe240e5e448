"""One tenant's or class's trouble stays its own."""

from dataclasses import replace

import pytest

from kvgate.lab.traffic import Arrival, SteadySource, generate
from support.virtual import assert_idle, decisions, request, simulation_of, traffic_class

GUARDS = {"reject_if_kv_pressure_above_percent": 92}
CHAT = {"max_prompt_tokens": 200, "max_output_tokens": 50, "p95_ttft_ms": 2000}


def chats(seconds, from_s=0.0, per_second=0.5):
    arrivals = generate([SteadySource("chat", per_second, (40, 180), (10, 50), "modest")], seconds, seed=1)
    return [replace(arrival, at_s=arrival.at_s + from_s) for arrival in arrivals]


def of_modest(outcomes):
    return [outcome for outcome in outcomes if outcome.arrival.tenant == "modest"]


def all_kept(outcomes):
    return bool(outcomes) and all(outcome.kept_promise for outcome in outcomes)


@pytest.mark.parametrize("priority", ["high", "normal"])
def test_waiters_held_by_their_own_kv_cap_are_in_nobodys_way(priority):
    classes = {"jobs": traffic_class(priority=priority, max_queue_ms=600_000), "chat": CHAT}
    tenants = {"capped": {"quotas": {"max_kv_percent": 2}}, "modest": {"weight": 1}}
    simulation = simulation_of(classes, tenants=tenants)
    jobs = [request(0, "jobs", 100, 400, tenant="capped") for _ in range(25)]
    outcomes = simulation.run([*jobs, *chats(60, from_s=1)])
    assert all_kept(outcomes)


def test_tenants_take_turns_under_a_class_kv_cap():
    simulation = simulation_of({"jobs": traffic_class(max_kv_percent="1%")})
    flood = [request(0, "jobs", 100, 100, tenant="flood") for _ in range(20)]
    *_, modest = simulation.run([*flood, request(5, "jobs", 100, 100, tenant="modest")])
    assert modest.admission.started_s < 9


def test_a_waiter_held_by_its_tenants_kv_cap_passes_its_place_under_the_classs_on():
    classes = {"jobs": traffic_class(max_kv_percent="1%"), "other": traffic_class()}
    tenants = {"capped": {"quotas": {"max_kv_percent": 3}}, "*": {"weight": 1}}
    arrivals = [request(0, "other", 20, 900, tenant="capped")]
    arrivals += [request(0.1 + i / 10, "jobs", 100, 100, tenant=name) for i, name in enumerate(["a", "capped", "b"])]
    hog, _, capped, last = simulation_of(classes, tenants=tenants).run(arrivals)
    assert last.admission.started_s < hog.admission.usage.last_token_s <= capped.admission.started_s


def test_lower_priorities_leave_sequence_slots_for_a_higher_one():
    classes = {"chat": CHAT | {"priority": "high"}, "bulk": traffic_class(priority="low")}
    bulk = [request(0, "bulk", 5, 300) for _ in range(40)]
    assert all_kept(of_modest(simulation_of(classes, sequences=20).run([*bulk, *chats(30, 1, per_second=0.3)])))


def test_low_priority_replies_that_outgrow_their_forecast_do_not_trip_the_guard_against_chats():
    classes = {"chat": CHAT | {"priority": "high"}, "bulk": traffic_class(priority="low")}
    short = [Arrival(index / 2, 20, 10, 1000, "bulk") for index in range(20)]
    long = [request(11 + index / 10, "bulk", 50, 1000) for index in range(16)]
    simulation = simulation_of(classes, blocks=300, guards=GUARDS)
    outcomes = simulation.run([*short, *long, *chats(150, from_s=11)])
    assert simulation.backends["default"].preemptions
    assert all_kept(of_modest(outcomes))
    assert all(outcome.finish for outcome in outcomes if outcome.admission.started_s is not None)


def test_cancels_do_not_teach_that_replies_are_short():
    cancels = [request(index, "any", 20, 900, leaves_after_s=0.2) for index in range(20)]
    *_, too_late = simulation_of({"any": traffic_class()}).run(
        [*cancels, request(21, "any", 20, 900, deadline_ms=3000)]
    )
    assert decisions(too_late) == [("refuse", "deadline_unreachable")]


def test_a_low_priority_tpot_does_not_hold_back_a_high_priority_prefill():
    classes = {"chat": CHAT | {"priority": "high"}, "stream": traffic_class(priority="low", p95_tpot_ms=22)}
    assert all_kept(of_modest(simulation_of(classes).run([request(0, "stream", 10, 1000), *chats(15, from_s=1)])))


def test_a_tpot_that_nothing_could_keep_does_not_make_the_backend_serial():
    outcomes = simulation_of({"chat": CHAT | {"p95_tpot_ms": 14}}).run(chats(30, per_second=2))
    assert all(outcome.finish for outcome in outcomes)


@pytest.mark.parametrize("seed", range(3))
def test_a_floods_refusals_do_not_shorten_a_modest_tenants_replies(seed):
    chat = CHAT | {"p95_tpot_ms": 100, "reduce": {"output": {"min_tokens": 5}}}
    flood = generate([SteadySource("chat", 20, (20, 40), (50, 50), "flood")], 30, seed=2)
    outcomes = simulation_of({"chat": chat}, seed=seed).run([*flood, *chats(25, from_s=3)])
    assert any(outcome.finish and outcome.admission.candidate.max_tokens < 50 for outcome in outcomes[: len(flood)])
    modest = of_modest(outcomes)
    assert all(each.admission.candidate.max_tokens == each.arrival.max_tokens for each in modest)
    assert sum(not each.kept_promise for each in modest) <= 1  # the engine's noise decides one that is near its budget


def test_a_floods_refusals_do_not_lengthen_another_tenants_retry_after():
    flood = [request(0, "chat", 150, 30, tenant="flood") for _ in range(300)]
    outcomes = simulation_of({"chat": CHAT}).run([*flood, *[request(0.5, "chat", 190, 30, tenant="modest")] * 8])
    assert outcomes[len(flood) - 1].refusal.retry_after_s > 50
    assert 0 < max(outcome.refusal.retry_after_s for outcome in of_modest(outcomes) if outcome.refusal) < 12


def test_a_request_that_finds_no_spare_capacity_leaves_the_batch_lane_after_ten_minutes():
    classes = {"busy": traffic_class(), "bulk": traffic_class(queue_policy="route", route_to=["batch"])}
    simulation = simulation_of(classes)
    bulk, *_ = simulation.run([request(10, "bulk"), *(request(5 * index, "busy", 4000, 1) for index in range(125))])
    assert decisions(bulk) == [("route", "backend_busy"), ("refuse", "queue_timeout")]
    assert_idle(simulation, "busy")
