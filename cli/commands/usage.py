"""Add up the requests, tokens and cost in request logs."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from kvgate.cli.output import ProgressBar, check_html_path, write_html
from kvgate.lab.reports.usage import usage_html
from kvgate.lab.usage.formats import as_csv, as_json, as_text
from kvgate.lab.usage.log import Omission, UsageLog
from kvgate.lab.usage.period import Period
from kvgate.lab.usage.tally import DIMENSIONS, UsageTally
from kvgate.policies.contract.diagnostics import printable, quote

_NAMED_LOGS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", nargs="+", metavar="LOG", help="a request log, gzipped or not; - is standard input")
    add(
        "--by",
        type=_dimensions,
        action="extend",
        metavar="NAMES",
        help=f"what to group by, with commas between: {', '.join(DIMENSIONS)}; default: tenant",
    )
    add("--since", metavar="WHEN", help="the first month or day to count, in UTC, or a time")
    add("--until", metavar="WHEN", help="the last month or day to count, in UTC, or a time")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print JSON")
    add("--csv", action="store_true", help="print CSV")
    add("--html", type=Path, metavar="FILE", help="write a report, as one self-contained page")


def run(args: argparse.Namespace) -> int:
    period = Period.between(args.since, args.until)
    check_html_path(args.html, *args.logs)
    with closing(UsageTally(list(dict.fromkeys(args.by or ["tenant"])), period)) as tally:
        with ProgressBar("Reading") as progress:
            tally.read(log := UsageLog(args.logs, progress))
        notes = [*log.notes(), *tally.notes()]
        if args.html:
            is_whole = log.left_out.keys() <= {Omission.OTHER_OUTPUT, Omission.REPEATED}
            write_html(args.html, usage_html(tally, _facts(args), notes, is_whole=is_whole))
        elif args.json:
            _print(as_json(tally, {why: log.left_out[why] for why in Omission}, notes))
        else:
            _print(as_csv(tally, is_for_a_terminal=sys.stdout.isatty()) if args.csv else as_text(tally))
    for note in notes:
        print(printable(note), file=sys.stderr)
    return 0


def _print(lines: Iterator[str]) -> None:
    """Many at a time, since standard output may have no buffer."""
    while piece := "".join(islice(lines, 1000)):
        print(piece, end="", flush=True)


def _dimensions(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in DIMENSIONS:
            raise argparse.ArgumentTypeError(f"{quote(name)} is not one of {', '.join(DIMENSIONS)}")
    return names


def _facts(args: argparse.Namespace) -> dict[str, str]:
    logs = ", ".join("standard input" if log == "-" else log for log in args.logs[:_NAMED_LOGS])
    more = f" and {len(args.logs) - _NAMED_LOGS:,} more" if len(args.logs) > _NAMED_LOGS else ""
    facts = {"Logs": logs + more, "Since": args.since, "Until": args.until}
    return {name: value for name, value in facts.items() if value}
