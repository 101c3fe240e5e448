"""Attainment under overload, in virtual time. The machine's speed is simulated, so nothing here is timed."""

from dataclasses import replace
from random import Random

import pytest

from kvgate.lab.traffic import Arrival, SteadySource, generate
from support.virtual import assert_idle, request, simulation_of, traffic_class

CLASSES = {
    "chat": traffic_class(
        max_prompt_tokens=200, max_output_tokens=50, priority="high", p95_ttft_ms=1500, p95_tpot_ms=150
    ),
    "extract": traffic_class(p95_ttft_ms=6000, p95_tpot_ms=300),
    "summary": traffic_class(p95_ttft_ms=25_000),
}
GUARDS = {"reject_if_kv_pressure_above_percent": 90}
CHAT = SteadySource("chat", 0.5, (40, 180), (10, 50))
# Together about all that the machine can do.
MIX = [CHAT, SteadySource("extract", 0.2, (400, 800), (10, 30)), SteadySource("summary", 0.08, (1500, 2600), (30, 80))]


def of_class(outcomes, name):
    return [outcome for outcome in outcomes if outcome.arrival.traffic_class == name and not outcome.cancelled]


def share_kept(outcomes):
    return sum(outcome.kept_promise for outcome in outcomes) / len(outcomes)


def tokens_served(outcomes):
    return sum(outcome.admission.context_tokens for outcome in outcomes if outcome.kept_promise)


def assert_promises_kept(outcomes):
    assert share_kept(of_class(outcomes, "chat")) >= 0.95
    assert share_kept([outcome for outcome in outcomes if outcome.finish]) >= 0.95
    for name in CLASSES:  # a burst of chats can make any admitted request of a lower priority late
        served = [outcome for outcome in of_class(outcomes, name) if outcome.finish]
        assert sum(not outcome.kept_promise for outcome in served) <= 0.1 * len(served) + 2 < len(served)


def test_at_light_load_nothing_is_refused():
    assert share_kept(simulation_of(CLASSES, guards=GUARDS).run(generate(MIX, 200, seed=1, rate=0.3))) == 1


@pytest.mark.parametrize("rate", [1, 2, 4])
def test_under_overload_chats_are_served_few_are_late_and_the_machine_stays_busy(rate):
    simulation = simulation_of(CLASSES, guards=GUARDS)
    outcomes = simulation.run(generate(MIX, 240, seed=rate, rate=rate))
    assert_promises_kept(outcomes)
    assert tokens_served(outcomes) > 0.6 * 500 * 240
    assert_idle(simulation, "chat")


def test_a_waiter_is_not_made_late_by_a_stream_of_tighter_budgets_at_its_priority():
    summaries = [request(0, "summary", 2500, 2) for _ in range(2)]
    extractions = [request(0.5 + index, "extract", 500, 2) for index in range(40)]
    outcomes = simulation_of(CLASSES).run(summaries + extractions)
    assert share_kept(of_class(outcomes, "summary")) == 1
    assert share_kept([outcome for outcome in outcomes if outcome.finish]) == 1 > share_kept(outcomes) > 0.6


def test_when_blocks_bind_few_are_served_late_and_few_refusals_come_late():
    classes = {"long": traffic_class(p95_ttft_ms=12_000, max_output_tokens=400)}
    arrivals = generate([SteadySource("long", 0.8, (100, 700), (100, 400))], 500, seed=1)
    outcomes = simulation_of(classes, blocks=200).run(arrivals)
    refused_after_s = [outcome.ended_s - outcome.arrival.at_s for outcome in outcomes if outcome.refusal]
    assert 0 < sum(seconds > 0 for seconds in refused_after_s) < 0.05 * len(refused_after_s)
    assert share_kept([outcome for outcome in outcomes if outcome.finish]) >= 0.98


def test_a_small_pool_with_cancels_serves_every_class_and_leaks_nothing():
    rng = Random(0)
    arrivals = [
        replace(arrival, leaves_after_s=rng.uniform(0, 4)) if rng.random() < 0.2 else arrival
        for arrival in generate(MIX, 240, seed=5)
    ]
    simulation = simulation_of(CLASSES, blocks=230, guards=GUARDS)
    assert_promises_kept(simulation.run(arrivals))
    assert_idle(simulation, "chat")


def test_the_budgets_hold_again_seconds_after_the_machine_halves_in_speed():
    simulation = simulation_of(CLASSES, guards=GUARDS)
    simulation.clock.call_at(40, lambda: setattr(simulation.backends["default"], "slowdown", 2))
    outcomes = simulation.run(generate([CHAT], 80, seed=1, rate=12))
    admitted = [outcome for outcome in outcomes if outcome.finish and outcome.arrival.at_s > 43]
    assert len(admitted) > 50
    assert share_kept(admitted) >= 0.97


@pytest.mark.parametrize("sequences", [128, 8], ids=["prefill-bound", "decode-bound"])
@pytest.mark.parametrize("budget", [{"p95_ttft_ms": 15_000}, {}], ids=["with a budget", "without"])
def test_a_low_priority_keeps_a_share_under_a_flood_of_chats(budget, sequences):
    classes = {"chat": CLASSES["chat"], "low": traffic_class(priority="low", **budget)}
    sources = [replace(CHAT, per_second=8), SteadySource("low", 0.2, (900, 1100), (10, 30))]
    outcomes = simulation_of(classes, sequences=sequences).run(generate(sources, 200, seed=1))
    during = [outcome for outcome in outcomes if outcome.finish and 20 < outcome.admission.usage.last_token_s < 200]
    assert 0.02 < tokens_served(of_class(during, "low")) / tokens_served(during) < 0.2


def test_a_flooding_tenant_does_not_hurt_a_modest_one():
    sources = [replace(CHAT, tenant="flood", per_second=40), replace(CHAT, tenant="modest")]
    outcomes = simulation_of(CLASSES).run(generate(sources, 60, seed=1))
    assert share_kept([outcome for outcome in outcomes if outcome.arrival.tenant == "modest"]) >= 0.95
    assert share_kept([outcome for outcome in outcomes if outcome.finish]) >= 0.95


def test_saturating_tenants_share_tokens_by_weight_whatever_their_request_sizes():
    sources = [
        SteadySource("extract", 6, (100, 200), (10, 30), "heavy"),
        SteadySource("extract", 2, (300, 500), (10, 30), "light"),
    ]
    tenants = {"heavy": {"weight": 3}, "light": {"weight": 1}}
    outcomes = simulation_of(CLASSES, tenants=tenants).run(generate(sources, 200, seed=1))
    heavy, light = (tokens_served([o for o in outcomes if o.arrival.tenant == name]) for name in tenants)
    assert heavy / light == pytest.approx(3, rel=0.1)


def test_the_pool_is_shared_out_by_observed_reply_lengths_rather_than_the_worst_case():
    arrivals = [Arrival(index / 4, 30, 60, max_tokens=1000, traffic_class="any") for index in range(200)]
    simulation = simulation_of({"any": traffic_class(p95_ttft_ms=1000)}, blocks=80)
    assert share_kept(simulation.run(arrivals)[100:]) == 1
    assert simulation.backends["default"].preemptions == 0


def random_contract(rng):
    classes = {}
    for index in range(3):
        options = {
            "p95_ttft_ms": rng.choice([300, 2000, 8000]),
            "p95_tpot_ms": rng.choice([10, 60, 300]),
            "max_queue_ms": rng.choice([500, 9000]),
            "max_kv_percent": 70,
            "reduce": {"output": {"min_tokens": 5}},
        }
        keys = {key: value for key, value in options.items() if rng.random() < 0.5}
        keys["queue_policy"] = rng.choice(["delay", "delay_or_route", "route", "refuse"])
        if "route" in keys["queue_policy"]:
            keys["route_to"] = rng.sample(["spare", "batch"], rng.randint(1, 2))
        classes[f"c{index}"] = traffic_class(priority=rng.choice(["high", "normal", "low"]), **keys)
    return classes


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_exactly_once_whatever_the_contract_and_the_faults(seed):
    rng = Random(seed)
    backends = {"main": {"engine": {"model": "a/b"}}, "spare": {"engine": {"model": "a/c"}}}
    simulation = simulation_of(
        random_contract(rng), blocks=60, sequences=6, backends=backends, guards=GUARDS, seed=seed
    )
    victim, crash_s = simulation.backends[rng.choice(list(backends))], rng.uniform(0, 20)
    simulation.clock.call_at(crash_s, victim.crash)
    simulation.clock.call_at(crash_s + 2, victim.start)
    arrivals = [
        Arrival(
            at_s=rng.uniform(0, 15),
            prompt_tokens=rng.randint(1, 500),
            output_tokens=rng.randint(1, 150),
            max_tokens=rng.choice([None, 20, 150]),
            traffic_class=f"c{rng.randrange(3)}",
            tenant=rng.choice("abc"),
            deadline_ms=rng.choice([None, None, 3000]),
            leaves_after_s=rng.choice([None, None, rng.uniform(0, 3)]),
        )
        for _ in range(50)
    ]
    outcomes = simulation.run(arrivals)
    assert all(outcome.ended for outcome in outcomes)
    assert all(0 < outcome.refusal.retry_after_s <= 60 for outcome in outcomes if outcome.refusal)
    assert_idle(simulation, "c0")


@pytest.mark.parametrize("keys", [{}, {"reduce": {"output": {"min_tokens": 8}}}])
def test_requests_refused_while_a_backend_is_down_count_as_demand(keys):
    def demand_replicas(is_down):
        simulation = simulation_of({"chat": traffic_class(**keys)})
        if is_down:
            simulation.backends["default"].crash()
        simulation.add(request(0, "chat"))
        simulation.clock.run(0)
        return simulation.dispatcher.states()["default"].demand_replicas

    assert demand_replicas(is_down=True) == demand_replicas(is_down=False) > 0
