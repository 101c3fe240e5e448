"""Which GPUs go to a replica."""

import torch

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.devices import choose_device
from kvgate.engine.options import EngineOptions


def lead_device(options: EngineOptions) -> torch.device:
    """Rank r takes the r-th GPU after it. Raises ValueError for a bad name, and ModelError."""
    needed, first = options.ranks * options.replicas, 0
    if needed == 1 or options.device == "cpu" or not torch.cuda.is_available():
        return choose_device(options.device)
    if options.device not in ("auto", "cuda"):
        number = str(options.device).removeprefix("cuda:")
        if not (number.isdecimal() and number != options.device):
            return choose_device(options.device)  # which refuses it
        first = int(number)
    if needed > (there := max(0, torch.cuda.device_count() - first)):
        raise ModelError(
            f"tensor_parallel x pipeline_parallel x expert_parallel x replicas is {options.tensor_parallel} x "
            f"{options.pipeline_parallel} x {options.expert_parallel} x {options.replicas}, which takes {needed} GPUs, "
            f"and there are {there} from cuda:{first} on. Use sizes that multiply to at most {there}."
        )
    return choose_device(f"cuda:{first + options.replica * options.ranks}")
