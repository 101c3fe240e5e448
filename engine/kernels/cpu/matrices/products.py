"""Shares a product of activations and packed weights among the threads."""

from enum import IntEnum
from typing import Any

import numba
from llvmlite import ir

from kvgate.engine.kernels.cpu.adapters.products import Mix, expand, shrink
from kvgate.engine.kernels.cpu.jit import compiled, instruction
from kvgate.engine.kernels.cpu.matrices.layout import TABLE_BYTES, tiled
from kvgate.engine.kernels.cpu.matrices.rounding import Rounded, round_inputs
from kvgate.engine.kernels.cpu.memory import Floats, Records
from kvgate.engine.kernels.cpu.routines import invoke
from kvgate.engine.kernels.cpu.target import LANES, TASK_COLUMNS, TASK_PANELS, TILE_COLUMNS, TILE_ROWS
from kvgate.engine.kernels.cpu.threads import Member, claim, claimed, share_start
from kvgate.engine.kernels.cpu.tiles import WIDE_ROWS, emit_prefetch, pointers
from kvgate.engine.kernels.cpu.vectors import add, at, load, silu, splat, store, times

# Rows are taken in bands whose inputs stay in the second-level cache while the panels stream past.
_BAND_BYTES = 256 << 10
_LEAD_BYTES = 576
_LEAST_BAND_TILES = 48 // TILE_ROWS


class Finish(IntEnum):
    """What becomes of a product."""

    STORE = 0
    ADD = 1  # to the residual stream
    SWIGLU = 2  # stored in tile order


@compiled
def multiply(
    member: Member,
    inputs: Floats,
    rows: int,
    matrices: Records,
    index: int,
    finish: Finish,
    out: Floats,
    sums: Floats,
    rounded: Rounded,
    mix: Mix,
) -> None:
    """`inputs` times matrix `index`, into `out`. A task is `TASK_COLUMNS` outputs for one band of rows."""
    matrix, following = matrices[index], matrices[(index + 1) % len(matrices)]
    if matrix.group:
        round_inputs(member, inputs, rows, matrix, rounded)
    adapted = shrink(member, inputs, index, mix)
    tiles = -(-rows // TILE_ROWS)
    band_tiles, task_count = _bands(matrix, tiles)
    # The memory bus would idle at the start of the next product, so the last task of a share prefetches for that.
    last_task = share_start(member, member.rank + 1, task_count) - 1
    first_following = share_start(member, member.rank, _bands(following, tiles)[1]) % following.strips
    # Each tile prefetches an equal part of the next task's weights, so that loading overlaps all of the arithmetic.
    part_bytes = matrix.strip_bytes // band_tiles
    stride = -(-part_bytes // (matrix.turns * TASK_PANELS))
    # A lone tile waits for memory, which is fastest when asked just ahead of the reads. If it takes a strip's panels
    # one by one, it reaches the strip's end in the first of them.
    lead_bytes = _LEAD_BYTES + (0 if rows <= WIDE_ROWS else part_bytes - part_bytes // TASK_PANELS)
    groups = matrix.depth // matrix.group if matrix.group else 1
    group_turns = matrix.turns // groups

    while claim(member, task_count):
        band, strip = divmod(claimed(member), matrix.strips)
        weights = _strip_address(matrix, strip)
        if claimed(member) == last_task:
            upcoming, ahead = following, _strip_address(following, first_following)
        elif tiles == 1:
            upcoming, ahead = matrix, weights + lead_bytes
        else:
            upcoming, ahead = matrix, _strip_address(matrix, strip + 1 if strip + 1 < matrix.strips else 0)

        column = strip * TASK_COLUMNS
        for tile in range(band * band_tiles, min((band + 1) * band_tiles, tiles)):
            first_row = tile * TILE_ROWS
            height = min(TILE_ROWS, rows - first_row)
            for row in range(first_row, first_row + height):
                _prefetch(at(out, tiled(row, column // 2) if finish == Finish.SWIGLU else (row, column)))
            source = at(rounded.tiles, (tile, 0)) if matrix.group else at(inputs, (tile, 0))
            arguments = (
                at(sums, (0, 0)), height, source, weights, matrix.turns, matrix.plane_bytes,
                ahead, upcoming.plane_bytes, stride,
            )  # fmt: skip
            if matrix.group:
                tables = matrix.tables + strip * TASK_PANELS * groups * TABLE_BYTES
                invoke(matrix.tile, arguments + (tables, group_turns))  # noqa: RUF005 (numba's way to join tuples)
                for row in range(height):
                    for offset in range(0, TASK_COLUMNS, LANES):
                        place = at(sums, (row, offset))
                        store(place, times(load(place), splat(rounded.scales[tile, row])))
            else:
                invoke(matrix.tile, arguments)
            if adapted:
                expand(sums, first_row, height, strip, index, mix)
            ahead += part_bytes
            _finish(finish, sums, height, out, first_row, column)


@compiled
def _finish(finish: Finish, sums: Floats, height: int, out: Floats, first_row: int, column: int) -> None:
    for row in range(height):
        if finish == Finish.SWIGLU:
            for offset in range(0, TASK_COLUMNS, TILE_COLUMNS):
                gate, up = load(at(sums, (row, offset))), load(at(sums, (row, offset + LANES)))
                store(at(out, tiled(first_row + row, (column + offset) // 2)), times(silu(gate), up))
        else:
            for offset in range(0, TASK_COLUMNS, LANES):
                place, product = at(out, (first_row + row, column + offset)), load(at(sums, (row, offset)))
                store(place, add(load(place), product) if finish == Finish.ADD else product)


@instruction(numba.void)
def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """One row of a task's output."""
    emit_prefetch(builder, pointers(builder, address)[0], 4 * TASK_COLUMNS)


@compiled
def _bands(matrix: Any, tiles: int) -> tuple[int, int]:
    """The tiles in a band, and the tasks in the product."""
    most_tiles = max(_LEAST_BAND_TILES, _BAND_BYTES // (4 * TILE_ROWS * matrix.depth))
    bands = -(-tiles // most_tiles)
    return (-(-tiles // bands) if bands else 1), bands * matrix.strips


@compiled
def _strip_address(matrix: Any, strip: int) -> int:
    return int(matrix.address + strip * matrix.strip_bytes)
