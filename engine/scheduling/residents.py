"""Which sequences hold blocks: starting, growing and preempting them."""

from collections.abc import Callable, Container

from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.engine.scheduling.pool import BlockPool
from kvgate.engine.scheduling.sequence import SequenceState


class Residents:
    def __init__(self, pool: BlockPool, limit: int, on_preempt: Callable[[SequenceState], None]) -> None:
        self._pool = pool
        self._limit = limit
        self._on_preempt = on_preempt
        self.by_id: dict[int, SequenceState] = {}

    def prefix_is_coming(self, sequence: SequenceState, keys_in_flight: Container[bytes]) -> bool:
        """Whether another sequence is computing the very block that this one would start on."""
        keys = sequence.reusable_keys()
        hits = len(self._pool.lookup(keys))
        return hits < len(keys) and keys[hits] in keys_in_flight

    def make_room(self, sequence: SequenceState) -> bool:
        """Whether its whole history fits, after preempting lower ranks if that is enough."""
        hits = self._pool.lookup(sequence.reusable_keys())
        wanted = sequence.blocks_to_start() - len(hits)
        standing = sequence.preemption_order()[:2]
        outranked = [other for other in self._preemptible() if other.preemption_order()[:2] > standing]
        # A block for each that stays, or the newcomer would be preempted within a few steps.
        staying = len(self.by_id) - len(outranked)

        def shortfall() -> int:
            return wanted + self._pool.count_with(0, hits) + staying - self._pool.available

        if staying >= self._limit:
            return False
        if shortfall() > 0 and shortfall() > sum(self._pool.count_with(1, other.blocks) for other in outranked):
            return False
        outranked.sort(key=SequenceState.preemption_order)
        while shortfall() > 0 or len(self.by_id) >= self._limit:
            if not outranked:
                return False
            self._preempt(outranked.pop())
        return True

    def start(self, sequence: SequenceState) -> bool:
        """Give it blocks for its whole history, or none."""
        if not self.make_room(sequence):
            return False
        hits = self._pool.lookup(sequence.reusable_keys())
        self._pool.share(hits, sequence.background)
        sequence.blocks = hits + self._pool.allocate(sequence.blocks_to_start() - len(hits), sequence.background)
        sequence.published_blocks = len(hits)
        sequence.computed = len(hits) * BLOCK_TOKENS
        if not sequence.preemptions:
            sequence.cached_tokens = sequence.computed
        self.by_id[sequence.job.id] = sequence
        return True

    def grow(self, sequence: SequenceState) -> bool:
        """Make room for its newest token. False if it was itself the one worth least."""
        while len(sequence.blocks) * BLOCK_TOKENS < len(sequence.tokens):
            if self._pool.available:
                sequence.blocks += self._pool.allocate(1, sequence.background)
                continue
            victim = max(self._preemptible(), key=SequenceState.preemption_order)
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def publish(self, sequence: SequenceState) -> None:
        full_blocks = sequence.computed // BLOCK_TOKENS
        if full_blocks > sequence.published_blocks and (keys := sequence.keys()):
            for index in range(sequence.published_blocks, full_blocks):
                self._pool.publish(sequence.blocks[index], keys[index])
            sequence.published_blocks = full_blocks

    def release(self, sequence: SequenceState) -> None:
        self._pool.release(sequence.blocks, sequence.background)
        sequence.blocks = []
        self.by_id.pop(sequence.job.id, None)

    def _preemptible(self) -> list[SequenceState]:
        return [sequence for sequence in self.by_id.values() if not (sequence.pinned or sequence.in_flight)]

    def _preempt(self, sequence: SequenceState) -> None:
        self.release(sequence)
        sequence.computed = 0
        sequence.preemptions += 1
        self._on_preempt(sequence)
