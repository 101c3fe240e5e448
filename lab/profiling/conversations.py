"""Timed steps of an upstream, from a few conversations that grow in its prefix cache.

The gateway's probe must be quick, so its prompts are uncached and its replies have little context. Traffic that is
mostly cached costs something else: short chunks and decodes, both deep into a context. Here each conversation in turn
gets some more tokens and a short reply, and then several reply at once. The shapes alternate, so that a change in the
machine's pace is not taken for the cost of one of them.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain, cycle
from math import ceil
from random import Random
from typing import NamedTuple

from kvgate.costs.regression import TimedStep
from kvgate.costs.step import StepCosts, StepWork
from kvgate.engine.scheduling.job import Urgency
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity
from kvgate.gateway.backends.upstream.client import UpstreamClient
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.gateway.generation import GenerateRequest
from kvgate.lab.simulator.llama import llama_work
from kvgate.policies.contract.model import Priority

_TO_THE_LIMIT = GenerateRequest(stated_sampling=("temperature",), ignore_eos=True)
_CONVERSATIONS, _LARGEST_BATCH = 4, 16
_SHORTEST_CHUNK = 8
_CHUNK_SIZES = 5  # which shares no factor with the number of conversations, so each gets every size
_LONGEST_CHUNK_S = 2.0
_HEAD_START = 3  # of the longest chunks
_REPLY_TOKENS, _BATCHED_REPLY_TOKENS = 5, 12
_MOST_PASSES, _MOST_FAILURES = 40, 10


class _TimedReply(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    sent_s: float
    times_s: Sequence[float]  # of each token


class Conversations:
    """A workload for one idle replica. Its methods raise UpstreamError."""

    def __init__(self, client: UpstreamClient, capacity: Capacity, costs: StepCosts, longest_prompt: int) -> None:
        """`costs` are the probe's, and only size the chunks."""
        self.steps: list[TimedStep] = []
        self.longest_prompt = 0  # that has been timed
        self._client, self._capacity = client, capacity
        self._failures = 0
        self._ids = range(capacity.vocab_size // 4, capacity.vocab_size // 2)  # control tokens lie at either end
        self._random = Random()  # unseeded, so that no cache has seen the prompts
        self._scope: bytes | None = secrets.token_bytes(32)
        self._prompts: list[list[int]] = [[] for _ in range(min(_CONVERSATIONS, capacity.step_sequences))]
        room = min(capacity.context_tokens, capacity.total_blocks * BLOCK_TOKENS // len(self._prompts))
        self._room = max(min(longest_prompt, room - 2 * (_SHORTEST_CHUNK + _BATCHED_REPLY_TOKENS)), _SHORTEST_CHUNK)
        ratio = max(costs.prefill_within(_LONGEST_CHUNK_S, 0, max(1, self._room // 2)) / _SHORTEST_CHUNK, 1)
        sizes = [round(_SHORTEST_CHUNK * ratio ** (at / (_CHUNK_SIZES - 1))) for at in range(_CHUNK_SIZES)]
        # One starts deep, or a slow server's time would be up before any context was long.
        self._chunks = chain([min(_HEAD_START * sizes[-1], self._room // 2)], cycle(sizes))

    async def run(self, seconds: float, progress: Callable[[float], None]) -> None:
        started_s, most = time.monotonic(), min(_LARGEST_BATCH, self._capacity.step_sequences)
        while not await self._try(self._check_cache()):
            pass
        batches = cycle(sorted({most, len(self._prompts), min(2, most)}, reverse=True))
        for _ in range(_MOST_PASSES):
            for prompt in self._prompts:
                await self._try(self._extend(prompt))
            await self._try(self._reply_together(next(batches)))
            if (share := (time.monotonic() - started_s) / seconds) >= 1:
                return
            progress(share)

    async def _try(self, trial: Awaitable[None]) -> bool:
        """llama.cpp fails a reply that is not UTF-8, as one to a random prompt now and then is not."""
        try:
            await trial
        except UpstreamError as error:
            self._failures += 1
            if error.fault is not FailureKind.BROKEN or self._failures > _MOST_FAILURES:
                raise
            return False
        return True

    async def _check_cache(self) -> None:
        await self._complete(prompt := self._fresh(min(3 * BLOCK_TOKENS, self._room)), 1)
        if not (await self._complete(prompt, 1)).cached_tokens:
            self._scope = None  # it may reuse prompts and not say so, which would pass for speed

    async def _extend(self, prompt: list[int]) -> None:
        if len(prompt) + (tokens := next(self._chunks)) > self._room:
            prompt.clear()
        prompt += self._fresh(tokens)
        reply = await self._complete(prompt, _REPLY_TOKENS)
        self.longest_prompt = max(self.longest_prompt, len(prompt))
        start = min(reply.cached_tokens, len(prompt) - 1)
        work = (llama_work if self._client.dialect.is_llama_cpp else StepWork.of)([(start, len(prompt) - start)])
        steps = ceil((len(prompt) - start) / self._capacity.step_tokens)
        self.steps.append((work._replace(steps=steps), reply.times_s[0] - reply.sent_s))
        self._add_decodes([reply])

    async def _reply_together(self, count: int) -> None:
        prompts = [*(self._prompts if self._scope else ()), *[list[int]()] * count][:count]
        replies = [self._complete(prompt + self._fresh(_SHORTEST_CHUNK), _BATCHED_REPLY_TOKENS) for prompt in prompts]
        tasks, _ = await asyncio.wait(map(asyncio.create_task, replies))  # so that a failure leaves none running
        self._add_decodes(await asyncio.gather(*tasks))

    def _add_decodes(self, replies: Sequence[_TimedReply]) -> None:
        """Those of the time when every reply had begun and none had ended."""
        from_s, until_s = max(each.times_s[0] for each in replies), min(each.times_s[-1] for each in replies)
        times_s = [at_s for at_s in replies[0].times_s if from_s <= at_s <= until_s]
        if (steps := len(times_s) - 1) > 0 and times_s[-1] > times_s[0]:
            context = sum([each.prompt_tokens + len(each.times_s) // 2 for each in replies])
            self.steps.append((StepWork(steps, 0, 0, steps * len(replies), steps * context), times_s[-1] - times_s[0]))

    def _fresh(self, tokens: int) -> list[int]:
        return self._random.choices(self._ids, k=tokens)

    async def _complete(self, prompt: Sequence[int], max_tokens: int) -> _TimedReply:
        tokens, parser, times_s = tuple(prompt), StreamParser(max_tokens), list[float]()
        request = UpstreamRequest(
            0,
            tokens,
            max_tokens,
            cache_scope=self._scope,
            urgency=Urgency(Priority.NORMAL),
            prompt_input=tokens,
            parser=parser,
            original=_TO_THE_LIMIT,
        )

        def note() -> None:
            times_s.extend([time.monotonic()] * (min(parser.tokens, max_tokens) - len(times_s)))

        sent_s = time.monotonic()
        await self._client.generate(request, note)
        return _TimedReply(len(tokens), parser.cached_tokens, sent_s, times_s or [time.monotonic()])
