"""Work that begins on the event loop, and begins again in a thread if it turns out to be slow.

A body's size says little about its work: a long history that has been counted takes less than a page of new text. And
a thread is no bargain for quick work. It runs on another core, whose caches are cold, and the loop cannot take the GIL
from it for the first 5 ms. So each step whose time has no small bound calls `leave_loop` before it starts.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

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


def leave_loop() -> None:
    """It does nothing outside `run_quickly`."""
    if _may_leave.get():
        raise SlowWorkError
