"""The values in a trace's rows. A spelling with one meaning is read, and the rest raise RowError."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from kvgate.lab.traffic.lines import RowError
from kvgate.policies.contract.diagnostics import quote
from kvgate.policies.contract.model import Priority

MAX_TOKENS = 10_000_000
MAX_SEQUENCES = 1024  # of one request
MAX_NAME_CHARS = 256
MAX_TIME = 1e19  # nanoseconds since 1970 fit

_NUMBER = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f\u2019_])\d{3}(?:\1\d{3})*(?:(?!\1)[.,](\d+))?", re.ASCII)
_DATE_TIME = re.compile(
    r"(\d{1,4})([-/.])(\d{1,2})\2(\d{1,4}),?[ T]+"
    r"(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([ap]m)?(?:\s*(?:utc|gmt|z))?",
    re.IGNORECASE,
)
_ISO = re.compile(r"\d{4}-?\d\d-?\d\d[ T]\d\d:?\d\d:?\d\d")
_WRITE_ISO = "write times as 2023-11-16 18:15:46.680, or as seconds"
_SPREADSHEET_DAYS = (40_000, 55_000)  # the years 2009 to 2050
_UNIX_TIMES_FROM_S = 1e9
_EPOCH_UNITS = ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3))


def number(text: str, name: str, most: float = MAX_TIME, *, whole: bool = False) -> float:
    """Not negative. With `whole`, a mark before three digits groups thousands."""
    if grouped := _GROUPED.fullmatch(text):
        mark, decimals = grouped.groups()
        if mark in ",." and text.count(mark) == 1 and decimals is None:
            if not whole and mark == ".":
                return float(text)
            if not whole or text.endswith(".000"):
                raise RowError(f"{name} is {quote(text)}, where the mark could group thousands or start decimals")
        text = text.replace(mark, "")
    if not _NUMBER.fullmatch(text):
        raise RowError(f"{name} must be a number, 0 or more, not {quote(text)}" if text else f"{name} is empty")
    if (value := float(text.replace(",", "."))) > most:
        raise RowError(f"{name} is {quote(text)}, and the limit is {most:,.0f}")
    return value


def tokens(text: str, name: str, least: int = 1) -> int:
    value = number(text, name, MAX_TOKENS, whole=True)
    if value % 1 or value < least:
        raise RowError(f"{name} must be a whole number, {least} or more, not {quote(text)}")
    return int(value)


def counts(prompts: str, n: str) -> tuple[int, int]:
    """A request's prompts and its replies to each. An empty one is 1."""
    counted = tokens(prompts or "1", "prompts"), tokens(n or "1", "n")
    if (sequences := counted[0] * counted[1]) > MAX_SEQUENCES:
        raise RowError(f"n and prompts come to {sequences:,} replies, and the limit is {MAX_SEQUENCES:,}")
    return counted


def flag(text: str, name: str) -> bool:
    if (word := text.lower()) not in ("", "0", "false", "no", "1", "true", "yes"):
        raise RowError(f"{name} must be true or false, not {quote(text)}")
    return word in ("1", "true", "yes")


def label(text: str, name: str) -> str | None:
    if len(text) > MAX_NAME_CHARS:
        raise RowError(f"{name} has {len(text)} characters, and the limit is {MAX_NAME_CHARS}")
    return text or None


def priority(text: str, name: str) -> Priority | None:
    if text and text.upper() not in Priority.__members__:
        raise RowError(f"{name} must be high, normal or low, not {quote(text)}")
    return Priority[text.upper()] if text else None


class Times:
    """One column's times, as seconds from any origin. They must all be written in the same way."""

    def __init__(self, name: str, unit_s: float | None, decimal_comma: bool) -> None:
        """`unit_s` is that of plain numbers, if the column's name states it."""
        self._name, self._unit_s, self._decimal_comma = name, unit_s, decimal_comma
        self.assumes_seconds = False
        self._kind: str | None = None
        self._dates: set[tuple[str, str, str]] = set()
        self._ambiguous_date: str | None = None

    def read(self, text: str) -> float:
        if re.fullmatch(r"\d\d?:\d\d([.,]\d+)?", text):
            raise RowError(f"{self._name} is {quote(text)}: a spreadsheet has cut off part of the time; {_WRITE_ISO}")
        kind, seconds = self._dated(text) if ":" in text or _ISO.match(text) else ("a number", self._counted(text))
        self._kind = self._kind or kind
        if kind != self._kind:
            raise RowError(f"{self._name} is {kind}, {quote(text)}, and in the first row it is {self._kind}")
        return seconds

    def _counted(self, text: str) -> float:
        if text and not re.fullmatch(r"[\d\s.,'_+e]+(e-\d+)?", text, re.IGNORECASE):
            raise RowError(f"{self._name} is {quote(text)}, which is not a time; {_WRITE_ISO}")
        value = number(text.replace(",", ".") if self._decimal_comma and "." not in text else text, self._name)
        if self._unit_s is None:
            if _SPREADSHEET_DAYS[0] <= value < _SPREADSHEET_DAYS[1]:
                cause = f"{self._name} is {quote(text)}, which could be seconds or a spreadsheet's count of days"
                raise RowError(f"{cause}; format it as a date and time, or name the column at_s")
            self._unit_s = next((unit_s for least, unit_s in _EPOCH_UNITS if value >= least), 1.0)
            self.assumes_seconds = value < _UNIX_TIMES_FROM_S
        return value * self._unit_s

    def _dated(self, text: str) -> tuple[str, float]:
        with suppress(ValueError, OverflowError):
            if _ISO.match(text):
                with suppress(ValueError):
                    moment = datetime.fromisoformat(text)
                    kind = "a time with a zone" if moment.tzinfo else "a date and time"
                    return kind, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
            if found := _DATE_TIME.fullmatch(text):
                first, mark, second, third, hour, minute, seconds, half = found.groups()
                if seconds is None:
                    raise RowError(f"{self._name} is {quote(text)}, which has no seconds; {_WRITE_ISO}")
                hours = int(hour) if half is None else int(hour) % 12 + 12 * (half.lower() == "pm")
                moment = datetime(*self._date(first, mark, second, third), hours, int(minute), tzinfo=UTC)
                if (rest_s := float(seconds.replace(",", "."))) < 61:
                    return "a date and time", moment.timestamp() + rest_s
        raise RowError(f"{self._name} is {quote(text)}, which is not a date and time; {_WRITE_ISO}")

    def _date(self, first: str, mark: str, second: str, third: str) -> tuple[int, int, int]:
        if len(first) == 4:
            return int(first), int(second), int(third)
        year, day_first = int(third) + 2000 * (len(third) <= 2), mark == "." or int(first) > 12
        if not day_first and int(second) <= 12 and int(first) != int(second):
            self._ambiguous_date = mark.join((first, second, third))
        self._dates.add((first, second, third))
        # Within one day the order makes no difference.
        if self._ambiguous_date and len(self._dates) > 1:
            raise RowError(f"the date {self._ambiguous_date} could have its day or its month first; {_WRITE_ISO}")
        return (year, int(second), int(first)) if day_first else (year, int(first), int(second))
