"""Requests served whole and within budget, over requests offered, on the real model through HTTP.

Prints one JSON line a run. `overload_report.py` turns the lines into a table and a chart, and `accuracy.py` sets
them beside the simulator.
"""

import argparse
import asyncio
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from random import Random

from batch_jobs import client_of, requests, start_job
from harness.overload_cases import CLASSES, cases
from harness.serving import Timing, complete, get, offer, random_prompt, serve, verdict

from kvgate.lab.traffic import Arrival

PROBE_TOKENS = 1024
JOB_PROMPT_TOKENS, JOB_OUTPUT_TOKENS = (48, 900), (8, 32)


async def prefill_tokens_per_second(port: int) -> float:
    """From one prompt alone, so that no budget or cap refuses it."""
    timing = await complete(port, random_prompt(Random(), PROBE_TOKENS), 1, {"X-Tenant-Id": "a"})
    if timing.first_token_s is None:
        raise SystemExit(f"the probe was not served: {timing}")
    return PROBE_TOKENS / timing.first_token_s


@contextmanager
def batch_job(port: int, lines: int) -> Iterator[dict[str, object]]:
    """Enters once the job has its first results. What it yields is filled in at the end."""
    done: dict[str, object] = {}
    if not lines:
        yield done
        return
    client = client_of(port)
    batch_id = start_job(client, requests(lines, JOB_PROMPT_TOKENS, JOB_OUTPUT_TOKENS))
    while not (first := client.batches.retrieve(batch_id)).request_counts.completed:
        if first.status not in ("validating", "in_progress"):
            raise SystemExit(f"the job did not run: {first}")
        time.sleep(0.5)
    yield done
    last = client.batches.cancel(batch_id)
    done["job"] = {"tokens": last.usage.total_tokens - first.usage.total_tokens, "failed": last.request_counts.failed}


def tally(arrivals: list[Arrival], timings: list[Timing]) -> dict[str, Counter[str]]:
    """By tenant where there are several, else by class."""
    by_tenant = len({arrival.tenant for arrival in arrivals}) > 1
    groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for arrival, timing in zip(arrivals, timings, strict=True):
        counts, outcome = (
            groups[arrival.tenant if by_tenant else str(arrival.traffic_class)],
            verdict(arrival, timing, CLASSES),
        )
        counts[outcome] += 1
        if outcome == "within_budget":
            counts["tokens"] += timing.prompt_tokens + timing.output_tokens
    return groups


def row_of(arrival: Arrival, timing: Timing) -> tuple[object, ...]:
    asked = round(arrival.at_s, 4), arrival.traffic_class, arrival.prompt_tokens, arrival.output_tokens
    return *asked, verdict(arrival, timing, CLASSES), timing.first_token_s and round(timing.first_token_s, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases())}; default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--fcfs-cap", type=int, help="try another cap on the baseline's requests in the house")
    parser.add_argument("--scale", type=float, default=1, help="of rate-*, fcfs-* and batch-*: prefill speed over 450")
    args = parser.parse_args()
    known = cases(args.fcfs_cap, args.scale)
    if unknown := set(args.cases) - set(known):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")

    for contract, names in groupby(args.cases or known, key=lambda name: known[name].contract):
        with serve(contract) as port:
            for name, seed in [(name, seed) for name in names for seed in args.seeds]:
                speed = asyncio.run(prefill_tokens_per_second(port))
                arrivals = known[name].traffic(args.seconds, seed, speed)
                with batch_job(port, known[name].job_lines) as job:
                    timings = asyncio.run(offer(port, arrivals))
                refusals_s = sorted(t.ended_s for t in timings if t.status in (429, 503))
                time.sleep(0.5)  # the last cancel takes a step
                run = {"case": name, "seed": seed, "seconds": args.seconds, "prefill_tokens_per_second": round(speed)}
                run["held_blocks_after"] = get(port, "/kvgate/status")["backends"]["default"]["kv"]["held_blocks"]
                run["median_refusal_ms"] = round(1000 * refusals_s[len(refusals_s) // 2], 1) if refusals_s else None
                run["groups"] = tally(arrivals, timings)
                print(json.dumps(run | job | {"requests": list(map(row_of, arrivals, timings))}), flush=True)


if __name__ == "__main__":
    main()
