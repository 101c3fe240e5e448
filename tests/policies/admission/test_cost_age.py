"""An engine whose costs were learned in a slow spell, in virtual time."""

from functools import partial

from support.virtual import request, simulation_of, traffic_class


def spell(arrivals, until_s):
    simulation = simulation_of({"any": traffic_class()})
    for at_s, slowdown in (2, 5), (until_s, 1):
        simulation.clock.call_at(at_s, partial(setattr, simulation.backends["default"], "slowdown", slowdown))
    return simulation.run(arrivals)


def test_deadlines_that_a_slow_engine_refuses_are_tried_now_and_then_and_met_once_it_has_recovered():
    attempts = spell([request(at_s, "any", 100, 20, deadline_ms=900) for at_s in range(40)], until_s=30)
    assert 3 <= sum(attempt.admission.started_s is not None for attempt in attempts[6:30]) <= 8
    assert all(attempt.finish == "length" for attempt in attempts[35:])


def test_a_deadline_that_the_engine_never_could_have_met_is_not_tried():
    *_, hopeless = spell([request(0, "any"), request(3, "any"), request(30, "any", 100, 20, deadline_ms=200)], 20)
    assert (hopeless.refusal.reason, hopeless.admission.started_s) == ("deadline_unreachable", None)
