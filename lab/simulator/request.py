"""A simulated request: its made-up prompt, and the client that waits for its reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvgate.engine.scheduling.job import Job, Urgency
from kvgate.engine.scheduling.prefix import block_keys, extend_block_keys
from kvgate.engine.scheduling.report import Finish, Progress
from kvgate.gateway.charge import finish_reason_of
from kvgate.gateway.telemetry.outcome import Outcome, outcome_of
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.lab.results import RequestResult
from kvgate.lab.simulator.backend import VirtualJob
from kvgate.lab.traffic import Arrival
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.attainment import tpot_s, ttft_s
from kvgate.policies.contract.model import PromptStrategy
from kvgate.policies.decisions import Decision, Ruling
from kvgate.policies.quotas import Lease
from kvgate.policies.request import BackendLimits, TokenizedPrompt

# The cache keys of a client's last uncut prompts, by scope and serial. Its next ones begin alike.
KnownKeys = dict[tuple[bytes, int], list[bytes]]


class VirtualPrompt:
    """A prompt of made-up tokens, equal to another exactly where the traffic says that they share a prefix.

    The policy sees only lengths and cache keys, so no token is kept while a request waits.
    """

    def __init__(
        self,
        arrival: Arrival,
        serial: int,
        scopes: Mapping[str, bytes | None],
        limits: Mapping[str, BackendLimits],
        known_keys: KnownKeys,
    ) -> None:
        """`serial` makes the rest of the prompt its own; a retry or a later turn has that of the first request."""
        self.scopes = scopes
        has_kin = arrival.prefix or arrival.branches or arrival.warm_tokens
        self.is_unique = not (has_kin or arrival.retries or arrival.script or arrival.n > 1)
        self._arrival = arrival
        self._serial = serial
        self._limits = limits
        self._known_keys = known_keys
        self._keeps_head = False
        self._encoded: dict[tuple[bytes | None, int], TokenizedPrompt] = {}

    def encode(self, backend: str, limit: int | None = None) -> TokenizedPrompt:
        return self._encode(backend, self._arrival.prompt_tokens)

    def shorten(self, backend: str, strategy: PromptStrategy, max_tokens: int) -> TokenizedPrompt:
        self._keeps_head = strategy is PromptStrategy.TRUNCATE_MIDDLE
        return self._encode(backend, min(self._arrival.prompt_tokens, max(max_tokens, 1)))

    def tokens(self, count: int) -> list[int]:
        """The prompt, cut to `count`. A cut loses the shared prefix, but for the half that `truncate_middle` keeps."""
        shared = count if count == self._arrival.prompt_tokens else count // 2 if self._keeps_head else 0
        tokens: list[int] = []
        if self._arrival.branches:
            # Each token is its position, as a reply's are. One that differs is enough to change every key after it.
            tokens += range(shared)
            for start, branch_id in self._arrival.branches:
                if start < shared:
                    tokens[start] = -1 - branch_id
        elif prefix := self._arrival.prefix:
            for part in prefix.parts:
                tokens += [2 * part] * min(prefix.part_tokens, shared - len(tokens))
        tokens += [2 * self._serial + 1] * (count - len(tokens))
        for start, end in self._arrival.script.replies if self._arrival.script else ():
            if end <= shared:
                tokens[start:end] = range(start, end)  # as the backend made them up
        return tokens

    def _encode(self, backend: str, count: int) -> TokenizedPrompt:
        # Hashing is slow, and a key is of no use to a prompt that cannot run or that no other will ever match.
        fits = backend in self._limits and count <= self._limits[backend].context_tokens
        scope = self.scopes[backend] if fits and not self.is_unique else None
        if (scope, count) not in self._encoded:
            keys = () if scope is None else self._block_keys(scope, count)
            self._encoded[scope, count] = TokenizedPrompt(range(count), keys)
        return self._encoded[scope, count]

    def _block_keys(self, scope: bytes, count: int) -> list[bytes]:
        if count < self._arrival.prompt_tokens:
            return block_keys(scope, self.tokens(count))
        keys = self._known_keys[scope, self._serial] = [*self._known_keys.get((scope, self._serial), ())]
        extend_block_keys(keys, scope, self.tokens(count))
        return keys


@dataclass(slots=True, eq=False)
class SimulatedRequest:
    """One attempt at a request. It is the dispatcher's client, and its fields fill in as the clock runs."""

    arrival: Arrival
    serial: int  # counts the traffic's arrivals; a retry or a later turn has that of the first request
    on_end: Callable[["SimulatedRequest"], None]
    known_keys: KnownKeys = field(default_factory=dict)
    prompts: tuple[VirtualPrompt, ...] = ()
    traffic_class: str | None = None
    lease: Lease | None = None
    admission: AdmissionRequest | None = None
    finish: Finish | None = None
    refusal: Ruling | None = None
    finished_sequences: int = 0
    cancelled: bool = False
    fast_forward: bool = False  # its backend may take shortcuts
    ended_s: float | None = None

    @property
    def ended(self) -> bool:
        return self.ended_s is not None

    @property
    def is_at_risk(self) -> bool:
        """Whether time alone could end it: it awaits its first token, or has a deadline."""
        return self.arrival.deadline_ms is not None or not (self.admission and self.admission.usage.generated_tokens)

    @property
    def kept_promise(self) -> bool:
        """Whether it was served whole and within budget."""
        return self.ended and self.result().outcome is Outcome.WITHIN_BUDGET

    def open(self, admission: AdmissionRequest, urgency: Urgency) -> Job:
        prompt, output_tokens = self.prompts[admission.index // self.arrival.n], self.arrival.output_tokens
        # Admission learns from how replies end, so one that runs to its max_tokens must not seem to stop by itself.
        stops = [] if output_tokens == self.arrival.max_tokens else [admission.prompt_tokens + output_tokens - 1]
        # A reply that is ended midway is judged on its tokens so far, so those must be current.
        may_skip = self.fast_forward and self.arrival.leaves_after_s is None and self.arrival.deadline_ms is None
        last_position = admission.prompt_tokens + min(output_tokens, admission.candidate.max_tokens) - 1
        return VirtualJob(
            admission.id,
            prompt.tokens(admission.prompt_tokens),
            admission.candidate.max_tokens,
            stop_tokens=frozenset(stops),
            cache_scope=prompt.scopes[admission.candidate.backend],
            urgency=urgency,
            block_keys=admission.candidate.prompt.block_keys,
            skip_until=last_position if may_skip else 0,
            is_unique=self.fast_forward and prompt.is_unique,
            warm_tokens=self.arrival.warm_tokens,
            logged_cached_tokens=(self.arrival.logged and self.arrival.logged.cached_tokens) or 0,
            tenant=admission.tenant,
        )

    def on_progress(self, admission: AdmissionRequest, progress: Progress) -> None:
        assert self.ended_s is None
        self.finished_sequences += progress.finish is not None
        if self.finished_sequences == self.arrival.sequences:
            self.admission, self.finish = admission.root, progress.finish
            self.on_end(self)

    def on_refusal(self, admission: AdmissionRequest, ruling: Ruling) -> None:
        assert self.ended_s is None
        self.admission, self.refusal = admission, ruling
        self.on_end(self)

    def record(self) -> RequestRecord:
        """The record that the server's telemetry would get once the request has ended."""
        assert self.ended_s is not None
        admission, refusal, arrival = self.admission, self.refusal, self.arrival
        record = RequestRecord(
            "", "", "chat", arrival.at_s, round(1e9 * arrival.at_s), admission=admission, ended_s=self.ended_s
        )
        record.tenant, record.traffic_class, record.params = arrival.tenant, self.traffic_class, arrival.params
        record.prompt_tokens = arrival.prompts * arrival.prompt_tokens
        if admission is None:
            record.rulings = [refusal] if refusal else []
            return record
        record.rulings = admission.rulings
        if refusal:
            record.finish_reason = finish_reason_of(admission, refusal)
        else:
            record.finish_reason = "cancelled" if self.cancelled else "stop" if self.finish is Finish.STOP else "length"
        return record

    def result(self) -> RequestResult:
        """The result, judged as the server's own attainment is."""
        admission, refusal = self.admission, self.refusal
        reason = refusal.reason.value if refusal and refusal.reason else None
        outcome = outcome_of(self.record())
        if admission is None:
            return RequestResult(self.arrival, outcome, self.traffic_class, (Decision.REFUSE.value,), reason)
        return RequestResult(
            self.arrival,
            outcome,
            self.traffic_class,
            tuple(ruling.decision.value for ruling in admission.rulings),
            reason,
            ttft_s(admission),
            tpot_s(admission),
            admission.usage.generated_tokens,
            admission.usage.cached_tokens,
            None if admission.started_s is None else admission.candidate.backend,
        )
