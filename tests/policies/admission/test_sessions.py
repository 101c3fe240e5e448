"""Admission of sessions, through the real dispatcher and schedulers in virtual time."""

from collections import Counter
from dataclasses import replace
from math import inf
from random import Random

import pytest

from kvgate.lab.simulator import Simulation
from kvgate.lab.traffic import Arrival
from kvgate.lab.traffic.arrival import ScriptedTurn, SessionScript
from kvgate.policies.admission import sessions
from kvgate.policies.admission.session_demand import ClassSessions, Session, View
from kvgate.policies.contract.model import Priority
from support.virtual import contract_of, decisions, hardware, request, traffic_class

# The machine can keep this budget for about a dozen of these sessions, which last about half a minute.
AGENT = traffic_class(p95_ttft_ms=1500, p95_tpot_ms=60)
TWO_BACKENDS = {"backends": {name: {"engine": {"model": "m"}} for name in ("main", "spare")}}


class Gateway:
    """A simulation that keeps every attempt."""

    def __init__(self, classes=None, replicas=1, blocks=2048, **keys):
        self.ended = []
        contract = contract_of(classes or {"agent": AGENT}, **keys)
        fleet = dict.fromkeys(contract.backends, replace(hardware(blocks), replicas=replicas))
        self.simulation = Simulation(contract, fleet, 0, self.ended.append, fast_forward=True)

    def play(self, arrivals, until_s=inf):
        for arrival in arrivals:
            self.simulation.add(arrival)
        self.simulation.clock.run(until_s)
        return self

    def counts(self):
        return next(iter(self.simulation.dispatcher.states().values())).sessions

    def preview(self, arrival):
        return self.simulation.dispatcher.preview(self.simulation.classify(arrival))

    def fates(self, tenant=None):
        fates = Counter()
        for each in self.ended:
            if each.arrival.script and tenant in (None, each.arrival.tenant):
                if each.refusal:
                    fates["broken" if each.arrival.turn else "refused"] += 1
                else:
                    fates.update(turns=1, late=int(not each.kept_promise), finished=int(each.arrival.script.is_at_end))
        return fates


def session(at_s, name, turns=8, pause_s=2.0, prompt=100, added=40, output=24, of_class="agent", **keys):
    rng = Random(name)
    later = [ScriptedTurn(pause_s * rng.uniform(0.5, 1.5), added, output, output) for _ in range(turns - 1)]
    script = SessionScript(tuple(later))
    return Arrival(at_s, prompt, output, output, of_class, session=name, script=script, **keys)


def stream(per_second, until_s, from_s=0.0, **keys):
    starts = [from_s + index / per_second for index in range(int(per_second * (until_s - from_s)))]
    return [session(at_s, f"{keys.get('tenant')} {at_s}", **keys) for at_s in starts]


def turn(at_s, name, **keys):
    return request(at_s, "agent", **keys, session=name)


def reasons(attempts):
    return Counter(each.refusal.reason for each in attempts if each.refusal)


@pytest.fixture(scope="module")
def overloaded():
    return Gateway().play(stream(1, 120))


def test_under_overload_new_sessions_are_refused_and_those_begun_finish(overloaded):
    fates = overloaded.fates()
    assert fates["broken"] == 0
    assert fates["finished"] > 35
    assert reasons(overloaded.ended)["sessions_full"] > 40
    assert fates["late"] <= 0.05 * fates["turns"]


def test_twice_the_overload_finishes_about_as_many(overloaded):
    assert Gateway().play(stream(2, 120)).fates()["finished"] >= 0.95 * overloaded.fates()["finished"]


def test_below_capacity_no_session_is_refused():
    assert Gateway().play(stream(0.25, 120)).fates() == Counter(turns=240, finished=30)


def test_an_idle_backend_refuses_nobody_for_work_that_is_over():
    abandoned = [request(at_s, "agent", prompt=4000, leaves_after_s=0.5) for at_s in range(30, 38)]
    gateway = Gateway({"agent": traffic_class()}).play([session(0, "slow", pause_s=20), *abandoned, session(39, "new")])
    assert (reasons(gateway.ended), gateway.fates()["finished"]) == ({}, 2)


def test_paused_sessions_may_outgrow_the_pool_if_their_history_is_cheap_to_prefill():
    chats = stream(0.4, 200, turns=3, pause_s=40, added=10, output=8)  # 32 live, with twice the pool's tokens
    fates = Gateway(blocks=100).play(chats).fates()
    assert fates["finished"] >= 0.95 * len(chats)
    assert fates["late"] <= 0.05 * fates["turns"]


@pytest.mark.parametrize(("ended", "may_last_longer"), [(1, True), (4, False)])
def test_it_takes_a_few_ends_to_show_how_long_sessions_last(ended, may_last_longer):
    of_class = ClassSessions(contract_of({"agent": AGENT}).traffic_classes["agent"], next(iter(Priority)))
    for index, turns in enumerate([10] * ended + [5] * 20):
        each = Session(of_class, "tenant", 1.0, tokens=100, reply_tokens=10, paused_s=0.0)
        while each.turn < turns:
            of_class.observe_return(each, 200, 1.0)
            each.turn += 1
        each.paused_s = 0.0 if index < ended else None
        of_class.hold(each)
    of_class.expire(60.0)
    turns_to_the_peak = of_class.outlook(View.WARY_PEAK, None)[-1].tokens / 100 - 1
    assert (turns_to_the_peak > 7) == may_last_longer


def told_and_true_wait_s(at_s):
    """The Retry-After of the last of a burst, and the time until there is room if nobody else takes it."""
    gateway = Gateway().play(stream(1, at_s), until_s=at_s)
    burst = [session(at_s, f"burst {index}", prompt=10) for index in range(8)]
    refused = [each for each in gateway.play(burst, until_s=at_s + 0.01).ended if each.arrival in burst]
    assert set(reasons(refused)) == {"sessions_full"}
    for waited_s in range(1, 30):  # sessions that began together end together
        gateway.play([], until_s=at_s + waited_s)
        if gateway.preview(session(0, "retry", prompt=10)).rulings[-1].decision != "refuse":
            return refused[-1].refusal.retry_after_s, waited_s
    pytest.fail("no room came")


def test_retry_after_is_about_the_mean_time_until_there_is_room():
    told_s, true_s = zip(*map(told_and_true_wait_s, range(50, 86, 3)), strict=True)  # sessions end by chance
    assert max(told_s) < 10
    assert 1 / 1.5 < sum(true_s) / sum(told_s) < 1.5


def test_a_later_turn_runs_late_where_a_first_turn_is_refused():
    arrivals = [turn(0, "begun"), request(5, "agent", 600), turn(5, "new", prompt=600), turn(5, "begun", prompt=700)]
    *_, new, begun = Gateway().simulation.run(arrivals)
    assert decisions(new) == [("refuse", "budget_unreachable")]
    assert (begun.admission.continues_session, bool(begun.finish), begun.kept_promise) == (True, True, False)


def test_only_one_request_at_a_time_is_the_turn_of_a_name():
    _, *together = Gateway().simulation.run([turn(0, "shared"), *(turn(5, "shared") for _ in range(4))])
    assert [each.admission.continues_session for each in together] == [True, False, False, False]


def test_a_few_side_calls_of_a_begun_session_get_in_where_new_sessions_do_not():
    gateway = Gateway().play([*stream(1, 60), turn(0, "main"), turn(30, "main")], until_s=60)
    new = [turn(60, f"new {index}", prompt=10, output=2) for index in range(12)]
    calls = [turn(60, "main", prompt=10, output=2) for _ in range(sessions.MAX_SIDE_CALLS + 2)]
    gateway.play([*new, turn(60, "main", prompt=200), *calls], until_s=60.001)
    assert reasons(each for each in gateway.ended if each.arrival in new)["sessions_full"]
    assert reasons(each for each in gateway.ended if each.arrival in calls)["sessions_full"] == 2
    assert not gateway.play([]).simulation.dispatcher.states()["default"].admission


def test_the_retry_of_a_turn_is_not_one_more_turn():
    arrivals = [turn(0, "one"), turn(2, "one", prompt=900, leaves_after_s=0.01), turn(3, "one"), turn(5, "one")]
    assert [each.admission.turn.number for each in Gateway().simulation.run(arrivals)] == [1, 2, 2, 3]


def test_sessions_that_never_pause_are_still_counted():
    assert reasons(Gateway().play(stream(1, 60, pause_s=0)).ended)["sessions_full"] > 10


def test_one_shot_requests_beside_a_rare_session_are_not_counted_as_paused():
    lone = [turn(12 + index / 2, f"lone {index}", prompt=10, output=2) for index in range(400)]
    counts = Gateway().play([turn(0, "one"), turn(10, "one"), *lone]).counts()["agent"]
    assert counts == (0, 0, 0)


def test_a_late_turn_does_not_yield_to_requests_that_have_much_longer():
    gateway = Gateway({"agent": AGENT, "summary": traffic_class(p95_ttft_ms=20_000)})
    arrivals = [turn(0, "begun"), request(5, "summary", 1500, 2), turn(5.1, "begun", prompt=900)]
    _, summary, late = gateway.simulation.run(arrivals)
    assert (summary.kept_promise, late.kept_promise) == (True, False)
    assert late.admission.usage.first_token_s < summary.admission.usage.first_token_s


def test_in_surplus_no_session_is_let_in_that_would_push_the_others_out_of_the_cache():
    classes = {"agent": traffic_class(p95_ttft_ms=2500, p95_tpot_ms=250)}
    gateway = Gateway(classes, blocks=190).play(stream(1.5, 120, turns=6, pause_s=1.5, output=16))
    later = [each for each in gateway.ended if each.arrival.turn and each.arrival.at_s > 40]
    assert sum(each.admission.usage.cached_tokens for each in later) > 0.7 * sum(e.arrival.prompt_tokens for e in later)


def test_room_and_kv_are_kept_for_a_time_learned_from_the_pauses():
    gateway = Gateway().play([session(0, "one", turns=12, pause_s=4)])
    last, counts = gateway.ended[-1], gateway.counts()["agent"]
    assert 4 < last.admission.keep_kv_s < 8
    assert (counts.live, counts.paused, counts.kept_tokens) == (1, 1, last.arrival.prompt_tokens)
    gateway.play([], until_s=last.ended_s + last.admission.keep_kv_s + 0.1)
    assert gateway.counts()["agent"] == (0, 0, 0)


def test_a_session_is_known_for_longer_than_it_holds_room_but_not_for_ever():
    times_s = 0, 2, 200, 210 + sessions.MAX_PAUSE_S
    attempts = Gateway().simulation.run([turn(at_s, "slow") for at_s in times_s])
    assert [each.admission.turn.number for each in attempts] == [1, 2, 3, 1]


def test_a_class_that_never_continues_holds_nothing():
    gateway = Gateway().play([turn(index / 10, f"lone {index}") for index in range(100)])
    assert set(reasons(gateway.ended)) == {"budget_unreachable"}
    assert gateway.counts() == {}
    assert not any(each.admission.keep_kv_s for each in gateway.ended)


def test_one_shot_requests_do_not_push_out_sessions_that_have_continued(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_REMEMBERED", 5)
    lone = [turn(4 + index, f"lone {index}") for index in range(6)]
    arrivals = [turn(0, "long"), turn(2, "long"), *lone, turn(20, "lone 0"), turn(21, "long")]
    *_, forgotten, kept = Gateway().simulation.run(arrivals)
    assert (forgotten.admission.turn.number, kept.admission.turn.number) == (1, 3)


def test_a_dry_run_and_a_batch_line_are_no_turns():
    gateway = Gateway().play([turn(0, "one"), turn(2, "one", batch=True)])
    assert [gateway.preview(turn(0, name)).turn.number for name in ("one", "one", "two", "two")] == [2, 2, 1, 1]


def test_a_session_survives_a_cancel_several_choices_a_reload_and_a_crash():
    gateway = Gateway(replicas=2)
    simulation = gateway.simulation
    simulation.clock.call_at(7, lambda: simulation.dispatcher.reload(contract_of({"agent": AGENT})))
    simulation.clock.call_at(8, lambda: simulation.replicas["default"][int(first.admission.replica or 0)].crash())
    first = simulation.add(turn(0, "one"))
    *_, last = simulation.run([turn(2, "one", leaves_after_s=0.01), turn(4, "one", n=3), turn(9, "one")])
    assert (last.admission.turn.number, last.kept_promise) == (3, True)
    assert last.admission.replica != first.admission.replica


@pytest.mark.parametrize(("priority", "is_refused"), [("high", False), ("normal", True)])
def test_other_requests_leave_the_room_unless_their_priority_is_higher(priority, is_refused):
    classes = {"agent": AGENT, "lone": {**AGENT, "priority": priority, "p95_ttft_ms": 10_000}}
    flood = [request(30 + index / 2, "lone", 100, 24) for index in range(120)]
    gateway = Gateway(classes).play([*stream(1, 16, turns=24, added=4), *flood])
    assert (reasons(each for each in gateway.ended if not each.arrival.script)["sessions_full"] > 0) == is_refused
    assert gateway.fates()["broken"] == 0


def test_a_refused_session_is_routed_and_stays_where_its_kv_is():
    routed = {**AGENT, "backend": "main", "queue_policy": "delay_or_route", "route_to": ["spare"]}
    gateway = Gateway({"agent": routed}, **TWO_BACKENDS).play(stream(0.7, 60))
    backends = {(each.arrival.session, each.admission.candidate.backend) for each in gateway.ended if each.finish}
    assert len(backends) == gateway.fates()["finished"]
    assert any(("route", "sessions_full") in decisions(each) for each in gateway.ended)


def test_sessions_are_spread_over_the_replicas_and_stay_on_theirs():
    gateway = Gateway(replicas=3).play(stream(0.5, 36, turns=14, added=10))
    homes = Counter(each.admission.replica for each in gateway.ended if each.arrival.turn == 13)
    assert max(homes.values()) - min(homes.values()) <= 2
    assert len({(each.arrival.session, each.admission.replica) for each in gateway.ended}) <= 20


def test_a_tenant_with_one_session_never_loses_it_to_those_that_have_none():
    arrivals = [replace(each, tenant=f"tenant {each.at_s}") for each in stream(2, 50)]
    fates = Gateway(tenants={"*": {"weight": 1}}).play(arrivals).fates()
    assert (fates["broken"], fates["refused"] > 50) == (0, True)


def test_unrelated_requests_under_recurring_names_are_still_refused_in_a_surge():
    def user(index, at_s):
        return turn(at_s, f"user {index % 60}", prompt=200 - index // 60, output=4)

    calm, surge = (
        (user(index, index) for index in range(60)),
        (user(60 + index, 60 + index / 8) for index in range(480)),
    )
    last = [each for each in Gateway().play([*calm, *surge]).ended if each.arrival.at_s > 90]
    assert sum(each.kept_promise for each in last) > 0.7 * sum(bool(each.finish) for each in last) > 20


HOGS = {
    "floods": stream(3, 130, tenant="hog"),
    "never ends one": stream(1, 20, tenant="hog", turns=42, added=0, prompt=240, retries=3),
    "opens them all first": stream(4, 15, tenant="hog", turns=12, pause_s=12, prompt=10, output=60),
}


@pytest.mark.parametrize("how", HOGS)
def test_naming_sessions_buys_no_more_than_a_fair_share(how):
    tenants = {"hog": {"weight": 1}, "fair": {"weight": 2}}
    gateway = Gateway(tenants=tenants).play([*HOGS[how], *stream(1, 130, from_s=25, tenant="fair")], until_s=130)
    work_s = Counter()
    for each in gateway.ended:
        if each.finish and each.ended_s > 80:
            work_s[each.arrival.tenant] += each.admission.estimate.work_s
    assert work_s["hog"] < 0.42 * work_s.total()  # a third, and what its overload adds
    assert gateway.fates("fair")["broken"] == 0
    assert gateway.fates("fair")["finished"] > 15


def test_a_burst_after_a_quiet_spell_is_tested_for_room_though_it_only_waits():
    quiet = stream(0.5, 80, turns=4, pause_s=15.0, prompt=20, added=10, output=4)
    burst = [session(80 + index / 10_000, f"burst {index}", turns=4, prompt=200) for index in range(400)]
    gateway = Gateway({"agent": traffic_class(p95_tpot_ms=400)}).play([*quiet, *burst], until_s=80.5)
    assert reasons(gateway.ended)["sessions_full"] > 100
