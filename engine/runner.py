"""Runs the scheduler's plans: a plan becomes a batch, the batch logits, and the logits tokens."""

from itertools import accumulate

import numpy as np

from kvgate.engine.model.decoder import Batch
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Plan, blocks_for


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
