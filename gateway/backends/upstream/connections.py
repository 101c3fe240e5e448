"""Kept-alive HTTP/1.1 connections to upstreams, on the parser that also reads callers' requests.

A general client costs more than all the rest of a short request, and wakes a task for each token. Here a request is one
write, and a reply's bytes go to their reader in the call that brings them from the socket.
"""

import asyncio
import errno
import os
import socket
import ssl
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self, cast

from aiohappyeyeballs import start_connection
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError

CONNECT_TIMEOUT_S = 3.0
MAX_REPLY_HEAD_BYTES = 256 << 10
_KEEP_ALIVE_S = 3.0  # under the 5 s of uvicorn and llama.cpp, so that it is never they who close on our request
_LOOKUP_LASTS_S = 10.0
_NEXT_ADDRESS_AFTER_S = 0.25
_UNREACHABLE = "it cannot be reached"

Reader = Callable[[bytes], bool | None]  # given a body's bytes, and none at its end; True if it wants no more for now


class Endpoint(NamedTuple):
    """Where to connect."""

    host: str
    port: int
    tls_name: str | None = None  # that its certificate must have; None for plain HTTP


class ConnectionPool:
    """The idle connections. Admission bounds the requests in flight, so the others need no bound of their own."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle = defaultdict[Endpoint, list[UpstreamConnection]](list)  # oldest first
        self._lookups: dict[Endpoint, asyncio.Future[list[Any]]] = {}
        self._sweep_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_closed = True
        self._sweep()

    async def request(self, endpoint: Endpoint, head: bytes, body: bytes, *, is_last: bool) -> "UpstreamConnection":
        """Returns once the reply's head has come. `is_last` on its connection. Raises UpstreamError and OSError."""
        kept = self._take(endpoint)
        try:
            return await (kept or await self._connect(endpoint)).ask(head, body, is_last)
        except ConnectionError:
            if not (kept and head.startswith(b"GET ")):  # a server may close an idle connection at any moment
                raise
        return await (await self._connect(endpoint)).ask(head, body, is_last)

    def give_back(self, connection: "UpstreamConnection") -> None:
        connection.expires_s = self._loop.time() + _KEEP_ALIVE_S
        self._idle[connection.endpoint].append(connection)
        if self._is_closed or self._sweep_timer is None:
            self._sweep()

    def _take(self, endpoint: Endpoint) -> "UpstreamConnection | None":
        idle = self._idle[endpoint]
        while idle and idle[-1].expires_s > self._loop.time():
            if not (connection := idle.pop()).transport.is_closing():
                return connection
        return None

    def _sweep(self) -> None:
        if self._sweep_timer is not None:
            self._sweep_timer.cancel()
        for endpoint, idle in list(self._idle.items()):
            expired = [each for each in idle if self._is_closed or each.expires_s <= self._loop.time()]
            for connection in expired:
                connection.transport.abort()
            del idle[: len(expired)]
            if not idle:
                del self._idle[endpoint]
        self._sweep_timer = self._loop.call_later(_KEEP_ALIVE_S, self._sweep) if self._idle else None

    async def _connect(self, endpoint: Endpoint) -> "UpstreamConnection":
        connection, timer = UpstreamConnection(self, endpoint), asyncio.timeout(CONNECT_TIMEOUT_S)
        try:
            async with timer:
                context = await asyncio.to_thread(_tls_context) if endpoint.tls_name else None
                addresses = await self._addresses(endpoint)
                sock = await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S)
                try:
                    await self._loop.create_connection(
                        lambda: connection, sock=sock, ssl=context, server_hostname=endpoint.tls_name
                    )
                except BaseException:
                    sock.close()
                    raise
        except (OSError, UnicodeError) as error:
            if timer.expired():
                detail = f"no answer in {CONNECT_TIMEOUT_S:g} s"
                raise UpstreamError(
                    FailureKind.UNREACHABLE, _UNREACHABLE, detail, timeout_s=CONNECT_TIMEOUT_S
                ) from None
            raise _not_connected(error) from None
        return connection

    async def _addresses(self, endpoint: Endpoint) -> list[Any]:
        """A burst of new connections shares one look-up, since each would take a thread."""
        if (lookup := self._lookups.get(endpoint)) is None or (lookup.done() and lookup.exception()):
            looking = self._loop.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
            lookup = self._lookups[endpoint] = asyncio.ensure_future(looking)
            lookup.add_done_callback(lambda done: done.cancelled() or done.exception())  # its callers may all have left
            self._loop.call_later(_LOOKUP_LASTS_S, self._lookups.pop, endpoint, None)
        return await asyncio.shield(lookup)


class UpstreamConnection(asyncio.Protocol):
    """One connection, and the reply that it is reading. Leaving its `with` block gives it back, or ends the request."""

    transport: asyncio.Transport

    __slots__ = (
        "_bare_bytes", "_failure", "_is_reusable", "_loop", "_parser", "_pool", "_reader", "_unread", "_waiter",
        "endpoint", "expires_s", "headers", "is_whole", "on_body", "status", "transport",
    )  # fmt: skip

    def __init__(self, pool: ConnectionPool, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.expires_s = 0.0
        self.status = 0  # until the head has come
        self.headers: dict[bytes, bytes] = {}  # by name in lower case
        self.is_whole = True  # all of the body has come
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._unread: list[bytes] = []
        self.on_body = self._unread.append
        self._parser = HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._bare_bytes = 0  # read since the last piece of a body: the parser may be holding them all
        self._is_reusable = False
        self._failure: str | None = None
        self._reader: Reader | None = None
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader = self._waiter = None
        self._unread.clear()
        if self.is_whole and self._is_reusable and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()
            self._pool.give_back(self)
        else:
            self.transport.abort()

    async def ask(self, head: bytes, body: bytes, is_last: bool) -> Self:
        self.status, self.headers, self.is_whole, self._is_reusable = 0, {}, False, not is_last
        self._bare_bytes = 0
        try:
            if self.transport.is_closing():
                raise ConnectionError("it closed before it answered")
            self.transport.resume_reading()  # a stray line break after the last reply will have paused it
            self.transport.writelines((head, body))
            self._waiter = self._loop.create_future()
            await self._waiter
        except BaseException:
            self.__exit__()
            raise
        return self

    async def relay(self, reader: Reader) -> None:
        """Until the body has ended, or the reader wants no more. Raises what it raises, and ConnectionError."""
        if not self._feed(reader):
            self._reader, self._waiter = reader, self._loop.create_future()
            self.transport.resume_reading()
            await self._waiter

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        has_no_reader = self.status and self._reader is None
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self._break("it sent what is not an HTTP reply")
        if self._unread:
            self._bare_bytes = 0
        elif (bare_bytes := self._bare_bytes + len(data)) <= MAX_REPLY_HEAD_BYTES:
            self._bare_bytes = bare_bytes
        else:
            self._break(f"it sent over {MAX_REPLY_HEAD_BYTES} bytes of headers")
        if has_no_reader and not self.transport.is_closing():
            self.transport.pause_reading()
        self._notify()

    def connection_lost(self, exc: Exception | None) -> None:
        is_framed = (
            b"content-length" in self.headers or b"chunked" in self.headers.get(b"transfer-encoding", b"").lower()
        )
        if self.status and not (is_framed or exc or self._failure):
            self.is_whole = True
        self._break("it closed in the middle of its reply" if self.status else "it closed before it answered")
        self._notify()
        del self._parser  # which holds this

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise ConnectionError("nothing was asked")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # any other comes before the real one
            self.status = status

    def on_message_complete(self) -> None:
        if self.status:
            self.is_whole = True
            self._is_reusable &= self._parser.should_keep_alive()

    def _break(self, cause: str) -> None:
        self._failure, self._is_reusable = self._failure or cause, False
        self.transport.abort()

    def _notify(self) -> None:
        if (waiter := self._waiter) is None or waiter.done():
            return
        try:
            if self._reader is not None:
                if not self._feed(self._reader):
                    return
            elif not self.status:
                if self._failure:
                    raise ConnectionError(self._failure)
                return
        except Exception as error:
            waiter.set_exception(error)
        else:
            waiter.set_result(None)
        self._reader = self._waiter = waiter = None  # an error's traceback holds this frame

    def _feed(self, reader: Reader) -> bool:
        """Whether the reader is done."""
        if unread := self._unread:
            data = b"".join(unread)
            unread.clear()
            if data and reader(data):
                return True
        if self.is_whole:
            reader(b"")
        elif self._failure:
            raise ConnectionError(self._failure)
        return self.is_whole


@cache
def _tls_context() -> ssl.SSLContext:
    """It reads the system's certificates from the disk."""
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


def _not_connected(error: OSError | UnicodeError) -> UpstreamError:
    if isinstance(error, ssl.SSLError):
        detail = f"TLS failed: {error}"
    elif isinstance(error, UnicodeError):
        detail = "its name cannot be looked up"
    elif error.errno in (errno.EMFILE, errno.ENFILE):
        return UpstreamError(FailureKind.GATEWAY, "kvgate has too many open files to call it")
    else:
        is_known = error.errno and not isinstance(error, socket.gaierror)
        detail = os.strerror(error.errno or 0) if is_known else error.strerror or "it closed the connection"
    return UpstreamError(FailureKind.UNREACHABLE, _UNREACHABLE, detail)
