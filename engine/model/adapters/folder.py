"""A PEFT folder, checked against its base model. It imports no torch, so the gateway checks with the same code."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvgate.engine.checkpoint import ADAPTER_SETTINGS, ADAPTER_WEIGHTS, ModelError, find_adapter_folder, read_settings
from kvgate.engine.model.adapters.settings import AdapterSettings
from kvgate.engine.model.adapters.tensor_file import TensorFile
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.weights.shapes import matrix_shapes
from kvgate.engine.scheduling.job import Adapter

_TENSOR_NAME = re.compile(r"base_model\.model\.(model\.layers\.\d+\.\w+\.\w+)\.lora_[AB]\.weight")


class Factors(NamedTuple):
    module: str
    down: NDArray[np.float32]  # [rank, in]
    up: NDArray[np.float32]  # [out, rank], scaled


def find_adapter(source: str, config: ModelConfig, max_rank: int) -> Adapter:
    """`source` is a folder or a hub id. It reads every weight, one matrix at a time. Raises ModelError."""
    folder, digest = find_adapter_folder(source).absolute(), hashlib.sha256()
    for factors in _read(folder, config, max_rank):
        digest.update(_digest(factors))
    return Adapter(str(folder), digest.hexdigest())


def read_adapter(adapter: Adapter, config: ModelConfig, max_rank: int) -> list[Factors]:
    """Raises ModelError, also if the folder no longer holds what it did."""
    found = list(_read(Path(adapter.folder), config, max_rank))
    if hashlib.sha256(b"".join(map(_digest, found))).hexdigest() != adapter.digest:
        raise ModelError(f"The adapter in {adapter.folder} has changed since it was checked. Reload the contract.")
    return found


def _digest(factors: Factors) -> bytes:
    """Of all that decides the result, and of nothing else."""
    digest = hashlib.sha256(f"{factors.module} {factors.down.shape} {factors.up.shape}".encode())
    digest.update(factors.down.data)
    digest.update(factors.up.data)
    return digest.digest()


def _read(folder: Path, config: ModelConfig, max_rank: int) -> Iterator[Factors]:
    try:
        with (folder / ADAPTER_WEIGHTS).open("rb") as opened:
            if config.mixture:
                raise ModelError("kvgate does not implement adapters for a mixture of experts")
            settings = AdapterSettings(read_settings(folder / ADAPTER_SETTINGS))
            file, shapes = TensorFile(opened), matrix_shapes(config)
            for module in _modules(file):
                if module not in shapes:
                    raise ModelError(f"the base model has no {module}. Was it trained on another model?")
                yield _factors(file, settings, module, shapes[module], max_rank)
    except (ModelError, OSError) as error:
        reason = str(error)
        stop = "" if reason.endswith((".", "?")) else "."
        raise ModelError(f"Cannot use the adapter in {folder}: {reason}{stop}") from None


def _modules(file: TensorFile) -> list[str]:
    modules = set()
    for name in file.shapes:
        if not (match := _TENSOR_NAME.fullmatch(name)):
            raise ModelError(f"kvgate adapts only the layers' attention and MLP projections, and it has {name}")
        modules.add(match[1])
    if not modules:
        raise ModelError("it has no weights")
    return sorted(modules)


def _factors(
    file: TensorFile, settings: AdapterSettings, module: str, shape: tuple[int, int], max_rank: int
) -> Factors:
    if not settings.targets(module):
        raise ModelError(f"it has weights for {module}, which {ADAPTER_SETTINGS} does not target")
    if (rank := settings.rank(module)) > max_rank:
        raise ModelError(f"{module} has rank {rank}, and max_adapter_rank is {max_rank}. Raise that limit")
    names = [f"base_model.model.{module}.lora_{factor}.weight" for factor in "AB"]
    for name, wanted in zip(names, ([rank, shape[1]], [shape[0], rank]), strict=True):
        if name not in file.shapes:
            raise ModelError(f"{name} is missing")
        if file.shapes[name] != wanted:
            raise ModelError(
                f"{name} is {file.shapes[name]}, and the base model with rank {rank} needs {wanted}. "
                "Was it trained on another model?"
            )
    down, up = map(file.read, names)
    with np.errstate(over="ignore", invalid="ignore"):
        up *= np.float32(settings.scale(module))
    for name, values in zip(names, (down, up), strict=True):
        if not np.isfinite(values).all():
            raise ModelError(f"{name} has values that are not finite")
    return Factors(module, down, up)
