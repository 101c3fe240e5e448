"""The register tile applied to float weights, which widen to float32 with no loss."""

from itertools import product

from llvmlite import ir

from kvgate.engine.kernels.cpu.formats import BITS, Format, widen_pair
from kvgate.engine.kernels.cpu.matrices.layout import FLOAT_RUN, FLOAT_TURN, run_numbers
from kvgate.engine.kernels.cpu.target import LINE_FLOATS, TASK_COLUMNS, TILE_COLUMNS, TILE_ROWS
from kvgate.engine.kernels.cpu.tiles import (
    SHORT_ROWS,
    STREAMS,
    Tile,
    advance,
    emit_load,
    emit_prefetch,
    loop,
    opaque,
    passes,
    pointers,
    repeat,
)
from kvgate.engine.kernels.cpu.vectors import FLOATS, I32, I64, WORDS, constant, emit_splat


def float_tile(
    builder: ir.IRBuilder,
    stored: Format,
    sums: ir.Value,
    height: ir.Value,
    inputs: ir.Value,
    weights: ir.Value,
    turns: ir.Value,
    plane_bytes: ir.Value,
    ahead: ir.Value,
    ahead_plane_bytes: ir.Value,
    ahead_stride: ir.Value,
) -> None:
    """sums[height, TASK_COLUMNS] = inputs[height, depth] @ a strip, for inputs in tile order.

    Meanwhile it prefetches in every plane from `ahead`, moving on `ahead_stride` bytes for each turn of each panel.
    """
    sums, inputs, weights, ahead = pointers(builder, sums, inputs, weights, ahead)
    # LLVM turns a known mask into a blend, which takes a multiply-add's port on AMD.
    high_halves = emit_splat(builder, opaque(builder, I32(-1 << 16)))
    input_bytes = TILE_COLUMNS * BITS[stored] // 8
    run_bytes = FLOAT_RUN * input_bytes

    for rows, panels in passes(builder, height):
        tiles = [Tile(builder, rows) for _ in panels]
        with loop(builder, I64(0), turns) as turn:
            first = builder.mul(turn, I64(FLOAT_TURN))
            line = builder.mul(builder.and_(first, I64(-LINE_FLOATS)), I64(TILE_ROWS))
            place = builder.add(line, builder.and_(first, I64(LINE_FLOATS - 1)))
            column = advance(builder, inputs, place, 4)
            runs, passed = run_numbers(builder, panels, turn, turns)
            for plane in repeat(builder, STREAMS, unrolled=rows > SHORT_ROWS):
                source = advance(builder, weights, builder.mul(plane, plane_bytes))
                upcoming = advance(builder, ahead, builder.mul(plane, ahead_plane_bytes))
                for run in passed:
                    emit_prefetch(builder, advance(builder, upcoming, builder.mul(run, ahead_stride)), run_bytes)
                for index, (tile, run) in product(range(FLOAT_RUN), zip(tiles, runs, strict=True)):
                    packed = advance(builder, advance(builder, source, run, run_bytes), I64(index), input_bytes)
                    factors = advance(builder, advance(builder, column, plane, 4 * FLOAT_RUN), I64(index), 4)
                    tile.accumulate(factors, LINE_FLOATS, widen_weights(builder, stored, packed, high_halves))
        for tile, panel in zip(tiles, panels, strict=True):
            tile.write(advance(builder, sums, panel, 4 * TILE_COLUMNS), TASK_COLUMNS)


def widen_weights(builder: ir.IRBuilder, stored: Format, source: ir.Value, high_halves: ir.Value) -> list[ir.Value]:
    """One input's weights. In BFLOAT16, word i holds columns i and LANES + i, so a shift and a mask widen them."""
    if stored != Format.BFLOAT16:
        return widen_pair(builder, stored, source)
    words = emit_load(builder, source, 0, WORDS)
    halves = builder.shl(words, constant(16, WORDS)), builder.and_(words, high_halves)
    return [builder.bitcast(half, FLOATS) for half in halves]
