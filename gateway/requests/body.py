"""Request bodies: received within bounds, unzipped, and worked on away from the event loop if that is slow."""

import asyncio
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Self, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from kvgate.gateway.limits import Limits
from kvgate.gateway.slow_work import SlowWorkError, run_quickly
from kvgate.policies.decisions import Reason, RefusedError

T = TypeVar("T")
Headers = Mapping[str, str]  # names in lower case

GZIP_NAMES = ("gzip", "x-gzip")
_GZIP = 16 + zlib.MAX_WBITS
_PIECE_BYTES = 256 << 10  # about a millisecond's work
_QUICK_BODY_BYTES = 1 << 20  # to copy and search more would itself take too long
_SMALL_THREADS = 2
_BACKLOG_RETRY_S = 1.0


class BodyReader:
    """The threads that parse and tokenize: a pool for each order of size, so no body waits for a far larger one."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.small_waiting = 0
        self.large_bytes = 0
        self.small_pool = ThreadPoolExecutor(_SMALL_THREADS, "kvgate-small")
        self.large_pool = ThreadPoolExecutor(1, "kvgate-large")
        self.huge_pool = ThreadPoolExecutor(1, "kvgate-huge")

    def body(self, headers: Headers, source: Receive | bytes) -> "RequestBody":
        """For a `with` block. `source` is the connection, or the content itself for a line of a batch job."""
        return RequestBody(self, headers, source)


class RequestBody:
    """One request's body, from its first byte until it has been tokenized. Each method raises RefusedError."""

    def __init__(self, reader: BodyReader, headers: Headers, source: Receive | bytes) -> None:
        self.headers = headers
        self.counted_bytes = 0  # against the backlog of large bodies; none while it is small
        self._reader = reader
        self._limits = reader.limits
        self._source = source
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.large_bytes -= self.counted_bytes

    @property
    def is_tiny(self) -> bool:
        """Whether all the work on it is done on the event loop."""
        return self._size <= self._limits.tiny_body_bytes

    async def parse(self, parser: Callable[[bytes, Headers], T]) -> T:
        """Receives it first, so it also raises ClientDisconnect."""
        source, self._source = self._source, b""
        content = source if isinstance(source, bytes) else await self._receive(source)
        self._grow_to(len(content))
        if not self.counted_bytes:  # a small body takes less time to parse than to hand to a thread
            return parser(content, self.headers)
        return await self.run(lambda: parser(content, self.headers), may_be_quick=True)

    def include(self, size: int) -> None:
        """Counts stored text that the body cites, under the same limits and for the same threads as its own."""
        self._grow_to(self._size + size)

    async def run(self, work: Callable[[], T], *, may_be_quick: bool = False) -> T:
        """Work that `may_be_quick` calls `leave_loop` before each slow step, and is safe to repeat."""
        if self.is_tiny:
            return work()
        if may_be_quick and self._size <= _QUICK_BODY_BYTES:
            with suppress(SlowWorkError):
                return run_quickly(work)
        reader, loop = self._reader, asyncio.get_running_loop()
        if self.counted_bytes:
            huge = self.counted_bytes > self._limits.huge_body_bytes
            return await loop.run_in_executor(reader.huge_pool if huge else reader.large_pool, work)
        if reader.small_waiting >= self._limits.small_backlog:
            raise _backlogged(f"{reader.small_waiting} requests")
        reader.small_waiting += 1
        try:
            return await loop.run_in_executor(reader.small_pool, work)
        finally:
            reader.small_waiting -= 1

    async def _receive(self, receive: Receive) -> bytes:
        if (stated := self.headers.get("content-length", "")).isdecimal():
            self._check_size(int(stated))
        if is_gzipped(self.headers):
            receive = Gunzip(receive, self._limits.body_bytes)
        pieces, more = [], True
        try:
            async with asyncio.timeout(self._limits.body_timeout_s):
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    pieces.append(message.get("body", b""))
                    more = message.get("more_body", False)
                    self._grow_to(self._size + len(pieces[-1]))
        except TimeoutError:
            timeout_s = self._limits.body_timeout_s
            complaint = f"The body did not arrive within {timeout_s:g} s; {self._size} bytes of it did."
            raise RefusedError(Reason.INVALID_REQUEST, complaint) from None
        if not self._size and "upgrade" in self.headers:  # never under `kvgate serve`, which takes the header out
            complaint = "The ASGI server dropped the body of this `Upgrade` request. Leave that header out."
            raise RefusedError(Reason.INVALID_REQUEST, complaint, param="Upgrade")
        return b"".join(pieces)

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            message = f"The body is over the limit of {self._limits.body_bytes} bytes. Send a shorter prompt."
            raise RefusedError(Reason.BODY_TOO_LARGE, message)

    def _grow_to(self, size: int) -> None:
        self._check_size(size)
        self._size = size
        if size > self._limits.small_body_bytes:
            self._reader.large_bytes += size - self.counted_bytes
            self.counted_bytes = size
            if self._reader.large_bytes > self._limits.large_backlog_bytes:
                raise _backlogged(f"{self._limits.large_backlog_bytes} bytes of large requests")


def _backlogged(what: str) -> RefusedError:
    message = f"{what} are already waiting to be tokenized. Retry in {_BACKLOG_RETRY_S:g} s."
    return RefusedError(Reason.QUEUE_FULL, message, retry_after_s=_BACKLOG_RETRY_S)


def is_gzipped(headers: Headers) -> bool:
    return headers.get("content-encoding", "").strip().lower() in GZIP_NAMES


class Gunzip:
    """An ASGI `receive` that decodes a body in small pieces, so that its reader can stop at a limit."""

    def __init__(self, receive: Receive, max_encoded_bytes: int) -> None:
        self._receive = receive
        self._max_encoded_bytes = max_encoded_bytes  # gzip can go on for ever and hold nothing
        self._encoded_bytes = 0
        self._member = zlib.decompressobj(_GZIP)
        self._encoded = b""
        self._more_to_come = True

    async def __call__(self) -> Message:
        """Raises RefusedError."""
        if self._encoded or not self._more_to_come:
            await asyncio.sleep(0)  # one read can hold a thousand times its size
        elif (message := await self._receive())["type"] == "http.disconnect":
            return message
        else:
            self._take(message)
        piece = self._decode()
        is_over = not (self._more_to_come or self._encoded)
        if is_over and not (piece or self._member.eof):
            raise _not_gzip("it is cut short")
        return {"type": "http.request", "body": piece, "more_body": not (is_over and self._member.eof)}

    def _take(self, message: Message) -> None:
        self._encoded, self._more_to_come = message.get("body", b""), message.get("more_body", False)
        self._encoded_bytes += len(self._encoded)
        if self._encoded_bytes > self._max_encoded_bytes:
            complaint = f"The body is over the limit of {self._max_encoded_bytes} bytes, even as gzip."
            raise RefusedError(Reason.BODY_TOO_LARGE, complaint)

    def _decode(self) -> bytes:
        if self._member.eof and self._encoded:  # gzip files may be joined end to end
            self._member = zlib.decompressobj(_GZIP)
        try:
            piece = self._member.decompress(self._encoded, _PIECE_BYTES)
        except zlib.error as error:
            raise _not_gzip(str(error).rpartition(": ")[2]) from None
        self._encoded = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
        return piece


def _not_gzip(cause: str) -> RefusedError:
    message = f"`Content-Encoding` is gzip, but the body is not valid gzip: {cause}."
    return RefusedError(Reason.INVALID_REQUEST, message, param="Content-Encoding")
