"""One generating request's way from its body to its record. It holds all that the request takes, and gives it back."""

import logging
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Literal

from kvgate.engine.tracebacks import trace_of
from kvgate.gateway.ending import finish_reason_of
from kvgate.gateway.generation.output import Output
from kvgate.gateway.generation.work import Work
from kvgate.gateway.http.facts import Headers, identify, recordable
from kvgate.gateway.http.intake import Body
from kvgate.gateway.http.replies import Whole, new_request_id, whole_error
from kvgate.gateway.openai.errors import error_reply, refusal_reply
from kvgate.gateway.openai.fields import invalid
from kvgate.gateway.openai.reply import new_reply_id
from kvgate.gateway.openai.request import Route, parse_request
from kvgate.gateway.quotas import QuotaExceededError, Reservation, tokens_to_reserve
from kvgate.gateway.service import Gateway
from kvgate.gateway.telemetry import Record
from kvgate.policies.decisions import RefusedError
from kvgate.policies.request import Ask, Caller, Order

log = logging.getLogger(__name__)

Reserve = Callable[[Caller, int], Awaitable[Reservation]]
Settle = Callable[[Reservation, int | None], Awaitable[None]]


class Passage:
    """Call `read`, then `admit`, and `close` on every exit."""

    _work: Work
    _order: Order

    def __init__(self, gateway: Gateway, route: Route, *, in_lane: bool = False) -> None:
        self.record = Record(new_reply_id(route), new_request_id(), route, gateway.clock(), time.time_ns())
        if in_lane:
            self.record.ask = Ask(batch=True)  # even if its body cannot be read
        self.quota_headers: Mapping[str, str] = {}
        self.escaped_fields: list[str] = []
        self._gateway = gateway
        self._in_lane = in_lane
        self._reservation: Reservation | None = None
        self._output: Output | None = None
        self._closed = False

    async def read(self, body: Body, headers: Headers, caller: Caller | None) -> None:
        """With no `caller`, the body names it. Raises RefusedError."""
        gateway, record, policy = self._gateway, self.record, self._gateway.policy
        request = await body.parse(lambda content: parse_request(record.operation, content, headers))
        if self._in_lane:
            request = replace(request, ask=replace(request.ask, batch=True))
        record.request_id, record.prompts = request.request_id or record.request_id, len(request.sources)
        record.stream, record.ask = request.stream, recordable(policy, request.ask)
        record.traffic_class = record.ask.traffic_class
        if self._in_lane and request.stream:
            raise invalid("stream", "must be false in a batch, whose replies are written to a file")
        caller = caller or identify(policy, headers, request.tenant_id)
        record.tenant = caller.tenant
        work = self._work = Work(request, caller, policy, gateway.fleet.readers)
        limits = gateway.dispatcher.limits()

        def apply_rules() -> Order:
            try:
                return work.order(limits)
            except RefusedError:
                record.prompt_tokens = work.count()  # another contract might take it, so a replay needs its size
                raise

        order = self._order = await body.run(apply_rules)
        record.traffic_class = order.traffic_class.name
        record.prompt_tokens = work.count(order.home.backend)
        await work.compile(gateway.grammars)

    async def admit(self, reserve: Reserve, on_overflow: Callable[[], None] = lambda: None) -> Output:
        """Raises RefusedError. Only a stream can overflow."""
        gateway, record, order = self._gateway, self.record, self._order
        self._reservation = await reserve(order.caller, tokens_to_reserve(order))
        self.quota_headers = self._reservation.headers
        gateway.check_open()  # a shutdown may have begun while it was being tokenized
        self._output = Output(gateway, record, self._work, on_overflow)
        record.ticket = gateway.dispatcher.submit(order, record.arrived_s, self._output)
        return self._output

    def refused(self, error: RefusedError) -> Whole:
        if isinstance(error, QuotaExceededError):
            self.quota_headers = error.headers
        self.record.rulings = [error.ruling]
        return whole_error(refusal_reply(error.ruling))

    def failed(self) -> Whole:
        """Call it while handling an exception that is a fault of our own."""
        self.record.finish_reason = "error"
        return apology(self.record.id)

    def note_ticket(self) -> None:
        """A waiting request can still be routed or reduced, so this is read late."""
        if (ticket := self.record.ticket) is not None:
            self.record.rulings = ticket.rulings
            self.record.model = ticket.form.adapter or self._gateway.model_of(ticket.form.backend)
            self.escaped_fields = self._work.escaped_fields(ticket.form.backend)

    def release(self) -> None:
        if self.record.ticket is not None:
            self._gateway.dispatcher.release(self.record.ticket)

    async def close(self, settle: Settle) -> None:
        """Gives everything back and leaves the one record. Safe to repeat."""
        if self._closed:
            return
        self._closed = True
        gateway, record = self._gateway, self.record
        self.release()
        if record.ticket is not None and self._output is not None:
            self._output.close(record.ticket)
            record.ticket.disown_parts()
        self.note_ticket()
        record.ended_s = gateway.clock()
        record.finish_reason = record.finish_reason or self._finish_reason()
        try:
            gateway.telemetry.record(record)
        finally:
            if self._reservation is not None:
                await settle(self._reservation, self._tokens_used())

    def _finish_reason(self) -> Literal["stop", "length", "cancelled", "deadline", "error"] | None:
        output, ticket = self._output, self.record.ticket
        if output is None or ticket is None:
            return None if self.record.rulings else "cancelled"
        if output.refusal is None:
            return output.finish or "cancelled"
        return finish_reason_of(ticket, output.refusal)

    def _tokens_used(self) -> int | None:
        output, ticket = self._output, self.record.ticket
        return None if output is None or ticket is None else output.tokens_used(ticket)


def apology(reference: str) -> Whole:
    """Logs the exception that is being handled, which is a fault of our own."""
    error = sys.exception()
    assert error is not None
    log.error("request %s failed\n%s", reference, trace_of(error))
    return whole_error(error_reply(500, f"kvgate failed on this request. Its log has the cause, under {reference}."))


def whole_of(output: Output) -> Whole:
    """The reply of an output that has ended without streaming."""
    return whole_error(refusal_reply(output.refusal)) if output.refusal else Whole(200, output.take())
