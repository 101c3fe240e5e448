"""Guesses by n-gram: where the last few tokens occurred before, in the prompt or the reply, what followed them."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from kvgate.engine.scheduling.openings import MAX_GUESSES, Opening
from kvgate.engine.scheduling.sequence import SequenceState
from kvgate.engine.speculation.odds import Bet, Odds, verdicts

# The lengths of match that are told apart, and the chance that each goes on, until replies have shown better.
_FIRST_CHANCES = {1: 0.15, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.75, 10: 0.85, 16: 0.9}
_LENGTHS = tuple(_FIRST_CHANCES)


@dataclass(slots=True)
class _Match:
    text: str = ""  # a character for each token, so that the search runs in C and needs no index
    length: int = 0
    guesses: Sequence[int] = ()  # of what follows `text`


class Lookup:
    """It learns from every match, used or not: the reply soon shows whether the guess would have been right."""

    def __init__(self) -> None:
        self._odds = [Odds(chance) for chance in _FIRST_CHANCES.values()]
        self._matches: WeakKeyDictionary[SequenceState, _Match] = WeakKeyDictionary()

    def guess(self, openings: Sequence[Opening], bet: Bet, least_chance: float) -> None:
        offers = []
        for opening in openings:
            match = self._match(opening.sequence)
            if not match.length or self._odds_after(match.length).chance < least_chance:
                continue
            chance, cost_s = 1.0, bet.guess_s(opening.chunk.start)
            for count in range(1, opening.most + 1):
                chance *= self._odds_after(match.length + count - 1).chance
                offers.append((chance, cost_s, opening.chunk, match.guesses[:count]))
        # The sort is stable and chances fall, so a sequence's guesses are offered in order.
        for chance, cost_s, chunk, guesses in sorted(offers, key=lambda offer: -offer[0] / offer[1]):
            if bet.saving_s(chance, cost_s) <= 0 or not bet.fits(1, cost_s):
                return
            bet.add(1, chance, cost_s)
            chunk.guesses = guesses

    def _match(self, sequence: SequenceState) -> _Match:
        tokens, last = sequence.tokens, self._matches.get(sequence) or _Match()
        for length, right in enumerate(verdicts(last.guesses, tokens, len(last.text)), last.length):
            self._odds_after(length).observe(right)

        match = self._matches[sequence] = _Match(last.text + "".join(map(chr, tokens[len(last.text) :])))
        end = len(tokens) - 1
        for length in _LENGTHS:
            if (start := match.text.rfind(match.text[-length:], 0, end)) < 0:
                break
            match.length, end = length, start + length
        if match.length:  # a match near the end is a loop, which goes round again
            match.guesses = list(islice(cycle(tokens[end : end + MAX_GUESSES]), MAX_GUESSES))
        return match

    def _odds_after(self, length: int) -> Odds:
        return self._odds[bisect_right(_LENGTHS, length) - 1]
