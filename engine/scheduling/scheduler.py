"""The SLO-aware scheduler, which chooses the tokens of each engine step.

Continuous batching. The batch is chosen afresh for every step, so a request joins as soon as there is room and leaves
as soon as it ends. A step first takes one token from every sequence that is decoding.

Chunked prefill. What is left of the step's token budget goes to prompts, in order of priority and then of TTFT
deadline. A prompt that does not fit is cut into chunks, which run beside the decodes of several steps.

Pacing by TPOT. Every prefill token makes the step longer, and so delays every decode in it. A sequence that is ahead of
its TPOT budget has slack, and the cost model sizes a chunk to the least slack among the decoding sequences of the same
or a higher priority, plus the prompt's overdraft (see `costs/pacing.py`). Background work gets the time that remains,
and a step with no prefill offers its slack to speculative decoding.

Preemption. A sequence gets the blocks of its prompt when it starts, and one more whenever its reply fills a block. When
the pool runs out, the sequence of the lowest priority gives up its blocks and goes back to the prefill queue, to be
recomputed later. A new request may also preempt sequences of a lower priority than its own.

One plan may be made while the previous one is still running, unless that one has draft tokens. Plans must run, and be
committed, in the order in which they were made. That order makes it safe to free a block that a running plan still
writes to.
"""

import logging
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from operator import attrgetter
from typing import Any

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.block_pool import BlockPool
from kvgate.engine.scheduling.builder import PlanBuilder, Proposer
from kvgate.engine.scheduling.job import Job, PendingResources, ResourceError
from kvgate.engine.scheduling.kv_cache import KVCacheManager
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, PENDING, Capacity, Plan, Sampled
from kvgate.engine.scheduling.report import Load, Progress, TierChanges, TierEvent
from kvgate.engine.scheduling.sequence import SequenceState
from kvgate.engine.tracebacks import kind_of, trace_of

# Against starvation: once in this many steps, a prefill that has been passed over for as long goes first.
STARVATION_STEPS = 16

_is_background = attrgetter("background")
_log = logging.getLogger(__name__)


class Scheduler:
    """The queues of an engine's sequences. Call `plan`, run the plan, and give its results to `commit`."""

    def __init__(self, capacity: Capacity) -> None:
        self.pool = BlockPool(capacity.total_blocks)
        self.preemptions = 0
        self.has_restored = False  # whether the last plan brought blocks back from a tier
        self._capacity = capacity
        self._kv_cache = KVCacheManager(self.pool, capacity, self._requeue)
        self._sequences: dict[int, SequenceState] = {}
        self._preparing: dict[SequenceState, PendingResources] = {}  # in no queue yet
        self._prefilling: list[SequenceState] = []  # in prefill order; new and preempted ones hold no blocks
        self._decoding: list[SequenceState] = []  # in decode order, from when the last of the prompt is planned
        self._keys_in_flight: deque[set[bytes]] = deque()  # for each plan not yet committed
        self._out_of_plan: list[Progress] = []  # what happened to jobs outside a plan
        self._step = 0
        self._now_s = 0.0  # of the last plan or commit
        self._last_starvation_step = 0
        self._last_job_id = -1

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._out_of_plan)

    @property
    def awaited(self) -> list[Future[Any]]:
        """The pending resources and copies that jobs are waiting for."""
        futures = [future for resources in self._preparing.values() for future in resources.futures]
        futures += [sequence.adapter_copy for sequence in self._prefilling if sequence.adapter_copy]
        return [future for future in futures if not future.done()]

    def submit(self, job: Job, resources: PendingResources | None = None) -> None:
        assert job.id not in self._sequences
        self._last_job_id = job.id
        sequence = SequenceState.of(job, self._step)
        if problem := self._capacity.why_impossible(job):
            self._out_of_plan.append(sequence.status(problem))
        elif job.grammar is not None and not (resources and resources.grammar):
            self._out_of_plan.append(sequence.status("this engine cannot follow a grammar"))
        elif resources:
            self._sequences[job.id] = sequence
            self._preparing[sequence] = resources
        else:
            self._sequences[job.id] = sequence
            insort(self._prefilling, sequence, key=SequenceState.prefill_order)

    def cancel(self, job_id: int) -> None:
        if (sequence := self._sequences.pop(job_id, None)) and not self._preparing.pop(sequence, None):
            self._kv_cache.release(sequence)
            if (keep_s := sequence.job.urgency.keep_kv_s) > 0:  # a reply that ends at a stop string is cancelled too
                self.pool.keep(sequence.keys(), self._now_s + keep_s)
            (self._decoding if sequence.decoding else self._prefilling).remove(sequence)

    def fail(self, job_id: int, error: str) -> None:
        self._out_of_plan.append(self._sequences[job_id].status(error))
        self.cancel(job_id)

    def plan(self, now_s: float, costs: StepCosts, proposer: Proposer | None = None) -> Plan:
        """Schedule one step, which will start to run at `now_s`."""
        self._step += 1
        self._now_s = now_s
        self.pool.expire_keeps(now_s)
        if self._preparing:
            self._queue_prepared()
        builder = PlanBuilder(self._capacity, costs, now_s)
        self._kv_cache.plan = builder.chunks
        self._keys_in_flight.append(builder.keys)
        # Make room before the decodes are planned, since a sequence in the plan cannot be preempted.
        if self._prefilling and self._decoding and (new := next(filter(self._is_next, self._prefilling), None)):
            self._kv_cache.make_room(new)

        foreground, background = _split(self._decoding)
        builder.add_decodes(foreground, self._kv_cache.grow)
        if not (self._prefilling or background or proposer):
            return builder.chunks
        builder.pace_by_tpot(foreground)

        prefilling = _split(self._prefilling)[0]
        if starved := self._starved(prefilling):
            self._plan_prefill(builder, starved, at_least=BLOCK_TOKENS)
            if starved.blocks:
                prefilling.remove(starved)
        self._plan_prefills(builder, prefilling)

        if not builder.is_out_of_time:
            self._plan_background(builder, background)
            self._plan_prefills(builder, _split(self._prefilling)[1])

        if proposer and builder.chunks and not builder.has_prefill:
            proposer(builder.draft_budget(self._kv_cache, may_grow=not self._prefilling))
        return builder.chunks

    def without_pending(self, plan: Plan) -> Plan:
        """Fill in a plan's PENDING tokens once the plan before it is committed, and drop the jobs that have ended."""
        return [
            replace(chunk, tokens=sequence.newest) if chunk.tokens is PENDING else chunk
            for chunk in plan
            if (sequence := self._sequences.get(chunk.job_id))
        ]

    def commit(self, plan: Plan, results: Sequence[Sampled], now_s: float) -> list[Progress]:
        """Apply a plan's results, and free the blocks of the jobs that they end."""
        self._keys_in_flight.popleft()
        self._now_s = now_s
        progress, self._out_of_plan = self._out_of_plan, []
        for chunk, sampled in zip(plan, results, strict=True):
            sequence = self._sequences.get(chunk.job_id)
            if sequence is None or sequence.blocks is not chunk.blocks:
                continue  # it ended, or was preempted, while the plan ran
            if sampled is None:
                progress.append(sequence.status("the model's output was not finite"))
                self.cancel(chunk.job_id)
                self.pool.unpublish(chunk.blocks)
                continue
            if sequence.logits_state is None:
                progress.append(update := sequence.advance(chunk, sampled, now_s))
            else:
                progress.append(update := sequence.advance_with_logits_state(chunk, sampled, now_s))
            if chunk.start < sequence.prompt_tokens:
                self._kv_cache.publish(sequence)
            if update.finish:
                self.cancel(chunk.job_id)
        return progress

    def load(self) -> Load:
        prefilling = [*self._prefilling, *self._preparing]
        active_tokens = empty_slots = 0
        for sequence in self._kv_cache.running.values():
            active_tokens += (tokens := len(sequence.tokens))
            if (empty := len(sequence.blocks) * BLOCK_TOKENS - tokens) > 0:
                empty_slots += empty
        return Load(
            total_blocks=self.pool.total,
            held_blocks=self.pool.held,
            cached_blocks=self.pool.cached,
            free_blocks=self.pool.free,
            claimed_blocks=self.pool.foreground + (_reserved_blocks(prefilling) if prefilling else 0),
            active_tokens=active_tokens,
            empty_slots=empty_slots,
            prefill=len(prefilling),
            decode=len(self._decoding),
            last_job_id=self._last_job_id,
        )

    def take_tier_events(self) -> Mapping[TierEvent, int] | None:
        return None

    def take_tier_changes(self) -> TierChanges | None:
        return None

    def audit(self) -> None:
        self.pool.audit(sequence.blocks for sequence in self._sequences.values())

    def _queue_prepared(self) -> None:
        for sequence, resources in list(self._preparing.items()):
            if not all(future.done() for future in resources.futures):
                continue
            if errors := [error for future in resources.futures if (error := future.exception())]:
                self.fail(sequence.id, _resource_failure(errors[0]))
                continue
            sequence.resources, sequence.last_served_step = self._preparing.pop(sequence), self._step
            if resources.grammar and sequence.logits_state:
                new_matcher = resources.grammar.result()
                sequence.logits_state.matcher = new_matcher(sequence.job)
            insort(self._prefilling, sequence, key=SequenceState.prefill_order)

    def _is_next(self, sequence: SequenceState) -> bool:
        """Whether a sequence is waiting for nothing but blocks."""
        kv_cache = self._kv_cache
        return not (sequence.blocks or kv_cache.prefix_leader(sequence)) and kv_cache.find_adapter_slot(sequence)

    def _plan_background(self, builder: PlanBuilder, decoding: list[SequenceState]) -> None:
        """Add the background decodes that fit. It bisects, since there may be hundreds and most often all fit."""
        if decoding and builder.has_time_to_decode(decoding):
            builder.add_decodes(decoding, self._kv_cache.grow)
        elif middle := len(decoding) // 2:
            self._plan_background(builder, decoding[:middle])
            self._plan_background(builder, decoding[middle:])

    def _plan_prefills(self, builder: PlanBuilder, queue: list[SequenceState]) -> None:
        for sequence in queue:
            if not (sequence.blocks or builder.may_start):
                continue
            if sequence.prompt_logprobs is not None and not builder.logprob_rows_left:
                continue
            if not builder.prefill_size(sequence, at_least=0):
                builder.may_start, builder.is_out_of_time = False, True
                return
            if not self._plan_prefill(builder, sequence):
                builder.may_start = False

    def _plan_prefill(self, builder: PlanBuilder, sequence: SequenceState, at_least: int = 0) -> bool:
        """Start a sequence if need be, and add its next chunk. Returns False if it has to wait for blocks."""
        if not sequence.blocks:
            if self._kv_cache.prefix_is_coming(sequence, self._keys_in_flight) or not self._is_next(sequence):
                return True
            if not self._kv_cache.start(sequence):
                return False
        if self._kv_cache.awaits_copy(sequence):
            return True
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
        if not queue or self._last_starvation_step > cutoff:
            return None
        oldest = min(queue, key=attrgetter("last_served_step"))
        if oldest.last_served_step > cutoff:
            return None
        # This counts as its turn even if it finds no blocks, or it would starve the others.
        self._last_starvation_step = oldest.last_served_step = self._step
        return oldest if oldest.blocks else self._kv_cache.prefix_leader(oldest) or oldest

    def _requeue(self, sequence: SequenceState) -> None:
        self.preemptions += 1
        self._out_of_plan.append(sequence.status())
        sequence.last_served_step = self._step
        if sequence.decoding:
            sequence.decoding = False
            self._decoding.remove(sequence)
            insort(self._prefilling, sequence, key=SequenceState.prefill_order)


def _resource_failure(error: BaseException) -> str:
    if isinstance(error, ResourceError):
        return str(error)
    _log.error("a job's adapter or grammar could not be prepared\n%s", trace_of(error))
    return f"its adapter or grammar could not be prepared ({kind_of(error)})"


def _reserved_blocks(prefilling: list[SequenceState]) -> int:
    """The blocks that waiting foreground jobs will need. A prompt that several share is counted once."""
    blocks, prompts = 0, set()
    for sequence in sorted(prefilling, key=lambda each: not each.blocks):
        if not sequence.background:
            shared = sequence.reusable_blocks()
            prompt = sequence.keys()[shared - 1] if shared else None
            if not sequence.blocks:
                blocks += sequence.blocks_to_start() - (shared if prompt in prompts else 0)
            prompts.add(prompt)
    return blocks


def _split(queue: list[SequenceState]) -> tuple[list[SequenceState], list[SequenceState]]:
    """A queue's foreground and background sequences, as new lists."""
    middle = bisect_left(queue, True, key=_is_background)
    return queue[:middle], queue[middle:]
