"""Builds the Triton kernels for a GPU that is not there."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from kvgate.engine.kernels.triton import Gpu, TritonKernels

# The most that one program may ask for, by compute capability.
SHARED_MEMORY_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


@contextmanager
def building_for(capability):
    """Yields its kernels, and a list that gains a build for each launch. None of them runs.

    Triton's own launch path binds and specializes the wrapper's arguments, so these are the builds a GPU would get.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # keys Triton's cache of builds
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    builds = []
    run = triton.JITFunction.run

    def build(kernel, *args, warmup, **kwargs):
        builds.append(run(kernel, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", build),
    ):
        yield TritonKernels(Gpu(capability, multiprocessors=132)), builds


def uses_tensor_cores(build):
    return bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", build.asm["ptx"]))


def stack_bytes(build):
    """Spilled registers go to a thread's stack, so this is 0 without spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(build.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])
