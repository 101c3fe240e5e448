"""Traffic as sizes and times, with no text."""

from collections.abc import Iterable
from dataclasses import dataclass
from random import Random


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    prompt_tokens: int
    output_tokens: int  # where the reply ends by itself, if max_tokens lets it
    max_tokens: int | None = None
    traffic_class: str | None = None
    tenant: str = "default"
    deadline_ms: float | None = None
    leaves_after_s: float | None = None  # the client hangs up


@dataclass(frozen=True, slots=True)
class Source:
    """A steady kind of traffic. Sizes are drawn evenly from the ranges, and every reply runs to its max_tokens."""

    traffic_class: str
    per_second: float
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    tenant: str = "default"


def generate(sources: Iterable[Source], seconds: float, seed: int, rate: float = 1.0) -> list[Arrival]:
    """Poisson arrivals, given that their number is the expected one."""
    rng = Random(seed)
    arrivals = []
    for source in sources:
        for _ in range(round(source.per_second * rate * seconds)):
            prompt, output = rng.randint(*source.prompt_tokens), rng.randint(*source.output_tokens)
            arrivals.append(
                Arrival(rng.uniform(0, seconds), prompt, output, output, source.traffic_class, source.tenant)
            )
    return sorted(arrivals, key=lambda arrival: arrival.at_s)
