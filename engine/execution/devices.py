"""The choice of a device, and of its decoder and kernels. A device's kernels are imported only when it is chosen."""

import logging
import re
import warnings
from dataclasses import dataclass

import torch

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.execution.cuda_graphs import MIXED_BUCKETS, GraphDecoder
from kvgate.engine.execution.eager import EagerDecoder
from kvgate.engine.execution.gpu_versions import driver_cuda, installed_versions, try_kernels
from kvgate.engine.kernels.arithmetic import Arithmetic
from kvgate.engine.kernels.interface import Kernels
from kvgate.engine.kernels.reference import ReferenceKernels
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import WHOLE_MODEL, Decoder, PipelineStage
from kvgate.engine.model.weights.base import Weights
from kvgate.engine.options import EngineOptions

MAX_HEAD_DIM = 256  # what the kernels of every device handle
OLDEST_GPU = (8, 0)  # earlier ones lack bfloat16, and the shared memory that the attention tiles need

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class StepLimits:
    """The most tokens and sequences in one step on a kind of device, and the row counts of its CUDA graphs."""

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
    with warnings.catch_warnings(record=True, action="always") as caught:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not count and driver_cuda() is None:
        return torch.device("cpu")
    versions, index = installed_versions(), int(name.partition(":")[2] or 0)
    mismatch = versions.mismatch()
    if index >= count:
        warned = "".join(f" ({warning.message})" for warning in caught or [] if not mismatch)
        seen = f"torch sees {count} CUDA devices{warned}"
        remedy = mismatch or "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        if name != "auto":
            raise ModelError(versions.explain(f"There is no device {name}: {seen}", remedy))
        _log.warning(versions.explain(f"Using the CPU, because {seen}", remedy))
        return torch.device("cpu")
    if mismatch:
        raise ModelError(versions.explain("The GPU cannot be used", mismatch))
    if torch.cuda.get_device_capability(index) < OLDEST_GPU:
        raise ModelError(
            f"{torch.cuda.get_device_name(index)} is older than sm_80 (Ampere), which kvgate's kernels need. "
            "Use a newer GPU, or set the device to cpu."
        )
    device = torch.device("cuda", index)
    try_kernels(versions, device)
    return device


def require_kernels_for(config: ModelConfig) -> None:
    if config.head_dim > MAX_HEAD_DIM:
        raise ModelError(f"kvgate does not implement head_dim {config.head_dim}, only up to {MAX_HEAD_DIM}.")


def load_decoder(
    config: ModelConfig,
    weights: Weights,
    device: torch.device,
    options: EngineOptions,
    stage: PipelineStage = WHOLE_MODEL,
) -> Decoder:
    if device.type == "cpu":
        from kvgate.engine.kernels.cpu.decoder import CpuDecoder

        return CpuDecoder(config, weights, cpu_arithmetic(options, device), options.kv_dtype, stage)
    kernels, dtype = load_kernels(device), compute_dtype(device)
    return GraphDecoder(EagerDecoder(config, weights, kernels, device, dtype, options.kv_dtype, stage))


def cpu_arithmetic(options: EngineOptions, device: torch.device) -> Arithmetic:
    """What the CPU kernels round, which is nothing where they do not run. Raises ModelError."""
    if device.type != "cpu":
        return Arithmetic()
    if options.tensor_parallel * options.expert_parallel > 1:
        require_float32(options, device, "A tensor- or expert-parallel model")
        return Arithmetic()
    from kvgate.engine.kernels.cpu.target import arithmetic_for

    return arithmetic_for(options.dtype)


def require_float32(options: EngineOptions, device: torch.device, subject: str) -> None:
    if options.dtype == "bfloat16" and device.type == "cpu":
        raise ModelError(f"{subject} computes in float32 on a CPU, not in bfloat16. Leave `dtype` out.")


def compute_dtype(device: torch.device) -> torch.dtype:
    """The type of the activations that torch holds."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def load_kernels(device: torch.device) -> Kernels:
    """Triton's kernels for a GPU, and the reference ones for a CPU."""
    if device.type == "cpu":
        return ReferenceKernels()
    from kvgate.engine.kernels.triton import Gpu, TritonKernels

    return TritonKernels(Gpu.of(device))


def main_device(options: EngineOptions) -> torch.device:
    """The device of rank 0. Rank r takes the r-th GPU after it. Raises ValueError for a bad name, and ModelError."""
    needed = options.ranks * options.replicas
    if needed == 1 or options.device == "cpu" or not torch.cuda.is_available():
        return choose_device(options.device)
    if (first := _first_gpu(options.device)) is None:
        return choose_device(options.device)  # which refuses it
    if needed > (available := max(0, torch.cuda.device_count() - first)):
        raise ModelError(
            f"tensor_parallel x pipeline_parallel x expert_parallel x replicas is {options.tensor_parallel} x "
            f"{options.pipeline_parallel} x {options.expert_parallel} x {options.replicas}, which takes {needed} GPUs, "
            f"and there are {available} from cuda:{first} on. Use sizes that multiply to at most {available}."
        )
    return choose_device(f"cuda:{gpus_of(options)[0]}")


def gpus_of(options: EngineOptions) -> range:
    """The indices of a replica's GPUs, by rank, on a host that has them."""
    if (first := _first_gpu(options.device)) is None:
        return range(0)
    return range(first + options.replica * options.ranks, first + (options.replica + 1) * options.ranks)


def _first_gpu(device: str) -> int | None:
    match = re.fullmatch(r"auto|cuda(?::([0-9]+))?", str(device))
    return int(match[1] or 0) if match else None
