"""One request's result, and the summary of many."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kvgate.gateway.telemetry.outcome import Outcome
from kvgate.lab.traffic.arrival import Arrival

FORMAT_VERSION = 1
PROMISED_SHARE = 0.95


@dataclass(frozen=True, slots=True)
class Sample:
    """One try. A retry is a request of its own, as it is to the gateway."""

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


@dataclass(frozen=True, slots=True)
class Latency:
    """Nearest-rank percentiles, at most 0.5% too high."""

    p50_ms: float
    p95_ms: float
    p99_ms: float


@dataclass(frozen=True, slots=True)
class Group:
    """Some of the requests: a class, a tenant, a prompt size, a stretch of time, or all."""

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
        return self.attainment >= PROMISED_SHARE


@dataclass(frozen=True, slots=True)
class Budget:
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
    seconds: float  # until the last arrival
    budgets: Mapping[str, Budget]
    total: Group
    classes: Mapping[str, Group]  # those with requests, in the contract's order
    tenants: Mapping[str, Group]  # the busiest first
    prompt_sizes: Mapping[str, Group]  # the smallest first
    timeline: Sequence[Slot]  # equal slots with no gaps

    @property
    def missed(self) -> list[str]:
        """The classes that did not get their promise, the worst first."""
        missed = [name for name, group in self.classes.items() if not group.kept]
        return sorted(missed, key=lambda name: self.classes[name].attainment or 0)

    @property
    def kept(self) -> bool:
        return self.total.outcomes[Outcome.WITHIN_BUDGET] > 0 and not self.missed

    def as_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "kept": self.kept, "missed": self.missed, **asdict(self)}
