"""Below capacity, a contract that the engine keeps by admitting everything must be kept with admission too.

At each load the engine first admits everything, by priority. That run sets the budgets, a little above the latencies
that it gave, so they are tight on any machine. The same arrivals then meet a new server under those budgets.
Exits with 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Sequence
from math import ceil

from harness.attainment import (
    Classes,
    Exchange,
    admitting_all,
    attainments,
    percentile,
    play,
    rate_at_capacity,
    served_of,
)
from harness.results import Results, add_run_arguments
from harness.serving import serve

from kvgate.lab.traffic import Arrival, SteadySource, generate

CLASSES = {
    "chat": {"max_prompt_tokens": 128, "max_output_tokens": 64, "priority": "high"},
    "summary": {"max_prompt_tokens": 1024, "max_output_tokens": 64},
}
# One request a second in all. They are small, so that a minute on two cores holds enough of each class.
MIX = (SteadySource("chat", 0.7, (24, 80), (12, 36)), SteadySource("summary", 0.3, (250, 600), (8, 24)))
_BURST_REQUESTS = 40
_COVERED = 0.975  # by each of a class's two budgets, so that both together cover 95%


def contract_of(classes: Classes) -> dict[str, object]:
    return {"service": "below-capacity", "traffic_classes": classes}


def run(classes: Classes, traffic: Sequence[list[Arrival]]) -> list[Exchange]:
    with serve(contract_of(classes)) as port:
        return [exchange for arrivals in traffic for exchange in play(port, arrivals)]


def budgets_kept_by(exchanges: Sequence[Exchange], headroom: float) -> Classes:
    classes = {}
    for name, limits in CLASSES.items():
        if not (served := served_of(exchanges, name)):
            raise SystemExit(f"no {name} was served, so it can have no budget; raise --seconds")
        times_s = {"p95_ttft_ms": [t.first_token_s for t in served], "p95_tpot_ms": [t.tpot_s for t in served]}
        classes[name] = limits | {key: ceil(1e3 * headroom * percentile(s, _COVERED)) for key, s in times_s.items()}
    return classes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--loads", type=float, nargs="+", default=[0.5, 0.8], help="as multiples of capacity")
    add("--headroom", type=float, default=1.5, help="the budgets, over the least that admitting all keeps")
    add_run_arguments(parser, seconds=55)
    args = parser.parse_args()
    results = Results(args.output, "below-capacity")
    capacity = rate_at_capacity(contract_of(CLASSES), MIX, _BURST_REQUESTS)
    results.show("capacity, from one burst with no budgets", f"{capacity:.2f} requests/s", per_second=capacity)
    for load in args.loads:
        traffic = [generate(MIX, args.seconds, seed, load * capacity) for seed in args.seeds]
        unguarded = run(admitting_all(CLASSES, by_priority=True), traffic)
        classes = budgets_kept_by(unguarded, args.headroom)
        baseline = attainments(unguarded, classes)
        is_kept = all(each.share >= 0.95 for each in baseline.values())
        for name, guarded in attainments(run(classes, traffic), classes).items():
            title, budget = f"{load:g} x capacity, {guarded.offered:,} of {name}", classes[name]
            results.show(title, f"budgets of {budget['p95_ttft_ms']:,} and {budget['p95_tpot_ms']:,} ms", **budget)
            results.show(f"{title}, admit all", str(baseline[name]), **vars(baseline[name]))
            result, target = f"{guarded}; {guarded.outcomes['refused']} refused", "95%" if is_kept else ""
            results.show(f"{title}, contract", result, target, guarded.share >= 0.95, **vars(guarded))
    sys.exit(results.missed)


if __name__ == "__main__":
    main()
