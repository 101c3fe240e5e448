"""A chat for an upstream, which would read control-token text in it as the tokens, and so as a forged turn."""

import re
from collections.abc import Sequence
from dataclasses import replace

from kvgate.engine.text.controls import ESCAPE
from kvgate.engine.text.template_inputs import Message
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.engine.text.tools import ToolCallDelta
from kvgate.gateway.generation import Chat
from kvgate.gateway.prompts.parts import contents_and_others, functions_in, text_of, text_part
from kvgate.gateway.prompts.sections import by_section
from kvgate.gateway.slow_work import leave_loop

_QUICK_CHARS = 256 << 10  # they are searched in a few milliseconds, even if a control token could begin at each
_JSON_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")
_ESCAPE_IN_JSON = f"\\u{ord(ESCAPE):04x}"
_JSON_PIECE = re.compile(r"\\u[0-9a-f]{0,4}|\\.?|[^\\]+", re.DOTALL)


class ArgumentUnescaper:
    """A filter that takes the escapes out of tool calls. A stream may be cut inside one, spelled as `\\u2063`."""

    def __init__(self) -> None:
        self._held: dict[int, str] = {}  # by the call's position

    def feed(self, call: ToolCallDelta) -> ToolCallDelta:
        pieces = _JSON_PIECE.findall(self._held.pop(call.position, "") + call.arguments.replace(ESCAPE, ""))
        if pieces and _ESCAPE_IN_JSON[:-1].startswith(pieces[-1]):
            self._held[call.position] = pieces.pop()
        return call._replace(arguments="".join(piece for piece in pieces if piece != _ESCAPE_IN_JSON))

    def flush(self) -> list[ToolCallDelta]:
        return [ToolCallDelta(position, None, None, held) for position, held in self._held.items()]


def escaped(chat: Chat, tokenizer: Tokenizer) -> Chat:
    """`chat` itself, unless that holds such text."""
    last, tools, messages = len(chat.messages) - 1, chat.tools, chat.messages
    if any(by_section(messages, _may_need_escaping, tokenizer)):
        leave_loop()
        messages = tuple(
            _escaped(message, tokenizer, at == last) if _may_need_escaping([message], tokenizer) else message
            for at, message in enumerate(messages)
        )
    if tools and any(by_section(tools.definitions, _may_be_in_json, tokenizer)):
        leave_loop()
        tools = replace(tools, definitions=tuple(map(tokenizer.escape, tools.definitions)))
    if chat.template_variables and _may_be_in_json(chat.template_variables, tokenizer):
        leave_loop()
    pairs = [tokenizer.escape({"name": name, "value": value}) for name, value in chat.template_variables.items()]
    variables = {pair["name"]: pair["value"] for pair in pairs}
    if (messages, tools, variables) == (chat.messages, chat.tools, chat.template_variables):
        return chat
    return replace(chat, messages=messages, tools=tools, template_variables=variables)


def _may_be_in_json(value: object, tokenizer: Tokenizer) -> bool:
    return tokenizer.may_need_escaping((), value)


def _may_need_escaping(messages: Sequence[Message], tokenizer: Tokenizer) -> bool:
    texts, others = contents_and_others(messages)
    if sum(map(len, texts)) > _QUICK_CHARS:
        leave_loop()
    texts += [part["text"] for m in messages if "parts" in m for part in m["parts"] if part["type"] == "text"]
    others += [_unescaped(each["arguments"]) for each in functions_in(messages) if type(each["arguments"]) is str]
    return tokenizer.may_need_escaping(texts, others)


def _escaped(message: Message, tokenizer: Tokenizer, is_last: bool) -> Message:
    if "parts" in message:
        return _escaped_in_parts(message, tokenizer, is_last)
    calls = message.get("tool_calls")
    plain = {**message, "tool_calls": list(map(_spelled_out, calls))} if calls else message
    result = tokenizer.escape(plain, is_last=is_last)
    return message if result == plain else result


def _escaped_in_parts(message: Message, tokenizer: Tokenizer, is_last: bool) -> Message:
    """A template may join texts with nothing between them, so each is escaped as a message is. Media is not text."""
    parts, role = list(message["parts"]), message["role"]
    for at, part in enumerate(parts):
        if part["type"] == "text":
            parts[at] = text_part(
                tokenizer.escape({"role": role, **part}, is_last=is_last and at == len(parts) - 1)["text"]
            )
    rest = _escaped({key: v for key, v in message.items() if key not in ("content", "parts")}, tokenizer, is_last)
    return {**rest, "content": message["content"] if parts == message["parts"] else text_of(parts), "parts": parts}


def _spelled_out(call: Message) -> Message:
    """Arguments that were not parsed here may be there, and JSON's escapes must not hide a spelling until then."""
    function = call["function"]
    if not isinstance(function["arguments"], str):
        return call
    return {**call, "function": {**function, "arguments": _unescaped(function["arguments"])}}


def _unescaped(arguments: str) -> str:
    leave_loop()
    return _JSON_ESCAPE.sub(_character, arguments)


def _character(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16)) if escape[1] else "/" if escape[2] == "/" else "\\"
    return character if character.isprintable() and character not in '"\\' else escape[0]
