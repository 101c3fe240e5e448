"""Attainment for each class and tenant label, since start and over a recent window."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from math import ceil
from typing import Any

from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome
from kvgate.gateway.telemetry.stages import Stage
from kvgate.policies.contract.model import TrafficClass

WINDOW_S = 300
MAX_SAMPLES = 1000  # the newest of the window, for a p95
_SLOT_S = 10
_ALLOWED_MISS_SHARE = 0.05  # what a p95 allows


class _Samples:
    def __init__(self) -> None:
        self._taken: deque[tuple[float, float]] = deque(maxlen=MAX_SAMPLES)

    def add(self, seconds: float | None, now_s: float) -> None:
        if seconds is not None:
            self._taken.append((now_s, seconds))

    def p95_ms(self, now_s: float) -> float | None:
        while self._taken and self._taken[0][0] <= now_s - WINDOW_S:
            self._taken.popleft()
        ranked = sorted(seconds for _, seconds in self._taken)
        return round(ranked[ceil(len(ranked) * 95 / 100) - 1] * 1000, 3) if ranked else None


class _Score:
    def __init__(self) -> None:
        self._total: Counter[Outcome | Stage] = Counter()
        self._recent: Counter[Outcome | Stage] = Counter()  # the sum of the slots
        self._slots: deque[tuple[int, Counter[Outcome | Stage]]] = deque()
        self._ttft = _Samples()
        self._tpot = _Samples()

    def add(
        self, outcome: Outcome, stage: Stage | None, ttft_s: float | None, tpot_s: float | None, now_s: float
    ) -> None:
        slot = int(now_s // _SLOT_S)
        if not self._slots or self._slots[-1][0] != slot:
            self._expire(now_s)
            self._slots.append((slot, Counter()))
        for counts in (self._total, self._recent, self._slots[-1][1]):
            counts[outcome] += 1
            if stage is not None:
                counts[stage] += 1
        self._ttft.add(ttft_s, now_s)
        self._tpot.add(tpot_s, now_s)

    def report(self, now_s: float) -> dict[str, Any]:
        self._expire(now_s)
        latency = {"p95_ttft_ms": self._ttft.p95_ms(now_s), "p95_tpot_ms": self._tpot.p95_ms(now_s)}
        return {"total": _summary(self._total), "recent": {"window_s": WINDOW_S, **_summary(self._recent), **latency}}

    def _expire(self, now_s: float) -> None:
        while self._slots and self._slots[0][0] <= (now_s - WINDOW_S) // _SLOT_S:
            self._recent -= self._slots.popleft()[1]


class Scoreboard:
    def __init__(self) -> None:
        self._classes: dict[str, _Score] = {}
        self._tenants: dict[str, _Score] = {}

    def add(
        self,
        traffic_class: str | None,
        tenant_label: str | None,
        outcome: Outcome,
        stage: Stage | None,
        ttft_s: float | None,
        tpot_s: float | None,
        now_s: float,
    ) -> None:
        for scores, name in ((self._classes, traffic_class), (self._tenants, tenant_label)):
            if name is not None:
                _score(scores, name).add(outcome, stage, ttft_s, tpot_s, now_s)

    def keep_tenants(self, keep: Callable[[str], bool]) -> None:
        self._tenants = {label: score for label, score in self._tenants.items() if keep(label)}

    def report(self, classes: Iterable[TrafficClass], now_s: float) -> dict[str, Any]:
        return {
            "classes": {
                each.name: {
                    "budget": {"p95_ttft_ms": each.p95_ttft_ms, "p95_tpot_ms": each.p95_tpot_ms},
                    **_score(self._classes, each.name).report(now_s),
                }
                for each in classes
            },
            "tenants": {label: score.report(now_s) for label, score in self._tenants.items()},
        }


def _score(scores: dict[str, _Score], name: str) -> _Score:
    if name not in scores:
        scores[name] = _Score()
    return scores[name]


def _summary(counts: Mapping[Outcome | Stage, int]) -> dict[str, Any]:
    offered = sum(counts[outcome] for outcome in Outcome if outcome not in NOT_OFFERED)
    attainment = counts[Outcome.WITHIN_BUDGET] / offered if offered else None
    left = None if attainment is None else round(1 - (1 - attainment) / _ALLOWED_MISS_SHARE, 6)
    return {
        "offered": offered,
        **{outcome.value: counts[outcome] for outcome in Outcome},
        "attainment": attainment,
        "error_budget_left": left,
        "missed_in": {stage.value: counts[stage] for stage in Stage},
    }
