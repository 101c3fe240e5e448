"""A chat's turns as an upstream is sent them, so that it builds the prompt that it would for the caller directly."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Raw, json

from kvgate.engine.text.template import each_to_json
from kvgate.engine.text.template_inputs import Message
from kvgate.gateway.backends.upstream.dialects import Dialect
from kvgate.gateway.prompts.parts import bare, functions_in, media_in
from kvgate.gateway.prompts.sections import by_section


def wire_messages(messages: Sequence[Message], dialect: Dialect) -> list[Raw]:
    return by_section(messages, _written, dialect.is_hosted, dialect.takes_developer, dialect.reasoning_field)


def written_items(values: Sequence[Message]) -> Raw:
    """Their JSON, to stand as some of the items of a list."""
    return Raw(memoryview(json.encode(values))[1:-1])


def _written(messages: Sequence[Message], is_hosted: bool, takes_developer: bool, reasoning_field: str) -> Raw:
    if is_hosted:
        messages = _media_after_results(messages)
    # Calls' arguments were parsed for the chat template, and are text on the wire.
    parsed = [each["arguments"] for each in functions_in(messages) if type(each["arguments"]) is not str]
    arguments, wire = iter(each_to_json(parsed) if parsed else ()), list(messages)
    for at, message in enumerate(messages):
        if len(message) == 2 + ("tool_call_id" in message):
            continue
        sent = wire[at] = {**message}
        if sent.pop("is_developer", False) and takes_developer:
            sent["role"] = "developer"
        # Several hosted APIs take a list only from the user.
        if (parts := sent.pop("parts", None)) and (not is_hosted or sent["role"] == "user" or media_in([message])):
            sent["content"] = parts
        if "reasoning_content" in message:
            sent[reasoning_field] = sent.pop("reasoning_content")
        if "tool_calls" in message:
            sent["tool_calls"] = [_wire_call(call, arguments) for call in message["tool_calls"]]
    return written_items(wire)


def _wire_call(call: Message, arguments: Iterator[str]) -> Message:
    if type((function := call["function"])["arguments"]) is str:
        return call
    return {**call, "function": {"name": function["name"], "arguments": next(arguments)}}


def _media_after_results(messages: Sequence[Message]) -> list[Message]:
    """OpenAI takes only text in a tool's result, so its images follow the run of results, in a turn of the user's."""
    moved: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and (media := media_in(run)):
            run = [*map(bare, run), {"role": "user", "content": "", "parts": media}]
        moved += run
    return moved
