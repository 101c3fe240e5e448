"""Demand estimation: what recent traffic on one backend says about the traffic to come.

Rates are sums that decay exponentially, so they need no window. A reply's length is taken to be geometric: each token
is the last with the same chance, estimated as the replies that stopped by themselves over all the tokens generated.
That counts a reply that max_tokens cut off for what it shows, which a mean of lengths would not.
"""

from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from math import exp2, expm1, inf, log, log2
from operator import attrgetter

from kvgate.policies.admission.error_budget import ErrorBudget, LateRefusals, TtftMargin
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.contract.model import Priority, TrafficClass
from kvgate.policies.data_struct import DataStruct

MAX_RETRY_AFTER_S = 60.0  # OpenAI's clients ignore a longer one and come back sooner

_ARRIVAL_HALF_LIFE_S = 10.0
_ARRIVAL_MEMORY = 0.975  # for each request
_SHORTEST_WINDOW_S = 1.0  # so that a burst is not taken for a rate
_SERVICE_HALF_LIFE_S = 30.0
_ACTIVE_FOR_S = 300.0
_LULL_MEMORY = 0.97  # for each request
_REPLY_MEMORY = 0.99  # for each reply: about the last hundred count
_REPLIES_FOR_EVIDENCE = 5
_LENGTHS_KEPT = 200
_TRUSTED_PART = 0.75  # of max_tokens, so that a reply which runs to it has room to catch up
_SHORT_REPLIES = 0.05  # of a class's may end sooner than they are trusted to

# A class with less than this share of recent work is being starved. Many classes divide the total between them.
_CLASS_FLOOR = 0.05
_ALL_FLOORS = 0.25
_MUCH_REFUSED = 0.2  # of the backend's time

_SHRINK_FACTOR = 0.75
_REGROW_DOUBLING_S = 5.0

_LN_2 = log(2)
_FORECAST_OF = attrgetter("forecast")


class DecayingSum:
    """A sum that decays exponentially with time."""

    def __init__(self, half_life_s: float) -> None:
        self._half_life_s = half_life_s
        self._value = 0.0
        self._as_of_s = -inf

    def at(self, now_s: float) -> float:
        return self._value * exp2((self._as_of_s - now_s) / self._half_life_s) if now_s > self._as_of_s else self._value

    def per_second(self, now_s: float) -> float:
        return self.at(now_s) * _LN_2 / self._half_life_s

    def set(self, value: float, now_s: float) -> None:
        self._value, self._as_of_s = value, now_s

    def add(self, amount: float, now_s: float) -> None:
        self._value, self._as_of_s = self.at(now_s) + amount, now_s


class ReplyCap:
    """A cap on max_tokens that each refusal cuts by a factor, and that doubles at intervals between them."""

    def __init__(self) -> None:
        self._shrinkage = DecayingSum(_REGROW_DOUBLING_S)  # one over the cap on replies

    def at(self, now_s: float) -> float:
        shrinkage = self._shrinkage.at(now_s)
        return 1 / shrinkage if shrinkage else inf

    def shrink(self, from_tokens: float, floor_tokens: int, now_s: float) -> None:
        self._shrinkage.set(1 / max(floor_tokens, _SHRINK_FACTOR * min(from_tokens, self.at(now_s))), now_s)


class RetrySchedule:
    """The retries that one class has invited, spaced so that they return at a rate that the backend can take."""

    def __init__(self) -> None:
        self._booked_until_s = -inf
        self._by_tenant: dict[str, float] = {}  # the same, had each the backend to itself; least recent first

    def wait_s(self, tenant: str, clear_in_s: float, service_s: float, now_s: float) -> float:
        """Until the backend is clear and the earlier retries have had their turn, or a fair share of them has."""
        own_s = max(0.0, self._by_tenant.get(tenant, now_s) - now_s)
        fair_s = clear_in_s + (own_s + service_s) * len(self._by_tenant)
        return min(max(clear_in_s, min(self._booked_until_s - now_s, fair_s)), MAX_RETRY_AFTER_S)

    def book(self, tenant: str, retry_in_s: float, service_s: float, now_s: float) -> None:
        latest_s = now_s + MAX_RETRY_AFTER_S
        self._booked_until_s = min(max(self._booked_until_s, now_s + retry_in_s) + service_s, latest_s)
        self._by_tenant[tenant] = min(max(self._by_tenant.pop(tenant, now_s), now_s) + service_s, latest_s)
        while (oldest := next(iter(self._by_tenant))) != tenant and self._by_tenant[oldest] < now_s:
            del self._by_tenant[oldest]


class ClassDemand:
    """The recent traffic of one class on one backend."""

    def __init__(self) -> None:
        self.service_s = DecayingSum(_SERVICE_HALF_LIFE_S)
        self.peak_blocks = DecayingSum(_SERVICE_HALF_LIFE_S)
        # By whether the tenant is under its share, so that a flood's refusals do not fall on the others.
        self.reply_caps: defaultdict[bool, ReplyCap] = defaultdict(ReplyCap)
        self.margins: defaultdict[bool, TtftMargin] = defaultdict(TtftMargin)
        self.retries = RetrySchedule()
        self.error_budget = ErrorBudget()
        self.late_refusals = LateRefusals()
        self.started_s = [-inf for _ in Priority]  # its latest request of each, since one may ask for a lower
        self._replies = 0
        self._recent_replies = self._early_ends = self._reply_tokens = 0.0
        self._lengths: deque[int] = deque()  # of the latest replies
        self._shortest_first: list[int] = []  # the same

    @property
    def knows_replies(self) -> bool:
        return self._replies >= _REPLIES_FOR_EVIDENCE

    @property
    def mean_tokens(self) -> float:
        """Of recent replies, or 0 until there are a few."""
        return self._reply_tokens / self._recent_replies if self.knows_replies else 0.0

    def least_tokens(self, at_most: int) -> int:
        """The length that all but the shortest replies with this max_tokens reach."""
        shorter = int(_SHORT_REPLIES * (len(self._lengths) + 1))
        return int(min(self._shortest_first[shorter - 1], _TRUSTED_PART * at_most)) if shorter else 0

    def tokens_to_come(self, at_most: int) -> float:
        """The expected length of a reply with this max_tokens."""
        chance = self._chance_to_end()
        return max(1, -expm1(-chance * at_most) / chance) if chance else at_most

    def tokens_to_come_of_each(self, running: Sequence[AdmissionRequest]) -> list[tuple[AdmissionRequest, float]]:
        """Running replies do not all end at the mean, so they are spread over its distribution, the oldest first."""
        chance, each = self._chance_to_end(), []
        for request, lives in zip(running, _spread(len(running)), strict=True):
            most = request.candidate.max_tokens - request.usage.generated_tokens
            each.append((request, min(lives / chance, most) if chance else most))
        return each

    def observe_reply(self, tokens: int, stopped: bool) -> None:
        if not tokens:
            return
        self._replies += 1
        self._recent_replies = _REPLY_MEMORY * self._recent_replies + 1
        self._early_ends = _REPLY_MEMORY * self._early_ends + (1 if stopped else 0)
        self._reply_tokens = _REPLY_MEMORY * self._reply_tokens + tokens
        self._lengths.append(tokens)
        insort(self._shortest_first, tokens)
        if len(self._lengths) > _LENGTHS_KEPT:
            del self._shortest_first[bisect_left(self._shortest_first, self._lengths.popleft())]

    def observe_ttft(self, request: AdmissionRequest, first_token_s: float, now_s: float) -> None:
        """Compares an admitted request's first token with the forecast that it was admitted on."""
        forecast = next(filter(None, map(_FORECAST_OF, request.rulings)), None)
        if forecast and (deadline_s := request.ttft_deadline_s) < inf:
            share = forecast.ttft_ms / 1000 / (deadline_s - request.arrived_s)
            self.margins[request.is_under_share].observe(share, now_s, was_late=first_token_s > deadline_s)

    def _chance_to_end(self) -> float:
        return self._early_ends / self._reply_tokens if self.knows_replies else 0.0


@lru_cache(maxsize=256)
def _spread(count: int) -> list[float]:
    """Even quantiles of the exponential distribution whose mean is 1."""
    return [-log(1 - (index + 0.5) / count) for index in range(count)]


class PrefillDemand(DataStruct, frozen=True):
    """The share of a backend's time that the prompts of one priority and TTFT budget have lately taken."""

    priority: Priority
    budget_s: float
    share: float


class _PrefillRates:
    """Recent prefill time over elapsed time. Each request ages both too, so busy traffic shows its rate sooner."""

    def __init__(self) -> None:
        self._prefill_s: dict[tuple[Priority, float], float] = {}
        self._window_s, self._as_of_s = 0.0, inf

    def at(self, now_s: float) -> list[PrefillDemand]:
        kept, window_s = self._aged(now_s)
        window_s = max(window_s, _SHORTEST_WINDOW_S)
        return [PrefillDemand(*key, kept * prefill_s / window_s) for key, prefill_s in self._prefill_s.items()]

    def add(self, request: AdmissionRequest, now_s: float) -> None:
        kept, window_s = self._aged(now_s)
        memory = _ARRIVAL_MEMORY if window_s > _SHORTEST_WINDOW_S else 1.0
        for aged in self._prefill_s:
            self._prefill_s[aged] *= memory * kept
        self._window_s, self._as_of_s = memory * window_s, now_s
        key = request.classified.priority, (request.classified.traffic_class.p95_ttft_ms or inf) / 1000
        self._prefill_s[key] = self._prefill_s.get(key, 0.0) + request.estimate.prefill_s

    def _aged(self, now_s: float) -> tuple[float, float]:
        """The part of the sums that is left, and the time that they now span."""
        kept = 0.5 ** ((now_s - self._as_of_s) / _ARRIVAL_HALF_LIFE_S) if now_s > self._as_of_s else 1.0
        return kept, kept * self._window_s + (1 - kept) * _ARRIVAL_HALF_LIFE_S / _LN_2


class Demand:
    """The recent traffic of all classes on one backend."""

    def __init__(self) -> None:
        self.by_class: defaultdict[str, ClassDemand] = defaultdict(ClassDemand)
        self._of_jobs: defaultdict[str, ClassDemand] = defaultdict(ClassDemand)  # their replies are unlike the class's
        self.refused_classes: set[ClassDemand] = set()  # since the backend was last idle
        self.lull_share = 0.5  # of the time, a replica has no prefill to do: arrivals sample it
        self._prefills = _PrefillRates()
        self._refused_s = [DecayingSum(_ARRIVAL_HALF_LIFE_S) for _ in Priority]
        self._prefill_s = DecayingSum(_SERVICE_HALF_LIFE_S)
        self._service_s = DecayingSum(_SERVICE_HALF_LIFE_S)
        self.offered_s = DecayingSum(_ARRIVAL_HALF_LIFE_S)  # the work of all arrivals, refused ones too

    def of(self, request: AdmissionRequest) -> ClassDemand:
        return (self._of_jobs if request.classified.batch else self.by_class)[request.classified.traffic_class.name]

    def tokens_to_come(self, running: Iterable[AdmissionRequest]) -> Iterator[tuple[AdmissionRequest, float]]:
        """Class by class."""
        groups: dict[ClassDemand, list[AdmissionRequest]] = defaultdict(list)
        for request in running:  # `of`, spelled out: this runs for every sequence in every forecast
            classified = request.classified
            by_class = self._of_jobs if classified.batch else self.by_class
            groups[by_class[classified.traffic_class.name]].append(request)
        return chain.from_iterable(map(ClassDemand.tokens_to_come_of_each, groups, groups.values()))

    def observe_start(self, request: AdmissionRequest, class_blocks: int, now_s: float) -> None:
        of_class, service_s = self.of(request), request.estimate.work_s
        self.observe_prefill(request, now_s)
        self._prefill_s.add(request.estimate.prefill_s, now_s)
        of_class.started_s[request.classified.priority] = now_s
        self._service_s.add(service_s, now_s)
        of_class.service_s.add(service_s, now_s)
        of_class.peak_blocks.set(max(of_class.peak_blocks.at(now_s), class_blocks), now_s)

    def observe_prefill(self, request: AdmissionRequest, now_s: float) -> None:
        self._prefills.add(request, now_s)

    def forget_refusals(self) -> None:
        while self.refused_classes:
            of_class = self.refused_classes.pop()
            of_class.reply_caps.clear()
            of_class.retries, of_class.late_refusals = RetrySchedule(), LateRefusals()

    def observe_lull(self, is_lull: bool) -> None:
        """Whether a request found no prefill ahead of it."""
        self.lull_share += (1 - _LULL_MEMORY) * (is_lull - self.lull_share)

    def observe_crowded_out(self, request: AdmissionRequest, now_s: float) -> None:
        self._refused_s[request.classified.priority].add(request.estimate.work_s, now_s)

    def yield_s(self, rank: int, replicas: int, now_s: float) -> float:
        """For how long a request must give way, because much work of higher priorities has lately been refused."""
        refused = 0.0
        for work_s in self._refused_s[:rank]:
            refused += work_s.per_second(now_s)
        times = refused / replicas / _MUCH_REFUSED
        return _ARRIVAL_HALF_LIFE_S * log2(times) if times > 1 else 0.0

    def prefills(self, now_s: float) -> list[PrefillDemand]:
        return self._prefills.at(now_s)

    def prefill_part(self, now_s: float) -> float:
        """Of the work that has lately started."""
        service_s = self._service_s.at(now_s)
        return self._prefill_s.at(now_s) / service_s if service_s else 0.0

    def active(self, classes: Iterable[TrafficClass], now_s: float) -> list[tuple[TrafficClass, ClassDemand]]:
        """Those of the classes that have lately had a request started."""
        return [
            (each, demand)
            for each in classes
            if (demand := self.by_class.get(each.name)) and now_s < max(demand.started_s) + _ACTIVE_FOR_S
        ]

    def is_starved(self, request: AdmissionRequest, now_s: float) -> bool:
        """Whether its class has lately had less than the minimum share of the backend's work."""
        floor = min(_CLASS_FLOOR, _ALL_FLOORS / max(1, len(self.by_class)))
        return self.of(request).service_s.at(now_s) < floor * self._service_s.at(now_s)
