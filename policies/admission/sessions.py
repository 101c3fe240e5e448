"""Admission of sessions: under overload new ones are turned away, so that those that have begun can finish.

An agent that loses its thirtieth turn has wasted the other twenty-nine. Judged alone, each turn runs the same risk of
refusal, and few long sessions survive. So the real decision is made once, at the first turn:

    first turn   It is admitted if the live sessions, paused ones included, will still fit at their peak with it among
                 them. `session_demand` learns what they will become, and `session_load` what that costs.
    later turn   It runs late rather than be refused for load, and goes where its session's KV is.
    side call    It comes during a later turn of its session, as a subagent's does, and is judged as any request is.

Every request has a session key, and nobody can tell a one-shot request from a first turn. A class whose requests never
come back learns to hold nothing. Its requests meet the same test, against the present load of other classes' sessions,
so that they do not take the room that is kept. Only sessions of a request's own priority or above count against it.

A name buys no more than a fair share. Only one request at a time is a session's turn. In the test of a first turn, no
other tenant counts for more than its own, by weight, and one that is being refused sessions counts for no less. So a
tenant under its share gets in even when the backend is full. The one that has too much pays for that overload: the fair
queue serves it last. Its sessions are left to end by themselves, unless the overload is plain or one has lasted far
longer than usual. Then its turn must be admitted as a first turn is. In plain overload the same holds for a request
that only shares a name with the last one, and does not extend its prompt.
"""

from collections import Counter, OrderedDict
from collections.abc import Mapping

from msgspec.structs import replace

from kvgate.policies.admission import messages
from kvgate.policies.admission.backend_queue import BackendQueue
from kvgate.policies.admission.demand import MAX_RETRY_AFTER_S
from kvgate.policies.admission.request import AdmissionRequest, Turn
from kvgate.policies.admission.session_demand import Session, View
from kvgate.policies.admission.session_load import SessionLoad
from kvgate.policies.decisions import Reason, Ruling

# Of paused sessions. Those of one turn are counted apart, so that one-shot requests cannot push the others out.
MAX_REMEMBERED = 20_000
MAX_PAUSE_S = 900.0
MAX_SIDE_CALLS = 8  # of one session at once

_WARY_FROM = 2 / 3  # of the load. Below it, nobody is refused on a guess about how long sessions last.
_CLEARLY_MORE = 1.25
_FAR_FROM_FULL = 0.5
_LIKELY = 0.5
_MIN_RETRY_AFTER_S = 1.0


class SessionTable:
    """The sessions of all backends, by key. A key is remembered for longer than it holds room."""

    def __init__(self, queues: Mapping[str, BackendQueue]) -> None:
        self._queues = queues
        self._in_turn: dict[bytes, tuple[Session, AdmissionRequest]] = {}
        self._side_calls = Counter[bytes]()
        self._opened: OrderedDict[bytes, Session] = OrderedDict()  # paused after one turn, the longest first
        self._continued: OrderedDict[bytes, Session] = OrderedDict()  # likewise, after more

    def turn_of(self, request: AdmissionRequest, now_s: float) -> Turn:
        """An arrival's place in its session. This remembers nothing."""
        key = request.classified.session
        if key in self._in_turn:
            return self._beside(request)
        session = self._continued.get(key) or self._opened.get(key)
        if session is None or now_s > (session.paused_s or 0.0) + MAX_PAUSE_S:
            return Turn(1, replicas=self._replicas_for_new(request)) if key else Turn()
        number = session.turn + 1 if session.reply_tokens else session.turn
        turn = Turn(number, False, session.tokens, session.backend, (session.replica,))
        return replace(turn, is_protected=_is_protected(request, session, self._queues[session.backend], now_s))

    def arrive(self, request: AdmissionRequest, now_s: float) -> None:
        """Makes the request its session's turn, unless another is."""
        key = request.classified.session
        if request.turn.is_side_call:
            self._side_calls[key] += 1
        if not key or request.turn.overlaps:
            return
        session = self._continued.pop(key, None) or self._opened.pop(key, None)
        if session and request.continues_session:
            of_class, is_first_return = session.of_class, not session.of_class.hold_s
            of_class.observe_return(session, request.prompt_tokens, now_s)
            session.paused_s, session.has_lapsed = None, False
            if is_first_return and of_class.hold_s:  # the first turns in progress have counted for nothing
                for other, _ in self._in_turn.values():
                    if other.of_class is of_class:
                        of_class.hold(other)
        else:
            if session:
                session.of_class.lapse(session)
            weight = request.classified.caller.terms.weight
            session = Session(self._queue_of(request).sessions.of(request), request.tenant, weight)
        session.take_turn(request)
        self._in_turn[key] = session, request

    def admit(self, request: AdmissionRequest, now_s: float) -> None:
        """Counts its session where the request has just been queued or started."""
        sessions = self._queue_of(request).sessions
        if request.started_s is not None and not request.in_batch_lane:
            sessions.observe_start(request, now_s)
        if session := self._session_of(request):
            session.of_class.release(session)
            if not request.in_batch_lane:
                session.of_class, session.weight = sessions.of(request), request.classified.caller.terms.weight
                session.backend, session.replica = request.candidate.backend, request.replica or session.replica
                session.of_class.hold(session)
                request.keep_kv(session.of_class.hold_s if session.chance >= _LIKELY else 0.0)

    def leave(self, request: AdmissionRequest, now_s: float) -> None:
        """A turn that has finished or been cancelled begins a pause."""
        if (session := self._end_turn(request)) is None:
            return
        was_served = request.usage.generated_tokens > 0 and not request.in_batch_lane
        session.reply_tokens = request.usage.generated_tokens
        if was_served and request.continues_session:
            session.of_class.observe_turn(request)
        if was_served or request.continues_session:
            self._remember(request, session, now_s)
            session.of_class.hold(session)
            session.of_class.expire(now_s)

    def refuse(self, request: AdmissionRequest, refusal: Ruling, now_s: float) -> None:
        """A session that loses a later turn holds no room. A retry continues it, unless its tenant had too much."""
        if request.turn.number and not refusal.retry_is_futile:
            self._queue_of(request).sessions.observe_refusal(request, refusal.reason is Reason.SESSIONS_FULL, now_s)
        if (session := self._end_turn(request)) and request.continues_session and request.turn.is_protected:
            self._remember(request, session, now_s)

    def _beside(self, request: AdmissionRequest) -> Turn:
        """The place of a request that comes during another's turn."""
        session, turn = self._in_turn[key := request.classified.session]
        if turn.turn.is_protected and self._side_calls[key] < MAX_SIDE_CALLS:
            return Turn(backend=session.backend, overlaps=True)
        return Turn(1, replicas=self._replicas_for_new(request), overlaps=True)

    def _queue_of(self, request: AdmissionRequest) -> BackendQueue:
        return self._queues[request.candidate.backend]

    def _session_of(self, request: AdmissionRequest) -> Session | None:
        session, turn = self._in_turn.get(request.classified.session, (None, None))
        return session if turn is request else None

    def _end_turn(self, request: AdmissionRequest) -> Session | None:
        key = request.classified.session
        if session := self._session_of(request):
            del self._in_turn[key]
            session.of_class.release(session)
        elif request.turn.is_side_call:
            self._side_calls[key] -= 1
            if not self._side_calls[key]:
                del self._side_calls[key]
        return session

    def _remember(self, request: AdmissionRequest, session: Session, now_s: float) -> None:
        paused = self._continued if request.continues_session else self._opened
        session.paused_s, paused[request.classified.session] = now_s, session
        while len(paused) > MAX_REMEMBERED or now_s > (next(iter(paused.values())).paused_s or 0.0) + MAX_PAUSE_S:
            _, oldest = paused.popitem(last=False)
            oldest.of_class.lapse(oldest)

    def _replicas_for_new(self, request: AdmissionRequest) -> tuple[str, ...]:
        """Those that hold no more than their share of sessions: the balancer sees only the turns that are running."""
        queue = self._queue_of(request)
        if len(queue.pool.members) == 1 or queue.sessions.of(request).chance_after(1) < _LIKELY:
            return ()
        held = {replica.name: 0.0 for replica in queue.pool.members}
        for of_class in queue.sessions.by_class.values():
            for name in held.keys() & of_class.by_replica.keys():
                held[name] += of_class.by_replica[name].sessions
        mean = sum(held.values()) / len(held)
        return tuple(name for name, sessions in held.items() if sessions < mean + _LIKELY)


def refusal_if_full(request: AdmissionRequest, queue: BackendQueue, now_s: float) -> Ruling | None:
    """A refusal if this first turn would take the room of the sessions that have begun, or another tenant's share."""
    if not request.turn.needs_room or not queue.up:
        return None
    if not (holding := queue.sessions.holding(request.classified.priority, now_s)):
        return None
    own = queue.sessions.of(request)
    begins = own in holding
    if not (begins or request.has_ttft_deadline):  # it can wait behind their turns
        return None
    if own.is_far_from_full(now_s):
        return None
    load = SessionLoad(queue, holding, request, now_s, View.PEAK if begins else View.NOW)
    if begins and _WARY_FROM < load.total <= 1:
        # Sessions may outlast all that have been seen, and that shows only when it is too late to refuse them.
        wary = SessionLoad(queue, holding, request, now_s, View.WARY_PEAK)
        if (load.total + wary.total) / 2 > 1:  # it is a guess, so it gets even odds
            load = wary
    owed = load.owed()
    if load.total + owed < _FAR_FROM_FULL:
        own.note_far_from_full(own.live.members if begins else holding[0].live.members, now_s)
    if queue.idle and load.of_sessions + owed <= 1:  # recent first turns are done, whatever they were forecast to take
        return None
    if load.total + owed <= 1 or (excess := load.within_share() + owed - 1) <= 0 or queue.may_promote(request, now_s):
        return None
    retry_after_s = min(max(load.time_to_shed_s(excess), _MIN_RETRY_AFTER_S), MAX_RETRY_AFTER_S)
    return messages.sessions_full(load.total, retry_after_s)


def _is_protected(request: AdmissionRequest, session: Session, queue: BackendQueue, now_s: float) -> bool:
    """Whether a later turn is admitted whatever the load."""
    refused, extends = queue.sessions.recent_refusals(request, now_s), session.is_extended_by(request)
    if (extends and not refused) or not (holding := queue.sessions.holding(request.classified.priority, now_s)):
        return True
    load = SessionLoad(queue, holding, request, now_s)
    if load.total <= _CLEARLY_MORE:
        if not session.of_class.has_outlasted(session):
            return True
        refused = {name: each for name, each in refused.items() if each.was_full}
    elif not extends:
        return False
    return not load.has_more_than({name: each.weight for name, each in refused.items()}, _CLEARLY_MORE)
