"""The source of a model's weights: random numbers, its checkpoint, or that checkpoint calibrated with its tokenizer."""

from pathlib import Path

import torch

from kvgate.engine.execution.devices import cpu_arithmetic
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.weights.base import Kind
from kvgate.engine.model.weights.cache import CacheEntry
from kvgate.engine.model.weights.calibrated import CalibratedWeights, quantized_entry
from kvgate.engine.model.weights.named import NamedWeights, ShardFn, unsharded
from kvgate.engine.model.weights.quantized_checkpoints import read_scheme
from kvgate.engine.model.weights.random import RandomWeights
from kvgate.engine.model.weights.stored import StoredWeights
from kvgate.engine.options import EngineOptions
from kvgate.engine.text.tokenizer import Tokenizer


def open_weights(
    options: EngineOptions, folder: Path, config: ModelConfig, device: torch.device, shard: ShardFn = unsharded
) -> NamedWeights:
    """Random weights are not yet quantized, since that is done shard by shard. Raises ModelError."""
    if options.random_weights:
        return RandomWeights(config, device=device, shard=shard)
    if options.quantization == "none" or read_scheme(folder):
        return StoredWeights(folder, config, shard)
    rotated = cpu_arithmetic(options, device).byte_inputs
    entry = quantize_checkpoint(folder, config, options.quantization, device, rotated=rotated)
    return CalibratedWeights(folder, config, entry, shard)


def quantize_checkpoint(
    folder: Path, config: ModelConfig, kind: Kind, device: torch.device, *, rotated: bool = False
) -> CacheEntry:
    """Raises ModelError."""
    entry = quantized_entry(folder, config, kind, device, lambda: Tokenizer(folder, only_counts=True).encode, rotated)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # or the weights would be placed in pieces of calibration's blocks, and pin them
    return entry
