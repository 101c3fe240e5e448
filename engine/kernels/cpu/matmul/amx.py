"""The bfloat16 tile on Intel's AMX, whose one instruction multiplies a whole turn of inputs by a vector's weights.

Both are already laid out as AMX reads them: a cache line of pairs for each row, and a vector of words for each pair.
"""

import struct

from llvmlite import ir
from numba.core import cgutils

from kvgate.engine.kernels.cpu import emit, target
from kvgate.engine.kernels.cpu.emit import I8, I64, advance, loop, pointers
from kvgate.engine.kernels.cpu.matmul.dot_tiles import DotWeights
from kvgate.engine.kernels.cpu.target import LINE_BYTES, TILE_ROWS

_TURN_WORDS = LINE_BYTES // 4
_SUMS, _WEIGHTS, _INPUTS = (0, 1), (2, 3), 4  # registers
_HEIGHTS = (TILE_ROWS, TILE_ROWS, _TURN_WORDS, _TURN_WORDS, TILE_ROWS)
# Palette 1, then each register's bytes in a row, then its rows.
_CONFIGURATION = struct.pack("<B15x5H22x5B11x", 1, *[LINE_BYTES] * len(_HEIGHTS), *_HEIGHTS)


def amx_tile(
    builder: ir.IRBuilder,
    kind: DotWeights,
    sums: ir.Value,
    _height: ir.Value,
    inputs: ir.Value,
    weights: ir.Value,
    turns: ir.Value,
    _plane_bytes: ir.Value,
    ahead: ir.Value,
    _ahead_plane_bytes: ir.Value,
    ahead_stride: ir.Value,
    _tables: ir.Value,
    _group_turns: ir.Value,
    _table_turns: ir.Value,
    _scale: ir.Value,
) -> None:
    """As `dot_tile`, for one plane of one panel. It computes all `TILE_ROWS` rows: the spare ones touch no other."""
    sums, inputs, weights, ahead = pointers(builder, sums, inputs, weights, ahead)

    def run(name: str, *operands: ir.Value) -> None:
        emit.call(builder, target.TARGET.amx + name, ir.VoidType(), *operands)

    # Each thread has its own configuration, and torch may have changed it.
    configuration = cgutils.alloca_once_value(builder, ir.ArrayType(I8, LINE_BYTES)(bytearray(_CONFIGURATION)))
    run("ldtilecfg", builder.bitcast(configuration, sums.type))  # which also clears the registers
    with loop(builder, I64(0), turns) as turn:
        emit.prefetch(builder, advance(builder, ahead, builder.mul(turn, ahead_stride)), _TURN_WORDS * kind.word_bytes)
        run("tileloadd64", I8(_INPUTS), advance(builder, inputs, turn, TILE_ROWS * LINE_BYTES), I64(LINE_BYTES))
        source = advance(builder, weights, turn, _TURN_WORDS * kind.word_bytes)
        for half, (total, factor) in enumerate(zip(_SUMS, _WEIGHTS, strict=True)):
            run("tileloadd64", I8(factor), advance(builder, source, I64(half), LINE_BYTES), I64(kind.word_bytes))
            run("tdpbf16ps", I8(total), I8(_INPUTS), I8(factor))
    for half, total in enumerate(_SUMS):
        run("tilestored64", I8(total), advance(builder, sums, I64(half), LINE_BYTES), I64(2 * LINE_BYTES))
