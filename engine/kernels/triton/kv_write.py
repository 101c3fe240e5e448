"""Scatters a step's keys and values into their pages."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803

import triton
import triton.language as tl
from torch import Tensor

from kvgate.engine.kernels.triton.checks import FLOATS, INDICES, check, check_caches
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

TILE_ELEMENTS = 1024


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _write_kv(
    key, value, key_cache, value_cache, slots, key_row_stride, key_head_stride, value_row_stride, value_head_stride,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_DIM: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dim = tl.arange(0, TILE_DIM)[None, :]
    inside = (head < KV_HEADS) & (dim < HEAD_DIM)
    slot = tl.load(slots + row).to(tl.int64)
    keys = tl.load(key + row * key_row_stride + head * key_head_stride + dim, mask=inside)
    values = tl.load(value + row * value_row_stride + head * value_head_stride + dim, mask=inside)
    target = ((slot // PAGE * KV_HEADS + head) * PAGE + slot % PAGE) * HEAD_DIM + dim
    tl.store(key_cache + target, keys, mask=inside)
    tl.store(value_cache + target, values, mask=inside)


def write_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    check("key", key, (None, None, None), FLOATS, key.device)
    check_caches(key_cache, value_cache, like=key)
    rows, kv_heads, head_dim = key.shape
    if kv_heads != key_cache.shape[1]:
        raise ValueError(f"key has {kv_heads} heads and the caches have {key_cache.shape[1]}")
    check("value", value, key.shape, (key.dtype,), key.device)
    check("slots", slots, (rows,), INDICES, key.device)
    tile_dim = triton.next_power_of_2(head_dim)
    tile_heads = max(1, TILE_ELEMENTS // tile_dim)
    _write_kv[(rows, triton.cdiv(kv_heads, tile_heads))](
        key, value, key_cache, value_cache, slots, key.stride(0), key.stride(1), value.stride(0), value.stride(1),
        KV_HEADS=kv_heads, HEAD_DIM=head_dim, PAGE=BLOCK_TOKENS, TILE_HEADS=tile_heads, TILE_DIM=tile_dim,
        enable_fp_fusion=True,
    )  # fmt: skip
