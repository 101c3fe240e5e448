"""Runs one stage. With no arguments, it says which GPU there is, or why none can be used."""

import importlib
import sys
from pathlib import Path

from harness.results import Results

from gpu_check.sizes import FULL, TINY


def describe_gpu() -> None:
    import torch

    from kvgate.engine import ModelError
    from kvgate.engine.execution.devices import choose_device
    from kvgate.engine.execution.gpu_versions import installed_versions

    try:
        device = choose_device("cuda")
    except ModelError as error:
        sys.exit(f"This check needs a GPU. {error}")
    print(f"{torch.cuda.get_device_name(device)} with {installed_versions()}. The targets are for an H100.")


if len(sys.argv) == 1:
    describe_gpu()
else:
    stage, folder, scale = sys.argv[1:]
    results = Results(Path(folder), stage)
    importlib.import_module(f"gpu_check.{stage}").run({"full": FULL, "tiny": TINY}[scale], results)
