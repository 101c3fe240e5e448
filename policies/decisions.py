"""The five decisions, their reasons, and the pieces from which a refusal's message is built."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from kvgate.policies.contract.model import Terms
from kvgate.policies.data_struct import DataStruct

# Neither a caller nor a large contract may bloat a message.
_MAX_QUOTED_CHARS = 80
_MAX_LISTED_NAMES = 10


class Decision(StrEnum):
    """The five things that admission can do with a request."""

    ACCEPT = "accept"
    DELAY = "delay"
    REDUCE = "reduce"
    ROUTE = "route"
    REFUSE = "refuse"


class Reason(StrEnum):
    """A reason code. It reads the same in replies, logs and metrics."""

    INVALID_REQUEST = "invalid_request"
    UNKNOWN_CLASS = "unknown_class"
    PROMPT_EXCEEDS_CLASS_BUDGET = "prompt_exceeds_class_budget"
    OUTPUT_EXCEEDS_CLASS_BUDGET = "output_exceeds_class_budget"
    EXCEEDS_TENANT_LIMIT = "exceeds_tenant_limit"
    EXCEEDS_MODEL_CONTEXT = "exceeds_model_context"
    EXCEEDS_KV_CAPACITY = "exceeds_kv_capacity"
    BODY_TOO_LARGE = "body_too_large"
    HOST_NOT_ALLOWED = "host_not_allowed"
    ORIGIN_NOT_ALLOWED = "origin_not_allowed"
    MISSING_TENANT = "missing_tenant"
    INVALID_API_KEY = "invalid_api_key"
    UNKNOWN_TENANT = "unknown_tenant"
    CLASS_NOT_ALLOWED = "class_not_allowed"
    MODEL_NOT_ALLOWED = "model_not_allowed"
    UNKNOWN_MODEL = "unknown_model"
    QUOTA_EXCEEDED = "quota_exceeded"
    KV_PRESSURE = "kv_pressure"
    BUDGET_UNREACHABLE = "budget_unreachable"
    DEADLINE_UNREACHABLE = "deadline_unreachable"
    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"
    SESSIONS_FULL = "sessions_full"
    BACKEND_UNAVAILABLE = "backend_unavailable"
    SHUTTING_DOWN = "shutting_down"
    BACKEND_BUSY = "backend_busy"  # explains a delay or a route, never a refusal


class Forecast(DataStruct, frozen=True):
    """The latency that a request can expect. Times count from its arrival."""

    queue_ms: float
    ttft_ms: float
    tpot_ms: float
    total_ms: float
    kv_peak_percent: float | None  # only a preview shows it, and it takes time to work out


@dataclass(frozen=True, slots=True)
class Reduction:
    """A cut to one of a request's sizes."""

    field: str  # max_tokens or prompt_tokens
    before: int
    after: int

    def __str__(self) -> str:
        return f"{self.field}={self.before}->{self.after}"


@dataclass(frozen=True, slots=True)
class PromptExcess:
    """The length of a prompt that was refused for it, and the most that would have been served."""

    prompt_tokens: int
    most: int


class Ruling(DataStruct, frozen=True):
    """One decision and its grounds. A request may collect several: reduce, then delay."""

    decision: Decision
    reason: Reason | None  # None for a plain accept
    rule: str | None  # the contract path behind it; None for a limit of kvgate or of the model
    message: str  # the rule, the numbers and what to do; never prompt text or a key
    forecast: Forecast | None = None
    reduction: Reduction | None = None
    retry_after_s: float | None = None  # None: a retry cannot succeed
    param: str | None = None  # the request field at fault
    retry_is_futile: bool = False  # a client should not retry by itself, whatever `retry_after_s` says
    excess: PromptExcess | None = None
    tokens_left: int | None = None  # of the daily quota that refused it


class RefusedError(Exception):
    """An exception that carries a refusal out of any depth of parsing or checking."""

    def __init__(
        self,
        reason: Reason,
        message: str,
        *,
        rule: str | None = None,
        param: str | None = None,
        retry_after_s: float | None = None,
        excess: PromptExcess | None = None,
    ) -> None:
        super().__init__(message)
        self.ruling = Ruling(
            Decision.REFUSE, reason, rule, message, retry_after_s=retry_after_s, param=param, excess=excess
        )


def decisions_of(rulings: Sequence[Ruling]) -> list[Decision]:
    """In order, each once. `accept` stands alone: it says that nothing else was decided."""
    taken = list({ruling.decision: None for ruling in rulings})
    return taken if len(taken) == 1 else [decision for decision in taken if decision is not Decision.ACCEPT]


def reasons_of(rulings: Sequence[Ruling]) -> list[Reason]:
    """In order, each once. A refusal's stands alone."""
    refused = bool(rulings) and rulings[-1].decision is Decision.REFUSE
    return list({ruling.reason: None for ruling in (rulings[-1:] if refused else rulings) if ruling.reason})


def most_notable(rulings: Sequence[Ruling]) -> Ruling | None:
    """The last that is not an accept, or else the last."""
    notable = [ruling for ruling in rulings if ruling.decision is not Decision.ACCEPT] or rulings
    return notable[-1] if notable else None


def quoted(text: str) -> str:
    """A caller's string, escaped."""
    return repr(text[:_MAX_QUOTED_CHARS]) + ("..." if len(text) > _MAX_QUOTED_CHARS else "")


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MAX_LISTED_NAMES]) or "none"
    return shown if len(names) <= _MAX_LISTED_NAMES else f"{shown} and {len(names) - _MAX_LISTED_NAMES} more"


def rule_of(terms: Terms, key: str) -> str:
    """The contract path that set `key` of these terms: the tenant's own, or its plan's."""
    return terms.rules.get(key, key)
