"""Feedback from attainment: how much risk admission may take with one class on one backend.

A p95 allows 5% of requests to miss, and a refusal is a miss too. No fixed safety margin is right at every load: below
capacity it refuses requests that would have been in time, and leaves that allowance unspent. So each class has two
integrators, which its outcomes move.

The balance is the error budget, counted in requests. Each request earns `_AIM` of one, and each miss costs one. The
more is saved, the further prefills may put the class's replies behind their TPOT, so that fewer requests are refused.
Under overload the refusals use the savings up within seconds, and that is what makes admission strict. Only replies
that miss their TPOT take the balance below zero, where it also tightens the target that they are paced to.

The margin multiplies the class's TTFT forecast. Each admitted request that misses its first token raises it. Each close
call that is in time lowers it, so it also corrects a forecast that is too gloomy. It ages back to 1, since a class that
is being refused gives no evidence.

Refusals have a p95 of their own: they are to come at once. A waiter that turns out late is therefore served, but under
overload that takes the place of one which would have been in time. So a few refusals may come late.
"""

from math import exp, inf, log

_AIM = 0.03
_MOST_SAVED = 20.0  # misses, and likewise owed
_MOST_TIGHTENING = 0.1  # of the TPOT target

CLOSE_CALL = 0.5  # of the time that a request has for its first token
_MARGIN_STEP = 0.1  # for one miss
_MARGIN_RANGE = log(2)  # either way
_MARGIN_HALF_LIFE_S = 300.0

_LATE_REFUSALS = 0.04  # for each that comes at once
_MOST_LATE_REFUSALS_SAVED = 5.0


class ErrorBudget:
    """The misses that one class can still afford."""

    def __init__(self) -> None:
        self._balance = 0.0  # from -1 to 1, of the most that can be saved

    @property
    def saved(self) -> float:
        """From 0 when it is spent, to 1 when no more can be saved."""
        return max(self._balance, 0.0)

    @property
    def tpot_share(self) -> float:
        """Of the usual TPOT target."""
        return 1 + _MOST_TIGHTENING * min(self._balance, 0.0)

    def risk(self, *, for_lower_priority: bool) -> float:
        """The part of the greatest risk that may be run with its replies. Lower priorities get only what is saved."""
        return _risk(self._balance) - (_risk(0.0) if for_lower_priority else 0.0)

    def observe_hit(self) -> None:
        self._balance = min(self._balance + _AIM / _MOST_SAVED, 1.0)

    def observe_miss(self, *, was_slow: bool = False) -> None:
        """`was_slow` says that its reply missed the TPOT that it was paced to."""
        self._balance = max(self._balance + (_AIM - 1) / _MOST_SAVED, -1.0 if was_slow else min(self._balance, 0.0))


class TtftMargin:
    """The factor that one class's TTFT forecasts have turned out to need."""

    def __init__(self) -> None:
        self._log_margin, self._as_of_s = 0.0, -inf

    def at(self, now_s: float) -> float:
        return exp(self._log_margin_at(now_s))

    def observe(self, forecast_share: float, now_s: float, *, was_late: bool) -> None:
        """Learns from an admitted request, whose TTFT was forecast to take this share of its budget.

        One that was known to be late tests nothing, and nor does one with time to spare.
        """
        cautious_share = self.at(now_s) * forecast_share
        if min(forecast_share, cautious_share) <= 1 and (was_late or cautious_share > CLOSE_CALL):
            moved = self._log_margin_at(now_s) + _MARGIN_STEP * (was_late - _AIM / 2)
            self._log_margin, self._as_of_s = min(max(moved, -_MARGIN_RANGE), _MARGIN_RANGE), now_s

    def _log_margin_at(self, now_s: float) -> float:
        return self._log_margin * float(0.5 ** (max(now_s - self._as_of_s, 0.0) / _MARGIN_HALF_LIFE_S))


class LateRefusals:
    """The waiters of one class that can be refused, with its refusals still coming at once at p95."""

    def __init__(self) -> None:
        self._saved = 0.0

    @property
    def are_allowed(self) -> bool:
        return self._saved >= 1

    def observe(self, *, was_late: bool) -> None:
        self._saved = min(max(self._saved + (-1 if was_late else _LATE_REFUSALS), -1), _MOST_LATE_REFUSALS_SAVED)


def _risk(balance: float) -> float:
    """It rises steeply, so that a class with savings is hardly paced and one with none nearly always is."""
    return ((1 + balance) / 2) ** 4
