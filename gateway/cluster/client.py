"""A gateway's connection to Redis, which pipelines commands into batches that run at most once.

Commands made while a round trip is under way share the next, and batch.lua runs each batch atomically. Batches are
numbered, and Redis skips a number that it has seen. After a timeout nobody knows whether the last batch ran, so its
charges are sent again under the same number: they are then counted exactly once either way.
"""

import asyncio
import json
import logging
import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any, NamedTuple
from uuid import uuid4

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, NoPermissionError, RedisError, ResponseError

from kvgate.gateway.errors import StateError
from kvgate.gateway.limits import Limits

FORMAT_VERSION = 1  # in every key
_MAX_BATCH = 256  # Redis serves nobody else meanwhile
_RENEWALS_PER_LEASE = 10
_SCRIPT_DENIALS = ("ACL failure in script", "The user executing the script")  # by version; neither has a code

log = logging.getLogger(__name__)

# A function of the Lua scripts, and its arguments. One that is callable is worked out as it is sent, so that it
# reflects the answers that came while the command waited.
Command = Sequence[Any]


class RedisCall(NamedTuple):
    """A command that waits to be sent, and what to do with its result."""

    command: Command
    # Takes the result, or None in an outage and then any fallback's. It is called before any later batch is sent.
    on_result: Callable[[Any], object] | None = None
    # A `charge` or a `post` that takes the command's place if that was not carried out, however long the outage lasts.
    fallback: Command | None = None


class RedisClient:
    """A batching Redis client, which also renews this gateway's leases and rejoins after an outage."""

    def __init__(self, url: str, service: str, limits: Limits, clock: Callable[[], float] | None = None) -> None:
        """Time is Redis's own, unless a test gives a clock. Raises StateError."""
        self.up = False
        self.gateways = 0  # that share this Redis, this one included
        self.last_failure: str | None = None
        self.on_join: list[Callable[[], None]] = []  # each tells Redis again what it must know
        self.limits = limits
        self._clock = clock
        self._id = uuid4().hex
        self._prefix = f"kvgate:v{FORMAT_VERSION}:{{{service}}}:"
        self._calls: deque[RedisCall] = deque()
        self._has_calls = asyncio.Event()
        self._batches = 0
        self._in_doubt: list[RedisCall] = []  # the last batch's charges, until it is known to have run
        try:
            # The client's own timeout can swallow a cancellation, and its retries would outlast ours.
            self._redis = Redis.from_url(url, decode_responses=True, socket_timeout=None, retry=Retry(NoBackoff(), 0))
        except ValueError:  # its message may quote the password
            raise StateError("state.redis.url is not a redis://, rediss:// or unix:// URL.") from None
        self._script = self._redis.register_script(_script())

    def send(self, call: RedisCall) -> None:
        """Queues a call for the next batch. Use it only while `up`."""
        self._calls.append(call)
        self._has_calls.set()

    async def ask(
        self, command: Command, on_result: Callable[[Any], object] | None = None, fallback: Command | None = None
    ) -> Any:
        """Sends a command, and waits for the result. None in an outage."""
        if not self.up:
            return None
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def deliver(result: Any) -> None:
            if on_result:
                on_result(result)
            if not answer.done():
                answer.set_result(result)

        self.send(RedisCall(command, deliver, fallback))
        return await answer

    async def open(self) -> None:
        """An unreachable Redis is an outage like any other. Raises StateError if it rejects our credentials."""
        try:
            await self._join()
            await self._flush()
        except AuthenticationError:
            raise StateError("Redis refused the user or password in state.redis.url.") from None
        except (RedisError, OSError) as error:
            if isinstance(error, NoPermissionError) or any(words in str(error) for words in _SCRIPT_DENIALS):
                raise StateError(f"The user in state.redis.url lacks a permission: {error}") from None
            self._fail(error)

    async def run(self) -> None:
        clock, renew_s = asyncio.get_running_loop().time, 0.0
        every_s = self.limits.lease_s / _RENEWALS_PER_LEASE
        while True:
            try:
                if not self.up:
                    await self._join()
                if clock() >= renew_s:
                    renew_s = clock() + every_s
                    self.send(RedisCall(["renew"], self._count_gateways))
                await self._send_batch()
            except (RedisError, OSError) as error:
                was_up = self.last_failure is None
                self._fail(error)
                await asyncio.sleep(0 if was_up else every_s / 2)  # a dropped connection is mended at once
            if self.up and not self._calls:
                self._has_calls.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(renew_s):
                        await self._has_calls.wait()

    async def close(self) -> None:
        """Call once `run` has been cancelled."""
        try:
            await self._join()
            await self._flush()
            self.send(RedisCall(["leave"]))
            await self._flush()
        except (RedisError, OSError) as error:
            self._fail(error)
            log.warning("Redis is away at shutdown, so any usage since it left is only in the request log")
        await self._redis.aclose()

    async def _join(self) -> None:
        """Also settles the doubt about the last batch: resent under its own number, it runs only if it has not yet."""
        self._give_up_calls()
        results = await self._run([call.command for call in self._in_doubt])
        for call, result in zip(self._in_doubt, results, strict=False):  # there are none if it had run already
            if call.on_result:
                call.on_result(result)
        self._in_doubt, self.up = [], True
        self._calls.appendleft(RedisCall(["join"]))
        for resync in self.on_join:
            resync()

    async def _flush(self) -> None:
        while self._calls:
            await self._send_batch()

    async def _send_batch(self) -> None:
        if not (batch := [self._calls.popleft() for _ in range(min(len(self._calls), _MAX_BATCH))]):
            return
        self._batches += 1
        self._in_doubt = _fallbacks(batch)
        results: Sequence[Any] = [None] * len(batch)
        try:
            results = await self._run([call.command for call in batch])
            self._in_doubt = []
        except BaseException:
            self.up = False
            raise
        finally:
            for call, result in zip(batch, results, strict=True):
                if call.on_result:
                    call.on_result(result)
        if self.last_failure:
            self.last_failure = None
            log.info("Redis is back")

    async def _run(self, commands: Sequence[Command]) -> Sequence[Any]:
        names = {
            "gateways",
            "calendar",
            f"batch:{self._id}",
            f"held:{self._id}",
        }
        names.update(name for command in commands for name in _keys_of(command))
        text = json.dumps(commands, default=operator.call)
        arguments = [self._id, str(self._batches), str(self.limits.lease_s), text, self._prefix]
        # Releasing leases needs keys that only Redis can name. The script then does nothing, and asks for those too.
        while isinstance(results := await self._call(names, arguments), str):
            names.update(json.loads(results))
        return results

    async def _call(self, names: Iterable[str], arguments: Sequence[str]) -> list[Any] | str:
        keys, now_s = [self._prefix + name for name in names], repr(self._clock()) if self._clock else ""
        async with asyncio.timeout(self.limits.store_timeout_s):
            try:
                answer: list[Any] | str = await self._script(keys, [*arguments, now_s])
            except ResponseError:
                # After a failover only a new connection reaches the new primary, and the old one's refusals vary.
                await self._redis.connection_pool.disconnect()
                raise
        return answer

    def _fail(self, error: Exception) -> None:
        # Redis repeats the arguments of a command that it does not know, and AUTH's is the password.
        cause = str(error).partition(", with args")[0] or f"no answer in {self.limits.store_timeout_s:g} s"
        if self.last_failure is None:
            log.error("Redis cannot be used, so state.on_outage applies: %s", cause)
        self.last_failure, self.gateways = cause, 0
        self._give_up_calls()

    def _give_up_calls(self) -> None:
        self.up = False
        calls = self._calls
        self._calls = deque(_fallbacks(calls))
        for call in calls:
            if call.on_result:
                call.on_result(None)

    def _count_gateways(self, count: int | None) -> None:
        self.gateways = count or 0


def _fallbacks(calls: Iterable[RedisCall]) -> list[RedisCall]:
    """Their results are still heard, or Redis could lose a charge that no gateway knew it had stored."""
    return [call._replace(command=call.fallback) for call in calls if call.fallback]


def _keys_of(command: Command) -> list[str]:
    """The keys that a command needs, beside those that every batch is given."""
    match command:
        case ["look" | "reserve", [tenant, *_], *_, {"ledger": [ledger, *_]}]:
            return [f"tenant:{tenant}", f"ledger:{ledger}"]
        case ["post" | "statement", [ledger, date, *_], *_]:
            return [f"ledger:{ledger}", f"ledgers:{date}"]
        case ["look" | "reserve" | "settle" | "hold" | "charge", [tenant, *_], *_]:
            return [f"tenant:{tenant}"]
        case ["load" | "unload", replica, *_]:
            return [f"replica:{replica}"]
        case ["waiting", backend, *_]:
            return [f"waiting:{backend}"]
        case ["served", *_]:
            return ["served"]
    return []


def _script() -> str:
    batch, *parts = (
        files("kvgate.gateway.cluster").joinpath(f"{name}.lua").read_text()
        for name in ("batch", "ledger", "accounts", "admission")
    )
    return batch.replace("-- COMMANDS", "\n".join(parts))
