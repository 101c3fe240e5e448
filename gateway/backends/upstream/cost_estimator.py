"""A server's step costs, learned from when its tokens arrive.

Under continuous batching every decoding stream gets one token a step, so the streams count the server's steps. A
prefill shows only when it ends, so until then its progress is estimated from the current costs. The work done over a
stretch of time, with the length of that stretch, is one sample for the fit.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from math import inf
from operator import attrgetter, sub
from typing import Protocol

from kvgate.costs.fit import STALE_AFTER_S, TwoPaceFit, anchored
from kvgate.costs.regression import TimedStep
from kvgate.costs.step import StepCosts, StepWork
from kvgate.gateway.backends.upstream.pooling.request import PoolingRequest
from kvgate.gateway.backends.upstream.probe_check import ProbeCheck
from kvgate.gateway.backends.upstream.tracking import InFlightRequest
from kvgate.policies.admission.replica_load import ExternalLoad, PrefillOrder

_MOST_GUESSED = 0.95  # of a prefill, until its first token says that it is done
# A stretch may be cut in mid-step, so it needs many steps, or else a long time.
_STRETCH_S, _STRETCH_STEPS, _LONG_STRETCH_S = 0.25, 8, 1.5
# It ends where little of its prefill is a guess, unless that takes too long.
_GUESSED_SHARE, _LONGEST_STRETCH_S = 0.2, 6.0
_SAME_STEP_S = 0.003  # between the tokens of one step, as they are read
_TRIAL_STEPS = 3  # the shortest prefill that makes a stretch by itself
_TRUST = 0.25  # the fit is made for exact steps, and at full weight it would chase the guesses in each stretch
_CALIBRATION_STRETCHES = 24  # in place of a probe

_LEAST_CAUTIOUS_GAP_S = 0.005
_HAS_MEDIA = attrgetter("request.has_media")

_HOSTED_GAP_S = 0.02  # until a reply has been timed
_HOSTED_REPLY_WEIGHT = 0.1
_HOSTED_TOKEN_S = 1e-12
_SHORTEST_GAP_S = 1e-5


@dataclass(frozen=True, slots=True)
class PrefillTraits:
    """The result of a probe: timed steps, and how the server divides its prefills."""

    samples: Sequence[tuple[StepWork, float]]
    chunk_tokens: int  # of one prompt in one step
    prefill_order: PrefillOrder
    cut_short: str | None = None  # why the probe did not finish, in which case the rest may be a guess
    is_guess: bool = False  # nothing was timed, so the first stretches of traffic take the samples' place


class CostEstimator(Protocol):
    """An online estimate of one replica's step costs."""

    chunk_tokens: int
    prefill_order: PrefillOrder

    @property
    def costs(self) -> StepCosts: ...

    def advance(
        self, prefilling: Collection[InFlightRequest], decoding: int, context: int, outside: ExternalLoad, now_s: float
    ) -> None:
        """The load has been this since the last call."""

    def on_tokens(self, active: InFlightRequest, new_tokens: int, decoding: int) -> None:
        """Before the flight has them added."""

    def on_slice(self, active: InFlightRequest, done_tokens: int) -> None:
        """A pooling request's inputs have been answered up to here."""

    def end(self, active: InFlightRequest, *, failed: bool) -> None: ...

    def disregard(self) -> None:
        """What has come lately says nothing of the server's speed."""

    def cautious_gap_s(self, decoding: int, context: int) -> float:
        """Between two tokens. It has a floor, since replies that come all at once make a server look fast."""


class StepCostEstimator:
    """The estimate for a server that batches its requests, so that each slows the others."""

    def __init__(self, traits: PrefillTraits, now_s: float) -> None:
        self.probe_cut_short = traits.cut_short
        self._fit = TwoPaceFit(traits.samples, now_s)  # means over a stretch of steps show no bends
        self.costs = self._fit.costs
        self.chunk_tokens = traits.chunk_tokens
        self.prefill_order = traits.prefill_order
        self._anchors = [work for work, _ in traits.samples]
        self._calibration: list[tuple[StepWork, float]] | None = [] if traits.is_guess else None  # until it is whole
        self._check = None if traits.is_guess else ProbeCheck(self.costs)  # until it is over
        self._checked: TimedStep | None = None  # the part of this stretch that it has had, unless the rest is spoilt
        self._had_prompt = False  # up to the last call of `advance`
        self._at_s = now_s
        self._has_unseen_work = False
        self._is_settled = True  # a first token has just come, or none is awaited
        self._begin_stretch()

    def advance(
        self, prefilling: Collection[InFlightRequest], decoding: int, context: int, outside: ExternalLoad, now_s: float
    ) -> None:
        if self._is_settled and prefilling and now_s - self._at_s < _SAME_STEP_S:
            return  # their first tokens may be of the same step
        if self._check:
            self._check_the_probe(self._check, outside, has_prompt=bool(prefilling))
        if self._is_settled:
            guessed = sum([active.computed_tokens - active.cached_tokens for active in prefilling])
            if guessed <= _GUESSED_SHARE * self._prefill_tokens or self._seconds >= _LONGEST_STRETCH_S:
                self._learn(outside)
            if prefilling and not guessed and self._is_worth_timing_alone(prefilling, decoding, context):
                self._begin_stretch()
                self._is_trial = True
        elapsed_s, self._at_s, self._is_settled = now_s - self._at_s, now_s, not prefilling
        if prefilling or decoding:
            self._seconds += elapsed_s
        if not (prefilling and elapsed_s > 0):
            return
        # One tenant's slow URL or huge image must not make the server look slow to the others.
        self._has_unseen_work |= any(map(_HAS_MEDIA, prefilling))
        costs = self.costs
        served = sorted(prefilling, key=_urgency_of) if self.prefill_order is PrefillOrder.BY_BUDGET else prefilling
        if self.prefill_order is not PrefillOrder.TOGETHER:
            served = list(islice((f for f in served if f.computed_tokens < _most_guessed(f)), 1))
        step_s = costs.step_s + costs.of_decodes(decoding + outside.decodes, context + outside.context_tokens)
        steps = elapsed_s / (step_s + sum(costs.of_prefill(int(f.computed_tokens), self._chunk(f)) for f in served))
        taken = 0.0
        for active in served:
            up_to = min(active.computed_tokens + steps * self._chunk(active), _most_guessed(active))
            taken = max(taken, self._compute(active, up_to))
        if not decoding:
            self._steps += taken

    def on_tokens(self, active: InFlightRequest, new_tokens: int, decoding: int) -> None:
        if not active.tokens:
            self._has_unseen_work |= active.request.has_media
            if self._check:
                self._check.requests += 1
                if new_tokens > _STRETCH_STEPS:  # the server held them back, so this timed no prompt
                    self._checked = None
            steps = self._compute(active, active.prompt_tokens)
            self._steps += 0 if decoding else steps
            self._is_settled, new_tokens, decoding = True, new_tokens - 1, decoding + 1
        self._steps += new_tokens / decoding
        self._decodes += new_tokens
        self._context += new_tokens * active.context_tokens

    def on_slice(self, active: InFlightRequest, done_tokens: int) -> None:
        self._steps += max(1.0, self._compute(active, done_tokens))
        active.cached_tokens, self._is_settled = done_tokens, True  # no longer a guess, like a cached prefix

    def end(self, active: InFlightRequest, *, failed: bool) -> None:
        if failed:
            self.disregard()
        elif active.request.urgency.background and not active.request.parser.is_over:
            self._has_unseen_work = True

    def disregard(self) -> None:
        self._begin_stretch()
        if self._check:
            self._check.disregard()

    def cautious_gap_s(self, decoding: int, context: int) -> float:
        return max(self.costs.step_s + self.costs.of_decodes(decoding, context), _LEAST_CAUTIOUS_GAP_S)

    def _is_worth_timing_alone(self, prefilling: Collection[InFlightRequest], decoding: int, context: int) -> bool:
        if not self._fit.stale_parts(self._at_s)[0]:
            return False
        prefill_s = sum([self.costs.of_prefill(f.cached_tokens, f.prompt_tokens - f.cached_tokens) for f in prefilling])
        return prefill_s >= _TRIAL_STEPS * self.cautious_gap_s(decoding, context)

    def _chunk(self, active: InFlightRequest) -> int:
        return min(self.chunk_tokens, active.prompt_tokens - active.cached_tokens)

    def _compute(self, active: InFlightRequest, up_to: float) -> float:
        """Returns the steps that it takes."""
        tokens = up_to - active.computed_tokens
        self._prefill_tokens += tokens
        if not isinstance(active.request, PoolingRequest):  # no input of which attends to another
            self._prefill_pairs += tokens * (up_to - tokens / 2)
        active.computed_tokens = up_to
        return tokens / self._chunk(active)

    def _work(self) -> StepWork:
        """This gateway's, in the stretch so far."""
        return StepWork(self._steps, self._prefill_tokens, self._prefill_pairs, self._decodes, self._context)

    def _check_the_probe(self, check: ProbeCheck, outside: ExternalLoad, *, has_prompt: bool) -> None:
        own = self._work()
        if self._has_unseen_work or self._checked is None:
            check.disregard()
        else:
            work = _beside(StepWork(*map(sub, own, self._checked[0])), outside)
            check.add(work, self._seconds - self._checked[1], had_prompt=self._had_prompt)
        self._checked, self._had_prompt = (own, self._seconds), has_prompt
        if self._is_settled and (costs := check.corrected(self.costs)):
            self._fit = TwoPaceFit([(work, costs.of_step(work)) for work in self._anchors], self._at_s)
            self.costs = self._fit.costs
        self._check = None if check.is_over else check

    def _learn(self, outside: ExternalLoad) -> None:
        least_s = 0 if self._is_trial else _STRETCH_S if self._steps >= _STRETCH_STEPS else _LONG_STRETCH_S
        if self._steps >= 1 and self._seconds > least_s:
            if not self._has_unseen_work:
                self._observe(_beside(self._work(), outside))
            self._begin_stretch()

    def _observe(self, work: StepWork) -> None:
        if (calibration := self._calibration) is None:
            trusted = StepWork(*(_TRUST * amount for amount in work))
            self._fit.observe_stretch(trusted, _TRUST * self._seconds, self._at_s - self._seconds, self._at_s)
        else:
            calibration.append((work, self._seconds))
            self._fit = TwoPaceFit(anchored(calibration, self._anchors, self.costs), self._at_s)
            self._calibration = calibration if len(calibration) < _CALIBRATION_STRETCHES else None
        self.costs = self._fit.costs

    def _begin_stretch(self) -> None:
        self._seconds = self._steps = self._prefill_tokens = self._prefill_pairs = self._decodes = self._context = 0.0
        self._checked = self._work(), 0.0
        self._is_trial = False  # it holds the first prompt for a while and no more, so that its time is learned at once
        self._has_unseen_work = False  # on media, or on a withdrawn line, which runs on until the server notices


def _beside(work: StepWork, outside: ExternalLoad) -> StepWork:
    decodes, context = work.steps * outside.decodes, work.steps * outside.context_tokens
    return work._replace(decodes=work.decodes + decodes, decode_context=work.decode_context + context)


def _urgency_of(active: InFlightRequest) -> tuple[bool, int, float]:
    urgency = active.request.urgency
    return urgency.background, urgency.rank, urgency.due_s


def _most_guessed(active: InFlightRequest) -> float:
    return active.cached_tokens + _MOST_GUESSED * (active.prompt_tokens - active.cached_tokens)


class HostedCostEstimator:
    """The estimate for a hosted API, whose requests do not slow each other: only a reply's own pace costs time."""

    def __init__(self) -> None:
        self._gap_s = _HOSTED_GAP_S
        self.chunk_tokens = 2**30
        self.prefill_order = PrefillOrder.AT_ONCE
        self._timed_s = -inf

    @property
    def costs(self) -> StepCosts:
        return _hosted_costs(self._gap_s)

    def advance(
        self, prefilling: Collection[InFlightRequest], decoding: int, context: int, outside: ExternalLoad, now_s: float
    ) -> None:
        pass

    def on_tokens(self, active: InFlightRequest, new_tokens: int, decoding: int) -> None:
        active.computed_tokens = active.prompt_tokens

    def on_slice(self, active: InFlightRequest, done_tokens: int) -> None:
        pass

    def disregard(self) -> None:
        pass

    def cautious_gap_s(self, decoding: int, context: int) -> float:
        return max(self._gap_s, _HOSTED_GAP_S)

    def end(self, active: InFlightRequest, *, failed: bool) -> None:
        if active.tokens > 1 and not failed:
            gap_s = max((active.last_token_s - active.first_token_s) / (active.tokens - 1), _SHORTEST_GAP_S)
            step_s, is_stale = self._gap_s, active.last_token_s - self._timed_s > STALE_AFTER_S / 2
            # A reply that came all at once makes the server look fast, so that is believed by degrees.
            step_s = min(step_s, max(gap_s, _HOSTED_GAP_S)) if is_stale else step_s
            self._gap_s = step_s + _HOSTED_REPLY_WEIGHT * (gap_s - step_s)
            self._timed_s = active.last_token_s


@lru_cache(maxsize=256)  # admission takes the same object for unchanged costs
def _hosted_costs(gap_s: float) -> StepCosts:
    return StepCosts(gap_s, _HOSTED_TOKEN_S, 0.0, _HOSTED_TOKEN_S, 0.0)
