"""The real engine core on a virtual clock, with a runner that only takes time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from kvgate.costs.profile import Profile
from kvgate.costs.step import StepCosts
from kvgate.engine.calibration import work_of
from kvgate.engine.core import EngineCore
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, Plan, Sampled
from kvgate.gateway.backends.interface import BackendObserver
from kvgate.lab.simulator.clock import VirtualClock

_PIPE_S = 0.0005  # from the engine's process to the gateway's
_VOCAB_SIZE = 1 << 62  # every request and every shared prefix has a token of its own


@dataclass(frozen=True, slots=True)
class Hardware:
    costs: StepCosts  # the truth, which the engine has to learn; `error` is the spread of a step's time
    capacity: Capacity
    replicas: int = 1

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
        return cls(profile.costs, capacity, replicas)


class VirtualBackend:
    """A sampled token is its own position, so a job with the stop token p ends at position p."""

    def __init__(
        self,
        name: str,
        hardware: Hardware,
        clock: VirtualClock,
        observer: BackendObserver,
        seed: int,
        replica: str = "",
    ) -> None:
        self.capacity = replace(hardware.capacity, vocab_size=_VOCAB_SIZE)
        self.slowdown = 1.0
        self.preemptions = 0
        self.busy_s = 0.0
        self.peak_blocks = 0
        self._name, self._replica, self._clock, self._observer = name, replica, clock, observer
        self._true_costs = hardware.costs
        self._noise = Random(f"{seed} {replica}" if replica else seed)
        self._engine_now_s = 0.0  # runs ahead of the clock during a step
        self._life = 0  # a crash ends it, and with it the steps and reports on their way
        self.start()

    def start(self) -> None:
        self._commands: list[Callable[[], None]] = []
        self._awake = False
        self.core = EngineCore(self, lambda: self._engine_now_s)
        self.core.calibrate()
        self._observer.backend_up(self._name, self, self.capacity, self.core.costs, self._replica)

    def crash(self) -> None:
        self._life += 1
        self._observer.backend_down(self._name, "it crashed", self._replica)

    def submit(self, job: Job) -> None:
        self._send(partial(self.core.submit, job))

    def cancel(self, job_id: int) -> None:
        self._send(partial(self.core.cancel, job_id))

    def run(self, plan: Plan) -> Sequence[Sampled]:
        noise = self._noise.lognormvariate(0, self._true_costs.error)
        self._engine_now_s += self._true_costs.of_step(work_of(plan)) * self.slowdown * noise
        return [(chunk.start + len(chunk.tokens),) if chunk.sampling else () for chunk in plan]

    def _send(self, command: Callable[[], None]) -> None:
        self._commands.append(command)
        if not self._awake:
            self._awake = True
            self._call_at(self._clock() + _PIPE_S, self._step)

    def _call_at(self, at_s: float, action: Callable[[], None]) -> None:
        life = self._life
        self._clock.call_at(at_s, lambda: action() if self._life == life else None)

    def _step(self) -> None:
        commands, self._commands = self._commands, []
        self._awake = bool(commands) or self.core.busy
        if not self._awake:
            return
        for command in commands:
            command()
        self._engine_now_s = self._clock()
        report = self.core.step()
        self.preemptions += report.preemptions
        self.busy_s += report.step_s
        self.peak_blocks = max(self.peak_blocks, report.load.held_blocks)
        # As in the server, the next step has begun by the time that the gateway hears of this one.
        self._call_at(self._engine_now_s, self._step)
        self._call_at(
            self._engine_now_s + _PIPE_S, partial(self._observer.backend_reported, self._name, report, self._replica)
        )
