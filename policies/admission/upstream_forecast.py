"""The latency forecast for a server that knows nothing of budgets, such as vLLM or llama.cpp.

Such a server takes a fixed chunk of prefill a step, whoever is decoding, and either finishes prompts in the order of
their arrival or interleaves them all. Nothing can be changed once a request is there, so every budget is kept by what
the gateway holds back.

The batch lane's work delays a request there as any other does. Its decodes hold no prefill back, though, since its
lines are withdrawn when replies run out of slack.
"""

from collections.abc import Sequence
from functools import cached_property
from math import inf

from kvgate.policies.admission.capacity import ForecastContext
from kvgate.policies.admission.error_budget import CLOSE_CALL
from kvgate.policies.admission.fair_queue import Backlog
from kvgate.policies.admission.forecast import (
    BREAKS_TTFT,
    PREFILL_AHEAD,
    STEPS_OF_ROUNDING,
    Forecaster,
    PrefillTimes,
    StepTimes,
    stretch_of,
)
from kvgate.policies.admission.replica_load import PrefillOrder, ReplicaLoad
from kvgate.policies.admission.request import AdmissionRequest, Estimate

_BURST = 2.0  # times their mean rate, at which prompts may well come during one reply

_BREAKS_TPOT = PREFILL_AHEAD._replace(cause="its prefill would slow started replies past a p95_tpot_ms")


class UpstreamForecaster(Forecaster):
    """The model of a replica that keeps to its own order, whatever the budgets."""

    def __init__(self, load: ReplicaLoad, context: ForecastContext, now_s: float) -> None:
        super().__init__(load, context, now_s)
        self._chunk_s = load.costs.of_prefill(0, load.spec.step_tokens)
        self._interleaves = load.spec.prefill_order is PrefillOrder.TOGETHER
        self._lane_prefilling: Sequence[AdmissionRequest] = ()
        self._lane_prefill_s = self._lane_decode_s = 0.0
        if lines := load.in_lane.values():
            self._lane_prefilling = [line for line in lines if line.prefilling]
            self._lane_prefill_s = sum(map(load.prefill_left_s, self._lane_prefilling))
            self._lane_decode_s = load.decodes_s(lines)
            self._decode_s += self._lane_decode_s
            if not self._interleaves:
                self._work_before = [work_s + self._lane_prefill_s for work_s in self._work_before]

    def _step(self, rank: int, extra_decode_s: float = 0.0, tpot_target_s: float = inf) -> StepTimes:
        return StepTimes(self._decode_s + extra_decode_s, self._chunk_s)

    def _stretch(self, prefill_share: float, overtaking_share: float) -> float:
        """An interleaved prompt loses none of its steps to another: they only grow longer."""
        return stretch_of(1.0 if self._interleaves else prefill_share, overtaking_share)

    def _elapsed_s(self, paced_s: float, step: StepTimes, rank: int, overtaking_share: float) -> float:
        return paced_s * self._stretch(step.prefill_share, overtaking_share)

    def _rounding_s(self, step: StepTimes, ahead: Backlog) -> float:
        """A step holds only the prompts that there are, which may be far less than the server would take."""
        work_s = ahead.prefill_s + (sum([work_s for _, work_s in self._left]) if self._interleaves else 0.0)
        if self._load.is_empty and not (work_s or self._load.external.decodes):
            return 0.0
        return STEPS_OF_ROUNDING * (step.decode_s + min(step.prefill_s, work_s))

    def _prefill(
        self,
        request: AdmissionRequest,
        estimate: Estimate,
        ahead: Backlog,
        step: StepTimes,
        with_it: StepTimes,
        now_s: float,
    ) -> PrefillTimes:
        rank, own_s, share, interleaves = request.rank, estimate.prefill_s, step.prefill_share, self._interleaves
        if interleaves:
            in_its_way_s, ahead_s = self._work_before[0], ahead.prefill_s
            beside_s = sum(min(work_s, own_s) for _, work_s in self._left)
        else:
            in_its_way_s, ahead_s, beside_s = self._work_before[-1], ahead.prefill_s / share, 0.0

        with_it = StepTimes(with_it.decode_s - self._lane_decode_s, with_it.prefill_s)
        wait_s, wait_reason = in_its_way_s / share, None
        if (held_s := self._wait_for_replies_s(request, own_s, with_it, now_s)) is not None:
            wait_s, wait_reason = max(wait_s, held_s), _BREAKS_TPOT
        elif interleaves and (held_s := self._wait_for_prefills_s(rank, own_s, step, now_s)) is not None:
            wait_s, wait_reason = max(wait_s, held_s), BREAKS_TTFT
        elif interleaves and (held_s := self._wait_for_headroom_s(rank, with_it)) is not None:
            wait_s, wait_reason = max(wait_s, held_s), PREFILL_AHEAD
        elif in_its_way_s > self.pipeline_s:
            wait_reason = PREFILL_AHEAD
        return PrefillTimes(wait_s + ahead_s, wait_reason, own_s / share + beside_s, 0.0, interleaves)

    @cached_property
    def _left(self) -> list[tuple[AdmissionRequest, float]]:
        return [
            (request, self._load.prefill_left_s(request)) for request in (*self._prefilling, *self._lane_prefilling)
        ]

    def _wait_for_prefills_s(self, rank: int, own_s: float, step: StepTimes, now_s: float) -> float | None:
        """Until the last prefill ends whose first token it would make late."""
        waits_s = []
        for other, left_s in self._left:
            if other.rank <= rank and other.has_ttft_deadline:
                takes_s = left_s / step.prefill_share + sum(min(s, left_s) for o, s in self._left if o is not other)
                stretch = self._margin(other, now_s) * self._stretch(step.prefill_share, self._overtaking[other.rank])
                if takes_s <= other.ttft_deadline_s - now_s < stretch * (takes_s + min(own_s, left_s)):
                    waits_s.append(takes_s)
        return max(waits_s, default=None)

    def _wait_for_headroom_s(self, rank: int, step: StepTimes) -> float | None:
        """A started prefill cannot be made to yield, so lower ranks together leave a higher one room in each step."""
        left_s = [work_s for other, work_s in self._left if other.rank >= rank and not other.in_batch_lane]
        step_s = step.decode_s + (len(left_s) + 2) * step.prefill_s
        if left_s and self._fit_margin * step_s > self.context.constraints.tpot_above_s[rank]:
            return min(left_s) / step.prefill_share
        return None

    def _wait_for_replies_s(
        self, request: AdmissionRequest, own_s: float, step: StepTimes, now_s: float
    ) -> float | None:
        """Until the last reply ends that its prefill would push past a TPOT target. It may do that to lower ranks.

        A step that mixes a prompt with replies can take twice what the fit says. So a prompt that has time to spare
        also waits for a close call.
        """
        if self._tpot_target_s[rank := request.rank] == inf:
            return None
        # It must leave room for the prompts of higher ranks that will come while a reply lasts.
        kept, overdraft_s = stretch_of(1.0, _BURST * self._overtaking[rank]) - 1, self._overdraft_s(rank)
        # No reply sits through more than all the prefill, so those with more to spare need no closer look.
        all_s = self._fit_margin * (own_s + self._work_before[-1] + self._lane_prefill_s)
        safe_s = all_s * (1 + kept) / CLOSE_CALL + max(-overdraft_s, 0.0)
        safe_s_a_step, spares_s = step.decode_s * kept / CLOSE_CALL, {}
        for other, steps in self.context.demand.tokens_to_come(self._load.running.values()):
            usage, target_s = other.usage, other.estimate.tpot_target_s
            spent_s = 0.0 if usage.first_token_s is None else now_s - usage.first_token_s
            spare_s = (usage.generated_tokens + steps - 1) * target_s - spent_s - steps * step.decode_s
            if 0 < spare_s < safe_s + steps * safe_s_a_step and other.rank <= rank:
                spares_s[other] = spare_s
        if not spares_s:
            return None
        left_s = request.ttft_deadline_s - now_s if request.has_ttft_deadline else 0.0
        can_wait_s = CLOSE_CALL * left_s - self.time_for(own_s, rank)
        for running in reversed(self.capacity.by_end):
            if (reply := running.request) is None or reply not in spares_s:
                continue
            steps, spare_s = running.tokens_to_come, spares_s[reply]
            stall_s = self._fit_margin * self._stall_s(reply, own_s, steps * step.prefill_s)
            stall_s += (stall_s + steps * step.decode_s) * kept
            if spare_s < (stall_s / CLOSE_CALL if running.ends_in_s < can_wait_s else stall_s - overdraft_s):
                return running.ends_in_s
        return None

    def _stall_s(self, reply: AdmissionRequest, own_s: float, most_s: float) -> float:
        """The prefill that a reply would sit through, from its first token on. `most_s` is a chunk in each step."""
        if not self._interleaves:
            return min(own_s + (0.0 if reply.prefilling else self._work_before[-1]), most_s)
        before_s = self._load.prefill_left_s(reply) if reply.prefilling else 0.0
        prompts_s = [self._work_before[0], own_s, *(work_s for _, work_s in self._left)]
        return sum([min(work_s - before_s, most_s) for work_s in prompts_s if work_s > before_s])
