"""The age of a replica's learned costs, which says when a request is risked to test them.

Costs are learned from the work that runs, so costs that refuse everything would never be corrected. Once no prompt has
been timed for `STALE_AFTER_S`, the next request that could start is a trial: it runs though the forecast says that it
will be late. Its own prefill makes the costs fresh again, so trials come one at a time and seconds apart, and a replica
that is kept busy has none. Only when the costs have fallen since the last start does another follow at once.

On an upstream they may fall from a peak that came after that start: replies that speed up say that a slow spell is
over, but leave the price of prompts as it was.
"""

from math import inf

from kvgate.costs.fit import STALE_AFTER_S
from kvgate.costs.step import StepCosts, StepWork
from kvgate.policies.admission.request import AdmissionRequest, RequestUsage

_TYPICAL_STEP = StepWork.of([(0, 16), (256, 1)])  # by which two sets of costs are compared
_CLEARLY_LOWER = 0.95


class CostAge:
    """When one replica's costs were last put to the test, and the lowest that they have been."""

    def __init__(self) -> None:
        self._started_s = -inf
        self._usage = RequestUsage()  # of the request that started last
        self._step_s = 0.0  # when it did, or the highest noted since
        self._shortest_step_s = inf
        self._started_at: tuple[StepCosts | None, float] = None, 0.0  # the costs then, and their typical step

    def note_start(self, request: AdmissionRequest, costs: StepCosts) -> None:
        assert request.started_s is not None
        if costs is not self._started_at[0]:
            self._started_at = costs, costs.of_step(_TYPICAL_STEP)
            self._shortest_step_s = min(self._shortest_step_s, self._started_at[1])
        self._started_s, self._usage, self._step_s = request.started_s, request.usage, self._started_at[1]

    def note_peak(self, costs: StepCosts) -> None:
        self._step_s = max(self._step_s, costs.of_step(_TYPICAL_STEP))

    def is_stale(self, now_s: float) -> bool:
        return now_s >= (self._usage.first_token_s or self._started_s) + STALE_AFTER_S

    def have_fallen(self, costs: StepCosts) -> bool:
        return costs.of_step(_TYPICAL_STEP) < _CLEARLY_LOWER * self._step_s

    def at_best_s(self, seconds: float, costs: StepCosts) -> float:
        """What takes this long at these costs, were the replica as fast as it has ever been."""
        return seconds * min(self._shortest_step_s / costs.of_step(_TYPICAL_STEP), 1.0)
