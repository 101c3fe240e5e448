"""The host tier's accounting: its pool of slots, and its queue of copies to and from the device."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

from kvgate.costs.tiers import COPY_SHARE
from kvgate.engine.scheduling.block_pool import BlockPool
from kvgate.engine.scheduling.report import TierEvent, TierMove
from kvgate.engine.scheduling.tiers.interface import HostMemory

LEAST_PIECE = 4  # blocks


class _Copy(NamedTuple):
    move: TierMove  # SAVED or RESTORED
    block: int
    slot: int


class CopyQueue:
    """The copies between device and host that are decided but not yet made.

    The accounting changes at once and the bytes follow, a piece beside each step, so that no running reply waits for a
    whole prompt to be copied. A copy that is needed sooner jumps the queue, but never passes one with its block or
    slot.
    """

    def __init__(self, memory: HostMemory, events: Counter[TierEvent]) -> None:
        self._memory = memory
        self._events = events
        self._waiting: list[_Copy] = []
        self._unrestored: set[int] = set()

    def __len__(self) -> int:
        return len(self._waiting)

    def save(self, block: int, slot: int) -> None:
        self._waiting.append(_Copy(TierMove.SAVED, block, slot))

    def restore(self, slots: Sequence[int], blocks: Sequence[int]) -> None:
        self._waiting += [_Copy(TierMove.RESTORED, block, slot) for block, slot in zip(blocks, slots, strict=True)]
        self._unrestored.update(blocks)

    def is_restoring(self, blocks: Iterable[int]) -> bool:
        return bool(self._unrestored) and not self._unrestored.isdisjoint(blocks)

    def count_settled(self, slots: Sequence[int]) -> int:
        """How many of these slots, from the first on, have no copy waiting."""
        unsettled = {copy.slot for copy in self._waiting}
        return next((index for index, slot in enumerate(slots) if slot in unsettled), len(slots))

    def finish(self, *, blocks: Iterable[int] = (), slots: Iterable[int] = ()) -> None:
        """Make the copies of these blocks and slots now. Call it before anything else reads or writes one of them."""
        if not self._waiting:
            return
        blocks, slots = set(blocks), set(slots)
        due, rest = [], []
        for copy in reversed(self._waiting):
            if copy.block in blocks or copy.slot in slots:
                blocks.add(copy.block)
                slots.add(copy.slot)
                due.append(copy)
            else:
                rest.append(copy)
        if due:
            self._memory.join()
            self._make(due[::-1], rest[::-1])

    def advance(self, forecast_step_s: Callable[[], float]) -> None:
        """Make as many copies as can overlap the plan being made."""
        if not (count := len(self._waiting)):
            return
        if count > LEAST_PIECE:
            piece_s, whole_s = COPY_SHARE * forecast_step_s(), self._memory.round_trip_s(count) / 2
            if piece_s < whole_s:
                count = max(LEAST_PIECE, int(count * piece_s / whole_s))
        with self._memory.beside_plan():
            self._make(self._waiting[:count], self._waiting[count:])

    def _make(self, copies: list[_Copy], rest: list[_Copy]) -> None:
        self._waiting = rest
        self._unrestored = {copy.block for copy in rest if copy.move is TierMove.RESTORED}
        for move, run in groupby(copies, lambda copy: copy.move):
            if move is TierMove.SAVED:
                sources = {copy.slot: copy.block for copy in run}  # of two copies to one place, the later stands
                self._memory.save(list(sources.values()), list(sources))
            else:
                sources = {copy.block: copy.slot for copy in run}
                self._memory.restore(list(sources.values()), list(sources))
            self._events[move] += len(sources)


class HostTier:
    """A block pool in host memory. Swaps and transfers hold its slots, and evicted prefixes are cached in it."""

    def __init__(self, memory: HostMemory, events: Counter[TierEvent]) -> None:
        self.pool = BlockPool(memory.slots)
        self.copies = CopyQueue(memory, events)

    def has(self, key: bytes) -> bool:
        return bool(self.pool.lookup((key,)))

    def hold(self, blocks: Sequence[int], keys: Sequence[bytes]) -> list[int]:
        """Save blocks to slots, and hold the slots. `keys` may be the shorter. The caller checks that there is room."""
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
        """Hold the slots of the longest cached prefix."""
        self.pool.share(slots := self.pool.lookup(keys), background=True)
        return slots

    def reserve(self, count: int) -> list[int]:
        return self.pool.allocate(count, background=True)

    def release(self, slots: Sequence[int]) -> None:
        self.pool.release(slots, background=True)

    def forget(self, keys: Sequence[bytes]) -> None:
        self.pool.unpublish([slot for key in keys for slot in self.pool.lookup((key,))])
