"""A chat's `messages`, and their translation into the shape that chat templates expect."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta, json, to_builtins

from kvgate.engine.text.template_inputs import Message
from kvgate.engine.text.tools import Tools
from kvgate.gateway.bounded_json import MAX_VALUES, objects_among, plain_objects
from kvgate.gateway.fields import Name, NeutralValues, Schema, invalid
from kvgate.gateway.generation import MAX_PROMPT_BYTES
from kvgate.gateway.prompts.parts import (
    Part,
    contents_and_others,
    functions_in,
    media_in,
    source_of,
    text_of,
    text_part,
)
from kvgate.gateway.prompts.sections import Section, Sectioned, by_section

MAX_MESSAGES = 4096
MAX_CONTENT_PARTS = 1024  # in one message
MAX_MEDIA_PARTS = 2048  # in one chat
MAX_TOOL_CALLS = 128  # in one message

_URL = re.compile(r"data:|https?://", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]+")
_START_CHARS = 256  # enough to tell base64 from a URL
_ROLE_BYTES = len("assistant")
_MOST_REPR_GROWTH = 4  # of a value as Python prints it, over its JSON


class ContentPart(Schema):
    unchecked = ("annotations", "cache_control")  # clients' notes, which change no reply
    other_types = "other parts"


class TextPart(ContentPart, tag="text"):
    text: str


class RefusalPart(ContentPart, tag="refusal"):
    refusal: str


class MediaUrl(Schema, omit_defaults=True):
    url: str
    detail: Name = ""


class AudioData(Schema, omit_defaults=True):
    data: str
    format: Name = ""


class FileData(Schema, omit_defaults=True):
    unsupported: ClassVar[NeutralValues] = {"file_id": ()}  # it would name a file of the operator's own account
    file_data: str
    filename: Name = ""


class ImagePart(ContentPart, tag="image_url"):
    image_url: MediaUrl | str


class AudioUrlPart(ContentPart, tag="audio_url"):
    audio_url: MediaUrl


class VideoPart(ContentPart, tag="video_url"):
    video_url: MediaUrl


class AudioPart(ContentPart, tag="input_audio"):
    input_audio: AudioData


class FilePart(ContentPart, tag="file"):
    file: FileData


_AnyPart = TextPart | RefusalPart | ImagePart | AudioPart | AudioUrlPart | VideoPart | FilePart


class CalledFunction(Schema):
    unchecked = ("parsed_arguments",)
    name: Name
    arguments: str | dict[str, Any] = ""


class PastToolCall(Schema):
    unchecked = ("index", "cache_control")
    function: CalledFunction
    id: Name = ""
    type: Literal["function"] = "function"
    extra_content: dict[str, Any] | None = None  # such as Gemini's signature, which it must be sent back

    def for_template(self) -> dict[str, Any]:
        return tool_call(self.id, self.function.name, self.function.arguments, self.extra_content)


class ChatMessage(Schema):
    """One turn of a chat."""

    unsupported: ClassVar[NeutralValues] = {"audio": (), "function_call": (), "images": ([],)}
    unchecked = ("annotations", "cache_control", "parsed", "provider_specific_fields")  # clients' notes on a past reply

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_AnyPart], Meta(max_length=MAX_CONTENT_PARTS)] | None = None
    refusal: Any = ""  # read only in place of `content`
    name: Name = ""
    reasoning_content: str = ""
    reasoning: Any = ""  # vLLM's name for it; some clients put a note of their own here
    tool_calls: Annotated[list[PastToolCall], Meta(max_length=MAX_TOOL_CALLS)] | None = None
    tool_call_id: Name = ""

    def __post_init__(self) -> None:
        if self.tool_calls and self.role != "assistant":
            raise invalid("tool_calls", "belongs on an assistant message")
        if self.content is None and self.role != "assistant":
            raise invalid("content", "is required")
        if self.content is None and not isinstance(self.refusal, str):
            raise invalid("refusal", "must be a string")

    def for_template(self) -> dict[str, Any]:
        content: Any = self.refusal if self.content is None else self.content
        if type(content) is list:
            content = list(map(_plain, content))
        calls = list(map(PastToolCall.for_template, self.tool_calls)) if self.tool_calls else ()
        reasoning = self.reasoning_content or (self.reasoning if type(self.reasoning) is str else "")
        return turn(self.role, content, name=self.name, reasoning=reasoning, calls=calls, call_id=self.tool_call_id)


class Image(NamedTuple):
    """A picture in a message."""

    url: str  # a `data:` URL, or one that the upstream will fetch
    detail: str = ""


def turn(
    role: str,
    content: str | Sequence[str | Image | Part],
    *,
    name: str = "",
    reasoning: str = "",
    calls: Sequence[dict[str, Any]] = (),
    call_id: str = "",
) -> dict[str, Any]:
    """One message of a `Chat`. Templates ask whether a key is there, so an empty one is left out."""
    message: dict[str, Any] = {"role": role, "content": content}
    if not isinstance(content, str):
        parts = list(map(_part, content))
        message["content"] = text_of(parts)
        if len(parts) > 1 or (parts and parts[0]["type"] != "text"):
            message["parts"] = parts
    if role == "developer":
        message |= {"role": "system", "is_developer": True}
    if name:
        message["name"] = name
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls)
    if call_id:
        message["tool_call_id"] = call_id
    return message


def tool_call(
    call_id: str, name: str, arguments: str | dict[str, Any], extra_content: dict[str, Any] | None = None
) -> dict[str, Any]:
    """One of a turn's `calls`."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or {}}}
    return call | {"extra_content": extra_content} if extra_content else call


def checked_turns(
    param: str, turns: Sequence[dict[str, Any]], tools: Tools | None, history: Sequence[Section] = ()
) -> tuple[Message, ...]:
    """All of a chat's turns, with its `history` after the system's opening ones. Raises RefusedError.

    The limit on text counts the tools, since a template prints them too, and no media.
    """
    _check_media(param, media_in(turns) + [part for each in history for part in each.result(media_in)])
    whole: tuple[Message, ...] = tuple(turns)
    if history:
        opening = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
        whole = Sectioned.of([Section(turns[:opening]), *history, Section(turns[opening:])])
        if len(whole) > MAX_MESSAGES:
            raise invalid(param, f"must come to at most {MAX_MESSAGES} turns")
    most_of_tools = sum(by_section(tools.definitions, _most_printed)) if tools else 0
    if sum(by_section(whole, _most_text)) + most_of_tools > MAX_PROMPT_BYTES:
        texts = [str(value) for turn in whole for key, value in turn.items() if key != "parts"]
        check_text_size(param, texts)
        if tools:
            check_text_size("tools", [*texts, str(tools.definitions)], f"of text together with `{param}`")
    if unparsed := [function for function in functions_in(turns) if type(function["arguments"]) is str]:
        _parse_arguments(param, unparsed)
    return whole


def check_text_size(param: str, texts: Iterable[str], what: str = "of text") -> None:
    if (size := sum(map(len, map(str.encode, texts)))) > MAX_PROMPT_BYTES:
        raise invalid(param, f"must hold at most {MAX_PROMPT_BYTES} bytes {what}, not {size}")


def _most_text(turns: Sequence[Message]) -> int:
    contents, others = contents_and_others(turns)
    text_bytes = sum([len(text if text.isascii() else text.encode()) for text in contents])
    return text_bytes + _ROLE_BYTES * len(turns) + _most_printed(others)


def _most_printed(value: object) -> int:
    return _MOST_REPR_GROWTH * len(json.encode(value))


def _plain(part: _AnyPart) -> str | Image | Part:
    if isinstance(part, TextPart):
        return part.text
    if isinstance(part, RefusalPart):
        return part.refusal
    if isinstance(part, ImagePart) and isinstance(part.image_url, str):
        return Image(part.image_url)
    media: Part = to_builtins(part)
    return media


def _part(piece: str | Image | Part) -> Part:
    if isinstance(piece, Image):
        detail = {"detail": piece.detail} if piece.detail else {}
        return {"type": "image_url", "image_url": {"url": piece.url, **detail}}
    return text_part(piece) if isinstance(piece, str) else piece


def _check_media(param: str, media: Sequence[Part]) -> None:
    if len(media) > MAX_MEDIA_PARTS:
        raise invalid(param, f"must hold at most {MAX_MEDIA_PARTS} images and other media, not {len(media)}")
    for number, part in enumerate(media, 1):
        source = source_of(part)
        # Some servers would read a path or a `file:` URL from their own disks.
        if not (_URL.match(source) or ("url" not in part[part["type"]] and _BASE64.fullmatch(source, 0, _START_CHARS))):
            raise invalid(param, f"holds an image or other media (number {number}) that is no `data:` or http(s) URL")


def _parse_arguments(param: str, functions: list[dict[str, Any]]) -> None:
    """In place, since templates expect objects. Together they get the allowance of one body."""
    texts = [function["arguments"] for function in functions]
    if (objects := plain_objects(texts) or objects_among(texts)) is None:
        raise invalid(param, f"holds more than {MAX_VALUES} values in the arguments of its tool calls")
    for function, arguments in zip(functions, objects, strict=True):
        function["arguments"] = arguments  # still text if the model wrote it wrongly, which is part of the history
