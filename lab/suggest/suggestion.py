"""The steps from a contract and its traffic to a suggested contract, and its check by simulation."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvgate.costs.profile import Profile
from kvgate.lab import LabError
from kvgate.lab.profiling.timings import LoggedRequest
from kvgate.lab.simulator import Hardware
from kvgate.lab.suggest.budgets import choose_budgets
from kvgate.lab.suggest.classes import plan_classes
from kvgate.lab.suggest.quotas import TenantPeaks, Use, generation_peaks, with_quotas
from kvgate.lab.suggest.rewrite import Commented, plain, read_data, rewrite, with_absolute_paths
from kvgate.lab.suggest.survey import Stretch, played, survey, with_later_turns
from kvgate.lab.suggest.trials import RateBounds, StretchResult, StretchSimulator, without_quotas
from kvgate.lab.traffic import Traffic
from kvgate.policies.contract.build import build_contract
from kvgate.policies.contract.load import check_text, read_bytes
from kvgate.policies.contract.model import ANONYMOUS, Contract, Mode

_ORDER = ("max_prompt_tokens", "max_output_tokens", "priority", "p95_ttft_ms", "p95_tpot_ms")


@dataclass(slots=True)
class PoolingUse:
    """A log's requests to embed or rank. They are not replayed, but they count towards limits and quotas."""

    peaks: TenantPeaks = field(default_factory=TenantPeaks)
    longest: Counter[tuple[str, str]] = field(default_factory=Counter)  # by class and backend

    def taken_from(self, requests: Iterable[LoggedRequest], contract: Contract) -> Iterator[LoggedRequest]:
        """Passes every request on."""
        for request in requests:
            key = request.traffic_class, request.backend
            if request.is_pooling and key[0] in contract.traffic_classes and key[1] in contract.backends:
                self.longest[key] = max(self.longest[key], request.prompt_tokens)
                use = Use(request.arrived_s, request.tenant or ANONYMOUS, request.prompt_tokens + 1, request.plan)
                self.peaks.add(use, contract.tenants)
            yield request


@dataclass(frozen=True, slots=True)
class SuggestionBasis:
    """What a suggestion is made from."""

    trace: str
    traffic: Traffic
    pooling: PoolingUse
    profiles: Mapping[str, Profile]  # of the backends that generate
    replicas: Mapping[str, int]
    is_of_this_fleet: bool  # the traffic is a log, and the profiles were fitted to it


@dataclass(frozen=True, slots=True)
class Suggestion:
    """A suggested contract, and how it did in simulation."""

    text: str
    contract: Contract
    requests: int
    seconds: float
    busiest: Stretch
    trial: StretchResult  # of the busiest stretch, with quotas
    is_overloaded: bool
    covers_the_log: bool
    headroom: RateBounds
    notes: Sequence[str]

    @property
    def passed(self) -> bool:
        """A profile that is fitted to little is cautious, and must not outweigh what the log measured."""
        return self.trial.summary.kept or self.covers_the_log


def suggest(
    contract: Contract, basis: SuggestionBasis, output: Path, progress: Callable[[float, str], None] = lambda *_: None
) -> Suggestion:
    """`contract` was loaded from a file, and the text is for one at `output`. Raises LabError."""
    assert contract.path
    content, profiles = read_bytes(contract.path), basis.profiles
    data = read_data(content)
    if output.absolute().parent != contract.path.parent:
        data = with_absolute_paths(data, contract.path.parent)
    rooms = {name: min(each.capacity.context_tokens, each.capacity.kv_tokens) for name, each in profiles.items()}
    first = next(iter(profiles.values()))
    seen = survey(basis.traffic, contract, first.costs, max(rooms.values()), lambda done: progress(done, "sizes"))
    if not seen.total.requests:
        cause = "is longer than the window" if seen.too_long else "is from a tenant or for a class that it turns away"
        raise LabError(f"the contract can serve none of {basis.trace}: each request {cause}")
    plan = plan_classes(contract, data["traffic_classes"], seen, rooms, basis.pooling.longest)
    notes = plan.notes
    if seen.too_long:
        notes.append(f"{seen.too_long:,} prompts are too long for the window of {max(rooms.values()):,} tokens")

    def built(classes: Mapping[str, Commented]) -> tuple[dict[str, Any], Contract]:
        new = _enforcing(data, classes)
        return new, build_contract(plain(new), output.absolute())

    # A backend that embeds or ranks gets no simulated request, so any hardware will do for it.
    hardware = {name: Hardware.of(profiles.get(name, first), basis.replicas[name]) for name in contract.backends}
    trials = StretchSimulator(seen.busiest, profiles, hardware, progress)
    draft = without_quotas(built(plan.specs)[1])
    chosen = choose_budgets(draft, plan.needing_budgets, trials, trusts_the_log=basis.is_of_this_fleet)
    new, budgeted = built({name: _with(spec, chosen.budgets.get(name, {})) for name, spec in plan.specs.items()})

    arrivals = with_later_turns(played(basis.traffic, lambda done: progress(done, "quotas")))
    new, quota_notes = with_quotas(new, budgeted, [generation_peaks(arrivals, budgeted), basis.pooling.peaks])
    text = rewrite(content, new, f"from {seen.total.requests:,} requests in {Path(basis.trace).name}.")
    checked = check_text(text, str(output), output.absolute())
    suggested = checked.unwrap()
    notes += quota_notes
    notes += [f"{output}:{each.line}: {each.message}" for each in checked.diagnostics if each.severity == "warning"]

    trial = trials.run(suggested, label="the contract")
    kept_rate, missed = chosen.kept_rate, None
    if trial.summary.has_capacity:
        kept_rate = max(kept_rate or 1.0, 1.0)
    else:
        kept_rate, missed = kept_rate if kept_rate and kept_rate < 1 else None, trial
    headroom = trials.headroom(without_quotas(suggested), kept_rate, missed)
    requests = seen.total.requests + seen.too_long
    return Suggestion(
        text,
        suggested,
        requests,
        seen.seconds,
        seen.busiest,
        trial,
        chosen.is_overloaded,
        chosen.covers_the_log,
        headroom,
        notes,
    )


def _enforcing(data: Mapping[str, Any], classes: Mapping[str, Commented]) -> dict[str, Any]:
    mode = Commented(Mode.ENFORCE.value, "`observe` would only record what this contract decides")
    about = "a request gets the class that it names, or else the first that its prompt fits"
    new = {}
    for key, value in data.items():
        if key == "mode" or (key == "traffic_classes" and "mode" not in data):
            new["mode"] = mode
        if key != "mode":
            new[key] = Commented(dict(classes), about) if key == "traffic_classes" else value
    return new


def _with(spec: Commented, budgets: Mapping[str, Commented]) -> Commented:
    whole = {**spec.value, **budgets}
    return Commented({key: whole[key] for key in (*_ORDER, *whole) if key in whole}, spec.comment)
