"""A job's state inside the engine."""

from collections.abc import Sequence

from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Chunk, blocks_for
from kvgate.engine.scheduling.prefix import extend_block_keys
from kvgate.engine.scheduling.report import Finish, Progress

MAX_PREEMPTIONS = 2


class SequenceState:
    def __init__(self, job: Job, step: int) -> None:
        self.job = job
        self.background, self.rank, self.token_gap_s = job.urgency.background, job.urgency.rank, job.urgency.token_gap_s
        self.standing = self.background, self.rank  # it may preempt those of a larger one
        self.prompt_tokens = len(job.prompt)
        self.last_position = len(job.prompt) + job.max_tokens - 1  # of its last token, which needs no KV
        self.tokens = list(job.prompt)
        self.blocks: list[int] = []  # empty until it starts; a new, empty list when it is preempted
        self.computed = 0
        self.planned = 0  # what `computed` will be once the plans in flight are committed
        self.decoding = False
        self.published_blocks = 0
        self.cached_tokens = 0
        self.first_token_s: float | None = None
        self.preemptions = 0
        self.last_served_step = step
        self._keys: list[bytes] = []

    @property
    def pinned(self) -> bool:
        """Preempted too often: it resumes with room for its whole reply and is not preempted again."""
        return self.preemptions >= MAX_PREEMPTIONS and not self.background

    def blocks_to_start(self) -> int:
        return blocks_for(self.last_position + 1 if self.pinned else len(self.tokens))

    def prefill_order(self) -> tuple[bool, int, float, int]:
        return self.background, self.rank, self.job.urgency.due_s, self.job.id

    def decode_order(self) -> tuple[bool, int, int]:
        return self.background, self.rank, self.job.id

    def preemption_order(self) -> tuple[bool, int, bool, int]:
        """The largest is worth least. Someone is already reading a reply that has begun."""
        return self.background, self.rank, self.first_token_s is None, self.job.id

    def keys(self) -> list[bytes]:
        if self.job.cache_scope is not None and len(self.tokens) >= (len(self._keys) + 1) * BLOCK_TOKENS:
            extend_block_keys(self._keys, self.job.cache_scope, self.tokens)
        return self._keys

    def reusable_keys(self) -> list[bytes]:
        """The last token is always computed, since its logits are needed."""
        return self.keys()[: (len(self.tokens) - 1) // BLOCK_TOKENS]

    def advance(self, chunk: Chunk, sampled: Sequence[int], now_s: float) -> Progress:
        job, finish = self.job, None
        self.computed = computed = chunk.start + len(chunk.tokens)
        if chunk.guesses:
            confirmed = self._count_confirmed(chunk.guesses, sampled)
            sampled = sampled[: confirmed + 1]
            # The KV of a wrong guess lies past `computed`, so it is never read or published, and is written over.
            self.planned = self.computed = computed = computed + confirmed
        if sampled:
            self.tokens += sampled
            if self.first_token_s is None:
                self.first_token_s = now_s
            if sampled[-1] in job.stop_tokens:
                finish = Finish.STOP
            elif computed >= self.last_position:
                finish = Finish.LENGTH
        return Progress(job.id, sampled, computed, self.cached_tokens, len(self.blocks), finish)

    def notice(self, error: str | None = None) -> Progress:
        """Its state with no new token. An error ends it."""
        finish = Finish.ERROR if error else None
        return Progress(self.job.id, (), self.computed, self.cached_tokens, len(self.blocks), finish, error)

    def _count_confirmed(self, guesses: Sequence[int], sampled: Sequence[int]) -> int:
        """A guess stands only if the model drew that very token, so guessing cannot change a reply."""
        count = 0
        while count + 1 < len(sampled) and sampled[count] == guesses[count]:
            if sampled[count] in self.job.stop_tokens:
                break
            count += 1
        return count
