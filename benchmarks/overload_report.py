"""Turns the lines that `overload.py` and `fronting.py` printed into a table of medians over seeds, and a chart."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

Run = dict[str, Any]

_OFFERED = ("within_budget", "late", "refused", "failed")
_GROUPS = {None: "all", "chat_short": "chats", "structured_extraction": "extracts", "long_summary": "summaries"}
_COLOURS = "#1a7f64", "#9aa3ad"
# By title: each case, with its legend.
_PANELS = {
    "kvgate's engine, at about 3 times its capacity": {"rate-3": "kvgate", "fcfs-3": "first come, first served"},
    "vLLM, at about twice its capacity": {"kvgate-2": "behind kvgate", "alone-2": "alone, tuned"},
}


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

    floor, full_height, bar = 290, 170, 36
    parts = [text(20, 28, "Served whole and within budget, as a share of requests offered", 'font-weight="600"')]
    for panel, (title, legends) in enumerate(_PANELS.items()):
        left = 20 + 370 * panel
        parts += [text(left, 58, title, ""), f'<path d="M{left} {floor}h340" stroke="#57606a"/>']
        parts += [text(left + 42 + 85 * column, floor + 18, name) for column, name in enumerate(_GROUPS.values())]
        for side, ((case, legend), colour) in enumerate(zip(legends.items(), _COLOURS, strict=True)):
            parts.append(f'<rect x="{left + 130 * side}" y="69" width="12" height="12" fill="{colour}"/>')
            parts.append(text(left + 18 + 130 * side, 80, legend, ""))
            for column, group in enumerate(_GROUPS):
                share = share_within_budget(by_case[case], group)
                top, at = round(floor - full_height * share), left + 6 + 85 * column + bar * side
                parts.append(f'<rect x="{at + 1}" y="{top}" width="{bar - 2}" height="{floor - top}" fill="{colour}"/>')
                parts.append(text(at + bar / 2, top - 6, f"{share:.0%}", 'text-anchor="middle" font-size="12"'))
    opening = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="750" height="330" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, '<rect width="750" height="330" rx="6" fill="#fff"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--chart", type=Path, help="write an SVG here; needs rate-3, fcfs-3 and fronting.py's runs")
    args = parser.parse_args()
    by_case = defaultdict(list)
    for run in map(json.loads, args.runs.read_text().splitlines()):
        by_case[run["case"]].append(run)
    print_table(by_case)
    if args.chart:
        if missing := [case for legends in _PANELS.values() for case in legends if case not in by_case]:
            parser.error(f"the chart needs runs of {', '.join(missing)}")
        args.chart.write_text(chart(by_case))


if __name__ == "__main__":
    main()
