"""A job's state inside the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvgate.engine.scheduling.job import Job, Sampling
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Chunk, blocks_for
from kvgate.engine.scheduling.prefix import extend_block_keys
from kvgate.engine.scheduling.report import Finish, Progress

MAX_PREEMPTIONS = 2


@dataclass(slots=True, weakref_slot=True, eq=False)
class SequenceState:
    """What every step reads of the job is copied here: with hundreds of sequences, each pointer is a cache miss."""

    job: Job
    id: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    background: bool
    rank: int
    token_gap_s: float
    prompt_tokens: int
    last_position: int  # of its last token, which needs no KV
    tokens: list[int]
    last_served_step: int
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
        return cls(
            job=job,
            id=job.id,
            sampling=job.sampling,
            stop_tokens=job.stop_tokens,
            background=job.urgency.background,
            rank=job.urgency.rank,
            token_gap_s=job.urgency.token_gap_s,
            prompt_tokens=len(job.prompt),
            last_position=len(job.prompt) + job.max_tokens - 1,
            tokens=list(job.prompt),
            last_served_step=step,
            _keys=[] if job.cache_scope is None else list(job.block_keys),
        )

    @property
    def pinned(self) -> bool:
        """Preempted too often: it resumes with room for its whole reply and is not preempted again."""
        return self.preemptions >= MAX_PREEMPTIONS and not self.background

    def blocks_to_start(self) -> int:
        return blocks_for(self.last_position + 1 if self.pinned else len(self.tokens))

    def prefill_order(self) -> tuple[bool, int, float, int]:
        return self.background, self.rank, self.job.urgency.due_s, self.id

    def decode_order(self) -> tuple[bool, int, int]:
        return self.background, self.rank, self.id

    def preemption_order(self) -> tuple[bool, int, bool, int]:
        """The largest is worth least. Someone is already reading a reply that has begun."""
        return self.background, self.rank, self.first_token_s is None, self.id

    def keys(self) -> list[bytes]:
        if self.job.cache_scope is not None and len(self.tokens) >= (len(self._keys) + 1) * BLOCK_TOKENS:
            extend_block_keys(self._keys, self.job.cache_scope, self.tokens)
        return self._keys

    def reusable_keys(self) -> list[bytes]:
        """The last token is always computed, since its logits are needed."""
        return self.keys()[: (len(self.tokens) - 1) // BLOCK_TOKENS]

    def advance(self, chunk: Chunk, sampled: Sequence[int], now_s: float) -> Progress:
        finish = None
        self.computed = computed = chunk.start + len(chunk.tokens)
        self.newest = sampled
        if chunk.guesses:
            confirmed = self._count_confirmed(chunk.guesses, sampled)
            sampled, self.newest = sampled[: confirmed + 1], (sampled[confirmed],)
            # The KV of a wrong guess lies past `computed`, so it is never read or published, and is written over.
            self.planned = self.computed = computed = computed + confirmed
        if sampled:
            self.tokens += sampled
            if self.first_token_s is None:
                self.first_token_s = now_s
            if sampled[-1] in self.stop_tokens:
                finish = Finish.STOP
            elif computed >= self.last_position:
                finish = Finish.LENGTH
        return Progress(self.id, sampled, computed, self.cached_tokens, len(self.blocks), finish)

    def notice(self, error: str | None = None) -> Progress:
        """Its state with no new token. An error ends it."""
        finish = Finish.ERROR if error else None
        return Progress(self.id, (), self.computed, self.cached_tokens, len(self.blocks), finish, error)

    def _count_confirmed(self, guesses: Sequence[int], sampled: Sequence[int]) -> int:
        """A guess stands only if the model drew that very token, so guessing cannot change a reply."""
        count = 0
        while count + 1 < len(sampled) and sampled[count] == guesses[count]:
            if sampled[count] in self.stop_tokens:
                break
            count += 1
        return count
