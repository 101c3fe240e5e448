"""Arguments as Qwen3-Coder writes them: `<parameter=key>` elements, whose text only the schema gives a type.

A string is written bare, and anything else as JSON. Under a grammar, a string that bare text cannot be held to, as one
with a pattern, is JSON too. The grammar and the parser both ask `Parameter` which it is, so they cannot disagree.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from kvgate.engine.text.constraint import KNOWN_FORMATS, has_rules, resolved

Schema = Mapping[str, Any]

START, END = "<parameter=", "</parameter>"
_PYTHON = {"None": "null", "True": "true", "False": "false"}  # as the template prints them
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_BARE_RULES = {"type", "enum", "const", "minLength", "maxLength", "format"}
_OBJECT_RULES = {"type", "properties", "required", "additionalProperties"}
_MAX_PARTS = 64  # of one parameter's schema, since references may go round and the parser runs on the event loop


class Parameter:
    """One argument of a tool. Its schema may be malformed, since only an enforced one is ever checked."""

    def __init__(self, schema: object, root: Schema) -> None:
        self.branches: list[Schema] = []  # the alternatives, with references followed
        self.types: set[str] = set()
        self.is_bare = True
        waiting = [schema]
        for _ in range(_MAX_PARTS):
            if waiting:
                waiting += self._visit(waiting.pop(), root)
        self.is_bare &= not waiting and "string" in self.types and self.types <= {"string", "null"}

    def as_json(self, text: str) -> str:
        """The value that a model means by this text."""
        if not any(text in (choices(branch) or ()) for branch in self.branches):
            with suppress(ValueError, RecursionError):
                value = json.loads(_PYTHON.get(text.strip(), text))
                kind = _TYPES.get(type(value))
                fits = kind in self.types or (kind == "integer" and "number" in self.types)
                if fits or (kind and "string" not in self.types):
                    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
        return json.dumps(text, ensure_ascii=False)

    def _visit(self, part: object, root: Schema) -> Iterator[object]:
        """Yields the schemas that it stands for."""
        if not isinstance(part, dict):
            self.is_bare = False
        elif keyword := next((each for each in ("$ref", "anyOf", "oneOf", "allOf") if each in part), None):
            inner = part[keyword] if isinstance(part[keyword], list) else [resolved(part[keyword], root)]
            self.is_bare &= not has_rules(part, but={keyword}) and (keyword == "anyOf" or len(inner) == 1)
            self.types.update(_stated_types(part))
            yield from inner[:_MAX_PARTS]
        else:
            types, values = _stated_types(part), choices(part) or ()
            self.branches.append(part)
            self.types.update(types or (_TYPES.get(type(value), "string") for value in values))
            self.is_bare &= (
                bool(types or values)
                and not has_rules(part, but={"type", "enum"} if "enum" in part else _BARE_RULES)
                and not ("const" in part and has_rules(part, but={"type", "const"}))
                and str(part.get("format")) not in KNOWN_FORMATS
                and all(END not in str(value) for value in values)
            )


def choices(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _stated_types(schema: Schema) -> list[str]:
    stated = schema.get("type", [])
    return list(map(str, stated if isinstance(stated, list) else [stated]))


def listed_parameters(root: Schema) -> Schema:
    listed = _own_schema(root).get("properties")
    return listed if isinstance(listed, dict) else {}


def is_plain(root: Schema) -> bool:
    """Whether a grammar can hold a call to its schema one parameter at a time."""
    required, listed = root.get("required", []), listed_parameters(root)
    return (
        not has_rules(root, but=_OBJECT_RULES)
        and (bool(listed) or root.get("additionalProperties") is False)
        and isinstance(required, list)
        and all(str(key) in listed for key in required)
        and not any(">" in key or "\n" in key for key in listed)
    )


def _own_schema(root: Schema) -> Schema:
    """Pydantic writes a recursive model as a reference to itself."""
    target = resolved(root.get("$ref"), root)
    return target if isinstance(target, dict) else root
