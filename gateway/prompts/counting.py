"""The text of a chat that an upstream will render for itself.

The gateway renders such a chat only to count it, so nothing here refuses one. It tries the model's own template first,
which gives the server's very tokens. If that fails, it estimates: it rewrites the history into plain alternating turns,
which any template takes, and at worst uses ChatML. Each way writes a longer history as an extension of a shorter one,
so the prefix-cache keys still find a conversation's replica.

A media part leaves a gap in the text, since only the server knows what it comes to.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from math import inf
from time import perf_counter
from typing import NamedTuple

from kvgate.engine.text.template import ChatError, each_to_json, render_deadline_s, to_json
from kvgate.engine.text.template_inputs import PLAIN, Definitions, Message, TemplateOptions
from kvgate.engine.text.tokenizer import Tokenizer
from kvgate.gateway.generation import Chat
from kvgate.gateway.prompts.parts import Part, all_bare, bare, functions_in, media_in, text_part
from kvgate.gateway.prompts.sections import by_section
from kvgate.gateway.prompts.text_count import TextCounter
from kvgate.gateway.slow_work import QUICK_VALUES, SlowWorkError, count_values, may_leave_loop

_GAP = f"1{secrets.randbelow(10**14):014}"  # digits, which no filter of a template changes
_GAP_IN_LINES = re.compile(f"\n?{_GAP}\n?")
_SWITCHES_CHARS = 256  # clients send a few to every model, and those should leave the count exact
_QUICK_RENDER_S = 0.003
_NEW_LINE = "\n"
_QUESTION = {"role": "user", "content": "probe_text"}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}


class RenderedChat(NamedTuple):
    """A chat's text, in runs that its media parts come between."""

    runs: Sequence[str]
    media: Sequence[Part] = ()  # one fewer than the runs
    is_guess: bool = False  # at how the server renders it


class ChatCounter:
    """Renders chats for one upstream, and has their text counted. It is thread-safe."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        is_hosted: bool = False,
        is_llama_cpp: bool = False,
        server_shows_tools: Callable[[], bool] = lambda: True,
    ) -> None:
        self._server_shows_tools = server_shows_tools
        self._tokenizer = tokenizer
        self._is_hosted = is_hosted
        self._is_llama_cpp = is_llama_cpp
        self._slow_values = QUICK_VALUES  # a chat that holds as many is not begun on the event loop
        self._wants_parts = False
        self._wants_parts = not self._shows("probe_text", [_QUESTION])  # as those of some vision models do
        self._has_template = self._shows("probe_text", [_QUESTION])
        self._shows_system = self._shows("probe_system", [{"role": "system", "content": "probe_system"}, _QUESTION])
        self._shows_tools = self._shows("probe_tool", [_QUESTION], [_PROBE_TOOL])
        before_question = self._estimate([_QUESTION], None, PLAIN).partition("probe_text")[0]
        self.texts = TextCounter(tokenizer.word_counter(tokenizer.last_opener(before_question)))

    def render(self, chat: Chat) -> RenderedChat:
        """A template may take any time, so on the event loop it has a deadline.

        One of its filters cannot be stopped, but is quick on few values. The size that was too slow is remembered until
        a chat as large is quick in a thread.
        """
        is_on_loop = may_leave_loop()
        if not is_on_loop and self._slow_values == QUICK_VALUES:
            return self._rendered(chat)
        values, deadline_s = _values_in(chat), perf_counter() + _QUICK_RENDER_S
        if is_on_loop and values >= self._slow_values:
            raise SlowWorkError
        before = render_deadline_s.set(deadline_s if is_on_loop else inf)
        try:
            rendered = self._rendered(chat)
        except TimeoutError:
            self._slow_values = values
            raise SlowWorkError from None
        finally:
            render_deadline_s.reset(before)
        if values >= self._slow_values and perf_counter() < deadline_s:
            self._slow_values = QUICK_VALUES
        return rendered

    def _rendered(self, chat: Chat) -> RenderedChat:
        media = media_in(chat.messages)
        messages = list(map(_with_gaps, chat.messages)) if media else chat.messages
        tools, options = chat.tools.definitions if chat.tools else None, chat.template_options
        if self._is_llama_cpp:
            tools = tools and tuple(map(_as_llama_shows, tools))
            if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
                options = replace(options, is_prefilled=True)  # it goes on from that message without being asked to
        text = None
        if self._has_template and (self._shows_tools or not (_has_tools(chat) and self._server_shows_tools())):
            with suppress(ChatError):
                text = self._render(all_bare(messages), tools, options)
        pieces = (text or self._estimate(messages, tools, options)).split(_GAP, len(media))
        pieces += [""] * (len(media) + 1 - len(pieces))  # the template has left out a message that the server may read
        return RenderedChat(pieces, media, not text)

    def _estimate(self, messages: Sequence[Message], tools: Definitions | None, options: TemplateOptions) -> str:
        attempts = [(tools if self._shows_tools else None, options), (None, PLAIN)] if self._has_template else []
        for shown, told in attempts:
            unshown = _preamble(None if shown else tools, PLAIN if told is options else options)
            sections = [_merged(unshown, self._shows_system), *by_section(messages, _merged, self._shows_system)]
            with suppress(ChatError):
                return self._render(_alternating(sections), shown, told)
        # llama.cpp uses ChatML for a model with no template. A hosted API spends a few tokens on each turn.
        ends = ("", "\n\n") if self._is_hosted else ("<|im_start|>", "<|im_end|>\n")
        written = _written(_preamble(tools, options), *ends), *by_section(messages, _written, *ends)
        return "".join([*written, f"{ends[0]}assistant\n"])

    def _render(self, messages: Sequence[Message], tools: Definitions | None, options: TemplateOptions) -> str:
        if (template := self._tokenizer.chat_template) is None:
            return ""
        if self._wants_parts and options.is_prefilled:  # the template's own way to do this needs a string
            return self._render(messages[:-1], tools, replace(options, is_prefilled=False)) + str(
                messages[-1]["content"]
            )
        if self._wants_parts:
            messages = [{**message, "content": [text_part(message["content"])]} for message in messages]
        return _unread(options, template.source) + template.render(messages, tools, options)

    def _shows(self, word: str, messages: Sequence[Message], tools: Definitions | None = None) -> bool:
        try:
            return word in self._render(messages, tools, PLAIN)
        except ChatError:
            return False


def _values_in(chat: Chat) -> int:
    of_tools = by_section(chat.tools.definitions, count_values) if chat.tools else ()
    return sum(by_section(chat.messages, count_values)) + sum(of_tools) + count_values([chat.template_variables])


def _with_gaps(message: Message) -> Message:
    if not media_in([message]):
        return bare(message)
    lines = "\n".join([part.get("text", _GAP) for part in message["parts"]])
    return {**bare(message), "content": _GAP_IN_LINES.sub(_GAP, lines)}


def _as_llama_shows(tool: Message) -> Message:
    defaults = {"name": "", "description": "", "parameters": {}}
    return {"type": "function", "function": {key: tool["function"].get(key, v) for key, v in defaults.items()}}


def _has_tools(chat: Chat) -> bool:
    """A server may show them to its model with a template of its own, whatever the tokenizer's does."""
    return bool(chat.tools) or any("tool_calls" in message for message in chat.messages)


def _unread(options: TemplateOptions, source: str) -> str:
    """The variables that this template has no use for. The server's own may print them, so size limits must bind."""
    text = "".join([to_json(value) for name, value in options.variables.items() if name not in source])
    return text if len(text) > _SWITCHES_CHARS else ""


def _preamble(tools: Definitions | None, options: TemplateOptions) -> list[Message]:
    """What a template would probably print of these, as a system turn."""
    texts = [value for value in options.variables.values() if isinstance(value, str | list | dict)]
    lines = [*chain(*by_section(tools or (), each_to_json)), *map(to_json, texts)]
    return [{"role": "system", "content": "\n".join(lines)}] if lines else []


def _alternating(sections: Iterable[Sequence[Message]]) -> list[Message]:
    """At most one system turn, and then the user and the assistant in turn, from what `_merged` gives."""
    turns: list[Message] = []
    for some in sections:
        if some and turns and some[0]["role"] == turns[-1]["role"]:
            turns[-1:] = [{**some[0], "content": f"{turns[-1]['content']}\n\n{some[0]['content']}"}, *some[1:]]
        else:
            turns += some
    first = int(turns[0]["role"] == "system")
    if first == len(turns) or turns[first]["role"] == "assistant":
        turns.insert(first, {"role": "user", "content": ""})
    return turns


def _merged(messages: Sequence[Message], has_system: bool) -> list[Message]:
    """A turn of nothing but text for each run of one speaker. The user speaks for tools and a later system."""
    runs: list[tuple[str, list[str]]] = []
    for role, text in _spoken(messages):
        has_system &= role == "system"
        speaker = role if has_system or role == "assistant" else "user"
        if not runs or runs[-1][0] != speaker:
            runs.append((speaker, []))
        runs[-1][1].append(text)
    return [{"role": speaker, "content": "\n\n".join(texts)} for speaker, texts in runs]


def _written(messages: Sequence[Message], opening: str, closing: str) -> str:
    return "".join([f"{opening}{role}\n{text}{closing}" for role, text in _spoken(messages)])


def _spoken(messages: Sequence[Message]) -> list[tuple[str, str]]:
    """Each one's role and all of its text, with tool calls and their results in the commonest format."""
    calls, spoken = iter(each_to_json(functions_in(messages))), []
    for message in messages:
        text = message["content"]
        if message["role"] == "tool":
            text = f"<tool_response>\n{text}\n</tool_response>"
        elif "tool_calls" in message:
            for _ in message["tool_calls"]:
                text += f"{text and _NEW_LINE}<tool_call>\n{next(calls)}\n</tool_call>"
        spoken.append((message["role"], text))
    return spoken
