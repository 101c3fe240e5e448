"""Attention for sequences with one new token, which is bound by how fast their pages can be read.

A tile's rows are the query heads of one KV head. Long contexts are cut into splits, so that a small batch still
occupies the whole GPU, and a second kernel merges them. A context that fits in one split skips the merge. Each
program works out its split from its context's length, so a grid that a graph has fixed suits contexts of any length.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.engine.kernels.interface import KvCache, Pages
from kvgate.engine.kernels.triton.softmax import attend_range, empty_softmax, padded_head_dim, score_scale
from kvgate.engine.kernels.triton.tiles import Gpu
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

PROGRAMS_PER_MULTIPROCESSOR = 4  # enough to fill it
MOST_PROGRAMS_PER_MULTIPROCESSOR = 32  # one with nothing to do still takes time to start
MIN_SPLIT_TOKENS = 256  # a shorter split would not repay its start and its merge
LONG_SPLIT_TOKENS = 2048  # cut here even in a large batch, or all of it waits for its longest context
MAX_SPLITS = 64  # the merge holds them all in registers


@triton.jit
def _visible(length, WINDOW: tl.constexpr):
    if WINDOW is not None:
        length = tl.minimum(length, WINDOW)
    return length


@triton.jit
def _split_tokens(context, least_splits, most_splits, SHORTEST: tl.constexpr, LONG: tl.constexpr, TILE: tl.constexpr):
    splits = tl.minimum(tl.maximum(tl.cdiv(context, LONG), least_splits), most_splits)
    return tl.cdiv(tl.maximum(tl.cdiv(context, splits), SHORTEST), TILE) * TILE


@triton.jit(
    do_not_specialize=["table_stride", "least_splits"],
    do_not_specialize_on_alignment=["context_lengths", "block_tables"],
)
def _decode(
    query, key_cache, value_cache, key_scales, value_scales, out, split_outs, split_log_totals,
    context_lengths, block_tables, row_stride, head_stride, table_stride, least_splits,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr,
    SHORTEST: tl.constexpr, LONG: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2)
    length = tl.load(context_lengths + row)
    context = _visible(length, WINDOW)
    split_tokens = _split_tokens(context, least_splits, tl.num_programs(2), SHORTEST, LONG, TILE_KEYS)
    start = length - context + split * split_tokens
    if start >= length:
        return
    end = tl.minimum(start + split_tokens, length)

    kv_head = tl.program_id(0) % KV_HEADS
    member = tl.program_id(0) // KV_HEADS * TILE_ROWS + tl.arange(0, TILE_ROWS)
    head = (kv_head * GROUP + member).to(tl.int64)
    dim = tl.arange(0, TILE_DIM)[None, :]
    inside = (member < GROUP)[:, None] & (dim < HEAD_DIM)
    queries = tl.load(query + row * row_stride + head[:, None] * head_stride + dim, mask=inside, other=0.0)

    table = block_tables + row * table_stride
    weighted, peak, total = empty_softmax(TILE_ROWS, TILE_DIM)
    weighted, peak, total = attend_range(
        weighted, peak, total, queries, end - 1, None,
        key_cache, value_cache, key_scales, value_scales, table, kv_head, start, end,
        SCALE, KV_HEADS, HEAD_DIM, PAGE, TILE_KEYS, MASKED=True,
    )  # fmt: skip
    attended = weighted / total[:, None]
    vector = row * (KV_HEADS * GROUP) + head
    if context <= split_tokens:
        tl.store(out + vector[:, None] * HEAD_DIM + dim, attended, mask=inside)
    else:
        part = vector * tl.num_programs(2) + split
        tl.store(split_outs + part[:, None] * HEAD_DIM + dim, attended, mask=inside)
        tl.store(split_log_totals + part, peak + tl.log2(total), mask=member < GROUP)


@triton.jit(do_not_specialize=["splits", "least_splits"], do_not_specialize_on_alignment=["context_lengths"])
def _merge_splits(
    split_outs, split_log_totals, out, context_lengths, splits, least_splits,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TILE_SPLITS: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr, SHORTEST: tl.constexpr, LONG: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64)
    context = _visible(tl.load(context_lengths + vector // HEADS), WINDOW)
    split_tokens = _split_tokens(context, least_splits, splits, SHORTEST, LONG, TILE_KEYS)
    if context <= split_tokens:
        return
    split = tl.arange(0, TILE_SPLITS)
    dim = tl.arange(0, TILE_DIM)
    written = split < tl.cdiv(context, split_tokens)
    part = vector * splits + split
    log_totals = tl.load(split_log_totals + part, mask=written, other=float("-inf"))
    readable = written[:, None] & (dim < HEAD_DIM)[None, :]
    outs = tl.load(split_outs + part[:, None] * HEAD_DIM + dim[None, :], mask=readable, other=0.0)
    weights = tl.exp2(log_totals - tl.max(log_totals, axis=0))
    merged = tl.sum(outs * weights[:, None], axis=0) / tl.sum(weights, axis=0)
    tl.store(out + vector * HEAD_DIM + dim, merged, mask=dim < HEAD_DIM)


def _split_counts(gpu: Gpu, programs: int, longest_context: int) -> tuple[int, int]:
    """How many splits of each context would fill the GPU, and how many the longest may have."""
    to_fill_gpu = triton.cdiv(PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, programs)
    affordable = MOST_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors // programs
    wanted = max(to_fill_gpu, min(triton.cdiv(longest_context, LONG_SPLIT_TOKENS), affordable))
    return to_fill_gpu, min(wanted, triton.cdiv(longest_context, MIN_SPLIT_TOKENS), MAX_SPLITS)


def attend_decodes(gpu: Gpu, query: Tensor, cache: KvCache, pages: Pages, out: Tensor, window: int | None) -> None:
    """Fill the first `pages.decodes` rows of `out`."""
    _, heads, head_dim = query.shape
    kv_heads = cache.keys.shape[1]
    group = heads // kv_heads
    tile_dim = padded_head_dim(head_dim)
    tile = gpu.decode_tile(tile_dim, query.dtype)
    head_tiles = kv_heads * triton.cdiv(group, tile.rows)
    longest_context = min(pages.longest_context, window or pages.longest_context)
    least_splits, splits = _split_counts(gpu, pages.decodes * head_tiles, longest_context)

    split_outs = query.new_empty((pages.decodes, heads, splits, head_dim), dtype=torch.float32)
    split_log_totals = query.new_empty((pages.decodes, heads, splits), dtype=torch.float32)
    _decode[(head_tiles, pages.decodes, splits)](
        query, *cache, out, split_outs, split_log_totals, pages.context_lengths, pages.block_tables,
        query.stride(0), query.stride(1), pages.block_tables.stride(0), least_splits,
        SCALE=score_scale(head_dim), KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PAGE=BLOCK_TOKENS,
        TILE_ROWS=tile.rows, TILE_KEYS=tile.keys, TILE_DIM=tile_dim, SHORTEST=MIN_SPLIT_TOKENS, LONG=LONG_SPLIT_TOKENS,
        WINDOW=window, num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
    )  # fmt: skip
    if splits > 1:
        _merge_splits[(pages.decodes * heads,)](
            split_outs, split_log_totals, out, pages.context_lengths, splits, least_splits,
            HEADS=heads, HEAD_DIM=head_dim, TILE_SPLITS=MAX_SPLITS, TILE_KEYS=tile.keys, TILE_DIM=tile_dim,
            SHORTEST=MIN_SPLIT_TOKENS, LONG=LONG_SPLIT_TOKENS, WINDOW=window, enable_fp_fusion=True,
        )  # fmt: skip
