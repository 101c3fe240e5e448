"""The framing of an upstream's reply: server-sent events as servers and proxies really write them, or plain JSON.

The standard ends an event at a blank line, which some servers leave out. So a line of data that is a whole JSON value
is an event at once. Only one that is not waits for more lines, until a blank line or the end of the reply.
"""

import codecs
import json
from collections.abc import Iterator
from typing import Any

import msgspec

from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError

DONE = object()
_UNFINISHED = object()
_PINGS = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_decode = msgspec.json.Decoder().decode


class EventReader:
    """A reader of events, which finds the same ones at whatever bytes the reply is cut."""

    __slots__ = ("_data", "_follows_cr", "_is_new", "_max_bytes", "_name", "_unended", "is_plain")

    def __init__(self, max_bytes: int) -> None:
        self.is_plain = False  # the reply is JSON, and no event stream
        self._max_bytes = max_bytes
        self._is_new = True
        self._follows_cr = False
        self._unended = bytearray()
        self._data = bytearray()
        self._name = b""

    def read(self, data: bytes) -> Iterator[Any]:
        """Each event's JSON value, or DONE. It must be read to its end before the next call. Raises UpstreamError."""
        if self._follows_cr:
            data = data.removeprefix(b"\n")
        lines, last = data.splitlines(), data[-1:]
        self._follows_cr = last == b"\r"
        rest = b"" if not lines or last == b"\n" or self._follows_cr else lines.pop()
        if lines and self._unended:
            lines[0] = bytes(self._unended + lines[0])
            self._unended.clear()
        self._unended += rest
        for line in lines:
            if not (line or self._data):
                self._name = b""
            elif (event := self._event_at(line)) is not None:
                yield event
        if len(self._unended) + len(self._data) > self._max_bytes:
            raise self._too_large()

    def read_last(self) -> Iterator[Any]:
        """The event that no line end has followed."""
        yield from self.read(b"\n\n")
        if self._data and (event := self._end_event()) is not None:
            yield event

    def _event_at(self, line: bytes) -> Any:
        if self._is_new:
            line = line.removeprefix(codecs.BOM_UTF8).lstrip()
            self._is_new, self.is_plain = not line, line.startswith(b"{")
        if line.startswith(b"data:"):
            line = line[5:]
        elif line.startswith(b"error:"):  # older llama.cpp
            line, self._name = line[6:], b"error"
        elif not (self.is_plain or line.startswith(b"{")):  # a proxy may put its error in a stream as bare JSON
            if line.startswith(b"event:"):
                self._name = line[6:].strip()
            return self._end_event() if self._data and not line else None
        if len(line) > self._max_bytes:
            raise self._too_large()
        if self._data or (value := _value_of(line)) is _UNFINISHED:
            self._data += line
            return None
        return self._named(value) if self._name else value

    def _end_event(self) -> Any:
        data, self._data = bytes(self._data), bytearray()
        if (value := _value_of(data)) is _UNFINISHED:
            if self._name != b"error" and self._name not in _PINGS:
                raise not_a_chunk()
            value = data.decode(errors="replace").strip()
        return self._named(value)

    def _named(self, value: Any) -> Any:
        name, self._name = self._name, b""
        if name == b"error" and not (isinstance(value, dict) and value.get("error")):
            return {"error": value if value and value is not DONE else "no message"}
        return None if name in _PINGS else value

    def _too_large(self) -> UpstreamError:
        return UpstreamError(FailureKind.BROKEN, f"it sent an event of more than {self._max_bytes} bytes")


def not_a_chunk() -> UpstreamError:
    return UpstreamError(FailureKind.BROKEN, "it sent an event that is not a completion chunk")


def _value_of(data: bytes) -> Any:
    try:
        return DONE if data == b" [DONE]" else _decode(data)  # which is slow to fail
    except (ValueError, RecursionError):
        data = data.strip()
    if data == b"[DONE]":
        return DONE
    if not data or data in _PINGS:
        return None
    try:  # this parser is slower, but takes `-Infinity` and half of a surrogate pair
        return _in_valid_unicode(json.loads(data.decode(errors="replace"), strict=False))
    except (ValueError, RecursionError):
        return _UNFINISHED


def _in_valid_unicode(value: Any) -> Any:
    """JSON can spell half of a surrogate pair, which strict clients cannot read and no next request may hold."""
    units = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
    return json.loads(units.decode("utf-16", "replace"))
