"""Triton kernels for NVIDIA GPUs from sm_80 on.

Triton compiles a kernel anew when an integer argument becomes 1 or a multiple of 16, or a pointer's alignment changes.
Every argument that follows the batch opts out of that, so each kernel compiles once for a model. Offsets that grow
with the batch or the pool are 64-bit, and no wrapper reads a tensor's contents, which would wait for the device.
Each launch asks for fused multiply-adds, since Triton 3.9 warns that its default will change.
"""

import torch
from torch import Tensor

from kvgate.engine.kernels.interface import Pages
from kvgate.engine.kernels.triton.attention import attention
from kvgate.engine.kernels.triton.kv_write import write_kv
from kvgate.engine.kernels.triton.norm import rms_norm
from kvgate.engine.kernels.triton.rope import rope
from kvgate.engine.kernels.triton.swiglu import swiglu

__all__ = ["TritonKernels"]


class TritonKernels:
    """Implements `Kernels`. Triton launches on the current device, so each call selects that of its tensors."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        with torch.cuda.device_of(x):
            return rms_norm(x, weight, eps)

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> None:
        with torch.cuda.device_of(query):
            rope(query, key, positions, cos, sin)

    def write_kv(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        with torch.cuda.device_of(key):
            write_kv(key, value, key_cache, value_cache, slots)

    def attention(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, pages: Pages) -> Tensor:
        with torch.cuda.device_of(query):
            return attention(query, key_cache, value_cache, pages)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        with torch.cuda.device_of(gate_up):
            return swiglu(gate_up)
