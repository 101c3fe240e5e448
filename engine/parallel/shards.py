"""A rank's part of the weights, and of an adapter."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import gcd

import torch
from torch import Tensor

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.weights.fused import LayerAdapter, LayerWeights, LowRank
from kvgate.engine.model.weights.named import Cut, NamedWeights
from kvgate.engine.model.weights.quantized import GROUP_MULTIPLE, Matrix, Quantized
from kvgate.engine.parallel.layout import Place


class ShardWeights:
    """`Weights` for `place.narrow(config)`. The files are mapped, and only the shard is copied out of them.

    The first product of attention and of an MLP is split by its outputs, and the second by its inputs.
    """

    def __init__(self, source: Callable[[Cut], NamedWeights], config: ModelConfig, place: Place) -> None:
        self._config = config
        self._place = place
        self._source = source(self._cut)

    def embedding(self) -> Tensor:
        return self._source.embedding()

    def layer(self, index: int) -> LayerWeights:
        return self._source.layer(self._place.layers(self._config)[index], self._place.experts(self._config))

    def final_norm(self) -> Tensor:
        return self._source.final_norm()

    def head(self) -> Matrix:
        return self._source.head()

    def _cut(self, name: str, matrix: Matrix) -> Matrix:
        match name.split(".")[-2]:
            case "embed_tokens" | "lm_head":
                return _rows_of(matrix, self._place.vocabulary(self._config))
            case "k_proj" | "v_proj":
                return _rows_of(matrix, self._place.kv_features(self._config))
            case "q_proj" | "gate_proj" | "up_proj" | "w1" | "w3":
                return _rows_of(matrix, self._place.features(matrix.shape[0]))
            case "o_proj" | "down_proj" | "w2":
                return columns_of(name, matrix, self._place.features(matrix.shape[1]))
        return matrix


def shard_adapter(layers: Sequence[LayerAdapter], config: ModelConfig, place: Place) -> list[LayerAdapter]:
    """Slices are copied, because a view would be sent with all that it is a view of."""

    def outputs(part: LowRank | None, kept: range | None = None) -> LowRank | None:
        if part is None:
            return None
        kept = kept or place.features(len(part.up))
        return LowRank(part.down, part.up[kept.start : kept.stop].clone())

    def inputs(part: LowRank | None) -> LowRank | None:
        if part is None:
            return None
        kept = place.features(part.down.shape[1])
        return LowRank(part.down[:, kept.start : kept.stop].clone(), part.up)

    kv = place.kv_features(config)
    return [
        LayerAdapter(
            (outputs(layer.qkv[0]), outputs(layer.qkv[1], kv), outputs(layer.qkv[2], kv)),
            (inputs(layer.attention_out[0]),),
            (outputs(layer.gate_up[0]), outputs(layer.gate_up[1])),
            (inputs(layer.down[0]),),
        )
        for layer in (layers[index] for index in place.layers(config))
    ]


def _rows_of(matrix: Matrix, kept: range) -> Matrix:
    rows = slice(kept.start, kept.stop)
    return matrix.rows(rows) if isinstance(matrix, Quantized) else matrix[rows]


def columns_of(name: str, matrix: Matrix, kept: range) -> Matrix:
    width, columns = matrix.shape[1], slice(kept.start, kept.stop)
    if len(kept) == width:
        return matrix
    if not isinstance(matrix, Quantized):
        return matrix[:, columns]

    def group_for(length: int) -> int | None:
        """A cut inside a group makes smaller groups, which repeat its scale."""
        group = gcd(matrix.group, length)
        return group if group == length or group % GROUP_MULTIPLE == 0 else None

    if (group := group_for(len(kept))) is None:
        sizes = [size for size in range(2, width // len(kept)) if width % size == 0 and group_for(width // size)]
        raise ModelError(
            f"tensor_parallel is {width // len(kept)}, which does not divide the {width} inputs of {name}: they are "
            f"quantized in groups of {matrix.group}. Smaller sizes that do: {', '.join(map(str, [1, *sizes]))}."
        )
    groups = torch.arange(kept.start, kept.stop, group) // matrix.group
    zeros = None if matrix.zeros is None else matrix.zeros[:, groups]
    return replace(matrix, codes=matrix.codes[:, columns], scales=matrix.scales[:, groups], zeros=zeros, group=group)
