"""The KV pages on a CPU: their layout, and the routines that write and read them.

A key page is [head_dim, BLOCK_TOKENS]. A value page is a series of panels of [BLOCK_TOKENS, TILE_COLUMNS], of which the
last may be narrower. So both of attention's products run on the register tile, and read consecutive memory:
`score_tiles` multiplies queries by keys, and `value_tiles` weights by values. In INT8, a float32 scale for each token
follows the page.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import NDArray

from kvgate.engine.kernels.cpu import emit
from kvgate.engine.kernels.cpu.emit import FLOAT, I32, I64, advance, loop, pointers
from kvgate.engine.kernels.cpu.formats import BITS, LARGEST_CODE, LEAST_PEAK, Format, narrow, widen, widen_pair
from kvgate.engine.kernels.cpu.memory import reserve
from kvgate.engine.kernels.cpu.routines import routine
from kvgate.engine.kernels.cpu.target import LANES, LINE_FLOATS, TILE_COLUMNS
from kvgate.engine.kernels.cpu.tiles import Tile, heights
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

KEYS, VALUES = 0, 1
KvPages = NDArray[np.uint8]


# Floats between rows of attention's buffers. A constant, so that one register addresses every row;
# an odd number of cache lines, so that the rows fall in different cache sets.
ATTENTION_STRIDE = 256 + LINE_FLOATS
RUN_TOKENS = 4 * LANES  # scores that are exponentiated together

_PANEL_ITEMS = BLOCK_TOKENS * TILE_COLUMNS

_STREAMS = 4  # pages that are prefetched at once
_GROUP_TOKENS = _STREAMS * BLOCK_TOKENS
_PAGE_TURNS = BLOCK_TOKENS // _STREAMS


class PageFormat(NamedTuple):
    """The size of a KV page in one storage format, and the routines that read and write it."""

    head_dim: int
    page_bytes: int
    scales_offset: int  # in a page, or 0 if it has none
    write: int  # this and the rest are routines
    score: int
    weigh: int
    soften: int = 0  # only for pages of pairs


def page_format(head_dim: int, stored: Format) -> PageFormat:
    size_bytes = BLOCK_TOKENS * head_dim * BITS[stored] // 8
    sizes = (size_bytes + 4 * BLOCK_TOKENS, size_bytes) if stored == Format.INT8 else (size_bytes, 0)
    return PageFormat(head_dim, *sizes, *(routine(each, stored) for each in (write_token, score_tiles, value_tiles)))


def new_pool(config: ModelConfig, page_bytes: int, blocks: int) -> KvPages:
    """Indexed as [layers, 2, kv_heads, blocks, bytes in a page].

    A block's pages lie together, so that the pool becomes resident a little at a time. After them comes a spare page,
    which spreads one head's pages over the cache sets and lets a tile read past the end of the last.
    """
    blocks = max(blocks, 2)  # with fewer the view could be contiguous, which numba would compile for again
    pages = (config.layers, 2, config.kv_heads)
    memory = reserve(blocks * (math.prod(pages) + 1) * page_bytes).reshape(blocks, -1, page_bytes)
    return np.moveaxis(memory[:, :-1].reshape(blocks, *pages, page_bytes), 0, 3)


def by_block(pool: KvPages) -> KvPages:
    """The same memory as [blocks, bytes in a block], without the spare pages."""
    return np.moveaxis(pool, 3, 0).reshape(pool.shape[3], -1)


def write_token(
    builder: ir.IRBuilder,
    stored: Format,
    key: ir.Value,
    value: ir.Value,
    key_page: ir.Value,
    value_page: ir.Value,
    token: ir.Value,
    head_dim: ir.Value,
) -> None:
    """Store one head's key and value at `token` in their pages."""
    key, value, key_page, value_page = pointers(builder, key, value, key_page, value_page)
    item_bytes = BITS[stored] // 8

    def key_place(dim: ir.Value) -> ir.Value:
        return builder.add(builder.mul(dim, I64(BLOCK_TOKENS)), token)

    def value_place(dim: ir.Value) -> ir.Value:
        panel, column = builder.udiv(dim, I64(TILE_COLUMNS)), builder.urem(dim, I64(TILE_COLUMNS))
        row = builder.mul(token, panel_width(builder, head_dim, panel))
        return builder.add(builder.mul(panel, I64(_PANEL_ITEMS)), builder.add(row, column))

    for source, page, place, stride in (key, key_page, key_place, BLOCK_TOKENS), (value, value_page, value_place, 1):
        factor = FLOAT(1)
        if stored == Format.INT8:
            peak = _peak(builder, source, head_dim)
            scale = advance(builder, advance(builder, page, head_dim, BLOCK_TOKENS), token, 4)
            emit.store(builder, scale, 0, builder.fdiv(peak, FLOAT(LARGEST_CODE)))
            factor = builder.fdiv(FLOAT(LARGEST_CODE), peak)

        vectors = builder.udiv(head_dim, I64(LANES))
        with cgutils.for_range(builder, vectors) as vector:
            dim = builder.mul(vector.index, I64(LANES))
            numbers = emit.load(builder, advance(builder, source, dim, 4), 0)
            items = narrow(builder, stored, builder.fmul(numbers, emit.splat(builder, factor)))
            target = advance(builder, page, place(dim), item_bytes)
            for lane in range(LANES):
                emit.store(builder, target, lane * stride * item_bytes, builder.extract_element(items, I32(lane)))
        with cgutils.for_range(builder, head_dim, builder.mul(vectors, I64(LANES))) as rest:
            number = emit.load(builder, advance(builder, source, rest.index, 4), 0, FLOAT)
            items = narrow(builder, stored, emit.splat(builder, builder.fmul(number, factor)))
            target = advance(builder, page, place(rest.index), item_bytes)
            emit.store(builder, target, 0, builder.extract_element(items, I32(0)))


def _peak(builder: ir.IRBuilder, source: ir.Value, count: ir.Value) -> ir.Value:
    """The largest magnitude, or NaN if there is one. Without their signs, floats are in the order of their bits."""
    peak = cgutils.alloca_once_value(builder, builder.bitcast(FLOAT(LEAST_PEAK), I32))
    with loop(builder, I64(0), count) as index:
        bits = builder.and_(emit.load(builder, advance(builder, source, index, 4), 0, I32), I32(2**31 - 1))
        builder.store(emit.call(builder, "llvm.smax.i32", I32, builder.load(peak), bits), peak)
    return builder.bitcast(builder.load(peak), FLOAT)


def score_tiles(
    builder: ir.IRBuilder,
    stored: Format,
    scores: ir.Value,
    height: ir.Value,
    queries: ir.Value,
    tokens: ir.Value,
    pages: ir.Value,
    aheads: ir.Value,
    head_dim: ir.Value,
) -> None:
    """scores[height, tokens] = queries[height, head_dim] @ keys, in whole tiles.

    `pages` lists the addresses of key pages. `aheads` lists pages to prefetch.
    """
    scores, queries, pages, aheads = pointers(builder, scores, queries, pages, aheads)
    item_bytes = BITS[stored] // 8
    turns = builder.udiv(head_dim, I64(_STREAMS))

    def add_dim(tile: Tile, keys: list[ir.Value], dim: ir.Value) -> None:
        vectors = [widen(builder, stored, advance(builder, run, dim, item_bytes * BLOCK_TOKENS), 0) for run in keys]
        tile.accumulate(advance(builder, queries, dim, 4), ATTENTION_STRIDE, vectors)

    for rows in heights(builder, height):
        with loop(builder, I64(0), count_of(builder, tokens, TILE_COLUMNS)) as index:
            first, tile, keys = builder.mul(index, I64(TILE_COLUMNS)), Tile(builder, rows), []
            for token in (first, builder.add(first, I64(LANES))):
                page = listed(builder, pages, builder.udiv(token, I64(BLOCK_TOKENS)))
                keys.append(advance(builder, page, builder.urem(token, I64(BLOCK_TOKENS)), item_bytes))
            first_piece = builder.mul(builder.urem(index, I64(_GROUP_TOKENS // TILE_COLUMNS)), turns)
            prefetch = _prefetcher(builder, stored, aheads, first, first_piece)
            has_turns = builder.icmp_signed(">", turns, I64(0))
            with builder.if_then(has_turns, likely=True), loop(builder, I64(0), turns) as turn:
                prefetch(turn)
                for place in range(_STREAMS):
                    add_dim(tile, keys, builder.add(builder.mul(turn, I64(_STREAMS)), I64(place)))
            rest = builder.mul(turns, I64(_STREAMS))
            has_rest = builder.icmp_signed("<", rest, head_dim)
            with builder.if_then(has_rest, likely=False), loop(builder, rest, head_dim) as dim:
                add_dim(tile, keys, dim)
            tile.write(advance(builder, scores, first, 4), ATTENTION_STRIDE)


def value_tiles(
    builder: ir.IRBuilder,
    stored: Format,
    sums: ir.Value,
    height: ir.Value,
    weights: ir.Value,
    start: ir.Value,
    end: ir.Value,
    pages: ir.Value,
    aheads: ir.Value,
    head_dim: ir.Value,
) -> None:
    """sums[height, head_dim] += weights[height, start:end] @ values[start:end], reading no other token.

    `pages` lists the addresses of value pages. `aheads` lists pages to prefetch.
    """
    sums, weights, pages, aheads = pointers(builder, sums, weights, pages, aheads)
    item_bytes = BITS[stored] // 8

    def add_token(tile: Tile, values: ir.Value, width: ir.Value, factors: ir.Value, token: ir.Value) -> None:
        source = advance(builder, values, builder.mul(token, width), item_bytes)
        tile.accumulate(advance(builder, factors, token, 4), ATTENTION_STRIDE, widen_pair(builder, stored, source))

    for rows in heights(builder, height):
        with loop(builder, I64(0), count_of(builder, head_dim, TILE_COLUMNS)) as index:
            tile, place = Tile(builder, rows), advance(builder, sums, index, 4 * TILE_COLUMNS)
            width = panel_width(builder, head_dim, index)
            tile.read(place, ATTENTION_STRIDE)
            with loop(builder, builder.udiv(start, I64(BLOCK_TOKENS)), count_of(builder, end, BLOCK_TOKENS)) as page:
                values = advance(builder, listed(builder, pages, page), index, item_bytes * _PANEL_ITEMS)
                before = builder.mul(page, I64(BLOCK_TOKENS))
                factors = advance(builder, weights, before, 4)
                first = emit.call(builder, "llvm.smax.i64", I64, builder.sub(start, before), I64(0))
                last = emit.call(builder, "llvm.smin.i64", I64, builder.sub(end, before), I64(BLOCK_TOKENS))
                is_whole = builder.icmp_signed("==", builder.sub(last, first), I64(BLOCK_TOKENS))
                with builder.if_else(is_whole, likely=True) as (whole, partial):
                    with whole:
                        rank = builder.add(builder.mul(index, I64(_STREAMS)), builder.urem(page, I64(_STREAMS)))
                        prefetch = _prefetcher(builder, stored, aheads, before, builder.mul(rank, I64(_PAGE_TURNS)))
                        with loop(builder, I64(0), I64(_PAGE_TURNS)) as turn:
                            prefetch(turn)
                            for step in range(_STREAMS):
                                token = builder.add(builder.mul(turn, I64(_STREAMS)), I64(step))
                                add_token(tile, values, width, factors, token)
                    with partial, loop(builder, first, last) as token:
                        add_token(tile, values, width, factors, token)
            tile.write(place, ATTENTION_STRIDE)


def panel_width(builder: ir.IRBuilder, head_dim: ir.Value, panel: ir.Value) -> ir.Value:
    left = builder.sub(head_dim, builder.mul(panel, I64(TILE_COLUMNS)))
    return emit.call(builder, "llvm.smin.i64", I64, left, I64(TILE_COLUMNS))


def count_of(builder: ir.IRBuilder, items: ir.Value, size: int) -> ir.Value:
    return builder.udiv(builder.add(items, I64(size - 1)), I64(size))


def _prefetcher(
    builder: ir.IRBuilder, stored: Format, aheads: ir.Value, token: ir.Value, first_piece: ir.Value
) -> Callable[[ir.Value], None]:
    """Pages are fetched in groups of `_STREAMS`: each turn of a loop takes the next `TILE_COLUMNS` numbers of each."""
    piece_bytes = TILE_COLUMNS * BITS[stored] // 8
    group = advance(builder, aheads, builder.udiv(token, I64(_GROUP_TOKENS)), 8 * _STREAMS)
    pages = [listed(builder, group, I64(index)) for index in range(_STREAMS)]

    def prefetch(turn: ir.Value) -> None:
        for page in pages:
            emit.prefetch(builder, advance(builder, page, builder.add(first_piece, turn), piece_bytes), piece_bytes)

    return prefetch


def listed(builder: ir.IRBuilder, addresses: ir.Value, index: ir.Value) -> ir.Value:
    return pointers(builder, emit.load(builder, advance(builder, addresses, index, 8), 0, I64))[0]
