"""Structured logs: the fields of a request's line, the writer of JSON lines, and the live page's recent decisions.

None of them holds prompt text or a key.
"""

import json
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kvgate.gateway.errors import StartError
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.gateway.telemetry.summary import RequestSummary
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Decision, Reason, Ruling, decisions_of, most_notable, reasons_of
from kvgate.policies.spend import Charge, date_of, money

FORMAT_VERSION = 1
MAX_WAITING_LINES = 10_000
_GATHER_S = 0.02  # each write takes the GIL from the event loop several times, so lines go out together
_STDOUT = 1
_encode = msgspec.json.Encoder().encode

# The message of any other reason may quote the caller's body, or an upstream's answer to it.
_SAFE_TO_QUOTE = {
    Reason.BACKEND_BUSY,
    Reason.BUDGET_UNREACHABLE,
    Reason.DEADLINE_UNREACHABLE,
    Reason.KV_PRESSURE,
    Reason.QUEUE_FULL,
    Reason.QUEUE_TIMEOUT,
    Reason.QUOTA_EXCEEDED,
    Reason.SESSIONS_FULL,
}

_log = logging.getLogger(__name__)


def request_fields(record: RequestRecord, summary: RequestSummary, emitted: tuple[str, ...]) -> dict[str, Any]:
    """What a request's log line and its span both say. None stands for a value that it never came to have."""
    admission, params, refusal = record.admission, record.params, record.refusal
    optional = {
        "time_to_first_token": _rounded(summary.ttft_s),
        "time_per_output_token": _rounded(summary.tpot_s),
        "queue_time": _rounded(summary.queue_s),
        "prompt_tokens": record.prompt_tokens,
        "generated_tokens": admission.usage.generated_tokens if admission else 0,
        "kv_blocks_allocated": admission.usage.peak_blocks if admission else 0,
        "finish_reason": record.finish_reason,
        "rejection_reason": refusal.reason.value if refusal and refusal.reason else None,
    }
    decisions, reasons = [], []
    for ruling in record.rulings:
        decisions.append(ruling.decision)
        if ruling.reason and ruling.decision is not Decision.REFUSE:
            reasons.append(ruling.reason)
    fields: dict[str, Any] = {
        "id": record.id,
        "request_id": record.request_id,
        "tenant": record.tenant,
        "plan": record.plan,
        "key": record.key,
        "class": record.traffic_class,
        "decision": ",".join(decisions) or None,
        "reason": ",".join(reasons) or None,
        "backend": summary.backend,
        "model": record.model,
        "outcome": str(summary.outcome),
        "missed_in": summary.missed_in.value if summary.missed_in else None,
        "status": record.status,
        "operation": record.operation,
        "stream": record.stream,
        "asked_class": params.traffic_class,
        "asked_model": params.model,
        "max_tokens": params.max_tokens,
        "priority": None if params.priority is None else params.priority.name.lower(),
        "deadline_ms": params.deadline_ms,
        "session": record.session.hex() or None,
        "turn": record.turn,
    }
    if params.n > 1:
        fields["n"] = params.n
    if record.prompts > 1:
        fields["prompts"] = record.prompts
    if params.structured:
        fields["structured"] = True
    if params.batch:
        fields["batch"] = True
    if params.max_tokens_is_ceiling:
        fields["max_tokens_is_ceiling"] = True
    for name in emitted:
        fields[name] = optional[name]
    fields["charge"] = record.charge and _charge_fields(record.charge)
    if summary.forecast_ttft_s is not None:
        fields["forecast_ttft"] = _rounded(summary.forecast_ttft_s)
    if would := record.would:
        fields |= {"would_decide": ",".join(decisions_of(would)), "would_reason": ",".join(reasons_of(would)) or None}
    return fields


def _charge_fields(charge: Charge) -> dict[str, Any]:
    return {
        "day": date_of(charge.day),
        "prompt": charge.prompt,
        "cached": charge.cached,
        "generated": charge.generated,
        "cost": None if charge.cost is None else money(charge.cost),
    }


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(1e6 * seconds) / 1e6  # rounding to digits goes through a string


class RecentDecision(DataStruct, frozen=True):
    """What the live page needs of a request. Its record would hold its prompt too."""

    arrived_unix_ns: int
    fields: Mapping[str, Any]  # of its log line
    prompt_tokens: int | None
    rulings: Sequence[Ruling]
    would: Sequence[Ruling]
    summary: RequestSummary

    def row(self) -> dict[str, Any]:
        """With the decision that mattered most to it."""
        return {
            "arrived_at": self.arrived_unix_ns / 1e9,
            **{name: self.fields[name] for name in ("request_id", "tenant", "class", "backend")},
            "prompt_tokens": self.prompt_tokens,
            **_grounds(self.rulings),
            "would": _grounds(self.would) if self.would else None,
            "outcome": self.fields["outcome"],
            "queue_ms": _ms(self.summary.queue_s),
            "ttft_ms": _ms(self.summary.ttft_s),
            "tpot_ms": _ms(self.summary.tpot_s),
        }


def _grounds(rulings: Sequence[Ruling]) -> dict[str, str | None]:
    last = most_notable(rulings)
    return {
        "decision": last.decision if last else None,
        "reason": last.reason if last else None,
        "rule": last.rule if last else None,
        "message": last.message if last and last.reason in _SAFE_TO_QUOTE else None,
    }


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 1)


class JsonLog:
    """A log of JSON lines, written by a thread of its own so that a slow disk never holds up the event loop."""

    def __init__(self, path: Path | None, title: str) -> None:
        """A `path` of None is standard output. Raises StartError."""
        self._path = path
        self._name = f"{title} on {'standard output' if path is None else path}"
        try:
            self._fd = _STDOUT if path is None else _open(path)
        except OSError as error:
            raise StartError(
                f"Cannot append to the {title} {path}: {error.strerror}. Choose a file that this user can write."
            ) from error
        self.lost_lines = 0
        self._losing = False
        self._mid_line = path is not None and _ends_mid_line(path)
        self._waiting: list[bytes] = []
        self._writing = 0
        self._closed = False
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._writer = threading.Thread(target=self._write_until_closed, name="kvgate-log", daemon=True)
        self._writer.start()

    def append(self, *parts: Mapping[str, Any]) -> None:
        """One line, with the fields of each part."""
        fields: dict[str, Any] = {"version": FORMAT_VERSION}
        for part in parts:
            fields.update(part)
        line = _line_of(fields)
        with self._lock:
            if self._closed:
                self._lose(1, "it is closed")
            elif len(self._waiting) >= MAX_WAITING_LINES:
                self._lose(1, f"{MAX_WAITING_LINES} lines are already waiting to be written")
            else:
                self._waiting.append(line)
                if len(self._waiting) == 1:
                    self._changed.notify()

    def close(self, wait_s: float) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._writer.join(wait_s)
        if lost := self.lost_lines + len(self._waiting) + self._writing:
            _log.warning("The %s lost %d lines in all.", self._name, lost)

    def _write_until_closed(self) -> None:
        while True:
            with self._changed:
                self._writing = 0
                self._changed.wait_for(lambda: self._waiting or self._closed)
                self._changed.wait_for(lambda: self._closed, _GATHER_S)
                lines, self._waiting = self._waiting, []
                self._writing = len(lines)
            if not lines:
                break
            self._write(lines)
        if self._path is not None:
            os.close(self._fd)

    def _write(self, lines: list[bytes]) -> None:
        lost_before = self.lost_lines
        rest = b"".join(lines)
        try:
            self._follow_rotation()
            if self._mid_line:  # after a crash or a full disk; the stump must not spoil the next line too
                os.write(self._fd, b"\n")
                self._mid_line = False
            while rest:
                written = os.write(self._fd, rest)
                self._mid_line = not rest[:written].endswith(b"\n")
                rest = rest[written:]
        except OSError as error:
            with self._changed:
                self._lose(rest.count(b"\n"), error.strerror or str(error))
        with self._changed:
            if self._losing and self.lost_lines == lost_before:
                self._losing = False
                _log.warning("The %s has caught up; %d lines lost so far.", self._name, lost_before)

    def _follow_rotation(self) -> None:
        if self._path is None or (self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._fd))):
            return
        rotated, self._fd = self._fd, _open(self._path)
        self._mid_line = False
        os.close(rotated)

    def _lose(self, lines: int, cause: str) -> None:
        self.lost_lines += lines
        if not self._losing:
            self._losing = True
            _log.warning("The %s is losing lines: %s.", self._name, cause)


def _line_of(fields: Mapping[str, Any]) -> bytes:
    """In ASCII, so that no caller's string can break a line. msgspec is far faster, but has no such option."""
    try:
        if (line := _encode(fields)).isascii():
            return line + b"\n"
    except UnicodeEncodeError:  # a header's stray bytes
        pass
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _open(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


def _ends_mid_line(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK) or path.stat().st_size == 0:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
