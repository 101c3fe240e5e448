"""The phase that rounds a product's inputs, for the tiles that do not take them as float32."""

from typing import Any, NamedTuple

import numba
from llvmlite import ir

from kvgate.engine.kernels.cpu import emit
from kvgate.engine.kernels.cpu.emit import ROUNDER, WORDS
from kvgate.engine.kernels.cpu.formats import LEAST_PEAK, SHORTS
from kvgate.engine.kernels.cpu.jit import compiled, instruction
from kvgate.engine.kernels.cpu.matmul.layout import WORD_TURN, tiled
from kvgate.engine.kernels.cpu.memory import Floats, zeros
from kvgate.engine.kernels.cpu.routines import invoke
from kvgate.engine.kernels.cpu.target import LANES, LINE_FLOATS, TILE_ROWS
from kvgate.engine.kernels.cpu.threads import ThreadContext, claim, claimed
from kvgate.engine.kernels.cpu.vectors import at, fma, lane_maximum, lane_sum, load, maximum, splat

_LARGEST = 32767


class QuantizedInputs(NamedTuple):
    """Activations as a tile reads them. `dot_tiles.py` describes those for a dot-product tile.

    For `integer_tile` they have 16 bits, and a scale for each row. For each group, a tile has a cache line with every
    row's sum, which the zero points multiply. Then come the group's inputs, a cache line of each row in turn.
    """

    tiles: Floats  # [tiles, lines * LINE_FLOATS]
    scales: Floats  # [tiles, LINE_FLOATS], the matrix's own included


def new_quantized_inputs(rows: int, depth: int) -> QuantizedInputs:
    tiles, turns = -(-rows // TILE_ROWS), -(-depth // WORD_TURN)
    return QuantizedInputs(zeros(tiles, turns * (TILE_ROWS + 1) * LINE_FLOATS), zeros(tiles, LINE_FLOATS))


@compiled
def round_inputs(thread: ThreadContext, inputs: Floats, rows: int, height: int, matrix: Any, out: Floats) -> None:
    """One phase, for a dot-product tile. Each tile of `out` gets `height` rows."""
    while claim(thread, -(-rows // height)):
        tile = claimed(thread)
        for row in range(min(height, rows - tile * height)):
            source = at(inputs, tiled(tile * height + row, matrix.first_input))
            invoke(matrix.rounder, (at(out, (tile, 0)), row, source, matrix.turns, matrix.group // WORD_TURN))


@compiled
def quantize_inputs(thread: ThreadContext, inputs: Floats, rows: int, matrix: Any, out: QuantizedInputs) -> None:
    """One phase. A row that is not finite gets a scale that is not."""
    tiles, scales = out
    while claim(thread, -(-rows // TILE_ROWS)):
        tile = claimed(thread)
        for row in range(min(TILE_ROWS, rows - tile * TILE_ROWS)):
            peaks = splat(LEAST_PEAK)
            for column in range(0, matrix.depth, WORD_TURN):
                source = at(inputs, tiled(tile * TILE_ROWS + row, column))
                nearby = splat(0.0)
                for offset in range(0, WORD_TURN, LANES):
                    nearby = maximum(abs(load(source + _distance(offset))), nearby)
                peaks = maximum(nearby, peaks)
            peak = lane_maximum(peaks)
            factor, every_sum = splat(_LARGEST / peak), 0.0

            line, source = 0, at(inputs, tiled(tile * TILE_ROWS + row, 0))
            for _ in range(matrix.depth // matrix.group):
                head, sums = line, splat(0.0)
                line += 1
                for _ in range(matrix.group // WORD_TURN):
                    place, nearby = at(tiles, (tile, (line + row) * LINE_FLOATS)), splat(0.0)
                    for offset in range(0, WORD_TURN, LANES):
                        shifted = fma(load(source + _distance(offset)), factor, splat(ROUNDER))
                        _store_low_halves(place + 2 * offset, shifted)
                        nearby = nearby + (shifted - splat(ROUNDER))
                    sums = sums + nearby
                    line += TILE_ROWS
                    source += _distance(WORD_TURN)
                tiles[tile, head * LINE_FLOATS + row] = total = lane_sum(sums)
                every_sum += total
            scales[tile, row] = peak / _LARGEST * matrix.scale + 0.0 * every_sum


@compiled
def _distance(columns: int) -> int:
    """In bytes, along a row in tile order from the start of a cache line."""
    return 4 * (columns // LINE_FLOATS * TILE_ROWS * LINE_FLOATS + columns % LINE_FLOATS)


@instruction(numba.void)
def _store_low_halves(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
    builder.store(
        builder.trunc(builder.bitcast(vector, WORDS), SHORTS), emit.pointer(builder, address, SHORTS), align=2
    )
