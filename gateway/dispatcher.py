"""Joins the admission policy to the backends. No I/O of its own, so the server and the simulator share it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import Capacity
from kvgate.engine.scheduling.report import Finish, Load, Report
from kvgate.gateway.backends.interface import Backend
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


class Dispatcher:
    def __init__(self, contract: Contract, clock: Callable[[], float]) -> None:
        raise NotImplementedError

    def submit(self, order: Order, arrived_s: float, client: Client) -> Ticket:
        """Start, queue or refuse. The client may be called before this returns."""
        raise NotImplementedError

    def preview(self, order: Order) -> Ticket:
        """The ticket that `submit` would return now, with nothing run, queued or remembered."""
        raise NotImplementedError

    def release(self, ticket: Ticket) -> None:
        """Give back its queue slot and its blocks. Safe at any time, and safe to repeat."""
        raise NotImplementedError

    def tick(self) -> None:
        """Call every TICK_S: deadlines pass even while no backend reports."""
        raise NotImplementedError

    def reload(self, contract: Contract) -> None:
        """Requests already here keep the class and terms that they arrived under."""
        raise NotImplementedError

    def shut_down(self) -> None:
        """End every waiting and running request with `shutting_down`."""
        raise NotImplementedError

    def limits(self) -> Mapping[str, BackendLimits]:
        """A snapshot, for each backend that has ever been up."""
        raise NotImplementedError

    def states(self) -> Mapping[str, BackendState]:
        """For each backend that has ever been up."""
        raise NotImplementedError

    def backend_up(self, name: str, backend: Backend, capacity: Capacity, costs: StepCosts) -> None:
        raise NotImplementedError

    def backend_reported(self, name: str, report: Report) -> None:
        raise NotImplementedError

    def backend_down(self, name: str, cause: str) -> None:
        """Its running requests fail; its waiting ones stay, as long as their budgets allow."""
        raise NotImplementedError
