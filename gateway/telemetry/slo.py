"""SLO attainment and error budgets for each traffic class and tenant, since start and over a sliding window."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Final, Literal

from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome, Stage
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.gateway.telemetry.sessions import EndedTurn, SessionEvent, SessionTotals, SessionTracker
from kvgate.gateway.telemetry.summary import RequestSummary
from kvgate.gateway.telemetry.work_share import TenantWork, work_s_of
from kvgate.policies.attainment import p95_ms
from kvgate.policies.contract.model import TrafficClass
from kvgate.policies.decisions import Reason

WINDOW_S = 300
MAX_SAMPLES = 1000  # the newest of the window, for a p95
_SLOT_S = 10
_P95_KEYS = ("p95_ttft_ms", "p95_tpot_ms")
_REJECTION_KEYS = ("rejected", "rejected_for")
_ALLOWED_MISS_SHARE = 0.05  # what a p95 allows
_WORK_NS: Final = "work_ns"  # a whole number, so that the window's sum returns to exactly zero

_Counted = Outcome | Stage | SessionEvent | Reason | Literal["work_ns"]


class _Indicators:
    """The service level indicators of one class or tenant. The window slides by whole slots."""

    def __init__(self) -> None:
        self._total = Counter[_Counted]()
        self._recent = Counter[_Counted]()  # the sum of the slots
        self._slots: deque[tuple[int, Counter[_Counted]]] = deque()
        self._new: dict[_Counted, int] = {}  # of the last slot, and not yet in any of those
        self._ttfts = deque[tuple[float, float]](maxlen=MAX_SAMPLES)  # when, and the seconds
        self._tpots = deque[tuple[float, float]](maxlen=MAX_SAMPLES)
        self._latencies = dict(zip(_P95_KEYS, (self._ttfts, self._tpots), strict=True))

    def add(self, counted: Mapping[_Counted, int], summary: RequestSummary, now_s: float) -> None:
        slot = int(now_s // _SLOT_S)
        if not self._slots or self._slots[-1][0] != slot:
            self._expire(now_s)
            self._slots.append((slot, Counter()))
        new = self._new
        for each, amount in counted.items():
            new[each] = new.get(each, 0) + amount
        if summary.ttft_s is not None and not summary.in_batch_lane:
            self._ttfts.append((now_s, summary.ttft_s))
            if summary.tpot_s is not None:
                self._tpots.append((now_s, summary.tpot_s))

    def counts(self, now_s: float) -> tuple[Counter[_Counted], Counter[_Counted]]:
        """Since the start, and in the window."""
        self._expire(now_s)
        return self._total, self._recent

    def report(self, now_s: float) -> dict[str, Any]:
        total, recent = map(_summary, self.counts(now_s))
        latency = {key: p95_ms(seconds for _, seconds in samples) for key, samples in self._latencies.items()}
        return {"total": total, "recent": {"window_s": WINDOW_S, **recent, **latency}}

    def _expire(self, now_s: float) -> None:
        if self._new:
            for counts in (self._total, self._recent, self._slots[-1][1]):
                counts.update(self._new)
            self._new.clear()
        while self._slots and self._slots[0][0] <= (now_s - WINDOW_S) // _SLOT_S:
            self._recent -= self._slots.popleft()[1]
        for samples in self._latencies.values():
            while samples and samples[0][0] <= now_s - WINDOW_S:
                samples.popleft()


class SloTracker:
    """The counts of outcomes and sessions, and the recent p95 latencies, behind /kvgate/status and its gauges."""

    def __init__(self) -> None:
        self._classes: defaultdict[str, _Indicators] = defaultdict(_Indicators)
        self._tenants: defaultdict[str, _Indicators] = defaultdict(_Indicators)
        self._weights: dict[str, float] = {}  # of each tenant's latest request, since a token may name its plan
        self._unclassified = _Indicators()
        self._sessions = SessionTracker(WINDOW_S)

    def keep_tenants(self, labels: Collection[str]) -> None:
        for label in self._tenants.keys() - labels:
            del self._tenants[label]
            self._weights.pop(label, None)

    def add(
        self, record: RequestRecord, summary: RequestSummary, tenant: str | None, now_s: float
    ) -> Sequence[SessionEvent]:
        """`tenant` is the tenant's label. Returns what the request meant for its session."""
        outcome, stage = summary.outcome, summary.missed_in
        counted: dict[_Counted, int] = {outcome: 1} if stage is None else {outcome: 1, stage: 1}
        if outcome is Outcome.REJECTED and (refusal := record.refusal) and refusal.reason:
            counted[refusal.reason] = 1
        events: Sequence[SessionEvent] = ()
        if tenant is not None:
            if admission := record.admission:
                counted[_WORK_NS] = round(1e9 * work_s_of(admission))
                self._weights[tenant] = admission.classified.caller.terms.weight
            self._tenants[tenant].add(counted, summary, now_s)
        if (name := record.traffic_class) is None:
            self._unclassified.add(counted, summary, now_s)
            return events
        if record.turn:
            turn = EndedTurn(name, record.session, record.turn, outcome, summary.error_type, summary.ttft_s)
            for event in (events := self._sessions.add(turn, now_s)):
                counted[event] = 1
        self._classes[name].add(counted, summary, now_s)
        return events

    def report(self, classes: Iterable[TrafficClass], now_s: float) -> dict[str, Any]:
        unclassified = self._unclassified.report(now_s)
        return {
            "classes": {each.name: self._class_report(each, now_s) for each in classes},
            "tenants": {label: self._tenant_report(label, now_s) for label in self._tenants},
            "unclassified": {part: {key: of[key] for key in _REJECTION_KEYS} for part, of in unclassified.items()},
        }

    def _tenant_report(self, label: str, now_s: float) -> dict[str, Any]:
        indicators = self._tenants[label]
        report = indicators.report(now_s)
        _, recent = indicators.counts(now_s)
        work = TenantWork(recent[_WORK_NS] / 1e9, self._weights.get(label, 1.0))
        report["recent"] |= work._asdict()
        return report

    def _class_report(self, traffic_class: TrafficClass, now_s: float) -> dict[str, Any]:
        indicators = self._classes[traffic_class.name]
        report = indicators.report(now_s)
        total, in_window = indicators.counts(now_s)
        recent = self._sessions.recent(traffic_class.name, in_window[SessionEvent.REFUSED], now_s)
        for part, sessions in (("total", SessionTotals.of(total)), ("recent", recent)):
            left = _budget_left(sessions.broken_share)
            report[part]["sessions"] = {**sessions._asdict(), "error_budget_left": left}
        return {"budget": {key: getattr(traffic_class, key) for key in _P95_KEYS}, **report}


def empty_report() -> dict[str, Any]:
    """That of a tenant none of whose requests has ended yet."""
    report = _Indicators().report(0.0)
    report["recent"] |= TenantWork()._asdict()
    return report


def _budget_left(missed_share: float | None) -> float | None:
    return None if missed_share is None else round(1 - missed_share / _ALLOWED_MISS_SHARE, 6)


def _summary(counts: Mapping[_Counted, int]) -> dict[str, Any]:
    offered = sum(counts[outcome] for outcome in Outcome if outcome not in NOT_OFFERED)
    attainment = counts[Outcome.WITHIN_BUDGET] / offered if offered else None
    return {
        "offered": offered,
        **{outcome.value: counts[outcome] for outcome in Outcome},
        "attainment": attainment,
        "error_budget_left": _budget_left(None if attainment is None else 1 - attainment),
        "missed_in": {stage.value: counts[stage] for stage in Stage},
        "rejected_for": {key.value: count for key, count in counts.items() if isinstance(key, Reason)},
    }
