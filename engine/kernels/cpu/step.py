"""The forward pass on a CPU, as one compiled function that every thread runs.

A small model's step is hundreds of operations of a few microseconds each. Dispatching each from Python, and waking
threads for each, would cost more than the arithmetic. So numba compiles the whole pass into `run_step`, which runs
without the GIL and allocates nothing.

The pass is a series of phases, such as a norm, a matrix multiplication or attention. A phase is a set of independent
tasks, which the threads claim as `threads.py` describes, and it ends before the next begins. Activations are float32.
Whatever feeds a multiplication is written in the order that it will be read, which `matmul/layout.py` calls tile order.

The formats of the weights and of the KV cache are data rather than types: the step calls their inner loops by address
(`routines.py`), so one compiled step serves every checkpoint. Each sum is added in an order that does not depend on the
batch or on the number of threads, and so neither do a row's logits.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from kvgate.engine.kernels.cpu.attention.attend import AttentionScratch, attend
from kvgate.engine.kernels.cpu.attention.pages import KEYS, VALUES, KvPages, PageFormat
from kvgate.engine.kernels.cpu.attention.spans import AttentionSpans
from kvgate.engine.kernels.cpu.experts import ExpertRouting, add_experts, new_routing
from kvgate.engine.kernels.cpu.jit import compiled, entry_point
from kvgate.engine.kernels.cpu.lora import LoraMapping
from kvgate.engine.kernels.cpu.matmul.inputs import QuantizedInputs, new_quantized_inputs
from kvgate.engine.kernels.cpu.matmul.layout import tiled, tiled_zeros
from kvgate.engine.kernels.cpu.matmul.multiply import Epilogue, multiply
from kvgate.engine.kernels.cpu.memory import Counts, Floats, Indices, round_up, zeros
from kvgate.engine.kernels.cpu.model import MATRICES_PER_LAYER, PackedModel
from kvgate.engine.kernels.cpu.routines import invoke
from kvgate.engine.kernels.cpu.target import LANES, TASK_COLUMNS, TASK_PANELS, TILE_COLUMNS, TILE_ROWS
from kvgate.engine.kernels.cpu.threads import ThreadContext, claim, claimed
from kvgate.engine.kernels.cpu.vectors import at, fma, lane_sum, load, splat, store
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.scheduling.plan import BLOCK_TOKENS


class StepInputs(NamedTuple):
    """A `ForwardBatch` as the compiled step reads it, with its attention already cut into tasks."""

    tokens: Indices
    positions: Indices
    slots: Indices
    block_tables: Indices
    logit_rows: Indices
    total_blocks: int
    spans: AttentionSpans
    logit_spans: AttentionSpans  # for the last layer
    lora: LoraMapping
    logit_lora: LoraMapping
    expert_rows: Counts  # [layers, experts], all zeros; the step fills it in


class Activations(NamedTuple):
    """The buffers between phases. Widths are padded to whole tiles with zeros, which meet zero weights."""

    hidden: Floats  # the residual stream
    qkv: Floats
    rotations: Floats  # [rows, head_dim]: cosines, then sines
    normed: Floats  # this and the next two are in tile order
    attended: Floats
    gated: Floats
    sums: Floats  # [threads, TILE_ROWS, TASK_COLUMNS]
    quantized: QuantizedInputs
    routing: ExpertRouting


def new_activations(config: ModelConfig, threads: int, rows: int) -> Activations:
    widest_input = max(config.hidden_size, config.heads * config.head_dim, config.intermediate_size)
    return Activations(
        hidden=zeros(rows, _row_width(config.hidden_size)),
        qkv=zeros(rows, _row_width((config.heads + 2 * config.kv_heads) * config.head_dim)),
        rotations=zeros(rows, config.head_dim),
        normed=tiled_zeros(rows, config.hidden_size),
        attended=tiled_zeros(rows, config.heads * config.head_dim),
        gated=tiled_zeros(rows, config.intermediate_size),
        sums=zeros(threads, TILE_ROWS, TASK_COLUMNS),
        quantized=new_quantized_inputs(rows, widest_input),
        routing=new_routing(config, rows),
    )


def _row_width(columns: int) -> int:
    """Whole strips, and an odd number of them, so that a tile's rows fall in different cache sets."""
    return round_up(columns, TASK_COLUMNS) | TASK_COLUMNS


@entry_point
def run_step(
    thread: ThreadContext,
    model: PackedModel,
    pool: KvPages,
    kv_format: PageFormat,
    step: StepInputs,
    activations: Activations,
    scratch: AttentionScratch,
    logits: Floats,
) -> bool:
    """Run the pass, or return False with nothing done if an index is out of range. No later code checks any."""
    in_pool = _within(step.slots, step.total_blocks * BLOCK_TOKENS) and _within(step.block_tables, step.total_blocks)
    if not (in_pool and _within(step.tokens, model.vocab_size)):
        return False
    hidden, qkv, rotations, normed, attended, gated, _, quantized, routing = activations
    matrices, sums = model.matrices, activations.sums[thread.rank]
    rows, spans, lora, layers = len(step.slots), step.spans, step.lora, len(pool)
    has_head = len(model.norms) > 2 * layers

    if len(model.embedding):
        _look_up(thread, step.tokens, model.embedding[0], model.embedding_reader, model.hidden_size, hidden)
    _find_rotations(thread, step.positions, model.frequencies, model.rope_gain, rotations)
    for layer in range(layers):
        first = layer * MATRICES_PER_LAYER
        _normalize(thread, hidden, rows, model.norms[2 * layer], model.hidden_size, model.norm_eps, normed)
        multiply(thread, normed, rows, matrices, first, Epilogue.STORE, qkv, sums, quantized, lora)
        _rotate_and_cache(thread, model, layer, qkv, rotations, step.slots, pool[layer], kv_format)
        if has_head and layer == layers - 1:  # with their KV written, the other rows have nothing more to give
            rows, spans, lora = len(step.logit_rows), step.logit_spans, step.logit_lora
            _keep_rows(thread, hidden, step.logit_rows)
        window = model.windows[layer]
        attend(thread, spans, qkv, model.heads, window, pool[layer], kv_format, step.block_tables, attended, scratch)
        multiply(thread, attended, rows, matrices, first + 1, Epilogue.ADD, hidden, sums, quantized, lora)
        _normalize(thread, hidden, rows, model.norms[2 * layer + 1], model.hidden_size, model.norm_eps, normed)
        if model.chosen_experts and model.experts[layer, 0, 0].address:
            multiply(thread, normed, rows, matrices, first + 2, Epilogue.STORE, routing.scores, sums, quantized, lora)
            counts = step.expert_rows[layer]
            add_experts(thread, model, layer, normed, rows, hidden, routing, counts, sums, quantized, lora)
        else:
            multiply(thread, normed, rows, matrices, first + 2, Epilogue.SWIGLU, gated, sums, quantized, lora)
            multiply(thread, gated, rows, matrices, first + 3, Epilogue.ADD, hidden, sums, quantized, lora)

    if has_head:
        _normalize(thread, hidden, rows, model.norms[2 * layers], model.hidden_size, model.norm_eps, normed)
        head = layers * MATRICES_PER_LAYER
        multiply(thread, normed, rows, matrices, head, Epilogue.STORE, logits, sums, quantized, lora)
    return True


@compiled
def _within(indices: Indices, limit: int) -> bool:
    outside = False
    for index in indices.flat:
        outside |= not 0 <= index < limit
    return not outside


@compiled
def _look_up(thread: ThreadContext, tokens: Indices, matrix: Any, reader: int, width: int, out: Floats) -> None:
    """One phase: the tokens' embeddings. `reader` is the routine that reads the matrix's layout."""
    while claim(thread, len(tokens)):
        row = claimed(thread)
        panel, lane = tokens[row] // TILE_COLUMNS, tokens[row] % TILE_COLUMNS
        run_bytes = matrix.strip_bytes // (matrix.turns * TASK_PANELS)
        weights = matrix.address + panel // TASK_PANELS * matrix.strip_bytes + panel % TASK_PANELS * run_bytes
        tables = matrix.tables + panel * matrix.table_bytes
        invoke(reader, (at(out, (row, 0)), width, weights, lane, matrix.plane_bytes, tables, matrix.table_group))
        for column in range(width if matrix.scale else 0):
            out[row, column] *= matrix.scale
        for column in range(width, out.shape[1]):
            out[row, column] = 0  # an earlier row may have left NaN in the padding


@compiled
def _find_rotations(thread: ThreadContext, positions: Indices, frequencies: Floats, gain: float, out: Floats) -> None:
    """One phase. The angles are float32, as the models were trained with."""
    while claim(thread, len(positions)):
        row = claimed(thread)
        for pair in range(len(frequencies)):
            angle = np.float32(positions[row]) * frequencies[pair]
            out[row, pair], out[row, len(frequencies) + pair] = gain * math.cos(angle), gain * math.sin(angle)


@compiled
def _normalize(
    thread: ThreadContext, hidden: Floats, rows: int, weight: Floats, width: int, eps: float, out: Floats
) -> None:
    """One phase: RMS norm, into `out` in tile order."""
    while claim(thread, rows):
        row = claimed(thread)
        squares = splat(0.0)
        for column in range(0, width, LANES):
            vector = load(at(hidden, (row, column)))
            squares = fma(vector, vector, squares)
        scale = splat(1 / math.sqrt(lane_sum(squares) / width + eps))
        for column in range(0, width, LANES):
            vector = load(at(hidden, (row, column))) * scale
            store(at(out, tiled(row, column)), vector * load(at(weight, (column,))))


@compiled
def _rotate_and_cache(
    thread: ThreadContext,
    model: PackedModel,
    layer: int,
    qkv: Floats,
    rotations: Floats,
    slots: Indices,
    pool: KvPages,
    kv_format: PageFormat,
) -> None:
    """One phase: bias, norm and rotary embedding in place, and then each row's key and value into its slot."""
    heads, kv_heads, head_dim, half = model.heads, model.kv_heads, model.head_dim, model.head_dim // 2
    while claim(thread, len(slots)):
        row = claimed(thread)
        if len(model.qkv_bias):
            for column in range(model.qkv_bias.shape[1]):
                qkv[row, column] += model.qkv_bias[layer, column]

        for head in range(heads + kv_heads):
            vector = qkv[row, head * head_dim :]
            if len(model.qk_norms):
                _normalize_head(vector, model.qk_norms[layer, int(head >= heads)], model.norm_eps)
            upper, cos, sin = vector[half:], rotations[row], rotations[row, half:]
            for dim in range(half):
                x, y = vector[dim], upper[dim]
                vector[dim] = x * cos[dim] - y * sin[dim]
                upper[dim] = y * cos[dim] + x * sin[dim]

        block, offset = slots[row] // BLOCK_TOKENS, slots[row] % BLOCK_TOKENS
        for head in range(kv_heads):
            key, value = at(qkv, (row, (heads + head) * head_dim)), at(qkv, (row, (heads + kv_heads + head) * head_dim))
            key_page, value_page = at(pool, (KEYS, head, block)), at(pool, (VALUES, head, block))
            invoke(kv_format.write, (key, value, key_page, value_page, offset, head_dim))


@compiled
def _normalize_head(vector: Floats, weight: Floats, eps: float) -> None:
    squares = np.float32(0)
    for dim in range(len(weight)):
        squares += vector[dim] * vector[dim]
    scale = np.float32(1 / math.sqrt(squares / len(weight) + eps))
    for dim in range(len(weight)):
        vector[dim] = vector[dim] * scale * weight[dim]


@compiled
def _keep_rows(thread: ThreadContext, hidden: Floats, rows: Indices) -> None:
    """One phase of one task: move `rows`, which rise, to the top."""
    while claim(thread, 1):
        for index in range(len(rows)):
            for column in range(0, hidden.shape[1], LANES):
                store(at(hidden, (index, column)), load(at(hidden, (rows[index], column))))
