"""The result of each rate, and the search over rates for the stability frontier."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from kvgate.lab.results import Outcome, Summary

FORMAT_VERSION = 1
MAX_DOUBLINGS = 6
PRECISION = 1.1  # a search ends when a missed rate is at most this many times a kept one


@dataclass(frozen=True, slots=True)
class LeakResult:
    """The result of checking that the server freed its KV blocks after a trial."""

    came_back: bool | None  # None: it could not be told
    detail: str


@dataclass(frozen=True, slots=True)
class Trial:
    """The traffic, played once at one rate."""

    rate: float
    requests_per_second: float  # first tries, with every turn that a session came to
    summary: Summary
    misses: Mapping[str, Mapping[str, int]]  # by class, then by cause, the commonest first
    blocks: LeakResult
    server_gone: bool  # it no longer answered afterwards
    lag_p99_ms: float  # how late the generator itself was
    fell_behind: bool
    warnings: Sequence[str]
    refusal_p95_ms: Mapping[str, float] = field(default_factory=dict)  # how long one took, for each class that had any

    @property
    def sent_nothing(self) -> bool:
        return not self.summary.total.requests

    @property
    def mostly_rejected(self) -> bool:
        return 2 * self.summary.total.outcomes[Outcome.REJECTED] > self.summary.total.requests

    @property
    def holds(self) -> bool:
        """Quotas can keep any promise at any rate by turning callers away, and that is no capacity."""
        return self.summary.has_capacity and not self.mostly_rejected

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "summary": self.summary.as_json()}


@dataclass(frozen=True, slots=True)
class FirstFailure:
    """The class and the cause of the miss at the lowest rate that missed."""

    rate: float
    traffic_class: str | None  # None: the cause is not one class's
    # ttft, tpot, deadline, reduced, batch_lane, broken_sessions, refused_sessions, nothing_served or a refusal's reason
    cause: str


@dataclass(frozen=True, slots=True)
class BenchResult:
    """The trials of a run, and what follows from them."""

    url: str
    searched: bool
    trials: Sequence[Trial]  # in the order run

    @property
    def first_miss(self) -> Trial | None:
        missed = (trial for trial in self.trials if not (trial.holds or trial.fell_behind or trial.sent_nothing))
        return min(missed, key=lambda trial: trial.rate, default=None)

    @property
    def frontier(self) -> Trial | None:
        """The highest rate that held. A rate so low that the breaking class sent nothing shows nothing."""
        needed = {*miss.summary.missed, *miss.summary.breaking} if (miss := self.first_miss) else set()
        held = (t for t in self.trials if t.holds and not t.fell_behind and needed <= t.summary.classes.keys())
        if miss and not miss.summary.sessions.enough_began:
            held = (trial for trial in held if trial.summary.sessions.offered)
        return max(held, key=lambda trial: trial.rate, default=None)

    @property
    def first_failure(self) -> FirstFailure | None:
        if (trial := self.first_miss) is None:
            return None
        summary = trial.summary
        name = None if trial.mostly_rejected else next(iter(summary.missed), None)
        if not (name or trial.mostly_rejected or summary.sessions_kept):
            return FirstFailure(trial.rate, next(iter(summary.breaking), None), "broken_sessions")
        if summary.kept and not trial.mostly_rejected:
            return FirstFailure(trial.rate, None, "refused_sessions")
        causes = (trial.misses.get(name) or summary.classes[name].refusals) if name else summary.total.refusals
        return FirstFailure(trial.rate, name, next(iter(causes), "nothing_served"))

    @property
    def leaked(self) -> bool:
        return any(trial.blocks.came_back is False for trial in self.trials)

    @property
    def server_degraded(self) -> bool:
        """The server is no longer as it was, so no further rate would be a fair test."""
        return self.leaked or self.trials[-1].server_gone

    @property
    def passed(self) -> bool:
        if self.searched:
            return self.frontier is not None and not self.server_degraded
        return self.trials[0].summary.kept and not (self.server_degraded or self.trials[0].fell_behind)

    def next_rate(self) -> float | None:
        """Doubles or halves until one rate holds and another does not, then bisects. None ends the run."""
        last, frontier, first_miss = self.trials[-1], self.frontier, self.first_miss
        if not self.searched or self.server_degraded or (last.holds and not last.fell_behind and last is not frontier):
            return None
        # A rate that the generator could not play bounds the search as a missed one does.
        above = [trial.rate for trial in self.trials if trial.fell_behind or trial is first_miss]
        if frontier and above:
            return _rounded((frontier.rate * min(above)) ** 0.5) if min(above) > PRECISION * frontier.rate else None
        if len(self.trials) > MAX_DOUBLINGS or last.sent_nothing:
            return None
        return _rounded(last.rate * (2 if frontier else 0.5))

    def as_json(self) -> dict[str, Any]:
        frontier, first_failure = self.frontier, self.first_failure
        search = {
            "rate": frontier and frontier.rate,
            "requests_per_second": frontier and frontier.requests_per_second,
            "breaks_first": first_failure and asdict(first_failure),
        }
        return {
            "version": FORMAT_VERSION,
            "url": self.url,
            "passed": self.passed,
            "frontier": search if self.searched else None,
            "sessions": (frontier or self.trials[-1]).summary.sessions.as_json(),
            "trials": [trial.as_json() for trial in self.trials],
        }


def _rounded(rate: float) -> float:
    """So that the rate which is printed is the one that ran."""
    return float(f"{rate:.3g}")
