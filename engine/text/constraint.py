"""Structured-output constraints as callers state them, and JSON Schema adapted to what a grammar can enforce."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote, unquote

from kvgate.engine.text.patterns import backtracking_pattern, respelt, without_assertions


class GrammarError(ValueError):
    """A constraint that cannot be enforced."""


@dataclass(frozen=True, slots=True)
class Constraint:
    """A JSON Schema, regex, choice, grammar or set of tools that a reply must match."""

    kind: Literal["json", "regex", "choice", "grammar", "calls"]
    text: str  # a regex or a grammar as it was written, and the others in JSON

    @classmethod
    def of_schema(cls, schema: Mapping[str, Any]) -> "Constraint":
        return cls("json", json.dumps(schema, ensure_ascii=False))

    @classmethod
    def of_choices(cls, choices: Sequence[str]) -> "Constraint":
        return cls("choice", json.dumps(list(choices), ensure_ascii=False))


MAX_INDENT = 20
_OPTIONS = {
    # One space, or one new line. A model that may write more can do so until max_tokens.
    "whitespace_pattern": rf"(\x20|\x0A\x20{{0,{MAX_INDENT}}})",
    # With \u, an additional key could spell a declared one and escape its schema.
    "json_allowed_escapes": 'nrbtf\\"',
}
KNOWN_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"}
_DEFINITIONS = {"$defs", "definitions"}
_NAMED_SCHEMAS = {"properties", "patternProperties", *_DEFINITIONS}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_VALUES = {"const", "enum", "multipleOf"}
_IDS = {"$id", "$anchor"}
_ENFORCED = {
    *(*_NAMED_SCHEMAS, *_SCHEMAS, *_BOUNDS, *_VALUES, *_IDS, "type", "required", "pattern", "format", "$ref"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
# No grammar can keep to these, so the finished reply is checked against them.
_CHECKED = {
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
# None of these can make a value invalid.
_NOTES = {
    *("$schema", "$comment", "title", "description", "default", "example", "examples", "deprecated", "readOnly"),
    *("writeOnly", "contentEncoding", "contentMediaType", "contentSchema", "discriminator", "nullable"),
}
# These values rule nothing out. Zod writes the first for every record.
_NEUTRAL: dict[str, tuple[object, ...]] = {"propertyNames": ({"type": "string"}, {}, True), "uniqueItems": (False,)}


@dataclass(slots=True)
class Gaps:
    """What a grammar leaves out of its schemas."""

    ignored: set[str] = field(default_factory=set)  # keywords and formats that mean nothing here
    needs_check: bool = False  # it allows texts that a schema does not, so the finished reply must be checked


def enforceable(schema: object, gaps: Gaps, *, may_overlap: bool = False) -> dict[str, Any]:
    """A copy of a schema that llguidance enforces rightly. Adds to `gaps`, and raises GrammarError.

    With `may_overlap` it takes `oneOf` as `anyOf`, for branches that llguidance cannot tell apart.
    """
    if not isinstance(schema, dict):
        raise GrammarError("A schema must be a JSON object.")
    root = json.loads(json.dumps(schema))
    for path, part in subschemas(root):
        _restate(part, root)
        if may_overlap and "oneOf" in part and isinstance(part.setdefault("allOf", []), list):
            part["allOf"].append({"anyOf": part.pop("oneOf")})
        for keyword, value in list(part.items()):
            if complaint := _complaint(keyword, value):
                raise GrammarError(f"The keyword `{keyword}` at {path} {complaint}.")
            if not _keeps(keyword, part, gaps):
                del part[keyword]
    gaps.needs_check |= may_overlap
    return {**root, "x-guidance": _OPTIONS}


def has_rules(schema: Mapping[str, Any], but: Collection[str]) -> bool:
    """Whether any keyword other than those could make a value invalid."""
    rules = (key for key in schema if key in _ENFORCED or key in _CHECKED)
    return any(key not in but and key not in _DEFINITIONS and key not in _IDS for key in rules)


def resolved(reference: object, root: Mapping[str, Any]) -> object:
    """What a `$ref` points to, if it is a path of keys within the schema."""
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: object = root
    for key in unquote(reference).split("/")[1:]:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def subschemas(schema: object, path: str = "#") -> Iterator[tuple[str, dict[str, Any]]]:
    """A schema and all those within it, each with its path."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from subschemas(item, f"{path}/{index}")
    elif isinstance(schema, dict):
        yield path, schema
        for keyword, value in schema.items():
            if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                for name, inner in value.items():
                    yield from subschemas(inner, f"{path}/{keyword}/{name}")
            elif keyword in _SCHEMAS:
                yield from subschemas(value, f"{path}/{keyword}")


def _restate(part: dict[str, Any], root: dict[str, Any]) -> None:
    """Says in other keywords what zod and pydantic write in ones that llguidance lacks."""
    if part.get("not") in ({}, True):
        part.clear()
        part["allOf"] = [False]
    if isinstance(part.get("pattern"), str):
        part["pattern"] = respelt(part["pattern"])
    if isinstance(part.get("$ref"), str):  # zod writes an id as it is, spaces and all
        part["$ref"] = quote(part["$ref"], safe="#/:?@!$&'()*+,;=%")
    if "properties" not in part and "patternProperties" not in part:
        _restate_keys(part, root)
    # A discriminator that has a default is not `required`, but pydantic cannot choose a branch without it.
    discriminator = part.get("discriminator")
    key = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if isinstance(key, str) and "oneOf" in part:
        part.setdefault("required", [key])


def _restate_keys(record: dict[str, Any], root: dict[str, Any]) -> None:
    """Holds a record's keys to `propertyNames` as they are written, which spares a 503 once the reply is over."""
    names = record.get("propertyNames")
    if isinstance(names, dict) and not has_rules(names, but={"$ref"}):
        names = resolved(names.get("$ref"), root)
    if not isinstance(names, dict):
        return
    stated, keys = ("const", [names["const"]]) if "const" in names else ("enum", names.get("enum"))
    pattern = names.get("pattern")
    if isinstance(keys, list) and all(type(key) in (str, int) for key in keys):
        keyword, keys = "properties", map(str, keys)  # pydantic lists an IntEnum's keys as numbers
    elif isinstance(pattern, str) and without_assertions(pattern) == pattern:
        keyword, keys, stated = "patternProperties", [respelt(pattern)], "pattern"
    else:
        return
    values = json.dumps(record.get("additionalProperties", True))
    record |= {keyword: {key: json.loads(values) for key in keys}, "additionalProperties": False}
    if not has_rules(names, but={"type", stated}):
        del record["propertyNames"]


def _complaint(keyword: str, value: object) -> str | None:
    if keyword in _VALUES and not _is_exact(value):
        return "holds a whole number that a 64-bit float cannot hold exactly"
    return "must be an object" if keyword in _NAMED_SCHEMAS and not isinstance(value, dict) else None


def _keeps(keyword: str, schema: dict[str, Any], gaps: Gaps) -> bool:
    """Whether llguidance is given this keyword. One that it is not goes into `gaps`, unless it says nothing."""
    value = schema[keyword]
    if keyword in _NOTES or value in _NEUTRAL.get(keyword, ()) or (keyword[:2] == "x-" and keyword != "x-guidance"):
        return False
    if keyword in _CHECKED or _is_beyond_grammar(keyword, schema):
        gaps.needs_check = True
        return False
    if keyword not in _ENFORCED:
        gaps.ignored.add(keyword)
        return False
    if keyword == "format" and isinstance(value, str) and value not in KNOWN_FORMATS:
        if "pattern" not in schema:  # where zod spells out what its own formats mean
            gaps.ignored.add(f"format.{value}")
        return False
    if keyword == "pattern" and isinstance(value, str) and (wider := without_assertions(value)) != value:
        schema[keyword], gaps.needs_check = wider, True
        if backtracking_pattern(value) is None:
            gaps.ignored.add(keyword)
    return True


def _is_beyond_grammar(keyword: str, schema: dict[str, Any]) -> bool:
    value = schema[keyword]
    if keyword in _BOUNDS:  # as those of a 64-bit type are
        return isinstance(value, int | float) and not (abs(value) < 2**63 and _is_exact(value))
    if keyword == "minProperties" and isinstance(value, int) and schema.get("additionalProperties") is not False:
        required = schema.get("required")
        return value > max(1, len(required) if isinstance(required, list) else 0)  # a repeated key would count twice
    return False


def _is_exact(value: object) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or (abs(value) < 2**63 and float(value) == value)
