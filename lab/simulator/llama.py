"""A simulated llama-server, with the gateway's view of it.

The server knows nothing of priorities or budgets. Requests take its slots in the order of their arrival. Each step has
a token of every running reply, and then as much of the waiting prompts as fits. Its tokens all come when it ends, so a
prompt holds up every reply for as long as it takes.

The gateway cannot see which slot holds what. As in the server, it counts on whichever blocks it sent last, lets only
one cache scope reuse prompts, and learns linear costs from a probe and then from the traffic.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from kvgate.costs.fit import TwoPaceFit
from kvgate.costs.step import StepWork
from kvgate.engine.scheduling.block_pool import BlockPool
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, blocks_for
from kvgate.engine.scheduling.report import Finish, Load, Progress, Report
from kvgate.gateway.backends.interface import BackendObserver
from kvgate.gateway.backends.upstream.cache_owner import CacheOwner, Claim
from kvgate.lab.simulator.backend import PIPE_S, Hardware, VirtualJob, VirtualReplica, cache_blocks
from kvgate.lab.simulator.clock import VirtualClock
from kvgate.lab.simulator.slots import SlotCache
from kvgate.policies.admission.replica_load import PrefillOrder

_REPORT_EVERY_S = 0.05  # during a long step, as the gateway guesses how far its prompts have come
_MICRO_BATCH_ROWS, _TILE_ROWS = 512, 64
_PROBED = ([(0, 128)], [(0, 512)], [(0, 1024)], [(16, 1)], [(512, 1)], [(16, 1)] * 4)  # steps, as their chunks


def llama_work(chunks: Iterable[tuple[int, int]]) -> StepWork:
    """One step's work, given the start and length of each chunk.

    On a CPU, fewer rows than a tile each read their context for themselves, as draft tokens do. A short prompt on a
    cached prefix can then take several times as long as a longer one.
    """
    work = StepWork.of(chunks := list(chunks))
    tails = [
        (start + count - rest, rest) for start, count in chunks if 1 < (rest := count % _MICRO_BATCH_ROWS) < _TILE_ROWS
    ]
    pairs = StepWork.of(tails).prefill_pairs
    return work._replace(prefill_pairs=work.prefill_pairs - pairs, guess_pairs=pairs)


@dataclass(slots=True, eq=False)
class _SlotJob:
    job: VirtualJob
    may_reuse: bool
    cached_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0

    @property
    def context_tokens(self) -> int:
        return len(self.job.prompt) + self.generated_tokens

    @property
    def tokens_to_come(self) -> int:
        """A sampled token is its own position."""
        last = min([len(self.job.prompt) + self.job.max_tokens - 1, *self.job.stop_tokens])
        return last + 1 - self.context_tokens


class VirtualLlamaServer(VirtualReplica):
    """One simulated replica of an upstream whose kind is `llama_cpp`."""

    def __init__(
        self,
        name: str,
        hardware: Hardware,
        clock: VirtualClock,
        observer: BackendObserver,
        seed: int,
        replica: str,
        claim_of: Callable[[str], Claim],
    ) -> None:
        """`claim_of` takes a tenant."""
        self._claim_of = claim_of
        super().__init__(name, hardware, clock, observer, seed, replica)

    def start(self) -> None:
        capacity = self.capacity
        slots, pool_tokens = capacity.step_sequences, capacity.total_blocks * BLOCK_TOKENS
        self._slots = SlotCache(slots, is_unified=slots > 1 and pool_tokens <= capacity.context_tokens)
        self._owner, self._sent_blocks = CacheOwner(is_unused=True), BlockPool(capacity.total_blocks)
        self._jobs: dict[int, _SlotJob] = {}  # that the gateway still awaits
        self._waiting: deque[_SlotJob] = deque()
        self._running: list[_SlotJob] = []
        self._last_job_id = -1
        self._awake = False
        self._ends_s: list[float] = []  # of the step being run, and of the decode-only steps after it
        self._fit = TwoPaceFit([(work, self._true_costs.of_step(work)) for work in map(StepWork.of, _PROBED)], 0.0)
        self._observer.backend_up(self._name, self, capacity, self._fit.costs, self._replica, PrefillOrder.IN_TURN)

    def warm(self, block_keys: Sequence[bytes]) -> None:
        if not self._owner.is_mixed:
            cache_blocks(self._sent_blocks, block_keys)
            self._report([])

    def submit(self, job: VirtualJob) -> None:
        self._owner.note(job.cache_scope, self._claim_of(job.tenant))
        if self._owner.is_mixed:
            self._sent_blocks.unpublish(range(self._sent_blocks.total) if self._sent_blocks.cached else ())
        self._jobs[job.id], self._last_job_id = _SlotJob(job, may_reuse=not self._owner.is_mixed), job.id
        self._call_at(self._clock() + PIPE_S, self._receive, self._jobs[job.id])

    def cancel(self, job_id: int) -> None:
        if self._jobs.pop(job_id, None):
            self._cut_run_short()

    def _receive(self, entry: _SlotJob) -> None:
        self._waiting.append(entry)
        if self._awake:
            self._cut_run_short()
        else:
            self._step()

    def _cut_run_short(self) -> None:
        if (steps := bisect_left(self._ends_s, self._clock()) + 1) < len(self._ends_s):
            self._ends_s = self._ends_s[:steps]
            self._call_at(self._ends_s[-1], self._end_steps, self._ends_s, {})

    def _step(self) -> None:
        self._fill_slots()
        self._awake, self._began_s = bool(self._running), self._clock()
        if not self._awake:
            return
        decoding = [entry for entry in self._running if entry.generated_tokens]
        chunks, room = {}, max(1, self.capacity.step_tokens - len(decoding))
        for entry in self._running:
            if room and not entry.generated_tokens:
                chunks[entry] = min(room, len(entry.job.prompt) - entry.computed_tokens)
                room -= chunks[entry]
        rows = [(entry.computed_tokens, chunks.get(entry, 1)) for entry in (*decoding, *chunks)]
        steps = 1
        if not chunks and all(entry.job.skip_until for entry in decoding):
            steps = min(BLOCK_TOKENS, *[entry.tokens_to_come for entry in decoding])
        self._work, growth_s = StepWork.of(rows), self._pace() * self._true_costs.of_decodes(0, len(decoding))
        first_s = self._duration_s(llama_work(rows))
        self._ends_s = [self._began_s + s for s in accumulate(first_s + step * growth_s for step in range(steps))]
        self._call_at(self._ends_s[-1], self._end_steps, self._ends_s, chunks)
        for guess in range(1, int(first_s / _REPORT_EVERY_S) if chunks else 0):
            self._call_at(
                self._began_s + guess * _REPORT_EVERY_S, self._guess, chunks, guess * _REPORT_EVERY_S / first_s
            )

    def _fill_slots(self) -> None:
        for entry in [entry for entry in self._running if self._jobs.get(entry.job.id) is not entry]:
            prompt = entry.job.prompt
            self._slots.leave([*prompt[: entry.computed_tokens], *range(len(prompt), entry.computed_tokens)])
            self._running.remove(entry)
        while self._waiting and self._slots.has_idle_slot:
            if self._jobs.get((entry := self._waiting.popleft()).job.id) is entry:
                held = max(self._slots.take(entry.job.prompt, entry.job.logged_cached_tokens), entry.job.warm_tokens)
                entry.cached_tokens = min(held, len(entry.job.prompt) - 1) if entry.may_reuse else 0
                entry.computed_tokens = entry.cached_tokens
                self._running.append(entry)

    def _guess(self, chunks: dict[_SlotJob, int], share: float) -> None:
        self._report([_progress(entry, int(share * tokens)) for entry, tokens in chunks.items()])

    def _end_steps(self, ends_s: list[float], chunks: dict[_SlotJob, int]) -> None:
        if ends_s is not self._ends_s:  # the run was cut short
            return
        self._ends_s, self.busy_s = [], self.busy_s + ends_s[-1] - self._began_s
        work = StepWork(*[len(ends_s) * amount for amount in self._work])
        self._fit.observe_stretch(work, ends_s[-1] - self._began_s, self._began_s, ends_s[-1])
        news = []
        for entry in self._running:
            job, was_decoding = entry.job, entry.generated_tokens > 0
            entry.computed_tokens += len(ends_s) if was_decoding else chunks.get(entry, 0)
            new_tokens = len(ends_s) if entry.computed_tokens >= len(job.prompt) else 0
            entry.generated_tokens += new_tokens
            if new_tokens and not was_decoding and entry.may_reuse and not self._owner.is_mixed:
                cache_blocks(self._sent_blocks, job.block_keys)
            if self._jobs.get(job.id) is entry:
                news.append(progress := _progress(entry))
                progress.text_tokens = new_tokens
                if not entry.tokens_to_come:
                    progress.finish = Finish.STOP if entry.context_tokens - 1 in job.stop_tokens else Finish.LENGTH
                    del self._jobs[job.id]
        self._report(news)
        self._step()

    def _report(self, progress: list[Progress]) -> None:
        jobs, total = self._jobs.values(), self.capacity.total_blocks
        tokens, decoding = sum([job.context_tokens for job in jobs]), sum([job.generated_tokens > 0 for job in jobs])
        held = min(sum([blocks_for(job.context_tokens) for job in jobs]), total)
        lane = sum([blocks_for(entry.context_tokens) for entry in jobs if entry.job.urgency.background])
        cached, self.peak_blocks = min(self._sent_blocks.cached, total - held), max(self.peak_blocks, held)
        blocks = total, held, cached, total - held - cached, max(0, held - lane)
        empty_slots = max(0, held * BLOCK_TOKENS - tokens)
        load = Load(*blocks, tokens, empty_slots, len(jobs) - decoding, decoding, self._last_job_id)
        report = Report(progress, load, self._sent_blocks.take_changes(), 0, 0.0, self._fit.costs)
        self._observer.backend_reported(self._name, report, self._replica)


def _progress(entry: _SlotJob, guessed_tokens: int = 0) -> Progress:
    computed = entry.computed_tokens + guessed_tokens
    return Progress(entry.job.id, (), computed, entry.cached_tokens, blocks_for(entry.context_tokens))
