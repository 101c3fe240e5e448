"""The parsers of a server's vectors and scores."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError, error_of_event
from kvgate.gateway.extras import Fields

MAX_VECTOR_BYTES = 1 << 20
_BYTES_FOR_EACH_INPUT, _SPARE_BYTES = 1 << 10, 64 << 10  # of a reply, apart from vectors and echoed documents
_VECTOR_START = re.compile(rb'"embedding"\s{0,64}:\s{0,64}(["\[])')
_LONGEST_START = 160
_MISSHAPEN = (ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError)
_MAX_COUNT = 2**31
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode  # which builds no value

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class PoolingReply:
    """The result of one call."""

    outputs: list[bytes]  # for each input in order, its vector or its score in JSON
    prompt_tokens: int | None  # by the server's count
    usage_extras: Fields  # its other figures, such as a cost


class PoolingParser:
    """A parser of one reply, which is fed its bytes as they come. Each method raises UpstreamError."""

    def __init__(self, inputs: int, echoed_bytes: int = 0) -> None:
        self._inputs = inputs
        self._max_bytes = _SPARE_BYTES + inputs * _BYTES_FOR_EACH_INPUT + echoed_bytes
        self._document = bytearray()

    def feed(self, data: bytes) -> None:
        self._document += data
        if len(self._document) > self._max_bytes:
            raise UpstreamError(FailureKind.BROKEN, "it sent more than a reply to these inputs can hold")

    def end(self) -> PoolingReply:
        try:
            reply = json.loads(self._document)
            if isinstance(reply, dict) and reply.get("error"):
                raise error_of_event(reply)
            outputs = self._outputs(reply)
            usage = dict(reply.get("usage") or {}) if isinstance(reply, dict) else _usage_in_results(reply)
        except _MISSHAPEN:
            raise _not_a_reply() from None
        counts = [usage.pop(name, None) for name in ("prompt_tokens", "total_tokens")]
        tokens = next((count for count in counts if type(count) is int and 0 < count < _MAX_COUNT), None)
        figures = {name: value for name, value in usage.items() if type(value) in (int, float)}
        return PoolingReply(outputs, tokens, figures)

    def _outputs(self, reply: Any) -> list[bytes]:
        raise NotImplementedError

    def _in_order(self, indexed: Iterable[tuple[object, T]]) -> list[T]:
        pairs = list(indexed)
        if len(pairs) != self._inputs:
            raise _not_a_reply()
        return list(map(dict(pairs).__getitem__, range(self._inputs)))


class VectorParser(PoolingParser):
    """A reply may hold millions of numbers, so each vector is cut out as it comes, and stays the text that it was.

    Its place in the list of vectors stands in for it in what is left, which is small enough to parse at the end.
    """

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs)
        self._vectors: list[bytes] = []
        self._unread = b""

    def feed(self, data: bytes) -> None:
        data, at = self._unread + data, 0
        while (start := _VECTOR_START.search(data, at)) and (
            end := data.find(b"]" if start[1] == b"[" else b'"', start.end()) + 1
        ):
            super().feed(b"%b%d" % (data[at : start.start(1)], len(self._vectors)))
            self._vectors.append(_checked(data[start.start(1) : end]))
            at = end
        kept = start.start() if start else max(at, len(data) - _LONGEST_START)
        super().feed(data[at:kept])
        self._unread = data[kept:]
        if len(self._unread) > MAX_VECTOR_BYTES:
            raise UpstreamError(FailureKind.BROKEN, f"it sent a vector of more than {MAX_VECTOR_BYTES} bytes")
        if len(self._vectors) > self._inputs:
            raise _not_a_reply()

    def end(self) -> PoolingReply:
        super().feed(self._unread)
        return super().end()

    def _outputs(self, reply: Any) -> list[bytes]:
        entries = reply["data"]
        if [entry["embedding"] for entry in entries] != list(range(len(self._vectors))):
            raise _not_a_reply()
        # Some hosted APIs give no index, or leave it out where it is 0.
        indexes = [entry.get("index", at) for at, entry in enumerate(entries)]
        return self._in_order(zip(indexes, self._vectors, strict=True))


class ScoreParser(PoolingParser):
    """Most servers list scores as Jina and Cohere do. SGLang's reply is the bare list, and Voyage calls it `data`."""

    def _outputs(self, reply: Any) -> list[bytes]:
        entries = reply if isinstance(reply, list) else reply.get("results") or reply["data"]
        scores = self._in_order((each["index"], each.get("relevance_score", each.get("score"))) for each in entries)
        if not all(type(score) in (int, float) and math.isfinite(score) for score in scores):
            raise _not_a_reply()
        return [repr(score).encode() for score in scores]


def dimensions_of(vector: bytes, bytes_each: int = 4) -> int:
    if vector.startswith(b"["):
        return vector.count(b",") + 1
    return len(vector[1:-1].replace(b"\\", b"").rstrip(b"=")) * 3 // 4 // bytes_each


def _checked(vector: bytes) -> bytes:
    try:
        _check_syntax(vector)
    except (ValueError, RecursionError):
        raise _not_a_reply() from None
    if not vector.isascii() or vector in (b"[]", b'""'):
        raise _not_a_reply()
    # OpenAI gives each number a line, and in a batch job's file a whole reply must keep to one.
    return vector.translate(None, b" \t\r\n") if b"\n" in vector or b"\r" in vector else vector


def _usage_in_results(results: list[Any]) -> Fields:
    return {"prompt_tokens": sum((each.get("meta_info") or {}).get("prompt_tokens", 0) for each in results)}


def _not_a_reply() -> UpstreamError:
    return UpstreamError(FailureKind.BROKEN, "its reply does not have one result for each input")
