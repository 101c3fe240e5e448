"""Placement under `mode: observe`: the request starts at once, and what enforcing would have done is only noted.

The usual placement is asked about a copy on the contract's terms, and its answer is kept as `would`. That answer is for
the load that the request really meets, which includes the requests that enforcing would have refused. So in a lasting
overload it says which requests were bound to be late. Only a simulation can say how few refusals would have done.

The request itself has no budgets as far as any backend knows. It runs at the normal priority, in order of arrival.
"""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter

from kvgate.policies.admission import messages, placement
from kvgate.policies.admission.backend_queue import BackendQueue, Placement
from kvgate.policies.admission.forecast import Contention
from kvgate.policies.admission.request import USUAL_STANDING, AdmissionRequest
from kvgate.policies.decisions import Decision


def place(request: AdmissionRequest, queues: Mapping[str, BackendQueue], now_s: float) -> Placement:
    """Notes on an arrival the rulings that it would get now, and passes it on."""
    classified = request.classified
    rulings = [*classified.primary.rulings, *classified.would]
    if refusal := next((ruling for ruling in rulings if ruling.decision is Decision.REFUSE), None):
        request.note_would([refusal])
        return pass_on(request, queues, now_s)
    if classified.class_if_enforced:
        classified = replace(classified, traffic_class=classified.class_if_enforced)
    copy = AdmissionRequest(request.id, classified, request.arrived_s, classified.primary, rulings)
    if request.is_preview:
        copy.note_preview()
    copy.note_share(is_under=request.is_under_share)
    copy.take_turn(request.turn)
    placed = placement.place(copy, queues, now_s)
    placed.request.note_ruling(placed.ruling)
    request.note_would(placed.request.rulings)
    if (forecast := placed.ruling.forecast) and _runs_alike(request, placed):
        estimate = queues[request.candidate.backend].estimate(request, placed.replica)
        return Placement(messages.passed_on(forecast), request, estimate, placed.replica)
    return pass_on(request, queues, now_s)


def _runs_alike(request: AdmissionRequest, enforced: Placement) -> bool:
    """Whether enforcing would have started the same work now, at the same priority, so that one forecast will do."""
    copy, sizes = enforced.request, attrgetter("backend", "prompt_tokens", "max_tokens")
    is_usual = enforced.ruling.decision is Decision.ACCEPT and copy.standing is USUAL_STANDING
    return is_usual and copy.rank == request.rank and sizes(copy.candidate) == sizes(request.candidate)


def pass_on(request: AdmissionRequest, queues: Mapping[str, BackendQueue], now_s: float) -> Placement:
    """Starts it on its own backend, or on a route target if that is down."""
    own = queues[request.candidate.backend]
    candidate = next(
        (each for each in (request.candidate, *request.classified.unchanged) if queues[each.backend].up), None
    )
    if candidate is None:
        return Placement(own.down(), request, own.estimate(request))
    if candidate is not request.candidate:
        route = messages.routed(request, candidate.backend, own.down(), None)
        request = replace(request, candidate=candidate, rulings=[route, *candidate.rulings])
    queue = queues[candidate.backend]
    choice = queue.choose_replica(request, queue.estimate(request), Contention(), now_s)
    return Placement(messages.passed_on(choice.since_arrival(request, now_s)), request, choice.estimate, choice.replica)
