"""The forward pass, as one compiled function that every thread runs."""

import math
from typing import NamedTuple

import numpy as np

from kvgate.engine.kernels.cpu.adapters.products import Mix
from kvgate.engine.kernels.cpu.attention.attend import Scratch, attend
from kvgate.engine.kernels.cpu.attention.pool import KEYS, VALUES, PageFormat, Pages
from kvgate.engine.kernels.cpu.attention.spans import Spans
from kvgate.engine.kernels.cpu.experts import Routing, add_experts, new_routing
from kvgate.engine.kernels.cpu.jit import compiled, entry_point
from kvgate.engine.kernels.cpu.matrices.embedding import look_up
from kvgate.engine.kernels.cpu.matrices.layout import tiled, tiled_zeros
from kvgate.engine.kernels.cpu.matrices.products import Finish, multiply
from kvgate.engine.kernels.cpu.matrices.rounding import Rounded, new_rounded
from kvgate.engine.kernels.cpu.memory import Counts, Floats, Indices, round_up, zeros
from kvgate.engine.kernels.cpu.model import MATRICES_PER_LAYER, Model
from kvgate.engine.kernels.cpu.routines import invoke
from kvgate.engine.kernels.cpu.target import LANES, TASK_COLUMNS, TILE_ROWS
from kvgate.engine.kernels.cpu.threads import Member, claim, claimed
from kvgate.engine.kernels.cpu.vectors import at, fma, lane_sum, load, splat, store, times
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.scheduling.plan import BLOCK_TOKENS


class Step(NamedTuple):
    tokens: Indices
    positions: Indices
    slots: Indices
    block_tables: Indices
    logit_rows: Indices
    total_blocks: int
    spans: Spans
    logit_spans: Spans  # for the last layer
    mix: Mix
    logit_mix: Mix
    expert_rows: Counts  # [layers, experts], all zeros; the step fills it in


class Activations(NamedTuple):
    """Widths are padded to whole tiles with zeros, which meet zero weights."""

    hidden: Floats  # the residual stream
    qkv: Floats
    rotations: Floats  # [rows, head_dim]: cosines, then sines
    normed: Floats  # this and the next two are in tile order
    attended: Floats
    gated: Floats
    sums: Floats  # [threads, TILE_ROWS, TASK_COLUMNS]
    rounded: Rounded
    routing: Routing


def new_activations(config: ModelConfig, threads: int, rows: int) -> Activations:
    return Activations(
        hidden=zeros(rows, round_up(config.hidden_size, TASK_COLUMNS)),
        qkv=zeros(rows, round_up((config.heads + 2 * config.kv_heads) * config.head_dim, TASK_COLUMNS)),
        rotations=zeros(rows, config.head_dim),
        normed=tiled_zeros(rows, config.hidden_size),
        attended=tiled_zeros(rows, config.heads * config.head_dim),
        gated=tiled_zeros(rows, config.intermediate_size),
        sums=zeros(threads, TILE_ROWS, TASK_COLUMNS),
        rounded=new_rounded(rows, max(config.hidden_size, config.heads * config.head_dim, config.intermediate_size)),
        routing=new_routing(config, rows),
    )


@entry_point
def run_step(
    member: Member,
    model: Model,
    pool: Pages,
    form: PageFormat,
    step: Step,
    activations: Activations,
    scratch: Scratch,
    logits: Floats,
) -> bool:
    """False, with nothing done, if an index is out of range. Nothing after this checks any."""
    in_pool = _within(step.slots, step.total_blocks * BLOCK_TOKENS) and _within(step.block_tables, step.total_blocks)
    if not (in_pool and _within(step.tokens, model.vocab_size)):
        return False
    hidden, qkv, rotations, normed, attended, gated, _, rounded, routing = activations
    matrices, sums = model.matrices, activations.sums[member.rank]
    rows, spans, mix, layers = len(step.slots), step.spans, step.mix, len(pool)
    has_head = len(model.norms) > 2 * layers

    if len(model.embedding):
        look_up(member, step.tokens, model.embedding[0], model.embedding_reader, model.hidden_size, hidden)
    _find_rotations(member, step.positions, model.frequencies, model.rope_gain, rotations)
    for layer in range(layers):
        first = layer * MATRICES_PER_LAYER
        _normalize(member, hidden, rows, model.norms[2 * layer], model.hidden_size, model.norm_eps, normed)
        multiply(member, normed, rows, matrices, first, Finish.STORE, qkv, sums, rounded, mix)
        _rotate_and_cache(member, model, layer, qkv, rotations, step.slots, pool[layer], form)
        if has_head and layer == layers - 1:  # with their KV written, the other rows have nothing more to give
            rows, spans, mix = len(step.logit_rows), step.logit_spans, step.logit_mix
            _keep_rows(member, hidden, step.logit_rows)
        window = model.windows[layer]
        attend(member, spans, qkv, model.heads, window, pool[layer], form, step.block_tables, attended, scratch)
        multiply(member, attended, rows, matrices, first + 1, Finish.ADD, hidden, sums, rounded, mix)
        _normalize(member, hidden, rows, model.norms[2 * layer + 1], model.hidden_size, model.norm_eps, normed)
        if model.chosen_experts and model.experts[layer, 0].address:
            multiply(member, normed, rows, matrices, first + 2, Finish.STORE, routing.scores, sums, rounded, mix)
            add_experts(
                member, model, layer, normed, rows, hidden, routing, step.expert_rows[layer], sums, rounded, mix
            )
        else:
            multiply(member, normed, rows, matrices, first + 2, Finish.SWIGLU, gated, sums, rounded, mix)
            multiply(member, gated, rows, matrices, first + 3, Finish.ADD, hidden, sums, rounded, mix)

    if has_head:
        _normalize(member, hidden, rows, model.norms[2 * layers], model.hidden_size, model.norm_eps, normed)
        multiply(member, normed, rows, matrices, layers * MATRICES_PER_LAYER, Finish.STORE, logits, sums, rounded, mix)
    return True


@compiled
def _within(indices: Indices, limit: int) -> bool:
    outside = False
    for index in indices.flat:
        outside |= not 0 <= index < limit
    return not outside


@compiled
def _find_rotations(member: Member, positions: Indices, frequencies: Floats, gain: float, out: Floats) -> None:
    """One phase. The angles are float32, as the models were trained with."""
    while claim(member, len(positions)):
        row = claimed(member)
        for pair in range(len(frequencies)):
            angle = np.float32(positions[row]) * frequencies[pair]
            out[row, pair], out[row, len(frequencies) + pair] = gain * math.cos(angle), gain * math.sin(angle)


@compiled
def _normalize(member: Member, hidden: Floats, rows: int, weight: Floats, width: int, eps: float, out: Floats) -> None:
    """One phase: RMS norm, into `out` in tile order."""
    while claim(member, rows):
        row = claimed(member)
        squares = splat(0.0)
        for column in range(0, width, LANES):
            vector = load(at(hidden, (row, column)))
            squares = fma(vector, vector, squares)
        scale = splat(1 / math.sqrt(lane_sum(squares) / width + eps))
        for column in range(0, width, LANES):
            vector = times(load(at(hidden, (row, column))), scale)
            store(at(out, tiled(row, column)), times(vector, load(at(weight, (column,)))))


@compiled
def _rotate_and_cache(
    member: Member,
    model: Model,
    layer: int,
    qkv: Floats,
    rotations: Floats,
    slots: Indices,
    pool: Pages,
    form: PageFormat,
) -> None:
    """One phase: bias, norm and rotary embedding in place, and then each row's key and value into its slot."""
    heads, kv_heads, head_dim, half = model.heads, model.kv_heads, model.head_dim, model.head_dim // 2
    while claim(member, len(slots)):
        row = claimed(member)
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
            invoke(form.write, (key, value, key_page, value_page, offset, head_dim))


@compiled
def _normalize_head(vector: Floats, weight: Floats, eps: float) -> None:
    squares = np.float32(0)
    for dim in range(len(weight)):
        squares += vector[dim] * vector[dim]
    scale = np.float32(1 / math.sqrt(squares / len(weight) + eps))
    for dim in range(len(weight)):
        vector[dim] = vector[dim] * scale * weight[dim]


@compiled
def _keep_rows(member: Member, hidden: Floats, rows: Indices) -> None:
    """One phase of one task: move `rows`, which rise, to the top."""
    while claim(member, 1):
        for index in range(len(rows)):
            for column in range(0, hidden.shape[1], LANES):
                store(at(hidden, (index, column)), load(at(hidden, (rows[index], column))))
