"""The life of one generating request, whether it came over HTTP or is a line of a batch job."""

import logging
import os
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal

from msgspec.structs import replace
from starlette.responses import Response

from kvgate.engine.tracebacks import trace_of
from kvgate.gateway.backends.base import PreparedRequest
from kvgate.gateway.charge import finish_reason_of, itemized
from kvgate.gateway.generation import Chat, GenerateRequest
from kvgate.gateway.prompts.parts import media_in, source_of
from kvgate.gateway.quotas.store import QuotaCall, QuotaExceededError, Reservation, ask_quotas
from kvgate.gateway.requests.api_format import ApiFormat
from kvgate.gateway.requests.body import RequestBody
from kvgate.gateway.requests.output import OutputProcessor
from kvgate.gateway.requests.piecewise import PiecewiseResponse
from kvgate.gateway.requests.preprocess import prepare
from kvgate.gateway.service import Gateway
from kvgate.gateway.sessions.recogniser import RecognisedTurn
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import RefusedError
from kvgate.policies.request import AdmissionParams, Caller
from kvgate.policies.spend import Charge

log = logging.getLogger(__name__)

Settle = Callable[[Reservation, Charge | None], Awaitable[None]]


class Bill(DataStruct, frozen=True):
    """An ended request that is yet to be logged and charged. One step does both, so the log and the store agree."""

    gateway: Gateway
    record: RequestRecord
    reservation: Reservation | None

    async def close(self, settle: Settle, *, refunds: bool = False) -> None:
        charge = None if refunds else self.record.charge
        self.record.charge = charge = charge and replace(charge, day=self.gateway.quotas.today())
        try:
            self.gateway.telemetry.record(self.record)
        finally:
            if self.reservation is not None:
                await settle(self.reservation, charge)


class RequestLifecycle:
    """The owner of all that a request holds: its quota reservation, its place in admission and its record.

    Call `prepare`, then `admit`, and `close` or `end` on every exit.
    """

    _prepared: PreparedRequest

    def __init__(self, gateway: Gateway, api: ApiFormat, *, is_batch_line: bool = False) -> None:
        self.record = new_record(gateway, api.id_prefix, api.operation)
        gateway.burst.note_arrival(self.record.arrived_s)
        if is_batch_line:
            self.record.params = AdmissionParams(batch=True)  # even if its body cannot be read
        self.quota_headers: Mapping[str, str] = {}
        self.escaped_fields: list[str] = []  # those that hold control-token text, and reach the backend changed
        self.ignored_fields: list[str] = []  # those that do not reach it
        self._gateway = gateway
        self._api = api
        self._turn: RecognisedTurn | None = None
        self._reservation: Reservation | None = None
        self._output: OutputProcessor | None = None
        self._media_bytes = 0
        self._closed = False

    async def prepare(self, body: RequestBody, job_owner: Caller | None = None) -> None:
        """Raises RefusedError and ClientDisconnect."""
        self._prepared = await prepare(self._gateway, body, self._api.parse, self.record, job_owner)
        self._turn = self._prepared.turn

    async def admit(
        self, reserve: QuotaCall[Reservation], on_overflow: Callable[[], None] = lambda: None
    ) -> OutputProcessor:
        """Reserves its quotas and submits it. Raises RefusedError. Only a stream can overflow."""
        gateway, record, prepared = self._gateway, self.record, self._prepared
        await gateway.burst.catch_up()
        if media_bytes := _media_bytes(prepared.request):
            gateway.held_media.take(prepared.classified.caller.tenant, media_bytes)
            self._media_bytes = media_bytes
        granted, prepared.classified = await ask_quotas(reserve, prepared.classified, prepared.policy.contract.backends)
        self._reservation = granted or gateway.quotas.waive(prepared.classified.caller)
        if not prepared.classified.is_observed:  # some clients slow down as these headers near zero
            self.quota_headers = self._reservation.headers
        gateway.check_open()  # a shutdown may have begun while it was being tokenized
        self._output = OutputProcessor(gateway, prepared, self._api.encoder(prepared.request, record.id), on_overflow)
        record.admission = gateway.dispatcher.submit(prepared.classified, record.arrived_s, self._output)
        if record.admission.turn.overlaps:  # it may share no more than a name with the session, so it cannot break it
            record.turn = 1
        return self._output

    def response(self, output: OutputProcessor) -> Response:
        """The reply of a request that has ended without streaming."""
        if output.refusal:
            return self._api.refusal(output.refusal)
        whole, output.whole = output.whole, b""
        return Response(whole, media_type="application/json") if isinstance(whole, bytes) else PiecewiseResponse(whole)

    def refused(self, error: RefusedError) -> Response:
        """The reply of a request that never reached admission."""
        if isinstance(error, QuotaExceededError):
            self.quota_headers = error.headers
        self.record.rulings = [error.ruling]
        return self._api.refusal(error.ruling)

    def failed(self) -> Response:
        """Call it while handling an exception that is a fault of our own."""
        self.record.finish_reason = "error"
        return self._api.error(500, log_fault(self.record.id))

    def refresh_record(self) -> None:
        """A waiting request can still be routed or reduced, so what admission decided is read late."""
        if (admission := self.record.admission) is not None:
            self.record.rulings = admission.rulings
            self.record.model = self._gateway.model_of(admission.candidate)
            backend, request = admission.candidate.backend, self._prepared.request
            self.escaped_fields = self._prepared.prompts[0].escaped_fields(backend)
            left_out = self._gateway.fleet.backends[backend].ignored(request)
            self.ignored_fields = [*request.ignored, *left_out, *self._prepared.ignored]

    def release(self) -> None:
        """Gives back its place in the queue, or its KV blocks."""
        if self.record.admission is not None:
            self._gateway.dispatcher.release(self.record.admission)

    async def close(self, settle: Settle) -> None:
        """Gives everything back, leaves the one record, and settles the charge. Safe to repeat."""
        if self._closed:
            return
        self._closed = True
        try:
            for choice in self._output.uncounted if self._output else ():
                self.release()
                await choice.count_prompt()
        finally:
            await self._close(settle)

    async def _close(self, settle: Settle) -> None:
        bill = self.end()
        try:
            if self._turn:
                replies = self._output.replies if self._output else ()
                self._gateway.sessions.finish(self._turn, self._prepared.request, replies, self.record.ended_s)
            await self._gateway.burst.catch_up()
        finally:
            await bill.close(settle)

    def end(self) -> Bill:
        """The first half of `close`, for a line of a batch job, which is in no session. It leaves the lease open."""
        self._closed = True
        gateway, record, output, admission = self._gateway, self.record, self._output, self.record.admission
        self.release()
        if self._media_bytes:
            gateway.held_media.release(self._prepared.classified.caller.tenant, self._media_bytes)
        finish_reason: Literal["stop", "length", "cancelled", "deadline", "error"] | None
        finish_reason = None if record.rulings else "cancelled"
        if admission is not None and output is not None:
            output.close()
            admission.gather()
            admission.detach_children()
            if admission.candidate.prompt.is_estimate:
                record.prompt_tokens = admission.usage.billed_prompt_tokens or record.prompt_tokens
            refusal = output.refusal
            finish_reason = finish_reason_of(admission, refusal) if refusal else output.finish or "cancelled"
            cached = output.usage().cached_tokens if output.begun else None
            record.charge = itemized(admission, refusal, self._prepared.policy.contract.backends, cached)
        self.refresh_record()
        record.ended_s, record.finish_reason = gateway.clock(), record.finish_reason or finish_reason
        return Bill(gateway, record, self._reservation)


def _media_bytes(request: GenerateRequest) -> int:
    """Each choice is sent to its upstream with a copy of them."""
    total = 0
    for prompt in request.prompts:
        for part in media_in(prompt.messages) if isinstance(prompt, Chat) else ():
            total += len(source_of(part))
    return request.params.n * total


def new_record(gateway: Gateway, id_prefix: str = "", operation: str = "") -> RequestRecord:
    drawn = os.urandom(24).hex()  # one system call for both ids
    return RequestRecord(id_prefix + drawn[:24], f"req_{drawn[24:]}", operation, gateway.clock(), time.time_ns())


def new_request_id() -> str:
    return f"req_{os.urandom(12).hex()}"


def log_fault(reference: str) -> str:
    """Logs the exception that is being handled, which is a fault of our own. Returns what to tell the caller."""
    error = sys.exception()
    assert error is not None
    log.error("request %s failed\n%s", reference, trace_of(error))
    return f"kvgate failed on this request. Its log has the cause, under {reference}."
