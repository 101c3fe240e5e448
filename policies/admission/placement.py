"""The five decisions, in the order in which they are tried. Only the ticket changes here, so a preview is safe."""

from collections.abc import Mapping
from dataclasses import replace

from kvgate.policies.admission import wording
from kvgate.policies.admission.gate import Gate
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.contract.model import BATCH_LANE, QueuePolicy
from kvgate.policies.decisions import Decision, Reason, Ruling


def place(ticket: Ticket, gates: Mapping[str, Gate], now_s: float) -> Ruling:
    """Returns ACCEPT, DELAY or REFUSE, having noted any route or reduction on the ticket."""
    gate = gates[ticket.form.backend]
    floor = ticket.order.traffic_class.min_output_tokens
    if floor is not None and (cap := max(floor, gate.demand.of(ticket).reply_cap(now_s))) < ticket.form.max_tokens:
        _reduce(ticket, int(cap), Reason.BACKEND_BUSY)
    ruling = _displace(ticket, gate, now_s) or gate.judge(ticket, now_s, _may_wait(ticket))
    return rescue(ticket, ruling, gates, now_s) if ruling.decision is Decision.REFUSE else ruling


def rescue(ticket: Ticket, refusal: Ruling, gates: Mapping[str, Gate], now_s: float) -> Ruling:
    """Whatever else the contract allows for a request that its backend would refuse."""
    if ticket.in_batch_lane:
        return refusal
    gate = gates[ticket.form.backend]
    too_late = refusal.reason is Reason.BUDGET_UNREACHABLE and not _out_of_patience(ticket, now_s)
    return (
        (_favour(ticket, gate, now_s) if too_late else None)
        or _route(ticket, refusal, gates, now_s)
        or _shorten_reply(ticket, refusal, gate, now_s)
        or _let_run_late(ticket, refusal, gate, now_s)
        or refusal
    )


def _displace(ticket: Ticket, gate: Gate, now_s: float) -> Ruling | None:
    """A flood keeps the backend's own queue full too, and a tight budget cannot wait even for that."""
    if not (ticket.has_ttft_promise and gate.may_displace(ticket)):
        return None
    ticket.displaces = True
    ruling = _admitted(ticket, gate, now_s)
    ticket.displaces = ruling is not None
    return ruling


def _favour(ticket: Ticket, gate: Gate, now_s: float) -> Ruling | None:
    """The minimum share: a starved class's request runs with the top priority, against its own deadline."""
    if not gate.may_favour(ticket, now_s):
        return None
    ticket.favoured = True
    ruling = _admitted(ticket, gate, now_s)
    ticket.favoured = ruling is not None
    return ruling


def _route(ticket: Ticket, refusal: Ruling, gates: Mapping[str, Gate], now_s: float) -> Ruling | None:
    home, favoured = ticket.form, ticket.favoured
    ticket.favoured = False
    for tried, form in enumerate(ticket.order.routes[ticket.routes_tried :], ticket.routes_tried + 1):
        ticket.form = form or ticket.order.home
        gate = gates[ticket.form.backend]
        ruling = gate.judge(ticket, now_s, may_wait=True) if form else _lane(ticket, refusal, gate, now_s)
        if ruling.decision is not Decision.REFUSE:
            ticket.routes_tried = tried
            # What was cut to fit the last backend no longer applies.
            ticket.rulings = [earlier for earlier in ticket.rulings if earlier.decision is not Decision.REDUCE]
            ticket.rulings.append(
                wording.routed(ticket, form.backend if form else BATCH_LANE, refusal, ruling.forecast)
            )
            ticket.rulings += [own for own in ticket.form.rulings if own.decision is Decision.REDUCE]
            return ruling
    ticket.form, ticket.favoured = home, favoured
    return None


def _lane(ticket: Ticket, refusal: Ruling, gate: Gate, now_s: float) -> Ruling:
    """Spare capacity is no cure for a deadline."""
    if not gate.up or ticket.order.deadline_ms is not None:
        return refusal
    ticket.in_batch_lane = True
    gate.estimate(ticket)
    starts_now = not gate.waiting and gate.lane_has_room(ticket, now_s)
    return wording.in_lane(starts_now)


def _shorten_reply(ticket: Ticket, refusal: Ruling, gate: Gate, now_s: float) -> Ruling | None:
    floor, whole = ticket.order.traffic_class.min_output_tokens, ticket.form
    max_tokens = whole.max_tokens
    while floor is not None and max_tokens > floor and not _out_of_patience(ticket, now_s):
        max_tokens = max(floor, max_tokens // 2)
        ticket.form = replace(whole, max_tokens=max_tokens)
        ruling = _admitted(ticket, gate, now_s)
        ticket.form = whole
        if ruling:
            _reduce(ticket, max_tokens, Reason.BACKEND_BUSY if refusal.reason is Reason.QUEUE_FULL else refusal.reason)
            return ruling
    return None


def _let_run_late(ticket: Ticket, refusal: Ruling, gate: Gate, now_s: float) -> Ruling | None:
    """Only a TTFT budget ends a wait early, and `max_queue_ms` says that late is better than refused."""
    traffic_class = ticket.order.traffic_class
    if traffic_class.p95_ttft_ms is not None and traffic_class.max_queue_ms is None:
        return None
    if _out_of_patience(ticket, now_s):
        return None
    if refusal.reason is Reason.BACKEND_UNAVAILABLE and ticket.has_waited:
        ticket.relegated = True
        return replace(refusal, decision=Decision.DELAY)
    if refusal.reason is not Reason.BUDGET_UNREACHABLE:
        return None
    ticket.relegated, ticket.favoured = True, False
    return _admitted(ticket, gate, now_s)


def _admitted(ticket: Ticket, gate: Gate, now_s: float) -> Ruling | None:
    ruling = gate.judge(ticket, now_s, _may_wait(ticket))
    return None if ruling.decision is Decision.REFUSE else ruling


def _reduce(ticket: Ticket, max_tokens: int, reason: Reason | None) -> None:
    ticket.rulings.append(wording.reduced(ticket, max_tokens, reason))
    ticket.form = replace(ticket.form, max_tokens=max_tokens)


def _may_wait(ticket: Ticket) -> bool:
    waits = ticket.order.traffic_class.queue_policy in (QueuePolicy.DELAY, QueuePolicy.DELAY_OR_ROUTE)
    return waits or ticket.routes_tried > 0


def _out_of_patience(ticket: Ticket, now_s: float) -> bool:
    return ticket.has_waited and now_s >= ticket.arrived_s + ticket.patience_s
