"""A weighted fair queue between tenants: start-time fair queueing, with tokens as the cost.

The ordering is that of Goyal, Vin and Cheng, and service is counted in tokens, as in the Virtual Token Counter of Sheng
et al. Each tenant is a flow with a counter, `served`, of the tokens that it has been given over its weight. The flow
with the least counter goes next, and within a flow the earliest deadline does. Tenants that all keep waiting are thus
served in proportion to their weights, to within about a request each, however many requests any of them sends.

A reply's length is not known when it starts, so the counter is charged the estimate then, and corrected at the end.

The virtual time is the highest counter that any flow has had when it was served. A tenant that returns after a pause
has its counter lifted to near the virtual time, or it could save up credit and then shut the others out:

    served = max(served, virtual time - 2 * the request's tokens / weight)

It is left two requests short, so that a light tenant goes ahead of a flood. Prompt and reply tokens cost the same here,
which is cruder than the forecast, but means the same on every replica and at every gateway that shares the counters.
"""

from bisect import bisect, bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from math import ceil, inf
from operator import attrgetter
from typing import NamedTuple

from kvgate.policies.admission.request import AdmissionRequest, Estimate

_MIN_TENANTS_KEPT = 1024
_MOST_TENANTS_COUNTED = 128  # of those ahead of an arrival; an even sample of this many stands for more
_MOST_WAITERS_COUNTED = 256  # likewise, on either side of a place in one tenant's waiters
_MOST_PASSED_CHECKED = 8


class Backlog(NamedTuple):
    """The total work of some waiters."""

    requests: float = 0.0
    prefill_s: float = 0.0
    tokens: float = 0.0  # prompts and expected replies

    def plus(self, other: "Backlog") -> "Backlog":
        return Backlog(self.requests + other.requests, self.prefill_s + other.prefill_s, self.tokens + other.tokens)

    def shared_by(self, replicas: int) -> "Backlog":
        return Backlog(self.requests / replicas, self.prefill_s / replicas, self.tokens / replicas)

    @classmethod
    def of(cls, request: AdmissionRequest) -> "Backlog":
        return cls(request.candidate.sequences, request.estimate.prefill_s, request.estimate.total_tokens)


@dataclass(slots=True, eq=False)
class _Flow:
    """One tenant's waiters, in parallel lists, so that the work ahead of a place is a sum at C speed."""

    tenant: str
    served: float  # its virtual start time, in tokens over weight
    first_key: float  # as the queue last sorted it
    serial: int  # breaks ties
    weight: float = 1.0
    keys: list[float] = field(default_factory=list)
    requests: list[AdmissionRequest] = field(default_factory=list)
    prefill_s: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)
    total_prefill_s: float = 0.0
    total_tokens: float = 0.0
    key_by_request: dict[AdmissionRequest, float] = field(default_factory=dict)  # as of when each joined

    def insert(self, request: AdmissionRequest) -> None:
        estimate = request.estimate
        key = self.key_by_request[request] = _key_of(estimate)
        place = bisect(self.keys, key)
        self.weight = request.classified.caller.terms.weight
        self.keys.insert(place, key)
        self.requests.insert(place, request)
        self.prefill_s.insert(place, estimate.prefill_s)
        self.tokens.insert(place, estimate.total_tokens)
        self.total_prefill_s += estimate.prefill_s
        self.total_tokens += estimate.total_tokens

    def remove(self, request: AdmissionRequest) -> None:
        place = self._place_of(request)
        del self.keys[place], self.requests[place], self.key_by_request[request]
        self.total_prefill_s -= self.prefill_s.pop(place)
        self.total_tokens -= self.tokens.pop(place)

    def refresh(self, request: AdmissionRequest) -> None:
        place, estimate = self._place_of(request), request.estimate
        self.total_prefill_s += estimate.prefill_s - self.prefill_s[place]
        self.total_tokens += estimate.total_tokens - self.tokens[place]
        self.prefill_s[place], self.tokens[place] = estimate.prefill_s, estimate.total_tokens

    def work_before(self, place: int) -> tuple[float, float]:
        """Prefill time and tokens. Only the shorter side of the place is read."""
        if place <= max(len(self.keys) - place, _MOST_WAITERS_COUNTED):
            return _sum(self.prefill_s, 0, place), _sum(self.tokens, 0, place)
        prefill_s, tokens = (_sum(values, place, len(values)) for values in (self.prefill_s, self.tokens))
        return max(0.0, self.total_prefill_s - prefill_s), max(0.0, self.total_tokens - tokens)

    def served_when_empty(self) -> float:
        return self.served + self.total_tokens / self.weight

    def _place_of(self, request: AdmissionRequest) -> int:
        return self.requests.index(request, bisect_left(self.keys, self.key_by_request[request]))


_served_of, _service_order = attrgetter("served"), attrgetter("served", "first_key", "serial")


def _shed_order(flow: _Flow) -> tuple[float, int, str]:
    return -flow.served_when_empty(), flow.serial, flow.tenant


class FairQueue:
    """A weighted fair queue of the waiters of one priority, with one flow for each tenant."""

    def __init__(self) -> None:
        self._flows: dict[str, _Flow] = {}  # tenants with waiters
        self._least_served: list[_Flow] = []  # the same, in order
        self._furthest: list[tuple[float, int, str]] = []  # a heap with stale entries, kept only while `last` is asked
        self._serials = count()
        self._prefill_s = self._tokens = 0.0  # of all waiters
        self._idle: dict[str, float] = {}  # what tenants with no waiter have been served, the least recent first
        self._virtual_time = 0.0  # in tokens over weight
        self._started_last: str | None = None
        self._count = 0
        self._charges: dict[str, float] | None = None  # kept once somebody takes them

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[AdmissionRequest]:
        """The waiters in the order in which they would start. Nobody may join or leave meanwhile."""
        heads: list[tuple[float, float, int, int, _Flow]] = []
        unseen = iter(self._least_served)
        coming = next(unseen, None)
        while heads or coming:
            if coming and not (heads and heads[0] < _service_order(coming)):
                heappush(heads, (coming.served, coming.first_key, coming.serial, 0, coming))
                coming = next(unseen, None)
            served, _, tiebreak, place, flow = heads[0]
            yield flow.requests[place]
            if place + 1 < len(flow.requests):
                served += flow.tokens[place] / flow.weight
                heapreplace(heads, (served, flow.keys[place + 1], tiebreak, place + 1, flow))
            else:
                heappop(heads)

    def add(self, request: AdmissionRequest) -> None:
        tenant, estimate = request.tenant, request.estimate
        if tenant not in self._flows:
            self._flows[tenant] = _Flow(tenant, self._served(request, estimate), _key_of(estimate), next(self._serials))
            insort(self._least_served, self._flows[tenant], key=_service_order)
            self._idle.pop(tenant, None)
        self._change(self._flows[tenant], _Flow.insert, request)
        self._count += 1

    def remove(self, request: AdmissionRequest) -> None:
        tenant = request.tenant
        flow = self._flows[tenant]
        self._change(flow, _Flow.remove, request)
        self._count -= 1
        if not flow.requests:
            self._unlist(flow)
            self._remember_idle(tenant, self._flows.pop(tenant).served)
        if not self._count:
            self._prefill_s = self._tokens = 0.0  # so that rounding never adds up

    def refresh(self, request: AdmissionRequest) -> None:
        """Takes in a waiter's new estimate. It keeps its place, so this is safe while iterating."""
        self._change(self._flows[request.tenant], _Flow.refresh, request)

    def charge_start(self, request: AdmissionRequest) -> None:
        tenant, served = request.tenant, self._served(request, request.estimate)
        self._virtual_time, self._started_last = max(self._virtual_time, served), tenant
        self._charge(tenant, served, request.estimate.total_tokens / request.classified.caller.terms.weight)

    def charge_end(self, request: AdmissionRequest) -> None:
        """Replaces the estimate that was charged at the start with what the request really used."""
        tenant = request.tenant
        correction = request.usage.computed_tokens + request.usage.generated_tokens - request.estimate.total_tokens
        self._charge(tenant, self._remembered(tenant), correction / request.classified.caller.terms.weight)
        # Estimates that were far too high must not leave a level at which a newcomer would wait behind this tenant.
        if tenant == self._started_last and (flow := self._flows.get(tenant)):
            self._virtual_time = min(self._virtual_time, flow.served)

    def take_charges(self) -> dict[str, float]:
        """Tokens over weight by tenant, since the last call, for other gateways' `charge_elsewhere`."""
        charges, self._charges = self._charges, {}
        return charges or {}

    def charge_elsewhere(self, tenant: str, amount: float) -> None:
        """Counts another gateway's charge as one made here, so using spare capacity there runs up no debt either."""
        served = self._remembered(tenant)
        if amount > 0 and tenant not in self._flows:
            served = self._virtual_time if served is None else max(served, self._virtual_time - 2 * amount)
        if served is not None:
            if amount > 0:
                self._virtual_time = max(self._virtual_time, served)
            self._set_served(tenant, served + amount)

    def lead_of(self, request: AdmissionRequest, estimate: Estimate) -> float:
        """How far its tenant is over its share, in tokens over weight."""
        return self._served(request, estimate) - self._virtual_time

    def forget_idle_tenants(self) -> None:
        """For when the backend goes idle: the use of capacity that nobody else wanted is no debt."""
        self._idle.clear()

    def total(self) -> Backlog:
        return Backlog(self._count, self._prefill_s, self._tokens)

    def ahead_of(self, request: AdmissionRequest, estimate: Estimate) -> Backlog:
        """The work that would start before an arrival. Other tenants' waiters count as their average, for speed."""
        requests = prefill_s = tokens = 0.0
        start_time = self._served(request, estimate)
        if own := self._flows.get(request.tenant):
            requests = place = bisect(own.keys, _key_of(estimate))
            prefill_s, tokens = own.work_before(place)
            start_time += tokens / own.weight
        tenants = bisect(self._least_served, start_time, key=_served_of)
        sample = self._least_served[: tenants : ceil(tenants / _MOST_TENANTS_COUNTED) or 1]
        stands_for = tenants / (len(sample) or 1)
        for flow in sample:
            if flow is not own:
                waiters, share = len(flow.requests), stands_for
                if waiters > 1 and flow.served_when_empty() > start_time:
                    share *= (int((start_time - flow.served) * flow.weight / flow.total_tokens * waiters) + 1) / waiters
                requests += share * waiters
                prefill_s += share * flow.total_prefill_s
                tokens += share * flow.total_tokens
        return Backlog(requests, prefill_s, tokens)

    def passed_by(self, request: AdmissionRequest, estimate: Estimate) -> list[AdmissionRequest]:
        """The first few of its own tenant's waiters that an arrival would go ahead of."""
        if not (own := self._flows.get(request.tenant)):
            return []
        place = bisect(own.keys, _key_of(estimate))
        return own.requests[place : place + _MOST_PASSED_CHECKED]

    def is_under_share(self, tenant: str) -> bool:
        flow = self._flows.get(tenant)
        return (flow.served_when_empty() if flow else self._idle.get(tenant, -inf)) < self._virtual_time

    def last(self) -> AdmissionRequest:
        """The last waiter of the tenant furthest over its share."""
        if not self._furthest:
            self._furthest = list(map(_shed_order, self._least_served))
            heapify(self._furthest)
        while not ((flow := self._flows.get(self._furthest[0][2])) and _shed_order(flow) == self._furthest[0]):
            heappop(self._furthest)
        return flow.requests[-1]

    def _change(
        self, flow: _Flow, change: Callable[[_Flow, AdmissionRequest], None], request: AdmissionRequest
    ) -> None:
        prefill_s, tokens = flow.total_prefill_s, flow.total_tokens
        change(flow, request)
        self._prefill_s += flow.total_prefill_s - prefill_s
        self._tokens += flow.total_tokens - tokens
        if flow.requests:
            self._move(flow, flow.served)

    def _move(self, flow: _Flow, served: float) -> None:
        """Keeps both orders of the tenants true after any change to one."""
        if served != flow.served or flow.keys[0] != flow.first_key:
            self._unlist(flow)
            flow.served, flow.first_key = served, flow.keys[0]
            insort(self._least_served, flow, key=_service_order)
        if self._furthest:
            heappush(self._furthest, _shed_order(flow))
            if len(self._furthest) > 2 * len(self._flows):
                self._furthest = []

    def _unlist(self, flow: _Flow) -> None:
        del self._least_served[bisect_left(self._least_served, _service_order(flow), key=_service_order)]

    def _remembered(self, tenant: str) -> float | None:
        return self._flows[tenant].served if tenant in self._flows else self._idle.get(tenant)

    def _served(self, request: AdmissionRequest, estimate: Estimate) -> float:
        """Its tenant's counter. Staying away earns the head of the queue for a request or two, and no more."""
        if flow := self._flows.get(request.tenant):
            return flow.served
        floor = self._virtual_time - 2 * estimate.total_tokens / request.classified.caller.terms.weight
        return max(self._idle.get(request.tenant, floor), floor)

    def _charge(self, tenant: str, served: float | None, amount: float) -> None:
        if served is not None:
            self._set_served(tenant, served + amount)
        if self._charges is not None:
            self._charges[tenant] = self._charges.get(tenant, 0.0) + amount

    def _set_served(self, tenant: str, served: float) -> None:
        if flow := self._flows.get(tenant):
            self._move(flow, served)
        else:
            self._remember_idle(tenant, served)

    def _remember_idle(self, tenant: str, served: float) -> None:
        self._idle.pop(tenant, None)
        self._idle[tenant] = served
        if len(self._idle) > 2 * _MIN_TENANTS_KEPT:
            self._idle = dict(list(self._idle.items())[-_MIN_TENANTS_KEPT:])


def _sum(values: list[float], start: int, end: int) -> float:
    if end - start <= _MOST_WAITERS_COUNTED:
        return sum(values[start:end])
    sample = values[start : end : (end - start) // _MOST_WAITERS_COUNTED | 1]  # odd, for two sizes that alternate
    return sum(sample) * (end - start) / len(sample)


def _key_of(estimate: Estimate) -> float:
    """Earliest deadline first. Of two with nearly the same deadline, the shorter prefill goes first."""
    return estimate.due_s + estimate.prefill_s
