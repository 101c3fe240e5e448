"""Sweeps load from light to three times capacity, with admission and without. All simulated.

Runs that the results file already has are not repeated. Exits 1 if a target is missed.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from sweep.cases import AGENTS, MIXED, REASONING, RETRYING, Case, trace_cases
from sweep.chart import chart
from sweep.results import ResultsFile
from sweep.runs import BEST_CAP, NO_ADMISSION, Figures, Run, perform
from sweep.tables import OVERLOADS, RETRYING_LOAD, case_tables, target_table, targets_of
from sweep.work import capacity

from kvgate.lab import LabError
from kvgate.policies.contract.diagnostics import ContractError

LOADS = 0.3, 0.5, 0.7, 0.8, 0.9, 1.0, 2.0, 3.0


def parser_of() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("results", type=Path, help="a file of JSON lines, to which each finished run is added")
    add("--traces", type=Path, help="the folder of the public traces, which are left out without it")
    add("--case", type=Path, nargs=2, metavar=("CONTRACT", "TRAFFIC"), help="sweep this case instead")
    add("--only", nargs="+", metavar="CASE", help="the cases to sweep, by name")
    add("--loads", type=float, nargs="+", default=LOADS)
    add("--replicas", type=int, nargs="+", default=[1, 3])
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="each also picks a slice of a trace")
    add("--label", default="kvgate", help="of admission's runs; a new one redoes them, and reuses the baselines")
    add("--run", choices=["all", "admission", "baselines", "nothing"], default="all", help="of the missing runs")
    add("--jobs", type=int, default=os.cpu_count(), help="how many processes; default: one for each core")
    add("--chart", type=Path, help="write an SVG here, of the first of --replicas")
    return parser


def cases_of(args: argparse.Namespace) -> list[Case]:
    """Raises ValueError, or the error of a file that cannot be used."""
    cases = [*(trace_cases(args.traces) if args.traces else ()), MIXED, REASONING, AGENTS, RETRYING]
    if args.case:
        cases = [Case(" with ".join(file.name for file in args.case), args.case[1].name, *args.case)]
    names = [case.name for case in cases]
    if unknown := set(args.only or ()) - set(names):
        raise ValueError(f"no case is named {', '.join(sorted(unknown))}; with these options there are {names}")
    cases = [case for case in cases if case.name in (args.only or names)]
    for case in cases:
        if capacity(case, 1) <= 0:
            raise ValueError(f"{case.contract_file} has a TPOT budget that is shorter than any step")
        if not case.draw(1, 0)[1]:
            raise ValueError(f"the requests of {case.traffic_file} all come at one time, so they have no rate")
    return cases


def runs_of(cases: Sequence[Case], args: argparse.Namespace) -> Iterator[Run]:
    for case, replicas, load in product(cases, args.replicas, sorted(args.loads)):
        policies = [args.label, NO_ADMISSION]
        if case is AGENTS and load in OVERLOADS:
            policies.append(BEST_CAP)
        if case is RETRYING:
            policies = [args.label] if (replicas, load) == (1, RETRYING_LOAD) else []
        yield from (Run(case, replicas, load, policy, seed) for policy, seed in product(policies, args.seeds))


def _performed(run: Run) -> tuple[Run, Figures]:
    return run, perform(run)


def perform_all(runs: list[Run], results: ResultsFile, jobs: int) -> None:
    """A whole seed goes first, so that a sweep that is stopped has every point."""
    with get_context("spawn").Pool(min(jobs, len(runs))) as pool:  # forks would share a trace's file position
        finished = pool.imap_unordered(_performed, sorted(runs, key=lambda run: (run.seed, run.replicas)))
        for count, (run, figures) in enumerate(finished, 1):
            results.add(run, figures)
            what = f"{run.case.name} on {run.replicas} at {run.load:g}, {run.policy}, seed {run.seed}"
            print(f"{count} of {len(runs)}: {what}, in {figures['cpu_s']} s", file=sys.stderr)


def main() -> int:
    parser = parser_of()
    args = parser.parse_args()
    if not all(0 < value < 1000 for value in (*args.loads, *args.replicas, args.jobs)):
        parser.error("--loads, --replicas and --jobs take numbers above 0 and below 1000")
    if args.label in (NO_ADMISSION, BEST_CAP):
        parser.error("that label is a baseline's")
    try:
        cases, results = cases_of(args), ResultsFile(args.results)
    except (ValueError, OSError, LabError, ContractError) as error:
        parser.error(str(error))
    runs = list(runs_of(cases, args))
    wanted = [run for run in runs if args.run in ("all", "admission" if run.policy == args.label else "baselines")]
    if missing := [run for run in wanted if not results.has(run)]:
        perform_all(missing, results, args.jobs)

    points = results.points(runs)
    targets = list(targets_of(points, args.label))
    print(*case_tables(points), target_table(targets), sep="\n")
    if unfinished := sum(not results.has(run) for run in runs):
        print(f"\nThese figures lack {unfinished} of the {len(runs)} runs.")
    if args.chart:
        titles = {case.name: case.title for case in cases if case is not RETRYING}
        needed = product(titles, args.replicas[:1], args.loads, (args.label, NO_ADMISSION))
        if absent := next((key for key in needed if key not in points), None):
            parser.error("the chart needs a run of {} on {} at {:g}, {}".format(*absent))
        args.chart.write_text(chart(points, titles, args.replicas[0], args.label))
    return 0 if all(target.is_met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
