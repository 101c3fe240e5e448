"""How often `kvgate diff` fails harmless edits and passes harmful ones, around capacity. Exits 1 if it errs at all."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from kvgate.lab.diff import effect_of
from kvgate.lab.diff.effect import Deployment
from kvgate.lab.profiling.profile_file import read_profile
from kvgate.lab.simulator import Hardware, Replay
from kvgate.lab.traffic import open_traffic
from kvgate.policies.contract.load import parse_contract

PROFILE = Path(__file__).parents[1] / "examples/planning/llama-2-70b-4xh100.json"
CHAT = {"max_prompt_tokens": 2000, "max_output_tokens": 300, "priority": "high", "p95_ttft_ms": 900, "p95_tpot_ms": 80}
LONG = {"max_prompt_tokens": 8000, "max_output_tokens": 300, "p95_ttft_ms": 2500}
SOURCES = {
    "chat": {
        "per_second": 2,
        "prompt_tokens": {"min": 400, "max": 2000},
        "output_tokens": {"min": 20, "max": 200},
        "tenants": {"a": 60, "b": 25, "c": 10, "d": 4, "e": 1},
    },
    "long": {
        "per_second": 0.2,
        "prompt_tokens": {"min": 2001, "max": 8000},
        "output_tokens": {"min": 20, "max": 200},
        "tenants": {"f": 4, "g": 1},
    },
}
# Each edit is what it changes in the class chat, and in the rest. The harmless ones disturb decisions and no more.
HARMLESS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "a TTFT budget 1% looser": ({"p95_ttft_ms": 909}, {}),
    "a TPOT budget 1% tighter": ({"p95_tpot_ms": 79.2}, {}),
    "a TTFT budget 1% tighter": ({"p95_ttft_ms": 891}, {}),
}
HARMFUL: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "a TTFT budget of a third": ({"p95_ttft_ms": 300}, {}),
    "chat goes last, with a budget of a minute": ({"priority": "low", "p95_ttft_ms": 60_000}, {}),
    "a quota of half a tenant's traffic": ({}, {"tenants": {"*": {}, "b": {"quotas": {"requests_per_minute": 15}}}}),
}
MARGINAL = {"chat may not wait": ({"queue_policy": "refuse"}, dict[str, Any]())}  # shown, and not judged


def deployment(chat: dict[str, Any], rest: dict[str, Any]) -> Deployment:
    classes = {"chat": CHAT | chat, "long": LONG}
    contract = parse_contract(json.dumps({"service": "api", "traffic_classes": classes, **rest}))
    return contract, dict.fromkeys(contract.backends, Hardware.of(read_profile(PROFILE), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--rates", type=float, nargs="+", default=[1.2, 1.6])
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as mix:
        print(json.dumps({"seconds": args.seconds, "sources": SOURCES}), file=mix, flush=True)
        traffic = open_traffic(mix.name)
    old, errors = deployment({}, {}), 0
    for rate in args.rates:
        for name, edit in (HARMLESS | HARMFUL | MARGINAL).items():
            new = deployment(*edit)
            effects = [effect_of(Replay(traffic, rate, seed), old, new) for seed in range(args.seeds)]
            failed = sum(bool(effect.regressions or effect.unkept_budgets) for effect in effects)
            errors += failed if name in HARMLESS else (args.seeds - failed) * (name in HARMFUL)
            attainment = sum(effect.old.total.attainment or 0 for effect in effects) / args.seeds
            shifted = sum(effect.shifted for effect in effects) / sum(effect.requests for effect in effects)
            print(
                f"Simulated at rate {rate:g}, {attainment:.1%} within budget; {name}: {shifted:.1%} of decisions "
                f"change, and {failed} of {args.seeds} seeds fail",
                flush=True,
            )
    sys.exit(int(errors > 0))


if __name__ == "__main__":
    main()
