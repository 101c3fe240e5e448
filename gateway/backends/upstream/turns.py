"""A chat's turns as an upstream is sent them, so that it builds the prompt that it would for the caller directly."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from kvgate.engine.text.template import each_to_json
from kvgate.engine.text.template_inputs import Message
from kvgate.gateway.backends.upstream.dialects import Dialect
from kvgate.gateway.prompts.parts import bare, functions_in, media_in


def wire_messages(messages: Sequence[Message], dialect: Dialect) -> list[Message]:
    if dialect.is_hosted:
        messages = _media_after_results(messages)
    # Calls' arguments were parsed for the chat template, and are text on the wire.
    parsed = [each["arguments"] for each in functions_in(messages) if type(each["arguments"]) is not str]
    written = iter(each_to_json(parsed) if parsed else ())
    return [m if len(m) == 2 + ("tool_call_id" in m) else _wire_message(m, dialect, written) for m in messages]


def _wire_message(message: Message, dialect: Dialect, arguments: Iterator[str]) -> Message:
    sent = {**message}
    if sent.pop("is_developer", False) and dialect.takes_developer:
        sent["role"] = "developer"
    # Several hosted APIs take a list only from the user.
    if (parts := sent.pop("parts", None)) and (not dialect.is_hosted or sent["role"] == "user" or media_in([message])):
        sent["content"] = parts
    if "reasoning_content" in message:
        sent[dialect.reasoning_field] = sent.pop("reasoning_content")
    if "tool_calls" in message:
        calls = sent["tool_calls"] = []
        for call in message["tool_calls"]:
            if type((function := call["function"])["arguments"]) is not str:
                call = {**call, "function": {"name": function["name"], "arguments": next(arguments)}}
            calls.append(call)
    return sent


def _media_after_results(messages: Sequence[Message]) -> list[Message]:
    """OpenAI takes only text in a tool's result, so its images follow the run of results, in a turn of the user's."""
    moved: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and (media := media_in(run)):
            run = [*map(bare, run), {"role": "user", "content": "", "parts": media}]
        moved += run
    return moved
