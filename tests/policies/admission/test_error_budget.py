"""Admission's feedback from attainment, alone and through the real dispatcher and scheduler in virtual time."""

from math import exp

import pytest

from kvgate.lab.simulator import Simulation
from kvgate.lab.traffic import SteadySource, generate
from kvgate.policies.admission.error_budget import ErrorBudget, TtftMargin
from support.virtual import contract_of, decisions, hardware, request, simulation_of, traffic_class

CHAT = traffic_class(p95_ttft_ms=1500, p95_tpot_ms=30)


def budget_after(in_time=0, late=0, refused=0):
    budget = ErrorBudget()
    for was_late in [False] * in_time + [True] * late:
        budget.observe_miss(was_slow=True) if was_late else budget.observe_hit()
    for _ in range(refused):
        budget.observe_miss()
    return budget


@pytest.mark.parametrize("miss", ["late", "refused"])
def test_savings_outlast_three_misses_in_a_hundred_but_not_four(miss):
    assert budget_after(97, **{miss: 3}).saved > 0 == budget_after(96, **{miss: 4}).saved


def test_a_long_calm_saves_for_only_so_many_misses():
    assert budget_after(10_000).saved == 1
    assert budget_after(10_000, refused=20).saved > 0 == budget_after(10_000, refused=21).saved


def test_late_replies_tighten_the_tpot_target_by_up_to_a_tenth_and_refusals_do_not():
    shares = [budget_after(late=count).tpot_share for count in (0, 5, 10, 1000)]
    assert 1 == shares[0] > shares[1] > shares[2] > shares[3] == pytest.approx(0.9)
    assert budget_after(refused=1000).tpot_share == budget_after(1000).tpot_share == 1
    assert budget_after(late=5, refused=1000).tpot_share == shares[1]


def test_lower_priorities_may_risk_only_what_is_saved():
    owing, spent, saving = budget_after(late=10), budget_after(), budget_after(300)
    assert 0 < owing.risk(for_lower_priority=False) < spent.risk(for_lower_priority=False)
    assert owing.risk(for_lower_priority=True) < spent.risk(for_lower_priority=True) == 0
    assert 0 < saving.risk(for_lower_priority=True) < saving.risk(for_lower_priority=False)


def margin_after(count, forecast_share, was_late):
    margin = TtftMargin()
    for _ in range(count):
        margin.observe(forecast_share, 0.0, was_late=was_late)
    return margin


def test_the_margin_rises_with_each_miss_up_to_double():
    assert margin_after(1, 0.1, True).at(0) == pytest.approx(exp(0.1), rel=0.01)
    assert margin_after(100, 0.1, True).at(0) == pytest.approx(2)


def test_a_miss_that_was_foreseen_does_not_raise_the_margin():
    assert margin_after(100, 1.2, True).at(0) == 1


def test_only_close_calls_lower_the_margin():
    assert margin_after(100, 0.9, False).at(0) < 0.9
    assert margin_after(100, 0.4, False).at(0) == 1


@pytest.mark.parametrize(("forecast_share", "was_late"), [(0.1, True), (0.9, False)])
def test_the_margin_ages_back_to_one(forecast_share, was_late):
    margin = margin_after(100, forecast_share, was_late)
    assert margin.at(300) == pytest.approx(margin.at(0) ** 0.5)
    assert margin.at(3600) == pytest.approx(1, abs=0.001)


def calm(requests):
    """A gateway that has served this many chats one at a time."""
    simulation = Simulation(contract_of({"chat": CHAT}), {"default": hardware()}, fast_forward=True)
    assert all(each.kept_promise for each in simulation.run([request(2 * n, "chat", 10, 100) for n in range(requests)]))
    return simulation


def long_prompt_beside_replies(simulation, tokens):
    now_s = simulation.clock() + 1
    return simulation.run([*[request(now_s, "chat", 10, 100)] * 3, request(now_s + 0.2, "chat", tokens, 2)])


def flood(simulation):
    outcomes = simulation.run([request(simulation.clock() + 1, "chat", 100, 100)] * 40)
    assert sum(bool(each.refusal) for each in outcomes) > 20


def test_savings_serve_a_long_prompt_that_is_refused_once_refusals_have_spent_them():
    simulation = calm(400)
    assert all(each.kept_promise for each in long_prompt_beside_replies(simulation, 550))
    flood(simulation)
    simulation.run([request(simulation.clock() + 120, "chat", 10, 100)])  # so that only the balance remembers it
    *replies, long = long_prompt_beside_replies(simulation, 550)
    assert all(each.kept_promise for each in replies)
    assert decisions(long) == [("refuse", "budget_unreachable")]


def test_replies_that_were_late_tighten_the_pace_of_the_next():
    classes = {"chat": CHAT | {"priority": "low"}, "urgent": traffic_class(priority="high")}
    simulation = simulation_of(classes)
    *stalled, _ = simulation.run([*[request(0, "chat", 10, 30)] * 4, request(0.3, "urgent", 1000, 2)])
    assert not any(each.kept_promise for each in stalled)
    [later] = simulation.run([request(60, "chat", 10, 30)])
    assert later.admission.estimate.tpot_target_s < 0.99 * stalled[0].admission.estimate.tpot_target_s


def test_a_lower_priority_gives_way_for_as_long_as_much_of_a_higher_one_is_refused():
    def low_request(burst, at_s):
        classes = {"high": traffic_class(priority="high", p95_ttft_ms=1500), "low": traffic_class(p95_ttft_ms=3000)}
        arrivals = [request(0, "low", 1000, 2)]  # or it would be starved, and promoted
        arrivals += [request(3, "high", 10, 1000)] * 2 + [request(4, "high", 200, 2)] * burst
        return simulation_of(classes).run([*arrivals, request(at_s, "low", 10, 2)])[-1]

    assert low_request(burst=5, at_s=7).kept_promise
    assert "higher priority are being refused" in low_request(burst=30, at_s=7).refusal.message
    assert low_request(burst=30, at_s=20).kept_promise


def test_under_overload_refusals_come_at_once():
    classes = {"chat": traffic_class(p95_ttft_ms=1500, p95_tpot_ms=150), "extract": traffic_class(p95_ttft_ms=6000)}
    mix = [SteadySource("chat", 2, (40, 180), (10, 50)), SteadySource("extract", 1, (400, 800), (10, 30))]
    refused = [each for each in simulation_of(classes).run(generate(mix, 120, seed=1)) if each.refusal]
    assert len(refused) > 50
    assert sum(each.ended_s > each.arrival.at_s for each in refused) <= 0.02 * len(refused)


@pytest.mark.parametrize("prompts", [[100] * 6, [600], [300, 50, 50, 200]])
def test_a_burst_that_a_plain_server_serves_in_time_is_served_in_time(prompts):
    contract = contract_of({"chat": traffic_class(p95_ttft_ms=1500, p95_tpot_ms=60)})
    arrivals = [request(2 * n, "chat", 10, 60) for n in range(40)]
    arrivals += [request(78.2, "chat", tokens, 60) for tokens in prompts]
    for without_admission in (True, False):
        outcomes = Simulation(contract, {"default": hardware()}, without_admission=without_admission).run(arrivals)
        assert all(each.kept_promise for each in outcomes), without_admission


def test_one_callers_hopeless_prompts_do_not_tighten_the_pace_of_its_class():
    simulation = simulation_of({"chat": traffic_class(p95_ttft_ms=200, p95_tpot_ms=100)})
    *hopeless, last = simulation.run([request(5 * index, "chat", 1000 if index < 25 else 10) for index in range(26)])
    assert all(each.finish and not each.kept_promise for each in hopeless)
    assert last.admission.estimate.tpot_target_s == pytest.approx(0.099)
