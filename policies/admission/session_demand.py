"""The sessions of one backend: how many are live, and what past turns say about the turns to come.

Each class is learned by itself, from what happens after a turn. Either the session's next turn comes within the hold
time, which is a little over nearly all recent pauses, or the session lapses and counts as ended. That gives the chance
`c(k)` that turn k is followed by another. The product of those chances is the Kaplan-Meier estimate of a session's
length, in which a live session counts for the turns that it has survived so far. Nothing is known past the longest
session yet seen. A wary outlook takes sessions to last up to twice as long as that, ending at the rate of the latest
turns that have seen a few ends. A plain one gives them an even chance of one more turn.

Nobody announces a last turn, so a live session is counted as a fraction: the chance that it will send another. That is
`c` while a turn runs. One that has ended looks paused for the whole hold time, and one that goes on only for a pause,
so a paused session counts as

    c * pause / (c * pause + (1 - c) * hold)

While new sessions are in surplus, each that ends is replaced, and their ages even out. Young sessions are small, so a
test of the live ones alone would let in a wave, and then nobody until it had passed. So in surplus the live sessions
count at no less than their size at the mean age, and they begin at an even rate.

Until a session of a class has come back, its hold time is zero and none of its sessions counts for anything.
"""

from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from math import ceil, inf
from operator import mul
from typing import NamedTuple, TypeVar

from kvgate.policies.admission.demand import DecayingSum
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.attainment import within_budget
from kvgate.policies.contract.model import Priority, TrafficClass
from kvgate.policies.data_struct import DataStruct

WORK_HALF_LIFE_S = 30.0
TENANTS_COMPARED = 32  # the most lately active, which the busiest are among

_LEAST_SHARE_OF_ESTIMATE = 0.8  # a longer prompt can seem shorter by the error of a sample
_MEMORY = 0.995  # for each observation: about the last two hundred count
_FIRST_TURN_MEMORY = 0.97
_SURPLUS_FROM = 0.2  # of first turns refused, which a passing burst does not reach
_PAUSES_KEPT = 128
_SHORTEST_PAUSE_S = 1e-3  # a hold time of zero would say that none has come back
_HOLD_OVER_P95 = 1.25
_LAST_TURN = 100  # later turns are counted with this one
_LEAST_CHANCE = 0.05  # so that a session which outlives all before it still has a future
_NEGLIGIBLE_CHANCE = 0.01
_ENDS_POOLED = 3
_HORIZONS = 8
_LATE_TURNS_AIMED_AT = 0.03  # under the 5% that a p95 allows
_MARGIN_GAIN = 2.0  # in the time that the live sessions take to be replaced, which is how long a change takes to show
_MAX_MARGIN = 1.5
_SESSIONS_PER_IGNORED_CHANGE = 16  # an outlook of many sessions outlives a few changes: making one costs time
_FORGOTTEN_WORK_S = 1e-3

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class SessionCounts(NamedTuple):
    """One class's sessions on one backend, for the status route and the metrics."""

    live: int  # those that room is kept for, paused ones included
    paused: int
    kept_tokens: int  # the context of the paused ones


class View(Enum):
    """How far ahead an outlook goes."""

    NOW = auto()
    PEAK = auto()
    WARY_PEAK = auto()  # if sessions outlast all that have been seen


class Cohort(NamedTuple):
    """The live sessions as they will be some turns from now."""

    sessions: float
    tokens: float  # the mean prompt


class Session(DataStruct, eq=False):
    """One session, as of its latest turn."""

    of_class: "ClassSessions"
    tenant: str
    weight: float  # its tenant's
    backend: str = ""
    replica: str = ""
    turn: int = 1
    tokens: int = 0  # of that turn's prompt
    reply_tokens: int = 0  # if it has none once the turn has ended, the next request is a retry
    paused_s: float | None = None  # None during a turn
    chance: float = 0.0  # of another turn, as it is counted
    has_lapsed: bool = False
    mark: tuple[int, bytes] | None = None  # a late block of that prompt, and its prefix-cache key
    is_estimate: bool = False  # that prompt's length

    def take_turn(self, request: AdmissionRequest) -> None:
        self.reply_tokens = 0
        keys = request.classified.primary.prompt.block_keys
        self.turn, self.tokens = request.turn.number, request.prompt_tokens
        self.is_estimate = request.classified.primary.prompt.is_estimate
        # A chat template may write the very end of a prompt otherwise once the reply follows it.
        self.mark = (len(keys) - 2, keys[-2]) if len(keys) > 1 else None

    def is_extended_by(self, request: AdmissionRequest) -> bool:
        prompt = request.classified.primary.prompt
        is_estimate = self.is_estimate or prompt.is_estimate
        if request.prompt_tokens < self.tokens * (_LEAST_SHARE_OF_ESTIMATE if is_estimate else 1):
            return False
        if self.mark is None or not (keys := prompt.block_keys):
            return True
        block, key = self.mark
        if len(keys) <= block:
            return not is_estimate or key in keys
        return keys[block] == key or key in keys  # the place of a key of text is only near its block


class _Mean:
    """A mean of recent observations."""

    def __init__(self, prior: float | None = None, memory: float = _MEMORY) -> None:
        self._memory = memory
        self._total, self.count = (0.0, 0.0) if prior is None else (prior, 1.0)

    @property
    def value(self) -> float:
        return self._total / self.count if self.count else 0.0

    def observe(self, value: float) -> None:
        self._total, self.count = self._memory * self._total + value, self._memory * self.count + 1

    def amend(self, by: float) -> None:
        self._total += by


@dataclass(slots=True)
class Tally:
    """Some live sessions, each counted by its chance of another turn."""

    members: int = 0
    sessions: float = 0.0
    tokens: float = 0.0
    weight: float = 1.0  # of their tenant, if they have one in common

    def add(self, session: Session, sign: int) -> None:
        self.members += sign
        self.sessions += sign * session.chance
        self.tokens += sign * session.chance * session.tokens
        if sign > 0:
            self.weight = session.weight


class FirstTurnWork(NamedTuple):
    """The backend's time that one tenant's first turns have lately taken in one class."""

    work_s: DecayingSum
    weight: float


class _Refusal(NamedTuple):
    at_s: float
    weight: float  # of its tenant
    was_full: bool  # the reason was `sessions_full`


class ClassSessions:
    """The sessions of one class on one backend."""

    def __init__(self, traffic_class: TrafficClass, priority: Priority) -> None:
        self.traffic_class, self.priority = traffic_class, priority  # as of its latest turn
        self.hold_s = self.pause_s = 0.0
        self.growth = _Mean()  # of the prompt, from one turn to the next
        self.reply = _Mean()
        self.fresh = _Mean()  # tokens that a turn prefills beyond the last turn's prompt
        self.missed = _Mean()  # the share of the last turn's prompt that it prefills again
        self.refused = _Mean(0.0, _FIRST_TURN_MEMORY)  # the share of first turns that find no room
        self.later_turns = 1.0  # of a session that has a second, as of the last outlook
        self.margin = 1.0  # on the forecast load of its sessions
        self.first_turns_s = DecayingSum(WORK_HALF_LIFE_S)  # their work
        self.first_turns_by_tenant: dict[str, FirstTurnWork] = {}
        self.live = Tally()
        self.by_tenant: dict[str, Tally] = {}  # the least lately active first
        self.by_replica: dict[str, Tally] = {}
        self._by_turn: dict[int, Tally] = {}
        self._paused: OrderedDict[Session, None] = OrderedDict()  # the longest first
        self._live_paused = self._paused_tokens = 0  # of those that count for something
        self._continues = [_Mean(prior=1.0)]  # by turn, from the first to the latest ever reached
        self._turns = _Mean()  # of the sessions that have ended, but for one-shot requests
        self._pauses: deque[float] = deque(maxlen=_PAUSES_KEPT)
        self._changes = self._first_turns = 0
        self._far_from_full = 0, -inf  # until this many first turns, or this time
        self._outlooks: dict[View, tuple[list[Cohort], list[Cohort]]] = {}

    @property
    def is_in_surplus(self) -> bool:
        """Whether more sessions want to begin than can, so that any room will soon be taken."""
        return self.refused.value > _SURPLUS_FROM

    def counts(self, now_s: float) -> SessionCounts:
        self.expire(now_s)
        return SessionCounts(self.live.members, self._live_paused, self._paused_tokens)

    def chance_after(self, turn: int) -> float:
        """That this turn of a session is followed by another."""
        if not self.hold_s:
            return 0.0
        index = min(turn, _LAST_TURN) - 1
        chance = min(1.0, self._continues[index].value) if index < len(self._continues) else 1.0
        return chance if chance > _NEGLIGIBLE_CHANCE else 0.0

    def has_outlasted(self, session: Session) -> bool:
        """Whether it has had twice as many turns as is usual."""
        return 0 < 2 * self._turns.value < session.turn

    def is_far_from_full(self, now_s: float) -> bool:
        """Whether a test of the load has lately found so much room that another would be a waste of time."""
        return self._first_turns < self._far_from_full[0] and now_s < self._far_from_full[1]

    def note_far_from_full(self, live_sessions: int, now_s: float) -> None:
        self._far_from_full = self._first_turns + live_sessions // 4, now_s + 1

    def hold(self, session: Session) -> None:
        """Counts a session, during a turn or from the start of a pause."""
        chance = self.chance_after(session.turn)
        if session.paused_s is not None:
            chance = chance and chance * self.pause_s / (chance * self.pause_s + (1 - chance) * self.hold_s)
            self._paused[session] = None
        elif session.turn == 1:  # as it is queued too, or a burst that waits would never be tested
            self._first_turns += 1
        session.chance = chance
        self._count(session, 1)

    def release(self, session: Session) -> None:
        """Stops counting a session, if it is counted."""
        self._count(session, -1)
        self._paused.pop(session, None)
        session.chance = 0.0

    def expire(self, now_s: float) -> None:
        while self._paused and ((session := next(iter(self._paused))).paused_s or 0.0) + self.hold_s <= now_s:
            self.lapse(session)

    def lapse(self, session: Session) -> None:
        """Takes a paused session to have ended."""
        if session in self._paused:
            self.release(session)
            if not session.reply_tokens:  # it was cut short, which says nothing of how long sessions last
                return
            self._continues_after(session.turn).observe(0)
            session.has_lapsed = True
            if session.turn > 1:
                self._turns.observe(session.turn)

    def observe_return(self, session: Session, prompt_tokens: int, now_s: float) -> None:
        """Learns from a session's next turn, and stops counting it as paused."""
        assert session.paused_s is not None
        self.release(session)
        if not session.reply_tokens:
            return
        if session.has_lapsed:
            self._continues_after(session.turn).amend(1)
        else:
            self._continues_after(session.turn).observe(1)
        self._continues_after(session.turn + 1)
        self.growth.observe(prompt_tokens - session.tokens)
        self.reply.observe(session.reply_tokens)
        self._pauses.append(max(now_s - session.paused_s, _SHORTEST_PAUSE_S))
        self.pause_s = sum(self._pauses) / len(self._pauses)
        self.hold_s = _HOLD_OVER_P95 * sorted(self._pauses)[ceil(0.95 * len(self._pauses)) - 1]

    def observe_turn(self, request: AdmissionRequest) -> None:
        """Learns what a later turn costs, from one that has been served."""
        cached = max(request.estimate.cached_tokens, request.usage.cached_tokens)  # an upstream may not say
        earlier = min(request.turn.earlier_tokens, request.prompt_tokens)
        self.fresh.observe(request.prompt_tokens - max(cached, earlier))
        self.missed.observe(max(0.0, 1 - cached / earlier) if earlier else 0.0)
        if request.turn.is_protected:
            generation = max(self.live.sessions * self.later_turns, 1 / (1 - _MEMORY))  # in turns
            step = _MARGIN_GAIN * ((not within_budget(request)) - _LATE_TURNS_AIMED_AT) / generation
            self.margin = min(max(self.margin + step, 1.0), _MAX_MARGIN)

    def observe_first_turn(self, request: AdmissionRequest, now_s: float) -> None:
        if not request.turn.is_side_call:
            self.refused.observe(0)
        known = self.first_turns_by_tenant.get(request.tenant)
        work_s = known.work_s if known else DecayingSum(WORK_HALF_LIFE_S)
        work_s.add(request.estimate.work_s, now_s)
        self.first_turns_s.add(request.estimate.work_s, now_s)
        weight = request.classified.caller.terms.weight
        _keep_recent(self.first_turns_by_tenant, request.tenant, FirstTurnWork(work_s, weight))

    def outlook(self, view: View, newcomer_tokens: int | None) -> list[Cohort]:
        """The live sessions at their next turn and at some later ones, with one that begins now if it is given."""
        if self._changes > self.live.members // _SESSIONS_PER_IGNORED_CHANGE:
            self._outlooks, self._changes = {}, 0
        if view not in self._outlooks:
            self._outlooks[view] = self._project(view)
        cohorts, most = [], self.traffic_class.max_prompt_tokens
        for (sessions, tokens), (chance, grown) in zip(*self._outlooks[view], strict=True):
            if newcomer_tokens is not None:
                chance *= self.chance_after(1)
                sessions, tokens = sessions + chance, tokens + chance * (newcomer_tokens + grown)
            if sessions > 0:
                cohorts.append(Cohort(sessions, min(tokens / sessions, most)))
        # Past the peak of their total context there are fewer sessions too, so the load only falls.
        totals = [cohort.sessions * cohort.tokens for cohort in cohorts]
        return cohorts[: totals.index(max(totals)) + 1] if cohorts else []

    def _survival(self, view: View) -> list[float]:
        """The chance that a session which has had a second turn reaches that one, its third, and so on."""
        chances = [mean.value for mean in self._continues]
        beyond = chances[-1] if len(chances) == _LAST_TURN else 1.0
        if view is View.WARY_PEAK and len(chances) > 1:
            pooled, beyond = self._latest_turns()
            chances[-pooled:] = [beyond] * pooled
        chances = [min(1.0, max(chance, _LEAST_CHANCE)) for chance in chances[1:] + [beyond] * len(chances)]
        return list(accumulate(chances, mul, initial=1.0))

    def _latest_turns(self) -> tuple[int, float]:
        """How many of them it takes to hold a few ends, and their joint chance. One end alone says little."""
        pooled, turns, ends = 0, 0.0, 0.0
        while ends < _ENDS_POOLED and pooled < len(self._continues) - 1:
            pooled += 1
            mean = self._continues[-pooled]
            turns, ends = turns + mean.count, ends + mean.count * (1 - mean.value)
        return pooled, 1 - ends / turns

    def _project(self, view: View) -> tuple[list[Cohort], list[Cohort]]:
        """For each horizon, the live sessions with their total tokens, and a newcomer's survival with its growth."""
        survival, growth = self._survival(view), max(0.0, self.growth.value)
        longest, self.later_turns = len(survival) // 2, sum(survival)
        turns = [(k, t.sessions / survival[k - 1], t.tokens / survival[k - 1]) for k, t in self._by_turn.items()]
        if view is not View.WARY_PEAK and longest < _LAST_TURN:
            survival[longest - 1 :] = [survival[longest - 1] / 2]
        survival += [0.0] * longest
        live, newcomer = [], []
        for ahead in range(0, 1 if view is View.NOW else longest + 1, ceil(longest / _HORIZONS)):
            sessions = sum([each * survival[turn - 1 + ahead] for turn, each, _ in turns])
            tokens = sum([each * survival[turn - 1 + ahead] for turn, _, each in turns])
            live.append(Cohort(sessions, tokens + sessions * (ahead + 1) * growth))
            newcomer.append(Cohort(survival[ahead], (ahead + 1) * growth))
        if view is not View.NOW and self.is_in_surplus:
            steady = sum([turn * chance for turn, chance in enumerate(survival, 1)]) / sum(survival)
            grown = sum([tally.sessions * (steady - turn + 1) * growth for turn, tally in self._by_turn.items()])
            if self.live.tokens + grown > live[0].tokens:
                live[0], newcomer[0] = Cohort(self.live.sessions, self.live.tokens + grown), Cohort(1, steady * growth)
        return live, newcomer

    def _continues_after(self, turn: int) -> _Mean:
        turn = min(turn, _LAST_TURN)
        while len(self._continues) < turn:
            self._continues.append(_Mean(prior=1.0))
        return self._continues[turn - 1]

    def _count(self, session: Session, sign: int) -> None:
        if session.chance:
            self.live.add(session, sign)
            if session in self._paused:
                self._live_paused += sign
                self._paused_tokens += sign * session.tokens
            self._changes += 1
            self._continues_after(session.turn)
            _tally(self._by_turn, min(session.turn, _LAST_TURN), session, sign)
            _tally(self.by_tenant, session.tenant, session, sign)
            _tally(self.by_replica, session.replica, session, sign)


class SessionDemand:
    """The sessions of all classes on one backend, and the other traffic that they share it with."""

    def __init__(self) -> None:
        self.by_class: dict[tuple[str, Priority], ClassSessions] = {}  # a request may ask for a lower priority
        self._refusals: list[dict[str, _Refusal]] = [{} for _ in Priority]  # the latest, by tenant
        self._with_returns: dict[ClassSessions, None] = {}

    def of(self, request: AdmissionRequest) -> ClassSessions:
        traffic_class, priority = request.classified.traffic_class, request.classified.priority
        if (of_class := self.by_class.get((traffic_class.name, priority))) is None:
            of_class = self.by_class[traffic_class.name, priority] = ClassSessions(traffic_class, priority)
        of_class.traffic_class = traffic_class
        return of_class

    def counts(self, now_s: float) -> dict[str, SessionCounts]:
        """By class, for those in which a session has come back."""
        by_name = defaultdict[str, list[SessionCounts]](list)
        for (name, _), of_class in self.by_class.items():
            if of_class.hold_s:
                by_name[name].append(of_class.counts(now_s))
        return {name: SessionCounts._make(map(sum, zip(*each, strict=True))) for name, each in by_name.items()}

    def holding(self, priority: Priority, now_s: float) -> list[ClassSessions]:
        """The classes of this priority or above that have live sessions."""
        for of_class in self._with_returns:
            of_class.expire(now_s)
        return [each for each in self._with_returns if each.live.members and each.priority <= priority]

    def with_first_turns(self, priority: Priority, now_s: float) -> list[ClassSessions]:
        """The classes of this priority or above that have lately started one."""
        above = [each for each in self.by_class.values() if each.priority <= priority]
        return [each for each in above if each.first_turns_s.at(now_s) > _FORGOTTEN_WORK_S]

    def observe_start(self, request: AdmissionRequest, now_s: float) -> None:
        if request.continues_session:
            self._with_returns[self.of(request)] = None
        elif self._with_returns:  # a backend that has never had a session spends no time on this
            self.of(request).observe_first_turn(request, now_s)

    def recent_refusals(self, request: AdmissionRequest, now_s: float) -> dict[str, _Refusal]:
        """Of the other tenants at its priority."""
        refusals, since_s = self._refusals[request.classified.priority].items(), now_s - WORK_HALF_LIFE_S
        return {name: each for name, each in refusals if each.at_s > since_s and name != request.tenant}

    def observe_refusal(self, request: AdmissionRequest, was_full: bool, now_s: float) -> None:
        if was_full:
            self.of(request).refused.observe(1)
        refusals = self._refusals[request.classified.priority]
        while refusals and refusals[oldest := next(iter(refusals))].at_s + WORK_HALF_LIFE_S <= now_s:
            del refusals[oldest]
        last = refusals.get(request.tenant)
        if was_full or not (last and last.was_full):
            _keep_recent(refusals, request.tenant, _Refusal(now_s, request.classified.caller.terms.weight, was_full))


def _keep_recent(by_tenant: dict[str, _Value], tenant: str, value: _Value) -> None:
    by_tenant.pop(tenant, None)
    by_tenant[tenant] = value
    if len(by_tenant) > TENANTS_COMPARED:
        del by_tenant[next(iter(by_tenant))]


def _tally(tallies: dict[_Key, Tally], key: _Key, session: Session, sign: int) -> None:
    """The tally moves to the end, and is dropped once it is empty."""
    tally = tallies.pop(key, None) or Tally()
    tally.add(session, sign)
    if tally.members:
        tallies[key] = tally
