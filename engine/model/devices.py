"""Which device runs the model, and with which decoder. A device's kernels are imported only when it is chosen."""

import logging
import re
import warnings
from dataclasses import dataclass

import torch

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.gpu.graphs import MIXED_BUCKETS, GraphDecoder
from kvgate.engine.gpu.stack import driver_cuda, installed_stack, try_kernels
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Decoder
from kvgate.engine.model.eager import EagerDecoder
from kvgate.engine.model.weights.fused import Weights
from kvgate.engine.options import KvDtype

MAX_HEAD_DIM = 256  # what the kernels of every device handle
OLDEST_GPU = (8, 0)  # earlier ones lack bfloat16, and the shared memory that the attention tiles need

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class StepLimits:
    tokens: int
    sequences: int
    buckets: tuple[int, ...] = ()


STEP_LIMITS = {
    "cpu": StepLimits(tokens=512, sequences=128),
    "cuda": StepLimits(tokens=8192, sequences=256, buckets=MIXED_BUCKETS),
}


def choose_device(name: str) -> torch.device:
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    # Torch tells why it cannot use a driver only in a warning.
    with warnings.catch_warnings(record=True, action="always") as complaints:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not count and driver_cuda() is None:
        return torch.device("cpu")
    stack, index = installed_stack(), int(name.partition(":")[2] or 0)
    mismatch = stack.mismatch()
    if index >= count:
        said = "".join(f" ({complaint.message})" for complaint in complaints or [] if not mismatch)
        seen = f"torch sees {count} CUDA devices{said}"
        remedy = mismatch or "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        if name != "auto":
            raise ModelError(stack.explain(f"There is no device {name}: {seen}", remedy))
        _log.warning(stack.explain(f"Using the CPU, because {seen}", remedy))
        return torch.device("cpu")
    if mismatch:
        raise ModelError(stack.explain("The GPU cannot be used", mismatch))
    if torch.cuda.get_device_capability(index) < OLDEST_GPU:
        raise ModelError(
            f"{torch.cuda.get_device_name(index)} is older than sm_80 (Ampere), which kvgate's kernels need. "
            "Use a newer GPU, or set the device to cpu."
        )
    device = torch.device("cuda", index)
    try_kernels(stack, device)
    return device


def require_kernels_for(config: ModelConfig) -> None:
    if config.head_dim > MAX_HEAD_DIM:
        raise ModelError(f"kvgate does not implement head_dim {config.head_dim}, only up to {MAX_HEAD_DIM}.")


def load_decoder(
    config: ModelConfig,
    weights: Weights,
    device: torch.device,
    kv_dtype: KvDtype,
    *,
    first: bool = True,
    last: bool = True,
) -> Decoder:
    if device.type == "cpu":
        from kvgate.engine.kernels.cpu import CpuDecoder

        return CpuDecoder(config, weights, kv_dtype, first=first, last=last)

    from kvgate.engine.kernels.triton import Gpu, TritonKernels

    kernels = TritonKernels(Gpu.of(device))
    return GraphDecoder(
        EagerDecoder(config, weights, kernels, device, torch.bfloat16, kv_dtype, first=first, last=last)
    )
