"""HTTP headers: reading a request's, and writing those that tell a caller what was decided."""

from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import quote

from starlette.types import Scope

from kvgate.gateway.decision_json import destination_of
from kvgate.gateway.fields import MAX_IGNORED_FIELDS, check_request_id
from kvgate.gateway.requests.body import Headers
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.policies.decisions import Reason, Reduction, RefusedError, Ruling, decisions_of, reasons_of

# A proxy that appends its own header to a caller's would otherwise leave the caller to choose which one counts.
_AT_MOST_ONCE = {
    *("authorization", "x-api-key", "api-key"),
    *("x-tenant-id", "x-tenant-plan", "x-traffic-class", "x-priority", "x-deadline-ms"),
}
_MAX_LISTED_CHARS = 96


def read_headers(scope: Scope) -> Headers:
    """Raises RefusedError. Values are read as UTF-8, so that a name means the same here as in a body."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode(errors="surrogateescape")
        if headers.setdefault(name, value) != value and name in _AT_MOST_ONCE:
            message = f"The `{name.title()}` header has two different values. Send it once."
            raise RefusedError(Reason.INVALID_REQUEST, message, param=name.title())
    return headers


def peek_header(scope: Scope, wanted: bytes) -> str:
    """One value in lower case, for a check that comes before the route. Empty if it is absent."""
    for name, value in scope["headers"]:
        if name == wanted:
            return str(value.strip().lower(), "latin-1")
    return ""


def request_label(headers: Headers) -> str | None:
    """Raises RefusedError."""
    label = headers.get("x-request-id", "").strip()
    return check_request_id(label) if label else None


def raw_headers(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def field_list(names: Sequence[str]) -> str:
    """Names of the caller's choosing, each once, percent-encoded. `...` stands for what does not fit."""
    listed = [quote(name, safe="[]") for name in list(dict.fromkeys(names))[: MAX_IGNORED_FIELDS + 1]]
    shown = [name[:_MAX_LISTED_CHARS] + "..." * (len(name) > _MAX_LISTED_CHARS) for name in listed]
    return ",".join(shown[:MAX_IGNORED_FIELDS] + ["..."] * (len(shown) > MAX_IGNORED_FIELDS))


def decision_headers(record: RequestRecord, now_s: float) -> dict[str, str]:
    rulings, admission = record.rulings, record.admission
    headers = {"x-request-id": record.request_id}
    if rulings:
        headers["x-kvgate-decision"] = ",".join(decisions_of(rulings))
    if would := record.would:
        headers["x-kvgate-would"] = ",".join(decisions_of(would))
    if reasons := reasons_of(rulings):
        headers["x-kvgate-reason"] = ",".join(reasons)
    if record.traffic_class:
        headers["x-kvgate-class"] = record.traffic_class
    if reductions := _reductions(rulings):
        headers["x-kvgate-reduced"] = ",".join(map(str, reductions))
    if admission is not None:
        left_queue_s = now_s if admission.started_s is None else admission.started_s
        headers["x-kvgate-backend"] = destination_of(admission)
        headers["x-kvgate-queue-ms"] = str(round((left_queue_s - admission.arrived_s) * 1000))
    return headers


def _reductions(rulings: Sequence[Ruling]) -> list[Reduction]:
    """One for each field, from what was asked to what is left."""
    merged: dict[str, Reduction] = {}
    for ruling in rulings:
        if cut := ruling.reduction:
            merged[cut.field] = replace(merged.get(cut.field, cut), after=cut.after)
    return list(merged.values())
