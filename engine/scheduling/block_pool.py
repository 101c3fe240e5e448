"""The pool of KV blocks, with its prefix cache.

KV is paged: a sequence's tokens live in blocks of a fixed size, which can be anywhere in the pool. A full block can be
published under a hash of its tokens and of all the tokens before them (see `prefix.py`). A later prompt with the same
prefix looks those hashes up and shares the blocks instead of computing them.

Every block is in one of three states. It is held while its reference count is above zero. When the count falls to zero,
a published block becomes cached and any other becomes free. Allocation takes free blocks first, and then evicts the
cached block that was used least recently. So the cache costs nothing: it lives in memory that no sequence needs.

A prefix can be kept for a time (see `keeps.py`). Its blocks are still cached and available, but they are evicted after
all the others. A keep counts as a use, so when it ends its blocks are the most recently used.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from kvgate.engine.scheduling.keeps import Keeps


class BlockLeakError(RuntimeError):
    """An audit's finding that the pool's reference counts disagree with the live sequences."""


class BlockPool:
    """The reference counts, free list and prefix cache of a pool. It deals in block ids, and holds no KV."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.foreground = 0  # held blocks that a foreground sequence uses
        self._references = [0] * total
        self._foreground_references = [0] * total
        self._free = list(reversed(range(total)))  # a stack, so that a light load keeps to few pages of memory
        self._cached: OrderedDict[int, bytes] = OrderedDict()  # with their keys, least recently used first
        self._kept: dict[int, bytes] = {}  # the cached blocks that a keep wants, which are not in `_cached`
        self._keeps = Keeps()
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: list[bytes | None] = [None] * total
        self._changes: dict[bytes, bool] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached) + len(self._kept)

    @property
    def kept(self) -> int:
        return len(self._kept)

    @property
    def spare(self) -> int:
        """The available blocks that are not kept."""
        return len(self._free) + len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached) + len(self._kept)

    @property
    def held(self) -> int:
        return self.total - self.available

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest published prefix."""
        blocks = []
        for key in keys:
            if (block := self._block_by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def count_with(self, references: int, blocks: Iterable[int]) -> int:
        return sum(self._references[block] == references for block in blocks)

    def count_kept(self, blocks: Iterable[int]) -> int:
        return len(self._kept.keys() & blocks)

    def share(self, blocks: Iterable[int], background: bool) -> None:
        for block in blocks:
            if not self._cached.pop(block, None) and self._kept:
                self._kept.pop(block, None)
            self._references[block] += 1
            if not background:
                self.foreground += self._foreground_references[block] == 0
                self._foreground_references[block] += 1

    def allocate(self, count: int, background: bool) -> list[int]:
        return [self.take(background) for _ in range(count)]

    def take(self, background: bool) -> int:
        """Allocate a free block, or else evict the least recently used block of the cache."""
        if self._free:
            block = self._free.pop()
        else:
            if not self._cached:
                self._make_evictable()
            block, key = self._cached.popitem(last=False)
            self._forget(block, key)
        self._references[block] = 1
        if not background:
            self._foreground_references[block] = 1
            self.foreground += 1
        return block

    def release(self, blocks: Sequence[int], background: bool) -> None:
        keepers = self._keeps.keepers
        for block in reversed(blocks):  # a tail is evicted before the prefix that it needs
            if not background:
                self._foreground_references[block] -= 1
                self.foreground -= self._foreground_references[block] == 0
            self._references[block] -= 1
            if self._references[block] == 0:
                if key := self._key_by_block[block]:
                    (self._kept if block in keepers else self._cached)[block] = key
                else:
                    self._free.append(block)

    def publish(self, blocks: Sequence[int], keys: Sequence[bytes]) -> None:
        """Add held blocks whose KV is complete to the prefix cache. The first block to claim a key keeps it."""
        for block, key in zip(blocks, keys, strict=True):
            if self._block_by_key.setdefault(key, block) == block:
                self._key_by_block[block] = key
                self._changes[key] = True

    def unpublish(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if key := self._key_by_block[block]:
                if block in self._keeps.keepers:
                    self._stop_keeping(self._keeps.drop_with(block))
                self._forget(block, key)
                if not self._references[block]:
                    del self._cached[block]
                    self._free.append(block)

    def keep(self, keys: Iterable[bytes], until_s: float) -> None:
        """Evict the longest published prefix last, until this time."""
        if blocks := self.lookup(keys):
            self._keeps.add(blocks, until_s)
            self._kept.update({block: key for block in blocks if (key := self._cached.pop(block, None))})

    def expire_keeps(self, now_s: float) -> None:
        if self._keeps.keepers:
            self._stop_keeping(self._keeps.expire(now_s))

    def take_changes(self) -> dict[bytes, bool]:
        """The keys that entered (True) or left the prefix cache since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def audit(self, block_tables: Iterable[Sequence[int]]) -> None:
        used = Counter(block for table in block_tables for block in table)
        if wrong := [block for block, count in used.items() if self._references[block] != count]:
            raise BlockLeakError(f"blocks {wrong[:8]} have a reference count that no set of sequences explains")
        if len(used) != self.held or len({*used, *self._free, *self._cached, *self._kept}) != self.total:
            raise BlockLeakError(
                f"sequences use {len(used)} blocks, {self.cached} are cached and {self.free} free, of {self.total}"
            )
        keepers = self._keeps.keepers.keys()
        if not self._keeps.is_consistent(self._key_by_block) or self._kept.keys() != keepers - used.keys():
            raise BlockLeakError(f"{self.kept} blocks are kept, which the keeps in force do not explain")

    def _make_evictable(self) -> None:
        """Give up a kept block, if no other is cached."""
        while not self._cached:
            self._stop_keeping(self._keeps.shrink())

    def _stop_keeping(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if key := self._kept.pop(block, None):
                self._cached[block] = key

    def _forget(self, block: int, key: bytes) -> None:
        self._key_by_block[block] = None
        del self._block_by_key[key]
        self._changes[key] = False
