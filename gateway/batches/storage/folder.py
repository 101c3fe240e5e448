"""One service's folder, which gateways on one host may share, and the threads that touch it.

jobs.sqlite3     files, jobs, and the lines and results of unfinished jobs
files/ID         contents, put there only inside the transaction that adds the file's row
files/ID.*       an empty marker: the file is deleted, or the job cancelled, though its row may not say so
gateways/NAME/   a gateway's half-written files. It holds a lock on this folder for as long as it lives.
spare            holds the room that opening the database takes, for a start on a full disk
"""

import asyncio
import errno
import fcntl
import logging
import os
import re
import secrets
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from kvgate.gateway.batches.errors import StorageError, disk_full
from kvgate.gateway.batches.storage.schema import FormatError, connect
from kvgate.gateway.limits import Limits
from kvgate.gateway.quotas.daily import StateError, user_state_dir

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_DATABASE = "jobs.sqlite3"
_SPARE_BYTES = 256 << 10
_FILE_THREADS = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Store:
    """An open folder. Only the thread that opened it may use `db`."""

    def __init__(self, root: Path, limits: Limits, now: Callable[[], float]) -> None:
        self.limits = limits
        self.name = secrets.token_hex(8)
        self.files = root / "files"
        self.scratch = root / "gateways" / self.name
        self._now = now
        root.mkdir(0o700, parents=True, exist_ok=True)  # it holds prompts and replies
        self.files.mkdir(exist_ok=True)
        (spare := root / "spare").unlink(missing_ok=True)
        self.db = connect(root / _DATABASE)
        try:
            with self.transaction():  # so that nobody finds the folder before it is locked
                self.scratch.mkdir(parents=True)
                self._lock = os.open(self.scratch, os.O_RDONLY)
                fcntl.flock(self._lock, fcntl.LOCK_EX)
        except BaseException:
            self.db.close()
            raise
        with suppress(OSError):  # as much of it as fits
            spare.write_bytes(bytes(_SPARE_BYTES))

    def now(self) -> int:
        return int(self._now())

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            yield self.db

    def living_gateways(self) -> list[str]:
        """Clears away what dead ones left. Call it in a transaction."""
        living = []
        for folder in filter(Path.is_dir, self.scratch.parent.iterdir()):
            if _is_locked(folder):
                living.append(folder.name)
            else:
                shutil.rmtree(folder)
        return living

    def close(self) -> None:
        self.db.close()
        os.close(self._lock)


class Folder:
    """Keeps the disk off the event loop. Nothing is created until something is stored."""

    def __init__(self, state_dir: Path | None, service: str, limits: Limits, now: Callable[[], float]) -> None:
        self._state_dir = state_dir
        self._name = re.sub(r"[^\w-]", "_", service, flags=re.ASCII)[:64]
        if self._name != service:
            self._name += f".{sha256(service.encode()).hexdigest()[:12]}"
        self._limits = limits
        self._now = now
        self._store: Store | None = None
        self._last_complaint = ""
        self._database_thread = ThreadPoolExecutor(1, "kvgate-jobs")
        self._file_threads = ThreadPoolExecutor(_FILE_THREADS, "kvgate-files")

    async def exists(self) -> bool:
        return self._store is not None or await self.work(self._is_on_disk)

    async def call(self, query: Callable[Concatenate[Store, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls run one at a time, in order. Raises StorageError."""
        return await self._run(self._database_thread, lambda: query(self._open(), *args, **kwargs))

    async def work(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For the contents of files, which should not hold up the database. Raises StorageError."""
        return await self._run(self._file_threads, lambda: work(*args, **kwargs))

    async def close(self) -> None:
        await self._run(self._database_thread, self._close)

    def _root(self) -> Path:
        return (self._state_dir or user_state_dir()) / "batches" / self._name

    def _is_on_disk(self) -> bool:
        try:
            return (self._root() / _DATABASE).exists()
        except (StateError, PermissionError):  # no fault in a gateway that is never sent a file
            return False

    def _open(self) -> Store:
        self._store = self._store or Store(self._root(), self._limits, self._now)
        return self._store

    def _close(self) -> None:
        if self._store is not None:
            self._store.close()
            self._store = None

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        except (OSError, sqlite3.DatabaseError, FormatError, StateError) as error:
            if str(error) != self._last_complaint:
                self._last_complaint = str(error)
                where = error if isinstance(error, StateError) else f"{self._root()}: {error}"
                log.error("cannot keep batch files and jobs in %s", where)
            if getattr(error, "errno", 0) in _NO_ROOM or getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL:
                raise disk_full() from error
            message = "The gateway cannot use its store of files and jobs. Its log has the cause; tell the operator."
            raise StorageError(503, "storage_unavailable", message) from error


def sync(path: Path) -> None:
    """Makes a file's contents, or a folder's names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_locked(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
