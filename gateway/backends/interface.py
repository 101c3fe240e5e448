"""What the dispatcher needs of a backend, and what a backend tells it."""

from typing import Protocol

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import Capacity
from kvgate.engine.scheduling.report import Report


class Backend(Protocol):
    """Neither call blocks, raises or calls the observer back before it returns."""

    def submit(self, job: Job) -> None: ...

    def cancel(self, job_id: int) -> None:
        """Harmless for a job that has ended."""


class BackendObserver(Protocol):
    def backend_up(self, name: str, backend: Backend, capacity: Capacity, costs: StepCosts) -> None:
        """It is empty and takes jobs, after a start or a restart."""

    def backend_reported(self, name: str, report: Report) -> None: ...

    def backend_down(self, name: str, cause: str) -> None:
        """Every job that it held is lost."""
