"""Runs the scheduler's plans: a plan becomes a batch, the batch logits, and the logits tokens."""

from itertools import accumulate

import numpy as np

from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Batch, Decoder
from kvgate.engine.model.devices import STEP_LIMITS, StepLimits
from kvgate.engine.sampler import sample
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, Plan, Sampled, blocks_for


class DecoderRunner:
    """A `Runner` over any decoder. It allocates the decoder's pool."""

    def __init__(
        self,
        config: ModelConfig,
        decoder: Decoder,
        total_blocks: int,
        limits: StepLimits = STEP_LIMITS["cpu"],
        *,
        weights_id: str = "",
        device: str = "cpu",
    ) -> None:
        decoder.allocate(total_blocks)
        self._decoder = decoder
        self.capacity = Capacity(
            total_blocks=total_blocks,
            context_tokens=config.context_tokens,
            vocab_size=config.vocab_size,
            step_tokens=limits.tokens,
            step_sequences=limits.sequences,
            kv_bytes_per_token=decoder.kv_bytes_per_token,
            weights_id=weights_id,
            device=device,
        )

    def run(self, plan: Plan) -> list[Sampled]:
        batch = build_batch(plan)
        logits = self._decoder.forward(batch)
        samplings = [chunk.sampling for chunk in plan if chunk.sampling]
        tokens = sample(logits, samplings, (batch.positions[batch.logit_rows] + 1).tolist()) if samplings else []
        results = (None if token is None else (token,) for token in tokens)
        return [next(results) if chunk.sampling else () for chunk in plan]


def build_batch(plan: Plan) -> Batch:
    """Lay the chunks end to end, in the plan's order."""
    tokens: list[int] = []
    positions: list[int] = []
    context_lengths = [chunk.start + len(chunk.tokens) for chunk in plan]
    block_tables = np.zeros((len(plan), blocks_for(max(context_lengths))), np.int32)
    for chunk, length, table in zip(plan, context_lengths, block_tables, strict=True):
        tokens += chunk.tokens
        positions += range(chunk.start, length)
        used_blocks = blocks_for(length)
        table[:used_blocks] = chunk.blocks[:used_blocks]

    chunk_rows = [len(chunk.tokens) for chunk in plan]
    ends = list(accumulate(chunk_rows))
    row_positions = np.array(positions, np.int32)
    row_blocks = block_tables[np.arange(len(plan)).repeat(chunk_rows), row_positions // BLOCK_TOKENS]
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=row_positions,
        slots=row_blocks * BLOCK_TOKENS + row_positions % BLOCK_TOKENS,
        starts=np.array([0, *ends], np.int32),
        context_lengths=np.array(context_lengths, np.int32),
        block_tables=block_tables,
        logit_rows=np.array([end - 1 for chunk, end in zip(plan, ends, strict=True) if chunk.sampling], np.int32),
    )
