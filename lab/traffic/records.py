"""Traces with a JSON object on each line: what they share, and Mooncake's format."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

from kvgate.lab.traffic import cells
from kvgate.lab.traffic.arrival import Arrival, Prefix, TrafficError
from kvgate.lab.traffic.lines import Line, RowError
from kvgate.lab.traffic.notes import Notes
from kvgate.policies.contract.diagnostics import quote

_MOONCAKE_PART_TOKENS = 512
_MOONCAKE_BUCKET_S = 3.0
_MAX_PART_ID = 1 << 60


class Record:
    """One line. Every method raises RowError."""

    def __init__(self, text: str) -> None:
        try:
            self.fields: dict[str, Any] = json.loads(text, object_pairs_hook=_unique)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            raise RowError(f"not one whole JSON object: {cause}") from None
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


def read_mooncake(lines: Iterable[Line], file: str, notes: Notes) -> Iterator[Arrival]:
    """Its clock ticks about every three seconds, so the requests of one tick are spread until the next."""
    held: list[tuple[int, Arrival]] = []
    for at_s, rows in groupby(_mooncake_rows(lines, file, notes), key=lambda row: row[1].at_s):
        yield from _spread(held, at_s, notes)
        held = list(rows)
    yield from _spread(held, float("inf"), notes)


def _spread(rows: list[tuple[int, Arrival]], next_s: float, notes: Notes) -> Iterator[Arrival]:
    for index, (line, arrival) in enumerate(rows):
        width_s = min(next_s - arrival.at_s, _MOONCAKE_BUCKET_S) if next_s > arrival.at_s else _MOONCAKE_BUCKET_S
        if index:
            notes.add(line, f"requests with one timestamp are spread evenly over up to {_MOONCAKE_BUCKET_S:g} s")
        yield replace(arrival, at_s=arrival.at_s + width_s * index / len(rows))


def _mooncake_rows(lines: Iterable[Line], file: str, notes: Notes) -> Iterator[tuple[int, Arrival]]:
    for number, text in lines:
        if not text.strip():
            continue
        try:
            record = Record(text)
            if not (record.has("timestamp") or record.has("input_length")):
                raise RowError(
                    "this is neither a line of kvgate's request log nor one of a Mooncake trace, "
                    "which has timestamp, input_length and output_length"
                )
            at_s, prompt = record.number("timestamp") / 1000, record.tokens("input_length")
            if not (output := record.tokens("output_length", least=0)):
                notes.add(number, "a reply of no tokens is replayed as one token")
            yield number, Arrival(at_s, prompt, max(output, 1), prefix=_prefix(record, prompt))
        except RowError as error:
            raise TrafficError(f"{file}:{number}: {error}") from None


def _prefix(record: Record, prompt_tokens: int) -> Prefix | None:
    parts = record.fields.get("hash_ids")
    if parts is None or parts == []:
        return None
    if not (isinstance(parts, list) and all(type(part) is int and 0 <= part < _MAX_PART_ID for part in parts)):
        raise RowError("hash_ids must be a list of whole numbers, each from 0 and below 2^60")
    if (len(parts) - 1) * _MOONCAKE_PART_TOKENS > prompt_tokens:
        raise RowError(f"{len(parts)} hash_ids of {_MOONCAKE_PART_TOKENS} tokens each do not fit in {prompt_tokens}")
    return Prefix(tuple(parts), _MOONCAKE_PART_TOKENS)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise RowError(f"{quote(next(a for a, b in pairwise(keys) if a == b))} is set twice")
    return fields
