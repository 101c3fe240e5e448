"""Each decision, through the real dispatcher and scheduler in virtual time."""

from dataclasses import replace

import pytest

from kvgate.policies.admission import controller
from kvgate.policies.attainment import ttft_s, within_budget
from support.virtual import assert_idle, contract_of, decisions, request, simulation_of, traffic_class

GUARD = {"guards": {"reject_if_kv_pressure_above_percent": 80}}
TWO_BACKENDS = {"backends": {"main": {"engine": {"model": "a/b"}}, "spare": {"engine": {"model": "a/c"}}}}
BUSY = ("delay", "backend_busy")


def burst(name, count, prompt=500, output=10, **keys):
    return [request(0.001 * index, name, prompt, output, **keys) for index in range(count)]


def test_a_burst_is_accepted_then_delayed_then_refused_at_once_and_all_admitted_are_on_time():
    simulation = simulation_of({"chat": traffic_class(p95_ttft_ms=5000)})
    outcomes = simulation.run(burst("chat", 10))
    served = [outcome for outcome in outcomes if outcome.finish]
    assert 3 <= len(served) <= 5
    assert decisions(outcomes[0]) == [("accept", None)]
    assert decisions(served[-1]) == [BUSY]
    assert all(outcome.kept_promise for outcome in served)
    refusal = outcomes[-1].refusal
    assert decisions(outcomes[-1]) == [("refuse", "budget_unreachable")]
    assert refusal.rule == "traffic_classes.chat.p95_ttft_ms"
    assert "5,000 ms" in refusal.message
    assert refusal.forecast.ttft_ms > 4000
    assert_idle(simulation, "chat")


def test_the_forecast_is_close_to_what_happens():
    outcomes = simulation_of({"chat": traffic_class(p95_ttft_ms=20_000, p95_tpot_ms=300)}).run(burst("chat", 12))
    for outcome in outcomes[2:]:
        assert outcome.admission.rulings[-1].forecast.ttft_ms / 1000 == pytest.approx(
            ttft_s(outcome.admission), rel=0.2
        )


def test_an_idle_backend_admits_what_will_miss_its_budget():
    [outcome] = simulation_of({"chat": traffic_class(p95_ttft_ms=100, p95_tpot_ms=1)}).run(burst("chat", 1, 2000))
    assert decisions(outcome) == [("accept", None)]
    assert outcome.finish
    assert not within_budget(outcome.admission)


def test_a_preview_gives_the_decision_and_changes_nothing():
    simulation = simulation_of({"chat": traffic_class(p95_ttft_ms=5000)})
    outcomes = [simulation.add(arrival) for arrival in burst("chat", 3)]
    simulation.clock.run(0.1)
    before = simulation.dispatcher.states()
    rulings = [
        simulation.dispatcher.preview(simulation.classify(request(0, "chat", n))).rulings for n in (200, 3000, 3000)
    ]
    assert [ruling.decision for [ruling] in rulings] == ["delay", "refuse", "refuse"]
    assert rulings[1] == rulings[2]
    assert simulation.dispatcher.states() == before
    simulation.clock.run()
    assert all(outcome.kept_promise for outcome in outcomes)


def test_waiters_start_by_priority():
    classes = {priority: traffic_class(priority=priority) for priority in ("high", "normal", "low")}
    arrivals = [
        *burst("high", 1, 3000),
        *(request(0.1 + i / 100, name, 900) for i, name in enumerate(reversed(classes))),
    ]
    low, normal, high = simulation_of(classes).run(arrivals)[1:]
    assert high.admission.usage.first_token_s < normal.admission.usage.first_token_s < low.admission.usage.first_token_s


def test_a_chat_overtakes_a_long_prefill_and_keeps_both_of_its_budgets():
    classes = {"chat": traffic_class(priority="high", p95_ttft_ms=1000, p95_tpot_ms=80), "long": traffic_class()}
    long, chat = simulation_of(classes).run([request(0, "long", 4000), request(1, "chat", 100, 40)])
    assert decisions(chat) == [("accept", None)]
    assert chat.kept_promise
    assert chat.admission.usage.last_token_s < long.admission.usage.first_token_s


def test_an_equal_priority_may_not_push_a_started_request_past_its_budget():
    classes = {"short": traffic_class(p95_ttft_ms=3000), "long": traffic_class(p95_ttft_ms=11_000)}
    shorts = [request(0.2 + index / 2, "short", 400) for index in range(16)]
    long, *others = simulation_of(classes).run([request(0, "long", 2500), *shorts])
    assert long.kept_promise
    assert others[0].admission.usage.first_token_s < long.admission.usage.first_token_s
    assert all(outcome.kept_promise or outcome.refusal for outcome in others)


def test_a_started_request_overtaken_beyond_hope_is_refused_rather_than_served_late():
    classes = {"chat": traffic_class(priority="high", p95_ttft_ms=3000), "long": traffic_class(p95_ttft_ms=6000)}
    simulation = simulation_of(classes)
    long, *chats = simulation.run([request(0, "long", 2000), *(request(1 + i / 2, "chat", 260) for i in range(28))])
    assert decisions(long) == [("accept", None), ("refuse", "budget_unreachable")]
    assert all(chat.kept_promise for chat in chats)
    assert_idle(simulation, "chat")


def test_a_waiter_is_refused_as_soon_as_it_would_be_far_too_late():
    classes = {"urgent": traffic_class(priority="high"), "chat": traffic_class(p95_ttft_ms=10_000)}
    simulation = simulation_of(classes)
    waiter = [simulation.add(arrival) for arrival in burst("chat", 5)][-1]
    for _ in range(3):
        simulation.add(request(0.5, "urgent", 4000))
    simulation.clock.run(3)
    assert decisions(waiter) == [BUSY, ("refuse", "budget_unreachable")]


def test_max_queue_ms_waits_past_the_budget_and_no_longer():
    simulation = simulation_of({"chat": traffic_class(p95_ttft_ms=2000, max_queue_ms=6000)})
    outcomes = simulation.run(burst("chat", 12))
    late = [outcome for outcome in outcomes if outcome.finish and not outcome.kept_promise]
    assert len(late) >= 3
    assert all(outcome.admission.started_s <= 6.1 for outcome in late)
    assert decisions(outcomes[-1]) == [BUSY, ("refuse", "queue_timeout")]
    assert outcomes[-1].refusal.rule == "traffic_classes.chat.max_queue_ms"
    assert_idle(simulation, "chat")


def test_a_waiter_that_will_be_a_little_late_is_served_rather_than_refused_late():
    classes = {"urgent": traffic_class(priority="high"), "chat": traffic_class(p95_ttft_ms=6000)}
    *chats, _ = simulation_of(classes).run([*burst("chat", 4), request(2, "urgent", 1500)])
    assert all(chat.finish for chat in chats)
    assert 6 < ttft_s(chats[-1].admission) < 12


@pytest.mark.parametrize(("prompt", "output", "sequences"), [(2000, 10, 128), (10, 1000, 1)])
def test_with_no_budget_a_request_waits_for_as_long_as_its_queue_moves(prompt, output, sequences):
    simulation = simulation_of({"any": traffic_class()}, sequences=sequences)
    simulation.backends["default"].slowdown = 5  # one reply then takes over a minute
    outcomes = simulation.run(burst("any", 8, prompt, output))
    assert all(outcome.finish for outcome in outcomes)
    assert outcomes[-1].admission.started_s > 120


def test_with_no_budget_a_request_times_out_when_its_queue_has_stood_still_for_a_minute():
    simulation = simulation_of({"any": traffic_class()})
    last = [simulation.add(arrival) for arrival in burst("any", 3, 2000)][-1]
    simulation.clock.call_at(1, simulation.backends["default"].crash)
    simulation.clock.run(59.9)
    assert not last.ended
    simulation.clock.run(60.2)
    assert last.refusal.reason == "backend_unavailable"


def test_a_backlog_with_no_budget_is_not_in_the_way_of_a_class_that_has_one():
    simulation = simulation_of({"any": traffic_class(), "chat": traffic_class(p95_ttft_ms=3000)})
    outcomes = simulation.run([*burst("any", 40, 2000), *(request(70 + 5 * index, "chat") for index in range(15))])
    assert all(outcome.kept_promise for outcome in outcomes)


def test_queue_policy_refuse_never_waits():
    _, second = simulation_of({"any": traffic_class(queue_policy="refuse")}).run(burst("any", 2, 3000))
    assert decisions(second) == [("refuse", "queue_full")]
    assert second.refusal.rule == "traffic_classes.any.queue_policy"


def test_a_full_queue_turns_away_the_weakest_claim(monkeypatch):
    monkeypatch.setattr(controller, "MAX_WAITING", 3)
    simulation = simulation_of({"high": traffic_class(priority="high"), "low": traffic_class(priority="low")})
    lows = [request(0.01 + index / 1000, "low") for index in range(4)]
    *_, displaced, surplus, high = simulation.run([request(0, "high", 3000), *lows, request(0.1, "high")])
    assert decisions(surplus) == [("refuse", "queue_full")]
    assert decisions(displaced) == [BUSY, ("refuse", "queue_full")]
    assert high.finish
    assert_idle(simulation, "low")


@pytest.mark.parametrize(("policy", "primary_waits"), [("delay_or_route", True), ("route", False)])
def test_overflow_is_routed_in_order_to_another_backend_and_then_to_the_batch_lane(policy, primary_waits):
    chat = traffic_class(p95_ttft_ms=4000, queue_policy=policy, route_to=["spare", "batch"])
    simulation = simulation_of({"chat": chat}, **TWO_BACKENDS)
    outcomes = simulation.run(burst("chat", 12))
    places = ["batch" if o.admission.in_batch_lane else o.admission.candidate.backend for o in outcomes]
    assert places == sorted(places, key=["main", "spare", "batch"].index)
    assert set(places) == {"main", "spare", "batch"}
    assert any(decisions(outcome) == [BUSY] for outcome in outcomes) == primary_waits
    assert all(outcome.kept_promise for outcome in outcomes if not outcome.admission.in_batch_lane)
    assert all(outcome.finish for outcome in outcomes)
    [route] = outcomes[-1].admission.rulings
    assert (route.decision, route.rule) == ("route", "traffic_classes.chat.route_to")
    assert_idle(simulation, "chat")


def test_the_batch_lane_costs_live_traffic_nothing():
    classes = {
        "chat": traffic_class(p95_ttft_ms=1000, p95_tpot_ms=100),
        "bulk": traffic_class(queue_policy="route", route_to=["batch"]),
    }
    simulation = simulation_of(classes, blocks=200, **GUARD)
    chats = [request(3 + index, "chat", 150, 20) for index in range(30)]
    outcomes = simulation.run([*burst("bulk", 12, 900, 100), *chats])
    assert all(outcome.admission.in_batch_lane and outcome.finish for outcome in outcomes[2:12])
    assert sum(outcome.kept_promise for outcome in outcomes[14:]) == 28
    assert_idle(simulation, "chat")


def test_a_reply_is_shortened_when_only_a_shorter_one_fits():
    chat = traffic_class(p95_ttft_ms=2000, reduce={"output": {"min_tokens": 50}})
    _, second = simulation_of({"chat": chat}, blocks=70).run(burst("chat", 2, 100, 800))
    [ruling] = second.admission.rulings
    assert (ruling.decision, ruling.rule) == ("reduce", "traffic_classes.chat.reduce.output")
    assert str(ruling.reduction) == "max_tokens=800->400"
    assert second.admission.usage.generated_tokens == 400
    assert within_budget(second.admission)


def test_shorter_replies_serve_more_callers_but_only_where_the_class_allows():
    def serve(**keys):
        simulation = simulation_of({"chat": traffic_class(p95_ttft_ms=1000, p95_tpot_ms=60, **keys)})
        arrivals = [*(request(index / 4, "chat", 30, 300) for index in range(160)), request(100, "chat", 30, 300)]
        return [outcome.admission.usage.generated_tokens for outcome in simulation.run(arrivals) if outcome.finish]

    whole, shortened = serve(), serve(reduce={"output": {"min_tokens": 40}})
    assert set(whole) == {300}
    assert len(shortened) > 1.5 * len(whole)
    assert min(shortened) >= 40
    assert shortened[-1] == 300


def test_a_request_that_would_pass_the_guard_is_delayed_unless_it_is_alone():
    simulation = simulation_of({"any": traffic_class()}, blocks=100, **GUARD)
    first, second, alone = simulation.run(
        [request(0, "any", 700, 100), request(2, "any", 700), request(9, "any", 1500)]
    )
    assert decisions(second) == [("delay", "kv_pressure")]
    assert second.admission.rulings[0].rule == "guards.reject_if_kv_pressure_above_percent"
    assert second.admission.started_s >= first.admission.usage.last_token_s
    assert decisions(alone) == [("accept", None)]


def test_above_the_guard_arrivals_are_routed_if_they_can_be_and_else_refused():
    classes = {"any": traffic_class(), "routed": traffic_class(queue_policy="delay_or_route", route_to=["spare"])}
    simulation = simulation_of(classes, blocks=100, **GUARD, **TWO_BACKENDS)
    _, refused, routed = simulation.run([request(0, "any", 1500), request(0, "any"), request(0, "routed")])
    assert decisions(refused) == [("refuse", "kv_pressure")]
    assert "94.0%" in refused.refusal.message
    assert decisions(routed) == [("route", "kv_pressure")]


@pytest.mark.parametrize("whose", ["class", "tenant"])
def test_a_kv_cap_holds_its_owner_back_and_nobody_else(whose):
    cap = {"max_kv_percent": 30}
    classes = {"big": traffic_class(**cap if whose == "class" else {}), "other": traffic_class()}
    tenants = {"a": {"quotas": cap} if whose == "tenant" else {"weight": 1}, "b": {"weight": 1}}
    simulation = simulation_of(classes, blocks=100, tenants=tenants)
    arrivals = [*burst("big", 2, 100, 300, tenant="a"), request(1, "other", 600, tenant="b")]
    first, second, other = simulation.run(arrivals)
    assert second.admission.rulings[0].rule.endswith("max_kv_percent")
    assert other.admission.usage.last_token_s < first.admission.usage.last_token_s <= second.admission.started_s


def test_lower_priorities_leave_blocks_for_a_higher_one():
    chat = {"max_prompt_tokens": 400, "max_output_tokens": 50, "priority": "high", "p95_ttft_ms": 2000}
    simulation = simulation_of({"chat": chat, "bulk": traffic_class(priority="low")}, blocks=100, **GUARD)
    *_, late_chat = simulation.run([*burst("bulk", 12, 200, 100), request(3, "chat", 380, 20)])
    assert decisions(late_chat) == [("accept", None)]


def test_small_requests_pass_a_large_one_only_for_a_while():
    simulation = simulation_of({"any": traffic_class(max_queue_ms=20_000)}, blocks=100)
    smalls = [request(index / 2, "any", 50, 150) for index in range(60)]
    large, *others = simulation.run([request(1.1, "any", 1400), *smalls])
    assert 10 < large.admission.started_s < 21
    assert others[5].admission.started_s < 3.5


def test_a_deadline_out_of_reach_is_refused_even_by_an_idle_backend():
    arrivals = [request(0, "any", 2000, deadline_ms=1000), request(1, "any", 10, 500, deadline_ms=1000)]
    *refused, fits = simulation_of({"any": traffic_class()}).run([*arrivals, request(2, "any", deadline_ms=1000)])
    assert [decisions(outcome) for outcome in refused] == [[("refuse", "deadline_unreachable")]] * 2
    assert all(outcome.refusal.retry_is_futile for outcome in refused)
    assert fits.finish


def test_a_deadline_that_only_load_puts_out_of_reach_is_worth_a_retry():
    _, hurried = simulation_of({"any": traffic_class()}).run(
        [request(0, "any", 3000), request(0, "any", deadline_ms=900)]
    )
    assert hurried.refusal.reason == "deadline_unreachable"
    assert not hurried.refusal.retry_is_futile


def test_a_deadline_is_not_judged_on_the_class_limit_before_any_reply_has_been_seen():
    arrival = replace(request(0, "any", deadline_ms=2000), max_tokens=None)
    assert simulation_of({"any": traffic_class()}).run([arrival])[0].finish


def test_a_deadline_that_passes_stops_the_request_and_frees_its_blocks():
    simulation = simulation_of({"any": traffic_class()})
    outcome = simulation.add(request(0, "any", 50, 100, deadline_ms=2500))
    simulation.clock.run(0.5)
    simulation.backends["default"].slowdown = 4
    simulation.clock.run(2.7)
    assert outcome.refusal.reason == "deadline_unreachable"
    assert 0 < outcome.admission.usage.generated_tokens < 100
    assert simulation.dispatcher.states()["default"].load.held_blocks == 0


def test_retries_at_the_stated_time_succeed():
    simulation = simulation_of({"chat": traffic_class(p95_ttft_ms=3000)})
    outcomes = [simulation.add(arrival) for arrival in burst("chat", 30)]
    simulation.clock.run(0.05)
    waits_s = [outcome.refusal.retry_after_s for outcome in outcomes if outcome.refusal]
    retries = simulation.run(request(wait_s, "chat", 500) for wait_s in waits_s)
    assert len(retries) > 20
    assert sum(outcome.kept_promise for outcome in retries) >= 0.9 * len(retries)
    assert min(waits_s) < 5
    assert max(waits_s) < 1.6 * len(outcomes)  # a request is a second of work


def test_a_dead_backend_fails_what_it_ran_and_its_waiters_start_when_it_returns():
    simulation = simulation_of({"any": traffic_class()})
    running, waiting = (simulation.add(arrival) for arrival in burst("any", 2, 3000))
    simulation.clock.run(1)
    simulation.backends["default"].crash()
    during = simulation.add(request(2, "any"))
    simulation.clock.run(5)
    simulation.backends["default"].start()
    simulation.clock.run()
    assert running.refusal.reason == during.refusal.reason == "backend_unavailable"
    assert waiting.finish
    assert_idle(simulation, "any")


def test_a_reload_keeps_the_queue_and_applies_the_new_guard():
    simulation = simulation_of({"any": traffic_class()}, blocks=400)
    outcomes = [simulation.add(arrival) for arrival in burst("any", 3, 3000)]
    simulation.clock.run(1)
    guards = {"reject_if_kv_pressure_above_percent": 20}
    simulation.dispatcher.reload(contract_of({"any": traffic_class()}, guards=guards))
    [after] = simulation.run([request(1.1, "any")])
    assert after.refusal.reason == "kv_pressure"
    assert all(outcome.finish for outcome in outcomes)
