"""The sweep as tables in Markdown: each case's figures, and the targets."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from math import inf
from typing import NamedTuple

from kvgate.lab.results.text import percent
from sweep.cases import AGENTS, MIXED, REASONING, RETRYING
from sweep.results import Point, Points
from sweep.runs import BEST_CAP, NO_ADMISSION

OVERLOADS = 2.0, 3.0  # at which sessions are compared with the best cap
RETRYING_LOAD = 0.5


class Target(NamedTuple):
    goal: str
    found: str
    is_met: bool


def case_tables(points: Points) -> Iterator[str]:
    for (case, replicas), keys in groupby(points, key=lambda key: key[:2]):
        rows = [{"Load": f"{key[2]:g}", "Policy": key[3]} | _cells(points[key]) for key in keys]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = [[row.get(column, "-") for column in columns] for row in rows]
        yield f"### {case} on {replicas}, simulated\n\n{_table(columns, cells)}\n"


def target_table(targets: Sequence[Target]) -> str:
    rows = [[target.goal, target.found, "met" if target.is_met else "MISSED"] for target in targets]
    return f"### Targets\n\n{_table(['Target', 'Simulated', 'Verdict'], rows)}"


def targets_of(points: Points, label: str) -> Iterator[Target]:
    """Those that the points bear on. `label` is that of admission's runs."""
    own = {key[:3]: point for key, point in points.items() if key[3] == label}
    baseline = {key[:3]: point for key, point in points.items() if key[3] == NO_ADMISSION}

    if kept_without := [key for key in own if key in baseline and baseline[key].kept]:
        worse = [
            f"{case} on {replicas} at {load:g}"
            for case, replicas, load in kept_without
            if not own[case, replicas, load].kept
        ]
        found = f"{len(kept_without) - len(worse)} of {len(kept_without)}" + (
            f"; not {', '.join(worse)}" if worse else ""
        )
        yield Target("Kept wherever it is kept with no admission", found, not worse)
    if azure := {load: point for (case, replicas, load), point in own.items() if (case, replicas) == ("azure_conv", 1)}:
        first = min((load for load, point in azure.items() if not point.kept), default=inf)
        yield Target(
            "azure_conv is first missed at load 0.8 or more",
            "at none run" if first == inf else f"{first:g}",
            first >= 0.8,
        )
    for load, least in (0.8, 0.99), (0.9, 0.95):
        if point := own.get((REASONING.name, 1, load)):
            share = min(point.attainments.values())
            yield Target(f"reasoning at {load:g}: {least:.0%} within budget", percent(share), share >= least)
    if point := own.get((MIXED.name, 1, 2.0)):
        work, chats, missed = point.share_of_bound, point.attainments["chat"], point.median("admitted_missed")
        yield Target("mixed at 2: 85% of the bound's work", percent(work), work >= 0.85)
        yield Target("mixed at 2: 95% of chats within budget", percent(chats), chats >= 0.95)
        yield Target("mixed at 2: at most 5% of admitted requests miss", percent(missed), missed <= 0.05)
    for replicas in sorted({replicas for case, replicas, _ in own if case == AGENTS.name}):
        by_load = {key[2]: point for key, point in sorted(own.items()) if key[:2] == (AGENTS.name, replicas)}
        caps = {load: points.get((AGENTS.name, replicas, load, BEST_CAP)) for load in OVERLOADS}
        yield from _session_targets(f"agents on {replicas}", by_load, caps)
    if point := own.get((RETRYING.name, 1, RETRYING_LOAD)):
        wait_ms = point.median("classes", "extract", "p95_wait_ms") or inf
        goal = f"mixed at {RETRYING_LOAD:g}, with retries: p95 wait of a served extraction under 8 s"
        yield Target(goal, f"{_seconds(wait_ms)} s", wait_ms < 8000)


def _session_targets(where: str, by_load: dict[float, Point], caps: dict[float, Point | None]) -> Iterator[Target]:
    finished = {load: point.median("sessions", "finished") for load, point in by_load.items()}
    for load, capped in caps.items():
        if point := by_load.get(load):
            broken = point.broken_share
            yield Target(f"{where} at {load:g}: under 3% of begun sessions break", percent(broken), broken < 0.03)
            if capped:
                best = capped.median("sessions", "finished")
                goal = f"{where} at {load:g}: 90% as many finish as under the best cap"
                yield Target(goal, f"{finished[load]:g} against {best:g}", finished[load] >= 0.9 * best)
    if len(finished) > 1:
        rises = all(fewer <= more for fewer, more in pairwise(finished.values()))
        yield Target(f"{where}: more load never finishes fewer", ", ".join(f"{n:g}" for n in finished.values()), rises)


def _cells(point: Point) -> dict[str, str]:
    def by_class(figure: str) -> list[float | None]:
        return [point.median("classes", name, figure) for name in point.attainments]

    cells = {
        "Runs": str(len(point.runs)),
        "Contract": "kept" if point.kept else "missed",
        **{name: percent(share) for name, share in point.attainments.items()},
        "Admitted, then missed": " / ".join(map(percent, by_class("admitted_missed"))),
        "p95 refusal, s": " / ".join(map(_seconds, by_class("p95_refusal_ms"))),
        "p95 wait, s": " / ".join(map(_seconds, by_class("p95_wait_ms"))),
        "Work of the bound": percent(point.share_of_bound),
    }
    if point.median("sessions", "offered"):
        cells |= {f"Sessions {end}": f"{point.median('sessions', end):g}" for end in point.runs[0]["sessions"]}
    return cells | ({"Cap": f"{cap:g}"} if (cap := point.median("cap")) else {})


def _seconds(milliseconds: float | None) -> str:
    return "-" if milliseconds is None else f"{milliseconds / 1000:.1f}"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(columns, *rows, strict=True)]
    lines = [columns, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
