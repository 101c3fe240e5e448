"""The five decisions, in the order in which they are tried. Only the ticket changes here, so a preview is safe."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvgate.policies.admission import wording
from kvgate.policies.admission.gate import Gate
from kvgate.policies.admission.lane import find_spare_room
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.contract.model import BATCH_LANE, QueuePolicy
from kvgate.policies.decisions import Decision, Reason, Ruling

_FAR_OVER_SHARE = 3  # times as many running requests for its weight


def place(ticket: Ticket, gates: Mapping[str, Gate], now_s: float) -> Ruling:
    """Returns ACCEPT, DELAY or REFUSE, having noted any route or reduction on the ticket."""
    gate = gates[ticket.form.backend]
    if ticket.order.batch:
        return _join_lane(ticket, gate, now_s)
    if (floor := ticket.order.traffic_class.min_output_tokens) is not None:
        gate.estimate(ticket)
        cap = max(floor, gate.demand.of(ticket).reply_caps[gate.is_under_share(ticket)].at(now_s))
        if cap < ticket.form.max_tokens:
            ticket.rulings.append(wording.reduced(ticket, ticket.form.max_tokens, int(cap), Reason.BACKEND_BUSY))
            ticket.form = replace(ticket.form, max_tokens=int(cap))
    ruling = _displace(ticket, gate, now_s) or gate.judge(ticket, now_s, _may_wait(ticket))
    return rescue(ticket, ruling, gates, now_s) if ruling.decision is Decision.REFUSE else ruling


def place_again(ticket: Ticket, gates: Mapping[str, Gate], now_s: float) -> Ruling:
    """For one that a replica gave back. It was accepted, so it may wait whatever its class's queue_policy."""
    ticket.has_waited = True
    ruling = gates[ticket.form.backend].judge(ticket, now_s, may_wait=True)
    return rescue(ticket, ruling, gates, now_s) if ruling.decision is Decision.REFUSE else ruling


def rescue(ticket: Ticket, refusal: Ruling, gates: Mapping[str, Gate], now_s: float) -> Ruling:
    """Whatever else the contract allows for a request that its backend would refuse."""
    if ticket.in_batch_lane:
        return refusal
    gate = gates[ticket.form.backend]
    if ticket.has_waited and now_s >= ticket.gives_up_s:
        return _route(ticket, refusal, gates, now_s) or refusal
    return (
        _favour(ticket, refusal, gate, now_s)
        or _route(ticket, refusal, gates, now_s)
        or _shorten_reply(ticket, refusal, gate, now_s)
        or _let_run_late(ticket, refusal, gate, now_s)
        or wording.unrouted(ticket, refusal)
    )


def may_favour(ticket: Ticket, gate: Gate, now_s: float) -> bool:
    """One request at a time, of a class that gets next to nothing."""
    if gate.waiting.favoured or not gate.demand.is_starved(ticket, now_s):
        return False
    return not any(other.favoured and other.first_token_s is None for other in gate.pool.tickets())


def _try(ticket: Ticket, gate: Gate, now_s: float, **changes: Any) -> Ruling | None:
    """Makes the changes to the ticket only if the gate would then take it."""
    trial = replace(ticket, **changes)
    ruling = gate.judge(trial, now_s, _may_wait(trial))
    if ruling.decision is Decision.REFUSE:
        return None
    for name, value in changes.items():
        setattr(ticket, name, value)
    ticket.replica = trial.replica
    gate.estimate(ticket, gate.pool.replicas[trial.replica])
    return ruling


def _displace(ticket: Ticket, gate: Gate, now_s: float) -> Ruling | None:
    """A flood keeps the backend's own queue full too, and a modest tenant's tight budget cannot wait even for that."""
    if not (ticket.has_ttft_promise and gate.is_under_share(ticket)):
        return None
    peers = [other for other in gate.pool.tickets() if other.rank == ticket.rank]
    running = Counter(other.order.caller.tenant for other in [*peers, ticket])

    def share(of: Ticket) -> float:
        return running[of.order.caller.tenant] / of.order.caller.terms.weight

    in_its_way = [
        other for other in peers if other.prefilling and other.order.caller.tenant != ticket.order.caller.tenant
    ]
    if in_its_way and all(share(o) >= _FAR_OVER_SHARE * share(ticket) and not o.favoured for o in in_its_way):
        return _try(ticket, gate, now_s, displaces=True)
    return None


def _favour(ticket: Ticket, refusal: Ruling, gate: Gate, now_s: float) -> Ruling | None:
    """The minimum share: a starved class's request runs with the top priority, against its own deadline."""
    if refusal.reason is Reason.BUDGET_UNREACHABLE and may_favour(ticket, gate, now_s) and not gate.held_by(ticket):
        return _try(ticket, gate, now_s, favoured=True)
    return None


def _route(ticket: Ticket, refusal: Ruling, gates: Mapping[str, Gate], now_s: float) -> Ruling | None:
    for tried, form in enumerate(ticket.order.routes[ticket.routes_tried :], ticket.routes_tried + 1):
        if form:
            ruling = _try(ticket, gates[form.backend], now_s, form=form, routes_tried=tried)
        else:
            ruling = _enter_lane(ticket, gates[ticket.order.home.backend], now_s)
        if ruling:
            # What was cut to fit the last backend no longer applies.
            ticket.rulings = [earlier for earlier in ticket.rulings if earlier.decision is not Decision.REDUCE]
            ticket.rulings.append(
                wording.routed(ticket, form.backend if form else BATCH_LANE, refusal, ruling.forecast)
            )
            ticket.rulings += [own for own in ticket.form.rulings if own.decision is Decision.REDUCE]
            return ruling
    return None


def _enter_lane(ticket: Ticket, gate: Gate, now_s: float) -> Ruling | None:
    """Spare capacity is no cure for a deadline."""
    if not gate.up or ticket.order.deadline_ms is not None:
        return None
    ticket.form, ticket.in_batch_lane = ticket.order.home, True
    return _join_lane(ticket, gate, now_s)


def _join_lane(ticket: Ticket, gate: Gate, now_s: float) -> Ruling:
    gate.estimate(ticket)
    is_next = gate.up and not (gate.waiting.contenders or gate.waiting.lane)
    return wording.in_lane(is_next and find_spare_room(gate, ticket, now_s))


def _shorten_reply(ticket: Ticket, refusal: Ruling, gate: Gate, now_s: float) -> Ruling | None:
    floor = ticket.order.traffic_class.min_output_tokens
    before = max_tokens = ticket.form.max_tokens
    while floor is not None and max_tokens > floor:
        max_tokens = max(floor, max_tokens // 2)
        if ruling := _try(ticket, gate, now_s, form=replace(ticket.form, max_tokens=max_tokens)):
            reason = Reason.BACKEND_BUSY if refusal.reason is Reason.QUEUE_FULL else refusal.reason
            ticket.rulings.append(wording.reduced(ticket, before, max_tokens, reason))
            return ruling
    return None


def _let_run_late(ticket: Ticket, refusal: Ruling, gate: Gate, now_s: float) -> Ruling | None:
    """Only a TTFT budget ends a wait early, and `max_queue_ms` says that late is better than refused."""
    traffic_class = ticket.order.traffic_class
    if traffic_class.p95_ttft_ms is not None and traffic_class.max_queue_ms is None:
        return None
    if refusal.reason is Reason.BACKEND_UNAVAILABLE and ticket.has_waited and not ticket.relegated:
        ticket.relegated = True
        return replace(refusal, decision=Decision.DELAY)
    return _try(ticket, gate, now_s, relegated=True) if refusal.reason is Reason.BUDGET_UNREACHABLE else None


def _may_wait(ticket: Ticket) -> bool:
    waits = ticket.order.traffic_class.queue_policy in (QueuePolicy.DELAY, QueuePolicy.DELAY_OR_ROUTE)
    return waits or ticket.routes_tried > 0
