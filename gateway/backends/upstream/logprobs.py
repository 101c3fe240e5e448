"""The log-probabilities in an upstream's stream."""

import math
from collections.abc import Iterator
from typing import Any

from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.tool_calls import text_of
from kvgate.gateway.generation import (
    LOGPROBS_AT_ONCE,
    EncodedLogprob,
    LogprobEncoder,
    LogprobEntry,
    SpelledToken,
    TextCursor,
)

_SPARE_TOKENS = 16  # the server's tokens for a prompt may not be quite ours

_RawEntry = tuple[SpelledToken, float | None, list[tuple[SpelledToken, float]]]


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
        alternatives = [(_token_of(other), _number(other["logprob"])) for other in entry.get("top_logprobs") or ()]
        yield _token_of(entry), _number(entry["logprob"]), alternatives
    for at, name in enumerate(logprobs.get("tokens") or ()):
        others = logprobs["top_logprobs"][at] if logprobs.get("top_logprobs") else None
        alternatives = [(_token(other), _number(logprob)) for other, logprob in (others or {}).items()]
        stated = logprobs["token_logprobs"][at]  # None for an echoed prompt's first token
        yield _token(name), None if stated is None else _number(stated), alternatives


def _token_of(entry: dict[str, Any]) -> SpelledToken:
    return _token(entry["token"], entry.get("bytes"), entry.get("id"))


def _token(name: object, utf8: Any = None, token_id: object = None) -> SpelledToken:
    text = text_of(name)
    data = bytes(list(utf8)) if utf8 else text.encode(errors="replace")
    return SpelledToken(text, data, token_id if type(token_id) is int else None)


def _number(logprob: Any) -> float:
    return float(logprob) if logprob is not None and math.isfinite(logprob) else -math.inf
