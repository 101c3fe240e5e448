"""Cuts a step's attention into tasks of about equal size."""

from typing import NamedTuple

import numpy as np

from kvgate.engine.kernels.cpu.memory import Records
from kvgate.engine.model.config import ModelConfig

# Softmax is taken over segments of the context that begin at fixed positions, and their parts are then merged.
# So a row's result is the same however the work is cut.
SEGMENT_TOKENS = 256
# Queries, counting each head of a group, that share one pass over the keys and values.
_SPAN_QUERIES = 48
# A span is shared out by segment if it is more than this fraction of one thread's work.
_LARGEST_SHARE = 1 / 6

PRIVATE = -1
_FIELDS = ("sequence", "row", "rows", "position", "out_row", "first_segment", "end_segment", "part")
_SPAN = np.dtype([(field, np.int64) for field in _FIELDS])


class Rows(NamedTuple):
    """Consecutive rows of one sequence that attend."""

    sequence: int
    row: int
    rows: int
    position: int  # of the first
    out_row: int


class Spans(NamedTuple):
    """A span is a few rows over a range of segments. With a KV head it makes a task.

    A span that covers its whole context keeps its parts `PRIVATE` and merges them itself. The pieces of one that was
    split write theirs from index `part` on, for a later phase to merge.
    """

    pieces: Records
    merges: Records
    private_parts: int  # for each thread, before the shared ones
    parts: int  # in all


def span_rows(config: ModelConfig) -> int:
    return max(1, _SPAN_QUERIES * config.kv_heads // config.heads)


def cut(chunks: list[Rows], config: ModelConfig, threads: int) -> Spans:
    most_rows = span_rows(config)
    spans = [
        (sequence, row + skip, min(most_rows, rows - skip), position + skip, out_row + skip)
        for sequence, row, rows, position, out_row in chunks
        for skip in range(0, rows, most_rows)
    ]
    work = [rows * (position + rows) for _, _, rows, position, _ in spans]
    segment_counts = [-(-(position + rows) // SEGMENT_TOKENS) for _, _, rows, position, _ in spans]
    largest_work = _LARGEST_SHARE * sum(work) * config.kv_heads / threads

    pieces: list[tuple[int, ...]] = []
    merges: list[tuple[int, ...]] = []
    private_parts = max(segment_counts, default=0)
    parts = threads * private_parts
    for span, span_work, segments in zip(spans, work, segment_counts, strict=True):
        if segments == 1 or span_work <= largest_work:
            pieces.append((*span, 0, segments, PRIVATE))
        else:
            pieces += [(*span, segment, segment + 1, parts) for segment in range(segments)]
            merges.append((*span, 0, segments, parts))
            parts += segments * config.kv_heads
    return Spans(np.array(pieces, _SPAN), np.array(merges, _SPAN), private_parts, parts)
