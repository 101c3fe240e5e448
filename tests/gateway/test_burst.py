import asyncio

import pytest

from kvgate.gateway.burst import Burst


@pytest.mark.parametrize(
    ("gap_s", "order"), [(1.0, "a1 a2 b1 b2 c1 c2"), (1e-5, "a1 a2 b1 c1 b2 c2")], ids=["apart", "together"]
)
def test_only_requests_that_arrive_together_wait_for_each_other(gap_s, order):
    burst, stages = Burst(), []

    async def request(index, name):
        burst.note_arrival(index * gap_s)
        stages.append(f"{name}1")
        await burst.catch_up()
        stages.append(f"{name}2")

    async def run():
        await asyncio.gather(*(request(*each) for each in enumerate("abc")))

    asyncio.run(run())
    assert " ".join(stages) == order


def test_a_burst_outlasts_a_straggler_but_not_a_lull():
    burst, seen = Burst(), []
    for at_s in (0.0, 0.0001, 0.01, 1.0):
        burst.note_arrival(at_s)
        seen.append(burst.has_several)
    assert seen == [False, True, True, False]
