"""A check of a probe's costs against the first real traffic.

The online fit moves by degrees, and shares a stretch's error between prompts and replies by what it expects of each.
So a cost that starts far too low takes none of the blame, and stays there. This check times the two apart: replies
while no prompt is in flight, and prompts while one is. Each is checked only until traffic has borne its cost out.

The price of prompts is never raised above the probe's. A late first token may be a held-back tool call or a grammar's
compilation, and to charge that by the token would refuse long prompts that the server could serve.
"""

from collections import deque
from dataclasses import replace
from operator import add

from kvgate.costs.fit import TELLING_SHARE
from kvgate.costs.regression import TimedStep
from kvgate.costs.step import StepCosts, StepWork

_FAR_OFF = 3.0  # as a ratio of times
_IN_A_ROW = 3  # samples, since one may hold a stall
_LEAST_STEPS, _LEAST_PROMPT_TOKENS = 8, 128  # in a sample
_LEAST_S = 0.05  # less may be the time that it takes to send a request, or to read a token
_MOST_REQUESTS = 200  # traffic that never tells must not pay for the check for ever
_NOTHING = StepWork(0, 0, 0, 0, 0), 0.0


class ProbeCheck:
    """The latest samples of replies and of prompts, and the corrections that they call for."""

    def __init__(self, probed: StepCosts) -> None:
        self.requests = 0  # that have had a first token
        self._probed = probed
        self._replies: deque[TimedStep] = deque(maxlen=_IN_A_ROW)
        self._prompts: deque[TimedStep] = deque(maxlen=_IN_A_ROW)
        self._unfinished: dict[bool, TimedStep] = {}  # by whether a prompt was in flight
        self._doubts_replies = self._doubts_prompts = True
        self._has_lowered_prompts = False

    @property
    def is_over(self) -> bool:
        return self.requests > _MOST_REQUESTS or not (self._doubts_replies or self._doubts_prompts)

    def add(self, work: StepWork, seconds: float, *, had_prompt: bool) -> None:
        before, before_s = self._unfinished.get(had_prompt, _NOTHING)
        self._unfinished[had_prompt] = StepWork(*map(add, before, work)), before_s + seconds

    def disregard(self) -> None:
        self._unfinished.clear()

    def corrected(self, costs: StepCosts) -> StepCosts | None:
        """None unless they are far off. Call it when a first token has just come or none is awaited."""
        work, seconds = self._unfinished.get(False, _NOTHING)
        if self._doubts_replies and work.steps >= _LEAST_STEPS and seconds >= _LEAST_S:
            self._replies.append(self._unfinished.pop(False))
            if better := self._by_replies(costs):
                self._replies.clear()
                return better
        work, seconds = self._unfinished.pop(True, _NOTHING)
        if self._doubts_prompts and work.steps and work.prefill_tokens >= _LEAST_PROMPT_TOKENS:
            self._prompts.append((work, seconds))
            if pace := self._pace_of_prompts(costs):
                self._prompts.clear()
                return costs.at_paces(pace, 1.0, costs.error)
        return None

    def _by_replies(self, costs: StepCosts) -> StepCosts | None:
        if len(self._replies) < _IN_A_ROW:
            return None
        ratios = [seconds / costs.of_step(work) for work, seconds in self._replies]
        if min(ratios) > _FAR_OFF:  # how the missing time divides is unknown, and most of a decode is fixed
            missing_s = min([(seconds - costs.of_step(work)) / work.steps for work, seconds in self._replies])
            return replace(costs, step_s=costs.step_s + missing_s)
        if max(ratios) < 1 / _FAR_OFF:
            return costs.at_paces(1.0, max(ratios), costs.error)
        self._doubts_replies = min(ratios) < 1 / _FAR_OFF or max(ratios) > _FAR_OFF
        return None

    def _pace_of_prompts(self, costs: StepCosts) -> float | None:
        paces = [_pace_shown(costs, work, seconds) for work, seconds in self._prompts]
        if self._has_lowered_prompts and (paces[-1] or 0) > _FAR_OFF:
            # The quick ones were hits in a cache that is older than this gateway, so one slow prompt is enough.
            self._doubts_prompts, (work, _) = False, self._prompts[-1]
            return min(paces[-1] or 0, self._probed.of_prompts(work) / costs.of_prompts(work))
        if len(shown := [pace for pace in paces if pace]) < _IN_A_ROW:
            return None
        if max(shown) < 1 / _FAR_OFF:
            self._has_lowered_prompts = True
            return max(shown)
        self._doubts_prompts = self._has_lowered_prompts or min(shown) < 1 / _FAR_OFF
        return None


def _pace_shown(costs: StepCosts, work: StepWork, seconds: float) -> float | None:
    """What the prefill took, over its price. None if the rest of the work hides that."""
    price_s = costs.of_prompts(work)
    taken_s = seconds - (costs.of_step(work) - price_s)
    if taken_s < -TELLING_SHARE * seconds:  # the rest is priced too high
        return None
    if abs(taken_s - price_s) >= max(_LEAST_S, TELLING_SHARE * seconds):
        return max(taken_s, TELLING_SHARE * seconds) / price_s
    return 1.0 if price_s >= TELLING_SHARE * seconds else None
