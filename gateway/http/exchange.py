"""One generating request, from its first byte to its last. It holds all that the request takes, and gives it back."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Literal

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kvgate.gateway.ending import finish_reason_of
from kvgate.gateway.http.facts import identify, identify_before_body, read_headers, recordable, request_label
from kvgate.gateway.http.intake import Intake
from kvgate.gateway.http.output import Output
from kvgate.gateway.http.replies import Whole, decision_headers, new_request_id, response_start, whole_error
from kvgate.gateway.openai.errors import error_reply, refusal_reply
from kvgate.gateway.openai.reply import new_reply_id
from kvgate.gateway.openai.request import Generation, Route, parse_request
from kvgate.gateway.prompt import RequestPrompt
from kvgate.gateway.quotas import QuotaExceededError, Reservation, tokens_to_reserve
from kvgate.gateway.service import Gateway
from kvgate.gateway.telemetry import Record
from kvgate.policies.decisions import RefusedError
from kvgate.policies.request import Order

log = logging.getLogger(__name__)

_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_TRACE_HEADERS = ("traceparent", "tracestate")


class Exchange:
    def __init__(self, gateway: Gateway, intake: Intake, route: Route, receive: Receive, send: Send) -> None:
        self._gateway = gateway
        self._intake = intake
        self._receive = receive
        self._send = send
        self._record = Record(new_reply_id(route), new_request_id(), route, gateway.clock(), time.time_ns())
        self._quota_headers: Mapping[str, str] = {}
        self._reservation: Reservation | None = None
        self._output: Output | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._cutoff = asyncio.timeout(None)  # set to now, it interrupts whatever the request is waiting for
        self._closed = False

    async def run(self, scope: Scope) -> None:
        with self._gateway.request():
            try:
                async with self._cutoff:
                    if whole := await self._answer(scope):
                        await self._send_whole(whole)
            except (ClientDisconnect, TimeoutError):
                self._record.finish_reason = "cancelled"  # the caller has left, or has stopped reading
            except Exception:
                log.exception("request %s failed", self._record.id)
                self._record.finish_reason = "error"
                if self._record.status is None:
                    message = f"kvgate failed on this request. Its log has the cause, under {self._record.id}."
                    await self._send_whole(whole_error(error_reply(500, message)))
            finally:
                await self._close()

    async def _answer(self, scope: Scope) -> Whole | None:
        """Streams the reply, or returns one to be sent whole."""
        try:
            request, prompt, order = await self._read(scope)
            output = await self._admit(request, prompt, order)
        except RefusedError as error:
            if isinstance(error, QuotaExceededError):
                self._quota_headers = error.headers
            self._record.rulings = [error.ruling]
            return whole_error(refusal_reply(error.ruling))
        await output.wait()
        if request.stream and output.tokens:
            await self._stream(output)
            return None
        return whole_error(refusal_reply(output.refusal)) if output.refusal else Whole(200, output.take())

    async def _read(self, scope: Scope) -> tuple[Generation, RequestPrompt, Order]:
        gateway, record, policy = self._gateway, self._record, self._gateway.policy
        headers = read_headers(scope)
        record.trace_headers = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        record.request_id = request_label(headers) or record.request_id
        if caller := identify_before_body(policy, headers):
            record.tenant = caller.tenant
        gateway.check_open()
        with self._intake.body() as body:
            await body.receive(headers, self._receive)
            self._watcher = asyncio.create_task(self._watch_for_disconnect())
            request = await body.parse(lambda content: parse_request(record.operation, content, headers))
            record.request_id = request.request_id or record.request_id
            record.stream, record.ask = request.stream, recordable(policy, request.ask)
            record.traffic_class = record.ask.traffic_class
            caller = caller or identify(policy, headers, request.tenant_id)
            record.tenant = caller.tenant
            prompt = RequestPrompt(request.source, gateway.fleet.readers, caller.tenant, request.cache_salt)
            limits = gateway.dispatcher.limits()

            def apply_rules() -> Order:
                try:
                    return policy.rules.order(caller, request.ask, prompt, limits)
                except RefusedError:
                    record.prompt_tokens = prompt.count()  # another contract might take it, so a replay needs its size
                    raise

            order = await body.run(apply_rules)
        record.traffic_class = order.traffic_class.name
        record.prompt_tokens = len(prompt.encode(order.home.backend).tokens)
        return request, prompt, order

    async def _admit(self, request: Generation, prompt: RequestPrompt, order: Order) -> Output:
        gateway, record = self._gateway, self._record
        self._reservation = await gateway.quotas.reserve(order.caller, tokens_to_reserve(order))
        self._quota_headers = self._reservation.headers
        gateway.check_open()  # a shutdown may have begun while it was being tokenized
        self._output = Output(gateway, record, request, prompt, self._overflowed)
        record.ticket = gateway.dispatcher.submit(order, record.arrived_s, self._output)
        return self._output

    async def _stream(self, output: Output) -> None:
        self._record.status = 200
        self._note_ticket()
        await self._send(response_start(200, _STREAM_HEADERS | self._headers()))
        while not output.ended:
            await self._write(output.take(), more=True)
            await output.wait()
        await self._close()
        await self._write(output.take(), more=False)

    async def _write(self, data: bytes, *, more: bool) -> None:
        try:
            async with asyncio.timeout(self._gateway.limits.stall_timeout_s):
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except TimeoutError:
            log.warning("request %s was ended: its caller stopped reading", self._record.id)
            raise
        except OSError:  # how some servers report a disconnect
            raise ClientDisconnect from None

    async def _send_whole(self, whole: Whole) -> None:
        self._record.status = whole.status
        await self._close()
        await whole.send(self._send, self._headers())

    def _note_ticket(self) -> None:
        """A waiting request can still be routed or reduced, so this is read late."""
        if (ticket := self._record.ticket) is not None:
            self._record.rulings, self._record.model = ticket.rulings, self._gateway.model_of(ticket.form.backend)

    def _headers(self) -> dict[str, str]:
        closing = {"connection": "close"} if self._gateway.draining else {}
        return {**decision_headers(self._record, self._gateway.clock()), **self._quota_headers, **closing}

    async def _watch_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._abandon()

    def _overflowed(self) -> None:
        log.warning("request %s was ended: its caller fell too far behind in reading", self._record.id)
        self._abandon()

    def _abandon(self) -> None:
        if self._record.ticket is not None:
            self._gateway.dispatcher.release(self._record.ticket)
        if self._cutoff.when() is None:
            self._cutoff.reschedule(0)

    async def _close(self) -> None:
        """Gives everything back and leaves the one record. Runs before the reply's last byte, and is safe to repeat."""
        if self._closed:
            return
        self._closed = True
        gateway, record = self._gateway, self._record
        if self._watcher is not None:
            self._watcher.cancel()
        if record.ticket is not None:
            gateway.dispatcher.release(record.ticket)
            if self._output is not None:
                self._output.close(record.ticket)
        self._note_ticket()
        record.ended_s = gateway.clock()
        record.finish_reason = record.finish_reason or self._finish_reason()
        try:
            gateway.telemetry.record(record)
        finally:
            if self._reservation is not None:
                await gateway.quotas.settle(self._reservation, self._tokens_used())

    def _finish_reason(self) -> Literal["stop", "length", "cancelled", "deadline", "error"] | None:
        output, ticket = self._output, self._record.ticket
        if output is None or ticket is None:
            return None if self._record.rulings else "cancelled"
        if output.refusal is None:
            return output.finish or "cancelled"
        return finish_reason_of(ticket, output.refusal)

    def _tokens_used(self) -> int | None:
        output, ticket = self._output, self._record.ticket
        return None if output is None or ticket is None else output.tokens_used(ticket)
