"""A chat's turns as an upstream is sent them, so that it builds the prompt that it would for the caller directly."""

from collections.abc import Sequence
from itertools import groupby

from kvgate.engine.text.template import to_json
from kvgate.engine.text.template_inputs import Message
from kvgate.gateway.backends.upstream.dialects import Dialect
from kvgate.gateway.prompts.parts import bare, media_in


def wire_messages(messages: Sequence[Message], dialect: Dialect) -> list[Message]:
    if dialect.is_hosted:
        messages = _media_after_results(messages)
    return [_wire_message(message, dialect) for message in messages]


def _wire_message(message: Message, dialect: Dialect) -> Message:
    if len(message) == 2 + ("tool_call_id" in message):
        return message
    sent = {**bare(message)}
    if "is_developer" in message and dialect.takes_developer:
        sent["role"] = "developer"
    # Several hosted APIs take a list only from the user.
    if "parts" in message and (not dialect.is_hosted or message["role"] == "user" or media_in([message])):
        sent["content"] = message["parts"]
    if "reasoning_content" in message:
        sent[dialect.reasoning_field] = sent.pop("reasoning_content")
    if "tool_calls" in message:
        sent["tool_calls"] = list(map(_wire_call, message["tool_calls"]))
    return sent


def _wire_call(call: Message) -> Message:
    """Its arguments were parsed for the chat template, and are text on the wire."""
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    return {**call, "function": {**call["function"], "arguments": text}}


def _media_after_results(messages: Sequence[Message]) -> list[Message]:
    """OpenAI takes only text in a tool's result, so its images follow the run of results, in a turn of the user's."""
    moved: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and (media := media_in(run)):
            run = [*map(bare, run), {"role": "user", "content": "", "parts": media}]
        moved += run
    return moved
