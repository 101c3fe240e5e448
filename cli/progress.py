"""Progress on stderr: one line redrawn on a terminal, and a line now and then in a log. Quick work shows nothing."""

import sys
import time
from typing import Self

_QUIET_S = 1.0
_TERMINAL_EVERY_S = 0.2
_LOG_EVERY_S = 10.0


class Progress:
    def __init__(self, label: str) -> None:
        self._label = label
        self._on_terminal = sys.stderr.isatty()
        self._next_s = time.monotonic() + _QUIET_S
        self._width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)

    def __call__(self, share: float, detail: str = "") -> None:
        """Cheap enough to call for every request."""
        if (now_s := time.monotonic()) < self._next_s:
            return
        self._next_s = now_s + (_TERMINAL_EVERY_S if self._on_terminal else _LOG_EVERY_S)
        line = f"{self._label}: {min(share, 1):.0%} {detail}".rstrip()
        if self._on_terminal:
            self._width = max(self._width, len(line))
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
