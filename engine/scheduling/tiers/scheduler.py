"""The scheduler of an engine with tiers. It makes copies while it makes a plan."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from math import inf
from typing import Any

from kvgate.costs.step import StepCosts
from kvgate.engine.calibration import work_of
from kvgate.engine.scheduling.openings import Guesser
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, Plan, blocks_for
from kvgate.engine.scheduling.pool import BlockLeakError, BlockPool
from kvgate.engine.scheduling.report import Load, TierEvent, TierMove
from kvgate.engine.scheduling.scheduler import Scheduler
from kvgate.engine.scheduling.tiers.exchange import Exchange
from kvgate.engine.scheduling.tiers.host import HostTier
from kvgate.engine.scheduling.tiers.pool import SpillingPool
from kvgate.engine.scheduling.tiers.residents import TieredResidents
from kvgate.engine.scheduling.tiers.seam import Tiers


class TieredScheduler(Scheduler):
    _residents: TieredResidents

    def __init__(self, capacity: Capacity, tiers: Tiers) -> None:
        super().__init__(capacity)
        self._events: Counter[TierEvent] = Counter()
        self._memory = tiers.memory
        self._host = host = HostTier(tiers.memory, self._events)
        self._exchange = exchange = Exchange(tiers.store, host, self._events) if tiers.store else None
        total = capacity.total_blocks
        self.pool = SpillingPool(total, host, exchange) if tiers.keeps_prefixes else BlockPool(total)
        self._residents = TieredResidents(self.pool, capacity, self._requeue, tiers, host, exchange)

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._host.copies) or (self._exchange is not None and self._exchange.busy)

    @property
    def awaited(self) -> list[Future[Any]]:
        return super().awaited + (self._exchange.futures if self._exchange else [])

    def plan(self, now_s: float, costs: StepCosts, guesser: Guesser | None = None) -> Plan:
        self._residents.now_s, self._residents.costs = now_s, costs
        restored = self._events[TierMove.RESTORED]
        self._memory.join()
        if self._exchange:
            self._exchange.collect()
            self._send_again(self._exchange, self._exchange.renewals.collect(now_s))
        plan = super().plan(now_s, costs, guesser)
        self._host.copies.finish(blocks=_written_by(plan))
        self._host.copies.advance(lambda: costs.of_step(work_of(plan)) if plan else inf)
        self._host.pool.take_changes()  # nobody mirrors this pool
        if self._exchange:
            self._exchange.flush()
        self.has_restored = self._events[TierMove.RESTORED] > restored
        return plan

    def load(self) -> Load:
        load, swapped, pool = super().load(), len(self._residents.swaps), self._host.pool
        return replace(
            load,
            prefill=load.prefill - swapped,
            swapped=swapped,
            host_blocks=pool.total,
            host_held_blocks=pool.held,
            host_cached_blocks=pool.cached,
        )

    def take_tier_events(self) -> Mapping[TierEvent, int]:
        events = dict(+self._events)
        self._events.clear()
        return events

    def audit(self) -> None:
        super().audit()
        swaps = self._residents.swaps
        held = [swaps[job_id].slots for job_id in self._sequences if job_id in swaps]
        try:
            self._host.pool.audit([*held, *(self._exchange.held_slots() if self._exchange else ())])
        except BlockLeakError as error:
            raise BlockLeakError(f"in the host tier, {error}") from None

    def _send_again(self, exchange: Exchange, keys: Sequence[bytes]) -> None:
        """One that has left the pool since its use waits for its next."""
        if blocks := {key: block for key in keys for block in self.pool.lookup((key,))}:
            exchange.offer(list(blocks.values()), list(blocks))


def _written_by(plan: Plan) -> Iterator[int]:
    for chunk in plan:
        end = chunk.start + len(chunk.tokens) + len(chunk.guesses)
        yield from chunk.blocks[chunk.start // BLOCK_TOKENS : blocks_for(end)]
