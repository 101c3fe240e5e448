"""The inner loops of a low-rank product. Every sum is one chain in a fixed order, whatever the rows beside it."""

from collections.abc import Iterator
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from kvgate.engine.kernels.cpu.formats import BITS, Format, widen
from kvgate.engine.kernels.cpu.target import LANES, LINE_BYTES, LINE_FLOATS, TASK_COLUMNS, TILE_ROWS
from kvgate.engine.kernels.cpu.tiles import advance, emit_load, emit_prefetch, emit_store, loop, pointers
from kvgate.engine.kernels.cpu.vectors import FLOAT, FLOATS, I16, I32, I64, constant, emit_fma, emit_fold, emit_splat

BLOCK_RANKS = 4  # shrunk together
STRIP_VECTORS = TASK_COLUMNS // LANES

_TALL_ROWS = max(2, TILE_ROWS // 3)


def shrink_tile(
    builder: ir.IRBuilder,
    stored: Format,
    out: ir.Value,
    out_stride: ir.Value,
    inputs: ir.Value,
    tile_stride: ir.Value,
    rows: ir.Value,
    count: ir.Value,
    weights: ir.Value,
    lines: ir.Value,
    scales: ir.Value,
) -> None:
    """out[row, :BLOCK_RANKS] = inputs[row] @ weights.T * scales for `count` int32 `rows`. Strides are in bytes.

    The inputs are in tile order, and the weights [BLOCK_RANKS, lines * LINE_FLOATS].
    """
    out, inputs, rows, weights, scales = pointers(builder, out, inputs, rows, weights, scales)
    line_bytes = LINE_FLOATS * BITS[stored] // 8
    rank_bytes = builder.mul(lines, I64(line_bytes))
    for first, height in _row_blocks(builder, count):
        listed = advance(builder, rows, first, 4)
        numbers = [builder.sext(emit_load(builder, listed, 4 * index, I32), I64) for index in range(height)]
        sources = [_row_start(builder, inputs, tile_stride, row) for row in numbers]
        sums = [[_variable(builder, constant(0.0)) for _ in range(BLOCK_RANKS)] for _ in numbers]
        with loop(builder, I64(0), lines) as line:
            places = [advance(builder, source, line, TILE_ROWS * LINE_BYTES) for source in sources]
            for rank in range(BLOCK_RANKS):
                packed = advance(builder, advance(builder, weights, rank_bytes, rank), line, line_bytes)
                emit_prefetch(builder, advance(builder, packed, rank_bytes, BLOCK_RANKS), line_bytes)
                for lane in range(0, LINE_FLOATS, LANES):
                    vector = widen(builder, stored, packed, lane * BITS[stored] // 8)
                    for place, totals in zip(places, sums, strict=True):
                        _accumulate(builder, totals[rank], emit_load(builder, place, 4 * lane), vector)
        for (row, totals), rank in product(zip(numbers, sums, strict=True), range(BLOCK_RANKS)):
            total = builder.extract_element(emit_fold(builder, builder.load(totals[rank]), builder.fadd), I32(0))
            total = builder.fmul(total, emit_load(builder, scales, 4 * rank, FLOAT))
            emit_store(builder, advance(builder, out, builder.mul(row, out_stride)), 4 * rank, total)


def expand_tile(
    builder: ir.IRBuilder,
    stored: Format,
    sums: ir.Value,
    count: ir.Value,
    shrunk: ir.Value,
    shrunk_stride: ir.Value,
    first_ranks: ir.Value,
    weights: ir.Value,
    depth: ir.Value,
) -> None:
    """sums[count, TASK_COLUMNS] += shrunk[count, ranks] @ weights[depth, TASK_COLUMNS].

    Each vector of outputs takes `depth` ranks, from its own int16 in `first_ranks`.
    """
    sums, shrunk, first_ranks, weights = pointers(builder, sums, shrunk, first_ranks, weights)
    rank_bytes = TASK_COLUMNS * BITS[stored] // 8
    firsts = [builder.sext(emit_load(builder, first_ranks, 2 * vector, I16), I64) for vector in range(STRIP_VECTORS)]
    for first, height in _row_blocks(builder, count):
        place = advance(builder, sums, first, 4 * TASK_COLUMNS)
        sources = [
            advance(builder, shrunk, builder.mul(builder.add(first, I64(row)), shrunk_stride)) for row in range(height)
        ]
        totals = {
            (row, vector): _variable(builder, emit_load(builder, place, 4 * (row * TASK_COLUMNS + vector * LANES)))
            for row, vector in product(range(height), range(STRIP_VECTORS))
        }
        with loop(builder, I64(0), depth) as rank:
            packed = advance(builder, weights, rank, rank_bytes)
            emit_prefetch(builder, advance(builder, packed, depth, rank_bytes), rank_bytes)
            for vector, first_rank in enumerate(firsts):
                column = widen(builder, stored, packed, vector * rank_bytes // STRIP_VECTORS)
                for row, source in enumerate(sources):
                    factor = emit_load(builder, advance(builder, source, builder.add(first_rank, rank), 4), 0, FLOAT)
                    _accumulate(builder, totals[row, vector], emit_splat(builder, factor), column)
        for (row, vector), total in totals.items():
            emit_store(builder, place, 4 * (row * TASK_COLUMNS + vector * LANES), builder.load(total))


def _row_blocks(builder: ir.IRBuilder, count: ir.Value) -> Iterator[tuple[ir.Value, int]]:
    """Two loops, over tall blocks of rows and then over the single rows left: each block's first row, and height."""
    tall = builder.udiv(count, I64(_TALL_ROWS))
    for start, end, height in ((I64(0), tall, _TALL_ROWS), (builder.mul(tall, I64(_TALL_ROWS)), count, 1)):
        with builder.if_then(builder.icmp_signed("<", start, end)), loop(builder, start, end) as block:
            yield builder.mul(block, I64(height)), height


def _row_start(builder: ir.IRBuilder, inputs: ir.Value, tile_stride: ir.Value, row: ir.Value) -> ir.Value:
    tile = advance(builder, inputs, builder.mul(builder.udiv(row, I64(TILE_ROWS)), tile_stride))
    return advance(builder, tile, builder.urem(row, I64(TILE_ROWS)), LINE_BYTES)


def _variable(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    builder.store(value, variable := cgutils.alloca_once(builder, FLOATS))
    return variable


def _accumulate(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
    builder.store(emit_fma(builder, a, b, builder.load(total)), total)
