"""The operations of a decoder layer, beside the matrix products that torch has."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from kvgate.engine.kernels.low_rank import AdapterStack
from kvgate.engine.kernels.packed import PackedMatrix

INT8_PEAK = 127


class KvCache(NamedTuple):
    """One layer's pool. An int8 vector has a scale of its own, which maps its largest magnitude to INT8_PEAK."""

    keys: Tensor  # [blocks, kv_heads, BLOCK_TOKENS, head_dim]
    values: Tensor
    key_scales: Tensor | None = None  # float32 [blocks, kv_heads, BLOCK_TOKENS], for int8 alone
    value_scales: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Pages:
    """Where a step's sequences live in the pool: int32 tensors on the device, as in `Batch`.

    A sequence may be empty, with no rows and no context. Beside chunks, a row that is in no sequence attends to zeros.
    """

    starts: Tensor
    context_lengths: Tensor
    block_tables: Tensor
    # Host-side, so that choosing a grid needs no synchronization.
    decodes: int  # this many leading sequences have one row each, empty ones last; the rest have any number
    longest_context: int  # or more: a graph states the longest that it may ever be replayed with


class Kernels(Protocol):
    """Inputs may be column slices of a fused product."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Over the last dimension of [rows, width] or [rows, heads, head_dim]."""

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate [rows, heads, head_dim] in place, pairing i with i + head_dim / 2.

        `cos` and `sin` are float32 [context_tokens, head_dim / 2].
        """

    def write_kv(self, key: Tensor, value: Tensor, cache: KvCache, slots: Tensor) -> None: ...

    def attention(self, query: Tensor, cache: KvCache, pages: Pages, window: int | None = None) -> Tensor:
        """Causal attention of [rows, heads, head_dim] over KV that `write_kv` has already stored.

        With a `window`, a row sees at most that many positions, its own included.
        """

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """[rows, 2 * width] to [rows, width]."""

    def product(self, x: Tensor, matrix: PackedMatrix, addend: Tensor | None = None) -> Tensor:
        """[rows, inputs] to [rows, outputs], plus `addend`, which is [outputs] or [rows, outputs]."""

    def experts(self, x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        """For each row of `x`, its chosen experts' SwiGLU MLPs, each times its share, summed.

        The matrices are [experts, out, in]. `choices` (int32) and `shares` (float32) are [rows, experts for each]. A
        choice outside these experts adds nothing.
        """

    def add_low_rank(self, out: Tensor, x: Tensor, stack: AdapterStack, tiles: Tensor) -> None:
        """Add to `out`, the base model's product of `x`, what each row's adapter does. `tiles` is from `row_tiles`."""
