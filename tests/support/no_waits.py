"""Catches, on a CPU, the torch calls that would make the host wait for a GPU."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_READS = {"tolist", "cpu", "__array__", "__repr__", "__format__"}
_BLOCKING_COPIES = {"tensor", "new_tensor", "as_tensor"}
_INDEXING = {"index", "index_put", "index_put_"}


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        assert name not in _READS | _BLOCKING_COPIES, f"{name} would wait for the device"
        return function(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    """Torch tags the operators whose result, or its shape, the host has to read."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in _INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        assert not waits, f"{operator} would wait for the device"
        return operator(*args, **kwargs or {})


@contextmanager
def never_waiting():
    """`.numpy()` passes, since staging buffers need it. On a GPU's tensor it fails by itself."""
    with _Functions(), _Operators(), mock.patch("torch.cuda.synchronize", side_effect=AssertionError("it would wait")):
        yield
