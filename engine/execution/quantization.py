"""The `quantization` option of a checkpoint: it joins the calibration of the weights to the model's tokenizer."""

from pathlib import Path

import torch

from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.weights.base import Kind
from kvgate.engine.model.weights.cache import CacheEntry
from kvgate.engine.model.weights.calibrated import quantized_entry
from kvgate.engine.text.tokenizer import Tokenizer


def quantize_checkpoint(
    folder: Path, config: ModelConfig, kind: Kind, device: torch.device, *, rotated: bool = False
) -> CacheEntry:
    """Raises ModelError."""
    entry = quantized_entry(folder, config, kind, device, lambda: Tokenizer(folder, only_counts=True).encode, rotated)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # or the weights would be placed in pieces of calibration's blocks, and pin them
    return entry
