"""The `Weights` interface, and the types in which every decoder receives a model's tensors.

Matrices are [out, in], in the checkpoint's own dtype or quantized. Query, key and value are fused into one matrix, and
so are gate and up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

Kind = Literal["int8", "int4", "fp8"]

GROUP_MULTIPLE = 32


@dataclass(frozen=True, slots=True)
class QuantizedMatrix:
    """A matrix of 4-bit or 8-bit codes with their scales, whichever tool quantized it.

        weight[o, i] = (codes[o, i] - zeros[o, i // group]) * scales[o, i // group]

    Codes take a byte each here; a decoder packs them as its kernels like.
    """

    kind: Kind
    codes: Tensor  # [out, in]: int8, which is -8 to 7 for int4; float8_e4m3fn for fp8
    scales: Tensor  # float32 [out, ceil(in / group)]
    zeros: Tensor | None  # like scales, and not always whole numbers; never for fp8
    group: int  # inputs that share a scale: the whole row, or a multiple of GROUP_MULTIPLE. The last may be short.
    rotated: bool = False  # it is `rotate`'s result, which only the CPU's 8-bit dot products take; int8 by rows alone

    def __post_init__(self) -> None:
        rows, columns = self.shape
        assert self.codes.dtype == (torch.float8_e4m3fn if self.kind == "fp8" else torch.int8)
        assert self.group == columns or (self.group < columns and self.group % GROUP_MULTIPLE == 0)
        assert self.zeros is None or self.kind != "fp8"
        for table in (self.scales, self.zeros):
            assert table is None or (table.dtype, table.shape) == (torch.float32, (rows, -(-columns // self.group)))

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def rows(self, index: slice | Tensor) -> "QuantizedMatrix":
        zeros = None if self.zeros is None else self.zeros[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], zeros=zeros)


def rotate(matrix: Tensor) -> Tensor:
    """Each run of `GROUP_MULTIPLE` columns times the inverse of Sylvester's Hadamard matrix.

    Inputs that are multiplied by that matrix give the same product, and in both an outlier is spread over its run.
    """
    hadamard = torch.ones(1, 1)
    while len(hadamard) < GROUP_MULTIPLE:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    return (matrix.reshape(len(matrix), -1, GROUP_MULTIPLE) @ (hadamard / GROUP_MULTIPLE)).flatten(1)


Matrix = Tensor | QuantizedMatrix
M = TypeVar("M")


def concatenate(parts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """A copy of the matrices, stacked by rows. They must agree in kind, group and rotation."""
    assert len({(part.kind, part.group, part.rotated) for part in parts}) == 1
    zeros = [torch.zeros_like(part.scales) if part.zeros is None else part.zeros for part in parts]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if any(part.zeros is not None for part in parts) else None,
    )


@dataclass(frozen=True, slots=True)
class LayerWeights(Generic[M]):
    """The tensors of one decoder layer. `M` is the type of its matrices, which a decoder may repack."""

    attention_norm: Tensor
    qkv: M  # rows: all query heads, then key heads, then value heads
    qkv_bias: Tensor | None
    query_norm: Tensor | None  # [head_dim]
    key_norm: Tensor | None
    attention_out: M
    mlp_norm: Tensor
    gate_up: M  # rows: gate, then up
    down: M
    router: Tensor | None = None  # [experts, hidden]. With it, `gate_up` and `down` are [experts, out, in].


class LoraWeights(NamedTuple):
    """One LoRA pair, which adds `x @ down.T @ up.T` to a linear layer. The adapter's scale is folded into `up`."""

    down: Tensor  # float32 [rank, in]
    up: Tensor  # float32 [out, rank]


@dataclass(frozen=True, slots=True)
class LayerAdapter:
    """An adapter's weights for one layer: an entry for each part of a fused matrix, or None if it has none."""

    qkv: tuple[LoraWeights | None, LoraWeights | None, LoraWeights | None]
    attention_out: tuple[LoraWeights | None]
    gate_up: tuple[LoraWeights | None, LoraWeights | None]
    down: tuple[LoraWeights | None]


class Weights(Protocol):
    """A lazy source of a model's tensors, so that a decoder which repacks them never holds two copies of the model."""

    def embedding(self) -> Tensor: ...

    def layer(self, index: int) -> LayerWeights[Matrix]: ...

    def final_norm(self) -> Tensor: ...

    def head(self) -> Matrix:
        """The embedding again when the config ties them. A decoder may then look tokens up in it, quantized or not."""
