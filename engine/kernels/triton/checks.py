"""A kernel sees only addresses, so a tensor of the wrong shape or layout must be refused before the launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvgate.engine.scheduling.plan import BLOCK_TOKENS

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32,)


def check(
    name: str, tensor: Tensor, shape: Sequence[int | None], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """None in `shape` allows any size. Only the last dimension has to be dense."""
    sizes = tensor.shape
    if len(sizes) != len(shape) or any(wanted not in (None, size) for wanted, size in zip(shape, sizes, strict=True)):
        described = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(sizes)}; expected [{described}]")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected {device}")
    if tensor.stride(-1) != 1 and sizes[-1] > 1:
        raise ValueError(f"{name} has strides {tensor.stride()}; its last dimension must be dense")


def check_caches(key_cache: Tensor, value_cache: Tensor, like: Tensor) -> None:
    """Both are contiguous pools of one shape, with the head_dim, dtype and device of `like`."""
    check("key_cache", key_cache, (None, None, BLOCK_TOKENS, like.shape[-1]), (like.dtype,), like.device)
    check("value_cache", value_cache, key_cache.shape, (like.dtype,), like.device)
    if not (key_cache.is_contiguous() and value_cache.is_contiguous()):
        raise ValueError(f"the caches have strides {key_cache.stride()} and {value_cache.stride()}; must be contiguous")
