"""The result of one request, and the summary of many, collected in memory that does not grow with their number."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import ceil, log
from typing import Any

from kvgate.gateway.telemetry.labels import prompt_size
from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome
from kvgate.lab.traffic.arrival import Arrival
from kvgate.policies.attainment import percentile
from kvgate.policies.contract.model import ANONYMOUS, TrafficClass

FORMAT_VERSION = 1
TARGET_ATTAINMENT = 0.95

_LOG_BUCKET_RATIO = log(1.005)
_SHORTEST_S = 1e-6

MAX_TENANTS = 200  # the first seen; the rest are counted together
OTHER_TENANTS = "(others)"
_MAX_SLOTS = 64


@dataclass(frozen=True, slots=True)
class RequestResult:
    """The result of one attempt. A retry counts as a request of its own, as it does for the gateway."""

    arrival: Arrival  # its time, tenant and sizes
    outcome: Outcome
    traffic_class: str | None = None  # the one that it was given; None if it was rejected before it had one
    decisions: tuple[str, ...] = ()  # as in X-Kvgate-Decision
    reason: str | None = None  # of the refusal or failure, if it ended in one
    ttft_s: float | None = None
    tpot_s: float | None = None
    generated_tokens: int = 0
    cached_tokens: int = 0
    backend: str | None = None

    @property
    def was_answered(self) -> bool:
        """Whether its caller got a reply, late or not, from which a session can go on."""
        return self.generated_tokens > 0 and self.reason is None and self.outcome is not Outcome.FAILED


@dataclass(frozen=True, slots=True)
class Latency:
    """Nearest-rank percentiles, at most 0.5% too high."""

    p50_ms: float
    p95_ms: float
    p99_ms: float


@dataclass(frozen=True, slots=True)
class Group:
    """The statistics of a group of requests: a class, a tenant, a prompt size, a time slot, or all."""

    requests: int
    offered: int  # less those rejected or cancelled, which their callers brought on themselves
    attainment: float | None  # served whole and within budget, over offered
    outcomes: Mapping[Outcome, int]  # has every outcome
    refusals: Mapping[str, int]  # by reason, the commonest first
    retries: int
    prompt_tokens: int  # of the requests that got a token
    cached_tokens: int
    generated_tokens: int
    ttft: Latency | None  # of the requests that got a token, outside the batch lane
    tpot: Latency | None

    @property
    def kept(self) -> bool:
        """A refusal is a miss, and serving nobody keeps no promise, whatever the reason."""
        if self.attainment is None:
            return not self.outcomes[Outcome.REJECTED]
        return self.attainment >= TARGET_ATTAINMENT


@dataclass(frozen=True, slots=True)
class SessionOutcomes:
    """How the scripted sessions of a run ended. A session ends at the first turn that no try gets a reply to."""

    offered: int = 0
    finished: int = 0
    refused: int = 0  # at the first turn
    broken: int = 0  # at a later one
    rejected: int = field(default=0, compare=False)  # among the refused: by a rule or a quota

    def as_json(self) -> dict[str, int]:
        return {"offered": self.offered, "finished": self.finished, "refused": self.refused, "broken": self.broken}

    @property
    def begun_share(self) -> float | None:
        """It leaves out the rejected, as attainment does, since no number of replicas would let them in."""
        return (self.offered - self.refused) / allowed if (allowed := self.offered - self.rejected) else None

    @property
    def enough_began(self) -> bool:
        return self.begun_share is None or self.begun_share >= TARGET_ATTAINMENT

    @property
    def finished_share(self) -> float | None:
        """Of those that began."""
        return self.finished / begun if (begun := self.finished + self.broken) else None

    @property
    def kept(self) -> bool:
        """One refused turn loses all of a session's work, so begun sessions have the same target as requests."""
        return self.finished_share is None or self.finished_share >= TARGET_ATTAINMENT


@dataclass(frozen=True, slots=True)
class BegunSessions:
    """The sessions that came back to one class for a later turn. One of a single turn cannot break."""

    begun: int
    broken: int

    @property
    def finished_share(self) -> float:
        return (self.begun - self.broken) / self.begun


@dataclass(frozen=True, slots=True)
class Budget:
    """A class's latency SLO."""

    p95_ttft_ms: float | None
    p95_tpot_ms: float | None


@dataclass(frozen=True, slots=True)
class Slot:
    """The requests that arrived in one stretch of time."""

    start_s: float
    seconds: float
    total: Group
    classes: Mapping[str, Group]


@dataclass(frozen=True, slots=True)
class Summary:
    """Attainment and latency for a run, in total and by class, tenant, prompt size and time."""

    seconds: float  # until the last arrival
    budgets: Mapping[str, Budget]
    total: Group
    classes: Mapping[str, Group]  # those with requests, in the contract's order
    tenants: Mapping[str, Group]  # the busiest first
    prompt_sizes: Mapping[str, Group]  # the smallest first
    timeline: Sequence[Slot]  # equal slots with no gaps
    sessions: SessionOutcomes
    class_sessions: Mapping[str, BegunSessions]

    @property
    def missed(self) -> list[str]:
        """The classes that did not get their promise, the worst first."""
        missed = [name for name, group in self.classes.items() if not group.kept]
        return sorted(missed, key=lambda name: self.classes[name].attainment or 0)

    @property
    def breaking(self) -> dict[str, BegunSessions]:
        """The classes in which too many sessions broke, the worst first."""
        ranked = sorted(self.class_sessions.items(), key=lambda item: item[1].finished_share)
        return {name: each for name, each in ranked if each.finished_share < TARGET_ATTAINMENT}

    @property
    def sessions_kept(self) -> bool:
        """The total counts too, since a turn may be rejected before it has a class."""
        return not self.breaking and self.sessions.kept

    @property
    def kept(self) -> bool:
        return self.total.outcomes[Outcome.WITHIN_BUDGET] > 0 and not self.missed and self.sessions_kept

    @property
    def has_capacity(self) -> bool:
        """What a search asks. Attainment hardly sees a refused session, whose later turns are never sent."""
        return self.kept and self.sessions.enough_began

    def as_json(self) -> dict[str, Any]:
        verdict = {"version": FORMAT_VERSION, "kept": self.kept, "missed": self.missed}
        return verdict | asdict(self) | {"sessions": self.sessions.as_json()}


class _Histogram:
    """A log-bucketed histogram. Each bucket keeps its largest time, so a percentile is a time that occurred."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._largest_s: dict[int, float] = {}

    def add(self, seconds: float, count: int = 1) -> None:
        bucket = ceil(log(max(seconds, _SHORTEST_S)) / _LOG_BUCKET_RATIO)
        self._counts[bucket] += count
        self._largest_s[bucket] = max(seconds, self._largest_s.get(bucket, 0.0))

    def merge(self, other: "_Histogram") -> None:
        for bucket, count in other._counts.items():
            self.add(other._largest_s[bucket], count)

    def latency(self) -> Latency | None:
        if not self._counts:
            return None
        buckets = (percentile(self._counts, percent) for percent in (50, 95, 99))
        return Latency(*(round(1000 * self._largest_s[bucket], 3) for bucket in buckets))


class _GroupStats:
    """The running counts of one group of requests."""

    def __init__(self) -> None:
        self._outcomes: Counter[Outcome] = Counter()
        self._refusals: Counter[str] = Counter()
        self._sums: Counter[str] = Counter()
        self._ttft, self._tpot = _Histogram(), _Histogram()

    def add(self, result: RequestResult) -> None:
        self._outcomes[result.outcome] += 1
        self._sums["retries"] += result.arrival.attempt > 0
        if result.reason is not None:
            self._refusals[result.reason] += 1
        if result.generated_tokens:
            self._sums["prompt"] += result.arrival.prompts * result.arrival.prompt_tokens
            self._sums["cached"] += result.cached_tokens
            self._sums["generated"] += result.generated_tokens
        if result.outcome not in (Outcome.BATCH_LANE, Outcome.BATCH_JOB):
            if result.ttft_s is not None:
                self._ttft.add(result.ttft_s)
            if result.tpot_s is not None:
                self._tpot.add(result.tpot_s)

    def merge(self, other: "_GroupStats") -> None:
        self._outcomes.update(other._outcomes)
        self._refusals.update(other._refusals)
        self._sums.update(other._sums)
        self._ttft.merge(other._ttft)
        self._tpot.merge(other._tpot)

    def group(self) -> Group:
        offered = sum(count for outcome, count in self._outcomes.items() if outcome not in NOT_OFFERED)
        return Group(
            requests=self._outcomes.total(),
            offered=offered,
            attainment=self._outcomes[Outcome.WITHIN_BUDGET] / offered if offered else None,
            outcomes={outcome: self._outcomes[outcome] for outcome in Outcome},
            refusals=dict(self._refusals.most_common()),
            retries=self._sums["retries"],
            prompt_tokens=self._sums["prompt"],
            cached_tokens=self._sums["cached"],
            generated_tokens=self._sums["generated"],
            ttft=self._ttft.latency(),
            tpot=self._tpot.latency(),
        )


class _LaterTurns:
    """The running counts of one class's later turns, which need no order and no memory of each session."""

    def __init__(self) -> None:
        self._second = self._finished = self._broken = 0

    def add(self, result: RequestResult, is_last: bool) -> None:
        is_retry = result.arrival.attempt > 0
        self._second += result.arrival.turn == 1 and not is_retry
        self._finished += result.was_answered and is_last
        self._broken += (not result.was_answered) - is_retry  # a retry takes back the loss of the try before it

    def sessions(self) -> BegunSessions:
        """A session that outgrows a class has its second turn in one and its end in another, and counts in both."""
        broken = max(0, self._broken)  # the try before a retry may have had no class
        return BegunSessions(max(self._second, self._finished + broken), broken)


class Collector:
    """A builder of a summary from any number of results, in any order."""

    def __init__(self, classes: Mapping[str, TrafficClass]) -> None:
        self._budgets = {name: Budget(each.p95_ttft_ms, each.p95_tpot_ms) for name, each in classes.items()}
        self._tenants: defaultdict[str, _GroupStats] = defaultdict(_GroupStats)
        self._sizes: defaultdict[str, _GroupStats] = defaultdict(_GroupStats)
        self._cells: defaultdict[tuple[int, str | None], _GroupStats] = defaultdict(_GroupStats)  # by slot and class
        self._slot_s = 1.0
        self._last_s = 0.0
        self._sessions: Counter[str] = Counter()
        self._later_turns: defaultdict[str, _LaterTurns] = defaultdict(_LaterTurns)  # by class

    def add(self, result: RequestResult) -> None:
        arrival = result.arrival
        tenant = arrival.tenant or ANONYMOUS
        has_own = tenant in self._tenants or len(self._tenants) < MAX_TENANTS
        self._tenants[tenant if has_own else OTHER_TENANTS].add(result)
        self._sizes[prompt_size(arrival.prompt_tokens)].add(result)
        self._last_s = max(self._last_s, arrival.at_s)
        while self._last_s >= _MAX_SLOTS * self._slot_s:
            self._widen_slots()
        self._cells[int(arrival.at_s / self._slot_s), result.traffic_class].add(result)
        if arrival.script:
            self._sessions["offered"] += not (arrival.turn or arrival.attempt)
            self._sessions["begun"] += result.was_answered and not arrival.turn
            if not arrival.turn:  # only its last try counts
                self._sessions["rejected"] += (result.outcome is Outcome.REJECTED) - arrival.retries_rejection
            self._sessions["finished"] += result.was_answered and arrival.script.is_at_end
            if arrival.turn and (name := result.traffic_class or arrival.traffic_class):
                self._later_turns[name].add(result, arrival.script.is_at_end)

    def summary(self) -> Summary:
        tenants = {name: stats.group() for name, stats in self._tenants.items()}
        slots = range(int(self._last_s / self._slot_s) + 1 if self._cells else 0)
        offered, begun, finished = (self._sessions[key] for key in ("offered", "begun", "finished"))
        class_sessions = {name: turns.sessions() for name, turns in sorted(self._later_turns.items())}
        return Summary(
            seconds=self._last_s,
            budgets=self._budgets,
            total=_sum(self._cells.values()),
            classes=self._by_class(self._cells),
            tenants=dict(sorted(tenants.items(), key=lambda item: (-item[1].requests, item[0]))),
            prompt_sizes={size: self._sizes[size].group() for size in sorted(self._sizes, key=_lower_bound)},
            timeline=[self._slot(index) for index in slots],
            sessions=SessionOutcomes(offered, finished, offered - begun, begun - finished, self._sessions["rejected"]),
            class_sessions={name: each for name, each in class_sessions.items() if each.begun},
        )

    def _widen_slots(self) -> None:
        narrow, self._cells = self._cells, defaultdict(_GroupStats)
        self._slot_s *= 2
        for (slot, name), stats in narrow.items():
            self._cells[slot // 2, name].merge(stats)

    def _slot(self, index: int) -> Slot:
        cells = {key: stats for key, stats in self._cells.items() if key[0] == index}
        return Slot(index * self._slot_s, self._slot_s, _sum(cells.values()), self._by_class(cells))

    def _by_class(self, cells: Mapping[tuple[int, str | None], _GroupStats]) -> dict[str, Group]:
        parts: dict[str, list[_GroupStats]] = {name: [] for name in self._budgets}
        for (_, name), stats in cells.items():
            if name is not None:
                parts.setdefault(name, []).append(stats)
        return {name: _sum(stats) for name, stats in parts.items() if stats}


def _sum(parts: Iterable[_GroupStats]) -> Group:
    total = _GroupStats()
    for stats in parts:
        total.merge(stats)
    return total.group()


def _lower_bound(size: str) -> int:
    return int(size.partition("-")[0].rstrip("+"))
