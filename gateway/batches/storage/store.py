"""One service's folder of files and jobs, which gateways on one host may share, and the threads that use it.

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
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import astuple, fields
from hashlib import sha256
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from kvgate.gateway.batches.objects import BatchJob, StorageError, StoredFile, disk_full, new_id
from kvgate.gateway.errors import StateError
from kvgate.gateway.limits import Limits
from kvgate.gateway.quotas.daily import user_state_dir

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

FORMAT_VERSION = 1  # the file's user_version, which also covers the layout of its folder
_LOCK_WAIT_S = 5.0  # gateways on one host may share the file
_JOURNAL_BYTES = 8 << 20
_DATABASE = "jobs.sqlite3"
_SPARE_BYTES = 256 << 10
_FILE_THREADS = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_SCHEMA = """
CREATE TABLE files (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL, filename TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL, expires_at INTEGER NOT NULL
);
CREATE INDEX files_by_tenant ON files (tenant, id, bytes);
CREATE INDEX files_by_expiry ON files (expires_at);
CREATE TABLE batches (
    id TEXT PRIMARY KEY, tenant TEXT NOT NULL, plan TEXT, traffic_class TEXT, endpoint TEXT NOT NULL,
    input_file_id TEXT NOT NULL, metadata TEXT NOT NULL, keep_output_s INTEGER NOT NULL, created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL, gateway TEXT, status TEXT NOT NULL, ending TEXT, errors TEXT NOT NULL, model TEXT,
    output_file_id TEXT, error_file_id TEXT, bytes INTEGER NOT NULL, total INTEGER NOT NULL,
    completed INTEGER NOT NULL, failed INTEGER NOT NULL, input_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL, in_progress_at INTEGER, finalizing_at INTEGER, cancelling_at INTEGER,
    ended_at INTEGER
);
CREATE INDEX batches_by_tenant ON batches (tenant, id);
CREATE INDEX batches_by_end ON batches (ended_at);
CREATE TABLE lines (
    batch TEXT NOT NULL, number INTEGER NOT NULL, start INTEGER NOT NULL, length INTEGER NOT NULL, custom_id TEXT,
    succeeded INTEGER, result BLOB, PRIMARY KEY (batch, number)
);
CREATE INDEX lines_by_custom_id ON lines (batch, custom_id, number)
"""
# A new table needs no new version, so a release that does not know it can share the folder, or be rolled back to.
_KEY_NAMES = (
    "CREATE TABLE IF NOT EXISTS batch_keys (batch TEXT PRIMARY KEY, name TEXT NOT NULL) WITHOUT ROWID",
    "CREATE TRIGGER IF NOT EXISTS forget_key AFTER DELETE ON batches "
    "BEGIN DELETE FROM batch_keys WHERE batch = old.id; END",
)


class BatchStore:
    """An open folder and its database. Only the thread that opened it may use `db`."""

    def __init__(self, root: Path, limits: Limits, now: Callable[[], float]) -> None:
        self.limits = limits
        self.name = secrets.token_hex(8)
        self.files = root / "files"
        self.scratch = root / "gateways" / self.name
        self._now = now
        root.mkdir(0o700, parents=True, exist_ok=True)  # it holds prompts and replies
        self.files.mkdir(exist_ok=True)
        (spare := root / "spare").unlink(missing_ok=True)
        self.db = _connect(root / _DATABASE)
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

    def insert(self, table: str, row: StoredFile | BatchJob) -> None:
        """A table's columns are its dataclass's fields, in order."""
        self.db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(fields(row)))})", astuple(row))

    def living_gateways(self) -> list[str]:
        """The names of the gateways that hold their locks. Removes what the others left. Call it in a transaction."""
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


class AsyncBatchStore:
    """A store behind thread pools, which keep the disk off the event loop. It is opened at the first call."""

    def __init__(self, state_dir: Path | None, service: str, limits: Limits, now: Callable[[], float]) -> None:
        self._state_dir = state_dir
        self._name = re.sub(r"[^\w-]", "_", service, flags=re.ASCII)[:64]
        if self._name != service:
            self._name += f".{sha256(service.encode()).hexdigest()[:12]}"
        self._limits = limits
        self._now = now
        self._store: BatchStore | None = None
        self._last_complaint = ""
        self._database_thread = ThreadPoolExecutor(1, "kvgate-jobs")
        self._file_threads = ThreadPoolExecutor(_FILE_THREADS, "kvgate-files")

    async def exists(self) -> bool:
        return self._store is not None or await self.offload(self._is_on_disk)

    async def call(self, query: Callable[Concatenate[BatchStore, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `query` with the store. Calls run one at a time, in order. Raises StorageError."""
        return await self._run(self._database_thread, lambda: query(self._open(), *args, **kwargs))

    async def offload(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs other slow work, such as file I/O, without holding up the database. Raises StorageError."""
        return await self._run(self._file_threads, lambda: work(*args, **kwargs))

    @asynccontextmanager
    async def temp_file(self) -> AsyncIterator[Path]:
        """A name for a file that is being written. Its removal is queued behind any call that would keep the file."""
        temp = await self.call(lambda store: store.scratch / new_id("temp-"))
        try:
            yield temp
        finally:
            await self.call(lambda _: temp.unlink(missing_ok=True))

    async def close(self) -> None:
        await self._run(self._database_thread, self._close)

    def _root(self) -> Path:
        return (self._state_dir or user_state_dir()) / "batches" / self._name

    def _is_on_disk(self) -> bool:
        try:
            return (self._root() / _DATABASE).exists()
        except (StateError, PermissionError):  # no fault in a gateway that is never sent a file
            return False

    def _open(self) -> BatchStore:
        self._store = self._store or BatchStore(self._root(), self._limits, self._now)
        return self._store

    def _close(self) -> None:
        if self._store is not None:
            self._store.close()
            self._store = None

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        except (OSError, sqlite3.DatabaseError, StateError) as error:
            if str(error) != self._last_complaint:
                self._last_complaint = str(error)
                where = error if isinstance(error, StateError) else f"{self._root()}: {error}"
                log.error("cannot keep batch files and jobs in %s", where)
            if getattr(error, "errno", 0) in _NO_ROOM or getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL:
                raise disk_full() from error
            message = "The gateway cannot use its store of files and jobs. Its log has the cause; tell the operator."
            raise StorageError("storage_unavailable", message, 503) from error


def sync(path: Path) -> None:
    """Makes a file's contents, or a folder's names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=_LOCK_WAIT_S, isolation_level=None)
    try:
        if _is_new(db):
            db.execute("PRAGMA auto_vacuum = FULL")  # a finished job's results give their room back
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute(f"PRAGMA journal_size_limit = {_JOURNAL_BYTES}")
        with db:
            db.execute("BEGIN IMMEDIATE")
            if _is_new(db):
                for statement in _SCHEMA.split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            for statement in _KEY_NAMES:
                db.execute(statement)
    except BaseException:
        db.close()
        raise
    return db


def _is_new(db: sqlite3.Connection) -> bool:
    version, tables = db.execute("SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version").fetchone()
    if version > FORMAT_VERSION:
        raise sqlite3.DatabaseError(
            f"it has format version {version}, and this kvgate reads up to {FORMAT_VERSION}. "
            "Upgrade kvgate, or set `state.dir` to another folder"
        )
    if tables and not version:
        raise sqlite3.DatabaseError("its database is not kvgate's. Move it away")
    return not tables


def _is_locked(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
