"""Learning step costs from measured steps.

Two things change at different speeds. The machine's pace can halve in a second, when a neighbour wakes, and scales
every cost alike. The proportions between the costs move slowly and take many steps to tell apart. So one fast average
follows the pace, and a slow least-squares fit, on times with the pace divided out, follows the proportions.
"""

from collections.abc import Sequence
from operator import mul

from kvgate.costs.step import StepCosts, StepWork

# All in seconds of stepping: an idle engine forgets nothing.
_PACE_HALF_LIFE_S = 0.6
_ERROR_HALF_LIFE_S = 5.0
_FIT_HALF_LIFE_S = 30.0
_REFIT_EVERY_S = 1.0
_CALIBRATION_WEIGHT_S = 2.0  # never forgotten, so that costs which the traffic does not exercise stay sane

_OUTLIER_RATIO = 3.0  # one frozen step must not teach that the machine is a hundred times slower
_SHORTEST_STEP_S = 1e-7
_LEAST_COST_S = 1e-15  # nothing is free, so a forecast may divide by any cost
_KINDS = range(len(StepWork._fields))


class CostFit:
    def __init__(self, calibration: Sequence[tuple[StepWork, float]]) -> None:
        self._prior = _NormalEquations()
        self._recent = _NormalEquations()
        for work, seconds in calibration:
            seconds = max(seconds, _SHORTEST_STEP_S)
            self._prior.add(work, seconds, _CALIBRATION_WEIGHT_S / len(calibration) / seconds**2)
        self._unit_costs = self._prior.solve([0.0 for _ in _KINDS], sweeps=500)
        self._pace = 1.0
        self._since_refit_s = 0.0
        misses = [abs(seconds / self._unpaced(work) - 1) for work, seconds in calibration]
        self._error = sum(misses) / len(misses)

    @property
    def costs(self) -> StepCosts:
        return StepCosts(*[self._pace * cost for cost in self._unit_costs] + [self._error])

    def observe(self, work: StepWork, seconds: float) -> None:
        unpaced_s = self._unpaced(work)
        ratio = min(max(seconds / (unpaced_s * self._pace), 1 / _OUTLIER_RATIO), _OUTLIER_RATIO)
        seconds = ratio * unpaced_s * self._pace
        self._error += _weight(seconds, _ERROR_HALF_LIFE_S) * (abs(ratio - 1) - self._error)
        self._recent.add(work, ratio * unpaced_s, self._pace / unpaced_s)
        self._pace *= 1 + _weight(seconds, _PACE_HALF_LIFE_S) * (ratio - 1)
        self._since_refit_s += seconds
        if self._since_refit_s >= _REFIT_EVERY_S:
            self._refit()

    def _unpaced(self, work: StepWork) -> float:
        return max(sum(map(mul, work, self._unit_costs)), _SHORTEST_STEP_S)

    def _refit(self) -> None:
        self._recent.scale(1 - _weight(self._since_refit_s, _FIT_HALF_LIFE_S))
        self._unit_costs = self._recent.plus(self._prior).solve(self._unit_costs, sweeps=20)
        self._since_refit_s = 0.0


def _weight(seconds: float, half_life_s: float) -> float:
    return 1 - float(0.5 ** (seconds / half_life_s))


class _NormalEquations:
    """Weighted least squares. Each row is a row of X'WX, then its element of X'Wy."""

    def __init__(self, rows: list[list[float]] | None = None) -> None:
        self._rows = rows or [[0.0] * (len(_KINDS) + 1) for _ in _KINDS]

    def add(self, work: StepWork, seconds: float, weight: float) -> None:
        sample = (*work, seconds)
        for kind, amount in enumerate(work):
            if amount:
                factor = weight * amount
                self._rows[kind] = [old + factor * new for old, new in zip(self._rows[kind], sample, strict=True)]

    def scale(self, factor: float) -> None:
        self._rows = [[factor * value for value in row] for row in self._rows]

    def plus(self, other: "_NormalEquations") -> "_NormalEquations":
        pairs = zip(self._rows, other._rows, strict=True)
        return _NormalEquations([[a + b for a, b in zip(mine, theirs, strict=True)] for mine, theirs in pairs])

    def solve(self, guess: Sequence[float], sweeps: int) -> list[float]:
        """Coordinate descent, since no cost may be negative and the last answer is a good start."""
        costs = list(guess)
        for _ in range(sweeps):
            for kind, row in enumerate(self._rows):
                if row[kind]:
                    costs[kind] += (row[-1] - sum(map(mul, row, costs))) / row[kind]
                costs[kind] = max(costs[kind], _LEAST_COST_S)
        return costs
