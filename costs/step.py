"""The cost model: the time of one engine step, predicted from the work in it.

A step is one forward pass over a batch of rows. Each row is a prompt token in a prefill chunk, or the next token of a
decoding sequence. Admission control, the scheduler and the simulator all predict a step's time with this model.

The model is mostly linear. Every step pays a fixed cost, because it reads all the weights once. Each row then pays for
its matrix products. Attention pays for each pair of a token and an earlier token that it attends to, which makes
prefill quadratic in the prompt's length and a decode linear in its context:

    seconds = step_s
            + prefill_tokens * prefill_token_s + prefill_pairs * prefill_pair_s
            + decodes * decode_s + decode_context * decode_context_s

Draft tokens of speculative decoding ("guesses" in the field names) and top-p sampling each add one more linear term.
Real devices depart from that line in three ways:

- The fixed cost depends on the number of rows. The first few hundred hide behind the read of a dense model's weights,
  while in a mixture of experts each of the first few dozen brings more weights to read. `bends` are the knots of a
  piecewise linear correction for this.
- A short chunk cannot keep a device busy, so its attention takes at least as long as one pass over its context. That
  bound is `chunk_context_s`.
- Where a step with a chunk is launched kernel by kernel, it takes at least as long as the launches. That bound is
  `prefill_floor_s`.

With those three at zero, as they are for an upstream, the model is linear.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

Bend = tuple[float, float]  # rows, and the seconds that the fixed cost gains or loses there


class StepWork(NamedTuple):
    """The amount of work in one step, or its sum over several that are alike."""

    steps: float
    prefill_tokens: float
    prefill_pairs: float  # of a prompt token and an earlier token that it attends to
    decodes: float  # draft tokens too
    decode_context: float
    chunk_context: float = 0  # where the chunk that reaches furthest ends
    guess_pairs: float = 0
    top_p_rows: float = 0

    @classmethod
    def of(
        cls, chunks: Iterable[tuple[int, int]], drafts: Iterable[tuple[int, int]] = (), top_p_rows: int = 0
    ) -> "StepWork":
        """One step's work, given the start and length of each chunk and of each run of draft tokens."""
        tokens = pairs = decodes = context = furthest = guess_pairs = 0
        for start, count in drafts:
            decodes += count
            guess_pairs += _pairs(start, count)
        for start, count in chunks:
            if count == 1:
                decodes += 1
                context += start
            else:
                tokens += count
                pairs += _pairs(start, count)
                furthest = max(furthest, start + count)
        return cls(1, tokens, pairs, decodes, context, furthest, guess_pairs, top_p_rows)

    @property
    def rows(self) -> float:
        """The rows in one step."""
        return (self.prefill_tokens + self.decodes) / self.steps

    def with_chunk(self, start: int, count: int) -> "StepWork":
        steps, tokens, pairs, decodes, context, furthest, guess_pairs, top_p_rows = self
        tokens, pairs, furthest = tokens + count, pairs + _pairs(start, count), max(furthest, start + count)
        return StepWork(steps, tokens, pairs, decodes, context, furthest, guess_pairs, top_p_rows)


NO_WORK = StepWork(1, 0, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class StepCosts:
    """The coefficients of the cost model, in seconds for each unit of work."""

    step_s: float  # any step: reading the weights once
    prefill_token_s: float
    prefill_pair_s: float
    decode_s: float  # a decoding sequence
    decode_context_s: float  # a token in the context of a decoding sequence
    error: float = 0.0  # recent mean of |measured - predicted| / predicted
    chunk_context_s: float = 0.0  # the least that a chunk's attention takes, for each token of its context
    prefill_floor_s: float = 0.0  # the least that a step with a chunk takes
    guess_pair_s: float = 0.0  # on top of `prefill_pair_s`, where a draft token reads its sequence's KV for itself
    top_p_s: float = 0.0  # a row that is sampled with top-p
    bends: tuple[Bend, ...] = ()  # by rising rows. Straight from 0 at one row through each, and level after the last.
    top_p_share: float = 0.0  # of recent decodes, which stands for those to come
    worst_shape: str | None = None  # of the shapes of step that were timed, the one that is forecast worst
    worst_error: float = 0.0  # by how much: above 0 if it takes longer than forecast

    def of_prefill(self, start: int, count: int) -> float:
        attention_s = _pairs(start, count) * self.prefill_pair_s
        if count and self.chunk_context_s:
            attention_s = max(attention_s, (start + count) * self.chunk_context_s)
        return count * self.prefill_token_s + attention_s

    def of_prompts(self, work: StepWork) -> float:
        """The prefill's part of a step, where the model is linear."""
        return work.prefill_tokens * self.prefill_token_s + work.prefill_pairs * self.prefill_pair_s

    def of_decodes(self, sequences: float, context_tokens: float) -> float:
        return sequences * (self.decode_s + self.top_p_share * self.top_p_s) + context_tokens * self.decode_context_s

    def of_draft_tokens(self, start: int, count: int) -> float:
        return self.of_decodes(count, 0) + _pairs(start, count) * (self.prefill_pair_s + self.guess_pair_s)

    def fixed_s(self, rows: float) -> float:
        """The cost of a step of this many rows, beyond its prefill and its decodes."""
        if not self.bends:
            return self.step_s
        return self.step_s + sum([weight * self.bends[index][1] for index, weight in bend_weights(self.bends, rows)])

    def least_bend_s(self, rows: float) -> float:
        """The lowest allowed bend: a lower one would make a step of this many rows take under half of `step_s`."""
        return -self.step_s / 2 - rows * min(self.prefill_token_s, self.decode_s)

    def of_step(self, work: StepWork) -> float:
        steps, tokens, pairs, decodes, context, chunk_context, guess_pairs, top_p_rows = work
        seconds = (
            steps * self.fixed_s((tokens + decodes) / steps)
            + tokens * self.prefill_token_s
            + max(pairs * self.prefill_pair_s, chunk_context * self.chunk_context_s)
            + decodes * self.decode_s
            + context * self.decode_context_s
            + guess_pairs * (self.prefill_pair_s + self.guess_pair_s)
            + top_p_rows * self.top_p_s
        )
        return max(seconds, steps * self.prefill_floor_s) if tokens else seconds

    def decoding(self, sequences: float, context_tokens: float, beside: StepWork = NO_WORK) -> StepWork:
        """A step with these decodes in it, which sample as recent ones did."""
        steps, tokens, pairs, decodes, context, furthest, guess_pairs, top_p_rows = beside
        decodes, context = decodes + sequences, context + context_tokens
        return StepWork(
            steps, tokens, pairs, decodes, context, furthest, guess_pairs, top_p_rows + self.top_p_share * sequences
        )

    def surcharge_s(self, beside: StepWork, start: int, count: int) -> float:
        """The time that a chunk adds beyond `of_prefill`. It is negative where its rows hide behind other work."""
        if not (self.bends or self.prefill_floor_s):
            return 0.0
        return self.of_step(beside.with_chunk(start, count)) - self.of_step(beside) - self.of_prefill(start, count)

    def is_wasteful(self, beside: StepWork, start: int, count: int) -> bool:
        """Whether most of what this chunk adds to a step would go on having a chunk at all."""
        linear_s = count * self.prefill_token_s + _pairs(start, count) * self.prefill_pair_s
        return self.of_prefill(start, count) + self.surcharge_s(beside, start, count) > 2 * linear_s

    def prefill_within(self, seconds: float, start: int, count: int) -> int:
        """How many of `count` prompt tokens from `start` fit in the time."""
        return _most(count, seconds, lambda size: self.of_prefill(start, size))

    def chunk_within(self, seconds: float, beside: StepWork, start: int, count: int) -> int:
        """How many of `count` prompt tokens can join a step that is to take no longer than this."""
        return _most(count, seconds, lambda size: self.of_step(beside.with_chunk(start, size)))

    def at_pace(self, pace: float, error: float, top_p_share: float = 0.0) -> "StepCosts":
        """Every time multiplied by `pace`. It is called at each step, so it is spelled out."""
        return StepCosts(
            pace * self.step_s,
            pace * self.prefill_token_s,
            pace * self.prefill_pair_s,
            pace * self.decode_s,
            pace * self.decode_context_s,
            error,
            pace * self.chunk_context_s,
            pace * self.prefill_floor_s,
            pace * self.guess_pair_s,
            pace * self.top_p_s,
            self.bends and tuple([(rows, pace * seconds) for rows, seconds in self.bends]),
            top_p_share,
            self.worst_shape,
            self.worst_error,
        )

    def at_paces(self, of_prefill: float, of_rest: float, error: float) -> "StepCosts":
        token_s, pair_s = of_prefill * self.prefill_token_s, of_prefill * self.prefill_pair_s
        return replace(self.at_pace(of_rest, error), prefill_token_s=token_s, prefill_pair_s=pair_s)


UNIT_COSTS = (
    "step_s",
    "prefill_token_s",
    "prefill_pair_s",
    "decode_s",
    "decode_context_s",
    "chunk_context_s",
    "prefill_floor_s",
    "guess_pair_s",
    "top_p_s",
)


def bend_weights(bends: tuple[Bend, ...], rows: float) -> list[tuple[int, float]]:
    """The bends that a step of this many rows lies between, and the part that it takes of each."""
    if rows <= 1:
        return []
    before = 1.0
    for index, (knot, _) in enumerate(bends):
        if rows < knot:
            part = (rows - before) / (knot - before)
            return [(index - 1, 1 - part), (index, part)] if index else [(index, part)]
        before = knot
    return [(len(bends) - 1, 1.0)] if bends else []


def _most(count: int, seconds: float, time_of: Callable[[int], float]) -> int:
    if seconds == inf or time_of(count) <= seconds:
        return count
    return 0 if time_of(1) > seconds else bisect_right(range(1, count), seconds, key=time_of)


def _pairs(start: int, count: int) -> int:
    return count * start + count * (count - 1) // 2
