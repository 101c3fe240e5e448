"""Simulations of the busiest stretch of traffic, and the search for how much more of it a contract takes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from math import ceil, sqrt

from kvgate.costs.profile import Profile
from kvgate.costs.step import NO_WORK, StepCosts
from kvgate.lab.results import Outcome, RequestResult, Summary
from kvgate.lab.simulator import Hardware, Replay
from kvgate.lab.suggest.survey import Stretch
from kvgate.lab.traffic import Arrival
from kvgate.policies.attainment import p95_ms
from kvgate.policies.contract.model import Contract, Quotas, Terms

MOST_RATE = 1000.0
_LEAST_RATE = 0.001
_PRECISION = 1.15  # between a rate that is kept and one that is not
_SUSTAINED_REQUESTS = 250
_SUSTAINED_BUDGETS = 5  # a run that is shorter than this many of its TTFT budgets could hide a growing queue

# A wait is a backlog once it is longer than all of these.
_LEAST_BACKLOG_S = 2.0
_BACKLOG_IN_REPLIES = 2
_BACKLOG_SHARE, _SURE_BACKLOG_S = 0.1, 30.0  # of the stretch, up to that long


@dataclass(frozen=True, slots=True)
class StretchResult:
    """One simulation, at `rate` times the traffic."""

    rate: float
    summary: Summary
    busy_percent: Mapping[str, float]
    peak_kv_percent: Mapping[str, float]
    has_backlog: bool


@dataclass(frozen=True, slots=True)
class RateBounds:
    """The highest rate at which a contract was kept, and the lowest at which it was not."""

    kept_rate: float | None  # None if at none
    missed: StretchResult | None  # None if it was kept at MOST_RATE


@dataclass(frozen=True, slots=True)
class StretchSimulator:
    """The busiest stretch, and the fleet to play it on."""

    stretch: Stretch
    profiles: Mapping[str, Profile]
    hardware: Mapping[str, Hardware]
    progress: Callable[[float, str], None]

    def run(self, contract: Contract, rate: float = 1.0, label: str = "") -> StretchResult:
        served: list[tuple[Arrival, str, float]] = []

        def on_result(_: int, result: RequestResult) -> None:
            if result.backend and result.ttft_s is not None and not result.arrival.batch:
                served.append((result.arrival, result.backend, result.ttft_s))

        detail = f"{label} at {rate:.3g} times the traffic"
        replay = Replay(self.stretch, rate, progress=lambda share, _: self.progress(share, detail))
        result = replay.run(contract, self.hardware, on_result)
        busy = {name: use.busy_percent for name, use in result.backends.items()}
        kv = {name: use.peak_kv_percent for name, use in result.backends.items()}
        return StretchResult(rate, result.summary, busy, kv, self.shows_backlog(served, rate))

    def shows_backlog(self, served: Iterable[tuple[Arrival, str, float]], rate: float = 1.0) -> bool:
        """Whether requests, each with its backend and its TTFT, came faster than they were served."""
        waits_s, alone_s = [], []
        for arrival, backend, ttft_s in served:
            costs = self.profiles[backend].costs
            waits_s.append(ttft_s - (prefill_s := lone_ttft_s(costs, arrival.prompt_tokens)))
            alone_s.append(prefill_s + arrival.output_tokens * lone_tpot_s(costs, arrival.prompt_tokens))
        share_s = min(_BACKLOG_SHARE * self.stretch.seconds(rate), _SURE_BACKLOG_S)
        most_s = max(_LEAST_BACKLOG_S, _BACKLOG_IN_REPLIES * (p95_ms(alone_s) or 0) / 1000, share_s)
        return (p95_ms(waits_s) or 0) / 1000 > most_s

    def headroom(self, contract: Contract, kept_rate: float | None, missed: StretchResult | None = None) -> RateBounds:
        """Goes on from a rate that is known to be kept, or one that is not, or both."""
        while missed is None or kept_rate is None or missed.rate > _PRECISION * kept_rate:
            if missed and kept_rate:
                rate = sqrt(kept_rate * missed.rate)
            elif missed:
                rate = missed.rate / 2
            else:
                rate = min(max(2.0, (kept_rate or 1.0) ** 0.5) * (kept_rate or 1.0), MOST_RATE)
            if rate == kept_rate or rate < _LEAST_RATE:
                break
            trial = self._sustained(contract, rate).run(contract, rate, "the limit")
            if trial.summary.has_capacity:
                kept_rate = rate
            else:
                missed = trial
        return RateBounds(kept_rate, missed)

    def _sustained(self, contract: Contract, rate: float) -> "StretchSimulator":
        """A few requests fit any budget however fast they come, so they are played again and again."""
        stretch = self.stretch
        budget_ms = min((each.p95_ttft_ms for each in contract.traffic_classes.values() if each.p95_ttft_ms), default=0)
        for_time = _SUSTAINED_BUDGETS * budget_ms / 1000 / (stretch.seconds(rate) or 1.0)
        copies = ceil(max(_SUSTAINED_REQUESTS / len(stretch.requests), for_time))
        return replace(self, stretch=replace(stretch, copies=min(copies, stretch.most_copies)))


def without_quotas(contract: Contract) -> Contract:
    """A rejection is no miss, so quotas would hide the limits of the hardware."""

    def freed(terms: Terms) -> Terms:
        return replace(terms, quotas=Quotas(max_kv_percent=terms.quotas.max_kv_percent))

    tenants = {name: replace(tenant, terms=freed(tenant.terms)) for name, tenant in contract.tenants.items()}
    return replace(contract, tenants=tenants, plans={name: freed(terms) for name, terms in contract.plans.items()})


def served_nobody(summary: Summary) -> bool:
    return summary.total.outcomes[Outcome.REJECTED] == summary.total.requests


def lone_ttft_s(costs: StepCosts, prompt_tokens: int) -> float:
    return costs.of_step(NO_WORK.with_chunk(0, prompt_tokens))


def lone_tpot_s(costs: StepCosts, context_tokens: float) -> float:
    return costs.of_step(costs.decoding(1, context_tokens))
