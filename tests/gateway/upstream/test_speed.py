"""Learning a server's speed and habits from when its tokens come, against a model of one on a virtual clock."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from random import Random
from statistics import fmean

import pytest

from kvgate.costs.step import StepCosts, StepWork
from kvgate.gateway.backends.upstream.replica import Replica
from kvgate.gateway.backends.upstream.shadow.probe import Probe
from kvgate.gateway.backends.upstream.shadow.speed import SteppedSpeed
from kvgate.gateway.backends.upstream.wire.answer import Answer
from kvgate.gateway.backends.upstream.wire.call import Call
from kvgate.gateway.backends.upstream.wire.dialects import DIALECTS
from kvgate.policies.admission.forecast.ledger import PrefillOrder
from kvgate.policies.contract.model import UpstreamKind
from support.upstream import DONE, chunk

COSTS = StepCosts(0.03, 0.001, 5e-7, 0.003, 1e-5)
TYPICAL_STEPS = [StepWork.of([(300, 1)] * 4), StepWork.of([(200, 64), (300, 1), (300, 1)])]


@dataclass(eq=False)
class Running:
    call: Call
    computed: int = 0
    events: asyncio.Queue = field(default_factory=asyncio.Queue)


class SteppingServer:
    """Stands in for a Link. Each step takes `step_tokens` in all, and at most `prompt_tokens` of one prompt."""

    dialect, model = DIALECTS[UpstreamKind.VLLM], "m"

    def __init__(self, step_tokens, prompt_tokens):
        self.now_s, self.slowness = 0.0, 1.0
        self._limits = step_tokens, prompt_tokens
        self._running = []

    async def generate(self, call, on_news):
        self._running.append(running := Running(call))
        try:
            while not call.answer.is_over:
                call.answer.feed(await running.events.get())
                on_news()
        finally:
            self._running.remove(running)

    async def step_until(self, is_over):
        while not is_over():
            (budget, most), plan = self._limits, []
            for running in self._running:
                if count := min(max(len(running.call.prompt) - running.computed, 1), most, budget):
                    plan.append((running, count))
                    budget -= count
            self.now_s += self.slowness * COSTS.of_step(StepWork.of((r.computed, count) for r, count in plan))
            for running, count in plan:
                running.computed += count
                if (tokens := running.computed - len(running.call.prompt) + 1) > 0:
                    is_last = tokens == running.call.max_tokens
                    running.events.put_nowait(chunk("a", "length") + DONE if is_last else chunk("a"))
            for _ in range(8):  # for the client to answer
                await asyncio.sleep(0)

    async def probed(self):
        probing = asyncio.create_task(Probe(self, 1000, 2000, 32, 0, lambda: self.now_s).run(timeout_s=600))
        await self.step_until(probing.done)
        return probing.result()


def ratios(costs, slowness=1):
    return [costs.of_step(work) / (slowness * COSTS.of_step(work)) for work in TYPICAL_STEPS]


@pytest.mark.parametrize(
    ("limits", "order", "chunk_tokens"),
    [
        ((64, 20), PrefillOrder.TOGETHER, 20),
        ((128, 128), PrefillOrder.IN_TURN, 128),
        ((2048, 2048), PrefillOrder.IN_TURN, 2048),
    ],
)
def test_the_probe_finds_how_a_server_divides_prefills_and_what_steps_cost(limits, order, chunk_tokens):
    habits = asyncio.run(SteppingServer(*limits).probed())
    assert (habits.prefill_order, habits.chunk_tokens) == (order, pytest.approx(chunk_tokens, rel=0.25))
    assert ratios(SteppedSpeed(habits, 0).costs) == pytest.approx([1, 1], rel=0.2)


class Deaf:
    def backend_reported(self, name, report, replica):
        pass


@pytest.mark.parametrize("limits", [(256, 20), (2048, 2048)])
def test_the_costs_follow_a_server_that_becomes_twice_as_slow_and_then_recovers(limits):
    async def run():
        server, rng, seen, found = SteppingServer(*limits), Random(1), [], []
        replica = Replica("main", "r", server, Deaf(), lambda: server.now_s, lambda _: None)
        replica.speed = SteppedSpeed(await server.probed(), server.now_s)

        def keep_busy(until_s):
            if len(replica.tally.flights) < 4:
                prompt, count = (1,) * rng.randrange(50, 500), rng.randrange(10, 60)
                replica.submit(Call(rng.getrandbits(60), prompt, count, source=prompt, answer=Answer(count)))
            seen.append(ratios(replica.speed.costs, server.slowness))
            return server.now_s > until_s

        for server.slowness in (2, 1):
            for seconds in (10, 20):  # to learn, and then to be judged
                seen.clear()
                await server.step_until(partial(keep_busy, server.now_s + seconds))
            found += map(fmean, zip(*seen, strict=True))
        await replica.close()
        return found

    assert asyncio.run(run()) == pytest.approx([1] * 4, rel=0.25)
