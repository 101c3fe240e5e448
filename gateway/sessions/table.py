"""A table of bounded size that tenants share, in which the tenant that holds most is the one to lose an entry."""

from collections import OrderedDict, defaultdict
from typing import Generic, TypeVar

V = TypeVar("V")


class TenantTable(Generic[V]):
    """Each tenant's values by their marks. A value lasts for `lifetime_s` after it was put. No call walks the table."""

    def __init__(self, max_entries: int, lifetime_s: float) -> None:
        self._max_entries = max_entries
        self._lifetime_s = lifetime_s
        self._tenants: OrderedDict[str, OrderedDict[int, tuple[float, V]]] = OrderedDict()  # both oldest first
        self._holders: defaultdict[int, OrderedDict[str, None]] = defaultdict(OrderedDict)  # by how many they hold
        self._most_held = 0
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def get(self, tenant: str, mark: int, now_s: float) -> V | None:
        entry = entries.get(mark) if (entries := self._tenants.get(tenant)) else None
        return entry[1] if entry and now_s < entry[0] else None

    def put(self, tenant: str, mark: int, value: V, now_s: float) -> None:
        if (entries := self._tenants.get(tenant)) is None:
            entries = self._tenants[tenant] = OrderedDict()
        before = len(entries)
        entries[mark] = now_s + self._lifetime_s, value
        entries.move_to_end(mark)
        self._tenants.move_to_end(tenant)
        if len(entries) > before:
            self._resize(tenant, before, before + 1)
        # Up to two leave for each that comes, so the table shrinks after a busy spell.
        self._expire_one(tenant, now_s)
        self._expire_one(next(iter(self._tenants)), now_s)
        if self._size > self._max_entries:
            self._drop_oldest(next(iter(self._holders[self._most_held])))

    def _expire_one(self, tenant: str, now_s: float) -> None:
        if next(iter(self._tenants[tenant].values()))[0] <= now_s:
            self._drop_oldest(tenant)

    def _drop_oldest(self, tenant: str) -> None:
        entries = self._tenants[tenant]
        entries.popitem(last=False)
        self._resize(tenant, len(entries) + 1, len(entries))
        if not entries:
            del self._tenants[tenant]

    def _resize(self, tenant: str, before: int, after: int) -> None:
        """By one entry."""
        holders = self._holders
        self._size += after - before
        if after:
            holders[after][tenant] = None
        if before:
            del holders[before][tenant]
            if not holders[before]:
                del holders[before]
        if after > self._most_held or self._most_held not in holders:
            self._most_held = after
