"""Calibration of the cost model: a few steps of each kind are timed at start, so the first requests have a forecast.

A step's time depends on what it reads. Experts are chosen by each token's hidden state, so rows that are alike, or
whose KV was never written, would all choose the same few. Rows that share blocks would find them in a cache. So the
steps run on sequences of random tokens, each computed into blocks of its own.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from math import ceil
from random import Random

from kvgate.costs.regression import SHORTEST_STEP_S, TimedStep
from kvgate.costs.step import StepWork
from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Chunk, Plan, QueuingRunner, Runner, blocks_for, work_of

GREEDY = Sampling()
TOP_P = Sampling(temperature=1.0, top_p=0.9)

_LONGEST_STEP_S = 0.25  # fixed costs vanish in a step this long, so longer ones scale in proportion
_WRITING_S = 1.5  # for the long sequence, and again for the short ones
_WRITING_STEPS = 6  # or as long as this many chunks take, on a slow machine
_LONGEST_CONTEXT_STEPS = 4  # in full steps' worth of tokens
_SHORT_CHUNK = 16
_DRAFT_TOKENS = 4
_QUEUED_FOR_S, _MOST_QUEUED = 0.06, 6


@dataclass(frozen=True, slots=True)
class DummySequence:
    """A sequence of random tokens. Once its KV is written, any part of it can be run again."""

    id: int
    tokens: Sequence[int]
    blocks: range

    def chunk(self, end: int, count: int = 1, sampling: Sampling = GREEDY, drafts: int = 0) -> Chunk:
        """A chunk whose rows, draft tokens included, end before position `end`."""
        start, stop = end - drafts - count, end - drafts
        return Chunk(self.id, self.tokens[start:stop], start, self.blocks, sampling, self.tokens[stop:end])


class StepTimer:
    """A stopwatch for plans of dummy sequences. It writes over the pool, so nothing may be running or cached."""

    def __init__(self, runner: Runner, clock: Callable[[], float]) -> None:
        self._runner = runner
        self._clock = clock
        self._random = Random(0)

    def dummies(self, count: int, tokens: int) -> list[DummySequence]:
        """New sequences, laid side by side from the start of the pool. Their KV is not written yet."""
        size, vocabulary = blocks_for(tokens), range(self._runner.capacity.vocab_size)
        return [
            DummySequence(index, self._random.choices(vocabulary, k=tokens), range(index * size, (index + 1) * size))
            for index in range(count)
        ]

    def write(self, dummies: Sequence[DummySequence]) -> None:
        capacity, tokens = self._runner.capacity, len(dummies[0].tokens)
        together = max(1, min(capacity.step_sequences, capacity.step_tokens // tokens))
        for first in range(0, len(dummies), together):
            for start in range(0, tokens, capacity.step_tokens):
                end = min(start + capacity.step_tokens, tokens)
                self._runner.run([each.chunk(end, end - start) for each in dummies[first : first + together]])

    def time(self, plan: Plan, runs: int = 2) -> TimedStep:
        """The fastest run, since the first of a shape may compile a kernel or fault pages in."""
        seconds = min(self._run(plan) for _ in range(runs))
        if isinstance(runner := self._runner, QueuingRunner) and seconds < _QUEUED_FOR_S:
            # The engine queues a short step behind the last, which hides the host's part of it.
            count, started_s = min(ceil(_QUEUED_FOR_S / seconds), _MOST_QUEUED), self._clock()
            for wait in [runner.queue(plan) for _ in range(count)]:
                wait()
            seconds = min(seconds, (self._clock() - started_s) / count)
        return work_of(plan), seconds

    def _run(self, plan: Plan) -> float:
        started_s = self._clock()
        self._runner.run(plan)
        return max(self._clock() - started_s, SHORTEST_STEP_S)


def time_steps(runner: Runner, clock: Callable[[], float]) -> list[TimedStep]:
    timer, capacity = StepTimer(runner, clock), runner.capacity
    window = min(capacity.context_tokens, capacity.total_blocks * BLOCK_TOKENS)
    [long] = timer.dummies(1, min(window, capacity.step_tokens * _LONGEST_CONTEXT_STEPS))
    sizes = _doubling(_SHORT_CHUNK, min(capacity.step_tokens, window))
    prompts = _time_while_short(timer, ([long.chunk(size, size)] for size in sizes))
    work, seconds = prompts[-1]
    longest_chunk, widest = int(work.rows), min(capacity.step_sequences, capacity.step_tokens, capacity.total_blocks)

    writing_s = max(_WRITING_S, _WRITING_STEPS * seconds)
    on_context = _time_context(timer, long, longest_chunk, min(_DRAFT_TOKENS, widest - 1), writing_s)

    # A step of more decodes than this would take too long, and a context of under a block would show nothing.
    widest = min(widest, longest_chunk)
    affordable = int(longest_chunk * _WRITING_S / seconds / widest)
    tokens = min(affordable if affordable > BLOCK_TOKENS else 2, capacity.total_blocks // widest * BLOCK_TOKENS, window)
    return prompts + on_context + _time_batches(timer, timer.dummies(widest, tokens), capacity.step_tokens)


def time_short_steps(runner: Runner, clock: Callable[[], float]) -> list[TimedStep]:
    """The cost of a step and of a row. Their attention is too small to be told from noise, so it is left out."""
    timer, capacity = StepTimer(runner, clock), runner.capacity
    rows = min(_SHORT_CHUNK, capacity.context_tokens, capacity.step_tokens, capacity.step_sequences)
    [dummy] = timer.dummies(1, rows)
    timed = [
        timer.time([chunk]) for chunk in (dummy.chunk(rows, drafts=rows - 1), dummy.chunk(rows, rows), dummy.chunk(1))
    ]
    return [(StepWork(1, work.prefill_tokens, 0, work.decodes, 0), seconds) for work, seconds in timed]


def _time_context(
    timer: StepTimer, long: DummySequence, written: int, drafts: int, writing_s: float
) -> list[TimedStep]:
    """Time chunks and decodes on a growing context, in chunk sizes that have run before."""
    samples = [timer.time([long.chunk(written)])]
    for count in cycle((written, min(_SHORT_CHUNK, written))):
        if written + count > len(long.tokens) or sum(seconds for _, seconds in samples) > writing_s:
            break
        written += count
        samples += [timer.time([long.chunk(written, count)], runs=1), timer.time([long.chunk(written)], runs=1)]
    return [*samples, timer.time([long.chunk(written, drafts=min(drafts, written - 1))])]


def _time_batches(timer: StepTimer, short: Sequence[DummySequence], step_tokens: int) -> list[TimedStep]:
    timer.write(short)
    tokens = len(short[0].tokens)

    def decodes(rows: int, sampling: Sampling = GREEDY) -> list[Chunk]:
        return [each.chunk(tokens, sampling=sampling) for each in short[:rows]]

    samples = _time_while_short(timer, map(decodes, _doubling(1, len(short))))
    rows = int(samples[-1][0].rows)
    plans = [decodes(max(1, rows // 4), TOP_P)]
    if tokens > BLOCK_TOKENS and rows > 1:
        beside = decodes(rows // 2, TOP_P)
        plans += [[each.chunk(1) for each in short[:rows]], decodes(rows, TOP_P)]
        plans += [[*beside, short[-1].chunk(tokens, min(tokens, step_tokens - len(beside)))]]
    return samples + [timer.time(plan) for plan in plans]


def _time_while_short(timer: StepTimer, growing: Iterable[Plan]) -> list[TimedStep]:
    samples = []
    for plan in growing:
        samples.append(timer.time(plan))
        if len(samples) > 1 and samples[-1][1] > _LONGEST_STEP_S / 2:
            break
    return samples


def _doubling(least: int, most: int) -> list[int]:
    return [size for power in range(most.bit_length()) if (size := least << power) < most] + [most]
