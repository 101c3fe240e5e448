"""Chat templates, run in Jinja's sandbox as transformers runs them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvgate.engine.checkpoint import ModelError

Message = Mapping[str, Any]  # `role`, `content` as one string, and any of `name`, `tool_calls`, `tool_call_id`
Definitions = Sequence[Mapping[str, Any]]  # of tools

NO_THINKING = {"enable_thinking": False, "thinking": False}  # the template variables of Qwen and of DeepSeek
_MAX_COMPLAINT_CHARS = 300


@dataclass(frozen=True, slots=True)
class TemplateOptions:
    """What a request tells the chat template, beside its messages and tools."""

    variables: Mapping[str, Any] = field(default_factory=dict)
    is_prefilled: bool = False  # the last message is the start of the assistant's reply


PLAIN = TemplateOptions()


class ChatError(ValueError):
    """A conversation that the model's template cannot render."""


class ChatTemplate:
    """A model's compiled chat template."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._source = source
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        sandbox.filters["tojson"] = to_json
        sandbox.globals.update(named_tokens, raise_exception=self._complain, strftime_now=_format_now)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"The model's chat template does not compile, at line {error.lineno}: {error.message} "
                "Put a working one in chat_template.jinja."
            ) from error
        self._template.globals = dict(self._template.globals)  # a ChainMap is slow to copy, as each render does

    def render(
        self, messages: Sequence[Message], tools: Definitions | None = None, options: TemplateOptions = PLAIN
    ) -> str:
        """The conversation, up to where the assistant's reply begins."""
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=True, **options.variables
            )
        except ChatError:
            raise
        except Exception as error:  # a template is a program, and what it raises may quote a message
            raise ChatError(f"The model's chat template fails on these messages ({type(error).__name__}).") from error

    def _complain(self, complaint: object) -> NoReturn:
        """Passes on the template's own words, up to where it begins to quote a message."""
        words = str(complaint)[:_MAX_COMPLAINT_CHARS]
        while words not in self._source:
            words = words[:-1]
        raise ChatError(f"The model's chat template refuses these messages: {words}".rstrip(": "))


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012 (jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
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
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
