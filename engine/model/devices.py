"""Which device runs the model, and with which decoder. A device's kernels are imported only when it is chosen."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Decoder
from kvgate.engine.model.eager import EagerDecoder
from kvgate.engine.model.weights import Weights
from kvgate.engine.options import KvDtype

MAX_HEAD_DIM = 256  # what the kernels of every device handle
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


def load_decoder(config: ModelConfig, weights: Weights, device: torch.device, kv_dtype: KvDtype) -> Decoder:
    if config.head_dim > MAX_HEAD_DIM:
        raise ModelError(f"kvgate does not implement head_dim {config.head_dim}, only up to {MAX_HEAD_DIM}.")
    if device.type == "cpu":
        from kvgate.engine.kernels.cpu import CpuDecoder

        return CpuDecoder(config, weights, kv_dtype)

    from kvgate.engine.kernels.triton import TritonKernels

    return EagerDecoder(config, weights, TritonKernels(), device, torch.bfloat16)
