"""The register tile applied to KV pages: queries times keys, and weights times values."""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from kvgate.engine.kernels.cpu.formats import BITS, Format, widen, widen_pair
from kvgate.engine.kernels.cpu.target import LANES, LINE_FLOATS, TILE_COLUMNS
from kvgate.engine.kernels.cpu.tiles import STREAMS, Tile, advance, emit_load, emit_prefetch, heights, loop, pointers
from kvgate.engine.kernels.cpu.vectors import I64, call
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

# Floats between rows of attention's buffers. A constant, so that one register addresses every row;
# an odd number of cache lines, so that the rows fall in different cache sets.
ATTENTION_STRIDE = 256 + LINE_FLOATS

_GROUP_TOKENS = STREAMS * BLOCK_TOKENS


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

    `pages` lists the addresses of pages of [head_dim, BLOCK_TOKENS]. Unless `aheads` is 0, it lists pages to prefetch.
    """
    scores, queries, pages, aheads = pointers(builder, scores, queries, pages, aheads)
    item_bytes = BITS[stored] // 8
    for rows in heights(builder, height):
        with loop(builder, I64(0), _count(builder, tokens, TILE_COLUMNS)) as index:
            first, tile, keys = builder.mul(index, I64(TILE_COLUMNS)), Tile(builder, rows), []
            for token in (first, builder.add(first, I64(LANES))):
                page = _listed(builder, pages, builder.udiv(token, I64(BLOCK_TOKENS)))
                keys.append(advance(builder, page, builder.urem(token, I64(BLOCK_TOKENS)), item_bytes))
            first_piece = builder.mul(builder.urem(index, I64(_GROUP_TOKENS // TILE_COLUMNS)), head_dim)
            with loop(builder, I64(0), builder.udiv(head_dim, I64(2))) as pair:
                dims = [builder.add(builder.mul(pair, I64(2)), I64(place)) for place in range(2)]
                _prefetch_pieces(builder, stored, aheads, first, [builder.add(first_piece, dim) for dim in dims])
                for dim in dims:
                    sources = [advance(builder, run, dim, item_bytes * BLOCK_TOKENS) for run in keys]
                    vectors = [widen(builder, stored, source, 0) for source in sources]
                    tile.accumulate(advance(builder, queries, dim, 4), ATTENTION_STRIDE, vectors)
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

    `pages` lists the addresses of pages of [BLOCK_TOKENS, head_dim]. Unless `aheads` is 0, it lists pages to prefetch.
    """
    sums, weights, pages, aheads = pointers(builder, sums, weights, pages, aheads)
    item_bytes = BITS[stored] // 8
    for rows in heights(builder, height):
        with loop(builder, I64(0), _count(builder, head_dim, TILE_COLUMNS)) as index:
            tile, place = Tile(builder, rows), advance(builder, sums, index, 4 * TILE_COLUMNS)
            first_piece = builder.mul(index, I64(_GROUP_TOKENS))
            tile.read(place, ATTENTION_STRIDE)
            with loop(builder, builder.udiv(start, I64(BLOCK_TOKENS)), _count(builder, end, BLOCK_TOKENS)) as page:
                values = advance(builder, _listed(builder, pages, page), index, item_bytes * TILE_COLUMNS)
                before = builder.mul(page, I64(BLOCK_TOKENS))
                page_piece = builder.add(first_piece, builder.urem(before, I64(_GROUP_TOKENS)))
                first = call(builder, "llvm.smax.i64", I64, builder.sub(start, before), I64(0))
                last = call(builder, "llvm.smin.i64", I64, builder.sub(end, before), I64(BLOCK_TOKENS))
                with loop(builder, first, last) as token:
                    _prefetch_pieces(builder, stored, aheads, before, [builder.add(page_piece, token)])
                    source = advance(builder, values, builder.mul(token, head_dim), item_bytes)
                    factors = advance(builder, weights, builder.add(before, token), 4)
                    tile.accumulate(factors, ATTENTION_STRIDE, widen_pair(builder, stored, source))
            tile.write(place, ATTENTION_STRIDE)


def _count(builder: ir.IRBuilder, items: ir.Value, size: int) -> ir.Value:
    return builder.udiv(builder.add(items, I64(size - 1)), I64(size))


def _prefetch_pieces(
    builder: ir.IRBuilder, stored: Format, aheads: ir.Value, token: ir.Value, pieces: Sequence[ir.Value]
) -> None:
    """Pages are fetched in groups of `STREAMS`, a piece of `TILE_COLUMNS` numbers from each in rotation."""
    piece_bytes = TILE_COLUMNS * BITS[stored] // 8
    with builder.if_then(cgutils.is_not_null(builder, aheads)):
        group = advance(builder, aheads, builder.udiv(token, I64(_GROUP_TOKENS)), 8 * STREAMS)
        for piece in pieces:
            page = _listed(builder, group, builder.urem(piece, I64(STREAMS)))
            emit_prefetch(builder, advance(builder, page, builder.udiv(piece, I64(STREAMS)), piece_bytes), piece_bytes)


def _listed(builder: ir.IRBuilder, addresses: ir.Value, index: ir.Value) -> ir.Value:
    return pointers(builder, emit_load(builder, advance(builder, addresses, index, 8), 0, I64))[0]
