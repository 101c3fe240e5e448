"""Diagnostics: the codes of a contract's problems, and how they are printed."""

import difflib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "note"]

_QUOTED_CHARS = 80
_SHOWN_CHARS = 160
_LISTED_NAMES = 16
_COMPARED_NAMES = 256  # a fuzzy match is slow


class Code(StrEnum):
    """The stable name of each kind of problem."""

    severity: Severity
    summary: str

    def __new__(cls, value: str, severity: Severity, summary: str) -> "Code":
        member = str.__new__(cls, value)
        member._value_, member.severity, member.summary = value, severity, summary
        return member

    ENCODING = "encoding", "error", "The file holds bytes or characters that are not text."
    SYNTAX = "syntax", "error", "The file is not one YAML document."
    LIMIT_EXCEEDED = "limit-exceeded", "error", "The file is too large, too deeply nested or has too many errors."
    DUPLICATE_KEY = "duplicate-key", "error", "A mapping sets the same key twice."
    DUPLICATE_ITEM = "duplicate-item", "error", "A list holds the same item twice."
    UNKNOWN_KEY = "unknown-key", "error", "A key is misspelled or in the wrong place."
    MISSING_KEY = "missing-key", "error", "A required key is absent."
    WRONG_TYPE = "wrong-type", "error", "A value is empty or of the wrong kind."
    INVALID_VALUE = "invalid-value", "error", "A value or name is not one that its key takes."
    AMBIGUOUS_VALUE = "ambiguous-value", "error", "A number can be read in two ways."
    OUT_OF_RANGE = "out-of-range", "error", "A number, list or mapping is too small or too large."
    UNSUPPORTED = "unsupported", "error", "This release does not support the key, value or version."
    UNKNOWN_NAME = "unknown-name", "error", "A name refers to no backend, adapter, class or plan."
    NAME_CLASH = "name-clash", "error", "One name stands for two things that a request's `model` can select."
    RESERVED_NAME = "reserved-name", "error", "A backend is named `batch`."
    CONTRADICTION = "contradiction", "error", "Two settings cannot both hold."
    GUARDED_FIELD = "guarded-field", "error", "`forward_fields` names a field that would get round the contract."
    LITERAL_KEY = "literal-key", "error", "An API key is written in the file."
    SHARED_KEY = "shared-key", "error", "Two tenants have the same API key."
    UNUSED_SETTING = "unused-setting", "warning", "Another setting leaves this one without effect."
    QUOTA_TOO_SMALL = "quota-too-small", "warning", "A request within its class's limits can never fit a token quota."
    HOST_TIER_TOO_SMALL = "host-tier-too-small", "warning", "A long prompt may reach the shared tier only in part."
    SHARED_LABEL = "shared-label", "warning", "A tenant is named `other`, the metric label of unlabelled tenants."
    PLAIN_HTTP = "plain-http", "warning", "The keys that verify tokens are fetched over a network without TLS."
    NO_ROUTE = "no-route", "note", "`delay_or_route` has no `route_to`, so it only delays."
    TTFT_UNREACHABLE = "ttft-unreachable", "error", "By the profile, a class's longest prompt is late even alone."
    TPOT_UNREACHABLE = "tpot-unreachable", "error", "By the profile, a reply is too slow even alone."
    TOO_LARGE = "too-large", "error", "By the profile, a class's largest request overflows the window or the pool."
    OVER_CAPACITY = "over-capacity", "error", "By the profile, the `expected` traffic is more than the replicas can do."
    LITTLE_HEADROOM = "little-headroom", "warning", "By the profile, the `expected` traffic leaves no room for bursts."
    CAPACITY = "capacity", "note", "The profile that a backend was checked against, and its utilization."


class Finding(NamedTuple):
    """A problem that a review found in a valid contract, with the path of the key to blame."""

    code: Code
    path: tuple[str, ...]
    message: str
    help: str


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """One problem. Lines and columns count from 1, in characters; `end_column` is just past the fault."""

    code: Code
    file: str
    line: int
    column: int
    end_column: int
    message: str
    help: str
    source_line: str  # with anything that may be a secret masked

    @property
    def severity(self) -> Severity:
        return self.code.severity

    def __str__(self) -> str:
        start = 0 if self.end_column <= _SHOWN_CHARS else max(0, self.column - _SHOWN_CHARS // 2)
        shown = self.source_line[start : start + _SHOWN_CHARS]
        indent = self.column - 1 - start
        carets = "^" * max(1, min(self.end_column - self.column, len(shown) - indent))
        margin = " " * len(str(self.line))
        lines = [f"{self.file}:{self.line}:{self.column}: {self.severity}[{self.code}]: {self.message}"]
        if shown.strip():
            lines += [f"  {self.line} | {shown}", f"  {margin} | {' ' * indent}{carets}"]
        lines.append(f"  help: {self.help}")
        return "\n".join(printable(line) for line in lines)


class ContractError(Exception):
    """A contract with at least one error. `diagnostics` also holds its warnings and notes."""

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__(diagnostics)
        self.diagnostics = tuple(diagnostics)

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.diagnostics), count_by_severity(self.diagnostics)])


def count_by_severity(diagnostics: Sequence[Diagnostic]) -> str:
    counts = Counter(diagnostic.severity for diagnostic in diagnostics)
    order: tuple[Severity, ...] = ("error", "warning", "note")
    return ", ".join(f"{counts[kind]} {kind}{'s' * (counts[kind] > 1)}" for kind in order if counts[kind])


def printable(text: str) -> str:
    """Keeps a file from driving the terminal, one character for one so that columns hold."""
    return text if text.isprintable() else "".join(char if char.isprintable() else "\ufffd" for char in text)


def quote(text: object) -> str:
    """A value as messages show it, with invisible characters spelled out."""
    whole = str(text)
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in whole[:_QUOTED_CHARS])
    return f"`{shown}{'...' * (len(whole) > _QUOTED_CHARS)}`"


def nearest(name: str, known: Collection[str]) -> str | None:
    by_folded = {candidate.lower(): candidate for candidate in islice(known, _COMPARED_NAMES)}
    close = difflib.get_close_matches(name[:_QUOTED_CHARS].lower(), by_folded, n=1, cutoff=0.65)
    return by_folded[close[0]] if close else None


def suggest(name: str, known: Collection[str]) -> str:
    if close := nearest(name, known):
        return f"did you mean {quote(close)}?"
    return f"choose from {', '.join(islice(known, _LISTED_NAMES))}{', ...' * (len(known) > _LISTED_NAMES)}"
