"""Generated traffic: streams of Poisson arrivals, drawn as they are needed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from heapq import merge
from itertools import accumulate
from math import log
from random import Random
from statistics import NormalDist

from kvgate.lab.traffic.arrival import Arrival, Prefix

_Z_95 = NormalDist().inv_cdf(0.95)
MAX_VARIANTS = 1_000_000


@dataclass(frozen=True, slots=True)
class Lengths:
    """Even from `least` to `most`, or log-normal within them if it has a median."""

    least: int
    most: int
    median: int | None = None
    p95: int | None = None

    def draw(self, rng: Random) -> int:
        if self.median is None or self.p95 is None:
            return rng.randint(self.least, self.most)
        drawn = rng.lognormvariate(log(self.median), log(self.p95 / self.median) / _Z_95)
        return min(max(round(drawn), self.least), self.most)


@dataclass(frozen=True, slots=True)
class Bursts:
    """Each period ends with one."""

    every_s: float = 1.0
    for_s: float = 0.0
    times: float = 1.0

    def stretch(self, steady_s: float) -> float:
        """When as many requests have come as would in `steady_s` without bursts."""
        calm_s = self.every_s - self.for_s
        periods, rest_s = divmod(steady_s, calm_s + self.times * self.for_s)
        return periods * self.every_s + min(rest_s, calm_s) + max(rest_s - calm_s, 0) / self.times


@dataclass(frozen=True, slots=True)
class Stream:
    name: str
    per_second: float
    prompt_tokens: Lengths
    output_tokens: Lengths
    template: Arrival  # what all its requests have in common
    tenants: Mapping[str, float]  # with their shares
    bursts: Bursts
    cancel_share: float
    cancel_within_s: float
    prefix_tokens: int
    prefix_variants: int

    def arrivals(self, seconds: float, rate: float, seed: int, first_variant: int) -> Iterator[Arrival]:
        # Seeded by name, so that adding a stream leaves the others as they were.
        rng, steady_s = Random(f"{seed} {self.name}"), 0.0
        tenants, shares = list(self.tenants), list(accumulate(self.tenants.values()))
        while (at_s := self.bursts.stretch(steady_s := steady_s + rng.expovariate(self.per_second * rate))) < seconds:
            output, variant = self.output_tokens.draw(rng), first_variant + rng.randrange(self.prefix_variants)
            stay_s = rng.uniform(0, self.cancel_within_s)
            yield replace(
                self.template,
                at_s=at_s,
                prompt_tokens=self.prompt_tokens.draw(rng),
                output_tokens=output,
                max_tokens=self.template.max_tokens or output,
                tenant=rng.choices(tenants, cum_weights=shares)[0],
                leaves_after_s=stay_s if rng.random() < self.cancel_share else None,
                prefix=Prefix((variant,), self.prefix_tokens) if self.prefix_tokens else None,
            )


class Mix:
    notes: Sequence[str] = ()

    def __init__(self, streams: Sequence[Stream], seconds: float) -> None:
        self._streams, self._seconds = streams, seconds

    def arrivals(self, rate: float = 1.0, seed: int = 0) -> Iterator[Arrival]:
        each = [s.arrivals(self._seconds, rate, seed, at * MAX_VARIANTS) for at, s in enumerate(self._streams)]
        return iter(merge(*each, key=lambda arrival: arrival.at_s))

    def seconds(self, rate: float = 1.0) -> float:
        return self._seconds
