"""A chat for an upstream, which would read control-token text in it as the tokens, and so as a forged turn."""

import re
from dataclasses import replace

from kvgate.engine.text.template import Message
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.openai.source import Chat

_JSON_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")


def escaped(chat: Chat, tokenizer: Tokenizer) -> Chat:
    """Equal to `chat`, unless that holds such text."""
    last, tools = len(chat.messages) - 1, chat.tools
    messages = tuple(_escaped(message, tokenizer, at == last) for at, message in enumerate(chat.messages))
    if tools and tools.may_call:
        tools = replace(tools, definitions=tuple(map(tokenizer.escape, tools.definitions)))
    return replace(chat, messages=messages, tools=tools)


def _escaped(message: Message, tokenizer: Tokenizer, is_last: bool) -> Message:
    calls = message.get("tool_calls")
    plain = {**message, "tool_calls": list(map(_spelled_out, calls))} if calls else message
    result = tokenizer.escape(plain, is_last=is_last)
    return message if result == plain else result


def _spelled_out(call: Message) -> Message:
    """Arguments that were not parsed here may be there, and JSON's escapes must not hide a spelling until then."""
    function = call["function"]
    if not isinstance(function["arguments"], str):
        return call
    return {**call, "function": {**function, "arguments": _JSON_ESCAPE.sub(_character, function["arguments"])}}


def _character(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16)) if escape[1] else "/" if escape[2] == "/" else "\\"
    return character if character.isprintable() and character not in '"\\' else escape[0]
