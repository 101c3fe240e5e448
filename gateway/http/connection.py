"""uvicorn's HTTP connection, with the bounds that it lacks on a request's head and on a peer that never reads."""

import asyncio
from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEAD_BYTES = 64 << 10
HEAD_TIMEOUT_S = 30.0
UNREAD_TIMEOUT_S = 60.0  # closing is not enough: a close waits for what is unsent


class Connection(HttpToolsProtocol):
    _head_bytes: int | None = 0  # None while a body is arriving
    _in_head = False
    _head_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_timer)
        _cancel(self._unread_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._in_head:  # most heads come whole, and need no timer
            self._expect_head()
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request line and headers are over the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True

    def on_headers_complete(self) -> None:
        _cancel(self._head_timer)
        self._head_bytes = self._head_timer = None
        self._in_head = False
        earlier = self.cycle
        super().on_headers_complete()
        if self.cycle is not earlier and self.cycle.scope["method"] != "HEAD":
            self.cycle.transport = cast(asyncio.Transport, _HeadWithBody(self.transport, self.cycle))

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._head_bytes is None and self.cycle.response_complete:
            self._expect_head()  # it was refused in mid-body, and the rest may not take for ever

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(UNREAD_TIMEOUT_S, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel(self._unread_timer)
        super().resume_writing()

    def _expect_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)


class _HeadWithBody:
    """Sends a reply's head with the start of its body, which every route has ready: one packet, and one system call."""

    def __init__(self, transport: asyncio.Transport, cycle: RequestResponseCycle) -> None:
        self._transport = transport
        self._cycle = cycle
        self._head = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head:
            self._let_go(data)
        elif self._cycle.response_started:
            self._head = data
        else:  # 100 Continue
            self._transport.write(data)

    def close(self) -> None:
        self._let_go(b"")
        self._transport.close()

    def _let_go(self, body: bytes) -> None:
        self._cycle.transport = self._transport
        self._transport.write(self._head + body)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
