"""The open-loop load generator: each request goes out at its time, however many are still unanswered.

A run probes the server, and then plays the traffic at one rate, or at several to find the highest that holds. Only a
session's later turns wait for a reply, since their prompts contain it.
"""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import takewhile
from time import perf_counter

from kvgate.lab import LabError
from kvgate.lab.load.checks import LeakCheck, ValidityCheck
from kvgate.lab.load.client import ChatHistory, ObservedReply
from kvgate.lab.load.judge import Classifier, judge, was_prompt_cut
from kvgate.lab.load.result import BenchResult, Trial
from kvgate.lab.load.target import Keys, ServerUnderTest, is_reachable, open_session, probe_server
from kvgate.lab.results import Collector, Outcome, RequestResult
from kvgate.lab.traffic import Arrival, Traffic
from kvgate.policies.attainment import percentile
from kvgate.policies.contract.model import Contract

MAX_PROMPT_TOKENS = 1 << 21
MAX_PER_SECOND = 20_000

MAX_OPEN = 10_000  # a request or a session past this waits, which shows as the generator's lag
_TICK_S = 0.05

ProgressCallback = Callable[[float, str], None]


@dataclass(frozen=True, slots=True)
class BenchConfig:
    """The settings of one run."""

    contract: Contract
    traffic: Traffic
    url: str
    rate: float
    seed: int
    seconds: float  # of each rate's traffic, at most
    search: bool
    model: str | None
    keys: Keys = field(repr=False)

    def arrivals(self, rate: float) -> Iterator[Arrival]:
        return takewhile(lambda arrival: arrival.at_s <= self.seconds, self.traffic.arrivals(rate, self.seed))

    def check(self, rate: float) -> None:
        """Raises LabError for traffic that no single process could send."""
        for count, arrival in enumerate(self.arrivals(rate)):
            if (tokens := _longest_prompt_tokens(arrival)) > MAX_PROMPT_TOKENS:
                raise LabError(f"a prompt has {tokens:,} tokens; the limit is {MAX_PROMPT_TOKENS:,}")
            if arrival.batch:
                raise LabError("the traffic has lines of batch jobs, which bench cannot send; take them out of it")
            if count > MAX_PER_SECOND * (1 + arrival.at_s):
                raise LabError(f"rate {rate:g} gives over {MAX_PER_SECOND:,} requests a second; lower --rate")


async def run_bench(
    config: BenchConfig,
    progress_of: Callable[[float], AbstractContextManager[ProgressCallback]],
    on_trial: Callable[[Trial], None],
) -> BenchResult:
    """`progress_of` takes a rate. Raises LabError."""
    config.check(config.rate)
    async with open_session() as session:
        target = ServerUnderTest(session, config.url, Classifier(config.contract), config.keys, config.model)
        target = await probe_server(target, config.arrivals(config.rate))
        bench = BenchResult(config.url, config.search, ())
        rate: float | None = config.rate
        while rate is not None:
            with progress_of(rate) as progress:
                trial = await _run_trial(target, config, rate, progress)
            on_trial(trial)
            bench = BenchResult(config.url, config.search, (*bench.trials, trial))
            if (rate := bench.next_rate()) is not None:
                config.check(rate)
        return bench


async def _run_trial(target: ServerUnderTest, config: BenchConfig, rate: float, progress: ProgressCallback) -> Trial:
    """Plays the traffic at one rate, and returns when every request has ended."""
    seconds, leaks = min(config.seconds, config.traffic.seconds(rate)), LeakCheck(target)
    await leaks.start()
    generator = _LoadGenerator(target)
    async with asyncio.TaskGroup() as group:
        helpers = group.create_task(leaks.watch()), group.create_task(generator.tick(seconds, progress))
        await generator.send_all(config.arrivals(rate))
        for helper in helpers:
            helper.cancel()
    summary, validity = generator.collector.summary(), generator.validity
    return Trial(
        rate=rate,
        requests_per_second=round((summary.total.requests - summary.total.retries) / (seconds or 1), 4),
        summary=summary,
        misses={name: dict(causes.most_common()) for name, causes in generator.misses.items()},
        blocks=await leaks.finish(),
        server_gone=not await is_reachable(target),
        lag_p99_ms=validity.lag_p99_ms,
        fell_behind=validity.fell_behind(summary),
        warnings=validity.warnings(summary),
        refusal_p95_ms={name: percentile(ms, 95) for name in summary.classes if (ms := generator.refusals_ms[name])},
    )


class _LoadGenerator:
    def __init__(self, target: ServerUnderTest) -> None:
        self.collector = Collector(target.classifier.contract.traffic_classes)
        self.validity = ValidityCheck(target)
        self.misses: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.refusals_ms: defaultdict[str | None, Counter[int]] = defaultdict(Counter)  # how long they took, by class
        self._target = target
        self._salt = secrets.token_hex(8)  # so that no run finds an earlier one's prompts in the server's cache
        self._slots = asyncio.Semaphore(MAX_OPEN)
        self._open = self._ended = 0
        self._began_s = perf_counter()

    async def send_all(self, arrivals: Iterable[Arrival]) -> None:
        async with asyncio.TaskGroup() as clients:
            for serial, arrival in enumerate(arrivals, 1):
                await self._wait_until(arrival.at_s)
                await self._slots.acquire()
                clients.create_task(self._client(arrival, serial))

    async def tick(self, seconds: float, progress: ProgressCallback) -> None:
        """A tick that comes late means that tokens were timed late too."""
        while True:
            progress(self._now_s() / (seconds or 1), f"({self._ended:,} ended, {self._open:,} open)")
            due_s = self._now_s() + _TICK_S
            await self._wait_until(due_s)
            self.validity.add_tick(self._now_s() - due_s)

    async def _client(self, first: Arrival, serial: int) -> None:
        self._open += 1
        arrival: Arrival | None = first
        history = ChatHistory()
        while arrival is not None:
            self.validity.add_send(self._now_s() - arrival.at_s)
            reply = await self._target.send(arrival, self._salt, serial, history)
            result = self._record(arrival, reply)
            if arrival.script and result.was_answered:
                history = self._extended(history, arrival, reply, serial)
                arrival = arrival.next_turn(self._now_s(), reply.tokens)
            elif _is_retried(arrival, reply):
                was_rejected = result.outcome is Outcome.REJECTED
                arrival = arrival.retry(self._now_s(), reply.retry_after_s, was_rejected=was_rejected)
            else:
                arrival = None
            if arrival is not None:
                await self._wait_until(arrival.at_s)
        self._open -= 1
        self._slots.release()

    def _extended(self, history: ChatHistory, arrival: Arrival, reply: ObservedReply, serial: int) -> ChatHistory:
        """Its size is by the server's count, so that errors do not add up, unless the server cut the prompt."""
        sent = self._target.session_style.messages(arrival, self._salt, serial, history)
        counted = None if was_prompt_cut(arrival, reply) else reply.prompt_tokens
        answer = {"role": "assistant", "content": "".join(reply.content)}
        return ChatHistory((*sent, answer), (counted or arrival.prompt_tokens) + reply.tokens)

    def _record(self, arrival: Arrival, reply: ObservedReply) -> RequestResult:
        result, cause = judge(self._target.classifier, arrival, reply)
        self._ended += 1
        self.collector.add(result)
        self.validity.add_reply(result, reply)
        if cause and result.traffic_class:
            self.misses[result.traffic_class][cause] += 1
        if result.outcome is Outcome.REFUSED:
            self.refusals_ms[result.traffic_class][round(1000 * reply.ended_s)] += 1
        return result

    async def _wait_until(self, at_s: float) -> None:
        await asyncio.sleep(at_s - self._now_s())

    def _now_s(self) -> float:
        return perf_counter() - self._began_s


def _longest_prompt_tokens(first: Arrival) -> int:
    """That of its last turn, if it opens a session."""
    turns = first.script.turns if first.script else ()
    replies = [first.output_tokens, *(turn.output_tokens for turn in turns)][:-1]
    return first.prompts * first.prompt_tokens + sum(replies) + sum(turn.added_tokens for turn in turns)


def _is_retried(arrival: Arrival, reply: ObservedReply) -> bool:
    """Whether an OpenAI client would retry. One that left, or got part of a reply, does not."""
    if reply.hung_up:
        timeout_s, leaves_s = arrival.timeout_s, arrival.leaves_after_s
        return reply.first_s is None and timeout_s is not None and (leaves_s is None or timeout_s < leaves_s)
    if reply.headers.get("x-should-retry") == "false":
        return False
    return reply.status is None or reply.status in (408, 409, 429) or reply.status >= 500
