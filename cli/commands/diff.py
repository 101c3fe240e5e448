"""Say what changed between two contracts and, given traffic, what that does to whom."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

from kvgate.cli.failure import fail
from kvgate.cli.fleet import add_fleet_arguments, read_fleets
from kvgate.cli.html import add_html_argument, check_html_path, write_html
from kvgate.cli.progress import Progress
from kvgate.cli.traffic import add_traffic_arguments, read_traffic
from kvgate.costs.profile import ProfileError

if TYPE_CHECKING:
    from kvgate.lab.diff import Effect
    from kvgate.policies import Contract


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="a contract")
    parser.add_argument("new", metavar="NEW", help="a contract")
    add_traffic_arguments(parser, required=False)
    add_fleet_arguments(parser, required=False)
    parser.add_argument("--json", action="store_true", help="print the result as JSON instead of Markdown")
    add_html_argument(parser)


def run(args: argparse.Namespace) -> int:
    from kvgate.lab.diff import Diff, changes_between
    from kvgate.lab.diff.markdown import diff_markdown
    from kvgate.lab.reports.diff import diff_html
    from kvgate.lab.traffic import TrafficError
    from kvgate.policies import ContractError, load_contract

    if args.trace is None and (args.profile or args.replicas or args.rate != 1 or args.seed):
        return fail("diff", "--profile, --replicas, --rate and --seed need a --trace to play")
    if args.trace is not None and not args.profile:
        return fail("diff", "--trace needs a --profile to play on; `kvgate profile` makes one")
    facts: dict[str, str] = {"Old": args.old, "New": args.new}
    notes: list[str] = []
    try:
        check_html_path(args.html, args.old, args.new, args.trace, *args.profile)
        old, new = load_contract(args.old), load_contract(args.new)
        diff = Diff(changes_between(old, new), None if args.trace is None else _play(args, old, new, facts, notes))
    except ContractError as error:
        print(error, file=sys.stderr)
        return 1
    except (OSError, ProfileError, TrafficError) as error:
        return fail("diff", error)
    if args.json:
        print(json.dumps(diff.as_json() | {"facts": facts, "notes": notes}, indent=2))
    else:
        print(diff_markdown(diff, facts, notes))
    if args.html and not write_html("diff", args.html, diff_html(new.service, facts, diff, notes)):
        return 2
    return 0 if diff.effect is None or diff.effect.new.kept else 1


def _play(
    args: argparse.Namespace, old: "Contract", new: "Contract", facts: dict[str, str], notes: list[str]
) -> "Effect":
    """Adds to `facts` and `notes` what the result rests on."""
    from kvgate.gateway.policy import needing_restart
    from kvgate.lab.diff import effect_of
    from kvgate.lab.simulator import Replay

    before, after = read_fleets(args, old, new)
    if before.to_size or after.to_size:
        raise ProfileError("two contracts are compared on one fleet, so --replicas takes a number")
    traffic = read_traffic(args.trace)
    facts["Traffic"] = f"{args.trace} at rate {args.rate:g}, seed {args.seed}"
    for name, profile in after.profiles.items():
        facts[f"Backend {name}"] = f"{after.hardware[name].replicas} x {profile.label}"
        if name in old.backends and new.backends[name].path in needing_restart(old, new):
            notes.append(
                f"backend {name} changes, but has one profile on both sides; its speed is taken to be the same"
            )
    notes += [*dict.fromkeys([*before.notes, *after.notes]), *traffic.notes]
    with Progress("simulating") as progress:
        return effect_of(Replay(traffic, args.rate, args.seed, progress), (old, before.hardware), (new, after.hardware))
