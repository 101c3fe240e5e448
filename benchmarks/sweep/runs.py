"""One run of the sweep: a case at one load, under one policy, and the figures that it gives."""

import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from math import inf
from statistics import mean
from typing import Any, NamedTuple

from kvgate.gateway.telemetry.outcome import NOT_OFFERED
from kvgate.lab.results import Collector, Outcome
from kvgate.lab.simulator import SimulatedRequest, Simulation
from kvgate.lab.traffic import Arrival
from kvgate.policies.attainment import p95_ms
from sweep.cases import Case
from sweep.work import arrivals_at, capacity, tightest_tpot_s, turns_of, work_s

NO_ADMISSION = "no admission"
BEST_CAP = "best cap"  # no admission, but for a fixed cap on live sessions that is chosen with hindsight

_CAP_TRIALS = 4
_CAP_RANGE = 0.5, 1.3  # times the sessions that Little's law puts in a full pool

Figures = dict[str, Any]


class Run(NamedTuple):
    case: Case
    replicas: int
    load: float
    policy: str  # any other name than the two above is admission's
    seed: int


def perform(run: Run) -> Figures:
    started_s = time.process_time()
    arrivals, seconds = arrivals_at(run.load, run.case, run.replicas, run.seed)
    figures = (_play_best_cap if run.policy == BEST_CAP else _play)(run, arrivals, seconds)
    return figures | {"seconds": round(seconds), "cpu_s": round(time.process_time() - started_s, 1)}


def _play(run: Run, arrivals: list[Arrival], seconds: float, cap: float = inf) -> Figures:
    contract, hardware = run.case.contract, run.case.hardware(run.replicas)
    collector, ended, live = Collector(contract.traffic_classes), list[_Ended](), set[int]()
    first_tries_s: dict[int, float] = {}

    def on_end(attempt: SimulatedRequest) -> None:
        collector.add(result := attempt.result())
        turn, script = attempt.arrival, attempt.arrival.script
        if script is None or script.is_at_end or not result.was_answered:
            live.discard(attempt.serial)
        if not turn.attempt:
            first_tries_s[attempt.serial] = turn.at_s
        wait_s = turn.at_s + (result.ttft_s or 0) - first_tries_s[attempt.serial] if result.was_answered else None
        ended.append(_Ended(attempt.serial, turn, result.traffic_class, result.outcome, wait_s, simulation.clock()))

    fleet, is_baseline = dict.fromkeys(contract.backends, hardware), run.policy in (NO_ADMISSION, BEST_CAP)
    simulation = Simulation(contract, fleet, run.seed, on_end, fast_forward=True, without_admission=is_baseline)
    works_s, played_works_s = work_s(arrivals, hardware), []
    for arrival, turns_s in zip(arrivals, works_s, strict=True):
        simulation.clock.run(arrival.at_s)
        if len(live) < cap:
            live.add(simulation.add(arrival).serial)
            played_works_s.append(turns_s)
    simulation.clock.run()

    summary, by_class = collector.summary(), defaultdict(list)
    for each in ended:
        by_class[each.traffic_class].append(each)
    sessions = asdict(summary.sessions)
    for key in "offered", "refused":
        sessions[key] += len(arrivals) - len(played_works_s)
    done_s, done_later_s = _work_done_s(ended, played_works_s, seconds)
    full_s = capacity(run.case, run.replicas) * seconds
    return {
        "kept": summary.kept,
        "classes": {
            name: {"offered": group.offered, "attainment": group.attainment, **_figures_of(by_class[name])}
            for name, group in summary.classes.items()
            if group.offered
        },
        **_figures_of(ended),
        "goodput": done_s / full_s,
        "bound": min((sum(map(sum, works_s)) - done_later_s) / full_s, 1.0),
        "sessions": sessions,
    }


def _play_best_cap(run: Run, arrivals: list[Arrival], seconds: float) -> Figures:
    """Bisects for the highest cap under which the sessions let in keep the contract."""
    tpot_s = tightest_tpot_s(run.case)
    replies_s = mean(sum(turn.output_tokens * tpot_s for turn in turns_of(first)) for first in arrivals)
    pauses_s = mean(sum(turn.pause_s for turn in first.script.turns) for first in arrivals if first.script)
    fits, too_many = (factor * len(arrivals) / seconds / run.load * (replies_s + pauses_s) for factor in _CAP_RANGE)
    trials = []
    for _ in range(_CAP_TRIALS):
        cap = round((fits + too_many) / 2)
        trials.append(_play(run, arrivals, seconds, cap) | {"cap": cap})
        fits, too_many = (cap, too_many) if trials[-1]["kept"] else (fits, cap)
    return max(
        trials, key=lambda trial: (True, trial["sessions"]["finished"]) if trial["kept"] else (False, -trial["cap"])
    )


@dataclass(frozen=True, slots=True)
class _Ended:
    serial: int
    arrival: Arrival
    traffic_class: str | None
    outcome: Outcome
    wait_s: float | None  # from its first try to its first token, if it was answered
    ended_s: float


def _figures_of(ended: list[_Ended]) -> Figures:
    """A request is admitted unless it ends as it arrives."""
    admitted = [each for each in ended if each.ended_s > each.arrival.at_s and each.outcome not in NOT_OFFERED]
    missed = sum(each.outcome is not Outcome.WITHIN_BUDGET for each in admitted)
    refused_after_s = [each.ended_s - each.arrival.at_s for each in ended if each.outcome is Outcome.REFUSED]
    return {
        "admitted_missed": missed / max(len(admitted), 1),
        "p95_refusal_ms": p95_ms(refused_after_s),
        "p95_wait_ms": p95_ms(each.wait_s for each in ended if each.wait_s),
    }


def _work_done_s(ended: list[_Ended], works_s: list[list[float]], seconds: float) -> tuple[float, float]:
    """The work of requests within budget, while arrivals last and afterwards. A broken session's was wasted."""
    finished = {each.serial for each in ended if each.wait_s and each.arrival.turn == len(works_s[each.serial]) - 1}
    during_s = later_s = 0.0
    for each in ended:
        if each.outcome is Outcome.WITHIN_BUDGET and each.serial in finished:
            at_s, turn_s = each.arrival.at_s, works_s[each.serial][each.arrival.turn]
            share = min(max((seconds - at_s) / (each.ended_s - at_s), 0.0), 1.0)
            during_s, later_s = during_s + share * turn_s, later_s + (1 - share) * turn_s
    return during_s, later_s
