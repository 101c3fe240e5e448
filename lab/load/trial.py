"""Plays traffic open-loop: each request goes out at its time, however many are still unanswered."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from time import perf_counter

from kvgate.lab.load.blocks import BlockWatch
from kvgate.lab.load.client.reply import Reply
from kvgate.lab.load.client.survey import answers
from kvgate.lab.load.client.target import Target
from kvgate.lab.load.doubts import Doubts
from kvgate.lab.load.judge import judge
from kvgate.lab.load.result import Trial
from kvgate.lab.results import Collector
from kvgate.lab.traffic import Arrival

MAX_OPEN = 10_000  # a request past this waits, which shows as the generator's lag
_TICK_S = 0.05

Progress = Callable[[float, str], None]


async def play(target: Target, arrivals: Iterable[Arrival], rate: float, seconds: float, progress: Progress) -> Trial:
    """`seconds` is for how long the requests arrive. It returns when all have ended."""
    watch = BlockWatch(target)
    await watch.start()
    player = _Player(target)
    async with asyncio.TaskGroup() as group:
        helpers = group.create_task(watch.watch()), group.create_task(player.tick(seconds, progress))
        sent = await player.send_all(arrivals)
        for helper in helpers:
            helper.cancel()
    summary, doubts = player.collector.summary(), player.doubts
    return Trial(
        rate=rate,
        requests_per_second=round(sent / (seconds or 1), 4),
        summary=summary,
        misses={name: dict(causes.most_common()) for name, causes in player.misses.items()},
        blocks=await watch.verdict(),
        server_gone=not await answers(target),
        lag_p99_ms=doubts.lag_p99_ms,
        fell_behind=doubts.fell_behind(summary),
        warnings=doubts.warnings(summary),
    )


class _Player:
    def __init__(self, target: Target) -> None:
        self.collector = Collector(target.contract.traffic_classes)
        self.doubts = Doubts(target)
        self.misses: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._target = target
        self._salt = secrets.token_hex(8)  # so that no run finds an earlier one's prompts in the server's cache
        self._room = asyncio.Semaphore(MAX_OPEN)
        self._open = self._ended = 0
        self._began_s = perf_counter()

    async def send_all(self, arrivals: Iterable[Arrival]) -> int:
        sent = 0
        async with asyncio.TaskGroup() as clients:
            for sent, arrival in enumerate(arrivals, 1):
                await self._wait_until(arrival.at_s)
                await self._room.acquire()
                clients.create_task(self._client(arrival, sent))
        return sent

    async def tick(self, seconds: float, progress: Progress) -> None:
        """A tick that comes late means that tokens were timed late too."""
        while True:
            progress(self._now_s() / (seconds or 1), f"({self._ended:,} ended, {self._open:,} open)")
            due_s = self._now_s() + _TICK_S
            await self._wait_until(due_s)
            self.doubts.add_tick(self._now_s() - due_s)

    async def _client(self, first: Arrival, serial: int) -> None:
        self._open += 1
        arrival: Arrival | None = first
        while arrival is not None:
            self.doubts.add_send(self._now_s() - arrival.at_s)
            reply = await self._target.send(arrival, self._salt, serial)
            self._record(arrival, reply)
            arrival = arrival.retry(self._now_s(), reply.retry_after_s) if _is_retried(arrival, reply) else None
            if arrival is not None:
                await self._wait_until(arrival.at_s)
        self._open -= 1
        self._room.release()

    def _record(self, arrival: Arrival, reply: Reply) -> None:
        sample, cause = judge(self._target.contract, arrival, reply)
        self._ended += 1
        self.collector.add(sample)
        self.doubts.add_reply(sample, reply)
        if cause and sample.traffic_class:
            self.misses[sample.traffic_class][cause] += 1

    async def _wait_until(self, at_s: float) -> None:
        await asyncio.sleep(at_s - self._now_s())

    def _now_s(self) -> float:
        return perf_counter() - self._began_s


def _is_retried(arrival: Arrival, reply: Reply) -> bool:
    """As OpenAI's clients decide it. One that has left, or has had part of a reply, does not come back."""
    if reply.hung_up:
        timeout_s, leaves_s = arrival.timeout_s, arrival.leaves_after_s
        return reply.first_s is None and timeout_s is not None and (leaves_s is None or timeout_s < leaves_s)
    if reply.headers.get("x-should-retry") == "false":
        return False
    return reply.status is None or reply.status in (408, 409, 429) or reply.status >= 500
