"""Placement under `mode: observe`: the request starts at once, and what enforcing would have done is only noted.

The usual placement is asked about a copy on the contract's terms, and its answer is kept as `would`. That answer is for
the load that the request really meets, which includes the requests that enforcing would have refused. So in a lasting
overload it says which requests were bound to be late. Only a simulation can say how few refusals would have done.

The request itself has no budgets as far as any backend knows. It runs at the normal priority, in order of arrival.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvgate.policies.admission import messages, placement
from kvgate.policies.admission.backend_queue import BackendQueue, Placement
from kvgate.policies.admission.forecast import Contention
from kvgate.policies.admission.request import USUAL_STANDING, AdmissionRequest
from kvgate.policies.decisions import Decision, Ruling


def rulings_if_enforced(
    request: AdmissionRequest, queues: Mapping[str, BackendQueue], now_s: float
) -> Sequence[Ruling]:
    """Those that an arrival would get now."""
    classified = request.classified
    rulings = [*classified.primary.rulings, *classified.would]
    if refusal := next((ruling for ruling in rulings if ruling.decision is Decision.REFUSE), None):
        return [refusal]
    classified = replace(classified, traffic_class=classified.class_if_enforced or classified.traffic_class)
    copy = replace(
        request, classified=classified, candidate=classified.primary, rulings=rulings, standing=USUAL_STANDING
    )
    placed = placement.place(copy, queues, now_s)
    placed.request.note_ruling(placed.ruling)
    return placed.request.rulings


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
