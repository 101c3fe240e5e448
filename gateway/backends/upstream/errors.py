"""The errors of a call to an upstream, read from its status, its body or an event in its stream."""

import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto

from kvgate.gateway.errors import STATUS_OF_REASON
from kvgate.policies.contract.diagnostics import printable
from kvgate.policies.decisions import Reason

MAX_PAUSE_S = 60.0
_DEFAULT_PAUSE_S = 0.5
_MAX_DETAIL_CHARS = 500
_NO_CREDIT = "insufficient_quota"  # OpenAI's code, which comes with a 429
_OVERFLOW = re.compile(r"context.(length|size|window)|maximum model length|too large to process", re.IGNORECASE)
# llama.cpp answers 500 to media that it cannot read, and some builds to a history that their template refuses.
_LLAMA_REFUSAL = re.compile(
    r"(image|audio|video) input is not supported|Failed to (download|load) image|error: cannot make GET request"
    r"|Invalid url (format|value)|url must be base64|.*Jinja Exception: ",
    re.DOTALL,
)
_STATUS_OF_REFUSAL = {str(why): code for why, code in STATUS_OF_REASON.items() if why is not Reason.BACKEND_UNAVAILABLE}


class FailureKind(Enum):
    """Whose fault a failure is, which decides whether the request is retried and the replica blamed."""

    UNREACHABLE = auto()  # nothing was sent
    BROKEN = auto()  # by the replica or by the request: its words do not say which
    BUSY = auto()
    REQUEST = auto()  # the request's own, so it would fail anywhere
    UNFIT = auto()  # it can serve nobody until an operator acts
    GATEWAY = auto()  # our own


class UpstreamError(Exception):
    """A failed call. Any caller may read `cause`. `detail` is in the server's words, and may quote the request."""

    def __init__(
        self,
        fault: FailureKind,
        cause: str,
        detail: str = "",
        status: int | None = None,
        pause_s: float = 0.0,
        timeout_s: float = 0.0,
    ) -> None:
        super().__init__(cause)
        self.fault = fault
        self.cause = cause
        self.detail = detail
        self.status = status
        self.pause_s = pause_s
        self.timeout_s = timeout_s  # if it is one that ran out

    @property
    def in_full(self) -> str:
        return f"{self.cause}: {self.detail}" if self.detail else self.cause

    @property
    def is_overflow(self) -> bool:
        """Whether the request is too long for the model's window."""
        return self.fault is FailureKind.REQUEST and bool(_OVERFLOW.search(self.detail))

    def hide(self, secret: str) -> None:
        """Also makes the detail one short line that is safe to log and to send on."""
        detail = self.detail.replace(secret, "***") if secret else self.detail
        self.detail = printable(" ".join(detail[:_MAX_DETAIL_CHARS].split()))


def error_of_reply(status: int, body: bytes, headers: Mapping[str, str]) -> UpstreamError:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        parsed = body.decode(errors="replace")
    return _error(status, f"it answered {status}", parsed, headers)


def error_of_event(event: Mapping[str, object]) -> UpstreamError:
    """A server may refuse inside a stream whose status was 200.

    SGLang gives the real status as the code. Another kvgate, which does so after a long wait, gives its reason.
    """
    fields = _fields(event)
    code = fields.get("code")
    status = code if isinstance(code, int) else _STATUS_OF_REFUSAL.get(str(fields.get("reason")), 500)
    return _error(status, "it sent an error event", event, {})


def _error(status: int, cause: str, body: object, headers: Mapping[str, str]) -> UpstreamError:
    fields = _fields(body)
    detail = str(fields.get("message") or fields.get("detail") or "")
    if status == 402 or _NO_CREDIT in (fields.get("code"), fields.get("type")):
        return UpstreamError(FailureKind.UNFIT, f"its account has no credit left ({_NO_CREDIT})", detail, status)
    if status in (400, 413, 422) or (status == 500 and _LLAMA_REFUSAL.match(detail)):
        return UpstreamError(FailureKind.REQUEST, cause, detail, status)
    # A 503 that is not to be retried is no call for a pause. Another kvgate gives it to a request that is at fault.
    if status == 429 or (status == 503 and headers.get("x-should-retry") != "false"):
        return UpstreamError(FailureKind.BUSY, f"it is busy ({status})", detail, status, _pause_s(headers))
    return UpstreamError(FailureKind.BROKEN, cause, detail, status)


def _fields(body: object) -> Mapping[str, object]:
    error = body.get("error") or body if isinstance(body, dict) else body
    return error if isinstance(error, dict) else {"message": error}


def _pause_s(headers: Mapping[str, str]) -> float:
    asked = headers.get("retry-after", "")
    readings: tuple[Callable[[], float], ...] = (
        lambda: float(headers.get("retry-after-ms", "")) / 1000,
        lambda: float(asked),
        lambda: parsedate_to_datetime(asked).timestamp() - time.time(),
    )
    for read in readings:
        with suppress(ValueError, OverflowError):
            if (seconds := read()) > 0:
                return min(seconds, MAX_PAUSE_S)
    return _DEFAULT_PAUSE_S
