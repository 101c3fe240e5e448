"""The latency forecast: a request's TTFT and TPOT on one replica, and whether starting it would make another late.

The replica is modelled as a fluid. With continuous batching, every step carries all the running decodes, which take
`decode_s`, and a chunk of prefill. So prefill gets the share

    share = prefill_s / (decode_s + prefill_s + surcharge_s)

of the replica's time, where the surcharge is the fixed cost of having a chunk in the step at all. W seconds of prefill
then take W / share. How large the chunk is, and whose it is, depends on the server: see `engine_forecast` and
`upstream_forecast`.

Requests that have not arrived yet will overtake this one: those of a higher priority, and those of its own for as long
as they are due sooner. If their prompts have lately taken a share `overtaking` of the replica's time, the wait
stretches to W / (share - overtaking), as it does in a preemptive priority queue.

The TTFT is that time for the prefills ahead of the request and its own, rounded to whole steps, or more if it must wait
until the capacity model has room for it. Its TPOT is the decode step, lengthened by the prefill that is expected to run
beside its reply, and at most one whole step.

The model assumes that the fitted step costs hold, that the recent past predicts arrivals, and that the running decodes
stay as they are during the prefill. A fluid is cheap enough to compute for every arrival, and its errors are covered by
a second, cautious TTFT. That one is multiplied by the error of the cost fit and by the class's margin, which follows
its attainment (see `error_budget`). On a busy replica, the cautious figure must fit a request's budget at admission.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from heapq import heappop, heappush
from itertools import accumulate, islice
from math import inf
from typing import NamedTuple

from kvgate.costs.pacing import LEAST_PREFILL_SHARE
from kvgate.policies.admission.capacity import (
    EXTERNAL_REPLY_TOKENS,
    CapacityLimits,
    CapacityModel,
    ForecastContext,
    RunningRequest,
)
from kvgate.policies.admission.constraints import KVCap, WaitReason
from kvgate.policies.admission.fair_queue import Backlog
from kvgate.policies.admission.replica_load import ReplicaLoad
from kvgate.policies.admission.request import AdmissionRequest, Estimate, RequestState
from kvgate.policies.admission.running_sums import RANKS
from kvgate.policies.contract.model import Priority
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Reason

# The backend starts a step before the gateway has heard of the last, so it must be kept two steps of work ahead.
PIPELINE_STEPS = 2
STEPS_OF_ROUNDING = 1.5  # an arrival waits for the step in progress, and its last chunk may share a step with others'

_EXTERNAL_GROUPS = 4

PREFILL_AHEAD = WaitReason(Reason.BACKEND_BUSY, None, "there is prefill work ahead of it", "prefill")
_YIELDS = PREFILL_AHEAD._replace(cause="requests of a higher priority are being refused")
BREAKS_TTFT = PREFILL_AHEAD._replace(cause="it would push an admitted request past its budget")


class Contention(NamedTuple):
    """The waiting work that a request comes after."""

    ahead: Backlog = Backlog()
    capped: tuple[KVCap, Backlog] | None = None  # a KV cap that it waits under, and the waiters that it holds ahead
    passed: Sequence[AdmissionRequest] = ()  # waiters that it would go ahead of, in their order

    def shared_by(self, replicas: int) -> "Contention":
        capped = self.capped and (self.capped[0], self.capped[1].shared_by(replicas))
        return Contention(self.ahead.shared_by(replicas), capped, self.passed)


class RelativeForecast(DataStruct):
    """A request's forecast on one replica, with durations that count from now rather than from its arrival."""

    wait_reason: WaitReason | None  # None: it can start now
    wait_s: float
    ttft_s: float
    cautious_ttft_s: float
    tpot_s: float
    kv_peak_percent: float | None

    def postpone(self, at_least_s: float, wait_reason: WaitReason) -> None:
        if (later_s := at_least_s - self.wait_s) > 0:
            self.wait_reason, self.wait_s = wait_reason, at_least_s
            self.ttft_s += later_s
            self.cautious_ttft_s += later_s


class StepTimes(DataStruct, frozen=True):
    decode_s: float  # with no prefill in the step
    prefill_s: float  # the prefill that the TPOT targets leave room for
    surcharge_s: float = 0.0  # for having that prefill in it

    @property
    def whole_s(self) -> float:
        return self.decode_s + self.prefill_s + self.surcharge_s

    @property
    def prefill_share(self) -> float:
        return self.prefill_s / (self.decode_s + self.prefill_s + self.surcharge_s)

    def time_to_pay_s(self, surcharge_s: float) -> float:
        """A surcharge that is more than one step's slack waits for the replies to bank that much."""
        spare_s = self.prefill_s + self.surcharge_s
        return surcharge_s * self.whole_s / spare_s if surcharge_s > spare_s > 0 else surcharge_s


class PrefillTimes(DataStruct, frozen=True):
    """A request's prefill, were nothing more to arrive."""

    wait_s: float
    wait_reason: WaitReason | None
    own_s: float
    passed_s: float  # started prefill that it passes, and then decodes beside
    overtaken_once_started: bool = True


class Forecaster(ABC):
    """The model of one replica. It is a snapshot, good until the replica's load next changes."""

    def __init__(self, load: ReplicaLoad, context: ForecastContext, now_s: float) -> None:
        self.context = context
        demand, constraints, replicas = context
        self._load = load
        self._costs = costs = load.costs
        self._made_s = now_s
        self._overdrafts_s: dict[int, float] = {}
        self._limits = CapacityLimits(load, context)
        self._fit_margin = 1 + costs.error
        self._demands = demand.prefills(now_s)
        shares = [0.0] * RANKS
        for each in self._demands:
            shares[each.priority] += each.share / replicas
        self._overtaking = [0.0, *accumulate(shares)]  # by rank, and last of all ranks
        self._full_prefill_s = min(constraints.max_prefill_s(costs), costs.of_prefill(0, load.spec.step_tokens))

        sums = load.sums
        # By rank: a lower one does not hold a higher one back.
        self._tpot_target_s = list(accumulate(sums.tpot_targets_s, min))
        self._decode_s = load.decode_step_s
        self._prefilling = sums.prefilling.copy()
        external_s = costs.of_prefill(0, load.external.prefill_tokens)
        self._work_before = list(accumulate(sums.prefill_left_s, initial=external_s))

    @cached_property
    def capacity(self) -> CapacityModel:
        own = list(self._own_requests())
        if self._load.is_oversubscribed:
            self._queue_for_slots(own)
        return CapacityModel(self._load, [*own, *self._external_requests()], self._limits, self.context)

    @property
    def pipeline_s(self) -> float:
        """The prefill that the replica must hold so as never to run dry."""
        return PIPELINE_STEPS * self._full_prefill_s

    def time_for(self, work_s: float, rank: int) -> float:
        """How long this much work takes at this rank, with the replica as busy as it is."""
        share = self._step(rank).prefill_share
        return work_s / share * stretch_of(share, self._overtaking[rank])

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
        """The started prefills to withdraw. Progress that is only inferred is no ground for that."""
        return []

    def forecast(
        self, request: AdmissionRequest, estimate: Estimate, contention: Contention, now_s: float
    ) -> RelativeForecast:
        (ahead, capped, passed), rank = contention, request.rank
        with_it = self._step(rank, estimate.decode_s, estimate.tpot_target_s)
        # Its own TPOT target binds only once it decodes, but that of the waiters ahead is likely the same.
        step = with_it if ahead.requests else self._step(rank)
        overtaking = self._overtaking_of(request, now_s)

        prefill = self._prefill(request, estimate, ahead, step, with_it, now_s)
        turn_s = self._elapsed_s(prefill.wait_s, step, rank, overtaking)
        own_s, through_s = prefill.own_s, turn_s + prefill.own_s
        if prefill.overtaken_once_started:
            own_s = self._elapsed_s(prefill.own_s, step, rank, overtaking)
            # Slack that the prefills ahead use up is not there for its own.
            through_s = self._elapsed_s(prefill.wait_s + prefill.own_s, step, rank, overtaking)
        # However short a prompt is, it pays for one step with a chunk.
        cached = estimate.cached_tokens
        surcharge_s = max(self._surcharge_s(cached, max(request.prompt_tokens - cached, 1)), 0.0)
        rounding_s = self._rounding_s(step, ahead) + step.time_to_pay_s(surcharge_s)

        room_s, wait_reason = self._room(request, estimate, contention, step, overtaking, own_s + rounding_s, now_s)
        if ahead.requests and turn_s >= room_s and not capped:
            wait_reason = PREFILL_AHEAD
        if passed and (behind_s := self._wait_behind_s(passed, ahead.prefill_s, estimate, step, now_s)) > room_s:
            room_s, wait_reason = behind_s, BREAKS_TTFT
        wait_reason = wait_reason or prefill.wait_reason

        ttft_s = max(through_s, room_s + own_s)
        return RelativeForecast(
            wait_reason=wait_reason,
            wait_s=max(turn_s, room_s) if wait_reason else 0.0,
            ttft_s=ttft_s + rounding_s,
            cautious_ttft_s=self._margin(request, now_s) * ttft_s + rounding_s,
            tpot_s=self._expected_tpot_s(with_it, prefill.passed_s, estimate.reply_tokens),
            kv_peak_percent=self._peak_percent(request, estimate) if request.is_preview else None,
        )

    @abstractmethod
    def _step(self, rank: int, extra_decode_s: float = 0.0, tpot_target_s: float = inf) -> StepTimes:
        """A step that prefills at this rank, with one more sequence if its decode time and target are given."""

    @abstractmethod
    def _prefill(
        self,
        request: AdmissionRequest,
        estimate: Estimate,
        ahead: Backlog,
        step: StepTimes,
        with_it: StepTimes,
        now_s: float,
    ) -> PrefillTimes:
        """`with_it` is the step once the request decodes too."""

    @abstractmethod
    def _elapsed_s(self, paced_s: float, step: StepTimes, rank: int, overtaking_share: float) -> float:
        """The time for prefill that would take `paced_s`, if replies had no slack and nothing more arrived."""

    @abstractmethod
    def _rounding_s(self, step: StepTimes, ahead: Backlog) -> float:
        """What a first token loses because work is done in whole steps."""

    def _stretch(self, prefill_share: float, overtaking_share: float) -> float:
        return stretch_of(prefill_share, overtaking_share)

    def _started_ahead_s(self, waiter: AdmissionRequest) -> float:
        """The started prefill that it will not pass."""
        return self._work_before[-1]

    def _peak_percent(self, request: AdmissionRequest, estimate: Estimate) -> float:
        return 100 * self.capacity.peak_blocks(request, estimate) / self._load.limits.total_blocks

    def _room(
        self,
        request: AdmissionRequest,
        estimate: Estimate,
        contention: Contention,
        step: StepTimes,
        overtaking_share: float,
        takes_s: float,
        now_s: float,
    ) -> tuple[float, WaitReason | None]:
        """Its wait for blocks, a slot and time among the decodes. `takes_s` is from its start to its first token."""
        (ahead, capped, _), rank, share = contention, request.rank, step.prefill_share
        stretch = self._stretch(share, overtaking_share)
        target_s = min(self._tpot_target_s[rank], estimate.tpot_target_s)
        room_s, wait_reason = 0.0, None
        if limits := self._limits.within_reach(request, estimate, target_s, ahead, now_s):
            # The limit on decodes rests on averages, so it gives way to a waiter whose time is running out.
            spare_s = request.ttft_deadline_s - now_s - 2 * takes_s if request.state is RequestState.WAITING else inf
            room_s, wait_reason = self.capacity.wait(request, estimate, limits, spare_s / stretch, now_s)
        if wait_reason:
            # Prefills lengthen the steps of the replies that it waits for. Those queued in a server are counted.
            arriving = 0.0 if self._load.is_oversubscribed else self._overtaking[-1] - self._overtaking[rank]
            room_s = max(room_s / (1 - min(arriving, share)), room_s + ahead.prefill_s) * stretch
        if self._load.running and (yield_s := self.context.demand.yield_s(rank, self.context.replicas, now_s)) > room_s:
            room_s, wait_reason = yield_s, _YIELDS
        if capped:
            return max(room_s, self.capacity.wait_under(*capped, request) * stretch), capped[0].wait_reason
        return room_s, wait_reason

    def _wait_behind_s(
        self, passed: Sequence[AdmissionRequest], ahead_s: float, estimate: Estimate, step: StepTimes, now_s: float
    ) -> float:
        """Until the first token of the last waiter that it would make late by passing it. That one was promised."""
        wait_s, replicas = 0.0, self.context.replicas
        for other in passed:
            own_s, rank, left_s = other.estimate.prefill_s, other.rank, other.ttft_deadline_s - now_s - step.whole_s
            work_s = self._started_ahead_s(other) + ahead_s + own_s
            takes_s, if_passed_s = (
                self._elapsed_s((work_s + more_s) / step.prefill_share, step, rank, self._overtaking[rank])
                for more_s in (0.0, estimate.prefill_s / replicas)
            )
            if takes_s <= left_s < self._margin(other, now_s) * if_passed_s:
                wait_s = takes_s
            ahead_s += own_s / replicas
        return wait_s

    def _own_requests(self) -> Iterator[RunningRequest]:
        step, block_tokens = self._step(Priority.LOW), self._load.limits.block_tokens
        prefilled_in_s, share = dict(zip(self._prefilling, self._work_before[1:], strict=True)), step.prefill_share
        for request, to_come in self.context.demand.tokens_to_come(self._load.running.values()):
            tokens = request.context_tokens
            ends_in_s = prefilled_in_s.get(request, 0.0) / share + to_come * step.decode_s
            blocks = (tokens + to_come) / block_tokens - request.shared_blocks
            decode_s = self._costs.of_decodes(1, tokens)
            yield RunningRequest(ends_in_s, request, request.classified.priority, tokens, to_come, blocks, decode_s)

    def _queue_for_slots(self, own: Sequence[RunningRequest]) -> None:
        """Moves their ends to when they come if each waits for a slot in turn, and every prefill stalls the rest."""
        load, slots = self._load, self._load.spec.step_sequences
        by_request = {each.request: each for each in own}
        in_turn = iter(load.running.values())
        ends: list[tuple[float, int, RunningRequest]] = []  # a heap, by the steps until each frees its slot
        steps, prefill_s = 0.0, self._work_before[0]
        while True:
            for request in islice(in_turn, slots - len(ends)):
                prefill_s += load.prefill_left_s(request) if request.prefilling else 0.0
                heappush(ends, (steps + by_request[request].tokens_to_come, request.id, by_request[request]))
            if not ends:
                return
            steps, _, ended = heappop(ends)
            ended.ends_in_s = prefill_s + steps * self._decode_s

    def _external_requests(self) -> Iterator[RunningRequest]:
        """Nothing is known of their replies, so they are taken to end in even groups over a middling one."""
        external = self._load.external
        groups = min(external.decodes, _EXTERNAL_GROUPS)
        for group in range(groups):
            to_come = EXTERNAL_REPLY_TOKENS * (group + 1) / groups
            blocks, slots = external.blocks / groups, external.decodes / groups
            decode_s = self._costs.of_decodes(slots, external.context_tokens / groups)
            tokens = blocks * self._load.limits.block_tokens
            ends_in_s = self._work_before[0] + to_come * self._decode_s
            yield RunningRequest(ends_in_s, None, Priority.HIGH, tokens, to_come, blocks, decode_s, slots)

    def _surcharge_s(self, start: int, tokens: int) -> float:
        return self._costs.surcharge_s(self._load.decode_work, start, min(tokens, self._load.spec.step_tokens))

    def _overdraft_s(self, rank: int) -> float:
        if rank not in self._overdrafts_s:
            self._overdrafts_s[rank] = self.context.overdraft(rank, self._made_s).usual_s
        return self._overdrafts_s[rank]

    def _margin(self, request: AdmissionRequest, now_s: float) -> float:
        return self._fit_margin * self.context.demand.of(request).margins[request.is_under_share].at(now_s)

    def _overtaking_of(self, request: AdmissionRequest, now_s: float) -> float:
        """The share of the time until it is due that will go to later arrivals."""
        if request.state is RequestState.WAITING and request.give_up_s > request.ttft_deadline_s:
            return 0.0  # a waiter that would be refused is not given up on for arrivals that may never come
        left_s, rank = request.due_s - now_s, request.rank
        if request.standing.promoted or request.is_under_share or not request.has_ttft_deadline:
            return self._overtaking[rank]
        passing = 0.0
        for each in self._demands:
            if each.priority == rank and each.budget_s < left_s:
                passing += each.share * (1 - each.budget_s / left_s)
        return self._overtaking[rank] + passing / self.context.replicas

    def _expected_tpot_s(self, step: StepTimes, passed_s: float, reply_tokens: float) -> float:
        prefill_share = min(self._overtaking[-1], step.prefill_share) * (1 + step.surcharge_s / step.prefill_s)
        return min((step.decode_s + passed_s / reply_tokens) / (1 - prefill_share), step.whole_s)


def stretch_of(prefill_share: float, overtaking_share: float) -> float:
    return 1 / max(1 - overtaking_share / prefill_share, LEAST_PREFILL_SHARE)
