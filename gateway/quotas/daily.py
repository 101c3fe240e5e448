"""Each tenant's usage for each UTC day, in an SQLite file: the tokens that count against its quota, and its charges."""

import logging
import os
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from kvgate.gateway.errors import StateError
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.spend import Totals, date_of, money, month_of, picos

FILE_NAME = "usage.sqlite3"
FORMAT_VERSION = 1  # the file's user_version
KEEP_DAYS = 35
FLUSH_S = 0.5
_LOCK_WAIT_S = 2.0  # gateways on one host may share the file

# A new table needs no new version, so a release that does not know it can share the file, or be rolled back to.
_TABLES = {
    "daily_usage": """(
    service TEXT NOT NULL,
    day TEXT NOT NULL,
    tenant TEXT NOT NULL,
    tokens INTEGER NOT NULL,
    PRIMARY KEY (service, day, tenant)
) WITHOUT ROWID""",
    "daily_charges": """(
    service TEXT NOT NULL,
    day TEXT NOT NULL,
    tenant TEXT NOT NULL,
    requests INTEGER NOT NULL,
    prompt INTEGER NOT NULL,
    cached INTEGER NOT NULL,
    generated INTEGER NOT NULL,
    cost TEXT NOT NULL, -- an exact decimal, which no 64-bit number could be
    PRIMARY KEY (service, day, tenant)
) WITHOUT ROWID""",
}
_ADD_TOKENS = """
INSERT INTO daily_usage VALUES (?, ?, ?, ?)
ON CONFLICT (service, day, tenant) DO UPDATE SET tokens = tokens + excluded.tokens
"""
_PUT_TOTALS = "INSERT OR REPLACE INTO daily_charges VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_ROW = "WHERE service = ? AND day = ? AND tenant = ?"
_READ_TOKENS = f"SELECT tokens FROM daily_usage {_ROW}"
_READ_TOTALS = f"SELECT requests, prompt, cached, generated, cost FROM daily_charges {_ROW}"
_TENANTS = "SELECT tenant FROM daily_usage WHERE service = ? AND day = ?"
_COUNT_ROWS = "SELECT count(*) FROM daily_charges WHERE service = ? AND day = ?"
_NO_TOTALS = Totals()

_log = logging.getLogger(__name__)


class StoredUsage(NamedTuple):
    """A tenant's usage as of one day."""

    tokens: int
    today: Totals
    this_month: Totals


class _Increment(DataStruct, frozen=True):
    tokens: int = 0
    totals: Totals = _NO_TOTALS
    is_needed: bool = False

    def plus(self, other: "_Increment") -> "_Increment":
        return _Increment(self.tokens + other.tokens, self.totals.plus(other.totals), self.is_needed or other.is_needed)


_NOTHING = _Increment()


class DailyUsage:
    """A write-behind counter, whose file opens at its first use. `add` never waits for the disk; other calls do."""

    def __init__(self, state_dir: Path | None, service: str, max_rows: int) -> None:
        """Once a day has `max_rows` tenants, only usage that `is_needed` adds another."""
        self.is_required = False  # a quota or a price depends on the file
        self._state_dir = state_dir
        self._service = service
        self._max_rows = max_rows
        self._file: sqlite3.Connection | None = None
        self._file_lock = threading.Lock()
        self._unwritten: dict[tuple[int, str], _Increment] = {}
        self._unwritten_lock = threading.Lock()
        self._failing = False
        self._closing = threading.Event()
        self._writer: threading.Thread | None = None

    def read(self, tenants: Sequence[str], day: int) -> dict[str, StoredUsage]:
        """Includes what is not written yet. Raises StateError."""
        with self._reading() as file:
            return {name: self._read(file, name, day) for name in tenants}

    def tenants(self, day: int) -> set[str]:
        """The tenants with tokens on that day, written or not. Raises StateError."""
        with self._reading() as file:
            written = {name for (name,) in file.execute(_TENANTS, (self._service, date_of(day)))}
            with self._unwritten_lock:
                return written | {key[1] for key, more in self._unwritten.items() if key[0] == day and more.tokens}

    def add(self, tenant: str, day: int, tokens: int, totals: Totals, *, is_needed: bool) -> None:
        with self._unwritten_lock:
            if earlier := self._unwritten.get((day, tenant)):
                self._unwritten[day, tenant] = earlier.plus(_Increment(tokens, totals, is_needed))
            elif is_needed or len(self._unwritten) < self._max_rows:
                self._unwritten[day, tenant] = _Increment(tokens, totals, is_needed)
        if self._writer is None:
            self._writer = threading.Thread(target=self._write_until_closed, name="kvgate-usage", daemon=True)
            self._writer.start()

    def report(self, error: StateError) -> None:
        """Logs the first failure since the last write that worked."""
        if not self._failing and self.is_required:
            _log.error("%s Will keep trying.", error)
        elif not self._failing:
            _log.warning("%s With this contract, only GET /kvgate/usage needs it.", error)
        self._failing = True

    def close(self) -> None:
        self._closing.set()
        if self._writer:
            self._writer.join()
        self._write()
        if self.is_required and (lost := sum(more.totals.requests for more in self._unwritten.values())):
            _log.error("The usage of %d requests was never saved to the state folder.", lost)
        with self._file_lock:
            if self._file:
                self._file.close()

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        with self._file_lock:
            self._file = self._file or _open(self._path())
            try:
                yield self._file
            except sqlite3.Error as error:
                raise StateError(f"Cannot read daily usage from {self._path()}: {error}.") from error

    def _read(self, file: sqlite3.Connection, tenant: str, day: int) -> StoredUsage:
        (tokens,) = file.execute(_READ_TOKENS, (self._service, date_of(day), tenant)).fetchone() or (0,)
        written = {each: self._totals(file, each, tenant) or _NO_TOTALS for each in month_of(day)}
        with self._unwritten_lock:
            more = {each: self._unwritten.get((each, tenant), _NOTHING) for each in written}
        month = reduce(Totals.plus, [*written.values(), *(each.totals for each in more.values())])
        return StoredUsage(tokens + more[day].tokens, written[day].plus(more[day].totals), month)

    def _totals(self, file: sqlite3.Connection, day: int, tenant: str) -> Totals | None:
        row = file.execute(_READ_TOTALS, (self._service, date_of(day), tenant)).fetchone()
        return None if row is None else Totals._make((*row[:-1], picos(Decimal(row[-1]))))

    def _write_until_closed(self) -> None:
        while not self._closing.wait(FLUSH_S):
            self._write()

    def _write(self) -> None:
        with self._file_lock:
            with self._unwritten_lock:
                batch, self._unwritten = self._unwritten, {}
            if not batch:
                return
            try:
                self._file = self._file or _open(self._path())
                with self._file:
                    self._save(self._file, batch)
            except (sqlite3.Error, StateError) as error:
                with self._unwritten_lock:
                    for key, more in self._unwritten.items():
                        batch[key] = batch.get(key, _NOTHING).plus(more)
                    self._unwritten = batch
                if isinstance(error, StateError):
                    self.report(error)
                else:
                    self.report(StateError(f"Cannot save daily usage to {self._path()}: {error}."))
            else:
                if self._failing:
                    _log.warning("Daily usage is being saved to %s again, and none was lost.", self._path())
                self._failing = False

    def _save(self, file: sqlite3.Connection, batch: dict[tuple[int, str], _Increment]) -> None:
        """Adds to what is there, so two gateways that overlap during a restart do not erase each other's usage."""
        file.execute("BEGIN IMMEDIATE")
        rows = Counter[int]()  # by day, counted only for one that gains a tenant
        for (day, tenant), more in batch.items():
            key, stored = (self._service, date_of(day), tenant), self._totals(file, day, tenant)
            if stored is None:
                rows[day] = rows[day] or file.execute(_COUNT_ROWS, key[:2]).fetchone()[0]
                if rows[day] >= self._max_rows and not more.is_needed:
                    continue
                rows[day] += 1
            totals = more.totals.plus(stored or _NO_TOTALS)
            file.execute(_PUT_TOTALS, (*key, *totals[:-1], money(totals.cost)))
            if more.tokens:
                file.execute(_ADD_TOKENS, (*key, more.tokens))
        oldest = date_of(min(day for day, _ in batch) - KEEP_DAYS)
        for table in _TABLES:
            file.execute(f"DELETE FROM {table} WHERE service = ? AND day < ?", (self._service, oldest))

    def _path(self) -> Path:
        return (self._state_dir or user_state_dir()) / FILE_NAME


def user_state_dir() -> Path:
    stated = Path(os.environ.get("XDG_STATE_HOME", ""))
    if stated.is_absolute():  # XDG says to ignore a relative one
        return stated / "kvgate"
    try:
        return Path.home() / ".local" / "state" / "kvgate"
    except RuntimeError as error:
        raise StateError("This user has no home folder to keep state in. Set `state.dir`.") from error


def _open(path: Path) -> sqlite3.Connection:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = sqlite3.connect(path, timeout=_LOCK_WAIT_S, check_same_thread=False)
        try:
            _prepare(file, path)
        except BaseException:
            file.close()
            raise
    except (OSError, sqlite3.OperationalError) as error:
        raise StateError(
            f"Cannot write daily usage to {path}: {error}. Set `state.dir` to a folder that this user can write."
        ) from error
    except sqlite3.DatabaseError as error:
        raise _damaged(path, str(error)) from error
    return file


def _prepare(file: sqlite3.Connection, path: Path) -> None:
    with file:
        file.execute("BEGIN IMMEDIATE")
        (version,) = file.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StateError(
                f"{path} has format version {version}, and this kvgate reads up to {FORMAT_VERSION}. "
                "Upgrade kvgate, or set `state.dir` to another folder."
            )
        (finding,) = file.execute("PRAGMA quick_check(1)").fetchone()
        if finding != "ok":
            raise _damaged(path, " ".join(finding.split()))
        tables = [name for (name,) in file.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        if (tables or version) and (version != FORMAT_VERSION or "daily_usage" not in tables):
            raise _damaged(path, "it is not a kvgate usage file")
        for name, columns in _TABLES.items():
            file.execute(f"CREATE TABLE IF NOT EXISTS {name} {columns}")
        # Written even when unchanged, so that a read-only file or folder is found now.
        file.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _damaged(path: Path, cause: str) -> StateError:
    return StateError(
        f"Cannot read daily usage from {path}: {cause}. "
        "Restore it from a backup, or move it away to start usage from zero."
    )
