"""What the store has said of tenants' accounts, and what a gateway keeps of it in case the store is away or forgets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from kvgate.policies.quotas import Spending


class Snapshot(NamedTuple):
    """One account, as `shown` in accounts.lua gives it."""

    granted: bool
    now_s: float
    day: int
    origin: int  # differs once the store has lost the account and made it anew
    unlisted: int  # tenants with usage today that the contract does not list
    spending: Spending

    @classmethod
    def parse(cls, answer: str) -> Self:
        granted, now_s, day, origin, unlisted, requests, tokens, *counts = answer.split()
        spending = Spending(float(requests), float(tokens), *map(int, counts))
        return cls(granted == "1", float(now_s), int(day), int(origin), int(unlisted), spending)


@dataclass(slots=True)
class _Entry:
    day: int
    origin: int = 0
    stored: int = 0  # tokens, by the store's last word
    known: int = 0  # those, and what this gateway has charged since


class KnownUsage:
    """Each tenant's tokens today, as far as this gateway knows. Other gateways may have added to them."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._day = -1  # by this gateway's clock, which may differ a little from the store's

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def turn_to(self, day: int) -> None:
        if day != self._day:
            self._day, self._entries = day, {name: each for name, each in self._entries.items() if each.day >= day}

    def hear(self, tenant: str, snapshot: Snapshot) -> None:
        entry, tokens = self._entries.get(tenant), snapshot.spending.tokens_today
        known = max(tokens, entry.known) if entry and entry.day == snapshot.day else tokens
        if known:
            self._entries[tenant] = _Entry(snapshot.day, snapshot.origin, tokens, known)
        elif entry:
            del self._entries[tenant]

    def charge(self, tenant: str, tokens: int) -> int:
        """Returns the day that they count to."""
        if (entry := self._current(tenant)) is None:
            entry = self._entries[tenant] = _Entry(self._day)
        entry.known += tokens
        return entry.day

    def tokens_today(self, tenant: str) -> int:
        return entry.known if (entry := self._current(tenant)) else 0

    def last_stored(self, tenant: str) -> tuple[int, ...]:
        """The day, the tokens and the origin, or nothing. Its own later charges reach the store by themselves."""
        entry = self._entries.get(tenant)
        return (entry.day, entry.stored, entry.origin) if entry and entry.stored else ()

    def _current(self, tenant: str) -> _Entry | None:
        entry = self._entries.get(tenant)
        return entry if entry and entry.day >= self._day else None
