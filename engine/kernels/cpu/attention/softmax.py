"""Softmax over one segment of a context, and the merging of the segments' parts."""

import math
from functools import reduce
from typing import Any

from llvmlite import ir

from kvgate.engine.kernels.cpu.attention.spans import SEGMENT_TOKENS
from kvgate.engine.kernels.cpu.attention.tiles import ATTENTION_STRIDE
from kvgate.engine.kernels.cpu.jit import compiled, instruction
from kvgate.engine.kernels.cpu.matrices.layout import tiled
from kvgate.engine.kernels.cpu.memory import Floats
from kvgate.engine.kernels.cpu.target import LANES, LINE_FLOATS
from kvgate.engine.kernels.cpu.tiles import emit_load, emit_store, pointers
from kvgate.engine.kernels.cpu.vectors import (
    VECTOR,
    add,
    at,
    emit_exp2s,
    exp2,
    fma,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    times,
)

MAX_HEAD_DIM = ATTENTION_STRIDE - LINE_FLOATS
# A part is one query's weighted sum of values over one segment, then its highest score and the sum of its weights.
PEAK, MASS = MAX_HEAD_DIM, MAX_HEAD_DIM + 1

_RUN_VECTORS = 4
_RUN_TOKENS = _RUN_VECTORS * LANES


@compiled
def exponentiate(scores: Floats, row: int, tokens: int) -> tuple[float, float]:
    """Turn a row's first `tokens` scores into weights. Returns the highest score and the sum of the weights."""
    for token in range(tokens, -(-tokens // _RUN_TOKENS) * _RUN_TOKENS, LANES):
        store(at(scores, (row, token)), splat(-math.inf))
    peaks = splat(-math.inf)
    for token in range(0, tokens, _RUN_TOKENS):
        nearby = load(at(scores, (row, token)))
        for offset in range(LANES, _RUN_TOKENS, LANES):
            nearby = maximum(load(at(scores, (row, token + offset))), nearby)
        peaks = maximum(nearby, peaks)
    peak = lane_maximum(peaks)
    masses = splat(0.0)
    for token in range(0, tokens, _RUN_TOKENS):
        masses = add(masses, _exponentiate_run(at(scores, (row, token)), splat(peak)))
    return peak, lane_sum(masses)


@instruction(VECTOR)
def _exponentiate_run(builder: ir.IRBuilder, address: ir.Value, peak: ir.Value) -> ir.Value:
    [run], offsets = pointers(builder, address), range(0, 4 * _RUN_TOKENS, 4 * LANES)
    weights = emit_exp2s(builder, [builder.fsub(emit_load(builder, run, offset), peak) for offset in offsets])
    for offset, vector in zip(offsets, weights, strict=True):
        emit_store(builder, run, offset, vector)
    return reduce(builder.fadd, weights)


@compiled
def first_seen_segment(position: int, window: int) -> int:
    return max(0, position + 1 - window) // SEGMENT_TOKENS if window else 0


@compiled
def merge(
    parts: Floats, start: int, span: Any, window: int, kv_head: int, group: int, head_dim: int, out: Floats
) -> None:
    """Add up each query's parts, whose segments count from index `start`, and write the result out in tile order."""
    for row in range(span.rows):
        first = start + first_seen_segment(span.position + row, window)
        end = start + (span.position + row) // SEGMENT_TOKENS + 1
        for head in range(group):
            query, column = (span.part_row + row) * group + head, (kv_head * group + head) * head_dim
            if end > first + 1:
                _add_parts(parts, first, end, query, head_dim)
            scale = splat(1 / parts[first, query, MASS])
            for dim in range(0, head_dim, LANES):
                result = times(load(at(parts, (first, query, dim))), scale)
                if head_dim % LANES == 0:
                    store(at(out, tiled(span.out_row + row, column + dim)), result)
                else:
                    store(at(parts, (first, query, dim)), result)
                    for lane in range(dim, min(dim + LANES, head_dim)):
                        out[tiled(span.out_row + row, column + lane)] = parts[first, query, lane]


@compiled
def _add_parts(parts: Floats, first: int, end: int, query: int, head_dim: int) -> None:
    """Into the first of them."""
    peak, mass = parts[first, query, PEAK], 0.0
    for part in range(first + 1, end):
        peak = max(peak, parts[part, query, PEAK])
    for part in range(first, end):  # each peak gives way to its part's weight
        parts[part, query, PEAK] = weight = lane_maximum(exp2(splat(parts[part, query, PEAK] - peak)))
        mass += weight * parts[part, query, MASS]
    parts[first, query, MASS] = mass
    for dim in range(0, head_dim, LANES):
        total = splat(0.0)
        for part in range(first, end):
            total = fma(splat(parts[part, query, PEAK]), load(at(parts, (part, query, dim))), total)
        store(at(parts, (first, query, dim)), total)
