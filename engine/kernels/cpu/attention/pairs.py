"""KV pages of bfloat16 pairs, on which both of attention's products are dot-product instructions.

A word of a key page holds two consecutive dimensions of a token, and a word of a value page holds one dimension of two
consecutive tokens. Otherwise they are laid out as float32 pages are. Queries and softmax weights are rounded to pairs
too, and all sums are float32.

A tile weighs whole pages, and gives the tokens that a query cannot see a weight of exactly zero. That would not hide a
NaN, so every stored value is finite: a token with any other gets a NaN key, which fails only the queries that see it.
"""

from functools import partial, reduce

from llvmlite import ir
from numba.core import cgutils

from kvgate.engine.kernels.cpu import emit
from kvgate.engine.kernels.cpu.attention.pages import (
    ATTENTION_STRIDE,
    RUN_TOKENS,
    PageFormat,
    count_of,
    listed,
    panel_width,
)
from kvgate.engine.kernels.cpu.dots import bfloat16_dot, to_pairs
from kvgate.engine.kernels.cpu.emit import FLOAT, I16, I32, I64, WORDS, advance, constant, loop, pointers
from kvgate.engine.kernels.cpu.formats import Format, narrow
from kvgate.engine.kernels.cpu.routines import routine
from kvgate.engine.kernels.cpu.target import LANES, TILE_COLUMNS
from kvgate.engine.kernels.cpu.tiles import Tile, heights
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

_PAGE_PAIRS = BLOCK_TOKENS // 2
_PANEL_BYTES = 4 * _PAGE_PAIRS * TILE_COLUMNS
_LARGEST_FINITE = 3.38e38  # as a bfloat16
_PAIR_OF_ONES, _PAIR_OF_NANS = 0x3F803F80, 0x7FC07FC0


def pair_format(head_dim: int) -> PageFormat:
    routines = (routine(each, Format.BFLOAT16) for each in (write_pairs, score_pairs, weigh_pairs, soften_pairs))
    return PageFormat(head_dim, 2 * BLOCK_TOKENS * head_dim, 0, *routines)


def write_pairs(
    builder: ir.IRBuilder,
    stored: Format,
    key: ir.Value,
    value: ir.Value,
    key_page: ir.Value,
    value_page: ir.Value,
    token: ir.Value,
    head_dim: ir.Value,
) -> None:
    """As `write_token`. It reads whole vectors, so up to a vector past the end of each."""
    key, value, key_page, value_page = pointers(builder, key, value, key_page, value_page)
    rounded = builder.bitcast(cgutils.alloca_once(builder, ir.VectorType(I16, LANES)), key.type)
    keys = advance(builder, key_page, token, 4)
    is_finite = cgutils.alloca_once_value(builder, cgutils.true_bit)
    with loop(builder, I64(0), count_of(builder, head_dim, LANES)) as index:
        first = builder.mul(index, I64(LANES))
        dims = emit.call(builder, "llvm.smin.i64", I64, builder.sub(head_dim, first), I64(LANES))
        emit.store(builder, rounded, 0, narrow(builder, stored, emit.load(builder, advance(builder, key, first, 4), 0)))
        with loop(builder, I64(0), builder.udiv(dims, I64(2))) as pair:
            place = advance(builder, advance(builder, keys, first, 2 * BLOCK_TOKENS), pair, 4 * BLOCK_TOKENS)
            emit.store(builder, place, 0, emit.load(builder, advance(builder, rounded, pair, 4), 0, I32))

        numbers = emit.load(builder, advance(builder, value, first, 4), 0)
        finite = builder.fcmp_ordered("<", emit.magnitude(builder, numbers), constant(_LARGEST_FINITE))
        beyond = builder.icmp_signed(">=", WORDS(list(range(LANES))), emit.splat(builder, builder.trunc(dims, I32)))
        fine = emit.call(builder, f"llvm.vector.reduce.and.v{LANES}i1", ir.IntType(1), builder.or_(finite, beyond))
        builder.store(builder.and_(builder.load(is_finite), fine), is_finite)
        items = narrow(builder, stored, builder.select(finite, numbers, constant(0.0)))
        panel, column = builder.udiv(first, I64(TILE_COLUMNS)), builder.urem(first, I64(TILE_COLUMNS))
        word = builder.add(builder.mul(builder.udiv(token, I64(2)), panel_width(builder, head_dim, panel)), column)
        values = advance(builder, advance(builder, value_page, panel, _PANEL_BYTES), word, 4)
        values = advance(builder, values, builder.urem(token, I64(2)), 2)
        # Only half of each word is written, as another thread may be writing the other half.
        doubled = ir.VectorType(I32, 2 * LANES)([lane // 2 for lane in range(2 * LANES)])
        halves = builder.shuffle_vector(items, items, doubled)
        is_own = ir.VectorType(ir.IntType(1), 2 * LANES)([True, False] * LANES)
        wanted = builder.and_(builder.not_(builder.shuffle_vector(beyond, beyond, doubled)), is_own)
        emit.call(builder, f"llvm.masked.store.v{2 * LANES}i16.p0", ir.VoidType(), halves, values, I32(2), wanted)
    with builder.if_then(builder.not_(builder.load(is_finite)), likely=False):
        emit.store(builder, keys, 0, I32(_PAIR_OF_NANS))


def score_pairs(
    builder: ir.IRBuilder,
    _stored: Format,
    scores: ir.Value,
    height: ir.Value,
    queries: ir.Value,
    tokens: ir.Value,
    pages: ir.Value,
    aheads: ir.Value,
    head_dim: ir.Value,
) -> None:
    """As `score_tiles`, for queries in pairs."""
    scores, queries, pages, aheads = pointers(builder, scores, queries, pages, aheads)

    def runs(addresses: ir.Value, first: ir.Value) -> list[ir.Value]:
        places = (builder.add(first, I64(offset)) for offset in (0, LANES))
        return [
            advance(builder, listed(builder, addresses, builder.udiv(token, size)), builder.urem(token, size), 4)
            for token in places
            for size in [I64(BLOCK_TOKENS)]
        ]

    for rows in heights(builder, height):
        with loop(builder, I64(0), count_of(builder, tokens, TILE_COLUMNS)) as index:
            first, tile = builder.mul(index, I64(TILE_COLUMNS)), Tile(builder, rows)
            keys, upcoming = runs(pages, first), runs(aheads, first)
            with loop(builder, I64(0), builder.udiv(head_dim, I64(2))) as pair:
                for run in upcoming:
                    emit.prefetch(builder, advance(builder, run, pair, 4 * BLOCK_TOKENS), 4 * LANES)
                vectors = [emit.load(builder, advance(builder, run, pair, 4 * BLOCK_TOKENS), 0, WORDS) for run in keys]
                tile.accumulate(advance(builder, queries, pair, 4), ATTENTION_STRIDE, vectors, bfloat16_dot)
            tile.write(advance(builder, scores, first, 4), ATTENTION_STRIDE)


def soften_pairs(
    builder: ir.IRBuilder, _stored: Format, scores: ir.Value, height: ir.Value, tokens: ir.Value, peaks: ir.Value
) -> None:
    """Turn rows of scores, in whole runs, into rows of weights in pairs. Each row of `peaks` gets its highest score,
    and then the sum of its weights.
    """
    scores, peaks = pointers(builder, scores, peaks)
    higher, runs = partial(emit.maximum, builder), count_of(builder, tokens, RUN_TOKENS)

    def run_of(row: ir.Value, run: ir.Value) -> list[ir.Value]:
        start = advance(builder, advance(builder, scores, row, 4 * ATTENTION_STRIDE), run, 4 * RUN_TOKENS)
        return [emit.load(builder, start, offset) for offset in range(0, 4 * RUN_TOKENS, 4 * LANES)]

    # All the peaks come first, so that no row waits for its own.
    with loop(builder, I64(0), height) as row:
        highest = cgutils.alloca_once_value(builder, constant(float("-inf")))
        with loop(builder, I64(0), runs) as run:
            builder.store(higher(reduce(higher, run_of(row, run)), builder.load(highest)), highest)
        peak = builder.extract_element(emit.fold(builder, builder.load(highest), higher), I32(0))
        emit.store(builder, advance(builder, peaks, row, 4 * ATTENTION_STRIDE), 0, peak)
    with loop(builder, I64(0), height) as row:
        own, mass = advance(builder, peaks, row, 4 * ATTENTION_STRIDE), cgutils.alloca_once_value(builder, constant(0))
        peak = emit.splat(builder, emit.load(builder, own, 0, FLOAT))
        with loop(builder, I64(0), runs) as run:
            weights = emit.rough_exp2s(builder, [builder.fsub(vector, peak) for vector in run_of(row, run)])
            place = advance(builder, advance(builder, scores, row, 4 * ATTENTION_STRIDE), run, 2 * RUN_TOKENS)
            total = constant(0)
            for index in range(0, len(weights), 2):
                pairs = to_pairs(builder, *weights[index : index + 2])
                emit.store(builder, place, 2 * LANES * index, pairs)
                total = bfloat16_dot(builder, total, pairs, constant(_PAIR_OF_ONES, WORDS))
            builder.store(builder.fadd(builder.load(mass), total), mass)
        emit.store(
            builder, own, 4, builder.extract_element(emit.fold(builder, builder.load(mass), builder.fadd), I32(0))
        )


def weigh_pairs(
    builder: ir.IRBuilder,
    _stored: Format,
    sums: ir.Value,
    height: ir.Value,
    weights: ir.Value,
    tokens: ir.Value,
    pages: ir.Value,
    aheads: ir.Value,
    head_dim: ir.Value,
) -> None:
    """sums[height, head_dim] = weights[height, tokens] @ values, in whole pages."""
    sums, weights, pages, aheads = pointers(builder, sums, weights, pages, aheads)
    for rows in heights(builder, height):
        with loop(builder, I64(0), count_of(builder, head_dim, TILE_COLUMNS)) as index:
            tile, width = Tile(builder, rows), panel_width(builder, head_dim, index)
            with loop(builder, I64(0), count_of(builder, tokens, BLOCK_TOKENS)) as page:
                values, upcoming = (
                    advance(builder, listed(builder, addresses, page), index, _PANEL_BYTES)
                    for addresses in (pages, aheads)
                )
                factors = advance(builder, weights, page, 4 * _PAGE_PAIRS)
                with loop(builder, I64(0), I64(_PAGE_PAIRS)) as pair:
                    emit.prefetch(builder, advance(builder, upcoming, pair, 4 * TILE_COLUMNS), 4 * TILE_COLUMNS)
                    source = advance(builder, values, builder.mul(pair, width), 4)
                    vectors = [emit.load(builder, source, offset, WORDS) for offset in (0, 4 * LANES)]
                    tile.accumulate(advance(builder, factors, pair, 4), ATTENTION_STRIDE, vectors, bfloat16_dot)
            tile.write(advance(builder, sums, index, 4 * TILE_COLUMNS), ATTENTION_STRIDE)
