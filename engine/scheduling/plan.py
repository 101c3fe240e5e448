"""The interface between the scheduler and the model runner: a plan goes in, and sampled tokens come out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from kvgate.costs.step import StepWork
from kvgate.engine.scheduling.job import Adapter, GrammarMatcher, Job, PendingResources, Sampling
from kvgate.engine.scheduling.report import Logprob

BLOCK_TOKENS = 16
PENDING = (-1,)  # the tokens of a decode whose one token is still being sampled, by the plan before


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(slots=True, weakref_slot=True, eq=False)
class LogitsState:
    """The per-job state of logits processing. Only a job that edits its logits, or reports logprobs, has one."""

    tokens: Sequence[int]  # its prompt and reply, which grow as plans are committed
    prompt_tokens: int
    top_logprobs: int | None  # how many of the likeliest tokens each logprob lists; None: no logprobs
    matcher: GrammarMatcher | None = None
    min_tokens: int = 0
    stop_tokens: Collection[int] = ()


class SampledWithLogprobs(list[int]):
    """A chunk's sampled tokens, for a job that asks for logprobs."""

    logprobs: Sequence[Logprob] = ()  # one for each
    prompt_logprobs: Sequence[Logprob] = ()  # one for each of the chunk's `logprob_rows`


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A decode is a chunk of one."""

    job_id: int
    tokens: Sequence[int]
    start: int  # position of the first; the KV of all earlier positions is in `blocks`
    blocks: Sequence[int]  # position p lives in blocks[p // BLOCK_TOKENS]; may run past the chunk's end
    sampling: Sampling | None  # None while the prompt goes on, so no logits are needed
    draft_tokens: Sequence[int] = ()  # speculative; they run after `tokens`, and a token is sampled after each
    adapter: Adapter | None = None
    logits_state: LogitsState | None = None
    logprob_rows: int = 0  # how many of its first rows give the logprob of the next prompt token


Plan = Sequence[Chunk]

# The token sampled after a chunk (none in mid-prompt), then one after each draft token. The list stops at the first
# logits that are not finite, and is None if those came first. A job that asks for logprobs gets `SampledWithLogprobs`.
Sampled = Sequence[int] | None


def work_of(plan: Plan) -> StepWork:
    drafts = [(chunk.start + len(chunk.tokens), len(chunk.draft_tokens)) for chunk in plan if chunk.draft_tokens]
    top_p_rows = sum([1 + len(chunk.draft_tokens) for chunk in plan if chunk.sampling and chunk.sampling.uses_top_p])
    return StepWork.of([(chunk.start, len(chunk.tokens)) for chunk in plan], drafts, top_p_rows)


@dataclass(frozen=True, slots=True)
class Capacity:
    """The fixed limits and identity of a loaded model and its KV pool."""

    total_blocks: int
    context_tokens: int
    vocab_size: int
    step_tokens: int  # most tokens in one plan
    step_sequences: int  # most chunks in one plan
    kv_bytes_per_token: int
    weights_id: str  # differs when the weights do
    device: str
    adapter_slots: int = 0  # most different adapters in one plan
    buckets: Sequence[int] = ()  # the rising numbers of rows that a plan with a chunk is padded up to
    dtype: str | None = None  # what the model computes in, where that is known

    def why_impossible(self, job: Job) -> str | None:
        if not job.prompt or job.max_tokens < 1:
            return "a job needs at least one prompt token and one output token"
        if min(job.prompt) < 0 or max(job.prompt) >= self.vocab_size:
            return f"the prompt has a token id outside the vocabulary of {self.vocab_size}"
        if job.sampling.logit_bias and not all(0 <= token < self.vocab_size for token, _ in job.sampling.logit_bias):
            return f"logit_bias has a token id outside the vocabulary of {self.vocab_size}"
        if not 0 <= (job.sampling.logprobs or 0) <= self.vocab_size:
            return f"logprobs asks for {job.sampling.logprobs} tokens, and the vocabulary has {self.vocab_size}"
        if job.adapter and not self.adapter_slots:
            return "the job names an adapter, and this engine has no slot for one"
        return self.why_too_long("the prompt", len(job.prompt), job.max_tokens)

    def why_too_long(self, subject: str, prompt_tokens: int, max_tokens: int) -> str | None:
        """Why a prompt and its reply overflow the context window or the KV pool, or None if they fit both."""
        for name, limit in ("model's context", self.context_tokens), ("KV pool", self.total_blocks * BLOCK_TOKENS):
            if prompt_tokens + max_tokens > limit:
                size = f"{subject} has {prompt_tokens} tokens and max_tokens is {max_tokens}"
                return f"{size}, but the {name} holds {limit} in all"
        return None


class Runner(Protocol):
    """A model runner, as the scheduler sees it."""

    @property
    def capacity(self) -> Capacity: ...

    def run(self, plan: Plan) -> Sequence[Sampled]:
        """Write each chunk's KV and sample where it asks; one result a chunk."""


@runtime_checkable
class PreparingRunner(Protocol):
    """A runner that supports adapters and grammars."""

    def prepare(self, job: Job) -> PendingResources:
        """Start loading a job's adapter and compiling its grammar, and return at once."""


@runtime_checkable
class QueuingRunner(Protocol):
    """A runner that executes asynchronously, so the host can plan the next step. Only it is given PENDING tokens."""

    def queue(self, plan: Plan) -> Callable[[], Sequence[Sampled]]:
        """Queue a plan behind the earlier ones. Returns a function that waits for its results."""
