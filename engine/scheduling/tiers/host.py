"""The host tier's accounts. It is a pool like the device's: swaps and transfers hold slots, and prefixes are cached."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from kvgate.engine.scheduling.pool import BlockPool
from kvgate.engine.scheduling.report import TierEvent
from kvgate.engine.scheduling.tiers.copies import CopyQueue
from kvgate.engine.scheduling.tiers.seam import HostMemory


class HostTier:
    def __init__(self, memory: HostMemory, events: Counter[TierEvent]) -> None:
        self.pool = BlockPool(memory.slots)
        self.copies = CopyQueue(memory, events)

    def has(self, key: bytes) -> bool:
        return bool(self.pool.lookup((key,)))

    def hold(self, blocks: Sequence[int], keys: Sequence[bytes]) -> list[int]:
        """Slots with the KV of these blocks, of which the first have keys. As many must be available."""
        slots: list[int] = []
        for block, key in zip_longest(blocks, keys):
            if not (key and (slot := self.borrow((key,)))):
                slot = self.reserve(1)
                self.copies.save(block, slot[0])
                if key:
                    self.pool.publish(slot, (key,))
            slots += slot
        return slots

    def borrow(self, keys: Sequence[bytes]) -> list[int]:
        """Hold the slots of the longest prefix that is here."""
        self.pool.share(slots := self.pool.lookup(keys), background=True)
        return slots

    def reserve(self, count: int) -> list[int]:
        return self.pool.allocate(count, background=True)

    def release(self, slots: Sequence[int]) -> None:
        self.pool.release(slots, background=True)

    def forget(self, keys: Sequence[bytes]) -> None:
        self.pool.unpublish([slot for key in keys for slot in self.pool.lookup((key,))])
