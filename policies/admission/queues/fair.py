"""The waiters of one priority: the tenant served least for its weight goes first, then its earliest deadline."""

from bisect import bisect, bisect_left, insort
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from math import ceil
from operator import attrgetter
from typing import NamedTuple

from kvgate.policies.admission.queues.flow import Flow, key_of
from kvgate.policies.admission.ticket import Ticket

_MIN_TENANTS_KEPT = 1024
_MOST_TENANTS_COUNTED = 128  # of those ahead of an arrival; an even sample of this many stands for more


class Backlog(NamedTuple):
    requests: float = 0.0
    prefill_s: float = 0.0
    tokens: float = 0.0  # prompts and expected replies

    def plus(self, other: "Backlog") -> "Backlog":
        return Backlog(self.requests + other.requests, self.prefill_s + other.prefill_s, self.tokens + other.tokens)

    def shared_by(self, replicas: int) -> "Backlog":
        return Backlog(self.requests / replicas, self.prefill_s / replicas, self.tokens / replicas)

    @classmethod
    def of(cls, ticket: Ticket) -> "Backlog":
        return cls(ticket.form.sequences, ticket.prefill_s, ticket.expected_tokens)


_served_of, _standing = attrgetter("served"), attrgetter("served", "first_key", "serial")


def _reach(flow: Flow) -> tuple[float, int, str]:
    return -flow.served_when_empty(), flow.serial, flow.tenant


class FairQueue:
    def __init__(self) -> None:
        self._flows: dict[str, Flow] = {}  # tenants with waiters
        self._least_served: list[Flow] = []  # the same, in order
        self._furthest: list[tuple[float, int, str]] = []  # a heap with stale entries, kept only while `last` is asked
        self._serials = count()
        self._prefill_s = self._tokens = 0.0  # of all waiters
        self._resting: dict[str, float] = {}  # what the others have been served, the least recent first
        self._virtual_time = 0.0  # how far the tenant that started last had been served
        self._started_last: str | None = None
        self._count = 0
        self._charges: dict[str, float] | None = None  # kept once somebody takes them

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Ticket]:
        """In the order in which they would start. Nobody may join or leave meanwhile."""
        heads: list[tuple[float, float, int, int, Flow]] = []
        unseen = iter(self._least_served)
        coming = next(unseen, None)
        while heads or coming:
            if coming and not (heads and heads[0] < _standing(coming)):
                heappush(heads, (coming.served, coming.first_key, coming.serial, 0, coming))
                coming = next(unseen, None)
            served, _, tiebreak, place, flow = heads[0]
            yield flow.tickets[place]
            if place + 1 < len(flow.tickets):
                served += flow.tokens[place] / flow.weight
                heapreplace(heads, (served, flow.keys[place + 1], tiebreak, place + 1, flow))
            else:
                heappop(heads)

    def add(self, ticket: Ticket) -> None:
        tenant = ticket.order.caller.tenant
        if tenant not in self._flows:
            self._flows[tenant] = Flow(tenant, self._served_on_return(ticket), key_of(ticket), next(self._serials))
            insort(self._least_served, self._flows[tenant], key=_standing)
            self._resting.pop(tenant, None)
        self._change(self._flows[tenant], Flow.insert, ticket)
        self._count += 1

    def remove(self, ticket: Ticket) -> None:
        tenant = ticket.order.caller.tenant
        flow = self._flows[tenant]
        self._change(flow, Flow.remove, ticket)
        self._count -= 1
        if not flow.tickets:
            self._unlist(flow)
            self._rest(tenant, self._flows.pop(tenant).served)
        if not self._count:
            self._prefill_s = self._tokens = 0.0  # so that rounding never adds up

    def refresh(self, ticket: Ticket) -> None:
        """Take in a waiter's new estimates. It keeps its place, so this is safe while iterating."""
        self._change(self._flows[ticket.order.caller.tenant], Flow.refresh, ticket)

    def charge_start(self, ticket: Ticket) -> None:
        tenant, served = ticket.order.caller.tenant, self._served(ticket)
        self._virtual_time, self._started_last = max(self._virtual_time, served), tenant
        self._charge(tenant, served, ticket.expected_tokens / ticket.order.caller.terms.weight)

    def charge_end(self, ticket: Ticket) -> None:
        """Replace the estimate with what it really used."""
        tenant = ticket.order.caller.tenant
        correction = ticket.computed_tokens + ticket.generated_tokens - ticket.expected_tokens
        self._charge(tenant, self._remembered(tenant), correction / ticket.order.caller.terms.weight)
        # Estimates that were far too high must not leave a level at which a newcomer would wait behind this tenant.
        if tenant == self._started_last and (flow := self._flows.get(tenant)):
            self._virtual_time = min(self._virtual_time, flow.served)

    def take_charges(self) -> dict[str, float]:
        """Tokens over weight by tenant, since the last call, for other gateways' `charge_elsewhere`."""
        charges, self._charges = self._charges, {}
        return charges or {}

    def charge_elsewhere(self, tenant: str, amount: float) -> None:
        """As a start or an end here would, so that using spare capacity elsewhere runs up no debt either."""
        served = self._remembered(tenant)
        if amount > 0 and tenant not in self._flows:
            served = self._virtual_time if served is None else max(served, self._virtual_time - 2 * amount)
        if served is not None:
            if amount > 0:
                self._virtual_time = max(self._virtual_time, served)
            self._set_served(tenant, served + amount)

    def lead_of(self, ticket: Ticket) -> float:
        """How far its tenant is over its share, in tokens over weight."""
        return self._served(ticket) - self._virtual_time

    def forgive(self) -> None:
        """Use of a backend that then went idle is no debt."""
        self._resting.clear()

    def total(self) -> Backlog:
        return Backlog(self._count, self._prefill_s, self._tokens)

    def ahead_of(self, ticket: Ticket) -> Backlog:
        """For an arrival. Other tenants' waiters count as their average, to keep this off the queue's length."""
        requests = prefill_s = tokens = 0.0
        if own := self._flows.get(ticket.order.caller.tenant):
            requests = place = bisect(own.keys, key_of(ticket))
            prefill_s, tokens = own.work_before(place)
            turn = own.served + tokens / own.weight
        else:
            turn = self._served_on_return(ticket)
        tenants = bisect(self._least_served, turn, key=_served_of)
        sample = self._least_served[: tenants : ceil(tenants / _MOST_TENANTS_COUNTED) or 1]
        stands_for = tenants / (len(sample) or 1)
        for flow in sample:
            if flow is not own:
                waiters, share = len(flow.tickets), stands_for
                if waiters > 1 and flow.served_when_empty() > turn:
                    share *= (int((turn - flow.served) * flow.weight / flow.total_tokens * waiters) + 1) / waiters
                requests += share * waiters
                prefill_s += share * flow.total_prefill_s
                tokens += share * flow.total_tokens
        return Backlog(requests, prefill_s, tokens)

    def is_under_share(self, ticket: Ticket) -> bool:
        flow = self._flows.get(ticket.order.caller.tenant)
        return (flow.served_when_empty() if flow else self._served_on_return(ticket)) < self._virtual_time

    def last(self) -> Ticket:
        """The last waiter of the tenant furthest over its share."""
        if not self._furthest:
            self._furthest = list(map(_reach, self._least_served))
            heapify(self._furthest)
        while not ((flow := self._flows.get(self._furthest[0][2])) and _reach(flow) == self._furthest[0]):
            heappop(self._furthest)
        return flow.tickets[-1]

    def _change(self, flow: Flow, change: Callable[[Flow, Ticket], None], ticket: Ticket) -> None:
        prefill_s, tokens = flow.total_prefill_s, flow.total_tokens
        change(flow, ticket)
        self._prefill_s += flow.total_prefill_s - prefill_s
        self._tokens += flow.total_tokens - tokens
        if flow.tickets:
            self._move(flow, flow.served)

    def _move(self, flow: Flow, served: float) -> None:
        """Keeps both orders of the tenants true after any change to one."""
        if served != flow.served or flow.keys[0] != flow.first_key:
            self._unlist(flow)
            flow.served, flow.first_key = served, flow.keys[0]
            insort(self._least_served, flow, key=_standing)
        if self._furthest:
            heappush(self._furthest, _reach(flow))
            if len(self._furthest) > 2 * len(self._flows):
                self._furthest = []

    def _unlist(self, flow: Flow) -> None:
        del self._least_served[bisect_left(self._least_served, _standing(flow), key=_standing)]

    def _remembered(self, tenant: str) -> float | None:
        return self._flows[tenant].served if tenant in self._flows else self._resting.get(tenant)

    def _served(self, ticket: Ticket) -> float:
        flow = self._flows.get(ticket.order.caller.tenant)
        return flow.served if flow else self._served_on_return(ticket)

    def _charge(self, tenant: str, served: float | None, amount: float) -> None:
        if served is not None:
            self._set_served(tenant, served + amount)
        if self._charges is not None:
            self._charges[tenant] = self._charges.get(tenant, 0.0) + amount

    def _served_on_return(self, ticket: Ticket) -> float:
        """Staying away earns the head of the queue for a request or two, and no more."""
        floor = self._virtual_time - 2 * ticket.expected_tokens / ticket.order.caller.terms.weight
        return max(self._resting.get(ticket.order.caller.tenant, floor), floor)

    def _set_served(self, tenant: str, served: float) -> None:
        if flow := self._flows.get(tenant):
            self._move(flow, served)
        else:
            self._rest(tenant, served)

    def _rest(self, tenant: str, served: float) -> None:
        self._resting.pop(tenant, None)
        self._resting[tenant] = served
        if len(self._resting) > 2 * _MIN_TENANTS_KEPT:
            self._resting = dict(list(self._resting.items())[-_MIN_TENANTS_KEPT:])
