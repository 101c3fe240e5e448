"""Triton kernels for NVIDIA GPUs from sm_80 on.

Triton compiles a kernel anew when an integer argument becomes 1 or a multiple of 16, or a pointer's alignment changes.
Every argument that follows the batch opts out of that, so each kernel compiles once for a model. Offsets that grow
with the batch or the pool are 64-bit, and no wrapper reads a tensor's contents, which would wait for the device.
Each launch asks for fused multiply-adds, since Triton 3.9 warns that its default will change.
"""

from functools import partial

from kvgate.engine.kernels.triton import attention, experts, kv_write, low_rank, norm, product, rope, swiglu
from kvgate.engine.kernels.triton.tiles import Gpu

__all__ = ["Gpu", "TritonKernels"]


class TritonKernels:
    """Implements `Kernels`. The caller makes the tensors' GPU the current device, which is where Triton launches."""

    rms_norm = staticmethod(norm.rms_norm)
    rope = staticmethod(rope.rope)
    write_kv = staticmethod(kv_write.write_kv)
    swiglu = staticmethod(swiglu.swiglu)
    add_low_rank = staticmethod(low_rank.add_low_rank)

    def __init__(self, gpu: Gpu) -> None:
        self.attention = partial(attention.attention, gpu)
        self.product = partial(product.product, gpu)
        self.experts = partial(experts.experts, gpu)
