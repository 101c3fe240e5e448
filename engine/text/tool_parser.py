"""The streaming parser that separates a reply's tool calls from its content."""

import json
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from kvgate.engine.text import xml_parameters as xml
from kvgate.engine.text.stop_strings import StopStrings
from kvgate.engine.text.template import to_json
from kvgate.engine.text.tools import (
    CALL_ID_CHARS,
    CALL_ID_TAG,
    ToolCallDelta,
    ToolCallFormat,
    Tools,
    arguments_schema,
    new_call_id,
)

T = TypeVar("T")
_Parse = Generator[None, None, T]  # pauses whenever it has run out of text
_Call = tuple[str, str]  # its name, and its arguments in JSON

_OUTSIDE_STRINGS = frozenset('{}[]:," \t\r\n+-.0123456789Eaeflnrstu')


class ToolParser:
    """An incremental parser for one reply. Its output is the same however the text was split.

    Under a grammar a call is sure to be well formed, so its arguments go out as they come. Any other call is held until
    it is whole, and stays text if it is malformed or names no tool. Whitespace around a call is dropped. A stop string
    counts only in the content, so it never cuts a call.
    """

    def __init__(self, style: ToolCallFormat, tools: Tools, stop: Sequence[str] = ()) -> None:
        self.calls = 0
        self.may_stop = True  # false until the reply has its `min_tokens`
        self._style = style
        self._functions = {function["name"]: function for function in tools.functions}
        self._enforced = {function["name"] for function in tools.enforced}
        can_stream = tools.needs_grammar if style.tag else tools.is_forced  # with no tag, it could be an answer in JSON
        self._read_calls = self._streamed_calls if can_stream else self._buffered_calls
        self._only_calls = tools.is_forced
        self._stop = StopStrings(stop)
        self._text = ""  # what may still have to be read again, and what has not been read
        self._at = 0
        self._ended = False
        self._content: list[str] = []
        self._deltas: list[ToolCallDelta] = []
        self._reading = self._read()

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the reply."""
        return self._stop.found

    def push(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        self._text += text
        next(self._reading, None)
        content, deltas, self._content, self._deltas = self._content, self._deltas, [], []
        return "".join(content), deltas

    def flush(self) -> tuple[str, list[ToolCallDelta]]:
        """What was held back. Call it once the reply has ended, for whatever reason."""
        self._ended = True
        content, deltas = self.push("")
        return content + self._stop.flush(), deltas

    def _read(self) -> _Parse[None]:
        has_spoken = after_call = False
        while self._stop.found is None:
            self._text, self._at = self._text[self._at :], 0
            yield from self._skip(";" if after_call and not self._style.tag else "")
            gap = self._text[: self._at]
            if (self._style.follows_text or not has_spoken) and (yield from self._read_calls()):
                after_call = True
                continue
            if self._only_calls and self._ended:  # cut off before the call's name
                return
            self._at = len(gap)
            char = yield from self._next()
            text = char if after_call and not (has_spoken and char) else gap + char
            self._content.append(self._stop.push(text, may_stop=self.may_stop))
            if not char:
                return
            has_spoken, after_call = True, False

    def _streamed_calls(self) -> _Parse[bool]:
        style = self._style
        if not (yield from self._expect(style.tag)):
            return False
        yield from self._skip()
        lead, before = style.before_name.lstrip(), self.calls
        while (yield from self._expect(lead)) and (name := (yield from self._name())):
            self._begin(name, "")
            if style.syntax == "xml":
                yield from self._parameters(name, self._add_arguments, under_grammar=True)
            else:
                yield from self._object(self._add_arguments)
            yield from self._skip()
            if style.syntax != "list" or not (yield from self._lies_ahead("},")):
                yield from self._expect(style.tail)
                break
            lead = style.between
        return self.calls > before

    def _buffered_calls(self) -> _Parse[bool]:
        style = self._style
        if not (yield from self._expect(style.tag)):
            return False
        yield from self._skip()
        if style.syntax == "list":
            calls = yield from self._listed_calls()
        else:
            call = yield from (self._object_call() if style.syntax == "object" else self._named_call())
            calls = [call] if call else None
        if calls is None:
            return False
        if style.end_tag:
            yield from self._skip()
            # Some models end their turn in place of the tag.
            if (yield from self._peek()) and not (yield from self._expect(style.end_tag)):
                return False
        for name, arguments in calls:
            self._begin(name, arguments)
        return True

    def _listed_calls(self) -> _Parse[list[_Call] | None]:
        """An empty list is how SmolLM2 says that it calls nothing."""
        if not (yield from self._expect("[")):
            return None
        calls: list[_Call] = []
        while True:
            yield from self._skip(",")
            if (yield from self._expect("]")):
                return calls
            if (call := (yield from self._object_call())) is None:
                return None
            calls.append(call)

    def _object_call(self) -> _Parse[_Call | None]:
        chars: list[str] = []
        yield from self._object(chars.append)
        try:
            call = json.loads("".join(chars))
        except (ValueError, RecursionError):
            return None
        arguments = call.get("arguments", call.get("parameters", {} if self._style.tag else None))
        return self._checked(call.get("name"), arguments)

    def _named_call(self) -> _Parse[_Call | None]:
        if not (yield from self._expect(self._style.before_name.lstrip())) or not (name := (yield from self._name())):
            return None
        pieces: list[str] = []
        yield from self._skip()
        if self._style.syntax == "named":
            yield from self._object(pieces.append)
        elif not ((yield from self._parameters(name, pieces.append)) and (yield from self._expect("</function>"))):
            return None
        return self._checked(name, "".join(pieces))

    def _checked(self, name: object, arguments: Any) -> _Call | None:
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not (isinstance(name, str) and name in self._functions and isinstance(arguments, dict)):
                return None
            return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
        except (ValueError, RecursionError):
            return None

    def _name(self) -> _Parse[str | None]:
        """A tool's name, and all that comes between it and the arguments."""
        after, is_mistral = self._style.after_name, self._style.syntax == "named"
        name = yield from self._until("[{" if is_mistral else after[0])
        if name not in self._functions:
            return None
        if is_mistral:
            if (yield from self._accept(CALL_ID_TAG)):
                for _ in range(CALL_ID_CHARS):
                    yield from self._next()
            yield from self._accept(after)  # Magistral may leave it out
        elif not (yield from self._expect(after.removesuffix("\n"))):
            return None
        return name

    def _parameters(self, tool: str, take: Callable[[str], None], *, under_grammar: bool = False) -> _Parse[bool]:
        """Turns XML parameters into a JSON object. False if they are cut off."""
        schema = arguments_schema(self._functions[tool])
        listed, separator = xml.listed_parameters(schema), ""
        is_held = under_grammar and tool in self._enforced and xml.is_plain(schema)
        end = f"\n{xml.END}" if under_grammar else xml.END
        take("{")
        yield from self._skip()
        while (yield from self._accept(xml.START)):
            key = yield from self._until(">")
            yield from self._expect(">")
            yield from self._expect("\n")
            take(f"{separator}{to_json(key)}: ")
            parameter, chars = xml.Parameter(listed.get(key), schema), []
            streams = under_grammar and parameter.types == {"string"} and (parameter.is_bare or not is_held)
            take('"' if streams else "")
            while not (yield from self._accept(end)):
                if not (char := (yield from self._next())):
                    return False
                if streams:
                    take(to_json(char)[1:-1])
                else:
                    chars.append(char)
            text = "".join(chars) if under_grammar else "".join(chars).removesuffix("\n")
            take('"' if streams else text if is_held and not parameter.is_bare else parameter.as_json(text))
            separator = ", "
            yield from self._skip()
        if is_whole := (yield from self._lies_ahead("</")):
            take("}")
        return is_whole

    def _begin(self, name: str, arguments: str) -> None:
        self._content.append(self._stop.flush())
        self._deltas.append(ToolCallDelta(self.calls, new_call_id(), name, arguments))
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        last = self._deltas.pop() if self._deltas else ToolCallDelta(self.calls - 1, None, None, "")
        self._deltas.append(last._replace(arguments=last.arguments + text))

    def _object(self, take: Callable[[str], None]) -> _Parse[None]:
        """Up to the end of a JSON object, or to the first character that cannot be part of one."""
        if (yield from self._peek()) != "{":
            return
        depth, in_string, escaped = 0, False, False
        while (char := (yield from self._peek())) and (in_string or char in _OUTSIDE_STRINGS):
            self._at += 1
            take(char)
            if in_string:
                in_string, escaped = escaped or char != '"', not escaped and char == "\\"
            else:
                in_string, depth = char == '"', depth + (char == "{") - (char == "}")
                if not depth:
                    return

    def _expect(self, words: str) -> _Parse[bool]:
        for wanted in words:
            if (yield from self._peek()) != wanted:
                return False
            self._at += 1
        return True

    def _accept(self, words: str) -> _Parse[bool]:
        """Reads all of them or none."""
        if found := (yield from self._lies_ahead(words)):
            self._at += len(words)
        return found

    def _lies_ahead(self, words: str) -> _Parse[bool]:
        start = self._at
        found = yield from self._expect(words)
        self._at = start
        return found

    def _until(self, ends: str) -> _Parse[str]:
        """A word, which never goes past the end of its line."""
        start = self._at
        while (char := (yield from self._peek())) and char != "\n" and char not in ends:
            self._at += 1
        return self._text[start : self._at]

    def _skip(self, also: str = "") -> _Parse[None]:
        while (char := (yield from self._peek())) and char in f" \t\r\n{also}":
            self._at += 1

    def _next(self) -> _Parse[str]:
        char = yield from self._peek()
        self._at += len(char)
        return char

    def _peek(self) -> _Parse[str]:
        """The next character, or an empty string at the reply's end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]
