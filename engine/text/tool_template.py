"""Tool support in a chat template: the format that it has, or a prompt that stands in for one."""

from collections.abc import Sequence
from functools import cached_property, partial

from kvgate.engine.text.template import (
    NO_THINKING,
    PLAIN,
    ChatError,
    ChatTemplate,
    Definitions,
    Message,
    TemplateOptions,
    to_json,
)
from kvgate.engine.text.tools import HERMES, LLAMA3, PROMPTED, ToolCallFormat

_RESULT_TAG, _RESULT_END_TAG = "<tool_response>", "</tool_response>"
TAGS = (HERMES.tag, HERMES.end_tag, _RESULT_TAG, _RESULT_END_TAG)
_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, write its name and its arguments as JSON, like this:\n{call}\n"
    f"Its result comes back between {_RESULT_TAG} and {_RESULT_END_TAG}."
)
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

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @property
    def call_format(self) -> ToolCallFormat:
        return self._own_format or PROMPTED

    def render(self, messages: Sequence[Message], tools: Definitions | None, options: TemplateOptions = PLAIN) -> str:
        render = partial(self._template.render, options=options)
        if not tools and not any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            return render(messages)
        if call_format := self._own_format:
            return render(messages if call_format.writes_several else _one_call_each(messages), tools)
        if not tools:
            return render(messages if self._shows_history else _calls_as_text(messages))
        return render(self._instructed(_calls_as_text(messages), tools))

    @cached_property
    def always_thinks(self) -> bool:
        """Whether the template opens a `<think>` block even when it is told not to."""
        return self._try([_QUESTION], None, TemplateOptions(NO_THINKING)).rstrip().endswith("<think>")

    @cached_property
    def _own_format(self) -> ToolCallFormat | None:
        text = "".join(self._try(_PROBE_CHAT, [_PROBE_TOOL]).split())
        if "probe_tool" not in text or "probe_result" not in text:
            return None
        return next(
            (
                call_format
                for call_format in (HERMES, LLAMA3)
                if "".join(call_format.head("probe_call").split()) in text
            ),
            None,
        )

    @cached_property
    def _shows_history(self) -> bool:
        text = self._try(_PROBE_CHAT)
        without_calls = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in _PROBE_CHAT]
        return "probe_result" in text and text != self._try(without_calls)

    @cached_property
    def _shows_system(self) -> bool:
        return "probe_system" in self._try([{"role": "system", "content": "probe_system"}, _QUESTION])

    def _try(
        self, messages: Sequence[Message], tools: Definitions | None = None, options: TemplateOptions = PLAIN
    ) -> str:
        try:
            return self._template.render(messages, tools, options)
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
