"""Prefix-cache keys for a prompt that is known as text, with no token ids.

They are a hash chain over blocks of bytes. Admission and a replica's index expect a key for each block of tokens, so
each such block is given the key of the block of bytes in which it ends. Where it ends is interpolated, so two prompts
that begin alike may not list quite the same keys. An index therefore holds all of `distinct`.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from kvgate.engine.scheduling.plan import BLOCK_TOKENS

BLOCK_BYTES = 64  # about a block of tokens, in English


class TextKeys(Sequence[bytes]):
    """One key for each full block of a prompt's tokens."""

    def __init__(
        self, distinct: Sequence[bytes], ends: Sequence[int], bytes_at: Sequence[int], tokens_at: Sequence[int]
    ) -> None:
        """`ends` has the offset up to which each key reaches. `tokens_at` has the tokens before each of `bytes_at`."""
        self.distinct = distinct
        self.text_bytes = bytes_at[-1]
        self.keyed_bytes = ends[-1] if ends else 0
        self._ends = ends
        self._bytes_at = bytes_at
        self._tokens_at = tokens_at
        self._length = _interpolate(ends[-1], bytes_at, tokens_at) // BLOCK_TOKENS if ends else 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(blocks := range(self._length)[index], range):
            return [self[block] for block in blocks]
        offset = _interpolate((blocks + 1) * BLOCK_TOKENS, self._tokens_at, self._bytes_at)
        return self.distinct[bisect_left(self._ends, offset, hi=len(self._ends) - 1)]

    def __contains__(self, key: object) -> bool:
        return key in self.distinct

    def within(self, blocks: int) -> bytes:
        """The last key in that many blocks of bytes. No count of tokens bears on which it is."""
        found = bisect_right(self._ends, blocks * BLOCK_BYTES)
        return self.distinct[found - 1] if found else b""


def _interpolate(x: int, xs: Sequence[int], ys: Sequence[int]) -> int:
    """`xs` rises from 0, and `x` is above 0."""
    at = bisect_left(xs, x)
    return ys[at - 1] + (ys[at] - ys[at - 1]) * (x - xs[at - 1]) // (xs[at] - xs[at - 1])
