"""Continuous batching that knows the budgets.

Decodes go first. Prefills fill the rest of the step, by rank and then by deadline, in chunks as large as the slack of
the tightest decoding sequence of their rank or above allows. Background work gets what is left, and a step with no
prefill offers its slack for guesses.

One plan may be made while the last is in flight, unless that one has guesses. Plans must run, and be committed, in the
order in which they were made. That order is what lets a block be freed while a plan in flight still writes to it.
"""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from operator import attrgetter

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.builder import PlanBuilder
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.openings import Guesser, find_openings
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, Plan, Sampled
from kvgate.engine.scheduling.pool import BlockPool
from kvgate.engine.scheduling.report import Load, Progress
from kvgate.engine.scheduling.residents import Residents
from kvgate.engine.scheduling.sequence import SequenceState

# The floor against starvation: once in this many steps, a prefill passed over for as long goes first.
STARVATION_STEPS = 16

_is_background = attrgetter("background")


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.pool = BlockPool(capacity.total_blocks)
        self.preemptions = 0
        self._capacity = capacity
        # Every resident must be able to decode in the same step.
        self._residents = Residents(self.pool, min(capacity.step_sequences, capacity.step_tokens), self._requeue)
        self._sequences: dict[int, SequenceState] = {}
        self._prefilling: list[SequenceState] = []  # in prefill order; new and preempted ones hold no blocks
        self._decoding: list[SequenceState] = []  # in decode order, from when the last of the prompt is planned
        self._keys_in_flight: deque[set[bytes]] = deque()  # for each plan not yet committed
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
        sequence = SequenceState.of(job, self._step)
        if problem := self._capacity.why_impossible(job):
            self._notices.append(sequence.notice(problem))
        else:
            self._sequences[job.id] = sequence
            insort(self._prefilling, sequence, key=SequenceState.prefill_order)

    def cancel(self, job_id: int) -> None:
        if sequence := self._sequences.pop(job_id, None):
            self._residents.release(sequence)
            (self._decoding if sequence.decoding else self._prefilling).remove(sequence)

    def plan(self, now_s: float, costs: StepCosts, guesser: Guesser | None = None) -> Plan:
        """`now_s` is when the plan will start to run."""
        self._step += 1
        builder = PlanBuilder(self._capacity.step_tokens, costs)
        self._residents.plan = builder.chunks
        self._keys_in_flight.append(builder.keys)
        # Before the decodes are planned, since a sequence in the plan cannot be preempted.
        if self._prefilling and self._decoding and (new := next((s for s in self._prefilling if not s.blocks), None)):
            self._residents.make_room(new)

        foreground, background = _split(self._decoding)
        builder.add_decodes(foreground, self._residents.grow)
        if not (self._prefilling or background or guesser):
            return builder.chunks
        builder.keep_pace_of(foreground, now_s)

        prefilling = _split(self._prefilling)[0]
        if starved := self._starved(prefilling):
            self._plan_prefill(builder, starved, at_least=BLOCK_TOKENS)
            if starved.blocks:
                prefilling.remove(starved)
        self._plan_prefills(builder, prefilling)

        for sequence in background:
            if builder.has_time_to_decode(sequence):
                builder.add_decodes([sequence], self._residents.grow)
        self._plan_prefills(builder, _split(self._prefilling)[1])

        if guesser and builder.chunks and not builder.has_prefill:
            guesser(find_openings(builder, self._residents, may_grow=not self._prefilling))
        return builder.chunks

    def commit(self, plan: Plan, results: Sequence[Sampled], now_s: float) -> list[Progress]:
        self._keys_in_flight.popleft()
        progress, self._notices = self._notices, []
        for chunk, sampled in zip(plan, results, strict=True):
            sequence = self._sequences.get(chunk.job_id)
            if sequence is None or sequence.blocks is not chunk.blocks:
                continue  # it ended, or was preempted, while the plan ran
            if sampled is None:
                progress.append(sequence.notice("the model's output was not finite"))
                self.cancel(chunk.job_id)
                self.pool.unpublish(chunk.blocks)
                continue
            progress.append(news := sequence.advance(chunk, sampled, now_s))
            if chunk.start < sequence.prompt_tokens:
                self._residents.publish(sequence)
            if news.finish:
                self.cancel(chunk.job_id)
        return progress

    def load(self) -> Load:
        active_tokens = empty_slots = 0
        for sequence in self._residents.by_id.values():
            active_tokens += (tokens := len(sequence.tokens))
            if (empty := len(sequence.blocks) * BLOCK_TOKENS - tokens) > 0:
                empty_slots += empty
        promised = sum([s.blocks_to_start() for s in self._prefilling if not (s.blocks or s.background)])
        return Load(
            total_blocks=self.pool.total,
            held_blocks=self.pool.held,
            cached_blocks=self.pool.cached,
            free_blocks=self.pool.free,
            claimed_blocks=self.pool.foreground + promised,
            active_tokens=active_tokens,
            empty_slots=empty_slots,
            prefill=len(self._prefilling),
            decode=len(self._decoding),
            last_job_id=self._last_job_id,
        )

    def audit(self) -> None:
        self.pool.audit(sequence.blocks for sequence in self._sequences.values())

    def _plan_prefills(self, builder: PlanBuilder, queue: list[SequenceState]) -> None:
        for sequence in queue:
            if not (sequence.blocks or builder.may_start):
                continue
            if not builder.prefill_size(sequence, at_least=0):
                builder.may_start = False
                return
            if not self._plan_prefill(builder, sequence):
                builder.may_start = False

    def _plan_prefill(self, builder: PlanBuilder, sequence: SequenceState, at_least: int = 0) -> bool:
        """False if it has to wait for blocks."""
        if not sequence.blocks:
            if self._residents.prefix_is_coming(sequence, self._keys_in_flight):
                return True
            if not self._residents.start(sequence):
                return False
        if count := builder.prefill_size(sequence, at_least):
            builder.add_prefill(sequence, count)
            sequence.last_served_step = self._step
            if sequence.planned == len(sequence.tokens):
                sequence.decoding = True
                self._prefilling.remove(sequence)
                insort(self._decoding, sequence, key=SequenceState.decode_order)
        return True

    def _starved(self, queue: list[SequenceState]) -> SequenceState | None:
        cutoff = self._step - STARVATION_STEPS
        if not queue or self._last_floor_step > cutoff:
            return None
        longest_waiting = min(queue, key=attrgetter("last_served_step"))
        if longest_waiting.last_served_step > cutoff:
            return None
        # It has had its turn even if it finds no blocks, or it would take the turn of every other.
        self._last_floor_step = longest_waiting.last_served_step = self._step
        return longest_waiting

    def _requeue(self, sequence: SequenceState) -> None:
        self.preemptions += 1
        self._notices.append(sequence.notice())
        sequence.last_served_step = self._step
        if sequence.decoding:
            sequence.decoding = False
            self._decoding.remove(sequence)
            insort(self._prefilling, sequence, key=SequenceState.prefill_order)


def _split(queue: list[SequenceState]) -> tuple[list[SequenceState], list[SequenceState]]:
    """Copies of its foreground and its background."""
    middle = bisect_left(queue, True, key=_is_background)
    return queue[:middle], queue[middle:]
