"""Errors in the gateway's terms: an operator's mistake, and the HTTP status and retry advice of a refusal."""

import math
from collections.abc import Mapping

from kvgate.policies.decisions import Reason, Ruling

MAX_CLIENT_WAIT_S = 60  # told to wait longer, some of OpenAI's clients come back at once

STATUS_OF_REASON: Mapping[Reason, int] = {
    Reason.INVALID_REQUEST: 400,
    Reason.UNKNOWN_CLASS: 400,
    Reason.PROMPT_EXCEEDS_CLASS_BUDGET: 400,
    Reason.OUTPUT_EXCEEDS_CLASS_BUDGET: 400,
    Reason.EXCEEDS_TENANT_LIMIT: 400,
    Reason.EXCEEDS_MODEL_CONTEXT: 400,
    Reason.EXCEEDS_KV_CAPACITY: 400,
    Reason.MISSING_TENANT: 401,
    Reason.INVALID_API_KEY: 401,
    Reason.HOST_NOT_ALLOWED: 403,
    Reason.ORIGIN_NOT_ALLOWED: 403,
    Reason.UNKNOWN_TENANT: 403,
    Reason.CLASS_NOT_ALLOWED: 403,
    Reason.MODEL_NOT_ALLOWED: 403,
    Reason.UNKNOWN_MODEL: 404,
    Reason.BODY_TOO_LARGE: 413,
    Reason.QUOTA_EXCEEDED: 429,
    Reason.KV_PRESSURE: 503,
    Reason.BUDGET_UNREACHABLE: 503,
    Reason.DEADLINE_UNREACHABLE: 503,
    Reason.QUEUE_FULL: 503,
    Reason.QUEUE_TIMEOUT: 503,
    Reason.SESSIONS_FULL: 503,
    Reason.BACKEND_UNAVAILABLE: 503,
    Reason.SHUTTING_DOWN: 503,
}


class StartError(RuntimeError):
    """The gateway cannot serve this contract here. The message says why, and holds no secret."""


class StateError(StartError):
    """The state folder, a file in it, or Redis cannot be used. The message says why and what to do."""


def retry_headers(refusal: Ruling) -> dict[str, str]:
    """Whether and when to try again, as OpenAI's and Anthropic's clients read it."""
    assert refusal.reason is not None
    if STATUS_OF_REASON[refusal.reason] not in (429, 503):
        return {}
    if (wait_s := refusal.retry_after_s) is None:
        return {"x-should-retry": "false"}
    wait_ms = max(math.ceil(wait_s * 1000), 1)  # clients take 0 for no advice
    headers = {"retry-after": str(math.ceil(wait_ms / 1000)), "retry-after-ms": str(wait_ms)}
    if wait_s > MAX_CLIENT_WAIT_S or refusal.retry_is_futile:
        headers["x-should-retry"] = "false"
    return headers
