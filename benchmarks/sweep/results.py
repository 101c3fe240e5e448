"""The results file, with a line of JSON for each finished run, and medians over its seeds."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median

from kvgate.lab.results.summary import TARGET_ATTAINMENT
from sweep.cases import Case
from sweep.runs import Figures, Run

_digest = cache(Case.digest)


@dataclass(frozen=True)
class Point:
    """The runs that differ only in their seed."""

    runs: list[Figures]

    def median(self, *path: str) -> float | None:
        """Of the runs that have the figure."""
        values = self.runs
        for key in path:
            values = [each[key] for each in values if each.get(key) is not None]
        return median(values) if values else None

    @property
    def attainments(self) -> dict[str, float]:
        names = dict.fromkeys(name for run in self.runs for name in run["classes"])
        return {name: self.median("classes", name, "attainment") for name in names}

    @property
    def share_of_bound(self) -> float:
        return median(run["goodput"] / run["bound"] for run in self.runs)

    @property
    def broken_share(self) -> float:
        """Of the sessions that began."""
        counts = [run["sessions"] for run in self.runs]
        return median(each["broken"] / max(each["broken"] + each["finished"], 1) for each in counts)

    @property
    def kept(self) -> bool:
        """The simulator's verdict, on the medians."""
        return min(1 - self.broken_share, *self.attainments.values() or [0]) >= TARGET_ATTAINMENT


Points = dict[tuple[str, int, float, str], Point]  # by case, replicas, load and policy


class ResultsFile:
    """Runs are only ever appended, so a sweep may be stopped at any time, and two may share a file."""

    def __init__(self, path: Path) -> None:
        """Raises ValueError."""
        self._path = path
        self._figures: dict[str, Figures] = {}
        for number, line in enumerate(path.read_text().splitlines() if path.exists() else [], 1):
            try:
                record = json.loads(line)
                self._figures[json.dumps(record["run"])] = record["figures"]
            except (ValueError, KeyError, TypeError):
                raise ValueError(f"{path}:{number}: this is not a run of the sweep") from None

    def has(self, run: Run) -> bool:
        return json.dumps(_key(run)) in self._figures

    def add(self, run: Run, figures: Figures) -> None:
        self._figures[json.dumps(_key(run))] = figures
        with self._path.open("a") as file:
            file.write(json.dumps({"run": _key(run), "figures": figures}) + "\n")

    def points(self, runs: Iterable[Run]) -> Points:
        """Of those runs that have finished."""
        points: Points = defaultdict(lambda: Point([]))
        for run in filter(self.has, runs):
            points[run.case.name, run.replicas, run.load, run.policy].runs.append(self._figures[json.dumps(_key(run))])
        return dict(points)


def _key(run: Run) -> dict[str, object]:
    return run._asdict() | {"case": run.case.name, "load": float(run.load), "inputs": _digest(run.case)}
