"""Recorded traffic."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from kvgate.lab.traffic.arrival import Arrival


class Trace:
    def __init__(self, arrivals: Iterable[Arrival], notes: Sequence[str] = ()) -> None:
        """At least one arrival, in any order and from any origin of time."""
        self._arrivals = sorted(arrivals, key=lambda arrival: arrival.at_s)
        self.notes = notes

    def arrivals(self, rate: float = 1.0, seed: int = 0) -> Iterator[Arrival]:
        first_s = self._arrivals[0].at_s
        return (replace(arrival, at_s=(arrival.at_s - first_s) / rate) for arrival in self._arrivals)

    def seconds(self, rate: float = 1.0) -> float:
        return (self._arrivals[-1].at_s - self._arrivals[0].at_s) / rate
