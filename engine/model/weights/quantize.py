"""Quantization with no calibration, for weights that mean nothing, and the size of quantized weights."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from kvgate.engine.model.config import ModelConfig, expert_parameters, matrix_shapes, other_shapes
from kvgate.engine.model.weights.base import Kind, LayerWeights, Matrix, Weights
from kvgate.engine.model.weights.budget import FINEST_GROUP, choose_groups, mean_int4_bits
from kvgate.engine.model.weights.rounding import quantize
from kvgate.engine.options import Quantization


class QuantizedWeights:
    """A wrapper that rounds dense `Weights` to the nearest, layer by layer. The head is int8 whatever the kind.

    With `config`, int4 spends its bits as it would on a checkpoint, so that random weights run as fast as real ones.
    """

    def __init__(
        self, source: Weights, kind: Kind, config: ModelConfig | None = None, *, rotated: bool = False
    ) -> None:
        self._source = source
        self._kind = kind
        self._quantize = partial(quantize, rotated=rotated)
        self._groups = choose_groups(config) if config and kind == "int4" else {}
        self.embedding, self.final_norm = source.embedding, source.final_norm

    def layer(self, index: int) -> LayerWeights[Matrix]:
        layer = self._source.layer(index)
        matrices: dict[str, Any] = {}
        for name in ("qkv", "attention_out", "gate_up", "down"):
            matrix, group = getattr(layer, name), self._groups.get((index, name), FINEST_GROUP)
            matrices[name] = self._quantize(matrix, self._kind, group) if group else self._quantize(matrix, "int8")
        return replace(layer, **matrices)

    def head(self) -> Matrix:
        head = self._source.head()
        assert isinstance(head, Tensor)
        return self._quantize(head, "int8")


def weight_bytes(config: ModelConfig, quantization: Quantization, float_bytes: float) -> int:
    """What the weights take once a decoder has packed them, less its padding."""
    vocabulary = config.vocab_size * config.hidden_size
    in_layers = sum(math.prod(shape) for name, shape in matrix_shapes(config).items() if name != "lm_head")
    unquantized = sum(map(math.prod, other_shapes(config).values())) - config.tied_head * vocabulary
    unquantized += expert_parameters(config)
    int4_bytes = mean_int4_bits(config.hidden_size, in_layers, vocabulary) / 8
    layer_bytes = {"none": float_bytes, "int4": int4_bytes}.get(quantization, 1)
    head_bytes = float_bytes if quantization == "none" else 1
    return int(in_layers * layer_bytes + vocabulary * head_bytes + unquantized * float_bytes)
