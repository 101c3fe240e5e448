"""The Triton kernels on CPU tensors, in Triton's interpreter."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch.multiprocessing


class _InChild:
    """Has the methods of `Kernels`. Torch passes tensors in shared memory, so views and writes in place carry over."""

    def __init__(self, child, capability=90):
        self._child = child
        self._capability = capability

    def with_tiles_of(self, capability):
        return _InChild(self._child, capability)

    def __getattr__(self, method):
        return lambda *args: self._child.submit(_call, self._capability, method, *args).result()


def _call(capability, method, *args):
    from kvgate.engine.kernels.triton import Gpu, TritonKernels

    return getattr(TritonKernels(Gpu(capability, multiprocessors=132)), method)(*args)


def _select_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"


@contextmanager
def interpreted_kernels():
    """A process interprets or compiles for good once it has imported Triton, so the interpreter gets its own.

    The interpreter of Triton 3.6 needs a NumPy older than 2.4.
    """
    with ProcessPoolExecutor(1, torch.multiprocessing.get_context("spawn"), _select_interpreter) as child:
        yield _InChild(child)
