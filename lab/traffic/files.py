"""The entry point for traffic files, which chooses a trace's or a mix's reader by the content."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

from kvgate.lab.traffic.arrival import Traffic, TrafficError
from kvgate.lab.traffic.csv_trace import read_csv_trace
from kvgate.lab.traffic.jsonl_trace import RequestLogReader, read_bailian, read_mooncake
from kvgate.lab.traffic.mix import read_mix
from kvgate.lab.traffic.rows import TextLine, read_lines
from kvgate.lab.traffic.trace import Notes, Trace

_SNIFFED_LINES = 100
_LOG_RECORD = re.compile(r'\{.*"(arrived_at|version)"')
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
        trace = _read_trace(written, lines, file, notes)
    except OSError as error:
        raise TrafficError(f"cannot keep a sorted copy of {file} in the temporary folder: {error.strerror}") from None
    trace.notes = notes.messages()
    if not trace.requests:
        raise TrafficError("; ".join([f"{file}:1: the file has no request to replay", *trace.notes]))
    return trace


def is_request_log(path: str | Path) -> bool:
    """By its first lines. Raises TrafficError."""
    return any(_LOG_RECORD.match(line.text.strip()) for line in islice(read_lines(path), _SNIFFED_LINES))


def _read_trace(head: list[str], lines: Iterator[TextLine], file: str, notes: Notes) -> Trace:
    first_line = head[0]
    if first_line == "[" or re.match(r"\[\s*\{", first_line):
        raise TrafficError(f"{file}:1: this is a JSON list; write one object a line, as `jq -c '.[]'` does")
    if any(map(_LOG_RECORD.match, head)):  # its first line may be torn, or one of the server's messages
        log = RequestLogReader(file, notes)
        return Trace(log.read(lines), complete=log.complete)
    read = read_bailian if '"chat_id"' in first_line else read_mooncake
    return Trace((read if first_line.startswith("{") else read_csv_trace)(lines, file, notes))
