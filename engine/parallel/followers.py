"""The lead's side of the other ranks' processes: it starts them, watches them, and ends them all when one fails."""

import logging
import pickle
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue

from kvgate.engine.parallel import follower
from kvgate.engine.parallel.follower import BEAT_S, Answer, Fault
from kvgate.engine.process import lifeline
from kvgate.engine.process.lifeline import RankError

SILENT_S = 60.0  # a rank with no heartbeat for this long is hung. Loading a library can hold the GIL for many seconds.
_VERDICT_S = 1.0  # for a rank's death to show, after its neighbour has tripped over it

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Follower:
    rank: int
    process: subprocess.Popen[bytes]
    connection: Connection
    answers: SimpleQueue[Answer | None] = field(default_factory=SimpleQueue)  # None once the group has ended
    silent_s: float = 0.0
    stopped_s: float = 0.0
    fault: str | None = None

    def __str__(self) -> str:
        return f"rank {self.rank} (pid {self.process.pid})"


class Followers:
    """Ranks 1 and up. Their parent is the thread that watches them, so they end with it and not with the caller's."""

    def __init__(self, ranks: int, inherited_fd: int) -> None:
        self.after_end: Callable[[], None] = lambda: None
        self._followers: list[_Follower] = []
        self._failure: str | None = None
        self._closing = False
        self._started, self._ended = threading.Event(), threading.Event()
        threading.Thread(target=self._run, args=(ranks, inherited_fd), name="kvgate-ranks", daemon=True).start()
        self._started.wait()

    def require_all(self) -> None:
        """Raises RankError."""
        if self._failure:
            raise RankError(self._failure)

    def send(self, message: object, rank: int | None = None) -> None:
        """To one rank, or to all. Raises RankError, or OSError if the cause is not known yet."""
        self.require_all()
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)  # a connection's own pickler would share tensors' memory
        for each in reversed(self._followers) if rank is None else [self._followers[rank - 1]]:  # first stage first
            each.connection.send_bytes(data)

    def answers(self) -> list[int | None]:
        """One from each. Raises RankError."""
        values = []
        for each in self._followers:
            if (answer := each.answers.get()) is None:
                raise RankError(self._failure)
            values.append(answer.value)
        return values

    def blame(self) -> str | None:
        """After an error on the lead: the failure of another rank that caused it, if there was one."""
        self._ended.wait(2 * _VERDICT_S)
        return self._failure

    def close(self) -> None:
        """The processes are gone when this returns."""
        self._closing = True
        for each in self._followers:
            each.process.kill()
        if threading.current_thread().name != "kvgate-ranks":  # a collection there may drop the group
            self._ended.wait()

    def _run(self, ranks: int, inherited_fd: int) -> None:
        try:
            for rank in range(1, ranks):
                self._followers.append(_start(rank, inherited_fd))
            self._started.set()
            failure = self._watch()
        except OSError as error:
            failure = f"a rank's process could not be started: {error}"
        failed = not self._closing
        self._failure = failure if failed else "the group of ranks was shut down"
        self._started.set()
        for each in self._followers:
            each.process.kill()
        for each in self._followers:
            each.process.wait()
        if failed:
            for handle in lifeline.fatal_handlers:
                handle(failure)
            _log.error("%s", failure)
        for each in self._followers:
            each.answers.put(None)
        self._ended.set()
        self.after_end()

    def _watch(self) -> str:
        """Returns at the first failure."""
        looked_s = time.monotonic()
        while True:
            ready = wait([each.connection for each in self._followers], BEAT_S)
            now_s = time.monotonic()
            # A long gap means that the lead was paused, and very likely the others with it.
            passed_s, looked_s = min(now_s - looked_s, 2 * BEAT_S), now_s
            for each in self._followers:
                each.silent_s += passed_s
                each.stopped_s = each.stopped_s + passed_s if lifeline.is_stopped(each.process.pid) else 0.0
                if each.connection in ready:
                    _listen(each)
                if each.stopped_s > lifeline.STOPPED_S:
                    return f"{each} hung: it was stopped by a signal"
                if each.silent_s > SILENT_S:
                    return f"{each} hung: it gave no sign of life for {SILENT_S:g} s"
                if each.fault:
                    return self._first_death() or f"{each} failed: {each.fault}"

    def _first_death(self) -> str | None:
        deadline_s = time.monotonic() + _VERDICT_S
        while time.monotonic() < deadline_s:
            for each in self._followers:
                if (status := each.process.poll()) is not None:
                    return f"{each} {lifeline.describe_exit(status)}"
            time.sleep(_VERDICT_S / 100)
        return None


def _start(rank: int, inherited_fd: int) -> _Follower:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(True)
        theirs.setblocking(True)
        process = lifeline.start_child(
            follower.__name__,
            str(theirs.fileno()),
            f"rank-{rank}",  # for `ps`
            stdin=subprocess.DEVNULL,
            pass_fds=(theirs.fileno(), inherited_fd),
        )
        return _Follower(rank, process, Connection(ours.detach()))


def _listen(each: _Follower) -> None:
    with suppress(EOFError, OSError):
        message, each.silent_s = each.connection.recv(), 0.0
        if isinstance(message, Answer):
            each.answers.put(message)
        elif isinstance(message, Fault):
            each.fault = message.cause
        return
    each.fault = "its connection was lost"
