"""A request as the policy sees it: who asks, for what, and on which backends it could run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from msgspec.structs import force_setattr

from kvgate.policies.contract.model import Mode, Priority, PromptStrategy, Task, Terms, TrafficClass
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import RefusedError, Ruling


class Caller(DataStruct, frozen=True):
    """An identified tenant, and its terms in the contract."""

    tenant: str
    terms: Terms
    key: str | None = None  # the name of the API key that it sent, if that has one
    plan: str | None = None  # the one that its header or its token named, if that gave it its terms


class AdmissionParams(DataStruct, frozen=True):
    """The parameters of a request that bear on admission, with headers already laid over body fields."""

    model: str | None = None
    traffic_class: str | None = None
    priority: Priority | None = None
    max_tokens: int | None = None
    deadline_ms: float | None = None
    session: str | None = None  # the caller's name for its session
    n: int = 1  # replies to each prompt
    structured: bool = False  # it has a format or a forced tool
    batch: bool = False  # it is a line of a batch job
    unnamed_session: bytes = b""  # the id of the session that it continues or begins, if the caller names none
    max_tokens_is_ceiling: bool = False  # its API makes callers state one, so a shorter reply beats a refusal
    task: Task = Task.GENERATE


class TokenizedPrompt(DataStruct, frozen=True):
    """A prompt in one backend's tokens."""

    tokens: Sequence[int]  # the policy reads only the length, so a `range` stands for a stated count
    block_keys: Sequence[bytes] = ()  # prefix-cache keys of its full blocks
    guessed_tokens: int = 0  # among them, such as an image's; they are forecast, but no limit refuses for them
    form: object = None  # the gateway's own record of what these tokens stand for
    is_estimate: bool = False  # its length is from a sample, since no limit was near enough to need a count

    def lowered_to(self, tokens: int) -> "TokenizedPrompt":
        """With as much less guessed as it takes to be this short, or with nothing guessed."""
        if (excess := min(len(self.tokens) - tokens, self.guessed_tokens)) <= 0:
            return self
        return replace(self, tokens=range(len(self.tokens) - excess), guessed_tokens=self.guessed_tokens - excess)


class TokenizedInputs(TokenizedPrompt, frozen=True, kw_only=True):
    """The inputs of a pooling request. Admission takes them for one prompt, so `tokens` stands for their sum."""

    lengths: Sequence[int]
    param: str  # where the request lists them
    may_be_cut: bool = False  # the caller has asked the server to cut any that is too long


class TextOnlyError(RefusedError):
    """The refusal of a prompt with media by a backend that reads only text. Another backend may take it."""


class Prompt(Protocol):
    """The prompt, tokenized on demand, since each backend has its own tokenizer."""

    def encode(self, backend: str, limit: int | None = None) -> TokenizedPrompt:
        """Raises RefusedError if this backend cannot read it.

        Given a `limit`, its length may be an estimate, which is over the limit if and only if the true length is.
        """

    def shorten(self, backend: str, strategy: PromptStrategy, max_tokens: int) -> TokenizedPrompt:
        """The longest cut within `max_tokens`, or the shortest that the strategy allows if none is."""


@dataclass(frozen=True, slots=True)
class StatedPrompt:
    """A prompt known only by its length. It is taken to be uncached, and to shorten to any length."""

    tokens: int

    def encode(self, backend: str, limit: int | None = None) -> TokenizedPrompt:
        return TokenizedPrompt(range(self.tokens))

    def shorten(self, backend: str, strategy: PromptStrategy, max_tokens: int) -> TokenizedPrompt:
        return TokenizedPrompt(range(min(self.tokens, max(max_tokens, 1))))


@dataclass(frozen=True, slots=True)
class BackendLimits:
    """A backend's context window and KV pool, and the arithmetic of its blocks."""

    context_tokens: int
    total_blocks: int
    block_tokens: int

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def shared_blocks(self, prompt_tokens: int) -> int:
        """The blocks that all replies to one prompt have in common. Each computes the last token for itself."""
        return (prompt_tokens - 1) // self.block_tokens

    def tokens_at_start(self, candidate: "BackendCandidate") -> int:
        """Every prompt once, and for each further reply its own copy of the last block."""
        if not candidate.prompts:
            return len(candidate.prompt.tokens)
        shared = sum(self.shared_blocks(len(prompt.tokens)) for prompt in candidate.prompts) * self.block_tokens
        return shared + candidate.n * (candidate.prompt_tokens - shared)

    def blocks_of(self, candidate: "BackendCandidate", reply_tokens: int) -> int:
        """The blocks that the request holds with every reply that long."""
        if not candidate.prompts:
            return self.blocks_for(candidate.prompt_tokens + reply_tokens)
        n, sizes = candidate.n, [len(prompt.tokens) for prompt in candidate.prompts]
        return sum(n * self.blocks_for(size + reply_tokens) - (n - 1) * self.shared_blocks(size) for size in sizes)

    def blocks_within(self, percent: float | None) -> int:
        return self.total_blocks if percent is None else int(self.total_blocks * percent / 100)


class BackendCandidate(DataStruct, frozen=True):
    """The request cut to fit one backend's window and pool, its class and its tenant."""

    backend: str
    prompt: TokenizedPrompt  # the longest, if there are several
    max_tokens: int  # of each reply
    rulings: tuple[Ruling, ...] = ()  # what made it so: reductions, a move to another class, a forced route
    adapter: str | None = None
    prompts: tuple[TokenizedPrompt, ...] = ()  # all of them, if it has more than one sequence
    sequences: int = 1
    generates: bool = True  # a pooling request's whole reply is one token to admission, and none to quotas
    shortest_reply: int | None = None  # how far max_tokens may still be lowered for a quota, if it is a ceiling
    prompt_tokens: int = 0  # every prompt once; it is worked out here

    def __post_init__(self) -> None:
        tokens = sum([len(prompt.tokens) for prompt in self.prompts]) if self.prompts else len(self.prompt.tokens)
        force_setattr(self, "prompt_tokens", tokens)

    @property
    def n(self) -> int:
        """Replies to each prompt."""
        return self.sequences // len(self.prompts) if self.prompts else self.sequences

    @property
    def most_tokens(self) -> int:
        return self.prompt_tokens + (self.sequences * self.max_tokens if self.generates else 0)


class ClassifiedRequest(DataStruct, frozen=True):
    """A request that has passed every rule which does not depend on load."""

    caller: Caller
    traffic_class: TrafficClass
    priority: Priority
    deadline_ms: float | None
    primary: BackendCandidate
    # Where the class may route it, in order, less the targets that cannot take it. None is the batch lane.
    routes: tuple[BackendCandidate | None, ...] = ()
    session: bytes = b""  # the key that the turns of one session share, and no other tenant's; a batch line has none
    batch: bool = False  # it belongs in the batch lane, and waits there for as long as it takes
    session_is_named: bool = False  # by the caller
    # If it is observed, it is sent as the first of these, and `primary` and `routes` are what enforcing would use.
    unchanged: tuple[BackendCandidate, ...] = ()
    would: tuple[Ruling, ...] = ()  # likewise: a refusal for its size, and what its quotas would have led to
    class_if_enforced: TrafficClass | None = None  # likewise: another, if the prompt guard would have moved it

    @property
    def is_observed(self) -> bool:
        """Whether it is passed on as it is. A line of a batch job asks to wait, so it never is."""
        return self.traffic_class.mode is Mode.OBSERVE and not self.batch

    @property
    def has_routes(self) -> bool:
        return len(self.unchanged) > 1 if self.is_observed else bool(self.routes)
