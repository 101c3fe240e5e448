"""A generating request over HTTP, from its first byte to its last: streaming, keep-alives and disconnects."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import closing

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kvgate.gateway.errors import retry_headers
from kvgate.gateway.http.headers import decision_headers, field_list, raw_headers, read_headers, request_label
from kvgate.gateway.http.link import CallerLink, link_of
from kvgate.gateway.requests.api_format import ApiFormat
from kvgate.gateway.requests.body import BodyReader, Headers, is_gzipped
from kvgate.gateway.requests.lifecycle import RequestLifecycle
from kvgate.gateway.requests.output import OutputProcessor
from kvgate.gateway.requests.piecewise import PiecewiseResponse
from kvgate.gateway.service import Gateway
from kvgate.policies.decisions import RefusedError

log = logging.getLogger(__name__)

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_TRACE_HEADERS = ("traceparent", "tracestate")
_TIMER_GRAIN_S = 0.001


class GenerateHandler:
    """The ASGI side of one request to a generating API."""

    def __init__(
        self, gateway: Gateway, bodies: BodyReader, api: ApiFormat, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._gateway = gateway
        self._bodies = bodies
        self._scope = scope
        self._receive = receive
        self._send = send
        self._lifecycle = RequestLifecycle(gateway, api)
        self._record = self._lifecycle.record
        self._link = link_of(scope)
        self._cutoff = asyncio.timeout(None)  # set to now, it interrupts whatever the request is waiting for

    async def run(self) -> None:
        with self._gateway.in_flight:
            try:
                async with self._cutoff:
                    if response := await self._answer():
                        await self._respond(response)
            except (ClientDisconnect, TimeoutError):
                self._record.finish_reason = "cancelled"  # the caller has left, or has stopped reading
            except Exception:
                response = self._lifecycle.failed()
                if self._record.status is None:
                    await self._respond(response)
            finally:
                await self._close()

    async def _answer(self) -> Response | None:
        """Streams the reply, or returns one to be sent whole."""
        record, lifecycle = self._record, self._lifecycle
        try:
            headers = read_headers(self._scope)
            if not headers.keys().isdisjoint(_TRACE_HEADERS):
                record.trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
            record.request_id = request_label(headers) or record.request_id
            with self._bodies.body(headers, self._body_source(headers)) as body:
                await self._gateway.burst.catch_up()
                await lifecycle.prepare(body)
            output = await lifecycle.admit(self._gateway.quotas.reserve, self._overflowed)
        except RefusedError as error:
            return lifecycle.refused(error)
        if not record.stream:
            await output.wait()
            return lifecycle.response(output)
        with closing(_SilenceTimer(self._gateway.limits.keep_alive_s, self._link, output.wake)) as silence:
            await output.wait()
            if output.refusal and not output.begun:
                return lifecycle.response(output)
            await self._stream(output, silence)
        return None

    def _body_source(self, headers: Headers) -> Receive | bytes:
        if is_gzipped(headers) or (whole := self._link.take_whole_body()) is None:
            return self._receive_body
        self._link.watch(self._receive, self._abandon)
        return whole

    async def _receive_body(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            self._link.watch(self._receive, self._abandon)
        return message

    async def _stream(self, output: OutputProcessor, silence: "_SilenceTimer") -> None:
        self._record.status = 200
        self._lifecycle.refresh_record()
        headers, is_early = self._headers(), not output.begun
        start = {"type": "http.response.start", "status": 200, "headers": raw_headers(_STREAM_HEADERS | headers)}
        await self._send(start)
        if is_early:
            await self._await_first_token(output, headers)

        while not output.ended:
            silence.reset()
            await self._write(output.take() or output.keep_alive(), more=True)
            await output.wait(self._link.write_now)
        await self._close()
        await self._write(output.take(), more=False)

    async def _await_first_token(self, output: OutputProcessor, sent_headers: dict[str, str]) -> None:
        """Until then it can still be routed, reduced or refused, so headers that have changed follow as comments."""
        while not (output.begun or output.ended):
            await self._write(output.keep_alive(), more=True)
            await output.wait()
        self._lifecycle.refresh_record()
        final = self._headers() | (retry_headers(output.refusal) if output.refusal else {})
        comments = [f": {name}: {value}\n\n" for name, value in final.items() if sent_headers.get(name) != value]
        await self._write("".join(comments).encode(), more=True)

    async def _write(self, data: bytes, *, more: bool) -> None:
        await self._send_in_time({"type": "http.response.body", "body": data, "more_body": more})

    async def _send_in_time(self, message: Message) -> None:
        try:
            if self._link.may_block:
                async with asyncio.timeout(self._gateway.limits.stall_timeout_s):
                    await self._send(message)
            else:
                await self._send(message)
        except TimeoutError:
            log.warning("request %s was ended: its caller stopped reading", self._record.id)
            raise
        except OSError:  # how some servers report a disconnect
            raise ClientDisconnect from None

    async def _respond(self, response: Response) -> None:
        self._record.status = response.status_code
        await self._close()
        await self._gateway.burst.catch_up()
        headers, is_one_write = self._headers(), not isinstance(response, PiecewiseResponse)
        if not (is_one_write and self._link.respond_now(self._send, response, headers)):
            response.raw_headers += raw_headers(headers)
            await response(self._scope, self._receive, self._send if is_one_write else self._send_in_time)

    def _headers(self) -> dict[str, str]:
        headers, lifecycle = decision_headers(self._record, self._gateway.clock()), self._lifecycle
        headers.update(lifecycle.quota_headers)
        if self._gateway.draining:
            headers["connection"] = "close"
        if lifecycle.escaped_fields:
            headers["x-kvgate-escaped"] = ",".join(lifecycle.escaped_fields)
        if lifecycle.ignored_fields:
            headers["x-kvgate-ignored"] = field_list(lifecycle.ignored_fields)
        return headers

    def _overflowed(self) -> None:
        log.warning("request %s was ended: its caller fell too far behind in reading", self._record.id)
        self._abandon()

    def _abandon(self) -> None:
        self._lifecycle.release()
        if self._cutoff.when() is None:
            self._cutoff.reschedule(0)

    def _close(self) -> Awaitable[None]:
        """Runs before the reply's last byte."""
        self._link.stop_watching()
        return self._lifecycle.close(self._gateway.quotas.settle)


class _SilenceTimer:
    """A timer that fires after each `every_s` with no `reset`, and with nothing written straight to the link."""

    def __init__(self, every_s: float, link: CallerLink, on_silence: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._every_s = every_s
        self._link = link
        self._on_silence = on_silence
        self._timer = self._loop.call_later(every_s, self._check)
        self.reset()

    def reset(self) -> None:
        self._due_s = self._loop.time() + self._every_s

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        self._due_s = max(self._due_s, self._link.written_s + self._every_s)
        if self._loop.time() + _TIMER_GRAIN_S >= self._due_s:
            self._on_silence()
            self.reset()
        self._timer = self._loop.call_at(self._due_s, self._check)
