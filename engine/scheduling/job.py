"""A job: its parameters, and the adapter and grammar that are prepared for it while it waits.

Times are `time.monotonic()`, which processes on one host share.
"""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from math import inf
from typing import Any, Protocol

from kvgate.costs.pacing import NO_OVERDRAFT, Overdraft
from kvgate.engine.thinking import ThinkingState

FREE_TEXT = ""  # the grammar of a reply whose thinking alone is constrained, by a budget
GREEDY_BELOW = 1e-4  # a lower temperature would overflow the logits


class SamplingRange:
    """The least and the greatest value of each sampling parameter that the engine accepts."""

    temperature = 0, inf
    top_p = 0, 1
    top_k = 0, inf
    seed = -(2**63), 2**64 - 1
    min_p = 0, 1
    penalty = -2, 2  # presence and frequency
    repetition_penalty = 0.01, 100  # it multiplies and divides logits, which must stay finite
    logit_bias = -100, 100
    logprobs = 0, 20


@dataclass(slots=True, unsafe_hash=True)  # as are the others made for each job: frozen, it is three times as slow
class Sampling:
    """A job's sampling parameters."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0: no filter
    seed: int = 0  # any 64-bit integer, signed or not; with the position, it keys the noise
    min_p: float = 0.0
    presence_penalty: float = 0.0  # these two count the reply's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt's too
    logit_bias: tuple[tuple[int, float], ...] = ()  # token, and what is added to its logit
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each one drawn; None: no report

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1

    @property
    def uses_top_p(self) -> bool:
        return self.top_p < 1 and not self.is_greedy

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty) or self.repetition_penalty != 1


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter, identified by a digest of its files and not by its name."""

    folder: str
    digest: str


@dataclass(slots=True, unsafe_hash=True)
class Urgency:
    """A job's priority and latency budgets, as the scheduler needs them."""

    rank: int = 0  # lower runs first and is preempted last
    due_s: float = inf  # when the first token is due; orders prefills within a rank
    token_gap_s: float = inf  # the TPOT budget: the mean gap between tokens to stay under
    max_prefill_s: float = inf  # the most prefill in a step that it joins, since arrivals wait a step out
    background: bool = False  # runs on spare time and blocks alone
    least_tokens: int = 0  # how long its reply is trusted to be: until then it may lag behind its TPOT budget
    overdraft: Overdraft = NO_OVERDRAFT
    keep_kv_s: float = field(default=0.0, compare=False)


@dataclass(slots=True, unsafe_hash=True)
class Job:
    """A request to generate one sequence from one tokenized prompt."""

    id: int  # unique; among equals, the lower goes first
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    cache_scope: bytes | None = None  # jobs share cached blocks within a scope; None: no caching
    urgency: Urgency = field(default_factory=Urgency)
    block_keys: Sequence[bytes] = ()  # of the prompt in that scope, if the sender has them; else the engine hashes it
    grammar: str | None = None  # in llguidance's form; the reply is a text that it accepts, or the start of one
    wants_prompt_logprobs: bool = False  # report the prompt's log-probabilities too, as `sampling.logprobs` asks
    adapter: Adapter | None = None  # `cache_scope` must tell adapters apart
    min_tokens: int = 0  # no stop token is drawn among this many, unless the grammar allows nothing else
    thinking: ThinkingState | None = None  # where the reply starts, if it may think; the grammar is for its answer
    thinking_budget: float = inf  # in tokens; the closing tag is then forced. It needs `thinking` and a `grammar`.


class ResourceError(Exception):
    """A failure to load an adapter or compile a grammar. The message is for the job's caller, and is never logged."""


class GrammarMatcher(Protocol):
    """One reply's position in its grammar, for structured output."""

    @property
    def error(self) -> str | None: ...

    @property
    def accepting(self) -> bool:
        """Whether the reply could end here."""

    @property
    def complete(self) -> bool:
        """Whether the reply has to end here."""

    def accept_token(self, index: int, token: int) -> None:
        """Advance past the reply's token of this index, unless that is already done."""

    def count_allowed(self, draft_tokens: Sequence[int]) -> int: ...

    def masks(self, draft_tokens: Sequence[int]) -> list[bytes]:
        """A bitmask of the allowed next tokens, and one more after each draft token up to the first forbidden one."""


Grammar = Callable[[Job], GrammarMatcher]  # a compiled grammar, which makes a matcher for each job


@dataclass(frozen=True, slots=True)
class PendingResources:
    """A job's adapter and grammar, which other threads prepare while it waits. The job fails if either does."""

    adapter: Future[Any] | None = None
    grammar: Future[Grammar] | None = None
    # Called as the job starts, with the adapters that must keep their slots. It gives the copy that the job waits for.
    bring_in_adapter: Callable[[Collection[Adapter]], Future[Any] | None] | None = None

    @property
    def futures(self) -> list[Future[Any]]:
        return [future for future in (self.adapter, self.grammar) if future]
