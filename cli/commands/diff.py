"""Say what changed between two contracts, and fail if that makes a tenant or a class worse off."""

import argparse
import json

from kvgate.cli.fleet import SimulatedFleet, add_fleet_arguments, at_logged_pace, labels_of, profile_files, read_fleets
from kvgate.cli.output import ProgressBar, add_html_argument, check_html_path, fail, write_html
from kvgate.cli.traffic import add_traffic_arguments, read_traffic
from kvgate.costs.profile import ProfileError
from kvgate.gateway.config.policy import needing_restart
from kvgate.lab.diff import Effect, diff_of, effect_of
from kvgate.lab.diff.markdown import diff_markdown
from kvgate.lab.reports.diff import diff_html
from kvgate.lab.results.text import mismatch_notes
from kvgate.lab.simulator import Replay
from kvgate.policies import Contract, load_contract


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the contract before the change")
    parser.add_argument("new", metavar="NEW", help="the contract after the change")
    add_traffic_arguments(parser, required=False)
    add_fleet_arguments(parser, required=False)
    parser.add_argument("--json", action="store_true", help="print the result as JSON instead of Markdown")
    add_html_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.trace is None and (args.profile or args.replicas or args.rate != 1 or args.seed):
        return fail("diff", "--profile, --replicas, --rate and --seed need a --trace to play")
    check_html_path(args.html, args.old, args.new, args.trace, *profile_files(args.profile))
    old, new = load_contract(args.old), load_contract(args.new)
    effect, fleet, notes = (None, None, []) if args.trace is None else _play(args, old, new)
    diff = diff_of(old, new, effect)
    facts = {"Old": args.old, "New": args.new, **(_facts(args, fleet) if fleet else {})}
    if args.json:
        given = {"trace": args.trace, "rate": args.rate, "seed": args.seed}
        rests_on = {"profiles": labels_of(fleet.profiles if fleet else {}), "notes": notes}
        print(json.dumps(diff.as_json() | given | rests_on, indent=2))
    else:
        print(diff_markdown(diff, facts, notes))
    if args.html:
        write_html(args.html, diff_html(new.service, facts, diff, notes))
    return 0 if diff.passed else 1


def _play(args: argparse.Namespace, old: Contract, new: Contract) -> tuple[Effect, SimulatedFleet, list[str]]:
    """The effect, the new contract's fleet, and notes on what the result rests on."""
    before, after = read_fleets(args, old, new, log=args.trace)
    if before.to_size or after.to_size:
        raise ProfileError("two contracts are compared on one fleet, so --replicas takes a number")
    traffic = read_traffic(args.trace)
    before, after = (at_logged_pace(fleet, each, traffic, args.rate) for fleet, each in ((before, old), (after, new)))
    with ProgressBar("simulating") as progress:
        replay = Replay(traffic, args.rate, args.seed, progress)
        effect = effect_of(replay, (old, before.hardware), (new, after.hardware))
    notes = [
        f"backend {name} changes, but has one profile on both sides; its speed is taken to be the same"
        for name, spec in new.backends.items()
        if name in old.backends and spec.path in needing_restart(old, new)
    ]
    notes += [*dict.fromkeys([*before.notes, *after.notes]), *traffic.notes]
    return effect, after, [*notes, *mismatch_notes(new, traffic.arrivals(args.rate, args.seed), effect.new)]


def _facts(args: argparse.Namespace, fleet: SimulatedFleet) -> dict[str, str]:
    backends = {
        f"Backend {name}": f"{fleet.hardware[name].replicas} x {profile.label}"
        for name, profile in fleet.profiles.items()
    }
    return {"Traffic": f"{args.trace} at rate {args.rate:g}, seed {args.seed}", **backends}
