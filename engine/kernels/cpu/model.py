"""A model's weights, rearranged in the order in which the tiles read them."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgate.engine.kernels.arithmetic import Arithmetic
from kvgate.engine.kernels.cpu.matmul.layout import MATRIX
from kvgate.engine.kernels.cpu.matmul.packing import pack_matrix, pack_slices, padded, row_reader
from kvgate.engine.kernels.cpu.memory import Arena, Counts, Floats, Records
from kvgate.engine.kernels.cpu.target import TILE_COLUMNS
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import PipelineStage
from kvgate.engine.model.weights.base import Weights

MATRICES_PER_LAYER = 4


class PackedModel(NamedTuple):
    """A model's weights and sizes, as the compiled step reads them."""

    # [matrices, slices]: qkv, attention out, gate and up, down for each layer; then the head, if it has one.
    matrices: Records  # Zeros follow a matrix's last slice.
    experts: Records  # [layers, 2 * experts, 1]: each one's gate and up, then its down. Zeros in a dense layer.
    embedding: Records  # of one, or of none in a later stage of a pipeline
    embedding_reader: int  # a routine
    norms: Floats  # [2 for each layer and 1 for the head, padded hidden size], in the order of use
    qkv_bias: Floats  # [layers, qkv width], or no rows
    qk_norms: Floats  # [layers, 2, head_dim], or no rows
    frequencies: Floats  # [head_dim / 2]
    windows: Counts  # [layers], with 0 for none
    rope_gain: float
    chosen_experts: int
    normalized_shares: bool
    vocab_size: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float


def pack(
    config: ModelConfig, weights: Weights, arena: Arena, arithmetic: Arithmetic, stage: PipelineStage
) -> PackedModel:
    """Pack the weights into `arena`, which must outlive the result."""
    packed = partial(pack_matrix, arena=arena, arithmetic=arithmetic)
    sliced = partial(pack_slices, arena=arena, arithmetic=arithmetic)
    matrices: list[list[Records]] = []
    norms: list[Tensor] = []
    biases: list[Tensor] = []
    qk_norms: list[Tensor] = []
    mixture = config.mixture
    experts = np.zeros((config.layers, 2 * mixture.experts if mixture else 0, 1), MATRIX)
    for index in range(config.layers):
        layer = weights.layer(index)
        matrices += [[packed(layer.qkv)], sliced(layer.attention_out)]
        if layer.router is None:
            matrices += [[packed(layer.gate_up, gated=True)], sliced(layer.down)]
        else:
            matrices += 2 * [[packed(layer.router)]]  # in the places of the MLP
            assert isinstance(layer.gate_up, Tensor)
            assert isinstance(layer.down, Tensor)
            for expert, (gate_up, down) in enumerate(zip(layer.gate_up, layer.down, strict=True)):
                experts[index, 2 * expert : 2 * expert + 2, 0] = [packed(gate_up, gated=True), packed(down)]
        norms += [layer.attention_norm, layer.mlp_norm]
        biases += [bias for bias in (layer.qkv_bias,) if bias is not None]
        qk_norms += [norm for norm in (layer.query_norm, layer.key_norm) if norm is not None]
    if stage.last:
        matrices.append([packed(weights.head())])
        norms.append(weights.final_norm())
    embedding = np.empty(0, MATRIX)
    if stage.first and stage.last and config.tied_head:
        embedding = np.array(matrices[-1], MATRIX)
    elif stage.first:
        embedding = np.array([packed(weights.head() if config.tied_head else weights.embedding())], MATRIX)
    table = np.zeros((len(matrices), max(map(len, matrices))), MATRIX)
    for row, slices in zip(table, matrices, strict=True):
        row[: len(slices)] = slices
    return PackedModel(
        matrices=table,
        experts=experts,
        embedding=embedding,
        embedding_reader=row_reader(embedding[0]) if stage.first else 0,
        norms=padded(torch.from_numpy(_stack(norms)), 1, TILE_COLUMNS).numpy(),
        qkv_bias=_stack(biases).reshape(-1, (config.heads + 2 * config.kv_heads) * config.head_dim),
        qk_norms=_stack(qk_norms).reshape(-1, 2, config.head_dim),
        frequencies=np.array(config.rope_frequencies, np.float32),
        windows=np.array([config.window(index) or 0 for index in range(config.layers)], np.int64),
        rope_gain=float(config.rope_gain),
        chosen_experts=mixture.chosen if mixture else 0,
        normalized_shares=bool(mixture and mixture.normalized),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        norm_eps=float(config.norm_eps),
    )


def _stack(vectors: list[Tensor]) -> Floats:
    return np.array([vector.float().numpy() for vector in vectors], np.float32)
