"""Everyone who waits for one backend."""

from collections.abc import Iterator
from math import inf

from kvgate.policies.admission.obstacle import Owner
from kvgate.policies.admission.queues.fair import Backlog, FairQueue
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.contract.model import Priority


class Line:
    """By priority, then in fair order."""

    def __init__(self) -> None:
        self.queues = [FairQueue() for _ in Priority]

    def __len__(self) -> int:
        return sum(map(len, self.queues))

    def __iter__(self) -> Iterator[Ticket]:
        for queue in self.queues:
            yield from queue

    def ahead_of(self, ticket: Ticket) -> Backlog:
        ahead = self.queues[ticket.order.priority].ahead_of(ticket)
        for queue in self.queues[: ticket.order.priority]:
            if queue:
                ahead = ahead.plus(queue.total())
        return ahead

    def last(self) -> Ticket:
        return next(queue for queue in reversed(self.queues) if queue).last()


class WaitingRoom:
    def __init__(self) -> None:
        self.line = Line()
        self.favoured: Ticket | None = None  # waits ahead of its own priority
        self.parked: dict[Owner, Line] = {}  # held by their own ceiling, so they are in nobody's way
        self.paused: dict[Ticket, float] = {}  # likewise, until the time that the backend has set them
        self.lane = FairQueue()
        self.contenders = 0  # those who would start if the backend had room: the line, and the favoured one
        self._count = 0
        self._parked_by: dict[int, Owner] = {}

    def __len__(self) -> int:
        return self._count

    def queue_of(self, ticket: Ticket) -> FairQueue:
        """Where its tenant's share is counted."""
        return self.lane if ticket.in_batch_lane else self.line.queues[ticket.order.priority]

    def add(self, ticket: Ticket, parked_by: Owner | None = None) -> None:
        ticket.is_waiting = ticket.has_waited = True
        ticket.review_at_s = -inf
        if parked_by:
            ticket.favoured = False
            self._parked_by[ticket.id] = parked_by
            self.parked.setdefault(parked_by, Line())
        if ticket.favoured:
            assert self.favoured is None
            self.favoured = ticket
        else:
            self.place_of(ticket).add(ticket)
        self._tally(ticket, 1)

    def pause(self, ticket: Ticket, until_s: float) -> None:
        ticket.is_waiting, ticket.has_waited, ticket.favoured = True, True, False
        self.paused[ticket] = until_s
        self._count += 1

    def remove(self, ticket: Ticket) -> None:
        ticket.is_waiting = False
        if self.paused.pop(ticket, None) is not None:
            self._count -= 1
            return
        self._tally(ticket, -1)
        if ticket is self.favoured:
            self.favoured = None
            return
        self.place_of(ticket).remove(ticket)
        if (owner := self._parked_by.pop(ticket.id, None)) and not self.parked[owner]:
            del self.parked[owner]

    def place_of(self, ticket: Ticket) -> FairQueue:
        owner = self._parked_by.get(ticket.id)
        return self.parked[owner].queues[ticket.order.priority] if owner else self.queue_of(ticket)

    def last(self) -> Ticket:
        """The waiter with the weakest claim."""
        if self.paused:
            return next(reversed(self.paused))
        if self.lane:
            return self.lane.last()
        return max(self.parked.values(), key=len, default=self.line).last()

    def _tally(self, ticket: Ticket, sign: int) -> None:
        self._count += sign
        if ticket is self.favoured or not (ticket.in_batch_lane or ticket.id in self._parked_by):
            self.contenders += sign
