"""Threads that share one compiled call.

Every thread runs the whole step, which is a series of phases of independent tasks:

    while claim(member, task_count):
        task = claimed(member)
        ...

A phase ends when its tasks are done, not when every thread has arrived. So a thread that starts late, or loses its
core between tasks, delays nobody: it skips ahead to the phase in progress.
"""

import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from kvgate.engine.kernels.cpu.jit import compiled, instruction
from kvgate.engine.kernels.cpu.vectors import I32, I64, at, call, pointer
from kvgate.engine.process.cores import usable_cores

# The board has a row for each thread. The columns that others read lie two cache lines from the rest.
_CURSOR = 0  # the next task in this thread's share; tasks are numbered through the whole call
_DONE = 16  # in row 0 alone: tasks finished by anyone
_PHASE_START, _SHARES_EMPTIED, _TASKS_RUN, _TASK = range(32, 36)
_BOARD_COLUMNS = 48

# A waiting thread spins, then offers its core to other work, then sleeps so that a preempted thread can move there.
_SPINS = 4000
_YIELDS = 200
_SLEEP_US = 30


class Member(NamedTuple):
    """One thread's part in one call."""

    board: NDArray[np.int64]
    rank: int


_Job = tuple[Callable[..., bool], tuple[Any, ...]]


class Team:
    """The calling thread and `size - 1` helpers, which sleep between calls and end when the team is dropped."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._inboxes: list[SimpleQueue[_Job | None]] = [SimpleQueue() for _ in range(size - 1)]
        for inbox in self._inboxes:
            threading.Thread(target=_help, args=(inbox,), name="kvgate-cpu", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def run(self, function: Callable[..., bool], *arguments: Any) -> bool:
        """Call `function(member, *arguments)` on every thread, and return when its last phase is done."""
        board = np.zeros((self.size, _BOARD_COLUMNS), np.int64)  # new, as a late helper may still read the last one
        for rank, inbox in enumerate(self._inboxes, 1):
            inbox.put((function, (Member(board, rank), *arguments)))
        return function(Member(board, 0), *arguments)


_teams: weakref.WeakValueDictionary[tuple[int, int], Team] = weakref.WeakValueDictionary()


def shared_team() -> Team:
    """One for all the decoders of a process, such as a model and its draft. A forked child has none of its threads."""
    key = os.getpid(), usable_cores()
    if (team := _teams.get(key)) is None:
        team = _teams[key] = Team(key[1])
    return team


def _help(inbox: SimpleQueue[_Job | None]) -> None:
    while job := inbox.get():
        job[0](*job[1])
        del job


@compiled
def claim(member: Member, task_count: int) -> bool:
    """Take a task. False once every task of the phase has finished.

    Each thread has a share of consecutive tasks, so that it can prefetch for the next. It then helps with the others'.
    """
    board, rank = member
    size, start = len(board), board[rank, _PHASE_START]
    while board[rank, _SHARES_EMPTIED] < size:
        owner = (rank + board[rank, _SHARES_EMPTIED]) % size
        cursor = at(board, (owner, _CURSOR))
        seen = _read(cursor)
        task = max(seen - start, share_start(member, owner, task_count))
        if task >= share_start(member, owner + 1, task_count):
            board[rank, _SHARES_EMPTIED] += 1
        elif _replace(cursor, seen, start + task + 1):
            board[rank, _TASKS_RUN] += 1
            board[rank, _TASK] = task
            return True

    done = at(board, (0, _DONE))
    if board[rank, _TASKS_RUN]:
        _increase(done, board[rank, _TASKS_RUN])
    board[rank, _PHASE_START] = start + task_count
    board[rank, _SHARES_EMPTIED] = board[rank, _TASKS_RUN] = 0
    attempts = 0
    while _read(done) < start + task_count:
        attempts += 1
        if attempts > _SPINS + _YIELDS:
            _sleep(_SLEEP_US)
        elif attempts > _SPINS:
            _yield_core()
    return False


@compiled
def claimed(member: Member) -> int:
    return int(member.board[member.rank, _TASK])


@compiled
def share_start(member: Member, rank: int, task_count: int) -> int:
    size = len(member.board)
    return (task_count * rank + size - 1) // size


@instruction(numba.int64)
def _read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(pointer(builder, address, I64), "acquire", 8)


@instruction(numba.void)
def _increase(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> None:
    builder.atomic_rmw("add", pointer(builder, address, I64), amount, "acq_rel")


@instruction(numba.boolean)
def _replace(builder: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    return builder.extract_value(builder.cmpxchg(pointer(builder, address, I64), old, new, "monotonic"), 1)


@instruction(numba.void)
def _yield_core(builder: ir.IRBuilder) -> None:
    call(builder, "sched_yield", I32)


@instruction(numba.void)
def _sleep(builder: ir.IRBuilder, microseconds: ir.Value) -> None:
    call(builder, "usleep", I32, builder.trunc(microseconds, I32))
