"""Agents' sessions under overload, on a KV pool too small for them all: under a contract, and with everything admitted.

`kvgate bench` plays them, so each turn sends the history with the engine's real replies. Pauses, budgets and the
callers' patience are multiples of the engine's time for one session, which is measured first. So as many sessions
are alive at once on any machine, and the same pool binds. A caller that runs out of patience ends its session as a
refusal would, which is the only way that one ends early when everything is admitted. Exits with 1 on a missed target.
"""

import argparse
import asyncio
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields, replace
from itertools import islice, pairwise
from pathlib import Path
from tempfile import NamedTemporaryFile

from harness.attainment import Classes, admitting_all
from harness.results import Results, add_run_arguments
from harness.serving import serve

from kvgate.lab.load.result import Trial
from kvgate.lab.load.run import BenchConfig, run_bench
from kvgate.lab.results import Outcome
from kvgate.lab.traffic import Arrival, Traffic, open_traffic
from kvgate.lab.traffic.trace import Trace
from kvgate.policies.contract.load import parse_contract

LIMITS = {"max_prompt_tokens": 1024, "max_output_tokens": 32}
POOL_TOKENS = 3072  # about six sessions at their last turn, or ten at their mean size
# These four are in units of the engine's time for one session.
PAUSES, TTFT_BUDGET, TPOT_BUDGET, PATIENCE = (0.5, 1.5), 1.5, 0.15, 4.5

_AT_ONCE, _ROUNDS = 5, 2  # of the sessions that measure capacity, which fit in the pool
_TYPICAL = {
    "prompt_tokens": 128,
    "output_tokens": 16,
    "sessions": {"turns": 6, "added_tokens": 48, "pause_ms": 0},
}


@dataclass(frozen=True)
class LoneTurn(Arrival):
    """A turn that names a session of its own. The gateway then keeps no room or KV for the next, as no server does."""

    def next_turn(self, now_s: float, reply_tokens: int) -> Arrival | None:
        following = super().next_turn(now_s, reply_tokens)
        return following and replace(following, session=f"{self.session}+")


def in_lone_turns(firsts: Iterable[Arrival]) -> list[Arrival]:
    return [LoneTurn(*(getattr(first, field.name) for field in fields(first))) for first in firsts]


def contract_of(classes: Classes) -> dict[str, object]:
    backends = {"default": {"engine": {"kv_cache": {"tokens": POOL_TOKENS}}}}
    return {"service": "agent-sessions", "backends": backends, "traffic_classes": classes}


def mix_of(source: dict[str, object], seconds: float) -> Traffic:
    with NamedTemporaryFile(suffix=".yaml") as file:
        Path(file.name).write_text(json.dumps({"seconds": seconds, "sources": {"agent": source}}))
        return open_traffic(file.name)


def agents(session_s: float, seconds: float) -> Traffic:
    """As many as the engine can just serve. Their mean sizes are the typical ones."""
    pause_ms = {"min": round(1e3 * PAUSES[0] * session_s), "max": round(1e3 * PAUSES[1] * session_s)}
    source = {
        "per_second": 1 / session_s,
        "prompt_tokens": {"min": 96, "max": 160},
        "output_tokens": {"min": 8, "max": 24},
        "timeout_ms": 1e3 * PATIENCE * session_s,
        "sessions": {"turns": {"min": 4, "max": 8}, "added_tokens": {"min": 24, "max": 72}, "pause_ms": pause_ms},
    }
    return mix_of(source, seconds)


def bench(port: int, judged_by: Classes, firsts: list[Arrival]) -> Trial:
    contract = parse_contract(json.dumps(contract_of(judged_by)))
    config = BenchConfig(contract, Trace(firsts), f"http://127.0.0.1:{port}/v1", 1, 0, math.inf, False, None, {})
    result = asyncio.run(run_bench(config, lambda _: nullcontext(lambda *_: None), lambda _: None))
    if result.server_degraded:
        raise SystemExit(f"the server stopped answering, or leaked KV blocks: {result.trials[0].blocks.detail}")
    return result.trials[0]


def seconds_for_a_session() -> float:
    """From sessions that never pause, and whose histories stay cached."""
    classes = admitting_all({"agent": LIMITS})
    typical = islice(mix_of(_TYPICAL | {"per_second": 1}, 1000).arrivals(), _AT_ONCE)
    together = in_lone_turns(replace(arrival, at_s=0) for arrival in typical)
    with serve(contract_of(classes)) as port:
        started_s = time.perf_counter()
        if any(bench(port, classes, together).summary.sessions.finished < _AT_ONCE for _ in range(_ROUNDS)):
            raise SystemExit("capacity is unknown, since a session did not finish")
        return (time.perf_counter() - started_s) / (_AT_ONCE * _ROUNDS)


def counts_of(trial: Trial) -> Counter[str]:
    total = trial.summary.total
    turns = {"turns": total.requests, "turns_within_budget": total.outcomes[Outcome.WITHIN_BUDGET]}
    tokens = {"prompt_tokens": total.prompt_tokens, "cached_tokens": total.cached_tokens}
    return Counter(asdict(trial.summary.sessions) | turns | tokens | total.refusals)


def show(results: Results, title: str, counts: Counter[str], has_target: bool) -> None:
    begun = counts["finished"] + counts["broken"]
    ends = ", ".join(f"{counts[end]:,} {end}" for end in ("offered", "finished", "refused", "broken"))
    results.show(
        title, ends, "under 3% of begun broken" if has_target else "", counts["broken"] < 0.03 * begun, **counts
    )
    cached = counts["cached_tokens"] / (counts["prompt_tokens"] or 1)
    results.show(
        title, f"{counts['turns_within_budget']:,} of {counts['turns']:,} turns in budget; {cached:.0%} cached"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=float, nargs="+", default=[2, 3], help="as multiples of capacity")
    add_run_arguments(parser, seconds=65)
    args = parser.parse_args()
    results = Results(args.output, "agent-sessions")
    session_s = seconds_for_a_session()
    ttft_ms, tpot_ms = math.ceil(1e3 * TTFT_BUDGET * session_s), math.ceil(1e3 * TPOT_BUDGET * session_s)
    budgets = {"p95_ttft_ms": ttft_ms, "p95_tpot_ms": tpot_ms}
    capacity = f"{1 / session_s:.2f} sessions/s; budgets of {ttft_ms:,} and {tpot_ms:,} ms"
    results.show("capacity, with no pauses and no budgets", capacity, per_second=1 / session_s, **budgets)

    classes, traffic, finished = {"agent": LIMITS | budgets}, agents(session_s, args.seconds), {}
    sides = {"admit all": (admitting_all(classes), in_lone_turns), "contract": (classes, list)}
    for load in sorted(args.loads):
        for side, (enforced, as_sent) in sides.items():
            counts: Counter[str] = Counter()
            with serve(contract_of(enforced)) as port:
                for seed in args.seeds:
                    counts.update(counts_of(bench(port, classes, as_sent(traffic.arrivals(load, seed)))))
            show(results, f"{load:g} x capacity, {side}", counts, side == "contract")
            finished[side, load] = counts["finished"]
        ours, theirs = finished["contract", load], finished["admit all", load]
        share = ours * session_s / (args.seconds * len(args.seeds))
        result = f"{ours:,} finished, which is {share:.0%} of capacity"
        results.show(f"{load:g} x capacity, contract", result, f"admit all's {theirs:,}", ours >= theirs)
    for low, high in pairwise(sorted(args.loads)):
        at_low, at_high = finished["contract", low], finished["contract", high]
        title = f"contract, from {low:g} to {high:g} x capacity"
        results.show(title, f"{at_low:,} and {at_high:,} finished", "no fewer", at_high >= at_low)
    sys.exit(results.missed)


if __name__ == "__main__":
    main()
