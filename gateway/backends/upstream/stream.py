"""The parser of an upstream's event stream: its text, tool calls, log-probabilities and usage."""

import asyncio
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from kvgate.engine.text.tools import ToolCallDelta, new_call_id
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError, error_of_event
from kvgate.gateway.generation import (
    LOGPROBS_AT_ONCE,
    EncodedLogprob,
    FinishReason,
    LogprobEncoder,
    LogprobEntry,
    SpelledToken,
    TextCursor,
)

MAX_EVENT_BYTES = 1 << 20
_MAX_COUNT = 2**31
_parse_start = json.JSONDecoder().raw_decode  # half the time of json.loads, and it runs for every token
_MAX_TOKEN_CHARS = 256
_MAX_LOGPROB_BYTES = 2048  # of one token's, in JSON
_MISSHAPEN = (ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_FINISHES: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls"), "stop"),
    **dict.fromkeys(("length", "max_tokens"), "length"),
    "content_filter": "content_filter",
}
_SPARE_TOKENS = 16  # the server's tokens for a prompt may not be quite ours

_RawEntry = tuple[SpelledToken, float | None, list[tuple[SpelledToken, float]]]


class StreamParser:
    """A parser of server-sent events, whose result is the same at whatever bytes the stream is cut."""

    def __init__(self, max_tokens: int, echoed_tokens: int = 0) -> None:
        self.logprob_parser: LogprobParser | None = None  # if they were asked for
        self.tokens = 0  # streamed ones: by the server's last count, plus one for each chunk since
        self.hidden_tokens = 0  # that the server counted and did not send
        self.reasoning_tokens: int | None = None  # by the server's count, sent or not
        self.prompt_tokens: int | None = None
        self.cached_tokens = 0
        self.hides_cached_tokens = False  # from the caller, since they may be another tenant's
        self.finish_reason: FinishReason | None = None
        self.matched_stop: object = None  # a string or a token id, if the server says
        self.is_over = False
        self.is_behind = False  # if so after `feed`, call `catch_up`
        self._max_tokens = max_tokens
        self._max_chunks = max_tokens + bool(echoed_tokens)
        self._max_event_bytes = MAX_EVENT_BYTES + echoed_tokens * _MAX_LOGPROB_BYTES
        self._chars_left = (max_tokens + echoed_tokens) * _MAX_TOKEN_CHARS
        self._calls = _ToolCallParser()
        self._deltas: list[ToolCallDelta] = []
        self._text = ""
        self._reasoning = ""
        self._refusal = ""
        self._uncounted: list[str] = []
        self._chunks = self._reasoning_chunks = self._reasoning_bytes = 0
        self._unended = b""
        self._data = b""

    def feed(self, data: bytes) -> None:
        """Raises UpstreamError."""
        *lines, self._unended = (self._unended + data).split(b"\n")
        for at, line in enumerate(lines):
            if self.is_over:
                return
            if line.startswith(b"data:"):
                self._data += line[5:]
            elif line.startswith(b"error:"):  # older llama.cpp
                self._data = b'{"error":%b}' % line[6:]
            elif self._data and line in (b"", b"\r"):
                event, self._data = self._data.strip(), b""
                self._read(event)
                if self.is_behind:
                    self._unended = b"\n".join([*lines[at + 1 :], self._unended])
                    return
        if len(self._unended) + len(self._data) > self._max_event_bytes:
            raise UpstreamError(FailureKind.BROKEN, f"it sent an event of more than {self._max_event_bytes} bytes")

    async def catch_up(self) -> None:
        """Reads the rest of a long list of scores, and what came after it, between turns of the event loop."""
        assert self.logprob_parser is not None
        while self.is_behind:
            await asyncio.sleep(0)
            try:
                self.is_behind = self.logprob_parser.read_slice()
            except _MISSHAPEN:
                raise _not_a_chunk() from None
            if not self.is_behind:
                self.feed(b"")

    def end(self) -> None:
        """There is no more. Raises UpstreamError unless the server has said why it finished."""
        if self.finish_reason is None:
            raise UpstreamError(FailureKind.BROKEN, "its reply ended without a finish_reason")
        self.is_over = True

    def take(self) -> tuple[str, str, str]:
        """The text, the reasoning and the model's words of refusal that have come since the last call."""
        taken = self._text, self._reasoning, self._refusal
        self._text = self._reasoning = self._refusal = ""
        return taken

    def take_calls(self) -> list[ToolCallDelta]:
        taken, self._deltas = self._deltas, []
        return taken

    def recount(self, count_tokens: Callable[[str], int]) -> int:
        """All the reply's tokens, with whatever the server has not counted put through a tokenizer."""
        if self._uncounted:
            text = "".join(self._uncounted).encode(errors="replace").decode()
            counted = self.tokens - len(self._uncounted) + count_tokens(text)
            self.tokens, self._uncounted = max(self.tokens, min(counted, self._max_tokens)), []
        return self.tokens + self.hidden_tokens

    def _read(self, event: bytes) -> None:
        if event == b"[DONE]":
            self.end()
        elif event:
            try:
                chunk, end = _parse_start(text := event.decode(errors="replace"))
                if end < len(text):
                    raise ValueError
                if _SURROGATE.search(text):
                    chunk = _in_valid_unicode(chunk)
                if chunk.get("error") or chunk.get("object") == "error":
                    raise error_of_event(chunk)
                if choices := chunk.get("choices"):
                    self._read_choice(choices[0])
                if usage := chunk.get("usage"):
                    self._read_usage(usage)
            except _MISSHAPEN:
                raise _not_a_chunk() from None

    def _read_choice(self, choice: dict[str, Any]) -> None:
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or ""
        reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
        refusal = delta.get("refusal") or ""
        written = reasoning + text + refusal
        if pieces := delta.get("tool_calls"):
            pieces = [self._calls.read(piece) for piece in pieces]
            written += "".join(f"{piece.name or ''}{piece.arguments}" for piece in pieces)
        if written:
            if len(self._uncounted) >= self._max_chunks:  # it has ignored max_tokens, so the limit is kept here
                self.finish_reason, self.is_over = "length", True
                return
            self._chars_left -= len(written)
            if self._chars_left < 0:
                raise UpstreamError(FailureKind.BROKEN, "it sent more text than max_tokens can hold")
            self._text += text
            self._reasoning += reasoning
            self._refusal += refusal
            self._uncounted.append(written)
            self.tokens += 1
            self._chunks += 1
            if reasoning:
                self._reasoning_chunks += 1
                self._reasoning_bytes += len(reasoning.encode())
            if pieces:
                self._deltas += pieces
        if self.logprob_parser is not None and (logprobs := choice.get("logprobs")):
            self.logprob_parser.receive(logprobs)
            self.is_behind = self.logprob_parser.read_slice()
        if (reason := choice.get("finish_reason")) in _FINISHES:
            reason = _FINISHES[reason]
            self.matched_stop = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's name, and SGLang's
            self.finish_reason = "tool_calls" if reason == "stop" and self._calls.count else reason
        elif reason:
            raise UpstreamError(FailureKind.BROKEN, "it gave the reply up", f"finish_reason is {reason!r}")

    def _read_usage(self, usage: dict[str, Any]) -> None:
        output = usage.get("completion_tokens_details") or usage  # SGLang has the count beside the others
        if (reasoning_tokens := output.get("reasoning_tokens")) is not None:
            self.reasoning_tokens = _count(reasoning_tokens)
        if tokens := _count(usage.get("completion_tokens")):
            self.hidden_tokens = max(0, min(self._hidden_among(tokens), tokens - self._chunks))
            self.tokens = tokens - self.hidden_tokens
            self._uncounted.clear()
        self.prompt_tokens = _count(usage.get("prompt_tokens")) or self.prompt_tokens
        details = usage.get("prompt_tokens_details") or {}
        self.cached_tokens = _count(details.get("cached_tokens")) or self.cached_tokens

    def _hidden_among(self, tokens: int) -> int:
        """A token has at least a byte. Where the text is too short for the count, a chunk is taken for a token."""
        if reasoning_tokens := self.reasoning_tokens:  # it may have sent all of its reasoning, a summary or none
            return reasoning_tokens - self._reasoning_chunks if reasoning_tokens > self._reasoning_bytes else 0
        is_only_count = self.finish_reason is not None and 0 < len(self._uncounted) == self._chunks == self.tokens
        if is_only_count and tokens - 1 > len("".join(self._uncounted).encode()):  # less the token that ended it
            return tokens - self._chunks
        return 0


def _in_valid_unicode(chunk: Any) -> Any:
    """JSON can spell half of a surrogate pair, which strict clients cannot read and no next request may hold."""
    units = json.dumps(chunk, ensure_ascii=False).encode("utf-16", "surrogatepass")
    return json.loads(units.decode("utf-16", "replace"))


def _not_a_chunk() -> UpstreamError:
    return UpstreamError(FailureKind.BROKEN, "it sent an event that is not a completion chunk")


def _count(value: object) -> int:
    return value if type(value) is int and 0 < value < _MAX_COUNT else 0


class LogprobParser:
    """A parser of log-probabilities. An echoed prompt's all come in one chunk, so it reads a slice at a time."""

    def __init__(self, top: int, max_tokens: int, encode: LogprobEncoder) -> None:
        self._top = top
        self._tokens_left = max_tokens + _SPARE_TOKENS
        self._encode = encode
        self._cursor = TextCursor()
        self._unread: Iterator[_RawEntry] = iter(())
        self._encoded: list[EncodedLogprob] = []

    def receive(self, logprobs: dict[str, Any]) -> None:
        self._unread = _each_token(logprobs)

    def read_slice(self) -> bool:
        """Whether there may be more."""
        entries = 0
        for token, logprob, alternatives in self._unread:
            self._tokens_left -= 1
            if self._tokens_left < 0:
                raise UpstreamError(FailureKind.BROKEN, "it sent more log-probabilities than max_tokens can hold")
            top = sorted(alternatives, key=lambda other: -other[1])[: self._top]
            entry = LogprobEntry(token, logprob, top, self._cursor.advance(token.data or b""))
            self._encoded += self._encode([entry])
            if (entries := entries + 1 + len(alternatives)) >= LOGPROBS_AT_ONCE:
                return True
        return False

    def take(self) -> list[EncodedLogprob]:
        taken, self._encoded = self._encoded, []
        return taken


def _each_token(logprobs: dict[str, Any]) -> Iterator[_RawEntry]:
    """In a chat's form, which llama.cpp uses for completions too, or in the older one."""
    for entry in logprobs.get("content") or ():
        alternatives = [
            (_token(r["token"], r.get("bytes")), _number(r["logprob"])) for r in entry.get("top_logprobs") or ()
        ]
        yield _token(entry["token"], entry.get("bytes")), _number(entry["logprob"]), alternatives
    for at, name in enumerate(logprobs.get("tokens") or ()):
        others = logprobs["top_logprobs"][at] if logprobs.get("top_logprobs") else None
        alternatives = [(_token(other), _number(logprob)) for other, logprob in (others or {}).items()]
        stated = logprobs["token_logprobs"][at]  # None for an echoed prompt's first token
        yield _token(name), None if stated is None else _number(stated), alternatives


def _token(name: object, utf8: Any = None) -> SpelledToken:
    text = _text_of(name)
    return SpelledToken(text, bytes(list(utf8)) if utf8 else text.encode(errors="replace"))


def _number(logprob: Any) -> float:
    return float(logprob) if logprob is not None and math.isfinite(logprob) else -math.inf


class _ToolCallParser:
    """A parser that numbers calls from 0 and names each once, whatever the server repeats or leaves out."""

    def __init__(self) -> None:
        self.count = 0
        self._open: dict[object, tuple[int, str]] = {}  # by the server's index: the position, and the id

    def read(self, piece: dict[str, Any]) -> ToolCallDelta:
        function, index = piece.get("function") or {}, piece.get("index")
        call_id, name, arguments = map(_text_of, (piece.get("id"), function.get("name"), function.get("arguments")))
        if index in self._open and not (name and call_id not in ("", self._open[index][1])):
            return ToolCallDelta(self._open[index][0], None, None, arguments)
        if not name:
            raise ValueError
        position, call_id = self._open[index] = self.count, call_id or new_call_id()
        self.count += 1
        return ToolCallDelta(position, call_id, name, arguments)


def _text_of(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError
    return value or ""
