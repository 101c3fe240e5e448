"""A matrix of small codes: the one form in which decoders receive quantized weights, whatever their origin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["int8", "int4", "fp8"]

GROUP_MULTIPLE = 32


@dataclass(frozen=True, slots=True)
class Quantized:
    """weight[o, i] = (codes[o, i] - zeros[o, i // group]) * scales[o, i // group]

    Codes take a byte each here; a decoder packs them as its kernels like.
    """

    kind: Kind
    codes: Tensor  # [out, in]: int8, which is -8 to 7 for int4; float8_e4m3fn for fp8
    scales: Tensor  # float32 [out, ceil(in / group)]
    zeros: Tensor | None  # like scales, and not always whole numbers; never for fp8
    group: int  # inputs that share a scale: the whole row, or a multiple of GROUP_MULTIPLE. The last may be short.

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

    def rows(self, index: slice | Tensor) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], zeros=zeros)

    def dequantize(self) -> Tensor:
        """Float32 [out, in]."""
        values = self.codes.float()
        if self.zeros is not None:
            values -= self._spread(self.zeros)
        return values.mul_(self._spread(self.scales))

    def _spread(self, table: Tensor) -> Tensor:
        return table.repeat_interleave(self.group, dim=1)[:, : self.shape[1]]


Matrix = Tensor | Quantized


def concatenate(parts: Sequence[Quantized]) -> Quantized:
    """One above another, as a copy. They must agree in kind and group."""
    assert len({(part.kind, part.group) for part in parts}) == 1
    zeros = [torch.zeros_like(part.scales) if part.zeros is None else part.zeros for part in parts]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if any(part.zeros is not None for part in parts) else None,
    )
