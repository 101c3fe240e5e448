"""The factory that opens an engine's KV tiers, and names the model so that only identical KV is shared."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.execution.memory import free_bytes
from kvgate.engine.model.decoder import Decoder
from kvgate.engine.model.weights.stored import stamps, weight_files
from kvgate.engine.options import TierOptions
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity
from kvgate.engine.scheduling.tiers.interface import Tiers
from kvgate.engine.tiers.memory import HostBlocks

_HASHING_THREADS = 8


class ModelFiles:
    """A model's files, for hashing into an id that is the same on every host. Make it before the model loads."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths = [folder / "config.json", *weight_files(folder)]
        self._stamps = stamps(self._paths)

    def contents_id(self) -> str:
        """Raises ModelError if the files changed since loading began, since the id would then be of other weights."""
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            digests = b"".join(threads.map(_digest, self._paths))
        if stamps(self._paths) != self._stamps:
            raise ModelError(f"The files in {self._folder} changed while the model was loading. Start again.")
        return hashlib.sha256(digests).hexdigest()


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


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
    # Stored blocks are named by this, so renaming a decoder's class would lose them all.
    identity = f"{weights_id}/{type(decoder).__name__}/{_layout(capacity.device)}/{memory.block_bytes}"
    store = RedisStore(options.shared_url, options.shared_lifetime_s, identity, memory)
    return Tiers(memory, store=store), replace(capacity, weights_id=weights_id)


def _require_room(slots: int, block_bytes: int, capacity: Capacity) -> None:
    spare_bytes = free_bytes(torch.device("cpu"))
    if capacity.device == "cpu":  # its pool has not yet taken its memory
        spare_bytes = max(0, spare_bytes - capacity.total_blocks * BLOCK_TOKENS * capacity.kv_bytes_per_token)
    if slots * block_bytes > spare_bytes:
        raise ModelError(
            f"A host tier of {slots * BLOCK_TOKENS} tokens needs {slots * block_bytes // 2**20} MiB, and the host has "
            f"{spare_bytes // 2**20} MiB to spare, enough for {spare_bytes // block_bytes * BLOCK_TOKENS} tokens. "
            "Lower `host_tokens`."
        )


def _layout(device: str) -> str:
    """The name of the KV layout. A change to how a decoder lays out or computes KV needs a new FORMAT_VERSION."""
    if device != "cpu":
        return "cuda"
    from kvgate.engine.kernels.cpu.target import TILE_COLUMNS

    return f"cpu/{TILE_COLUMNS}/{sys.byteorder}"
