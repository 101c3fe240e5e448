"""bfloat16 weights in 12 bits with no loss, so that a step which waits for memory reads a quarter less.

Scaled by a power of two, nearly all of a matrix's weights lie between 2 ** -15 and 2, and so share the top four bits of
their exponents. Those bits are left out. A block is a strip's weights for two words of inputs. It takes three vectors:
what remains of the high bytes of both words, and then the low bytes of each.

The bits that were left out come from a patch, which is a vector for each word. A strip's first patch serves its usual
blocks, and the one block in fifty that has a weight out of range gets its own. The strip's table has the address of the
first, and then each block's number of patch. So the tile takes no branch, and its sums are those of `dot_tile`.
"""

from collections.abc import Iterator
from itertools import chain, product
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numpy.typing import NDArray
from torch import Tensor

from kvgate.engine.kernels.cpu import emit
from kvgate.engine.kernels.cpu.dots import bfloat16_dot, half_of
from kvgate.engine.kernels.cpu.emit import FLOAT, I8, I16, I32, I64, WORDS, advance, constant, loop, pointers
from kvgate.engine.kernels.cpu.formats import Format
from kvgate.engine.kernels.cpu.jit import compiled, entry_point
from kvgate.engine.kernels.cpu.matmul.dot_tiles import DotWeights
from kvgate.engine.kernels.cpu.matmul.layout import TABLES_AHEAD_BYTES, WORD_TURN, pick_column
from kvgate.engine.kernels.cpu.memory import Arena, Records
from kvgate.engine.kernels.cpu.target import LANES, LINE_BYTES, TILE_COLUMNS, TILE_ROWS
from kvgate.engine.kernels.cpu.tiles import SHORT_ROWS, Tile, heights

_VECTOR_BYTES = 4 * LANES
_BLOCK_INPUTS, _BLOCK_BYTES, _PATCH_BYTES = 4, 3 * _VECTOR_BYTES, 2 * _VECTOR_BYTES
_TURN_BLOCKS = WORD_TURN // _BLOCK_INPUTS
_ADDRESS_BYTES = 8
_INPUTS_AHEAD_TURNS = 4

_SIGNS, _EXPONENTS, _USUAL = 0x80808080, 0x07070707, 0x38383838  # bits of four high bytes
_KEPT = _SIGNS | _EXPONENTS  # where a block has those of its first word. The second's lie between them.
_LEAST_USUAL, _MOST_USUAL = 112, 127  # as biased exponents
_SHIFTS = range(-8, 17)  # they leave every sum far from the ends of float32's range
_SAMPLED_STRIPS = 8
_MOST_PATCHED = 0.25  # of the blocks. At a half, nothing would be saved.


def compressing_scale(matrix: Tensor) -> float | None:
    """The factor that leaves the fewest patches in a sample, or None if it leaves too many, as a sparse matrix does."""
    strips = matrix.reshape(len(matrix) // TILE_COLUMNS, TILE_COLUMNS, -1, _BLOCK_INPUTS)
    sample = strips[:: -(-len(strips) // _SAMPLED_STRIPS)]
    exponents = sample.view(torch.int16) >> 7 & 0xFF
    least, most = (extreme(extreme(exponents, 1), 2).numpy() for extreme in (torch.amin, torch.amax))
    patched, shift = min((np.mean((least + s < _LEAST_USUAL) | (most + s > _MOST_USUAL)), s) for s in _SHIFTS)
    fits = matrix.shape[1] // _BLOCK_INPUTS <= np.iinfo(np.uint16).max
    return 2.0**shift if fits and patched <= _MOST_PATCHED else None


def compress(record: Records, matrix: Tensor, scale: float, arena: Arena) -> None:
    """Fill in `record` for a bfloat16 matrix of whole strips and turns."""
    strips, depth = len(matrix) // TILE_COLUMNS, matrix.shape[1]
    blocks = depth // _BLOCK_INPUTS
    body = arena.take(strips * blocks * _BLOCK_BYTES).view(np.uint32).reshape(strips, blocks, 3, LANES)
    tables = arena.take(strips * (_ADDRESS_BYTES + 2 * blocks)).reshape(strips, -1)
    firsts, numbers = tables[:, :_ADDRESS_BYTES].view(np.int64), tables[:, _ADDRESS_BYTES:].view(np.uint16)
    found, count = np.empty((strips * (1 + blocks), 2, LANES), np.uint32), 0
    for strip, weights in enumerate(torch.split(matrix, TILE_COLUMNS)):  # so that the scaled copy stays in the cache
        words = (weights * scale).contiguous().view(torch.uint32).numpy().reshape(2, LANES, blocks, 2)
        firsts[strip] = count
        count += _split(words, body[strip], numbers[strip], found[count:])
    patches = arena.take(count * _PATCH_BYTES)
    patches.view(np.uint32)[:] = found[:count].ravel()
    firsts[:] = patches.ctypes.data + _PATCH_BYTES * firsts

    record["address"], record["format"], record["scale"] = body.ctypes.data, Format.BFLOAT16, 1 / scale
    record["depth"], record["turns"], record["strips"] = depth, depth // WORD_TURN, strips
    record["strip_bytes"], record["tables"], record["table_bytes"] = body[0].nbytes, tables.ctypes.data, len(tables[0])


@entry_point
def _split(
    words: NDArray[np.uint32], body: NDArray[np.uint32], numbers: NDArray[np.uint16], patches: NDArray[np.uint32]
) -> int:
    """Write one strip, and return the count of its patches."""
    for lane in range(LANES):
        patches[0, 0, lane] = patches[0, 1, lane] = _USUAL
    count = 1
    for block in range(len(body)):
        unusual = 0
        for lane in range(LANES):
            half, column = lane // 2 % 2, lane // 4 * 4 + lane % 2 * 2  # as `_interleave` will deal them
            both = 0
            for word in range(2):
                four = np.int64(words[half, column, block, word]) | np.int64(words[half, column + 1, block, word]) << 32
                body[block, 1 + word, lane], highs = _even_bytes(four), _even_bytes(four >> 8)
                both |= (highs & _SIGNS) >> 1 | (highs & _EXPONENTS) << 3 if word else highs & _KEPT
                patches[count, word, lane] = highs & ~_KEPT
                unusual |= highs & ~_KEPT ^ _USUAL
            body[block, 0, lane] = both
        if unusual:
            numbers[block] = count
            count += 1
    return count


@compiled
def _even_bytes(eight: Any) -> int:
    spread = eight & 0x00FF00FF00FF00FF
    spread = (spread | spread >> 8) & 0x0000FFFF0000FFFF
    return int((spread | spread >> 16) & 0xFFFFFFFF)


def compressed_tile(
    builder: ir.IRBuilder,
    _kind: DotWeights,
    sums: ir.Value,
    height: ir.Value,
    inputs: ir.Value,
    weights: ir.Value,
    turns: ir.Value,
    _plane_bytes: ir.Value,
    ahead: ir.Value,
    _ahead_plane_bytes: ir.Value,
    ahead_stride: ir.Value,
    table: ir.Value,
    _group_turns: ir.Value,
    _table_turns: ir.Value,
    scale: ir.Value,
) -> None:
    """As `dot_tile`, for one plane of one panel."""
    sums, inputs, weights, ahead, table, scale = pointers(builder, sums, inputs, weights, ahead, table, scale)
    block_stride = builder.udiv(builder.add(ahead_stride, I64(_TURN_BLOCKS - 1)), I64(_TURN_BLOCKS))
    strip = _Strip(builder, weights, table)
    for rows in heights(builder, height):
        tile = Tile(builder, rows)
        with loop(builder, I64(0), turns) as turn:
            strip.prefetch(turn)
            wanted = advance(builder, ahead, builder.mul(turn, ahead_stride))
            factors = advance(builder, inputs, turn, TILE_ROWS * LINE_BYTES)
            for place in range(_TURN_BLOCKS):
                emit.prefetch(builder, wanted, _BLOCK_BYTES)
                wanted = emit.opaque(builder, advance(builder, wanted, block_stride))
                if rows > SHORT_ROWS and 2 * place < rows:  # two lines of inputs; restoring leaves less slack for them
                    later = advance(builder, factors, I64(_INPUTS_AHEAD_TURNS * TILE_ROWS + 2 * place), LINE_BYTES)
                    emit.prefetch(builder, later, 2 * LINE_BYTES, level=1)
                block = builder.add(builder.mul(turn, I64(_TURN_BLOCKS)), I64(place))
                for word, vectors in enumerate(strip.restore(block), 2 * place):
                    tile.accumulate(advance(builder, factors, I64(word), 4), WORD_TURN // 2, vectors, bfloat16_dot)
        factor = emit.splat(builder, emit.load(builder, scale, 0, FLOAT))
        for total in chain(*tile.sums):
            builder.store(builder.fmul(builder.load(total), factor), total)
        tile.write(sums, TILE_COLUMNS)


def read_compressed_row(
    builder: ir.IRBuilder,
    _kind: DotWeights,
    out: ir.Value,
    width: ir.Value,
    panel: ir.Value,
    lane: ir.Value,
    _plane_bytes: ir.Value,
    table: ir.Value,
    _group: ir.Value,
) -> None:
    """As `read_row`, up to the end of a block."""
    out, panel, table = pointers(builder, out, panel, table)
    strip = _Strip(builder, panel, table)
    with loop(builder, I64(0), builder.udiv(builder.add(width, I64(_BLOCK_INPUTS - 1)), I64(_BLOCK_INPUTS))) as block:
        place = advance(builder, out, block, 4 * _BLOCK_INPUTS)
        for index, (vectors, half) in enumerate(product(strip.restore(block), range(2))):
            floats = [half_of(builder, vector, half) for vector in vectors]
            emit.store(builder, place, 4 * index, pick_column(builder, floats, lane))


class _Strip:
    """One strip of a compressed matrix. Its methods write IR."""

    def __init__(self, builder: ir.IRBuilder, weights: ir.Value, table: ir.Value) -> None:
        self._builder, self._weights = builder, weights
        self._patches = emit.load(builder, table, 0, weights.type)
        self._numbers = advance(builder, table, I64(_ADDRESS_BYTES))
        self._signs = emit.splat(builder, emit.opaque(builder, I32(_SIGNS)))  # LLVM would make two masks of a constant

    def prefetch(self, turn: ir.Value) -> None:
        builder = self._builder
        for start, turn_bytes in (self._numbers, 2 * _TURN_BLOCKS), (self._patches, LINE_BYTES):
            emit.prefetch(
                builder, advance(builder, advance(builder, start, turn, turn_bytes), I64(TABLES_AHEAD_BYTES)), 1
            )

    def restore(self, block: ir.Value) -> Iterator[list[ir.Value]]:
        """The two vectors of each word. The second's are made only once the first's are used, to spare registers."""
        builder = self._builder
        source = advance(builder, self._weights, block, _BLOCK_BYTES)
        number = builder.zext(emit.load(builder, advance(builder, self._numbers, block, 2), 0, I16), I64)
        patch = advance(builder, self._patches, number, _PATCH_BYTES)
        for word in range(2):
            kept = emit.load(builder, source, 0, WORDS)
            if word:  # two shifts, as Zen would run one rotation on the units that multiply
                signs, exponents = builder.shl(kept, constant(1, WORDS)), builder.lshr(kept, constant(3, WORDS))
                kept = builder.xor(builder.and_(builder.xor(signs, exponents), self._signs), exponents)
            left_out = emit.load(builder, patch, word * _VECTOR_BYTES, WORDS)
            highs = builder.or_(builder.and_(kept, constant(_KEPT, WORDS)), left_out)
            yield _interleave(builder, emit.load(builder, source, (1 + word) * _VECTOR_BYTES, WORDS), highs)


def _interleave(builder: ir.IRBuilder, lows: ir.Value, highs: ir.Value) -> list[ir.Value]:
    """Of every 16 bytes, the first 8 go to one vector and the rest to the other. x86 has an instruction for each."""
    lows, highs = (builder.bitcast(each, ir.VectorType(I8, _VECTOR_BYTES)) for each in (lows, highs))
    vectors = []
    for half in range(2):
        order = [byte + side for byte in range(_VECTOR_BYTES) if byte // 8 % 2 == half for side in (0, _VECTOR_BYTES)]
        vectors.append(builder.shuffle_vector(lows, highs, ir.VectorType(I32, _VECTOR_BYTES)(order)))
    return [builder.bitcast(each, WORDS) for each in vectors]
