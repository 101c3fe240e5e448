"""The check of a text against a caller's schema or regex. Nothing bounds its time, so it runs in a `Sandbox`.

Patterns and formats are matched by llguidance, so they mean what they do on an engine. A server may take a rule that
cannot be read here. Such a rule rejects nothing, since a reply must fail only for what is surely wrong with it.
"""

import json
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from ipaddress import IPv6Address
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from kvgate.engine.text.constraint import Constraint, GrammarError, subschemas
from kvgate.engine.text.grammar import string_matcher, text_matcher

Errors = Iterator[ValidationError]

NOT_JSON, NO_MATCH = "It is not JSON", "It does not match"  # the flaws that a part of a good text has too

# ISO 8601's, as pydantic writes them. llguidance has RFC 3339's, with no sign, no fraction and no skipped unit.
_DURATION = re.compile(r"-?P(?!$)(#Y)?(#M)?(#W)?(#D)?(T(?!$)(#H)?(#M)?(#S)?)?".replace("#", "[0-9]+([.,][0-9]+)?"))
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,20}")


def flaw_in(constraint: Constraint, text: str) -> str:
    """Empty if there is none. It quotes neither of them, since an operator may read it."""
    if constraint.kind == "regex":
        try:
            matches = text_matcher(constraint)
        except GrammarError:
            return ""
        return "" if matches(text) or matches(text.lstrip()) else NO_MATCH  # space may follow its reasoning
    try:
        value = json.loads(text, parse_constant=_refuse)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # as 1e999 and half a surrogate pair do not
    except ValueError:
        return NOT_JSON
    _matcher.cache_clear()  # so that its speed tells nothing of another tenant's patterns
    try:
        schema = _in_latest_draft(json.loads(constraint.text))
        error = next(_Validator(schema, registry=Registry()).iter_errors(value), None)  # this registry fetches nothing
    except (MemoryError, RecursionError):
        raise
    except Exception:  # on a schema that is not valid, jsonschema may raise anything
        return ""
    return "" if error is None else f"It breaks the schema's `{error.validator or 'false'}`"


@cache
def _matcher(keyword: str, rule: str) -> Callable[[str], object]:
    if keyword == "format" and rule in ("duration", "ipv6"):
        return _DURATION.fullmatch if rule == "duration" else _is_ipv6
    try:
        return string_matcher(keyword, rule)
    except GrammarError:
        return lambda text: True


def _is_ipv6(text: str) -> bool:
    """llguidance lacks the forms that end in an IPv4 address."""
    try:
        return IPv6Address(text).scope_id is None
    except ValueError:
        return False


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _in_latest_draft(schema: dict[str, Any]) -> dict[str, Any]:
    """Changes `schema`. Callers write any draft's keywords, and OpenAPI's, whichever they name."""
    for _, part in list(subschemas(schema)):
        part.pop("$schema", None)
        if isinstance(part.get("items"), list):
            part["prefixItems"], part["items"] = part["items"], part.get("additionalItems", True)
        for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
                part[flag] = part[bound]
        if part.get("nullable") is True and isinstance(part.get("type"), str):
            part["type"] = [part["type"], "null"]
            if isinstance(part.get("enum"), list):
                part["enum"].append(None)
    return schema


def _pattern(validator: Any, pattern: str, value: object, schema: Any) -> Errors:
    if isinstance(value, str) and not _matcher("pattern", pattern)(value):
        yield ValidationError("")


def _format(validator: Any, name: str, value: object, schema: Any) -> Errors:
    if isinstance(value, str) and not _matcher("format", name)(value):
        yield ValidationError("")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: object, schema: Any) -> Errors:
    for key, item in value.items() if isinstance(value, dict) else ():
        for pattern, inner in patterns.items():
            if _matcher("pattern", pattern)(key):
                yield from validator.descend(item, inner)


def _additional_properties(validator: Any, inner: Any, value: object, schema: Any) -> Errors:
    listed, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key, item in value.items() if isinstance(value, dict) else ():
        if key not in listed and not any(_matcher("pattern", pattern)(key) for pattern in patterns):
            yield from [ValidationError("")] if inner is False else validator.descend(item, inner)


def _property_names(validator: Any, names: Any, value: object, schema: Any) -> Errors:
    """Pydantic describes keys that are whole numbers as numbers."""
    for key in value if isinstance(value, dict) else ():
        if not (_fits(validator, names, key) or (_WHOLE_NUMBER.fullmatch(key) and _fits(validator, names, int(key)))):
            yield ValidationError("")


def _fits(validator: Any, branch: Any, value: object) -> bool:
    """Stops at the first error. jsonschema gathers them all, which on a tree takes exponential time."""
    return next(validator.descend(value, branch), None) is None


def _any_of(validator: Any, branches: list[Any], value: object, schema: Any) -> Errors:
    if not any(_fits(validator, branch, value) for branch in branches):
        yield ValidationError("")


def _one_of(validator: Any, branches: list[Any], value: object, schema: Any) -> Errors:
    if sum(_fits(validator, branch, value) for branch in branches) != 1:
        yield ValidationError("")


def _multiple_of(validator: Any, step: float, value: object, schema: Any) -> Errors:
    """In decimal, where 0.3 is a multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("")


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "format": _format,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "propertyNames": _property_names,
        "anyOf": _any_of,
        "oneOf": _one_of,
        "multipleOf": _multiple_of,
    },
)
