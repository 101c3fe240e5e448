"""Finds the material regressions between two playbacks of the same traffic.

Each request is paired with itself, and both sides are judged by the budgets of the class that it had under the old
contract. So a class can be renamed, and a budget loosened or tightened, without moving the yardstick.

Near capacity one changed decision moves many after it, both ways. A harm that load can cause therefore counts only net
of the requests that went the other way, and only if the difference passes a sign test. A harm that a rule causes by
itself has no noise, and is held to a lower share.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import sqrt
from typing import NamedTuple

from kvgate.gateway.errors import STATUS_OF_REASON
from kvgate.lab.diff.experience import TIMED_OUT, Experience, Playback
from kvgate.lab.diff.regression import Harm, Regression
from kvgate.lab.results import Outcome
from kvgate.lab.results.summary import Budget
from kvgate.policies.attainment import p95_ms
from kvgate.policies.decisions import Reason

RULE_SHARE = 0.01
LOAD_SHARE = 0.02
SIGMAS = 2
LEAST_HARMED = 3  # by load, even of a party that is no longer served at all
SLOWDOWN = 1.5
LEAST_TIMED = 5  # requests behind a p95
_LEAST_RISE_MS = {Harm.SLOWER_TTFT: 100, Harm.SLOWER_TPOT: 10}
_BUDGET_KEYS = {Harm.SLOWER_TTFT: "p95_ttft_ms", Harm.SLOWER_TPOT: "p95_tpot_ms"}

_NO_BUDGET = Budget(None, None)
_ACCESS_REASONS = {Reason.UNKNOWN_CLASS, *(each for each, status in STATUS_OF_REASON.items() if 401 <= status <= 404)}
_LOAD_REASONS = {TIMED_OUT, Reason.BACKEND_BUSY, *(each for each, status in STATUS_OF_REASON.items() if status == 503)}
_SESSION_HARMS = (Harm.REFUSED_SESSIONS, Harm.BROKEN_SESSIONS)  # the milder first


class Party(NamedTuple):
    """A tenant, a class, or a tenant within a class."""

    tenant: str | None
    traffic_class: str | None


class _Cause(NamedTuple):
    reason: str | None
    rule: str | None


@dataclass(slots=True)
class _PartyCounts:
    """How the requests and sessions of one party moved."""

    requests: int = 0
    sessions: int = 0
    served_now: int = 0
    worse: defaultdict[Harm, Counter[_Cause]] = field(default_factory=lambda: defaultdict(Counter))
    better: Counter[Harm] = field(default_factory=Counter)
    timed: list[tuple[Experience, Experience]] = field(default_factory=list)  # served under both


@dataclass(frozen=True, slots=True)
class Comparison:
    """The regressions, and what else moved."""

    material: list[Regression]
    minor: list[Regression]  # under a threshold or within the noise, and slowdowns within the old budget
    improved: int  # requests that are now served whole and within the old budget, less those that no longer are


def compare(old: Playback, new: Playback) -> Comparison:
    budgets = old.summary.budgets
    tallies: defaultdict[Party, _PartyCounts] = defaultdict(_PartyCounts)
    improved = 0
    for key, was in old.experiences.items():
        if (now := new.experiences.get(key)) is None:
            continue  # its session ended before it, which is counted below
        budget = budgets.get(was.traffic_class or "", _NO_BUDGET)
        worse, better = _moves(was, now, budget)
        improved += _is_good(now, budget) - _is_good(was, budget)
        for party in _parties(was):
            tally = tallies[party]
            tally.requests += 1
            tally.served_now += now.is_served
            tally.better.update(better)
            if worse:
                tally.worse[worse[0]][worse[1]] += 1
            if was.is_served and now.is_served and was.outcome is not Outcome.BATCH_JOB:
                tally.timed.append((was, now))
    _count_sessions(old, new, tallies)
    material, minor = list[Regression](), list[Regression]()
    for party, tally in tallies.items():
        for regression, is_material in (*_counted(party, tally), *_slowdowns(party, tally, budgets)):
            (material if is_material else minor).append(regression)
    return Comparison(material, minor, improved)


def depends_on_load(regression: Regression) -> bool:
    """Whether other noise in step times could undo it. A quota depends on when earlier requests end."""
    is_slow = regression.harm in (Harm.LATE, *_BUDGET_KEYS)
    return is_slow or regression.reason in (*_LOAD_REASONS, Reason.QUOTA_EXCEEDED)


def _parties(was: Experience) -> set[Party]:
    parties = {Party(was.tenant, None), Party(was.tenant, was.traffic_class), Party(None, was.traffic_class)}
    return parties - {Party(None, None)}


def _missed_key(experience: Experience, budget: Budget) -> str | None:
    if experience.outcome is Outcome.BATCH_JOB:
        return None
    for key, seconds in (("p95_ttft_ms", experience.ttft_s), ("p95_tpot_ms", experience.tpot_s)):
        if seconds is not None and (budget_ms := getattr(budget, key)) is not None and seconds > budget_ms / 1000:
            return key
    return None


def _is_good(experience: Experience, budget: Budget) -> bool:
    return experience.is_served and not experience.cut_tokens and not _missed_key(experience, budget)


def _moves(was: Experience, now: Experience, budget: Budget) -> tuple[tuple[Harm, _Cause] | None, list[Harm]]:
    """The gravest harm that a request came to, and the harms that its gain offsets."""
    cause = _Cause(now.reason, now.rule)
    if was.is_served and not now.is_served:
        return (Harm.REJECTED if now.outcome is Outcome.REJECTED else Harm.REFUSED, cause), []
    if not now.is_served:
        return None, []
    is_late = _missed_key(now, budget)
    if not was.is_served:
        kind = Harm.REJECTED if was.outcome is Outcome.REJECTED else Harm.REFUSED
        return None, [kind, *[Harm.LATE] * (not is_late)]
    was_late = _missed_key(was, budget)
    better = [Harm.LATE] if was_late and not is_late else []
    if Outcome.CANCELLED not in (was.outcome, now.outcome):
        if now.cut_tokens > was.cut_tokens:
            return (Harm.CUT, cause), better
        better += [Harm.CUT] * (now.cut_tokens < was.cut_tokens)
    if is_late and not was_late:
        return (Harm.LATE, _Cause(None, f"traffic_classes.{was.traffic_class}.{is_late}")), better
    return None, better


def _count_sessions(old: Playback, new: Playback, tallies: defaultdict[Party, _PartyCounts]) -> None:
    """A session belongs to the class of its first turn. A log gives a lone request a session too, which is none."""
    before, after = _sessions(old), _sessions(new)
    for session, turns in before.items():
        if isinstance(session, bytes) and len(turns) == 1:
            continue
        (was, _), (now, cause) = _fate(turns), _fate(after[session])
        for party in _parties(turns[0]):
            tally = tallies[party]
            tally.sessions += 1
            if now > was:
                tally.worse[_SESSION_HARMS[now - 1]][cause] += 1
            tally.better.update(_SESSION_HARMS[now:was])


def _sessions(playback: Playback) -> dict[int | bytes, list[Experience]]:
    sessions: dict[int | bytes, list[Experience]] = {}
    for _, turn in sorted(playback.experiences.items()):
        if turn.session is not None:
            sessions.setdefault(turn.session, []).append(turn)
    return sessions


def _fate(turns: Sequence[Experience]) -> tuple[int, _Cause]:
    """0 if every turn was served, 1 if the first was not, and 2 if a later one was not, which wastes those before."""
    lost = (
        (min(place + 1, 2), _Cause(each.reason, each.rule)) for place, each in enumerate(turns) if not each.is_served
    )
    return next(lost, (0, _Cause(None, None)))


def _counted(party: Party, tally: _PartyCounts) -> Iterator[tuple[Regression, bool]]:
    for harm, causes in tally.worse.items():
        worse, better = causes.total(), tally.better[harm]
        out_of = tally.sessions if harm in _SESSION_HARMS else tally.requests
        barred = Counter({cause: count for cause, count in causes.items() if cause.reason in _ACCESS_REASONS})
        [(cause, _)] = (barred or causes).most_common(1)
        regression = Regression(harm, *party, cause.rule, cause.reason, worse=worse, better=better, out_of=out_of)
        net = worse - better
        is_beyond_noise = net > SIGMAS * sqrt(worse + better)
        if harm is Harm.LATE or cause.reason in _LOAD_REASONS:
            is_starved = not tally.served_now and worse >= LEAST_HARMED
            if is_starved or net >= max(LOAD_SHARE * out_of, LEAST_HARMED):
                yield regression, is_starved or is_beyond_noise
        elif barred or is_beyond_noise or not better or not depends_on_load(regression):
            yield regression, bool(barred) or net >= RULE_SHARE * out_of


def _slowdowns(party: Party, tally: _PartyCounts, budgets: Mapping[str, Budget]) -> Iterator[tuple[Regression, bool]]:
    """What lateness cannot show: a class with no budget, one that was late already, and a rise within the budget."""
    if party.traffic_class is None:
        return  # a p95 over several classes means little
    for (harm, key), latency in zip(_BUDGET_KEYS.items(), ("ttft_s", "tpot_s"), strict=True):
        pairs = [(getattr(was, latency), getattr(now, latency)) for was, now in tally.timed]
        pairs = [pair for pair in pairs if None not in pair]
        if len(pairs) < LEAST_TIMED:
            continue
        old_ms, new_ms = (p95_ms(side) or 0.0 for side in zip(*pairs, strict=True))
        slower, faster = (
            sum(now > SLOWDOWN * was for was, now in pairs),
            sum(was > SLOWDOWN * now for was, now in pairs),
        )
        has_risen = new_ms >= max(SLOWDOWN * old_ms, old_ms + _LEAST_RISE_MS[harm])
        if has_risen and slower - faster > SIGMAS * sqrt(slower + faster):
            budget_ms = getattr(budgets[party.traffic_class], key)
            rule = None if budget_ms is None else f"traffic_classes.{party.traffic_class}.{key}"
            yield Regression(harm, *party, rule, old_p95_ms=old_ms, new_p95_ms=new_ms), new_ms > (budget_ms or 0)


def unkept_budgets(old: Playback, new: Playback) -> list[str]:
    """The classes that miss their new budgets, where those and not the service are what changed."""
    late: Counter[str | None] = Counter()
    for key, now in new.experiences.items():
        if (was := old.experiences.get(key)) and was.traffic_class and now.traffic_class and now.is_served:
            is_late = _missed_key(now, new.summary.budgets[now.traffic_class])
            late[now.traffic_class] += bool(is_late) and not _missed_key(now, old.summary.budgets[was.traffic_class])
    return [name for name in new.summary.missed if late[name] >= max(1, LOAD_SHARE * new.summary.classes[name].offered)]
