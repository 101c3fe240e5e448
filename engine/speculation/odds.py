"""How likely a guess is to be right, and whether that pays for its time."""

from collections.abc import Sequence

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.openings import Openings

_FIRST_MEMORY_GUESSES, _MEMORY_GUESSES = 12, 32  # the first chance counts for less than what has been seen
_MARGIN = 1.25  # a guess must beat its cost by this much, since both the odds and the costs are estimates


class Odds:
    """The share of recent guesses that were right, of those whose predecessors were."""

    def __init__(self, chance: float) -> None:
        self.chance = chance
        self._memory = _FIRST_MEMORY_GUESSES

    def observe(self, right: bool) -> None:
        self.chance += (right - self.chance) / self._memory
        self._memory = min(self._memory + 1, _MEMORY_GUESSES)


def verdicts(guesses: Sequence[int], tokens: Sequence[int], position: int) -> list[bool]:
    """For guesses made at `position`: whether each was right, up to the first that was not or is still unknown."""
    rights = []
    for guess, token in zip(guesses, tokens[position : position + len(guesses)], strict=False):
        rights.append(guess == token)
        if guess != token:
            break
    return rights


class Bet:
    """A step's expected tokens and time, as guesses join it.

    A guess pays if it raises the step's tokens a second. Alone, a sequence bears the whole cost of reading the weights,
    so a long shot pays. In a large batch a guess costs nearly what a sure token does, and only a near certainty pays.
    """

    def __init__(self, openings: Openings, costs: StepCosts) -> None:
        decodes = openings.decodes
        self._costs = costs
        self.rows_left = openings.rows
        self.spare_s = openings.spare_s
        self._tokens = float(len(decodes))
        self._seconds = costs.of_step(costs.decoding(len(decodes), sum([each.chunk.start for each in decodes])))
        # In a mixture of experts, a row in a small step has more weights read.
        self._row_s = max(costs.fixed_s(len(decodes) + 1) - costs.fixed_s(len(decodes)), -costs.decode_s / 2)

    def guess_s(self, start: int) -> float:
        return self._costs.of_guesses(start, 1) + self._row_s

    def saving_s(self, tokens: float, seconds: float) -> float:
        """What each of the step's tokens would gain from spending `seconds` on `tokens` more; negative for a loss."""
        return self._seconds / self._tokens - (self._seconds + _MARGIN * seconds) / (self._tokens + tokens)

    def fits(self, rows: int, seconds: float) -> bool:
        return rows <= self.rows_left and seconds <= self.spare_s

    def add(self, rows: int, tokens: float, seconds: float) -> None:
        self.rows_left -= rows
        self.spare_s -= seconds
        self._tokens += tokens
        self._seconds += seconds
