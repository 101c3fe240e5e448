"""Guesses by a smaller model with the same vocabulary.

Its KV pool has as many blocks as the main one and is read through the same block tables, so it needs no accounts. It
reads a sequence only once drafting for it would pay: under load it does nothing, not even the prompts. It draws with
the sequence's own noise, so the two models tend to agree at any temperature.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from kvgate.costs.fit import CostFit
from kvgate.costs.step import NO_WORK
from kvgate.engine.calibration import time_steps, work_of
from kvgate.engine.scheduling.openings import Opening
from kvgate.engine.scheduling.plan import Chunk, Plan, Runner, Sampled
from kvgate.engine.scheduling.sequence import SequenceState
from kvgate.engine.speculation.odds import Bet, Odds, verdicts

_FIRST_CHANCE = 0.8
_FORGIVING_STEPS = 2048  # an unused draft's odds drift back over this many, so that it is tried again
_LEAST_EXPECTED_TOKENS = 128  # a reply is expected to go on for this long, or for as long again as it has
_NEAR_TOKENS = 16  # a draft less far behind catches up in the pass that makes its first guess


@dataclass(slots=True)
class _Reading:
    blocks: Sequence[int]
    known: int = 0  # positions whose KV the draft has
    guesses: list[int] = field(default_factory=list)  # of what follows them; it has the KV of all but the last


_Reader = tuple[Opening, _Reading]


class Drafter:
    def __init__(self, runner: Runner, clock: Callable[[], float]) -> None:
        """Calibrates, which takes a few seconds."""
        self.chance = 0.0  # that its next guess is right; 0 while drafting does not pay
        self._runner = runner
        self._clock = clock
        self._fit = CostFit(time_steps(runner, clock))
        self._odds = Odds(_FIRST_CHANCE)
        self._readings: WeakKeyDictionary[SequenceState, _Reading] = WeakKeyDictionary()

    def guess(self, openings: Sequence[Opening], bet: Bet) -> None:
        context_tokens = self._runner.capacity.context_tokens
        readers = [
            (opening, self._reading(opening.sequence))
            for opening in openings
            if opening.most and not opening.chunk.guesses and opening.chunk.start + opening.most < context_tokens
        ]
        if not readers:
            return
        saving_s, count = self._best(readers, bet)
        near = [each for each in readers if count and self._catch_up(*each, saving_s, bet)]
        near = near[: self._runner.capacity.step_tokens // _NEAR_TOKENS]
        bet.spare_s -= sum(
            [self._fit.costs.of_prefill(reading.known, _behind(each, reading)) for each, reading in near]
        )
        if count := self._best(near, bet)[1]:
            self._draft(near, count)
            self.chance = self._odds.chance
        else:
            self.chance = 0.0
            self._odds.chance += max(0, _FIRST_CHANCE - self._odds.chance) / _FORGIVING_STEPS

    def _reading(self, sequence: SequenceState) -> _Reading:
        reading = self._readings.get(sequence)
        if reading is None or reading.blocks is not sequence.blocks:  # a preemption took both models' KV
            reading = self._readings[sequence] = _Reading(sequence.blocks)
        rights = verdicts(reading.guesses, sequence.tokens, reading.known)
        for right in rights:
            self._odds.observe(right)
        # The newest token is always read, since its logits are needed.
        reading.known = min(reading.known + sum(rights[: len(reading.guesses) - 1]), len(sequence.tokens) - 1)
        reading.guesses = []
        return reading

    def _best(self, readers: Sequence[_Reader], bet: Bet) -> tuple[float, int]:
        """The most that a token can save, and with how many guesses for each."""
        costs, best = self._fit.costs, (0.0, 0)
        rows, tokens, seconds = 0, 0.0, 0.0
        for count in range(1, max([opening.most for opening, _ in readers], default=0) + 1):
            starts = [opening.chunk.start for opening, _ in readers if opening.most >= count]
            rows += len(starts)
            tokens += len(starts) * self._odds.chance**count
            seconds += costs.of_step(costs.decoding(len(starts), sum(starts)))
            seconds += sum([bet.guess_s(start) for start in starts])
            if not bet.fits(rows, seconds) or (saving_s := bet.saving_s(tokens, seconds)) <= best[0]:
                break
            best = saving_s, count
        return best

    def _catch_up(self, opening: Opening, reading: _Reading, saving_s: float, bet: Bet) -> bool:
        """Read on in a sequence, if the rest of its reply would repay that. True once the draft is near its end."""
        sequence, costs, start = opening.sequence, self._fit.costs, reading.known
        behind = _behind(opening, reading)
        generated = len(sequence.tokens) - sequence.prompt_tokens
        to_come = min(sequence.job.max_tokens - generated, max(generated, _LEAST_EXPECTED_TOKENS))
        if costs.of_prefill(start, behind) > saving_s * to_come:
            return False
        wanted = min(behind, self._runner.capacity.step_tokens)
        count = costs.chunk_within(bet.spare_s, NO_WORK, start, wanted)
        if count >= _NEAR_TOKENS:
            self._run([Chunk(sequence.id, sequence.tokens[start : start + count], start, sequence.blocks, None)])
            bet.spare_s -= costs.of_step(NO_WORK.with_chunk(start, count))
            reading.known += count
        return _behind(opening, reading) < _NEAR_TOKENS

    def _draft(self, readers: Sequence[_Reader], count: int) -> None:
        for made in range(count):
            readers = [(each, reading) for each, reading in readers if each.most > made == len(reading.guesses)]
            if not readers:
                return
            plan = [_next_chunk(opening.sequence, reading) for opening, reading in readers]
            for (opening, reading), sampled in zip(readers, self._run(plan), strict=True):
                reading.known = len(opening.sequence.tokens)
                reading.guesses += sampled or ()
                opening.chunk.guesses = reading.guesses

    def _run(self, plan: Plan) -> Sequence[Sampled]:
        started_s, last_token = self._clock(), self._runner.capacity.vocab_size - 1
        for chunk in plan:  # a larger model often has more padding after the tokenizer's last token
            chunk.tokens = [min(token, last_token) for token in chunk.tokens]
        results = self._runner.run(plan)
        self._fit.observe(work_of(plan), self._clock() - started_s)
        return results


def _behind(opening: Opening, reading: _Reading) -> int:
    return opening.chunk.start - reading.known


def _next_chunk(sequence: SequenceState, reading: _Reading) -> Chunk:
    tokens = reading.guesses[-1:] or sequence.tokens[reading.known :]
    start = len(sequence.tokens) + len(reading.guesses) - len(tokens)
    return Chunk(sequence.id, tokens, start, sequence.blocks, sequence.sampling)
