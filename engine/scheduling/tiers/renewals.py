"""Keeps the blocks that this engine reuses alive in the shared tier, and learns which of them it has lost."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from math import inf

from kvgate.engine.scheduling.report import TierEvent
from kvgate.engine.scheduling.tiers.seam import Moved, SharedStore

ROUND_S = 5.0  # a block is renewed at most once a round; far below the shortest lifetime that a contract can set


class Renewals:
    def __init__(self, store: SharedStore, events: Counter[TierEvent]) -> None:
        self.future: Future[Moved] | None = None  # one at a time, so a slow store gets fewer
        self._store = store
        self._events = events
        self._due: dict[bytes, None] = {}  # in order, so that a prefix is sent before what needs it
        self._seen: set[bytes] = set()  # in this round
        self._round_ends_s = -inf

    @property
    def busy(self) -> bool:
        return bool(self._due or self.future)

    def note_use(self, keys: Iterable[bytes]) -> None:
        if self._store.takes_blocks:
            due = dict.fromkeys(key for key in keys if key not in self._seen)
            self._due |= due
            self._seen.update(due)

    def flush(self) -> None:
        if self._due and self.future is None:
            self.future, self._due = self._store.renew(list(self._due)), {}

    def collect(self, now_s: float) -> Sequence[bytes]:
        """The keys that the store turned out to lack."""
        moved = Moved(0)
        if self.future and self.future.done():
            moved, self.future = self.future.result(), None
        if moved.fault:
            self._events[moved.fault] += 1
        if now_s >= self._round_ends_s or not self._store.takes_blocks:  # it may come back empty
            self._seen.clear()
            self._round_ends_s = now_s + ROUND_S
        return moved.missing
