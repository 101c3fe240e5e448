"""Check contracts, and report every problem in them."""

import argparse
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvgate.cli.failure import fail
from kvgate.cli.fleet import add_fleet_arguments, check_fleet_names, replica_counts
from kvgate.cli.profiles import ProfileOptions
from kvgate.cli.reports import FORMATS, Verdict
from kvgate.costs.profile import ProfileError

if TYPE_CHECKING:
    from kvgate.policies import Contract
    from kvgate.policies.contract.diagnostics import Finding
    from kvgate.policies.sizing import Sizing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a contract")
    parser.add_argument("--format", choices=FORMATS, default="text", help="default: %(default)s")
    parser.add_argument("--json", action="store_const", const="json", dest="format", help="short for --format json")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too; notes never fail")
    add_fleet_arguments(parser, required=False)


def run(args: argparse.Namespace) -> int:
    if args.replicas and not args.profile:
        return fail("validate", "--replicas needs a --profile, which says what one replica can do")
    try:
        hardware = _Hardware(args)
        verdicts = [_judge(file, hardware, strict=args.strict) for file in dict.fromkeys(args.files)]
        if all(verdict.digest for verdict in verdicts):  # a contract with errors has no backends to compare
            check_fleet_names(args, hardware.profiles, *hardware.contracts)
    except ProfileError as error:
        return fail("validate", error)
    for verdict in verdicts:
        if verdict.read_error:
            print(f"kvgate validate: {verdict.read_error}", file=sys.stderr)
    if report := FORMATS[args.format](verdicts):
        print(report)
    if any(verdict.read_error for verdict in verdicts):
        return 2
    return 0 if all(verdict.passed for verdict in verdicts) else 1


class _Hardware:
    def __init__(self, args: argparse.Namespace) -> None:
        self.profiles = ProfileOptions(args.profile)
        self.contracts: list[Contract] = []
        self._args = args

    def review(self, contract: "Contract", sizings: list["Sizing"]) -> Iterator["Finding"]:
        from kvgate.policies.feasibility import unkeepable_promises
        from kvgate.policies.sizing import size_backend, sizing_findings

        self.contracts.append(contract)
        profiles, replicas = self.profiles.for_contract(contract), replica_counts(self._args, contract)
        sizings += [size_backend(contract, name, profile, replicas[name]) for name, profile in profiles.items()]
        yield from unkeepable_promises(contract, profiles)
        yield from sizing_findings(contract, sizings)


def _judge(file: str, hardware: _Hardware, *, strict: bool) -> Verdict:
    from kvgate.policies.contract.diagnostics import printable
    from kvgate.policies.contract.load import check_file

    sizings: list[Sizing] = []
    try:
        checked = check_file(file, lambda contract: hardware.review(contract, sizings) if hardware.profiles else ())
    except OSError as error:
        return Verdict(file, passed=False, read_error=printable(f"cannot read {file}: {error.strerror}"))
    failing = ("error", "warning") if strict else ("error",)
    passed = not any(diagnostic.severity in failing for diagnostic in checked.diagnostics)
    digest = checked.contract.digest if checked.contract else None
    return Verdict(file, passed, checked.diagnostics, digest, capacity=sizings)
