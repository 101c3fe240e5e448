"""One pass over traffic, in bounded memory: the sizes of its requests, and its busiest stretch."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from kvgate.costs.step import StepCosts
from kvgate.lab.suggest.rounding import round_tokens
from kvgate.lab.traffic import Arrival, Traffic
from kvgate.policies.contract.model import ANONYMOUS, Contract
from kvgate.policies.decisions import RefusedError
from kvgate.policies.identity import Identity
from kvgate.policies.request import AdmissionParams, Caller
from kvgate.policies.rules.classify import Rules

MAX_STRETCH_REQUESTS = 2500  # of a usual size; fewer if they are long
_PROMPT_TOKENS_IN_A_REQUEST, _REPLY_TOKENS_IN_A_REQUEST = 5000, 500  # these take as long again to simulate
_COMPARE_EVERY = 50  # arrivals
_COPY_IDS = 1 << 61  # above any id of a shared prefix


@dataclass(slots=True)
class RequestSizes:
    """The extremes of a group of requests."""

    requests: int = 0
    longest_prompt: int = 0
    longest_reply: int = 0
    most_max_tokens: int = 0

    def add(self, other: "RequestSizes") -> None:
        self.requests += other.requests
        self.longest_prompt = max(self.longest_prompt, other.longest_prompt)
        self.longest_reply = max(self.longest_reply, other.longest_reply)
        self.most_max_tokens = max(self.most_max_tokens, other.most_max_tokens)

    @classmethod
    def of(cls, parts: Iterable["RequestSizes"]) -> "RequestSizes":
        total = cls()
        for part in parts:
            total.add(part)
        return total


class ClassChoice(NamedTuple):
    """The class that a request gets under a contract."""

    name: str
    is_named: bool  # by its caller, in which case the contract may not have it


@dataclass(frozen=True, slots=True)
class Stretch:
    """Consecutive arrivals, as traffic that can be played `copies` times on end."""

    requests: Sequence[Arrival]
    is_whole: bool  # they are all of the traffic
    copies: int = 1
    notes: Sequence[str] = ()

    def arrivals(self, rate: float = 1.0, seed: int = 0) -> Iterator[Arrival]:
        first_s = self.requests[0].at_s
        for copy in range(self.copies):
            for arrival in self.requests:
                at_s = (arrival.at_s - first_s + copy * self._period_s) / rate
                follows_reply = arrival.follows_reply and rate <= 1
                yield replace(_unlike(arrival, copy), at_s=at_s, follows_reply=follows_reply)

    def seconds(self, rate: float = 1.0) -> float:
        return (self.requests[-1].at_s - self.requests[0].at_s + (self.copies - 1) * self._period_s) / rate

    @property
    def most_copies(self) -> int:
        return max(int(MAX_STRETCH_REQUESTS / sum(map(_effort, self.requests))), 1)

    @property
    def _period_s(self) -> float:
        return (self.requests[-1].at_s - self.requests[0].at_s) * (1 + 1 / max(len(self.requests) - 1, 1))


def _unlike(arrival: Arrival, copy: int) -> Arrival:
    """A copy must not find its prompt in the cache, or continue the session that it is a copy of."""
    if not copy:
        return arrival
    shift, prefix = copy * _COPY_IDS // MAX_STRETCH_REQUESTS, arrival.prefix
    return replace(
        arrival,
        prefix=prefix and replace(prefix, parts=tuple(part + shift for part in prefix.parts)),
        branches=tuple(branch._replace(id=branch.id + shift) for branch in arrival.branches),
        session=arrival.session and f"{arrival.session} {copy}",
        unnamed_session=arrival.unnamed_session and b"%b %d" % (arrival.unnamed_session, copy),
    )


@dataclass(slots=True)
class Survey:
    """What classes and budgets are chosen from."""

    busiest: Stretch
    seconds: float
    too_long: int  # requests that no backend's window holds, which are left out of the sizes
    sizes: dict[ClassChoice, dict[int, RequestSizes]] = field(default_factory=dict)  # by prompt length, rounded up

    @property
    def total(self) -> RequestSizes:
        return RequestSizes.of(sizes for by_length in self.sizes.values() for sizes in by_length.values())


def survey(
    traffic: Traffic, contract: Contract, costs: StepCosts, window_tokens: int, progress: Callable[[float], None]
) -> Survey:
    choose, busiest, too_long = class_chooser(contract), _Busiest(costs), 0
    sizes = defaultdict[ClassChoice, dict[int, RequestSizes]](lambda: defaultdict(RequestSizes))
    for first in played(traffic, progress):
        busiest.add(first)
        for turn in _turns(first):
            if turn.prompt_tokens >= window_tokens:
                too_long += 1
            elif choice := choose(turn):
                stated = 0 if turn.max_tokens_is_ceiling else turn.max_tokens or 0
                reply = min(reply_tokens(turn), window_tokens - turn.prompt_tokens)
                sizes[choice][round_tokens(turn.prompt_tokens)].add(RequestSizes(1, turn.prompt_tokens, reply, stated))
    return Survey(busiest.stretch(), traffic.seconds(), too_long, dict(sizes))


def played(traffic: Traffic, progress: Callable[[float], None]) -> Iterator[Arrival]:
    seconds = traffic.seconds()
    for arrival in traffic.arrivals():
        progress(arrival.at_s / seconds if seconds else 0.0)
        yield arrival


def with_later_turns(arrivals: Iterable[Arrival]) -> Iterator[Arrival]:
    """In order of time, as if every reply came at once."""
    pending, serials = list[tuple[float, int, Arrival]](), count()
    for first in arrivals:
        for turn in _turns(first):
            heappush(pending, (turn.at_s, next(serials), turn))
        while pending and pending[0][0] <= first.at_s:
            yield heappop(pending)[-1]
    yield from (turn for *_, turn in sorted(pending))


def reply_tokens(arrival: Arrival) -> int:
    return min(arrival.output_tokens, arrival.max_tokens or arrival.output_tokens)


def _turns(first: Arrival) -> Iterator[Arrival]:
    turn: Arrival | None = first
    while turn:
        yield turn
        turn = turn.next_turn(turn.at_s, reply_tokens(turn))


def _effort(first: Arrival) -> float:
    """The time that it takes to simulate, in requests."""
    return sum(
        turn.sequences
        * max(1, turn.prompt_tokens / _PROMPT_TOKENS_IN_A_REQUEST, reply_tokens(turn) / _REPLY_TOKENS_IN_A_REQUEST)
        for turn in _turns(first)
    )


class _Busiest:
    """The run of arrivals, as long as can be simulated quickly, that brings the most work in a second."""

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._latest: deque[tuple[Arrival, float, float]] = deque()  # each with its effort and its work
        self._effort = self._work_s = 0.0
        self._best: list[Arrival] = []
        self._best_load = -1.0
        self._dropped = 0

    def add(self, first: Arrival) -> None:
        work_s = 0.0
        for turn in _turns(first):
            cached = (turn.logged and turn.logged.cached_tokens) or 0
            decodes = turn.sequences * reply_tokens(turn)
            work_s += turn.prompts * self._costs.of_prefill(cached, max(turn.prompt_tokens - cached, 1))
            work_s += self._costs.of_decodes(decodes, decodes * turn.prompt_tokens)
        self._latest.append((first, effort := _effort(first), work_s))
        self._effort, self._work_s = self._effort + effort, self._work_s + work_s
        while self._effort > MAX_STRETCH_REQUESTS and len(self._latest) > 1:
            if not self._dropped % _COMPARE_EVERY:
                self._compare()
            _, effort, work_s = self._latest.popleft()
            self._effort, self._work_s, self._dropped = self._effort - effort, self._work_s - work_s, self._dropped + 1

    def stretch(self) -> Stretch:
        self._compare()
        return Stretch(self._best, is_whole=not self._dropped)

    def _compare(self) -> None:
        latest = self._latest
        if latest and (load := self._work_s / max(latest[-1][0].at_s - latest[0][0].at_s, 1.0)) > self._best_load:
            self._best, self._best_load = [arrival for arrival, *_ in latest], load


def caller_finder(contract: Contract) -> Callable[[str, str | None], Caller | None]:
    """It takes a tenant and a plan, and gives None for a tenant that the contract turns away."""
    by_key = contract.identity == "keys"  # a trace holds no keys, so a listed tenant's name stands for its key
    identity = Identity(replace(contract, identity="header") if by_key else contract, {})

    def find(tenant: str, plan: str | None) -> Caller | None:
        try:
            stated = None if tenant == ANONYMOUS and tenant not in contract.tenants else tenant
            return identity.identify(api_key=None, tenant_id=stated, plan=None if by_key else plan)
        except RefusedError:
            return None

    return find


def class_chooser(contract: Contract) -> Callable[[Arrival], ClassChoice | None]:
    """It gives None for a request that an access rule refuses."""
    rules, find = Rules(contract), caller_finder(contract)

    @lru_cache(maxsize=1 << 15)
    def choose(tenant: str, plan: str | None, params: AdmissionParams, prompt_tokens: int) -> ClassChoice | None:
        if (caller := find(tenant, plan)) is None:
            return None
        if params.traffic_class and params.traffic_class not in contract.traffic_classes:
            return None if caller.terms.classes else ClassChoice(params.traffic_class, is_named=True)
        try:
            stated = rules.catalog.stated_class(caller, params)
            return ClassChoice((stated or rules.class_by_size(caller, params, prompt_tokens)).name, bool(stated))
        except RefusedError:
            return None

    def choice_of(arrival: Arrival) -> ClassChoice | None:
        params = AdmissionParams(arrival.model, arrival.traffic_class, structured=arrival.structured)
        return choose(arrival.tenant or ANONYMOUS, arrival.plan, params, arrival.prompt_tokens)

    return choice_of
