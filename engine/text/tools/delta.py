"""A tool call in the pieces in which it is streamed."""

import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple


class CallDelta(NamedTuple):
    """Only a call's first piece has the id and the name, since clients join every string that is repeated."""

    position: int  # of the call in the reply
    id: str | None
    name: str | None
    arguments: str

    def as_json(self) -> dict[str, Any]:
        if self.name is None:
            return {"index": self.position, "function": {"arguments": self.arguments}}
        return {"index": self.position, **_call(self, self.arguments)}


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def whole_calls(deltas: Iterable[CallDelta]) -> list[dict[str, Any]]:
    pieces: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        pieces.setdefault(delta.position, []).append(delta)
    return [_call(call[0], "".join(delta.arguments for delta in call)) for call in pieces.values()]


def _call(first: CallDelta, arguments: str) -> dict[str, Any]:
    return {"id": first.id, "type": "function", "function": {"name": first.name, "arguments": arguments}}
