"""The dequeue policy: which waiter starts next, and which requests can no longer meet their budgets.

The promoted waiter is tried first, then the highest priority in fair order. The batch lane is served only while nobody
else waits, and only from the time, slots and blocks that others leave. Each waiter that is looked at keeps the estimate
and the wait reason that were found for it.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from math import inf
from typing import NamedTuple

from kvgate.policies.admission.backend_queue import BackendQueue
from kvgate.policies.admission.batch_lane import spare_replica
from kvgate.policies.admission.constraints import Owner
from kvgate.policies.admission.fair_queue import Backlog
from kvgate.policies.admission.forecast import Contention
from kvgate.policies.admission.pool import Replica
from kvgate.policies.admission.replica_load import PrefillOrder
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.decisions import Reason, Ruling

# Smaller requests may pass one that waits for blocks: this many at a time, for the first half of its time.
_MAX_PASSED = 8
_REVIEWS_IN_SLACK = 8  # a waiter with time to spare is looked at less often
_MAX_REVIEWED = 200  # at once, so that a long queue does not stall the streams


class NextWaiter(NamedTuple):
    """A waiter for which a replica has room."""

    request: AdmissionRequest
    replica: Replica
    refusal: Ruling | None = None  # if the room came too late


def next_to_start(queue: BackendQueue, now_s: float) -> NextWaiter | None:
    if not (queue.up and queue.waiting):
        return None
    _unblock_head(queue, now_s)
    if not queue.waiting.contenders:
        head = next(iter(queue.waiting.batch_lane), None)
        return NextWaiter(head, replica) if head and (replica := spare_replica(queue, head, now_s)) else None
    for request in _contenders(queue):
        choice = queue.choose_replica(request, request.estimate, Contention(), now_s)
        request.revise(choice.estimate, wait_reason := choice.forecast.wait_reason)
        if wait_reason is None:
            if not _full_cap(queue, request):
                return NextWaiter(
                    request, choice.replica, queue.refusal_if_late(request, choice, now_s, cautious=False)
                )
        elif request is not queue.waiting.promoted and (
            not (wait_reason.reason is Reason.KV_PRESSURE or _waits_for_its_replica(queue, request))
            or _is_past_half_its_wait(request, now_s)
        ):
            break
    return None


def review_waiters(queue: BackendQueue, now_s: float) -> list[tuple[AdmissionRequest, Ruling]]:
    """Forecasts the waiters that are due for it anew, and returns those that would be late, each with its refusal."""
    waiting = queue.waiting
    groups: list[tuple[Owner | None, Iterable[AdmissionRequest]]] = [(None, waiting.ready), *waiting.parked.items()]
    if waiting.promoted:
        groups.insert(0, (None, [waiting.promoted]))
    late: list[tuple[AdmissionRequest, Ruling]] = []
    reviewed = 0
    for owner, requests in groups:
        ahead = Backlog()
        for request in requests:
            is_due = now_s >= waiting.review_at_s.get(request, -inf)
            if is_due and (request.classified.deadline_ms is not None or request.has_ttft_deadline):
                if (reviewed := reviewed + 1) > _MAX_REVIEWED:
                    return late
                if refusal := _review(queue, request, owner, ahead, now_s):
                    late.append((request, refusal))
                    continue
            ahead = ahead.plus(Backlog.of(request))
    return late


def late_prefills(queue: BackendQueue, now_s: float) -> list[AdmissionRequest]:
    """Started requests that more urgent work has made late, while others could use their place."""
    late: list[AdmissionRequest] = []
    for replica in queue.pool.replicas.values():
        if replica.load.spec.prefill_order is not PrefillOrder.BY_BUDGET:
            continue  # it has none, and may run thousands of requests
        unanswered = [request for request in replica.load.running.values() if request.usage.first_token_s is None]
        if len(unanswered) + queue.waiting.contenders > 1 and any(request.has_ttft_deadline for request in unanswered):
            late += [r for r in queue.forecaster(replica, now_s).late_prefills(now_s) if not r.has_answered]
    # A class with routes or a max_queue_ms would rather be late than refused.
    late = [r for r in late if not r.classified.routes and r.classified.traffic_class.max_queue_ms is None]
    late = [r for r in late if not r.turn.is_protected]
    return [request.root for request in late if request.index == 0]  # a request's first token is its first child's


def promote_starved(queue: BackendQueue, now_s: float) -> None:
    """Grants the minimum share to classes with no TTFT budget. Others get it when they are about to be refused."""
    for request in [next(iter(waiters)) for waiters in queue.waiting.ready.by_priority if waiters]:
        if not request.has_ttft_deadline and _is_past_half_its_wait(request, now_s):
            promote(queue, request, now_s)


def promote(queue: BackendQueue, request: AdmissionRequest, now_s: float) -> bool:
    """Puts a waiter first if its class is being starved. Returns whether it did."""
    if not (queue.up and queue.waiting.is_ready(request) and queue.may_promote(request, now_s)):
        return False
    queue.waiting.remove(request)
    request.set_promoted(True)
    queue.waiting.add(request)
    return True


def _contenders(queue: BackendQueue) -> Iterator[AdmissionRequest]:
    """The waiters that may start next, in order."""
    if queue.waiting.promoted:
        yield queue.waiting.promoted
    for request in islice(next(filter(None, queue.waiting.ready.by_priority), ()), _MAX_PASSED + 1):
        if queue.promoted_ahead_of(request).requests:
            return
        yield request


def _waits_for_its_replica(queue: BackendQueue, request: AdmissionRequest) -> bool:
    """A session's turn may, while the others have room."""
    return request.continues_session and len(queue.pool.members) > 1


def _is_past_half_its_wait(request: AdmissionRequest, now_s: float) -> bool:
    return now_s > (request.arrived_s + min(request.queue_deadline_s, request.ttft_deadline_s)) / 2


def _unblock_head(queue: BackendQueue, now_s: float) -> None:
    """Prevents head-of-line blocking by setting aside waiters that only their own KV cap or pause holds back."""
    waiting = queue.waiting
    while request := waiting.promoted or next(iter(waiting.ready if waiting.contenders else waiting.batch_lane), None):
        if owner := _full_cap(queue, request):
            queue.park(request, owner)
        elif queue.own_pause_until_s(request, now_s) > now_s:
            queue.requeue(request, now_s)
        else:
            return


def _full_cap(queue: BackendQueue, request: AdmissionRequest) -> Owner | None:
    pool = queue.pool
    return next((c.owner for c in pool.kv_caps_of(request) if pool.spare_under(c) < pool.worst_blocks(request)), None)


def _review(
    queue: BackendQueue, request: AdmissionRequest, parked_by: Owner | None, ahead: Backlog, now_s: float
) -> Ruling | None:
    capped = next(((cap, ahead) for cap in queue.pool.kv_caps_of(request) if cap.owner == parked_by), None)
    contention = Contention(capped=capped) if capped else Contention(ahead.plus(queue.promoted_ahead_of(request)))
    choice = queue.choose_replica(request, queue.estimate(request), contention, now_s)
    request.revise(choice.estimate, choice.forecast.wait_reason)
    if not request.standing.promoted:
        queue.waiting.queue_holding(request).refresh(request)
    latest_s = min(
        inf if request.is_patient else request.queue_deadline_s, queue.give_up_s(request), request.deadline_s
    )
    queue.waiting.review_at_s[request] = now_s + (latest_s - now_s - choice.forecast.ttft_s) / _REVIEWS_IN_SLACK
    refusal = queue.refusal_if_late(request, choice, now_s, cautious=False)
    return queue.down() if refusal and not queue.up else refusal
