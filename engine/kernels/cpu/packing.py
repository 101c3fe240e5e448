"""A model's weights, rearranged in the order in which the tiles read them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgate.engine.kernels.cpu.matrix_tiles import FORMATS, RUN_DEPTH, TURN_DEPTH, Format
from kvgate.engine.kernels.cpu.memory import Arena, Floats, Records, round_up
from kvgate.engine.kernels.cpu.target import LANES, TASK_COLUMNS, TILE_COLUMNS
from kvgate.engine.kernels.cpu.tiles import STREAMS
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.weights import Weights

# A matrix as compiled code sees it. The format is data, not a type, so one compiled step serves every checkpoint.
_MATRIX = np.dtype(
    [(field, np.int64) for field in ("address", "format", "depth", "strips", "plane_bytes", "strip_bytes")]
)
MATRICES_PER_LAYER = 4

_DTYPES = {Format.FLOAT32: torch.float32, Format.BFLOAT16: torch.bfloat16, Format.FLOAT16: torch.float16}


class Model(NamedTuple):
    matrices: Records  # qkv, attention out, gate and up, down for each layer; then the head
    embedding: Records  # of one
    norms: Floats  # [2 * layers + 1, padded hidden size], in the order of use
    qkv_bias: Floats  # [layers, qkv width], or no rows
    qk_norms: Floats  # [layers, 2, head_dim], or no rows
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float


def pack(config: ModelConfig, weights: Weights, arena: Arena) -> Model:
    """The result points into `arena`."""
    matrices: list[tuple[int, ...]] = []
    norms: list[Tensor] = []
    biases: list[Tensor] = []
    qk_norms: list[Tensor] = []
    for index in range(config.layers):
        layer = weights.layer(index)
        in_order = (layer.qkv, layer.attention_out, _pair_gate_with_up(layer.gate_up), layer.down)
        matrices += [_pack_matrix(matrix, arena) for matrix in in_order]
        norms += [layer.attention_norm, layer.mlp_norm]
        biases += [bias for bias in (layer.qkv_bias,) if bias is not None]
        qk_norms += [norm for norm in (layer.query_norm, layer.key_norm) if norm is not None]
    head = _pack_matrix(weights.head(), arena)
    embedding = head if config.tied_head else _pack_matrix(weights.embedding(), arena)
    return Model(
        matrices=np.array([*matrices, head], _MATRIX),
        embedding=np.array([embedding], _MATRIX),
        norms=_padded(torch.from_numpy(_stack([*norms, weights.final_norm()])), 1, TILE_COLUMNS).numpy(),
        qkv_bias=_stack(biases).reshape(-1, (config.heads + 2 * config.kv_heads) * config.head_dim),
        qk_norms=_stack(qk_norms).reshape(-1, 2, config.head_dim),
        hidden_size=config.hidden_size,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        norm_eps=float(config.norm_eps),
    )


def _pack_matrix(matrix: Tensor, arena: Arena) -> tuple[int, ...]:
    """Cut [out, in] into panels of `TILE_COLUMNS` outputs. A strip is one task's panels in one plane."""
    stored = next((stored for stored in FORMATS if _DTYPES[stored] == matrix.dtype), Format.FLOAT32)
    matrix = _padded(matrix, TASK_COLUMNS, TURN_DEPTH)
    panels, depth = len(matrix) // TILE_COLUMNS, matrix.shape[1]
    memory = arena.take(matrix.numel() * _DTYPES[stored].itemsize)
    planes, runs = torch.from_numpy(memory).view(_DTYPES[stored]), (STREAMS, panels, depth // TURN_DEPTH, RUN_DEPTH)
    planes = planes.view(*runs, LANES, 2).mT if stored == Format.BFLOAT16 else planes.view(*runs, 2, LANES)
    by_output = planes.permute(1, 4, 5, 2, 0, 3)  # [panel, vector, lane] by [turn, plane, place in the run]
    by_output.copy_(matrix.reshape(by_output.shape))
    plane_bytes, strips = len(memory) // STREAMS, len(matrix) // TASK_COLUMNS
    return memory.ctypes.data, stored, depth, strips, plane_bytes, plane_bytes // strips


def _pair_gate_with_up(gate_up: Tensor) -> Tensor:
    """Alternate vectors of gate and up outputs, so that one tile holds both factors of SwiGLU."""
    halves = [_padded(half, LANES, 1).reshape(-1, LANES, half.shape[1]) for half in gate_up.chunk(2)]
    return torch.stack(halves, 1).flatten(0, 2)


def _padded(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    rows, columns = matrix.shape
    padding = (0, round_up(columns, column_multiple) - columns, 0, round_up(rows, row_multiple) - rows)
    return pad(matrix, padding) if any(padding) else matrix


def _stack(vectors: list[Tensor]) -> Floats:
    return np.array([vector.float().numpy() for vector in vectors], np.float32)
