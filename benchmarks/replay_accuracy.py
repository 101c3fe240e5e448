"""A replay against its own request log, on live traffic whose prompts are mostly cached.

For kvgate's engine, and for a llama-server behind kvgate, it measures a profile. Then it loads the server with
`kvgate bench`: shared system prompts and growing sessions, each at a light load and near capacity. `kvgate simulate`
replays each log whole, again without its start, so that it begins with a warm cache, and again with no profile. Exits 1
if a class's p95 TTFT or attainment is outside the tolerance. Each row says how busy other programs kept the machine.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import psutil
from harness.serving import free_port, serve, started, write_contract

from kvgate.costs.step import StepWork
from kvgate.lab.profiling.profile_file import read_profile
from kvgate.lab.simulator import Hardware, Replay
from kvgate.lab.traffic import open_traffic
from kvgate.policies import load_contract
from kvgate.policies.contract.model import DEFAULT_MODEL

_SIZES = {"max_prompt_tokens": 1500, "max_output_tokens": 64}
# In times what the profile says of a lone request: its TTFT with 500 tokens and none cached, and its TPOT after them.
BUDGETS = {"chat": (3, 15), "agent": (5, 25)}
_REPLY = {"output_tokens": {"min": 6, "max": 20}}
_TURNS = {"turns": {"min": 8, "max": 16}, "added_tokens": {"min": 14, "max": 40}, "pause_ms": {"min": 100, "max": 1500}}
SOURCES = {  # each makes about one request a second
    "system-prompts": {
        "chat": {"per_second": 0.6, "prompt_tokens": {"min": 246, "max": 280}, "shared_prefix": {"tokens": 240}},
        "agent": {"per_second": 0.4, "prompt_tokens": {"min": 490, "max": 560}, "shared_prefix": {"tokens": 480}},
    },
    "sessions": {
        "chat": {"per_second": 0.05, "prompt_tokens": {"min": 100, "max": 160}, "sessions": _TURNS},
        "agent": {"per_second": 0.05, "prompt_tokens": 300, "shared_prefix": {"tokens": 260}, "sessions": _TURNS},
    },
}
LOADS = {"light": 0.4, "near-capacity": 0.9}  # shares of the highest rate that keeps the contract in simulation
_SIZING_REQUESTS, _LEAST_REQUESTS = 500, 40
_SIZING_S = 60  # at least, so that sessions have time to pile up
_WARM_AFTER_S = 12


def kvgate(*arguments: object) -> str:
    done = subprocess.run([sys.executable, "-m", "kvgate.cli", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode > 1 or not done.stdout:
        raise SystemExit(done.stderr)
    return done.stdout


@contextmanager
def backend(name: str, classes: dict[str, Any], port: int, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields a contract whose backend is ready to be used."""
    contract = {"service": "replay", "traffic_classes": classes}
    if name == "engine":
        yield contract
        return
    command = ["llama-server", "--model", args.gguf, "--port", str(port), "--metrics", "--log-disable"]
    with started([*command, *shlex.split(args.llama_flags)], port, "/health", {}):
        upstream = {"kind": "llama.cpp", "urls": [f"http://127.0.0.1:{port}/v1"], "model": DEFAULT_MODEL}
        yield contract | {"backends": {"default": {"upstream": upstream | {"kv_cache": {"prefix_sharing": "all"}}}}}


def classes_for(profile: Path) -> dict[str, Any]:
    costs = read_profile(profile).costs
    ttft_ms, tpot_ms = (1000 * costs.of_step(StepWork.of([chunk])) for chunk in ((0, 500), (500, 1)))
    return {
        name: _SIZES | {"p95_ttft_ms": round(first * ttft_ms), "p95_tpot_ms": round(later * tpot_ms)}
        for name, (first, later) in BUDGETS.items()
    }


def write_mix(traffic: str, seconds: float, folder: Path) -> Path:
    sources = {name: source | _REPLY | {"class": name} for name, source in SOURCES[traffic].items()}
    (path := folder / "mix.yaml").write_text(json.dumps({"seconds": seconds, "sources": sources}))
    return path


def capacity(traffic: str, folder: Path) -> float:
    """The highest rate of the traffic that keeps the contract in simulation, each tried on as many requests."""
    contract, kept, missed = load_contract(folder / "contract.yaml"), 0.05, 100.0
    hardware = {"default": Hardware.of(read_profile(folder / "profile.json"))}
    while missed > 1.05 * kept:
        rate = (kept * missed) ** 0.5
        mix = open_traffic(write_mix(traffic, max(_SIZING_REQUESTS / rate, _SIZING_S), folder))
        kept, missed = (
            (rate, missed) if Replay(mix, rate).run(contract, hardware).summary.has_capacity else (kept, rate)
        )
    return kept


def others_cpu_s() -> float:
    """The CPU time so far of all but this process and those that it has waited for."""
    whole = psutil.cpu_times()
    return sum(whole) - whole.idle - whole.iowait - sum(os.times()[:4])


def record(name: str, traffic: str, load: str, seed: int, args: argparse.Namespace, folder: Path) -> None:
    """Each run has a server of its own, and a profile measured just before it, since a machine's pace drifts."""
    began_s, others_s, llama_port = time.monotonic(), others_cpu_s(), free_port()
    with backend(name, {"any": _SIZES | {"p95_tpot_ms": 200}}, llama_port, args) as contract:
        path, profile = write_contract(contract, folder), folder / "profile.json"
        kvgate("profile", path, "--output", profile)
    write_contract(contract | {"traffic_classes": (classes := classes_for(profile))}, folder)
    rate = LOADS[load] * capacity(traffic, folder)
    flags = ["--step-log", str(folder / "steps.jsonl")] if name == "engine" else []
    with backend(name, classes, llama_port, args) as contract, serve(contract, *flags, folder=folder) as port:
        mix, url = write_mix(traffic, max(args.seconds, _LEAST_REQUESTS / rate), folder), f"http://127.0.0.1:{port}/v1"
        kvgate("bench", path, "--url", url, "--trace", mix, "--rate", rate, "--seed", seed)
    (folder / "other-load.txt").write_text(f"{(others_cpu_s() - others_s) / (time.monotonic() - began_s):.2f}")


def without_its_start(log: Path) -> Path:
    lines = log.read_text().splitlines(keepends=True)
    start_s = json.loads(lines[0])["arrived_at"] + _WARM_AFTER_S
    (path := log.with_name("warm.jsonl")).write_text("".join(x for x in lines if json.loads(x)["arrived_at"] > start_s))
    return path


def compare(folder: Path, log: Path, label: str, *, has_profile: bool = True) -> list[bool]:
    """Prints a row for each class, and returns whether each is within the tolerances."""
    flags = "--trace", log, *["--profile", folder / "profile.json"] * has_profile, "--json"
    verdicts = []
    for name, each in json.loads(kvgate("simulate", folder / "contract.yaml", *flags))["agreement"]["classes"].items():
        logged, replayed = each["logged"], each["replayed"]
        error = (replayed["p95_ttft_ms"] or 0) / (logged["p95_ttft_ms"] or 1) - 1
        points = 100 * ((replayed["attainment"] or 0) - (logged["attainment"] or 0))
        verdicts.append(abs(error) <= 0.2 and abs(points) <= 3)
        print(
            f"| {label} | {(folder / 'other-load.txt').read_text()} | {name} "
            f"| {logged['requests']} | {logged['cached'] or 0:.0%} | {replayed['cached'] or 0:.0%} "
            f"| {logged['p95_ttft_ms'] or 0:,.0f} | {replayed['p95_ttft_ms'] or 0:,.0f} | {error:+.0%} "
            f"| {logged['attainment'] or 0:.1%} | {points:+.1f} | {'' if verdicts[-1] else 'MISSED'} |",
            flush=True,
        )
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--gguf", help=f"{DEFAULT_MODEL} for llama-server; without it, only the engine is run")
    add("--llama-flags", default="--parallel 3 --ctx-size 6144", help="default: %(default)s")
    add("--backends", nargs="+", choices=["engine", "llama"], help="default: both, if there is a --gguf")
    add("--traffic", nargs="+", choices=list(SOURCES), default=list(SOURCES))
    add("--loads", nargs="+", choices=list(LOADS), default=list(LOADS))
    add("--seeds", nargs="+", type=int, default=[1])
    add("--seconds", type=float, default=60, help="the least for which requests begin; default: %(default)s")
    add("--keep", type=Path, metavar="DIR", help="for the logs and profiles; a run that is there is only replayed")
    args = parser.parse_args()
    names = args.backends or (["engine", "llama"] if args.gguf else ["engine"])
    if "llama" in names and not args.gguf:
        parser.error("llama-server needs a --gguf")
    print(
        "| Run | Cores in other use | Class | Requests | Cached: log | Replay | p95 TTFT ms: log | Replay | Error |",
        end=" ",
    )
    print("Attainment: log | Replay, in points | |\n" + "| --- " * 12 + "|")
    verdicts = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed, name, traffic, load in product(args.seeds, names, args.traffic, args.loads):
            label = f"{name} {traffic} {load} {seed}"
            folder = (args.keep or Path(scratch)) / label.replace(" ", "_")
            if not (log := folder / "requests.jsonl").exists():
                folder.mkdir(parents=True, exist_ok=True)
                record(name, traffic, load, seed, args, folder)
            verdicts += compare(folder, log, label) + compare(folder, without_its_start(log), f"{label}, warm")
            verdicts += compare(folder, log, f"{label}, no profile", has_profile=False)
    print(f"\n{sum(verdicts)} of {len(verdicts)} rows are within 20% and 3 points.")
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
