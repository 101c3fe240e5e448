"""Recorded traffic. It is read once into sorted runs in a temporary file, so memory does not grow with its length."""

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from itertools import islice
from math import inf
from random import Random
from typing import NamedTuple

from kvgate.lab.traffic.arrival import Arrival

_RUN_ARRIVALS = 2048


class _Run(NamedTuple):
    first_s: float
    offset: int


class Trace:
    def __init__(
        self,
        arrivals: Iterable[Arrival],
        notes: Sequence[str] = (),
        complete: Callable[[Arrival, Random], Arrival] = lambda arrival, _: arrival,
    ) -> None:
        """In any order and from any origin of time. `complete` fills in what the record does not tell."""
        self.notes = notes
        self.requests = 0
        self._complete = complete
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the trace
        weakref.finalize(self, self._file.close)
        self._runs: list[_Run] = []
        self._last_s = -inf
        rest = iter(arrivals)
        while run := sorted(islice(rest, _RUN_ARRIVALS), key=lambda arrival: arrival.at_s):
            self._runs.append(_Run(run[0].at_s, self._file.tell()))
            self.requests += len(run)
            self._last_s = max(self._last_s, run[-1].at_s)
            pickle.dump(run, self._file)
        self._runs.sort()

    def arrivals(self, rate: float = 1.0, seed: int = 0) -> Iterator[Arrival]:
        rng = Random(seed)
        for arrival in self._in_order():
            # Rounded, since the last digits of a Unix time are noise, and would make the origin matter.
            at_s = round(arrival.at_s - self._runs[0].first_s, 6) / rate
            yield replace(self._complete(arrival, rng), at_s=at_s)

    def seconds(self, rate: float = 1.0) -> float:
        return round(self._last_s - self._runs[0].first_s, 6) / rate

    def _in_order(self) -> Iterator[Arrival]:
        heap: list[tuple[float, int, int, Arrival]] = []
        for run in self._runs:
            while heap and heap[0][0] < run.first_s:
                yield heappop(heap)[-1]
            self._file.seek(run.offset)
            for index, arrival in enumerate(pickle.load(self._file)):
                heappush(heap, (arrival.at_s, run.offset, index, arrival))
        while heap:
            yield heappop(heap)[-1]
