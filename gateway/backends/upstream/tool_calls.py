"""The tool calls in an upstream's stream, numbered from 0 and named once, whatever the server repeats or leaves out."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from kvgate.engine.text.tools import ToolCallDelta, new_call_id
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.extra_fields import ExtraFieldReader
from kvgate.gateway.extras import Fields

MAX_CALLS = 4096
_OF_CALL = frozenset({"index", "id", "type", "function"})


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extras: Fields = field(default_factory=dict)  # until it has been passed on
    position: int | None = None  # once it has

    @property
    def has_whole_arguments(self) -> bool:
        if not (self.arguments and self.arguments[-1].rstrip()[-1:] in ("}", "")):
            return False
        try:
            json.loads("".join(self.arguments))
        except (ValueError, RecursionError):
            return False
        return True


class ToolCallReader:
    """Clients take a call's name from its first piece, so a call is held back until its name is whole."""

    __slots__ = ("_by_id", "_by_index", "_calls", "_extras", "_tool_names", "count", "unread")

    def __init__(self, tool_names: Collection[str], extras: ExtraFieldReader) -> None:
        self.count = 0  # of those passed on
        self.unread: list[ToolCallDelta] = []
        self._tool_names = tool_names
        self._extras = extras
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._by_id: dict[str, _Call] = {}

    @property
    def is_cut_off(self) -> bool:
        return any(call.arguments and not call.has_whole_arguments for call in self._calls)

    def read(self, piece: dict[str, Any]) -> str:
        """Returns what the model wrote for it."""
        function = piece.get("function") or {}
        call_id, name, arguments = text_of(piece.get("id")), text_of(function.get("name")), function.get("arguments")
        arguments = json.dumps(arguments, ensure_ascii=False) if type(arguments) is dict else text_of(arguments)
        call = self._call_of(piece.get("index"), call_id, name, arguments)
        if arguments:
            call.arguments.append(arguments)
        if not _OF_CALL.issuperset(piece):
            call.extras |= {key: value for key, value in piece.items() if key not in _OF_CALL and value is not None}
        if call.position is not None:
            if arguments or call.extras:
                self._pass_on(call, ToolCallDelta(call.position, None, None, arguments))
            return arguments
        call.id = call.id or call_id
        call.name = name if name.startswith(call.name) else call.name + name
        if call.name and (call.arguments or call.name in self._tool_names):
            self._open(call)
        return name + arguments

    def end(self) -> None:
        """Raises UpstreamError."""
        for call in self._calls:
            if call.position is None and call.name:
                self._open(call)
            elif call.position is None and call.arguments:
                raise UpstreamError(FailureKind.BROKEN, "it sent a tool call without a name")

    def _call_of(self, index: object, call_id: str, name: str, arguments: str) -> _Call:
        """Some servers give every call the same index, or none. Some give no ids, or a new one with each piece."""
        call = self._by_id.get(call_id) if index is None else None
        call = call or self._by_index.get(index) or (self._calls[-1] if index is None and self._calls else None)
        if call and name and call.name:
            if call_id and call.id:
                is_another = call_id != call.id
            else:
                is_renamed = call.position is not None and name != call.name
                is_another = is_renamed or (arguments.lstrip().startswith("{") and call.has_whole_arguments)
            call = None if is_another else call
        if call is None:
            if len(self._calls) == MAX_CALLS:
                raise UpstreamError(FailureKind.BROKEN, f"it sent more than {MAX_CALLS} tool calls")
            self._calls.append(call := _Call())
            if index is not None:
                self._by_index[index] = call
            if call_id:
                self._by_id[call_id] = call
        return call

    def _open(self, call: _Call) -> None:
        call.position, self.count = self.count, self.count + 1
        self._pass_on(call, ToolCallDelta(call.position, call.id or new_call_id(), call.name, "".join(call.arguments)))

    def _pass_on(self, call: _Call, delta: ToolCallDelta) -> None:
        self.unread.append(delta)
        if call.extras:
            self._extras.add_to_call(delta.position, call.extras)
            call.extras = {}


def text_of(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError
    return value or ""
