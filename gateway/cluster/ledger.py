"""Each tenant's charges by day and month, in Redis.

A charge is posted by one command, which the client runs exactly once however long an outage lasts. Every answer is a
statement of the tenant's ledger. The gateway keeps the latest, and sends it with its next command, so a Redis that has
come back empty or rolled back makes up what it has lost. That is how quotas.py protects the day's tokens too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvgate.gateway.cluster.client import RedisCall, RedisClient
from kvgate.policies.spend import PICOS, Charge, Totals, date_of, month_of


@dataclass(slots=True)
class _CachedLedger:
    day: int  # on which it was last used
    statement: str | None = None  # as ledger.lua writes it
    cost: int = 0  # of the month: what Redis last reported, and what this gateway has charged since


class SharedLedger:
    """A gateway's side of the ledgers. No request waits for it."""

    def __init__(self, redis: RedisClient, is_listed: Callable[[str], bool]) -> None:
        self.cache: dict[str, _CachedLedger] = {}
        self._redis = redis
        self._is_listed = is_listed
        self._day = -1
        self._owed: dict[tuple[str, int, bool], Totals] = {}  # what Redis has not heard of; by the arguments of `_send`

    def advance_to(self, day: int) -> None:
        if day != self._day:
            self._day = day
            self.cache = {name: each for name, each in self.cache.items() if each.day >= day or self._is_listed(name)}

    def post(self, tenant: str, charge: Charge, *, is_needed: bool) -> None:
        """`is_needed` if a quota depends on it, and then the limit on unlisted tenants has been applied already."""
        key, totals = (tenant, charge.day, is_needed), Totals.of(charge)
        if is_needed or tenant in self.cache:
            self._entry(tenant, charge.day).cost += totals.cost
        if self._redis.up:
            self._send(*key, totals)
        elif key in self._owed:
            self._owed[key] = self._owed[key].plus(totals)
        elif is_needed or self._is_listed(tenant) or len(self._owed) < self._redis.limits.unlisted_tenants_a_day:
            self._owed[key] = totals

    def pay_debts(self) -> None:
        for key, totals in self._owed.items():
            self._send(*key, totals)
        self._owed.clear()

    def known_cost(self, tenant: str) -> int:
        """This month's, as far as this gateway knows. Other gateways may have added to it."""
        entry = self.cache.get(tenant)
        return entry.cost if entry and entry.day in month_of(self._day) else 0

    def reference(self, tenant: str, day: int) -> list[Any]:
        """Names a ledger and a day in it, with the statement last seen."""
        date = date_of(day)
        return [f"{date[:7]}:{tenant}", date, partial(self._last_seen, tenant, day)]

    def look(self, tenant: str, day: int) -> RedisCall:
        return RedisCall(["statement", self.reference(tenant, day)], partial(self.note, tenant, day))

    def note(self, tenant: str, day: int, statement: str | None) -> None:
        if statement is not None and not statement.startswith("0,") and self._day < month_of(day).stop:
            entry = self._entry(tenant, day)
            entry.statement, entry.cost = statement, max(entry.cost, cost_in(statement))

    def _last_seen(self, tenant: str, day: int) -> str | bool:
        entry = self.cache.get(tenant)
        return entry is not None and entry.day in month_of(day) and (entry.statement or False)

    def _entry(self, tenant: str, day: int) -> _CachedLedger:
        entry = self.cache.get(tenant)
        if entry is None or entry.day not in month_of(day):
            entry = self.cache[tenant] = _CachedLedger(day)
        entry.day = max(entry.day, day)
        return entry

    def _send(self, tenant: str, day: int, is_needed: bool, totals: Totals) -> None:
        most_unlisted = not self._is_listed(tenant) and self._redis.limits.unlisted_tenants_a_day
        text = " ".join(map(str, (*totals[:-1], *divmod(totals.cost, PICOS))))
        command = ["post", self.reference(tenant, day), text, most_unlisted, is_needed]
        self._redis.send(RedisCall(command, partial(self.note, tenant, day), command))


def totals_in(statement: str) -> list[Totals]:
    """Those of its day, and of its month."""
    parts = (map(int, text.split()) for text in statement.split(",")[2:])
    return [Totals._make((*counts, whole * PICOS + rest)) for *counts, whole, rest in parts]


def cost_in(statement: str) -> int:
    """That of its month."""
    _, whole, rest = statement.rsplit(" ", 2)
    return int(whole) * PICOS + int(rest)
