"""Where a test runs the Triton kernels: in the interpreter, and with `-m gpu` on a device."""

from dataclasses import dataclass

import pytest
import torch

from kvgate.engine.kernels.interface import Kernels
from kvgate.engine.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
# That of float32 is too tight for TF32 products to pass.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@dataclass
class Target:
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype

    def normal(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def nans(self, *shape):
        return torch.full(shape, torch.nan, device=self.device, dtype=self.dtype)

    def indices(self, values):
        return torch.tensor(values, device=self.device, dtype=torch.int32)

    def assert_close(self, actual, expected):
        torch.testing.assert_close(actual, expected, atol=TOLERANCE[self.dtype], rtol=TOLERANCE[self.dtype])


def targets(device, *dtypes):
    marks = ON_GPU if device == "cuda" else []
    return [pytest.param((device, dtype), id=f"{device}-{dtype}", marks=marks) for dtype in dtypes]


GPU_BFLOAT16 = targets("cuda", "bfloat16")
# The interpreter's bfloat16 arithmetic is wrong.
EVERY_TARGET = targets("cpu", "float32", "float16") + targets("cuda", "float32") + GPU_BFLOAT16


def on(params):
    return pytest.mark.parametrize("target", params, indirect=True)
