"""A plan in the making, and the tokens and time that it has left."""

from collections.abc import Callable, Iterable, Sequence
from math import inf

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, PENDING, Chunk
from kvgate.engine.scheduling.sequence import SequenceState


class PlanBuilder:
    def __init__(self, step_tokens: int, scored_tokens: int, costs: StepCosts) -> None:
        self.chunks: list[Chunk] = []
        self.keys: set[bytes] = set()  # of the blocks that its prefills compute
        self.tokens_left = step_tokens
        self.scored_left = scored_tokens  # each takes a row of logits, as wide as the vocabulary
        self.may_start = True  # once one sequence has to wait, none behind it may take its blocks
        self.has_prefill = False
        self._decode_s = costs.step_s
        self._prefill_s = 0.0
        self._longest_step_s: dict[int, float] = {}  # by the rank of the decoding sequences that set it
        self._costs = costs

    def keep_pace_of(self, decoding: Sequence[SequenceState], now_s: float) -> None:
        """Find the step that keeps each one's mean gap in budget, even if this token turns out to be its last."""
        decode_s, longest_by_rank = self._decode_s, self._longest_step_s
        for sequence in reversed(decoding):  # the newest tend to have the least slack, so few others change anything
            gap_s = sequence.token_gap_s
            # If decodes alone miss its pace, holding prefills back would not save it.
            if decode_s < gap_s < inf and sequence.blocks:
                # A first token that is still in flight comes as this step starts.
                elapsed_s = 0.0 if sequence.first_token_s is None else now_s - sequence.first_token_s
                longest_s = (sequence.planned - sequence.prompt_tokens) * gap_s - elapsed_s
                if longest_s < (known_s := longest_by_rank.get(sequence.rank, inf)):
                    # After a stall it catches up with half of the prefill time, not all of it.
                    longest_by_rank[sequence.rank] = min(known_s, max(longest_s, (gap_s + decode_s) / 2))

    def has_time_to_decode(self, sequence: SequenceState) -> bool:
        fits = self._costs.of_decodes(1, sequence.planned) <= self.spare_s(sequence)
        return not self.chunks or (fits and self.tokens_left > 0)

    def prefill_size(self, sequence: SequenceState, at_least: int) -> int:
        if not self.chunks:
            at_least = BLOCK_TOKENS  # a step always advances something
        wanted = min(len(sequence.tokens) - sequence.planned, self.tokens_left)
        if sequence.prompt_scores is not None:
            wanted = min(wanted, self.scored_left)
        fitting = self._costs.prefill_within(self.spare_s(sequence), sequence.planned, wanted)
        return max(fitting, min(at_least, wanted))

    def add_decodes(self, sequences: Iterable[SequenceState], grow: Callable[[SequenceState], bool]) -> None:
        """The loop that runs for every token, so it calls nothing that it can do without."""
        chunks = self.chunks
        before, context_tokens = len(chunks), 0
        for sequence in sequences:
            start = sequence.planned
            if start < sequence.last_position and (start < len(sequence.blocks) * BLOCK_TOKENS or grow(sequence)):
                token = sequence.newest if start == sequence.computed else PENDING
                adapter, extras = sequence.adapter, sequence.extras
                chunks.append(Chunk(sequence.id, token, start, sequence.blocks, sequence.sampling, (), adapter, extras))
                sequence.planned = start + 1
                context_tokens += start
        self.tokens_left -= len(chunks) - before
        self._decode_s += self._costs.of_decodes(len(chunks) - before, context_tokens)

    def add_prefill(self, sequence: SequenceState, count: int) -> None:
        start, end = sequence.planned, sequence.planned + count
        sampling = sequence.sampling if end == len(sequence.tokens) else None
        scored = 0 if sequence.prompt_scores is None else count - (sampling is not None)
        tokens, adapter, extras = sequence.tokens[start:end], sequence.adapter, sequence.extras
        self.chunks.append(Chunk(sequence.id, tokens, start, sequence.blocks, sampling, (), adapter, extras, scored))
        self.scored_left -= scored
        self.keys.update(sequence.keys()[start // BLOCK_TOKENS : end // BLOCK_TOKENS + 1])
        self.tokens_left -= count
        self.has_prefill = True
        self._prefill_s += self._costs.of_prefill(start, count)
        sequence.planned = end

    def spare_s(self, sequence: SequenceState) -> float:
        """The time that it may add to the step. A lower rank's pace does not hold a higher one back."""
        urgency = sequence.job.urgency
        binding = [s for rank, s in self._longest_step_s.items() if rank <= urgency.rank or urgency.background]
        allowed_s = min(binding, default=inf) / (1 + 2 * self._costs.error)
        return min(allowed_s - self._decode_s, urgency.max_prefill_s) - self._prefill_s
