"""Joins the admission policy to the backends. No I/O of its own, so the server and the simulator share it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.job import Job, Urgency
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity
from kvgate.engine.scheduling.report import STALE_ADAPTER, Finish, Load, Report, Score
from kvgate.gateway.backend_state import BackendState, state_of
from kvgate.gateway.backends.interface import Backend
from kvgate.policies.admission import wording
from kvgate.policies.admission.forecast.ledger import Ledger, Machine, Outside, PrefillOrder, Reading
from kvgate.policies.admission.gate import Gate
from kvgate.policies.admission.machine import Admission, End, Start
from kvgate.policies.admission.replicas.replica import Replica
from kvgate.policies.admission.setback import Setback
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Ruling
from kvgate.policies.request import BackendLimits, Order

TICK_S = 0.05


class Client(Protocol):
    """One request's owner. After a finish or a refusal it hears nothing more. It may release from any call.

    If the request has several sequences, every call but `on_refusal` is about one of its ticket's `parts`.
    """

    def job(self, ticket: Ticket) -> Job:
        """The job for `ticket.form`, with `ticket.id`; the dispatcher sets its urgency."""

    def on_scores(self, ticket: Ticket, scores: Sequence[Score], prompt_scores: Sequence[Score]) -> None:
        """Just before `on_tokens`, if the job asked for any."""

    def on_tokens(self, ticket: Ticket, tokens: Sequence[int], finish: Finish | None) -> None:
        """`tokens` is empty only beside an upstream's `finish`, which is never ERROR."""

    def on_refusal(self, ticket: Ticket, ruling: Ruling) -> None:
        """Also how a started request ends when its deadline passes or its backend fails it."""


class Peers(Protocol):
    """The other gateways that send work to the same replicas."""

    def claim(self, ticket: Ticket, ledger: Ledger) -> bool:
        """True if the ticket must not be sent before `claim_answered`."""


@dataclass(slots=True)
class _Attached:
    backend: Backend
    capacity: Capacity
    load: Load
    # Two views of the same outside work. The replica's own is late, and the gateways' misses other clients.
    outside_by_replica: Outside = field(default_factory=Outside)
    outside_by_peers: Outside = field(default_factory=Outside)


class Dispatcher:
    def __init__(self, contract: Contract, clock: Callable[[], float]) -> None:
        self.peers: Peers | None = None
        self._admission = Admission(contract)
        self.clock = clock
        self._upstreams = {name for name, spec in contract.backends.items() if spec.upstream}  # no reload changes them
        self._attached: dict[str, dict[str, _Attached]] = {}  # by backend, then replica
        self._open: dict[int, tuple[Ticket, Client]] = {}  # requests, and the parts that have been handed over

    def submit(self, order: Order, arrived_s: float, client: Client) -> Ticket:
        """Start, queue or refuse. The client may be called before this returns."""
        ticket = self._admission.open_ticket(order, arrived_s)
        self._open[ticket.id] = ticket, client
        self._admission.arrive(ticket, self.clock())
        self._act()
        return ticket

    def preview(self, order: Order) -> Ticket:
        """The ticket that `submit` would return now, with nothing run, queued or remembered."""
        now_s = self.clock()
        ticket = self._admission.open_ticket(order, now_s)
        self._admission.preview(ticket, now_s)
        return ticket

    def release(self, ticket: Ticket) -> None:
        """Give back its queue slot and its blocks. Safe at any time, and safe to repeat.

        A part's siblings go on.
        """
        if ticket.id in self._open:
            self._close(ticket)
            self._cancel(ticket)
        ticket.gather()

    def tick(self) -> None:
        """Call every TICK_S: deadlines pass even while no backend reports."""
        self._admission.tick(self.clock())
        self._act()

    def reload(self, contract: Contract) -> None:
        """Requests already here keep the class and terms that they arrived under."""
        self._admission.reload(contract)

    def shut_down(self) -> None:
        """End every waiting and running request with `shutting_down`."""
        self._admission.shut_down(self.clock())
        self._act()

    def limits(self) -> Mapping[str, BackendLimits]:
        """A snapshot, for each backend that has ever been up."""
        return {name: gate.pool.limits for name, gate in self._admission.gates.items()}

    def states(self) -> Mapping[str, BackendState]:
        """For each backend that has ever been up."""
        states = {}
        for name, gate in self._admission.gates.items():
            attached = self._attached[name]
            loads = {replica: server.load for replica, server in attached.items()}
            states[name] = state_of(gate, attached[gate.pool.members[0].name].capacity, loads, self.clock())
        return states

    def backend_up(
        self,
        name: str,
        backend: Backend,
        capacity: Capacity,
        costs: StepCosts,
        replica: str = "",
        prefill_order: PrefillOrder = PrefillOrder.BY_BUDGET,
    ) -> None:
        limits = BackendLimits(capacity.context_tokens, capacity.total_blocks, BLOCK_TOKENS)
        machine = Machine(limits, capacity.step_tokens, capacity.step_sequences, prefill_order)
        self._admission.replica_up(name, replica, machine, costs, self.clock())
        members = self._admission.gates[name].pool.replicas
        self._attached[name] = {other: kept for other, kept in self._attached.get(name, {}).items() if other in members}
        self._attached[name][replica] = _Attached(backend, capacity, Load.empty(capacity.total_blocks))
        self._act()

    def backend_reported(self, name: str, report: Report, replica: str = "") -> None:
        if (known := self._replica(name, replica)) is None:
            return
        now_s, load, opened = self.clock(), report.load, self._open
        self._attached[name][replica].load = load
        for progress in report.progress:
            if (entry := opened.get(progress.job_id)) and (ticket := entry[0]).started_s is not None:
                tokens, finish = progress.tokens, progress.finish
                if finish is Finish.ERROR:
                    self._admission.fail(ticket, _failure(name, ticket, progress.error), now_s)
                    continue
                ticket.advance(progress.computed_tokens, progress.cached_tokens, progress.blocks, len(tokens), now_s)
                if finish:
                    ticket.ended_by_itself = finish is Finish.STOP
                    known.backoff.note_reply(ticket)
                    self._close(ticket)
                if progress.scores or progress.prompt_scores:
                    entry[1].on_scores(ticket, progress.scores, progress.prompt_scores)
                if tokens or finish:
                    entry[1].on_tokens(ticket, tokens, finish)
        known.ledger.read(
            Reading(report.costs, load.claimed_blocks, load.held_blocks, load.last_job_id, report.cache_changes)
        )
        self._admission.advance(name, now_s)
        self._act()

    def backend_down(self, name: str, cause: str, replica: str = "") -> None:
        if known := self._replica(name, replica):
            attached = self._attached[name][replica]
            attached.load = Load.empty(attached.capacity.total_blocks)
            for ticket in known.ledger.requests():
                for part in ticket.parts:
                    self._open.pop(part.id, None)
            self._admission.replica_down(name, known, cause, self.clock())
            self._act()

    def replica_retired(self, name: str, replica: str, cause: str | None = None) -> None:
        if gate := self._admission.gates.get(name):
            gate.outage = cause or gate.outage
        if known := self._replica(name, replica):
            self._admission.gates[name].pool.retire(known)

    def job_returned(self, name: str, replica: str, job_id: int, setback: Setback | None) -> None:
        now_s, entry, known = self.clock(), self._open.get(job_id), self._replica(name, replica)
        if known and entry and known.ledger.holds(entry[0].sequences[0]):
            ticket = entry[0].request
            self._cancel_parts(ticket)
            if setback is None and not ticket.has_answered:
                self._admission.place_again(ticket, now_s)
            else:
                setback = setback or Setback("it took only some of the request's sequences")
                self._admission.take_back(ticket, setback, now_s)
            self._act()

    def backend_shared(self, name: str, replica: str, outside: Outside) -> None:
        if known := self._replica(name, replica):
            self._attached[name][replica].outside_by_replica = outside
            self._share(name, known)

    def upstream_gates(self) -> dict[str, Gate]:
        """An embedded engine is this gateway's alone, however many replicas it has."""
        return {name: gate for name, gate in self._admission.gates.items() if name in self._upstreams}

    def peers_reported(self, name: str, replica: str, outside: Outside) -> None:
        if (known := self._replica(name, replica)) and self._attached[name][replica].outside_by_peers != outside:
            self._attached[name][replica].outside_by_peers = outside
            self._share(name, known)

    def claim_answered(self, ticket: Ticket, *, stands: bool) -> None:
        if ticket.id in self._open and ticket.started_s is not None:
            if stands:
                self._hand_over(ticket)
            else:
                self.job_returned(ticket.form.backend, ticket.replica, ticket.id, None)

    def _replica(self, name: str, replica: str) -> Replica | None:
        """None if it has never been up, or has retired and emptied."""
        gate = self._admission.gates.get(name)
        return gate.pool.replicas.get(replica) if gate else None

    def _share(self, name: str, replica: Replica) -> None:
        attached = self._attached[name][replica.name]
        replica.ledger.share_with(Outside(*map(max, attached.outside_by_replica, attached.outside_by_peers)))
        self._admission.advance(name, self.clock())
        self._act()

    def _act(self) -> None:
        for action in self._admission.take_actions():
            if action.ticket.id in self._open:  # an earlier callback may have released it
                self._carry_out(action)

    def _carry_out(self, action: Start | End) -> None:
        ticket, client = self._open[action.ticket.id]
        if isinstance(action, Start):
            peers = self.peers if ticket.form.backend in self._upstreams else None
            replica = peers and self._replica(ticket.form.backend, ticket.replica)
            if not (peers and replica and peers.claim(ticket, replica.ledger)):
                self._hand_over(ticket)
        else:
            del self._open[ticket.id]
            self._cancel(ticket)
            client.on_refusal(ticket, action.refusal)

    def _hand_over(self, ticket: Ticket) -> None:
        urgency = Urgency(ticket.rank, ticket.due_s, ticket.token_gap_s, ticket.max_prefill_s, ticket.in_batch_lane)
        backend, client = self._backend_of(ticket), self._open[ticket.id][1]
        for part in ticket.parts:
            self._open[part.id] = part, client
        for each in ticket.sequences:
            backend.submit(replace(client.job(each), urgency=urgency))

    def _close(self, ticket: Ticket) -> None:
        del self._open[ticket.id]
        self._admission.leave(ticket)
        if (whole := ticket.whole) and not any(part.id in self._open for part in reversed(whole.parts)):
            del self._open[whole.id]

    def _cancel_parts(self, ticket: Ticket) -> None:
        for part in ticket.parts:
            if self._open.pop(part.id, None):
                self._cancel(part)

    def _cancel(self, ticket: Ticket) -> None:
        if ticket.parts:
            self._cancel_parts(ticket)
        elif ticket.started_s is not None:
            known = self._replica(ticket.form.backend, ticket.replica)
            if known is None or known.up:
                self._backend_of(ticket).cancel(ticket.id)

    def _backend_of(self, ticket: Ticket) -> Backend:
        return self._attached[ticket.form.backend][ticket.replica].backend


def _failure(backend: str, ticket: Ticket, cause: str | None) -> Ruling:
    if cause == STALE_ADAPTER:
        return wording.stale_adapter(backend, ticket.form.adapter)
    return wording.backend_failed(backend, cause)
