"""The scheduler, KV cache manager and block pool of an engine with KV tiers, as subclasses of the plain ones."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import takewhile
from math import inf
from typing import Any, NamedTuple

from kvgate.costs.step import StepCosts
from kvgate.costs.tiers import TierCosts
from kvgate.engine.scheduling.block_pool import BlockLeakError, BlockPool
from kvgate.engine.scheduling.builder import Proposer
from kvgate.engine.scheduling.kv_cache import KVCacheManager
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, Plan, blocks_for, work_of
from kvgate.engine.scheduling.report import Load, TierChanges, TierEvent, TierMove
from kvgate.engine.scheduling.scheduler import Scheduler
from kvgate.engine.scheduling.sequence import SequenceState
from kvgate.engine.scheduling.tiers.host import HostTier
from kvgate.engine.scheduling.tiers.interface import Tiers
from kvgate.engine.scheduling.tiers.kv_transfer import KVTransferManager


class OffloadingBlockPool(BlockPool):
    """A device pool that offloads evicted blocks to the host tier, and offers new ones to the shared tier."""

    def __init__(self, total: int, host: HostTier, transfers: KVTransferManager | None) -> None:
        super().__init__(total)
        self._host = host
        self._transfers = transfers

    def take(self, background: bool) -> int:
        if not self._free and self._host.pool.available:
            self._make_evictable()
            block, key = next(iter(self._cached.items()))
            self._host.release(self._host.hold((block,), (key,)))
        return super().take(background)

    def publish(self, blocks: Sequence[int], keys: Sequence[bytes]) -> None:
        if self._transfers:
            new = [index for index, key in enumerate(keys) if key not in self._block_by_key]
            self._transfers.offer([blocks[index] for index in new], [keys[index] for index in new])
            self._transfers.renewer.note_use(key for key in keys if key in self._block_by_key)
        super().publish(blocks, keys)

    def unpublish(self, blocks: Iterable[int]) -> None:
        blocks = list(blocks)
        if keys := [key for block in blocks if (key := self._key_by_block[block])]:
            self._host.forget(keys)
            if self._transfers:
                self._transfers.withdraw(keys)
        super().unpublish(blocks)


class Swap(NamedTuple):
    """The KV of a preempted sequence, held in the host tier."""

    first: int  # the blocks before it stayed on the device, for other sequences
    slots: list[int]
    tokens: int


class TieredKVCacheManager(KVCacheManager):
    """A KV cache manager that restores a starting sequence from the tiers, and swaps out a preempted one."""

    now_s: float  # this and the costs are those of the plan being made
    costs: StepCosts

    def __init__(
        self,
        pool: BlockPool,
        capacity: Capacity,
        on_preempt: Callable[[SequenceState], None],
        tiers: Tiers,
        host: HostTier,
        transfers: KVTransferManager | None,
    ) -> None:
        super().__init__(pool, capacity, on_preempt)
        self.swaps: dict[int, Swap] = {}  # by job
        self._tiers = tiers
        self._host = host
        self._transfers = transfers

    def prefix_is_coming(self, sequence: SequenceState, keys_in_flight: Iterable[Container[bytes]]) -> bool:
        if super().prefix_is_coming(sequence, keys_in_flight):
            return True
        transfers = self._transfers
        if not transfers or sequence.preemptions or transfers.has_answered(sequence.id) or self.prefix_leader(sequence):
            return False
        keys = sequence.reusable_keys()
        return transfers.keeps_waiting(sequence.id, keys, len(self._pool.lookup(keys)), self.now_s, self.costs)

    def awaits_copy(self, sequence: SequenceState) -> bool:
        if super().awaits_copy(sequence):
            return True
        if self._host.copies.is_restoring(sequence.blocks):
            if self.plan:
                return True
            self._host.copies.finish(blocks=sequence.blocks)  # the plan is empty, so waiting delays nobody
        return False

    def release(self, sequence: SequenceState) -> None:
        super().release(sequence)
        if swap := self.swaps.pop(sequence.id, None):
            self._host.release(swap.slots)
        if self._transfers:
            self._transfers.leave(sequence.id)

    def _allocate(self, sequence: SequenceState) -> None:
        keys = sequence.reusable_keys()
        first = len(self._pool.lookup(keys))
        borrowed = self._host.borrow(keys[first:])  # now, or the blocks that it evicts could take their slots
        super()._allocate(sequence)
        slots, reached = borrowed, first + len(borrowed)
        tokens = reached * BLOCK_TOKENS
        swap = self.swaps.pop(sequence.id, None)
        if swap and swap.first <= reached and swap.tokens > tokens:
            slots, tokens = borrowed + swap.slots[reached - swap.first :], swap.tokens
        if self._transfers:
            self._transfers.renewer.note_use(keys[:reached])
        if slots:
            self._host.copies.restore(slots, sequence.blocks[first : first + len(slots)])
            sequence.planned = sequence.computed = tokens
            sequence.published_blocks = full = min(tokens // BLOCK_TOKENS, len(sequence.keys()))
            # The base method, since blocks that came from a tier need not be sent to one.
            BlockPool.publish(self._pool, sequence.blocks[first:full], sequence.keys()[first:full])
            if not sequence.preemptions:
                sequence.cached_tokens = tokens
        self._host.release(borrowed)
        if swap:
            self._host.release(swap.slots)

    def _preempt(self, sequence: SequenceState) -> None:
        blocks, tokens = sequence.blocks[: blocks_for(sequence.computed)], sequence.computed
        first = len(list(takewhile(lambda block: not self._pool.count_with(1, (block,)), blocks)))
        super()._preempt(sequence)
        own, start = blocks[first:], first * BLOCK_TOKENS
        fits = 0 < len(own) <= self._host.pool.available
        if fits and self._tiers.memory.round_trip_s(len(own)) < self.costs.of_prefill(start, tokens - start):
            keys = sequence.keys()[first : tokens // BLOCK_TOKENS] if self._tiers.keeps_prefixes else []
            self.swaps[sequence.id] = Swap(first, self._host.hold(own, keys), tokens)


class TieredScheduler(Scheduler):
    """A scheduler that also issues each step's copies and transfers, as it makes the plan."""

    _kv_cache: TieredKVCacheManager

    def __init__(self, capacity: Capacity, tiers: Tiers) -> None:
        super().__init__(capacity)
        self._events: Counter[TierEvent] = Counter()
        self._memory = tiers.memory
        self._host = host = HostTier(tiers.memory, self._events)
        self._transfers = transfers = KVTransferManager(tiers.store, host, self._events) if tiers.store else None
        total = capacity.total_blocks
        self.pool = OffloadingBlockPool(total, host, transfers) if tiers.keeps_prefixes else BlockPool(total)
        self._kv_cache = TieredKVCacheManager(self.pool, capacity, self._requeue, tiers, host, transfers)

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._host.copies) or (self._transfers is not None and self._transfers.busy)

    @property
    def awaited(self) -> list[Future[Any]]:
        return super().awaited + (self._transfers.futures if self._transfers else [])

    def plan(self, now_s: float, costs: StepCosts, proposer: Proposer | None = None) -> Plan:
        self._kv_cache.now_s, self._kv_cache.costs = now_s, costs
        restored = self._events[TierMove.RESTORED]
        self._memory.join()
        if self._transfers:
            self._transfers.collect()
            self._send_again(self._transfers, self._transfers.renewer.collect(now_s))
        plan = super().plan(now_s, costs, proposer)
        self._host.copies.finish(blocks=_written_by(plan))
        self._host.copies.advance(lambda: costs.of_step(work_of(plan)) if plan else inf)
        if self._transfers:
            self._transfers.flush()
        self.has_restored = self._events[TierMove.RESTORED] > restored
        return plan

    def load(self) -> Load:
        load, swapped, pool = super().load(), len(self._kv_cache.swaps), self._host.pool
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

    def take_tier_changes(self) -> TierChanges:
        memory, transfers, on_host = self._memory, self._transfers, self._host.pool.take_changes()
        round_trip_s = memory.round_trip_s(memory.slots) / memory.slots
        if transfers is None:
            return TierChanges(TierCosts(round_trip_s), on_host, {}, None)
        costs = TierCosts(round_trip_s, transfers.fetch_costs)
        return TierChanges(costs, on_host, transfers.take_changes(), transfers.lifetime_s, transfers.is_down)

    def audit(self) -> None:
        super().audit()
        swaps = self._kv_cache.swaps
        held = [swaps[job_id].slots for job_id in self._sequences if job_id in swaps]
        try:
            self._host.pool.audit([*held, *(self._transfers.held_slots() if self._transfers else ())])
        except BlockLeakError as error:
            raise BlockLeakError(f"in the host tier, {error}") from None

    def _send_again(self, transfers: KVTransferManager, keys: Sequence[bytes]) -> None:
        """Resend blocks that the store has lost. One that has since left the pool waits for its next use."""
        if blocks := {key: block for key in keys for block in self.pool.lookup((key,))}:
            transfers.offer(list(blocks.values()), list(blocks))


def _written_by(plan: Plan) -> Iterator[int]:
    for chunk in plan:
        end = chunk.start + len(chunk.tokens) + len(chunk.draft_tokens)
        yield from chunk.blocks[chunk.start // BLOCK_TOKENS : blocks_for(end)]
