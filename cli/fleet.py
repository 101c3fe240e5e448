"""The --profile and --replicas options, and the simulated fleet that they describe."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kvgate.cli.output import ProgressBar
from kvgate.costs.profile import Profile, ProfileError
from kvgate.lab.profiling.profile_file import read_profile
from kvgate.policies import Contract
from kvgate.policies.contract.model import Task, UpstreamKind

if TYPE_CHECKING:
    from kvgate.lab.simulator import Hardware
    from kvgate.lab.traffic import Traffic

MAX_REPLICAS = 1024
_MAX_KV_TOKENS = 600_000_000  # of one backend; the accounts of its blocks then take about 2 GB


@dataclass(frozen=True, slots=True)
class SimulatedFleet:
    """The profile and the simulated replicas of each backend."""

    profiles: Mapping[str, Profile]
    hardware: Mapping[str, "Hardware"]
    to_size: str | None  # the backend whose replicas are `auto`
    notes: Sequence[str]  # what the contract asks of its backends that is not simulated

    def most_replicas(self, backend: str) -> int:
        return min(MAX_REPLICAS, _MAX_KV_TOKENS // self.profiles[backend].capacity.kv_tokens)


def add_fleet_arguments(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        "--profile",
        action="append",
        default=[],
        required=required,
        metavar="[BACKEND=]FILE",
        help="a file from `kvgate profile`, for one backend or for all the others; repeatable",
    )
    parser.add_argument(
        "--replicas",
        action="append",
        default=[],
        type=_replicas,
        metavar="[BACKEND=]N",
        help="how many replicas, in place of the contract's count; simulate and validate also take `auto`",
    )


class FleetOptions:
    """The values of --profile and --replicas by backend, where None is every other. Methods raise ProfileError."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._replicas: list[tuple[str | None, int | None]] = args.replicas
        self._profiles: dict[str | None, Profile] = {}
        for backend, file in map(_backend_and_file, args.profile):
            if backend in self._profiles:
                whom = "every backend; write BACKEND=FILE" if backend is None else f"backend {backend}"
                raise ProfileError(f"--profile is given twice for {whom}")
            self._profiles[backend] = read_profile(file)

    def check_names(self, *contracts: Contract) -> None:
        """Each backend that an option names must be in one of the contracts."""
        counts, known = dict(self._replicas), dict.fromkeys(name for each in contracts for name in each.backends)
        if len(counts) < len(self._replicas):
            raise ProfileError("--replicas is given twice for one backend")
        for flag, named in (("--profile", self._profiles), ("--replicas", counts)):
            if unknown := [name for name in named if name is not None and name not in known]:
                raise ProfileError(f"{flag} names the backend {unknown[0]!r}, and the backends are {', '.join(known)}")

    def replicas(self, contract: Contract) -> dict[str, int | None]:
        """The replicas of each backend. None stands for `auto`."""
        counts = dict(self._replicas)
        return {name: counts.get(name, counts.get(None, spec.replicas)) for name, spec in contract.backends.items()}

    def fit_the_rest(self, contract: Contract, trace: str) -> list[str]:
        """Gives each backend that has no profile one that is fitted to a request log. Returns the fit's notes."""
        from kvgate.lab.profiling.from_log import fit_log
        from kvgate.lab.traffic.files import is_request_log

        lacking = {name: spec for name, spec in contract.backends.items() if name not in self._profiles}
        if None in self._profiles or not any(spec.task is Task.GENERATE for spec in lacking.values()):
            return []
        if Path(trace).exists() and not Path(trace).is_file():
            raise ProfileError(f"{trace} is not a regular file, and a fit must read it twice; pass --profile")
        if not is_request_log(trace):
            if self._profiles:
                return []
            raise ProfileError(f"--profile is required, since {trace} is not a request log that one could be fitted to")
        with ProgressBar("fitting") as progress:
            fit = fit_log(trace, contract, progress=progress)
        notes = []
        for name, spec in lacking.items():
            if name in fit.profiles:
                self._profiles[name] = fit.profiles[name]
                notes.append(f"backend {name} has no --profile, so its speed is fitted to {trace}")
                notes += [note for note in fit.notes if note.startswith(f"backend {name}: ")]
            elif spec.task is not Task.GENERATE:  # it gets no traffic, so any will do
                self._profiles[name] = next(iter(fit.profiles.values()))
        return notes

    def profiles(self, contract: Contract, fallback: Profile | None = None) -> dict[str, Profile]:
        """One for each backend. A pool size or a limit on requests that the contract states replaces the profile's."""
        profiles = {}
        for name, spec in contract.backends.items():
            profile = self._profiles.get(name) or self._profiles.get(None) or fallback
            if profile is None:
                raise ProfileError(f"backend {name} has no profile; add --profile {name}=FILE")
            kv_tokens = spec.kv_tokens or profile.capacity.kv_tokens
            sequences = (spec.upstream and spec.upstream.max_concurrent_requests) or profile.capacity.step_sequences
            capacity = replace(profile.capacity, kv_tokens=kv_tokens, step_sequences=sequences)
            profiles[name] = replace(profile, capacity=capacity)
        return profiles


def read_fleets(
    args: argparse.Namespace, *contracts: Contract, fallback: Profile | None = None, log: str | None = None
) -> list[SimulatedFleet]:
    """One for each contract. Profiles that are missing are fitted to `log`, under the first. Raises ProfileError."""
    from kvgate.lab.simulator import Hardware

    options = FleetOptions(args)
    options.check_names(*contracts)
    fitted = options.fit_the_rest(contracts[0], log) if log else []
    fleets = []
    for contract in contracts:
        profiles, wanted = options.profiles(contract, fallback), options.replicas(contract)
        to_size = [name for name, count in wanted.items() if count is None]
        if len(to_size) > 1:
            raise ProfileError(f"--replicas auto sizes one backend at a time; write --replicas {to_size[0]}=auto")
        hardware = {name: Hardware.of(profiles[name], wanted[name] or 1) for name in wanted}
        fleets.append(
            SimulatedFleet(profiles, hardware, next(iter(to_size), None), [*fitted, *_not_simulated(contract)])
        )
        for name, each in hardware.items():
            if each.replicas > fleets[-1].most_replicas(name):
                raise ProfileError(f"backend {name} has more than {_MAX_KV_TOKENS:,} KV tokens, too many to simulate")
    return fleets


def at_logged_pace(fleet: SimulatedFleet, contract: Contract, traffic: "Traffic", rate: float) -> SimulatedFleet:
    """Each lone server that wrote the log runs as fast as the log shows, if its profile is of that very server."""
    from kvgate.lab.profiling.pace import logged_spells, mean_pace

    hardware, notes = dict(fleet.hardware), list(fleet.notes)
    for name, spec in contract.backends.items():
        if spells := logged_spells(traffic, spec, fleet.profiles[name]):
            hardware[name] = replace(hardware[name], paces=[(each.from_s / rate, each.pace) for each in spells])
            notes.append(
                f"backend {name} runs at the pace that the log shows from moment to moment; "
                f"on average its steps take {mean_pace(spells):.2f} times as long as in its profile"
            )
    return replace(fleet, hardware=hardware, notes=notes)


def read_fixed_fleet(args: argparse.Namespace, contract: Contract) -> SimulatedFleet:
    """The fleet of `explain` and `test`, which run on a stand-in if they have no profile. Raises ProfileError."""
    from kvgate.lab.profiling.estimate import stand_in_profile

    [fleet] = read_fleets(args, contract, fallback=None if args.profile else stand_in_profile())
    if fleet.to_size:
        raise ProfileError("--replicas auto is for simulate and validate; give a number")
    return fleet


def hardware_lines(args: argparse.Namespace, fleet: SimulatedFleet) -> list[str]:
    lines = [
        f"Backend {name} is simulated as {fleet.hardware[name].replicas} x {profile.label}."
        for name, profile in fleet.profiles.items()
    ]
    return lines if args.profile else [*lines, "That is a stand-in: pass --profile for your own times and sizes."]


def _not_simulated(contract: Contract) -> Iterator[str]:
    for name, spec in contract.backends.items():
        if spec.task is not Task.GENERATE:
            yield f"backend {name} gets no traffic, since only generation is simulated"
        elif spec.upstream and spec.upstream.kind is not UpstreamKind.LLAMA_CPP:
            yield f"backend {name} is simulated with kvgate's scheduler, not that of {spec.upstream.kind}"
        if spec.engine.ngram_speculation or spec.engine.draft_model:
            yield f"backend {name} is simulated without speculation"
        if spec.engine.host_tokens:
            yield f"backend {name} is simulated without its KV tiers"
        if spec.engine.pipeline_parallel > 1:
            yield f"backend {name} is simulated one step at a time, though its pipeline stages overlap"


def _replicas(text: str) -> tuple[str | None, int | None]:
    name, equals, count = text.rpartition("=")
    if count != "auto" and not (count.isdecimal() and len(count) < 9 and 1 <= int(count) <= MAX_REPLICAS):
        raise argparse.ArgumentTypeError(f"{count!r} is not `auto` or a whole number from 1 to {MAX_REPLICAS}")
    return name if equals else None, None if count == "auto" else int(count)


def labels_of(profiles: Mapping[str, Profile]) -> dict[str, str]:
    """The `profiles` of every command's JSON."""
    return {backend: profile.label for backend, profile in profiles.items()}


def profile_files(options: Sequence[str]) -> list[str]:
    return [file for _, file in map(_backend_and_file, options)]


def _backend_and_file(option: str) -> tuple[str | None, str]:
    name, equals, file = option.partition("=")
    return (name, file) if equals and not Path(option).exists() else (None, option)
