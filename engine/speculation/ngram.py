"""N-gram speculation, or prompt lookup: propose what followed the last few tokens where they occurred before."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from kvgate.engine.scheduling.builder import MAX_DRAFT_TOKENS, DraftSlot
from kvgate.engine.scheduling.sequence import SequenceState
from kvgate.engine.speculation.acceptance import AcceptanceRate, DraftValue, acceptances

# The lengths of match that are told apart, and the acceptance rate that each starts with.
_PRIOR_RATES = {1: 0.15, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.75, 10: 0.85, 16: 0.9}
_LENGTHS = tuple(_PRIOR_RATES)


@dataclass(slots=True)
class _Match:
    text: str = ""  # a character for each token, so that the search runs in C and needs no index
    length: int = 0
    draft_tokens: Sequence[int] = ()  # of what follows `text`


class NgramProposer:
    """A proposer with an acceptance rate for each length of match. It learns from every match, proposed or not."""

    def __init__(self) -> None:
        self._acceptance = [AcceptanceRate(rate) for rate in _PRIOR_RATES.values()]
        self._matches: WeakKeyDictionary[SequenceState, _Match] = WeakKeyDictionary()

    def propose(self, slots: Sequence[DraftSlot], value: DraftValue, least_rate: float) -> None:
        offers = []
        for slot in slots:
            match = self._match(slot.sequence)
            if not match.length or self._acceptance_after(match.length).rate < least_rate:
                continue
            rate, cost_s = 1.0, value.draft_token_s(slot.chunk.start)
            for count in range(1, slot.max_tokens + 1):
                rate *= self._acceptance_after(match.length + count - 1).rate
                offers.append((rate, cost_s, slot.chunk, match.draft_tokens[:count]))
        # The sort is stable and rates fall, so a sequence's draft tokens are offered in order.
        for rate, cost_s, chunk, draft_tokens in sorted(offers, key=lambda offer: -offer[0] / offer[1]):
            if value.saving_s(rate, cost_s) <= 0 or not value.fits(1, cost_s):
                return
            value.add(1, rate, cost_s)
            chunk.draft_tokens = draft_tokens

    def _match(self, sequence: SequenceState) -> _Match:
        tokens, last = sequence.tokens, self._matches.get(sequence) or _Match()
        for length, accepted in enumerate(acceptances(last.draft_tokens, tokens, len(last.text)), last.length):
            self._acceptance_after(length).observe(accepted)

        match = self._matches[sequence] = _Match(last.text + "".join(map(chr, tokens[len(last.text) :])))
        end = len(tokens) - 1
        for length in _LENGTHS:
            if (start := match.text.rfind(match.text[-length:], 0, end)) < 0:
                break
            match.length, end = length, start + length
        if match.length:  # a match near the end is a loop, which goes round again
            match.draft_tokens = list(islice(cycle(tokens[end : end + MAX_DRAFT_TOKENS]), MAX_DRAFT_TOKENS))
        return match

    def _acceptance_after(self, length: int) -> AcceptanceRate:
        return self._acceptance[bisect_right(_LENGTHS, length) - 1]
