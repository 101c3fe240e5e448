"""The record of one request, from which its metrics, span and log line are made. It holds no prompt and no key."""

from collections.abc import Mapping, Sequence
from math import nan
from typing import Literal

from msgspec import field

from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Decision, Ruling
from kvgate.policies.request import AdmissionParams, Caller, ClassifiedRequest
from kvgate.policies.spend import Charge

_NO_PARAMS = AdmissionParams()


class RequestRecord(DataStruct):
    """A request's record, filled in as it goes: a refusal leaves later fields empty. `_s` times are monotonic."""

    id: str  # ours and unique; the `id` in the reply's body
    request_id: str  # the caller's label, else ours; the reply's X-Request-Id
    operation: str  # of its API, such as `chat`
    arrived_s: float
    arrived_unix_ns: int
    trace_headers: Mapping[str, str] = field(default_factory=dict)  # traceparent, tracestate
    stream: bool = False
    tenant: str | None = None
    plan: str | None = None  # as its caller named it, which is what a replay needs
    key: str | None = None  # its name in the contract
    traffic_class: str | None = None  # only ever a class of the contract
    model: str | None = None  # the one really used, never the caller's string
    prompt_tokens: int | None = None  # as sent, before any reduction
    prompts: int = 1
    params: AdmissionParams = _NO_PARAMS  # less any name that is not the contract's
    session: bytes = b""  # its key, which is a digest; empty until it has a class, and for a line of a batch job
    turn: int | None = None  # in that session, from 1
    classified: ClassifiedRequest | None = None  # None if it was refused before it had a class and a backend
    admission: AdmissionRequest | None = None  # None if it never reached admission
    rulings: Sequence[Ruling] = ()  # the last is a refusal if it was refused or failed
    status: int | None = None  # None if the client left before the status line
    finish_reason: Literal["stop", "length", "cancelled", "deadline", "error"] | None = None  # None if refused
    ended_s: float = nan  # until it has ended
    charge: Charge | None = None  # None if it did not count as a request

    def attribute_to(self, caller: Caller) -> None:
        self.tenant, self.plan, self.key = caller.tenant, caller.plan, caller.key

    @property
    def refusal(self) -> Ruling | None:
        """The refusal or failure that ended the request, if one did."""
        return self.rulings[-1] if self.rulings and self.rulings[-1].decision is Decision.REFUSE else None

    @property
    def would(self) -> Sequence[Ruling]:
        """The rulings that enforcing would have made. Empty unless it was observed."""
        return self.admission.would if self.admission else ()

    @property
    def backend(self) -> str | None:
        """The backend that was given the request, if one was."""
        admission = self.admission
        return admission.candidate.backend if admission is not None and admission.started_s is not None else None

    @property
    def error_type(self) -> str | None:
        """OpenTelemetry's `error.type`: why the request did not finish."""
        if self.finish_reason in ("stop", "length"):
            return None
        refusal = self.refusal
        return refusal.reason.value if refusal and refusal.reason else self.finish_reason or "error"

    @property
    def in_batch_lane(self) -> bool:
        return self.admission is not None and self.admission.in_batch_lane
