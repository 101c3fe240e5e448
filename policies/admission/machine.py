"""Admission over all backends. Events and the time go in; what to start and what to end comes out of `take_actions`."""

from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from random import Random

from kvgate.costs.step import StepCosts
from kvgate.policies.admission import placement, pushback, turns, wording
from kvgate.policies.admission.forecast.ledger import Machine
from kvgate.policies.admission.forecast.retries import MAX_RETRY_AFTER_S
from kvgate.policies.admission.gate import Gate
from kvgate.policies.admission.replicas.replica import Replica
from kvgate.policies.admission.safeguards import Safeguards
from kvgate.policies.admission.setback import Setback
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Decision, Ruling
from kvgate.policies.request import Order

MAX_WAITING = 10_000  # for each backend
_MAX_JITTER = 1.1
# Retries must not multiply the load on a pool that is failing.
_RETRIES_PER_ARRIVAL = 0.2
_MAX_RETRIES_SAVED = 256
_MAX_EXPIRED = 100  # in one tick, so that a long queue does not stall the streams
_REVIEW_S_PER_WAITER = 0.0002  # spaces reviews so that they take a few percent of the time, however long the queue


@dataclass(frozen=True, slots=True)
class Start:
    ticket: Ticket


@dataclass(frozen=True, slots=True)
class End:
    ticket: Ticket
    refusal: Ruling


class Admission:
    def __init__(self, contract: Contract, seed: int = 0) -> None:
        self.gates: dict[str, Gate] = {}
        self._contract = contract
        self._jitter = Random(seed)
        self._ids = count()
        self._retries: float = _MAX_RETRIES_SAVED
        self._live: dict[int, Ticket] = {}
        self._deadlines: list[tuple[float, int]] = []  # a heap of ids, some of which have left
        self._expiries: list[tuple[float, int]] = []  # a heap of waiters' ids, by when they give up
        self._next_review_s: dict[str, float] = {}
        self._actions: list[Start | End] = []

    def take_actions(self) -> list[Start | End]:
        actions, self._actions = self._actions, []
        return actions

    def open_ticket(self, order: Order, arrived_s: float) -> Ticket:
        return Ticket(next(self._ids), order, arrived_s, order.home, list(order.home.rulings), order.batch)

    def arrive(self, ticket: Ticket, now_s: float) -> None:
        self._retries = min(self._retries + _RETRIES_PER_ARRIVAL, _MAX_RETRIES_SAVED)
        ruling = placement.place(ticket, self.gates, now_s)
        if not ticket.order.batch:  # a job takes what is spare, so it asks for no more replicas
            self.gates[ticket.order.home.backend].demand.offered_s.add(ticket.work_s, now_s)
        self._enact(ticket, ruling, now_s)

    def preview(self, ticket: Ticket, now_s: float) -> None:
        ruling = placement.place(ticket, self.gates, now_s)
        if ruling.decision is Decision.REFUSE:
            gate = self.gates[ticket.form.backend]
            ruling = replace(ruling, retry_after_s=pushback.retry_after_s(gate, ticket, ruling, now_s))
        _note(ticket, ruling)

    def leave(self, ticket: Ticket) -> bool:
        """False if it had already left. A waiter takes its place at the backend's next report."""
        if ticket.whole is not None:
            return self._leave_part(ticket, ticket.whole)
        if self._live.pop(ticket.id, None) is None:
            return False
        self.gates[ticket.form.backend].remove(ticket)
        return True

    def advance(self, backend: str, now_s: float) -> None:
        gate = self.gates[backend]
        while turn := turns.next_turn(gate, now_s):
            ticket, refusal = turn
            if refusal:
                self._evict(ticket, refusal, now_s)
            else:
                gate.start(ticket, now_s, self._ids)
                self._actions.append(Start(ticket))

    def tick(self, now_s: float) -> None:
        self._end_overdue(now_s)
        self._expire(now_s)
        for name, gate in self.gates.items():
            for ticket in turns.hopeless_prefills(gate, now_s):
                self.fail(ticket, wording.overtaken(ticket), now_s)
            gate.resume_paused(now_s)
            if gate.waiting and now_s >= self._next_review_s.get(name, -inf):
                self._next_review_s[name] = now_s + _REVIEW_S_PER_WAITER * len(gate.waiting)
                for ticket, refusal in turns.hopeless_waiters(gate, now_s):
                    self._evict(ticket, refusal, now_s)
                _favour_longest_waiting(gate, now_s)
                self.advance(name, now_s)

    def fail(self, ticket: Ticket, refusal: Ruling, now_s: float) -> None:
        """A part takes its whole request with it."""
        if self.leave(ticket.request):
            self._refuse(ticket.request, refusal, now_s)

    def take_back(self, ticket: Ticket, setback: Setback, now_s: float) -> None:
        """A replica failed it. If it has not answered yet it is placed anew, once, and elsewhere if that can be."""
        gate = self.gates[ticket.form.backend]
        is_own = setback.serves_others and ticket.setback is not None and setback.cause == ticket.setback.cause
        is_free = False  # of the budget, which one caller must not spend for everyone
        if setback.is_busy:
            backoff = gate.pool.replicas[ticket.replica].backoff
            is_own = is_own and ticket.order.batch and not backoff.refuses_others(ticket, now_s)
            backoff.note_refusal(ticket, setback.pause_s, now_s)
            is_free = backoff.refuses_one_tenant  # whose own pause bounds its retries
        ticket.setback, ticket.paused_until_s = setback, now_s + setback.pause_s
        has_no_hope = setback.is_lasting and not (gate.up or ticket.order.routes)
        is_over_budget = not is_free and self._retries < 1
        if is_own:
            self._retries += not is_free  # it is given back, since the pool is not failing
            self.fail(ticket, wording.fails_alike(gate.name, setback), now_s)
        elif ticket.has_answered or ticket.failed_on is not None or is_over_budget or has_no_hope:
            self.fail(ticket, wording.backend_failed(gate.name, setback.cause), now_s)
        else:
            self._retries -= not is_free
            ticket.failed_on = ticket.replica
            self.place_again(ticket, now_s)

    def place_again(self, ticket: Ticket, now_s: float) -> None:
        if self.leave(ticket):
            ticket.started_s, ticket.computed_tokens, ticket.displaces, ticket.favoured = None, 0, False, False
            ticket.parts = ()
            if ticket.in_batch_lane:
                self._enact(ticket, wording.in_lane(starts_now=False), now_s)
            else:
                self._enact(ticket, placement.place_again(ticket, self.gates, now_s), now_s)

    def replica_up(self, backend: str, replica: str, machine: Machine, costs: StepCosts, now_s: float) -> None:
        if backend not in self.gates:
            self.gates[backend] = Gate(backend, Safeguards.compile(self._contract, backend))
        self.gates[backend].pool.join(replica, machine, costs)
        self.gates[backend].outage = None
        self.advance(backend, now_s)

    def replica_down(self, backend: str, replica: Replica, cause: str, now_s: float) -> None:
        pool, ledger = self.gates[backend].pool, replica.ledger
        pool.lose(replica)
        for ticket in ledger.requests():
            if pool.up or ticket.order.routes:
                self.take_back(ticket, Setback(cause), now_s)
            else:  # it may be what brought the server down
                self.fail(ticket, wording.backend_failed(backend, cause), now_s)

    def reload(self, contract: Contract) -> None:
        self._contract = contract
        for name, gate in self.gates.items():
            gate.safeguards = Safeguards.compile(contract, name)

    def shut_down(self, now_s: float) -> None:
        for ticket in list(self._live.values()):
            self.fail(ticket, wording.shutting_down(), now_s)

    def _leave_part(self, part: Ticket, whole: Ticket) -> bool:
        """The last to leave takes the request out."""
        replica = self.gates[part.form.backend].pool.replicas.get(part.replica)
        if replica is None or not replica.ledger.holds(part):
            return False
        replica.remove(part)
        if not any(map(replica.ledger.holds, reversed(whole.parts))):
            self.leave(whole)
        return True

    def _enact(self, ticket: Ticket, ruling: Ruling, now_s: float) -> None:
        if ruling.decision is Decision.REFUSE:
            self._refuse(ticket, ruling, now_s)
            return
        gate = self.gates[ticket.form.backend]
        self._live[ticket.id] = ticket
        if ticket.order.deadline_ms is not None:
            heappush(self._deadlines, (ticket.deadline_s, ticket.id))
        if ruling.decision is Decision.ACCEPT:
            _note(ticket, ruling)
            gate.start(ticket, now_s, self._ids)
            self._actions.append(Start(ticket))
            return
        gate.enqueue(ticket, now_s)
        heappush(self._expiries, (ticket.gives_up_s, ticket.id))
        weakest = gate.waiting.last() if len(gate.waiting) > MAX_WAITING else None
        if weakest is not ticket:
            _note(ticket, ruling)
        if weakest:
            self.fail(weakest, wording.queue_full(MAX_WAITING), now_s)

    def _evict(self, ticket: Ticket, refusal: Ruling, now_s: float) -> None:
        if self.leave(ticket):
            ticket.displaces = ticket.favoured = False
            self._enact(ticket, placement.rescue(ticket, refusal, self.gates, now_s), now_s)

    def _end_overdue(self, now_s: float) -> None:
        if len(self._deadlines) > 2 * len(self._live):
            self._deadlines = sorted({entry for entry in self._deadlines if entry[1] in self._live})
        while self._deadlines and self._deadlines[0][0] <= now_s:
            if ticket := self._live.get(heappop(self._deadlines)[1]):
                ticket.gather()
                self.fail(ticket, wording.deadline_passed(ticket), now_s)

    def _expire(self, now_s: float) -> None:
        if len(self._expiries) > 2 * len(self._live) + _MAX_EXPIRED:  # most have long since started
            self._expiries = [(ticket.gives_up_s, ticket.id) for ticket in self._live.values() if ticket.is_waiting]
            heapify(self._expiries)
        expired = 0
        while self._expiries and self._expiries[0][0] <= now_s and expired < _MAX_EXPIRED:
            ticket = self._live.get(heappop(self._expiries)[1])
            if ticket and ticket.is_waiting and now_s >= ticket.gives_up_s:  # the batch lane may have extended it
                gate, expired = self.gates[ticket.form.backend], expired + 1
                self._evict(ticket, wording.waited_too_long(ticket) if gate.up else gate.down(), now_s)

    def _refuse(self, ticket: Ticket, refusal: Ruling, now_s: float) -> None:
        if refusal.retry_after_s is None:
            gate = self.gates[ticket.form.backend]
            retry_in_s = pushback.retry_after_s(gate, ticket, refusal, now_s)
            pushback.remember_refusal(gate, ticket, refusal, retry_in_s, now_s)
            retry_in_s = min(retry_in_s, MAX_RETRY_AFTER_S / _MAX_JITTER)
            refusal = replace(refusal, retry_after_s=retry_in_s * self._jitter.uniform(1, _MAX_JITTER))
        ticket.rulings.append(refusal)
        self._actions.append(End(ticket, refusal))


def _favour_longest_waiting(gate: Gate, now_s: float) -> None:
    """With no TTFT budget a request is never found hopeless, so its class's minimum share is granted here."""
    for ticket in [next(iter(queue)) for queue in gate.waiting.line.queues if queue]:
        overdue = not ticket.has_ttft_promise and now_s > ticket.arrived_s + ticket.patience_s / 2
        if overdue and placement.may_favour(ticket, gate, now_s):
            gate.waiting.remove(ticket)
            ticket.favoured = True
            gate.waiting.add(ticket)


def _note(ticket: Ticket, ruling: Ruling) -> None:
    """Starting is no decision of its own after a reduction, a route or a delay, and a wait is said once."""
    said = [earlier.decision for earlier in ticket.rulings]
    if said == [Decision.ACCEPT] and ticket.rulings[0].reason is None:  # it is being placed again
        ticket.rulings[0] = ruling
    elif said and ruling.decision is Decision.ACCEPT:
        last = ticket.rulings[-1]
        ticket.rulings[-1] = replace(last, forecast=last.forecast or ruling.forecast)
    elif not (ruling.decision is Decision.DELAY and (Decision.DELAY in said or (ticket.in_batch_lane and said))):
        ticket.rulings.append(ruling)
