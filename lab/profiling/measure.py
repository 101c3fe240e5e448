"""Step costs from the real engine process, with its scheduler planning the steps under the contract's budgets.

A round lets prompts of about one length in, one after another, and keeps every reply running. So it passes through
prefill alone, prefill in ever smaller chunks beside ever more decodes, and decodes alone at halving batch sizes. Each
prompt is followed by a few that only add to it, since a short chunk on a cached context has a cost of its own.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, cycle
from math import exp, log, sqrt
from random import Random

from kvgate.costs.fit import CostFit, StepShape
from kvgate.costs.profile import Origin, Profile, ProfileCapacity, ProfileError
from kvgate.costs.regression import TimedStep
from kvgate.costs.step import StepCosts, StepWork
from kvgate.engine.channel import Ready, RunnerFactory
from kvgate.engine.scheduling.job import Job, Urgency
from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.engine.scheduling.report import Finish, Report
from kvgate.engine.speculation.speculator import load_without_speculation
from kvgate.gateway.backends.process import EngineProcess
from kvgate.gateway.telemetry.replay import server_id
from kvgate.policies.admission.constraints import SloConstraints, tpot_target_s
from kvgate.policies.contract.model import Contract

_ROUNDS = 6  # each length twice, so that a change in the machine's pace is not taken for a cost of that length
_FILLING_SHARE = 0.7  # of a round
_SHORT_PROMPT_TOKENS = 48
_ADDED_TOKENS = (8, 128)  # to a cached prompt: the fewest and the most
_FOLLOW_UPS = 3
_WINDOWS = 100  # like steps are summed into about this many samples, so the fit is to the pace with its stalls
_STEP_TIMEOUT_S = 120.0


def measure_engine(
    contract: Contract, backend: str, factory: RunnerFactory, seconds: float, progress: Callable[[float], None]
) -> tuple[Profile, int]:
    """The profile, and the longest prompt that was timed. Raises ProfileError."""
    ready, steps = asyncio.run(_measure(contract, backend, factory, seconds, progress))
    capacity = ready.capacity
    sizes = ProfileCapacity(
        capacity.total_blocks * BLOCK_TOKENS,
        capacity.context_tokens,
        capacity.step_tokens,
        capacity.step_sequences,
        capacity.kv_bytes_per_token,
    )
    spec = contract.backends[backend]
    profile = Profile(spec.engine.model, capacity.device, Origin.MEASURED, fit_steps(steps), sizes, server_id(spec))
    return profile, round(max(work.chunk_context for work, _ in steps))


def fit_steps(steps: Sequence[TimedStep]) -> StepCosts:
    """Costs that add up to the time that the steps took."""
    total_s = sum(seconds for _, seconds in steps)
    by_shape = defaultdict(list)
    for step in sorted(steps, key=lambda step: step[0].prefill_pairs or step[0].decode_context):
        by_shape[StepShape.of(step[0])].append(step)
    fitted = CostFit([window for alike in by_shape.values() for window in _windows(alike, total_s / _WINDOWS)]).costs
    pace = total_s / sum(fitted.of_step(work) for work, _ in steps)
    error = sum(abs(seconds - pace * fitted.of_step(work)) for work, seconds in steps) / total_s
    return fitted.at_pace(pace, min(error, 1))


def _windows(steps: Sequence[TimedStep], window_s: float) -> Iterator[TimedStep]:
    start, seconds = 0, 0.0
    for end, (_, step_s) in enumerate(steps, 1):
        if (seconds := seconds + step_s) >= window_s:
            yield StepWork(*map(sum, zip(*(work for work, _ in steps[start:end]), strict=True))), seconds
            start, seconds = end, 0.0


async def _measure(
    contract: Contract, backend: str, factory: RunnerFactory, seconds: float, progress: Callable[[float], None]
) -> tuple[Ready, list[TimedStep]]:
    reports: asyncio.Queue[Report | None] = asyncio.Queue()
    engine = EngineProcess(reports.put_nowait, time.monotonic)
    engine.ended.add_done_callback(lambda _: reports.put_nowait(None))
    try:
        await engine.load(partial(load_without_speculation, factory))
        if not engine.ready.done():
            raise await _failure(engine)
        workload = _Workload(engine, reports, contract, backend)
        started_s = time.monotonic()
        for tokens in cycle(workload.prompt_lengths(_FILLING_SHARE * seconds / _ROUNDS)):
            await workload.round(tokens, seconds / _ROUNDS)
            if (share := (time.monotonic() - started_s) / seconds) >= 1 - 0.5 / _ROUNDS:
                break
            progress(share)
        return engine.ready.result(), workload.steps
    finally:
        await engine.stop()


async def _failure(engine: EngineProcess) -> ProfileError:
    failed = engine.ended.result()
    return ProfileError(f"the engine stopped: {failed.cause if failed else await engine.exit_cause()}")


class _Workload:
    def __init__(
        self, engine: EngineProcess, reports: asyncio.Queue[Report | None], contract: Contract, backend: str
    ) -> None:
        self.steps: list[TimedStep] = []
        self._engine, self._reports, self._constraints = engine, reports, SloConstraints(contract, backend)
        self._capacity, self._costs = engine.ready.result().capacity, engine.ready.result().costs
        served = [each for each in contract.traffic_classes.values() if each.backend in (None, backend)]
        self._classes = sorted(served or contract.traffic_classes.values(), key=lambda each: each.max_prompt_tokens)
        self._room_tokens = min(self._capacity.context_tokens, self._capacity.total_blocks * BLOCK_TOKENS)
        self._random, self._ids = Random(0), count()
        self._running: list[int] = []
        self._prefilling: set[int] = set()
        self._load_blocks = 0

    def prompt_lengths(self, filling_s: float) -> tuple[int, int, int]:
        """Short, middling, and as long as the contract allows or two rounds' time does."""
        allowed = min(self._classes[-1].max_prompt_tokens, self._room_tokens * 3 // 4)
        longest = max(2, self._costs.prefill_within(2 * filling_s, 0, allowed))
        shortest = min(_SHORT_PROMPT_TOKENS, longest)
        return shortest, round(sqrt(shortest * longest)), longest

    async def round(self, prompt_tokens: int, seconds: float) -> None:
        capacity, full_s = self._capacity, time.monotonic() + _FILLING_SHARE * seconds
        most_jobs = min(capacity.step_sequences, capacity.step_tokens)
        while True:
            prompt = self._fresh(self._random.randint(max(2, prompt_tokens * 3 // 4), prompt_tokens))
            await self._prefill(prompt, self._room_tokens - len(prompt))
            for _ in range(_FOLLOW_UPS if len(prompt) > _ADDED_TOKENS[1] and len(self._running) < most_jobs else 0):
                added = round(exp(self._random.uniform(*map(log, _ADDED_TOKENS))))
                await self._prefill(prompt[:-added] + self._fresh(added), 1)
            is_full = self._load_blocks + prompt_tokens / BLOCK_TOKENS > capacity.total_blocks / 2
            if is_full or len(self._running) >= most_jobs or time.monotonic() >= full_s:
                break
        stage_s = (1 - _FILLING_SHARE) * seconds / max(1, len(self._running).bit_length())
        while self._running:
            until_s = time.monotonic() + stage_s
            while self._running and time.monotonic() < until_s:
                await self._step()
            kept = len(self._running) // 2
            for job_id in self._running[kept:]:
                self._engine.cancel(job_id)
            del self._running[kept:]

    def _fresh(self, tokens: int) -> list[int]:
        return self._random.choices(range(self._capacity.vocab_size), k=tokens)

    async def _prefill(self, prompt: list[int], max_tokens: int) -> None:
        fitting = next((each for each in self._classes if len(prompt) <= each.max_prompt_tokens), self._classes[-1])
        gap_s, max_prefill_s = tpot_target_s(fitting.p95_tpot_ms), self._constraints.max_prefill_s(self._costs)
        job = Job(
            next(self._ids),
            prompt,
            max_tokens,
            cache_scope=b"profile",
            urgency=Urgency(token_gap_s=gap_s, max_prefill_s=max_prefill_s),
        )
        self._running.append(job.id)
        self._prefilling.add(job.id)
        self._engine.submit(job)
        while self._prefilling:
            await self._step()

    async def _step(self) -> None:
        try:
            report = await asyncio.wait_for(self._reports.get(), _STEP_TIMEOUT_S)
        except TimeoutError:
            raise ProfileError(f"the engine took no step for {_STEP_TIMEOUT_S:g} s") from None
        if report is None:
            raise await _failure(self._engine)
        for progress in report.progress:
            if progress.finish is Finish.ERROR:
                raise ProfileError(f"the engine failed a request: {progress.error}")
            if progress.tokens:
                self._prefilling.discard(progress.job_id)
            if progress.finish and progress.job_id in self._running:
                self._running.remove(progress.job_id)
        self._costs, self._load_blocks = report.costs, report.load.held_blocks
        if report.timing:
            self.steps.append((report.timing.work, report.timing.measured_s))
