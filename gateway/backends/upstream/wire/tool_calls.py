"""The pieces of tool calls in an upstream's chunks. Reading a misshapen one raises."""

from typing import Any

from kvgate.engine.text.tools.delta import CallDelta, new_call_id


class Calls:
    """Numbers the calls from 0 and gives each its id and name once, whatever the server repeats or leaves out."""

    def __init__(self) -> None:
        self.count = 0
        self._open: dict[object, tuple[int, str]] = {}  # by the server's index: the position, and the id

    def read(self, piece: dict[str, Any]) -> CallDelta:
        function, index = piece.get("function") or {}, piece.get("index")
        call_id, name, arguments = map(text_of, (piece.get("id"), function.get("name"), function.get("arguments")))
        if index in self._open and not (name and call_id not in ("", self._open[index][1])):
            return CallDelta(self._open[index][0], None, None, arguments)
        if not name:
            raise ValueError
        position, call_id = self._open[index] = self.count, call_id or new_call_id()
        self.count += 1
        return CallDelta(position, call_id, name, arguments)


def text_of(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError
    return value or ""
