"""A search of long texts for the words that are one token each, with numpy and at about 2 ns a byte.

Most of any prose is such words, so they bring an upper bound on its tokens close to the count. A word is read as two
64-bit numbers. They choose its slot in a table, and it is found only if the slot holds both.
"""

from collections.abc import Collection, Sequence
from itertools import accumulate

import numpy as np

LONGEST_WORD_BYTES = 16  # with the space before it

_SLOTS_A_WORD = 4
_MIX = np.uint64(0x9E3779B97F4A7C15)
_PAIR = np.dtype(f"V{LONGEST_WORD_BYTES}")
# By a word's length. One that is too long keeps no bytes, and so matches no word.
_MASKS = np.array(
    [b"\xff" * length for length in range(LONGEST_WORD_BYTES + 1)] + [b""], f"S{LONGEST_WORD_BYTES}"
).view(_PAIR)
_BETWEEN = b"\xff"  # in no UTF-8, so no word is found beside it


class TokenWords:
    """It never changes and holds nothing of any caller's, so all threads and tenants share it."""

    def __init__(self, words: Sequence[bytes], before: Collection[int], after: Collection[int]) -> None:
        """Each word is a space and letters. It counts only between a byte of `before` and one of `after`.

        Of two words with one slot, the earlier is kept.
        """
        self._is_before = np.isin(np.arange(256), list(before))
        self._is_after = bytes(byte in after for byte in range(256))
        bits = (_SLOTS_A_WORD * len(words) + 1).bit_length()
        self._shift = np.uint64(64 - bits)
        self._table = np.full(1 << bits, _BETWEEN, f"S{LONGEST_WORD_BYTES}").view(_PAIR)
        keys = np.array(words[::-1], f"S{LONGEST_WORD_BYTES}")
        self._table[self._slots(keys.view(np.uint64))] = keys.view(_PAIR)

    def saved(self, texts: Sequence[bytes]) -> list[int]:
        """For each text, the bytes of such words in it less their number."""
        data = _BETWEEN.join([b"", *texts, _BETWEEN * LONGEST_WORD_BYTES]).replace(b"\0", _BETWEEN)  # NUL pads the keys
        ends = np.flatnonzero(np.frombuffer(data.translate(self._is_after), bool))
        starts, lengths = ends[:-1], ends[1:] - ends[:-1]
        at_each_byte = np.ndarray(len(data) - LONGEST_WORD_BYTES + 1, _PAIR, data, strides=(1,))
        keys = at_each_byte[starts].view(np.uint64) & _MASKS.take(lengths, mode="clip").view(np.uint64)
        are_alike = (self._table.take(self._slots(keys)).view(np.uint64) == keys).view(np.uint16) == 0x0101
        are_found = are_alike & self._is_before.take(np.frombuffer(data, np.uint8).take(starts - 1))
        so_far = np.concatenate([[0], np.cumsum((lengths - 1) * are_found)])
        edges = so_far[starts.searchsorted([0, *accumulate(len(text) + 1 for text in texts)])]
        saved: list[int] = (edges[1:] - edges[:-1]).tolist()
        return saved

    def _slots(self, keys: np.ndarray) -> np.ndarray:
        slots: np.ndarray = ((keys[::2] + keys[1::2]) * _MIX >> self._shift).view(np.int64)
        return slots
