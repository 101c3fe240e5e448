"""Which steps get guesses, and from where: the lookup, which is free, unless the draft model is likelier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.openings import Openings
from kvgate.engine.scheduling.plan import Capacity, Plan, Runner, Sampled
from kvgate.engine.scheduling.shortage import if_memory_allows
from kvgate.engine.speculation.drafter import Drafter
from kvgate.engine.speculation.lookup import Lookup
from kvgate.engine.speculation.odds import Bet

# After a step with no guess, it rests a step for each this many sequences. So looking costs little at any batch size.
_SEQUENCES_PER_REST = 4


@dataclass(frozen=True, slots=True)
class Speculating:
    """A `Runner` that asks the engine to guess."""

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
    return runner.target if isinstance(runner, Speculating) else runner


class Speculator:
    def __init__(self, sources: Speculating, clock: Callable[[], float]) -> None:
        self._lookup = Lookup() if sources.ngram else None
        self._drafter = Drafter(sources.draft, clock) if sources.draft else None
        self._clock = clock
        self._rest_steps = 0
        self._guessing_s = 0.0

    @property
    def resting(self) -> bool:
        return self._rest_steps > 0

    def guess(self, costs: StepCosts, openings: Openings) -> None:
        started_s, bet = self._clock(), Bet(openings, costs)
        if self._lookup:
            self._lookup.guess(openings.decodes, bet, self._drafter.chance if self._drafter else 0.0)
        if self._drafter:
            if_memory_allows(partial(self._drafter.guess, openings.decodes, bet))  # a step can do without guesses
        for opening in openings.decodes:
            if (chunk := opening.chunk).guesses and chunk.extras and chunk.extras.guide:
                chunk.guesses = chunk.guesses[: chunk.extras.guide.count_allowed(chunk.guesses)]
        self._guessing_s = self._clock() - started_s

    def account_for(self, plan: Plan) -> tuple[int, float]:
        """Call once for each plan. Its guesses, and the time that they took to make."""
        guesses = 0
        if self.resting:
            self._rest_steps -= 1
        elif not (guesses := sum([len(chunk.guesses) for chunk in plan])):
            self._rest_steps = len(plan) // _SEQUENCES_PER_REST
        seconds, self._guessing_s = self._guessing_s, 0.0
        return guesses, seconds
