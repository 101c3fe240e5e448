"""Continuous batching that knows the budgets.

Decodes go first. Prefills fill the rest of the step, by rank and then by deadline, in chunks as large as the slack of
the tightest decoding sequence of their rank or above allows. Background work gets what is left. A plan may be made
before the last one is committed, provided that plans run in the order in which they were made.
"""

from bisect import insort
from collections.abc import Sequence
from itertools import takewhile

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.draft import Draft
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, Plan, Sampled
from kvgate.engine.scheduling.pool import BlockPool
from kvgate.engine.scheduling.report import Finish, Load, Progress
from kvgate.engine.scheduling.residents import Residents
from kvgate.engine.scheduling.sequence import SequenceState

# The floor against starvation: once in this many steps, a prefill passed over for as long goes first.
STARVATION_STEPS = 16


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.pool = BlockPool(capacity.total_blocks)
        self.preemptions = 0
        self._capacity = capacity
        # Every resident must be able to decode in the same step.
        self._residents = Residents(self.pool, min(capacity.step_sequences, capacity.step_tokens), self._requeue)
        self._sequences: dict[int, SequenceState] = {}
        self._prefilling: list[SequenceState] = []  # in prefill order; new and preempted ones hold no blocks
        self._decoding: dict[int, SequenceState] = {}
        self._notices: list[Progress] = []  # what happened to jobs outside a plan
        self._step = 0
        self._last_floor_step = 0
        self._last_job_id = -1

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._notices)

    def submit(self, job: Job) -> None:
        assert job.id not in self._sequences
        self._last_job_id = job.id
        sequence = SequenceState(job, self._step)
        if problem := _why_impossible(job, self._capacity):
            self._notices.append(sequence.progress(finish=Finish.ERROR, error=problem))
        else:
            self._sequences[job.id] = sequence
            insort(self._prefilling, sequence, key=SequenceState.prefill_order)

    def cancel(self, job_id: int) -> None:
        if sequence := self._sequences.pop(job_id, None):
            self._residents.release(sequence)
            if not self._decoding.pop(job_id, None):
                self._prefilling.remove(sequence)

    def plan(self, now_s: float, costs: StepCosts) -> Plan:
        self._step += 1
        draft = Draft(self._capacity.step_tokens, costs)
        # Before the decodes are planned, since a sequence in the plan cannot be preempted.
        if self._decoding and (arrival := next((s for s in self._prefilling if not s.blocks), None)):
            self._residents.make_room(arrival)

        decoding = sorted(self._decoding.values(), key=SequenceState.preemption_order)
        foreground = [sequence for sequence in decoding if not sequence.background]
        for sequence in foreground:
            self._plan_decode(draft, sequence)
        draft.keep_pace_of([sequence for sequence in foreground if sequence.blocks], now_s)

        prefilling = list(takewhile(lambda sequence: not sequence.background, self._prefilling))
        if starved := self._starved(prefilling):
            self._plan_prefill(draft, starved, at_least=BLOCK_TOKENS)
        self._plan_prefills(draft, prefilling)

        for sequence in decoding[len(foreground) :]:
            if draft.has_time_to_decode(sequence):
                self._plan_decode(draft, sequence)
        self._plan_prefills(draft, [sequence for sequence in self._prefilling if sequence.background])
        return draft.chunks

    def commit(self, plan: Plan, results: Sequence[Sampled], now_s: float) -> list[Progress]:
        progress, self._notices = self._notices, []
        for chunk, sampled in zip(plan, results, strict=True):
            if (sequence := self._sequences.get(chunk.job_id)) is None:
                continue  # cancelled while the plan ran
            sequence.in_flight = False
            if sampled is None:
                self.pool.unpublish(sequence.blocks)
                progress.append(sequence.progress(finish=Finish.ERROR, error="the model's output was not finite"))
            else:
                sequence.computed = chunk.start + len(chunk.tokens)
                progress.append(self._advance(sequence, sampled, now_s))
            if progress[-1].finish:
                self.cancel(chunk.job_id)
        return progress

    def load(self) -> Load:
        residents = self._residents.by_id.values()
        promised = sum(s.blocks_to_start() for s in self._prefilling if not (s.blocks or s.background))
        return Load(
            total_blocks=self.pool.total,
            held_blocks=self.pool.held,
            cached_blocks=self.pool.cached,
            free_blocks=self.pool.free,
            claimed_blocks=self.pool.foreground + promised,
            active_tokens=sum(len(s.tokens) for s in residents),
            empty_slots=sum(max(0, len(s.blocks) * BLOCK_TOKENS - len(s.tokens)) for s in residents),
            prefill=len(self._prefilling),
            decode=len(self._decoding),
            last_job_id=self._last_job_id,
        )

    def audit(self) -> None:
        self.pool.audit(sequence.blocks for sequence in self._sequences.values())

    def _plan_decode(self, draft: Draft, sequence: SequenceState) -> None:
        if sequence.blocks and not sequence.in_flight and self._residents.grow(sequence):
            draft.add_decode(sequence)

    def _plan_prefills(self, draft: Draft, queue: list[SequenceState]) -> None:
        for sequence in queue:
            if sequence.in_flight or not (sequence.blocks or draft.may_start):
                continue
            if not draft.prefill_size(sequence, at_least=0):
                draft.may_start = False
                return
            if not self._plan_prefill(draft, sequence):
                draft.may_start = False

    def _plan_prefill(self, draft: Draft, sequence: SequenceState, at_least: int = 0) -> bool:
        """False if it has to wait for blocks."""
        if not sequence.blocks:
            if self._residents.prefix_is_coming(sequence, draft.keys_in_flight):
                return True
            if not self._residents.start(sequence):
                return False
        if count := draft.prefill_size(sequence, at_least):
            draft.add_prefill(sequence, count)
            sequence.last_served_step = self._step
        return True

    def _starved(self, queue: list[SequenceState]) -> SequenceState | None:
        cutoff = self._step - STARVATION_STEPS
        if not queue or self._last_floor_step > cutoff:
            return None
        longest_waiting = min(queue, key=lambda sequence: sequence.last_served_step)
        if longest_waiting.last_served_step > cutoff or longest_waiting.in_flight:
            return None
        # It has had its turn even if it finds no blocks, or it would take the turn of every other.
        self._last_floor_step = longest_waiting.last_served_step = self._step
        return longest_waiting

    def _advance(self, sequence: SequenceState, sampled: Sequence[int], now_s: float) -> Progress:
        finish, accepted = None, 0
        while finish is None and accepted < len(sampled):
            finish = sequence.append(sampled[accepted])
            accepted += 1
        self._residents.publish(sequence)
        if accepted and sequence.job.id not in self._decoding:
            self._prefilling.remove(sequence)
            self._decoding[sequence.job.id] = sequence
            if sequence.first_token_s is None:
                sequence.first_token_s = now_s
        return sequence.progress(accepted, finish)

    def _requeue(self, sequence: SequenceState) -> None:
        self.preemptions += 1
        self._notices.append(sequence.progress())
        sequence.last_served_step = self._step
        if self._decoding.pop(sequence.job.id, None):
            insort(self._prefilling, sequence, key=SequenceState.prefill_order)


def _why_impossible(job: Job, capacity: Capacity) -> str | None:
    if not job.prompt or job.max_tokens < 1:
        return "a job needs at least one prompt token and one output token"
    if min(job.prompt) < 0 or max(job.prompt) >= capacity.vocab_size:
        return f"the prompt has a token id outside the vocabulary of {capacity.vocab_size}"
    tokens = len(job.prompt) + job.max_tokens
    limits = {"model's context": capacity.context_tokens, "KV pool": capacity.total_blocks * BLOCK_TOKENS}
    for name, limit in limits.items():
        if tokens > limit:
            return f"the prompt and max_tokens come to {tokens} tokens, and the {name} holds {limit}"
    return None
