"""Whose turn has come at a gate, and who can no longer make it."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from kvgate.policies.admission.forecast.ledger import PrefillOrder
from kvgate.policies.admission.gate import Gate
from kvgate.policies.admission.lane import find_spare_room
from kvgate.policies.admission.obstacle import Owner
from kvgate.policies.admission.queues.fair import Backlog
from kvgate.policies.admission.replicas.choice import Option
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.decisions import Reason, Ruling

# Smaller requests may pass one that waits for blocks: this many at a time, for the first half of its patience.
_MAX_PASSED = 8
_REVIEWS_IN_SLACK = 8  # a waiter with time to spare is looked at less often
_MAX_REVIEWED = 200  # at once, so that a long queue does not stall the streams


class Turn(NamedTuple):
    ticket: Ticket
    refusal: Ruling | None  # if its turn came too late


def next_turn(gate: Gate, now_s: float) -> Turn | None:
    if not (gate.up and gate.waiting):
        return None
    _set_aside_the_held(gate, now_s)
    if not gate.waiting.contenders:
        ticket = next(iter(gate.waiting.lane), None)
        return Turn(ticket, None) if ticket and find_spare_room(gate, ticket, now_s) else None
    for ticket, option in _candidates(gate, now_s):
        if option.outlook.obstacle is None and not _full_ceiling(gate, ticket):
            return Turn(ticket, gate.why_hopeless(ticket, option, now_s, cautious=True))
    return None


def hopeless_waiters(gate: Gate, now_s: float) -> list[tuple[Ticket, Ruling]]:
    """Also brings their estimates up to date."""
    waiting = gate.waiting
    lines: list[tuple[Owner | None, Iterable[Ticket]]] = [(None, waiting.line), *waiting.parked.items()]
    if waiting.favoured:
        lines.insert(0, (None, [waiting.favoured]))
    lost: list[tuple[Ticket, Ruling]] = []
    reviewed = 0
    for owner, line in lines:
        ahead = Backlog()
        for ticket in line:
            if ticket.has_promise and now_s >= ticket.review_at_s:
                if (reviewed := reviewed + 1) > _MAX_REVIEWED:
                    return lost
                if refusal := _review(gate, ticket, owner, ahead, now_s):
                    lost.append((ticket, refusal))
                    continue
            ahead = ahead.plus(Backlog.of(ticket))
    return lost


def hopeless_prefills(gate: Gate, now_s: float) -> list[Ticket]:
    """Started requests that have been overtaken beyond hope, while others could use their place."""
    doomed: list[Ticket] = []
    for replica in gate.pool.replicas.values():
        if replica.ledger.machine.prefill_order is not PrefillOrder.BY_BUDGET:
            continue  # its progress is a guess, and a guess is no reason to take a request back
        unanswered = [ticket for ticket in replica.ledger.running.values() if ticket.first_token_s is None]
        if len(unanswered) + gate.waiting.contenders > 1 and any(ticket.has_ttft_promise for ticket in unanswered):
            doomed += [t for t in gate.forecaster(replica, now_s).doomed(now_s) if not t.has_answered]
    # A class with routes or a max_queue_ms would rather be late than refused.
    doomed = [t for t in doomed if not t.order.routes and t.order.traffic_class.max_queue_ms is None]
    # A request's first token is its first part's.
    return [ticket.request for ticket in doomed if ticket.index == 0]


def _candidates(gate: Gate, now_s: float) -> Iterator[tuple[Ticket, Option]]:
    """In order, up to the first that holds the line."""
    if favoured := gate.waiting.favoured:
        yield favoured, gate.option(favoured, Backlog(), now_s)
    for ticket in islice(next(filter(None, gate.waiting.line.queues), ()), _MAX_PASSED + 1):
        if gate.favoured_ahead_of(ticket).requests:
            return
        option = gate.option(ticket, Backlog(), now_s)
        yield ticket, option
        obstacle = option.outlook.obstacle
        impatient = now_s > ticket.arrived_s + ticket.patience_s / 2
        if obstacle and (obstacle.reason is not Reason.KV_PRESSURE or impatient):
            return


def _set_aside_the_held(gate: Gate, now_s: float) -> None:
    """One that is held back by its own ceiling, or by a pause of its own, must not hold the line."""
    waiting = gate.waiting
    while ticket := waiting.favoured or next(iter(waiting.line if waiting.contenders else waiting.lane), None):
        if owner := _full_ceiling(gate, ticket):
            gate.park(ticket, owner)
        elif gate.singles_out_until_s(ticket, now_s) > now_s:
            gate.requeue(ticket, now_s)
        else:
            return


def _full_ceiling(gate: Gate, ticket: Ticket) -> Owner | None:
    pool = gate.pool
    return next((c.owner for c in pool.ceilings_of(ticket) if pool.spare_under(c) < pool.worst_blocks(ticket)), None)


def _review(gate: Gate, ticket: Ticket, parked_by: Owner | None, ahead: Backlog, now_s: float) -> Ruling | None:
    gate.estimate(ticket)
    held = next(((c, ahead) for c in gate.pool.ceilings_of(ticket) if c.owner == parked_by), None)
    in_line = Backlog() if held else ahead.plus(gate.favoured_ahead_of(ticket))
    option = gate.option(ticket, in_line, now_s, held)
    if not ticket.favoured:
        gate.waiting.place_of(ticket).refresh(ticket)
    slack_s = min(ticket.gives_up_s, ticket.promised_s, ticket.deadline_s) - now_s - option.outlook.first_token_s
    ticket.review_at_s = now_s + slack_s / _REVIEWS_IN_SLACK
    refusal = gate.why_hopeless(ticket, option, now_s, cautious=False)
    return gate.down() if refusal and not gate.up else refusal
