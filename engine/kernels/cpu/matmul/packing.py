"""Weight packing: a matrix rearranged in the order in which the tiles read it."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgate.engine.kernels.arithmetic import Arithmetic
from kvgate.engine.kernels.cpu import target
from kvgate.engine.kernels.cpu.formats import BITS, Format
from kvgate.engine.kernels.cpu.matmul.amx import amx_tile
from kvgate.engine.kernels.cpu.matmul.compressed import (
    compress,
    compressed_tile,
    compressing_scale,
    read_compressed_row,
)
from kvgate.engine.kernels.cpu.matmul.dot_tiles import DotWeights, dot_tile, read_dot_row, round_row
from kvgate.engine.kernels.cpu.matmul.layout import (
    FLOAT_RUN,
    FLOAT_TURN,
    LARGEST_GROUP,
    LARGEST_ROTATED_GROUP,
    MATRIX,
    TABLE_BYTES,
    WORD_RUN,
    WORD_TURN,
)
from kvgate.engine.kernels.cpu.matmul.tiles import LOW_CODE_OFFSET, float_tile, integer_tile, read_row
from kvgate.engine.kernels.cpu.memory import Arena, Records, round_up
from kvgate.engine.kernels.cpu.routines import Emitter, routine
from kvgate.engine.kernels.cpu.target import LANES, PLANES, TASK_COLUMNS, TASK_PANELS, TILE_COLUMNS
from kvgate.engine.model.weights.base import Matrix, QuantizedMatrix

_FLOAT_FORMATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}
_INTEGER_FORMATS = {"int8": Format.INT8, "int4": Format.INT4}
_LARGEST_SCALE_EXPONENT = 15
_DEEPEST_SLICE = 2560
_BY_OUTPUT = (1, 3, 5, 6, 2, 0, 4)  # [strip, panel, vector, lane] by [turn, plane, place in the run]


def pack_matrix(matrix: Matrix, arena: Arena, arithmetic: Arithmetic, *, gated: bool = False) -> Records:
    """`matrix` is [out, in]. If `gated`, its halves are the two factors of SwiGLU. The record points into `arena`."""
    record = np.zeros((), MATRIX)
    if isinstance(matrix, QuantizedMatrix):
        _pack_integers(record, matrix, arena, gated, arithmetic.byte_inputs)
    elif arithmetic.bfloat16:
        matrix = arranged(matrix.bfloat16(), WORD_TURN, gated)
        if target.TARGET.compresses_bfloat16 and (scale := compressing_scale(matrix)):
            compress(record, matrix, scale, arena)
            _use_dots(record, DotWeights.BFLOAT16, compressed_tile)
        else:
            _deal(_reserve(record, matrix, Format.BFLOAT16, WORD_TURN, arena), matrix, torch.int32)
            _use_dots(record, DotWeights.BFLOAT16, amx_tile if target.TARGET.amx else dot_tile)
    else:
        stored, matrix = _FLOAT_FORMATS[matrix.dtype], arranged(matrix, FLOAT_TURN, gated)
        planes = _reserve(record, matrix, stored, FLOAT_TURN, arena)
        planes, runs = planes.view(matrix.dtype), (*planes.shape[:4], FLOAT_RUN)
        planes = planes.view(*runs, LANES, 2).mT if stored == Format.BFLOAT16 else planes.view(*runs, 2, LANES)
        by_output = planes.permute(_BY_OUTPUT)
        by_output.copy_(matrix.reshape(by_output.shape))
        record["tile"], record["input_bytes"] = routine(float_tile, stored), 4
    return record


def pack_slices(matrix: Matrix, arena: Arena, arithmetic: Arithmetic) -> list[Records]:
    """A matrix as slices whose products add up to its own. Only bfloat16 gains by more than one."""
    if isinstance(matrix, QuantizedMatrix) or not arithmetic.bfloat16:
        return [pack_matrix(matrix, arena, arithmetic)]
    depth = matrix.shape[1]
    slice_depth = round_up(math.ceil(depth / math.ceil(depth / _DEEPEST_SLICE)), WORD_TURN)
    records = [pack_matrix(each, arena, arithmetic) for each in torch.split(matrix, slice_depth, dim=1)]
    for place, record in enumerate(records):
        record["first_input"] = place * slice_depth
    return records


def row_reader(record: Records) -> int:
    """The routine that reads one row of a packed matrix back."""
    if record["format"] == Format.BFLOAT16 and record["tables"]:
        return routine(read_compressed_row, DotWeights.BFLOAT16)
    if record["rounder"]:
        return routine(read_dot_row, DotWeights(int(record["dot_weights"])))
    return routine(read_row, Format(int(record["format"])))


def _pack_integers(record: Records, matrix: QuantizedMatrix, arena: Arena, gated: bool, byte_inputs: bool) -> None:
    if matrix.kind not in _INTEGER_FORMATS:
        raise ValueError(f"the CPU kernels take int8 and int4 weights, not {matrix.kind}")
    if matrix.rotated and not byte_inputs:
        raise ValueError("rotated weights need 8-bit inputs")
    stored = _INTEGER_FORMATS[matrix.kind]
    codes = arranged(matrix.codes, WORD_TURN, gated)
    planes = _reserve(record, codes, stored, WORD_TURN, arena)
    panels, depth = len(codes) // TILE_COLUMNS, codes.shape[1]
    codes = codes.reshape(panels, 2, LANES, depth)
    group = table_group = _group_size(matrix, depth)
    if byte_inputs:
        # An outlier that has not been spread out would round a large group's other inputs to nothing.
        group = group if matrix.rotated else WORD_TURN
        kind = DotWeights[stored.name]
        if kind == DotWeights.INT8 and matrix.zeros is None and matrix.group == matrix.shape[1]:
            kind, table_group = DotWeights.INT8_ROTATED if matrix.rotated else DotWeights.INT8_ROWS, depth
        codes = codes.view(torch.uint8) + kind.code_offset
        _deal(planes, codes[:, :1] + 16 * codes[:, 1:] if stored == Format.INT4 else codes, torch.int32)
        _use_dots(record, kind, dot_tile)
    else:
        _deal(
            planes,
            codes[:, :1] * 16 + (codes[:, 1:] + LOW_CODE_OFFSET) if stored == Format.INT4 else codes,
            torch.int16,
        )
        record["tile"], record["input_bytes"] = routine(integer_tile, stored), 2

    record["group"], record["table_group"] = group, table_group
    sources = torch.arange(0, depth, table_group) // matrix.group
    scale = 2.0 ** (math.frexp(matrix.scales.abs().max())[1] - _LARGEST_SCALE_EXPONENT)
    memory = arena.take(panels * len(sources) * TABLE_BYTES)
    tables = torch.from_numpy(memory).view(torch.float16).view(panels, len(sources), 2, TILE_COLUMNS)
    for slot, table in enumerate((matrix.scales / scale, matrix.zeros)):
        if table is not None:
            tables[:, :, slot] = arranged(table[:, sources], 1, gated).view(panels, TILE_COLUMNS, -1).mT
    record["tables"], record["table_bytes"], record["scale"] = memory.ctypes.data, len(sources) * TABLE_BYTES, scale


def _group_size(matrix: QuantizedMatrix, depth: int) -> int:
    """A tile's groups are equal, and each lies within one of the matrix's own."""
    whole = depth if matrix.group == matrix.shape[1] else math.gcd(matrix.group, depth)
    largest = LARGEST_ROTATED_GROUP if matrix.rotated else LARGEST_GROUP
    return max(size for size in range(WORD_TURN, largest + 1, WORD_TURN) if whole % size == 0)


def _reserve(record: Records, matrix: Tensor, stored: Format, turn_depth: int, arena: Arena) -> Tensor:
    """Bytes as [plane, strip, turn, panel, run], which `record` then describes."""
    (outputs, depth), memory = matrix.shape, arena.take(matrix.numel() * BITS[stored] // 8)
    turns, strips, plane_bytes = depth // turn_depth, outputs // TASK_COLUMNS, len(memory) // PLANES
    record["address"], record["format"], record["depth"], record["turns"] = memory.ctypes.data, stored, depth, turns
    record["strips"], record["plane_bytes"], record["strip_bytes"] = strips, plane_bytes, plane_bytes // strips
    return torch.from_numpy(memory).view(PLANES, strips, turns, TASK_PANELS, -1)


def _deal(planes: Tensor, matrix: Tensor, unit: torch.dtype) -> None:
    """Fill `planes` so that each lane of a vector holds one `unit` of an output's consecutive weights."""
    units = matrix.contiguous().view(unit)
    by_output = planes.view(unit).view(*planes.shape[:4], WORD_RUN * matrix.itemsize // unit.itemsize, -1, LANES)
    by_output = by_output.permute(_BY_OUTPUT)
    by_output.copy_(units.view(by_output.shape))


def _use_dots(record: Records, kind: DotWeights, tile: Emitter) -> None:
    record["tile"], record["rounder"] = routine(tile, kind), routine(round_row, kind)
    record["dot_weights"], record["input_bytes"] = kind.value, 4 // kind.word_inputs


def arranged(matrix: Tensor, column_multiple: int, gated: bool) -> Tensor:
    """Padded to whole strips. Vectors of gate and up outputs alternate, so that one tile holds both."""
    if gated:
        halves = [padded(half, LANES, 1).reshape(-1, LANES, half.shape[1]) for half in matrix.chunk(2)]
        matrix = torch.stack(halves, 1).flatten(0, 2)
    return padded(matrix, TASK_COLUMNS, column_multiple)


def padded(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    rows, columns = matrix.shape
    padding = (0, round_up(columns, column_multiple) - columns, 0, round_up(rows, row_multiple) - rows)
    return pad(matrix, padding) if any(padding) else matrix
