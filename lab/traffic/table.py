"""A CSV with a row for each request, as Azure, BurstGPT and Vidur publish it or as a spreadsheet saves it."""

import re
from collections.abc import Iterator, Mapping, Sequence

from kvgate.lab.traffic import cells
from kvgate.lab.traffic.arrival import DEFAULT_TENANT, Arrival, TrafficError
from kvgate.lab.traffic.lines import Line, RowError
from kvgate.lab.traffic.notes import EMPTY_PROMPT, EMPTY_REPLY, Notes
from kvgate.lab.traffic.sheet import DELIMITERS, Sheet
from kvgate.policies.contract.diagnostics import quote

# By field: the names of its column, which are compared without case, spaces or punctuation.
COLUMNS = {
    "time": ("timestamp", "time", "arrived_at", "arrival_time", "at_s", "time_s", "seconds", "at_ms", "time_ms",
             "timestamp_s", "timestamp_ms"),
    "prompt": ("prompt_tokens", "ContextTokens", "input_tokens", "input_length", "request_tokens",
               "num_prefill_tokens"),
    "output": ("output_tokens", "GeneratedTokens", "completion_tokens", "output_length", "response_tokens",
               "num_decode_tokens"),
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
_MARKS_OF_SECONDS = {"logtype", "numprefilltokens"}  # columns of BurstGPT and of Vidur, whose times are in seconds


def read_table(lines: Iterator[Line], file: str, notes: Notes) -> Iterator[Arrival]:
    sheet = Sheet(lines, file, lambda names: len(_required_among(names)))
    row = sheet.header
    try:
        _check_header(row.cells)
        for line in sheet.title:
            if line.text.strip(f"{DELIMITERS} \n") and not line.text.lower().startswith("sep="):
                notes.add(line.number, "text above the header is taken for a title")
        table = _Table(row.cells, sheet.delimiter, row.line, notes)
        for row in sheet.rows():
            if arrival := table.arrival(row.cells, row.line):
                yield arrival
    except RowError as error:
        raise TrafficError(f"{file}:{row.line}: {error}") from None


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
        in_seconds = time.endswith("s") or not _MARKS_OF_SECONDS.isdisjoint(map(_folded, names))
        unit_s = 0.001 if time.endswith("ms") else 1.0 if in_seconds else None
        self._times = cells.Times(names[self._places["time"]], unit_s, decimal_comma=delimiter == ";")

    def arrival(self, row: Sequence[str], line: int) -> Arrival | None:
        if any("\n" in cell for cell in row):  # it would swallow the rows after it
            raise RowError("a quote opens here and is not closed on this line")
        if any(row[len(self.names) :]):
            raise RowError(f"the row has {len(row)} cells and the header {len(self.names)}; quote a cell with a comma")

        def cell(field: str) -> tuple[str, str]:
            place = self._places.get(field)
            return ("", field) if place is None else (row[place] if place < len(row) else "", self.names[place])

        at_s, prompt = self._times.read(cell("time")[0]), cells.tokens(*cell("prompt"), least=0)
        if not prompt:
            self._notes.add(line, EMPTY_PROMPT)
            return None
        if self._times.assumes_seconds:
            self._notes.add(line, "the time is taken to be in seconds; name the column at_ms if it is in milliseconds")
        if not (output := cells.tokens(*cell("output"), least=0)):
            self._notes.add(line, EMPTY_REPLY)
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


def _required_among(names: Sequence[str]) -> set[str]:
    return {_FIELDS[name] for name in map(_folded, names) if name in _FIELDS} & set(_REQUIRED)


def _check_header(names: Sequence[str]) -> None:
    found = _required_among(names)
    if missing := [field for field in _REQUIRED if field not in found]:
        wanted = "; ".join(" or ".join(COLUMNS[field][:2]) for field in missing)
        cause = "the header lacks a column" if found else "not a request log or a mix, and as a CSV it lacks"
        raise RowError(f"{cause}: {wanted}")


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


_FIELDS: Mapping[str, str] = {_folded(name): field for field, names in COLUMNS.items() for name in names}
