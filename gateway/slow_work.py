"""Work that begins on the event loop, and begins again in a thread if it turns out to be slow.

A body's size says little about its work: a long history that has been counted takes less than a page of new text. And
a thread is no bargain for quick work. It runs on another core, whose caches are cold, and the loop cannot take the GIL
from it for the first 5 ms. So each step whose time has no small bound calls `leave_loop` before it starts.
"""

import gc
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

QUICK_VALUES = 5000  # one pass over them in Python takes a few milliseconds, even over the oddest

_may_leave = ContextVar("may_leave", default=False)


class SlowWorkError(Exception):
    """The work must be run again, in a thread."""


def run_quickly(work: Callable[[], T]) -> T:
    """Raises SlowWorkError, so `work` must be safe to repeat."""
    before = _may_leave.set(True)
    try:
        return work()
    finally:
        _may_leave.reset(before)


def may_leave_loop() -> bool:
    return _may_leave.get()


def leave_loop() -> None:
    """It does nothing outside `run_quickly`."""
    if _may_leave.get():
        raise SlowWorkError


def count_values(level: Sequence[Any]) -> int:
    """All that these lists and objects hold, at any depth."""
    count = 0
    while level := gc.get_referents(*level):
        count += len(level)
    return count
