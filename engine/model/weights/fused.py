"""A decoder's tensors, fused for inference. Matrices are [out, in], in the checkpoint's own dtype or quantized."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from kvgate.engine.model.weights.quantized import Matrix


@dataclass(frozen=True, slots=True)
class LayerWeights:
    attention_norm: Tensor
    qkv: Matrix  # rows: all query heads, then key heads, then value heads
    qkv_bias: Tensor | None
    query_norm: Tensor | None  # [head_dim]
    key_norm: Tensor | None
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix  # rows: gate, then up
    down: Matrix
    router: Tensor | None = None  # [experts, hidden]. With it, `gate_up` and `down` are [experts, out, in].


class LowRank(NamedTuple):
    """Adds `x @ down.T @ up.T` to a product. The adapter's scale is folded into `up`."""

    down: Tensor  # float32 [rank, in]
    up: Tensor  # float32 [out, rank]


@dataclass(frozen=True, slots=True)
class LayerAdapter:
    """One entry for each part of a fused matrix, in its order. None where the adapter leaves that part alone."""

    qkv: tuple[LowRank | None, LowRank | None, LowRank | None]
    attention_out: tuple[LowRank | None]
    gate_up: tuple[LowRank | None, LowRank | None]
    down: tuple[LowRank | None]


class Weights(Protocol):
    """Reads tensors on demand, so that a decoder which repacks them never holds two copies of the model."""

    def embedding(self) -> Tensor: ...

    def layer(self, index: int) -> LayerWeights: ...

    def final_norm(self) -> Tensor: ...

    def head(self) -> Matrix:
        """The embedding again when the config ties them. A decoder may then look tokens up in it, quantized or not."""
