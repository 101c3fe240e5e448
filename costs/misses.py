"""How far forecasts are off for each shape of step. A mean over all steps would hide a rare shape that is far off."""

from collections.abc import Iterable
from typing import NamedTuple

from kvgate.costs.step import StepWork

_MEMORY_STEPS = 32  # of one shape
_LONG_CONTEXT = 8  # times the chunk's own tokens


class StepShape(NamedTuple):
    kind: str
    least_rows: int  # a power of 4

    @classmethod
    def of(cls, work: StepWork) -> "StepShape":
        if tokens := work.prefill_tokens:
            kind = "a chunk on a long context" if work.chunk_context > _LONG_CONTEXT * tokens else "a chunk"
        else:
            kind = "guesses" if work.guess_pairs else "decodes"
        return cls(kind, 1 << (max(int(work.rows), 1).bit_length() - 1 & ~1))

    def __str__(self) -> str:
        return f"{self.kind}, {self.least_rows} to {4 * self.least_rows - 1} rows"


class MissesByShape:
    """A miss keeps its sign, so that noise cancels and a bias stays."""

    def __init__(self, misses: Iterable[tuple[StepWork, float]]) -> None:
        self._by_shape: dict[StepShape, tuple[int, float]] = {}  # steps, and their mean
        for work, miss in misses:
            self.add(work, miss)

    def add(self, work: StepWork, miss: float) -> None:
        steps, mean = self._by_shape.get(shape := StepShape.of(work), (0, 0.0))
        steps = min(steps + 1, _MEMORY_STEPS)
        self._by_shape[shape] = steps, mean + (miss - mean) / steps

    def worst(self) -> tuple[str, float]:
        shape, (_, mean) = max(self._by_shape.items(), key=lambda item: abs(item[1][1]))
        return str(shape), mean
