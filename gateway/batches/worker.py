"""The worker of one batch job: it validates the file, runs the lines and writes the results.

`runner` explains why each stage can begin again after a crash, and when a line is charged.
"""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass, field
from pathlib import Path

from kvgate.gateway.batches.concurrency import ConcurrencyLimiter, JobShare
from kvgate.gateway.batches.input_file import BatchProblem, FileCursor, InputLine, check_page, read_body
from kvgate.gateway.batches.lane import LineAttempt, LineExecutor
from kvgate.gateway.batches.objects import BatchError, BatchJob, LineResponse, StorageError
from kvgate.gateway.batches.storage import files, jobs
from kvgate.gateway.batches.storage.limits import StorageOwner
from kvgate.gateway.batches.storage.store import AsyncBatchStore, sync
from kvgate.gateway.config.policy import Policy
from kvgate.gateway.quotas.store import QuotaStore
from kvgate.gateway.requests.lifecycle import Bill
from kvgate.gateway.service import Gateway
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.request import Caller

log = logging.getLogger(__name__)

MAX_BLANK_LINES = 200_000
MAX_LINE_FAILURES = 5
_LONGEST_BACKOFF = 30  # in ticks, for a line that no backend started
_LONGEST_BACKOFF_AFTER_FAILURE = 600  # it may be what brings the backend down


@dataclass(slots=True)
class JobWorker:
    """The worker of one unfinished job. The runner updates its fields on every tick, and then sets `changed`."""

    gateway: Gateway
    store: AsyncBatchStore
    lane: LineExecutor
    limiter: ConcurrencyLimiter
    batch: BatchJob  # as the last tick found it
    key: str | None = None  # the name of the API key that created it
    is_over: bool = False  # cancelled or expired
    has_turn: bool = False  # it is among its tenant's oldest few jobs
    storage_limit: str | None = None  # the storage limit that its results have reached
    fault: str | None = None  # an error's code, while the disk or the worker itself fails
    throttled_lines: set[int] = field(default_factory=set)  # unanswered, and refused by a busy backend
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def tick_s(self) -> float:
        return self.gateway.limits.batch_tick_s

    @property
    def held_by(self) -> str | None:
        """The reason that the job starts no lines, for /kvgate/status."""
        if self.caller is None:
            return Reason.UNKNOWN_TENANT
        busy = Reason.BACKEND_BUSY if self.throttled_lines else None
        return self.fault or self.storage_limit or (busy if self.has_turn else "earlier_jobs")

    @property
    def caller(self) -> Caller | None:
        """The tenant on the terms now in force, or None if the contract no longer knows it.

        A job outlives the key or the token that created it.
        """
        policy, tenant = self.gateway.policy, self.batch.tenant
        if listed := policy.contract.tenants.get(tenant):
            return Caller(tenant, listed.terms, self.key)
        try:
            return policy.identity.identify(api_key=None, tenant_id=tenant, plan=self.batch.plan)
        except RefusedError:
            return None

    @property
    def may_start_lines(self) -> bool:
        return self.gateway.loading_over.is_set() and not self.gateway.draining and self.caller is not None

    def require_caller(self) -> Caller:
        if (caller := self.caller) is None:
            raise RefusedError(Reason.UNKNOWN_TENANT, "The batch's tenant has left the contract.", rule="tenants")
        return caller

    async def run(self) -> None:
        """Takes the job from whatever stage is stored to its end. While the disk fails, it keeps trying."""
        while True:
            try:
                await self._advance()
                return
            except StorageError as error:
                if self.gateway.draining:
                    return
                self.fault = error.code
                await asyncio.sleep(self.tick_s)
                self.fault = None

    async def _advance(self) -> None:
        store = self.store
        batch = await store.call(jobs.get, self.batch.tenant, self.batch.id)
        self.key = await store.call(jobs.key_of, batch)
        path = await store.call(files.path_of, batch.input_file_id)
        try:
            if batch.ending is None and not await store.offload(path.exists):
                raise BatchError("input_file_lost", "The input file is gone from the gateway's disk. Upload it again.")
            while batch.ending is None and not (self.has_turn or self.is_over):
                self.changed.clear()
                await self.changed.wait()
            if batch.status == "validating":
                batch = await self._validate(batch, path)
            if batch.status == "in_progress":
                with self.limiter.join(batch.tenant) as share:
                    await _LineFeeder(self, path, share).run()
            batch = await store.call(jobs.conclude, batch, "expired" if self.is_over else "completed")
        except StorageError:
            raise
        except BatchError as error:
            batch = await store.call(jobs.conclude, batch, "failed", BatchProblem(error.code, str(error)))
        if batch.ended_at is None:
            await self._write_results(batch)
            log.info("batch %s is %s: %d of %d lines succeeded", batch.id, batch.ending, batch.completed, batch.total)

    async def _validate(self, batch: BatchJob, path: Path) -> BatchJob:
        """Reads the input file into one row for each line. Raises BatchError."""
        store, limits = self.store, self.gateway.limits
        await store.call(jobs.forget_lines, batch)
        cursor: FileCursor | None = FileCursor()
        count = 0
        while cursor is not None:
            if self.is_over:
                return batch
            lines, cursor = await store.offload(check_page, path, cursor, batch.endpoint, limits.body_bytes)
            if (count := count + len(lines)) > limits.batch_lines:
                raise BatchError("too_many_lines", f"The file has over {limits.batch_lines} requests. Split it.")
            if cursor is not None and cursor.lines_before - count > MAX_BLANK_LINES:
                raise BatchError("too_many_lines", f"The file has over {MAX_BLANK_LINES} blank lines. Remove them.")
            if lines:
                await store.call(jobs.add_lines, owner_of(self.gateway.policy, batch.tenant), batch, lines)
        if not count:
            raise BatchError("empty_file", "The file has no requests. Write one JSON object on each line.")
        return await store.call(jobs.begin, batch)

    async def _write_results(self, batch: BatchJob) -> None:
        store = self.store
        async with store.temp_file() as output, store.temp_file() as error:
            after: int | None = 0
            while after is not None:
                after = await store.call(jobs.write_page, batch, output, error, after)
            for temp in (output, error):
                await store.offload(sync, temp)
            await store.call(jobs.finish, batch, output, error)


class _DeferredCharge:
    """An attempt's lease and log line, kept back until it is known whether this attempt is the one that counts."""

    def __init__(self, store: QuotaStore) -> None:
        self._store = store
        self._bill: Bill | None = None

    def defer(self, bill: Bill) -> None:
        self._bill = bill

    async def commit(self, *, refunds: bool = False) -> None:
        bill, self._bill = self._bill, None
        if bill is not None:
            await bill.close(self._store.settle, refunds=refunds)

    async def refund(self) -> None:
        await self.commit(refunds=True)


class _LineFeeder:
    """A loop that keeps a job's share of lines in flight, retries them, and saves their responses."""

    def __init__(self, worker: JobWorker, path: Path, share: JobShare) -> None:
        self._worker = worker
        self._path = path
        self._share = share
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._unsaved: list[tuple[InputLine, LineResponse, _DeferredCharge]] = []

    async def run(self) -> None:
        """Runs until every line has a result, or the job is over. A line cut short has none, so it can run later."""
        try:
            await self._feed()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            try:
                await self._save()
            finally:
                await asyncio.gather(*[charge.refund() for *_, charge in self._unsaved])

    async def _feed(self) -> None:
        worker, share = self._worker, self._share
        backlog: deque[InputLine] = deque()
        last, all_read = 0, False
        while not worker.is_over and self._failure is None and (self._tasks or not all_read):
            worker.changed.clear()
            if not backlog and not all_read:
                backlog.extend(await worker.store.call(jobs.unanswered, worker.batch, last))
                last, all_read = (backlog[-1].number, False) if backlog else (last, True)
                continue
            share.wants_more = bool(backlog) and worker.may_start_lines and not (worker.storage_limit or worker.fault)
            if share.wants_more:
                share.weight = worker.require_caller().terms.weight
                while backlog and len(self._unsaved) <= worker.limiter.limit and worker.limiter.has_room(share):
                    self._start(backlog.popleft())
            if backlog or all_read:
                await worker.changed.wait()
        if self._failure is not None:
            raise self._failure

    def _spawn(self, coroutine: Coroutine[None, None, None]) -> None:
        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                self._failure = task.exception() or self._failure
            self._worker.changed.set()

        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(on_done)

    def _start(self, line: InputLine) -> None:
        self._share.lines += 1
        self._share.bytes += line.length
        self._share.pending[line.number] = self._worker.gateway.clock()
        self._spawn(self._run_line(line))

    async def _run_line(self, line: InputLine) -> None:
        charge = _DeferredCharge(self._worker.gateway.quotas)
        try:
            response = await self._retry_until_final(line, charge)
        except BaseException:
            await (charge.commit() if self._worker.is_over else charge.refund())
            raise
        finally:
            self._worker.throttled_lines.discard(line.number)
        self._share.lines -= 1
        self._share.bytes -= line.length
        del self._share.pending[line.number]
        self._unsaved.append((line, response, charge))
        if len(self._unsaved) == 1:
            self._spawn(self._keep_saving())

    async def _retry_until_final(self, line: InputLine, charge: _DeferredCharge) -> LineResponse:
        worker, gateway = self._worker, self._worker.gateway
        body = await worker.store.offload(read_body, self._path, line, worker.batch.traffic_class)
        failures, backoff = 0, 1
        while True:
            least_s = 0.0
            if worker.may_start_lines:
                attempt = await self._attempt(line, body, charge)
                if not attempt.may_succeed_later:
                    return attempt.response
                if attempt.was_withdrawn:
                    del attempt
                    await charge.refund()
                    continue  # at once, since it waits in the lane until there is room
                if attempt.was_throttled:
                    worker.throttled_lines.add(line.number)
                if (backend := attempt.record.backend) is not None and not gateway.draining:
                    # An outage counts as one failure, since a replica that fails everything gets no more lines.
                    failures += not attempt.was_throttled
                    if failures == MAX_LINE_FAILURES:
                        return attempt.response
                    replicas = gateway.dispatcher.states()[backend].replicas.values()
                    is_engine = backend in gateway.fleet.engines
                    if is_engine and failures > 1 and not all(replica.up for replica in replicas):
                        least_s = 2 * gateway.limits.restart_stable_s  # or it could use up the engine's restarts
                backoff = min(2 * backoff, _LONGEST_BACKOFF_AFTER_FAILURE if backend else _LONGEST_BACKOFF)
                del attempt  # its record would hold the prompt's tokens through the wait
                await charge.refund()
            await asyncio.sleep(max(least_s, worker.tick_s * backoff / 2) * random.uniform(0.75, 1.25))

    async def _attempt(self, line: InputLine, body: bytes, charge: _DeferredCharge) -> LineAttempt:
        worker, pending = self._worker, self._share.pending

        def on_admitted() -> None:
            del pending[line.number]
            worker.changed.set()

        attempt = await worker.lane.run(worker.require_caller, worker.batch.endpoint, body, on_admitted, charge.defer)
        pending.setdefault(line.number, worker.gateway.clock())
        return attempt

    async def _keep_saving(self) -> None:
        """Responses that arrive during one write share the next. While the disk fails, they stay in memory."""
        while self._unsaved:
            try:
                await self._save()
            except StorageError as error:
                self._worker.fault = error.code
                await asyncio.sleep(self._worker.tick_s)
            else:
                self._worker.fault = None
                self._worker.changed.set()

    async def _save(self) -> None:
        if self._unsaved:
            lines, responses, charges = zip(*self._unsaved, strict=True)
            await self._worker.store.call(jobs.save_responses, self._worker.batch, lines, responses)
            await asyncio.gather(*[charge.commit() for charge in charges])
            del self._unsaved[: len(lines)]


def owner_of(policy: Policy, tenant: str) -> StorageOwner:
    return StorageOwner(tenant, tenant in policy.contract.tenants)
