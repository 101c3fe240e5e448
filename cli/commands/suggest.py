"""Write a contract whose classes, budgets and quotas come from the traffic."""

import argparse
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kvgate.cli.fleet import FleetOptions, SimulatedFleet, add_fleet_arguments, labels_of, profile_files
from kvgate.cli.output import ProgressBar
from kvgate.cli.traffic import print_notes, read_traffic
from kvgate.costs.profile import Profile, ProfileError
from kvgate.lab import LabError
from kvgate.lab.profiling.from_log import MIN_REQUESTS, fit_requests
from kvgate.lab.profiling.pace import logged_spells, mean_pace
from kvgate.lab.profiling.timings import logged_requests
from kvgate.lab.suggest.suggestion import PoolingUse, SuggestionBasis, suggest
from kvgate.lab.suggest.text import suggestion_json, suggestion_lines
from kvgate.lab.traffic.files import is_request_log
from kvgate.policies import Contract, load_contract
from kvgate.policies.contract.diagnostics import printable
from kvgate.policies.contract.model import Task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("contract", metavar="CONTRACT", help="the contract to start from, which is not changed")
    add("--trace", required=True, metavar="FILE", help="a request log; with --profile, any other traffic too")
    add("--output", type=Path, required=True, metavar="FILE", help="where to write the suggested contract")
    add("--force", action="store_true", help="replace the output if it exists")
    add_fleet_arguments(parser, required=False)
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    _check_output(args)
    contract = load_contract(args.contract)
    basis, notes = _gather(args, contract)
    with ProgressBar("suggesting") as progress:
        suggestion = suggest(contract, basis, args.output, progress)
    _write(args.output, suggestion.text, args.force)
    print_notes(notes := [*notes, *suggestion.notes])

    if args.json:
        given = {"contract": args.contract, "trace": args.trace, "file": str(args.output)}
        facts = {
            "simulated": True,
            "profiles": labels_of(basis.profiles),
            "notes": [*basis.traffic.notes, *notes],
        }
        print(json.dumps({"version": 1, **given, **suggestion_json(suggestion), **facts}, indent=2))
    else:
        fleet = [f"Backend {n}: {basis.replicas[n]} x {each.label}." for n, each in basis.profiles.items()]
        lines = [f"Wrote {args.output}, in enforce mode. Each number in it says where it came from.", *fleet]
        print(*map(printable, lines), *suggestion_lines(suggestion), sep="\n")
    return 0 if suggestion.passed else 1


def _gather(args: argparse.Namespace, contract: Contract) -> tuple[SuggestionBasis, list[str]]:
    """Raises LabError and ProfileError."""
    generating = [name for name, spec in contract.backends.items() if spec.task is Task.GENERATE]
    if not generating:
        raise LabError("no backend of this contract generates text, and embeddings and rerank are not simulated")
    options = FleetOptions(args)
    options.check_names(contract)
    replicas = {name: count for name, count in options.replicas(contract).items() if count}
    if len(replicas) < len(contract.backends):
        raise ProfileError("--replicas auto is for simulate and validate; give a number")
    profiles: dict[str, Profile] = {}
    for name in generating:
        with suppress(ProfileError):  # it has none
            profiles |= options.profiles(replace(contract, backends={name: contract.backends[name]}))
    lacking = {name: contract.backends[name] for name in generating if name not in profiles}
    is_pipe = Path(args.trace).exists() and not (Path(args.trace).is_file() or Path(args.trace).is_dir())
    if is_pipe and lacking:
        raise ProfileError(f"{args.trace} is not a regular file, and a fit must read it twice; pass --profile")
    is_log = not is_pipe and is_request_log(args.trace)
    traffic, pooling, notes = read_traffic(args.trace), PoolingUse(), list[str]()
    if lacking and not is_log:
        raise ProfileError(
            f"{args.trace} is not a request log, so it has no timings to learn the speed of backend "
            f"{next(iter(lacking))} from. Pass --profile, with a file from `kvgate profile`"
        )
    served = {name: replicas[name] for name, spec in lacking.items() if spec.is_discovered}
    is_of_this_fleet = not profiles and all(n in served or replicas[n] == s.replicas for n, s in lacking.items())
    with ProgressBar("fitting") as progress:
        requests = pooling.taken_from(logged_requests(args.trace, progress) if is_log else (), contract)
        if lacking:
            fit = fit_requests(requests, args.trace, contract, served)
            profiles, notes = {**fit.profiles, **profiles}, list(fit.notes)
        else:
            for _ in requests:  # for those that embed or rank
                pass
    for name, profile in profiles.items():
        if spells := logged_spells(traffic, contract.backends[name], profile):
            profiles[name] = replace(profile, costs=profile.costs.at_pace(mean_pace(spells), profile.costs.error))
    slowest = max(profiles, key=lambda name: profiles[name].costs.prefill_token_s)
    for name in generating:
        if name not in profiles:
            notes.append(f"backend {name} answered under {MIN_REQUESTS} requests, so it is simulated as {slowest} is")
    profiles = {name: profiles.get(name, profiles[slowest]) for name in generating}
    fleet = SimulatedFleet(profiles, {}, None, ())
    if vast := [name for name in generating if replicas[name] > fleet.most_replicas(name)]:
        raise ProfileError(f"backend {vast[0]} has too much KV to simulate on {replicas[vast[0]]} replicas")
    return SuggestionBasis(args.trace, traffic, pooling, profiles, replicas, is_of_this_fleet), notes


def _check_output(args: argparse.Namespace) -> None:
    """Raises OSError now, rather than after a minute of work."""
    path: Path = args.output
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OSError(f"cannot write {path}: name a file in a folder that exists and may be written")
    for source in (args.trace, *profile_files(args.profile)):
        if path.exists() and Path(source).exists() and path.samefile(source):
            raise OSError(f"--output would replace {source}; name another file")
    if path.exists() and not args.force:
        raise OSError(f"cannot write {path}: it exists; pass --force to replace it")


def _write(path: Path, text: str, force: bool) -> None:
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
