"""Chat templates, run in Jinja's sandbox as transformers runs them."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from math import inf
from time import perf_counter
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2 import meta, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.text.template_inputs import EFFORT, PLAIN, Definitions, Message, TemplateOptions

MAX_RENDERED_CHARS = 4 << 20  # of a chat with template variables, which a template may repeat for every message
_OWN_INPUTS = {"messages", "tools", "add_generation_prompt"}
_MAX_COMPLAINT_CHARS = 300
_OF_DICT = frozenset(dir(dict))
_OF_LOOP = ("first", "last", "index", "index0")
# Python, to go before and after the code of the object that is looked into.
_KEY = "({it}[{name!r}] if type({it} := ", ") is dict and {name!r} in {it} else environment.{method}({it}, {name!r}))"
_PLACE = "({it}.{name} if type({it} := ", ") is LoopContext else environment.{method}({it}, {name!r}))"
_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)  # `re` is quick to find a literal that is rare
_EXPONENT = re.compile(b"0e[-0]")
_TINY = re.compile(rb"0\.0000")
_decode_raw_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_TOO_LONG = f"With these template variables, the model's chat template writes over {MAX_RENDERED_CHARS} characters."

# By `perf_counter`. Once it has passed, a template raises TimeoutError at its next turn of a loop or call of a macro.
render_deadline_s = ContextVar("render_deadline_s", default=inf)


class ChatError(ValueError):
    """A conversation that the model's template cannot render."""


class ChatTemplate:
    """A model's compiled chat template."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        sandbox = _BoundedSandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        sandbox.filters["tojson"] = to_json
        sandbox.globals.update(named_tokens, raise_exception=self._complain, strftime_now=_format_now)
        try:
            self._template = sandbox.from_string(source)
            names = meta.find_undeclared_variables(sandbox.parse(source)) - sandbox.globals.keys() - _OWN_INPUTS
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"The model's chat template does not compile, at line {error.lineno}: {error.message} "
                "Put a working one in chat_template.jinja."
            ) from error
        self._template.globals = dict(self._template.globals)  # a ChainMap is slow to copy, as each render does
        # A special token that this model lacks must stay undefined.
        self._variables = frozenset(name for name in names if not name.endswith("_token"))

    def takes(self, name: str, value: object) -> bool:
        """Whether a request's variable reaches the template. None replaces what kvgate itself gives it.

        Agents send an effort to every model, so a level that the template refuses is left out.
        """
        return name in self._variables and (name != EFFORT or self.probe({name: value}) is not None)

    def probe(self, variables: Mapping[str, Any]) -> str | None:
        """The shortest chat, as it is rendered with these variables. None if the template fails on it."""
        try:
            return self._run([{"role": "user", "content": "?"}], None, variables, add_generation_prompt=True)
        except ChatError:
            return None

    def render(
        self, messages: Sequence[Message], tools: Definitions | None = None, options: TemplateOptions = PLAIN
    ) -> str:
        """The conversation, up to where the assistant's reply begins."""
        variables = {name: value for name, value in options.variables.items() if self.takes(name, value)}
        if not options.is_prefilled:
            return self._run(messages, tools, variables, add_generation_prompt=True)
        # A mark shows where the last message ends. The space behind it shows whether the template trims messages.
        *earlier, last = messages
        if last.get("tool_calls"):
            raise ChatError("The last message has tool calls, so a reply cannot go on from its text.")
        mark = str(secrets.randbits(64))
        marked = [*earlier, {**last, "content": f"{last['content']}{mark} "}]
        text, found, rest = self._run(marked, tools, variables, add_generation_prompt=False).rpartition(mark)
        if not found:
            raise ChatError("The model's chat template leaves the last message out, so a reply cannot go on from it.")
        return text if rest.startswith(" ") else text.rstrip()

    def _run(
        self,
        messages: Sequence[Message],
        tools: Definitions | None,
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
    ) -> str:
        inputs = {
            "messages": messages,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            if not variables:
                return self._template.render(inputs)
            return "".join(_bounded(self._template.generate(inputs | dict(variables))))
        except (ChatError, TimeoutError):
            raise
        except Exception as error:  # a template is a program, and what it raises may quote a message
            given = "these messages and template variables" if variables else "these messages"
            raise ChatError(f"The model's chat template fails on {given} ({type(error).__name__}).") from error

    def _complain(self, complaint: object) -> NoReturn:
        """Passes on the template's own words, up to where it begins to quote a message."""
        words = str(complaint)[:_MAX_COMPLAINT_CHARS]
        while words not in self.source:
            words = words[:-1]
        raise ChatError(f"The model's chat template refuses these messages: {words}".rstrip(": "))


class _InliningGenerator(CodeGenerator):
    """A compiler that reads a dict's key or a loop's place in line, where Jinja's would call the sandbox for it.

    It also has each block that may repeat look at the deadline.
    """

    def blockvisit(self, nodes: Iterable[nodes.Node], frame: Frame) -> None:
        if not frame.soft_frame:  # as that of an `if` is
            self.writeline("environment.check_deadline()")
        super().blockvisit(nodes, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:  # noqa: N802
        if node.attr in _OF_DICT:
            super().visit_Getattr(node, frame)
        else:
            self._write_inline(_PLACE if node.attr in _OF_LOOP else _KEY, node.node, frame, "getattr", node.attr)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:  # noqa: N802
        if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str):
            self._write_inline(_KEY, node.node, frame, "getitem", node.arg.value)
        else:
            super().visit_Getitem(node, frame)

    def _write_inline(self, code: tuple[str, str], owner: nodes.Node, frame: Frame, method: str, name: str) -> None:
        names = {"it": self.temporary_identifier(), "name": name, "method": method}
        self.write(code[0].format_map(names))
        self.visit(owner, frame)
        self.write(code[1].format_map(names))


class _BoundedSandbox(ImmutableSandboxedEnvironment):
    """A sandbox in which a request's number cannot repeat a text or a list without limit.

    A template looks into each message many times, so the commonest steps take short cuts to the same results.
    """

    code_generator_class = _InliningGenerator
    intercepted_binops = frozenset("*")

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._safe_attributes: set[tuple[type, str]] = set()

    def check_deadline(self) -> None:
        if perf_counter() > render_deadline_s.get():
            raise TimeoutError

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _OF_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (type(obj), attribute) in self._safe_attributes:
            try:
                value = getattr(obj, attribute)
            except AttributeError:
                return super().getattr(obj, attribute)
            return (callable(value) and self.wrap_str_format(value)) or value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """It depends only on the type and the name."""
        if is_safe := super().is_safe_attribute(obj, attr, value):
            self._safe_attributes.add((type(obj), attr))
        return is_safe

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(obj) is BuiltinMethodType and kwargs.keys() <= {"_loop_vars"}:
            return obj(*args)
        return super().call(context, obj, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for items, times in (left, right), (right, left):
            if isinstance(items, str | list) and isinstance(times, int) and len(items) * times > MAX_RENDERED_CHARS:
                raise ChatError(_TOO_LONG)
        return super().call_binop(context, operator, left, right)


def _bounded(pieces: Iterator[str]) -> Iterator[str]:
    chars = 0
    for piece in pieces:
        if (chars := chars + len(piece)) > MAX_RENDERED_CHARS:
            raise ChatError(_TOO_LONG)
        yield piece


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012 (jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    is_usual = not (ensure_ascii or separators or sort_keys) and (
        indent is None or (type(indent) is int and indent > 0)
    )
    if is_usual and (written := _quickly_written(value, indent or 0)):
        return written.decode()
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def each_to_json(values: Sequence[object]) -> list[str]:
    """`to_json` of each, in a third of the time if they are small."""
    if written := _quickly_written(values, 0):
        return [str(each, "utf-8") for each in _decode_raw_items(written)]
    return list(map(to_json, values))


def _quickly_written(value: object, indent: int) -> bytes | None:
    """msgspec is several times as fast as `json`, and differs only in how it writes a very large or small float."""
    try:
        written = msgspec.json.encode(value)
    except (TypeError, ValueError):
        return None
    if isinstance(value, str):
        return written
    if _TINY.search(written) or _EXPONENT.search(written.translate(_AS_ZEROS)):
        return None
    return msgspec.json.format(written, indent=indent)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
