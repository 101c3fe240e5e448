"""Runs the JSON Schema over a document, and words what it finds for the contract's author."""

from typing import Any

from jsonschema import Draft202012Validator

from kvgate.policies.contract.diagnostics import Code, quote, suggest
from kvgate.policies.contract.document import Document, KeyPath, may_hold_secret

_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}


def check_constraints(document: Document) -> None:
    for error in Draft202012Validator(document.schema).iter_errors(document.data):
        _report(document, tuple(error.absolute_path), error)


def _report(document: Document, path: KeyPath, error: Any) -> None:
    """The document has already settled types, unknown keys and repeated items."""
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
            shown = "this value" if may_hold_secret(path) else quote(value)
            document.report(Code.INVALID_VALUE, path, f"{name} cannot be {shown}", fix)
    elif keyword == "maxProperties":
        message = f"{name} has {len(value)} entries, and the limit is {limit}"
        document.report(Code.OUT_OF_RANGE, path, message, "merge or remove some")
    elif not document.has_fault(path):
        assert keyword in ("minItems", "minProperties", "minLength"), keyword
        fix = "add a class" if path == ("traffic_classes",) else "fill it in, or remove the key to get its default"
        document.report(Code.OUT_OF_RANGE, path, f"{name} is empty", fix)
