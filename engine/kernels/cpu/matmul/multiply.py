"""A matrix multiplication as one phase of the step, shared among the threads.

A task is one strip of outputs for one band of rows. It runs the register tile down the band, so the strip's weights
come from memory once and from the cache after that. With few rows the time is all in reading the weights, so each task
prefetches those of the next, and a thread's last task prefetches for the next matrix. A tile's sums go through the
epilogue while they are still in the cache, which saves a phase for the residual addition and for SwiGLU.

Unless the tile takes float32, an earlier phase rounds the inputs. A deep matrix may be cut into slices of its inputs,
each with phases of its own, so that a strip and a band still fit in the cache together.
"""

from enum import IntEnum
from typing import Any

from kvgate.engine.kernels.cpu.jit import compiled
from kvgate.engine.kernels.cpu.lora import LoraMapping, expand, shrink
from kvgate.engine.kernels.cpu.matmul.inputs import QuantizedInputs, quantize_inputs, round_inputs
from kvgate.engine.kernels.cpu.matmul.layout import WORD_TURN, tiled
from kvgate.engine.kernels.cpu.memory import Floats, Records
from kvgate.engine.kernels.cpu.routines import invoke
from kvgate.engine.kernels.cpu.target import (
    LANES,
    LINE_FLOATS,
    PLANES,
    TASK_COLUMNS,
    TASK_PANELS,
    TILE_COLUMNS,
    TILE_ROWS,
)
from kvgate.engine.kernels.cpu.threads import ThreadContext, claim, claimed, share_start
from kvgate.engine.kernels.cpu.tiles import WIDE_ROWS
from kvgate.engine.kernels.cpu.vectors import at, load, prefetch_to_write, silu, splat, store

# Rows are taken in bands whose inputs stay in the second-level cache while the panels stream past.
_BAND_BYTES = 256 << 10
_LEAD_BYTES = 4096 if PLANES == 1 else 576
_LEAST_BAND_TILES = 48 // TILE_ROWS
_DOT_BAND_FACTOR = 2  # a dot-product tile uses up weights faster, so more rows must share each read of them


class Epilogue(IntEnum):
    """The operation on a tile's sums once they are complete."""

    STORE = 0
    ADD = 1  # to the residual stream
    SWIGLU = 2  # stored in tile order


@compiled
def multiply(
    thread: ThreadContext,
    inputs: Floats,
    rows: int,
    matrices: Records,
    index: int,
    epilogue: Epilogue,
    out: Floats,
    sums: Floats,
    quantized: QuantizedInputs,
    lora: LoraMapping,
) -> None:
    """`inputs` times matrix `index`, into `out`. Only a matrix whose product is added there may have several slices."""
    adapted, slices = shrink(thread, inputs, index, lora), matrices[index]
    for place in range(len(slices)):
        is_last = place + 1 == len(slices) or not slices[place + 1].address
        following = matrices[(index + 1) % len(matrices), 0] if is_last else slices[place + 1]
        lora_index = index if adapted and is_last else -1
        _multiply_slice(
            thread, inputs, rows, slices[place:], following, epilogue, out, sums, quantized, lora, lora_index
        )
        if is_last:
            break


@compiled
def _multiply_slice(
    thread: ThreadContext,
    inputs: Floats,
    rows: int,
    slices: Records,
    following: Any,
    epilogue: Epilogue,
    out: Floats,
    sums: Floats,
    quantized: QuantizedInputs,
    lora: LoraMapping,
    lora_index: int,
) -> None:
    """By the first of `slices`. A task is `TASK_COLUMNS` outputs for one band of rows."""
    matrix = slices[0]
    tiles, tile_rows = -(-rows // TILE_ROWS), TILE_ROWS
    if matrix.rounder and rows:
        tile_rows = -(-rows // tiles)  # a short last tile would have too few sums to keep the multipliers busy
        round_inputs(thread, inputs, rows, tile_rows, matrix, quantized.tiles)
    elif matrix.group:
        quantize_inputs(thread, inputs, rows, matrix, quantized)
    band_tiles, task_count = _bands(matrix, tiles)
    # The memory bus would idle at the start of the next product, so the last task of a share prefetches for that.
    last_task = share_start(thread, thread.rank + 1, task_count) - 1
    first_following = share_start(thread, thread.rank, _bands(following, tiles)[1]) % following.strips
    # Each tile prefetches an equal part of the next task's weights, so that loading overlaps all of the arithmetic.
    part_bytes = matrix.strip_bytes // band_tiles
    stride = -(-part_bytes // (matrix.turns * TASK_PANELS))
    # A lone tile waits for memory, which is fastest when asked just ahead of the reads. If it takes a strip's panels
    # one by one, it reaches the strip's end in the first of them.
    lead_bytes = _LEAD_BYTES + (0 if rows <= WIDE_ROWS else part_bytes - part_bytes // TASK_PANELS)
    source = inputs if matrix.input_bytes == 4 else quantized.tiles
    group_turns, table_turns = matrix.group // WORD_TURN, matrix.table_group // WORD_TURN

    while claim(thread, task_count):
        band, strip = divmod(claimed(thread), matrix.strips)
        weights = _strip_address(matrix, strip)
        if claimed(thread) == last_task:
            upcoming, ahead = following, _strip_address(following, first_following)
        elif tiles == 1:
            upcoming, ahead = matrix, weights + lead_bytes
        else:
            upcoming, ahead = matrix, _strip_address(matrix, strip + 1 if strip + 1 < matrix.strips else 0)

        column = strip * TASK_COLUMNS
        for tile in range(band * band_tiles, min((band + 1) * band_tiles, tiles)):
            first_row = tile * tile_rows
            height = min(tile_rows, rows - first_row)
            for row in range(first_row, first_row + height):
                if epilogue == Epilogue.SWIGLU:
                    prefetch_to_write(at(out, tiled(row, column // 2)))
                else:
                    for offset in range(0, TASK_COLUMNS, LINE_FLOATS):
                        prefetch_to_write(at(out, (row, column + offset)))
            arguments = (
                at(sums, (0, 0)), height, at(source, (tile, 0)), weights, matrix.turns, matrix.plane_bytes,
                ahead, upcoming.plane_bytes, stride,
            )  # fmt: skip
            tables = matrix.tables + strip * TASK_PANELS * matrix.table_bytes
            if matrix.rounder:
                scale = at(slices, (0,))  # its first field
                invoke(matrix.tile, arguments + (tables, group_turns, table_turns, scale))  # noqa: RUF005
            elif matrix.group:
                invoke(matrix.tile, arguments + (tables, group_turns))  # noqa: RUF005 (numba's way to join tuples)
                for row in range(height):
                    for offset in range(0, TASK_COLUMNS, LANES):
                        place = at(sums, (row, offset))
                        store(place, load(place) * splat(quantized.scales[tile, row]))
            else:
                invoke(matrix.tile, arguments)
            if lora_index >= 0:
                expand(sums, first_row, height, strip, lora_index, lora)
            ahead += part_bytes
            _apply_epilogue(epilogue, sums, height, out, first_row, column)


@compiled
def _apply_epilogue(epilogue: Epilogue, sums: Floats, height: int, out: Floats, first_row: int, column: int) -> None:
    for row in range(height):
        if epilogue == Epilogue.SWIGLU:
            for offset in range(0, TASK_COLUMNS, TILE_COLUMNS):
                gate, up = load(at(sums, (row, offset))), load(at(sums, (row, offset + LANES)))
                store(at(out, tiled(first_row + row, (column + offset) // 2)), silu(gate) * up)
        else:
            for offset in range(0, TASK_COLUMNS, LANES):
                place, product = at(out, (first_row + row, column + offset)), load(at(sums, (row, offset)))
                store(place, load(place) + product if epilogue == Epilogue.ADD else product)


@compiled
def _bands(matrix: Any, tiles: int) -> tuple[int, int]:
    """The tiles in a band, and the tasks in the product."""
    most_tiles = max(_LEAST_BAND_TILES, _BAND_BYTES // (matrix.input_bytes * TILE_ROWS * matrix.depth))
    most_tiles *= _DOT_BAND_FACTOR if matrix.rounder else 1
    bands = -(-tiles // most_tiles)
    return (-(-tiles // bands) if bands else 1), bands * matrix.strips


@compiled
def _strip_address(matrix: Any, strip: int) -> int:
    return int(matrix.address + strip * matrix.strip_bytes)
