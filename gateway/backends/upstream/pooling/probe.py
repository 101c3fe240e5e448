"""A few calls that time a server which embeds or ranks."""

from collections.abc import Callable
from dataclasses import replace

from kvgate.costs.step import StepWork
from kvgate.gateway.backends.upstream.client import UpstreamClient
from kvgate.gateway.backends.upstream.cost_estimator import PrefillTraits
from kvgate.gateway.backends.upstream.pooling.request import own_request, pool
from kvgate.gateway.backends.upstream.probe import Probe
from kvgate.policies.admission.replica_load import PrefillOrder
from kvgate.policies.contract.model import Task

_WORDS = ("the", "of", "and", "to", "in", "is", "it", "for", "on", "as")  # a token each, in most vocabularies
_INPUT_WORDS = 32  # so that any model's window holds one
_MOST_INPUTS = 64
_LONE_CALLS = 3
_LONG_ENOUGH_S = 0.25  # calls grow until one takes this long
_STEP_TOKENS = 8192  # admission keeps two steps of work at a server, which is enough to fill a GPU's batches
# A small model on a GPU, for a server that has let too little be timed. Its replies correct it.
_GUESSES = ((StepWork(1, 8, 0, 0, 0), 0.01), (StepWork(1, 2048, 0, 0, 0), 0.05))
UNPROBED_POOLING = PrefillTraits(_GUESSES, _STEP_TOKENS, PrefillOrder.BY_BUDGET, is_guess=True)


class PoolingProbe(Probe):
    """It finds the cost of a call and that of a token."""

    def __init__(self, client: UpstreamClient, task: Task, clock: Callable[[], float]) -> None:
        super().__init__(client, vocab_size=0, longest_prompt=0, sequences=1, others=0, clock=clock)
        self._task = task

    async def _send_simplest(self) -> None:
        await self._time(1, 1)

    async def _measure(self) -> None:
        self._samples.append(min([await self._time(1, 1) for _ in range(_LONE_CALLS)], key=lambda each: each[1]))
        inputs = 1
        while inputs <= _MOST_INPUTS and (inputs == 1 or self._samples[-1][1] < _LONG_ENOUGH_S):
            self._samples.append(await self._time(inputs, _INPUT_WORDS))
            inputs *= 4

    def _traits(self) -> PrefillTraits:
        timed = replace(UNPROBED_POOLING, samples=self._samples, is_guess=False)
        return timed if len(self._samples) > 1 else UNPROBED_POOLING

    async def _time(self, inputs: int, words: int) -> tuple[StepWork, float]:
        texts = [" ".join(self._random.choices(_WORDS, k=words)) for _ in range(inputs)]
        sent_s = self._clock()
        reply = await pool(self._client, own_request(self._task, texts))
        return StepWork(1, reply.prompt_tokens or inputs * words, 0, 0, 0), self._clock() - sent_s
