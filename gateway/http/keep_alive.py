"""Bytes for a stream that has nothing to say yet, since load balancers close a connection that stays silent."""

import asyncio
from collections.abc import Callable, Mapping

KEEP_ALIVE = b": keep-alive\n\n"
_TIMER_GRAIN_S = 0.001


class SilenceTimer:
    """Calls back after each `every_s` with no `reset`. A reset only reads the clock, as one comes with each token."""

    def __init__(self, every_s: float, on_silence: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._every_s = every_s
        self._on_silence = on_silence
        self._timer = self._loop.call_later(every_s, self._check)
        self.reset()

    def reset(self) -> None:
        self._due_s = self._loop.time() + self._every_s

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        if self._loop.time() + _TIMER_GRAIN_S >= self._due_s:
            self._on_silence()
            self.reset()
        self._timer = self._loop.call_at(self._due_s, self._check)


def amendments(sent: Mapping[str, str], final: Mapping[str, str]) -> bytes:
    """The headers that have changed since they were sent, as comments."""
    return "".join(f": {name}: {value}\n\n" for name, value in final.items() if sent.get(name) != value).encode()
