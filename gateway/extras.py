"""The fields of an upstream's reply that kvgate does not read, and how the pieces that a stream has of them add up."""

import base64
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

Fields = dict[str, Any]

# They describe the whole reply, so each chunk of a stream repeats them.
REPLY_LABELS = ("system_fingerprint", "service_tier")
# A message's strings come in pieces, as its content does. These come whole, however often.
_WHOLE_IN_MESSAGE = frozenset({"id", "type", "format", "name", "channel", "signature", "extra_content"})


@dataclass(slots=True)
class ExtraFields:
    """What is new in one choice, by where in a reply it stands."""

    reply: Fields = field(default_factory=dict)
    choice: Fields = field(default_factory=dict)
    message: Fields = field(default_factory=dict)
    calls: dict[int, Fields] = field(default_factory=dict)  # by the call's position

    def add(self, later: "ExtraFields") -> "ExtraFields":
        """Returns itself. It keeps, and may change, the values of `later`."""
        _merge(self.reply, later.reply)
        _merge(self.choice, later.choice, joins_lists=True)
        _merge(self.message, later.message, joins_lists=True, joins_text=True)
        for position, fields in later.calls.items():
            _merge(self.calls.setdefault(position, {}), fields)
        return self


def summed(usages: Iterable[Mapping[str, Any]]) -> Fields:
    """The usage of several requests as that of one. Of values that are not numbers, the first stands."""
    total: Fields = {}
    for usage in usages:
        for name, value in usage.items():
            before = total.get(name)
            if before is None:
                total[name] = value
            elif type(before) is type(value) is dict:
                total[name] = summed((before, value))
            elif type(before) in (int, float) and type(value) in (int, float):
                with suppress(OverflowError):
                    total[name] = before + value
    return total


def _merge(fields: Fields, later: Fields, *, joins_lists: bool = False, joins_text: bool = False) -> None:
    for name, value in later.items():
        before, is_piece = fields.get(name), joins_text and name not in _WHOLE_IN_MESSAGE
        kind = type(value) if type(value) is type(before) else None
        if kind is dict:
            _merge(fields[name], value, joins_lists=joins_lists, joins_text=is_piece)
        elif kind is list and joins_lists:
            _extend(fields[name], value)
        elif kind is str and is_piece:
            fields[name] = _joined_base64(fields[name], value) if name == "data" else before + value
        elif before is None or value not in (None, ""):
            fields[name] = value


def _extend(items: list[Any], later: list[Any]) -> None:
    """A signed block of `reasoning_details` comes in pieces under one `index`, and is valid only as a whole."""
    for item in later:
        if items and _continues(items[-1], item):
            _merge(items[-1], item, joins_lists=True, joins_text=True)
        else:
            items.append(item)


def _continues(block: object, piece: object) -> bool:
    if not (isinstance(block, dict) and isinstance(piece, dict)) or piece.get("index") is None or "data" in piece:
        return False  # encrypted `data` comes whole
    is_same_block = all(block.get(name) == piece.get(name) for name in ("index", "type"))
    return is_same_block and piece.get("id") in (None, block.get("id"))


def _joined_base64(text: str, later: str) -> str:
    """Each piece of audio has padding of its own, at which a decoder would stop."""
    if text.endswith("="):
        with suppress(ValueError):
            return text[:-4] + base64.b64encode(base64.b64decode(text[-4:]) + base64.b64decode(later)).decode()
    return text + later
