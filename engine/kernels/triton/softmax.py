"""The loop that prefill and decode share: an online softmax over a range of one KV head's pages."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803

import math

import triton
import triton.language as tl

from kvgate.engine.kernels.triton.tiles import MIN_DOT_SIZE


def padded_head_dim(head_dim: int) -> int:
    return max(MIN_DOT_SIZE, 1 << (head_dim - 1).bit_length())


def score_scale(head_dim: int) -> float:
    """Scores are kept in base 2, the base of the hardware's exponential."""
    return math.log2(math.e) / math.sqrt(head_dim)


@triton.jit
def empty_softmax(TILE_ROWS: tl.constexpr, TILE_DIM: tl.constexpr):
    """For each row: the weighted sum of values, the highest score, and the sum of weights relative to that score."""
    weighted = tl.zeros((TILE_ROWS, TILE_DIM), tl.float32)
    peak = tl.full((TILE_ROWS,), -1e30, tl.float32)  # finite, for a row whose first tile is all masked
    total = tl.zeros((TILE_ROWS,), tl.float32)
    return weighted, peak, total


@triton.jit
def attend_range(
    weighted, peak, total, queries, last_visible, window,
    key_cache, value_cache, key_scales, value_scales, table, kv_head, start, end,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    TILE_KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold positions start:end into the running softmax.

    Without MASKED the range is whole tiles that every row sees. With it, a row sees up to `last_visible`, which is
    below `end`, and no more keys than `window` unless that is None.
    """
    if key_scales is None and queries.dtype != tl.float32:
        queries = queries.to(key_cache.dtype.element_ty)  # converting once is cheaper than converting every page
    dim = tl.arange(0, queries.shape[1])[None, :]
    for first in range(start, end, TILE_KEYS):
        position = first + tl.arange(0, TILE_KEYS)
        if MASKED:
            # An unwritten slot may hold NaN, which would survive a weight of zero, so it is never loaded.
            block = tl.load(table + position // PAGE, mask=position < end, other=0)
            readable = (position < end)[:, None] & (dim < HEAD_DIM)
        else:
            block = tl.load(table + position // PAGE)
            readable = dim < HEAD_DIM
        slot = (block.to(tl.int64) * KV_HEADS + kv_head) * PAGE + position % PAGE
        offsets = slot[:, None] * HEAD_DIM + dim
        keys = tl.load(key_cache + offsets, mask=readable, other=0).to(queries.dtype)
        values = tl.load(value_cache + offsets, mask=readable, other=0).to(queries.dtype)

        # "ieee" keeps float32 from being rounded to TF32; 16-bit products use the tensor cores regardless.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if key_scales is not None:
            scores *= tl.load(key_scales + slot, mask=position < end, other=0.0)[None, :]
        if MASKED:
            scores = tl.where(position[None, :] <= last_visible, scores, float("-inf"))
            if window is not None:
                scores = tl.where(position[None, :] > last_visible - window, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        if value_scales is not None:
            weights *= tl.load(value_scales + slot, mask=position < end, other=0.0)[None, :]
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
    return weighted, peak, total
