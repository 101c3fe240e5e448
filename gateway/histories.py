"""The cache of sessions' histories and tools, as an API has read them.

An agent sends its tools and its whole history again with each turn, byte for byte. So a long history is cut into
sections, each of which is read once and then found by its hash. The API reads only the body that is left without
them. A section ends where the assistant is about to speak after the user or a tool, and no API joins or rewrites
messages across such a place. So its turns are the same alone as among the others.

If anything is out of the ordinary, and for any refusal, the API reads the whole body instead.
"""

import asyncio
import sys
import threading
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct

from kvgate.gateway.bounded_json import MAX_VALUES, load_object
from kvgate.gateway.prompts.parts import media_in
from kvgate.gateway.prompts.sections import Section
from kvgate.gateway.slow_work import count_values, leave_loop
from kvgate.policies.decisions import RefusedError

T = TypeVar("T")

MAX_HISTORY_BYTES = 128 << 20  # of all tenants'
MAX_HISTORY_S = 300.0  # since a section was last used
MAX_RECALLED_BODY_BYTES = 2 << 20  # a longer body is mostly media

_SECTION_BYTES = 16 << 10  # at least
_LEAST_TOOLS_BYTES = 2 << 10
_VALUE_BYTES = 60  # beside its text
_LEAST_JSON_BYTES = 2  # of a value: a digit and a comma
_QUICK_HISTORY_VALUES = 15_000  # as `_Entry` counts them; they are read in a few milliseconds
_SWEEP_EVERY_S = 10.0
_SCOPE_FIELDS = ("tenant_id", "cache_salt")
_SIDE_OF_ROLE = {"system": "system", "developer": "system", "user": "user", "tool": "user", "assistant": "assistant"}
_SIDE_OF_TYPE = {
    "additional_tools": "system",
    **dict.fromkeys(("reasoning", "function_call", "custom_tool_call"), "assistant"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "user"),
}


class NotRecallableError(Exception):
    """The body may be sound, but its API must read it whole."""


class HistoryFormat(NamedTuple):
    """How one API's history and tools are read alone. Each function raises RefusedError and NotRecallableError."""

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
    tenant: str | None
    section: Section
    values: int  # in its JSON and in the section together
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
        self._tenant_sizes = Counter[str | None]()
        self._lock = threading.Lock()

    def find(self, key: Hashable) -> _Entry | None:
        return self._entries.get(key)

    def room_for(self, tenant: str | None) -> int:
        """In bytes. No tenant takes more than half of the room that the others leave."""
        own = self._tenant_sizes[tenant]
        return (MAX_HISTORY_BYTES - (self.size - own)) // 2 - own

    def keep(self, used: Mapping[Hashable, _Entry]) -> None:
        """Renews those that it has, and adds the others that there is room for."""
        with self._lock:
            expires_s = self._clock() + MAX_HISTORY_S
            for key, entry in used.items():
                if kept := self._entries.get(key):
                    kept.expires_s = expires_s
                    self._entries.move_to_end(key)
                elif entry.size <= self.room_for(entry.tenant):
                    self._entries[key], entry.expires_s = entry, expires_s
                    self._charge(entry.tenant, entry.size)

    async def sweep(self) -> None:
        """Runs for ever, so that callers' text leaves memory when it expires, even on a quiet gateway."""
        while True:
            with self._lock:
                oldest = next(iter(self._entries), None)
                if has_expired := oldest is not None and self._entries[oldest].expires_s <= self._clock():
                    self._charge(self._entries[oldest].tenant, -self._entries.pop(oldest).size)
            await asyncio.sleep(0 if has_expired else _SWEEP_EVERY_S)

    def _charge(self, tenant: str | None, size: int) -> None:
        self.size += size
        self._tenant_sizes[tenant] += size
        if not self._tenant_sizes[tenant]:
            del self._tenant_sizes[tenant]


class HistoryReader(NamedTuple):
    """One caller's use of the cache, if it has any."""

    cache: HistoryCache | None = None
    tenant: str | None = None  # None if the body names it

    def parse(self, body: bytes, api: HistoryFormat, parse: Callable[[dict[str, Any], Recalled], T]) -> T:
        """`parse` is given the body's values, and what has been taken out of them. Raises RefusedError."""
        if not (self.cache and _SECTION_BYTES < len(body) <= MAX_RECALLED_BODY_BYTES):
            return parse(load_object(body), NOTHING_RECALLED)
        used: dict[Hashable, _Entry] = {}
        parsed: T | None = None
        with suppress(NotRecallableError, RefusedError, ValueError, RecursionError):  # msgspec's are ValueErrors
            parsed = parse(*_Recall(self.cache, self.tenant, _decode_fields(body), used).shorten(api))
        if parsed is None:
            parsed = parse(load_object(body), NOTHING_RECALLED)
        self.cache.keep(used)  # only now, so that a refused body leaves nothing
        return parsed


UNCACHED = HistoryReader()


class _Recall:
    """Takes the sections out of one body's `fields`. It puts those that may be kept in `used`."""

    def __init__(
        self, cache: HistoryCache, tenant: str | None, fields: dict[str, Any], used: dict[Hashable, _Entry]
    ) -> None:
        named = fields.get("tenant_id")
        self._cache, self._fields, self._used = cache, fields, used
        self._tenant = named if tenant is None and type(named) is str else tenant
        self._scope = tenant, hash(msgspec.json.encode(list(map(fields.get, _SCOPE_FIELDS))))
        self._room = cache.room_for(self._tenant)
        self._values = 0

    def shorten(self, api: HistoryFormat) -> tuple[dict[str, Any], Recalled]:
        """The values that are left, and what was taken out. Raises NotRecallableError and RefusedError."""
        if any(type(each) in (list, dict) and len(each) > api.max_items for each in self._fields.values()):
            leave_loop()
            raise NotRecallableError("A field has too many items.")
        recalled = Recalled(tools=self._take_tools(api), history=self._take_history(api))
        if recalled == NOTHING_RECALLED:
            raise NotRecallableError("It has no section.")
        rest = msgspec.json.encode(self._fields)
        if self._values + len(rest) // _LEAST_JSON_BYTES > MAX_VALUES:
            raise NotRecallableError("It may hold too many values.")
        return load_object(rest), recalled

    def _take_tools(self, api: HistoryFormat) -> Section | None:
        tools = self._listed("tools")
        section = self._section(api.read_tools, tools) if sum(map(len, tools)) >= _LEAST_TOOLS_BYTES else None
        if section:
            del self._fields["tools"]
        return section

    def _take_history(self, api: HistoryFormat) -> list[Section]:
        items, history = self._listed(api.field), list[Section]()
        cuts = list(_cuts(items))
        for start, end in pairwise(cuts):
            if (section := self._section(api.read_items, items[start:end])) is None:
                break
            history.append(section)
        if history:
            del items[cuts[0] : cuts[len(history)]]
        return history

    def _listed(self, field: str) -> list[Raw]:
        return items if type(items := self._fields.get(field)) is list else []

    def _section(self, read: Callable[[list[Any]], Section], items: Sequence[Raw]) -> Section | None:
        """What `read` makes of the items, now or before. None if they are better left in the body."""
        listed = msgspec.json.encode(items)
        key = self._scope, read, hash(listed)  # which is keyed anew in each process
        if entry := self._cache.find(key):
            self._used[key] = entry
        elif self._room > 0 and (entry := _read_entry(self._tenant, read, listed)):
            if not entry.section.result(media_in):
                self._used[key] = entry
                self._room -= entry.size
        else:
            return None
        self._values += entry.values
        if self._values > MAX_VALUES:
            raise NotRecallableError("It may hold too many values.")
        if self._values > _QUICK_HISTORY_VALUES:
            leave_loop()
        return entry.section


def _read_entry(tenant: str | None, read: Callable[[list[Any]], Section], listed: bytes) -> _Entry | None:
    try:
        section = read(items := load_object(b'{"":%b}' % listed)[""])  # as deep as they are in a body
    except (NotRecallableError, RefusedError):
        return None
    values = count_values([items, section.values])
    return _Entry(tenant, section, values, len(listed) + _strings_size(section) + _VALUE_BYTES * values)


def _strings_size(section: Section) -> int:
    """Beside its JSON for an upstream, a section keeps its text as it was read, and as it is joined to be counted.

    Each character of a string takes as many bytes as the widest, and a string that is not ASCII also keeps its UTF-8.
    """
    text = (encoded := msgspec.json.encode(section.values)).decode()
    return 2 * sys.getsizeof(text) + (0 if text.isascii() else len(encoded))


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
