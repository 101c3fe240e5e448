"""One backend's admission queue: its waiters, its replicas, and the test of whether a request may start or wait."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from kvgate.costs.pacing import Overdraft
from kvgate.policies import attainment
from kvgate.policies.admission import messages
from kvgate.policies.admission.balancer import ReplicaChoice, choose, shortlist
from kvgate.policies.admission.capacity import ForecastContext, can_keep_tpot
from kvgate.policies.admission.constraints import KVCap, Owner, SloConstraints, WaitReason, owners_of, tpot_target_s
from kvgate.policies.admission.demand import Demand
from kvgate.policies.admission.error_budget import CLOSE_CALL
from kvgate.policies.admission.fair_queue import Backlog
from kvgate.policies.admission.forecast import BREAKS_TTFT, Contention, Forecaster
from kvgate.policies.admission.peers import SYNC_INTERVAL_S, PeerWaiter
from kvgate.policies.admission.pool import Replica, ReplicaPool
from kvgate.policies.admission.replica_load import PrefillOrder
from kvgate.policies.admission.request import AdmissionRequest, Estimate, RequestState
from kvgate.policies.admission.session_demand import SessionDemand
from kvgate.policies.admission.waiting import WaitQueue
from kvgate.policies.decisions import Reason, Ruling

_NO_BACKLOG = Backlog()
_BACKING_OFF = WaitReason(Reason.BACKEND_BUSY, None, "the server has just failed or said that it is busy")
_PEER_AHEAD = WaitReason(Reason.BACKEND_BUSY, None, "a request at another gateway is ahead of it")


class Placement(NamedTuple):
    """A decision to accept, delay or refuse a request, which the controller has yet to carry out."""

    ruling: Ruling
    request: AdmissionRequest  # a copy, if the decision changes its terms
    estimate: Estimate
    replica: Replica | None = None  # always given with an accept
    wait_reason: WaitReason | None = None


class BackendQueue:
    """One wait queue in front of a pool of replicas. The methods before `enqueue` are queries."""

    def __init__(self, name: str, constraints: SloConstraints) -> None:
        self.name = name
        self.constraints = constraints
        self.pool = ReplicaPool()
        self.waiting = WaitQueue()
        self.demand = Demand()
        self.sessions = SessionDemand()
        self.outage: str | None = None  # why its last replica went down
        self.peer_waiters: list[PeerWaiter] = []
        self._context = ForecastContext(self.demand, constraints, 1)

    @property
    def up(self) -> bool:
        return self.pool.up

    @property
    def idle(self) -> bool:
        """The batch lane does not count: it yields to anyone."""
        return not (self.pool.running or self.waiting.contenders)

    def down(self) -> Ruling:
        return messages.backend_down(self.name, self.outage)

    def forecaster(self, replica: Replica, now_s: float) -> Forecaster:
        if self._context.constraints is not self.constraints or self._context.replicas != len(self.pool.members):
            self._context = ForecastContext(self.demand, self.constraints, len(self.pool.members))
        return replica.forecaster(self._context, now_s)

    def estimate(self, request: AdmissionRequest, replica: Replica | None = None) -> Estimate:
        """The request's cost and targets on the given replica, or on the first."""
        load, candidate = (replica or self.pool.members[0]).load, request.candidate
        cached_tokens, prefill_s = load.prefill_of(candidate)
        demand = self.demand.of(request)
        reply_tokens = demand.tokens_to_come(candidate.max_tokens)
        all_replies = candidate.sequences * reply_tokens
        decode_s = load.costs.of_decodes(candidate.sequences, candidate.n * candidate.prompt_tokens + all_replies / 2)
        total_tokens, due_s = candidate.prompt_tokens + all_replies, request.due_s
        if request.standing.observed:
            return Estimate(cached_tokens, prefill_s, reply_tokens, total_tokens, decode_s, due_s)
        tpot_s = tpot_target_s(request.classified.traffic_class.p95_tpot_ms)
        # Holding others back for a TPOT that it would miss even alone helps nobody.
        if request.in_batch_lane or not can_keep_tpot(tpot_s, decode_s, load.costs):
            tpot_s = inf
        tpot_s *= demand.error_budget.tpot_share
        pacing = tpot_s, self.constraints.max_prefill_s(load.costs), demand.least_tokens(candidate.max_tokens)
        return Estimate(cached_tokens, prefill_s, reply_tokens, total_tokens, decode_s, due_s, *pacing)

    def evaluate(self, request: AdmissionRequest, now_s: float, may_wait: bool) -> Placement:
        """Whether to accept, delay or refuse a request that is neither waiting nor running."""
        if not self.up:
            return Placement(self.down(), request, request.estimate)
        choice = self.choose_on_arrival(request, now_s)
        forecast, wait_reason = choice.since_arrival(request, now_s), choice.forecast.wait_reason
        if not (request.has_waited or request.turn.is_protected) and self._is_above_guard(request, now_s):
            ruling = messages.above_guard(self.pool.pressure_percent, self.constraints.guard_percent, forecast)
        elif wait_reason and not may_wait:
            ruling = messages.may_not_wait(request, wait_reason, forecast)
        elif refusal := self.refusal_if_late(request, choice, now_s, cautious=True):
            ruling = refusal
        elif wait_reason:
            ruling = messages.delayed(request, wait_reason, forecast)
        else:
            ruling = messages.accepted(request, forecast)
        return Placement(ruling, request, choice.estimate, choice.replica, wait_reason)

    def choose_on_arrival(self, request: AdmissionRequest, now_s: float) -> ReplicaChoice:
        """The best replica for a request that would join the queue now."""
        estimate, promoted, ahead = self.estimate(request), request.standing.promoted, self.promoted_ahead_of(request)
        contention = Contention(ahead, self.capped_by(request, estimate))
        if self.waiting.contenders and not promoted:
            ahead = ahead.plus(self.waiting.ready.ahead_of(request, estimate))
            # A later turn cannot be refused for them, and would pass them all the same.
            passed = () if request.turn.is_protected else self.waiting.share_queue(request).passed_by(request, estimate)
            contention = contention._replace(ahead=ahead, passed=passed)
        return self.choose_replica(request, estimate, contention, now_s)

    def choose_replica(
        self, request: AdmissionRequest, estimate: Estimate, contention: Contention, now_s: float
    ) -> ReplicaChoice:
        """The best replica for a request with this much ahead of it, which all the replicas share."""
        members = self.pool.members
        if (count := len(members)) > 1:
            contention = contention.shared_by(count)
        choices, yields = [], self._yields_to_peer(request, estimate, now_s)
        for replica in shortlist(request, members, now_s):
            if count > 1:
                estimate = self.estimate(request, replica)
            forecast = None if contention.capped or contention.ahead.requests else replica.forecast_if_unloaded(request)
            forecast = forecast or self.forecaster(replica, now_s).forecast(request, estimate, contention, now_s)
            if (paused_s := replica.paused_until_s(request) - now_s) > 0:
                forecast.postpone(paused_s, _BACKING_OFF)
            if yields:
                forecast.postpone(SYNC_INTERVAL_S, _PEER_AHEAD)
            choices.append(ReplicaChoice(replica, estimate, forecast))
        best = choices[0] if len(choices) == 1 else choose(request, choices, now_s)
        if len(choices) > 1 and now_s + best.forecast.cautious_ttft_s > request.ttft_deadline_s:
            return next((choice for choice in (best, *choices) if choice.is_trial(now_s)), best)
        return best

    def refusal_if_late(
        self, request: AdmissionRequest, choice: ReplicaChoice, now_s: float, cautious: bool
    ) -> Ruling | None:
        """A refusal if the request would miss its deadline, its TTFT budget or its limit on waiting.

        Being admitted is `cautious`, and needs the class's margin. After that the request is as a rule kept even if it
        will be somewhat late, so that refusals come at once.
        """
        replica, estimate, forecast = choice
        others_waiting = self.waiting.contenders - (request.state is RequestState.WAITING)
        is_alone = replica.load.is_unused and not others_waiting and replica.paused_until_s(request) <= now_s
        if request.classified.deadline_ms is not None:
            # A class's own limit, which a caller who states none gets, says little of a reply's length.
            unstated = request.candidate.max_tokens >= request.classified.traffic_class.max_output_tokens
            tokens = 1 if unstated and not self.demand.of(request).knows_replies else estimate.reply_tokens
            takes_s = forecast.ttft_s + (tokens - 1) * forecast.tpot_s
            if choice.is_trial(now_s):
                takes_s = replica.load.cost_age.at_best_s(takes_s, replica.load.costs)
            if now_s + takes_s > request.deadline_s:
                shown, is_futile = choice.since_arrival(request, now_s), is_alone and not request.has_waited
                return messages.deadline_unreachable(request, estimate.reply_tokens, shown, is_futile)
        if cautious:
            is_late = now_s + forecast.cautious_ttft_s > request.ttft_deadline_s
        else:
            is_late = now_s + forecast.ttft_s > self.give_up_s(request)
        if not (is_late or forecast.wait_reason) or request.standing.demoted or is_alone or choice.is_trial(now_s):
            return None
        if is_late:
            cautious_ms = 1000 * (now_s + forecast.cautious_ttft_s - request.arrived_s)
            shown = choice.since_arrival(request, now_s)
            return messages.budget_unreachable(request, forecast.wait_reason, shown, cautious_ms)
        has_limit = not request.is_patient or forecast.wait_reason is _BACKING_OFF
        if has_limit and forecast.wait_reason and now_s + forecast.wait_s > request.queue_deadline_s:
            return messages.wait_too_long(request, choice.since_arrival(request, now_s))
        return None

    def give_up_s(self, request: AdmissionRequest) -> float:
        """When a first token would be too late to keep a waiter for."""
        return request.ttft_deadline_s if self.demand.of(request).late_refusals.are_allowed else request.give_up_s

    def first_waiter(self, now_s: float) -> PeerWaiter | None:
        """The waiter that other gateways are asked to make way for."""
        request, replicas = self.waiting.promoted or next(iter(self.waiting.ready), None), self._usable_replicas(now_s)
        if request and replicas and now_s >= request.arrived_s + SYNC_INTERVAL_S:
            lead = self.waiting.share_queue(request).lead_of(request, request.estimate)
            return PeerWaiter.of(request, request.estimate, lead, replicas, now_s)
        return None

    def is_moving(self, request: AdmissionRequest, now_s: float) -> bool:
        """Whether a waiter's turn will come: its class is being served at its priority, or it has the next room."""
        if request in self.waiting.paused:
            return False
        if request.standing.promoted and self.pool.running:
            return True
        name, priority = request.classified.traffic_class.name, request.classified.priority
        if now_s < self.demand.of(request).started_s[priority] + request.max_wait_s:
            return True
        running = (other.classified for other in self.pool.requests())
        return any(other.priority == priority and other.traffic_class.name == name for other in running)

    def is_under_share(self, request: AdmissionRequest) -> bool:
        return self.waiting.share_queue(request).is_under_share(request.tenant)

    def may_promote(self, request: AdmissionRequest, now_s: float) -> bool:
        """Whether its class is being starved. Only one promoted request at a time may be short of its first token."""
        if self.waiting.promoted or not self.demand.is_starved(request, now_s):
            return False
        return not any(other.standing.promoted and other.usage.first_token_s is None for other in self.pool.requests())

    def capped_by(self, request: AdmissionRequest, estimate: Estimate) -> tuple[KVCap, Backlog] | None:
        """The KV cap that would hold an arrival back, and the waiters that it holds ahead of the arrival."""
        for cap in self.pool.kv_caps_of(request):
            parked = self.waiting.parked.get(cap.owner)
            ahead = parked.ahead_of(request, estimate) if parked else Backlog()
            if ahead.requests or self.pool.spare_under(cap) < self.pool.worst_blocks(request):
                return cap, ahead
        return None

    def promoted_ahead_of(self, request: AdmissionRequest) -> Backlog:
        """The work of the promoted waiter, as far as this request must wait for it."""
        promoted = self.waiting.promoted
        if promoted is None or promoted is request:
            return _NO_BACKLOG
        if request.rank >= promoted.classified.priority:
            return Backlog.of(promoted)
        # Higher priorities pause for it only when they alone are in its way, and still overtake its prefill.
        in_its_way = (other.classified.priority >= promoted.classified.priority for other in self.pool.requests())
        return Backlog() if any(in_its_way) else Backlog.of(promoted)._replace(prefill_s=0.0)

    def own_pause_until_s(self, request: AdmissionRequest, now_s: float) -> float:
        """Until when every replica is paused for this request or its tenant in particular."""
        until_s = inf
        for replica in self.pool.members:
            if (until_s := min(until_s, replica.own_pause_until_s(request))) <= now_s:
                break
        return until_s

    def service_time_s(self, request: AdmissionRequest, estimate: Estimate, now_s: float) -> float:
        """The time between two such requests at which the whole pool keeps up, as busy as it is."""
        members = self.pool.members
        return self.forecaster(members[0], now_s).time_for(estimate.work_s, request.classified.priority) / len(members)

    def enqueue(self, request: AdmissionRequest, now_s: float) -> None:
        request.enqueue()
        self._add_waiter(request, now_s)

    def requeue(self, request: AdmissionRequest, now_s: float) -> None:
        """Moves a waiter to the part of the queue where it belongs now."""
        self.waiting.remove(request)
        self._add_waiter(request, now_s)
        for owner in owners_of(request.classified):  # it may have been unparked in another's place
            self._unpark(owner)

    def resume_paused(self, now_s: float) -> None:
        for request in [request for request, until_s in self.waiting.paused.items() if until_s <= now_s]:
            self.requeue(request, now_s)

    def park(self, request: AdmissionRequest, owner: Owner) -> None:
        self.waiting.remove(request)
        self.waiting.add(request, owner)
        for other in set(owners_of(request.classified)) - {owner}:  # it may have been unparked in another's place
            self._unpark(other)

    def start(self, request: AdmissionRequest, replica: Replica, now_s: float, ids: Iterator[int]) -> None:
        """Counts a request as running on the replica. Its children, if it needs any, take the next `ids`."""
        if request.state is RequestState.WAITING:
            self.waiting.remove(request)
        is_just_placed = request.state is RequestState.PLACING and not request.in_batch_lane  # so on this replica
        estimate = request.estimate if is_just_placed else self.estimate(request, replica)
        if estimate.prefill_s > min(request.give_up_s - now_s, request.ttft_deadline_s - request.arrived_s):
            request.demote()
            estimate = self.estimate(request, replica)
        if replica.load.spec.prefill_order is PrefillOrder.BY_BUDGET and request.has_ttft_deadline:
            estimate = replace(estimate, overdraft=self._overdraft(request, estimate, replica, now_s))
        if not request.in_batch_lane:
            self.demand.observe_lull(not (request.has_waited or replica.load.has_backlog))
        request.start(replica.name, estimate, now_s)
        if prompts := request.candidate.prompts:
            request.split(ids, replica.load.limits, [replica.load.cached_tokens(prompt) for prompt in prompts])
        self.waiting.share_queue(request).charge_start(request)
        self.pool.add(request)
        if not request.in_batch_lane:
            self.demand.observe_start(request, self.pool.blocks_by_owner[owners_of(request.classified)[0]], now_s)

    def remove(self, request: AdmissionRequest) -> None:
        """Frees all that a waiting or running request holds. The caller then changes its state."""
        if request.state is RequestState.WAITING:
            self.waiting.remove(request)
        else:
            self.pool.remove(request)
            request.gather()
            self.waiting.share_queue(request).charge_end(request)
            for each in request.sequences:
                self.demand.of(request).observe_reply(each.usage.generated_tokens, each.usage.stopped)
        if self.waiting.parked:
            for owner in owners_of(request.classified):
                self._unpark(owner)
        if self.idle:
            for queue in self.waiting.ready.by_priority:
                queue.forget_idle_tenants()
            self.demand.forget_refusals()

    def note_served(self, request: AdmissionRequest, now_s: float) -> None:
        """Learns from a request that has had a token whether it kept its budgets."""
        first_token_s, demand = request.usage.first_token_s, self.demand.of(request)
        if first_token_s is None or request.in_batch_lane or request.standing.observed:
            return
        demand.observe_ttft(request, first_token_s, now_s)
        if attainment.within_budget(request):
            demand.error_budget.observe_hit()
        else:
            was_paced = request.estimate.tpot_target_s < inf
            demand.error_budget.observe_miss(was_slow=was_paced and not attainment.keeps_tpot(request))

    def note_refusal(self, request: AdmissionRequest, reason: Reason | None, retry_in_s: float, now_s: float) -> None:
        """Learns from a refusal for lack of room: books its retry, and charges its class's error budget."""
        if reason in (Reason.BACKEND_UNAVAILABLE, Reason.DEADLINE_UNREACHABLE) or request.in_batch_lane or self.idle:
            return
        if self.own_pause_until_s(request, now_s) > now_s:  # so it says nothing of the room for others
            return
        demand, estimate = self.demand.of(request), request.estimate
        self.demand.refused_classes.add(demand)
        demand.error_budget.observe_miss()
        was_admitted = request.has_waited or request.started_s is not None
        demand.late_refusals.observe(was_late=was_admitted)
        if was_admitted:
            demand.observe_ttft(request, inf, now_s)
        # Others need not make way for one that more room would not have helped.
        if request.arrived_s + estimate.prefill_s < request.ttft_deadline_s and not self.capped_by(request, estimate):
            self.demand.observe_crowded_out(request, now_s)
        if request.wait_reason is BREAKS_TTFT:  # or the requests that it made way for would be let in more readily
            self.demand.observe_prefill(request, now_s)
        demand.retries.book(request.tenant, retry_in_s, self.service_time_s(request, estimate, now_s), now_s)

        # Shorter replies help only where replies are a fair part of the cost.
        floor, reply_s = request.classified.traffic_class.min_output_tokens, estimate.decode_s * estimate.reply_tokens
        if floor is not None and (3 * reply_s > estimate.prefill_s or reason is Reason.KV_PRESSURE):
            demand.reply_caps[self.is_under_share(request)].shrink(estimate.reply_tokens, floor, now_s)

    def _overdraft(self, request: AdmissionRequest, estimate: Estimate, replica: Replica, now_s: float) -> Overdraft:
        """No reply is put at risk for a prompt that has time to spare and nobody behind it."""
        forecaster = self.forecaster(replica, now_s)
        overdraft = forecaster.context.overdraft(request.rank, now_s)
        paced_s = forecaster.time_for(replica.load.backlog_s + estimate.prefill_s, request.rank)
        if self.waiting.contenders or paced_s > CLOSE_CALL * (request.ttft_deadline_s - now_s):
            return overdraft
        return overdraft._replace(usual_s=min(overdraft.usual_s, 0.0))

    def _add_waiter(self, request: AdmissionRequest, now_s: float) -> None:
        if (until_s := self.own_pause_until_s(request, now_s)) > now_s:
            self.waiting.pause(request, until_s)
        else:
            capped = self.capped_by(request, request.estimate)
            self.waiting.add(request, capped[0].owner if capped else None)

    def _usable_replicas(self, now_s: float) -> int:
        return sum(replica.takes_work and replica.backoff.paused_until_s <= now_s for replica in self.pool.members)

    def _yields_to_peer(self, request: AdmissionRequest, estimate: Estimate, now_s: float) -> bool:
        if not self.peer_waiters or request.standing.promoted:
            return False
        lead = self.waiting.share_queue(request).lead_of(request, estimate)
        own = PeerWaiter.of(request, estimate, lead, self._usable_replicas(now_s), now_s)
        return own.must_yield(lead, self.peer_waiters)

    def _is_above_guard(self, request: AdmissionRequest, now_s: float) -> bool:
        if self.constraints.guard_percent is None or self.pool.pressure_percent <= self.constraints.guard_percent:
            return False
        return all(self.forecaster(r, now_s).capacity.is_above_guard(request.rank, now_s) for r in self.pool.members)

    def _unpark(self, owner: Owner) -> None:
        """Lets out as many waiters as fit under the owner's cap. Any that do not at their turn are parked again."""
        wanted = 0
        while parked := self.waiting.parked.get(owner):
            request = next(iter(parked))
            [cap] = [cap for cap in self.pool.kv_caps_of(request) if cap.owner == owner]
            wanted += self.pool.worst_blocks(request)
            if wanted > min(self.pool.spare_under(cap), max(cap.blocks, self.pool.worst_blocks(request))):
                return
            queue = self.waiting.queue_holding(request)
            self.waiting.remove(request)
            queue.charge_start(request)
            self.waiting.add(request)
