"""SwiGLU."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
# ruff: noqa: N803

import triton
import triton.language as tl
from torch import Tensor

from kvgate.engine.kernels.triton.checks import FLOATS, check

TILE_COLUMNS = 1024  # 16 bytes for each thread of 4 warps, in a 16-bit type


@triton.jit
def _swiglu(gate_up, out, row_stride, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    source = gate_up + row * row_stride + column
    gate = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(source + WIDTH, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=inside)


def swiglu(gate_up: Tensor) -> Tensor:
    check("gate_up", gate_up, (None, None), FLOATS, gate_up.device)
    rows, columns = gate_up.shape
    if columns % 2:
        raise ValueError(f"gate_up has {columns} columns; expected an even number")
    width = columns // 2
    out = gate_up.new_empty((rows, width))
    _swiglu[(rows, triton.cdiv(width, TILE_COLUMNS))](
        gate_up, out, gate_up.stride(0), WIDTH=width, TILE=TILE_COLUMNS, enable_fp_fusion=True
    )
    return out
