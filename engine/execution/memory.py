"""KV pool sizing, from the memory that is free."""

import ctypes
import logging
import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.host import cgroup_headroom_bytes
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Decoder
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

# Limits on a pool whose size is not stated.
CPU_POOL_SHARE = 0.5  # the gateway and other programs live in the same memory
CPU_POOL_TOKENS = 65_536  # a CPU cannot decode over more at a useful pace
GPU_POOL_SHARE = 0.9  # the rest is for the allocator's fragments

RUNTIME_BYTES = {"cpu": 64 * 2**20, "cuda": 2**30}  # compiled kernels and library workspaces, made on first use
LOGIT_COPIES = 9  # the logits, a scored prompt's, their logarithms, and what the sampler holds at its peak

_BLOCKS_PER_WRITE = 8

_log = logging.getLogger(__name__)


class PoolBudget(NamedTuple):
    """The memory that is left for a KV pool on one device, and what a token takes of it."""

    spare_bytes: int
    kv_bytes_per_token: int
    device: torch.device


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min([psutil.virtual_memory().available, *cgroup_headroom_bytes(Path("/"))])


def require_room_for_weights(needed_bytes: int, device: torch.device) -> None:
    """Refuse before loading, because a host that runs out of memory kills the process without a word."""
    if needed_bytes > (free := free_bytes(device)):
        raise ModelError(
            f"The model's weights need {needed_bytes // 2**20} MiB, and {free // 2**20} MiB are free on {device}. "
            "Free some memory, or use a smaller or a quantized model."
        )


def return_freed_memory() -> None:
    """Trim glibc's heap, which keeps what loading freed and so counts it as resident."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def prefault_pool(decoder: Decoder, total_blocks: int) -> None:
    """Write over a CPU's pool, so that no request waits for its pages and other engines see that they are taken."""
    zeros = torch.zeros(_BLOCKS_PER_WRITE, BLOCK_TOKENS * decoder.kv_bytes_per_token, dtype=torch.uint8)
    for first in range(0, total_blocks, _BLOCKS_PER_WRITE):
        blocks = range(total_blocks)[first : first + _BLOCKS_PER_WRITE]
        decoder.write_blocks(blocks, zeros[: len(blocks)])


def step_bytes(config: ModelConfig, device: torch.device, step_tokens: int, step_sequences: int) -> int:
    """A bound on a full step's working memory: all of a layer's activations at once, in float32, and the logits."""
    attention_width = (3 * config.heads + 3 * config.kv_heads) * config.head_dim
    row_floats = 3 * config.hidden_size + attention_width + 5 * config.intermediate_size
    if mixture := config.mixture:
        row_floats += mixture.chosen * (mixture.inner_size + config.hidden_size) + 3 * mixture.experts
    logit_floats = LOGIT_COPIES * step_sequences * config.vocab_size
    return RUNTIME_BYTES[device.type] + 4 * (step_tokens * row_floats + logit_floats)


def pool_blocks(kv_tokens: int | None, spare_bytes: int, kv_bytes_per_token: int, device: torch.device) -> int:
    """The pool's size. `spare_bytes` is what the weights and a full step leave."""
    fitting_tokens = max(0, spare_bytes) // kv_bytes_per_token
    if kv_tokens is None:
        if device.type == "cuda":
            tokens = int(fitting_tokens * GPU_POOL_SHARE)
        else:
            tokens = min(int(fitting_tokens * CPU_POOL_SHARE), CPU_POOL_TOKENS)
        if tokens < BLOCK_TOKENS:
            raise ModelError(f"The model leaves no memory on {device} for a KV pool. Free some, or use a smaller one.")
        return tokens // BLOCK_TOKENS

    blocks, left_over = divmod(kv_tokens, BLOCK_TOKENS)
    if blocks * BLOCK_TOKENS > fitting_tokens:
        raise ModelError(
            f"A KV pool of {kv_tokens} tokens needs {kv_tokens * kv_bytes_per_token // 2**20} MiB, but the weights and "
            f"a full step leave {max(0, spare_bytes) // 2**20} MiB on {device}, enough for {fitting_tokens} tokens. "
            "Lower the size, or leave it out."
        )
    if left_over:
        held = blocks * BLOCK_TOKENS
        _log.warning("The KV pool holds %d tokens: %d, rounded down to blocks of %d.", held, kv_tokens, BLOCK_TOKENS)
    return blocks
