"""Causal paged attention on a CPU, which reads the KV pages in place.

A context is cut into segments of `SEGMENT_TOKENS`, which begin at fixed positions. For one segment, a task multiplies
its queries by the keys, turns the scores into weights relative to the segment's highest, and multiplies those by the
values. The result is a part: the weighted sum of values, the highest score and the sum of the weights. Merging a
query's parts, each rescaled to the highest score of all, gives the exact softmax, as in Flash-Decoding.

Parts are independent, so threads can share one long context, and sequences with a common prefix can share one read of
it. `spans.py` decides how. Since the segments and the order of the merge are fixed, a row's result is the same however
the work is cut.

Both multiplications run on the register tile. Its rows are queries: the heads that share a KV head, for one token after
another.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from kvgate.engine.kernels.cpu import emit
from kvgate.engine.kernels.cpu.attention.pages import ATTENTION_STRIDE, KEYS, RUN_TOKENS, VALUES, KvPages, PageFormat
from kvgate.engine.kernels.cpu.attention.spans import PRIVATE, SEGMENT_TOKENS, AttentionSpans, span_rows
from kvgate.engine.kernels.cpu.emit import LOG2_E, pointers
from kvgate.engine.kernels.cpu.jit import compiled, instruction
from kvgate.engine.kernels.cpu.matmul.layout import tiled
from kvgate.engine.kernels.cpu.memory import Floats, Indices, round_up, zeros
from kvgate.engine.kernels.cpu.routines import invoke
from kvgate.engine.kernels.cpu.target import LANES, LINE_FLOATS, TILE_ROWS
from kvgate.engine.kernels.cpu.threads import ThreadContext, claim, claimed
from kvgate.engine.kernels.cpu.vectors import (
    VECTOR,
    at,
    exp2,
    fma,
    in_pairs,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    prefetch_to_write,
    splat,
    store,
)
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

_NEXT_KEYS = 2
_SEGMENT_PAGES = SEGMENT_TOKENS // BLOCK_TOKENS

MAX_HEAD_DIM = ATTENTION_STRIDE - LINE_FLOATS
# A part is one query's weighted sum of values over one segment, then its highest score and the sum of its weights.
_PEAK, _MASS = MAX_HEAD_DIM, MAX_HEAD_DIM + 1


class AttentionScratch(NamedTuple):
    """Attention's working buffers."""

    queries: Floats  # [threads, queries in a span, ATTENTION_STRIDE]
    scores: Floats  # [threads, TILE_ROWS, ATTENTION_STRIDE]
    pages: NDArray[np.int64]  # [threads, 3, pages in a segment] addresses of KEYS, VALUES and _NEXT_KEYS
    parts: Floats  # [parts, queries in a span, ATTENTION_STRIDE]
    weights: Floats  # [threads, parts * queries in a span], for a merge


def new_scratch(config: ModelConfig, threads: int, parts: int) -> AttentionScratch:
    queries = span_rows(config) * config.heads // config.kv_heads
    return AttentionScratch(
        queries=zeros(threads, queries, ATTENTION_STRIDE),
        scores=zeros(threads, TILE_ROWS, ATTENTION_STRIDE),
        pages=np.zeros((threads, 3, _SEGMENT_PAGES), np.int64),
        parts=zeros(parts, queries, ATTENTION_STRIDE),
        weights=zeros(threads, round_up(parts * queries, LINE_FLOATS)),
    )


@compiled
def attend(
    thread: ThreadContext,
    spans: AttentionSpans,
    qkv: Floats,
    heads: int,
    window: int,
    pool: KvPages,
    kv_format: PageFormat,
    tables: Indices,
    out: Floats,
    scratch: AttentionScratch,
) -> None:
    """Two phases: attention of the queries in `qkv` over one layer's `pool`, into `out` in tile order.

    Unless `window` is 0, a query sees at most that many positions.
    """
    kv_heads, head_dim = pool.shape[1], kv_format.head_dim
    group = heads // kv_heads
    queries, scores, pages = scratch.queries[thread.rank], scratch.scores[thread.rank], scratch.pages[thread.rank]
    parts, weights, pieces, merges = scratch.parts, scratch.weights[thread.rank], spans.pieces, spans.merges
    scale = splat(LOG2_E / math.sqrt(head_dim))  # scores are powers of two

    while claim(thread, kv_heads * len(pieces)):
        task = claimed(thread)
        kv_head, span = task // len(pieces), pieces[task % len(pieces)]
        for query in range(span.rows * group):
            row, head = spans.rows[span.row + query // group], kv_head * group + query % group
            for dim in range(0, head_dim, LANES):
                store(at(queries, (query, dim)), load(at(qkv, (row, head * head_dim + dim))) * scale)
            for dim in range(0, head_dim if span.part == PRIVATE else 0, LINE_FLOATS):
                prefetch_to_write(at(out, tiled(span.out_row + query // group, head * head_dim + dim)))
            for dim in range(0, head_dim if kv_format.soften else 0, 2 * LANES):
                pairs = in_pairs(load(at(queries, (query, dim))), load(at(queries, (query, dim + LANES))))
                store(at(queries, (query, dim // 2)), pairs)

        part = thread.rank * spans.private_parts if span.part == PRIVATE else span.part + kv_head * span.head_parts
        for segment in range(span.first_segment, span.end_segment):
            if segment < _seen_segments(span.position, window)[0]:
                continue
            _list_pages(pages, KEYS, pool, KEYS, kv_head, tables, span, segment)
            _list_pages(pages, VALUES, pool, VALUES, kv_head, tables, span, segment)
            if segment + 1 < span.end_segment:
                _list_pages(pages, _NEXT_KEYS, pool, KEYS, kv_head, tables, span, segment + 1)
            else:
                next_head, next_span = (task + 1) // len(pieces) % kv_heads, pieces[(task + 1) % len(pieces)]
                _list_pages(pages, _NEXT_KEYS, pool, KEYS, next_head, tables, next_span, next_span.first_segment)
            visible = span.position + 1 - segment * SEGMENT_TOKENS
            own = parts[part + segment, span.part_row * group :]
            _attend_segment(queries, span.rows * group, group, kv_format, visible, window, pages, scores, own)
        if span.part == PRIVATE:
            _merge(parts[part:], span, window, kv_head, group, head_dim, weights, out)

    while claim(thread, kv_heads * len(merges)):
        task = claimed(thread)
        kv_head, span = task // len(merges), merges[task % len(merges)]
        _merge(parts[span.part + kv_head * span.head_parts :], span, window, kv_head, group, head_dim, weights, out)


@compiled
def _list_pages(
    pages: NDArray[np.int64],
    slot: int,
    pool: KvPages,
    kind: int,
    kv_head: int,
    tables: Indices,
    span: Any,
    segment: int,
) -> None:
    """Past the end of the span's context, its last page stands in."""
    last = (span.position + span.rows - 1) // BLOCK_TOKENS
    for page in range(_SEGMENT_PAGES):
        pages[slot, page] = at(pool, (kind, kv_head, tables[span.sequence, min(segment * _SEGMENT_PAGES + page, last)]))


@compiled
def _attend_segment(
    queries: Floats,
    query_count: int,
    group: int,
    kv_format: PageFormat,
    visible: int,
    window: int,
    pages: NDArray[np.int64],
    scores: Floats,
    part: Floats,
) -> None:
    """The first `group` queries see `visible` of the segment's tokens, and each later group one more."""
    head_dim = kv_format.head_dim
    for first in range(0, query_count, TILE_ROWS):
        end = min(first + TILE_ROWS, query_count)
        # Memory stays busy throughout: scoring prefetches the values, and weighing them prefetches the next keys.
        keys, values = at(pages, (KEYS, 0)), at(pages, (VALUES, 0))
        after_keys, after_values = (values, at(pages, (_NEXT_KEYS, 0))) if first == 0 else (keys, values)
        most = min(visible + (end - 1) // group, SEGMENT_TOKENS)
        if most > 0:
            rows = at(queries, (first, 0))
            invoke(kv_format.score, (at(scores, (0, 0)), end - first, rows, most, keys, after_keys, head_dim))

        if not kv_format.soften:
            _weigh_floats(scores, first, end, group, kv_format, visible, window, pages, after_values, part)
        elif most > 0:
            for query in range(first, end if window or visible < SEGMENT_TOKENS else first):
                _hide_unseen(scores, query - first, visible + query // group, window, most)
            rows = at(scores, (0, 0))
            invoke(kv_format.soften, (rows, end - first, most, at(part, (first, _PEAK))))
            invoke(kv_format.weigh, (at(part, (first, 0)), end - first, rows, most, values, after_values, head_dim))


@compiled
def _weigh_floats(
    scores: Floats,
    first: int,
    end: int,
    group: int,
    kv_format: PageFormat,
    visible: int,
    window: int,
    pages: NDArray[np.int64],
    ahead: int,
    part: Floats,
) -> None:
    """Make the parts of queries `first` to `end` from their scores, on pages that are not of pairs."""
    for query in range(first, end):
        tokens = max(0, min(visible + query // group, SEGMENT_TOKENS))
        if kv_format.scales_offset:
            _apply_scales(scores, query - first, tokens, pages[KEYS], kv_format.scales_offset)
        _hide_unseen(scores, query - first, visible + query // group, window, tokens)
        part[query, _PEAK], part[query, _MASS] = _exponentiate(scores, query - first, tokens)
        if kv_format.scales_offset:
            _apply_scales(scores, query - first, tokens, pages[VALUES], kv_format.scales_offset)
        for dim in range(0, kv_format.head_dim, LANES):
            store(at(part, (query, dim)), splat(0.0))

    # A zero weight would not hide a NaN, so a token's value meets only the queries that can see it.
    weighed, values = 0, at(pages, (VALUES, 0))
    for query in range(first, end):
        tokens = min(visible + query // group, SEGMENT_TOKENS)
        if tokens > weighed:
            sums, weights = at(part, (query, 0)), at(scores, (query - first, 0))
            invoke(kv_format.weigh, (sums, end - query, weights, weighed, tokens, values, ahead, kv_format.head_dim))
            weighed = tokens


@compiled
def _hide_unseen(scores: Floats, row: int, seen: int, window: int, tokens: int) -> None:
    """Give the lowest score to all but the last `window` of the first `seen`, up to the end of the run of `tokens`."""
    for token in range(max(0, seen), -(-tokens // RUN_TOKENS) * RUN_TOKENS, LANES):
        store(at(scores, (row, token)), splat(-math.inf))
    for token in range(min(seen - window, tokens) if window else 0):
        scores[row, token] = -math.inf


@compiled
def _apply_scales(scores: Floats, row: int, tokens: int, pages: NDArray[np.int64], scales_offset: int) -> None:
    """The scale of an int8 key belongs in its score, and that of a value in its weight."""
    for token in range(0, tokens, LANES):
        place, scales = at(scores, (row, token)), pages[token // BLOCK_TOKENS] + scales_offset
        store(place, load(place) * load(scales + 4 * (token % BLOCK_TOKENS)))


@compiled
def _exponentiate(scores: Floats, row: int, tokens: int) -> tuple[float, float]:
    """Turn a row's first `tokens` scores into weights. Returns the highest score and the sum of the weights."""
    peaks = splat(-math.inf)
    for token in range(0, tokens, RUN_TOKENS):
        nearby = load(at(scores, (row, token)))
        for offset in range(LANES, RUN_TOKENS, LANES):
            nearby = maximum(load(at(scores, (row, token + offset))), nearby)
        peaks = maximum(nearby, peaks)
    peak = lane_maximum(peaks)
    masses = splat(0.0)
    for token in range(0, tokens, RUN_TOKENS):
        masses = masses + _exponentiate_run(at(scores, (row, token)), splat(peak))
    return peak, lane_sum(masses)


@instruction(VECTOR)
def _exponentiate_run(builder: ir.IRBuilder, address: ir.Value, peak: ir.Value) -> ir.Value:
    [run], offsets = pointers(builder, address), range(0, 4 * RUN_TOKENS, 4 * LANES)
    weights = emit.exp2s(builder, [builder.fsub(emit.load(builder, run, offset), peak) for offset in offsets])
    for offset, vector in zip(offsets, weights, strict=True):
        emit.store(builder, run, offset, vector)
    return reduce(builder.fadd, weights)


@compiled
def _seen_segments(position: int, window: int) -> tuple[int, int]:
    return max(0, position + 1 - window) // SEGMENT_TOKENS if window else 0, position // SEGMENT_TOKENS + 1


@compiled
def _merge(
    parts: Floats, span: Any, window: int, kv_head: int, group: int, head_dim: int, weights: Floats, out: Floats
) -> None:
    """Add up each query's parts, one for each segment, and write the result out in tile order."""
    _find_weights(parts, span, window, group, weights)
    index = 0
    for row in range(span.rows):
        first, end = _seen_segments(span.position + row, window)
        for head in range(group):
            query, column = (span.part_row + row) * group + head, (kv_head * group + head) * head_dim
            mass = 0.0
            for part in range(first, end):
                mass += weights[index + part - first] * parts[part, query, _MASS]
            scale = splat(1 / np.float32(mass))
            for dim in range(0, head_dim, LANES):
                total = splat(0.0)
                for part in range(first, end):
                    total = fma(splat(weights[index + part - first]), load(at(parts, (part, query, dim))), total)
                if head_dim % LANES == 0:
                    store(at(out, tiled(span.out_row + row, column + dim)), total * scale)
                else:
                    store(at(parts, (first, query, dim)), total * scale)
                    for lane in range(dim, min(dim + LANES, head_dim)):
                        out[tiled(span.out_row + row, column + lane)] = parts[first, query, lane]
            index += end - first


@compiled
def _find_weights(parts: Floats, span: Any, window: int, group: int, weights: Floats) -> None:
    """The weight of each part of each query, side by side so that one vector exponentiates many."""
    index = 0
    for row in range(span.rows):
        first, end = _seen_segments(span.position + row, window)
        for query in range((span.part_row + row) * group, (span.part_row + row + 1) * group):
            peak = parts[first, query, _PEAK]
            for part in range(first + 1, end):
                peak = max(peak, parts[part, query, _PEAK])
            for part in range(first, end):
                weights[index] = parts[part, query, _PEAK] - peak
                index += 1
    for start in range(0, index, LANES):
        store(at(weights, (start,)), exp2(load(at(weights, (start,)))))
