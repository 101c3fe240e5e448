"""The time and memory that `kvgate simulate` takes for a trace, and for ten copies of it. Exits 1 past a target."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from kvgate.lab.traffic import Arrival, open_traffic

ROOT = Path(__file__).parents[1]
_MOST_S, _MOST_MB, _MOST_SLOWING = 60, 1000, 1.2


def simulate(arrivals: list[Arrival], copies: int, replicas: int, dense: bool) -> tuple[float, float]:
    """Seconds and peak megabytes, start-up and reading included."""
    span_s = arrivals[-1].at_s
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as trace:
        print("at_s,prompt_tokens,output_tokens", file=trace)
        for copy in range(copies):
            for arrival in arrivals:
                at_s = (arrival.at_s + copy * span_s / copies) % span_s if dense else arrival.at_s + copy * span_s
                print(f"{at_s:.6f},{arrival.prompt_tokens},{arrival.output_tokens}", file=trace)
        trace.flush()
        replicas *= copies if dense else 1
        command = [sys.executable, "-m", "kvgate.cli", "simulate", str(ROOT / "contracts/gpu.yaml"), "--json"]
        command += ["--trace", trace.name, "--replicas", str(replicas)]
        command += ["--profile", str(ROOT / "examples/planning/llama-2-70b-4xh100.json")]
        started_s = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout
            total = json.load(process.stdout)["total"]
            usage = os.wait4(process.pid, 0)[2]
    seconds, megabytes = time.perf_counter() - started_s, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(
        f"{total['requests']:,} requests on {replicas} replicas, {total['attainment']:.1%} within budget: "
        f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {megabytes:.0f} MB",
        flush=True,
    )
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="such as the Azure LLM inference trace of conversations")
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--copies", type=int, default=10, help="1 leaves out the long run")
    parser.add_argument("--dense", action="store_true", help="overlay the copies, on as many times the replicas")
    parser.add_argument("--requests", type=int, help="use only this many, for a quick look")
    args = parser.parse_args()
    arrivals = list(islice(open_traffic(args.trace).arrivals(), args.requests))
    once_s, _ = simulate(arrivals, 1, args.replicas, dense=False)
    met = once_s < _MOST_S
    if args.copies > 1:
        seconds, megabytes = simulate(arrivals, args.copies, args.replicas, args.dense)
        print(f"{args.copies} times the trace took {seconds / once_s:.1f} times as long")
        met &= seconds <= _MOST_SLOWING * args.copies * once_s and megabytes < _MOST_MB
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
