"""The simulator against the real engine: the same arrivals, on a profile that was measured with other work.

It profiles the engine, runs `overload.py` at three loads, and replays each run in virtual time. Seeds are pooled, since
one run has too few requests for a p95. Exits 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from math import ceil
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

from overload import PROBE_TOKENS
from overload_cases import CLASSES, CONTRACT

from kvgate.costs.profile import read_profile
from kvgate.lab.simulator import Hardware, Simulation
from kvgate.lab.traffic import Arrival
from kvgate.policies.contract.load import parse_contract

_CASES = ("rate-0.5", "rate-1", "rate-3")
_TTFT_TOLERANCE, _SHARE_TOLERANCE = 0.15, 0.05
_DRAWS = 9  # of the noise in step times: who is admitted under overload turns on it, in the real engine too
_PAUSE_S = 0.5  # between two runs


class Request(NamedTuple):
    traffic_class: str
    within_budget: bool
    ttft_s: float | None


def measured(run: dict[str, Any]) -> list[Request]:
    return [Request(name, verdict == "within_budget", ttft_s) for _, name, _, _, verdict, ttft_s in run["requests"]]


def simulated(runs: list[dict[str, Any]], hardware: Hardware, draw: int) -> dict[str, list[Request]]:
    """By case. As on the server, the runs follow one another, each after a probe, and admission remembers them."""
    simulation = Simulation(parse_contract(json.dumps(CONTRACT)), {"default": hardware}, draw, leaps=True)
    requests = defaultdict(list)
    for run in runs:
        simulation.run([Arrival(simulation.clock() + _PAUSE_S, PROBE_TOKENS, 1, 1, tenant="a")])
        start_s = simulation.clock()
        arrivals = [
            Arrival(start_s + at_s, prompt, output, output, name) for at_s, name, prompt, output, *_ in run["requests"]
        ]
        for visit in simulation.run(arrivals):
            requests[run["case"]].append(Request(str(visit.traffic_class), visit.kept_promise, visit.sample().ttft_s))
    return requests


def figures(requests: list[Request], name: str | None) -> tuple[float, float]:
    """The p95 TTFT of those that got a token, and the share within budget of those offered."""
    chosen = [request for request in requests if name in (None, request.traffic_class)]
    times_s = sorted(request.ttft_s for request in chosen if request.ttft_s is not None) or [float("nan")]
    return times_s[ceil(0.95 * len(times_s)) - 1], mean(request.within_budget for request in chosen)


def compare(runs: list[dict[str, Any]], hardware: Hardware) -> bool:
    draws, met = [simulated(runs, hardware, draw) for draw in range(_DRAWS)], True
    print("| Case | Class | Requests | p95 TTFT ms: measured | Simulated (range) | Error |", end=" ")
    print("Within budget: measured | Simulated | Points |\n" + "| --- " * 9 + "|")
    for case in draws[0]:
        real = [request for run in runs if run["case"] == case for request in measured(run)]
        for name in [*(name for name in CLASSES if any(each.traffic_class == name for each in real)), None]:
            real_s, real_share = figures(real, name)
            times_s, shares = zip(*(figures(draw[case], name) for draw in draws), strict=True)
            error, points = median(times_s) / real_s - 1, median(shares) - real_share
            # The targets are on each class's p95, and on the share of all requests.
            ok = abs(error) <= _TTFT_TOLERANCE if name else abs(points) <= _SHARE_TOLERANCE
            met &= ok
            spread = f"{1000 * median(times_s):,.0f} ({1000 * min(times_s):,.0f} to {1000 * max(times_s):,.0f})"
            cells = [case, name or "all", sum(name in (None, each.traffic_class) for each in real)]
            cells += [f"{1000 * real_s:,.0f}", spread, f"{error:+.0%}" + " MISSED" * bool(name and not ok)]
            cells += [
                f"{real_share:.1%}",
                f"{median(shares):.1%}",
                f"{100 * points:+.1f}" + " MISSED" * (not name and not ok),
            ]
            print(f"| {' | '.join(map(str, cells))} |")
    costs = hardware.costs
    profiled = PROBE_TOKENS / (costs.step_s + costs.of_prefill(0, PROBE_TOKENS))
    speeds = ", ".join(f"{run['prefill_tokens_per_second'] / profiled:.0%}" for run in runs)
    print(f"\nThe machine's speed before each run, as a share of the profile's: {speeds}")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=Path, help="what overload.py printed; its rate cases are used instead of new runs"
    )
    parser.add_argument("--profile", type=Path, help="instead of a new one")
    parser.add_argument("--keep", type=Path, help="a folder for the new profile and runs")
    parser.add_argument("--seeds", nargs="+", default=["1", "2", "3"])
    parser.add_argument("--seconds", default="60")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        profile, lines = args.profile or folder / "profile.json", args.runs or folder / "runs.jsonl"
        if args.profile is None:
            (contract := Path(scratch, "contract.yaml")).write_text(json.dumps(CONTRACT))
            command = [sys.executable, "-m", "kvgate.cli", "profile", str(contract), "--output", str(profile)]
            subprocess.run([*command, "--seconds", args.seconds], check=True, stdout=sys.stderr)
        if args.runs is None:
            command = [sys.executable, str(Path(__file__).with_name("overload.py")), *_CASES]
            with lines.open("w") as file:
                subprocess.run([*command, "--seconds", args.seconds, "--seeds", *args.seeds], check=True, stdout=file)
        runs = [json.loads(line) for line in lines.read_text().splitlines() if line.startswith('{"case": "rate-')]
        if not runs:
            parser.error(f"{lines} has no run of a rate case")
        sys.exit(0 if compare(runs, Hardware.of(read_profile(profile))) else 1)


if __name__ == "__main__":
    main()
