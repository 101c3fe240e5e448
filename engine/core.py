"""The engine's step: plan, run, commit."""

import time
from collections.abc import Callable

from kvgate.costs.fit import CostFit
from kvgate.costs.step import StepCosts
from kvgate.engine.calibration import time_steps, work_of
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import Runner
from kvgate.engine.scheduling.report import Report
from kvgate.engine.scheduling.scheduler import Scheduler

_UNCALIBRATED = StepCosts(0.0, 0.0, 0.0, 0.0, 0.0)  # enough for jobs with no budgets: chunks fill the step


class EngineCore:
    def __init__(self, runner: Runner, clock: Callable[[], float] = time.monotonic) -> None:
        self.capacity = runner.capacity
        self.costs = _UNCALIBRATED
        self._runner = runner
        self._clock = clock
        self._scheduler = Scheduler(runner.capacity)
        self._fit: CostFit | None = None
        self._busy_since_s: float | None = None

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    def calibrate(self) -> None:
        """Takes a few seconds, before the first job. From then on every step refines the costs."""
        assert self._scheduler.pool.free == self.capacity.total_blocks
        self._fit = CostFit(time_steps(self._runner, self._clock))
        self.costs = self._fit.costs

    def submit(self, job: Job) -> None:
        """A job that could never run ends with an error in the next report."""
        self._scheduler.submit(job)

    def cancel(self, job_id: int) -> None:
        self._scheduler.cancel(job_id)

    def audit(self) -> None:
        """Raises BlockLeakError."""
        self._scheduler.audit()

    def step(self) -> Report:
        now_s = self._clock()
        # The time between two steps of a busy engine delays tokens as much as the steps do.
        started_s = now_s if self._busy_since_s is None else self._busy_since_s
        preemptions = self._scheduler.preemptions

        plan = self._scheduler.plan(now_s, self.costs)
        sampled = self._runner.run(plan) if plan else []
        now_s = self._clock()
        progress = self._scheduler.commit(plan, sampled, now_s)

        step_s = now_s - started_s if plan else 0.0
        self._busy_since_s = now_s if self.busy else None
        if plan and self._fit:
            self._fit.observe(work_of(plan), step_s)
            self.costs = self._fit.costs
        return Report(
            progress=progress,
            load=self._scheduler.load(),
            cache_changes=self._scheduler.pool.take_changes(),
            preemptions=self._scheduler.preemptions - preemptions,
            step_s=step_s,
            costs=self.costs,
        )
