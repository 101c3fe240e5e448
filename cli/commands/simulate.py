"""Play traffic through a contract in virtual time, and say whether it is kept."""

import argparse
import json
from collections.abc import Mapping, Sequence

from kvgate.cli.fleet import SimulatedFleet, add_fleet_arguments, at_logged_pace, labels_of, profile_files, read_fleets
from kvgate.cli.output import ProgressBar, add_html_argument, check_html_path, write_html
from kvgate.cli.traffic import add_traffic_arguments, print_notes, read_traffic
from kvgate.lab.reports.summary import simulate_html
from kvgate.lab.results.text import mismatch_notes, percent, search_verdict, summary_text, table, too_few_began
from kvgate.lab.simulator import Replay, SimulationResult
from kvgate.policies import load_contract
from kvgate.policies.contract.diagnostics import printable
from kvgate.policies.contract.model import Mode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("contract", metavar="CONTRACT", help="the contract file")
    add_traffic_arguments(parser)
    add_fleet_arguments(parser, required=False)
    parser.add_argument(
        "--without-admission",
        action="store_true",
        help="admit every request at once, by priority, and judge that against the same budgets",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_html_argument(parser)


def run(args: argparse.Namespace) -> int:
    check_html_path(args.html, args.contract, args.trace, *profile_files(args.profile))
    contract = load_contract(args.contract)
    [fleet] = read_fleets(args, contract, log=args.trace)
    traffic = read_traffic(args.trace)
    fleet = at_logged_pace(fleet, contract, traffic, args.rate)

    print_notes(fleet.notes)
    tried: dict[int, SimulationResult] = {}
    with ProgressBar("simulating") as progress:
        replay = Replay(traffic, args.rate, args.seed, progress, args.without_admission)
        if fleet.to_size is None:
            result = replay.run(contract, fleet.hardware)
        else:
            tried = replay.size_fleet(contract, fleet.hardware, fleet.to_size, fleet.most_replicas(fleet.to_size))
            result = tried[min((count for count in tried if tried[count].summary.has_capacity), default=max(tried))]
    passed = result.summary.has_capacity if tried else result.summary.kept
    mismatches = list(mismatch_notes(contract, traffic.arrivals(args.rate, args.seed), result.summary))
    observed = [name for name, each in contract.traffic_classes.items() if each.mode is Mode.OBSERVE]
    facts = _facts(args, fleet, result, observed)
    print_notes(mismatches)
    notes = [*fleet.notes, *traffic.notes, *mismatches]

    if args.json:
        given = {"contract": args.contract, "trace": args.trace, "rate": args.rate, "seed": args.seed}
        given["without_admission"] = args.without_admission
        sizing = [
            {"replicas": count, "kept": each.summary.kept, "attainment": each.summary.total.attainment}
            | {"passed": each.summary.has_capacity, "sessions": each.summary.sessions.as_json()}
            for count, each in tried.items()
        ]
        given["observed"] = observed
        basis = {"simulated": True, **given, "profiles": labels_of(fleet.profiles), "notes": notes, "sizing": sizing}
        print(json.dumps({"passed": passed} | result.as_json() | basis, indent=2))
    else:
        print(_text(facts, result, tried, fleet.to_size))
    if args.html:
        fleets = {count: each.summary for count, each in tried.items()}
        report = simulate_html(contract.service, facts, result.summary, notes, fleets, result.agreement)
        write_html(args.html, report)
    return 0 if passed else 1


def _facts(
    args: argparse.Namespace, fleet: SimulatedFleet, result: SimulationResult, observed: Sequence[str]
) -> dict[str, str]:
    total, seconds = result.summary.total, result.summary.seconds
    traffic = f"{args.trace} at rate {args.rate:g}, seed {args.seed}: {total.requests:,} requests in {seconds:,.0f} s"
    backends = {
        f"Backend {name}": f"{use.replicas} x {fleet.profiles[name].label}; busy {use.busy_percent:.0f}%, "
        f"KV peak {use.peak_kv_percent:.0f}%, {use.preemptions:,} preemptions"
        for name, use in result.backends.items()
    }
    admission = {"Admission": "none; every request is let in at once"} if args.without_admission else {}
    if observed:
        admission["Observed"] = f"{', '.join(observed)}; no budget, size limit or quota was enforced there"
    return {"Contract": args.contract, **admission, "Traffic": traffic, **backends}


def _text(
    facts: Mapping[str, str], result: SimulationResult, tried: Mapping[int, SimulationResult], sized: str | None
) -> str:
    lines = ["Simulated, not measured.", *(printable(f"{name}: {fact}") for name, fact in facts.items()), ""]
    if sized is not None:
        classes = list(result.summary.classes)
        rows = [["replicas", *classes, "contract"]]
        for count, each in tried.items():
            shares = [percent(group.attainment if (group := each.summary.classes.get(n)) else None) for n in classes]
            rows.append([str(count), *shares, search_verdict(each.summary)])
        count = result.backends[sized].replicas
        found = f"It takes {count} to keep" if result.summary.has_capacity else f"Even {count} replicas do not keep"
        short = {n: each.summary for n, each in tried.items() if each.summary.kept and not each.summary.has_capacity}
        goal = "the contract and let sessions in" if short else "the contract"
        lines += [*table(rows), f"{found} {goal} on backend {sized}."]
        lines += [*(f"With {n}, {too_few_began(each.sessions)}." for n, each in short.items()), ""]
    lines.append(summary_text(result.summary))
    return "\n".join([*lines, *map(printable, result.agreement.sentences() if result.agreement else ())])
