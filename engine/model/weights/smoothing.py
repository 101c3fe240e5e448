"""The scaling of a matrix's columns before it is rounded, as in SmoothQuant (Xiao et al., 2022).

A large column coarsens the grid of its neighbours' weights, and a large input does the same to its neighbours where a
kernel rounds inputs. So each column is divided by a factor that weighs the two, and its input is multiplied by it. That
costs nothing at run time, since it is done to the norm, or the row of `up`, that makes the input.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from kvgate.engine.model.weights.base import LayerAdapter, LayerWeights, LoraWeights
from kvgate.engine.model.weights.rounding import row_slices

Factors = Mapping[str, Tensor]  # by matrix

SMOOTHED = ("qkv", "gate_up", "down")  # the inputs of `attention_out` come from values that several heads share
_COLUMN_POWER, _INPUT_POWER = 0.25, 0.2  # of their mean squares


def column_factors(matrix: Tensor, input_squares: Tensor) -> Tensor:
    """Every row has an equal say in a column's size."""
    squares = (rows.float().square() for rows in row_slices(matrix))
    columns = sum((each / each.mean(1, keepdim=True).clamp_(min=1e-20)).sum(0) for each in squares) / len(matrix)
    inputs = input_squares / input_squares.median()
    factors: Tensor = columns**_COLUMN_POWER / inputs**_INPUT_POWER
    return factors.clamp_(1 / 16, 16)


def smoothed(layer: LayerWeights[Tensor], factors: Factors) -> LayerWeights[Tensor]:
    """The same function, in float32."""
    gate_up = layer.gate_up / factors["gate_up"]
    gate_up[len(gate_up) // 2 :] *= factors["down"][:, None]
    return replace(
        layer,
        attention_norm=layer.attention_norm * factors["qkv"],
        qkv=layer.qkv / factors["qkv"],
        mlp_norm=layer.mlp_norm * factors["gate_up"],
        gate_up=gate_up,
        down=layer.down / factors["down"],
    )


def smoothed_adapter(factors: Sequence[Factors], layers: Sequence[LayerAdapter]) -> list[LayerAdapter]:
    """An adapter for the checkpoint, made to fit the layers that were smoothed by `factors`."""
    return [_smoothed_pairs(layer, each) for layer, each in zip(layers, factors, strict=True)]


def _smoothed_pairs(layer: LayerAdapter, factors: Factors) -> LayerAdapter:
    def scaled(part: LoraWeights | None, matrix: str, outputs: Tensor | float = 1) -> LoraWeights | None:
        return None if part is None else LoraWeights(part.down / factors[matrix], part.up * outputs)

    (query, key, value), (gate, up), [down] = layer.qkv, layer.gate_up, layer.down
    return replace(
        layer,
        qkv=(scaled(query, "qkv"), scaled(key, "qkv"), scaled(value, "qkv")),
        gate_up=(scaled(gate, "gate_up"), scaled(up, "gate_up", factors["down"][:, None])),
        down=(scaled(down, "down"),),
    )
