"""The time that a report covers."""

import calendar
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from math import inf

from kvgate.lab import LabError
from kvgate.policies.contract.diagnostics import quote


@dataclass(frozen=True, slots=True)
class Period:
    """Days are those that requests were charged in, and both count. A time is that of arrival, and the end is open."""

    first_day: str = date.min.isoformat()
    last_day: str = date.max.isoformat()
    from_s: float = -inf
    to_s: float = inf

    @classmethod
    def between(cls, since: str | None, until: str | None) -> "Period":
        """Raises LabError."""
        first = date.min if since is None else _read(since, "--since", is_end=False)
        last = date.max if until is None else _read(until, "--until", is_end=True)
        has_times = isinstance(first, datetime) and isinstance(last, datetime)
        if first > last if has_times else first.toordinal() > last.toordinal():
            raise LabError(f"--since {since} is after --until {until}")
        return cls(
            (date.min if isinstance(first, datetime) else first).isoformat(),
            (date.max if isinstance(last, datetime) else last).isoformat(),
            first.timestamp() if isinstance(first, datetime) else -inf,
            last.timestamp() if isinstance(last, datetime) else inf,
        )


def _read(text: str, flag: str, *, is_end: bool) -> date:
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"\d{4}-\d\d", text):
            first = date.fromisoformat(f"{text}-01")
            return first.replace(day=calendar.monthrange(first.year, first.month)[1]) if is_end else first
        if len(text) <= len("2027-01-31"):
            return date.fromisoformat(text)
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise LabError(
        f"{flag} takes a month, a day or a time, as in 2027-01, 2027-01-31 or 2027-01-31T09:00, not {quote(text)}"
    )
