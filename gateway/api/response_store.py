"""The store of past responses, in memory, from which `previous_response_id` and `item_reference` are answered.

A response is stored with its whole history. Most of that is the history of an earlier response, whether the caller
cited that one or sent it all again. So a tenant's histories form a tree with one item at each node, and a response
points at its last node. A conversation then costs each of its items once, and a node lasts for as long as any response
leads through it, so that dropping an early response breaks no later one.

When the store is full, a tenant that holds most loses the response that it used longest ago. The garbage collector
tracks none of the many small objects, or each of its full passes would stall the event loop.
"""

import asyncio
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from sys import getsizeof
from typing import Any, Literal

from msgspec import Struct

from kvgate.gateway.api.conversation import Image
from kvgate.gateway.prompts.parts import Part

# What Python spends on each, beside the text.
_NODE_BYTES = 320
_PART_BYTES = 400  # with the longest name or `detail`
_RESPONSE_BYTES = 1024
_RANKS_PER_DOUBLING = 8  # tenants within 9% of each other count as equal
_SWEEP_EVERY_S = 60.0


class InlineFile(Struct, frozen=True, gc=False):
    """A document in a message."""

    url: str  # a `data:` URL, or bare base64
    filename: str

    def as_part(self) -> Part:
        name = {"filename": self.filename} if self.filename else {}
        return {"type": "file", "file": {"file_data": self.url, **name}}


HistoryPart = str | Image | InlineFile


class HistoryItem(Struct, frozen=True, gc=False):
    """One item of a conversation, with only what a model is shown of it."""

    kind: Literal["system", "developer", "user", "assistant", "reasoning", "call", "tool"]
    content: str | tuple[HistoryPart, ...]  # of a call, its arguments
    call_id: str = ""
    name: str = ""
    extra_content: str = ""  # as JSON

    @property
    def size(self) -> int:
        size = len(self.call_id) + len(self.name) + len(self.extra_content)
        if isinstance(self.content, str):
            return size + getsizeof(self.content)
        return size + sum(_PART_BYTES + getsizeof(part if isinstance(part, str) else part.url) for part in self.content)


class _Node(Struct, eq=False, gc=False):
    """Its parent and value never change, so a thread may follow a path even after the store has let go of it."""

    parent: "_Node | None"
    value: Any
    size: int
    path_size: int  # with its ancestors
    holders: int = 0  # children and responses
    latest_child: "_Node | None" = None  # comparing an item with it is far quicker than hashing the item

    def latest_first(self) -> Iterator[HistoryItem]:
        node: _Node | None = self
        while node:
            yield node.value
            node = node.parent


class StoredResponse(Struct, gc=False):
    """A response, and the history that it ends."""

    outcome: bytes  # the JSON of the fields that are its own
    settings: _Node  # whose value is the JSON of those that repeat its request, and are seldom new
    last: _Node
    output: tuple[HistoryItem, ...]
    session: str | None  # the caller's name for it
    expires_s: float

    def history(self) -> list[HistoryItem]:
        return list(self.last.latest_first())[::-1]


@dataclass(slots=True)
class _Holdings:
    """All that one tenant has stored."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)  # least recently used first
    nodes: dict[tuple[_Node | None, HistoryItem | bytes], _Node] = field(default_factory=dict)
    size: int = 0

    def hold(self, path: Iterable[HistoryItem | bytes]) -> _Node:
        node: _Node | None = None
        for value in path:
            if node and (child := node.latest_child) and child.value == value:
                node = child
                continue
            if (child := self.nodes.get((node, value))) is None:
                size = len(value) if isinstance(value, bytes) else value.size
                child = self.nodes[node, value] = _Node(node, value, size, size + (node.path_size if node else 0))
                self.size += _NODE_BYTES + child.size
                if node:
                    node.holders += 1
            if node:
                node.latest_child = child
            node = child
        assert node is not None
        node.holders += 1
        return node

    def release(self, node: _Node | None) -> None:
        while node:
            node.holders -= 1
            if node.holders:
                return
            del self.nodes[node.parent, node.value]
            self.size -= _NODE_BYTES + node.size
            if node.parent and node.parent.latest_child is node:
                node.parent.latest_child = None
            node = node.parent


class ResponseStore:
    """Each tenant's responses by their ids. One lasts for `lifetime_s` after its last use. Only for the event loop."""

    def __init__(self, max_bytes: int, lifetime_s: float, clock: Callable[[], float]) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._lifetime_s = lifetime_s
        self._clock = clock
        self._tenants: dict[str, _Holdings] = {}
        self._by_expiry: OrderedDict[tuple[str, str], StoredResponse] = OrderedDict()
        self._by_rank: defaultdict[int, OrderedDict[str, None]] = defaultdict(OrderedDict)

    def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        stored = self._by_expiry.get((tenant, response_id))
        if stored is None or stored.expires_s <= self._clock():
            return None
        stored.expires_s = self._clock() + self._lifetime_s
        self._by_expiry.move_to_end((tenant, response_id))
        self._tenants[tenant].responses.move_to_end(response_id)
        return stored

    def put(
        self,
        tenant: str,
        response_id: str,
        history: Sequence[HistoryItem],
        output: Sequence[HistoryItem],
        *,
        outcome: bytes,
        settings: bytes,
        session: str | None = None,
    ) -> None:
        """`history` is all that came before `output`. The id must be new."""
        held = self._tenants.get(tenant) or self._tenants.setdefault(tenant, _Holdings())
        before = held.size
        last = held.hold([*history, *output])
        shared = tuple(islice(last.latest_first(), len(output)))[::-1]  # the tree may have had equal items already
        stored = StoredResponse(outcome, held.hold([settings]), last, shared, session, self._clock() + self._lifetime_s)
        held.responses[response_id] = self._by_expiry[tenant, response_id] = stored
        held.size += _own_size(stored)
        self._resized(tenant, before, held.size)
        while self.size > self._max_bytes:
            largest = next(iter(self._by_rank[max(self._by_rank)]))
            self.delete(largest, next(iter(self._tenants[largest].responses)))

    def delete(self, tenant: str, response_id: str) -> None:
        """It must be there."""
        held, stored = self._tenants[tenant], self._by_expiry.pop((tenant, response_id))
        before = held.size
        del held.responses[response_id]
        held.release(stored.settings)
        held.release(stored.last)
        held.size -= _own_size(stored)
        self._resized(tenant, before, held.size)
        if not held.responses:
            del self._tenants[tenant]

    async def sweep(self) -> None:
        """Runs for ever, so that callers' text leaves memory when it expires, even on a quiet gateway."""
        while True:
            oldest = next(iter(self._by_expiry), None)
            if oldest and self._by_expiry[oldest].expires_s <= self._clock():
                self.delete(*oldest)
                await asyncio.sleep(0)
            else:
                await asyncio.sleep(_SWEEP_EVERY_S)

    def _resized(self, tenant: str, before: int, after: int) -> None:
        self.size += after - before
        if before:
            peers = self._by_rank[rank := _rank(before)]
            del peers[tenant]
            if not peers:
                del self._by_rank[rank]
        if after:
            self._by_rank[_rank(after)][tenant] = None


def _own_size(stored: StoredResponse) -> int:
    return _RESPONSE_BYTES + len(stored.outcome) + getsizeof(stored.session)


def _rank(size: int) -> int:
    return int(_RANKS_PER_DOUBLING * math.log2(size))
