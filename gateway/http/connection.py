"""uvicorn's HTTP connection, with the bounds that it lacks: on their number, on heads, and on unread replies.

It also declines an offer to change protocol. httptools takes whatever follows such a head for the new protocol, the
request's own body included, so the head is parsed again without the offer.
"""

import asyncio
import logging
import resource
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NoReturn

from httptools import HttpParserUpgrade, HttpRequestParser
from starlette.responses import Response
from starlette.types import Receive, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from kvgate.gateway.http.link import EXTENSION, CallerLink

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 32_768
MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
MAX_PIPELINED = 64  # requests on one connection that have not been answered
HEAD_TIMEOUT_S = 30.0
UNREAD_TIMEOUT_S = 60.0  # closing is not enough: a close waits for what is unsent
_WARN_EVERY_S = 60.0
_HEAD_TOO_LARGE = f"The request line and headers are over the limit of {MAX_HEAD_BYTES} bytes."
_TOO_MANY_HEADERS = f"The request has over {MAX_HEADERS} headers."


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 protocol, with limits on what a slow or hostile peer can hold."""

    _warned_s = -inf
    _bare_bytes = 0  # since the last piece of a body, or the last end of a head: the parser may be holding them all
    _in_head = _in_body = False
    _complaint: str | None = None
    _offer_ends_at = 0  # in the data being parsed
    _head_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None
    _idle_timer: asyncio.TimerHandle | None = None
    _idle_since_s: float | None = None  # from the end of a reply until the next byte

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unanswered: deque[tuple[RequestResponseCycle, _DirectLink]] = deque()
        if len(self.connections) > (most := _most_connections()):
            self._turn_away(most)
        else:
            self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_timer)
        _cancel(self._unread_timer)
        _cancel(self._idle_timer)
        for cycle, link in self._unanswered:  # uvicorn tells only the last, which is not the one that is running
            cycle.disconnected = True
            cycle.message_event.set()
            link.note_disconnect()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._bare_bytes += len(data)
        self._idle_since_s = None
        super().data_received(data)
        while self._offer_ends_at:
            data = self._decline_offer(data)
            super().data_received(data)
        if self._in_head:  # most heads come whole, and need no timer
            self._expect_head()
        if self.transport.is_closing():
            return
        if self._bare_bytes > MAX_HEAD_BYTES:
            self.send_400_response(_HEAD_TOO_LARGE)
        elif len(self.headers or ()) > MAX_HEADERS:
            self.send_400_response(_TOO_MANY_HEADERS)

    def send_400_response(self, msg: str) -> None:
        super().send_400_response(self._complaint or msg)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True

    def on_headers_complete(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._check_head()
        self._bare_bytes, self._head_timer, self._in_head, self._in_body = 0, None, False, True
        earlier = self.cycle
        super().on_headers_complete()
        if (cycle := self.cycle) is not earlier:
            link: Any = _DirectLink(self.transport, cycle, self.loop.time)
            self._unanswered.append((cycle, link))
            if cycle.scope["method"] != "HEAD":
                cycle.transport, cycle.scope["extensions"] = link, {EXTENSION: link}

    def on_body(self, body: bytes) -> None:
        self._bare_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bare_bytes, self._in_body = 0, False
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():  # uvicorn would make a timer for each request
            self.flow.resume_reading()
            self._idle_since_s = self.loop.time()
            self._idle_timer = self._idle_timer or self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)
        if self._in_body and self.cycle.response_complete:
            self._expect_head()  # it was refused in mid-body, and the rest may not take for ever

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(UNREAD_TIMEOUT_S, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel(self._unread_timer)
        super().resume_writing()

    def handle_websocket_upgrade(self) -> None:
        """uvicorn calls it while it handles the parser's exception, if `_should_upgrade`."""
        offer = sys.exception()
        assert isinstance(offer, HttpParserUpgrade)
        self._offer_ends_at = offer.args[0]

    def _should_upgrade(self) -> bool:
        """If so, uvicorn starts no request for the head."""
        return any(name == b"upgrade" for name, _ in self.headers)

    def _decline_offer(self, data: bytes) -> bytes:
        """What a new parser is to read."""
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        fields = (b"%b:%b" % (name, value) for name, value in self.headers if name != b"upgrade")
        rest, self._offer_ends_at = data[self._offer_ends_at :], 0
        self.parser = HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own has
        return b"\r\n".join((start, *fields, b"", rest))

    def _check_head(self) -> None:
        if len(self._unanswered) >= MAX_PIPELINED:
            self._stop_parsing(f"Over {MAX_PIPELINED} requests were sent on this connection without reading a reply.")
        if len(self.headers) > MAX_HEADERS:
            self._stop_parsing(_TOO_MANY_HEADERS)
        may_be_large = self._bare_bytes > MAX_HEAD_BYTES  # or the same read held its body too
        if may_be_large and len(self.url) + sum(len(name + value) for name, value in self.headers) > MAX_HEAD_BYTES:
            self._stop_parsing(_HEAD_TOO_LARGE)

    def _stop_parsing(self, complaint: str) -> NoReturn:
        """From a callback of the parser. uvicorn then sends a 400."""
        self._complaint = complaint
        raise ValueError(complaint)

    def _turn_away(self, most: int) -> None:
        if self.loop.time() > Connection._warned_s + _WARN_EVERY_S:
            Connection._warned_s = self.loop.time()
            log.warning("refusing connections: %d are open, which is the limit or half of `ulimit -n`", most)
        body = f"This gateway has {most} connections open, which is its limit. Retry in 1 s."
        fields = f"content-type: text/plain\r\ncontent-length: {len(body)}\r\nretry-after: 1\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 503 Service Unavailable\r\n{fields}\r\n\r\n{body}".encode())
        self.transport.close()
        self.connections.discard(self)

    def _close_if_idle(self) -> None:
        self._idle_timer = None
        if self._idle_since_s is None:
            return
        if (left_s := self._idle_since_s + self.timeout_keep_alive - self.loop.time()) > 0:
            self._idle_timer = self.loop.call_later(left_s, self._close_if_idle)
        else:
            self.transport.close()

    def _expect_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)


class _DirectLink(CallerLink):
    """The link of a request on a `Connection`.

    It is also its cycle's transport until the reply has begun, and sends the head with the start of the body, which
    every route has ready: one packet, and one system call.
    """

    _on_disconnect: Callable[[], None] | None = None

    def __init__(self, transport: asyncio.Transport, cycle: RequestResponseCycle, time: Callable[[], float]) -> None:
        self._transport = transport
        self._time = time
        self._cycle = weakref.proxy(cycle)  # which holds this
        self._flow = cycle.flow
        self._head = b""
        self.is_closing = transport.is_closing

    @property
    def may_block(self) -> bool:
        return self._flow.write_paused

    def take_whole_body(self) -> bytes | None:
        cycle = self._cycle
        if cycle.more_body or cycle.disconnected:
            return None
        body, cycle.body, cycle.waiting_for_100_continue = cycle.body, bytearray(), False
        return bytes(body)

    def write_now(self, data: bytes) -> bool:
        if self._head or self._flow.write_paused or self.is_closing():
            return False
        if data:  # a chunk of no bytes would end the stream
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
            self.written_s = self._time()
        return True

    def respond_now(self, send: Send, response: Response, headers: Mapping[str, str]) -> bool:
        cycle = self._cycle
        is_plain = cycle.keep_alive and "connection" not in headers and "".join(headers.values()).isprintable()
        if not is_plain or send != cycle.send or self._flow.write_paused or cycle.disconnected:  # or middleware has it
            return False
        lines = [*map(b": ".join, cycle.default_headers + response.raw_headers)]
        lines += *[f"{name}: {value}".encode() for name, value in headers.items()], b"", bytes(response.body)
        self._transport.write(STATUS_LINE[response.status_code] + b"\r\n".join(lines))
        cycle.response_started = cycle.response_complete = True
        cycle.on_response()
        return True

    def watch(self, receive: Receive, on_disconnect: Callable[[], None]) -> None:
        self._on_disconnect = on_disconnect
        self._flow.resume_reading()  # a large body has paused it, and a disconnect would go unseen

    def stop_watching(self) -> None:
        self._on_disconnect = None

    def note_disconnect(self) -> None:
        if self._on_disconnect is not None:
            self._on_disconnect()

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
        head, self._head, self._cycle.transport = self._head, b"", self._transport
        self._transport.write(head + body)


def _most_connections() -> int:
    """Each request may need a second file, for its upstream."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if files == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, files // 2)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()
