"""Products of activations with packed weights.

The inputs of a product are kept in tile order: `TILE_ROWS` rows together, a cache line of each in turn. A tile then
reads them as one stream, through one register. Whatever feeds a product writes them there with `tiled`.
"""

from enum import IntEnum
from typing import Any

from kvgate.engine.kernels.cpu.jit import compiled
from kvgate.engine.kernels.cpu.matrix_tiles import RUN_DEPTH, TURN_DEPTH, matrix_tile, prefetch, unpack
from kvgate.engine.kernels.cpu.memory import Floats, Indices, Records, round_up, zeros
from kvgate.engine.kernels.cpu.target import LANES, LINE_FLOATS, TASK_COLUMNS, TASK_PANELS, TILE_COLUMNS, TILE_ROWS
from kvgate.engine.kernels.cpu.threads import Member, claim, claimed, share_start
from kvgate.engine.kernels.cpu.tiles import STREAMS
from kvgate.engine.kernels.cpu.vectors import add, at, load, silu, store, times

# Rows are taken in bands whose inputs stay in the second-level cache while the panels stream past.
_BAND_BYTES = 256 << 10
_LEAST_BAND_TILES = 48 // TILE_ROWS


class Finish(IntEnum):
    """What becomes of a product."""

    STORE = 0
    ADD = 1  # to the residual stream
    SWIGLU = 2  # stored in tile order


def tiled_zeros(rows: int, columns: int) -> Floats:
    return zeros(-(-rows // TILE_ROWS), TILE_ROWS * round_up(columns, max(LINE_FLOATS, TASK_COLUMNS)))


@compiled
def tiled(row: int, column: int) -> tuple[int, int]:
    """The index of an element of a matrix in tile order."""
    line = column // LINE_FLOATS * TILE_ROWS + row % TILE_ROWS
    return row // TILE_ROWS, line * LINE_FLOATS + column % LINE_FLOATS


@compiled
def multiply(
    member: Member, inputs: Floats, rows: int, matrices: Records, index: int, finish: Finish, out: Floats, sums: Floats
) -> None:
    """One phase: `inputs` times matrix `index`, into `out`. A task is `TASK_COLUMNS` outputs for one band of rows."""
    matrix, following = matrices[index], matrices[(index + 1) % len(matrices)]
    tiles = -(-rows // TILE_ROWS)
    band_tiles, task_count = _bands(matrix, tiles)
    # The memory bus would idle at the start of the next product, so the last task of a share prefetches for that.
    last_task = share_start(member, member.rank + 1, task_count) - 1
    first_following = share_start(member, member.rank, _bands(following, tiles)[1]) % following.strips
    # Each tile prefetches an equal part of the next task's weights, so that loading overlaps all of the arithmetic.
    part_bytes = matrix.strip_bytes // band_tiles
    stride = -(-part_bytes * TURN_DEPTH // (matrix.depth * TASK_PANELS))

    while claim(member, task_count):
        band, strip = divmod(claimed(member), matrix.strips)
        weights = _strip_address(matrix, strip)
        if claimed(member) == last_task:
            upcoming, ahead = following, _strip_address(following, first_following)
        else:
            upcoming, ahead = matrix, _strip_address(matrix, strip + 1 if strip + 1 < matrix.strips else 0)

        column = strip * TASK_COLUMNS
        for tile in range(band * band_tiles, min((band + 1) * band_tiles, tiles)):
            first_row = tile * TILE_ROWS
            height = min(TILE_ROWS, rows - first_row)
            for row in range(first_row, first_row + height):
                prefetch(at(out, tiled(row, column // 2) if finish == Finish.SWIGLU else (row, column)))
            matrix_tile(
                at(sums, (0, 0)), height, at(inputs, (tile, 0)), weights, matrix.format, matrix.depth,
                matrix.plane_bytes, ahead, upcoming.plane_bytes, stride,
            )  # fmt: skip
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


@compiled
def look_up(member: Member, tokens: Indices, matrix: Any, out: Floats, sums: Floats) -> None:
    """One phase: each token's row of `matrix`, read from its panel so that a tied embedding is held once."""
    panel_bytes = matrix.strip_bytes // TASK_PANELS  # in each plane
    input_bytes = STREAMS * panel_bytes // matrix.depth
    while claim(member, len(tokens)):
        row = claimed(member)
        panel, lane = matrix.address + tokens[row] // TILE_COLUMNS * panel_bytes, tokens[row] % TILE_COLUMNS
        for column in range(min(matrix.depth, out.shape[1])):
            plane, place = column // RUN_DEPTH % STREAMS, column // TURN_DEPTH * RUN_DEPTH + column % RUN_DEPTH
            unpack(at(sums, (0, 0)), panel + plane * matrix.plane_bytes + place * input_bytes, matrix.format)
            out[row, column] = sums[0, lane]
        for column in range(matrix.depth, out.shape[1]):
            out[row, column] = 0  # an earlier row may have left NaN in the padding


@compiled
def _bands(matrix: Any, tiles: int) -> tuple[int, int]:
    """The tiles in a band, and the tasks in the product."""
    most_tiles = max(_LEAST_BAND_TILES, _BAND_BYTES // (4 * TILE_ROWS * matrix.depth))
    bands = -(-tiles // most_tiles)
    return (-(-tiles // bands) if bands else 1), bands * matrix.strips


@compiled
def _strip_address(matrix: Any, strip: int) -> int:
    return int(matrix.address + strip * matrix.strip_bytes)
