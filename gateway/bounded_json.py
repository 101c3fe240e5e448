"""JSON parsing within limits on depth and count, so that no body can exhaust memory or stall the event loop."""

import gc
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from kvgate.gateway.fields import invalid, printable_name
from kvgate.gateway.slow_work import QUICK_VALUES, leave_loop
from kvgate.policies.decisions import RefusedError

MAX_DEPTH = 32
MAX_VALUES = 200_000  # in one body; a list of whole numbers counts as one
MAX_PROMPT_IDS = 2**20
MAX_ESCAPES = 4 << 20  # they are slow to parse, and a body has room for so many only for the sake of images
_QUICK_BYTES = 1 << 20  # so short a document is built in a few milliseconds, unless it has many lists and objects
_FEW_BYTES = 32 << 10  # too short to have many
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def load_object(document: bytes | str) -> dict[str, Any]:
    """A JSON object of bounded size and depth, whose numbers are all finite and whose strings all encode."""
    if plain := plain_objects([document]):
        return plain[0]
    leave_loop()
    try:
        values = _parse(document if isinstance(document, str) else document.decode("utf-8-sig", "surrogatepass"))
    except json.JSONDecodeError as error:
        fault = error.msg.removesuffix(" at")
        raise invalid(None, f"is not valid JSON: {fault} (line {error.lineno}, column {error.colno})") from None
    except UnicodeDecodeError as error:
        raise invalid(None, f"is not valid UTF-8, at byte {error.start}") from None
    except ValueError:
        raise invalid(None, "holds a number with too many digits") from None
    except RecursionError:
        raise invalid(None, f"is nested more than {MAX_DEPTH} deep") from None
    if not isinstance(values, dict):
        raise invalid(None, "must be a JSON object")
    _check_values(values)
    return values


def is_crowded(text: str) -> bool:
    """Whether JSON text surely holds too many values, found without building them."""
    if len(text) <= MAX_VALUES:
        return False
    unescaped = _unescaped(text)
    if unescaped.count('"') > 4 * MAX_VALUES:  # two for a value and two for its key
        return True
    return _are_too_many(*_containers_and_commas(unescaped))


def objects_among(texts: Sequence[str]) -> list[dict[str, Any] | str] | None:
    """What `load_object` gives for each, or the text if it refuses. None if they hold more values than one body may."""
    leave_loop()
    found: list[dict[str, Any] | str] = list(texts)
    all_containers = all_commas = 0
    for at, text in enumerate(texts):  # each alone, so that no broken quoting hides another's values
        with suppress(RefusedError):
            found[at] = load_object(text)
            containers, commas = _containers_and_commas(_unescaped(text))
            all_containers, all_commas = all_containers + containers, all_commas + commas
        if _are_too_many(all_containers, all_commas) or is_crowded(text):
            return None
    return found


def plain_objects(documents: Sequence[bytes | str]) -> list[dict[str, Any]] | None:
    """The quick way to what `load_object` gives for each. None unless they are surely within its limits together."""
    if (size := sum(map(len, documents))) > _QUICK_BYTES:
        return None
    if size > _FEW_BYTES and (brackets := sum(map(_count_brackets, documents))) > QUICK_VALUES:
        leave_loop()
        if brackets > MAX_VALUES:
            return None
    try:  # msgspec itself refuses a number that is not finite, and half of a surrogate pair
        objects = list(map(_decode_object, documents))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    level: list[Any] = objects
    count = 0
    for _ in range(MAX_DEPTH):
        level = gc.get_referents(*level)  # all that these lists and objects hold, in one call
        if (count := count + len(level)) > MAX_VALUES:
            return None
        if count > QUICK_VALUES:
            leave_loop()
        if not level:
            return objects
    return None


def _count_brackets(document: bytes | str) -> int:
    if isinstance(document, str):
        return document.count("[") + document.count("{")
    return document.count(b"[") + document.count(b"{")


def _unescaped(text: str) -> str:
    """With no quote but those that begin and end strings."""
    return text.replace("\\\\", "").replace('\\"', "")


def _containers_and_commas(unescaped: str) -> tuple[int, int]:
    outside_strings = "".join(unescaped.split('"')[::2])
    return outside_strings.count("[") + outside_strings.count("{"), outside_strings.count(",")


def _are_too_many(containers: int, commas: int) -> bool:
    return containers > MAX_VALUES + 1 or commas > MAX_VALUES + MAX_PROMPT_IDS


def _parse(text: str) -> object:
    """The parser holds the GIL, so even in a thread a long run of it would stall every stream."""
    if len(text) <= MAX_VALUES:
        return json.loads(text)
    if text.count("\\") > MAX_ESCAPES:
        raise invalid(None, f"holds more than {MAX_ESCAPES} backslashes")
    if is_crowded(text):
        raise _too_many_values()
    # Each call into Python code lets another thread have the GIL.
    return json.loads(text, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))


def _too_many_values() -> RefusedError:
    return invalid(None, f"holds too many values: at most {MAX_VALUES}, and {MAX_PROMPT_IDS} token ids, are allowed")


def _check_values(values: dict[str, Any]) -> None:
    count = len(values)
    if count > MAX_VALUES:
        raise _too_many_values()
    for field, whole in values.items():
        level: list[Any] = [field, whole]
        depth = 1
        while level:
            inner: list[Any] = []
            for value in level:
                kind = type(value)
                if kind is str:
                    if not (value.isascii() or _encodes(value)):
                        raise invalid(printable_name(field), "holds half of a surrogate pair, which is not Unicode")
                elif kind is float:
                    if not math.isfinite(value):
                        raise invalid(printable_name(field), "holds a number that is not finite")
                elif kind is dict or kind is list:
                    if depth >= MAX_DEPTH:
                        raise invalid(printable_name(field), f"is nested more than {MAX_DEPTH} deep")
                    if kind is list and set(map(type, value)) == {int}:
                        continue
                    count += len(value)
                    if count > MAX_VALUES:
                        raise _too_many_values()
                    inner += value
                    if kind is dict:
                        inner += value.values()
            level, depth = inner, depth + 1


def _encodes(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
