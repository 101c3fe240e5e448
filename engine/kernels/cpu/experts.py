"""A mixture of experts: each expert in turn takes the rows that chose it, so its weights are read once in a step."""

import math
from typing import NamedTuple

import numpy as np

from kvgate.engine.kernels.cpu.jit import compiled
from kvgate.engine.kernels.cpu.lora import LoraMapping
from kvgate.engine.kernels.cpu.matmul.inputs import QuantizedInputs
from kvgate.engine.kernels.cpu.matmul.layout import tiled, tiled_zeros
from kvgate.engine.kernels.cpu.matmul.multiply import Epilogue, multiply
from kvgate.engine.kernels.cpu.memory import Counts, Floats, round_up, zeros
from kvgate.engine.kernels.cpu.model import PackedModel
from kvgate.engine.kernels.cpu.target import LANES, TASK_COLUMNS
from kvgate.engine.kernels.cpu.threads import ThreadContext, claim, claimed
from kvgate.engine.kernels.cpu.vectors import at, fma, load, splat, store
from kvgate.engine.model.config import ModelConfig


class ExpertRouting(NamedTuple):
    """The buffers of an MoE layer: which rows chose which experts, and one expert's activations."""

    scores: Floats  # [rows, padded experts], from the router
    shares: Floats  # like `scores`; negative for an expert that the row did not choose
    rows: Counts  # [experts, rows]: those that chose each
    inputs: Floats  # of one expert; this and the next are in tile order
    gated: Floats
    outputs: Floats


def new_routing(config: ModelConfig, rows: int) -> ExpertRouting:
    experts, inner, rows = (config.mixture.experts, config.mixture.inner_size, rows) if config.mixture else (0, 0, 0)
    return ExpertRouting(
        scores=zeros(rows, round_up(experts, TASK_COLUMNS)),
        shares=zeros(rows, experts),
        rows=np.zeros((experts, rows), np.int64),
        inputs=tiled_zeros(rows, config.hidden_size),
        gated=tiled_zeros(rows, inner),
        outputs=zeros(rows, round_up(config.hidden_size, TASK_COLUMNS)),
    )


@compiled
def add_experts(
    thread: ThreadContext,
    model: PackedModel,
    layer: int,
    normed: Floats,
    rows: int,
    hidden: Floats,
    routing: ExpertRouting,
    counts: Counts,
    sums: Floats,
    quantized: QuantizedInputs,
    lora: LoraMapping,
) -> None:
    """Add to `hidden` what each row's experts make of it, once `routing` has the router's scores.

    `counts` gets each expert's number of rows. It starts as zeros and is never used again, as a late thread counts
    these phases' tasks from it.
    """
    scores, shares, chosen_by, inputs, gated, outputs = routing
    matrices = model.experts[layer]
    while claim(thread, rows):
        _choose(scores[claimed(thread)], model.chosen_experts, model.normalized_shares, shares[claimed(thread)])
    while claim(thread, 1):
        for row in range(rows):
            for expert in range(len(counts)):
                if not shares[row, expert] < 0:  # a NaN goes on, and fails its sequence
                    chosen_by[expert, counts[expert]] = row
                    counts[expert] += 1

    for expert in range(len(counts)):
        count = counts[expert]
        if not count:
            continue
        while claim(thread, count):
            place = claimed(thread)
            row = chosen_by[expert, place]
            for column in range(0, model.hidden_size, LANES):
                store(at(inputs, tiled(place, column)), load(at(normed, tiled(row, column))))
        multiply(thread, inputs, count, matrices, 2 * expert, Epilogue.SWIGLU, gated, sums, quantized, lora)
        multiply(thread, gated, count, matrices, 2 * expert + 1, Epilogue.STORE, outputs, sums, quantized, lora)
        while claim(thread, count):
            place = claimed(thread)
            row = chosen_by[expert, place]
            share = splat(shares[row, expert])
            for column in range(0, model.hidden_size, LANES):
                total = at(hidden, (row, column))
                store(total, fma(share, load(at(outputs, (place, column))), load(total)))


@compiled
def _choose(scores: Floats, chosen: int, normalized: bool, shares: Floats) -> None:
    """The softmax of one row's highest scores. A tie goes to the earlier expert."""
    peak, mass = -math.inf, 0.0
    for expert in range(len(shares)):
        peak, shares[expert] = max(peak, scores[expert]), -1
    for _ in range(chosen):
        best = -1
        for expert in range(len(shares)):
            if shares[expert] < 0 and (best < 0 or scores[expert] > scores[best]):
                best = expert
        shares[best] = math.exp(scores[best] - peak)
    for expert in range(len(shares)):
        if not (normalized and shares[expert] < 0):
            mass += math.exp(scores[expert] - peak)
    for expert in range(len(shares)):
        if shares[expert] >= 0:
            shares[expert] /= mass
