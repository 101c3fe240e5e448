"""Quantizes weights as they load, with no calibration data."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgate.engine.model.quantized import Kind, Matrix, Quantized
from kvgate.engine.model.weights import LayerWeights, Weights

INT4_GROUP = 32


class QuantizedWeights:
    def __init__(self, source: Weights, kind: Kind) -> None:
        self._source = source
        self._kind = kind

    def embedding(self) -> Tensor:
        return self._source.embedding()

    def layer(self, index: int) -> LayerWeights:
        layer = self._source.layer(index)
        return replace(
            layer,
            qkv=quantize(layer.qkv, self._kind),
            attention_out=quantize(layer.attention_out, self._kind),
            gate_up=quantize(layer.gate_up, self._kind),
            down=quantize(layer.down, self._kind),
        )

    def final_norm(self) -> Tensor:
        return self._source.final_norm()

    def head(self) -> Matrix:
        return quantize(self._source.head(), "int8")


def quantize(matrix: Matrix, kind: Kind) -> Quantized:
    if isinstance(matrix, Quantized):
        return matrix
    values, columns = matrix.float(), matrix.shape[1]
    if kind == "int4":
        groups = pad(values, (0, -columns % INT4_GROUP), "replicate").unflatten(1, (-1, INT4_GROUP))
        low, high = groups.aminmax(dim=2, keepdim=True)
        scales = ((high - low) / 15).clamp(min=2**-14).half().float()
        zeros = (-8 - low / scales).half().float()
        codes = (groups / scales + zeros).round().clamp(-8, 7).flatten(1)[:, :columns].to(torch.int8)
        return Quantized(kind, codes, scales[..., 0], zeros[..., 0], min(INT4_GROUP, columns))
    scales = values.abs().amax(1, keepdim=True).clamp(min=1e-20) / (448 if kind == "fp8" else 127)
    values = values / scales
    codes = values.to(torch.float8_e4m3fn) if kind == "fp8" else values.round().to(torch.int8)
    return Quantized(kind, codes, scales, None, columns)
