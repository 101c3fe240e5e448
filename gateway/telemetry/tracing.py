"""OpenTelemetry traces. A request's spans are built from its record after it ends, so no token pays for them."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvgate.gateway.errors import StartError
from kvgate.gateway.telemetry.outcome import Outcome
from kvgate.gateway.telemetry.record import RequestRecord

_CHILD_SPANS = ("admission", "prefill", "decode")
_INT64_MAX = 2**63 - 1
_MAX_STATE_MEMBERS = 32
_STATE_KEY = r"[a-z][a-z0-9_*/-]{0,255}|[a-z0-9][a-z0-9_*/-]{0,240}@[a-z][a-z0-9_*/-]{0,13}"
_STATE_MEMBER = re.compile(rf"(?:{_STATE_KEY})=[ -<>-~]{{1,256}}")
_CONVENTIONAL_NAMES = {
    "id": "gen_ai.response.id",
    "operation": "gen_ai.operation.name",
    "model": "gen_ai.response.model",
    "stream": "gen_ai.request.stream",
    "max_tokens": "gen_ai.request.max_tokens",
    "n": "gen_ai.request.choice.count",
    "session": "gen_ai.conversation.id",
    "status": "http.response.status_code",
}


class RequestTracer:
    """A tracer that exports one server span for each request, with a child for admission, prefill and decode."""

    def __init__(self, resource: Resource) -> None:
        """Raises StartError."""
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except ValueError as error:
            raise StartError(f"An OTEL_BSP_* or OTEL_*_LIMIT variable cannot be used: {error}") from error
        self._tracer = self._provider.get_tracer("kvgate")
        self._propagator = TraceContextTextMapPropagator()

    def emit(
        self, record: RequestRecord, outcome: Outcome, fields: Mapping[str, Any], emitted: tuple[str, ...]
    ) -> str | None:
        """`fields` are those of the request's log line. Returns the trace's id if the span was sampled."""

        def unix_ns(moment_s: float) -> int:
            return record.arrived_unix_ns + round((moment_s - record.arrived_s) * 1e9)

        name = f"{record.operation} {record.model}" if record.model else record.operation
        headers = record.trace_headers
        caller = self._propagator.extract(_well_formed(headers), Context()) if headers else Context()
        span = self._tracer.start_span(name, caller, SpanKind.SERVER, start_time=record.arrived_unix_ns)
        if not span.is_recording():
            return None
        span.set_attributes(_attributes(record, fields, emitted))
        is_our_fault = outcome in (Outcome.REFUSED, Outcome.FAILED) or record.finish_reason in ("deadline", "error")
        if is_our_fault and (error := record.error_type) is not None:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR)
        parent = set_span_in_context(span, Context())
        admission = record.admission
        starts = [record.arrived_s, *([admission.started_s, admission.usage.first_token_s] if admission else [])]
        reached = [start_s for start_s in starts if start_s is not None]
        for name, (start_s, end_s) in zip(_CHILD_SPANS, pairwise([*reached, record.ended_s]), strict=False):
            self._tracer.start_span(name, parent, start_time=unix_ns(start_s)).end(unix_ns(end_s))
        span.end(unix_ns(record.ended_s))
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()


def _well_formed(headers: Mapping[str, str]) -> Mapping[str, str]:
    """W3C says to drop a malformed `tracestate`. The SDK would also copy it to the log, for every request."""
    members = [member for part in headers.get("tracestate", "").split(",") if (member := part.strip(" \t"))]
    if len(members) <= _MAX_STATE_MEMBERS and all(map(_STATE_MEMBER.fullmatch, members)):
        return headers
    return {name: value for name, value in headers.items() if name != "tracestate"}


def _attributes(record: RequestRecord, fields: Mapping[str, Any], emitted: tuple[str, ...]) -> dict[str, Any]:
    attributes = {
        name if name in emitted else _CONVENTIONAL_NAMES.get(name, f"kvgate.{name}"): value
        for name, value in fields.items()
    }
    attributes["kvgate.cost"] = (attributes.pop("kvgate.charge") or {}).get("cost")  # an attribute cannot be a mapping
    attributes["gen_ai.provider.name"] = "kvgate"
    attributes["gen_ai.request.model"] = record.model
    if (admission := record.admission) is not None and admission.started_s is not None:
        if "prompt_tokens" in emitted:
            is_estimate = admission.candidate.prompt.is_estimate
            attributes["gen_ai.usage.input_tokens"] = (is_estimate and record.prompt_tokens) or admission.prompt_tokens
            attributes["gen_ai.usage.cache_read.input_tokens"] = admission.usage.cached_tokens
        if "generated_tokens" in emitted:
            attributes["gen_ai.usage.output_tokens"] = admission.usage.generated_tokens
    if "finish_reason" in emitted and record.finish_reason is not None:
        attributes["gen_ai.response.finish_reasons"] = [record.finish_reason]
    # A caller's number can be too large for OTLP, where it would spoil the batch for every other span.
    return {
        name: str(value) if isinstance(value, int) and abs(value) > _INT64_MAX else value
        for name, value in attributes.items()
        if value is not None
    }
