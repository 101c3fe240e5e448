"""Evidence from a request log."""

import json
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from math import inf
from typing import Any, NamedTuple

from kvgate.gateway.telemetry.logs import FORMAT_VERSION
from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome, Stage
from kvgate.gateway.telemetry.sessions import EndedTurn, SessionEvent, SessionTotals, SessionTracker
from kvgate.gateway.telemetry.slo import WINDOW_S
from kvgate.lab import LabError
from kvgate.lab.diagnosis.evidence import NO_CLASS, Evidence, RequestStats
from kvgate.lab.traffic.rows import JsonRecord, RowError, read_lines
from kvgate.policies.attainment import p95_ms
from kvgate.policies.contract.diagnostics import quote

_LARGEST = 10**11  # as Unix seconds, the year 5138
_OUTCOMES, _STAGES = tuple(Outcome), tuple(Stage)  # not sets, since a JSON value may be unhashable


class _LogEntry(NamedTuple):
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


def read_log(file: str, last_minutes: float | None, progress: Callable[[float], None]) -> Evidence:
    """Raises LabError."""
    notes: list[str] = []
    rows: Iterable[_LogEntry] = _rows(file, notes, progress)
    return replace(_evidence(rows if last_minutes is None else _latest(rows, 60 * last_minutes)), notes=notes)


def _rows(file: str, notes: list[str], progress: Callable[[float], None]) -> Iterator[_LogEntry]:
    """Skips what is not a record, such as the server's own messages or an unfinished last line."""
    good = bad = 0
    first_fault = f"{file}:1: the file is empty"
    for number, text in read_lines(file, progress):
        if not text.strip():
            continue
        try:
            yield _row(text)
            good += 1
        except RowError as error:
            first_fault = first_fault if bad else f"{file}:{number}: {error}"
            bad += 1
    if not good:
        raise LabError(f"{first_fault}, and no line is a record from `kvgate serve --request-log`")
    if bad:
        notes.append(f"{bad:,} of {good + bad:,} lines were left out. The first is {first_fault}.")


def _row(text: str) -> _LogEntry:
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
        return field(key, "text", lambda value: isinstance(value, str))

    def number(key: str) -> Any:
        return field(key, "a number, 0 or more", lambda value: type(value) in (int, float) and 0 <= value < _LARGEST)

    outcome = Outcome(field("outcome", "an outcome", _OUTCOMES.__contains__))
    stage = field("missed_in", "a queue", _STAGES.__contains__)
    is_miss = outcome is not Outcome.WITHIN_BUDGET and outcome not in NOT_OFFERED
    if is_miss and stage is None:
        raise RowError(f"the outcome is {outcome}, and the line has no `missed_in`")
    return _LogEntry(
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
    )


def _is_turn(value: Any) -> bool:
    """Data frames write a column of whole numbers and nulls as 1.0."""
    return type(value) in (int, float) and value >= 1 and value % 1 == 0


def _latest(rows: Iterable[_LogEntry], seconds: float) -> list[_LogEntry]:
    """Lines are in the order of ending, so only roughly in that of arrival."""
    kept: deque[_LogEntry] = deque()
    since = -inf
    for row in rows:
        kept.append(row)
        since = max(since, row.arrived_at - seconds)
        while kept[0].arrived_at < since:
            kept.popleft()
    return [row for row in kept if row.arrived_at >= since]


def _evidence(rows: Iterable[_LogEntry]) -> Evidence:
    classes, tenants = defaultdict[str, RequestStats](RequestStats), defaultdict[str, RequestStats](RequestStats)
    latencies = defaultdict[str, tuple["array[float]", ...]](lambda: (array("d"), array("d")))
    backends = Counter[str]()
    sessions, events = SessionTracker(WINDOW_S), defaultdict[str, Counter[SessionEvent]](Counter)
    first, last = inf, -inf
    for row in rows:
        first, last = min(first, row.arrived_at), max(last, row.arrived_at)
        name = row.traffic_class or NO_CLASS
        _count(classes[name], row)
        if row.session and row.turn:
            turn = EndedTurn(name, row.session, row.turn, row.outcome, row.refusal, row.ttft_s)
            events[name].update(sessions.add(turn, row.arrived_at))
        if row.tenant:
            _count(tenants[row.tenant], row)
        if row.backend:
            backends[row.backend] += 1
        for samples, seconds in zip(latencies[name], (row.ttft_s, row.tpot_s), strict=True):
            if seconds is not None and row.outcome not in (Outcome.BATCH_LANE, Outcome.BATCH_JOB):
                samples.append(seconds)
    for name, stats in classes.items():
        stats.p95_ttft_ms, stats.p95_tpot_ms = map(p95_ms, latencies[name])
        stats.sessions = SessionTotals.of(events[name])
    window = " to ".join(f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S}" for at in (first, last)) + " UTC"
    return Evidence(window, dict(classes), dict(tenants), [name for name, _ in backends.most_common()])


def _count(stats: RequestStats, row: _LogEntry) -> None:
    stats.outcomes[row.outcome] += 1
    if row.missed_in:
        stats.missed_in[row.missed_in] += 1
    if row.outcome not in NOT_OFFERED:
        stats.prompt_tokens += int(row.prompt_tokens or 0)
        stats.generated_tokens += int(row.generated_tokens or 0)
