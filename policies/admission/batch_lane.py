"""Spare capacity: whether a replica can take one more request of the batch lane, and which must make way again.

The engine preempts the lane itself, so there the lane needs only a slot, blocks and a short queue of prefills.

An upstream cannot be told to preempt. There a job's line starts only if, with it, every live request keeps its budgets:
those that run, and the next arrival of each class that has lately been seen. Each is taken to sit through the prefill
that the server then has, and to share every step with all its replies. Slots and blocks are left for them too. A line
gains less on a server that is at work already, so there it must leave time for two arrivals at once.

Live requests are admitted as though the lane held no slot and no block. When they need those, or would be late only
because of the lane, its newest lines are withdrawn: their connections are closed, and their jobs run them again later.

A line that never finds room would hold up the lane for ever. Once it is overdue, it runs whatever the forecast says,
and is not withdrawn. See `LaneProgress`.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from itertools import islice
from math import ceil, inf
from operator import attrgetter
from typing import NamedTuple

from kvgate.policies.admission.backend_queue import BackendQueue
from kvgate.policies.admission.capacity import PeakBlocks
from kvgate.policies.admission.constraints import tpot_target_s
from kvgate.policies.admission.lane_history import ExpectedArrival
from kvgate.policies.admission.pool import Replica
from kvgate.policies.admission.replica_load import PrefillOrder, ReplicaLoad
from kvgate.policies.admission.request import AdmissionRequest, Estimate

_SHORT_STEPS = 2  # of the engine's, which holds as much of the lane's prefill
_START_MARGIN = 1.15  # a line is withdrawn with none, so that noise in the forecast wastes no work


def spare_replica(queue: BackendQueue, request: AdmissionRequest, now_s: float) -> Replica | None:
    """A replica with spare capacity for one more request of the batch lane."""

    def preference(replica: Replica) -> tuple[bool, int]:
        return replica.name == request.failed_on or now_s < replica.backoff.avoid_until_s, len(replica.load.in_lane)

    for replica in sorted(queue.pool.members, key=preference):
        if replica.paused_until_s(request) <= now_s and _has_spare_capacity(queue, replica, request, now_s):
            return replica
    return None


def lines_in_the_way(queue: BackendQueue, now_s: float) -> list[AdmissionRequest]:
    """The lines of jobs to withdraw from upstreams, so that live requests have room and keep their budgets."""
    return [
        line
        for replica in queue.pool.replicas.values()
        if replica.load.in_lane and replica.load.spec.prefill_order is not PrefillOrder.BY_BUDGET
        for line in _to_withdraw(queue, replica, now_s)
    ]


class _LiveRequest(NamedTuple):
    """A request that runs or is expected, by what it has left to do and the time that it has for that."""

    prefill_s: float
    ttft_left_s: float
    steps: float  # of its reply
    reply_left_s: float
    decode_s: float | None = None  # what it would add to each step, unless it is running already


class _SharedSteps:
    """The steps of an upstream that runs some of the lane's sequences beside its live ones."""

    def __init__(self, load: ReplicaLoad, lane: Collection[AdmissionRequest], arrival_s: float = 0.0) -> None:
        """`arrival_s` is the prefill of live arrivals that replies must still have time for."""
        self._order, self._arrival_s = load.spec.prefill_order, arrival_s
        self._chunk_s = load.costs.of_prefill(0, load.spec.step_tokens)
        self._step_s = load.decode_step_s + load.decodes_s(lane)
        self._prefills_s = [load.prefill_left_s(each) for each in (*load.running.values(), *lane) if each.prefilling]
        self._prefills_s.append(load.costs.of_prefill(0, load.external.prefill_tokens))

    def add(self, prefill_s: float, decode_s: float) -> None:
        self._prefills_s.append(prefill_s)
        self._step_s += decode_s

    def are_in_time_for(self, live: _LiveRequest, margin: float = 1.0) -> bool:
        own_s, step_s = live.prefill_s, self._step_s + (live.decode_s or 0.0)
        others_s = self._prefills_s.copy()
        if own_s and live.decode_s is None:
            others_s.remove(own_s)
        if self._order is PrefillOrder.TOGETHER:
            steps = ceil(own_s / self._chunk_s) + 1
            before_s = sum([min(other_s, steps * self._chunk_s) for other_s in others_s])
            stall_s = sum([min(other_s, live.steps * self._chunk_s) for other_s in (*others_s, self._arrival_s)])
        else:
            before_s = sum(others_s)
            steps = ceil((before_s + own_s) / self._chunk_s) + 1
            stall_s = min(self._arrival_s + (before_s if live.decode_s is None else 0.0), live.steps * self._chunk_s)
        return (
            margin * (before_s + own_s + steps * self._step_s) <= live.ttft_left_s
            and margin * (stall_s + live.steps * step_s) <= live.reply_left_s
        )


def _has_spare_capacity(queue: BackendQueue, replica: Replica, request: AdmissionRequest, now_s: float) -> bool:
    load = replica.load
    if load.spec.prefill_order is not PrefillOrder.BY_BUDGET:
        return _upstream_has_room(queue, replica, request, now_s)
    lane = load.in_lane.values()
    if load.is_unused and not lane:
        return True
    # The engine runs a request's other sequences as slots come free. Waiting here for them all would hold up the lane.
    if len(load.running) + len(lane) >= load.spec.step_sequences:
        return False
    prefill_s = load.backlog_s + sum([load.prefill_left_s(other) for other in lane if other.prefilling])
    if prefill_s > queue.forecaster(replica, now_s).pipeline_s:
        return False
    spare_blocks = _guard_blocks(queue, load) - load.claimed_blocks
    fits_at_worst = sum(map(load.worst_blocks, [*lane, request])) <= spare_blocks
    return fits_at_worst or _expected_peak_blocks(queue, load, request) <= spare_blocks


def _upstream_has_room(queue: BackendQueue, replica: Replica, request: AdmissionRequest, now_s: float) -> bool:
    load, lane = replica.load, replica.load.in_lane.values()
    free_slots = load.spec.step_sequences - len(load.running) - load.external.decodes - len(lane)
    if queue.peer_waiters or free_slots <= 0:
        return False
    if not (request.classified.batch or load.is_unused):  # its caller is waiting, so it could not be withdrawn
        return False
    expected = queue.pool.live_traffic.expected(now_s)
    if load.external.decodes:  # of other gateways, perhaps, whose classes are not seen here
        expected += [ExpectedArrival(each, 1, each.max_output_tokens) for each in queue.constraints.classes]
    estimate = queue.estimate(request, replica)
    is_overdue = replica.lane_progress.is_overdue(request, estimate, now_s)
    if load.is_empty and load.is_unused and (is_overdue or not expected):
        return True

    # The lane's first line may take what is kept for arrivals, or a small server would run none.
    kept = 1 if expected and lane else 0
    if kept + request.candidate.sequences > free_slots:
        return False
    if not _keeps_prefill_short(queue, load, estimate) or (expected and now_s < replica.backoff.avoid_until_s):
        return False
    largest = max((each.prompt_tokens + each.reply_tokens for each in expected), default=0)
    growth = sum([max(each.estimate.reply_tokens - each.usage.generated_tokens, 0) for each in load.running.values()])
    live_blocks = load.claimed_blocks + load.limits.blocks_for(ceil(kept * largest + growth))
    if live_blocks + sum(map(load.worst_blocks, [*lane, request])) > _guard_blocks(queue, load):
        return False
    if is_overdue or not (expected or load.running) or load.spec.prefill_order is PrefillOrder.AT_ONCE:
        return True

    arrivals = [_arriving(each, load) for each in expected]
    longest = max(arrivals, key=attrgetter("prefill_s"), default=None)
    steps = _SharedSteps(load, lane, longest.prefill_s if longest else 0.0)
    steps.add(estimate.prefill_s, estimate.decode_s)
    if longest and not load.is_empty:
        steps.add(longest.prefill_s, longest.decode_s or 0.0)
    return all(steps.are_in_time_for(live, _START_MARGIN) for live in (*arrivals, *_running(queue, load, now_s)))


def _to_withdraw(queue: BackendQueue, replica: Replica, now_s: float) -> list[AdmissionRequest]:
    load, waiters = replica.load, ceil((queue.waiting.contenders + len(queue.peer_waiters)) / len(queue.pool.members))
    if load.is_unused and not waiters:
        return []
    in_lane = dict.fromkeys(each.root for each in load.in_lane.values())
    lines = [each for each in in_lane if each.classified.batch and each.id != replica.lane_progress.overdue_id]
    slots = load.spec.step_sequences - len(load.running) - load.external.decodes - waiters
    blocks = _guard_blocks(queue, load) - load.claimed_blocks

    def staying(count: int) -> list[AdmissionRequest]:
        leaving = set(lines[count:])
        return [each for each in load.in_lane.values() if each.root not in leaving]

    held_up: list[_LiveRequest] = []  # those that would be late only because of these lines
    if load.spec.prefill_order is not PrefillOrder.AT_ONCE:
        next_waiter = (_waiting(request, now_s) for request in islice(queue.waiting.ready, 1))
        with_all = _SharedSteps(load, load.in_lane.values())
        if late := [
            live for live in (*_running(queue, load, now_s), *next_waiter) if not with_all.are_in_time_for(live)
        ]:
            held_up = list(filter(_SharedSteps(load, staying(0)).are_in_time_for, late))

    def are_too_many(count: int) -> bool:
        lane = staying(count)
        if len(lane) > slots or sum(map(load.worst_blocks, lane)) > blocks:
            return True
        return bool(held_up) and not all(map(_SharedSteps(load, lane).are_in_time_for, held_up))

    if not are_too_many(len(lines)):
        return []
    return lines[bisect_left(range(1, len(lines)), True, key=are_too_many) :]


def _running(queue: BackendQueue, load: ReplicaLoad, now_s: float) -> Iterator[_LiveRequest]:
    for request in load.running.values():
        usage, target_s = request.usage, request.estimate.tpot_target_s
        steps = queue.demand.of(request).tokens_to_come(max(request.candidate.max_tokens - usage.generated_tokens, 1))
        if usage.first_token_s is None:
            yield _LiveRequest(load.prefill_left_s(request), request.ttft_deadline_s - now_s, steps, steps * target_s)
        else:
            allowed_s = (usage.generated_tokens + steps - 1) * target_s if target_s < inf else inf
            yield _LiveRequest(0.0, inf, steps, usage.first_token_s + allowed_s - now_s)


def _waiting(request: AdmissionRequest, now_s: float) -> _LiveRequest:
    estimate, ttft_left_s = request.estimate, request.ttft_deadline_s - now_s
    steps = estimate.reply_tokens
    return _LiveRequest(estimate.prefill_s, ttft_left_s, steps, steps * estimate.tpot_target_s, estimate.decode_s)


def _arriving(arrival: ExpectedArrival, load: ReplicaLoad) -> _LiveRequest:
    budgets, tokens, steps = arrival.traffic_class, arrival.prompt_tokens, arrival.reply_tokens
    ttft_s = inf if budgets.p95_ttft_ms is None else budgets.p95_ttft_ms / 1000
    prefill_s, decode_s = load.costs.of_prefill(0, round(tokens)), load.costs.of_decodes(1, tokens)
    return _LiveRequest(prefill_s, ttft_s, steps, steps * tpot_target_s(budgets.p95_tpot_ms), decode_s)


def _guard_blocks(queue: BackendQueue, load: ReplicaLoad) -> int:
    return load.limits.blocks_within(queue.constraints.guard_percent)


def _keeps_prefill_short(queue: BackendQueue, load: ReplicaLoad, line: Estimate) -> bool:
    """Whether even an arrival that nobody expects would wait for no more than one line's prefill, or a short step's."""
    if load.spec.prefill_order is PrefillOrder.AT_ONCE:
        return True
    pending_s = sum([load.prefill_left_s(other) for other in load.in_lane.values() if other.prefilling])
    most_s = min(
        load.costs.of_prefill(0, load.spec.step_tokens), _SHORT_STEPS * queue.constraints.max_prefill_s(load.costs)
    )
    return not pending_s or pending_s + line.prefill_s <= most_s


def _expected_peak_blocks(queue: BackendQueue, load: ReplicaLoad, request: AdmissionRequest) -> float:
    """The worst case would leave most of the pool empty: replies end before max_tokens, and prompts share prefixes."""
    sequences = [(steps, line.context_tokens) for line, steps in queue.demand.tokens_to_come(load.in_lane.values())]
    candidate, peak = request.candidate, PeakBlocks(sequences, load.lane_blocks, load.limits.block_tokens)
    reply_tokens = queue.demand.of(request).tokens_to_come(candidate.max_tokens)  # its estimate may be hours old
    return peak.with_more(load.limits.tokens_at_start(candidate), reply_tokens, candidate.sequences)
