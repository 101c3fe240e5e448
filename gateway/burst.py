"""Requests that arrive together go through each stage together.

A request runs far more code than a CPU's nearest caches and branch tables hold, so one that goes all the way alone
leaves nothing warm for the next. If each gives up the event loop between stages, one stage runs for all of them in a
row, which takes a sixth less time. A request that comes alone has nobody to wait for, and does not.
"""

from collections.abc import Generator
from math import inf
from types import coroutine

_TOGETHER_S = 0.001
_LASTS_S = 0.05  # so that one who comes a little later does not scatter the others


class Burst:
    """The requests of the latest burst."""

    def __init__(self) -> None:
        self._arrived_s = self._lasts_until_s = -inf
        self.has_several = False

    def note_arrival(self, now_s: float) -> None:
        if now_s - self._arrived_s < _TOGETHER_S:
            self._lasts_until_s = now_s + _LASTS_S
        self.has_several, self._arrived_s = now_s < self._lasts_until_s, now_s

    @coroutine
    def catch_up(self) -> Generator[None, None, None]:
        """Await it between two stages. It takes one turn of the event loop at most."""
        if self.has_several:
            yield
