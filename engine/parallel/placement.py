"""Which GPUs go to a replica."""

import re

import torch

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.devices import choose_device
from kvgate.engine.options import EngineOptions


def lead_device(options: EngineOptions) -> torch.device:
    """Rank r takes the r-th GPU after it. Raises ValueError for a bad name, and ModelError."""
    needed = options.ranks * options.replicas
    if needed == 1 or options.device == "cpu" or not torch.cuda.is_available():
        return choose_device(options.device)
    if (first := _first_gpu(options.device)) is None:
        return choose_device(options.device)  # which refuses it
    if needed > (there := max(0, torch.cuda.device_count() - first)):
        raise ModelError(
            f"tensor_parallel x pipeline_parallel x expert_parallel x replicas is {options.tensor_parallel} x "
            f"{options.pipeline_parallel} x {options.expert_parallel} x {options.replicas}, which takes {needed} GPUs, "
            f"and there are {there} from cuda:{first} on. Use sizes that multiply to at most {there}."
        )
    return choose_device(f"cuda:{gpus_of(options)[0]}")


def gpus_of(options: EngineOptions) -> range:
    """By rank, on a host that has them."""
    if (first := _first_gpu(options.device)) is None:
        return range(0)
    return range(first + options.replica * options.ranks, first + (options.replica + 1) * options.ranks)


def _first_gpu(device: str) -> int | None:
    match = re.fullmatch(r"auto|cuda(?::([0-9]+))?", str(device))
    return int(match[1] or 0) if match else None
