"""The calls between the dispatcher and a replica: jobs one way, and reports the other."""

from typing import Any, Protocol, TypeVar

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import Capacity
from kvgate.engine.scheduling.report import Report
from kvgate.policies.admission.replica_load import ExternalLoad, PrefillOrder
from kvgate.policies.admission.request import FailedAttempt
from kvgate.policies.decisions import Ruling

JobT_contra = TypeVar("JobT_contra", bound=Job, contravariant=True)


class ModelServer(Protocol[JobT_contra]):
    """One replica, which runs the kind of job that its backend opens.

    Neither call blocks, raises or calls the observer back before it returns.
    """

    def submit(self, job: JobT_contra) -> None: ...

    def cancel(self, job_id: int) -> None:
        """Harmless for a job that has ended."""


class BackendObserver(Protocol):
    """The receiver of a backend's events. A backend is one server, or a pool of replicas that each have a name."""

    def backend_up(
        self,
        name: str,
        backend: ModelServer[Any],
        capacity: Capacity,
        costs: StepCosts,
        replica: str = "",
        prefill_order: PrefillOrder = PrefillOrder.BY_BUDGET,
    ) -> None:
        """The replica takes jobs. One that was down is empty; one that was up or retired keeps its jobs."""

    def backend_reported(self, name: str, report: Report, replica: str = "") -> None:
        """The load is that of this gateway's jobs alone."""

    def backend_down(self, name: str, cause: str, replica: str = "") -> None:
        """Every job that it held is lost, and none is cancelled. Waiters stay as long as their budgets allow."""


class PoolObserver(BackendObserver, Protocol):
    """The receiver of the further events of an upstream pool, whose replicas come and go and may turn jobs away."""

    def replica_retired(self, name: str, replica: str, cause: str | None = None, *, fails_calls: bool = False) -> None:
        """The replica takes no new jobs, and is forgotten when its last has ended. Any caller may read the cause.

        With `fails_calls`, a caller who went to it directly would get an error, where otherwise it might be served.
        """

    def job_returned(self, name: str, replica: str, job_id: int, failure: FailedAttempt | None) -> None:
        """The job ended before its first token. After a failure it is tried once more; with none it was never sent."""

    def job_rejected(self, job_id: int, refusal: Ruling) -> None:
        """The server finds the request itself at fault, so no other replica is tried."""

    def backend_shared(self, name: str, replica: str, external: ExternalLoad) -> None:
        """The replica's load from everyone else, until further notice."""
