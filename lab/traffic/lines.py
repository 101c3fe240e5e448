"""A text file as numbered lines, however it was saved, and one line at a time."""

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from kvgate.lab.traffic.arrival import TrafficError

MAX_LINE_CHARS = 1 << 20
_PROGRESS_LINES = 1000
_GZIP = b"\x1f\x8b"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_WINDOWS_BYTES = "kvgate-windows-1252"


class Line(NamedTuple):
    number: int
    text: str  # with its line end, if it has one


class RowError(Exception):
    """The cause alone. Whoever knows the line adds it."""


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """What is not UTF-8 was nearly always saved by a spreadsheet in this encoding."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS_BYTES, _as_windows_1252)


def read_lines(path: str | Path, progress: Callable[[float], None] = lambda _: None) -> Iterator[Line]:
    """It may be gzipped, or a pipe, of which no share can be told to `progress`. Raises TrafficError."""
    number = 0
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size if file.seekable() else 0
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            head = stream.peek(4)[:4]
            if head in _WORKBOOKS:
                raise TrafficError(f"{path}:1: this is a workbook or an archive; save the sheet as CSV")
            with io.TextIOWrapper(stream, json.detect_encoding(head), _WINDOWS_BYTES) as text:
                while line := text.readline(MAX_LINE_CHARS + 1):
                    number += 1
                    if size and not number % _PROGRESS_LINES:
                        progress(file.tell() / size)
                    if len(line) > MAX_LINE_CHARS:
                        raise TrafficError(f"{path}:{number}: the line is longer than {MAX_LINE_CHARS} characters")
                    if number == 1 and "\0" in line:  # further on, they are what a crash leaves in a log
                        raise TrafficError(f"{path}:{number}: this is not text; it holds a zero byte")
                    yield Line(number, line.lstrip("\ufeff").rstrip("\x1a"))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TrafficError(f"{path}:{number + 1}: the gzip data is damaged: {error}") from None
    except OSError as error:
        raise TrafficError(f"cannot read {path}: {error.strerror}") from None
