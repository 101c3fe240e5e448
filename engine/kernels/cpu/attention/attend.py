"""Causal attention over pages, read in place.

A tile's rows are queries: the heads that share a KV head, for one token after another.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgate.engine.kernels.cpu.attention.pool import KEYS, VALUES, PageFormat, Pages
from kvgate.engine.kernels.cpu.attention.softmax import MASS, PEAK, exponentiate, first_seen_segment, merge
from kvgate.engine.kernels.cpu.attention.spans import PRIVATE, SEGMENT_TOKENS, Spans, span_rows
from kvgate.engine.kernels.cpu.attention.tiles import ATTENTION_STRIDE
from kvgate.engine.kernels.cpu.jit import compiled
from kvgate.engine.kernels.cpu.memory import Floats, Indices, zeros
from kvgate.engine.kernels.cpu.routines import invoke
from kvgate.engine.kernels.cpu.target import LANES, TILE_ROWS
from kvgate.engine.kernels.cpu.threads import Member, claim, claimed
from kvgate.engine.kernels.cpu.vectors import LOG2_E, at, load, splat, store, times
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

_NEXT_KEYS = 2
_SEGMENT_PAGES = SEGMENT_TOKENS // BLOCK_TOKENS


class Scratch(NamedTuple):
    queries: Floats  # [threads, queries in a span, ATTENTION_STRIDE]
    scores: Floats  # [threads, TILE_ROWS, ATTENTION_STRIDE]
    pages: NDArray[np.int64]  # [threads, 3, pages in a segment] addresses of KEYS, VALUES and _NEXT_KEYS
    parts: Floats  # [parts, queries in a span, ATTENTION_STRIDE]


def new_scratch(config: ModelConfig, threads: int, parts: int) -> Scratch:
    queries = span_rows(config) * config.heads // config.kv_heads
    return Scratch(
        queries=zeros(threads, queries, ATTENTION_STRIDE),
        scores=zeros(threads, TILE_ROWS, ATTENTION_STRIDE),
        pages=np.zeros((threads, 3, _SEGMENT_PAGES), np.int64),
        parts=zeros(parts, queries, ATTENTION_STRIDE),
    )


@compiled
def attend(
    member: Member,
    spans: Spans,
    qkv: Floats,
    heads: int,
    window: int,
    pool: Pages,
    form: PageFormat,
    tables: Indices,
    out: Floats,
    scratch: Scratch,
) -> None:
    """Two phases: attention of the queries in `qkv` over one layer's `pool`, into `out` in tile order.

    Unless `window` is 0, a query sees at most that many positions.
    """
    kv_heads, head_dim = pool.shape[1], form.head_dim
    group = heads // kv_heads
    queries, scores, pages = scratch.queries[member.rank], scratch.scores[member.rank], scratch.pages[member.rank]
    parts, pieces, merges = scratch.parts, spans.pieces, spans.merges
    scale = splat(LOG2_E / math.sqrt(head_dim))  # scores are powers of two

    while claim(member, kv_heads * len(pieces)):
        task = claimed(member)
        kv_head, span = task // len(pieces), pieces[task % len(pieces)]
        for query in range(span.rows * group):
            row, head = spans.rows[span.row + query // group], kv_head * group + query % group
            for dim in range(0, head_dim, LANES):
                store(at(queries, (query, dim)), times(load(at(qkv, (row, head * head_dim + dim))), scale))

        part = member.rank * spans.private_parts if span.part == PRIVATE else span.part + kv_head * span.head_parts
        for segment in range(span.first_segment, span.end_segment):
            if segment < first_seen_segment(span.position, window):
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
            _attend_segment(queries, span.rows * group, group, form, visible, window, pages, scores, own)
        if span.part == PRIVATE:
            merge(parts, part, span, window, kv_head, group, head_dim, out)

    while claim(member, kv_heads * len(merges)):
        task = claimed(member)
        kv_head, span = task // len(merges), merges[task % len(merges)]
        merge(parts, span.part + kv_head * span.head_parts, span, window, kv_head, group, head_dim, out)


@compiled
def _list_pages(
    pages: NDArray[np.int64], slot: int, pool: Pages, kind: int, kv_head: int, tables: Indices, span: Any, segment: int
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
    form: PageFormat,
    visible: int,
    window: int,
    pages: NDArray[np.int64],
    scores: Floats,
    part: Floats,
) -> None:
    """The first `group` queries see `visible` of the segment's tokens, and each later group one more."""
    head_dim = form.head_dim
    for first in range(0, query_count, TILE_ROWS):
        end = min(first + TILE_ROWS, query_count)
        # Memory stays busy throughout: scoring prefetches the values, and weighing them prefetches the next keys.
        keys, values = at(pages, (KEYS, 0)), at(pages, (VALUES, 0))
        after_keys, after_values = (values, at(pages, (_NEXT_KEYS, 0))) if first == 0 else (keys, values)
        most = min(visible + (end - 1) // group, SEGMENT_TOKENS)
        if most > 0:
            rows = at(queries, (first, 0))
            invoke(form.score, (at(scores, (0, 0)), end - first, rows, most, keys, after_keys, head_dim))

        for query in range(first, end):
            tokens = max(0, min(visible + query // group, SEGMENT_TOKENS))
            if form.scales_offset:
                _apply_scales(scores, query - first, tokens, pages[KEYS], form.scales_offset)
            for token in range(min(visible + query // group - window, tokens) if window else 0):
                scores[query - first, token] = -math.inf
            part[query, PEAK], part[query, MASS] = exponentiate(scores, query - first, tokens)
            if form.scales_offset:
                _apply_scales(scores, query - first, tokens, pages[VALUES], form.scales_offset)
            for dim in range(0, head_dim, LANES):
                store(at(part, (query, dim)), splat(0.0))

        # A zero weight would not hide a NaN, so a token's value meets only the queries that can see it.
        weighed = 0
        for query in range(first, end):
            tokens = min(visible + query // group, SEGMENT_TOKENS)
            if tokens > weighed:
                sums, weights = at(part, (query, 0)), at(scores, (query - first, 0))
                invoke(form.weigh, (sums, end - query, weights, weighed, tokens, values, after_values, head_dim))
                weighed = tokens


@compiled
def _apply_scales(scores: Floats, row: int, tokens: int, pages: NDArray[np.int64], scales_offset: int) -> None:
    """The scale of an int8 key belongs in its score, and that of a value in its weight."""
    for token in range(0, tokens, LANES):
        place, scales = at(scores, (row, token)), pages[token // BLOCK_TOKENS] + scales_offset
        store(place, times(load(place), load(scales + 4 * (token % BLOCK_TOKENS))))
