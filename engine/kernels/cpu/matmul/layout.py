"""The memory layout of a packed matrix and of its inputs.

A matrix is cut into panels of `TILE_COLUMNS` outputs, and a task's panels are a strip. A panel's inputs are dealt in
runs to `PLANES` planes, in rotation, and each turn of a tile's loop takes a run from every plane: most cores read
memory faster from several places at once. In a plane the runs of a strip's panels alternate, so that a tile which takes
them together reads each plane from end to end.

Inputs are kept in tile order: `TILE_ROWS` rows together, a cache line of each in turn. A tile then reads them as one
stream, through one register. Whatever feeds a product writes them there with `tiled`.
"""

import numpy as np
from llvmlite import ir

from kvgate.engine.kernels.cpu.emit import I64, advance
from kvgate.engine.kernels.cpu.jit import compiled
from kvgate.engine.kernels.cpu.memory import Floats, round_up, zeros
from kvgate.engine.kernels.cpu.target import (
    LANES,
    LINE_BYTES,
    LINE_FLOATS,
    PLANES,
    TASK_COLUMNS,
    TASK_PANELS,
    TILE_COLUMNS,
    TILE_ROWS,
)

FLOAT_TURN = 4 * max(2, LINE_BYTES // (2 * TILE_COLUMNS))  # inputs; a run is whole cache lines of 16-bit weights
FLOAT_RUN = FLOAT_TURN // PLANES
WORD_TURN = LINE_BYTES // 2  # where a word holds several inputs: a cache line of 16-bit ones
WORD_RUN = WORD_TURN // PLANES
LARGEST_GROUP = 512  # so many products of 8 and 16 bits cannot overflow 32
LARGEST_ROTATED_GROUP = 1024  # of 8-bit inputs, whose outliers have been spread out
TABLE_BYTES = 2 * 2 * TILE_COLUMNS  # a panel's float16 scales for one group, then its zeros
TABLES_AHEAD_BYTES = 2048  # for prefetching

# A matrix as compiled code sees it. The format is data, not a type, so one compiled step serves every checkpoint.
MATRIX = np.dtype(
    [
        ("scale", np.float32),  # a power of two that keeps what is stored in range, or 0 for plain floats
        ("address", np.int64),
        ("format", np.int64),
        ("tile", np.int64),  # the routine that multiplies by it
        ("rounder", np.int64),  # for a dot-product tile, the routine that rounds a row of its inputs
        ("dot_weights", np.int64),
        ("input_bytes", np.int64),  # of each input, as the tile reads it
        ("first_input", np.int64),  # of a slice of a matrix
        ("depth", np.int64),  # inputs, padded to whole turns
        ("turns", np.int64),
        ("strips", np.int64),
        ("plane_bytes", np.int64),
        ("strip_bytes", np.int64),  # in each plane
        ("group", np.int64),  # inputs whose products are added exactly; 0 for floats
        ("table_group", np.int64),  # weights that share a scale: one group, or for a dot-product tile several
        ("table_bytes", np.int64),  # for each panel
        ("tables", np.int64),  # the address of [panels, groups, TABLE_BYTES], or of a compressed matrix's own
    ],
    align=True,
)


def run_numbers(
    builder: ir.IRBuilder, panels: list[ir.Value], turn: ir.Value, turns: ir.Value
) -> tuple[list[ir.Value], list[ir.Value]]:
    """For each panel that a tile takes in this turn: its run's place in the strip, and the runs read before it."""
    places = [builder.add(builder.mul(turn, I64(TASK_PANELS)), panel) for panel in panels]
    return places, places if len(panels) == TASK_PANELS else [builder.add(builder.mul(panels[0], turns), turn)]


def locate(
    builder: ir.IRBuilder, panel: ir.Value, plane_bytes: ir.Value, column: ir.Value, run: int
) -> tuple[ir.Value, ir.Value]:
    """The start of a panel in the plane that has one of its inputs, and how many inputs lie before it from there."""
    runs = builder.udiv(column, I64(run))
    plane = advance(builder, panel, builder.mul(builder.urem(runs, I64(PLANES)), plane_bytes))
    before = builder.mul(builder.udiv(runs, I64(PLANES)), I64(TASK_PANELS * run))
    return plane, builder.add(before, builder.urem(column, I64(run)))


def pick_column(builder: ir.IRBuilder, halves: list[ir.Value], lane: ir.Value) -> ir.Value:
    half = builder.select(builder.icmp_signed("<", lane, I64(LANES)), *halves)
    return builder.extract_element(half, builder.urem(lane, I64(LANES)))


def tiled_zeros(rows: int, columns: int) -> Floats:
    return zeros(-(-rows // TILE_ROWS), TILE_ROWS * round_up(columns, max(WORD_TURN, TASK_COLUMNS)))


@compiled
def tiled(row: int, column: int) -> tuple[int, int]:
    """The index of an element of a matrix in tile order."""
    row, column = max(row, 0), max(column, 0)  # so that the divisions need no correction for a sign
    line = column // LINE_FLOATS * TILE_ROWS + row % TILE_ROWS
    return row // TILE_ROWS, line * LINE_FLOATS + column % LINE_FLOATS
