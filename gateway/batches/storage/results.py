"""An unfinished job's lines. Each has one row, and its result is written into that row at most once."""

import json
from collections import Counter
from collections.abc import Sequence

from kvgate.gateway.batches.objects import MAX_LISTED_ERRORS, Answer, Batch, Line, Problem, encode_problem
from kvgate.gateway.batches.storage import jobs
from kvgate.gateway.batches.storage.folder import Store
from kvgate.gateway.batches.storage.room import Holder, check_bytes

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


def forget_lines(store: Store, batch: Batch) -> None:
    """A check that was cut short starts again from the top."""
    with store.transaction() as db:
        db.execute("DELETE FROM lines WHERE batch = ?", (batch.id,))
        jobs.update(store, batch, bytes=0)


def add_lines(store: Store, holder: Holder, batch: Batch, lines: Sequence[tuple[Line, Problem | None]]) -> None:
    """A bad line has its result at once. Raises BatchError if the tenant has no room for them."""
    size = 0
    with store.transaction() as db:
        for line, problem in lines:
            if problem is None and (first := db.execute(_FIRST_USE, (batch.id, line.custom_id)).fetchone()[0]):
                message = f"Line {line.number} has the same `custom_id` as line {first}."
                problem = Problem("duplicate_custom_id", message, "custom_id", line.number)
            result = encode_problem(line.custom_id, problem) if problem else None
            db.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, 0, ?)", (batch.id, *line, result))
            size += _LINE_BYTES + 2 * len(json.dumps(line.custom_id)) + len(result or b"")
        check_bytes(store, holder, size)
        db.execute("UPDATE batches SET bytes = bytes + ? WHERE id = ?", (size, batch.id))


def begin(store: Store, batch: Batch) -> Batch:
    """Once every line has been added."""
    with store.transaction() as db:
        if (batch := jobs.get(store, batch.tenant, batch.id)).ending is not None:
            return batch
        total, bad = db.execute("SELECT count(*), count(result) FROM lines WHERE batch = ?", (batch.id,)).fetchone()
        query = "SELECT result FROM lines WHERE batch = ? AND result IS NOT NULL ORDER BY number LIMIT ?"
        errors = [json.loads(result)["error"] for (result,) in db.execute(query, (batch.id, MAX_LISTED_ERRORS))]
        batch = jobs.update(store, batch, total=total, failed=bad, errors=json.dumps(errors))
        if bad == total:
            return jobs.update(store, batch, status="finalizing", ending="failed", finalizing_at=store.now())
        return jobs.update(store, batch, status="in_progress", in_progress_at=store.now())


def unanswered(store: Store, batch: Batch, after: int) -> list[Line]:
    query = """
        SELECT number, start, length, custom_id FROM lines WHERE batch = ? AND number > ? AND result IS NULL
        ORDER BY number LIMIT ?
    """
    return [Line(*row) for row in store.db.execute(query, (batch.id, after, _PAGE_LINES))]


def save(store: Store, batch: Batch, answers: Sequence[Answer]) -> None:
    """Safe to repeat. The counts change in the same transaction, so they always agree with the rows."""
    added: Counter[str] = Counter()
    with store.transaction() as db:
        batch = jobs.get(store, batch.tenant, batch.id)
        model = batch.model
        for answer in answers:
            result, succeeded = answer.encode(), answer.status == 200
            if not db.execute(_SAVE, (succeeded, result, batch.id, answer.line.number)).rowcount:
                continue
            added.update({"bytes": len(result), "completed" if succeeded else "failed": 1})
            if succeeded:
                reply = json.loads(answer.body)
                model, usage = model or reply["model"], reply["usage"]
                added["input_tokens"] += usage["prompt_tokens"]
                added["cached_tokens"] += (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
                added["output_tokens"] += usage["completion_tokens"]
        jobs.update(store, batch, model=model, **{name: getattr(batch, name) + more for name, more in added.items()})


def write_page(store: Store, batch: Batch, drafts: jobs.Drafts, after: int) -> int | None:
    """Appends the next few results, in the input's order. Returns the last line's number, or None at the end."""
    query = "SELECT number, custom_id, succeeded, result FROM lines WHERE batch = ? AND number > ? ORDER BY number"
    size = 0
    with drafts.output.open("ab") as output, drafts.error.open("ab") as error:
        if not batch.total:  # it ended before its file had been checked
            return None
        rows = store.db.execute(query, (batch.id, after))
        try:
            for number, custom_id, succeeded, result in rows:
                result = result or encode_problem(custom_id, Problem(*_NEVER_RAN[str(batch.ending)], None, number))
                size += (output if succeeded else error).write(result)
                if size >= _PAGE_BYTES:
                    return int(number)
        finally:
            rows.close()
    return None
