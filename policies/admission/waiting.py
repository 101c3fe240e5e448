"""Everyone who waits for one backend: by priority, then in fair order."""

from collections.abc import Iterator
from math import inf

from kvgate.policies.admission.fair_queue import Backlog, FairQueue
from kvgate.policies.admission.ticket import LANE_RANK, Ticket


class WaitingRoom:
    def __init__(self) -> None:
        self._queues = [FairQueue() for _ in range(LANE_RANK + 1)]
        self.favoured: Ticket | None = None  # waits outside the queues, ahead of its own priority

    def __len__(self) -> int:
        return sum(map(len, self._queues)) + (self.favoured is not None)

    def __iter__(self) -> Iterator[Ticket]:
        if self.favoured:
            yield self.favoured
        for queue in self._queues:
            yield from queue

    @property
    def lane(self) -> FairQueue:
        return self._queues[LANE_RANK]

    @property
    def foreground(self) -> int:
        return len(self) - len(self.lane)

    def queue_of(self, ticket: Ticket) -> FairQueue:
        return self._queues[LANE_RANK if ticket.in_batch_lane else ticket.order.priority]

    def by_priority(self) -> list[FairQueue]:
        return self._queues[:LANE_RANK]

    def add(self, ticket: Ticket) -> None:
        ticket.is_waiting = ticket.has_waited = True
        ticket.review_at_s = -inf
        if ticket.favoured:
            assert self.favoured is None
            self.favoured = ticket
        else:
            self.queue_of(ticket).add(ticket)

    def remove(self, ticket: Ticket) -> None:
        ticket.is_waiting = False
        if ticket is self.favoured:
            self.favoured = None
        else:
            self.queue_of(ticket).remove(ticket)

    def ahead_of(self, ticket: Ticket) -> Backlog:
        if ticket.favoured:
            return Backlog()
        ahead = self._queues[ticket.rank].ahead_of(ticket)
        for queue in self._queues[: ticket.rank]:
            if queue:
                ahead = ahead.plus(queue.total())
        return ahead

    def last(self) -> Ticket:
        """The waiter with the weakest claim."""
        return next(queue for queue in reversed(self._queues) if queue).last()

    def refresh(self, ticket: Ticket) -> None:
        if not ticket.favoured:
            self.queue_of(ticket).refresh(ticket)

    def forgive(self) -> None:
        for queue in self.by_priority():
            queue.forgive()
