"""What a reader assumed or left out, said once however many rows it concerns."""

from collections import Counter

EMPTY_PROMPT = "a request with no prompt tokens is left out"
EMPTY_REPLY = "a reply of no tokens is replayed as one token"


class Notes:
    def __init__(self, file: str) -> None:
        self._file = file
        self._rows: Counter[str] = Counter()
        self._first_lines: dict[str, int] = {}

    def add(self, line: int, what: str) -> None:
        self._rows[what] += 1
        self._first_lines.setdefault(what, line)

    def said(self) -> list[str]:
        return [
            f"{self._file}:{self._first_lines[what]}: {what}" + (f" ({rows:,} rows in all)" if rows > 1 else "")
            for what, rows in self._rows.items()
        ]
