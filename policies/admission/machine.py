"""Admission over all backends. Events and the time go in; what to start and what to end comes out of `take_actions`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count
from math import inf
from random import Random

from kvgate.costs.step import StepCosts
from kvgate.policies.admission import placement, wording
from kvgate.policies.admission.gate import Gate
from kvgate.policies.admission.ledger import Machine, Reading
from kvgate.policies.admission.safeguards import Safeguards
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Decision, Reason, Ruling
from kvgate.policies.request import Order

MAX_WAITING = 10_000  # for each backend
MAX_RETRY_AFTER_S = 60.0  # OpenAI's clients ignore a longer one and come back sooner
_MIN_RETRY_AFTER_S = 0.05
_MAX_JITTER = 1.1
_RESTART_RETRY_AFTER_S = 5.0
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
        self._live: dict[int, Ticket] = {}
        self._with_deadline: dict[int, Ticket] = {}
        self._next_review_s: dict[str, float] = {}
        self._actions: list[Start | End] = []

    def take_actions(self) -> list[Start | End]:
        actions, self._actions = self._actions, []
        return actions

    def open_ticket(self, order: Order, arrived_s: float) -> Ticket:
        return Ticket(next(self._ids), order, arrived_s, order.home, list(order.home.rulings))

    def arrive(self, ticket: Ticket, now_s: float) -> None:
        self._enact(ticket, placement.place(ticket, self.gates, now_s), now_s)

    def preview(self, ticket: Ticket, now_s: float) -> None:
        ruling = placement.place(ticket, self.gates, now_s)
        if ruling.decision is Decision.REFUSE:
            ruling = replace(ruling, retry_after_s=min(self._retry_after_s(ticket, ruling, now_s), MAX_RETRY_AFTER_S))
        _note(ticket, ruling)

    def leave(self, ticket: Ticket) -> bool:
        """False if it had already left. A waiter takes its place at the backend's next report."""
        if self._live.pop(ticket.id, None) is None:
            return False
        self._with_deadline.pop(ticket.id, None)
        self.gates[ticket.form.backend].remove(ticket)
        return True

    def advance(self, backend: str, now_s: float) -> None:
        gate = self.gates[backend]
        while turn := gate.next_to_start(now_s):
            ticket, refusal = turn
            if refusal:
                self._evict(ticket, refusal, now_s)
            else:
                gate.start(ticket, now_s)
                self._actions.append(Start(ticket))

    def read(self, backend: str, reading: Reading) -> None:
        self.gates[backend].read(reading)

    def tick(self, now_s: float) -> None:
        for ticket in [ticket for ticket in self._with_deadline.values() if now_s >= ticket.deadline_s]:
            self.fail(ticket, wording.deadline_passed(ticket), now_s)
        for name, gate in self.gates.items():
            for ticket in gate.withdrawals(now_s):
                self.fail(ticket, wording.overtaken(ticket), now_s)
            if gate.waiting and now_s >= self._next_review_s.get(name, -inf):
                self._next_review_s[name] = now_s + _REVIEW_S_PER_WAITER * len(gate.waiting)
                for ticket, refusal in gate.review(now_s):
                    self._evict(ticket, refusal, now_s)
                self._favour_longest_waiting(gate, now_s)
                self.advance(name, now_s)

    def fail(self, ticket: Ticket, refusal: Ruling, now_s: float) -> None:
        if self.leave(ticket):
            self._refuse(ticket, refusal, now_s)

    def backend_up(self, backend: str, machine: Machine, costs: StepCosts, now_s: float) -> None:
        if backend in self.gates:
            self.gates[backend].restart(machine, costs)
        else:
            self.gates[backend] = Gate(backend, Safeguards.compile(self._contract, backend), machine, costs)
        self.advance(backend, now_s)

    def backend_down(self, backend: str, cause: str, now_s: float) -> None:
        gate = self.gates[backend]
        gate.up = False
        started = [*gate.ledger.running.values(), *gate.ledger.in_lane.values()]
        self._fail_all(started, wording.backend_unavailable(backend, f"failed: {cause}"), now_s)

    def reload(self, contract: Contract) -> None:
        self._contract = contract
        for name, gate in self.gates.items():
            gate.reload(Safeguards.compile(contract, name))

    def shut_down(self, now_s: float) -> None:
        self._fail_all(list(self._live.values()), wording.shutting_down(), now_s)

    def _fail_all(self, tickets: Iterable[Ticket], refusal: Ruling, now_s: float) -> None:
        for ticket in tickets:
            self.fail(ticket, refusal, now_s)

    def _enact(self, ticket: Ticket, ruling: Ruling, now_s: float) -> None:
        if ruling.decision is Decision.REFUSE:
            self._refuse(ticket, ruling, now_s)
            return
        gate = self.gates[ticket.form.backend]
        self._live[ticket.id] = ticket
        if ticket.order.deadline_ms is not None:
            self._with_deadline[ticket.id] = ticket
        if ruling.decision is Decision.ACCEPT:
            _note(ticket, ruling)
            gate.start(ticket, now_s)
            self._actions.append(Start(ticket))
            return
        gate.waiting.add(ticket)
        weakest = gate.waiting.last() if len(gate.waiting) > MAX_WAITING else None
        if weakest is not ticket:
            _note(ticket, ruling)
        if weakest:
            self.fail(weakest, wording.queue_full(MAX_WAITING), now_s)

    def _evict(self, ticket: Ticket, refusal: Ruling, now_s: float) -> None:
        if self.leave(ticket):
            ticket.displaces = False
            self._enact(ticket, placement.rescue(ticket, refusal, self.gates, now_s), now_s)

    def _favour_longest_waiting(self, gate: Gate, now_s: float) -> None:
        """With no TTFT budget a request is never found hopeless, so its class's minimum share is granted here."""
        overdue = (t for t in gate.waiting if not t.has_ttft_promise and now_s > t.arrived_s + t.patience_s / 2)
        if gate.up and (ticket := next((t for t in overdue if gate.may_favour(t, now_s)), None)):
            gate.waiting.remove(ticket)
            ticket.favoured = True
            gate.waiting.add(ticket)

    def _refuse(self, ticket: Ticket, refusal: Ruling, now_s: float) -> None:
        if refusal.retry_after_s is None:
            retry_after_s = self._retry_after_s(ticket, refusal, now_s)
            self._remember_refusal(ticket, refusal, retry_after_s, now_s)
            jittered_s = min(retry_after_s, MAX_RETRY_AFTER_S / _MAX_JITTER) * self._jitter.uniform(1, _MAX_JITTER)
            refusal = replace(refusal, retry_after_s=jittered_s)
        ticket.rulings.append(refusal)
        self._actions.append(End(ticket, refusal))

    def _retry_after_s(self, ticket: Ticket, refusal: Ruling, now_s: float) -> float:
        """When the work now ahead of it is done, and so is that of those refused before it."""
        if refusal.reason is Reason.BACKEND_UNAVAILABLE:
            return _RESTART_RETRY_AFTER_S
        gate = self.gates[ticket.form.backend]
        booked_s = gate.demand.of(ticket).retries_booked_until_s - now_s
        return max(_MIN_RETRY_AFTER_S, booked_s, gate.clear_in_s(ticket, now_s))

    def _remember_refusal(self, ticket: Ticket, refusal: Ruling, retry_after_s: float, now_s: float) -> None:
        gate = self.gates[ticket.form.backend]
        if refusal.reason in (Reason.BACKEND_UNAVAILABLE, Reason.DEADLINE_UNREACHABLE) or gate.idle:
            return
        gate.demand.observe_refusal(ticket, now_s)
        demand, decode_s = gate.demand.of(ticket), gate.decode_s(ticket) * ticket.reply_tokens
        turn_s = gate.forecaster(now_s).time_for(ticket.prefill_s + decode_s, ticket.order.priority)
        demand.retries_booked_until_s = now_s + min(retry_after_s + turn_s, MAX_RETRY_AFTER_S)
        # Shorter replies help only where replies are a fair part of the cost.
        floor = ticket.order.traffic_class.min_output_tokens
        if floor is not None and (3 * decode_s > ticket.prefill_s or refusal.reason is Reason.KV_PRESSURE):
            demand.shrink_replies(ticket.reply_tokens, floor, now_s)


def _note(ticket: Ticket, ruling: Ruling) -> None:
    """Starting is no decision of its own after a reduction, a route or a delay, and a wait is said once."""
    said = [earlier.decision for earlier in ticket.rulings]
    if said and ruling.decision is Decision.ACCEPT:
        last = ticket.rulings[-1]
        ticket.rulings[-1] = replace(last, forecast=last.forecast or ruling.forecast)
    elif not (ruling.decision is Decision.DELAY and (Decision.DELAY in said or ticket.in_batch_lane)):
        ticket.rulings.append(ruling)
