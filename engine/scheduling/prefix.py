"""Prefix-cache keys: each names a full block and everything before it."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from kvgate.engine.scheduling.plan import BLOCK_TOKENS


def block_keys(scope: bytes, tokens: Sequence[int]) -> list[bytes]:
    keys: list[bytes] = []
    extend_block_keys(keys, scope, tokens)
    return keys


def extend_block_keys(keys: list[bytes], scope: bytes, tokens: Sequence[int]) -> None:
    """Add a key for each full block of `tokens` that has none yet."""
    # The tags keep a scope from posing as a block. After the tag, a block's fields have fixed lengths.
    parent = keys[-1] if keys else sha256(b"scope:" + scope).digest()
    for start in range(len(keys) * BLOCK_TOKENS, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        parent = sha256(b"block:" + parent + array("q", tokens[start : start + BLOCK_TOKENS]).tobytes()).digest()
        keys.append(parent)
