"""The admission controller: the one entry point to admission, over all backends.

A backend that is given every request serves them all late once it is overloaded. The controller instead holds requests
at the gateway, where their order can still be changed. As a rule it starts one only when the forecast says that the
request will keep its budget, and will cost no running request of its priority or above theirs. A request that cannot be
served in time is routed, reduced or refused as soon as that is known, so that the backend's time goes to the others.

The controller is a deterministic state machine with no I/O and no clock, so the server and the simulator run the same
code. The gateway reports events with their time, and then collects what it must do from `take_actions`.

    arrive      A request is placed: started, queued or refused. See `placement`, and `observing`.
    advance     A backend's load has changed, so waiters start for as long as there is room. See `dequeue`.
    tick        Time has passed. Deadlines and queue timeouts fire, and requests that can no longer make it are dropped.
    take_back   A replica has failed a request, which is retried once if the retry budget allows.
    leave       A request has finished or been cancelled, and gives back all that it holds.

Between events, each live request is in exactly one wait queue or on exactly one replica, and its state says which.
"""

from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random
from typing import NamedTuple

from kvgate.costs.step import StepCosts
from kvgate.policies.admission import batch_lane, dequeue, messages, observing, placement
from kvgate.policies.admission.backend_queue import BackendQueue, Placement
from kvgate.policies.admission.constraints import SloConstraints
from kvgate.policies.admission.demand import MAX_RETRY_AFTER_S
from kvgate.policies.admission.pool import Replica
from kvgate.policies.admission.replica_load import ReplicaSpec
from kvgate.policies.admission.request import OBSERVED, USUAL_STANDING, AdmissionRequest, FailedAttempt, RequestState
from kvgate.policies.admission.sessions import SessionTable
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Decision, Reason, Ruling
from kvgate.policies.request import ClassifiedRequest

MAX_WAITING = 10_000  # for each backend
_MAX_JITTER = 1.1
# The retry budget: retries must not multiply the load on a pool that is failing.
_RETRIES_PER_ARRIVAL = 0.2
_MAX_RETRIES_SAVED = 256
_MAX_EXPIRED = 100  # in one tick, so that a long queue does not stall the streams
_PATIENT_CHECK_S = 10.0
_REVIEW_S_PER_WAITER = 0.0002  # spaces reviews so that they take a few percent of the time, however long the queue


class Action(NamedTuple):
    """An instruction to the gateway: send the request to its replica, or else end it with the refusal."""

    request: AdmissionRequest
    refusal: Ruling | None = None


class AdmissionController:
    """The owner of every live request, and of one queue for each backend that has ever been up."""

    def __init__(self, contract: Contract) -> None:
        self.queues: dict[str, BackendQueue] = {}
        self._sessions = SessionTable(self.queues)
        self._contract = contract
        self._jitter = Random(0)
        self._ids = count()
        self._retry_budget: float = _MAX_RETRIES_SAVED
        self._live: dict[int, AdmissionRequest] = {}  # waiting or running
        self._deadlines: list[tuple[float, int]] = []  # a heap of ids, some of which have left
        self._expiries: list[tuple[float, int]] = []  # a heap of waiters' ids, by when they time out
        self._next_review_s: dict[str, float] = {}
        self._actions: list[Action] = []

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def new_request(self, classified: ClassifiedRequest, arrived_s: float) -> AdmissionRequest:
        is_observed = classified.is_observed
        first, standing = (classified.unchanged[0], OBSERVED) if is_observed else (classified.primary, USUAL_STANDING)
        request = AdmissionRequest(
            next(self._ids), classified, arrived_s, first, [*first.rulings], classified.batch, standing=standing
        )
        request.note_share(is_under=self._queue_of(request).is_under_share(request))
        return request

    def arrive(self, request: AdmissionRequest, now_s: float) -> None:
        self._retry_budget = min(self._retry_budget + _RETRIES_PER_ARRIVAL, _MAX_RETRIES_SAVED)
        request.take_turn(self._sessions.turn_of(request, now_s))
        self._sessions.arrive(request, now_s)
        placed = self._place(request, now_s)
        if not request.classified.batch:  # a job takes what is spare, so it asks for no more replicas
            self.queues[request.classified.primary.backend].demand.offered_s.add(placed.estimate.work_s, now_s)
        self._enact(request, placed, now_s)

    def preview(self, classified: ClassifiedRequest, now_s: float) -> AdmissionRequest:
        """A new request with the rulings that it would get on arriving now. Nothing is held for it."""
        request = self.new_request(classified, now_s)
        request.note_preview()
        request.take_turn(self._sessions.turn_of(request, now_s))
        placed = self._place(request, now_s)
        request, ruling = placed.request, placed.ruling
        request.revise(placed.estimate, placed.wait_reason)
        if ruling.decision is Decision.REFUSE and ruling.retry_after_s is None:
            retry_in_s = placement.retry_after_s(request, ruling, self._queue_of(request), now_s)
            ruling = replace(ruling, retry_after_s=retry_in_s)
        request.note_ruling(ruling)
        return request

    def leave(self, request: AdmissionRequest, now_s: float) -> None:
        """Ends a request or one child, unless it has ended. A waiter takes its place at the backend's next report."""
        if request.state is RequestState.ENDED:
            return
        if parent := request.parent:
            self._queue_of(request).pool.replicas[request.replica].remove(request)
        else:
            self._remove(request)
            self._queue_of(request).note_served(request, now_s)
            self._sessions.leave(request, now_s)
        request.end()
        if parent and all(child.state is RequestState.ENDED for child in reversed(parent.children)):
            self.leave(parent, now_s)

    def advance(self, backend: str, now_s: float) -> None:
        queue = self.queues[backend]
        while head := dequeue.next_to_start(queue, now_s):
            if head.refusal:
                self._evict(head.request, head.refusal, now_s)
            else:
                self._start(head.request, head.replica, now_s)

    def tick(self, now_s: float) -> None:
        self._end_overdue(now_s)
        self._expire(now_s)
        for name, queue in self.queues.items():
            for request in dequeue.late_prefills(queue, now_s):
                self.fail(request, messages.overtaken(request), now_s)
            for line in batch_lane.lines_in_the_way(queue, now_s):
                queue.pool.replicas[line.replica].lane_progress.note_withdrawal(line)
                self.fail(line, messages.withdrawn(), now_s)
            queue.resume_paused(now_s)
            if queue.waiting and now_s >= self._next_review_s.get(name, -inf):
                self._next_review_s[name] = now_s + _REVIEW_S_PER_WAITER * len(queue.waiting)
                for request, refusal in dequeue.review_waiters(queue, now_s):
                    self._evict(request, refusal, now_s)
                dequeue.promote_starved(queue, now_s)
                self.advance(name, now_s)

    def fail(self, request: AdmissionRequest, refusal: Ruling, now_s: float) -> None:
        """Ends a live request with a refusal. A child takes its whole request with it."""
        if (root := request.root).state is not RequestState.ENDED:
            self._remove(root)
            self._refuse(root, refusal, now_s)

    def take_back(self, request: AdmissionRequest, failure: FailedAttempt, now_s: float) -> None:
        """Retries a request that a replica has failed: once, before any token, and on another replica if possible."""
        queue, earlier = self._queue_of(request), request.last_failure
        is_own_fault = failure.serves_others and earlier is not None and failure.cause == earlier.cause
        is_free = False  # of the retry budget, which one caller must not spend for everyone
        if failure.is_busy:
            backoff = queue.pool.replicas[request.replica].backoff
            is_own_fault = is_own_fault and request.classified.batch and not backoff.refuses_others(request, now_s)
            backoff.note_refusal(request, failure.pause_s, now_s)
            is_free = backoff.refuses_one_tenant  # whose own pause bounds its retries
        # It cannot wait out a pause, so its caller is told what the server said.
        must_wait = request.standing.observed and failure.is_busy and len(queue.pool.members) == 1
        may_retry = not (must_wait or is_own_fault or request.has_answered) and request.failed_on is None
        has_nowhere_to_go = failure.is_lasting and not (queue.up or request.classified.has_routes)
        retries = may_retry and not has_nowhere_to_go and (is_free or self._retry_budget >= 1)
        request.note_failure(failure, now_s, retries=retries)
        if retries:
            self._retry_budget -= not is_free
            self.place_again(request, now_s)
        elif is_own_fault:
            self._retry_budget += not is_free  # its retry is given back, since the pool is not failing
            self.fail(request, messages.failed_twice(queue.name, failure), now_s)
        else:
            self.fail(request, messages.backend_failed(queue.name, failure.cause), now_s)

    def place_again(self, request: AdmissionRequest, now_s: float) -> None:
        """Takes a running request off its replica and decides on it anew."""
        if request.state is not RequestState.ENDED:
            self._remove(request)
            request.take_back()
            place = observing.pass_on if request.standing.observed else placement.place_again
            self._enact(request, place(request, self.queues, now_s), now_s)

    def replica_up(self, backend: str, replica: str, spec: ReplicaSpec, costs: StepCosts, now_s: float) -> None:
        if backend not in self.queues:
            self.queues[backend] = BackendQueue(backend, SloConstraints(self._contract, backend))
        self.queues[backend].pool.join(replica, spec, costs)
        self.queues[backend].outage = None
        self.advance(backend, now_s)

    def replica_down(self, backend: str, replica: Replica, cause: str, now_s: float) -> None:
        pool = self.queues[backend].pool
        pool.lose(replica)
        for request in replica.load.requests():
            if pool.up or request.classified.has_routes:
                self.take_back(request, FailedAttempt(cause), now_s)
            else:  # it may be what brought the server down
                self.fail(request, messages.backend_failed(backend, cause), now_s)

    def replica_retired(self, backend: str, replica: Replica, now_s: float, *, fails_calls: bool) -> None:
        """With no gateway the waiters would have had their error by now, so they get what an arrival gets."""
        queue = self.queues[backend]
        queue.pool.retire(replica, fails_calls=fails_calls)
        if queue.waiting and queue.pool.fails_calls:
            for request in [each for each in self._live.values() if each.state is RequestState.WAITING]:
                if request.candidate.backend == backend and not request.in_batch_lane:
                    self._evict(request, queue.down(), now_s)

    def reload(self, contract: Contract) -> None:
        self._contract = contract
        for name, queue in self.queues.items():
            queue.constraints = SloConstraints(contract, name)

    def shut_down(self, now_s: float) -> None:
        for request in list(self._live.values()):
            self.fail(request, messages.shutting_down(), now_s)

    def _queue_of(self, request: AdmissionRequest) -> BackendQueue:
        return self.queues[request.candidate.backend]

    def _place(self, arrival: AdmissionRequest, now_s: float) -> Placement:
        place = observing.place if arrival.standing.observed else placement.place
        return place(arrival, self.queues, now_s)

    def _enact(self, request: AdmissionRequest, placed: Placement, now_s: float) -> None:
        """Takes a request out of PLACING, as the placement says."""
        request.adopt(placed.request)
        request.revise(placed.estimate, placed.wait_reason)
        if placed.ruling.decision is Decision.REFUSE:
            self._refuse(request, placed.ruling, now_s)
            return
        self._live[request.id] = request
        if request.deadline_s < inf:
            heappush(self._deadlines, (request.deadline_s, request.id))
        if placed.ruling.decision is Decision.ACCEPT:
            assert placed.replica is not None
            request.note_ruling(placed.ruling)
            self._start(request, placed.replica, now_s)
            return
        queue = self._queue_of(request)
        queue.enqueue(request, now_s)
        self._sessions.admit(request, now_s)
        heappush(self._expiries, (request.queue_deadline_s, request.id))
        shed = queue.waiting.last() if len(queue.waiting) > MAX_WAITING else None
        if shed is not request:
            request.note_ruling(placed.ruling)
        if shed:
            self.fail(shed, messages.queue_full(MAX_WAITING), now_s)

    def _start(self, request: AdmissionRequest, replica: Replica, now_s: float) -> None:
        self._queue_of(request).start(request, replica, now_s, self._ids)
        self._sessions.admit(request, now_s)
        self._actions.append(Action(request))

    def _remove(self, request: AdmissionRequest) -> None:
        del self._live[request.id]
        self._queue_of(request).remove(request)

    def _evict(self, request: AdmissionRequest, refusal: Ruling, now_s: float) -> None:
        if request.state is not RequestState.ENDED:  # an earlier eviction may have shed it from a full queue
            self._remove(request)
            request.evict()
            refused = Placement(refusal, request, request.estimate)
            self._enact(request, placement.fall_back(refused, self.queues, now_s), now_s)

    def _refuse(self, request: AdmissionRequest, refusal: Ruling, now_s: float) -> None:
        request.end()
        self._sessions.refuse(request, refusal, now_s)
        if (retry_in_s := refusal.retry_after_s) is None:
            queue = self._queue_of(request)
            retry_in_s = placement.retry_after_s(request, refusal, queue, now_s)
            queue.note_refusal(request, refusal.reason, retry_in_s, now_s)
        if refusal.retry_after_s is None or refusal.reason is Reason.SESSIONS_FULL:
            retry_in_s = min(retry_in_s, MAX_RETRY_AFTER_S / _MAX_JITTER)
            refusal = replace(refusal, retry_after_s=retry_in_s * self._jitter.uniform(1, _MAX_JITTER))
        request.note_ruling(refusal)
        self._actions.append(Action(request, refusal))

    def _end_overdue(self, now_s: float) -> None:
        if len(self._deadlines) > 2 * len(self._live):
            self._deadlines = sorted({entry for entry in self._deadlines if entry[1] in self._live})
        while self._deadlines and self._deadlines[0][0] <= now_s:
            if request := self._live.get(heappop(self._deadlines)[1]):
                request.gather()
                self.fail(request, messages.deadline_passed(request), now_s)

    def _expire(self, now_s: float) -> None:
        if len(self._expiries) > 2 * len(self._live) + _MAX_EXPIRED:  # most have long since started
            waiters = (request for request in self._live.values() if request.state is RequestState.WAITING)
            self._expiries = sorted((request.queue_deadline_s, request.id) for request in waiters)
        expired = 0
        while self._expiries and self._expiries[0][0] <= now_s and expired < _MAX_EXPIRED:
            request = self._live.get(heappop(self._expiries)[1])
            # A move to the batch lane may have extended its wait.
            if request and request.state is RequestState.WAITING and now_s >= request.queue_deadline_s:
                queue, expired = self._queue_of(request), expired + 1
                if request.is_patient and (dequeue.promote(queue, request, now_s) or queue.is_moving(request, now_s)):
                    heappush(self._expiries, (now_s + _PATIENT_CHECK_S, request.id))
                else:
                    self._evict(request, messages.waited_too_long(request) if queue.up else queue.down(), now_s)
