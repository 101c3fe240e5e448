"""The parts of a message's content: texts, and media such as images.

A turn's `content` is always one string, which holds all of its text. A turn that came as several parts, or with media,
also has `parts`, in the shape of OpenAI's chats. An upstream is sent those, since servers differ in how they join them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvgate.engine.text.template_inputs import Message

Part = Mapping[str, Any]

GATEWAY_KEYS = ("parts", "is_developer")  # of a turn; no template or server is shown them


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def text_of(parts: Iterable[Part]) -> str:
    return "\n".join([part["text"] for part in parts if part["type"] == "text"])


def media_in(messages: Iterable[Message]) -> list[Part]:
    return [part for message in messages if "parts" in message for part in message["parts"] if part["type"] != "text"]


def functions_in(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """The name and the arguments of each tool call."""
    return [call["function"] for message in messages if "tool_calls" in message for call in message["tool_calls"]]


def contents_and_others(messages: Sequence[Message]) -> tuple[list[str], list[Any]]:
    """The text of each, and their other values but for their parts. Nearly all of a long chat is in the first."""
    keys = set[str]().union(*messages) - {"role", "content", "parts"}
    others = [[message[key] for message in messages if key in message] for key in keys]
    return [message["content"] for message in messages], others


def source_of(media: Part) -> str:
    """Its URL, or its bytes in base64."""
    fields: Mapping[str, str] = media[media["type"]]
    return fields.get("url") or fields.get("data") or fields.get("file_data") or ""


def all_bare(messages: Iterable[Message]) -> list[Message]:
    return [bare(each) if "parts" in each or "is_developer" in each else each for each in messages]


def bare(message: Message) -> Message:
    """Without the gateway's own keys."""
    return {key: value for key, value in message.items() if key not in GATEWAY_KEYS}
