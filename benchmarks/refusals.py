"""How soon refusals come at twice capacity, and each class's share within budget, on the overload benchmark's traffic.

The backend is the engine, or a running server with kvgate in front of it. With `--before`, the same arrivals also
meet the kvgate of another checkout, whose shares this one must match. Exits with 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path

from harness.attainment import attainments, play, rate_at_capacity
from harness.overload_cases import CLASSES, CONTRACT, MIX, add_upstream_arguments, in_front_of
from harness.results import Results, add_run_arguments
from harness.serving import serve

from kvgate.lab.traffic import generate

_BURST_S = 20  # of the mix, which is a whole number of each class's requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("url", nargs="?", help="a server's base, such as http://127.0.0.1:8001/v1; default: the engine")
    add_upstream_arguments(parser)
    add("--before", type=Path, metavar="CHECKOUT", help="a clone at another commit")
    add("--load", type=float, default=2, help="as a multiple of capacity")
    add_run_arguments(parser, seconds=60)
    args = parser.parse_args()
    if args.before and not (args.before / ".src/kvgate").is_dir():
        parser.error(f"{args.before} is not a checkout of kvgate")
    contract = in_front_of(args) if args.url else CONTRACT
    results = Results(args.output, f"refusals-{args.kind if args.url else 'engine'}")
    capacity = rate_at_capacity(contract, MIX, _BURST_S)
    results.show("capacity, from one burst with no budgets", f"rate {capacity:.2f}", rate=capacity)

    exchanges = {None: []} | ({args.before: []} if args.before else {})
    for seed in args.seeds:  # the checkouts take turns, since a machine's speed drifts
        for checkout, so_far in exchanges.items():
            with serve(contract, checkout=checkout) as port:
                so_far += play(port, generate(MIX, args.seconds, seed, args.load * capacity))
    earlier = attainments(exchanges[args.before], CLASSES) if args.before else {}
    for name, got in attainments(exchanges[None], CLASSES).items():
        title, before = f"{args.load:g} x capacity, {got.offered:,} of {name}", earlier.get(name)
        if before:
            results.show(f"{title}, before", str(before), **vars(before))
            results.show(f"{title}, before", before.refusals())
        target = f"{before.share:.1%}" if before else ""
        results.show(title, str(got), target, before is not None and got.share >= before.share, **vars(got))
        refusal_s = got.p95_refusal_s
        results.show(title, got.refusals(), "" if refusal_s is None else "under 1 s", (refusal_s or 0) < 1)
    sys.exit(results.missed)


if __name__ == "__main__":
    main()
