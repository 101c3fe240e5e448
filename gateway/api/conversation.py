"""A chat's `messages`, and their translation into the shape that chat templates expect."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta

from kvgate.engine.text.tools import Tools
from kvgate.gateway.bounded_json import MAX_VALUES, is_crowded, load_object
from kvgate.gateway.fields import Name, NeutralValues, Schema, invalid
from kvgate.policies.decisions import RefusedError

MAX_MESSAGES = 4096
MAX_CONTENT_PARTS = 1024  # in one message
MAX_TOOL_CALLS = 128  # in one message
MAX_PROMPT_BYTES = 2 << 20  # of text in UTF-8; the tokenizer may take 300 times as much memory


class TextPart(Schema, tag="text"):
    allows_unknown = True
    other_types = "images, audio and files"
    text: str


class RefusalPart(Schema, tag="refusal"):
    allows_unknown = True
    refusal: str


class CalledFunction(Schema):
    allows_unknown = True
    name: Name
    arguments: str = ""


class PastToolCall(Schema):
    allows_unknown = True
    id: Name
    function: CalledFunction
    type: Literal["function"] = "function"


class ChatMessage(Schema):
    """One turn of a chat."""

    unsupported: ClassVar[NeutralValues] = {"audio": (), "function_call": (), "images": ([],)}
    unchecked = ("annotations", "cache_control", "parsed", "provider_specific_fields")  # clients' notes on a past reply

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart | RefusalPart], Meta(max_length=MAX_CONTENT_PARTS)] | None = None
    refusal: Any = ""  # read only in place of `content`
    name: Name = ""
    reasoning_content: str = ""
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
        if isinstance(content, list):
            content = [part.text if isinstance(part, TextPart) else part.refusal for part in content]
        calls = [tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ()]
        return turn(
            self.role, content, name=self.name, reasoning=self.reasoning_content, calls=calls, call_id=self.tool_call_id
        )


class Image(NamedTuple):
    """A picture in a message."""

    url: str  # a `data:` URL, or one that the upstream will fetch
    detail: str = ""


def turn(
    role: str,
    content: str | Sequence[str | Image],
    *,
    name: str = "",
    reasoning: str = "",
    calls: Sequence[dict[str, Any]] = (),
    call_id: str = "",
) -> dict[str, Any]:
    """One message of a `Chat`. Templates ask whether a key is there, so an empty one is left out."""
    text = content if isinstance(content, str) else "\n".join(part for part in content if isinstance(part, str))
    message: dict[str, Any] = {"role": "system" if role == "developer" else role, "content": text}
    if name:
        message["name"] = name
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls)
    if call_id:
        message["tool_call_id"] = call_id
    return message


def tool_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """One of a turn's `calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def checked_turns(param: str, turns: Sequence[dict[str, Any]], tools: Tools | None) -> tuple[dict[str, Any], ...]:
    """The tools count towards the limit on text, since a template prints them too. Raises RefusedError."""
    texts = [str(value) for turn in turns for value in turn.values()]
    check_text_size(param, texts)
    if tools:
        check_text_size("tools", [*texts, str(tools.definitions)], f"of text together with `{param}`")
    functions = [call["function"] for turn in turns for call in turn.get("tool_calls", ())]
    if unparsed := [function for function in functions if isinstance(function["arguments"], str)]:
        _parse_arguments(param, unparsed)
    return tuple(turns)


def check_text_size(param: str, texts: Iterable[str], what: str = "of text") -> None:
    if (size := sum(map(len, map(str.encode, texts)))) > MAX_PROMPT_BYTES:
        raise invalid(param, f"must hold at most {MAX_PROMPT_BYTES} bytes {what}, not {size}")


def _parse_arguments(param: str, functions: list[dict[str, Any]]) -> None:
    """In place, since templates expect objects. Together they get the allowance of one body."""
    # No call's broken quoting may hide another's values, so quotes count for nothing here.
    if is_crowded("".join(function["arguments"] for function in functions).replace('"', "")):
        raise invalid(param, f"holds more than {MAX_VALUES} values in the arguments of its tool calls")
    for function in functions:
        with suppress(RefusedError):  # a model wrote these, and its mistakes are part of the history
            function["arguments"] = load_object(function["arguments"])
