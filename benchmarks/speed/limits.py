"""Tokens a second at the machine's peak rate of arithmetic and its best rate of reading."""

import math
from typing import NamedTuple

from kvgate.engine.model.config import ModelConfig, matrix_shapes
from speed.machine import Machine, NumberType
from speed.workloads import Workload


class Model(NamedTuple):
    """A model as one server stores and computes it."""

    config: ModelConfig
    step_weight_bytes: int  # all but the embedding, of which a step reads a few rows
    kv_bytes_per_token: int
    matrix_type: NumberType
    attention_type: NumberType


def limit(workload: Workload, model: Model, machine: Machine) -> float:
    """Prompts cost their arithmetic, and a decode step its arithmetic or its reading, whichever takes longer.

    A shared prefix is computed once, and read once a step. A step need not read what the caches can hold. In the last
    layer, a prompt's tokens need only their keys and values.
    """
    config, shared, own, output = model.config, workload.shared_tokens, workload.own_tokens, workload.output_tokens
    sizes = [math.prod(shape) for name, shape in matrix_shapes(config).items() if name != "lm_head"]
    weight_s, layers = 2 / machine.peaks[model.matrix_type], config.layers
    layer_s, head_s = sum(sizes) / layers * weight_s, config.vocab_size * config.hidden_size * weight_s
    kv_s = 2 * config.kv_heads * config.head_dim * config.hidden_size * weight_s
    pair_s = 4 * config.heads * config.head_dim / machine.peaks[model.attention_type]

    def prompt_token_s(context: float) -> float:
        return (layers - 1) * (layer_s + context * pair_s) + kv_s

    prompts_s = shared * prompt_token_s(shared / 2)
    prompts_s += workload.requests * (own * prompt_token_s(shared + own / 2) + head_s)
    rows = workload.streams * workload.choices
    arithmetic_s = rows * (layers * (layer_s + (shared + own + output / 2) * pair_s) + head_s)
    kv_tokens = shared + workload.streams * own + rows * output / 2
    read_bytes = model.step_weight_bytes + kv_tokens * model.kv_bytes_per_token - machine.cache_bytes
    steps = workload.requests / workload.streams * (output - 1)
    return workload.counted_tokens / (prompts_s + steps * max(arithmetic_s, read_bytes / machine.read_bytes_per_s))
