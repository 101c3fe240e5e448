"""The waiters of one priority: the tenant served least for its weight goes first, then its earliest deadline."""

from bisect import bisect, bisect_left
from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace
from typing import NamedTuple

from kvgate.policies.admission.ticket import Ticket

_MIN_TENANTS_KEPT = 1024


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


class _Flow:
    """One tenant's waiters. Parallel lists, so that the work ahead of a place is a sum at C speed."""

    __slots__ = ("keys", "prefill_s", "served", "tickets", "tokens", "total_prefill_s", "total_tokens", "weight")

    def __init__(self, served: float) -> None:
        self.served = served  # tokens over weight
        self.weight = 1.0
        self.keys: list[float] = []
        self.tickets: list[Ticket] = []
        self.prefill_s: list[float] = []
        self.tokens: list[float] = []
        self.total_prefill_s = self.total_tokens = 0.0

    def insert(self, ticket: Ticket) -> None:
        key, tokens = _key(ticket), ticket.expected_tokens
        place = bisect(self.keys, key)
        self.weight = ticket.order.caller.terms.weight
        ticket.queue_key = key
        self.keys.insert(place, key)
        self.tickets.insert(place, ticket)
        self.prefill_s.insert(place, ticket.prefill_s)
        self.tokens.insert(place, tokens)
        self.total_prefill_s += ticket.prefill_s
        self.total_tokens += tokens

    def remove(self, ticket: Ticket) -> None:
        place = self._place_of(ticket)
        del self.keys[place], self.tickets[place]
        self.total_prefill_s -= self.prefill_s.pop(place)
        self.total_tokens -= self.tokens.pop(place)

    def refresh(self, ticket: Ticket) -> None:
        place = self._place_of(ticket)
        self.total_prefill_s += ticket.prefill_s - self.prefill_s[place]
        self.total_tokens += ticket.expected_tokens - self.tokens[place]
        self.prefill_s[place], self.tokens[place] = ticket.prefill_s, ticket.expected_tokens

    def served_when_empty(self) -> float:
        return self.served + self.total_tokens / self.weight

    def _place_of(self, ticket: Ticket) -> int:
        return self.tickets.index(ticket, bisect_left(self.keys, ticket.queue_key))


class FairQueue:
    def __init__(self) -> None:
        self._flows: dict[str, _Flow] = {}  # tenants with waiters
        self._resting: dict[str, float] = {}  # what the others have been served, the least recent first
        self._virtual_time = 0.0  # how far the tenant that started last had been served
        self._count = 0
        self._charges: dict[str, float] | None = None  # kept once somebody takes them

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Ticket]:
        """In the order in which they would start. Nobody may join or leave meanwhile."""
        heads = [(flow.served, flow.keys[0], i, 0, flow) for i, flow in enumerate(self._flows.values())]
        heapify(heads)
        while heads:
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
            self._flows[tenant] = _Flow(self._served_on_return(ticket))
            self._resting.pop(tenant, None)
        self._flows[tenant].insert(ticket)
        self._count += 1

    def remove(self, ticket: Ticket) -> None:
        tenant = ticket.order.caller.tenant
        flow = self._flows[tenant]
        flow.remove(ticket)
        self._count -= 1
        if not flow.tickets:
            self._rest(tenant, self._flows.pop(tenant).served)

    def refresh(self, ticket: Ticket) -> None:
        """Take in a waiter's new estimates. It keeps its place, so this is safe while iterating."""
        self._flows[ticket.order.caller.tenant].refresh(ticket)

    def charge_start(self, ticket: Ticket) -> None:
        tenant, served = ticket.order.caller.tenant, self._served(ticket)
        self._virtual_time = max(self._virtual_time, served)
        self._charge(tenant, served, ticket.expected_tokens / ticket.order.caller.terms.weight)

    def charge_end(self, ticket: Ticket) -> None:
        """Replace the estimate with what it really used."""
        tenant = ticket.order.caller.tenant
        correction = ticket.computed_tokens + ticket.generated_tokens - ticket.expected_tokens
        self._charge(tenant, self._remembered(tenant), correction / ticket.order.caller.terms.weight)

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
        flows = self._flows.values()
        return Backlog(self._count, sum([f.total_prefill_s for f in flows]), sum([f.total_tokens for f in flows]))

    def ahead_of(self, ticket: Ticket) -> Backlog:
        """For an arrival. Other tenants' waiters count as their average, to keep this off the queue's length."""
        requests = prefill_s = tokens = 0.0
        if own := self._flows.get(ticket.order.caller.tenant):
            requests = place = bisect(own.keys, _key(ticket))
            prefill_s, tokens = sum(own.prefill_s[:place]), sum(own.tokens[:place])
            turn = own.served + tokens / own.weight
        else:
            turn = self._served_on_return(ticket)
        for flow in self._flows.values():
            if flow.served <= turn and flow is not own:
                count = len(flow.tickets)
                share = 1.0
                if count > 1 and flow.served_when_empty() > turn:
                    share = (int((turn - flow.served) * flow.weight / flow.total_tokens * count) + 1) / count
                requests += share * count
                prefill_s += share * flow.total_prefill_s
                tokens += share * flow.total_tokens
        return Backlog(requests, prefill_s, tokens)

    def is_under_share(self, ticket: Ticket) -> bool:
        flow = self._flows.get(ticket.order.caller.tenant)
        return (flow.served_when_empty() if flow else self._served_on_return(ticket)) < self._virtual_time

    def last(self) -> Ticket:
        """The last waiter of the tenant furthest over its share."""
        return max(self._flows.values(), key=_Flow.served_when_empty).tickets[-1]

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
            flow.served = served
        else:
            self._rest(tenant, served)

    def _rest(self, tenant: str, served: float) -> None:
        self._resting.pop(tenant, None)
        self._resting[tenant] = served
        if len(self._resting) > 2 * _MIN_TENANTS_KEPT:
            self._resting = dict(list(self._resting.items())[-_MIN_TENANTS_KEPT:])


def _key(ticket: Ticket) -> float:
    """Of two with nearly the same deadline, the shorter prefill goes first."""
    return ticket.due_s + ticket.prefill_s
