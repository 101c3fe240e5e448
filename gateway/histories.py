"""The cache of sessions' histories and tools, as an API has read them.

An agent sends its tools and its whole history again with each turn, byte for byte. So a long history is cut into
sections, each of which is read once and then found by its hash. The API reads only the body that is left without
them. A section ends where the assistant is about to speak after the user or a tool, and no API joins or rewrites
messages across such a place. So its turns are the same alone as among the others.

If anything is out of the ordinary, and for any refusal, the API reads the whole body instead.
"""

import asyncio
import threading
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct

from kvgate.gateway.bounded_json import MAX_VALUES, count_values, load_object
from kvgate.gateway.prompts.parts import media_in
from kvgate.gateway.prompts.sections import Section
from kvgate.gateway.slow_work import leave_loop
from kvgate.policies.decisions import RefusedError

T = TypeVar("T")

MAX_HISTORY_BYTES = 128 << 20  # of all tenants'
MAX_HISTORY_S = 300.0  # since a section was last used
MAX_RECALLED_BODY_BYTES = 2 << 20  # a longer body is mostly media

_SECTION_BYTES = 16 << 10  # at least
_LEAST_TOOLS_BYTES = 2 << 10
_COPIES, _VALUE_BYTES = 3, 60  # text is kept as it was read, as it is counted and as an upstream is sent it
_QUICK_VALUES = 15_000  # they are read and rendered in a few milliseconds
_SWEEP_EVERY_S = 10.0
_SCOPE_FIELDS = ("tenant_id", "cache_salt")
_SIDE_OF_ROLE = {"system": "system", "developer": "system", "user": "user", "tool": "user", "assistant": "assistant"}
_SIDE_OF_TYPE = {
    "additional_tools": "system",
    **dict.fromkeys(("reasoning", "function_call", "custom_tool_call"), "assistant"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "user"),
}


class HistoryFormat(NamedTuple):
    """How one API's history and tools are read. Each function raises RefusedError for what it cannot read alone."""

    field: str
    max_items: int
    read_items: Callable[[list[Any]], Section]
    read_tools: Callable[[list[Any]], Section]


class Recalled(NamedTuple):
    """What has been taken out of a body. The history belongs after the system's opening messages."""

    history: Sequence[Section] = ()
    tools: Section | None = None

    @property
    def ignored(self) -> list[str]:
        """In the history."""
        return [place for each in self.history for place in each.ignored]


NOTHING_RECALLED = Recalled()


class _Entry(Struct):
    section: Section
    values: int  # in its JSON, and more
    size: int
    expires_s: float = 0.0


class _Item(Struct, gc=False):
    role: str | None = None
    type: str | None = None


_decode_fields = msgspec.json.Decoder(dict[str, list[Raw] | dict[str, Raw] | str | bool | int | float | None]).decode
_decode_item = msgspec.json.Decoder(_Item).decode


class HistoryCache:
    """All tenants' sections. It is thread-safe.

    When it is full it takes no more. To drop the oldest would have sessions that take turns read everything each time.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.size = 0
        self._clock = clock
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # the first to expire comes first
        self._lock = threading.Lock()

    def entry(self, scope: Hashable, read: Callable[[list[Any]], Section], items: Sequence[Raw]) -> _Entry | None:
        """What `read` makes of the items, now or before. None if that is not to be kept."""
        listed = msgspec.json.encode(items)
        key = scope, read, hash(listed)  # which is keyed anew in each process
        entry = self._entries.get(key) or (_read_entry(read, listed) if self.size < MAX_HISTORY_BYTES else None)
        if entry:
            with self._lock:
                replaced = self._entries.pop(key, None)
                self._entries[key], entry.expires_s = entry, self._clock() + MAX_HISTORY_S
                self.size += entry.size - (replaced.size if replaced else 0)
        return entry

    async def sweep(self) -> None:
        """Runs for ever, so that callers' text leaves memory when it expires, even on a quiet gateway."""
        while True:
            with self._lock:
                oldest = next(iter(self._entries), None)
                if has_expired := oldest is not None and self._entries[oldest].expires_s <= self._clock():
                    self.size -= self._entries.pop(oldest).size
            await asyncio.sleep(0 if has_expired else _SWEEP_EVERY_S)


class HistoryReader(NamedTuple):
    """One caller's use of the cache, if it has any."""

    cache: HistoryCache | None = None
    tenant: str | None = None  # None if the body names it

    def parse(self, body: bytes, api: HistoryFormat, parse: Callable[[dict[str, Any], Recalled], T]) -> T:
        """`parse` is given the body's values, and what has been taken out of them. Raises RefusedError."""
        if self.cache and _SECTION_BYTES < len(body) <= MAX_RECALLED_BODY_BYTES:
            with suppress(RefusedError, ValueError, RecursionError):  # msgspec's errors are ValueErrors
                if shortened := self._shortened(self.cache, _decode_fields(body), api):
                    return parse(*shortened)
        return parse(load_object(body), NOTHING_RECALLED)

    def _shortened(
        self, cache: HistoryCache, fields: dict[str, Any], api: HistoryFormat
    ) -> tuple[dict[str, Any], Recalled] | None:
        items, listed = (each if type(each) is list else [] for each in map(fields.get, (api.field, "tools")))
        if max(len(items), len(listed)) > api.max_items:
            return None
        scope = self.tenant, hash(msgspec.json.encode(list(map(fields.get, _SCOPE_FIELDS))))
        tools = cache.entry(scope, api.read_tools, listed) if sum(map(len, listed)) >= _LEAST_TOOLS_BYTES else None
        history, values, cuts = [], tools.values if tools else 0, list(_cuts(items))
        for start, end in pairwise(cuts):
            if (entry := cache.entry(scope, api.read_items, items[start:end])) is None:
                break
            history.append(entry.section)
            if (values := values + entry.values) > _QUICK_VALUES:
                leave_loop()
        if not (history or tools):
            return None
        if history:
            del items[cuts[0] : cuts[len(history)]]
        if tools:
            del fields["tools"]
        rest = msgspec.json.encode(fields)
        if values + len(rest) // 2 > MAX_VALUES:
            return None
        return load_object(rest), Recalled(history, tools.section if tools else None)


UNCACHED = HistoryReader()


def _read_entry(read: Callable[[list[Any]], Section], listed: bytes) -> _Entry | None:
    try:
        section = read(items := load_object(b'{"":%b}' % listed)[""])  # as deep as they are in a body
    except RefusedError:
        return None
    values = count_values([items, section.values])
    return None if media_in(section.values) else _Entry(section, values, _COPIES * len(listed) + _VALUE_BYTES * values)


def _cuts(items: Sequence[Raw]) -> Iterator[int]:
    """Where each section begins, and where the last ends. None depends on what comes after it."""
    if len(items) < 2:
        return
    at = next((at for at, item in enumerate(items) if _side(item) != "system"), 0)
    if _side(items[at]) not in ("user", "assistant"):
        return
    offsets = [0, *accumulate(map(len, items))]
    while at < len(items):
        yield at
        at = bisect_left(offsets, offsets[at] + _SECTION_BYTES)
        while at < len(items) and not (_side(items[at]) == "assistant" and _side(items[at - 1]) == "user"):
            at += 1


def _side(item: Raw) -> str | None:
    """Who speaks in it, by the `role` of any API's message or the `type` of another item. None if that is unsure."""
    marks = _decode_item(item)
    if marks.role is None:
        return _SIDE_OF_TYPE.get(marks.type or "")
    return _SIDE_OF_ROLE.get(marks.role) if marks.type in (None, "message") else None
