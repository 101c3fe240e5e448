"""Tool calling's types: the tools of a request, the formats in which models call them, and streamed calls."""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from kvgate.engine.text.constraint import Constraint


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """The syntax in which a family of models writes a tool call."""

    name: str
    syntax: Literal["object", "list", "named", "xml"]  # after the tag: a JSON object, a list of them, a name or XML
    tag: str
    before_name: str  # from the tag on
    after_name: str  # up to the arguments
    tail: str  # from the arguments to the end
    end_tag: str = ""
    follows_text: bool = True  # else a reply is a call from its start, or not at all
    writes_several: bool = True

    @property
    def opening(self) -> str:
        return self.tag or "{"

    @property
    def between(self) -> str:
        """From one call's arguments to the next one's name."""
        if self.syntax == "list":
            return '}, {"name": "'
        return self.tail + ("\n" if self.end_tag else "") + self.tag + self.before_name

    def head(self, tool: str) -> str:
        """A call up to its arguments, as the model's template writes it."""
        return f"{self.tag}{self.before_name}{tool}{self.after_name}"


_TAG, _END_TAG, _ARGUMENTS = "<tool_call>", "</tool_call>", '", "arguments": '
HERMES = ToolCallFormat("hermes", "object", _TAG, '\n{"name": "', _ARGUMENTS, f"}}\n{_END_TAG}", _END_TAG)
# Its <|python_tag|> is a special token, so it never reaches the text.
LLAMA3 = ToolCallFormat(
    "llama3", "object", "", '{"name": "', '", "parameters": ', "}", follows_text=False, writes_several=False
)
QWEN3_CODER = ToolCallFormat("qwen3_coder", "xml", _TAG, "\n<function=", ">\n", f"</function>\n{_END_TAG}", _END_TAG)
MISTRAL = ToolCallFormat("mistral", "named", "[TOOL_CALLS]", "", "[ARGS]", "")
MISTRAL_LIST = ToolCallFormat("mistral_list", "list", MISTRAL.tag, '[{"name": "', _ARGUMENTS, "}]")  # to tokenizer v7
SMOLLM2 = ToolCallFormat("smollm2", "list", _TAG, '[{"name": "', _ARGUMENTS, f"}}]{_END_TAG}", _END_TAG)
# For a model that was taught none. Allowed several calls, it repeats its first until max_tokens.
PROMPTED = replace(HERMES, name="prompted", writes_several=False)
FORMATS = {style.name: style for style in (HERMES, LLAMA3, QWEN3_CODER, MISTRAL, MISTRAL_LIST, SMOLLM2, PROMPTED)}

CALL_ID_TAG, CALL_ID_CHARS = "[CALL_ID]", 9  # some of Mistral's models write an id after the name
# Tool calls are parsed from the text, so these must reach it even where they are special tokens.
CALL_TAGS = (_TAG, _END_TAG, MISTRAL.tag, CALL_ID_TAG, MISTRAL.after_name)

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_MAY_ADD_KEYS = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}


@dataclass(frozen=True, slots=True)
class Tools:
    """A request's `tools`, `tool_choice` and `parallel_tool_calls`."""

    definitions: tuple[Mapping[str, Any], ...]  # in OpenAI's form, which chat templates expect too
    choice: Literal["auto", "required", "none"] = "auto"
    named: str | None = None  # the one that is required
    parallel: bool = True

    @property
    def functions(self) -> list[Mapping[str, Any]]:
        """The functions that may be called."""
        return [tool["function"] for tool in self.definitions if self.named in (None, tool["function"]["name"])]

    @property
    def may_call(self) -> bool:
        return self.choice != "none"

    @property
    def is_forced(self) -> bool:
        return self.choice == "required"

    @property
    def is_strict(self) -> bool:
        return any(function.get("strict") for function in self.functions)

    @property
    def enforced(self) -> list[Mapping[str, Any]]:
        """The functions whose arguments must fit their schemas."""
        return [function for function in self.functions if self.is_forced or function.get("strict")]

    @property
    def needs_grammar(self) -> bool:
        return self.may_call and (self.is_forced or self.is_strict or not self.parallel)

    def constraint(self, style: ToolCallFormat, answer: Constraint | None) -> Constraint:
        """The constraint that enforces these tools. `answer` is the JSON Schema of a reply that calls nothing."""
        schemas: dict[str, Mapping[str, Any]] = {function["name"]: {"type": "object"} for function in self.functions}
        schemas |= {function["name"]: arguments_schema(function) for function in self.enforced}
        calls = {
            "format_name": style.name,
            "schemas": schemas,
            "forced": self.is_forced,
            "several": self.parallel and self.named is None,
            "answer": answer and json.loads(answer.text),
        }
        return Constraint("calls", json.dumps(calls))


def arguments_schema(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    if (schema := function.get("parameters")) is None:
        return _NO_ARGUMENTS
    listed, required = schema.get("properties"), schema.get("required", [])
    lists_all = isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
    return {**schema, **(_NO_ARGUMENTS if lists_all and _MAY_ADD_KEYS.isdisjoint(schema) else {"type": "object"})}


class ToolCallDelta(NamedTuple):
    """A piece of a streamed tool call. Only the first has the id and the name, since clients join repeated strings."""

    position: int  # of the call in the reply
    id: str | None
    name: str | None
    arguments: str

    def as_json(self) -> dict[str, Any]:
        if self.name is None:
            return {"index": self.position, "function": {"arguments": self.arguments}}
        return {"index": self.position, **_call(self, self.arguments)}


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def whole_calls(deltas: Iterable[ToolCallDelta]) -> list[dict[str, Any]]:
    pieces: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        pieces.setdefault(delta.position, []).append(delta)
    return [_call(call[0], "".join(delta.arguments for delta in call)) for call in pieces.values()]


def _call(first: ToolCallDelta, arguments: str) -> dict[str, Any]:
    return {"id": first.id, "type": "function", "function": {"name": first.name, "arguments": arguments}}
