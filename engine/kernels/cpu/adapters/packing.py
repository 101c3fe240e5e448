"""Rearranges an adapter in the order in which its tiles read it."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from kvgate.engine.kernels.cpu.adapters.products import FACTORS
from kvgate.engine.kernels.cpu.adapters.tiles import BLOCK_RANKS, STRIP_VECTORS, expand_tile, shrink_tile
from kvgate.engine.kernels.cpu.matrices.packing import FLOAT_FORMATS, arranged, padded
from kvgate.engine.kernels.cpu.memory import Arena, Records
from kvgate.engine.kernels.cpu.routines import routine
from kvgate.engine.kernels.cpu.target import LANES, LINE_FLOATS
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.weights import LayerAdapter, LowRank

_NOTHING = (0,) * len(FACTORS)


def pack_adapter(config: ModelConfig, layers: Sequence[LayerAdapter], arena: Arena) -> Records:
    """`FACTORS` for each of the model's matrices, the head too. They point into `arena`."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    packed = []
    for layer in layers:
        packed += [
            _pack(layer.qkv, (queries, keys, keys), hidden, arena),
            _pack(layer.attention_out, (hidden,), queries, arena),
            _pack(layer.gate_up, (inner, inner), hidden, arena, gated=True),
            _pack(layer.down, (hidden,), inner, arena),
        ]
    return np.array([*packed, _NOTHING], FACTORS)


def _pack(
    parts: Sequence[LowRank | None], widths: tuple[int, ...], inputs: int, arena: Arena, *, gated: bool = False
) -> tuple[int, ...]:
    ranks = tuple(len(part.down) if part else 0 for part in parts)
    for part, width, rank in zip(parts, widths, ranks, strict=True):
        if part and (part.down.shape, part.up.shape) != ((rank, inputs), (width, rank)):
            raise ValueError(f"an adapter's factors do not fit a matrix of {width} by {inputs}")
    if not any(ranks):
        return _NOTHING
    down = padded(torch.cat([part.down for part in parts if part]), BLOCK_RANKS, LINE_FLOATS)
    down = _keep(_narrowest(down), arena)

    first_ranks, depth, places = _layout(widths, ranks, gated)
    up = torch.zeros(len(first_ranks) * LANES, depth)
    for part, (outputs, offset) in zip(parts, places, strict=True):
        if part:
            up[:, offset : offset + len(part.down)].index_copy_(0, outputs, part.up)
    up = _keep(_narrowest(up).view(-1, STRIP_VECTORS * LANES, depth).mT, arena)
    return (
        len(down) // BLOCK_RANKS,
        down[:BLOCK_RANKS].nbytes,
        down.shape[1] // LINE_FLOATS,
        depth,
        up[0].nbytes,
        down.data_ptr(),
        up.data_ptr(),
        _keep(first_ranks, arena).data_ptr(),
        routine(shrink_tile, FLOAT_FORMATS[down.dtype]),
        routine(expand_tile, FLOAT_FORMATS[up.dtype]),
    )


@lru_cache
def _layout(
    widths: tuple[int, ...], ranks: tuple[int, ...], gated: bool
) -> tuple[Tensor, int, list[tuple[Tensor, int]]]:
    """The first rank that each vector of outputs takes, and how many.

    Then for each part: where the base matrix puts its outputs, and where its ranks start among those taken.
    """
    # Numbered from 1, since padding is 0.
    owners = torch.arange(1, len(widths) + 1).repeat_interleave(torch.tensor(widths))
    owners = arranged(owners[:, None], 1, gated)[:, 0]
    outputs = [(owners == part + 1).nonzero()[:, 0] for part in range(len(widths))]
    starts = [sum(ranks[:part]) for part in range(len(ranks))]
    first_ranks = torch.zeros(len(owners) // LANES, dtype=torch.int16)
    if not gated and any(width % LANES for width in widths):  # a vector may hold two parts, so each takes every rank
        return first_ranks, sum(ranks), list(zip(outputs, starts, strict=True))
    depth = max(ranks)
    firsts = [min(start, sum(ranks) - depth) for start in starts]
    for own, first in zip(outputs, firsts, strict=True):
        first_ranks[own // LANES] = first
    return first_ranks, depth, [(own, start - first) for own, start, first in zip(outputs, starts, firsts, strict=True)]


def _narrowest(matrix: Tensor) -> Tensor:
    """In 16 bits if that changes no number, since a decode step waits for these bytes."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(rows.to(dtype).float().equal(rows) for rows in (matrix[:1], matrix)):
            return matrix.to(dtype)
    return matrix


def _keep(values: Tensor, arena: Arena) -> Tensor:
    return torch.from_numpy(arena.take(values.nbytes)).view(values.dtype).view(values.shape).copy_(values)
