"""The builder of one step's plan, which tracks the step's token budget and time budget."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from kvgate.costs.pacing import LEAST_PREFILL_SHARE, slack_s
from kvgate.costs.step import NO_WORK, StepCosts, StepWork
from kvgate.engine.scheduling.kv_cache import KVCacheManager
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, PENDING, Capacity, Chunk
from kvgate.engine.scheduling.sequence import SequenceState

MAX_DRAFT_TOKENS = 7  # for one sequence in one step, which makes 8 rows: a tile on a CPU, and a captured graph on a GPU


@dataclass(slots=True)
class DraftSlot:
    """One decode of a step, to which a proposer may add draft tokens."""

    chunk: Chunk
    sequence: SequenceState
    max_tokens: int  # the draft tokens that its blocks and its job's max_tokens allow


@dataclass(slots=True)
class DraftBudget:
    """The room that a step of decodes has for draft tokens."""

    slots: Sequence[DraftSlot]  # one for every chunk of the step
    rows: int  # the draft tokens that the step has room for, in all
    spare_s: float  # the time that they may add without breaking a TPOT budget, even if all are rejected


Proposer = Callable[[DraftBudget], None]  # sets the `draft_tokens` of any of the chunks


class _Pace(NamedTuple):
    """The bound that the reply with the least slack puts on a step."""

    longest_s: float
    catch_up_s: float  # however far behind it is, prefills of its own priority may make a step this long


_UNPACED = _Pace(inf, inf)


class PlanBuilder:
    """A plan under construction. The scheduler decides who goes next, and the builder how many tokens fit."""

    def __init__(self, capacity: Capacity, costs: StepCosts, now_s: float) -> None:
        self.chunks: list[Chunk] = []
        self.keys: set[bytes] = set()  # of the blocks that its prefills compute
        self.tokens_left = capacity.step_tokens
        self.logprob_rows_left = capacity.step_sequences  # each takes a row of logits, as wide as the vocabulary
        self.may_start = True  # once one sequence has to wait, none behind it may take its blocks
        self.has_prefill = False
        self.is_out_of_time = False  # a prompt got less than it wanted, so any slack left is banked for that one
        self._work = NO_WORK
        self._decodes = 0
        self._prefill_s = 0.0
        self._pace: dict[int, _Pace] = {}  # by the rank of the decoding sequences that set it
        self._costs = costs
        self._now_s = now_s
        self._buckets = capacity.buckets

    def pace_by_tpot(self, decoding: Sequence[SequenceState]) -> None:
        """Find the longest step after which each sequence can still end within its TPOT budget."""
        decode_s, pace_by_rank, now_s = self._costs.of_step(self._work), self._pace, self._now_s
        for sequence in reversed(decoding):  # the newest tend to have the least slack, so few others change anything
            gap_s = sequence.token_gap_s
            # If decodes alone miss its TPOT budget, holding prefills back would not save it.
            if decode_s < gap_s < inf and sequence.blocks:
                # A first token that is still in flight comes as this step starts.
                elapsed_s = 0.0 if sequence.first_token_s is None else now_s - sequence.first_token_s
                gaps = sequence.planned - sequence.prompt_tokens
                longest_s = slack_s(gaps, elapsed_s, sequence.least_tokens, gap_s, decode_s)
                if longest_s < pace_by_rank.get(sequence.rank, _UNPACED).longest_s:
                    catch_up_s = decode_s + max((gap_s - decode_s) / 2, LEAST_PREFILL_SHARE * decode_s)
                    pace_by_rank[sequence.rank] = _Pace(longest_s, catch_up_s)

    def has_time_to_decode(self, sequences: Sequence[SequenceState]) -> bool:
        """Whether these background sequences all fit in the step."""
        work = self._with_decodes(len(sequences), sum([sequence.planned for sequence in sequences]))
        fits = self._costs.of_step(work) <= self._longest_s(sequences[0]) and len(sequences) <= self.tokens_left
        return fits or (len(sequences) == 1 and not self.chunks)

    def prefill_size(self, sequence: SequenceState, at_least: int) -> int:
        """The size of the largest chunk of a prompt that fits the step's budgets."""
        if not self.chunks:
            at_least = BLOCK_TOKENS  # a step always advances something
        wanted = min(len(sequence.tokens) - sequence.planned, self.tokens_left)
        if sequence.prompt_logprobs is not None:
            wanted = min(wanted, self.logprob_rows_left)
        costs, work, start = self._costs, self._work, sequence.planned
        most_s = sequence.job.urgency.max_prefill_s - self._prefill_s
        if not self.has_prefill:  # on a very long context, the shortest chunk may already take longer than that
            most_s = max(most_s, 2 * start * costs.chunk_context_s)
        allowed = costs.prefill_within(most_s, start, wanted)
        fitting = costs.chunk_within(self._longest_s(sequence), work, start, allowed)
        if 0 < fitting < allowed and costs.is_wasteful(work, start, fitting):
            fitting = 0  # the replies bank their slack, and a later step can afford a larger chunk
        if 0 < fitting < wanted:
            # Waiting brings more slack, but never a higher bound.
            fitting = self._without_padding(fitting) or (fitting if fitting == allowed and not self.has_prefill else 0)
        return max(fitting, min(at_least, wanted))

    def add_decodes(self, sequences: Iterable[SequenceState], grow: Callable[[SequenceState], bool]) -> None:
        """Add one token of each sequence. This loop runs for every token, so it avoids calls."""
        chunks = self.chunks
        before, context_tokens = len(chunks), 0
        for sequence in sequences:
            start = sequence.planned
            if start < sequence.last_position and (start < len(sequence.blocks) * BLOCK_TOKENS or grow(sequence)):
                token = sequence.newest if start == sequence.computed else PENDING
                adapter, logits_state = sequence.adapter, sequence.logits_state
                chunks.append(
                    Chunk(sequence.id, token, start, sequence.blocks, sequence.sampling, (), adapter, logits_state)
                )
                sequence.planned = start + 1
                context_tokens += start
        self.tokens_left -= len(chunks) - before
        self._work = self._with_decodes(len(chunks) - before, context_tokens)
        if before > self._decodes:  # a GPU gives only the leading decodes to the kernel that suits them
            chunks[self._decodes :] = chunks[before:] + chunks[self._decodes : before]
        self._decodes += len(chunks) - before

    def add_prefill(self, sequence: SequenceState, count: int) -> None:
        start, end = sequence.planned, sequence.planned + count
        sampling = sequence.sampling if end == len(sequence.tokens) else None
        logprob_rows = 0 if sequence.prompt_logprobs is None else count - (sampling is not None)
        tokens, adapter, logits_state = sequence.tokens[start:end], sequence.adapter, sequence.logits_state
        self.chunks.append(
            Chunk(sequence.id, tokens, start, sequence.blocks, sampling, (), adapter, logits_state, logprob_rows)
        )
        self.logprob_rows_left -= logprob_rows
        self.keys.update(sequence.keys()[start // BLOCK_TOKENS : end // BLOCK_TOKENS + 1])
        self.tokens_left -= count
        self.has_prefill = True
        self.is_out_of_time |= sampling is None and (sequence.prompt_logprobs is None or self.logprob_rows_left > 0)
        self._prefill_s += self._costs.of_prefill(start, count)
        self._work = self._work.with_chunk(start, count)
        sequence.planned = end

    def draft_budget(self, kv_cache: KVCacheManager, *, may_grow: bool) -> DraftBudget:
        """The room left for draft tokens in a plan that has only decodes."""
        slots = []
        for chunk in self.chunks:
            sequence = kv_cache.running[chunk.job_id]
            wanted = min(MAX_DRAFT_TOKENS, sequence.last_position - sequence.planned)
            slots.append(DraftSlot(chunk, sequence, kv_cache.reserve_lookahead(sequence, wanted, may_grow)))
        last = slots[-1].sequence  # chunks are in order of priority, so every TPOT budget binds this one
        spare_s = self._longest_s(last) - self._costs.of_step(self._work)
        spare_s = min(spare_s, last.job.urgency.max_prefill_s - self._prefill_s)
        return DraftBudget(slots, kv_cache.max_running - len(slots), spare_s)

    def _longest_s(self, sequence: SequenceState) -> float:
        """The longest step that a sequence may join. The TPOT budget of a lower priority does not bind it."""
        urgency, longest_s = sequence.job.urgency, inf
        overdraft_s = self._overdraft_s(sequence) if self._pace and not sequence.decoding else 0.0
        for rank, pace in self._pace.items():
            if rank <= urgency.rank or urgency.background:
                allowed_s = (pace.longest_s + overdraft_s) / (1 + 2 * self._costs.error)
                is_peer = rank == urgency.rank and not urgency.background
                longest_s = min(longest_s, max(allowed_s, pace.catch_up_s) if is_peer else allowed_s)
        return longest_s

    def _overdraft_s(self, sequence: SequenceState) -> float:
        """A prompt has its last chance if this step could finish it in time, and the next might not."""
        urgency, costs = sequence.job.urgency, self._costs
        left_s = costs.of_prefill(sequence.planned, len(sequence.tokens) - sequence.planned)
        spare_s, most_s = urgency.due_s - self._now_s - left_s, urgency.max_prefill_s
        is_last_chance = left_s <= most_s and 0 < spare_s < most_s + 2 * costs.of_step(self._work)
        return urgency.overdraft.last_chance_s if is_last_chance else urgency.overdraft.usual_s

    def _without_padding(self, count: int) -> int:
        """Shorten a chunk so that the step ends at a bucket's size, since padding costs as much as tokens do."""
        buckets, rows = self._buckets, int(self._work.rows)
        place = bisect_right(buckets, rows + count)
        return max(buckets[place - 1] - rows, 0) if 0 < place < len(buckets) else count

    def _with_decodes(self, sequences: int, context_tokens: int) -> StepWork:
        return self._costs.decoding(sequences, context_tokens, beside=self._work)
