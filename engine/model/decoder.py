"""One forward pass over a flat batch of chunks."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """A plan as contiguous host arrays. Sequence s owns rows starts[s]:starts[s + 1], the end of its context."""

    tokens: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    slots: NDArray[np.int32]  # [rows] where each row's KV goes: block * BLOCK_TOKENS + offset
    starts: NDArray[np.int32]  # [sequences + 1]
    context_lengths: NDArray[np.int32]  # [sequences] this step's rows included
    block_tables: NDArray[np.int32]  # [sequences, longest table], padded with 0
    logit_rows: NDArray[np.int32]  # [sampled] rising; each is the last row of a sequence; may be empty


class Decoder(Protocol):
    """Owns the weights and the KV pool, each in the layout that suits its kernels."""

    @property
    def kv_bytes_per_token(self) -> int: ...

    def allocate(self, total_blocks: int) -> None:
        """Make the pool, replacing any earlier one. Slots that were never written may hold anything, NaN too."""

    def forward(self, batch: Batch) -> Tensor:
        """Float32 logits, [len(logit_rows), vocab], valid until the next call."""
