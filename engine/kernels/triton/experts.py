"""A mixture of experts as two grouped products, over (row, expert) pairs sorted by expert.

A tile's pairs share an expert. The host never learns how many each has: the grid allows for the worst case, and each
program finds its own tile from the experts' bounds. So a graph can replay it.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.engine.kernels.triton.checks import FLOATS, INDICES, check
from kvgate.engine.kernels.triton.tiles import Gpu


@triton.jit
def _find_tile(bounds, tile, EXPERTS: tl.constexpr, TILE_EXPERTS: tl.constexpr, TILE_PAIRS: tl.constexpr):
    """Its expert, and its range of sorted pairs, which is empty for a tile past the last."""
    expert = tl.arange(0, TILE_EXPERTS)
    starts = tl.load(bounds + expert, mask=expert < EXPERTS, other=0)
    ends = tl.load(bounds + expert + 1, mask=expert < EXPERTS, other=0)
    tiles = tl.cdiv(ends - starts, TILE_PAIRS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    first = tl.sum(tl.where(mine, starts + within * TILE_PAIRS, 0))
    return tl.sum(tl.where(mine, expert, 0)).to(tl.int64), first, tl.sum(tl.where(mine, ends, 0))


@triton.jit
def _grouped_product(
    x, matrices, shares, out, order, bounds, x_stride,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr, TILE_PAIRS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
):  # fmt: skip
    """Without `shares`: a row of `x` for each token, through gate, up and SwiGLU. With them: one for each pair."""
    expert, first, end = _find_tile(bounds, tl.program_id(1), EXPERTS, TILE_EXPERTS, TILE_PAIRS)
    if first >= end:
        return
    place = first + tl.arange(0, TILE_PAIRS)
    pair, pair_inside = tl.load(order + place, mask=place < end, other=0)[:, None], (place < end)[:, None]
    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    if shares is None:
        x_rows = x + pair // CHOICES * x_stride
        # Gate and up rows alternate in the tile, so that one product does both.
        both = tl.program_id(0) * (2 * TILE_OUTPUTS) + tl.arange(0, 2 * TILE_OUTPUTS)[:, None]
        weight_rows = matrices + ((2 * expert + both % 2) * OUTPUTS + both // 2) * INPUTS
        weight_inside = both < 2 * OUTPUTS
    else:
        x_rows = x + pair * x_stride
        weight_rows = matrices + (expert * OUTPUTS + output[:, None]) * INPUTS
        weight_inside = output[:, None] < OUTPUTS

    total = tl.zeros((TILE_PAIRS, weight_rows.shape[0]), tl.float32)
    for first_input in range(0, INPUTS, TILE_INPUTS):
        column = first_input + tl.arange(0, TILE_INPUTS)[None, :]
        activations = tl.load(x_rows + column, mask=pair_inside & (column < INPUTS), other=0.0)
        weights = tl.load(weight_rows + column, mask=weight_inside & (column < INPUTS), other=0.0)
        total = tl.dot(activations, tl.trans(weights), total, input_precision="ieee")
    if shares is None:
        gate, up = tl.split(tl.reshape(total, (TILE_PAIRS, TILE_OUTPUTS, 2)))
        result = gate * tl.sigmoid(gate) * up
    else:
        result = total * tl.load(shares + pair)
    tl.store(out + pair * OUTPUTS + output[None, :], result, mask=pair_inside & (output < OUTPUTS)[None, :])


def experts(gpu: Gpu, x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    check("x", x, (None, None), FLOATS, x.device)
    rows, hidden = x.shape
    check("down", down, (None, hidden, None), (x.dtype,), x.device)
    count, _, inner = down.shape
    check("gate_up", gate_up, (count, 2 * inner, hidden), (x.dtype,), x.device)
    check("choices", choices, (rows, None), INDICES, x.device)
    check("shares", shares, choices.shape, (torch.float32,), x.device)
    if not (gate_up.is_contiguous() and down.is_contiguous() and shares.is_contiguous()):
        raise ValueError("gate_up, down and shares must be contiguous")

    pairs = choices.numel()
    chosen, order = choices.flatten().sort(stable=True)
    bounds = torch.searchsorted(chosen, torch.arange(count + 1, dtype=torch.int32, device=x.device), out_int32=True)
    tile = gpu.expert_tile(triton.cdiv(pairs, count), x.dtype)
    most_tiles = min(pairs, count) + (pairs - min(pairs, count)) // tile.rows

    def run(x: Tensor, matrices: Tensor, shares: Tensor | None, out: Tensor, tile_outputs: int) -> Tensor:
        _grouped_product[(triton.cdiv(out.shape[1], tile_outputs), most_tiles)](
            x, matrices, shares, out, order, bounds, x.stride(0),
            EXPERTS=count, CHOICES=choices.shape[1], INPUTS=x.shape[1], OUTPUTS=out.shape[1],
            TILE_EXPERTS=triton.next_power_of_2(count), TILE_PAIRS=tile.rows, TILE_OUTPUTS=tile_outputs,
            TILE_INPUTS=tile.inputs, num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True,
        )  # fmt: skip
        return out

    activated = run(x, gate_up, None, x.new_empty((pairs, inner)), tile.outputs // 2)
    # Zeros stay where the expert is on another rank.
    by_pair = run(activated, down, shares, x.new_zeros((pairs, hidden)), tile.outputs)
    return by_pair.view(rows, -1, hidden).sum(1)
