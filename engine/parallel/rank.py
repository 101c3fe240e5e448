"""What one rank does for each call on the group. The lead and its followers run the same code."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgate.engine.gpu.graphs import GraphDecoder
from kvgate.engine.kernels.reference import ReferenceKernels
from kvgate.engine.model.adapters.slots import Fit
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Batch, Decoder
from kvgate.engine.model.devices import choose_device, load_decoder
from kvgate.engine.model.memory import free_bytes, return_freed_memory
from kvgate.engine.model.published.scheme import read_scheme
from kvgate.engine.model.weights.fused import LayerAdapter, Weights
from kvgate.engine.model.weights.quantize import QuantizedWeights, adapter_fit
from kvgate.engine.model.weights.random import RandomWeights
from kvgate.engine.model.weights.stored import StoredWeights
from kvgate.engine.options import EngineOptions, KvDtype
from kvgate.engine.parallel.layout import Place
from kvgate.engine.parallel.links import Links
from kvgate.engine.parallel.micro_batches import ROWS_PER_READ, micro_batches
from kvgate.engine.parallel.shards import ShardWeights
from kvgate.engine.parallel.split_decoder import SplitDecoder
from kvgate.engine.process.cores import on_share, usable_cores
from kvgate.engine.scheduling.plan import BLOCK_TOKENS


class Rank:
    """`config` is the whole model's. Tensors go in and come out on the lead alone."""

    def __init__(
        self,
        config: ModelConfig,
        place: Place,
        decoder: Decoder,
        links: Links,
        device: torch.device,
        fit_adapter: Fit = list,
    ) -> None:
        self.decoder = decoder
        self.links = links
        self.device = device
        self._config = config
        self._place = place
        self._fit_adapter = fit_adapter

    def connect(self, store_path: str) -> None:
        self.links.connect(store_path)

    def free_bytes(self) -> int:
        return free_bytes(self.device)

    def allocate(self, total_blocks: int) -> None:
        self.decoder.allocate(total_blocks)

    def allocate_adapters(self, slots: int, rank: int) -> None:
        self.decoder.allocate_adapters(slots, rank)

    def set_adapter(self, slot: int, layers: Sequence[LayerAdapter]) -> None:
        self.decoder.set_adapter(slot, self._fit_adapter(layers))

    def read_blocks(self, blocks: Sequence[int]) -> list[Tensor]:
        return self.links.gather(self.decoder.read_blocks(blocks), self._place.ranks)

    def write_blocks(self, blocks: Sequence[int], parts: list[Tensor]) -> None:
        shape = len(blocks), BLOCK_TOKENS * self.decoder.kv_bytes_per_token
        own = self.links.scatter(torch.empty(shape, dtype=torch.uint8, device=self.device), parts)
        self.decoder.write_blocks(blocks, own)

    def forward(self, batch: Batch, has_tokens: bool, tokens: Tensor | None = None) -> Tensor | None:
        place, links, device = self._place, self.links, self.device
        if has_tokens:
            if tokens is None:
                tokens = torch.empty(len(batch.tokens), dtype=torch.int32, device=device)
            links.broadcast(tokens)
        pieces = micro_batches(batch, place.pipeline_size, ROWS_PER_READ[device.type])
        logits = []
        for rows, piece in pieces:
            given, count = None if tokens is None else tokens[rows], len(piece.tokens)
            if not place.first:
                given = links.receive(torch.empty(count, self._config.hidden_size, dtype=_dtype(device), device=device))
            out = self.decoder.forward(piece, given)
            if not place.last:
                links.send(out[:count])
            else:
                logits.append(out if piece is pieces[-1][1] else out.clone())  # the next call may overwrite it
        return self._whole(logits[0] if len(logits) == 1 else torch.cat(logits)) if place.last else None

    def _whole(self, logits: Tensor) -> Tensor | None:
        size, vocab_size = self._place.stage_size, self._config.vocab_size
        if size == 1:
            return logits
        if not len(logits):
            return logits.new_empty(0, vocab_size)
        missing = -(-vocab_size // size) - logits.shape[1]
        parts = self.links.gather(pad(logits, (0, missing)) if missing else logits, size)
        return torch.cat(parts, dim=1)[:, :vocab_size].contiguous() if parts else None


def load_rank(options: EngineOptions, folder: Path, config: ModelConfig, place: Place, lead: torch.device) -> Rank:
    """Raises ModelError."""
    device = lead
    if lead.type == "cuda" and place.rank:
        torch.cuda.set_device(lead.index + place.rank)
        device = choose_device(f"cuda:{lead.index + place.rank}")
    weights: Weights
    if options.random_weights:
        weights = ShardWeights(lambda cut: RandomWeights(config, device=device, cut=cut), config, place)
    else:
        weights = ShardWeights(partial(StoredWeights, folder, config), config, place)
    if options.quantization != "none" and (options.random_weights or not read_scheme(folder)):
        weights = QuantizedWeights(weights, options.quantization)
    links = Links(place, device)
    if device.type == "cpu":
        with on_share(place.rank, place.ranks):
            torch.set_num_threads(usable_cores())
            decoder = _load_decoder(config, weights, options.kv_dtype, place, links, device)
    else:
        decoder = _load_decoder(config, weights, options.kv_dtype, place, links, device)
    return_freed_memory()
    return Rank(config, place, decoder, links, device, adapter_fit(weights))


def _load_decoder(
    config: ModelConfig, weights: Weights, kv_dtype: KvDtype, place: Place, links: Links, device: torch.device
) -> Decoder:
    if place.stage_size == 1:
        return load_decoder(place.narrow(config), weights, device, kv_dtype, first=place.first, last=place.last)
    if device.type == "cpu":  # the compiled step has no room for a sum over ranks
        return SplitDecoder(config, weights, ReferenceKernels(), device, _dtype(device), kv_dtype, place, links)

    from kvgate.engine.kernels.triton import Gpu, TritonKernels

    kernels = TritonKernels(Gpu.of(device))
    return GraphDecoder(SplitDecoder(config, weights, kernels, device, _dtype(device), kv_dtype, place, links))


def _dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16
