"""Files: their rows and their contents.

Deleting is how a tenant makes room, so it must work when the database cannot be written. A file counts as deleted once
it has an empty marker, and its row follows when it can. Missing contents prove nothing: they may be on their way back.
"""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Literal

from kvgate.gateway.batches.errors import not_found
from kvgate.gateway.batches.objects import File, new_id
from kvgate.gateway.batches.storage.folder import Store, sync
from kvgate.gateway.batches.storage.room import Holder, Room, check_bytes, check_count, room_for_bytes, stored_bytes
from kvgate.gateway.batches.storage.schema import insert

_DELETED = 0  # as `expires_at`
_MARKER = ".deleted"  # after the id of a deleted file
_IN_USE = "SELECT input_file_id FROM batches WHERE ended_at IS NULL"
_REMOVE_EXPIRED = f"DELETE FROM files WHERE expires_at <= ? AND id NOT IN ({_IN_USE}) RETURNING id"


def room_for_upload(store: Store, holder: Holder, arriving: Mapping[str, int]) -> Room:
    """`arriving` is the room promised to other uploads, by tenant."""
    check_count(store, holder, "files")
    stored, unwritten = stored_bytes(store), sum(arriving.values())
    own = stored.get(holder.tenant, 0) + arriving.get(holder.tenant, 0)
    return room_for_bytes(store, holder, own, sum(stored.values()) + unwritten, unwritten)


def new_draft(store: Store) -> Path:
    return store.scratch / new_id("draft-")


def drop_draft(store: Store, draft: Path) -> None:
    """As a call, it comes after any that would keep the draft."""
    draft.unlink(missing_ok=True)


def add_upload(store: Store, holder: Holder, draft: Path, filename: str, keep_s: int) -> File:
    with store.transaction():
        check_count(store, holder, "files")
        check_bytes(store, holder, draft.stat().st_size, are_written=True)
        return add(store, holder.tenant, draft, filename, "batch", keep_s)


def add(
    store: Store, tenant: str, draft: Path, filename: str, purpose: Literal["batch", "batch_output"], keep_s: int
) -> File:
    """Call it in a transaction, with a draft that has been synced."""
    now = store.now()
    file = File(new_id("file-"), tenant, filename, purpose, draft.stat().st_size, now, now + keep_s)
    insert(store.db, "files", file)
    draft.rename(path_of(store, file.id))
    sync(store.files)
    return file


def path_of(store: Store, file_id: str) -> Path:
    """Only for an id that was read from the database."""
    return store.files / file_id


def get(store: Store, tenant: str, file_id: str) -> File:
    query = "SELECT * FROM files WHERE id = ? AND tenant = ? AND expires_at > ?"
    if (row := store.db.execute(query, (file_id, tenant, store.now())).fetchone()) and _is_kept(store, file_id):
        return File(*row)
    raise not_found("file", file_id)


def open_content(store: Store, tenant: str, file_id: str) -> tuple[File, BinaryIO]:
    """What is open can be read to its end, even if it is deleted meanwhile."""
    file = get(store, tenant, file_id)
    return file, path_of(store, file.id).open("rb")


def page(
    store: Store, tenant: str, after: str | None, count: int, purpose: str | None, *, ascending: bool
) -> list[File]:
    beyond, order = (">", "ASC") if ascending else ("<", "DESC")
    query = f"""
        SELECT * FROM files WHERE tenant = ? AND expires_at > ? AND coalesce(id {beyond} ?, 1)
        AND coalesce(purpose = ?, 1) ORDER BY id {order}
    """
    with closing(store.db.execute(query, (tenant, store.now(), after, purpose))) as rows:
        return list(islice((File(*row) for row in rows if _is_kept(store, row[0])), count))


def delete(store: Store, tenant: str, file_id: str) -> None:
    with store.transaction() as db:
        path = path_of(store, get(store, tenant, file_id).id)
        if (file_id,) not in db.execute(_IN_USE).fetchall():
            path.unlink(missing_ok=True)  # first, since the marker may need the room
        path.with_suffix(_MARKER).touch()
        sync(store.files)
    with suppress(sqlite3.OperationalError):  # left to `remove_strays`
        _record_deletions(store, [file_id])


def remove_expired(store: Store) -> None:
    """An unfinished job's input stays on disk, out of sight, until the job ends."""
    with store.transaction() as db:
        for (file_id,) in db.execute(_REMOVE_EXPIRED, (store.now(),)).fetchall():
            path_of(store, file_id).unlink(missing_ok=True)  # before the commit, which may need the room


def remove_strays(store: Store) -> None:
    """Contents with no row, and the rows of deleted files, which a crash or a failed commit leaves."""
    with store.transaction() as db:
        known = {file_id for (file_id,) in db.execute("SELECT id FROM files")}
        names = {path.name for path in store.files.glob("file-*")}
        for name in names:
            if name.removesuffix(_MARKER) not in known:
                (store.files / name).unlink(missing_ok=True)
    _record_deletions(store, [file_id for file_id in known if file_id + _MARKER in names])


def _is_kept(store: Store, file_id: str) -> bool:
    return not path_of(store, file_id).with_suffix(_MARKER).exists()


def _record_deletions(store: Store, file_ids: Sequence[str]) -> None:
    with store.transaction() as db:
        db.executemany("UPDATE files SET expires_at = ? WHERE id = ?", [(_DELETED, file_id) for file_id in file_ids])
    for file_id in file_ids:
        path_of(store, file_id).with_suffix(_MARKER).unlink(missing_ok=True)
    remove_expired(store)
