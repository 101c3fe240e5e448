"""Starting a sequence from what the tiers hold, and swapping one out when it is preempted."""

from collections.abc import Callable, Container, Iterable
from itertools import takewhile
from typing import NamedTuple

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, blocks_for
from kvgate.engine.scheduling.pool import BlockPool
from kvgate.engine.scheduling.residents import Residents
from kvgate.engine.scheduling.sequence import SequenceState
from kvgate.engine.scheduling.tiers.exchange import Exchange
from kvgate.engine.scheduling.tiers.host import HostTier
from kvgate.engine.scheduling.tiers.seam import Tiers


class Swap(NamedTuple):
    first: int  # the blocks before it stayed on the device, for other sequences
    slots: list[int]
    tokens: int


class TieredResidents(Residents):
    now_s: float  # this and the costs are those of the plan being made
    costs: StepCosts

    def __init__(
        self,
        pool: BlockPool,
        capacity: Capacity,
        on_preempt: Callable[[SequenceState], None],
        tiers: Tiers,
        host: HostTier,
        exchange: Exchange | None,
    ) -> None:
        super().__init__(pool, capacity, on_preempt)
        self.swaps: dict[int, Swap] = {}  # by job
        self._tiers = tiers
        self._host = host
        self._exchange = exchange

    def prefix_is_coming(self, sequence: SequenceState, keys_in_flight: Iterable[Container[bytes]]) -> bool:
        if super().prefix_is_coming(sequence, keys_in_flight):
            return True
        exchange = self._exchange
        if not exchange or sequence.preemptions or exchange.has_answered(sequence.id) or self.leader_of(sequence):
            return False
        keys = sequence.reusable_keys()
        return exchange.keeps_waiting(sequence.id, keys, len(self._pool.lookup(keys)), self.now_s, self.costs)

    def awaits_copy(self, sequence: SequenceState) -> bool:
        if super().awaits_copy(sequence):
            return True
        if self._host.copies.is_restoring(sequence.blocks):
            if self.plan:
                return True
            self._host.copies.finish(blocks=sequence.blocks)  # nothing that goes before it is there to be held up
        return False

    def release(self, sequence: SequenceState) -> None:
        super().release(sequence)
        if swap := self.swaps.pop(sequence.id, None):
            self._host.release(swap.slots)
        if self._exchange:
            self._exchange.leave(sequence.id)

    def _seat(self, sequence: SequenceState) -> None:
        keys = sequence.reusable_keys()
        first = len(self._pool.lookup(keys))
        borrowed = self._host.borrow(keys[first:])  # now, or the blocks that it evicts could take their slots
        super()._seat(sequence)
        slots, reached = borrowed, first + len(borrowed)
        tokens = reached * BLOCK_TOKENS
        swap = self.swaps.pop(sequence.id, None)
        if swap and swap.first <= reached and swap.tokens > tokens:
            slots, tokens = borrowed + swap.slots[reached - swap.first :], swap.tokens
        if self._exchange:
            self._exchange.renewals.note_use(keys[:reached])
        if slots:
            self._host.copies.restore(slots, sequence.blocks[first : first + len(slots)])
            sequence.planned = sequence.computed = tokens
            sequence.published_blocks = full = min(tokens // BLOCK_TOKENS, len(sequence.keys()))
            # As any pool would: they came from a tier, so they are not sent to one.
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
