"""The prefixes that a replica probably holds: those that this gateway sent it last, as many as fit in its pool."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

MAX_KEYS = 100_000  # for each replica, at about 250 bytes each


class Prefixes:
    def __init__(self, blocks: int) -> None:
        self._room = min(blocks, MAX_KEYS)
        self._keys: OrderedDict[bytes, None] = OrderedDict()
        self._changes: dict[bytes, bool] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def held_blocks(self, keys: Sequence[bytes]) -> int:
        return sum(1 for _ in takewhile(self._keys.__contains__, keys))

    def add(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys[: self._room]):  # so that tails are evicted before their prefixes
            if key in self._keys:
                self._keys.move_to_end(key)
            else:
                self._keys[key], self._changes[key] = None, True
        while len(self._keys) > self._room:
            self._changes[self._keys.popitem(last=False)[0]] = False

    def reset(self, blocks: int) -> None:
        self._room = min(blocks, MAX_KEYS)
        self._changes |= dict.fromkeys(self._keys, False)
        self._keys.clear()

    def take_changes(self) -> dict[bytes, bool]:
        changes, self._changes = self._changes, {}
        return changes
