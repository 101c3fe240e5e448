"""The charged requests in request logs. Each is read once, and whatever is left out is counted."""

import gzip
import io
import json
import os
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum
from functools import partial
from itertools import chain, islice
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from kvgate.gateway.telemetry.logs import FORMAT_VERSION
from kvgate.gateway.telemetry.outcome import Outcome
from kvgate.lab import LabError
from kvgate.lab.traffic.rows import MAX_LINE_CHARS

_Tokens = Annotated[int, Meta(ge=0, le=10**15)]
_Seconds = Annotated[float, Meta(ge=0, le=1e10)]
_Name = Annotated[str, Meta(max_length=1024)] | None
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)
_BUFFER_BYTES = 1 << 18
_PROGRESS_LINES = 1000
_RECORD_START = b'{"version":'
_BUCKETS = 65521
_REFUSALS = (Outcome.REFUSED, Outcome.REJECTED)


class LoggedCharge(Struct, gc=False):
    """What the quota store counted for one request."""

    day: Annotated[str, Meta(max_length=10)]
    prompt: _Tokens
    cached: _Tokens
    generated: _Tokens
    cost: str | None


class UsageRecord(Struct, gc=False):
    """The keys of a log line that say who used what."""

    version: int
    arrived_at: _Seconds
    outcome: str
    tenant: _Name = None
    traffic_class: _Name = msgspec.field(default=None, name="class")
    model: _Name = None
    key: _Name = None
    charge: LoggedCharge | UnsetType | None = UNSET  # unset by an earlier release, whose charge the rest tells of
    prompt_tokens: _Tokens | None = None
    generated_tokens: _Tokens | None = None
    finish_reason: str | UnsetType | None = UNSET
    queue_time: _Seconds | UnsetType | None = UNSET
    time_to_first_token: _Seconds | None = None
    time_per_output_token: _Seconds | None = None
    n: _Tokens = 1
    prompts: _Tokens = 1


class Omission(StrEnum):
    """A reason to leave a line out."""

    TORN = "torn"
    OTHER_OUTPUT = "other_output"
    LATER_VERSION = "later_version"
    MALFORMED = "malformed"
    REPEATED = "repeated"


_WORDS = {
    Omission.TORN: "cut short, as by a crash or a full disk",
    Omission.OTHER_OUTPUT: "of other output",
    Omission.LATER_VERSION: f"of a version other than {FORMAT_VERSION}, which a later release may read",
    Omission.MALFORMED: "with a value that no gateway writes",
    Omission.REPEATED: "read before, as when a file is given twice or beside its copy",
}
_pack = struct.Struct("q").pack
_decode = msgspec.json.Decoder(UsageRecord, strict=False).decode  # a data frame writes 1 as 1.0


class UsageLog:
    """A reader of several logs as one."""

    def __init__(self, files: Sequence[str], progress: Callable[[float], None] = lambda _: None) -> None:
        self.left_out = Counter[Omission]()
        self._files = files
        self._progress = progress
        self._firsts: dict[Omission, str] = {}
        self._file, self._line = "", 0

    def records(self) -> Iterator[UsageRecord]:
        """Raises LabError."""
        seen = [bytearray() for _ in range(_BUCKETS)]  # 8 bytes a line, where a set would take 70
        for index, file in enumerate(self._files):
            self._file, self._line = file, 0
            with self._opened(index) as lines:
                for number, text in enumerate(lines, 1):
                    self._line = number
                    try:
                        record: UsageRecord | None = _decode(text)
                    except _UNREADABLE:
                        record, text = self._salvage(text)
                    if record is None:
                        continue
                    if record.version != FORMAT_VERSION:
                        self.leave_out(Omission.LATER_VERSION)
                        continue
                    hashed = hash(text.rstrip())  # each line has an id of its own
                    bucket, digest = seen[hashed % _BUCKETS], _pack(hashed)
                    if bucket.find(digest) >= 0:
                        self.leave_out(Omission.REPEATED)
                    else:
                        bucket += digest
                        yield record
        if self.left_out and not any(seen):
            raise LabError(f"no line is a record from `kvgate serve --request-log`. {' '.join(self.notes())}")

    def leave_out(self, why: Omission, detail: str = "") -> None:
        """Counts the line that was read last."""
        self.left_out[why] += 1
        if why not in self._firsts:
            self._firsts[why] = f"{self._file}:{self._line}" + f" ({detail})" * bool(detail)

    def notes(self) -> list[str]:
        return [
            f"Left out {count:,} line{'s' * (count > 1)} {_WORDS[why]}. The first is {self._firsts[why]}."
            for why, count in self.left_out.items()
        ]

    @contextmanager
    def _opened(self, index: int) -> Iterator[Iterator[bytes]]:
        """As bytes, where a trace is read as text: it is faster, and no damage to one line stops it."""
        try:
            with io.BufferedReader(io.FileIO("/dev/stdin" if self._file == "-" else self._file), _BUFFER_BYTES) as file:
                size = os.fstat(file.fileno()).st_size if file.seekable() else 0
                is_gzip = file.peek(2).startswith(b"\x1f\x8b")
                stream: Any = io.BufferedReader(gzip.GzipFile(fileobj=file), _BUFFER_BYTES) if is_gzip else file
                if (encoding := json.detect_encoding(stream.peek(4)[:4])) == "utf-8":
                    lines = iter(partial(stream.readline, MAX_LINE_CHARS), b"")
                else:  # as PowerShell saves a program's output
                    text = io.TextIOWrapper(stream, encoding, "replace")
                    lines = map(str.encode, iter(partial(text.readline, MAX_LINE_CHARS), ""))

                def parts() -> Iterator[Iterable[bytes]]:
                    for first in lines:
                        self._progress((index + (file.tell() / size if size else 0)) / len(self._files))
                        yield chain([first], islice(lines, _PROGRESS_LINES))

                yield chain.from_iterable(parts())
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise LabError(f"{self._file}:{self._line + 1}: the gzip data is damaged: {error}") from None
        except OSError as error:
            raise LabError(f"cannot read {self._file}: {error.strerror}") from None

    def _salvage(self, text: bytes) -> tuple[UsageRecord | None, bytes]:
        """A whole record may follow a stump, a crash's zero bytes or a log collector's prefix on its line."""
        start = max(0, text.rfind(_RECORD_START))
        try:
            fields: Any = msgspec.json.decode(text[start:])
        except _UNREADABLE:
            stump = text[start:].strip(b"\0 \t\r\n")
            if stump or b"\0" in text:
                is_torn = _RECORD_START.startswith(stump[: len(_RECORD_START)].replace(b" ", b""))
                self.leave_out(Omission.TORN if is_torn else Omission.OTHER_OUTPUT)
            return None, text
        if text.startswith(_RECORD_START) and start:
            self.leave_out(Omission.TORN)
        if not isinstance(fields, dict) or not {"version", "arrived_at"} <= fields.keys():
            self.leave_out(Omission.OTHER_OUTPUT)
        elif fields["version"] != FORMAT_VERSION:
            self.leave_out(Omission.LATER_VERSION)
        else:
            try:
                return _decode(text[start:]), text[start:]
            except _UNREADABLE as error:
                self.leave_out(Omission.MALFORMED, str(error).rpartition("$.")[2].strip("`"))
        return None, text


def earlier_charge(record: UsageRecord) -> LoggedCharge | None:
    """What a release that logged no charge counted, as nearly as its line tells. It had no prices and no cached count.

    It charged the prompt and the reply once a reply had begun, on the day of the request's end. Before that it charged
    as much of the prompt as had been computed, which no line tells. A refusal was not a request.
    """
    generated, finish, was_refused = record.generated_tokens, record.finish_reason, record.outcome in _REFUSALS
    if generated == 0:
        has_left = finish == "cancelled" or (finish is UNSET and record.outcome == Outcome.CANCELLED)
        is_charged = has_left and record.queue_time is not None
    else:
        is_charged = generated is not None or not (was_refused or finish is None)
    if not is_charged:
        return None
    gaps = max(0, (generated or 0) / max(1, record.n * record.prompts) - 1)
    seconds = (record.time_to_first_token or record.queue_time or 0) + gaps * (record.time_per_output_token or 0)
    day = utc_day(record.arrived_at + min(seconds, 1e10))
    return LoggedCharge(day, (record.prompt_tokens or 0) if generated != 0 else 0, 0, generated or 0, None)


def utc_day(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).date().isoformat()
