"""The slack of a reply under its TPOT budget, by which the engine paces prefills and admission forecasts them.

TPOT is a mean over the whole reply, so only the reply's end has a deadline. A reply that has run faster than its budget
has banked the difference. One that is sure to go on can also borrow from the steps that it has yet to take, and repay
as prefills are held back in those. It borrows half of what those steps could save, since more replies will join them.

A prefill may go beyond that slack by an overdraft. The replies that end before they have caught up are then late, so
admission grants one only as far as their classes have error budget for it.
"""

from typing import NamedTuple

LEAST_PREFILL_SHARE = 1 / 16  # of a step, however far behind the replies are


class Overdraft(NamedTuple):
    """How far one request's prefill may put replies behind their TPOT budgets."""

    usual_s: float = 0.0  # below zero, it must leave them that much slack
    last_chance_s: float = 0.0  # in the step that decides whether its own first token is in time


NO_OVERDRAFT = Overdraft()


def slack_s(gaps: int, elapsed_s: float, least_tokens: int, gap_s: float, decode_s: float) -> float:
    """The time that a reply can still lose, when it has had `elapsed_s` for this many gaps between tokens.

    `gap_s` is its budget for each, and `decode_s` the time of a step with no prefill.
    """
    sure_gaps = least_tokens - 1 - gaps
    return gaps * gap_s - elapsed_s + (sure_gaps * (gap_s - decode_s) / 2 if sure_gaps > 0 else 0.0)
