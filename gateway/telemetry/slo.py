"""SLO attainment and error budgets for each traffic class and tenant, since start and over a sliding window."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome, Stage
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.gateway.telemetry.sessions import EndedTurn, SessionEvent, SessionTotals, SessionTracker
from kvgate.policies.attainment import p95_ms
from kvgate.policies.contract.model import TrafficClass

WINDOW_S = 300
MAX_SAMPLES = 1000  # the newest of the window, for a p95
_SLOT_S = 10
_P95_KEYS = ("p95_ttft_ms", "p95_tpot_ms")
_ALLOWED_MISS_SHARE = 0.05  # what a p95 allows

_Counted = Outcome | Stage | SessionEvent


class _Indicators:
    """The service level indicators of one class or tenant. The window slides by whole slots."""

    def __init__(self) -> None:
        self.total: Counter[_Counted] = Counter()
        self.recent: Counter[_Counted] = Counter()  # the sum of the slots
        self._slots: deque[tuple[int, Counter[_Counted]]] = deque()
        self._latencies = {key: deque[tuple[float, float]](maxlen=MAX_SAMPLES) for key in _P95_KEYS}  # when, seconds

    def add(self, counted: Sequence[_Counted], latencies_s: Sequence[float | None], now_s: float) -> None:
        slot = int(now_s // _SLOT_S)
        if not self._slots or self._slots[-1][0] != slot:
            self._expire(now_s)
            self._slots.append((slot, Counter()))
        for counts in (self.total, self.recent, self._slots[-1][1]):
            for each in counted:
                counts[each] += 1
        for samples, seconds in zip(self._latencies.values(), latencies_s, strict=True):
            if seconds is not None:
                samples.append((now_s, seconds))

    def report(self, now_s: float) -> dict[str, Any]:
        self._expire(now_s)
        latency = {key: p95_ms(seconds for _, seconds in samples) for key, samples in self._latencies.items()}
        return {"total": _summary(self.total), "recent": {"window_s": WINDOW_S, **_summary(self.recent), **latency}}

    def _expire(self, now_s: float) -> None:
        while self._slots and self._slots[0][0] <= (now_s - WINDOW_S) // _SLOT_S:
            self.recent -= self._slots.popleft()[1]
        for samples in self._latencies.values():
            while samples and samples[0][0] <= now_s - WINDOW_S:
                samples.popleft()


class SloTracker:
    """The counts of outcomes and sessions, and the recent p95 latencies, behind /kvgate/status and its gauges."""

    def __init__(self) -> None:
        self._classes: defaultdict[str, _Indicators] = defaultdict(_Indicators)
        self._tenants: defaultdict[str, _Indicators] = defaultdict(_Indicators)
        self._sessions = SessionTracker(WINDOW_S)

    def keep_tenants(self, labels: Collection[str]) -> None:
        for label in self._tenants.keys() - labels:
            del self._tenants[label]

    def add(
        self, record: RequestRecord, tenant: str | None, outcome: Outcome, stage: Stage | None, now_s: float
    ) -> Sequence[SessionEvent]:
        """`tenant` is the tenant's label. Returns what the request meant for its session."""
        latencies_s = (None, None) if record.in_batch_lane else (record.ttft_s, record.tpot_s)
        counted: list[_Counted] = [outcome] if stage is None else [outcome, stage]
        events: Sequence[SessionEvent] = ()
        if tenant is not None:
            self._tenants[tenant].add(counted, latencies_s, now_s)
        if (name := record.traffic_class) is not None:
            if record.turn:
                turn = EndedTurn(name, record.session, record.turn, outcome, record.error_type, record.ttft_s)
                events = self._sessions.add(turn, now_s)
            self._classes[name].add([*counted, *events], latencies_s, now_s)
        return events

    def report(self, classes: Iterable[TrafficClass], now_s: float) -> dict[str, Any]:
        return {
            "classes": {each.name: self._class_report(each, now_s) for each in classes},
            "tenants": {label: each.report(now_s) for label, each in self._tenants.items()},
        }

    def _class_report(self, traffic_class: TrafficClass, now_s: float) -> dict[str, Any]:
        indicators = self._classes[traffic_class.name]
        report = indicators.report(now_s)
        recent = self._sessions.recent(traffic_class.name, indicators.recent[SessionEvent.REFUSED], now_s)
        for part, sessions in (("total", SessionTotals.of(indicators.total)), ("recent", recent)):
            left = _budget_left(sessions.broken_share)
            report[part]["sessions"] = {**sessions._asdict(), "error_budget_left": left}
        return {"budget": {key: getattr(traffic_class, key) for key in _P95_KEYS}, **report}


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
    }
