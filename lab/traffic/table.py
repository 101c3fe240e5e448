"""A CSV with a row for each request, as Azure publishes it or as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

from kvgate.lab.traffic import cells
from kvgate.lab.traffic.arrival import DEFAULT_TENANT, Arrival, TrafficError
from kvgate.lab.traffic.lines import Line, RowError
from kvgate.lab.traffic.notes import Notes
from kvgate.policies.contract.diagnostics import quote

# By field: the names of its column, which are compared without case, spaces or punctuation.
COLUMNS = {
    "time": ("timestamp", "time", "arrived_at", "arrival_time", "at_s", "time_s", "seconds", "at_ms", "time_ms",
             "timestamp_s", "timestamp_ms"),
    "prompt": ("prompt_tokens", "ContextTokens", "input_tokens", "input_length", "request_tokens"),
    "output": ("output_tokens", "GeneratedTokens", "completion_tokens", "output_length", "response_tokens"),
    "max_tokens": ("max_tokens",),
    "class": ("class", "traffic_class", "task_type"),
    "tenant": ("tenant", "tenant_id"),
    "priority": ("priority",),
    "model": ("model",),
    "deadline": ("deadline_ms",),
    "n": ("n_choices",),
    "structured": ("structured_output",),
}  # fmt: skip
_REQUIRED = ("time", "prompt", "output")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20


def read_table(lines: Iterator[Line], file: str, notes: Notes) -> Iterator[Arrival]:
    head = list(islice(lines, _MAX_TITLE_LINES + 1))
    header, delimiter = _find_header(head, file)
    for line in head[: header.number - 1]:
        if line.text.strip(f"{_DELIMITERS} \n") and not line.text.lower().startswith("sep="):
            notes.add(line.number, "text above the header is taken for a title")
    texts = (line.text for line in chain(head[header.number - 1 :], lines))
    reader, number = csv.reader(texts, delimiter=delimiter, skipinitialspace=True), header.number
    try:
        table = _Table(_cleaned(next(reader)), delimiter, header.number, notes)
        number += 1
        for row in map(_cleaned, reader):
            if any(row) and row != table.names:  # files joined end to end repeat the header
                yield table.arrival(row, number)
            number = header.number + reader.line_num
    except (RowError, csv.Error) as error:
        raise TrafficError(f"{file}:{number}: {error}") from None


class _Table:
    def __init__(self, names: list[str], delimiter: str, line: int, notes: Notes) -> None:
        self.names, self._notes = names, notes
        self._places: dict[str, int] = {}
        for place, name in enumerate(names):
            if (field := _FIELDS.get(_folded(name))) is None:
                continue
            if field in self._places:
                raise RowError(f"the columns {quote(names[self._places[field]])} and {quote(name)} mean the same")
            self._places[field] = place
        if unused := [quote(name) for name in names if name and _folded(name) not in _FIELDS]:
            notes.add(line, f"these columns are not used: {', '.join(unused)}")
        time = _folded(names[self._places["time"]])
        unit_s = 0.001 if time.endswith("ms") else 1.0 if time.endswith("s") else None
        self._times = cells.Times(names[self._places["time"]], unit_s, decimal_comma=delimiter == ";")

    def arrival(self, row: Sequence[str], line: int) -> Arrival:
        if any("\n" in cell for cell in row):  # it would swallow the rows after it
            raise RowError("a quote opens here and is not closed on this line")
        if any(row[len(self.names) :]):
            raise RowError(f"the row has {len(row)} cells and the header {len(self.names)}; quote a cell with a comma")

        def cell(field: str) -> tuple[str, str]:
            place = self._places.get(field)
            return ("", field) if place is None else (row[place] if place < len(row) else "", self.names[place])

        at_s, prompt = self._times.read(cell("time")[0]), cells.tokens(*cell("prompt"))
        if self._times.assumes_seconds:
            self._notes.add(line, "the time is taken to be in seconds; name the column at_ms if it is in milliseconds")
        if not (output := cells.tokens(*cell("output"), least=0)):
            self._notes.add(line, "a reply of no tokens is replayed as one token")
        return Arrival(
            at_s,
            prompt,
            max(output, 1),
            max_tokens=cells.tokens(*cell("max_tokens")) if cell("max_tokens")[0] else None,
            traffic_class=cells.label(*cell("class")),
            tenant=cells.label(*cell("tenant")) if "tenant" in self._places else DEFAULT_TENANT,
            deadline_ms=cells.tokens(*cell("deadline")) if cell("deadline")[0] else None,
            priority=cells.priority(*cell("priority")),
            model=cells.label(*cell("model")),
            n=cells.counts("", cell("n")[0])[1],
            structured=cells.flag(*cell("structured")),
        )


def _find_header(head: Sequence[Line], file: str) -> tuple[Line, str]:
    def fields(candidate: tuple[Line, str]) -> set[str]:
        names = map(_folded, candidate[0].text.split(candidate[1]))
        return {_FIELDS[name] for name in names if name in _FIELDS} & set(_REQUIRED)

    best = max(((line, delimiter) for line in head for delimiter in _DELIMITERS), key=lambda each: len(fields(each)))
    if missing := [field for field in _REQUIRED if field not in fields(best)]:
        wanted = "; ".join(" or ".join(COLUMNS[field][:2]) for field in missing)
        cause = "the header lacks a column" if fields(best) else "not a request log or a mix, and as a CSV it lacks"
        raise TrafficError(f"{file}:{best[0].number}: {cause}: {wanted}")
    return best


def _cleaned(row: Sequence[str]) -> list[str]:
    return [cell.strip(" \t\u00a0\u202f") for cell in row]


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


_FIELDS: Mapping[str, str] = {_folded(name): field for field, names in COLUMNS.items() for name in names}
