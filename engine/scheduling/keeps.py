"""The keeps of a block pool: prefixes that are to stay cached through a session's pause.

If kept blocks must go, one keep gives up its blocks, from its tail on, before the next loses any. That slows the fewest
turns, and recomputes the least, since a block costs more the further it is from the start. The keep to go is the one
with the longest still to run, which asks the most memory for its one hit. The oldest would be the worst choice:
sessions take turns, so it is the next to be needed, and each session would evict the one after it.
"""

from bisect import insort
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter


@dataclass(slots=True, eq=False)
class _Keep:
    until_s: float
    blocks: list[int]  # a prefix, in order


class Keeps:
    """The keeps in force, at most one that ends in each block. Methods return the blocks let go, tails first."""

    def __init__(self) -> None:
        self.keepers: Counter[int] = Counter()  # by block, and never 0
        self._by_end: list[_Keep] = []
        self._by_tail: dict[int, _Keep] = {}
        self._shrinking: _Keep | None = None

    def add(self, blocks: list[int], until_s: float) -> None:
        """Keep a prefix. This replaces the keeps that it covers, such as that of its session's last turn."""
        self.keepers.update(blocks)
        for covered in [self._by_tail[block] for block in blocks if block in self._by_tail]:
            if covered.blocks[-1] == blocks[-1]:
                until_s = max(until_s, covered.until_s)
            if covered.until_s <= until_s:
                self._drop(covered)
        self._by_tail[blocks[-1]] = keep = _Keep(until_s, blocks)
        insort(self._by_end, keep, key=attrgetter("until_s"))

    def expire(self, now_s: float) -> list[int]:
        blocks = []
        while self._by_end and self._by_end[0].until_s <= now_s:
            blocks += self._drop(self._by_end[0])
        return blocks

    def shrink(self) -> list[int]:
        """Take the last block from one keep. Another may still want that block."""
        keep = self._shrinking = self._shrinking or self._by_end[-1]
        if len(keep.blocks) == 1:
            return self._drop(keep)
        del self._by_tail[tail := keep.blocks.pop()]
        if twin := self._by_tail.get(keep.blocks[-1]):
            self._drop(twin)
            self._by_end.remove(keep)
            keep.until_s = max(keep.until_s, twin.until_s)
            insort(self._by_end, keep, key=attrgetter("until_s"))
        self._by_tail[keep.blocks[-1]] = keep
        return self._let_go((tail,))

    def drop_with(self, block: int) -> list[int]:
        return [each for keep in list(self._by_end) if block in keep.blocks for each in self._drop(keep)]

    def is_consistent(self, key_by_block: Sequence[bytes | None]) -> bool:
        wanted = Counter(block for keep in self._by_end for block in keep.blocks)
        is_indexed = self._by_tail == {keep.blocks[-1]: keep for keep in self._by_end}
        return is_indexed and wanted == self.keepers and all(key_by_block[block] for block in wanted)

    def _drop(self, keep: _Keep) -> list[int]:
        self._by_end.remove(keep)
        del self._by_tail[keep.blocks[-1]]
        if keep is self._shrinking:
            self._shrinking = None
        return self._let_go(keep.blocks[::-1])

    def _let_go(self, blocks: Sequence[int]) -> list[int]:
        self.keepers.subtract(blocks)
        unwanted = [block for block in blocks if not self.keepers[block]]
        for block in unwanted:
            del self.keepers[block]
        return unwanted
