"""Parsing of YAML scalars. A spelling with one meaning is accepted, and any other gets an error with a fix."""

import re
from decimal import Decimal

from kvgate.policies.contract.diagnostics import Code, quote
from kvgate.policies.contract.schema import Schema

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*(\.\d*)?|\.\d+)(e[+-]?\d{1,2})?", re.ASCII)
_MAX_NUMBER_CHARS = 40
_UNITS = {"_percent": "%", "_ms": "ms"}


class ScalarError(Exception):
    """A scalar that cannot be read as the type of its key."""

    def __init__(self, code: Code, message: str, fix: str) -> None:
        super().__init__(message)
        self.code, self.message, self.fix = code, message, fix


def read_scalar(text: str, key: str, schema: Schema) -> str | bool | int | float | Decimal:
    """`text` as the type that `schema` gives to `key`. Ranges and choices are checked later."""
    if "${" in text or "{{" in text:
        message = f"`{key}` holds a placeholder, and contracts do not expand them"
        raise ScalarError(Code.INVALID_VALUE, message, "write the value, or fill in the template before validating")
    if text[:1] in ("\u201c", "\u201d", "\u201e", "\u2018", "\u2019"):
        raise ScalarError(Code.INVALID_VALUE, f"`{key}` is in curly quotes", "use straight quotes, or none")
    if schema["type"] == "boolean":
        if text.lower() not in _BOOLEANS:
            raise ScalarError(Code.WRONG_TYPE, f"`{key}` is true or false, not {quote(text)}", "write true or false")
        return _BOOLEANS[text.lower()]
    if schema["type"] != "string":
        unit = next((unit for suffix, unit in _UNITS.items() if key.endswith(suffix)), schema.get("unit", ""))
        number = _read_number(text, key, unit)
        if "decimals" in schema:
            return _exact(number, key, schema["decimals"])
        if number == number.to_integral_value():
            return int(number)
        if schema["type"] == "integer":
            raise ScalarError(Code.WRONG_TYPE, f"`{key}` is a whole number, not {quote(text)}", "round it")
        return float(number)
    if hidden := next((char for char in text if not char.isprintable()), None):
        message = f"`{key}` holds the invisible character U+{ord(hidden):04X}"
        raise ScalarError(Code.INVALID_VALUE, message, "retype it on one line; put backslashes in single quotes")
    folded = re.sub("[- ]", "_", text.lower())
    return folded if folded in schema.get("enum", ()) or key in ("device", "sha256") else text


def _read_number(text: str, key: str, unit: str) -> Decimal:
    digits = text.lower().removesuffix(unit).rstrip()
    if len(digits) <= _MAX_NUMBER_CHARS:
        _refuse_ambiguous(digits, text)
    if len(digits) > _MAX_NUMBER_CHARS or not _NUMBER.fullmatch(digits):
        fix = "write milliseconds: 2 s is 2000" if unit == "ms" else "write digits alone, such as 64"
        if digits in ("none", "unlimited", "inf", ".inf", "off", "false", "auto"):
            fix = "an optional limit is turned off by leaving its key out"
        raise ScalarError(Code.WRONG_TYPE, f"`{key}` is a number, not {quote(text)}", fix)
    number = Decimal(digits)
    if unit == "%" and 0 < number <= 1 and not text.endswith("%"):
        fraction, percent = f"{(number * 100).normalize():f}%", f"{number.normalize():f}%"
        message = f"{quote(text)} could be a fraction ({fraction}) or a percentage ({percent})"
        raise ScalarError(Code.AMBIGUOUS_VALUE, message, f"write {fraction} or {percent}")
    return number


def _exact(amount: Decimal, key: str, decimals: int) -> Decimal:
    """Money is never a float, and equal amounts are spelled alike."""
    if 10**decimals % amount.as_integer_ratio()[1]:
        raise ScalarError(Code.OUT_OF_RANGE, f"`{key}` has more than {decimals} decimals", "round it")
    return Decimal(f"{amount.normalize() + 0:f}")


def _refuse_ambiguous(digits: str, text: str) -> None:
    if re.fullmatch(r"[+-]?0[0-9_]+", digits):
        cause = "has a leading zero, which some YAML readers take for octal"
        fix = f"write {digits.lstrip('+-0_') or 0} if it is decimal"
    elif re.fullmatch(r"[0-9][0-9.]*(,[0-9.]+)+", digits):
        cause, fix = "has a comma, which could group thousands or start decimals", "write it as 2000, 2_000 or 2.5"
    elif re.fullmatch(r"[1-9][0-9]{0,2}(\.[0-9]{3})+", digits):
        cause = "has a point that could group thousands or start decimals"
        with_decimals = f"{digits}0 or " if digits.count(".") == 1 else ""
        fix = f"write {with_decimals}{digits.replace('.', '')}"
    elif re.fullmatch(r"[0-9.]+ ?k", digits):
        cause, fix = "has a k, which could be 1000 or 1024", "write the number out, such as 32_000 or 32_768"
    else:
        return
    raise ScalarError(Code.AMBIGUOUS_VALUE, f"{quote(text)} {cause}", fix)
