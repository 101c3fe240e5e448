"""The placement policy: which of the five decisions a request gets, and when a refused one should retry.

A request is accepted or delayed if its own backend can serve it in time. Otherwise the fallbacks that its class allows
are tried in this order: promotion of a starved class, each `route_to` target, a shorter reply, and running late. It is
refused if none of them would work. Each fallback is tried on a copy, so nothing here changes a request or a queue.

A first turn for which `sessions` has no room can only be routed. A later turn runs late before any other fallback but
promotion, since its KV is where it is.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from kvgate.policies.admission import messages, sessions
from kvgate.policies.admission.backend_queue import BackendQueue, Placement
from kvgate.policies.admission.batch_lane import spare_replica
from kvgate.policies.admission.demand import MAX_RETRY_AFTER_S
from kvgate.policies.admission.request import USUAL_STANDING, AdmissionRequest
from kvgate.policies.contract.model import BATCH_LANE, QueuePolicy
from kvgate.policies.decisions import Decision, Reason, Ruling

_FAR_OVER_SHARE = 3  # times as many running requests for its weight
_MIN_RETRY_AFTER_S = 0.05
_RESTART_RETRY_AFTER_S = 5.0

_Queues = Mapping[str, BackendQueue]


def place(request: AdmissionRequest, queues: _Queues, now_s: float) -> Placement:
    """Decides on an arrival. A route or a reduction is among the rulings of the placement's request."""
    request = _follow_session(request, queues)
    queue = queues[request.candidate.backend]
    if request.classified.batch:
        return _join_lane(request, queue, now_s)
    if not queue.up:  # it will get no other estimate, and its work still counts as demand
        request = replace(request, estimate=queue.estimate(request))
    if refusal := sessions.refusal_if_full(request, queue, now_s):
        refused = Placement(refusal, request, queue.estimate(request))
        return _route(request, refusal, queues, now_s) or refused._replace(ruling=messages.unrouted(request, refusal))
    if (floor := request.classified.traffic_class.min_output_tokens) is not None:
        cap = max(floor, queue.demand.of(request).reply_caps[queue.is_under_share(request)].at(now_s))
        if cap < request.candidate.max_tokens:
            request = _reduced(request, int(cap), Reason.BACKEND_BUSY)
    placed = _expedite(request, queue, now_s) or queue.evaluate(request, now_s, _may_wait(request))
    return fall_back(placed, queues, now_s) if placed.ruling.decision is Decision.REFUSE else placed


def place_again(request: AdmissionRequest, queues: _Queues, now_s: float) -> Placement:
    """Decides on a request that a replica gave back. It was accepted, so it may wait whatever its queue_policy."""
    if request.in_batch_lane:
        return Placement(messages.in_lane(starts_now=False), request, request.estimate)
    placed = queues[request.candidate.backend].evaluate(request, now_s, may_wait=True)
    return fall_back(placed, queues, now_s) if placed.ruling.decision is Decision.REFUSE else placed


def fall_back(refused: Placement, queues: _Queues, now_s: float) -> Placement:
    """The first fallback that works for a request that its backend would refuse, or else the refusal."""
    refusal, request = refused.ruling, refused.request
    if request.in_batch_lane:
        return refused
    queue = queues[request.candidate.backend]
    if request.has_waited and now_s >= request.queue_deadline_s:
        placed = _route(request, refusal, queues, now_s) or refused
    else:
        placed = (
            _promote(refused, queue, now_s)
            or (_demote(refused, queue, now_s) if request.turn.is_protected and queue.up else None)
            or _route(request, refusal, queues, now_s)
            or _shorten_reply(request, refusal, queue, now_s)
            or _demote(refused, queue, now_s)
            or refused._replace(ruling=messages.unrouted(request, refusal))
        )
    return placed._replace(wait_reason=refused.wait_reason)


def retry_after_s(request: AdmissionRequest, refusal: Ruling, queue: BackendQueue, now_s: float) -> float:
    """The time until the work now in a refused request's way is done, and that of those refused before it."""
    if refusal.reason is Reason.BACKEND_UNAVAILABLE:
        return max(_RESTART_RETRY_AFTER_S, request.retry_at_s - now_s)
    if request.in_batch_lane:
        return MAX_RETRY_AFTER_S
    retry = replace(request, arrived_s=now_s, standing=USUAL_STANDING)
    replica, estimate, forecast = queue.choose_on_arrival(retry, now_s)
    clear_in_s = forecast.wait_s
    if now_s + forecast.cautious_ttft_s - forecast.wait_s > retry.ttft_deadline_s:  # even with nobody ahead
        clear_in_s = max(clear_in_s, queue.forecaster(replica, now_s).time_to_speed_up_s(retry, estimate))
    service_s, retries = queue.service_time_s(retry, estimate, now_s), queue.demand.of(request).retries
    return retries.wait_s(request.tenant, max(clear_in_s, _MIN_RETRY_AFTER_S), service_s, now_s)


def _follow_session(request: AdmissionRequest, queues: _Queues) -> AdmissionRequest:
    """A turn of a session that has been routed starts from that target, for as long as it is up."""
    for tried, candidate in enumerate(request.classified.routes, 1):
        if candidate and candidate.backend == request.turn.backend and queues[candidate.backend].up:
            trial = replace(request, candidate=candidate, standing=replace(request.standing, routes_tried=tried))
            return _rerouted(trial, messages.follows_session(request, candidate.backend))
    return request


def _rerouted(request: AdmissionRequest, route: Ruling) -> AdmissionRequest:
    """What was cut to fit the last backend does not apply to its new one."""
    rulings = [earlier for earlier in request.rulings if earlier.decision is not Decision.REDUCE]
    cuts = [own for own in request.candidate.rulings if own.decision is Decision.REDUCE]
    return replace(request, rulings=[*rulings, route, *cuts])


def _try(trial: AdmissionRequest, queue: BackendQueue, now_s: float) -> Placement | None:
    """None if the queue would refuse it. A request keeps only the wait reason that it met on its usual terms."""
    placed = queue.evaluate(trial, now_s, _may_wait(trial))
    return None if placed.ruling.decision is Decision.REFUSE else placed._replace(wait_reason=None)


def _expedite(request: AdmissionRequest, queue: BackendQueue, now_s: float) -> Placement | None:
    """A flood keeps the backend's own queue full too, and a modest tenant's tight budget cannot wait even for that."""
    if not (queue.is_under_share(request) and request.has_ttft_deadline):
        return None
    rank, tenant = request.rank, request.tenant
    same_rank = [other for other in queue.pool.requests() if other.rank == rank]
    in_its_way = [other for other in same_rank if other.prefilling and other.tenant != tenant]
    if not in_its_way:
        return None
    running = Counter([other.tenant for other in (*same_rank, request)])

    def share(of: AdmissionRequest) -> float:
        return running[of.tenant] / of.classified.caller.terms.weight

    if all(share(other) >= _FAR_OVER_SHARE * share(request) and not other.standing.promoted for other in in_its_way):
        return _try(replace(request, standing=replace(request.standing, expedited=True)), queue, now_s)
    return None


def _promote(refused: Placement, queue: BackendQueue, now_s: float) -> Placement | None:
    """The minimum share: a starved class's request runs with the top priority, against its own deadline."""
    request, is_late = refused.request, refused.ruling.reason is Reason.BUDGET_UNREACHABLE
    if is_late and queue.may_promote(request, now_s) and not queue.capped_by(request, refused.estimate):
        return _try(replace(request, standing=replace(request.standing, promoted=True)), queue, now_s)
    return None


def _route(request: AdmissionRequest, refusal: Ruling, queues: _Queues, now_s: float) -> Placement | None:
    classified, standing = request.classified, request.standing
    for tried, candidate in enumerate(classified.routes[standing.routes_tried :], standing.routes_tried + 1):
        placed = None
        if candidate:
            trial = replace(request, candidate=candidate, standing=replace(standing, routes_tried=tried))
            if not sessions.refusal_if_full(trial, queues[candidate.backend], now_s):
                placed = _try(trial, queues[candidate.backend], now_s)
        elif (queue := queues[classified.primary.backend]).up and classified.deadline_ms is None:
            # The batch lane, whose spare capacity would be no cure for a deadline.
            placed = _join_lane(replace(request, candidate=classified.primary, in_batch_lane=True), queue, now_s)
        if placed:
            target = candidate.backend if candidate else BATCH_LANE
            route = messages.routed(request, target, refusal, placed.ruling.forecast)
            return placed._replace(request=_rerouted(placed.request, route))
    return None


def _join_lane(request: AdmissionRequest, queue: BackendQueue, now_s: float) -> Placement:
    is_next = queue.up and not (queue.waiting.contenders or queue.waiting.batch_lane)
    replica = spare_replica(queue, request, now_s) if is_next else None
    return Placement(messages.in_lane(starts_now=replica is not None), request, queue.estimate(request), replica)


def _shorten_reply(request: AdmissionRequest, refusal: Ruling, queue: BackendQueue, now_s: float) -> Placement | None:
    floor, max_tokens = request.classified.traffic_class.min_output_tokens, request.candidate.max_tokens
    reason = Reason.BACKEND_BUSY if refusal.reason is Reason.QUEUE_FULL else refusal.reason
    while floor is not None and max_tokens > floor:
        max_tokens = max(floor, max_tokens // 2)
        if placed := _try(_reduced(request, max_tokens, reason), queue, now_s):
            return placed
    return None


def _reduced(request: AdmissionRequest, max_tokens: int, reason: Reason | None) -> AdmissionRequest:
    rulings = [*request.rulings, messages.reduced(request, max_tokens, reason)]
    return replace(request, candidate=replace(request.candidate, max_tokens=max_tokens), rulings=rulings)


def _demote(refused: Placement, queue: BackendQueue, now_s: float) -> Placement | None:
    """Lets it run late. Only a TTFT budget ends a wait early, and `max_queue_ms` says that late beats refused."""
    refusal, request = refused.ruling, refused.request
    traffic_class = request.classified.traffic_class
    if traffic_class.p95_ttft_ms is not None and traffic_class.max_queue_ms is None and not request.turn.is_protected:
        return None
    demoted = replace(request, standing=replace(request.standing, demoted=True))
    if refusal.reason is Reason.BACKEND_UNAVAILABLE and request.has_waited and not request.standing.demoted:
        waits = Placement(replace(refusal, decision=Decision.DELAY), demoted, refused.estimate)
        return None if queue.pool.fails_calls else waits
    return _try(demoted, queue, now_s) if refusal.reason is Reason.BUDGET_UNREACHABLE else None


def _may_wait(request: AdmissionRequest) -> bool:
    waits = request.classified.traffic_class.queue_policy in (QueuePolicy.DELAY, QueuePolicy.DELAY_OR_ROUTE)
    return waits or request.standing.routes_tried > 0
