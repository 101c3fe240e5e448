"""Imports are late, so that the scheduler's tests load no torch."""

import pytest


@pytest.fixture(scope="session")
def interpreter():
    pytest.importorskip("triton")
    from support.interpreter import interpreted_kernels

    with interpreted_kernels() as kernels:
        yield kernels


@pytest.fixture
def target(request):
    import torch

    from kvgate.engine.kernels.triton import Gpu, TritonKernels
    from support.kernel_targets import Target

    device, dtype = torch.device(request.param[0]), getattr(torch, request.param[1])
    torch.manual_seed(0)
    kernels = TritonKernels(Gpu.of(device)) if device.type == "cuda" else request.getfixturevalue("interpreter")
    return Target(kernels, device, dtype)
