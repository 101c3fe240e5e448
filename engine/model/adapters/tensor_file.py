"""Reads a safetensors file without torch.

The safetensors library cannot give bfloat16 to numpy, and its reader of raw bytes holds the GIL for the whole file.
"""

import json
import math
import os
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from kvgate.engine.checkpoint import ModelError

_LONGEST_HEADER_BYTES = 4 << 20
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_DAMAGED = "its safetensors file is damaged or cut short. Restore it, or download it again"


class TensorFile:
    """Raises ModelError. Check a tensor's shape before reading it, since that is all that bounds its size."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _LONGEST_HEADER_BYTES:
            raise ModelError(f"{_DAMAGED}. If it is a Git LFS pointer, run `git lfs pull`")
        self._start = 8 + header_bytes
        try:
            entries = json.loads(file.read(header_bytes))
            entries.pop("__metadata__", None)
            self.shapes = {name: [int(size) for size in entry["shape"]] for name, entry in entries.items()}
            self._dtypes = {name: str(entry["dtype"]) for name, entry in entries.items()}
            self._spans = {name: range(*entry["data_offsets"]) for name, entry in entries.items()}
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise ModelError(_DAMAGED) from None
        data_bytes = os.fstat(file.fileno()).st_size - self._start
        if not all(0 <= span.start <= span.stop <= data_bytes for span in self._spans.values()):
            raise ModelError(_DAMAGED)

    def read(self, name: str) -> NDArray[np.float32]:
        stored, span, shape = self._dtypes[name], self._spans[name], self.shapes[name]
        if stored not in _DTYPES:
            raise ModelError(f"{name} is {stored} instead of {' or '.join(_DTYPES)}")
        values = np.empty(math.prod(shape), _DTYPES[stored])
        self._file.seek(self._start + span.start)
        if not self._file.readinto(values.data) == values.nbytes == len(span):  # type: ignore[attr-defined]
            raise ModelError(_DAMAGED)
        if stored == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(shape)
