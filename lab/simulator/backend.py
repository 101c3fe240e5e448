"""A simulated backend: the real engine core on a virtual clock, with a model runner that only takes time.

The scheduler, the block pool and the prefix cache are those of the server. Only the forward pass is replaced. Its
duration is the cost model's time for the step, multiplied by log-normal noise. The engine is not told those costs: it
calibrates and refits its own, as it does on real hardware.

Most steps do nothing but add one token to each running reply, and simulating them one by one would take most of the
time. So a run of such steps is fast-forwarded. The clock advances by the time of all of them, and the scheduler commits
their tokens in one step, as speculative draft tokens that were all accepted. A run stops at the next submit, cancel or
finish, is taken only when no step in it could preempt, and is at most one KV block long. The engine therefore ends in
the state that single steps would have left, and the gateway hears of each token less than a block late.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from math import inf, pi, sqrt
from random import Random

from kvgate.costs.profile import Profile
from kvgate.costs.step import StepCosts, StepWork
from kvgate.engine.core import EngineCore
from kvgate.engine.scheduling.block_pool import BlockPool
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, Plan, Sampled, work_of
from kvgate.engine.scheduling.report import Load, Report
from kvgate.gateway.backends.interface import BackendObserver
from kvgate.lab.simulator.clock import VirtualClock

_VOCAB_SIZE = 1 << 62  # every request and every shared prefix has a token of its own
_SPREAD_PER_MEAN_ERROR = sqrt(pi / 2)

PIPE_S = 0.0005  # from the gateway's process to the server's, or back
_MAX_SKIPPED_STEPS = BLOCK_TOKENS  # a reply takes its next block after the run, so it must not fill that one


@dataclass(frozen=True, slots=True)
class Hardware:
    """The true step costs and the capacity of a backend's replicas."""

    costs: StepCosts  # the truth, which the engine has to learn; `error` is the spread of a step's time
    capacity: Capacity
    replicas: int = 1
    paces: Sequence[tuple[float, float]] = ()  # from when, in order, and how many times as long its steps then take

    @classmethod
    def of(cls, profile: Profile, replicas: int = 1) -> "Hardware":
        sizes = profile.capacity
        capacity = Capacity(
            total_blocks=sizes.kv_tokens // BLOCK_TOKENS,
            context_tokens=sizes.context_tokens,
            vocab_size=_VOCAB_SIZE,
            step_tokens=sizes.step_tokens,
            step_sequences=sizes.step_sequences,
            kv_bytes_per_token=sizes.kv_bytes_per_token,
            weights_id=profile.model,
            device=profile.device,
        )
        return cls(replace(profile.costs, error=_SPREAD_PER_MEAN_ERROR * profile.costs.error), capacity, replicas)


@dataclass(slots=True)
class VirtualJob(Job):
    """A job with hints on which shortcuts the simulation may take for it."""

    skip_until: int = 0  # the position of its last token, if its steps may be fast-forwarded
    is_unique: bool = False  # no other prompt begins as its does
    warm_tokens: int = 0
    logged_cached_tokens: int = 0
    tenant: str = ""


class _TrustingCapacity(Capacity):
    def why_impossible(self, job: Job) -> str | None:
        """Made-up tokens are all in the vocabulary, and checking those of a long prompt is slow."""
        return self.why_too_long("the prompt", len(job.prompt), job.max_tokens)


class _ResumableCore(EngineCore):
    @property
    def pool(self) -> BlockPool:
        return self._scheduler.pool

    def resume(self) -> None:
        """The time since the last step went on other steps, so it says nothing of the next one's cost."""
        self._busy_since_s = None


class VirtualReplica(ABC):
    """One simulated server. A sampled token is its own position, so a job with the stop token p ends at position p."""

    def __init__(
        self, name: str, hardware: Hardware, clock: VirtualClock, observer: BackendObserver, seed: int, replica: str
    ) -> None:
        self.capacity: Capacity = _TrustingCapacity(*astuple(replace(hardware.capacity, vocab_size=_VOCAB_SIZE)))
        self.slowdown = 1.0
        self.preemptions = 0
        self.busy_s = 0.0
        self.peak_blocks = 0
        self._name, self._replica, self._clock, self._observer = name, replica, clock, observer
        self._true_costs, self._paces = hardware.costs, hardware.paces
        self._noise = Random(f"{seed} {replica}" if replica else seed)
        self._generation = 0  # a crash ends it, and with it the steps and reports on their way
        self.start()

    @abstractmethod
    def start(self) -> None:
        """Comes up empty."""

    @abstractmethod
    def warm(self, block_keys: Sequence[bytes]) -> None:
        """Takes it that this prefix has been cached since before the traffic began, and tells the gateway."""

    def crash(self) -> None:
        self._generation += 1
        self._observer.backend_down(self._name, "it crashed", self._replica)

    def _pace(self) -> float:
        begun = bisect_right(self._paces, (self._clock(), inf))
        return self.slowdown * (self._paces[begun - 1][1] if begun else 1.0)

    def _duration_s(self, work: StepWork) -> float:
        spread = self._true_costs.error
        noise = self._noise.lognormvariate(-spread * spread / 2, spread)
        return self._true_costs.of_step(work) * self._pace() * noise

    def _call_at(self, at_s: float, action: Callable[..., None], *arguments: object) -> None:
        generation = self._generation
        self._clock.call_at(at_s, lambda: action(*arguments) if self._generation == generation else None)


class VirtualBackend(VirtualReplica):
    """A replica that runs kvgate's engine, and is also that engine's model runner."""

    _engine_now_s = 0.0  # runs ahead of the clock during a step
    _skipped_steps = 0  # whose tokens the step being run also yields

    def start(self) -> None:
        self._reported_load = Load.empty(self.capacity.total_blocks)
        self._commands: list[Callable[[], None]] = []
        self._awake = False
        self._caches = False
        self._skip_until: dict[int, int] = {}  # by job
        self._run_starts_s: list[float] = []  # of each step of the run being fast-forwarded
        self._run_growth_s = 0.0  # how much longer each is than the one before
        self.core = _ResumableCore(self, lambda: self._engine_now_s)
        self.core.calibrate()
        self._observer.backend_up(self._name, self, self.capacity, self.core.costs, self._replica)

    def warm(self, block_keys: Sequence[bytes]) -> None:
        cache_blocks(self.core.pool, block_keys)
        self._deliver(Report((), self._reported_load, self.core.pool.take_changes(), 0, 0.0, self.core.costs))

    def submit(self, job: Job) -> None:
        if isinstance(job, VirtualJob) and not job.urgency.background:
            self._skip_until[job.id] = job.skip_until
        # Hashing is slow, and the cache serves a unique prompt only after a preemption. Its blocks would be older than
        # any that are cached later, so leaving them out changes no eviction.
        is_crowded = self.preemptions > 0 or 2 * self.peak_blocks > self.capacity.total_blocks
        self._caches = self._caches or is_crowded or not (isinstance(job, VirtualJob) and job.is_unique)
        job = job if self._caches else replace(job, cache_scope=None)
        self._send(partial(self.core.submit, job))

    def cancel(self, job_id: int) -> None:
        self._skip_until.pop(job_id, None)
        self._send(partial(self.core.cancel, job_id))

    def run(self, plan: Plan) -> Sequence[Sampled]:
        self._engine_now_s += self._duration_s(work_of(plan))
        if not (skipped := self._skipped_steps):
            return [(chunk.start + len(chunk.tokens),) if chunk.sampling else () for chunk in plan]
        drawn = [list(range(chunk.start + 1, chunk.start + skipped + 2)) for chunk in plan]
        for chunk, tokens in zip(plan, drawn, strict=True):
            chunk.draft_tokens = tokens[:-1]
        return drawn

    def _send(self, command: Callable[[], None]) -> None:
        self._commands.append(command)
        if starts_s := self._run_starts_s:
            self._end_run(starts_s, bisect_right(starts_s, self._clock()))
        elif not self._awake:
            self._awake = True
            self._call_at(self._clock() + PIPE_S, self._step, None)

    def _step(self, last: Report | None) -> None:
        commands, self._commands = self._commands, []
        self._awake = bool(commands) or self.core.busy
        if not self._awake:
            return
        for command in commands:
            command()
        if last and not commands and (starts_s := self._decode_only_steps(last)):
            self._run_starts_s = starts_s
            self._call_at(starts_s[-1], self._end_run, starts_s, len(starts_s))
        else:
            self._take_step(self._clock())

    def _decode_only_steps(self, last: Report) -> list[float]:
        """The start times of the coming steps that can be fast-forwarded. Only the last may end a reply."""
        load, until = last.load, self._skip_until
        if load.prefill or load.free_blocks + load.cached_blocks < 2 * load.decode:
            return []
        running = [progress for progress in last.progress if not progress.finish]
        steps = min(
            [_MAX_SKIPPED_STEPS, *[until.get(progress.job_id, 0) - progress.computed_tokens for progress in running]]
        )
        if steps < 2 or len(running) != load.decode:
            return []
        costs, pace, starts_s = self._true_costs, self._pace(), [self._clock()]
        first_s = costs.of_step(costs.decoding(len(running), sum([progress.computed_tokens for progress in running])))
        self._run_growth_s = pace * costs.of_decodes(0, len(running))
        for step in range(steps - 1):
            starts_s.append(starts_s[-1] + pace * first_s + step * self._run_growth_s)
        return starts_s

    def _end_run(self, starts_s: list[float], steps: int) -> None:
        if starts_s is self._run_starts_s:  # a command may have cut it short
            self._run_starts_s, self._skipped_steps = [], steps - 1
            # The last step is timed on the contexts of the first, so what they have grown by is added here.
            start_s = starts_s[steps - 1] + (steps - 1) * self._run_growth_s
            self.busy_s += start_s - starts_s[0]
            self.core.resume()
            self._take_step(start_s)
            self._skipped_steps = 0

    def _take_step(self, start_s: float) -> None:
        self._engine_now_s = start_s
        report = self.core.step()
        self.preemptions += report.preemptions
        self.busy_s += report.step_s
        self.peak_blocks = max(self.peak_blocks, report.load.held_blocks)
        for progress in report.progress:
            if progress.finish:
                self._skip_until.pop(progress.job_id, None)
        # As in the server, the next step has begun by the time that the gateway hears of this one.
        self._call_at(self._engine_now_s, self._step, report)
        self._call_at(self._engine_now_s + PIPE_S, self._deliver, report)

    def _deliver(self, report: Report) -> None:
        self._reported_load = report.load
        self._observer.backend_reported(self._name, report, self._replica)


def cache_blocks(pool: BlockPool, block_keys: Sequence[bytes]) -> None:
    """Makes a prefix the most recently used in a pool's cache, as far as there is room."""
    pool.share(blocks := pool.lookup(block_keys), background=False)
    missing = block_keys[len(blocks) : len(blocks) + pool.available]
    pool.publish(added := pool.allocate(len(missing), background=False), missing)
    pool.release(blocks + added, background=False)
