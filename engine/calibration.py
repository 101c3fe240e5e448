"""Timing a few steps of each kind, so that the first requests meet a forecast."""

from collections.abc import Callable
from itertools import cycle

from kvgate.costs.step import StepWork
from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Chunk, Plan, Runner

_PREFILL_FOR_S = 2.0
_LONGEST_CONTEXT_STEPS = 4  # in full steps' worth of tokens
_DECODE_BATCHES = (1, 4, 16)


def work_of(plan: Plan) -> StepWork:
    guesses = [(chunk.start + len(chunk.tokens), len(chunk.guesses)) for chunk in plan if chunk.guesses]
    return StepWork.of([(chunk.start, len(chunk.tokens)) for chunk in plan], guesses)


def time_steps(runner: Runner, clock: Callable[[], float]) -> list[tuple[StepWork, float]]:
    """Writes over the pool, so nothing may be running or cached."""
    capacity = runner.capacity
    blocks = range(capacity.total_blocks)

    def chunk(start: int, count: int, table: range = blocks) -> Chunk:
        tokens = [position % capacity.vocab_size for position in range(start, start + count)]
        return Chunk(0, tokens, start, table[: (start + count - 1) // BLOCK_TOKENS + 1], Sampling())

    def timed(plan: Plan) -> tuple[StepWork, float]:
        started_s = clock()
        runner.run(plan)
        return work_of(plan), clock() - started_s

    def fastest(plan: Plan) -> tuple[StepWork, float]:
        """The first run of a shape may compile a kernel or fault pages in."""
        return min(timed(plan), timed(plan))

    widest = min(capacity.step_sequences, capacity.step_tokens, capacity.total_blocks)
    samples = [fastest([chunk(0, 1, blocks[i:]) for i in range(min(size, widest))]) for size in _DECODE_BATCHES]

    context = min(capacity.context_tokens, len(blocks) * BLOCK_TOKENS, capacity.step_tokens * _LONGEST_CONTEXT_STEPS)
    sizes = [max(1, min(capacity.step_tokens, context - 1) // share) for share in (16, 4)]
    samples.append(fastest([chunk(0, sizes[0])]))
    position, stop_s = sizes[0], clock() + _PREFILL_FOR_S
    for size in cycle(reversed(sizes)):
        if position + size >= context or clock() > stop_s:
            break
        samples.append(timed([chunk(position, size)]))
        samples.append(fastest([chunk(position + size, 1)]))
        position += size + 1
    return samples
