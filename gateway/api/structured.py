"""Tool calling and structured outputs: the request fields that constrain the form of a reply."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol

from msgspec import Meta, field

from kvgate.engine.text.constraint import Constraint
from kvgate.engine.text.tools import Tools
from kvgate.gateway.bounded_json import load_object
from kvgate.gateway.extensions import CONSTRAINT_FIELDS
from kvgate.gateway.fields import (
    Name,
    NeutralValues,
    Schema,
    check_constraint_size,
    invalid,
    known_fields,
    read,
    read_plain,
)
from kvgate.gateway.generation import Structure
from kvgate.gateway.prompts.sections import Section, Sectioned
from kvgate.policies.decisions import RefusedError

MAX_TOOLS = 1024
MAX_TOOL_NAME_CHARS = 128
MAX_CHOICES = 4096

_ANY_OBJECT = Constraint.of_schema({"type": "object"})
_TOOL_NAMES = f"1 to {MAX_TOOL_NAME_CHARS} letters, digits, spaces, underscores, hyphens, dots, colons or slashes"
_JSON_SCHEMAS = "a JSON Schema: an object, or the JSON text of one within the limits of a body"


class FunctionDefinition(Schema):
    allows_unknown = True  # `read_definitions` names them
    name: Annotated[str, Meta(pattern=r"\A[\w .:/-]+\Z", max_length=MAX_TOOL_NAME_CHARS, description=_TOOL_NAMES)]
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    strict: bool = False

    def __post_init__(self) -> None:
        if self.parameters.get("type") not in (None, "object"):
            raise invalid("parameters", "must be the schema of an object")


class FunctionTool(Schema, tag="function"):
    """One of `tools`. Its function stays a dict, because a template prints the keys in the caller's order."""

    unchecked = ("cache_control",)
    function: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not read_plain(FunctionDefinition, self.function):
            read(FunctionDefinition, self.function, "function")


class ChosenFunction(Schema):
    name: str


class NamedToolChoice(Schema, tag="function"):
    function: ChosenFunction


ToolChoice = Literal["auto", "required", "none"] | NamedToolChoice


def read_definitions(tools: Sequence[FunctionTool], ignored: Sequence[str] = ()) -> Section:
    known = known_fields(FunctionDefinition)
    functions = [{key: v for key, v in tool.function.items() if v is not None and key in known} for tool in tools]
    unknown = {key: None for tool in tools for key, v in tool.function.items() if v is not None and key not in known}
    definitions = [{"type": "function", "function": function} for function in functions]
    return Section(definitions, [*ignored, *[f"tools[].function.{key}" for key in unknown]])


def read_tools(definitions: Section | None, choice: ToolChoice, parallel: object) -> Tools | None:
    """Raises RefusedError."""
    named = None
    if isinstance(choice, NamedToolChoice):
        named, choice = choice.function.name, "required"
        if not (definitions and any(each["function"]["name"] == named for each in definitions.values)):
            raise invalid("tool_choice", "names a function that is not in `tools`")
    if definitions is None:
        if choice == "required":
            raise invalid("tool_choice", "requires a call, so `tools` must list at least one tool")
        return None
    if not isinstance(parallel, bool):
        raise invalid("parallel_tool_calls", "must be true or false")
    return Tools(Sectioned.of([definitions]), choice, named, parallel)


class TextFormat(Schema, tag="text"):
    def structure(self) -> None:
        return None


class JsonObjectFormat(Schema, tag="json_object"):
    schema: dict[str, Any] | None = None  # llama.cpp's

    def structure(self) -> Structure:
        if self.schema:
            return _of_schema("response_format", self.schema, {})
        return Structure("response_format", _ANY_OBJECT, {"type": "json_object"})


class NamedJsonSchema(Schema):
    name: Name = ""
    description: str = ""
    strict: bool = False
    schema: dict[str, Any] = field(default_factory=lambda: {"type": "object"})


class JsonSchemaFormat(Schema, tag="json_schema"):
    json_schema: NamedJsonSchema

    def structure(self) -> Structure:
        spec = self.json_schema
        notes = {"name": spec.name, "description": spec.description, "strict": spec.strict}
        return _of_schema("response_format", spec.schema, {key: value for key, value in notes.items() if value})


ResponseFormat = TextFormat | JsonObjectFormat | JsonSchemaFormat


class StructuredOutputs(Schema):
    """vLLM's `structured_outputs`."""

    unsupported: ClassVar[NeutralValues] = {"structural_tag": ()}

    json: Annotated[dict[str, Any] | str | None, Meta(description=_JSON_SCHEMAS)] = None
    regex: Annotated[str, Meta(min_length=1)] = ""
    choice: Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_CHOICES)] = ()
    grammar: Annotated[str, Meta(min_length=1)] = ""

    def __post_init__(self) -> None:
        if sum(map(bool, (self.json is not None, self.regex, self.choice, self.grammar))) != 1:
            raise invalid(None, "must have exactly one of `json`, `regex`, `choice` and `grammar`")

    def structure(self, param: str = "") -> Structure:
        """`param` is where the request states it, if not in `structured_outputs`."""
        if self.json is not None:
            param = param or "structured_outputs.json"
            return _of_schema(param, _schema_object(param, self.json), {"strict": True})
        if self.choice:
            constraint = Constraint.of_choices(self.choice)
        else:
            constraint = Constraint("regex", self.regex) if self.regex else Constraint("grammar", self.grammar)
        return Structure(param or f"structured_outputs.{constraint.kind}", constraint, None)


class _StatesStructure(Protocol):
    def structure(self) -> Structure | None: ...


def read_structure(
    response_format: _StatesStructure | None, outputs: StructuredOutputs | None, extensions: Mapping[str, Any]
) -> Structure | None:
    """`extensions` may hold a constraint under a server's own name. Raises RefusedError."""
    if not (response_format or outputs or extensions):
        return None
    stated = [each.structure() for each in (outputs, response_format) if each]
    stated += [_native_structure(name, extensions[name]) for name in CONSTRAINT_FIELDS if extensions.get(name)]
    if not (structures := [each for each in stated if each]):
        return None
    if len(structures) > 1:
        name, other = (each.param.partition(".")[0] for each in structures[:2])
        raise invalid(name, f"and `{other}` both constrain the reply. Send one")
    check_constraint_size(structures[0].param, structures[0].constraint)
    return structures[0]


def _native_structure(name: str, value: object) -> Structure:
    kind = CONSTRAINT_FIELDS[name]
    try:
        outputs = read(StructuredOutputs, {kind: value})
    except RefusedError as error:
        raise invalid(name, error.ruling.message.removeprefix(f"`{kind}` ").removesuffix(".")) from None
    return outputs.structure(name)


def _schema_object(param: str, schema: dict[str, Any] | str) -> dict[str, Any]:
    if isinstance(schema, dict):
        return schema
    check_constraint_size(param, Constraint("json", schema))
    try:
        return load_object(schema)
    except RefusedError:
        raise invalid(param, f"must be {_JSON_SCHEMAS}") from None


def _of_schema(param: str, schema: Mapping[str, Any], notes: Mapping[str, object]) -> Structure:
    response_format = {"type": "json_schema", "json_schema": {"name": "reply", **notes, "schema": schema}}
    return Structure(param, Constraint.of_schema(schema), response_format)
