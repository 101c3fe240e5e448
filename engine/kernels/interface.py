"""The operations of a decoder layer, beside its matrix products."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Pages:
    """Where a step's sequences live in the pool: int32 tensors on the device, as in `Batch`."""

    starts: Tensor
    context_lengths: Tensor
    block_tables: Tensor
    # Host-side, so that choosing a grid needs no synchronization.
    decodes: int  # this many leading sequences have one row each; the rest have any number
    longest_chunk: int
    longest_context: int


class Kernels(Protocol):
    """Caches are [blocks, kv_heads, BLOCK_TOKENS, head_dim]. Inputs may be column slices of a fused product."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Over the last dimension of [rows, width] or [rows, heads, head_dim]."""

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate [rows, heads, head_dim] in place, pairing i with i + head_dim / 2.

        `cos` and `sin` are float32 [context_tokens, head_dim / 2].
        """

    def write_kv(self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None: ...

    def attention(self, query: Tensor, key_cache: Tensor, value_cache: Tensor, pages: Pages) -> Tensor:
        """Causal attention of [rows, heads, head_dim] over KV that `write_kv` has already stored."""

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """[rows, 2 * width] to [rows, width]."""
