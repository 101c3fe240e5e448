"""RMSNorm."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803

import triton
import triton.language as tl
from torch import Tensor

from kvgate.engine.kernels.triton.checks import FLOATS, check

MIN_TILE_ELEMENTS = 1024  # narrow vectors, such as heads, share a program


@triton.jit(do_not_specialize=["vectors"])
def _rms_norm(
    x, weight, out, row_stride, head_stride, vectors, eps,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE_VECTORS: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0).to(tl.int64) * TILE_VECTORS + tl.arange(0, TILE_VECTORS)[:, None]
    column = tl.arange(0, TILE_WIDTH)[None, :]
    inside = (vector < vectors) & (column < WIDTH)
    source = x + (vector // HEADS) * row_stride + (vector % HEADS) * head_stride + column
    values = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=1) / WIDTH + eps)
    tl.store(out + vector * WIDTH + column, values * scale[:, None] * gain, mask=inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    by_head = x.unsqueeze(1) if x.ndim == 2 else x
    check("x", by_head, (None, None, None), FLOATS, x.device)
    rows, heads, width = by_head.shape
    check("weight", weight, (width,), FLOATS, x.device)
    out = x.new_empty(x.shape)
    tile_width = triton.next_power_of_2(width)
    tile_vectors = max(1, MIN_TILE_ELEMENTS // tile_width)
    _rms_norm[(triton.cdiv(rows * heads, tile_vectors),)](
        x, weight, out, by_head.stride(0), by_head.stride(1), rows * heads, float(eps),
        HEADS=heads, WIDTH=width, TILE_VECTORS=tile_vectors, TILE_WIDTH=tile_width,
        num_warps=4 if tile_width <= 2048 else 8, enable_fp_fusion=True,
    )  # fmt: skip
    return out
