"""Learning step costs from measured steps.

Two things change at different speeds. The machine's pace can halve in a second, when a neighbour wakes, and scales
every cost alike. The proportions between the costs move slowly and take many steps to tell apart. So one fast average
follows the pace, and a slow least-squares fit, on times with the pace divided out, follows the proportions.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kvgate.costs.misses import MissesByShape
from kvgate.costs.regression import SHORTEST_STEP_S, NormalEquations, Sample, fit_curve, terms_of
from kvgate.costs.step import StepCosts, StepWork

# All in seconds of stepping: an idle engine forgets nothing.
_PACE_HALF_LIFE_S = 0.6
_ERROR_HALF_LIFE_S = 5.0
_FIT_HALF_LIFE_S = 30.0
_REFIT_EVERY_S = 1.0
_CALIBRATION_WEIGHT_S = 2.0  # never forgotten, so that costs which the traffic does not exercise stay sane

_OUTLIER_RATIO = 3.0  # one frozen step must not teach that the machine is a hundred times slower


class CostFit:
    """`first_fit` decides where the costs bend. Later steps move the bends, and add none."""

    def __init__(
        self, calibration: Sequence[Sample], first_fit: Callable[[Sequence[Sample]], StepCosts] = fit_curve
    ) -> None:
        samples = [(work, max(seconds, SHORTEST_STEP_S)) for work, seconds in calibration]
        self._unpaced = first_fit(samples)
        self._prior = NormalEquations.of(samples, self._unpaced, _CALIBRATION_WEIGHT_S / len(samples))
        self._recent = NormalEquations(self._unpaced)
        self._pace = 1.0
        self._since_refit_s = 0.0
        self._top_p_share = 0.0
        misses = [(work, seconds / self._unpaced_s(work) - 1) for work, seconds in samples]
        self._error = sum(abs(miss) for _, miss in misses) / len(misses)
        self._misses = MissesByShape(misses)
        self._name_the_worst()

    @property
    def costs(self) -> StepCosts:
        return self._unpaced.at_pace(self._pace, self._error, self._top_p_share)

    def observe(self, work: StepWork, seconds: float) -> None:
        unpaced_s = self._unpaced_s(work)
        ratio = min(max(seconds / (unpaced_s * self._pace), 1 / _OUTLIER_RATIO), _OUTLIER_RATIO)
        seconds = ratio * unpaced_s * self._pace
        self._error += _weight(seconds, _ERROR_HALF_LIFE_S) * (abs(ratio - 1) - self._error)
        self._misses.add(work, ratio - 1)
        self._recent.add(terms_of(work, self._unpaced), ratio * unpaced_s, self._pace / unpaced_s)
        quickly = _weight(seconds, _PACE_HALF_LIFE_S)
        self._pace *= 1 + quickly * (ratio - 1)
        if work.decodes:
            self._top_p_share += quickly * (min(work.top_p_rows / work.decodes, 1) - self._top_p_share)
        self._since_refit_s += seconds
        if self._since_refit_s >= _REFIT_EVERY_S:
            self._refit()

    def _unpaced_s(self, work: StepWork) -> float:
        return max(self._unpaced.of_step(work), SHORTEST_STEP_S)

    def _refit(self) -> None:
        self._recent.scale(1 - _weight(self._since_refit_s, _FIT_HALF_LIFE_S))
        self._unpaced = self._recent.solve(self._unpaced, self._prior)
        self._since_refit_s = 0.0
        self._name_the_worst()

    def _name_the_worst(self) -> None:
        shape, error = self._misses.worst()
        self._unpaced = replace(self._unpaced, worst_shape=shape, worst_error=error)


def _weight(seconds: float, half_life_s: float) -> float:
    return 1 - float(0.5 ** (seconds / half_life_s))
