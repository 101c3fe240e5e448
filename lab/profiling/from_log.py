"""A profile fitted to a request log, so that planning needs no profiling run.

A line says when a backend took its request, and when the first and the last token came. Two kinds of stretch then have
a known amount of work in them, and each is one sample for the least squares of `costs/regression.py`:

- A reply gets one token a step, so the time from its first token to its last is a known number of steps. They held the
  replies that overlapped it, and the prompts that were computed meanwhile.
- While a prompt waits and nothing decodes, the backend does nothing but prefill.

The wait for a first token is never taken for work, since an overloaded server queues requests inside. A prompt is
instead placed just before its first token, for as long as its cost says. So the fit alternates between placing the
prompts and solving for the costs.

Where the log cannot tell two costs apart, a weak prior takes the cautious side.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import ceil, inf
from pathlib import Path
from statistics import median
from typing import NamedTuple

from kvgate.costs.profile import MAX_TOKENS, Origin, Profile, ProfileCapacity, ProfileError
from kvgate.costs.regression import NormalEquations, Terms, terms_of
from kvgate.costs.step import UNIT_COSTS, StepCosts, StepWork
from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.lab.profiling.timings import LoggedRequest, logged_requests
from kvgate.policies.contract.model import BackendSpec, Contract, Task, UpstreamKind

MIN_REQUESTS = 10  # that one backend answered
MAX_REQUESTS = 5000  # of a longer log, the busiest run of this many is fitted

_STEP_TOKENS = 2048
_ROUNDS = 4
_INSTANT_S = 1e-5
_TELLING_STEPS = 16  # a shorter reply counts for less, since one misplaced prompt would swamp it
_PROMPTS_IN_A_STRETCH = 8
_USUAL_ERROR = 0.15  # a sample that is further off counts for less
_MOST_STEP_ERROR = 0.2
_PRIOR_WEIGHT, _LONE_PRIOR_WEIGHT = 0.03, 1.0  # of one sample's
_ATTENTION_TOKENS = 4096  # the context at which attention is taken to cost as much as the rest of a token
_LEAST_FIXED_SHARE = 0.05  # of a lone decode step
_BATCHED = 1.5  # replies at once, on average over one of them
_SATURATED_SHARE = 0.25  # of the time that prompts waited
_MOMENT_SHARE = 0.02  # of the time that replies ran
_LEAST_SEQUENCES, _FEW_REPLIES = 4, 8
_HOSTED_ROOM = 16  # times the slots that a server would be given
_FREE_S = 1e-13  # no cost may be zero

_NO_COSTS = StepCosts(0.0, 0.0, 0.0, 0.0, 0.0)
_STEP, _TOKEN, _PAIR, _DECODE, _CONTEXT = range(5)  # places in UNIT_COSTS
_PROMPT = len(UNIT_COSTS)  # what a prompt costs whatever its length is solved for as the first bend


@dataclass(frozen=True, slots=True)
class LogFit:
    """A profile for each backend that the log has enough requests of, and what the log could not show."""

    profiles: Mapping[str, Profile]
    notes: Sequence[str]


def fit_log(
    path: str | Path,
    contract: Contract,
    replicas: Mapping[str, int | None] | None = None,
    progress: Callable[[float], None] = lambda _: None,
) -> LogFit:
    """`replicas` are those that served the log, if not the contract's. Raises ProfileError and TrafficError."""
    return fit_requests(logged_requests(path, progress), str(path), contract, replicas)


def fit_requests(
    requests: Iterable[LoggedRequest], file: str, contract: Contract, replicas: Mapping[str, int | None] | None = None
) -> LogFit:
    """The requests are in the order in which they ended, as in a log. Raises ProfileError."""
    runs = defaultdict[str, _BusiestRun](_BusiestRun)
    for request in requests:
        if request.backend in contract.backends:
            runs[request.backend].add(request)
    profiles, notes = {}, list[str]()
    for name, spec in contract.backends.items():
        if spec.task is Task.GENERATE and runs[name].answered >= MIN_REQUESTS:
            count = (replicas or {}).get(name) or spec.replicas
            profiles[name], cautions = _profile(runs[name], contract, spec, count)
            notes += [f"backend {name}: {caution}" for caution in cautions]
    if not profiles:
        best = max(contract.backends, key=lambda name: runs[name].answered)
        raise ProfileError(
            f"{file} has the timings of {runs[best].answered} answered requests on backend {best}, and it takes "
            f"{MIN_REQUESTS} to learn a backend's speed. Give a request log with more, or pass --profile"
        )
    return LogFit(profiles, notes)


class _BusiestRun:
    """One backend's consecutive requests with the most overlap, in memory that does not grow with the log."""

    def __init__(self) -> None:
        self.answered = 0
        self.longest_tokens = 0
        self._added = 0
        self._latest: deque[LoggedRequest] = deque(maxlen=MAX_REQUESTS)
        self._best: list[LoggedRequest] = []
        self._best_overlap, self._best_at = -inf, 0

    def add(self, request: LoggedRequest) -> None:
        self._latest.append(request)
        self._added += 1
        if not request.is_pooling:
            self.answered += 1
            self.longest_tokens = max(self.longest_tokens, request.total_tokens)
        if self._added >= MAX_REQUESTS and not self._added % (MAX_REQUESTS // 4):
            self._compare()

    def take(self) -> tuple[list[LoggedRequest], float, float]:
        """The requests, and the times between which no other was running."""
        self._compare()
        ends_s = [each.last_token_s for each in self._best]
        from_s = min(ends_s) if self._best_at > MAX_REQUESTS else -inf
        longest_s = max(each.last_token_s - each.started_s for each in self._best)
        until_s = max(max(ends_s) - longest_s, median(ends_s)) if self._best_at < self._added else inf
        return self._best, from_s, until_s

    def _compare(self) -> None:
        latest = self._latest
        span_s = max(each.last_token_s for each in latest) - min(each.started_s for each in latest)
        overlap = sum(each.last_token_s - each.first_token_s for each in latest) / max(span_s, _INSTANT_S)
        if overlap > self._best_overlap:
            self._best, self._best_overlap, self._best_at = list(latest), overlap, self._added


class _Level:
    """The sum of amounts that each last from one time to another, and its integral."""

    def __init__(self, spans: Iterable[tuple[float, float, float]]) -> None:
        changes = sorted(change for begin, end, amount in spans for change in ((begin, amount), (end, -amount)))
        self.times_s, self.levels, self._areas = [changes[0][0] if changes else 0.0], [0.0], [0.0]
        for at_s, change in changes:
            self._areas.append(self._areas[-1] + self.levels[-1] * (at_s - self.times_s[-1]))
            self.levels.append(self.levels[-1] + change)
            self.times_s.append(at_s)

    def at(self, at_s: float) -> float:
        return self.levels[self._index(at_s)]

    def area(self, begin_s: float, end_s: float) -> float:
        return max(self._area_until(end_s) - self._area_until(begin_s), 0.0)

    def _area_until(self, at_s: float) -> float:
        index = self._index(at_s)
        return self._areas[index] + self.levels[index] * (at_s - self.times_s[index])

    def _index(self, at_s: float) -> int:
        return max(bisect_right(self.times_s, at_s) - 1, 0)


class _TimedWork(NamedTuple):
    work: StepWork
    prompts: float
    seconds: float
    weight: float

    @property
    def is_batched(self) -> bool:
        return self.work.decodes >= _BATCHED * self.work.steps


class _Row(NamedTuple):
    """An equation for the costs."""

    terms: Terms
    seconds: float
    weight: float


class _Activity:
    """What a backend was doing at each time. The log names no replica, so they are taken to share the work evenly."""

    def __init__(self, run: _BusiestRun, replicas: int) -> None:
        requests, from_s, until_s = run.take()
        origin_s = min(each.started_s for each in requests)  # a float is too coarse at Unix times
        self._from_s, self._until_s, self._replicas = from_s - origin_s, until_s - origin_s, replicas
        self.requests = sorted(
            (r._replace(started_s=r.started_s - origin_s, first_token_s=r.first_token_s - origin_s) for r in requests),
            key=lambda each: each.first_token_s,
        )
        self.replies = [each for each in self.requests if each.steps]
        self.decoding = _Level((r.first_token_s, r.last_token_s, r.sequences) for r in self.replies)
        self.context = _Level((r.first_token_s, r.last_token_s, _context_tokens(r)) for r in self.replies)
        self.waiting = _Level((r.started_s, r.first_token_s, 1) for r in self.requests)

    def samples(self, prefill_s: Callable[[LoggedRequest], float]) -> list[_TimedWork]:
        windows, free_s = [], inf
        for each in reversed(self.requests):
            # One replica's prompts take turns, but only the first token's own time is certain.
            seconds = max(min(prefill_s(each), each.first_token_s - each.started_s), _INSTANT_S)
            end_s = each.first_token_s if self._replicas > 1 else min(each.first_token_s, free_s)
            free_s = min(max(end_s - seconds, each.started_s), each.first_token_s - seconds)
            windows.append((free_s, free_s + seconds, (*_prefill(each), 1.0)))
        rates = [_Level((begin, end, work[at] / (end - begin)) for begin, end, work in windows) for at in range(3)]
        return [*self._reply_samples(rates), *self._prefill_samples(rates)]

    def _reply_samples(self, rates: Sequence[_Level]) -> Iterator[_TimedWork]:
        for reply in self.replies:
            begin_s, end_s, steps = reply.first_token_s, reply.last_token_s, reply.steps
            if (seconds := end_s - begin_s) > 0 and self._is_whole(begin_s, end_s):
                running = max(self.decoding.area(begin_s, end_s) / seconds, 1.0)
                batch = max(running / self._replicas, reply.sequences)
                # A balancer gives work to idle replicas first.
                share = min(running / self._replicas, 1.0) ** (self._replicas - 1) / self._replicas
                tokens, pairs, prompts = (share * rate.area(begin_s, end_s) for rate in rates)
                context = self.context.area(begin_s, end_s) / seconds * batch / running
                work = StepWork(steps, tokens, pairs, steps * batch, steps * context)
                yield _TimedWork(work, prompts, seconds, min(steps / _TELLING_STEPS, 1.0))

    def _prefill_samples(self, rates: Sequence[_Level]) -> Iterator[_TimedWork]:
        if self._replicas > 1:  # a request that finds a replica idle has it to itself
            for each in self.requests:
                begin_s, end_s = each.started_s, each.first_token_s
                at_once = self.decoding.at(begin_s) + self.waiting.at(begin_s)
                if at_once <= self._replicas and end_s > begin_s and self._is_whole(begin_s, end_s):
                    yield _prefill_sample(*_prefill(each), 1.0, end_s - begin_s)
            return
        firsts_s = [each.first_token_s for each in self.requests]
        for begin_s, end_s in self._prefill_stretches():
            inside = firsts_s[bisect_right(firsts_s, begin_s) : bisect_left(firsts_s, end_s)]
            cuts_s = inside[_PROMPTS_IN_A_STRETCH:-_PROMPTS_IN_A_STRETCH:_PROMPTS_IN_A_STRETCH]
            for from_s, to_s in pairwise([begin_s, *cuts_s, end_s]):
                tokens, pairs, prompts = (rate.area(from_s, to_s) for rate in rates)
                if prompts > 0.9 and self._is_whole(from_s, to_s):  # else most of its work is a guess
                    yield _prefill_sample(tokens, pairs, prompts, to_s - from_s)

    def _prefill_stretches(self) -> Iterator[tuple[float, float]]:
        began_s = None
        for at_s in sorted({*self.waiting.times_s, *self.decoding.times_s}):
            is_prefilling = self.waiting.at(at_s) > 0 and not self.decoding.at(at_s)
            if is_prefilling and began_s is None:
                began_s = at_s
            elif not is_prefilling and began_s is not None:
                yield began_s, at_s
                began_s = None

    def _is_whole(self, begin_s: float, end_s: float) -> bool:
        return self._from_s <= begin_s and end_s <= self._until_s

    @cached_property
    def most_replies(self) -> int:
        """At once. Tokens that are read late make replies seem to overlap for a moment, which is left out."""
        seconds = defaultdict[float, float](float)
        for (begin_s, end_s), level in zip(pairwise(self.decoding.times_s), self.decoding.levels, strict=False):
            seconds[level] += end_s - begin_s if level else 0.0
        left_s = _MOMENT_SHARE * sum(seconds.values())
        for level in sorted(seconds, reverse=True):
            if (left_s := left_s - seconds[level]) < 0:
                return round(level)
        return 0

    def is_saturated(self) -> bool:
        """Whether prompts often waited at the peak of replies, which shows that it is a limit of the server's."""
        decoding, peak = self.decoding, self.most_replies
        spans = zip(pairwise(decoding.times_s), decoding.levels, strict=False)
        at_peak = sum(self.waiting.area(*span) for span, level in spans if level >= peak)
        return peak > 0 and at_peak > _SATURATED_SHARE * self.waiting.area(0.0, self.waiting.times_s[-1])


def _prefill(request: LoggedRequest) -> tuple[float, float]:
    """Its tokens and its pairs."""
    tokens = request.prompt_tokens - request.cached_tokens
    return tokens, 0.0 if request.is_pooling else tokens * (request.prompt_tokens - tokens / 2) / request.prompts


def _context_tokens(reply: LoggedRequest) -> float:
    return reply.sequences * (reply.total_tokens - reply.steps / 2)


def _prefill_sample(tokens: float, pairs: float, prompts: float, seconds: float) -> _TimedWork:
    return _TimedWork(StepWork(max(ceil(tokens / _STEP_TOKENS), 1), tokens, pairs, 0, 0), prompts, seconds, 1.0)


class _Solution(NamedTuple):
    costs: StepCosts  # linear
    prompt_s: float

    def of_prefill(self, request: LoggedRequest) -> float:
        tokens, pairs = _prefill(request)
        return self.prompt_s + self.costs.of_step(StepWork(1, tokens, pairs, 0, 0))

    def of_sample(self, sample: _TimedWork) -> float:
        return max(self.costs.of_step(sample.work) + sample.prompts * self.prompt_s, _INSTANT_S)


def _fit(activity: _Activity, has_prompt_cost: bool) -> tuple[_Solution, list[_TimedWork]]:
    first_s = max(min(each.first_token_s - each.started_s for each in activity.requests), _INSTANT_S)
    gap_s = median(each.tpot_s or 0.0 for each in activity.replies) if activity.replies else first_s
    solution = _Solution(_NO_COSTS, max(first_s, gap_s))
    typical = median(each.total_tokens for each in activity.requests)
    for done in range(_ROUNDS):
        samples = activity.samples(solution.of_prefill)
        prompt_s = max(median(map(solution.of_prefill, activity.requests)), _INSTANT_S)
        priors = [
            _Row([(_CONTEXT, typical)], 0.0, _PRIOR_WEIGHT / gap_s**2),
            _Row([(_PROMPT, 1.0)], 0.0, _PRIOR_WEIGHT / prompt_s**2),
            _Row([(_PAIR, _ATTENTION_TOKENS * typical), (_TOKEN, -typical)], 0.0, _PRIOR_WEIGHT / prompt_s**2),
            _fixed_cost_prior(samples, gap_s),
        ]
        solution = _solve(samples, priors, solution if done else None, has_prompt_cost)
    return solution, samples


def _fixed_cost_prior(samples: Sequence[_TimedWork], gap_s: float) -> _Row:
    """If replies ran alone, batching is doubted. If none did, so is any pace faster than the fastest that was seen."""
    replies = [sample for sample in samples if sample.work.decodes]
    if not replies or not all(sample.is_batched for sample in replies):
        return _Row([(_STEP, 1.0)], 0.0, _PRIOR_WEIGHT / gap_s**2)
    fastest_s = min(sample.seconds / sample.work.steps for sample in replies)
    return _Row([(_STEP, 1.0), (_DECODE, 1.0)], fastest_s, _LONE_PRIOR_WEIGHT / fastest_s**2)


def _solve(
    samples: Sequence[_TimedWork], priors: Sequence[_Row], last: _Solution | None, has_prompt_cost: bool
) -> _Solution:
    for costs in [replace(_NO_COSTS, bends=((2, 0.0),))] * has_prompt_cost + [_NO_COSTS]:
        equations = NormalEquations(costs)
        rows = list(priors)
        for sample in samples:
            # Weighting by the measured time alone would favour the samples that happened to be quick.
            forecast_s = last.of_sample(sample) if last else sample.seconds
            trust = _USUAL_ERROR / max(abs(sample.seconds / forecast_s - 1), _USUAL_ERROR)
            terms = [*terms_of(sample.work, _NO_COSTS), (_PROMPT, sample.prompts)]
            rows.append(_Row(terms, sample.seconds, trust * sample.weight / forecast_s**2))
        for terms, seconds, weight in rows:
            equations.add([term for term in terms if costs.bends or term[0] != _PROMPT], seconds, weight)
        solved = equations.solve(costs)
        if (prompt_s := solved.bends[0][1] if solved.bends else 0.0) >= 0:
            break
    return _Solution(replace(solved, bends=()), prompt_s)


def _profile(run: _BusiestRun, contract: Contract, spec: BackendSpec, replicas: int) -> tuple[Profile, list[str]]:
    activity, cautions = _Activity(run, replicas), []
    at_once = max(ceil(activity.most_replies / replicas), 1)
    stated = spec.upstream.max_concurrent_requests if spec.upstream else None
    sequences = min(stated or MAX_TOKENS, max(2 * at_once, _LEAST_SEQUENCES))
    if spec.upstream and spec.upstream.kind is UpstreamKind.OPENAI:
        gap_s = median([each.tpot_s or 0.0 for each in activity.replies] or [_INSTANT_S])
        costs, sequences = StepCosts(gap_s, _FREE_S, _FREE_S, _FREE_S, _FREE_S), stated or _HOSTED_ROOM * sequences
        cautions.append("it is a hosted API, so only the pace of its replies is simulated, and load never slows it")
    else:
        # A profile charges a prompt's own cost once a step, which is right only if prompts seldom share one.
        solution, samples = _fit(activity, has_prompt_cost=at_once <= _FEW_REPLIES)
        is_batched = any(sample.is_batched for sample in samples)
        has_few_slots = is_batched and spec.upstream and spec.upstream.kind is UpstreamKind.LLAMA_CPP
        if not stated and (activity.is_saturated() or has_few_slots):
            sequences = at_once
        costs = _cautious_costs(solution, samples, sequences, is_batched)
        if not is_batched and sequences > 1:
            cautions.append("its replies hardly overlapped, so batching is taken to save no time, which is cautious")
        elif sequences != stated and not activity.is_saturated():
            cautions.append(f"a replica ran at most {at_once} replies at once, so it is given {sequences} slots")
        if replicas > 1:
            cautions.append(f"the log names no replica, so its {replicas} are taken to have shared the work evenly")
    allowed = [each.max_prompt_tokens + each.max_output_tokens for each in contract.classes_on(spec.name)]
    window = min(max(min(max(allowed, default=0), spec.kv_tokens or MAX_TOKENS), run.longest_tokens), MAX_TOKENS)
    if run.longest_tokens > max(allowed, default=0):
        cautions.append(f"its window is taken to be {window:,} tokens, which its longest request had")
    needed = max(2 * max(activity.context.levels) / replicas, sequences * (run.longest_tokens + BLOCK_TOKENS), window)
    kv_tokens = min(spec.kv_tokens or ceil(needed) + BLOCK_TOKENS, MAX_TOKENS)
    device = spec.upstream.kind.value if spec.upstream else "kvgate's engine"
    sizes = ProfileCapacity(kv_tokens, window, max(_STEP_TOKENS, sequences), sequences, kv_bytes_per_token=0)
    return Profile(spec.model, device, Origin.LOG, costs, sizes), cautions


def _cautious_costs(solution: _Solution, samples: Sequence[_TimedWork], sequences: int, is_batched: bool) -> StepCosts:
    """Moves a lone step's time from its fixed cost to its row, unless the log shows what batching saves."""
    costs, prompt_s = solution
    lone_s = costs.step_s + costs.decode_s
    step_s = max(costs.step_s if is_batched else 0.0, _LEAST_FIXED_SHARE * lone_s)
    has_replies = any(sample.work.decodes for sample in samples)  # or else a reply's row is priced as a prompt's
    prompt_s = max(prompt_s + costs.step_s - step_s, 0.0)
    errors = [abs(sample.seconds / solution.of_sample(sample) - 1) for sample in samples]
    rows = max(sequences, 2)  # no step of decodes alone has more
    return replace(
        costs,
        step_s=step_s,
        decode_s=max(lone_s - step_s, _FREE_S if has_replies else costs.prefill_token_s),
        decode_context_s=costs.decode_context_s if has_replies else costs.prefill_pair_s,
        error=min(median(errors or [0.0]), _MOST_STEP_ERROR),
        # The model has no cost for a prompt as such, so it falls on every step that has a chunk.
        prefill_floor_s=prompt_s and step_s + prompt_s,
        bends=((rows, 0.0), (2 * rows, prompt_s)) if prompt_s else (),
    )
