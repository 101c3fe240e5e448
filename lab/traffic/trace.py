"""Recorded traffic, and the notes on what its reader assumed."""

import pickle
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from itertools import islice
from math import inf
from random import Random
from typing import NamedTuple

from kvgate.lab.traffic.arrival import Arrival

_RUN_ARRIVALS = 2048

EMPTY_PROMPT = "a request with no prompt tokens is left out"
EMPTY_REPLY = "a reply of no tokens is replayed as one token"


class _Run(NamedTuple):
    first_s: float
    offset: int


class Trace:
    """A recorded trace. It is kept as sorted runs in a temporary file, so memory does not grow with its length."""

    def __init__(
        self,
        arrivals: Iterable[Arrival],
        complete: Callable[[Iterator[Arrival], Random], Iterator[Arrival]] = lambda arrivals, _: arrivals,
    ) -> None:
        """In any order and from any origin of time. `complete` fills in what the record does not tell."""
        self.notes: Sequence[str] = ()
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
        for arrival in self._complete(self._in_order(), Random(seed)):
            # Rounded, since the last digits of a Unix time are noise, and would make the origin matter.
            at_s = round(arrival.at_s - self._runs[0].first_s, 6) / rate
            # Turns that waited for their replies would hold a faster trace back, and hide the load that was asked for.
            yield replace(arrival, at_s=at_s, follows_reply=arrival.follows_reply and rate <= 1)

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


class Notes:
    """Notes on what a reader assumed or left out. Each is given once, with its first line and its count."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._rows: Counter[str] = Counter()
        self._first_lines: dict[str, int] = {}

    def add(self, line: int, what: str) -> None:
        self._rows[what] += 1
        self._first_lines.setdefault(what, line)

    def messages(self) -> list[str]:
        return [
            f"{self._file}:{self._first_lines[what]}: {what}" + (f" ({rows:,} rows in all)" if rows > 1 else "")
            for what, rows in self._rows.items()
        ]
