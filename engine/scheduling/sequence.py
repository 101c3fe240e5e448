"""A sequence: a job's state inside the scheduler."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvgate.engine.scheduling.job import Adapter, GrammarMatcher, Job, PendingResources, Sampling
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Chunk, LogitsState, SampledWithLogprobs, blocks_for
from kvgate.engine.scheduling.prefix import extend_block_keys
from kvgate.engine.scheduling.report import Finish, Logprob, Progress

MAX_PREEMPTIONS = 2


@dataclass(slots=True, weakref_slot=True, eq=False)
class SequenceState:
    """A job's tokens, blocks and progress. What every step reads is copied from the job, to save cache misses."""

    job: Job
    id: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    background: bool
    rank: int
    token_gap_s: float
    least_tokens: int
    prompt_tokens: int
    last_position: int  # of its last token, which needs no KV
    tokens: list[int]
    last_served_step: int
    adapter: Adapter | None
    logits_state: LogitsState | None = None
    resources: PendingResources | None = None
    adapter_copy: Future[Any] | None = None  # into the slot, when it last started
    prompt_logprobs: list[Logprob] | None = None  # so far; None if none are wanted, or once they have been reported
    newest: Sequence[int] = ()  # its last token, as the next decode's input
    blocks: list[int] = field(default_factory=list)  # empty until it starts; a new list when it is preempted
    computed: int = 0
    planned: int = 0  # what `computed` will be once the plans in flight are committed
    decoding: bool = False
    published_blocks: int = 0
    cached_tokens: int = 0
    first_token_s: float | None = None
    preemptions: int = 0
    _keys: list[bytes] = field(default_factory=list)

    @classmethod
    def of(cls, job: Job, step: int) -> "SequenceState":
        sampling, tokens, logits_state = job.sampling, list(job.prompt), None
        top_logprobs = (sampling.logprobs or 0) if job.wants_prompt_logprobs else sampling.logprobs
        edits_logits = sampling.logit_bias or sampling.penalizes or job.min_tokens or job.grammar is not None
        if top_logprobs is not None or edits_logits:
            logits_state = LogitsState(tokens, len(tokens), top_logprobs, None, job.min_tokens, job.stop_tokens)
        return cls(
            job=job,
            id=job.id,
            sampling=sampling,
            stop_tokens=job.stop_tokens,
            background=job.urgency.background,
            rank=job.urgency.rank,
            token_gap_s=job.urgency.token_gap_s,
            least_tokens=job.urgency.least_tokens,
            prompt_tokens=len(job.prompt),
            last_position=len(job.prompt) + job.max_tokens - 1,
            tokens=tokens,
            last_served_step=step,
            adapter=job.adapter,
            logits_state=logits_state,
            prompt_logprobs=[] if job.wants_prompt_logprobs else None,
            _keys=[] if job.cache_scope is None else list(job.block_keys),
        )

    @property
    def pinned(self) -> bool:
        """Whether it was preempted too often. If so it resumes with blocks for its whole reply, and keeps them."""
        return self.preemptions >= MAX_PREEMPTIONS and not self.background

    @property
    def priority(self) -> tuple[bool, int]:
        """A sequence may preempt one whose value here is larger."""
        return self.background, self.rank

    def blocks_to_start(self) -> int:
        return blocks_for(self.last_position + 1 if self.pinned else len(self.tokens))

    def prefill_order(self) -> tuple[bool, int, float, int]:
        return self.background, self.rank, self.job.urgency.due_s, self.id

    def decode_order(self) -> tuple[bool, int, int]:
        return self.background, self.rank, self.id

    def preemption_order(self) -> tuple[bool, int, bool, int]:
        """The largest is preempted first. A reply that has begun is spared, since someone is reading it."""
        return self.background, self.rank, self.first_token_s is None, self.id

    def keys(self) -> list[bytes]:
        if self.job.cache_scope is not None and len(self.tokens) >= (len(self._keys) + 1) * BLOCK_TOKENS:
            extend_block_keys(self._keys, self.job.cache_scope, self.tokens)
        return self._keys

    def reusable_keys(self) -> list[bytes]:
        return self.keys()[: self.reusable_blocks()]

    def reusable_blocks(self) -> int:
        """The blocks that the prefix cache may supply: none with the last token, or with one that needs a logprob."""
        reusable_tokens = len(self.tokens) - 1 if self.prompt_logprobs is None else len(self.prompt_logprobs)
        return min(len(self.keys()), reusable_tokens // BLOCK_TOKENS)

    def advance(self, chunk: Chunk, sampled: Sequence[int], now_s: float) -> Progress:
        finish = None
        self.computed = computed = chunk.start + len(chunk.tokens)
        self.newest = sampled
        if chunk.draft_tokens:
            accepted = self._count_accepted(chunk.draft_tokens, sampled)
            sampled, self.newest = sampled[: accepted + 1], (sampled[accepted],)
            # The KV of a rejected draft lies past `computed`, so it is never read or published, and is written over.
            self.planned = self.computed = computed = computed + accepted
        if sampled:
            self.tokens += sampled
            if self.first_token_s is None:
                self.first_token_s = now_s
            if sampled[-1] in self.stop_tokens:
                finish = Finish.STOP
            elif computed >= self.last_position:
                finish = Finish.LENGTH
        return Progress(self.id, sampled, computed, self.cached_tokens, len(self.blocks), finish)

    def advance_with_logits_state(self, chunk: Chunk, result: Sequence[int], now_s: float) -> Progress:
        matcher = self.logits_state.matcher if self.logits_state else None
        sampled, stops = self._match_grammar(matcher, chunk.draft_tokens, result) if matcher else (result, False)
        if matcher and matcher.error:
            return self.status(matcher.error)
        update = self.advance(chunk, list(sampled), now_s)
        if matcher and sampled:  # the grammar alone says when the reply is complete
            update.finish = Finish.STOP if stops else Finish.LENGTH if self.computed >= self.last_position else None
        if isinstance(result, SampledWithLogprobs):
            update.logprobs = result.logprobs[: len(update.tokens)]
            if self.prompt_logprobs is not None:
                self.prompt_logprobs[chunk.start :] = result.prompt_logprobs
                if sampled:
                    update.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        return update

    def status(self, error: str | None = None) -> Progress:
        """A progress update with no new token. An error ends the job."""
        finish = Finish.ERROR if error else None
        return Progress(self.id, (), self.computed, self.cached_tokens, len(self.blocks), finish, error)

    def _match_grammar(
        self, matcher: GrammarMatcher, draft_tokens: Sequence[int], result: Sequence[int]
    ) -> tuple[Sequence[int], bool]:
        """The accepted tokens, and whether they end the reply. A stop token counts only where the grammar may end."""
        accepted = result[: self._count_accepted(draft_tokens, result) + 1]
        for index, token in enumerate(accepted):
            matcher.accept_token(len(self.tokens) - self.prompt_tokens + index, token)
            if matcher.complete or (token in self.stop_tokens and matcher.accepting):
                return accepted[: index + 1], True
        return accepted, False

    def _count_accepted(self, draft_tokens: Sequence[int], sampled: Sequence[int]) -> int:
        """A draft token is accepted only if the model sampled that very token, so speculation cannot change a reply."""
        count = 0
        while count + 1 < len(sampled) and sampled[count] == draft_tokens[count]:
            if sampled[count] in self.stop_tokens:
                break
            count += 1
        return count
