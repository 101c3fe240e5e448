"""One rank's side of each `Decoder` call, and the pipeline's schedule. The driver and the workers run the same code.

If a whole step went through the pipeline at once, only one stage would work at a time. So `forward` cuts it into
micro-batches, and a stage starts on the next as soon as it has sent the last one on. Every rank cuts the same batch in
the same way, so each knows the size of what it will receive. In the last stage each rank computes the logits of its
part of the vocabulary, and rank 0 gathers them.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from math import sqrt
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgate.engine.execution.cuda_graphs import GraphDecoder
from kvgate.engine.execution.devices import choose_device, compute_dtype, cpu_arithmetic, load_decoder
from kvgate.engine.execution.memory import free_bytes, return_freed_memory
from kvgate.engine.execution.weights import open_weights
from kvgate.engine.host import on_share, usable_cores
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Decoder, ForwardBatch
from kvgate.engine.model.weights.base import LayerAdapter, Weights
from kvgate.engine.model.weights.quantize import QuantizedWeights
from kvgate.engine.options import EngineOptions
from kvgate.engine.parallel.communicator import Communicator
from kvgate.engine.parallel.layout import RankLayout
from kvgate.engine.parallel.sharding import ShardWeights, TensorParallelDecoder
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

# Each batch reads all of a stage's weights, which takes about as long as this many more rows would.
ROWS_PER_READ = {"cpu": 4, "cuda": 64}


class Rank:
    """One shard of a model. `config` is the whole model's. Only rank 0 takes and returns tensors."""

    def __init__(self, config: ModelConfig, decoder: Decoder, comm: Communicator) -> None:
        self.decoder = decoder
        self.comm = comm
        self._config = config
        self._layout, self._device = comm.layout, comm.device

    def connect(self, store_path: str) -> None:
        self.comm.connect(store_path)

    def free_bytes(self) -> int:
        return free_bytes(self._device)

    def allocate(self, total_blocks: int) -> None:
        self.decoder.allocate(total_blocks)

    def allocate_adapters(self, slots: int, rank: int) -> None:
        self.decoder.allocate_adapters(slots, rank)

    def set_adapter(self, slot: int, layers: Sequence[LayerAdapter]) -> None:
        self.decoder.set_adapter(slot, layers)

    def read_blocks(self, blocks: Sequence[int]) -> list[Tensor]:
        return self.comm.gather(self.decoder.read_blocks(blocks), self._layout.ranks)

    def write_blocks(self, blocks: Sequence[int], parts: list[Tensor]) -> None:
        shape = len(blocks), BLOCK_TOKENS * self.decoder.kv_bytes_per_token
        own = self.comm.scatter(torch.empty(shape, dtype=torch.uint8, device=self._device), parts)
        self.decoder.write_blocks(blocks, own)

    def forward(self, batch: ForwardBatch, has_tokens: bool, tokens: Tensor | None = None) -> Tensor | None:
        comm, device, stage = self.comm, self._device, self._layout.stage
        if has_tokens:
            if tokens is None:
                tokens = torch.empty(len(batch.tokens), dtype=torch.int32, device=device)
            comm.broadcast(tokens)
        pieces = micro_batches(batch, self._layout.pipeline_size, ROWS_PER_READ[device.type])
        logits = []
        for rows, piece in pieces:
            given, count = None if tokens is None else tokens[rows], len(piece.tokens)
            if not stage.first:
                given = torch.empty(count, self._config.hidden_size, dtype=compute_dtype(device), device=device)
                comm.receive(given)
            out = self.decoder.forward(piece, given)
            if not stage.last:
                comm.send(out[:count])
            else:
                logits.append(out if piece is pieces[-1][1] else out.clone())  # the next call may overwrite it
        return self._gather_logits(logits[0] if len(logits) == 1 else torch.cat(logits)) if stage.last else None

    def _gather_logits(self, logits: Tensor) -> Tensor | None:
        size, vocab_size = self._layout.stage_size, self._config.vocab_size
        if size == 1:
            return logits
        if not len(logits):
            return logits.new_empty(0, vocab_size)
        missing = -(-vocab_size // size) - logits.shape[1]
        parts = self.comm.gather(pad(logits, (0, missing)) if missing else logits, size)
        return torch.cat(parts, dim=1)[:, :vocab_size].contiguous() if parts else None


def load_rank(
    options: EngineOptions, folder: Path, config: ModelConfig, layout: RankLayout, driver: torch.device
) -> Rank:
    """Load one rank's shard on its device. `driver` is rank 0's device. Raises ModelError."""
    device = driver
    if driver.type == "cuda" and layout.rank:
        torch.cuda.set_device(driver.index + layout.rank)
        device = choose_device(f"cuda:{driver.index + layout.rank}")
    weights: Weights = ShardWeights(partial(open_weights, options, folder, config, device), config, layout)
    if options.random_weights and options.quantization != "none":
        rotated = cpu_arithmetic(options, device).byte_inputs
        weights = QuantizedWeights(weights, options.quantization, layout.shard_config(config), rotated=rotated)
    comm = Communicator(layout, device)
    if device.type == "cpu":
        with on_share(layout.rank, layout.ranks):
            torch.set_num_threads(usable_cores())
            decoder = _load_decoder(config, weights, options, comm)
    else:
        decoder = _load_decoder(config, weights, options, comm)
    return_freed_memory()
    return Rank(config, decoder, comm)


def _load_decoder(config: ModelConfig, weights: Weights, options: EngineOptions, comm: Communicator) -> Decoder:
    layout, device = comm.layout, comm.device
    if layout.stage_size == 1:
        return load_decoder(layout.shard_config(config), weights, device, options, layout.stage)
    # On a CPU this runs the reference kernels, because the compiled step cannot stop for an all-reduce.
    decoder = TensorParallelDecoder(config, weights, options.kv_dtype, comm)
    return decoder if device.type == "cpu" else GraphDecoder(decoder)


def micro_batches(batch: ForwardBatch, stages: int, rows_per_read: int) -> list[tuple[slice, ForwardBatch]]:
    """A step's micro-batches, each with its rows. A cut may fall inside a chunk, since stages run them in order.

    n batches take (n + stages - 1) * (rows_per_read + rows / n), which is least at the count below.
    """
    rows = len(batch.tokens)
    count = min(rows, round(sqrt((stages - 1) * rows / rows_per_read)))
    if count <= 1:
        return [(slice(0, rows), batch)]
    cuts = [rows * index // count for index in range(count + 1)]
    return [(slice(start, end), _between(batch, start, end)) for start, end in pairwise(cuts)]


def _between(batch: ForwardBatch, start: int, end: int) -> ForwardBatch:
    first, after = int(np.searchsorted(batch.starts, start, "right")) - 1, int(np.searchsorted(batch.starts, end))
    starts, logit_rows = batch.starts[first : after + 1].clip(start, end), batch.logit_rows
    return ForwardBatch(
        tokens=batch.tokens[start:end],
        positions=batch.positions[start:end],
        slots=batch.slots[start:end],
        starts=starts - start,
        context_lengths=batch.positions[starts[1:] - 1] + 1,
        block_tables=batch.block_tables[first:after],
        logit_rows=logit_rows[(start <= logit_rows) & (logit_rows < end)] - start,
        adapter_slots=None if batch.adapter_slots is None else batch.adapter_slots[first:after],
    )
