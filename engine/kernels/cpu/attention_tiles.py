"""The register tile applied to KV pages: queries times keys, and weights times values."""

from collections.abc import Iterator, Sequence

import numba
from llvmlite import ir
from numba.core import cgutils

from kvgate.engine.kernels.cpu.jit import instruction
from kvgate.engine.kernels.cpu.target import LANES, LINE_FLOATS, TILE_COLUMNS
from kvgate.engine.kernels.cpu.tiles import (
    HEIGHTS,
    STREAMS,
    Tile,
    advance,
    cases,
    emit_load,
    emit_prefetch,
    load_pair,
    loop,
    pointers,
)
from kvgate.engine.kernels.cpu.vectors import I64, call
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

# Floats between rows of attention's buffers. A constant, so that one register addresses every row;
# an odd number of cache lines, so that the rows fall in different cache sets.
ATTENTION_STRIDE = 256 + LINE_FLOATS

_GROUP_TOKENS = STREAMS * BLOCK_TOKENS


@instruction(numba.void)
def score_tile(
    builder: ir.IRBuilder,
    scores: ir.Value,
    height: ir.Value,
    queries: ir.Value,
    first: ir.Value,
    pages: ir.Value,
    aheads: ir.Value,
    head_dim: ir.Value,
) -> None:
    """scores[height, TILE_COLUMNS] = queries[height, head_dim] @ the keys of the tokens from `first` on.

    `pages` lists the addresses of pages of [head_dim, BLOCK_TOKENS]. Unless `aheads` is 0, it lists pages to prefetch.
    """
    scores, queries, pages, aheads = pointers(builder, scores, queries, pages, aheads)
    keys = []
    for token in (first, builder.add(first, I64(LANES))):
        page = _listed(builder, pages, builder.udiv(token, I64(BLOCK_TOKENS)))
        keys.append(advance(builder, page, builder.urem(token, I64(BLOCK_TOKENS)), 4))
    first_piece = builder.mul(builder.udiv(builder.urem(first, I64(_GROUP_TOKENS)), I64(TILE_COLUMNS)), head_dim)
    for tile in _tiles(builder, height):
        with loop(builder, I64(0), builder.udiv(head_dim, I64(2))) as pair:
            dims = [builder.add(builder.mul(pair, I64(2)), I64(index)) for index in range(2)]
            _prefetch_pieces(builder, aheads, first, [builder.add(first_piece, dim) for dim in dims])
            for dim in dims:
                vectors = [emit_load(builder, advance(builder, run, dim, 4 * BLOCK_TOKENS), 0) for run in keys]
                tile.accumulate(advance(builder, queries, dim, 4), ATTENTION_STRIDE, vectors)
        tile.write(scores, ATTENTION_STRIDE)


@instruction(numba.void)
def value_tile(
    builder: ir.IRBuilder,
    sums: ir.Value,
    height: ir.Value,
    weights: ir.Value,
    start: ir.Value,
    end: ir.Value,
    column: ir.Value,
    pages: ir.Value,
    aheads: ir.Value,
    head_dim: ir.Value,
) -> None:
    """sums[height, TILE_COLUMNS] += weights[height, start:end] @ values[start:end, column:], reading no other token.

    `pages` lists the addresses of pages of [BLOCK_TOKENS, head_dim]. Unless `aheads` is 0, it lists pages to prefetch.
    """
    sums, weights, pages, aheads = pointers(builder, sums, weights, pages, aheads)
    page_count = builder.udiv(builder.add(end, I64(BLOCK_TOKENS - 1)), I64(BLOCK_TOKENS))
    first_piece = builder.mul(builder.udiv(column, I64(TILE_COLUMNS)), I64(_GROUP_TOKENS))
    for tile in _tiles(builder, height):
        tile.read(sums, ATTENTION_STRIDE)
        with loop(builder, builder.udiv(start, I64(BLOCK_TOKENS)), page_count) as page:
            values = advance(builder, _listed(builder, pages, page), column, 4)
            before = builder.mul(page, I64(BLOCK_TOKENS))
            page_piece = builder.add(first_piece, builder.urem(before, I64(_GROUP_TOKENS)))
            first = call(builder, "llvm.smax.i64", I64, builder.sub(start, before), I64(0))
            last = call(builder, "llvm.smin.i64", I64, builder.sub(end, before), I64(BLOCK_TOKENS))
            with loop(builder, first, last) as token:
                _prefetch_pieces(builder, aheads, before, [builder.add(page_piece, token)])
                vectors = load_pair(builder, advance(builder, values, builder.mul(token, head_dim), 4))
                tile.accumulate(advance(builder, weights, builder.add(before, token), 4), ATTENTION_STRIDE, vectors)
        tile.write(sums, ATTENTION_STRIDE)


def _tiles(builder: ir.IRBuilder, height: ir.Value) -> Iterator[Tile]:
    return (Tile(builder, rows) for rows in cases(builder, height, HEIGHTS))


def _prefetch_pieces(builder: ir.IRBuilder, aheads: ir.Value, token: ir.Value, pieces: Sequence[ir.Value]) -> None:
    """Pages are fetched in groups of `STREAMS`, a piece of `TILE_COLUMNS` floats from each in rotation."""
    with builder.if_then(cgutils.is_not_null(builder, aheads)):
        group = advance(builder, aheads, builder.udiv(token, I64(_GROUP_TOKENS)), 8 * STREAMS)
        for piece in pieces:
            page = _listed(builder, group, builder.urem(piece, I64(STREAMS)))
            emit_prefetch(
                builder, advance(builder, page, builder.udiv(piece, I64(STREAMS)), 4 * TILE_COLUMNS), 4 * TILE_COLUMNS
            )


def _listed(builder: ir.IRBuilder, addresses: ir.Value, index: ir.Value) -> ir.Value:
    return pointers(builder, emit_load(builder, advance(builder, addresses, index, 8), 0, I64))[0]
