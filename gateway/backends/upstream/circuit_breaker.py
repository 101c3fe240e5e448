"""A circuit breaker that opens only when a replica's failures are shown to be its own.

A server may answer 500 to a request that it cannot parse, so failures alone prove nothing, however many and however
worded: one caller could otherwise eject every replica. Any of three things is proof. The replica fails a canary, which
is a request so plain that no server could mind it. Other replicas serve the very requests that it failed. Or it breaks
off every reply of a length that the others finish. An ejected replica stays out for twice as long each time.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf

from kvgate.gateway.backends.clock import AwakeClock
from kvgate.gateway.backends.upstream.client import UpstreamClient
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.pooling.request import own_request, pool
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.gateway.generation import Chat, GenerateRequest, PromptInput
from kvgate.gateway.limits import Limits
from kvgate.policies.contract.model import Task

FAILURES_IN_A_ROW = 5
_DISTINCT_TENANTS = 2  # tenants, since one may be able to break its own replies
_MAX_CHECKS_OUT = 32
_CANARY_PROMPT, _CANARY_TOKENS = "Hello", 16


class CircuitBreaker:
    """One replica's failure counts, the canary requests that test it, and its back-off."""

    def __init__(
        self,
        client: UpstreamClient,
        limits: Limits,
        clock: AwakeClock,
        eject: Callable[[UpstreamError], None],
        task: Task = Task.GENERATE,
    ) -> None:
        self.is_open = False  # it has failed a canary, and served none since
        self.checks_to_skip = 0
        self.tested_s = -inf
        self._client = client
        self._limits = limits
        self._clock = clock
        self._eject = eject
        self._task = task
        self._failures = self._served_elsewhere = 0  # since its last whole reply
        # The tokens and tenants of replies that broke off, with no longer one whole since.
        self._breaks: deque[tuple[int, str]] = deque(maxlen=FAILURES_IN_A_ROW)
        self._tenants: set[str] = set()  # the first few that it has served
        self._next_checks_to_skip = 1
        self._passed = False
        self._canary_wanted = asyncio.Event()
        self._verdict = asyncio.Event()

    def note_reply(self, request: UpstreamRequest) -> None:
        self._failures = self._served_elsewhere = 0
        if len(self._tenants) < _DISTINCT_TENANTS:
            self._tenants.add(request.tenant)
        if self._breaks and request.parser.tokens > min(self._breaks)[0]:
            self._breaks.clear()
        if len(self._breaks) < FAILURES_IN_A_ROW - 1:  # or its short replies would cut each stay outside to the least
            self._next_checks_to_skip = 1

    def note_failure(self, request: UpstreamRequest) -> None:
        if request.parser.tokens >= _CANARY_TOKENS:  # a canary can tell of any that are shorter
            self._breaks.append((request.parser.tokens, request.tenant))
        self._failures += 1
        if self._failures >= FAILURES_IN_A_ROW:
            self.request_canary()

    def note_served_elsewhere(self) -> None:
        """Of a request that this replica gave back. If that was for being busy, there is no failure to match it."""
        self._served_elsewhere = min(self._served_elsewhere + 1, self._failures)
        if self._served_elsewhere == FAILURES_IN_A_ROW:
            self._trip(
                UpstreamError(FailureKind.BROKEN, f"{FAILURES_IN_A_ROW} requests in a row failed that others served")
            )

    def compare_lengths(self, finished_elsewhere: int, running_here: Iterable[int]) -> None:
        """Both in tokens."""
        breaks = self._breaks
        if len(breaks) < FAILURES_IN_A_ROW or max(breaks)[0] >= finished_elsewhere:
            return
        affected = {tenant for _, tenant in breaks}
        has_enough = len(affected) >= _DISTINCT_TENANTS or self._tenants <= affected
        if has_enough and max(running_here, default=0) <= max(breaks)[0]:
            breaks.popleft()  # so one more break ejects it again
            self._trip(UpstreamError(FailureKind.BROKEN, f"{FAILURES_IN_A_ROW} long replies in a row broke off"))

    def request_canary(self) -> bool:
        """Has a canary sent, unless one has just been: callers must not be able to flood a replica with them."""
        if self._clock() - self.tested_s >= self._limits.upstream_check_every_s:
            self._canary_wanted.set()
        return self._canary_wanted.is_set()

    async def is_healthy(self) -> bool:
        """Whether it serves a canary, and soon: a caller waits for the answer."""
        if self.is_open or not self.request_canary():
            return self._passed
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.upstream_check_timeout_s):
                await self._verdict.wait()
                return self._passed
        return False

    async def keep_testing(self, is_stuck: Callable[[], bool]) -> None:
        """A canary that times out may only be queued, so `is_stuck` decides."""
        while True:
            await self._canary_wanted.wait()
            began_s = self._clock()
            error = await self._test()
            if error and error.timeout_s and (self._clock.slept_through(error.timeout_s, began_s) or not is_stuck()):
                error = None
            if error:
                self.is_open = True
                self._trip(error)
            self._canary_wanted.clear()
            self._verdict.set()
            self._verdict = asyncio.Event()

    async def reset(self) -> None:
        """Before it is let back in. Raises UpstreamError."""
        if self.is_open and (error := await self._test()):
            self._stay_out()
            raise error
        self.is_open, self._failures, self._served_elsewhere = False, 0, 0

    def _trip(self, error: UpstreamError) -> None:
        self._stay_out()
        self._failures = self._served_elsewhere = 0
        self._eject(error)

    def _stay_out(self) -> None:
        """For longer each time, since its health route may well say 200."""
        self.checks_to_skip = self._next_checks_to_skip
        self._next_checks_to_skip = min(2 * self.checks_to_skip, _MAX_CHECKS_OUT)

    async def _test(self) -> UpstreamError | None:
        """An error only if it is the replica's fault. Both routes must fail, since a server may have only one."""
        chat = Chat(({"role": "user", "content": _CANARY_PROMPT},))
        usual, other = (chat, _CANARY_PROMPT) if self._client.dialect.is_hosted else (_CANARY_PROMPT, chat)
        error = await self._send_canary(usual)
        is_failure = error is not None and error.fault in (
            FailureKind.BROKEN,
            FailureKind.UNREACHABLE,
            FailureKind.UNFIT,
        )
        has_other = self._task is Task.GENERATE
        if error and is_failure and has_other and not error.timeout_s and not await self._send_canary(other):
            error = None
        self._passed, self.tested_s = error is None or error.fault is FailureKind.REQUEST, self._clock()
        return error if is_failure else None

    async def _send_canary(self, prompt_input: PromptInput) -> UpstreamError | None:
        # Greedy, since llama.cpp fails a reply that is not UTF-8. Some hosted models refuse any temperature.
        original = GenerateRequest(stated_sampling=() if self._client.dialect.is_hosted else ("temperature",))
        parser = StreamParser(_CANARY_TOKENS)
        request = UpstreamRequest(0, (0,), _CANARY_TOKENS, prompt_input=prompt_input, parser=parser, original=original)
        try:
            async with asyncio.timeout(timeout_s := self._limits.upstream_idle_s):
                if self._task is Task.GENERATE:
                    await self._client.generate(request, lambda: None)
                else:
                    await pool(self._client, own_request(self._task, [_CANARY_PROMPT]))
        except TimeoutError:
            return UpstreamError(FailureKind.BROKEN, "it answers no request", timeout_s=timeout_s)
        except UpstreamError as error:
            return error
        return None
