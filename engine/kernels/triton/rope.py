"""Rotary position embedding, in place."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.engine.kernels.triton.checks import FLOATS, INDICES, check

TILE_PAIRS = 1024


@triton.jit
def _rotate(row, head_stride, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr, TILE_HEADS: tl.constexpr):
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    pair = tl.arange(0, cos.shape[1])[None, :]
    inside = (head < HEADS) & (pair < HALF)
    first = row + head.to(tl.int64) * head_stride + pair
    low = tl.load(first, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(first + HALF, mask=inside, other=0.0).to(tl.float32)
    # Triton may give one element to several warps, and none must read what another has already rotated.
    tl.debug_barrier()
    tl.store(first, low * cos - high * sin, mask=inside)
    tl.store(first + HALF, high * cos + low * sin, mask=inside)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _rope(
    query, key, positions, cos_table, sin_table,
    query_row_stride, query_head_stride, key_row_stride, key_head_stride, cos_stride, sin_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_HALF: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row).to(tl.int64)
    pair = tl.arange(0, TILE_HALF)[None, :]
    cos = tl.load(cos_table + position * cos_stride + pair, mask=pair < HALF, other=0.0)
    sin = tl.load(sin_table + position * sin_stride + pair, mask=pair < HALF, other=0.0)
    _rotate(query + row * query_row_stride, query_head_stride, cos, sin, HEADS, HALF, TILE_HEADS)
    _rotate(key + row * key_row_stride, key_head_stride, cos, sin, KV_HEADS, HALF, TILE_HEADS)


def rope(query: Tensor, key: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> None:
    device = query.device
    check("query", query, (None, None, None), FLOATS, device)
    rows, heads, head_dim = query.shape
    if head_dim % 2:
        raise ValueError(f"head_dim is {head_dim}; rotation needs an even number")
    half = head_dim // 2
    check("key", key, (rows, None, head_dim), (query.dtype,), device)
    check("positions", positions, (rows,), INDICES, device)
    check("cos", cos, (None, half), (torch.float32,), device)
    check("sin", sin, cos.shape, (torch.float32,), device)
    kv_heads = key.shape[1]
    tile_half = triton.next_power_of_2(half)
    tile_heads = max(1, TILE_PAIRS // tile_half)
    _rope[(rows, triton.cdiv(max(heads, kv_heads), tile_heads))](
        query, key, positions, cos, sin,
        query.stride(0), query.stride(1), key.stride(0), key.stride(1), cos.stride(0), sin.stride(0),
        HEADS=heads, KV_HEADS=kv_heads, HALF=half, TILE_HEADS=tile_heads, TILE_HALF=tile_half, enable_fp_fusion=True,
    )  # fmt: skip
