"""A job's life: check the file, run the lines, write the results. Each stage can begin again after a crash."""

import logging
from pathlib import Path

from kvgate.gateway.batches.errors import BatchError, StorageError
from kvgate.gateway.batches.flight import Flight
from kvgate.gateway.batches.lines import BadFileError, Place, check_page
from kvgate.gateway.batches.objects import Batch
from kvgate.gateway.batches.storage import files, jobs, results
from kvgate.gateway.batches.storage.folder import sync
from kvgate.gateway.batches.work import Work, holder_of

log = logging.getLogger(__name__)

MAX_BLANK_LINES = 200_000


async def carry_out(work: Work) -> None:
    while True:
        try:
            await _advance(work)
            return
        except StorageError as error:
            if work.gateway.draining:
                return
            await work.pause(error)


async def _advance(work: Work) -> None:
    folder = work.folder
    batch = await folder.call(jobs.get, work.batch.tenant, work.batch.id)
    path = await folder.call(files.path_of, batch.input_file_id)
    try:
        if batch.ending is None and not await folder.work(path.exists):
            raise BadFileError("input_file_lost", "The input file is gone from the gateway's disk. Upload it again.")
        while batch.ending is None and not (work.has_turn or work.is_over):
            work.changed.clear()
            await work.changed.wait()
        if batch.status == "validating":
            batch = await _validate(work, batch, path)
        if batch.status == "in_progress":
            with work.window.seat(batch.tenant) as seat:
                await Flight(work, path, seat).run()
        batch = await folder.call(jobs.conclude, batch, "expired" if work.is_over else "completed")
    except BadFileError as error:
        batch = await folder.call(jobs.conclude, batch, "failed", error.problem)
    if batch.ended_at is None:
        await _write_results(work, batch)
        log.info("batch %s is %s: %d of %d lines succeeded", batch.id, batch.ending, batch.completed, batch.total)


async def _validate(work: Work, batch: Batch, path: Path) -> Batch:
    """Raises BadFileError."""
    folder, limits = work.folder, work.gateway.limits
    await folder.call(results.forget_lines, batch)
    place: Place | None = Place()
    count = 0
    while place is not None:
        if work.is_over:
            return batch
        lines, place = await folder.work(check_page, path, place, batch.endpoint, limits.body_bytes)
        if (count := count + len(lines)) > limits.batch_lines:
            raise BadFileError("too_many_lines", f"The file has over {limits.batch_lines} requests. Split it.")
        if place is not None and place.lines_before - count > MAX_BLANK_LINES:
            raise BadFileError("too_many_lines", f"The file has over {MAX_BLANK_LINES} blank lines. Remove them.")
        if not lines:
            continue
        try:
            await folder.call(results.add_lines, holder_of(work.gateway.policy, batch.tenant), batch, lines)
        except StorageError:
            raise
        except BatchError as error:
            raise BadFileError(error.code, str(error)) from None
    if not count:
        raise BadFileError("empty_file", "The file has no requests. Write one JSON object on each line.")
    return await folder.call(results.begin, batch)


async def _write_results(work: Work, batch: Batch) -> None:
    folder = work.folder
    drafts = jobs.Drafts(await folder.call(files.new_draft), await folder.call(files.new_draft))
    try:
        after: int | None = 0
        while after is not None:
            after = await folder.call(results.write_page, batch, drafts, after)
        for draft in drafts:
            await folder.work(sync, draft)
        await folder.call(jobs.finish, batch, drafts)
    finally:
        for draft in drafts:
            await folder.call(files.drop_draft, draft)
