"""A few seconds of requests that time a server, so that its first real ones meet a forecast.

A token may be read long after it was made, in a clump with those that followed it: a busy host or a proxy holds them
up. Only the last token of a clump is known to be fresh, so every time is taken from a request's start or a clump's end.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import pairwise
from math import ceil, inf
from random import Random
from statistics import median, median_low

from kvgate.costs.step import StepWork
from kvgate.engine.scheduling.job import Urgency
from kvgate.gateway.backends.upstream.client import UpstreamClient
from kvgate.gateway.backends.upstream.cost_estimator import PrefillTraits
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.gateway.generation import GenerateRequest
from kvgate.policies.admission.replica_load import PrefillOrder
from kvgate.policies.contract.model import Priority

log = logging.getLogger(__name__)

_TO_THE_LIMIT = GenerateRequest(stated_sampling=("temperature",), ignore_eos=True)
_SHORT_PROMPT = 8
_REPLY_TOKENS = 8
_LONG_REPLY_TOKENS = 64
_CLUMP_SHARE = 1 / 4  # of a lone request's time for each token: reads that are closer than this are one clump
_LEAST_GAPS = 3  # since even a clump's last token may be a whole gap old
_PACER_TOKENS = 256
_BATCH = 8
_CROWD = 4
_LONG_ENOUGH_S = 1.0  # prompts double until one takes this long
_LONG_ENOUGH_TOKENS = 128  # a CPU runs a few rows by other kernels than many, at up to ten times the price of each
_USUAL_CHUNK_TOKENS = 2048
_LEAST_STEPS_OF_A_CHUNKED_PROMPT = 2.5
# A mid-sized model on a GPU, for a server that has let nothing be timed. Its replies correct it.
_GUESSES = (
    (StepWork(1, 0, 0, 1, 8), 0.02),
    (StepWork(1, 0, 0, 8, 64), 0.022),
    (StepWork(1, 1000, 500_000, 0, 0), 0.12),
)
UNPROBED = PrefillTraits(_GUESSES, _USUAL_CHUNK_TOKENS, PrefillOrder.IN_TURN, is_guess=True)


class _TimedStream:
    """When each token of one request came."""

    def __init__(self, request: UpstreamRequest, clock: Callable[[], float]) -> None:
        self.request = request
        self._clock = clock
        self.sent_s = clock()
        self.times_s: list[float] = []
        self.news = asyncio.Event()

    def note(self) -> None:
        self.times_s += [self._clock()] * (min(self.request.parser.tokens, self.request.max_tokens) - len(self.times_s))
        self.news.set()

    def clump_ends(self, least_gap_s: float) -> list[int]:
        """The index of each clump's last token."""
        gaps_s = [after - before for before, after in pairwise([*self.times_s, inf])]
        return [index for index, gap_s in enumerate(gaps_s) if gap_s > least_gap_s]

    def gap_s(self, least_gap_s: float) -> float | None:
        """In its later half if that shows it, when the prefills that began beside it are over."""
        last = len(self.times_s) - 1
        ends = [index for index in self.clump_ends(least_gap_s) if index <= last - _LEAST_GAPS]
        start = min(ends, key=lambda index: abs(index - (last - 1) // 2), default=None)
        gap_s = 0.0 if start is None else (self.times_s[last] - self.times_s[start]) / (last - start)
        return gap_s if gap_s > least_gap_s else None  # else the reading of one clump was interrupted


class Probe:
    """A short benchmark of one replica, which finds its step costs and how it schedules prefills."""

    def __init__(
        self,
        client: UpstreamClient,
        vocab_size: int,
        longest_prompt: int,
        sequences: int,
        others: int,
        clock: Callable[[], float],
    ) -> None:
        """`others` is how many requests the server is running already."""
        self._client = client
        self._ids = range(vocab_size // 4, vocab_size // 2)  # control tokens lie at either end
        self._longest_prompt = longest_prompt
        self._sequences = sequences
        self._others = others
        self._clock = clock
        self._random = Random()  # unseeded, so that no cache has seen the prompts
        self._prefills: list[tuple[int, int, float]] = []  # a prompt's tokens, the decodes timed with it, and the time
        self._least_gap_s = inf
        self._samples: list[tuple[StepWork, float]] = []
        self._chunk_tokens: int | None = None
        self._order = PrefillOrder.IN_TURN

    async def run(self, timeout_s: float) -> PrefillTraits:
        """Raises UpstreamError if the server fails the simplest request. If it refuses or is slow, less is learned."""
        is_working, cut_short = False, None
        try:
            async with asyncio.timeout(timeout_s):
                await self._warm_up()
                is_working = True
                await self._measure()
        except TimeoutError:
            cut_short = f"it took more than {timeout_s:g} s"
        except UpstreamError as error:
            if not is_working and error.fault in (FailureKind.UNREACHABLE, FailureKind.BROKEN):
                raise
            cut_short = error.in_full
        if cut_short:
            log.info("the probe of model %s was cut short: %s", self._client.model, cut_short)
        return replace(self._traits(), cut_short=cut_short)

    async def _warm_up(self) -> None:
        try:
            await self._send_simplest()
        except UpstreamError as error:
            if not self._client.drops_priorities(error):
                raise
            await self._send_simplest()
        self._client.note_served()

    async def _send_simplest(self) -> None:
        await self._complete(_SHORT_PROMPT, 2)

    async def _measure(self) -> None:
        await self._time_prompts()
        await self._time_a_batch()
        await self._watch_a_prefill()
        await self._time_full_steps()

    async def _time_prompts(self) -> None:
        tokens = _SHORT_PROMPT
        while True:
            seconds = await self._time_alone(tokens, _REPLY_TOKENS)
            if tokens == _SHORT_PROMPT and not self._samples:  # so the two replies' lengths must tell the decodes' cost
                await self._time_alone(tokens, min(_LONG_REPLY_TOKENS, self._longest_prompt))
            seconds = seconds if tokens >= _LONG_ENOUGH_TOKENS else 0.0
            if tokens >= self._longest_prompt or seconds >= _LONG_ENOUGH_S:
                return
            tokens = min(tokens * (4 if seconds < _LONG_ENOUGH_S / 2 else 2), self._longest_prompt)

    async def _time_alone(self, prompt_tokens: int, max_tokens: int) -> float:
        """Returns the time to the end of its first clump, or of all of it if its gaps show nothing."""
        stream = await self._complete(prompt_tokens, max_tokens)
        token_s = (stream.times_s[-1] - stream.sent_s) / len(stream.times_s)
        self._least_gap_s = min(self._least_gap_s, _CLUMP_SHARE * token_s)
        is_one_clump = stream.gap_s(self._least_gap_s) is None
        decodes = stream.clump_ends(self._least_gap_s)[-1 if is_one_clump else 0]
        self._prefills.append((prompt_tokens, decodes, seconds := stream.times_s[decodes] - stream.sent_s))
        self._add_decodes([stream], prompt_tokens)
        return seconds

    async def _time_a_batch(self) -> None:
        count = min(_BATCH, self._sequences)
        streams = await self._complete_together(count, _SHORT_PROMPT, 2 * _REPLY_TOKENS) if count > 1 else []
        if streams and not self._add_decodes(streams, _SHORT_PROMPT):
            work = self._work_of(len(streams), _SHORT_PROMPT, 1, max(len(stream.times_s) for stream in streams) - 1)
            self._samples.append((work, max(stream.times_s[-1] for stream in streams) - streams[0].sent_s))

    async def _watch_a_prefill(self) -> None:
        """A decoding stream ticks off a long prompt's steps, and a short prompt tries to pass it."""
        if self._sequences < 3:
            return
        tokens = self._prefills[-1][0]
        async with self._pacing() as pacer, self._running(tokens, 1) as long:
            await _until_it_has(pacer, len(pacer.times_s) + 2)
            short = await self._complete(_SHORT_PROMPT, 1)
            await _until_it_has(long, 1)
        if not long.times_s:
            return
        ticks_s = [at_s for at_s in pacer.times_s if long.sent_s < at_s < long.times_s[0]]
        gaps_s = [after - before for before, after in pairwise([long.sent_s, *ticks_s, long.times_s[0]])]
        # Weighted by their length, so that the quick steps before the prompt arrived count for little.
        steps = sum(gaps_s) ** 2 / sum(gap_s**2 for gap_s in gaps_s)
        if steps >= _LEAST_STEPS_OF_A_CHUNKED_PROMPT:
            self._chunk_tokens = max(round(tokens / steps), _SHORT_PROMPT)
            if sum(at_s > short.times_s[0] for at_s in ticks_s) >= steps / 4:
                self._order = PrefillOrder.TOGETHER

    async def _time_full_steps(self) -> None:
        """One prompt's small chunk hides behind reading the weights, so alone it makes prompt tokens look cheap."""
        if self._order is not PrefillOrder.TOGETHER or self._sequences <= _CROWD:
            return
        tokens = self._prefills[-1][0] // 2
        async with self._pacing() as pacer:
            began = len(pacer.times_s)
            crowd = await self._complete_together(_CROWD, tokens, 1)
            steps = len(pacer.times_s) - began
            if len(crowd) == _CROWD and steps and not pacer.request.parser.is_over:
                pairs, decodes = _CROWD * tokens * (tokens - 1) // 2, steps * (1 + self._others)
                work = StepWork(steps, _CROWD * tokens, pairs, decodes, steps * (_SHORT_PROMPT + began + steps // 2))
                # Budgets are lost in full steps, so this one counts for as much as all the lone prompts.
                self._samples += [(work, self._clock() - pacer.times_s[began - 1])] * len(self._prefills)

    def _add_decodes(self, streams: list[_TimedStream], prompt_tokens: int) -> bool:
        """Whether their tokens came far enough apart to be timed."""
        if gaps_s := [gap_s for stream in streams if (gap_s := stream.gap_s(self._least_gap_s))]:
            work = StepWork(1, 0, 0, len(streams) + self._others, len(streams) * (prompt_tokens + _REPLY_TOKENS))
            self._samples.append((work, median(gaps_s)))
        return bool(gaps_s)

    def _work_of(self, sequences: int, prompt_tokens: int, prefill_steps: int, decodes: int) -> StepWork:
        """Of requests that ran side by side, from their start."""
        steps, pairs = prefill_steps + decodes, prompt_tokens * (prompt_tokens - 1) // 2
        rows, context = sequences * decodes + steps * self._others, sequences * decodes * (prompt_tokens + decodes / 2)
        return StepWork(steps, sequences * prompt_tokens, sequences * pairs, rows, context)

    def _traits(self) -> PrefillTraits:
        chunk = self._chunk_tokens or max([_USUAL_CHUNK_TOKENS, *(tokens for tokens, _, _ in self._prefills)])
        # The fit minds relative errors, so one step that seemed to take no time would outweigh all the others.
        usual_s = median_low([seconds for work, seconds in self._samples if not work.prefill_tokens] or [0.0])
        samples = [(work, seconds) for work, seconds in self._samples if seconds > usual_s / 2]
        for index, (tokens, decodes, seconds) in enumerate(self._prefills):
            later_s = min([later_s for _, more, later_s in self._prefills[index:] if more >= decodes])
            if tokens < _LONG_ENOUGH_TOKENS and seconds > 2 * later_s:
                continue  # it ran by other kernels than the prompts that matter
            samples.append((self._work_of(1, tokens, ceil(tokens / chunk), decodes), seconds))
        return PrefillTraits(samples, chunk, self._order) if samples else UNPROBED

    def _stream(self, prompt_tokens: int, max_tokens: int) -> _TimedStream:
        prompt = tuple(self._random.choices(self._ids, k=prompt_tokens))
        parser = StreamParser(max_tokens)
        request = UpstreamRequest(0, prompt, max_tokens, prompt_input=prompt, parser=parser, original=_TO_THE_LIMIT)
        return _TimedStream(replace(request, urgency=Urgency(Priority.NORMAL)), self._clock)

    async def _complete(self, prompt_tokens: int, max_tokens: int) -> _TimedStream:
        stream = self._stream(prompt_tokens, max_tokens)
        await self._client.generate(stream.request, stream.note)
        stream.times_s = stream.times_s or [self._clock()]
        return stream

    async def _complete_together(self, count: int, prompt_tokens: int, max_tokens: int) -> list[_TimedStream]:
        """Those that the server took."""
        requests = [self._complete(prompt_tokens, max_tokens) for _ in range(count)]
        results = await asyncio.gather(*requests, return_exceptions=True)
        return [result for result in results if isinstance(result, _TimedStream)]

    @asynccontextmanager
    async def _pacing(self) -> AsyncIterator[_TimedStream]:
        """A reply under way, whose tokens count the server's steps."""
        async with self._running(_SHORT_PROMPT, min(_PACER_TOKENS, self._longest_prompt)) as pacer:
            await _until_it_has(pacer, 2)
            yield pacer

    @asynccontextmanager
    async def _running(self, prompt_tokens: int, max_tokens: int) -> AsyncIterator[_TimedStream]:
        stream = self._stream(prompt_tokens, max_tokens)

        async def run() -> None:
            try:
                await self._client.generate(stream.request, stream.note)
            finally:
                stream.request.parser.is_over = True
                stream.news.set()

        task = asyncio.create_task(run())
        try:
            yield stream
        finally:
            task.cancel()
            await asyncio.wait([task])
            error = None if task.cancelled() else task.exception()
        if error:
            raise error


async def _until_it_has(stream: _TimedStream, tokens: int) -> None:
    while len(stream.times_s) < tokens and not stream.request.parser.is_over:
        stream.news.clear()
        await stream.news.wait()
