"""Steady traffic of an exact size, for benchmarks and tests."""

from collections.abc import Iterable
from dataclasses import dataclass
from random import Random

from kvgate.lab.traffic.arrival import Arrival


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
