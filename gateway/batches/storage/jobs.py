"""Jobs: their rows, who runs them, and their changes of status."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kvgate.gateway.batches.errors import BatchError, not_found
from kvgate.gateway.batches.objects import KEEP_S, Batch, Ending, Problem
from kvgate.gateway.batches.storage import files
from kvgate.gateway.batches.storage.folder import Store
from kvgate.gateway.batches.storage.room import Holder, check_bytes, check_count
from kvgate.gateway.batches.storage.schema import insert
from kvgate.gateway.openai.fields import invalid

_ADOPT = "UPDATE batches SET gateway = ? WHERE ended_at IS NULL AND gateway NOT IN (SELECT value FROM json_each(?))"


class Drafts(NamedTuple):
    output: Path
    error: Path


def create(store: Store, holder: Holder, batch: Batch) -> Batch:
    with store.transaction() as db:
        if files.get(store, batch.tenant, batch.input_file_id).purpose != "batch":
            raise invalid("input_file_id", "must name a file uploaded with the purpose `batch`, not a job's results")
        check_count(store, holder, "unfinished batches")
        check_count(store, holder, "batches")
        check_count(store, holder, "files")
        check_bytes(store, holder, 1)
        insert(db, "batches", replace(batch, gateway=store.name))
    return batch


def get(store: Store, tenant: str, batch_id: str) -> Batch:
    if row := store.db.execute("SELECT * FROM batches WHERE id = ? AND tenant = ?", (batch_id, tenant)).fetchone():
        return Batch(*row)
    raise not_found("batch", batch_id)


def page(store: Store, tenant: str, after: str | None, count: int) -> list[Batch]:
    query = "SELECT * FROM batches WHERE tenant = ? AND coalesce(id < ?, 1) ORDER BY id DESC LIMIT ?"
    return [Batch(*row) for row in store.db.execute(query, (tenant, after, count))]


def cancel(store: Store, tenant: str, batch_id: str) -> Batch:
    with store.transaction():
        batch = get(store, tenant, batch_id)
        if batch.ending is None:
            return update(store, batch, status="cancelling", ending="cancelled", cancelling_at=store.now())
    if batch.ending != "cancelled":
        raise BatchError(409, "batch_not_cancellable", f"The batch is {batch.status}, so it is too late to cancel it.")
    return batch


def claim(store: Store) -> list[Batch]:
    """This gateway's unfinished jobs, oldest first. It takes over those of gateways that are gone."""
    with store.transaction() as db:
        db.execute(_ADOPT, (store.name, json.dumps(store.living_gateways())))
        rows = db.execute("SELECT * FROM batches WHERE ended_at IS NULL AND gateway = ? ORDER BY id", (store.name,))
        return [Batch(*row) for row in rows]


def conclude(store: Store, batch: Batch, ending: Ending, problem: Problem | None = None) -> Batch:
    """Decides how a job ends, unless a cancel came first."""
    with store.transaction():
        batch = get(store, batch.tenant, batch.id)
        if batch.ending is not None:
            return batch
        if ending == "expired" and 0 < batch.total == batch.completed + batch.failed:
            ending = "completed"
        errors = json.dumps([problem._asdict(), *json.loads(batch.errors)]) if problem else batch.errors
        return update(store, batch, status="finalizing", ending=ending, finalizing_at=store.now(), errors=errors)


def finish(store: Store, batch: Batch, drafts: Drafts) -> None:
    """One transaction swaps the lines for the result files, so a crash leaves either the ones or the others."""
    with store.transaction() as db:
        ids = {
            f"{kind}_file_id": files.add(
                store, batch.tenant, draft, f"{batch.id}_{kind}.jsonl", "batch_output", batch.keep_output_s
            ).id
            for kind, draft in drafts._asdict().items()
            if draft.stat().st_size
        }
        db.execute("DELETE FROM lines WHERE batch = ?", (batch.id,))
        failed = batch.total - batch.completed
        update(store, batch, status=batch.ending, ended_at=store.now(), gateway=None, bytes=0, failed=failed, **ids)


def remove_old(store: Store) -> None:
    with store.transaction() as db:
        db.execute("DELETE FROM batches WHERE ended_at <= ?", (store.now() - KEEP_S,))


def update(store: Store, batch: Batch, **changes: object) -> Batch:
    """Call it in a transaction."""
    query = f"UPDATE batches SET {', '.join(f'{name} = ?' for name in changes)} WHERE id = ? RETURNING *"
    [row] = store.db.execute(query, (*changes.values(), batch.id)).fetchall()
    return Batch(*row)
