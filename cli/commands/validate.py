"""Check contracts, and report every problem in them."""

import argparse
import sys

from kvgate.cli.reports import FORMATS, Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a contract")
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: %(default)s")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too; notes never fail")


def run(args: argparse.Namespace) -> int:
    verdicts = [_judge(file, strict=args.strict) for file in dict.fromkeys(args.files)]
    for verdict in verdicts:
        if verdict.read_error:
            print(f"kvgate validate: {verdict.read_error}", file=sys.stderr)
    if report := FORMATS[args.format](verdicts):
        print(report)
    if any(verdict.read_error for verdict in verdicts):
        return 2
    return 0 if all(verdict.passed for verdict in verdicts) else 1


def _judge(file: str, *, strict: bool) -> Verdict:
    from kvgate.policies.contract.diagnostics import printable
    from kvgate.policies.contract.load import check_file

    try:
        checked = check_file(file)
    except OSError as error:
        return Verdict(file, passed=False, read_error=printable(f"cannot read {file}: {error.strerror}"))
    failing = ("error", "warning") if strict else ("error",)
    passed = not any(diagnostic.severity in failing for diagnostic in checked.diagnostics)
    return Verdict(file, passed, checked.diagnostics, checked.contract.digest if checked.contract else None)
