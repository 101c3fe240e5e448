"""The input of a diagnosis. The server has already judged every request, so none of it needs the contract."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome, Stage
from kvgate.gateway.telemetry.sessions import SessionTotals

NO_CLASS = "(none)"  # of requests that were refused before they had one


class ForecastAccuracy(NamedTuple):
    """How measured TTFTs compare with their forecasts."""

    requests: int = 0
    median_ratio: float | None = None
    within_2x: float | None = None


@dataclass(slots=True)
class RequestStats:
    """The outcomes and latencies of one class or one tenant."""

    outcomes: Counter[Outcome] = field(default_factory=Counter)
    missed_in: Counter[Stage] = field(default_factory=Counter)
    p95_ttft_ms: float | None = None
    p95_tpot_ms: float | None = None
    ttft_budget_ms: float | None = None  # only a server tells these two
    tpot_budget_ms: float | None = None
    prompt_tokens: int = 0  # only a log tells these two; of the requests offered
    generated_tokens: int = 0
    rejected_for: Counter[str] = field(default_factory=Counter)  # by reason
    work_share: float = 0.0  # only of a tenant
    sessions: SessionTotals = field(default_factory=SessionTotals)  # these three only of a class
    would: Counter[str] = field(default_factory=Counter)  # of observed requests: enforcing's most notable decision
    forecast: ForecastAccuracy = field(default_factory=ForecastAccuracy)

    @property
    def rejected(self) -> int:
        return self.outcomes[Outcome.REJECTED]

    @property
    def is_mostly_rejected(self) -> bool:
        return self.rejected > self.offered

    @property
    def offered(self) -> int:
        return sum(count for outcome, count in self.outcomes.items() if outcome not in NOT_OFFERED)

    @property
    def missed(self) -> int:
        return self.offered - self.outcomes[Outcome.WITHIN_BUDGET]

    @property
    def attainment(self) -> float | None:
        return self.outcomes[Outcome.WITHIN_BUDGET] / self.offered if self.offered else None

    @property
    def misses_slo(self) -> bool:
        """Whether more requests miss than the one in twenty that a p95 allows."""
        return 20 * self.missed > self.offered

    @property
    def breaks_sessions(self) -> bool:
        """Whether more than one in twenty of those begun are broken."""
        return 20 * self.sessions.broken > self.sessions.begun


@dataclass(slots=True)
class Evidence:
    """The statistics of a window of time, from a server's status or its request log."""

    window: str  # completes "over ..."
    classes: dict[str, RequestStats]
    tenants: dict[str, RequestStats]
    backends: list[str]  # the busiest first
    upstreams: list[str] = field(default_factory=list)  # only a server tells which they are
    down: dict[str, str] = field(default_factory=dict)  # by backend: its state and the cause
    now: list[str] = field(default_factory=list)  # each backend's queues and pool
    notes: list[str] = field(default_factory=list)  # what was left out
    pooled_tenant: str | None = None  # a label that stands for many
    dominant_tenant: str | None = None  # far over its fair share of the work
    store_failure: str | None = None  # only a server tells these three; why Redis is down
    warnings: list[str] = field(default_factory=list)  # faults that no request has shown yet
    rules: dict[tuple[str | None, str], str] = field(default_factory=dict)  # the latest, by tenant and reason

    @property
    def total(self) -> RequestStats:
        classes = self.classes.values()
        return RequestStats(
            sum((stats.outcomes for stats in classes), Counter()),
            rejected_for=sum((stats.rejected_for for stats in classes), Counter()),
        )
