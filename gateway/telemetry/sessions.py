"""What becomes of sessions, as the outcomes of their turns tell it. A gateway and a reader of its log judge alike.

Nobody can tell a first turn from a request that stands alone, so a session has begun only once it is back for a later
turn. Otherwise one-shot traffic, which cannot break, would hide the sessions that do. Nor does anyone announce that
they have given up, so a session is broken from when a later turn gets no reply until a retry is served.
"""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Reason

MAX_FOLLOWED = 10_000
_LOST = (Outcome.REFUSED, Outcome.FAILED)
# A session that has outgrown a limit cannot go on by waiting, as one that has met a quota can.
_OUTGROWN = (
    Reason.PROMPT_EXCEEDS_CLASS_BUDGET,
    Reason.EXCEEDS_TENANT_LIMIT,
    Reason.EXCEEDS_MODEL_CONTEXT,
    Reason.EXCEEDS_KV_CAPACITY,
)


class SessionEvent(Enum):
    """Not a StrEnum, so that it can share a counter with outcomes of the same names."""

    BEGUN = "begun"
    REFUSED = "refused"
    INTERRUPTED = "interrupted"
    RESUMED = "resumed"


class EndedTurn(DataStruct, frozen=True):
    """A request that has ended, as far as its session is concerned."""

    traffic_class: str
    session: bytes | str
    number: int
    outcome: Outcome
    refusal: str | None  # its reason
    ttft_s: float | None

    @property
    def is_lost(self) -> bool:
        """A session goes on from a late reply, but not from a wait that ended before any token."""
        if self.outcome is Outcome.REJECTED:
            return self.refusal in _OUTGROWN
        return self.ttft_s is None if self.outcome is Outcome.LATE else self.outcome in _LOST


class SessionTotals(NamedTuple):
    """The sessions of one class, over some time."""

    begun: int = 0
    refused: int = 0  # first turns, with `sessions_full`
    broken: int = 0  # among those begun

    @classmethod
    def of(cls, events: Mapping[Any, int]) -> "SessionTotals":
        begun, refused, interrupted, resumed = (events.get(event, 0) for event in SessionEvent)
        return cls(begun, refused, interrupted - resumed)

    @property
    def broken_share(self) -> float | None:
        return self.broken / self.begun if self.begun else None


class SessionTracker:
    """The sessions that have had a later turn within a window. One that moves between classes counts in each."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._latest: OrderedDict[tuple[str, bytes | str], tuple[float, bool]] = OrderedDict()  # when, and if it broke
        self._begun = Counter[str]()
        self._broken = Counter[str]()

    def add(self, turn: EndedTurn, now_s: float) -> list[SessionEvent]:
        if turn.number == 1:
            return [SessionEvent.REFUSED] if turn.refusal == Reason.SESSIONS_FULL else []
        if turn.outcome in NOT_OFFERED and not turn.is_lost:
            return []
        self._expire(now_s)
        name, key, events = turn.traffic_class, (turn.traffic_class, turn.session), []
        if key not in self._latest:
            self._begun[name] += 1
            events.append(SessionEvent.BEGUN)
        _, was_broken = self._latest.pop(key, (0.0, False))
        is_broken = turn.is_lost
        self._latest[key] = now_s, is_broken
        if is_broken != was_broken:
            self._broken[name] += is_broken - was_broken
            events.append(SessionEvent.INTERRUPTED if is_broken else SessionEvent.RESUMED)
        return events

    def recent(self, traffic_class: str, refused: int, now_s: float) -> SessionTotals:
        """Those that began before the window count too, since they could break within it."""
        self._expire(now_s)
        return SessionTotals(self._begun[traffic_class], refused, self._broken[traffic_class])

    def _expire(self, now_s: float) -> None:
        latest, since_s = self._latest, now_s - self._window_s
        while latest and (len(latest) > MAX_FOLLOWED or next(iter(latest.values()))[0] <= since_s):
            (name, _), (_, was_broken) = latest.popitem(last=False)
            self._begun[name] -= 1
            self._broken[name] -= was_broken
