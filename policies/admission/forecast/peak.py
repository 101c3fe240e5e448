"""The most blocks that will be held at once. Sequences grow together, so it comes just as one of them ends."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate


class FuturePeak:
    def __init__(self, sequences: Iterable[tuple[float, float]], claimed_blocks: int, block_tokens: int) -> None:
        """Each sequence is its tokens to come and its tokens so far. `claimed_blocks` counts a shared prefix once."""
        self._block_tokens = block_tokens
        longest_first = sorted(sequences, reverse=True)
        held = [tokens + block_tokens - 1 for _, tokens in longest_first]
        unshared = min(1.0, (claimed_blocks + len(held)) * block_tokens / sum(held)) if held else 1.0
        self._steps = [steps for steps, _ in longest_first]
        self._held_by_first = [unshared * tokens for tokens in accumulate(held, initial=0)]
        at_ends = [self._held_by_first[alive] + alive * steps for alive, steps in enumerate(self._steps, 1)]
        self._at_ends = at_ends
        self._peak_without = max(at_ends, default=0.0)
        # With the reply of a newcomer that outlives sequence i, and so all after it.
        outlived = [tokens + steps for tokens, steps in zip(at_ends, self._steps, strict=True)]
        self._peak_from = [*accumulate(reversed(outlived), max, initial=0.0)][::-1]

    def with_more(self, prompt_tokens: int, reply_tokens: float, sequences: int) -> float:
        """`prompt_tokens` is what the newcomers start with in all."""
        outlasting = bisect_right(self._steps, -reply_tokens, key=lambda steps: -steps)
        at_own_end = self._held_by_first[outlasting] + (outlasting + sequences) * reply_tokens
        earlier = self._peak_from[outlasting]
        if sequences > 1:
            ends = zip(self._at_ends[outlasting:], self._steps[outlasting:], strict=True)
            earlier = max((tokens + sequences * steps for tokens, steps in ends), default=0.0)
        with_it = prompt_tokens + sequences * (self._block_tokens - 1) + max(at_own_end, earlier)
        return max(self._peak_without, with_it) / self._block_tokens
