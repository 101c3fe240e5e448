"""The wait queue of one backend: strict priority between classes, and fair queueing between tenants within each."""

from collections.abc import Iterator

from kvgate.policies.admission.constraints import Owner
from kvgate.policies.admission.fair_queue import Backlog, FairQueue
from kvgate.policies.admission.request import AdmissionRequest, Estimate
from kvgate.policies.contract.model import Priority


class PriorityQueues:
    """One fair queue for each priority, served from the highest."""

    def __init__(self) -> None:
        self.by_priority = [FairQueue() for _ in Priority]

    def __len__(self) -> int:
        return sum(map(len, self.by_priority))

    def __iter__(self) -> Iterator[AdmissionRequest]:
        for queue in self.by_priority:
            yield from queue

    def ahead_of(self, request: AdmissionRequest, estimate: Estimate) -> Backlog:
        ahead = self.by_priority[request.classified.priority].ahead_of(request, estimate)
        for queue in self.by_priority[: request.classified.priority]:
            if queue:
                ahead = ahead.plus(queue.total())
        return ahead

    def last(self) -> AdmissionRequest:
        return next(queue for queue in reversed(self.by_priority) if queue).last()


class WaitQueue:
    """All the requests that wait for one backend. Each is in exactly one of the first five attributes."""

    def __init__(self) -> None:
        self.ready = PriorityQueues()
        self.promoted: AdmissionRequest | None = None  # waits ahead of its own priority
        self.parked: dict[Owner, PriorityQueues] = {}  # held by their own KV cap, so they are in nobody's way
        self.paused: dict[AdmissionRequest, float] = {}  # likewise, until the time that the backend has set them
        self.batch_lane = FairQueue()
        self.contenders = 0  # how many would start if the backend had room: the ready ones and the promoted one
        self.review_at_s: dict[AdmissionRequest, float] = {}  # of those that have been reviewed where they are
        self._count = 0
        self._parked_by: dict[int, Owner] = {}

    def __len__(self) -> int:
        return self._count

    def is_ready(self, request: AdmissionRequest) -> bool:
        """Whether a live waiter is held back by nothing of its own."""
        return request not in self.paused and request.id not in self._parked_by

    def share_queue(self, request: AdmissionRequest) -> FairQueue:
        """The queue in which the request counts towards its tenant's share, whether or not it waits there."""
        return self.batch_lane if request.in_batch_lane else self.ready.by_priority[request.classified.priority]

    def queue_holding(self, request: AdmissionRequest) -> FairQueue:
        owner = self._parked_by.get(request.id)
        return self.parked[owner].by_priority[request.classified.priority] if owner else self.share_queue(request)

    def add(self, request: AdmissionRequest, parked_by: Owner | None = None) -> None:
        if parked_by:
            request.set_promoted(False)
            self._parked_by[request.id] = parked_by
            self.parked.setdefault(parked_by, PriorityQueues())
        if request.standing.promoted:
            assert self.promoted is None
            self.promoted = request
        else:
            self.queue_holding(request).add(request)
        self._tally(request, 1)

    def pause(self, request: AdmissionRequest, until_s: float) -> None:
        request.set_promoted(False)
        self.paused[request] = until_s
        self._count += 1

    def remove(self, request: AdmissionRequest) -> None:
        if self.paused.pop(request, None) is not None:
            self._count -= 1
            return
        self.review_at_s.pop(request, None)
        self._tally(request, -1)
        if request is self.promoted:
            self.promoted = None
            return
        self.queue_holding(request).remove(request)
        if (owner := self._parked_by.pop(request.id, None)) and not self.parked[owner]:
            del self.parked[owner]

    def last(self) -> AdmissionRequest:
        """The waiter to shed first when the queue is full."""
        if self.paused:
            return next(reversed(self.paused))
        if self.batch_lane:
            return self.batch_lane.last()
        return max(self.parked.values(), key=len, default=self.ready).last()

    def _tally(self, request: AdmissionRequest, sign: int) -> None:
        self._count += sign
        if request is self.promoted or not (request.in_batch_lane or request.id in self._parked_by):
            self.contenders += sign
