"""Mooncake's traces, and Qwen-Bailian's, which have the same keys in other units."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from kvgate.lab.traffic.arrival import Arrival, Prefix, TrafficError
from kvgate.lab.traffic.lines import Line, RowError
from kvgate.lab.traffic.notes import EMPTY_PROMPT, EMPTY_REPLY, Notes
from kvgate.lab.traffic.records import Record

_MOONCAKE_TICK_S = 3.0
_MAX_PART_ID = 1 << 60


@dataclass(frozen=True, slots=True)
class _Units:
    times_per_second: int
    block_tokens: int
    has_chat_id: bool  # nothing else tells the two apart


_MOONCAKE, _BAILIAN = _Units(1000, 512, has_chat_id=False), _Units(1, 16, has_chat_id=True)


def read_bailian(lines: Iterable[Line], file: str, notes: Notes) -> Iterator[Arrival]:
    return (arrival for _, arrival in _rows(lines, file, notes, _BAILIAN))


def read_mooncake(lines: Iterable[Line], file: str, notes: Notes) -> Iterator[Arrival]:
    """Its clock ticks about every three seconds, so the requests of one tick are spread until the next."""
    held: list[tuple[int, Arrival]] = []
    for at_s, rows in groupby(_rows(lines, file, notes, _MOONCAKE), key=lambda row: row[1].at_s):
        yield from _spread(held, at_s, notes)
        held = list(rows)
    yield from _spread(held, float("inf"), notes)


def _spread(rows: list[tuple[int, Arrival]], next_s: float, notes: Notes) -> Iterator[Arrival]:
    for index, (line, arrival) in enumerate(rows):
        width_s = min(next_s - arrival.at_s, _MOONCAKE_TICK_S) if next_s > arrival.at_s else _MOONCAKE_TICK_S
        if index:
            notes.add(line, f"requests with one timestamp are spread evenly over up to {_MOONCAKE_TICK_S:g} s")
        yield replace(arrival, at_s=arrival.at_s + width_s * index / len(rows))


def _rows(lines: Iterable[Line], file: str, notes: Notes, units: _Units) -> Iterator[tuple[int, Arrival]]:
    for number, text in lines:
        if not text.strip():
            continue
        try:
            record = Record(text)
            _check_format(record, units)
            at_s = record.number("timestamp") / units.times_per_second
            if not (prompt := record.tokens("input_length", least=0)):
                notes.add(number, EMPTY_PROMPT)
                continue
            if not (output := record.tokens("output_length", least=0)):
                notes.add(number, EMPTY_REPLY)
            yield number, Arrival(at_s, prompt, max(output, 1), prefix=_prefix(record, prompt, units.block_tokens))
        except RowError as error:
            raise TrafficError(f"{file}:{number}: {error}") from None


def _check_format(record: Record, units: _Units) -> None:
    if not (record.has("timestamp") or record.has("input_length")):
        raise RowError(
            "this is neither a line of kvgate's request log nor one of a Mooncake trace, "
            "which has timestamp, input_length and output_length"
        )
    if ("chat_id" in record.fields) != units.has_chat_id:
        raise RowError("either every line has chat_id and a time in seconds, or none has and times are in milliseconds")


def _prefix(record: Record, prompt_tokens: int, block_tokens: int) -> Prefix | None:
    parts = record.fields.get("hash_ids")
    if parts is None or parts == []:
        return None
    if not (isinstance(parts, list) and all(type(part) is int and 0 <= part < _MAX_PART_ID for part in parts)):
        raise RowError("hash_ids must be a list of whole numbers, each from 0 and below 2^60")
    if (len(parts) - 1) * block_tokens > prompt_tokens:
        raise RowError(f"{len(parts)} hash_ids of {block_tokens} tokens each do not fit in {prompt_tokens}")
    return Prefix(tuple(parts), block_tokens)
