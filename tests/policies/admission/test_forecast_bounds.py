"""A forecast skips the limits that are out of reach, and adds to its sums. Neither may change a decision."""

from random import Random

import pytest

from kvgate.gateway.dispatcher import Dispatcher
from kvgate.lab.traffic import Arrival
from kvgate.policies.admission.capacity import CapacityLimits
from kvgate.policies.admission.replica_load import PrefillOrder, ReplicaLoad
from support.virtual import decisions, simulation_of, traffic_class

CLASSES = {
    "a": traffic_class(priority="high", p95_ttft_ms=500, p95_tpot_ms=60),
    "b": traffic_class(p95_ttft_ms=3000, p95_tpot_ms=150),
    "c": traffic_class(priority="low"),
}


def outcomes(blocks, sequences):
    random, at_s, arrivals = Random(blocks), 0.0, []
    for _ in range(80):
        at_s += random.expovariate(8) * random.choice([0, 0, 3])
        prompt, output, most = (random.choice(each) for each in ([20, 100, 900], [2, 10, 60], [60, 900]))
        keys = {"traffic_class": random.choice("aabbc"), "n": random.choice([1, 1, 1, 3])}
        arrivals.append(Arrival(at_s, prompt, output, max_tokens=most, **keys))
    ended = simulation_of(CLASSES, blocks=blocks, sequences=sequences).run(arrivals)
    return [(decisions(each), each.ended_s) for each in ended]


@pytest.mark.parametrize("order", [PrefillOrder.BY_BUDGET, PrefillOrder.IN_TURN, PrefillOrder.TOGETHER])
@pytest.mark.parametrize(("blocks", "sequences"), [(400, 128), (2048, 8)])
def test_decisions_are_those_of_a_forecast_that_works_everything_out(monkeypatch, order, blocks, sequences):
    backend_up, add = Dispatcher.backend_up, ReplicaLoad.add
    monkeypatch.setattr(Dispatcher, "backend_up", lambda *args: backend_up(*args[:6], order))
    quick = outcomes(blocks, sequences)

    def add_and_start_over(load, request):
        add(load, request)
        load.resize(load.spec, load.costs)

    monkeypatch.setattr(ReplicaLoad, "add", add_and_start_over)
    monkeypatch.setattr(CapacityLimits, "within_reach", CapacityLimits._all)
    assert outcomes(blocks, sequences) == quick
    assert {rulings[-1][0] for rulings, _ in quick} == {"accept", "delay", "refuse"}
