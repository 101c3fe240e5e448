"""The register tile applied to packed weights.

A matrix is cut into panels of `TILE_COLUMNS` outputs. A panel's inputs are dealt in runs to `STREAMS` planes, in
rotation, and each turn of the tile's loop takes a run from every plane.
"""

from enum import IntEnum
from itertools import product

import numba
from llvmlite import ir

from kvgate.engine.kernels.cpu.jit import instruction
from kvgate.engine.kernels.cpu.target import (
    LANES,
    LINE_BYTES,
    LINE_FLOATS,
    TARGET,
    TASK_COLUMNS,
    TASK_PANELS,
    TILE_COLUMNS,
    TILE_ROWS,
)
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
    store_pair,
)
from kvgate.engine.kernels.cpu.vectors import FLOATS, I32, I64, WORDS, constant, emit_splat

RUN_DEPTH = max(2, LINE_BYTES // (2 * TILE_COLUMNS))  # whole cache lines of 16-bit weights
TURN_DEPTH = STREAMS * RUN_DEPTH


class Format(IntEnum):
    """How a panel stores the `TILE_COLUMNS` weights that multiply one input."""

    FLOAT32 = 0
    BFLOAT16 = 1  # word i holds columns i and LANES + i, so that a shift and a mask widen them
    FLOAT16 = 2


FORMATS = [stored for stored in Format if stored != Format.FLOAT16 or TARGET.widens_float16]


@instruction(numba.void)
def matrix_tile(
    builder: ir.IRBuilder,
    sums: ir.Value,
    height: ir.Value,
    inputs: ir.Value,
    weights: ir.Value,
    weight_format: ir.Value,
    depth: ir.Value,
    plane_bytes: ir.Value,
    ahead: ir.Value,
    ahead_plane_bytes: ir.Value,
    ahead_stride: ir.Value,
) -> None:
    """sums[height, TASK_COLUMNS] = inputs[height, depth] @ a task's panels, for inputs in tile order.

    Meanwhile it prefetches in every plane from `ahead`, moving on `ahead_stride` bytes for each turn of each panel.
    """
    sums, inputs, weights, ahead = pointers(builder, sums, inputs, weights, ahead)
    turns = builder.udiv(depth, I64(TURN_DEPTH))
    high_halves = _opaque(builder, -1 << 16)

    def multiply(panels: list[ir.Value], rows: int, stored: Format) -> None:
        input_bytes = TILE_COLUMNS * (4 if stored == Format.FLOAT32 else 2)
        run_bytes = RUN_DEPTH * input_bytes
        tiles = [Tile(builder, rows) for _ in panels]
        with loop(builder, I64(0), turns) as turn:
            first = builder.mul(turn, I64(TURN_DEPTH))
            line = builder.mul(builder.and_(first, I64(-LINE_FLOATS)), I64(TILE_ROWS))
            column = advance(builder, inputs, builder.add(line, builder.and_(first, I64(LINE_FLOATS - 1))), 4)
            runs = [builder.add(builder.mul(panel, turns), turn) for panel in panels]
            with loop(builder, I64(0), I64(STREAMS)) as plane:
                source = advance(builder, weights, builder.mul(plane, plane_bytes))
                upcoming = advance(builder, ahead, builder.mul(plane, ahead_plane_bytes))
                for run in runs:
                    emit_prefetch(builder, advance(builder, upcoming, builder.mul(run, ahead_stride)), run_bytes)
                for index, (tile, run) in product(range(RUN_DEPTH), zip(tiles, runs, strict=True)):
                    packed = advance(builder, advance(builder, source, run, run_bytes), I64(index), input_bytes)
                    factors = advance(builder, advance(builder, column, plane, 4 * RUN_DEPTH), I64(index), 4)
                    tile.accumulate(factors, LINE_FLOATS, _widen(builder, packed, stored, high_halves))
        for tile, panel in zip(tiles, panels, strict=True):
            tile.write(advance(builder, sums, panel, 4 * TILE_COLUMNS), TASK_COLUMNS)

    for stored in cases(builder, weight_format, FORMATS):
        for rows in cases(builder, height, HEIGHTS):
            if rows * TASK_PANELS < TILE_ROWS:  # the registers hold every panel's sums
                multiply([I64(panel) for panel in range(TASK_PANELS)], rows, Format(stored))
            else:
                with loop(builder, I64(0), I64(TASK_PANELS)) as panel:
                    multiply([panel], rows, Format(stored))


@instruction(numba.void)
def unpack(builder: ir.IRBuilder, target: ir.Value, weights: ir.Value, panel_format: ir.Value) -> None:
    """Write one input's `TILE_COLUMNS` weights as floats."""
    target, weights = pointers(builder, target, weights)
    for stored in cases(builder, panel_format, FORMATS):
        store_pair(builder, target, _widen(builder, weights, Format(stored), constant(-1 << 16, WORDS)))


@instruction(numba.void)
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """One row of a task's output."""
    emit_prefetch(builder, pointers(builder, address)[0], 4 * TASK_COLUMNS)


def _widen(builder: ir.IRBuilder, source: ir.Value, stored: Format, high_halves: ir.Value) -> list[ir.Value]:
    match stored:
        case Format.FLOAT32:
            return load_pair(builder, source)
        case Format.BFLOAT16:
            words = emit_load(builder, source, 0, WORDS)
            halves = builder.shl(words, constant(16, WORDS)), builder.and_(words, high_halves)
            return [builder.bitcast(half, FLOATS) for half in halves]
        case Format.FLOAT16:
            narrow = ir.VectorType(ir.HalfType(), LANES)
            return [builder.fpext(emit_load(builder, source, half * 2 * LANES, narrow), FLOATS) for half in range(2)]


def _opaque(builder: ir.IRBuilder, word: int) -> ir.Value:
    """Hide a constant from LLVM. It turns a known mask into a blend, which takes a multiply-add's port on AMD."""
    return emit_splat(builder, builder.asm(ir.FunctionType(I32, [I32]), "", "=r,0", [I32(word)], side_effect=False))
