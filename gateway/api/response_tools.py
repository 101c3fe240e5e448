"""The tools of the Responses API as the plain functions that a chat has, and the way back from a call.

A function in a `namespace` is called `namespace__name`. A `custom` tool, whose input is free text, becomes a function
with one string argument. Any other type is a tool that OpenAI would run, and is left out.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

from kvgate.engine.text.tools import Tools
from kvgate.gateway.api.structured import MAX_TOOLS, FunctionDefinition
from kvgate.gateway.bounded_json import load_object
from kvgate.gateway.fields import Name, Schema, invalid, known_fields, read, read_plain
from kvgate.gateway.prompts.sections import Section, Sectioned
from kvgate.policies.decisions import RefusedError

_FUNCTION_FIELDS = known_fields(FunctionDefinition)
_HARMLESS_FIELDS = {"type", "format", "defer_loading", *_FUNCTION_FIELDS}  # every tool is shown from the start
_TEXT_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}


class DeclaredTool(NamedTuple):
    """A tool as its caller knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False


class ToolList(Schema):
    allows_unknown = True
    tools: list[dict[str, Any]]


class _Namespace(ToolList):
    name: Name
    description: str = ""


class _InputFormat(Schema):
    allows_unknown = True
    syntax: Name = ""
    definition: str = ""


class _CustomTool(Schema):
    allows_unknown = True
    name: str
    description: str = ""
    format: _InputFormat | None = None


class _Choice(Schema):
    allows_unknown = True
    name: Name = ""
    namespace: Name = ""


class _FunctionChoice(_Choice, tag="function"):
    other_types = "hosted tools"


class _CustomChoice(_Choice, tag="custom"):
    pass


class _AllowedTools(Schema, tag="allowed_tools"):
    tools: list[_Choice]
    mode: Literal["auto", "required"] = "auto"


ResponseToolChoice = Literal["auto", "required", "none"] | _FunctionChoice | _CustomChoice | _AllowedTools


class ToolCatalog:
    """One request's tools, by the names that the model sees. Once it is complete, requests may share it."""

    def __init__(self) -> None:
        self.ignored: dict[str, None] = {}  # the places of what it leaves out
        self._functions: dict[str, dict[str, Any]] = {}
        self._declared: dict[str, DeclaredTool] = {}
        self._by_bare_name: defaultdict[str, list[DeclaredTool]] = defaultdict(list)

    def add(self, stated: Sequence[Mapping[str, Any]], path: str) -> None:
        """Raises RefusedError."""
        for index, tool in enumerate(stated):
            if tool.get("type") != "namespace":
                self._add(tool, f"{path}[{index}]")
                continue
            group = read(_Namespace, tool, f"{path}[{index}]")
            for place, member in enumerate(group.tools):
                # The group's description is given once, since it may be long.
                self._add(member, f"{path}[{index}].tools[{place}]", group.name, "" if place else group.description)

    @cached_property
    def definitions(self) -> Section:
        return Section([{"type": "function", "function": function} for function in self._functions.values()])

    def tools(self, choice: ResponseToolChoice, *, parallel: bool) -> Tools | None:
        """Raises RefusedError."""
        definitions: tuple[Mapping[str, Any], ...] = Sectioned.of([self.definitions]) if self._functions else ()
        named = None
        if isinstance(choice, _AllowedTools):
            allowed = {self._chosen(each) for each in choice.tools if each.name}
            definitions = tuple([each for each in definitions if each["function"]["name"] in allowed])
            choice = choice.mode
        elif isinstance(choice, _Choice):
            named, choice = self._chosen(choice), "required"
        if choice == "required" and not definitions:
            raise invalid("tool_choice", "requires a call, so it must leave a function or custom tool to call")
        return Tools(definitions, choice, named, parallel) if definitions else None

    def declared(self, name: str) -> DeclaredTool:
        """A model may leave the namespace out, as the caller's instructions do."""
        if name in self._declared:
            return self._declared[name]
        alike = self._by_bare_name.get(name, ())
        return alike[0] if len(alike) == 1 else DeclaredTool(name)

    def _chosen(self, choice: _Choice) -> str:
        tool = self.declared(function_name(choice.namespace, choice.name))
        if (name := function_name(tool.namespace, tool.name)) not in self._declared:
            raise invalid("tool_choice", "names a tool that is not in `tools`")
        return name

    def _add(self, tool: Mapping[str, Any], path: str, namespace: str = "", preface: str = "") -> None:
        kind = tool.get("type")
        if not isinstance(kind, str):
            raise invalid(f"{path}.type", "is required, and must be a string such as `function`")
        if kind == "function":  # a template prints the keys in the caller's order
            function = {key: value for key, value in tool.items() if key in _FUNCTION_FIELDS and value is not None}
        elif kind == "custom":
            function = _as_function(read(_CustomTool, tool, path))
        else:
            self.ignored[f"tools[].{kind}"] = None
            return
        if not _HARMLESS_FIELDS.issuperset(tool):
            self.ignored |= {f"tools[].{key}": None for key in tool if key not in _HARMLESS_FIELDS and tool[key]}
        definition = read_plain(FunctionDefinition, function) or read(FunctionDefinition, function, path)
        declared = DeclaredTool(definition.name, namespace, kind == "custom")
        if namespace:
            function["name"] = function_name(namespace, declared.name)
            read(FunctionDefinition, function, path)
        if preface:
            function["description"] = f"{preface}\n\n{function.get('description', '')}".rstrip()
        if (name := function["name"]) in self._functions:
            raise invalid(f"{path}.name", f"repeats `{name}`. Give each tool its own name")
        if len(self._functions) == MAX_TOOLS:
            raise invalid("tools", f"must hold at most {MAX_TOOLS} tools, counting those in namespaces")
        self._functions[name], self._declared[name] = function, declared
        self._by_bare_name[declared.name].append(declared)


def function_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """Arguments of any other form are passed on as they are, for the tool to judge."""
    with suppress(RefusedError):
        if isinstance(text := load_object(arguments).get("input"), str):
            return text
    return arguments


def _as_function(tool: _CustomTool) -> dict[str, Any]:
    notes = [tool.description, "Put the tool's text in the `input` argument."]
    if tool.format and tool.format.definition:
        notes.append(f"It must fit this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return {"name": tool.name, "description": "\n\n".join(filter(None, notes)), "parameters": _TEXT_INPUT}
