"""Replays decode steps as CUDA graphs, because launching their kernels one by one takes longer than running them.

A graph has a fixed number of rows and reads fixed buffers. Every row counts as a sequence of its own, whose context
ends at its position, so the few rows that verify a guess replay like so many decodes. A step is padded up to the next
bucket with rows that write to and read from a spare block, which lies past the pool that the scheduler knows.
Steps with adapters have graphs of their own, which are captured when the first adapter comes. A pipeline's stage
that is not the last returns the padding's hidden states too.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvgate.engine.gpu.transfer import upload
from kvgate.engine.kernels.interface import Pages
from kvgate.engine.kernels.low_rank import most_tiles, row_tiles
from kvgate.engine.model.decoder import Batch
from kvgate.engine.model.eager import EagerDecoder
from kvgate.engine.model.weights.fused import LayerAdapter
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, blocks_for

BUCKETS = (1, 2, 4, 8, *range(16, 257, 16))
LONGEST_CHUNK = 9  # a token and its guesses. Each row reads its whole context, so longer chunks go to prefill.

Step = Callable[[], Tensor]


class GraphDecoder:
    """A `Decoder` that leaves steps too large for a graph to `eager`. Off a GPU, a plain call stands for a replay."""

    def __init__(self, eager: EagerDecoder, buckets: tuple[int, ...] = BUCKETS) -> None:
        self._eager = eager
        self._device = eager.device
        self._buckets = buckets
        self._steps: dict[int, Step] = {}
        self._adapted_steps: dict[int, Step] = {}
        self._has_adapters = False

    @property
    def kv_bytes_per_token(self) -> int:
        return self._eager.kv_bytes_per_token

    def allocate(self, total_blocks: int) -> None:
        self._steps, self._adapted_steps = {}, {}  # they hold the old pool's address
        self._eager.allocate(total_blocks + 1)
        widest, table_blocks = self._buckets[-1], min(total_blocks, blocks_for(self._eager.config.context_tokens))
        self._spare_block = total_blocks
        # The token, position, slot and context length of each row.
        self._padding = np.array([[0], [0], [total_blocks * BLOCK_TOKENS], [1]], np.int32)
        self._rows, self._tables, self._starts, self._tiles = upload(
            self._device,
            self._padding.repeat(widest, axis=1),
            np.full((widest, table_blocks), self._spare_block, np.int32),
            np.arange(widest + 1, dtype=np.int32),
            row_tiles(np.empty(0, np.int32), self._tile_count(widest)),
        )
        if not (eager := self._eager).first:
            self._hidden = torch.zeros(widest, eager.config.hidden_size, dtype=eager.dtype, device=self._device)
        self._steps = self._prepare(adapted=False)
        if self._has_adapters:
            self._adapted_steps = self._prepare(adapted=True)

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        return self._eager.read_blocks(blocks)

    def write_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        self._eager.write_blocks(blocks, data)

    def allocate_adapters(self, slots: int, rank: int) -> None:
        self._eager.allocate_adapters(slots, rank)

    def set_adapter(self, slot: int, layers: Sequence[LayerAdapter]) -> None:
        self._eager.set_adapter(slot, layers)
        self._has_adapters = True
        if self._steps and not self._adapted_steps:
            self._adapted_steps = self._prepare(adapted=True)

    def forward(self, batch: Batch, tokens: Tensor | None = None) -> Tensor:
        rows, chunk_rows = len(batch.tokens), np.diff(batch.starts)
        if rows > self._buckets[-1] or chunk_rows.max() > LONGEST_CHUNK:
            return self._eager.forward(batch, tokens)
        bucket = self._buckets[bisect_left(self._buckets, rows)]
        padded_rows = self._padding.repeat(bucket, axis=1)
        padded_rows[:, :rows] = batch.tokens, batch.positions, batch.slots, batch.positions + 1
        # Past these columns a table keeps what earlier steps left, which no context reaches.
        used_blocks = blocks_for(int(batch.context_lengths.max()))
        padded_tables = np.full((bucket, used_blocks), self._spare_block, np.int32)
        padded_tables[:rows] = batch.block_tables[:, :used_blocks].repeat(chunk_rows, axis=0)

        with torch.accelerator.device_index(self._device.index):
            new_rows, new_tables, logit_rows = upload(self._device, padded_rows, padded_tables, batch.logit_rows)
            self._rows[:, :bucket] = new_rows
            self._tables[:bucket, :used_blocks] = new_tables
            if tokens is not None:
                (self._rows[0] if self._eager.first else self._hidden)[:rows] = tokens
            if batch.adapter_slots is None:
                return self._eager.logits(self._steps[bucket](), logit_rows)
            [tiles] = upload(self._device, row_tiles(batch.adapter_slots.repeat(chunk_rows), self._tile_count(bucket)))
            self._tiles[: len(tiles)] = tiles
            return self._eager.logits(self._adapted_steps[bucket](), logit_rows)

    def _tile_count(self, bucket: int) -> int:
        return most_tiles(bucket, self._eager.adapter_slots)

    def _prepare(self, *, adapted: bool) -> dict[int, Step]:
        with torch.accelerator.device_index(self._device.index):
            # A capture runs the step, and the last step's rows may point at blocks that now belong to others.
            self._rows[:] = upload(self._device, self._padding)[0]
            self._tables[:, 0] = self._spare_block
            # The widest comes first, so that the others fit in the memory that it frees.
            steps = {bucket: self._step(bucket, adapted) for bucket in reversed(self._buckets)}
            return self._capture(steps) if self._device.type == "cuda" else steps

    def _step(self, bucket: int, adapted: bool) -> Step:
        tokens, positions, slots, context_lengths = self._rows[:, :bucket]
        if not self._eager.first:
            tokens = self._hidden[:bucket]
        pages = Pages(
            self._starts[: bucket + 1],
            context_lengths,
            self._tables[:bucket],
            decodes=bucket,
            longest_chunk=1,
            longest_context=self._tables.shape[1] * BLOCK_TOKENS,
        )
        tiles = self._tiles[: self._tile_count(bucket)] if adapted else None
        return partial(self._eager.run_layers, tokens, positions, slots, pages, tiles)

    def _capture(self, steps: dict[int, Step]) -> dict[int, Step]:
        """The graphs share their memory, so the result of one lasts until any is replayed."""
        gc.collect()  # an old graph that is freed during a capture would spoil it
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream())
        replays: dict[int, Step] = {}
        for bucket, step in steps.items():
            # A capture cannot load kernels or make cuBLAS's workspace for its stream, so a plain run does that first.
            # It includes the head, whose kernels would otherwise compile in the middle of a request.
            with torch.cuda.stream(stream):
                self._eager.logits(step(), self._starts[:bucket])
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                hidden = step()
            replays[bucket] = partial(_replay, graph, hidden)
        torch.cuda.synchronize()
        return replays


def _replay(graph: torch.cuda.CUDAGraph, result: Tensor) -> Tensor:
    graph.replay()
    return result
