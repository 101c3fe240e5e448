"""The choice of proposer for each step: n-gram lookup, which is free, unless the draft model is likelier right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

from kvgate.costs.step import StepCosts, StepWork
from kvgate.engine.scheduling.builder import DraftBudget
from kvgate.engine.scheduling.oom_retry import if_memory_allows
from kvgate.engine.scheduling.plan import Capacity, Plan, Runner, Sampled
from kvgate.engine.speculation.acceptance import DraftValue
from kvgate.engine.speculation.draft_model import DraftModelProposer
from kvgate.engine.speculation.ngram import NgramProposer

# After a step with no draft, skip one step for each this many sequences, so that trying is cheap at any batch size.
_SEQUENCES_PER_BACKOFF_STEP = 4
# Looking for n-grams may take this share of the steps' time, and what its drafts have saved. It rests while in debt.
_LOOKUP_SHARE = 0.005
# In steps' time, so that old savings do not pay for a long stretch with nothing to find, nor a stall stop it for long.
_MOST_CREDIT, _MOST_DEBT = 1, 64 * _LOOKUP_SHARE
_PLANNING_FACTOR = 2  # the scheduler takes about as long again to make room for drafts


@dataclass(frozen=True, slots=True)
class SpeculativeRunner:
    """A `Runner` together with the proposers that the engine should use for it."""

    target: Runner
    ngram: bool = False
    draft: Runner | None = None  # with as many blocks, and no token that the target lacks

    @property
    def capacity(self) -> Capacity:
        return self.target.capacity

    def run(self, plan: Plan) -> Sequence[Sampled]:
        return self.target.run(plan)


def load_without_speculation(load: Callable[[], Runner]) -> Runner:
    """The same model and the same size of pool, for measuring plain steps."""
    runner = load()
    return runner.target if isinstance(runner, SpeculativeRunner) else runner


class Speculator:
    """The driver of an engine's proposers, which backs off while they find nothing worth proposing."""

    def __init__(self, runner: SpeculativeRunner, clock: Callable[[], float]) -> None:
        self._ngram = NgramProposer() if runner.ngram else None
        self._draft_model = DraftModelProposer(runner.draft, clock) if runner.draft else None
        self._clock = clock
        self._backoff_steps = 0
        self._proposing_s = 0.0
        self._credit_s = inf

    @property
    def is_backing_off(self) -> bool:
        return self._backoff_steps > 0 or self._credit_s < 0

    def propose(self, costs: StepCosts, budget: DraftBudget) -> None:
        started_s, value = self._clock(), DraftValue(budget, costs)
        if self._ngram:
            self._ngram.propose(budget.slots, value, self._draft_model.rate if self._draft_model else 0.0)
        if self._draft_model:
            if_memory_allows(partial(self._draft_model.propose, budget.slots, value))  # drafts are optional
        for slot in budget.slots:
            if (chunk := slot.chunk).draft_tokens and chunk.logits_state and chunk.logits_state.matcher:
                chunk.draft_tokens = chunk.draft_tokens[: chunk.logits_state.matcher.count_allowed(chunk.draft_tokens)]
        self._proposing_s = self._clock() - started_s
        if not self._draft_model:  # whose time is weighed against its gain before it runs
            self._credit_s -= _PLANNING_FACTOR * self._proposing_s

    def account_for(self, plan: Plan, was_asked: bool) -> tuple[int, float]:
        """Call once for each plan. Returns its number of draft tokens, and the time spent proposing them."""
        if not was_asked:
            self._backoff_steps = max(self._backoff_steps - 1, 0)
            return 0, 0.0
        if not (drafted := sum([len(chunk.draft_tokens) for chunk in plan])):
            self._backoff_steps = len(plan) // _SEQUENCES_PER_BACKOFF_STEP
        seconds, self._proposing_s = self._proposing_s, 0.0
        return drafted, seconds

    def note_step(self, work: StepWork, step_s: float, sequences: int, accepted: int) -> None:
        earned_s = step_s * (_LOOKUP_SHARE + accepted / (sequences + accepted))
        least_s = 0.0 if work.prefill_tokens else -_MOST_DEBT * step_s  # a new prompt is always worth a look
        self._credit_s = min(max(self._credit_s + earned_s, least_s), _MOST_CREDIT * step_s)
