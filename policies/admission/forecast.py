"""The latency forecast: a request's TTFT and TPOT on one replica, and whether starting it would make another late.

The replica is modelled as a fluid. With continuous batching, every step carries all the running decodes, which take
`decode_s`, and then as much chunked prefill as the tightest TPOT target leaves time for. So prefill gets the share

    share = prefill_s / (decode_s + prefill_s + surcharge_s)

of the replica's time, where the surcharge is the fixed cost of having a chunk in the step at all. Prefills are served
one after another in the engine's own order, by priority and then by due time, so W seconds of them take W / share.

Requests that have not arrived yet will overtake this one: those of a higher priority, and those of its own for as long
as they are due sooner. If their prompts have lately taken a share `overtaking` of the replica's time, the wait
stretches as it does in a preemptive priority queue. While the running replies have `slack`, prefill is not held to its
share, and gets the `unpaced` one that the longest step allows. So W seconds of prefill are done after

    max((W - slack * (1 - share)) / (share - overtaking), W / (unpaced - overtaking))

The TTFT is that time for the prefills ahead of the request and its own, rounded to whole steps, or more if it must wait
until the capacity model has room for it. Its TPOT is the decode step, lengthened by the prefill that is expected to run
beside its reply, and at most one whole step.

The model assumes that the fitted step costs hold, that the recent past predicts arrivals, and that the running decodes
stay as they are during the prefill. A fluid is cheap enough to compute for every arrival, and its errors are covered by
a second, cautious TTFT. That one is multiplied by the error of the cost fit and by the class's margin, which follows
its attainment (see `error_budget`). On a busy replica, the cautious figure must fit a request's budget at admission.
"""

from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from kvgate.costs.pacing import LEAST_PREFILL_SHARE, slack_s
from kvgate.policies.admission.capacity import CapacityModel, ForecastContext, RunningRequest
from kvgate.policies.admission.constraints import KVCap, WaitReason
from kvgate.policies.admission.fair_queue import Backlog
from kvgate.policies.admission.replica_load import PrefillOrder, ReplicaLoad
from kvgate.policies.admission.request import AdmissionRequest, Estimate, RequestState
from kvgate.policies.contract.model import Priority
from kvgate.policies.decisions import Reason

# The backend starts a step before the gateway has heard of the last, so it must be kept two steps of work ahead.
_PIPELINE_STEPS = 2
_STEPS_OF_ROUNDING = 1.5  # an arrival waits for the step in progress, and its last chunk may share a step with others'

_BURST = 2.0  # times their mean rate, at which prompts may well come during one reply

_EXTERNAL_GROUPS = 4
_EXTERNAL_REPLY_TOKENS = 64

PREFILL_AHEAD = WaitReason(Reason.BACKEND_BUSY, None, "there is prefill work ahead of it", "prefill")
_YIELDS = PREFILL_AHEAD._replace(cause="requests of a higher priority are being refused")
_BREAKS_TTFT = PREFILL_AHEAD._replace(cause="it would push a started request past its budget")
_BREAKS_TPOT = PREFILL_AHEAD._replace(cause="its prefill would slow started replies past a p95_tpot_ms")


class Contention(NamedTuple):
    """The waiting work that a request comes after."""

    ahead: Backlog = Backlog()
    capped: tuple[KVCap, Backlog] | None = None  # a KV cap that it waits under, and the waiters that it holds ahead

    def shared_by(self, replicas: int) -> "Contention":
        capped = self.capped and (self.capped[0], self.capped[1].shared_by(replicas))
        return Contention(self.ahead.shared_by(replicas), capped)


@dataclass(slots=True)
class RelativeForecast:
    """A request's forecast on one replica, with durations that count from now rather than from its arrival."""

    wait_reason: WaitReason | None  # None: it can start now
    wait_s: float
    ttft_s: float
    cautious_ttft_s: float
    tpot_s: float
    kv_peak_percent: float

    def postpone(self, at_least_s: float, wait_reason: WaitReason) -> None:
        if (later_s := at_least_s - self.wait_s) > 0:
            self.wait_reason, self.wait_s = wait_reason, at_least_s
            self.ttft_s += later_s
            self.cautious_ttft_s += later_s


class _StepTimes(NamedTuple):
    decode_s: float  # with no prefill in the step
    prefill_s: float  # the prefill that the TPOT targets leave room for
    surcharge_s: float = 0.0  # for having that prefill in it

    @property
    def whole_s(self) -> float:
        return self.decode_s + self.prefill_s + self.surcharge_s

    @property
    def prefill_share(self) -> float:
        return self.prefill_s / self.whole_s

    def time_to_pay_s(self, surcharge_s: float) -> float:
        """A surcharge that is more than one step's slack waits for the replies to bank that much."""
        spare_s = self.prefill_s + self.surcharge_s
        return surcharge_s * self.whole_s / spare_s if surcharge_s > spare_s > 0 else surcharge_s


class _PrefillTimes(NamedTuple):
    """A request's prefill, were nothing more to arrive."""

    wait_s: float
    wait_reason: WaitReason | None
    own_s: float
    passed_s: float  # started prefill that it passes, and then decodes beside
    overtaken_once_started: bool = True


class Forecaster:
    """The model of a replica of kvgate's own engine. It is a snapshot, good until the replica's load next changes."""

    def __init__(self, load: ReplicaLoad, context: ForecastContext, now_s: float) -> None:
        self.context = context
        demand, constraints, replicas = context
        self._load = load
        self._costs = costs = load.costs
        self._made_s, self._overdrafts_s = now_s, dict[int, float]()
        self._fit_margin = 1 + costs.error
        self._demands = demand.prefills(now_s)
        shares = [0.0 for _ in Priority]
        for each in self._demands:
            shares[each.priority] += each.share / replicas
        self._overtaking = [0.0, *accumulate(shares)]  # by rank, and last of all ranks
        self._full_prefill_s = min(constraints.max_prefill_s(costs), costs.of_prefill(0, load.spec.step_tokens))

        running = load.running.values()
        targets_s = [inf for _ in Priority]
        for rank, target_s in {(request.rank, request.estimate.tpot_target_s) for request in running}:
            targets_s[rank] = min(targets_s[rank], target_s)
        self._tpot_target_s = list(accumulate(targets_s, min))  # by rank: a lower one does not hold a higher one back
        self._decode_s = load.decode_step_s
        self._prefilling = sorted([request for request in running if request.prefilling], key=_engine_order)
        external_s = costs.of_prefill(0, load.external.prefill_tokens)
        self._work_before = [*accumulate(map(load.prefill_left_s, self._prefilling), initial=external_s)]

    @cached_property
    def capacity(self) -> CapacityModel:
        return CapacityModel(self._load, [*self._own_requests(), *self._external_requests()], self.context)

    @property
    def pipeline_s(self) -> float:
        """The prefill that the replica must hold so as never to run dry."""
        return _PIPELINE_STEPS * self._full_prefill_s

    def time_for(self, work_s: float, rank: int) -> float:
        """How long this much work takes at this rank, with the replica as busy as it is."""
        share = self._step(rank).prefill_share
        return work_s / share * _stretch(share, self._overtaking[rank])

    def time_to_speed_up_s(self, request: AdmissionRequest, estimate: Estimate) -> float:
        """Until a prompt that is too long for the time that running requests leave is worth trying again.

        Slack comes back as the started prefills end and the replies go on without any, in about the time that it may
        take itself. Only a prompt that would be late even unpaced has to wait for the replica to empty.
        """
        budget_s, step = request.ttft_deadline_s - request.arrived_s, self._step(request.rank)
        if estimate.prefill_s * (1 + self._costs.step_s / self._full_prefill_s) > budget_s:
            return self.capacity.empty_in_s
        return min(
            (self._work_before[-1] + estimate.prefill_s) / step.prefill_share, budget_s, self.capacity.empty_in_s
        )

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

    def forecast(
        self, request: AdmissionRequest, estimate: Estimate, contention: Contention, now_s: float
    ) -> RelativeForecast:
        ahead, capped = contention
        rank = request.rank
        with_it = self._step(rank, estimate.decode_s, estimate.tpot_target_s)
        # Its own TPOT target binds only once it decodes, but that of the waiters ahead is likely the same.
        step = with_it if ahead.requests else self._step(rank)
        share = step.prefill_share

        # A waiter that would be refused is not given up on for arrivals that may never come.
        is_kept = request.state is RequestState.WAITING and request.give_up_s > request.ttft_deadline_s
        overtaking = 0.0 if is_kept else self._overtaking[rank] + self._passing_share(request, now_s)
        stretch = self._stretch(share, overtaking)
        prefill = self._prefill(request, estimate, ahead, step, with_it, now_s)
        own_s = (
            self._elapsed_s(prefill.own_s, step, rank, overtaking) if prefill.overtaken_once_started else prefill.own_s
        )
        turn_s = self._elapsed_s(prefill.wait_s, step, rank, overtaking)
        # Slack that the prefills ahead use up is not there for its own.
        through_s = self._elapsed_s(prefill.wait_s + prefill.own_s, step, rank, overtaking)
        if not prefill.overtaken_once_started:
            through_s = turn_s + own_s
        # However short a prompt is, it pays for one step with a chunk.
        cached = estimate.cached_tokens
        surcharge_s = max(self._surcharge_s(cached, max(request.prompt_tokens - cached, 1)), 0.0)
        rounding_s = self._rounding_s(step, ahead) + step.time_to_pay_s(surcharge_s)

        target_s = min(self._tpot_target_s[rank], estimate.tpot_target_s)
        # The limit on decodes rests on averages, so it gives way to a waiter whose time is running out.
        spare_s = (
            request.ttft_deadline_s - now_s - 2 * (own_s + rounding_s) if request.state is RequestState.WAITING else inf
        )
        room_s, wait_reason = self.capacity.wait(request, estimate, target_s, ahead, spare_s / stretch, now_s)
        # Prefills lengthen the steps of the replies that it waits for.
        slowed_s = room_s / (1 - min(self._overtaking[-1] - self._overtaking[rank], share))
        room_s = max(slowed_s, room_s + ahead.prefill_s) * stretch if wait_reason else 0.0
        if self._load.running and (yield_s := self.context.demand.yield_s(rank, self.context.replicas, now_s)) > room_s:
            wait_reason, room_s = _YIELDS, yield_s
        if capped:
            wait_reason = capped[0].wait_reason
            room_s = max(room_s, self.capacity.wait_under(*capped, request) * stretch)
        elif ahead.requests and turn_s >= room_s:
            wait_reason = PREFILL_AHEAD
        elif wait_reason is None:
            wait_reason = prefill.wait_reason

        ttft_s = max(through_s, room_s + own_s)
        return RelativeForecast(
            wait_reason=wait_reason,
            wait_s=max(turn_s, room_s) if wait_reason else 0.0,
            ttft_s=ttft_s + rounding_s,
            cautious_ttft_s=self._margin(request, now_s) * ttft_s + rounding_s,
            tpot_s=self._expected_tpot_s(with_it, prefill.passed_s, estimate.reply_tokens),
            kv_peak_percent=100 * self.capacity.peak_blocks(request, estimate) / self._load.limits.total_blocks,
        )

    def _prefill(
        self,
        request: AdmissionRequest,
        estimate: Estimate,
        ahead: Backlog,
        step: _StepTimes,
        with_it: _StepTimes,
        now_s: float,
    ) -> _PrefillTimes:
        place = bisect(self._prefilling, (request.rank, estimate.due_s), key=_engine_order)
        protected = self._last_protected(request, place, ahead.prefill_s + estimate.prefill_s, with_it, now_s)
        started_s, share = self._work_before[max(place, protected)], step.prefill_share
        most_s = min(step.prefill_s + self._credit_s(request.rank), self._full_prefill_s)  # in the next step
        is_full = started_s > _PIPELINE_STEPS * most_s
        wait_reason = _BREAKS_TTFT if protected > place else PREFILL_AHEAD if is_full else None
        passed_s = self._work_before[-1] - started_s
        return _PrefillTimes((started_s + ahead.prefill_s) / share, wait_reason, estimate.prefill_s / share, passed_s)

    def _own_requests(self) -> Iterator[RunningRequest]:
        step, block_tokens = self._step(Priority.LOW), self._load.limits.block_tokens
        work_until_s = zip(self._prefilling, self._work_before[1:], strict=True)
        prefilled_in_s = {request.id: work_s / step.prefill_share for request, work_s in work_until_s}
        for of_class, requests in self.context.demand.grouped(self._load.running.values()):
            for request, to_come in zip(requests, of_class.tokens_to_come_of_each(requests), strict=True):
                tokens = request.context_tokens
                ends_in_s = prefilled_in_s.get(request.id, 0.0) + to_come * step.decode_s
                blocks = (tokens + to_come) / block_tokens - request.shared_blocks
                decode_s = self._costs.of_decodes(1, tokens)
                yield RunningRequest(ends_in_s, request, request.classified.priority, tokens, to_come, blocks, decode_s)

    def _external_requests(self) -> Iterator[RunningRequest]:
        """Nothing is known of their replies, so they are taken to end in even groups over a middling one."""
        external = self._load.external
        groups = min(external.decodes, _EXTERNAL_GROUPS)
        for group in range(groups):
            to_come = _EXTERNAL_REPLY_TOKENS * (group + 1) / groups
            blocks, slots = external.blocks / groups, external.decodes / groups
            decode_s = self._costs.of_decodes(slots, external.context_tokens / groups)
            tokens = blocks * self._load.limits.block_tokens
            ends_in_s = self._work_before[0] + to_come * self._decode_s
            yield RunningRequest(ends_in_s, None, Priority.HIGH, tokens, to_come, blocks, decode_s, slots)

    def _step(self, rank: int, extra_decode_s: float = 0.0, tpot_target_s: float = inf) -> _StepTimes:
        """A step that prefills at this rank, with one more sequence if its decode time and target are given."""
        decode_s = self._decode_s + extra_decode_s
        attainable_s = min([s for s in (self._tpot_target_s[rank], tpot_target_s) if s > decode_s], default=inf)
        spare_s = max(attainable_s - decode_s, LEAST_PREFILL_SHARE * decode_s)
        prefill_s = min(spare_s, self._full_prefill_s)
        surcharge_s = self._surcharge_s(0, int(prefill_s / self._costs.prefill_token_s) + 1)
        # The engine cuts no chunk that is smaller than its surcharge: it waits until the replies have banked more.
        prefill_s = min(max(spare_s - surcharge_s, min(surcharge_s, spare_s / 2)), self._full_prefill_s)
        return _StepTimes(decode_s, prefill_s, min(surcharge_s, spare_s - prefill_s))

    def _surcharge_s(self, start: int, tokens: int) -> float:
        return self._costs.surcharge_s(self._load.decode_work, start, min(tokens, self._load.spec.step_tokens))

    def _stretch(self, prefill_share: float, overtaking_share: float) -> float:
        return _stretch(prefill_share, overtaking_share)

    def _elapsed_s(self, paced_s: float, step: _StepTimes, rank: int, overtaking_share: float) -> float:
        """The time for prefill that would take `paced_s`, if replies had no slack and nothing more arrived."""
        share = step.prefill_share
        unpaced_share = step._replace(prefill_s=self._full_prefill_s).prefill_share
        unpaced_s = paced_s * share / unpaced_share * _stretch(unpaced_share, overtaking_share)
        saved_s = self._credit_s(rank) * (1 - share) / share
        return max(unpaced_s, (paced_s - saved_s) * _stretch(share, overtaking_share))

    def _credit_s(self, rank: int) -> float:
        """The time that prefills of this rank may take beyond their share of the steps."""
        return max(self._slack_s[rank] + self._overdraft_s(rank), 0.0)

    @cached_property
    def _slack_s(self) -> list[float]:
        """By rank: the least that a reply of that rank or above has. With no such reply, none is counted on."""
        least_s = [inf for _ in Priority]
        for request in self._load.running.values():
            estimate, usage = request.estimate, request.usage
            if self._decode_s < (gap_s := estimate.tpot_target_s) < inf:
                elapsed_s = (usage.last_token_s or 0.0) - (usage.first_token_s or 0.0)
                gaps, rank = max(usage.generated_tokens - 1, 0), request.rank
                least_s[rank] = min(
                    least_s[rank], slack_s(gaps, elapsed_s, estimate.least_tokens, gap_s, self._decode_s)
                )
        return [seconds if seconds < inf else 0.0 for seconds in accumulate(least_s, min)]

    def _overdraft_s(self, rank: int) -> float:
        if rank not in self._overdrafts_s:
            self._overdrafts_s[rank] = self.context.overdraft(rank, self._made_s).usual_s
        return self._overdrafts_s[rank]

    def _margin(self, request: AdmissionRequest, now_s: float) -> float:
        return self._fit_margin * self.context.demand.of(request).margins[request.is_under_share].at(now_s)

    def _passing_share(self, request: AdmissionRequest, now_s: float) -> float:
        """Of the time until it is due: arrivals of its own priority pass it for as long as they are due sooner."""
        if request.standing.promoted or request.is_under_share or not request.has_ttft_deadline:
            return 0.0
        left_s, rank = request.due_s - now_s, request.rank
        tighter = [each for each in self._demands if each.priority == rank and each.budget_s < left_s]
        return sum([each.share * (1 - each.budget_s / left_s) for each in tighter]) / self.context.replicas

    def _rounding_s(self, step: _StepTimes, ahead: Backlog) -> float:
        if self._work_before[-1] or ahead.requests or self._load.in_lane:
            return _STEPS_OF_ROUNDING * step.whole_s
        return 0.0 if self._load.is_unused else _STEPS_OF_ROUNDING * step.decode_s

    def _last_protected(
        self, request: AdmissionRequest, place: int, work_s: float, step: _StepTimes, now_s: float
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

    def _expected_tpot_s(self, step: _StepTimes, passed_s: float, reply_tokens: float) -> float:
        prefill_share = min(self._overtaking[-1], step.prefill_share) * (1 + step.surcharge_s / step.prefill_s)
        return min((step.decode_s + passed_s / reply_tokens) / (1 - prefill_share), step.whole_s)


class UpstreamForecaster(Forecaster):
    """The model of a server that knows nothing of budgets, such as vLLM or llama.cpp.

    Such a server takes a fixed chunk of prefill a step, whoever is decoding, and either finishes prompts in the order
    of their arrival or interleaves them all. Nothing can be changed once a request is there, so every budget is kept by
    what the gateway holds back.

    The batch lane's work delays a request there as any other does. Its decodes hold no prefill back, though, since its
    lines are withdrawn when replies run out of slack.
    """

    def __init__(self, load: ReplicaLoad, context: ForecastContext, now_s: float) -> None:
        super().__init__(load, context, now_s)
        self._lane_prefilling = [line for line in load.in_lane.values() if line.prefilling]
        self._lane_decode_s = load.decodes_s(load.in_lane.values())
        self._decode_s += self._lane_decode_s
        if self._lane_prefilling and not self._interleaves:
            lane_s = sum(map(load.prefill_left_s, self._lane_prefilling))
            self._work_before = [work_s + lane_s for work_s in self._work_before]

    def _step(self, rank: int, extra_decode_s: float = 0.0, tpot_target_s: float = inf) -> _StepTimes:
        return _StepTimes(self._decode_s + extra_decode_s, self._costs.of_prefill(0, self._load.spec.step_tokens))

    def _stretch(self, prefill_share: float, overtaking_share: float) -> float:
        """An interleaved prompt loses none of its steps to another: they only grow longer."""
        return _stretch(1.0 if self._interleaves else prefill_share, overtaking_share)

    def _elapsed_s(self, paced_s: float, step: _StepTimes, rank: int, overtaking_share: float) -> float:
        return paced_s * self._stretch(step.prefill_share, overtaking_share)

    def _rounding_s(self, step: _StepTimes, ahead: Backlog) -> float:
        """A step holds only the prompts that there are, which may be far less than the server would take."""
        work_s = ahead.prefill_s + (sum([work_s for _, work_s in self._left]) if self._interleaves else 0.0)
        if self._load.is_empty and not (work_s or self._load.external.decodes):
            return 0.0
        return _STEPS_OF_ROUNDING * (step.decode_s + min(step.prefill_s, work_s))

    def _prefill(
        self,
        request: AdmissionRequest,
        estimate: Estimate,
        ahead: Backlog,
        step: _StepTimes,
        with_it: _StepTimes,
        now_s: float,
    ) -> _PrefillTimes:
        rank, own_s, share, interleaves = request.rank, estimate.prefill_s, step.prefill_share, self._interleaves
        if interleaves:
            in_its_way_s, ahead_s = self._work_before[0], ahead.prefill_s
            beside_s = sum(min(work_s, own_s) for _, work_s in self._left)
        else:
            in_its_way_s, ahead_s, beside_s = self._work_before[-1], ahead.prefill_s / share, 0.0

        with_it = with_it._replace(decode_s=with_it.decode_s - self._lane_decode_s)
        wait_s, wait_reason = in_its_way_s / share, None
        if (held_s := self._wait_for_replies_s(rank, own_s, with_it, now_s)) is not None:
            wait_s, wait_reason = max(wait_s, held_s), _BREAKS_TPOT
        elif interleaves and (held_s := self._wait_for_prefills_s(rank, own_s, step, now_s)) is not None:
            wait_s, wait_reason = max(wait_s, held_s), _BREAKS_TTFT
        elif interleaves and (held_s := self._wait_for_headroom_s(rank, with_it)) is not None:
            wait_s, wait_reason = max(wait_s, held_s), PREFILL_AHEAD
        elif in_its_way_s > self.pipeline_s:
            wait_reason = PREFILL_AHEAD
        return _PrefillTimes(wait_s + ahead_s, wait_reason, own_s / share + beside_s, 0.0, interleaves)

    @property
    def _interleaves(self) -> bool:
        return self._load.spec.prefill_order is PrefillOrder.TOGETHER

    @cached_property
    def _left(self) -> list[tuple[AdmissionRequest, float]]:
        return [
            (request, self._load.prefill_left_s(request)) for request in (*self._prefilling, *self._lane_prefilling)
        ]

    def _wait_for_prefills_s(self, rank: int, own_s: float, step: _StepTimes, now_s: float) -> float | None:
        """Until the last prefill ends whose first token it would make late."""
        waits_s = []
        for other, left_s in self._left:
            if other.rank <= rank and other.has_ttft_deadline:
                takes_s = left_s / step.prefill_share + sum(min(s, left_s) for o, s in self._left if o is not other)
                stretch = self._margin(other, now_s) * self._stretch(step.prefill_share, self._overtaking[other.rank])
                if takes_s <= other.ttft_deadline_s - now_s < stretch * (takes_s + min(own_s, left_s)):
                    waits_s.append(takes_s)
        return max(waits_s, default=None)

    def _wait_for_headroom_s(self, rank: int, step: _StepTimes) -> float | None:
        """A started prefill cannot be made to yield, so lower ranks together leave a higher one room in each step."""
        left_s = [work_s for other, work_s in self._left if other.rank >= rank and not other.in_batch_lane]
        step_s = step.decode_s + (len(left_s) + 2) * step.prefill_s
        if left_s and self._fit_margin * step_s > self.context.constraints.tpot_above_s[rank]:
            return min(left_s) / step.prefill_share
        return None

    def _wait_for_replies_s(self, rank: int, own_s: float, step: _StepTimes, now_s: float) -> float | None:
        """Until the last reply ends that its prefill would push past a TPOT target. It may do that to lower ranks."""
        if self._tpot_target_s[rank] == inf:
            return None
        wait_s = None
        for running in self.capacity.by_end:
            other, steps = running.request, running.tokens_to_come
            if other is None or other.rank > rank or (target_s := other.estimate.tpot_target_s) == inf:
                continue
            usage = other.usage
            spent_s = 0.0 if usage.first_token_s is None else now_s - usage.first_token_s
            spare_s = (usage.generated_tokens + steps - 1) * target_s - spent_s - steps * step.decode_s
            stall_s = self._fit_margin * self._stall_s(other, own_s, steps * step.prefill_s)
            # It must leave room for the prompts of higher ranks that will come while the reply lasts.
            stall_s += (stall_s + steps * step.decode_s) * (_stretch(1.0, _BURST * self._overtaking[rank]) - 1)
            if 0 < spare_s < stall_s - self._overdraft_s(rank):
                wait_s = running.ends_in_s
        return wait_s

    def _stall_s(self, reply: AdmissionRequest, own_s: float, most_s: float) -> float:
        """The prefill that a reply would sit through, from its first token on. `most_s` is a chunk in each step."""
        if not self._interleaves:
            return min(own_s + (0.0 if reply.prefilling else self._work_before[-1]), most_s)
        before_s = self._load.prefill_left_s(reply) if reply.prefilling else 0.0
        prompts_s = [self._work_before[0], own_s, *(work_s for _, work_s in self._left)]
        return sum([min(work_s - before_s, most_s) for work_s in prompts_s if work_s > before_s])


def _engine_order(request: AdmissionRequest) -> tuple[Priority, float]:
    return request.rank, request.estimate.due_s


def _stretch(prefill_share: float, overtaking_share: float) -> float:
    return 1 / max(1 - overtaking_share / prefill_share, LEAST_PREFILL_SHARE)
