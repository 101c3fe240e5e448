"""Turns the lines that `overload.py` printed into a table of medians over seeds, and a chart."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

Run = dict[str, Any]

_OFFERED = ("within_budget", "late", "refused", "failed")
_RATES = (1, 2, 3)
_SERIES = {"rate": ("kvgate", "#1a7f64"), "fcfs": ("first come, first served, with a fixed cap", "#9aa3ad")}
_PANELS = {None: "All requests", "chat_short": "Chats (high priority)"}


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


def chart(by_case: dict[str, list[Run]]) -> str:
    def text(x: float, y: float, words: str, style: str = 'text-anchor="middle"') -> str:
        return f'<text x="{x}" y="{y}" {style}>{words}</text>'

    floor, full_height, bar = 270, 170, 40
    parts = [text(20, 28, "Served whole and within budget, as a share of requests offered", 'font-weight="600"')]
    for index, (label, colour) in enumerate(_SERIES.values()):
        parts.append(f'<rect x="{20 + 90 * index}" y="40" width="12" height="12" fill="{colour}"/>')
        parts.append(text(38 + 90 * index, 51, label, ""))
    for panel, (group, title) in enumerate(_PANELS.items()):
        left = 20 + 370 * panel
        parts.append(f'<path d="M{left} {floor}h340" stroke="#57606a"/>')
        parts.append(text(left + 170, floor + 42, title, 'text-anchor="middle" font-weight="600"'))
        for column, rate in enumerate(_RATES):
            x = left + 20 + 110 * column
            parts.append(text(x + bar, floor + 18, f"rate {rate}"))
            for offset, (series, (_, colour)) in enumerate(_SERIES.items()):
                share = share_within_budget(by_case[f"{series}-{rate}"], group)
                top, at = round(floor - full_height * share), x + bar * offset
                parts.append(f'<rect x="{at + 1}" y="{top}" width="{bar - 2}" height="{floor - top}" fill="{colour}"/>')
                parts.append(text(at + bar / 2, top - 6, f"{share:.0%}"))
    opening = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="750" height="330" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, '<rect width="750" height="330" rx="6" fill="#fff"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--chart", type=Path, help="write an SVG here; needs the rate and fcfs cases at 1, 2 and 3")
    args = parser.parse_args()
    by_case = defaultdict(list)
    for run in map(json.loads, args.runs.read_text().splitlines()):
        by_case[run["case"]].append(run)
    print_table(by_case)
    if args.chart:
        if missing := [case for series in _SERIES for rate in _RATES if (case := f"{series}-{rate}") not in by_case]:
            parser.error(f"the chart needs runs of {', '.join(missing)}")
        args.chart.write_text(chart(by_case))


if __name__ == "__main__":
    main()
