"""Stored jobs: their status, the gateway that runs each, and a row for each line of an unfinished one."""

import json
import os
import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvgate.gateway.batches.input_file import BatchProblem, CheckedLines, InputLine
from kvgate.gateway.batches.objects import KEEP_S, BatchError, BatchJob, Ending, LineResponse, new_id, not_found
from kvgate.gateway.batches.storage import files
from kvgate.gateway.batches.storage.limits import StorageOwner, check_bytes, check_count
from kvgate.gateway.batches.storage.store import BatchStore, sync
from kvgate.gateway.fields import invalid

MAX_LISTED_ERRORS = 100
_ADOPT = "UPDATE batches SET gateway = ? WHERE ended_at IS NULL AND gateway NOT IN (SELECT value FROM json_each(?))"
_PAGE_LINES = 256
_PAGE_BYTES = 1 << 20
_LINE_BYTES = 400  # beside its custom_id: room for its row, or for its error if it never runs
_FIRST_USE = "SELECT min(number) FROM lines WHERE batch = ? AND custom_id = ?"
_SAVE = "UPDATE lines SET succeeded = ?, result = ? WHERE batch = ? AND number = ? AND result IS NULL"
_NEVER_RAN = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this line was answered."),
    "expired": ("batch_expired", "The completion window ended before this line was answered."),
    "failed": ("batch_failed", "The batch failed before this line was answered."),
}


def create(store: BatchStore, owner: StorageOwner, batch: BatchJob, key: str | None) -> None:
    with store.transaction() as db:
        if files.get(store, batch.tenant, batch.input_file_id).purpose != "batch":
            raise invalid("input_file_id", "must name a file uploaded with the purpose `batch`, not a job's results")
        check_count(store, owner, "unfinished batches")
        check_count(store, owner, "batches")
        check_count(store, owner, "files")
        check_bytes(store, owner, 1)
        store.insert("batches", replace(batch, gateway=store.name))
        if key is not None:
            db.execute("INSERT INTO batch_keys VALUES (?, ?)", (batch.id, key))


def key_of(store: BatchStore, batch: BatchJob) -> str | None:
    """The name of the API key that created it."""
    row = store.db.execute("SELECT name FROM batch_keys WHERE batch = ?", (batch.id,)).fetchone()
    return str(row[0]) if row else None


def get(store: BatchStore, tenant: str, batch_id: str) -> BatchJob:
    if row := store.db.execute("SELECT * FROM batches WHERE id = ? AND tenant = ?", (batch_id, tenant)).fetchone():
        return _read(store, row)
    raise not_found("batch", batch_id)


def page(store: BatchStore, tenant: str, after: str | None, count: int) -> list[BatchJob]:
    query = "SELECT * FROM batches WHERE tenant = ? AND coalesce(id < ?, 1) ORDER BY id DESC LIMIT ?"
    return [_read(store, row) for row in store.db.execute(query, (tenant, after, count))]


def cancel(store: BatchStore, tenant: str, batch_id: str) -> BatchJob:
    """On a full disk it leaves an empty marker, or the job would go on spending as soon as there was room."""
    now = store.now()
    with suppress(sqlite3.OperationalError), store.transaction():
        if (batch := get(store, tenant, batch_id)).ending is None:
            return _update(store, batch, **_cancelling(now))
    with store.transaction():
        if (batch := get(store, tenant, batch_id)).ending is None:
            (marker := _marker_of(store, batch)).touch()
            os.utime(marker, (now, now))
            sync(store.files)
            return replace(batch, **_cancelling(now))
    if batch.ending != "cancelled":
        raise BatchError("batch_not_cancellable", f"The batch is {batch.status}, so it is too late to cancel it.", 409)
    return batch


def claim(store: BatchStore) -> list[BatchJob]:
    """This gateway's unfinished jobs, oldest first. It takes over those of gateways that are gone."""
    with store.transaction() as db:
        db.execute(_ADOPT, (store.name, json.dumps(store.living_gateways())))
        rows = db.execute("SELECT * FROM batches WHERE ended_at IS NULL AND gateway = ? ORDER BY id", (store.name,))
        return [_read(store, row) for row in rows]


def forget_lines(store: BatchStore, batch: BatchJob) -> None:
    """Lets a validation that was cut short start again from the top."""
    with store.transaction() as db:
        db.execute("DELETE FROM lines WHERE batch = ?", (batch.id,))
        _update(store, batch, bytes=0)


def add_lines(store: BatchStore, owner: StorageOwner, batch: BatchJob, lines: CheckedLines) -> None:
    """A bad line has its result at once. Raises BatchError if the tenant has no room for them."""
    size = 0
    with store.transaction() as db:
        for line, problem in lines:
            if problem is None and (first := db.execute(_FIRST_USE, (batch.id, line.custom_id)).fetchone()[0]):
                message = f"Line {line.number} has the same `custom_id` as line {first}."
                problem = BatchProblem("duplicate_custom_id", message, "custom_id", line.number)
            result = _encode_problem(line.custom_id, problem) if problem else None
            db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, 0, ?)", (batch.id, *line, result))
            size += _LINE_BYTES + 2 * len(json.dumps(line.custom_id)) + len(result or b"")
        check_bytes(store, owner, size)
        db.execute("UPDATE batches SET bytes = bytes + ? WHERE id = ?", (size, batch.id))


def begin(store: BatchStore, batch: BatchJob) -> BatchJob:
    """Ends the validation, once every line has been added."""
    with store.transaction() as db:
        if (batch := get(store, batch.tenant, batch.id)).ending is not None:
            return batch
        total, bad = db.execute("SELECT count(*), count(result) FROM lines WHERE batch = ?", (batch.id,)).fetchone()
        query = "SELECT result FROM lines WHERE batch = ? AND result IS NOT NULL ORDER BY number LIMIT ?"
        errors = [json.loads(result)["error"] for (result,) in db.execute(query, (batch.id, MAX_LISTED_ERRORS))]
        batch = _update(store, batch, total=total, failed=bad, errors=json.dumps(errors))
        if bad == total:
            return _update(store, batch, status="finalizing", ending="failed", finalizing_at=store.now())
        return _update(store, batch, status="in_progress", in_progress_at=store.now())


def unanswered(store: BatchStore, batch: BatchJob, after: int) -> list[InputLine]:
    query = """
        SELECT number, start, length, custom_id FROM lines WHERE batch = ? AND number > ? AND result IS NULL
        ORDER BY number LIMIT ?
    """
    return [InputLine(*row) for row in store.db.execute(query, (batch.id, after, _PAGE_LINES))]


def save_responses(
    store: BatchStore, batch: BatchJob, lines: Sequence[InputLine], responses: Sequence[LineResponse]
) -> None:
    """Safe to repeat. The counts change in the same transaction, so they always agree with the rows."""
    added: Counter[str] = Counter()
    with store.transaction() as db:
        batch = get(store, batch.tenant, batch.id)
        model = batch.model
        for line, response in zip(lines, responses, strict=True):
            result, succeeded = _encode_response(line, response), response.status == 200
            if not db.execute(_SAVE, (succeeded, result, batch.id, line.number)).rowcount:
                continue
            added.update({"bytes": len(result), "completed" if succeeded else "failed": 1})
            if usage := response.usage:
                model = model or response.model
                added["input_tokens"] += usage.prompt_tokens
                added["cached_tokens"] += usage.cached_tokens
                added["output_tokens"] += usage.completion_tokens
        _update(store, batch, model=model, **{name: getattr(batch, name) + more for name, more in added.items()})


def write_page(store: BatchStore, batch: BatchJob, output: Path, error: Path, after: int) -> int | None:
    """Appends the next few results, in the input's order. Returns the last line's number, or None at the end."""
    query = "SELECT number, custom_id, succeeded, result FROM lines WHERE batch = ? AND number > ? ORDER BY number"
    size = 0
    with output.open("ab") as successes, error.open("ab") as failures:
        if not batch.total:  # it ended before its file had been checked
            return None
        with closing(store.db.execute(query, (batch.id, after))) as rows:
            for number, custom_id, succeeded, result in rows:
                if result is None:
                    result = _encode_problem(custom_id, BatchProblem(*_NEVER_RAN[str(batch.ending)], None, number))
                size += (successes if succeeded else failures).write(result)
                if size >= _PAGE_BYTES:
                    return int(number)
    return None


def conclude(store: BatchStore, batch: BatchJob, ending: Ending, problem: BatchProblem | None = None) -> BatchJob:
    """Decides how a job ends, unless a cancel came first."""
    with store.transaction():
        batch = get(store, batch.tenant, batch.id)
        if batch.ending is not None:
            return batch
        if ending == "expired" and 0 < batch.total == batch.completed + batch.failed:
            ending = "completed"
        errors = json.dumps([problem._asdict(), *json.loads(batch.errors)]) if problem else batch.errors
        return _update(store, batch, status="finalizing", ending=ending, finalizing_at=store.now(), errors=errors)


def finish(store: BatchStore, batch: BatchJob, output: Path, error: Path) -> None:
    """One transaction swaps the lines for the result files, so a crash never leaves both or neither."""
    with store.transaction() as db:
        ids = {}
        for kind, temp in (("output", output), ("error", error)):
            if temp.stat().st_size:
                name = f"{batch.id}_{kind}.jsonl"
                file = files.add(store, batch.tenant, temp, name, "batch_output", batch.keep_output_s)
                ids[f"{kind}_file_id"] = file.id
        db.execute("DELETE FROM lines WHERE batch = ?", (batch.id,))
        failed = batch.total - batch.completed
        _update(store, batch, ending=batch.ending, cancelling_at=batch.cancelling_at)  # a marker's, if it has one
        _update(store, batch, status=batch.ending, ended_at=store.now(), gateway=None, bytes=0, failed=failed, **ids)
    _marker_of(store, batch).unlink(missing_ok=True)


def remove_old(store: BatchStore) -> None:
    with store.transaction() as db:
        db.execute("DELETE FROM batches WHERE ended_at <= ?", (store.now() - KEEP_S,))


def _update(store: BatchStore, batch: BatchJob, **changes: object) -> BatchJob:
    """Call it in a transaction."""
    query = f"UPDATE batches SET {', '.join(f'{name} = ?' for name in changes)} WHERE id = ? RETURNING *"
    [row] = store.db.execute(query, (*changes.values(), batch.id)).fetchall()
    return _read(store, row)


def _read(store: BatchStore, row: tuple[Any, ...]) -> BatchJob:
    if (batch := BatchJob(*row)).ending is None:
        with suppress(FileNotFoundError):
            return replace(batch, **_cancelling(int(_marker_of(store, batch).stat().st_mtime)))
    return batch


def _cancelling(at: int) -> dict[str, Any]:
    return {"status": "cancelling", "ending": "cancelled", "cancelling_at": at}


def _marker_of(store: BatchStore, batch: BatchJob) -> Path:
    return store.files / f"{batch.id}.cancelled"


def _encode_response(line: InputLine, response: LineResponse) -> bytes:
    """A line of a result file. The body is spliced in as it is, without being parsed."""
    envelope: dict[str, object] = {"status_code": response.status, "request_id": response.request_id}
    if response.ignored_fields:
        envelope["ignored_fields"] = response.ignored_fields
    head = _encode_result(line.number, line.custom_id, error=None, response=envelope)
    return b'%s, "body": %s}}\n' % (head.removesuffix(b"}}"), response.body)


def _encode_problem(custom_id: str | None, problem: BatchProblem) -> bytes:
    return _encode_result(problem.line, custom_id, response=None, error=problem._asdict()) + b"\n"


def _encode_result(number: int | None, custom_id: str | None, **outcome: object) -> bytes:
    return json.dumps({"id": new_id("batch_req_"), "custom_id": custom_id, "line": number, **outcome}).encode()
