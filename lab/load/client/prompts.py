"""Made-up prompts of a given size, which are equal exactly where the traffic says that prompts are."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

from kvgate.lab.traffic import Arrival

_T = TypeVar("_T")
# Ordinary pieces of text in the usual vocabularies, which keep their bytes and control tokens at either end.
_TOKEN_IDS = range(1000, 20_000)
# Each is one token in the usual vocabularies, and they are equally long, so any tokenizer counts them about alike.
_WORDS = "the and for you not are all can was one out day get has her his how new now old see two way who".split()  # noqa: SIM905
# A value so long that max_tokens ends the reply, as it ends the others.
_LIST = {"type": "array", "items": {"type": "integer"}, "minItems": 1000}
_SCHEMA = {"type": "object", "properties": {"list": _LIST}, "required": ["list"], "additionalProperties": False}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "list", "schema": _SCHEMA}}


@dataclass(frozen=True, slots=True)
class Dialect:
    """How a server is asked. The default gives every server exactly the same work."""

    chat: bool = False  # words in a chat, for a server that takes no token ids
    ignore_eos: bool = True
    template_tokens: float = 0.0
    tokens_per_word: float = 1.0

    @property
    def route(self) -> str:
        return "chat/completions" if self.chat else "completions"

    def body(self, arrival: Arrival, max_tokens: int, salt: str, serial: int) -> dict[str, Any]:
        """Prompts with different salts share nothing. `serial` makes a prompt its own past its prefix."""
        body = {"max_tokens": max_tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        if arrival.structured:
            body["response_format"] = _FORMAT
        elif self.ignore_eos:
            body["ignore_eos"] = True
        if arrival.n > 1:
            body["n"] = arrival.n
        if self.chat:
            content = " ".join(self._draw(_WORDS, arrival, salt, serial))
            return body | {"messages": [{"role": "user", "content": content}]}
        if arrival.prompts > 1:
            serials = (f"{serial} {index}" for index in range(arrival.prompts))
            return body | {"prompt": [self._draw(_TOKEN_IDS, arrival, salt, each) for each in serials]}
        return body | {"prompt": self._draw(_TOKEN_IDS, arrival, salt, serial)}

    def _draw(self, pieces: Sequence[_T], arrival: Arrival, salt: str, serial: int | str) -> list[_T]:
        count = max(1, int((arrival.prompt_tokens - self.template_tokens) / self.tokens_per_word))
        drawn: list[_T] = []
        if prefix := arrival.prefix:
            for number, part in enumerate(prefix.parts, 1):
                end = min(count, round(number * prefix.part_tokens / self.tokens_per_word))
                drawn += Random(f"{salt} part {part}").choices(pieces, k=end - len(drawn))
        return drawn + Random(f"{salt} own {serial}").choices(pieces, k=count - len(drawn))
