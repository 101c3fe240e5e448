"""Causal attention for chunks of any length, each at the end of its context.

A tile's rows are consecutive (token, query head) pairs of one KV head. So a page is read once for the whole group,
and a group of 3 or 7 wastes no rows. The grid allows for any cut of the rows into chunks, and each program finds its
own tile from the chunks' starts, so a graph can replay it.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803

import triton
import triton.language as tl
from torch import Tensor

from kvgate.engine.kernels.interface import KvCache, Pages
from kvgate.engine.kernels.triton.softmax import attend_range, empty_softmax, padded_head_dim, score_scale
from kvgate.engine.kernels.triton.tiles import Gpu
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

USUAL_CHUNKS = 256  # one build serves any step with no more


@triton.jit(
    do_not_specialize=["table_stride", "first_sequence", "chunks"],
    do_not_specialize_on_alignment=["starts", "context_lengths", "block_tables"],
)
def _prefill(
    query, key_cache, value_cache, key_scales, value_scales, out, starts, context_lengths, block_tables,
    row_stride, head_stride, table_stride, first_sequence, chunks,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr, WINDOW: tl.constexpr,
    TILE_CHUNKS: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0) % KV_HEADS
    chunk = tl.arange(0, TILE_CHUNKS)
    firsts = tl.load(starts + first_sequence + chunk, mask=chunk < chunks, other=0)
    ends = tl.load(starts + first_sequence + chunk + 1, mask=chunk < chunks, other=0)
    tiles = tl.cdiv((ends - firsts) * GROUP, TILE_ROWS)
    # A chunk's last tile sees the most keys, so it starts first.
    tile_in_each = tl.cumsum(tiles, 0) - 1 - tl.program_id(0) // KV_HEADS
    mine = (tile_in_each >= 0) & (tile_in_each < tiles)
    tile = tl.max(tl.where(mine, tile_in_each, -1))
    if tile < 0:
        return
    sequence = first_sequence + tl.max(tl.where(mine, chunk, 0))
    first_row = tl.load(starts + sequence)
    tokens = tl.load(starts + sequence + 1) - first_row
    earlier = tl.load(context_lengths + sequence) - tokens
    table = block_tables + sequence.to(tl.int64) * table_stride

    pair = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    token = pair // GROUP
    row = (first_row + token).to(tl.int64)
    head = kv_head * GROUP + pair % GROUP
    dim = tl.arange(0, TILE_DIM)[None, :]
    inside = (token < tokens) & (dim < HEAD_DIM)
    queries = tl.load(query + row * row_stride + head.to(tl.int64) * head_stride + dim, mask=inside, other=0.0)

    # Every row sees the keys before `diagonal`, so only those from there on pay for a mask.
    diagonal = (earlier + tile * TILE_ROWS // GROUP + 1) // TILE_KEYS * TILE_KEYS
    end = earlier + tl.minimum(tl.cdiv((tile + 1) * TILE_ROWS, GROUP), tokens)
    last_visible = tl.minimum(earlier + token, end - 1)
    weighted, peak, total = empty_softmax(TILE_ROWS, TILE_DIM)
    shared = 0
    if WINDOW is not None:  # its far edge slants as the diagonal does
        oldest = tl.maximum(earlier + tile * TILE_ROWS // GROUP + 1 - WINDOW, 0) // TILE_KEYS * TILE_KEYS
        shared = tl.minimum(tl.cdiv(tl.maximum(end - WINDOW, 0), TILE_KEYS) * TILE_KEYS, diagonal)
        weighted, peak, total = attend_range(
            weighted, peak, total, queries, last_visible, WINDOW,
            key_cache, value_cache, key_scales, value_scales, table, kv_head, oldest, shared,
            SCALE, KV_HEADS, HEAD_DIM, PAGE, TILE_KEYS, MASKED=True,
        )  # fmt: skip
    weighted, peak, total = attend_range(
        weighted, peak, total, queries, last_visible, WINDOW,
        key_cache, value_cache, key_scales, value_scales, table, kv_head, shared, diagonal,
        SCALE, KV_HEADS, HEAD_DIM, PAGE, TILE_KEYS, MASKED=False,
    )  # fmt: skip
    weighted, peak, total = attend_range(
        weighted, peak, total, queries, last_visible, WINDOW,
        key_cache, value_cache, key_scales, value_scales, table, kv_head, diagonal, end,
        SCALE, KV_HEADS, HEAD_DIM, PAGE, TILE_KEYS, MASKED=True,
    )  # fmt: skip
    # Worked out again rather than held through the loops, which have no register to spare.
    out_row = tl.load(starts + sequence, volatile=True) + token
    inside = (out_row < tl.load(starts + sequence + 1, volatile=True)) & (dim < HEAD_DIM)
    vector = out_row.to(tl.int64) * (KV_HEADS * GROUP) + head
    tl.store(out + vector * HEAD_DIM + dim, weighted / total[:, None], mask=inside)


def attend_chunks(gpu: Gpu, query: Tensor, cache: KvCache, pages: Pages, out: Tensor, window: int | None) -> None:
    """Fill the rows of `out` that belong to the sequences after the decodes."""
    rows, heads, head_dim = query.shape
    kv_heads = cache.keys.shape[1]
    group = heads // kv_heads
    tile_dim = padded_head_dim(head_dim)
    tile = gpu.prefill_tile(tile_dim, query.dtype, cache.keys.dtype, window is not None)
    chunks = pages.context_lengths.shape[0] - pages.decodes
    most_tiles = rows * group // tile.rows + chunks
    _prefill[(most_tiles * kv_heads,)](
        query, *cache, out, pages.starts, pages.context_lengths, pages.block_tables,
        query.stride(0), query.stride(1), pages.block_tables.stride(0), pages.decodes, chunks,
        SCALE=score_scale(head_dim), KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PAGE=BLOCK_TOKENS,
        TILE_ROWS=tile.rows, TILE_KEYS=tile.keys, TILE_DIM=tile_dim, WINDOW=window,
        TILE_CHUNKS=max(USUAL_CHUNKS, triton.next_power_of_2(chunks)),
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
    )  # fmt: skip
