"""Opens a trace or a mix. What is in the file tells its format, whatever its name."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

from kvgate.lab.traffic.arrival import Traffic, TrafficError
from kvgate.lab.traffic.lines import Line, read_lines
from kvgate.lab.traffic.mix_file import read_mix
from kvgate.lab.traffic.notes import Notes
from kvgate.lab.traffic.records import read_mooncake
from kvgate.lab.traffic.request_log import RequestLogReader
from kvgate.lab.traffic.table import read_table
from kvgate.lab.traffic.trace import Trace

_SNIFFED_LINES = 100
_MIX_KEY = re.compile(r"""(^|[{,])\s*["']?(sources|seconds)["']?\s*:""")


def open_traffic(path: str | Path, progress: Callable[[float], None] = lambda _: None) -> Traffic:
    """Checks the whole file. Raises TrafficError."""
    file, rest = str(path), read_lines(path, progress)
    head = list(islice(rest, _SNIFFED_LINES))
    lines, written = chain(head, rest), [line.text.strip() for line in head if line.text.strip()]
    if not written:
        raise TrafficError(f"{file}:1: the file is empty")
    if Path(path).suffix.lower() in (".yaml", ".yml") or any(map(_MIX_KEY.search, written)):
        return read_mix(lines, file)
    notes = Notes(file)
    try:
        trace = _read_trace(written[0], lines, file, notes)
    except OSError as error:
        raise TrafficError(f"cannot keep a sorted copy of {file} in the temporary folder: {error.strerror}") from None
    trace.notes = notes.said()
    if not trace.requests:
        raise TrafficError("; ".join([f"{file}:1: the file has no request to replay", *trace.notes]))
    return trace


def _read_trace(first_line: str, lines: Iterator[Line], file: str, notes: Notes) -> Trace:
    if first_line == "[" or re.match(r"\[\s*\{", first_line):
        raise TrafficError(f"{file}:1: this is a JSON list; write one object a line, as `jq -c '.[]'` does")
    if not first_line.startswith("{"):
        return Trace(read_table(lines, file, notes))
    if '"arrived_at"' in first_line or '"version"' in first_line:
        log = RequestLogReader(file, notes)
        return Trace(log.read(lines), complete=log.complete)
    return Trace(read_mooncake(lines, file, notes))
