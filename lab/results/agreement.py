"""Whether a replay of a request log agrees with what the log itself recorded, and if not, the likely cause."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from math import exp, log
from typing import Any

from kvgate.gateway.telemetry.outcome import Outcome
from kvgate.gateway.telemetry.replay import short_digest
from kvgate.lab.results.summary import Collector, Group, RequestResult, Summary
from kvgate.lab.results.text import milliseconds, percent
from kvgate.lab.traffic.arrival import LoggedResult
from kvgate.policies.attainment import percentile
from kvgate.policies.contract.model import Contract, Mode

TTFT_TOLERANCE = 0.2  # of the log's p95
SHARE_TOLERANCE = 0.03
_LEAST_TTFT_GAP_MS = 5.0  # a busy event loop is late by that much
_PACE_TOLERANCE = 0.1
_FEW_REQUESTS = 100
_STEPS_PER_E = 200  # of the histograms of ratios
_UNANSWERED = (Outcome.REFUSED, Outcome.REJECTED, Outcome.FAILED)


@dataclass(frozen=True, slots=True)
class ClassFigures:
    """One class's figures, in the log or in its replay."""

    requests: int = 0
    served: float | None = None  # the share that was not refused, rejected or failed
    attainment: float | None = None
    p95_ttft_ms: float | None = None
    cached: float | None = None  # the share of its prompt tokens

    @classmethod
    def of(cls, group: Group | None) -> "ClassFigures":
        if group is None:
            return cls()
        return cls(
            group.requests,
            1 - sum(group.outcomes[outcome] for outcome in _UNANSWERED) / group.requests,
            group.attainment,
            group.ttft.p95_ms if group.ttft else None,
            group.cached_tokens / group.prompt_tokens if group.prompt_tokens else None,
        )


@dataclass(frozen=True, slots=True)
class ClassComparison:
    """One class in the log, and in the replay."""

    logged: ClassFigures
    replayed: ClassFigures

    def gaps(self) -> Iterator[str]:
        """Each figure that is outside its tolerance."""
        logged, replayed = self.logged, self.replayed
        if not (logged.requests and replayed.requests):
            yield f"{replayed.requests:,} requests against {logged.requests:,}"
        old_ms, new_ms = logged.p95_ttft_ms, replayed.p95_ttft_ms
        if old_ms and new_ms and abs(new_ms - old_ms) > max(TTFT_TOLERANCE * old_ms, _LEAST_TTFT_GAP_MS):
            yield f"a p95 TTFT of {milliseconds(new_ms)} ms against {milliseconds(old_ms)} ({new_ms / old_ms - 1:+.0%})"
        shares = ("within budget", logged.attainment, replayed.attainment), ("served", logged.served, replayed.served)
        for what, old, new in shares:
            if old is not None and new is not None and round(abs(new - old), 9) > SHARE_TOLERANCE:
                yield f"{percent(new)} {what} against {percent(old)}"


@dataclass(frozen=True, slots=True)
class Agreement:
    """A replay beside its own log."""

    classes: Mapping[str, ClassComparison]
    logged_attainment: float | None
    logged_kept: bool
    replay_kept: bool
    differs_by: str | None  # what makes the replay a question about other conditions, so that it need not agree
    likely_cause: str  # if they are compared and disagree

    @property
    def agrees(self) -> bool | None:
        """None if they cannot be compared."""
        return None if self.differs_by else not any(any(each.gaps()) for each in self.classes.values())

    def sentences(self) -> list[str]:
        """The finding, for a reader."""
        own = f"The log itself {'kept' if self.logged_kept else 'missed'} its contract"
        own += f", with {percent(self.logged_attainment)} within budget." if self.logged_attainment is not None else "."
        if self.differs_by:
            return [f"{own} The replay is not compared with it, because {self.differs_by}."]
        if self.agrees:
            within = (
                f"p95 TTFT is within {TTFT_TOLERANCE:.0%}, and its attainment within {100 * SHARE_TOLERANCE:g} points"
            )
            close = [] if self.logged_kept == self.replay_kept else [f"{own} So the verdict is too close to call."]
            return [f"The replay agrees with its log: each class's {within}.", *close]
        gaps = [f"{name} has {', '.join(found)}" for name, each in self.classes.items() if (found := [*each.gaps()])]
        return [
            f"The replay disagrees with its log, so do not rely on it: {'; '.join(gaps)}.",
            own,
            f"Likely cause: {self.likely_cause}.",
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "agrees": self.agrees,
            "message": " ".join(self.sentences()),
            "not_compared": self.differs_by,
            "cause": self.likely_cause if self.agrees is False else None,
            "log_kept": self.logged_kept,
            "classes": {name: asdict(each) | {"gaps": [*each.gaps()]} for name, each in self.classes.items()},
        }


class LogComparer:
    """A builder of an `Agreement` from the results of a replay, in memory that does not grow with their number."""

    def __init__(self, contract: Contract) -> None:
        self._contract = contract
        self._logged = Collector(contract.traffic_classes)
        self._counts: Counter[str] = Counter()
        self._ttft_ratios: Counter[int] = Counter()
        self._tpot_ratios: Counter[int] = Counter()

    def add(self, result: RequestResult) -> None:
        arrival, counts = result.arrival, self._counts
        if (logged := arrival.logged) is None or logged.outcome is None:
            return
        cached = arrival.prompts * min(logged.cached_tokens or 0, arrival.prompt_tokens)
        measured = logged.ttft_s, logged.tpot_s, logged.generated_tokens, cached
        self._logged.add(RequestResult(arrival, logged.outcome, logged.traffic_class, (), logged.reason, *measured))
        counts["lines"] += 1
        counts["other contract"] += not self._fits_contract(logged)
        counts["unnamed contract"] += logged.contract is None
        counts["no prefixes"] += logged.cached_tokens is None
        counts["failed"] += logged.outcome is Outcome.FAILED or logged.reason == "backend_unavailable"
        counts["quota"] += (logged.reason == "quota_exceeded") != (result.reason == "quota_exceeded")
        counts["rule"] += (logged.outcome is Outcome.REJECTED) != (result.outcome is Outcome.REJECTED)
        if logged.generated_tokens and result.generated_tokens:
            counts["logged prefill"] += arrival.prompts * arrival.prompt_tokens - cached
            counts["replayed prefill"] += arrival.prompts * arrival.prompt_tokens - result.cached_tokens
        for ratios, old_s, new_s in (
            (self._ttft_ratios, logged.ttft_s, result.ttft_s),
            (self._tpot_ratios, logged.tpot_s, result.tpot_s),
        ):
            if old_s and new_s:
                ratios[round(_STEPS_PER_E * log(new_s / old_s))] += 1

    def agreement(self, replayed: Summary, differs_by: str | None) -> Agreement | None:
        """None if the traffic was not a request log."""
        if not (lines := self._counts["lines"]):
            return None
        logged = self._logged.summary()
        if other := self._counts["other contract"]:
            part = "it" if other == lines else f"{other:,} of its {lines:,} requests"
            differs_by = differs_by or f"another contract was in force for {part}"
        classes = {
            name: ClassComparison(
                ClassFigures.of(logged.classes.get(name)), ClassFigures.of(replayed.classes.get(name))
            )
            for name in {**logged.classes, **replayed.classes}
        }
        return Agreement(classes, logged.total.attainment, logged.kept, replayed.kept, differs_by, self._cause(classes))

    def _fits_contract(self, logged: LoggedResult) -> bool:
        """A line that names no contract can still show that it had other classes, modes or budgets."""
        if logged.contract not in (None, short_digest(self._contract)):
            return False
        if logged.traffic_class is None:
            return True
        if (its_class := self._contract.traffic_classes.get(logged.traffic_class)) is None:
            return False
        if logged.ttft_s is None or logged.outcome not in (Outcome.WITHIN_BUDGET, Outcome.LATE):
            return True
        if logged.was_observed != (its_class.mode is Mode.OBSERVE):
            return False
        times = (logged.ttft_s, its_class.p95_ttft_ms), (logged.tpot_s, its_class.p95_tpot_ms)
        is_late = any(seconds and budget_ms and seconds > budget_ms / 1000 for seconds, budget_ms in times)
        if logged.outcome is Outcome.WITHIN_BUDGET:
            return not is_late
        return is_late or logged.contract is not None or logged.reason is not None or logged.tpot_s is None

    def _cause(self, classes: Mapping[str, ClassComparison]) -> str:
        counts, ttft, tpot = self._counts, _median(self._ttft_ratios), _median(self._tpot_ratios)
        many = SHARE_TOLERANCE * counts["lines"] / len(classes or [None])
        if counts["failed"] > many:
            return f"the backend was down for {counts['failed']:,} requests or failed them, which is not simulated"
        if counts["quota"] > many:
            return f"quotas ruled otherwise on {counts['quota']:,} requests; a replay starts at 00:00 UTC with all full"
        if counts["rule"] > many:
            unnamed = "the log may be of another contract, or " if counts["unnamed contract"] else ""
            return f"{counts['rule']:,} requests were rejected in only one; {unnamed}the profile's sizes may be wrong"
        if counts["no prefixes"] > many and ttft > 1 + TTFT_TOLERANCE:
            return "the log does not tell which prompts were cached, so the replay computes each in full"
        old, new = counts["logged prefill"], counts["replayed prefill"]
        if abs(new - old) > TTFT_TOLERANCE * old:
            return (
                f"the replay computed {new:,} prompt tokens and the server {old:,}, so their caches differ; "
                "check the size of the KV pool and `prefix_sharing`"
            )
        if abs(tpot - 1) > _PACE_TOLERANCE or abs(ttft - 1) > TTFT_TOLERANCE:
            pace = "slower" if ttft * tpot > 1 else "faster"
            return (
                f"the profile is {pace} than the backend was: the median request has {ttft:.2f} times its logged TTFT "
                f"and {tpot:.2f} times its TPOT. The hardware, its settings or its other load may have changed"
            )
        sizes = {name: each.logged.requests for name, each in classes.items() if any(each.gaps())}
        if sizes and max(sizes.values()) < _FEW_REQUESTS:
            return f"chance, since the median request agrees and a few of only {max(sizes.values())} decide the rest"
        return (
            "the median request agrees, so either the backend stalled at times, or it was so near its capacity that "
            "a few percent of speed decide the slowest"
        )


def _median(ratios: Counter[int]) -> float:
    return exp(percentile(ratios, 50) / _STEPS_PER_E)
