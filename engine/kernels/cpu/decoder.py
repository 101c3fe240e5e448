"""The Python side of the CPU decoder: it owns the memory, checks a batch and starts the compiled step."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kvgate.engine.kernels.arithmetic import Arithmetic
from kvgate.engine.kernels.cpu.attention.attend import MAX_HEAD_DIM, new_scratch
from kvgate.engine.kernels.cpu.attention.pages import by_block, new_pool, page_format
from kvgate.engine.kernels.cpu.attention.pairs import pair_format
from kvgate.engine.kernels.cpu.attention.spans import QueryRows, split_attention
from kvgate.engine.kernels.cpu.formats import Format
from kvgate.engine.kernels.cpu.lora_store import AdapterStore
from kvgate.engine.kernels.cpu.memory import Arena, Indices, round_up, zeros
from kvgate.engine.kernels.cpu.model import pack
from kvgate.engine.kernels.cpu.step import StepInputs, new_activations, run_step
from kvgate.engine.kernels.cpu.target import TASK_COLUMNS
from kvgate.engine.kernels.cpu.threads import shared_thread_pool
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import WHOLE_MODEL, ForwardBatch, PipelineStage
from kvgate.engine.model.weights.base import LayerAdapter, Weights
from kvgate.engine.options import KvDtype
from kvgate.engine.scheduling.plan import BLOCK_TOKENS


class CpuDecoder:
    """A `Decoder` that runs a step on every usable core. A row's logits do not depend on the rest of its batch.

    Making one limits torch to a single thread in this process: its idle threads spin, and would take these cores.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        arithmetic: Arithmetic,
        kv_dtype: KvDtype = "auto",
        stage: PipelineStage = WHOLE_MODEL,
    ) -> None:
        if config.head_dim > MAX_HEAD_DIM or config.head_dim % 2:
            raise ValueError(f"the CPU kernels need an even head_dim of at most {MAX_HEAD_DIM}, not {config.head_dim}")
        torch.set_num_threads(1)
        self._config, self._stage = config, stage
        self._arena = Arena()
        self._model = pack(config, weights, self._arena, arithmetic, stage)
        if arithmetic.bfloat16 and kv_dtype in ("auto", "bfloat16"):
            self._kv_format = pair_format(config.head_dim)
        else:
            self._kv_format = page_format(
                config.head_dim, Format["FLOAT32" if kv_dtype == "auto" else kv_dtype.upper()]
            )
        self.kv_bytes_per_token = 2 * config.layers * config.kv_heads * self._kv_format.page_bytes // BLOCK_TOKENS
        self._no_expert_rows = np.zeros((config.layers, config.mixture.experts if config.mixture else 0), np.int64)
        self._threads = shared_thread_pool()
        self._activations = new_activations(config, self._threads.size, rows=0)
        self._scratch = new_scratch(config, self._threads.size, parts=0)
        self._logits = zeros(0, round_up(config.vocab_size, TASK_COLUMNS))
        self.allocate_adapters(0, 0)
        self.allocate(0)

        # An empty step, so that no request waits for the compiler.
        nothing = np.empty(0, np.int32)
        empty = ForwardBatch(nothing, nothing, nothing, np.zeros(1, np.int32), nothing, nothing.reshape(0, 0), nothing)
        self.forward(empty, None if stage.first else torch.empty(0, config.hidden_size))

    def allocate(self, total_blocks: int) -> None:
        self._pool = new_pool(self._config, self._kv_format.page_bytes, total_blocks)
        self._total_blocks = total_blocks

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        return torch.from_numpy(by_block(self._pool)[self._in_pool(blocks)])

    def write_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        pool = by_block(self._pool)
        if (data.dtype, data.shape) != (torch.uint8, shape := (len(blocks), pool.shape[1])):
            raise ValueError(f"these blocks take uint8 {list(shape)}, not {data.dtype} {list(data.shape)}")
        pool[self._in_pool(blocks)] = data.numpy()

    def allocate_adapters(self, slots: int, rank: int) -> None:
        self._adapters = AdapterStore(self._config, slots, Format(self._model.matrices["format"][0, 0]))

    def set_adapter(self, slot: int, layers: Sequence[LayerAdapter]) -> None:
        if self._config.mixture and any(part for layer in layers for part in (*layer.gate_up, *layer.down)):
            raise ValueError("an adapter cannot change the MLPs of a mixture of experts")
        self._adapters.set(slot, layers)

    def forward(self, batch: ForwardBatch, tokens: Tensor | None = None) -> Tensor:
        if tokens is not None and self._stage.first:
            batch = replace(batch, tokens=tokens.numpy())
        step = self._prepare_inputs(batch)
        self._grow_buffers(step)
        if not self._stage.first:
            self._take_hidden(tokens, len(step.slots))
        buffers = self._activations, self._scratch, self._logits
        if not self._threads.run(run_step, self._model, self._pool, self._kv_format, step, *buffers):
            _check("token", step.tokens, self._config.vocab_size)
            _check("slot", step.slots, self._total_blocks * BLOCK_TOKENS)
            _check("block", step.block_tables, self._total_blocks)
        if not self._stage.last:
            return torch.from_numpy(self._activations.hidden[: len(step.slots), : self._config.hidden_size])
        return torch.from_numpy(self._logits[: len(batch.logit_rows), : self._config.vocab_size])

    def _take_hidden(self, states: Tensor | None, rows: int) -> None:
        hidden, width = self._activations.hidden[:rows], self._config.hidden_size
        if states is None or states.shape != (rows, width):
            raise ValueError(f"a later stage of a pipeline needs the hidden states of its rows, as {[rows, width]}")
        hidden[:, :width], hidden[:, width:] = states.numpy(), 0

    def _in_pool(self, blocks: Sequence[int]) -> Indices:
        _check("block", indices := np.array(blocks, np.int32), self._total_blocks)
        return indices

    def _prepare_inputs(self, batch: ForwardBatch) -> StepInputs:
        """Checks all that the compiled step does not. It calls little of numpy, whose code is cold after every step."""
        rows, starts, lengths = len(batch.tokens), batch.starts.tolist(), batch.context_lengths.tolist()
        if not (len(batch.positions) == len(batch.slots) == starts[-1] == rows and starts[0] == 0):
            raise ValueError("the batch's tokens, positions, slots and starts disagree on its number of rows")
        if not len(batch.block_tables) == len(lengths) == len(starts) - 1:
            raise ValueError("the batch's starts, context lengths and block tables disagree on its number of sequences")
        logit_rows = batch.logit_rows.tolist()
        if any(row >= following for row, following in pairwise([-1, *logit_rows, rows])):
            _check("logit row", batch.logit_rows, rows)
            raise ValueError("the batch's logit rows do not rise")

        chunks = []
        for sequence, ((start, end), length) in enumerate(zip(pairwise(starts), lengths, strict=True)):
            if not 0 < end - start <= length <= batch.block_tables.shape[1] * BLOCK_TOKENS:
                raise ValueError(f"a context of {length} tokens does not fit its {end - start} rows or its block table")
            chunks.append(QueryRows(sequence, start, end - start, length - (end - start), out_row=start))
        logit_chunks: list[QueryRows] = []
        for index, row in enumerate(logit_rows):
            chunk = chunks[bisect_right(starts, row) - 1]
            if logit_chunks and (last := logit_chunks[-1]).sequence == chunk.sequence and last.row + last.rows == row:
                logit_chunks[-1] = last._replace(rows=last.rows + 1)
            else:
                logit_chunks.append(QueryRows(chunk.sequence, row, 1, chunk.position + row - chunk.row, out_row=index))

        split = partial(split_attention, tables=batch.block_tables, config=self._config, threads=self._threads.size)
        spans = split(chunks)
        indices = batch.tokens, batch.positions, batch.slots, batch.block_tables, batch.logit_rows
        tokens, positions, slots, tables, sampled = (np.ascontiguousarray(array, np.int32) for array in indices)
        lora, logit_lora = self._adapters.mappings(batch)
        return StepInputs(
            tokens=tokens,
            positions=positions,
            slots=slots,
            block_tables=tables,
            logit_rows=sampled,
            total_blocks=self._total_blocks,
            spans=spans,
            logit_spans=spans if logit_chunks == chunks else split(logit_chunks),
            lora=lora,
            logit_lora=logit_lora,
            expert_rows=np.zeros_like(self._no_expert_rows) if self._config.mixture else self._no_expert_rows,
        )

    def _grow_buffers(self, step: StepInputs) -> None:
        """Buffers grow to twice what is needed, which costs nothing until it is used."""
        if (rows := len(step.slots)) > len(self._activations.hidden):
            self._activations = new_activations(self._config, self._threads.size, 2 * rows)
        if (parts := max(step.spans.parts, step.logit_spans.parts)) > len(self._scratch.parts):
            self._scratch = new_scratch(self._config, self._threads.size, 2 * parts)
        if self._stage.last and (rows := len(step.logit_rows)) > len(self._logits):
            self._logits = zeros(2 * rows, self._logits.shape[1])


def _check(name: str, values: Indices, limit: int) -> None:
    if len(outside := values[(values < 0) | (values >= limit)]):
        raise ValueError(f"{name} {outside[0]} is outside the range 0 to {limit - 1}")
