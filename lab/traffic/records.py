"""A line of a trace or a log that has a JSON object on each."""

import json
from itertools import pairwise
from typing import Any

from kvgate.lab.traffic import cells
from kvgate.lab.traffic.lines import RowError
from kvgate.policies.contract.diagnostics import quote


class NotJsonError(RowError):
    """Such as the stump that a full disk leaves."""


class Record:
    """One line. Every method raises RowError."""

    def __init__(self, text: str) -> None:
        try:
            self.fields: dict[str, Any] = json.loads(text, object_pairs_hook=_unique)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            raise NotJsonError(f"not one whole JSON object: {cause}") from None
        except (ValueError, RecursionError):
            raise RowError("the JSON is nested too deeply, or holds too long a number") from None
        if not isinstance(self.fields, dict):
            raise RowError("each line must be a JSON object")

    def has(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def text(self, key: str) -> str:
        """Empty for null."""
        value = self.fields.get(key)
        if isinstance(value, dict | list):
            raise RowError(f"{key} must be a single value")
        return "" if value is None else str(value)

    def number(self, key: str) -> float:
        return cells.number(self._required(key), key)

    def tokens(self, key: str, least: int = 1) -> int:
        return cells.tokens(self._required(key), key, least)

    def _required(self, key: str) -> str:
        if not self.has(key):
            raise RowError(f"{key} is missing")
        # Many decimals, so that 1.234 is not read as a spreadsheet's 1,234.
        value = self.fields[key]
        return f"{value:.9f}" if isinstance(value, float) else self.text(key)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise RowError(f"{quote(next(a for a, b in pairwise(keys) if a == b))} is set twice")
    return fields
