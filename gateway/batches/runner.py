"""The runner of batch jobs: it claims unfinished jobs, keeps a worker on each, and sweeps out what has expired.

What survives a crash. All of a job's state is on disk, and a worker only moves it forward in transactions, so any
gateway that shares the folder can take over the jobs of one that has died. A job goes through three stages:

1. Validating. Each line of the input file gets a row. A validation that was cut short starts again from the top.
2. In progress. Lines go through the batch lane, and each response is saved in its line's row, together with the job's
   counts. A row takes only its first response. After a crash, the lines that have none run again.
3. Finalizing. The rows are copied to temporary files, and one transaction swaps the rows for the result files.

Why a line is charged once. A line may run several times: it is retried after a refusal or a failure, and after a
crash. So an attempt is not logged or settled when it ends. It is refunded if the line is to run again,
and charged only after the response has been saved. A saved line never runs again, so it cannot be charged twice. A
crash just after the save may lose the charge, which favours the tenant. When a job is cancelled or expires, the lines
in flight will never run again, so they are charged at once for the work done.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from math import inf
from typing import Any

from kvgate.engine.tracebacks import trace_of
from kvgate.gateway.batches.concurrency import ConcurrencyLimiter
from kvgate.gateway.batches.lane import LineExecutor
from kvgate.gateway.batches.objects import BatchJob, StorageError
from kvgate.gateway.batches.storage import files, jobs
from kvgate.gateway.batches.storage.limits import StorageOwner, room_for_bytes, stored_bytes
from kvgate.gateway.batches.storage.store import AsyncBatchStore, BatchStore
from kvgate.gateway.batches.worker import JobWorker, owner_of
from kvgate.gateway.requests.api_format import ApiFormat
from kvgate.gateway.service import Gateway

log = logging.getLogger(__name__)

JOBS_AT_ONCE = 4  # for each tenant
MAX_LINES_IN_FLIGHT = 2048
SWEEP_EVERY_S = 60.0
_JOBS_SHOWN = 20
_TICKS_AFTER_A_FAULT = 60


class BatchRunner:
    """The supervisor of this gateway's batch jobs. `apis` are the formats that a job's lines may use."""

    def __init__(self, gateway: Gateway, apis: Mapping[str, ApiFormat]) -> None:
        self.apis = apis  # by endpoint
        contract = gateway.policy.contract
        self.store = AsyncBatchStore(contract.state_dir, contract.service, gateway.limits, self.now)
        self._gateway = gateway
        self._limiter = ConcurrencyLimiter(gateway.clock)
        self._running: dict[str, tuple[JobWorker, asyncio.Task[None]]] = {}
        self._stored_bytes = 0
        self._swept_at = -inf
        self._woken = asyncio.Event()

    def now(self) -> float:
        """Unix time, which moves on when the gateway's clock is moved."""
        return time.time() + (self._gateway.clock() - time.monotonic())

    def wake(self) -> None:
        """Starts the next tick at once, because a file or a job has changed."""
        self._woken.set()

    def status(self) -> dict[str, Any]:
        """The `batches` part of /kvgate/status."""
        shown = [worker for worker, _ in self._running.values()][:_JOBS_SHOWN]
        return {
            "unfinished": len(self._running),
            "stored_bytes": self._stored_bytes,
            "jobs": [
                {name: getattr(worker.batch, name) for name in ("id", "tenant", "status", "request_counts")}
                | {"held_by": worker.held_by}
                for worker in shown
            ],
        }

    async def run(self) -> None:
        try:
            while True:
                was_woken = self._woken.is_set()
                self._woken.clear()
                with suppress(StorageError):  # it has been logged, and must not stop the rest of the gateway
                    if not self._gateway.draining and await self.store.exists():
                        await self._tick(was_woken)
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._gateway.limits.batch_tick_s):
                        await self._woken.wait()
        finally:
            tasks = [task for _, task in self._running.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self.store.close()

    @cached_property
    def _lane(self) -> LineExecutor:
        return LineExecutor(self._gateway, self.apis)

    async def _tick(self, was_woken: bool) -> None:
        self._running = {name: entry for name, entry in self._running.items() if not entry[1].done()}
        is_sweep_due = self._gateway.clock() >= self._swept_at + SWEEP_EVERY_S
        if is_sweep_due:  # first, since on a full disk it may make the room that claiming a job takes
            self._swept_at = self._gateway.clock()
            for sweep in (files.remove_expired, files.remove_strays, jobs.remove_old):
                await self.store.call(sweep)
        batches = await self.store.call(jobs.claim)
        if batches or was_woken or is_sweep_due:
            owners = {owner_of(self._gateway.policy, batch.tenant) for batch in batches}
            self._stored_bytes, storage_limits = await self.store.call(_measure_storage, owners)
            self._update_workers(batches, storage_limits)

    def _update_workers(self, batches: list[BatchJob], storage_limits: dict[str, str]) -> None:
        states = self._gateway.dispatcher.states().values()
        # Twice what the backends can run, so that the next line is ready whenever one ends.
        sequences = sum(state.capacity.step_sequences * len(state.replicas) for state in states)
        self._limiter.limit = min(MAX_LINES_IN_FLIGHT, 2 * sequences)
        jobs_of_tenant: Counter[str] = Counter()
        for batch in batches:
            if batch.id not in self._running:
                worker = JobWorker(self._gateway, self.store, self._lane, self._limiter, batch)
                self._running[batch.id] = worker, asyncio.create_task(self._supervise(worker))
            worker, _ = self._running[batch.id]
            jobs_of_tenant[batch.tenant] += 1
            worker.batch, worker.storage_limit = batch, storage_limits.get(batch.tenant)
            worker.has_turn = jobs_of_tenant[batch.tenant] <= JOBS_AT_ONCE
            worker.is_over = worker.is_over or batch.ending is not None or self.now() >= batch.expires_at
            worker.changed.set()

    async def _supervise(self, worker: JobWorker) -> None:
        try:
            await worker.run()
            with suppress(StorageError):
                await self.store.call(files.remove_expired)  # its input may have been deleted meanwhile
        except Exception as error:
            log.error("batch %s met a fault, and will be taken up again\n%s", worker.batch.id, trace_of(error))
            worker.fault = "internal_error"
            await asyncio.sleep(_TICKS_AFTER_A_FAULT * worker.tick_s)
        self.wake()


def _measure_storage(store: BatchStore, owners: set[StorageOwner]) -> tuple[int, dict[str, str]]:
    """The bytes stored, and by tenant the limit that leaves no room for more results."""
    stored = stored_bytes(store)
    rooms = {owner.tenant: room_for_bytes(store, owner, stored) for owner in owners}
    return stored.total(), {tenant: room.error.code for tenant, room in rooms.items() if room.left <= 0}
