"""An observed server is never probed, so all that is known of it comes from its traffic. All in virtual time."""

from random import Random
from statistics import median

import pytest

from kvgate.costs.step import StepCosts
from kvgate.policies.attainment import ttft_s
from support.fronted import Fronted
from support.stepping import COSTS, SteppingServer
from support.virtual import request, traffic_class

REQUESTS = 150
FAST = StepCosts(0.006, 0.00003, 2e-9, 0.0001, 3e-8)


@pytest.mark.parametrize("load", [0.4, 2])
@pytest.mark.parametrize(("costs", "slots"), [(COSTS, 4), (FAST, 8)], ids=["slower than guessed", "faster"])
def test_forecasts_come_right_and_name_the_requests_that_will_be_late(costs, slots, load):
    each_s, rng = costs.of_prefill(0, 200) + 36 * (costs.step_s / slots + costs.of_decodes(1, 220)), Random(3)
    times_s = sorted(rng.uniform(0, REQUESTS * each_s / load) for _ in range(REQUESTS))
    server = SteppingServer(2048, 2048, time_of=costs.of_step, slots=slots, slice_s=0.05)
    fronted = Fronted(server, {"chat": traffic_class(mode="observe", p95_ttft_ms=round(16_000 * each_s))}, slots=slots)
    fronted.run([request(at_s, "chat", rng.randint(50, 350), rng.randint(8, 64)) for at_s in times_s])

    assert not fronted.refused
    assert all(each.started_s == each.arrived_s for each in fronted.admissions)
    learned = fronted.admissions[REQUESTS // 5 :]
    assert 0.75 < median(1000 * ttft_s(each) / each.rulings[0].forecast.ttft_ms for each in learned) < 1.33
    late = set(learned).difference(fronted.kept(learned))
    would_refuse = {each for each in learned if each.would[-1].decision == "refuse"}
    assert bool(late) == (load > 1)
    assert len(late ^ would_refuse) <= 0.1 * len(learned)
