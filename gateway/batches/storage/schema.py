"""The database's format."""

import sqlite3
from dataclasses import astuple, fields
from pathlib import Path

from kvgate.gateway.batches.objects import Batch, File

FORMAT_VERSION = 1  # the file's user_version, which also covers the layout of its folder
_LOCK_WAIT_S = 5.0  # gateways on one host may share the file
_JOURNAL_BYTES = 8 << 20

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


class FormatError(Exception):
    """The file is not one that this kvgate can use."""


def connect(path: Path) -> sqlite3.Connection:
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
    except BaseException:
        db.close()
        raise
    return db


def insert(db: sqlite3.Connection, table: str, row: File | Batch) -> None:
    """A table's columns are its dataclass's fields, in order."""
    db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(fields(row)))})", astuple(row))


def _is_new(db: sqlite3.Connection) -> bool:
    version, tables = db.execute("SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version").fetchone()
    if version > FORMAT_VERSION:
        raise FormatError(
            f"it has format version {version}, and this kvgate reads up to {FORMAT_VERSION}. "
            "Upgrade kvgate, or set `state.dir` to another folder"
        )
    if tables and not version:
        raise FormatError("its database is not kvgate's. Move it away")
    return not tables
