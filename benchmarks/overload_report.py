"""Turns the lines that `overload.py` and `fronting.py` printed into a table of medians over seeds."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

Run = dict[str, Any]

_OFFERED = ("within_budget", "late", "refused", "failed")


def count(run: Run, group: str | None, *outcomes: str) -> int:
    groups = [counts for name, counts in run["groups"].items() if group in (None, name)]
    return sum(counts.get(outcome, 0) for counts in groups for outcome in outcomes)


def share_within_budget(runs: list[Run], group: str | None) -> float:
    return median(count(run, group, "within_budget") / count(run, group, *_OFFERED) for run in runs)


def print_table(by_case: dict[str, list[Run]]) -> None:
    print("| Case | Traffic | Offered | Within budget | Late | Refused | Failed | Tokens within budget |")
    print("| --- " * 8 + "|")
    for case, runs in by_case.items():

        def middle(figure: Callable[[Run], float], runs: list[Run] = runs) -> str:
            return f"{median(map(figure, runs)):,.0f}"

        for group in [*sorted(runs[0]["groups"]), None]:
            offered, late, refused, failed, tokens = (
                middle(lambda run, outcomes=outcomes, group=group: count(run, group, *outcomes))
                for outcomes in (_OFFERED, ["late"], ["refused"], ["failed"], ["tokens"])
            )
            kept = f"{share_within_budget(runs, group):.0%}"
            print(f"| {case} | {group or 'all'} | {offered} | {kept} | {late} | {refused} | {failed} | {tokens} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    args = parser.parse_args()
    by_case = defaultdict(list)
    for run in map(json.loads, args.runs.read_text().splitlines()):
        by_case[run["case"]].append(run)
    print_table(by_case)


if __name__ == "__main__":
    main()
