"""The parser of an upstream's chunks: their text, finish reason and usage, and which reader gets the rest."""

import asyncio
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from kvgate.engine.text.tools import ToolCallDelta
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError, error_of_event
from kvgate.gateway.backends.upstream.events import DONE, EventReader, not_a_chunk
from kvgate.gateway.backends.upstream.extra_fields import ExtraFieldReader
from kvgate.gateway.backends.upstream.logprobs import LogprobParser
from kvgate.gateway.backends.upstream.tool_calls import ToolCallReader, text_of
from kvgate.gateway.extras import Fields
from kvgate.gateway.generation import FinishReason

MAX_EVENT_BYTES = 4 << 20
_MAX_COUNT = 2**31
_MAX_TOKEN_CHARS = 256
_MAX_LOGPROB_BYTES = 2048  # of one token's, in JSON
_MISSHAPEN = (ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError)
_NOTHING: Fields = {}
_NO_EVENTS: Iterator[Any] = iter(())
_OF_TEXT = frozenset({"role", "content"})
_USUAL_FINISHES = ("stop", "length", "tool_calls", "content_filter")
# Servers and proxies pass on the finish reasons of whatever is behind them. One that matches none of these is a stop.
_GAVE_UP = re.compile("abort|error|cancel|fail|interrupt|time_?out|insufficient|malformed|unexpected")
_AT_LIMIT = re.compile("length|max_.*tokens|token_limit|context_window")
_FILTERED = re.compile("filter|safety|refusal|recitation|block|prohibited|spii|sensitive|guardrail")


class StreamParser:
    """A parser of one choice's reply, whose result is the same at whatever bytes the stream is cut."""

    __slots__ = (
        "_calls", "_chars_left", "_chunks", "_ends_in_usage", "_events", "_max_chunks", "_max_tokens",
        "_message_chunks", "_reader", "_reasoning", "_reasoning_bytes", "_reasoning_chunks", "_refusal", "_text",
        "_uncounted", "_usage", "cached_tokens", "extras", "finish_reason", "hidden_tokens", "is_behind", "is_over",
        "logprob_parser", "matched_stop", "prompt_tokens", "reasoning_tokens", "tokens", "usage_extras",
    )  # fmt: skip

    def __init__(self, max_tokens: int, echoed_tokens: int = 0, tool_names: Collection[str] = ()) -> None:
        self.logprob_parser: LogprobParser | None = None  # if they were asked for
        self.extras = ExtraFieldReader(max_tokens)
        self.usage_extras: Fields = {}  # once it is over
        self.tokens = 0  # streamed ones: by the server's last count, plus one for each chunk since
        self.hidden_tokens = 0  # that the server counted and did not send
        self.reasoning_tokens: int | None = None  # by the server's count, sent or not
        self.prompt_tokens: int | None = None
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.matched_stop: object = None  # a string or a token id, if the server says
        self.is_over = False
        self.is_behind = False  # if so after `feed` or `end`, call `catch_up`
        self._max_tokens = max_tokens
        self._max_chunks = max_tokens + bool(echoed_tokens)
        self._chars_left = (max_tokens + echoed_tokens) * _MAX_TOKEN_CHARS
        self._reader = EventReader(MAX_EVENT_BYTES + echoed_tokens * _MAX_LOGPROB_BYTES)
        self._events = _NO_EVENTS
        self._calls = ToolCallReader(tool_names, self.extras)
        self._text = ""
        self._reasoning = ""
        self._refusal = ""
        self._usage = _NOTHING
        self._uncounted: list[str] = []
        self._chunks = self._message_chunks = self._reasoning_chunks = self._reasoning_bytes = 0
        self._ends_in_usage = False

    def feed(self, data: bytes) -> None:
        """Raises UpstreamError."""
        self._read_all(self._reader.read(data))

    def end(self) -> None:
        """The server has sent its last byte. Raises UpstreamError if nothing shows that the reply is whole."""
        self._read_all(self._last_events())

    async def catch_up(self) -> None:
        """Reads the rest of a long list of scores, and what came after it, between turns of the event loop."""
        assert self.logprob_parser is not None
        while self.is_behind:
            await asyncio.sleep(0)
            try:
                self.is_behind = self.logprob_parser.read_slice()
            except _MISSHAPEN:
                raise not_a_chunk() from None
            if not self.is_behind:
                self._read_all(self._events)

    def take(self) -> tuple[str, str, str]:
        """The text, the reasoning and the model's words of refusal that have come since the last call."""
        taken = self._text, self._reasoning, self._refusal
        self._text = self._reasoning = self._refusal = ""
        return taken

    def take_calls(self) -> list[ToolCallDelta]:
        taken, self._calls.unread = self._calls.unread, []
        return taken

    def recount(self, count_tokens: Callable[[str], int]) -> int:
        """All the reply's tokens, with whatever the server has not counted put through a tokenizer."""
        if self._uncounted:
            text = "".join(self._uncounted).encode(errors="replace").decode()
            counted = self.tokens - len(self._uncounted) + count_tokens(text)
            self.tokens, self._uncounted = max(self.tokens, min(counted, self._max_tokens)), []
        return self.tokens + self.hidden_tokens

    def _last_events(self) -> Iterator[Any]:
        try:
            yield from self._reader.read_last()
        except UpstreamError:
            if self.finish_reason is None:  # or else only the usage is lost
                raise
        if not (self.finish_reason or self._ends_in_usage or (self._reader.is_plain and self._chunks == 1)):
            raise _cut_off()
        yield DONE

    def _read_all(self, events: Iterator[Any]) -> None:
        if self.is_over:
            return
        try:
            for event in events:
                self._finish() if event is DONE else self._read(event)
                if self.is_behind or self.is_over:
                    self._events = events if self.is_behind else _NO_EVENTS
                    return
        except _MISSHAPEN:
            raise not_a_chunk() from None

    def _finish(self) -> None:
        self._calls.end()
        if self.finish_reason is None:
            is_at_limit = self.tokens + self.hidden_tokens >= self._max_tokens
            if not self._chunks or (self._calls.is_cut_off and not is_at_limit):
                raise _cut_off()
            self.finish_reason = "length" if is_at_limit else "stop"
        if self.finish_reason == "stop" and self._calls.count:
            self.finish_reason = "tool_calls"
        self.usage_extras = self.extras.of_usage(self._usage)
        self.is_over = True

    def _read(self, chunk: Fields) -> None:
        if chunk.get("error") or chunk.get("object") == "error":
            raise error_of_event(chunk)
        is_first, usage = not self._chunks, chunk.get("usage")
        if choices := chunk.get("choices"):
            choice = choices[0]
            delta = self._read_choice(choice)
            usage = usage or choice.get("usage")  # where Moonshot has it
            if self.is_over:
                return
        elif usage or "choices" in chunk:
            choice = delta = _NOTHING
        else:
            return  # a ping
        self.extras.read(chunk, choice, delta, is_edge=is_first or not choices or self.finish_reason is not None)
        self._ends_in_usage = not choices and bool(usage or self._ends_in_usage)
        if usage:
            self._read_usage(usage)

    def _read_choice(self, choice: Fields) -> Fields:
        """Returns its delta."""
        delta: Fields = choice.get("delta") or _NOTHING
        # Some servers send a `message` in place of each delta, and others as a copy of all the deltas so far.
        if "message" in choice and self._chunks == self._message_chunks and not _has_output(delta):
            self._read_delta(delta := choice["message"] or _NOTHING, choice.get("text"))
            self._message_chunks = self._chunks
        else:
            self._read_delta(delta, choice.get("text"))
        if self.is_over:
            return delta
        if logprobs := choice.get("logprobs"):
            self._read_logprobs(logprobs)
        if reason := choice.get("finish_reason"):
            self._read_finish(reason, choice)
        return delta

    def _read_delta(self, delta: Fields, text: Any) -> None:
        text = text or delta.get("content") or ""
        reasoning, refusal, pieces = "", "", None
        if not _OF_TEXT.issuperset(delta):
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            refusal, pieces = delta.get("refusal") or "", delta.get("tool_calls")
            if not pieces and (function := delta.get("function_call")):
                pieces = [{"function": function}]
        if type(text) is list:
            text, thought = self._read_parts(text)
            reasoning = reasoning or thought
        written = reasoning + text + refusal
        if len(self._uncounted) >= self._max_chunks and (written or (pieces and any(map(_has_arguments, pieces)))):
            self.finish_reason, self.is_over = "length", True  # it has ignored max_tokens, so the limit is kept here
            return
        if pieces:
            written += "".join(map(self._calls.read, pieces))
        if written:
            self._chars_left -= len(written)
            if self._chars_left < 0:
                raise UpstreamError(FailureKind.BROKEN, "it sent more text than max_tokens can hold")
            self._text += text
            self._uncounted.append(written)
            self.tokens += 1
            self._chunks += 1
            if refusal:
                self._refusal += refusal
            if reasoning:
                self._reasoning += reasoning
                self._reasoning_chunks += 1
                self._reasoning_bytes += len(reasoning.encode())

    def _read_parts(self, parts: list[Any]) -> tuple[str, str]:
        """The text and the reasoning of content that is a list, as Mistral and Databricks write it."""
        text = reasoning = ""
        for part in parts:
            kind = "text" if type(part) is str else part.get("type", "text")
            if kind in ("text", "output_text"):
                text += _joined([part])
            elif kind in ("thinking", "reasoning"):
                reasoning += _joined(part.get(kind) or part.get("summary") or part.get("text"))
            else:
                self.extras.add_to_message({"content_parts": [part]})
        return text, reasoning

    def _read_logprobs(self, logprobs: Fields) -> None:
        """llama.cpp's `n_probs` brings them unasked, and its `post_sampling_probs` in a form of its own."""
        entries = logprobs.get("content")
        if self.logprob_parser is not None and not (entries and "prob" in entries[0]):
            self.logprob_parser.receive(logprobs)
            self.is_behind = self.logprob_parser.read_slice()
        elif entries:
            self.extras.add_to_choice({"logprobs": logprobs})

    def _read_finish(self, stated: str, choice: Fields) -> None:
        if (reason := _finish_reason(stated)) is None:
            return
        if self.finish_reason in (None, "stop"):  # a proxy may add a stop of its own after the real reason
            self.finish_reason = reason
        self.matched_stop = choice.get("stop_reason") or choice.get("matched_stop") or self.matched_stop
        if stated not in _USUAL_FINISHES and stated.isidentifier():  # free text could quote the upstream's key
            self.extras.add_to_choice({"native_finish_reason": stated})

    def _read_usage(self, usage: Fields) -> None:
        self._usage = usage
        output = usage.get("completion_tokens_details") or usage  # SGLang has the count beside the others
        if (reasoning_tokens := output.get("reasoning_tokens")) is not None:
            self.reasoning_tokens = _count(reasoning_tokens)
        if tokens := _count(usage.get("completion_tokens")):
            self.hidden_tokens = max(0, min(self._hidden_among(tokens), tokens - self._chunks))
            self.tokens = tokens - self.hidden_tokens
            self._uncounted.clear()
        self.prompt_tokens = _count(usage.get("prompt_tokens")) or self.prompt_tokens
        details = usage.get("prompt_tokens_details") or usage  # as Moonshot has this one
        if cached := details.get("cached_tokens"):
            self.cached_tokens = _count(cached) or self.cached_tokens

    def _hidden_among(self, tokens: int) -> int:
        """A token has at least a byte. Where the text is too short for the count, a chunk is taken for a token."""
        if reasoning_tokens := self.reasoning_tokens:  # it may have sent all of its reasoning, a summary or none
            return reasoning_tokens - self._reasoning_chunks if reasoning_tokens > self._reasoning_bytes else 0
        is_only_count = self.finish_reason is not None and 0 < len(self._uncounted) == self._chunks == self.tokens
        if is_only_count and tokens - 1 > len("".join(self._uncounted).encode()):  # less the token that ended it
            return tokens - self._chunks
        return 0


def _finish_reason(stated: str) -> FinishReason | None:
    """Raises UpstreamError."""
    if (reason := stated.lower()) == "stop":
        return "stop"
    if reason in ("null", "none"):
        return None
    if _GAVE_UP.search(reason):
        raise UpstreamError(FailureKind.BROKEN, "it gave the reply up", f"finish_reason is {stated!r}")
    return "length" if _AT_LIMIT.search(reason) else "content_filter" if _FILTERED.search(reason) else "stop"


def _has_output(delta: Fields) -> bool:
    return any(value for name, value in delta.items() if name != "role")


def _has_arguments(piece: Fields) -> bool:
    return bool((piece.get("function") or _NOTHING).get("arguments"))


def _joined(parts: Any) -> str:
    if not isinstance(parts, list):
        return text_of(parts)
    return "".join(part if isinstance(part, str) else text_of(part.get("text")) for part in parts)


def _cut_off() -> UpstreamError:
    return UpstreamError(FailureKind.BROKEN, "its reply ended without a finish_reason")


def _count(value: object) -> int:
    return value if type(value) is int and 0 < value < _MAX_COUNT else 0
