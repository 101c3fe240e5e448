"""Products of activations with packed weights.

The inputs of a product are kept in tile order: `TILE_ROWS` rows together, a cache line of each in turn. A tile then
reads them as one stream, through one register. Whatever feeds a product writes them there with `tiled`.
"""

from enum import IntEnum
from typing import Any

from kvgate.engine.kernels.cpu.jit import compiled
from kvgate.engine.kernels.cpu.memory import Floats, Indices, Records, round_up, zeros
from kvgate.engine.kernels.cpu.target import LANES, LINE_FLOATS, TILE_COLUMNS, TILE_ROWS
from kvgate.engine.kernels.cpu.threads import Member, claim, claimed, share_start
from kvgate.engine.kernels.cpu.tiles import RUN_DEPTH, STREAMS, TURN_DEPTH, matrix_tile, prefetch, unpack
from kvgate.engine.kernels.cpu.vectors import add, at, load, silu, store, times

# Rows are taken in bands whose inputs stay in the second-level cache while the panels stream past.
_BAND_BYTES = 256 << 10
_LEAST_BAND_TILES = 48 // TILE_ROWS
# A lone tile is bound by memory, and prefetches this far ahead of itself.
_STREAM_AHEAD_BYTES = 1024


class Finish(IntEnum):
    """What becomes of a product."""

    STORE = 0
    ADD = 1  # to the residual stream
    SWIGLU = 2  # stored in tile order


def tiled_zeros(rows: int, columns: int) -> Floats:
    return zeros(-(-rows // TILE_ROWS), TILE_ROWS * round_up(columns, max(LINE_FLOATS, TILE_COLUMNS)))


@compiled
def tiled(row: int, column: int) -> tuple[int, int]:
    """The index of an element of a matrix in tile order."""
    line = column // LINE_FLOATS * TILE_ROWS + row % TILE_ROWS
    return row // TILE_ROWS, line * LINE_FLOATS + column % LINE_FLOATS


@compiled
def multiply(
    member: Member, inputs: Floats, rows: int, matrices: Records, index: int, finish: Finish, out: Floats, sums: Floats
) -> None:
    """One phase: `inputs` times matrix `index`, into `out`. A task is one panel for one band of rows."""
    matrix = matrices[index]
    tiles = -(-rows // TILE_ROWS)
    bands = _band_count(matrix, tiles)
    task_count = bands * matrix.panels
    # The memory bus would idle at the start of the next product, so the last task of a share prefetches for that.
    last_task = share_start(member, member.rank + 1, task_count) - 1
    following = matrices[(index + 1) % len(matrices)]
    first_following = share_start(member, member.rank, _band_count(following, tiles) * following.panels)

    while claim(member, task_count):
        task = claimed(member)
        band, panel = task // matrix.panels, task % matrix.panels
        first_tile, end_tile = tiles * band // bands, tiles * (band + 1) // bands
        weights = _panel_address(matrix, task)
        if tiles == 1:
            upcoming, ahead = matrix, weights + _STREAM_AHEAD_BYTES
        elif task == last_task:
            upcoming, ahead = following, _panel_address(following, first_following)
        else:
            upcoming, ahead = matrix, _panel_address(matrix, task + 1)
        # Each tile prefetches an equal part of the next panel, so that loading overlaps all of the arithmetic.
        part_bytes = upcoming.strip_bytes // (end_tile - first_tile)
        stride = -(-part_bytes * TURN_DEPTH // matrix.depth)

        for tile in range(first_tile, end_tile):
            first_row = tile * TILE_ROWS
            height = min(TILE_ROWS, rows - first_row)
            for row in range(first_row, first_row + height):
                prefetch(at(out, tiled(row, panel * LANES) if finish == Finish.SWIGLU else (row, panel * TILE_COLUMNS)))
            source = at(inputs, (tile, 0))
            matrix_tile(
                at(sums, (0, 0)),
                height,
                source,
                weights,
                matrix.format,
                matrix.depth,
                matrix.plane_bytes,
                ahead,
                upcoming.plane_bytes,
                stride,
            )
            ahead += part_bytes
            for row in range(first_row, first_row + height):
                left, right = load(at(sums, (row - first_row, 0))), load(at(sums, (row - first_row, LANES)))
                if finish == Finish.SWIGLU:
                    store(at(out, tiled(row, panel * LANES)), times(silu(left), right))
                    continue
                left_out, right_out = at(out, (row, panel * TILE_COLUMNS)), at(out, (row, panel * TILE_COLUMNS + LANES))
                if finish == Finish.ADD:
                    left, right = add(load(left_out), left), add(load(right_out), right)
                store(left_out, left)
                store(right_out, right)


@compiled
def look_up(member: Member, tokens: Indices, matrix: Any, out: Floats, sums: Floats) -> None:
    """One phase: each token's row of `matrix`, read from its panel so that a tied embedding is held once."""
    input_bytes = STREAMS * matrix.strip_bytes // matrix.depth
    while claim(member, len(tokens)):
        row = claimed(member)
        panel, lane = _panel_address(matrix, tokens[row] // TILE_COLUMNS), tokens[row] % TILE_COLUMNS
        for column in range(min(matrix.depth, out.shape[1])):
            plane, place = column // RUN_DEPTH % STREAMS, column // TURN_DEPTH * RUN_DEPTH + column % RUN_DEPTH
            unpack(at(sums, (0, 0)), panel + plane * matrix.plane_bytes + place * input_bytes, matrix.format)
            out[row, column] = sums[0, lane]
        for column in range(matrix.depth, out.shape[1]):
            out[row, column] = 0  # an earlier row may have left NaN in the padding


@compiled
def _band_count(matrix: Any, tiles: int) -> int:
    band_tiles: int = max(_LEAST_BAND_TILES, _BAND_BYTES // (4 * TILE_ROWS * matrix.depth))
    return -(-tiles // band_tiles)


@compiled
def _panel_address(matrix: Any, task: int) -> int:
    address: int = matrix.address + task % matrix.panels * matrix.strip_bytes
    return address
