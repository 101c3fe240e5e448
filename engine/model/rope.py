"""Rotary position embeddings.

A model is trained with float32 angles, whose rounding error reaches 0.01 radians at long positions. So every step
here is a float32 operation in the order that transformers uses; more precision would give different logits.
"""

import math

import torch
from torch import Tensor

from kvgate.engine.model.config import ModelConfig


def plain_frequencies(head_dim: int, theta: float) -> Tensor:
    return torch.reciprocal(_periods(head_dim, theta))


def llama3_frequencies(plain: Tensor, factor: float, low: float, high: float, trained_tokens: float) -> Tensor:
    """Slow the waves that turn fewer than `low` times in the trained window, keep those past `high`, blend between."""
    wavelengths = 2 * math.pi / plain
    kept = (trained_tokens / wavelengths - low) / (high - low)
    blended = (1 - kept) * plain / factor + kept * plain
    return torch.where(kept < 0, plain / factor, torch.where(kept <= 1, blended, plain))


def yarn_frequencies(
    head_dim: int, theta: float, factor: float, slow: float, fast: float, trained_tokens: float, whole_pairs: bool
) -> Tensor:
    """As for Llama 3, with bounds of `slow` and `fast` turns, but the blend is linear in the pair's index."""

    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(trained_tokens / (times * 2 * math.pi)) / (2 * math.log(theta))

    first, last = pair_that_turns(fast), pair_that_turns(slow)
    if whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    kept = 1 - ((torch.arange(head_dim // 2, dtype=torch.float32) - first) / (last - first or 0.001)).clamp(0, 1)
    periods = _periods(head_dim, theta)
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept


def rope_tables(config: ModelConfig) -> tuple[Tensor, Tensor]:
    """Cosines and sines, float32 [context_tokens, head_dim / 2]."""
    positions = torch.arange(config.context_tokens, dtype=torch.float32)
    angles = torch.outer(positions, torch.tensor(config.rope_frequencies, dtype=torch.float32))
    return angles.cos() * config.rope_gain, angles.sin() * config.rope_gain


def _periods(head_dim: int, theta: float) -> Tensor:
    """Positions for each radian."""
    return torch.pow(theta, torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
