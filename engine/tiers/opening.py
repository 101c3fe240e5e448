"""From options to tiers."""

import sys
from dataclasses import replace

import torch

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.decoder import Decoder
from kvgate.engine.model.memory import free_bytes
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity
from kvgate.engine.scheduling.tiers.seam import Tiers
from kvgate.engine.tiers.identity import ModelFiles
from kvgate.engine.tiers.memory import HostBlocks
from kvgate.engine.tiers.options import TierOptions


def open_tiers(
    options: TierOptions, decoder: Decoder, capacity: Capacity, files: ModelFiles | None, *, overlaps: bool
) -> tuple[Tiers, Capacity]:
    """Call once the pool exists. Only a shared tier needs `files`. Raises ModelError.

    With a shared tier, the capacity names the weights by their contents, since cache scopes are made from that name.
    """
    slots = options.host_tokens // BLOCK_TOKENS
    _require_room(slots, decoder.read_blocks([0]).shape[1], capacity)
    memory = HostBlocks(decoder, capacity.total_blocks, slots, overlaps=overlaps)
    if options.shared_url is None:
        return Tiers(memory, options.keeps_prefixes), capacity
    assert files
    from kvgate.engine.tiers.store import RedisStore  # so that a host tier alone needs no Redis client

    _files_id, variant = capacity.weights_id.split("/", 1)  # the quantization, the KV's dtype and the shards
    weights_id = f"{files.contents_id()}/{variant}"
    identity = f"{weights_id}/{type(decoder).__name__}/{_layout(capacity.device)}/{memory.block_bytes}"
    store = RedisStore(options.shared_url, options.shared_lifetime_s, identity, memory)
    return Tiers(memory, store=store), replace(capacity, weights_id=weights_id)


def _require_room(slots: int, block_bytes: int, capacity: Capacity) -> None:
    spare_bytes = free_bytes(torch.device("cpu"))
    if capacity.device == "cpu":  # its pool takes memory only as it is used
        spare_bytes = max(0, spare_bytes - capacity.total_blocks * BLOCK_TOKENS * capacity.kv_bytes_per_token)
    if slots * block_bytes > spare_bytes:
        raise ModelError(
            f"A host tier of {slots * BLOCK_TOKENS} tokens needs {slots * block_bytes // 2**20} MiB, and the host has "
            f"{spare_bytes // 2**20} MiB to spare, enough for {spare_bytes // block_bytes * BLOCK_TOKENS} tokens. "
            "Lower `host_tokens`."
        )


def _layout(device: str) -> str:
    """A change to how a decoder lays out or computes its KV needs a new FORMAT_VERSION."""
    if device != "cpu":
        return "cuda"
    from kvgate.engine.kernels.cpu.target import TILE_COLUMNS

    return f"cpu/{TILE_COLUMNS}/{sys.byteorder}"
