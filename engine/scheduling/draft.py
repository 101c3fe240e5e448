"""A plan in the making, and the tokens and time that it has left."""

from collections.abc import Iterable
from math import inf

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Chunk
from kvgate.engine.scheduling.sequence import SequenceState


class Draft:
    def __init__(self, step_tokens: int, costs: StepCosts) -> None:
        self.chunks: list[Chunk] = []
        self.keys_in_flight: set[bytes] = set()
        self.tokens_left = step_tokens
        self._decode_s = costs.step_s
        self._prefill_s = 0.0
        self._longest_step_s: dict[int, float] = {}  # by the rank of the decoding sequences that set it
        self.may_start = True  # once one sequence has to wait, none behind it may take its blocks
        self._costs = costs

    def keep_pace_of(self, decoding: Iterable[SequenceState], now_s: float) -> None:
        for sequence in decoding:
            rank, longest_s = sequence.job.urgency.rank, sequence.longest_step_s(now_s, self._decode_s)
            if longest_s < self._longest_step_s.get(rank, inf):
                self._longest_step_s[rank] = longest_s

    def has_time_to_decode(self, sequence: SequenceState) -> bool:
        fits = self._costs.of_decodes(1, sequence.computed) <= self._spare_s(sequence)
        return not self.chunks or (fits and self.tokens_left > 0)

    def prefill_size(self, sequence: SequenceState, at_least: int) -> int:
        if not self.chunks:
            at_least = BLOCK_TOKENS  # a step always advances something
        wanted = min(len(sequence.tokens) - sequence.computed, self.tokens_left)
        fitting = self._costs.prefill_within(self._spare_s(sequence), sequence.computed, wanted)
        return max(fitting, min(at_least, wanted))

    def add_decode(self, sequence: SequenceState) -> None:
        self._decode_s += self._costs.of_decodes(1, sequence.computed)
        self._add(sequence, 1)

    def add_prefill(self, sequence: SequenceState, count: int) -> None:
        start = sequence.computed
        self._prefill_s += self._costs.of_prefill(start, count)
        self.keys_in_flight.update(sequence.keys()[start // BLOCK_TOKENS : (start + count) // BLOCK_TOKENS + 1])
        self._add(sequence, count)

    def _spare_s(self, sequence: SequenceState) -> float:
        """A lower rank's pace does not hold a higher one back."""
        urgency = sequence.job.urgency
        binding = [s for rank, s in self._longest_step_s.items() if rank <= urgency.rank or urgency.background]
        allowed_s = min(binding, default=inf) / (1 + 2 * self._costs.error)
        return min(allowed_s - self._decode_s, urgency.max_prefill_s) - self._prefill_s

    def _add(self, sequence: SequenceState, count: int) -> None:
        start, end = sequence.computed, sequence.computed + count
        sampling = sequence.job.sampling if end == len(sequence.tokens) else None
        self.chunks.append(Chunk(sequence.job.id, sequence.tokens[start:end], start, sequence.blocks, sampling))
        self.tokens_left -= count
        sequence.in_flight = True
