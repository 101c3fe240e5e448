"""The online fit of step costs to measured steps.

Two things change at different speeds. The machine's pace can halve in a second, when a neighbour wakes, and scales
every cost alike. The proportions between the costs move slowly and take many steps to tell apart. So a fast moving
average follows the pace, and a slow least-squares fit, on times with the pace divided out, follows the proportions.

One pace will do where prefills and decodes alternate faster than it moves, and the model fits both. On another server
neither holds. A few seconds of decodes that the model underprices would raise the pace, and the price of every prompt
with it, before the slow fit had seen any error to learn from. So there each of the two has a pace of its own.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from kvgate.costs.regression import SHORTEST_STEP_S, NormalEquations, TimedStep, fit_curve, fit_line, terms_of
from kvgate.costs.step import StepCosts, StepWork

STALE_AFTER_S = 3.0  # with no prompt timed, after which costs are no longer taken on trust

# All in seconds of stepping: an idle engine forgets nothing.
_PACE_HALF_LIFE_S = 0.6
_ERROR_HALF_LIFE_S = 5.0
_FIT_HALF_LIFE_S = 30.0
_REFIT_EVERY_S = 1.0
_CALIBRATION_WEIGHT_S = 2.0  # never forgotten, so that costs which the traffic does not exercise stay sane

_OUTLIER_RATIO = 3.0  # one frozen step must not teach that the machine is a hundred times slower

_STEADY_RATIO = 1.5  # what an error has beyond this is taken for a change of pace
TELLING_SHARE = 0.25  # of a sample's time: a smaller part is lost in the noise of the rest

_MEASURED_WEIGHT, _ANCHORING_ROUNDS = 3, 4

_MEMORY_STEPS = 32  # of one shape
_LONG_CONTEXT = 8  # times the chunk's own tokens


class CostFit:
    """An online estimator of step costs. `first_fit` decides where they bend, and later steps add no bends."""

    def __init__(
        self, calibration: Sequence[TimedStep], first_fit: Callable[[Sequence[TimedStep]], StepCosts] = fit_curve
    ) -> None:
        samples = [(work, max(seconds, SHORTEST_STEP_S)) for work, seconds in calibration]
        self._unpaced = first_fit(samples)
        self._prior = NormalEquations.of(samples, self._unpaced, _CALIBRATION_WEIGHT_S / len(samples))
        self._recent = NormalEquations(self._unpaced)
        self._pace = 1.0
        self._since_refit_s = 0.0
        self._top_p_share = 0.0
        residuals = [(work, seconds / self._unpaced_s(work) - 1) for work, seconds in samples]
        self._error = sum(abs(residual) for _, residual in residuals) / len(residuals)
        self._residuals = _ResidualsByShape(residuals)
        self._record_worst_shape()

    @property
    def costs(self) -> StepCosts:
        return self._unpaced.at_pace(self._pace, self._error, self._top_p_share)

    def observe(self, work: StepWork, seconds: float) -> None:
        unpaced_s = self._unpaced_s(work)
        ratio = min(max(seconds / (unpaced_s * self._pace), 1 / _OUTLIER_RATIO), _OUTLIER_RATIO)
        seconds = ratio * unpaced_s * self._pace
        quickly = _weight(seconds, _PACE_HALF_LIFE_S)
        if work.decodes:
            self._top_p_share += quickly * (min(work.top_p_rows / work.decodes, 1) - self._top_p_share)
        self._note_error(work, ratio, seconds)
        self._fit_proportions(work, unpaced_s, self._pace, ratio, seconds)
        self._pace *= 1 + quickly * (ratio - 1)

    def _note_error(self, work: StepWork, ratio: float, seconds: float) -> None:
        self._error += _weight(seconds, _ERROR_HALF_LIFE_S) * (abs(ratio - 1) - self._error)
        self._residuals.add(work, ratio - 1)

    def _fit_proportions(self, work: StepWork, unpaced_s: float, pace: float, ratio: float, seconds: float) -> None:
        """`ratio` is of its time to `unpaced_s * pace`."""
        self._recent.add(terms_of(work, self._unpaced), ratio * unpaced_s, pace / unpaced_s)
        self._since_refit_s += seconds
        if self._since_refit_s >= _REFIT_EVERY_S:
            self._refit()

    def _unpaced_s(self, work: StepWork) -> float:
        return max(self._unpaced.of_step(work), SHORTEST_STEP_S)

    def _refit(self) -> None:
        self._recent.scale(1 - _weight(self._since_refit_s, _FIT_HALF_LIFE_S))
        self._unpaced = self._recent.solve(self._unpaced, self._prior)
        self._since_refit_s = 0.0
        self._record_worst_shape()

    def _record_worst_shape(self) -> None:
        shape, error = self._residuals.worst()
        self._unpaced = replace(self._unpaced, worst_shape=shape, worst_error=error)


class TwoPaceFit(CostFit):
    """A linear fit in which prefill has a pace apart from the rest of a step, and a pace that has aged gives way."""

    def __init__(self, calibration: Sequence[TimedStep], now_s: float) -> None:
        super().__init__(calibration, fit_line)
        self._paces = [1.0, 1.0]  # of prefill, and of the rest
        self._timed_s = [now_s, now_s]

    @property
    def costs(self) -> StepCosts:
        return self._unpaced.at_paces(self._paces[0], self._paces[1], self._error)

    def stale_parts(self, now_s: float) -> list[bool]:
        """Of prefill, and of the rest. They age sooner than admission's trust, so that every trial finds them so."""
        return [now_s - timed_s > STALE_AFTER_S / 2 for timed_s in self._timed_s]

    def observe_stretch(self, work: StepWork, seconds: float, began_s: float, now_s: float) -> None:
        """Each pace takes a part of the error, by its share of the forecast."""
        costs, unpaced_s = self.costs, self._unpaced_s(work)
        forecast_s = max(costs.of_step(work), SHORTEST_STEP_S)
        prefill_s = costs.of_prompts(work)
        shares, ratio = (prefill_s / forecast_s, 1 - prefill_s / forecast_s), seconds / forecast_s
        if ratio < 1 / _STEADY_RATIO and min(self._paces) > _STEADY_RATIO:
            self._timed_s = [-inf, -inf]  # a slow spell is over, and both paces are of it
        stale = [part for part, is_stale in enumerate(self.stale_parts(began_s)) if is_stale and shares[part]]
        self._timed_s = [now_s if share >= TELLING_SHARE else s for share, s in zip(shares, self._timed_s, strict=True)]
        if ratio < 1 and (stale_share := sum([shares[part] for part in stale])) >= TELLING_SHARE:
            for part in stale:
                pace = self._paces[part]
                # A cache hit that the gateway did not expect looks like speed, so a new record is believed by degrees.
                # A part that the stretch says little of may only come back from a slow spell, and set no record.
                least = min(pace / _OUTLIER_RATIO if shares[part] >= TELLING_SHARE else pace, 1.0)
                self._paces[part] = max(pace * (1 + (ratio - 1) / stale_share), least)
            self._error *= ratio  # it was made at the old pace
            return
        ratio = min(max(ratio, 1 / _OUTLIER_RATIO), _OUTLIER_RATIO)
        seconds = ratio * forecast_s
        self._note_error(work, ratio, seconds)
        change = _weight(max(seconds, forecast_s), _PACE_HALF_LIFE_S) * (ratio - 1)
        for part, share in enumerate(shares):
            self._paces[part] *= 1 + change * share / (shares[0] ** 2 + shares[1] ** 2)
        # Only what the paces leave, and little of it, or the proportions would keep the mark of a slow spell.
        left = min(max(ratio / (1 + change), 1 / _STEADY_RATIO), _STEADY_RATIO)
        self._fit_proportions(work, unpaced_s, forecast_s * (1 + change) / unpaced_s, left, seconds)


def anchored(measured: Sequence[TimedStep], anchors: Sequence[StepWork], costs: StepCosts) -> list[TimedStep]:
    """A calibration from too few measurements to settle every cost.

    The anchors are timed by `costs`, and then by each fit in turn. So they settle only what was not measured.
    """
    costs = costs.at_pace(sum([s for _, s in measured]) / sum([costs.of_step(work) for work, _ in measured]), 0.0)
    for _ in range(_ANCHORING_ROUNDS):
        costs = fit_line([*measured] * _MEASURED_WEIGHT + [(work, costs.of_step(work)) for work in anchors])
    return [*measured, *((work, costs.of_step(work)) for work in anchors)]


def _weight(seconds: float, half_life_s: float) -> float:
    return 1 - float(0.5 ** (seconds / half_life_s))


class StepShape(NamedTuple):
    """A bucket of similar steps, by kind and number of rows."""

    kind: str
    least_rows: int  # a power of 4

    @classmethod
    def of(cls, work: StepWork) -> "StepShape":
        if tokens := work.prefill_tokens:
            kind = "a chunk on a long context" if work.chunk_context > _LONG_CONTEXT * tokens else "a chunk"
        else:
            kind = "guesses" if work.guess_pairs else "decodes"
        return cls(kind, 1 << (max(int(work.rows), 1).bit_length() - 1 & ~1))

    def __str__(self) -> str:
        return f"{self.kind}, {self.least_rows} to {4 * self.least_rows - 1} rows"


class _ResidualsByShape:
    """The mean relative error of forecasts for each shape of step.

    A mean over all steps would hide a rare shape that is far off. Errors keep their sign, so that noise cancels.
    """

    def __init__(self, residuals: Iterable[tuple[StepWork, float]]) -> None:
        self._by_shape: dict[StepShape, tuple[int, float]] = {}  # steps, and their mean
        for work, residual in residuals:
            self.add(work, residual)

    def add(self, work: StepWork, residual: float) -> None:
        steps, mean = self._by_shape.get(shape := StepShape.of(work), (0, 0.0))
        steps = min(steps + 1, _MEMORY_STEPS)
        self._by_shape[shape] = steps, mean + (residual - mean) / steps

    def worst(self) -> tuple[str, float]:
        shape, (_, mean) = max(self._by_shape.items(), key=lambda item: abs(item[1][1]))
        return str(shape), mean
