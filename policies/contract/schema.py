"""The JSON Schema, and where each key sits in it."""

import json
from collections.abc import Iterator
from functools import cache, reduce
from importlib.resources import files
from operator import getitem
from typing import Any

Schema = dict[str, Any]


def schema_text() -> str:
    return files("kvgate.contracts").joinpath("schema.json").read_text(encoding="utf-8")


@cache
def contract_schema() -> Schema:
    """The schema with every reference written out."""
    whole = json.loads(schema_text())
    definitions = whole.pop("$defs")

    def expand(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        inherited = expand(reduce(getitem, part["$ref"].split("/")[2:], definitions)) if "$ref" in part else {}
        return inherited | {key: expand(value) for key, value in part.items() if key != "$ref"}

    expanded: Schema = expand(whole)
    return expanded


def keys_of(schema: Schema, path: str = "") -> Iterator[tuple[str, Schema]]:
    """Every key below `schema`, by a path such as `tenants.NAME.api_keys[].env`."""
    for key, child in schema.get("properties", {}).items():
        child_path = f"{path}.{key}" if path else key
        yield child_path, child
        yield from keys_of(child, child_path)
    if named := schema.get("additionalProperties"):
        yield from keys_of(named, f"{path}.NAME")
    if items := schema.get("items"):
        yield from keys_of(items, f"{path}[]")
