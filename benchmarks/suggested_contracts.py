"""Suggests a contract from one part of a trace, and simulates the rest under it. Exits 1 if one is not kept.

It also gives each budget over the p95 of the unseen part, since any contract is kept if its budgets are loose enough.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvgate.lab.profiling.profile_file import read_profile, write_profile
from kvgate.lab.results.text import milliseconds, percent, table

PROFILE = Path(__file__).parents[1] / "examples/planning/llama-2-70b-4xh100.json"
WINDOW_TOKENS = 131_072  # the profile's costs are carried far past the lengths that it was fitted to
_CONTRACT = f"""service: trace
mode: observe
traffic_classes:
  all: {{max_prompt_tokens: {WINDOW_TOKENS * 3 // 4}, max_output_tokens: {WINDOW_TOKENS // 4}}}
"""


def kvgate(folder: Path, *arguments: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "kvgate.cli", *arguments, "--profile", "profile.json", "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if not done.stdout:
        sys.exit(done.stderr)
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def judge(trace: Path, replicas: str, args: argparse.Namespace, folder: Path) -> bool:
    lines = trace.read_text().splitlines(keepends=True)
    header = [] if lines[0].startswith("{") else [lines.pop(0)]
    cut = round(args.split * len(lines))
    seen, unseen = (lines[cut:], lines[:cut]) if args.backwards else (lines[:cut], lines[cut:])
    (folder / "seen").write_text("".join(header + seen))
    (folder / "unseen").write_text("".join(header + unseen))

    started_s, fleet = time.perf_counter(), ["--replicas", replicas]
    suggested = kvgate(folder, "suggest", "start.yaml", "--trace", "seen", "--output", "new.yaml", "--force", *fleet)
    took_s = time.perf_counter() - started_s
    result = kvgate(folder, "simulate", "new.yaml", "--trace", "unseen", "--seed", str(args.seed), *fleet)

    rows = [["class", "prompts up to", "requests", "attainment", "TTFT ms", "over p95", "TPOT ms", "over p95"]]
    for name, group in result["classes"].items():
        spec = suggested["classes"][name]
        row = [name, f"{spec['max_prompt_tokens']:,}", f"{group['requests']:,}", percent(group["attainment"])]
        for kind in ("ttft", "tpot"):
            budget_ms = spec[f"p95_{kind}_ms"]
            row += [milliseconds(budget_ms), f"{budget_ms / group[kind]['p95_ms']:.1f}" if group[kind] else "-"]
        rows.append(row)
    rejected = result["total"]["outcomes"]["rejected"]
    print(f"{trace.name} on {replicas} replicas: suggested from {len(seen):,} requests in {took_s:.0f} s", end=", ")
    print(f"with room for {suggested['headroom']['rate']} times their busiest stretch (simulated)")
    print(*table(rows), sep="\n")
    verdict = "Kept" if result["kept"] else "MISSED"
    print(f"{verdict} on the other {len(unseen):,}, of which {rejected:,} were rejected (simulated).\n", flush=True)
    return bool(result["kept"]) and not rejected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", metavar="TRACE=REPLICAS", help="an Azure CSV or a Mooncake trace")
    parser.add_argument("--split", type=float, default=0.5, help="the share of its rows that comes first")
    parser.add_argument("--backwards", action="store_true", help="suggest from the later part, and judge the earlier")
    parser.add_argument("--seed", type=int, default=0, help="of the judging simulation")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, profile = Path(name), read_profile(PROFILE)
        capacity = replace(profile.capacity, context_tokens=WINDOW_TOKENS)
        write_profile(replace(profile, capacity=capacity), folder / "profile.json")
        (folder / "start.yaml").write_text(_CONTRACT)
        cases = [each.rpartition("=") for each in args.traces]
        if not all(path and replicas.isdecimal() for path, _, replicas in cases):
            parser.error("write each trace as PATH=REPLICAS")
        kept = [judge(Path(path), replicas, args, folder) for path, _, replicas in cases]
    sys.exit(0 if all(kept) else 1)


if __name__ == "__main__":
    main()
