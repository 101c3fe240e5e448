"""A server's capacity, the contract that admits everything, and what each class gets from a server."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from harness.serving import Timing, offer, serve, verdict
from kvgate.lab.traffic import Arrival, SteadySource, generate

Classes = Mapping[str, Mapping[str, Any]]
Exchange = tuple[Arrival, Timing]

_HOUR_MS = 3_600_000


@dataclass(frozen=True)
class Attainment:
    """Of one class. A p95 of no requests is None."""

    outcomes: dict[str, int]
    p95_ttft_s: float | None
    p95_tpot_s: float | None
    p95_refusal_s: float | None

    @property
    def offered(self) -> int:
        return sum(self.outcomes.values())

    @property
    def share(self) -> float:
        return self.outcomes["within_budget"] / self.offered

    def __str__(self) -> str:
        parts = [f"{self.share:.1%} in budget, {self.outcomes['late']} late"]
        if self.p95_ttft_s is not None:
            parts.append(f"p95 {1e3 * self.p95_ttft_s:,.0f} and {1e3 * self.p95_tpot_s:.1f} ms")
        if self.outcomes["failed"]:
            parts.append(f"{self.outcomes['failed']} failed")
        return "; ".join(parts)

    def refusals(self) -> str:
        if self.p95_refusal_s is None:
            return "none refused"
        return f"{self.outcomes['refused']:,} refused, after {1e3 * self.p95_refusal_s:,.0f} ms at p95"


def attainments(exchanges: Sequence[Exchange], classes: Classes) -> dict[str, Attainment]:
    """Of each class that was offered a request, judged by the budgets in `classes`."""
    found = {}
    for name in classes:
        if judged := [(verdict(a, timing, classes), timing) for a, timing in exchanges if a.traffic_class == name]:
            counts, served = Counter(outcome for outcome, _ in judged), served_of(exchanges, name)
            found[name] = Attainment(
                {outcome: counts[outcome] for outcome in ("within_budget", "late", "refused", "failed")},
                percentile([timing.first_token_s for timing in served], 0.95),
                percentile([timing.tpot_s for timing in served], 0.95),
                percentile([timing.ended_s for outcome, timing in judged if outcome == "refused"], 0.95),
            )
    return found


def served_of(exchanges: Iterable[Exchange], traffic_class: str) -> list[Timing]:
    return [t for arrival, t in exchanges if arrival.traffic_class == traffic_class and t.first_token_s is not None]


def percentile(values: list[float], share: float) -> float | None:
    return sorted(values)[ceil(share * len(values)) - 1] if values else None


def play(port: int, arrivals: list[Arrival], more: Mapping[str, object] | None = None) -> list[Exchange]:
    return list(zip(arrivals, asyncio.run(offer(port, arrivals, more)), strict=True))


def admitting_all(classes: Classes, *, by_priority: bool = False) -> Classes:
    """As a server with no gateway does: it has no budgets, and no end to its patience."""
    kept = {"max_prompt_tokens", "max_output_tokens"} | ({"priority"} if by_priority else set())
    return {
        name: {key: each[key] for key in each if key in kept} | {"max_queue_ms": _HOUR_MS}
        for name, each in classes.items()
    }


def seconds_to_clear(port: int, arrivals: list[Arrival], more: Mapping[str, object] | None = None) -> float:
    """When they all come at once."""
    timings = [timing for _, timing in play(port, [replace(arrival, at_s=0) for arrival in arrivals], more)]
    if unserved := [timing for timing in timings if not timing.output_tokens]:
        raise SystemExit(f"capacity is unknown, since {len(unserved)} requests were not served: {unserved[0]}")
    return max(timing.ended_s for timing in timings)


def rate_at_capacity(contract: Mapping[str, Any], mix: Sequence[SteadySource], seconds: float) -> float:
    """The multiple of the mix's rates that its backend can just serve, from a burst of that many seconds' requests.

    Each has its source's mean sizes, so that a small burst is a fair sample.
    """

    def mean_of(bounds: tuple[int, int]) -> tuple[int, int]:
        return sum(bounds) // 2, sum(bounds) // 2

    typical = [replace(s, prompt_tokens=mean_of(s.prompt_tokens), output_tokens=mean_of(s.output_tokens)) for s in mix]
    with serve({**contract, "traffic_classes": admitting_all(contract["traffic_classes"])}) as port:
        return seconds / seconds_to_clear(port, generate(typical, seconds, seed=0))
