"""Runs the scheduler's plans: a plan becomes a batch, the batch logits, and the logits tokens."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Batch, Decoder
from kvgate.engine.model.devices import STEP_LIMITS, StepLimits
from kvgate.engine.sampler import NOT_FINITE, sample, warm_up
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
        if device != "cpu":
            warm_up(config.vocab_size, limits.sequences, torch.device(device))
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
        return by_chunk(plan, draw(plan, batch, logits, may_wait=logits.is_cpu).tolist())


def draw(plan: Plan, batch: Batch, logits: Tensor, *, may_wait: bool) -> Tensor:
    samplings = [chunk.sampling for chunk in plan if chunk.sampling for _ in range(1 + len(chunk.guesses))]
    return sample(logits, samplings, (batch.positions[batch.logit_rows] + 1).tolist(), may_wait=may_wait)


def by_chunk(plan: Plan, tokens: list[int]) -> list[Sampled]:
    results: list[Sampled] = []
    end = 0
    for chunk in plan:
        start, end = end, end + (1 + len(chunk.guesses) if chunk.sampling else 0)
        drawn = tokens[start:end]
        results.append(drawn[: drawn.index(NOT_FINITE)] or None if NOT_FINITE in drawn else drawn)
    return results


def build_batch(plan: Plan) -> Batch:
    """Lay the chunks end to end, in the plan's order."""
    tokens: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    chunk_rows = [len(chunk.tokens) + len(chunk.guesses) for chunk in plan]
    context_lengths = [chunk.start + rows for chunk, rows in zip(plan, chunk_rows, strict=True)]
    block_tables = np.zeros((len(plan), blocks_for(max(context_lengths))), np.int32)
    for chunk, length, table in zip(plan, context_lengths, block_tables, strict=True):
        tokens += chunk.tokens
        if chunk.sampling:
            logit_rows += range(len(tokens) - 1, len(tokens) + len(chunk.guesses))
        tokens += chunk.guesses
        positions += range(chunk.start, length)
        used_blocks = blocks_for(length)
        table[:used_blocks] = chunk.blocks[:used_blocks]

    row_positions = np.array(positions, np.int32)
    row_blocks = block_tables[np.arange(len(plan)).repeat(chunk_rows), row_positions // BLOCK_TOKENS]
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=row_positions,
        slots=row_blocks * BLOCK_TOKENS + row_positions % BLOCK_TOKENS,
        starts=np.array([0, *accumulate(chunk_rows)], np.int32),
        context_lengths=np.array(context_lengths, np.int32),
        block_tables=block_tables,
        logit_rows=np.array(logit_rows, np.int32),
    )
