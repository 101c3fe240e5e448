"""Sends a step's indices to the device without waiting for the step before it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Triton compiles a kernel anew for each pattern of 16-byte alignment among its pointers.
ALIGNED_INT32S = 4


def upload(device: torch.device, *arrays: NDArray[np.int32]) -> list[Tensor]:
    """One copy for all of them. The arrays may change as soon as this returns.

    The staging buffer is new at each call: torch keeps freed pinned memory, and hands it out again only once the
    copies that read it have finished.
    """
    offsets = [0]
    for array in arrays:
        offsets.append(offsets[-1] + array.size + -array.size % ALIGNED_INT32S)
    staged = torch.empty(offsets.pop(), dtype=torch.int32, pin_memory=device.type == "cuda")
    writable = staged.numpy()
    for array, offset in zip(arrays, offsets, strict=True):
        writable[offset : offset + array.size] = array.ravel()
    moved = staged.to(device, non_blocking=True)
    return [
        moved[offset : offset + array.size].view(array.shape) for array, offset in zip(arrays, offsets, strict=True)
    ]
