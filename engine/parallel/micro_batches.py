"""Cuts a step into batches that follow each other through the pipeline, so that its stages work at the same time."""

from itertools import pairwise
from math import sqrt

import numpy as np

from kvgate.engine.model.decoder import Batch

# Each batch reads all of a stage's weights, which takes about as long as this many more rows would.
ROWS_PER_READ = {"cpu": 4, "cuda": 64}


def micro_batches(batch: Batch, stages: int, rows_per_read: int) -> list[tuple[slice, Batch]]:
    """Each with its rows. A cut may fall inside a chunk, since every stage runs them in order.

    n batches take (n + stages - 1) * (rows_per_read + rows / n), which is least at the count below.
    """
    rows = len(batch.tokens)
    count = min(rows, round(sqrt((stages - 1) * rows / rows_per_read)))
    if count <= 1:
        return [(slice(0, rows), batch)]
    cuts = [rows * index // count for index in range(count + 1)]
    return [(slice(start, end), _between(batch, start, end)) for start, end in pairwise(cuts)]


def _between(batch: Batch, start: int, end: int) -> Batch:
    first, after = int(np.searchsorted(batch.starts, start, "right")) - 1, int(np.searchsorted(batch.starts, end))
    starts, logit_rows = batch.starts[first : after + 1].clip(start, end), batch.logit_rows
    return Batch(
        tokens=batch.tokens[start:end],
        positions=batch.positions[start:end],
        slots=batch.slots[start:end],
        starts=starts - start,
        context_lengths=batch.positions[starts[1:] - 1] + 1,
        block_tables=batch.block_tables[first:after],
        logit_rows=logit_rows[(start <= logit_rows) & (logit_rows < end)] - start,
        adapter_slots=None if batch.adapter_slots is None else batch.adapter_slots[first:after],
    )
