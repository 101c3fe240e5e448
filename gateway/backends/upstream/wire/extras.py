"""What a chunk may hold beside text: pieces of tool calls, and log-probabilities. Both raise if it is misshapen."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvgate.engine.text.tools.delta import CallDelta, new_call_id

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class TokenScore(NamedTuple):
    text: str
    utf8: bytes
    logprob: float | None  # None for the first token of an echoed prompt
    top: tuple[tuple[str, bytes, float], ...]


class Calls:
    """Numbers the calls from 0 and gives each its id and name once, whatever the server repeats or leaves out."""

    def __init__(self) -> None:
        self.count = 0
        self._open: dict[object, tuple[int, str]] = {}  # by the server's index: the position, and the id

    def read(self, piece: dict[str, Any]) -> CallDelta:
        function, index = piece.get("function") or {}, piece.get("index")
        call_id, name, arguments = _text(piece.get("id")), _text(function.get("name")), _text(function.get("arguments"))
        if index in self._open and not (name and call_id not in ("", self._open[index][1])):
            return CallDelta(self._open[index][0], None, None, arguments)
        if not name:
            raise ValueError
        position, call_id = self._open[index] = self.count, call_id or new_call_id()
        self.count += 1
        return CallDelta(position, call_id, name, arguments)


def read_scores(logprobs: dict[str, Any], top: int) -> Iterator[TokenScore]:
    """In a chat's form, which llama.cpp uses for completions too, or in the older one."""
    for entry in logprobs.get("content") or ():
        yield TokenScore(*_scored(entry), _likeliest(list(map(_scored, entry.get("top_logprobs") or ())), top))
    for at, token in enumerate(logprobs.get("tokens") or ()):
        others = logprobs["top_logprobs"][at] if logprobs.get("top_logprobs") else None
        rivals = [_scored({"token": text, "logprob": value}) for text, value in (others or {}).items()]
        text, utf8, logprob = _scored({"token": token, "logprob": (stated := logprobs["token_logprobs"][at])})
        yield TokenScore(text, utf8, None if stated is None else logprob, _likeliest(rivals, top))


def _scored(entry: dict[str, Any]) -> tuple[str, bytes, float]:
    text, utf8, logprob = _text(entry["token"]), entry.get("bytes"), entry["logprob"]
    is_finite = logprob is not None and math.isfinite(logprob)
    spelling = bytes(list(utf8)) if utf8 else text.encode(errors="replace")
    return text, spelling, float(logprob) if is_finite else LOWEST_LOGPROB


def _likeliest(rivals: list[tuple[str, bytes, float]], top: int) -> tuple[tuple[str, bytes, float], ...]:
    return tuple(sorted(rivals, key=lambda rival: -rival[2])[:top])


def _text(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError
    return value or ""
