"""Which device runs the model, and with which decoder. A device's kernels are imported only when it is chosen."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Decoder
from kvgate.engine.model.eager import EagerDecoder
from kvgate.engine.model.memory import free_bytes
from kvgate.engine.model.stored_weights import StoredWeights

MAX_HEAD_DIM = 256  # what the kernels of every device handle
GPU_BYTES_PER_PARAMETER = 2
OLDEST_GPU = (8, 0)  # earlier ones lack bfloat16, and the shared memory that the attention tiles need


@dataclass(frozen=True, slots=True)
class StepLimits:
    tokens: int
    sequences: int


STEP_LIMITS = {"cpu": StepLimits(tokens=512, sequences=128), "cuda": StepLimits(tokens=8192, sequences=256)}


def choose_device(name: str) -> torch.device:
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        raise ModelError(
            f"There is no device {name}: torch {torch.__version__} sees {count} CUDA devices. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or set the device to cpu."
        )
    if find_spec("triton") is None:
        raise ModelError(
            "A GPU needs the triton package, which exists for Linux. Install it, or set the device to cpu."
        )
    if torch.cuda.get_device_capability(index) < OLDEST_GPU:
        raise ModelError(
            f"{torch.cuda.get_device_name(index)} is older than sm_80 (Ampere), which kvgate's kernels need. "
            "Use a newer GPU, or set the device to cpu."
        )
    return torch.device("cuda", index)


def load_decoder(config: ModelConfig, weights: StoredWeights, device: torch.device) -> Decoder:
    if config.head_dim > MAX_HEAD_DIM:
        raise ModelError(f"kvgate does not implement head_dim {config.head_dim}, only up to {MAX_HEAD_DIM}.")
    # Checked before loading, because a host that runs out of memory kills the process without a word.
    needed = weights.file_bytes if device.type == "cpu" else weights.parameters * GPU_BYTES_PER_PARAMETER
    if needed > (free := free_bytes(device)):
        raise ModelError(
            f"The model's weights need {needed // 2**20} MiB, and {free // 2**20} MiB are free on {device}. "
            "Free some memory, or use a smaller model."
        )
    if device.type == "cpu":
        from kvgate.engine.kernels.cpu import CpuDecoder

        return CpuDecoder(config, weights)

    from kvgate.engine.kernels.triton import TritonKernels

    return EagerDecoder(config, weights, TritonKernels(), device, torch.bfloat16)
