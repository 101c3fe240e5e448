"""Tool support in a chat template: the format that it has, or a prompt that stands in for one."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from kvgate.engine.text import smollm2
from kvgate.engine.text.template import ChatError, ChatTemplate, to_json
from kvgate.engine.text.template_inputs import Definitions, Message, TemplateOptions
from kvgate.engine.text.tools import (
    CALL_ID_CHARS,
    CALL_ID_TAG,
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_LIST,
    PROMPTED,
    QWEN3_CODER,
    SMOLLM2,
    ToolCallFormat,
)

_RESULT_TAG, _RESULT_END_TAG = "<tool_response>", "</tool_response>"
TAGS = (HERMES.tag, HERMES.end_tag, _RESULT_TAG, _RESULT_END_TAG)
_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, write its name and its arguments as JSON, like this:\n{call}\n"
    f"Its result comes back between {_RESULT_TAG} and {_RESULT_END_TAG}."
)
_TEMPLATE_FORMATS = (HERMES, LLAMA3, QWEN3_CODER, MISTRAL, MISTRAL_LIST)
_QUESTION = {"role": "user", "content": "?"}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}
_PROBE_CALL = {"id": "probe0001", "type": "function", "function": {"name": "probe_call", "arguments": {}}}
_PROBE_CHAT = (
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "content": "probe_result", "tool_call_id": _PROBE_CALL["id"]},
)


class ToolTemplate:
    """A chat template, probed for tool support. What it cannot render is written into the messages, Hermes style."""

    def __init__(self, template: ChatTemplate, config: Mapping[str, Any]) -> None:
        """`config` is the model's config.json."""
        self._template = template
        self._config = config

    @cached_property
    def call_format(self) -> ToolCallFormat:
        return self._own_format or (SMOLLM2 if smollm2.was_taught(self._config, self._try([_QUESTION])) else PROMPTED)

    def render(
        self, messages: Sequence[Message], tools: Definitions | None, options: TemplateOptions, *, must_call: bool
    ) -> str:
        render = partial(self._template.render, options=options)
        if not tools and not any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            return render(messages)
        if self.call_format is SMOLLM2:
            return render(smollm2.as_questions(messages, tools, must_call=must_call))
        if call_format := self._own_format:
            if call_format.tag == MISTRAL.tag:
                messages = list(map(_with_mistral_ids, messages))
            return render(messages if call_format.writes_several else _one_call_each(messages), tools)
        if not tools:
            return render(messages if self._shows_history else _calls_as_text(messages))
        return render(self._instructed(_calls_as_text(messages), tools))

    @cached_property
    def _own_format(self) -> ToolCallFormat | None:
        text = "".join(self._try(_PROBE_CHAT, [_PROBE_TOOL]).split()).replace(f"{CALL_ID_TAG}{_PROBE_CALL['id']}", "")
        if "probe_tool" not in text or "probe_result" not in text:
            return None
        return next((each for each in _TEMPLATE_FORMATS if "".join(each.head("probe_call").split()) in text), None)

    @cached_property
    def _shows_history(self) -> bool:
        text = self._try(_PROBE_CHAT)
        without_calls = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in _PROBE_CHAT]
        return "probe_result" in text and text != self._try(without_calls)

    @cached_property
    def _shows_system(self) -> bool:
        return "probe_system" in self._try([{"role": "system", "content": "probe_system"}, _QUESTION])

    def _try(self, messages: Sequence[Message], tools: Definitions | None = None) -> str:
        try:
            return self._template.render(messages, tools)
        except ChatError:
            return ""

    def _instructed(self, messages: list[Message], tools: Definitions) -> list[Message]:
        example = f'{HERMES.head("the_name")}{{"an_argument": "its value"}}{HERMES.tail}'
        words = _INSTRUCTIONS.format(tools="\n".join(to_json(tool["function"]) for tool in tools), call=example)
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{words}"}, *rest]
        if self._shows_system:
            return [{"role": "system", "content": words}, *messages]
        return [{**first, "content": f"{words}\n\n{first['content']}"}, *rest]


def _calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Calls become the assistant's text, and each run of results one turn of the user's."""
    turns: list[tuple[Message, list[str]]] = []
    after_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"{_RESULT_TAG}\n{content}\n{_RESULT_END_TAG}"
        if after_result and role in ("tool", "user"):  # some templates want the speakers to alternate
            turns[-1][1].append(content)
        elif role == "tool":
            turns.append(({"role": "user"}, [content]))
        else:
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [f"{HERMES.head(f['name'])}{to_json(f['arguments'])}{HERMES.tail}" for f in functions]
            turns.append(({key: value for key, value in message.items() if key != "tool_calls"}, [content, *calls]))
        after_result = role == "tool"
    return [{**message, "content": "\n".join(filter(None, parts))} for message, parts in turns]


def _with_mistral_ids(message: Message) -> Message:
    if message["role"] == "tool":
        return {**message, "tool_call_id": _mistral_id(message.get("tool_call_id", ""))}
    calls = [{**call, "id": _mistral_id(call["id"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def _mistral_id(call_id: str) -> str:
    """Mistral takes only nine letters and digits. A hash keeps ids apart that differ at either end."""
    if len(call_id) == CALL_ID_CHARS and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_CHARS]


def _one_call_each(messages: Sequence[Message]) -> list[Message]:
    """For a template that refuses several calls in a message. Each further call moves to just before its result."""
    turns: list[Message] = []
    unanswered: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool":
            turns += unanswered.pop(message.get("tool_call_id", ""), ())
        else:
            turns += [turn for waiting in unanswered.values() for turn in waiting]
            unanswered = {}
        if len(calls := message.get("tool_calls", ())) > 1:
            for call in calls:
                unanswered.setdefault(call["id"], []).append({**message, "tool_calls": [call]})
                message = {"role": "assistant", "content": ""}
        else:
            turns.append(message)
    return turns + [turn for waiting in unanswered.values() for turn in waiting]
