"""Step time as a linear function of the work in the step."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple


class StepWork(NamedTuple):
    """How much of each kind of work a step holds, in the order of the fields of `StepCosts`."""

    steps: int
    prefill_tokens: int
    prefill_pairs: int
    decodes: int
    decode_context: int

    @classmethod
    def of(cls, chunks: Iterable[tuple[int, int]], guesses: Iterable[tuple[int, int]] = ()) -> "StepWork":
        """From the first position and the length of each chunk, and of each run of guesses."""
        tokens = pairs = decodes = context = 0
        for start, count in guesses:
            decodes += count
            pairs += _pairs(start, count)
        for start, count in chunks:
            if count == 1:
                decodes += 1
                context += start
            else:
                tokens += count
                pairs += _pairs(start, count)
        return cls(1, tokens, pairs, decodes, context)


@dataclass(frozen=True, slots=True)
class StepCosts:
    """Seconds for each unit of work."""

    step_s: float  # any step: reading the weights once
    prefill_token_s: float
    prefill_pair_s: float  # a prompt token attending to one earlier token
    decode_s: float  # a decoding sequence
    decode_context_s: float  # a token in the context of a decoding sequence
    error: float = 0.0  # recent mean of |measured - predicted| / predicted

    def of_prefill(self, start: int, count: int) -> float:
        return count * self.prefill_token_s + _pairs(start, count) * self.prefill_pair_s

    def of_decodes(self, sequences: float, context_tokens: float) -> float:
        return sequences * self.decode_s + context_tokens * self.decode_context_s

    def of_guesses(self, start: int, count: int) -> float:
        """A guess needs logits, as a decode does, but shares its sequence's read of the KV, as a prompt token does."""
        return count * self.decode_s + _pairs(start, count) * self.prefill_pair_s

    def of_step(self, work: StepWork) -> float:
        prefill_s = work.prefill_tokens * self.prefill_token_s + work.prefill_pairs * self.prefill_pair_s
        return self.step_s + prefill_s + self.of_decodes(work.decodes, work.decode_context)

    def prefill_within(self, seconds: float, start: int, count: int) -> int:
        """How many of `count` prompt tokens from `start` fit in the time."""
        if self.of_prefill(start, count) <= seconds:
            return count
        if seconds <= 0:
            return 0
        linear = self.prefill_token_s + self.prefill_pair_s * (start - 0.5)
        return int(2 * seconds / (linear + sqrt(linear**2 + 2 * self.prefill_pair_s * seconds)))


def _pairs(start: int, count: int) -> int:
    return count * start + count * (count - 1) // 2
