"""The seam between the scheduler and whatever runs the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kvgate.engine.scheduling.job import Sampling

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one."""

    job_id: int
    tokens: Sequence[int]
    start: int  # position of the first; the KV of all earlier positions is in `blocks`
    blocks: Sequence[int]  # position p lives in blocks[p // BLOCK_TOKENS]; may run past the chunk's end
    sampling: Sampling | None  # None while the prompt goes on, so no logits are needed


Plan = Sequence[Chunk]

# A chunk's new tokens (none in mid-prompt), or None if its logits were not finite.
Sampled = Sequence[int] | None


@dataclass(frozen=True, slots=True)
class Capacity:
    total_blocks: int
    context_tokens: int
    vocab_size: int
    step_tokens: int  # most tokens in one plan
    step_sequences: int  # most chunks in one plan
    kv_bytes_per_token: int
    weights_id: str  # differs when the weights do
    device: str


class Runner(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    def run(self, plan: Plan) -> Sequence[Sampled]:
        """Write each chunk's KV and sample where it asks; one result a chunk."""
