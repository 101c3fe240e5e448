"""A model of a server that knows nothing of budgets, on a virtual clock."""

import asyncio
from dataclasses import dataclass, field
from math import inf

from kvgate.costs.step import StepCosts, StepWork
from kvgate.gateway.backends.upstream.dialects import DIALECTS
from kvgate.gateway.backends.upstream.probe import Probe
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.policies.contract.model import UpstreamKind
from support.upstream import DONE, chunk

COSTS = StepCosts(0.03, 0.001, 5e-7, 0.003, 1e-5)
READ_S = 5e-5  # between the tokens of a clump


@dataclass(eq=False)
class Running:
    call: UpstreamRequest
    computed: int = 0
    unread: list = field(default_factory=list)
    events: asyncio.Queue = field(default_factory=asyncio.Queue)


class SteppingServer:
    """Stands in for a Link. Each step takes `step_tokens` in all, and at most `prompt_tokens` of one prompt."""

    dialect, model = DIALECTS[UpstreamKind.VLLM], "m"

    def __init__(self, step_tokens, prompt_tokens, time_of=COSTS.of_step, slots=None, slice_s=inf):
        """With a `slice_s`, the client acts that often while a step is in progress."""
        self.now_s, self.slowness = 0.0, 1.0
        self.outside = 0  # replies of other clients, in every step
        self.is_read = lambda call, tokens: True  # after this token of a reply; else it is read with a later one
        self._slots, self._slice_s = slots, slice_s
        self._limits = step_tokens, prompt_tokens
        self._time_of = time_of
        self._running = []

    async def generate(self, call, on_news):
        self._running.append(running := Running(call))
        try:
            while not call.parser.is_over:
                if not running.events.empty():
                    self.now_s += READ_S
                call.parser.feed(await running.events.get())
                on_news()
        finally:
            self._running.remove(running)

    def note_served(self):
        pass

    async def step_until(self, is_over):
        while not is_over():
            (budget, most), plan = self._limits, []
            for running in self._running[: self._slots]:
                if count := min(max(len(running.call.prompt) - running.computed, 1), most, budget):
                    plan.append((running, count))
                    budget -= count
            chunks = [(running.computed, count) for running, count in plan] + [(0, 1)] * self.outside
            left_s = self._time_of(StepWork.of(chunks))
            while self.slowness * left_s > self._slice_s:
                self.now_s, left_s = self.now_s + self._slice_s, left_s - self._slice_s / self.slowness
                is_over()
                await _let_the_client_answer()
            self.now_s += self.slowness * left_s
            for running, count in plan:
                running.computed += count
                if (tokens := running.computed - len(running.call.prompt) + 1) > 0:
                    is_last = tokens == running.call.max_tokens
                    running.unread.append(chunk("a", "length") + DONE if is_last else chunk("a"))
                    while running.unread and (is_last or self.is_read(running.call, tokens)):
                        running.events.put_nowait(running.unread.pop(0))
            await _let_the_client_answer()

    async def probed(self):
        probing = asyncio.create_task(
            Probe(self, 1000, 2000, self._slots or 32, 0, lambda: self.now_s).run(timeout_s=600)
        )
        await self.step_until(probing.done)
        return probing.result()


async def _let_the_client_answer():
    for _ in range(8):
        await asyncio.sleep(0)
