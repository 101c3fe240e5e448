"""A job's state inside the engine."""

from math import inf

from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, blocks_for
from kvgate.engine.scheduling.prefix import extend_block_keys
from kvgate.engine.scheduling.report import Finish, Progress

MAX_PREEMPTIONS = 2


class SequenceState:
    def __init__(self, job: Job, step: int) -> None:
        self.job = job
        self.background = job.urgency.background
        self.tokens = list(job.prompt)
        self.blocks: list[int] = []  # empty until it starts, and again while it is preempted
        self.computed = 0
        self.published_blocks = 0
        self.cached_tokens = 0
        self.first_token_s: float | None = None
        self.preemptions = 0
        self.in_flight = False  # planned, and not yet committed
        self.last_served_step = step
        self._keys: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def pinned(self) -> bool:
        """Preempted too often: it resumes with room for its whole reply and is not preempted again."""
        return self.preemptions >= MAX_PREEMPTIONS and not self.background

    def blocks_to_start(self) -> int:
        return blocks_for(len(self.job.prompt) + self.job.max_tokens if self.pinned else len(self.tokens))

    def prefill_order(self) -> tuple[bool, int, float, int]:
        return self.background, self.job.urgency.rank, self.job.urgency.due_s, self.job.id

    def preemption_order(self) -> tuple[bool, int, bool, int]:
        """The largest is worth least. Someone is already reading a reply that has begun."""
        return self.background, self.job.urgency.rank, self.first_token_s is None, self.job.id

    def longest_step_s(self, now_s: float, decode_step_s: float) -> float:
        """The step that keeps its mean gap in budget, even if this token turns out to be its last."""
        gap_s = self.job.urgency.token_gap_s
        if self.first_token_s is None or gap_s <= decode_step_s:  # holding prefills back would not save it
            return inf
        # After a stall it catches up with half of the prefill time, not all of it.
        return max(self.first_token_s + self.generated * gap_s - now_s, (gap_s + decode_step_s) / 2)

    def keys(self) -> list[bytes]:
        if self.job.cache_scope is not None and len(self.tokens) >= (len(self._keys) + 1) * BLOCK_TOKENS:
            extend_block_keys(self._keys, self.job.cache_scope, self.tokens)
        return self._keys

    def reusable_keys(self) -> list[bytes]:
        """The last token is always computed, since its logits are needed."""
        return self.keys()[: (len(self.tokens) - 1) // BLOCK_TOKENS]

    def append(self, token: int) -> Finish | None:
        self.tokens.append(token)
        if token in self.job.stop_tokens:
            return Finish.STOP
        return Finish.LENGTH if self.generated >= self.job.max_tokens else None

    def progress(self, new_tokens: int = 0, finish: Finish | None = None, error: str | None = None) -> Progress:
        tokens = self.tokens[len(self.tokens) - new_tokens :]
        return Progress(self.job.id, tokens, self.computed, self.cached_tokens, len(self.blocks), finish, error)
