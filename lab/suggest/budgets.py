"""The suggested latency budgets.

The busiest stretch is first simulated with no budgets, which shows what the hardware gives each class. A budget starts
at a margin over that, and over what the log measured. Budgets change how requests are scheduled, so they are then
simulated in turn, with more traffic than there was, and loosened until they are kept.

Traffic that the hardware cannot keep up with would set budgets as long as its backlog. It is slowed down until there is
none, so that the contract sheds the excess and serves the rest in time.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvgate.lab import LabError
from kvgate.lab.results import Group, Outcome
from kvgate.lab.results.text import counted
from kvgate.lab.suggest.rewrite import Commented
from kvgate.lab.suggest.rounding import round_number
from kvgate.lab.suggest.survey import class_chooser
from kvgate.lab.suggest.trials import StretchResult, StretchSimulator, lone_tpot_s, lone_ttft_s, served_nobody
from kvgate.lab.traffic import Arrival
from kvgate.policies.attainment import p95_ms
from kvgate.policies.contract.diagnostics import Code
from kvgate.policies.contract.model import Contract, TrafficClass
from kvgate.policies.feasibility import feasibility_findings

TTFT, TPOT = "p95_ttft_ms", "p95_tpot_ms"
Budgets = dict[str, dict[str, Commented]]  # by class, and then by key

_MARGIN = 1.5
_WIDE_MARGIN, _SHORT_STRETCH = 2.5, 100  # so few requests may have missed every burst
_GROWTH = 1.25  # budgets should survive this much more traffic
_SAFE_ATTAINMENT = 0.975
_LOOSENING, _MOST_LOOSENINGS = 1.4, 3
_FEW_REQUESTS = 20  # these have no p95 to speak of
_LONE_MARGIN = 3
_LEAST_MS = {TTFT: 250, TPOT: 20}  # below these, the network and the operating system decide
_MOST_MS = 80_000_000  # the largest round number that a contract takes
_MOST_OVERSTATED = 1.5  # a simulated p95, over the log's
_SLOWING, _MOST_SLOWINGS = 0.7, 20


@dataclass(frozen=True, slots=True)
class ChosenBudgets:
    """Budgets, and what was learned of them on the way."""

    budgets: Budgets
    is_overloaded: bool
    covers_the_log: bool  # the log shows a server that kept up, and they allow for what it measured
    kept_rate: float | None  # the highest that was tried and kept


def choose_budgets(
    draft: Contract, names: Sequence[str], trials: StretchSimulator, *, trusts_the_log: bool
) -> ChosenBudgets:
    """`trusts_the_log` if its timings are of the hardware that is simulated. Raises LabError."""
    free = trials.run(draft, label="no budgets")
    if served_nobody(free.summary):
        refusals = counted(free.summary.total.refusals)
        raise LabError(f"the contract's rules reject every request ({refusals}); does the traffic name its tenants?")
    measured = _measured(draft, trials) if trusts_the_log else None
    is_overloaded = _falls_behind(free) and measured is None
    for _ in range(_MOST_SLOWINGS):
        if not (_falls_behind(free) or _overstates(free, measured or {})):
            break
        # No more can be served than in the time that the slowest took to start, and that estimate saves many runs.
        seconds, late = trials.stretch.seconds(free.rate), free.summary.total.ttft
        share = seconds / (seconds + late.p95_ms / 1000) if late and seconds else 1.0
        free = trials.run(draft, free.rate * min(_SLOWING, share), "no budgets")

    first = {name: _first_budgets(draft.traffic_classes[name], free, measured or {}) for name in names}
    budgets = _feasible(draft, _for_rare_classes(draft, first, free, trials), trials)
    rates = (_GROWTH * free.rate, free.rate) if is_overloaded or free.rate == 1 else (1.0, free.rate)
    for rate in rates:
        tried = budgets
        for loosenings in range(_MOST_LOOSENINGS + 1):
            trial = trials.run(with_budgets(draft, tried), rate, "budgets")
            at_risk = {name: group for name, group in trial.summary.classes.items() if _is_at_risk(group)}
            is_last = loosenings == _MOST_LOOSENINGS or not at_risk.keys() & tried.keys()
            if trial.summary.has_capacity and is_last:
                return ChosenBudgets(tried, is_overloaded, measured is not None, rate)
            if is_last:
                break
            tried = _feasible(draft, _loosened(tried, at_risk, rate), trials)
    return ChosenBudgets(tried, is_overloaded, measured is not None, None)


def with_budgets(draft: Contract, budgets: Budgets) -> Contract:
    def budgeted(traffic_class: TrafficClass) -> TrafficClass:
        values: dict[str, Any] = {key: each.value for key, each in budgets.get(traffic_class.name, {}).items()}
        return replace(traffic_class, **values)

    return replace(draft, traffic_classes={name: budgeted(each) for name, each in draft.traffic_classes.items()})


def _falls_behind(trial: StretchResult) -> bool:
    return trial.has_backlog or not (trial.summary.total.kept and trial.summary.sessions.enough_began)


def _overstates(trial: StretchResult, measured: Mapping[str, Mapping[str, float | None]]) -> bool:
    """A client that waits for each reply keeps a server full, and a replay of it queues where the client never did."""
    logged_ms = max([_LEAST_MS[TTFT], *(each[TTFT] or 0 for each in measured.values())])
    simulated = trial.summary.total.ttft
    return bool(measured and simulated and simulated.p95_ms > _MOST_OVERSTATED * logged_ms and trial.rate > _SLOWING**2)


def _is_at_risk(group: Group) -> bool:
    return group.attainment is not None and group.attainment < _SAFE_ATTAINMENT


def _measured(draft: Contract, trials: StretchSimulator) -> dict[str, dict[str, float | None]] | None:
    """The p95s that the log has for each of the new classes. None if it shows a server that did not keep up."""
    choose, served = class_chooser(draft), list[tuple[Arrival, str, float]]()
    times_s = defaultdict[str, dict[str, list[float]]](lambda: {TTFT: [], TPOT: []})
    shed = 0
    for arrival in trials.stretch.requests:
        if not (logged := arrival.logged) or arrival.batch or not (choice := choose(arrival)):
            continue
        shed += logged.outcome in (Outcome.REFUSED, Outcome.BATCH_LANE)
        backend = logged.backend or ""
        if logged.ttft_s is not None and backend in trials.profiles and logged.outcome is not Outcome.BATCH_LANE:
            served.append((arrival, backend, logged.ttft_s))
            times_s[choice.name][TTFT].append(logged.ttft_s)
            times_s[choice.name][TPOT] += [logged.tpot_s] if logged.tpot_s is not None else []
    if len(served) <= _SAFE_ATTAINMENT * (len(served) + shed) or trials.shows_backlog(served):
        return None
    return {name: {key: p95_ms(each) for key, each in by_key.items()} for name, by_key in times_s.items()}


def _first_budgets(
    traffic_class: TrafficClass, free: StretchResult, measured: Mapping[str, Mapping[str, float | None]]
) -> dict[str, Commented]:
    group, budgets = free.summary.classes.get(traffic_class.name), {}
    margin = _WIDE_MARGIN if free.summary.total.requests < _SHORT_STRETCH else _MARGIN
    load = "" if free.rate == 1 else f" at {free.rate:.2g} times the traffic"
    for key, simulated in ((TTFT, group and group.ttft), (TPOT, group and group.tpot)):
        seen_ms = {"in the log": measured.get(traffic_class.name, {}).get(key)}
        seen_ms[f"simulated{load}"] = simulated.p95_ms if simulated else None
        where = max(seen_ms, key=lambda each: seen_ms[each] or 0)
        if margin * (p95 := seen_ms[where] or 0) >= _LEAST_MS[key]:
            budgets[key] = _budget(margin * p95, f"at least {margin:g} times its p95 of {p95:,.0f} ms, {where}")
        else:
            budgets[key] = _budget(_LEAST_MS[key], f"a floor, for safety; its p95 was {p95:,.1f} ms, {where}")
    return budgets


def _for_rare_classes(draft: Contract, budgets: Budgets, free: StretchResult, trials: StretchSimulator) -> Budgets:
    """A class with too few requests to judge by gets the time of its largest, and the wait of the others."""
    counts = {name: group.offered for name, group in free.summary.classes.items()}
    rare = [name for name in budgets if counts.get(name, 0) < _FEW_REQUESTS]
    others_ms = {
        key: max((each[key].value for name, each in budgets.items() if name not in rare), default=0)
        for key in (TTFT, TPOT)
    }
    budgets = {name: dict(each) for name, each in budgets.items()}
    for name in rare:
        traffic_class = draft.traffic_classes[name]
        tokens, backend = traffic_class.max_prompt_tokens, traffic_class.backend
        costs = [profile.costs for on, profile in trials.profiles.items() if backend in (None, on)]
        ttft_ms, tpot_ms = (1000 * max(lone_s(each, tokens) for each in costs) for lone_s in (lone_ttft_s, lone_tpot_s))
        for key, lone_ms, wanted_ms in (
            (TTFT, ttft_ms, _LONE_MARGIN * ttft_ms + others_ms[TTFT]),
            (TPOT, tpot_ms, max(_LONE_MARGIN * tpot_ms, others_ms[TPOT])),
        ):
            if wanted_ms > budgets[name][key].value or not counts.get(name):
                comment = f"too few requests to tell; its longest prompt would take {lone_ms:,.0f} ms alone, simulated"
                if key == TPOT:
                    comment = f"too few requests to tell; a token would take {lone_ms:,.0f} ms alone, simulated"
                budgets[name][key] = _budget(max(wanted_ms, _LEAST_MS[key]), comment)
    return budgets


def _feasible(draft: Contract, budgets: Budgets, trials: StretchSimulator) -> Budgets:
    """Raised until `validate --profile` finds that the longest prompt of each class is in time when alone."""
    budgets = {name: dict(each) for name, each in budgets.items()}
    while raises := list(_unreachable(with_budgets(draft, budgets), budgets, trials)):
        for name, key in dict.fromkeys(raises):
            comment = "what the longest prompt that it allows needs on an idle backend, simulated"
            budgets[name][key] = _budget(budgets[name][key].value + 1, comment)
    return budgets


def _unreachable(contract: Contract, budgets: Budgets, trials: StretchSimulator) -> Iterator[tuple[str, str]]:
    for code, path, *_ in feasibility_findings(contract, trials.profiles):
        if code in (Code.TTFT_UNREACHABLE, Code.TPOT_UNREACHABLE):
            name, key = map(str, path[1:])
            if name in budgets and budgets[name][key].value < _MOST_MS:
                yield name, key


def _loosened(budgets: Budgets, at_risk: Mapping[str, Group], rate: float) -> Budgets:
    """Every TPOT budget holds prefills back, so a class that is refused may need the tightest one loosened too."""
    keys = {(name, TTFT) for name in at_risk}
    for name, group in at_risk.items():
        if name in budgets and group.tpot and group.tpot.p99_ms > budgets[name][TPOT].value:
            keys.add((name, TPOT))
        if group.outcomes[Outcome.REFUSED]:
            tightest_ms = min(each[TPOT].value for each in budgets.values())
            keys |= {(other, TPOT) for other, each in budgets.items() if each[TPOT].value == tightest_ms}
    comment = f"what it takes to keep the contract at {rate:.3g} times the traffic, simulated"
    return {
        name: {
            key: _budget(_LOOSENING * old.value, comment) if (name, key) in keys else old for key, old in each.items()
        }
        for name, each in budgets.items()
    }


def _budget(milliseconds: float, comment: str) -> Commented:
    return Commented(min(round_number(milliseconds), _MOST_MS), comment)
