"""One line of a request log, checked."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from kvgate.gateway.telemetry.logs import FORMAT_VERSION
from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome, Stage
from kvgate.lab.traffic.rows import JsonRecord, RowError
from kvgate.policies.contract.diagnostics import quote

_LARGEST = 10**11  # as Unix seconds, the year 5138
_OUTCOMES, _STAGES = tuple(Outcome), tuple(Stage)  # not sets, since a JSON value may be unhashable


class LogEntry(NamedTuple):
    """The fields that a diagnosis reads. Most may be left out of a log."""

    arrived_at: float
    traffic_class: str | None
    tenant: str | None
    backend: str | None
    outcome: Outcome
    missed_in: Stage | None
    ttft_s: float | None
    tpot_s: float | None
    prompt_tokens: float | None
    generated_tokens: float | None
    session: str | None
    turn: int | None
    refusal: str | None
    id: str | None
    request_id: str | None
    decisions: str | None
    reasons: str | None
    queue_s: float | None
    cached_tokens: float | None
    kv_blocks: float | None
    would: str | None
    would_reason: str | None
    forecast_ttft_s: float | None
    sequences: float

    @property
    def prefill_tokens(self) -> float:
        return max((self.prompt_tokens or 0) - (self.cached_tokens or 0), 0)


def read_entry(text: str) -> LogEntry:
    """Raises RowError."""
    fields = JsonRecord(text).fields
    if missing := [key for key in ("version", "arrived_at", "outcome") if fields.get(key) is None]:
        raise RowError(f"the line has no `{missing[0]}`")
    if fields["version"] != FORMAT_VERSION:
        raise RowError(
            f"this release reads logs of version {FORMAT_VERSION}, not {quote(json.dumps(fields['version']))}"
        )

    def field(key: str, what: str, is_valid: Callable[[Any], bool]) -> Any:
        if (value := fields.get(key)) is not None and not is_valid(value):
            raise RowError(f"`{key}` must be {what}, not {quote(json.dumps(value))}")
        return value

    def name(key: str) -> Any:
        return value if type(value := fields.get(key)) is str else field(key, "text", lambda _: False)

    def number(key: str) -> Any:
        return field(key, "a number, 0 or more", lambda value: type(value) in (int, float) and 0 <= value < _LARGEST)

    outcome = Outcome(field("outcome", "an outcome", _OUTCOMES.__contains__))
    stage = field("missed_in", "a queue", _STAGES.__contains__)
    is_miss = outcome is not Outcome.WITHIN_BUDGET and outcome not in NOT_OFFERED
    if is_miss and stage is None:
        raise RowError(f"the outcome is {outcome}, and the line has no `missed_in`")
    return LogEntry(
        number("arrived_at"),
        name("class"),
        name("tenant"),
        name("backend"),
        outcome,
        Stage(stage) if is_miss else None,
        number("time_to_first_token"),
        number("time_per_output_token"),
        number("prompt_tokens"),
        number("generated_tokens"),
        name("session"),
        field("turn", "a whole number, 1 or more", _is_turn),
        name("rejection_reason"),
        name("id"),
        name("request_id"),
        name("decision"),
        name("reason"),
        number("queue_time"),
        number("cached_tokens"),
        number("kv_blocks_allocated"),
        name("would_decide"),
        name("would_reason"),
        number("forecast_ttft"),
        max((number("n") or 1) * (number("prompts") or 1), 1),
    )


def _is_turn(value: Any) -> bool:
    """Data frames write a column of whole numbers and nulls as 1.0."""
    return type(value) in (int, float) and value >= 1 and value % 1 == 0
