"""The economics of speculation: how often draft tokens are accepted, and whether that pays for their time."""

from collections.abc import Sequence

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.builder import DraftBudget

_PRIOR_WINDOW, _WINDOW = 12, 32  # in draft tokens; the prior is forgotten faster than observations are
_LEAST_COST_S = 1e-9  # a fit to noisy steps can make a row free
_MARGIN = 1.25  # a draft must beat its cost by this much, since both the rate and the costs are estimates


class AcceptanceRate:
    """A moving average of the share of draft tokens accepted, among those whose predecessors were accepted."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._window = _PRIOR_WINDOW

    def observe(self, accepted: bool) -> None:
        self.rate += (accepted - self.rate) / self._window
        self._window = min(self._window + 1, _WINDOW)


def acceptances(draft_tokens: Sequence[int], tokens: Sequence[int], position: int) -> list[bool]:
    """Whether each draft made at `position` matched, up to the first that did not or is still unknown."""
    accepted_each = []
    for draft, token in zip(draft_tokens, tokens[position : position + len(draft_tokens)], strict=False):
        accepted_each.append(draft == token)
        if draft != token:
            break
    return accepted_each


class DraftValue:
    """An estimate of a step's tokens and time, as draft tokens are added to it.

    A draft pays if it raises the step's tokens per second. A lone sequence bears the whole cost of reading the weights,
    so even an unlikely draft pays. In a large batch a draft costs nearly as much as a decode, and must be near certain.
    """

    def __init__(self, budget: DraftBudget, costs: StepCosts) -> None:
        slots = budget.slots
        self._costs = costs
        self.rows_left = budget.rows
        self.spare_s = budget.spare_s
        self._tokens = float(len(slots))
        self._seconds = costs.of_step(costs.decoding(len(slots), sum([each.chunk.start for each in slots])))
        # In a mixture of experts, a row in a small step has more weights read.
        self._row_s = max(costs.fixed_s(len(slots) + 1) - costs.fixed_s(len(slots)), -costs.decode_s / 2)

    def draft_token_s(self, start: int) -> float:
        return max(self._costs.of_draft_tokens(start, 1) + self._row_s, _LEAST_COST_S)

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
