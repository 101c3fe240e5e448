"""Joins the admission policy to the backends. No I/O of its own, so the server and the simulator share it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.job import Job, Urgency
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity
from kvgate.engine.scheduling.report import Finish, Load, Progress, Report
from kvgate.gateway.backends.interface import Backend
from kvgate.policies.admission import wording
from kvgate.policies.admission.forecast.ledger import Machine, Reading
from kvgate.policies.admission.machine import Admission, End, Start
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Ruling
from kvgate.policies.request import BackendLimits, Order

TICK_S = 0.05


class Client(Protocol):
    """One request's owner. After a finish or a refusal it hears nothing more. It may release from any call."""

    def job(self, ticket: Ticket) -> Job:
        """The job for `ticket.form`, with `ticket.id`; the dispatcher sets its urgency."""

    def on_tokens(self, ticket: Ticket, tokens: Sequence[int], finish: Finish | None) -> None:
        """`tokens` is never empty, and `finish` is never ERROR."""

    def on_refusal(self, ticket: Ticket, ruling: Ruling) -> None:
        """Also how a started request ends when its deadline passes or its backend fails it."""


@dataclass(frozen=True, slots=True)
class BackendState:
    up: bool
    capacity: Capacity
    load: Load
    costs: StepCosts
    pressure_percent: float
    admission: int  # waiting at the gateway
    batch_lane: int  # waiting or running in the batch lane


@dataclass(slots=True)
class _Attached:
    backend: Backend
    capacity: Capacity
    load: Load


class Dispatcher:
    def __init__(self, contract: Contract, clock: Callable[[], float]) -> None:
        self._admission = Admission(contract)
        self._clock = clock
        self._attached: dict[str, _Attached] = {}
        self._open: dict[int, tuple[Ticket, Client]] = {}

    def submit(self, order: Order, arrived_s: float, client: Client) -> Ticket:
        """Start, queue or refuse. The client may be called before this returns."""
        ticket = self._admission.open_ticket(order, arrived_s)
        self._open[ticket.id] = ticket, client
        self._admission.arrive(ticket, self._clock())
        self._act()
        return ticket

    def preview(self, order: Order) -> Ticket:
        """The ticket that `submit` would return now, with nothing run, queued or remembered."""
        now_s = self._clock()
        ticket = self._admission.open_ticket(order, now_s)
        self._admission.preview(ticket, now_s)
        return ticket

    def release(self, ticket: Ticket) -> None:
        """Give back its queue slot and its blocks. Safe at any time, and safe to repeat."""
        if self._open.pop(ticket.id, None):
            self._admission.leave(ticket)
            self._cancel(ticket)

    def tick(self) -> None:
        """Call every TICK_S: deadlines pass even while no backend reports."""
        self._admission.tick(self._clock())
        self._act()

    def reload(self, contract: Contract) -> None:
        """Requests already here keep the class and terms that they arrived under."""
        self._admission.reload(contract)

    def shut_down(self) -> None:
        """End every waiting and running request with `shutting_down`."""
        self._admission.shut_down(self._clock())
        self._act()

    def limits(self) -> Mapping[str, BackendLimits]:
        """A snapshot, for each backend that has ever been up."""
        return {name: gate.ledger.limits for name, gate in self._admission.gates.items()}

    def states(self) -> Mapping[str, BackendState]:
        """For each backend that has ever been up."""
        return {
            name: BackendState(
                up=gate.up,
                capacity=self._attached[name].capacity,
                load=self._attached[name].load,
                costs=gate.ledger.costs,
                pressure_percent=gate.ledger.pressure_percent,
                admission=len(gate.waiting) - len(gate.waiting.lane),
                batch_lane=len(gate.waiting.lane) + len(gate.ledger.in_lane),
            )
            for name, gate in self._admission.gates.items()
        }

    def backend_up(self, name: str, backend: Backend, capacity: Capacity, costs: StepCosts) -> None:
        self._attached[name] = _Attached(backend, capacity, Load.empty(capacity.total_blocks))
        limits = BackendLimits(capacity.context_tokens, capacity.total_blocks, BLOCK_TOKENS)
        machine = Machine(limits, capacity.step_tokens, capacity.step_sequences)
        self._admission.backend_up(name, machine, costs, self._clock())
        self._act()

    def backend_reported(self, name: str, report: Report) -> None:
        now_s, load = self._clock(), report.load
        self._attached[name].load = load
        self._admission.read(name, Reading(report.costs, load.claimed_blocks, load.last_job_id, report.cache_changes))
        for progress in report.progress:
            if progress.job_id in self._open:
                self._deliver(name, progress, now_s)
        self._admission.advance(name, now_s)
        self._act()

    def backend_down(self, name: str, cause: str) -> None:
        """Its running requests fail; its waiting ones stay, as long as their budgets allow."""
        if attached := self._attached.get(name):
            attached.load = Load.empty(attached.capacity.total_blocks)
            self._admission.backend_down(name, cause, self._clock())
            self._act()

    def _deliver(self, name: str, progress: Progress, now_s: float) -> None:
        ticket, client = self._open[progress.job_id]
        if progress.finish is Finish.ERROR:
            self._admission.fail(ticket, wording.backend_failed(name, progress.error), now_s)
            return
        ticket.advance(progress.computed_tokens, progress.cached_tokens, progress.blocks, len(progress.tokens), now_s)
        if progress.finish:
            ticket.ended_by_itself = progress.finish is Finish.STOP
            del self._open[ticket.id]
            self._admission.leave(ticket)
        if progress.tokens:
            client.on_tokens(ticket, progress.tokens, progress.finish)

    def _act(self) -> None:
        for action in self._admission.take_actions():
            if action.ticket.id in self._open:  # an earlier callback may have released it
                self._carry_out(action)

    def _carry_out(self, action: Start | End) -> None:
        ticket, client = self._open[action.ticket.id]
        if isinstance(action, Start):
            urgency = Urgency(ticket.rank, ticket.due_s, ticket.token_gap_s, ticket.max_prefill_s, ticket.in_batch_lane)
            self._attached[ticket.form.backend].backend.submit(replace(client.job(ticket), urgency=urgency))
        else:
            del self._open[ticket.id]
            self._cancel(ticket)
            client.on_refusal(ticket, action.refusal)

    def _cancel(self, ticket: Ticket) -> None:
        if ticket.started_s is not None and self._admission.gates[ticket.form.backend].up:
            self._attached[ticket.form.backend].backend.cancel(ticket.id)
