"""The register tile applied to KV pages: queries times keys, and weights times values."""

from collections.abc import Callable

from llvmlite import ir

from kvgate.engine.kernels.cpu.formats import BITS, Format, widen, widen_pair
from kvgate.engine.kernels.cpu.target import LANES, LINE_FLOATS, TILE_COLUMNS
from kvgate.engine.kernels.cpu.tiles import STREAMS, Tile, advance, emit_load, emit_prefetch, heights, loop, pointers
from kvgate.engine.kernels.cpu.vectors import I64, call
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

# Floats between rows of attention's buffers. A constant, so that one register addresses every row;
# an odd number of cache lines, so that the rows fall in different cache sets.
ATTENTION_STRIDE = 256 + LINE_FLOATS

PANEL_ITEMS = BLOCK_TOKENS * TILE_COLUMNS

_GROUP_TOKENS = STREAMS * BLOCK_TOKENS
_PAGE_TURNS = BLOCK_TOKENS // STREAMS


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
    turns = builder.udiv(head_dim, I64(STREAMS))

    def add_dim(tile: Tile, keys: list[ir.Value], dim: ir.Value) -> None:
        vectors = [widen(builder, stored, advance(builder, run, dim, item_bytes * BLOCK_TOKENS), 0) for run in keys]
        tile.accumulate(advance(builder, queries, dim, 4), ATTENTION_STRIDE, vectors)

    for rows in heights(builder, height):
        with loop(builder, I64(0), _count(builder, tokens, TILE_COLUMNS)) as index:
            first, tile, keys = builder.mul(index, I64(TILE_COLUMNS)), Tile(builder, rows), []
            for token in (first, builder.add(first, I64(LANES))):
                page = _listed(builder, pages, builder.udiv(token, I64(BLOCK_TOKENS)))
                keys.append(advance(builder, page, builder.urem(token, I64(BLOCK_TOKENS)), item_bytes))
            first_piece = builder.mul(builder.urem(index, I64(_GROUP_TOKENS // TILE_COLUMNS)), turns)
            prefetch = _prefetcher(builder, stored, aheads, first, first_piece)
            with (
                builder.if_then(builder.icmp_signed(">", turns, I64(0)), likely=True),
                loop(builder, I64(0), turns) as turn,
            ):
                prefetch(turn)
                for place in range(STREAMS):
                    add_dim(tile, keys, builder.add(builder.mul(turn, I64(STREAMS)), I64(place)))
            rest = builder.mul(turns, I64(STREAMS))
            with (
                builder.if_then(builder.icmp_signed("<", rest, head_dim), likely=False),
                loop(builder, rest, head_dim) as dim,
            ):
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
        with loop(builder, I64(0), _count(builder, head_dim, TILE_COLUMNS)) as index:
            tile, place = Tile(builder, rows), advance(builder, sums, index, 4 * TILE_COLUMNS)
            width = panel_width(builder, head_dim, index)
            tile.read(place, ATTENTION_STRIDE)
            with loop(builder, builder.udiv(start, I64(BLOCK_TOKENS)), _count(builder, end, BLOCK_TOKENS)) as page:
                values = advance(builder, _listed(builder, pages, page), index, item_bytes * PANEL_ITEMS)
                before = builder.mul(page, I64(BLOCK_TOKENS))
                factors = advance(builder, weights, before, 4)
                first = call(builder, "llvm.smax.i64", I64, builder.sub(start, before), I64(0))
                last = call(builder, "llvm.smin.i64", I64, builder.sub(end, before), I64(BLOCK_TOKENS))
                is_whole = builder.icmp_signed("==", builder.sub(last, first), I64(BLOCK_TOKENS))
                with builder.if_else(is_whole, likely=True) as (whole, partial):
                    with whole:
                        rank = builder.add(builder.mul(index, I64(STREAMS)), builder.urem(page, I64(STREAMS)))
                        prefetch = _prefetcher(builder, stored, aheads, before, builder.mul(rank, I64(_PAGE_TURNS)))
                        with loop(builder, I64(0), I64(_PAGE_TURNS)) as turn:
                            prefetch(turn)
                            for step in range(STREAMS):
                                add_token(
                                    tile,
                                    values,
                                    width,
                                    factors,
                                    builder.add(builder.mul(turn, I64(STREAMS)), I64(step)),
                                )
                    with partial, loop(builder, first, last) as token:
                        add_token(tile, values, width, factors, token)
            tile.write(place, ATTENTION_STRIDE)


def panel_width(builder: ir.IRBuilder, head_dim: ir.Value, panel: ir.Value) -> ir.Value:
    return call(
        builder, "llvm.smin.i64", I64, builder.sub(head_dim, builder.mul(panel, I64(TILE_COLUMNS))), I64(TILE_COLUMNS)
    )


def _count(builder: ir.IRBuilder, items: ir.Value, size: int) -> ir.Value:
    return builder.udiv(builder.add(items, I64(size - 1)), I64(size))


def _prefetcher(
    builder: ir.IRBuilder, stored: Format, aheads: ir.Value, token: ir.Value, first_piece: ir.Value
) -> Callable[[ir.Value], None]:
    """Pages are fetched in groups of `STREAMS`: each turn of a loop takes the next `TILE_COLUMNS` numbers of each."""
    piece_bytes = TILE_COLUMNS * BITS[stored] // 8
    group = advance(builder, aheads, builder.udiv(token, I64(_GROUP_TOKENS)), 8 * STREAMS)
    pages = [_listed(builder, group, I64(index)) for index in range(STREAMS)]

    def prefetch(turn: ir.Value) -> None:
        for page in pages:
            emit_prefetch(builder, advance(builder, page, builder.add(first_piece, turn), piece_bytes), piece_bytes)

    return prefetch


def _listed(builder: ir.IRBuilder, addresses: ir.Value, index: ir.Value) -> ir.Value:
    return pointers(builder, emit_load(builder, advance(builder, addresses, index, 8), 0, I64))[0]
