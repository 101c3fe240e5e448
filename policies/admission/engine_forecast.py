"""The latency forecast for kvgate's own engine, which sizes each step's prefill to the budgets.

Every step carries all the running decodes, and then as much chunked prefill as the tightest TPOT target leaves time
for. Prefills are served one after another, by priority and then by due time. While the running replies have `slack`,
prefill is not held to its share, and gets the `unpaced` one that the longest step allows. So W seconds of it take

    max((W - slack * (1 - share)) / (share - overtaking), W / (unpaced - overtaking))
"""

from bisect import bisect
from functools import cached_property
from itertools import accumulate, pairwise
from math import inf

from kvgate.costs.pacing import LEAST_PREFILL_SHARE, slack_s
from kvgate.policies.admission.fair_queue import Backlog
from kvgate.policies.admission.forecast import (
    BREAKS_TTFT,
    PIPELINE_STEPS,
    PREFILL_AHEAD,
    STEPS_OF_ROUNDING,
    Forecaster,
    PrefillTimes,
    StepTimes,
    stretch_of,
)
from kvgate.policies.admission.request import AdmissionRequest, Estimate
from kvgate.policies.admission.running_sums import RANKS, engine_order


class EngineForecaster(Forecaster):
    """The model of a replica that can reorder its prefills between any two steps."""

    def late_prefills(self, now_s: float) -> list[AdmissionRequest]:
        """Started prefills that would be far too late even if nothing else arrived, and are not in their last step."""
        late, spared_s = [], 0.0
        for request, (before_s, after_s) in zip(self._prefilling, pairwise(self._work_before), strict=True):
            step, work_s = self._step(request.rank), after_s - spared_s
            takes_s = self._elapsed_s(work_s / step.prefill_share, step, request.rank, 0.0)
            if work_s > step.prefill_s and now_s + takes_s > request.give_up_s:
                late.append(request)
                spared_s += after_s - before_s
        return late

    def _step(self, rank: int, extra_decode_s: float = 0.0, tpot_target_s: float = inf) -> StepTimes:
        decode_s = self._decode_s + extra_decode_s
        attainable_s = min([s for s in (self._tpot_target_s[rank], tpot_target_s) if s > decode_s], default=inf)
        spare_s = max(attainable_s - decode_s, LEAST_PREFILL_SHARE * decode_s)
        prefill_s = min(spare_s, self._full_prefill_s)
        surcharge_s = self._surcharge_s(0, int(prefill_s / self._costs.prefill_token_s) + 1)
        # The engine cuts no chunk that is smaller than its surcharge: it waits until the replies have banked more.
        prefill_s = min(max(spare_s - surcharge_s, min(surcharge_s, spare_s / 2)), self._full_prefill_s)
        return StepTimes(decode_s, prefill_s, min(surcharge_s, spare_s - prefill_s))

    def _elapsed_s(self, paced_s: float, step: StepTimes, rank: int, overtaking_share: float) -> float:
        share = step.prefill_share
        unpaced_share = StepTimes(step.decode_s, self._full_prefill_s, step.surcharge_s).prefill_share
        unpaced_s = paced_s * share / unpaced_share * stretch_of(unpaced_share, overtaking_share)
        saved_s = self._credit_s(rank) * (1 - share) / share
        return max(unpaced_s, (paced_s - saved_s) * stretch_of(share, overtaking_share))

    def _rounding_s(self, step: StepTimes, ahead: Backlog) -> float:
        if self._work_before[-1] or ahead.requests or self._load.in_lane:
            return STEPS_OF_ROUNDING * step.whole_s
        return 0.0 if self._load.is_unused else STEPS_OF_ROUNDING * step.decode_s

    def _prefill(
        self,
        request: AdmissionRequest,
        estimate: Estimate,
        ahead: Backlog,
        step: StepTimes,
        with_it: StepTimes,
        now_s: float,
    ) -> PrefillTimes:
        place = bisect(self._prefilling, (request.rank, estimate.due_s), key=engine_order)
        protected = self._last_protected(request, place, ahead.prefill_s + estimate.prefill_s, with_it, now_s)
        started_s, share = self._work_before[max(place, protected)], step.prefill_share
        most_s = min(step.prefill_s + self._credit_s(request.rank), self._full_prefill_s)  # in the next step
        is_full = started_s > PIPELINE_STEPS * most_s
        wait_reason = BREAKS_TTFT if protected > place else PREFILL_AHEAD if is_full else None
        passed_s = self._work_before[-1] - started_s
        return PrefillTimes((started_s + ahead.prefill_s) / share, wait_reason, estimate.prefill_s / share, passed_s)

    def _started_ahead_s(self, waiter: AdmissionRequest) -> float:
        return self._work_before[bisect(self._prefilling, engine_order(waiter), key=engine_order)]

    def _credit_s(self, rank: int) -> float:
        """The time that prefills of this rank may take beyond their share of the steps."""
        return max(self._slack_s[rank] + self._overdraft_s(rank), 0.0)

    @cached_property
    def _slack_s(self) -> list[float]:
        """By rank: the least that a reply of that rank or above has. With no such reply, none is counted on."""
        least_s = [inf] * RANKS
        for request in self._load.running.values():
            estimate, usage = request.estimate, request.usage
            if self._decode_s < (gap_s := estimate.tpot_target_s) < inf:
                elapsed_s = (usage.last_token_s or 0.0) - (usage.first_token_s or 0.0)
                gaps, rank = max(usage.generated_tokens - 1, 0), request.rank
                least_s[rank] = min(
                    least_s[rank], slack_s(gaps, elapsed_s, estimate.least_tokens, gap_s, self._decode_s)
                )
        return [seconds if seconds < inf else 0.0 for seconds in accumulate(least_s, min)]

    def _last_protected(
        self, request: AdmissionRequest, place: int, work_s: float, step: StepTimes, now_s: float
    ) -> int:
        """How many started prefills it must let finish. Only a higher priority may cost one its budget."""
        standing = request.standing
        for count in range(len(self._prefilling), place, -1):
            other = self._prefilling[count - 1]
            if other.has_ttft_deadline and (
                standing.promoted or (other.rank == request.rank and not standing.expedited)
            ):
                paced_s = (self._work_before[count] + work_s) / step.prefill_share
                takes_s = self._elapsed_s(paced_s, step, other.rank, self._overtaking[other.rank])
                if now_s + self._margin(other, now_s) * takes_s + step.whole_s > other.ttft_deadline_s:
                    return count
        return 0
