"""Rotary position embeddings.

A model is trained with float32 angles, whose rounding error reaches 0.01 radians at long positions. So every step
here is a float32 operation in the order that transformers uses; more precision would give different logits.
"""

import math

import torch
from torch import Tensor

from kvgate.engine.model.config import ModelConfig


def plain_frequencies(head_dim: int, theta: float) -> Tensor:
    return torch.reciprocal(torch.pow(theta, torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim))


def llama3_frequencies(plain: Tensor, factor: float, low: float, high: float, trained_tokens: float) -> Tensor:
    """Slow the waves that turn fewer than `low` times in the trained window, keep those past `high`, blend between."""
    wavelengths = 2 * math.pi / plain
    kept = (trained_tokens / wavelengths - low) / (high - low)
    blended = (1 - kept) * plain / factor + kept * plain
    return torch.where(kept < 0, plain / factor, torch.where(kept <= 1, blended, plain))


def rope_tables(config: ModelConfig) -> tuple[Tensor, Tensor]:
    """Cosines and sines, float32 [context_tokens, head_dim / 2]."""
    positions = torch.arange(config.context_tokens, dtype=torch.float32)
    angles = torch.outer(positions, torch.tensor(config.rope_frequencies, dtype=torch.float32))
    return angles.cos() * config.rope_gain, angles.sin() * config.rope_gain
