"""A YAML tree converted to plain data and validated by a JSON Schema, with the source position of every value."""

import re
from typing import Any

from jsonschema import Draft202012Validator

from kvgate.policies.contract.diagnostics import Code, nearest, quote, suggest
from kvgate.policies.contract.scalars import ScalarError, read_scalar
from kvgate.policies.contract.schema import Schema, keys_of
from kvgate.policies.contract.source import SourceFile, Span
from kvgate.policies.contract.tree import YamlNode

KeyPath = tuple[str | int, ...]

_EXPECTED = {"object": "a mapping", "array": "a list", "string": "text", "boolean": "true or false"}
_KEY_FORMS = {"env": "{env: NAME}", "file": "{file: PATH}", "sha256": "{sha256: DIGEST}"}
_SHORTEST_SECRET_CHARS = 8

_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}


class Document:
    """A file's validated data.

    A value that cannot be read is reported and left out of `data`, so that later checks still run on the rest.
    """

    def __init__(self, root: YamlNode, source: SourceFile, schema: Schema, kind: str) -> None:
        self.schema = schema
        self._kind = kind
        self._source = source
        self._spans: dict[KeyPath, tuple[Span, Span]] = {}  # of the key and of the value
        self._faulty: set[KeyPath] = set()
        self._holds_fault: set[KeyPath] = set()
        self._refuse_later_version(root)
        self.data: dict[str, Any] = self._read(root, self.schema, (), root.span) or {}
        for error in Draft202012Validator(self.schema).iter_errors(self.data):
            _report_violation(self, tuple(error.absolute_path), error)

    def report(self, code: Code, path: KeyPath, message: str, fix: str, *, at_key: bool = False) -> None:
        """Says nothing about a value that already has an error."""
        if path not in self._faulty:
            self._source.report(code, self._spans[path][0 if at_key else 1], message, fix)
            if code.severity == "error" and not at_key:
                self._mark_faulty(path)

    def dotted(self, path: KeyPath) -> str:
        return quote(".".join(part for part in path if isinstance(part, str))) if path else f"the {self._kind}"

    def has(self, path: KeyPath) -> bool:
        return path in self._spans

    def has_fault(self, path: KeyPath) -> bool:
        """Whether something at or below `path` was written but is wrong, so that its absence proves nothing."""
        return path in self._holds_fault

    def line(self, path: KeyPath) -> int:
        return self._spans[path][0].line

    def _mark_faulty(self, path: KeyPath) -> None:
        self._faulty.add(path)
        self._holds_fault.update(path[:length] for length in range(len(path) + 1))

    def _refuse_later_version(self, root: YamlNode) -> None:
        """A later format may mean anything, so no other complaint about it would help."""
        _, version = (root.entries or {}).get("version", (None, None))
        if version and re.fullmatch(r"([2-9]|[1-9][0-9]{1,8})(\.[0-9]+)?", version.text or ""):
            message = f"this release reads {self._kind}s of version 1, not {version.text}"
            self._source.stop(Code.UNSUPPORTED, version.span, message, "upgrade kvgate")

    def _read(self, node: YamlNode, schema: Schema, path: KeyPath, key_span: Span) -> Any:
        self._spans[path] = key_span, key_span if node.text is None else node.span
        if _may_hold_secret(path):
            self._source.keep_private(node.span.line, node.last_line)
        if isinstance(schema["type"], list):  # a single value or a mapping
            schema = schema | {"type": schema["type"][0] if node.entries is None else "object"}
        if _is_key_source(path) or (path == _redis_url_of(path) and node.entries is not None):
            return self._read_key_source(node, schema, path)
        if schema["type"] == "array":
            return self._read_list(node, schema, path, key_span)
        if schema["type"] == "object":
            if node.entries is not None or node.kind == "nothing":
                return self._read_mapping(node, schema, path)
        elif node.text is not None:
            try:
                return read_scalar(node.text, next(p for p in reversed(path) if isinstance(p, str)), schema)
            except ScalarError as error:
                self.report(error.code, path, error.message, error.fix)
                return None
        self._wrong_kind(node, schema, path)
        return {} if schema["type"] == "object" else None

    def _wrong_kind(self, node: YamlNode, schema: Schema, path: KeyPath) -> None:
        self._guard_possible_key(node, path)
        expected = _EXPECTED.get(schema["type"], "a number")
        if node.kind == "nothing":
            fix = "give it a value; an optional key can be left out instead"
        elif schema["type"] != "object":
            fix = f"write {expected} after the colon, and check the indentation below"
        elif node.items is not None:
            fix = "write its entries as `name: value`, without dashes or square brackets"
        elif path and path[-1] in schema.get("properties", ()):
            fix = "indent this key under a name"
        else:
            fix = f"write lines such as `{next(iter(schema.get('properties', ())), 'name')}: ...`"
            fix += " indented under it" if path else ""
        self.report(Code.WRONG_TYPE, path, f"{self.dotted(path)} takes {expected}, but has {node.kind}", fix)

    def _guard_possible_key(self, node: YamlNode, path: KeyPath) -> None:
        """Whatever is not understood under a tenant may be its key."""
        is_harmless = node.text is not None and len(node.text) < _SHORTEST_SECRET_CHARS
        if len(path) > 1 and path[0] == "tenants" and not is_harmless:
            self._source.keep_private(node.span.line, node.last_line)

    def _read_list(self, node: YamlNode, schema: Schema, path: KeyPath, key_span: Span) -> list[Any] | None:
        if node.kind == "nothing":
            self._wrong_kind(node, schema, path)
            return None
        values: list[Any] = []
        seen = set()
        for item in [node] if node.items is None else node.items:
            item_path = (*path, len(values))
            value = self._read(item, schema["items"], item_path, key_span if item is node else item.span)
            if value is not None and repr(value) in seen:
                self.report(Code.DUPLICATE_ITEM, item_path, f"{self.dotted(path)} lists this twice", "remove one")
            elif value is not None:
                seen.add(repr(value))
                values.append(value)
            self._faulty.discard(item_path)  # the next item takes the place of one left out
        return values

    def _read_key_source(self, node: YamlNode, schema: Schema, path: KeyPath) -> dict[str, Any] | None:
        """Nothing written here is ever quoted."""
        *others, last = places = [name for name in schema["properties"] if name in _KEY_FORMS]
        forms = f"write {', '.join(_KEY_FORMS[name] for name in others)} or {_KEY_FORMS[last]}"
        if node.text is not None:
            fix = f"{forms}, and replace the key if this file was shared"
            self.report(Code.LITERAL_KEY, path, "an API key must not be written in the contract", fix)
            return None
        options = [name for name in schema["properties"] if name not in places]
        names = [name for name in node.entries or () if name not in options]
        if len(names) != 1 or names[0] not in places:
            code = Code.UNKNOWN_KEY if len(names) == 1 else Code.WRONG_TYPE
            forms += f"; beside it may stand `{'` and `'.join(options)}`" if options else ""
            self.report(code, path, f"a secret takes exactly one of `{'`, `'.join(others)}` and `{last}`", forms)
            return None
        self._faulty.difference_update((*path, name) for name in schema["properties"])
        source = self._read_mapping(node, schema, path)
        return source if names[0] in source else None

    def _read_mapping(self, node: YamlNode, schema: Schema, path: KeyPath) -> dict[str, Any]:
        values = {}
        for key, (key_span, child) in (node.entries or {}).items():
            child_schema = schema["additionalProperties"] or schema["properties"].get(key)
            if child_schema is None:
                meant = self._unknown_key(key, key_span, child, schema, path)
                if meant is not None and meant not in (node.entries or {}):
                    self._mark_faulty((*path, meant))  # so that it is not reported as missing too
            elif (value := self._read(child, child_schema, (*path, key), key_span)) is not None:
                values[key] = value
        return values

    def _unknown_key(self, key: str, span: Span, node: YamlNode, schema: Schema, path: KeyPath) -> str | None:
        """Reports `key`, and returns the key that was probably meant."""
        self._guard_possible_key(node, path)
        if node.kind == "nothing" and re.fullmatch("[0-9]+%?", key):
            message = "a comma inside braces ends the value, so these digits are cut off from their number"
            self._source.report(Code.AMBIGUOUS_VALUE, span, message, "write it as 2000, 2_000 or 2.5")
            return None
        meant = None
        if homes := _homes(key, path, self.schema):
            fix = f"it belongs {' or '.join(homes)}; check the indentation"
        elif (meant := nearest(key, schema["properties"])) is None and node.anchored:
            fix = "put the anchor on the first real entry that uses these values"
        elif re.match(r"\w+:\S", key):
            fix = "put a space after the colon"
        else:
            fix = suggest(key, schema["properties"])
        bare = node.kind == "nothing" and self._source.is_private(span)  # as a pasted key would be
        name = "" if bare else f" {quote(key)}"
        self._source.report(Code.UNKNOWN_KEY, span, f"unknown key{name} in {self.dotted(path)}", fix)
        return meant


def _may_hold_secret(path: KeyPath) -> bool:
    """A URL may have been written with a password or a token in it."""
    in_upstream = path[2:4] in (("upstream", "api_key"), ("upstream", "urls"))
    return path[2:3] == ("api_keys",) or in_upstream or _redis_url_of(path) is not None


def _redis_url_of(path: KeyPath) -> KeyPath | None:
    """The path of the Redis URL that this path is, or lies in."""
    if path[:3] == ("state", "redis", "url"):
        return path[:3]
    return path[:6] if path[2:6] == ("engine", "kv_cache", "shared", "url") else None


def _is_key_source(path: KeyPath) -> bool:
    return len(path) == 4 and (path[2] == "api_keys" or path[2:] == ("upstream", "api_key"))


def _homes(key: str, path: KeyPath, schema: Schema) -> list[str]:
    """Where a key of this name is valid, in the same section if there is such a place."""
    parents = [at.rpartition(".")[0] for at, _ in keys_of(schema) if at.rpartition(".")[2] == key]
    nearby = [parent for parent in parents if path and parent.partition(".")[0] == path[0]]
    return [f"under `{parent}`" if parent else "at the top level" for parent in nearby or parents]


def _report_violation(document: Document, path: KeyPath, error: Any) -> None:
    """Words a schema violation for the file's author. Types, unknown keys and repeats were reported earlier."""
    name, keyword, limit, value = document.dotted(path), error.validator, error.validator_value, error.instance
    if keyword == "required":
        for key in limit:
            if key not in value and not document.has_fault((*path, key)):
                about = error.schema["properties"][key]["description"]
                fix = f"add it: {about[0].lower()}{about[1:].rstrip('.')}"
                document.report(Code.MISSING_KEY, path, f"{name} needs `{key}`", fix, at_key=True)
    elif keyword in _BOUNDS:
        fix = f"write a number that is {_BOUNDS[keyword]} {limit}"
        if "quotas" in path[2:] and keyword != "maximum":
            fix = "no request could pass this quota; raise it, or leave the key out for no limit"
        document.report(Code.OUT_OF_RANGE, path, f"{name} must be {_BOUNDS[keyword]} {limit}, not {value}", fix)
    elif keyword == "enum":
        fix = suggest(str(value), limit) if len(limit) > 1 else f"write `{limit[0]}`, or remove the key"
        document.report(Code.INVALID_VALUE, path, f"{name} cannot be {quote(value)}", fix)
    elif keyword == "pattern":
        fix = error.schema["patternErrorMessage"]
        if error.schema_path[-2] == "propertyNames":
            document.report(Code.INVALID_VALUE, (*path, value), f"{quote(value)} is not a valid name", fix, at_key=True)
        else:
            shown = "this value" if _may_hold_secret(path) else quote(value)
            document.report(Code.INVALID_VALUE, path, f"{name} cannot be {shown}", fix)
    elif keyword == "maxLength":
        document.report(Code.OUT_OF_RANGE, path, f"{name} is too long", f"use at most {limit} characters")
    elif keyword == "maxProperties":
        message = f"{name} has {len(value)} entries, and the limit is {limit}"
        document.report(Code.OUT_OF_RANGE, path, message, "merge or remove some")
    elif not document.has_fault(path):
        assert keyword in ("minItems", "minProperties", "minLength"), keyword
        fix = "add a class" if path == ("traffic_classes",) else "fill it in, or remove the key to get its default"
        document.report(Code.OUT_OF_RANGE, path, f"{name} is empty", fix)
