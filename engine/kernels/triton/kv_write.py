"""Scatters a step's keys and values into their pages."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803

import triton
import triton.language as tl
from torch import Tensor

from kvgate.engine.kernels.interface import INT8_PEAK, KvCache
from kvgate.engine.kernels.triton.checks import FLOATS, INDICES, check, check_cache
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

TILE_ELEMENTS = 1024


@triton.jit
def _store(vectors, pool, scales, target, head_inside, HEAD_DIM: tl.constexpr, PEAK: tl.constexpr):
    dim = tl.arange(0, vectors.shape[1])[None, :]
    if scales is not None:
        # A maximum skips NaN. The sum carries it into the scale, so that the sequence fails as it would in 16 bits.
        scale = (tl.max(tl.abs(vectors), axis=1) / PEAK + tl.sum(vectors * 0.0, axis=1))[:, None]
        tl.store(scales + target, scale, mask=head_inside)
        vectors = tl.floor(vectors / tl.where(scale > 0, scale, 1.0) + 0.5)
    tl.store(pool + target * HEAD_DIM + dim, vectors.to(pool.dtype.element_ty), mask=head_inside & (dim < HEAD_DIM))


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _write_kv(
    key, value, key_cache, value_cache, key_scales, value_scales, slots,
    key_row_stride, key_head_stride, value_row_stride, value_head_stride,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_DIM: tl.constexpr, PEAK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dim = tl.arange(0, TILE_DIM)[None, :]
    inside = (head < KV_HEADS) & (dim < HEAD_DIM)
    slot = tl.load(slots + row).to(tl.int64)
    keys = tl.load(key + row * key_row_stride + head * key_head_stride + dim, mask=inside, other=0.0)
    values = tl.load(value + row * value_row_stride + head * value_head_stride + dim, mask=inside, other=0.0)
    target = (slot // PAGE * KV_HEADS + head) * PAGE + slot % PAGE
    _store(keys.to(tl.float32), key_cache, key_scales, target, head < KV_HEADS, HEAD_DIM, PEAK)
    _store(values.to(tl.float32), value_cache, value_scales, target, head < KV_HEADS, HEAD_DIM, PEAK)


def write_kv(key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None:
    check("key", key, (None, None, None), FLOATS, key.device)
    check_cache(cache, like=key)
    rows, kv_heads, head_dim = key.shape
    if kv_heads != cache.keys.shape[1]:
        raise ValueError(f"key has {kv_heads} heads and the cache has {cache.keys.shape[1]}")
    check("value", value, key.shape, (key.dtype,), key.device)
    check("slots", slots, (rows,), INDICES, key.device)
    tile_dim = triton.next_power_of_2(head_dim)
    tile_heads = max(1, TILE_ELEMENTS // tile_dim)
    _write_kv[(rows, triton.cdiv(kv_heads, tile_heads))](
        key, value, *cache, slots, key.stride(0), key.stride(1), value.stride(0), value.stride(1),
        KV_HEADS=kv_heads, HEAD_DIM=head_dim, PAGE=BLOCK_TOKENS, TILE_HEADS=tile_heads, TILE_DIM=tile_dim,
        PEAK=INT8_PEAK, enable_fp_fusion=True,
    )  # fmt: skip
