"""The engine core. A step is plan, run, commit; on a runner that can queue, the next is planned while one runs."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from itertools import cycle
from typing import NamedTuple

from kvgate.costs.fit import CostFit
from kvgate.costs.regression import fit_line
from kvgate.costs.step import StepCosts, StepWork
from kvgate.engine.calibration import time_short_steps, time_steps
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.oom_retry import OomRetryRunner, if_memory_allows
from kvgate.engine.scheduling.plan import Plan, PreparingRunner, QueuingRunner, Runner, Sampled, work_of
from kvgate.engine.scheduling.report import Report, StepTiming
from kvgate.engine.scheduling.scheduler import Scheduler
from kvgate.engine.scheduling.tiers.interface import TieredRunner
from kvgate.engine.scheduling.tiers.scheduler import TieredScheduler
from kvgate.engine.speculation.speculator import SpeculativeRunner, Speculator

_UNCALIBRATED = StepCosts(0.0, 0.0, 0.0, 0.0, 0.0)  # enough for jobs with no budgets: chunks fill the step

# An arrival cannot join a step that is already queued. Behind a long step that wait costs more than planning saves.
_LONGEST_OVERLAPPED_STEP_S = 0.05
# Code is cold after a step, so the fit takes short steps a few at a time. Its quickest average is far slower than this.
_FIT_EVERY_S = 0.02
_PLAIN_STEPS_PER_TIMING = 8  # after a brief calibration, where the costs serve only to price draft tokens
_POLL_S = 0.005  # the longest that an engine that only awaits resources or transfers ignores arrivals


class _PlannedStep(NamedTuple):
    plan: Plan
    work: StepWork
    results: Callable[[], Sequence[Sampled]] | None  # waits for them; None if it is not queued
    drafted: int
    proposing_s: float
    has_restored: bool  # then its time says little about its work
    overrun_s: float = 0.0  # how long queueing it went on after the step before should have ended


class EngineCore:
    """The scheduler, the model runner and the online cost model, driven one step at a time."""

    def __init__(self, runner: Runner, clock: Callable[[], float] = time.monotonic) -> None:
        self.capacity = runner.capacity
        self.costs = _UNCALIBRATED
        self._speculative = runner if isinstance(runner, SpeculativeRunner) else None
        self._runner = self._speculative.target if self._speculative else runner
        self._queue = self._runner.queue if isinstance(self._runner, QueuingRunner) else None
        self._prepare = self._runner.prepare if isinstance(self._runner, PreparingRunner) else None
        self._clock = clock
        tiers = self._runner.tiers if isinstance(self._runner, TieredRunner) else None
        self._scheduler = TieredScheduler(runner.capacity, tiers) if tiers else Scheduler(runner.capacity)
        self._oom_retry = OomRetryRunner(self._runner, self._scheduler.fail, clock)
        self._fit: CostFit | None = None
        self._times_plain_step = cycle([True])
        self._unfitted: list[StepTiming] = []
        self._unfitted_s = 0.0
        self._speculator: Speculator | None = None
        self._queued: _PlannedStep | None = None
        self._busy_since_s: float | None = None

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or self._queued is not None

    def calibrate(self, *, briefly: bool = False) -> None:
        """Fit the cost model, before the first job. Takes seconds. Later steps refine it, and may speculate.

        `briefly` takes only a few steps, which is enough to price draft tokens but not to keep a budget.
        """
        assert self._scheduler.pool.free == self.capacity.total_blocks
        if briefly:
            self._fit = CostFit(time_short_steps(self._runner, self._clock), fit_line)
            self._times_plain_step = cycle([True] + [False] * (_PLAIN_STEPS_PER_TIMING - 1))
        else:
            self._fit = CostFit(time_steps(self._runner, self._clock))
        self.costs = self._fit.costs
        if self._speculative:
            self._speculator = Speculator(self._speculative, self._clock)

    def submit(self, job: Job) -> None:
        """Queue a job. One that could never run ends with an error in the next report."""
        needs_resources = job.adapter is not None or job.grammar is not None
        self._scheduler.submit(job, self._prepare(job) if needs_resources and self._prepare else None)

    def cancel(self, job_id: int) -> None:
        self._scheduler.cancel(job_id)

    def audit(self) -> None:
        """Check that every block is accounted for. Raises BlockLeakError."""
        self._scheduler.audit()

    def step(self) -> Report:
        now_s = self._clock()
        # The time between two steps of a busy engine delays tokens as much as the steps do.
        started_s = now_s if self._busy_since_s is None else self._busy_since_s
        preemptions = self._scheduler.preemptions

        step = self._queued or self._begin(now_s)
        self._queued = self._begin_after(step, started_s) if step.results else None
        if step.results:
            plan, sampled = step.plan, step.results()
        else:
            plan = self._scheduler.without_pending(step.plan) if self._queue else step.plan
            sampled = self._oom_retry.run(plan) if plan else []
        now_s = self._clock()
        progress = self._scheduler.commit(plan, sampled, now_s)

        step_s = now_s - started_s if step.plan else 0.0
        self._busy_since_s = now_s if self.busy else None
        if not (step.plan or progress) and (awaited := self._scheduler.awaited):
            wait(awaited, _POLL_S, FIRST_COMPLETED)
            self._busy_since_s = None
        timing = None
        is_timed = step.drafted or step.work.prefill_tokens or next(self._times_plain_step)
        if step.plan and self._fit and is_timed and not step.has_restored:
            # A prefill's many launches can outlast the step before it, and are no part of that step's cost.
            moved_s = step.overrun_s - (self._queued.overrun_s if self._queued else 0.0)
            timing = StepTiming(step.work, self.costs.of_step(step.work), step_s - step.proposing_s + moved_s)
            self._unfitted.append(timing)
            self._unfitted_s += step_s
        if self._fit and self._unfitted and (self._unfitted_s >= _FIT_EVERY_S or self._busy_since_s is None):
            self._update_costs(self._fit)
        accepted = sum([len(update.tokens[1:]) for update in progress]) if step.drafted else 0
        if self._speculator and plan:
            self._speculator.note_step(step.work, step_s, len(plan), accepted)
        return Report(
            progress=progress,
            load=self._scheduler.load(),
            cache_changes=self._scheduler.pool.take_changes(),
            preemptions=self._scheduler.preemptions - preemptions,
            step_s=step_s,
            costs=self.costs,
            draft_tokens=step.drafted,
            accepted_tokens=accepted,
            tier_events=self._scheduler.take_tier_events(),
            timing=timing,
            tier_changes=self._scheduler.take_tier_changes(),
        )

    def _update_costs(self, fit: CostFit) -> None:
        for work, _, measured_s in self._unfitted:
            fit.observe(work, measured_s)
        self.costs, self._unfitted, self._unfitted_s = fit.costs, [], 0.0

    def _begin(self, start_s: float) -> _PlannedStep:
        speculator = self._speculator
        proposer = partial(speculator.propose, self.costs) if speculator and not speculator.is_backing_off else None
        plan = self._scheduler.plan(start_s, self.costs, proposer)
        drafted, proposing_s = speculator.account_for(plan, proposer is not None) if speculator else (0, 0.0)
        results = if_memory_allows(partial(self._queue, plan)) if plan and self._queue else None
        return _PlannedStep(plan, work_of(plan), results, drafted, proposing_s, self._scheduler.has_restored)

    def _begin_after(self, running: _PlannedStep, started_s: float) -> _PlannedStep | None:
        """Plan the next step while one runs. A draft needs the token before it, so not while speculation is active."""
        running_s = self.costs.of_step(running.work)
        may_propose = self._speculator is not None and not self._speculator.is_backing_off
        if may_propose or running_s > _LONGEST_OVERLAPPED_STEP_S:
            return None
        end_s = max(started_s + running_s, self._clock())
        return self._begin(end_s)._replace(overrun_s=max(0.0, self._clock() - end_s))
