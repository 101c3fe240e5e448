"""Rate limiting across gateways, with each tenant's token buckets and daily count in Redis.

Leases. A request takes a lease in one atomic command of accounts.lua, and settles it in another. Redis also notes what
each gateway holds. A gateway renews its leases while it lives, so those of one that dies expire, and are released by
whichever gateway renews next. Every answer is a snapshot of the account. A refusal's message and headers come from
loading that snapshot into the same `RateLimiter` that a lone gateway uses.

Outages. While Redis cannot be reached, `state.on_outage` decides. Either tenants with quotas are refused, or each
gateway enforces the limits by itself. For that it always keeps a local rate limiter of the requests that it admitted,
and a cache of each tenant's count for the day. Tokens used meanwhile are kept as a debt.

Recovery. On rejoining, a gateway tells Redis of its open leases and pays its debt. Redis may also come back empty, or
rolled back. So every command carries the day's count as this gateway last saw it, and Redis makes up what it has lost.
An account's `origin` marks when it was created, so that a count which several gateways saw is restored only once.
Charges, and with them the month's cost, are in ledger.py.
"""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

from kvgate.gateway.cluster.client import Command, RedisCall, RedisClient
from kvgate.gateway.cluster.ledger import SharedLedger, cost_in, totals_in
from kvgate.gateway.quotas.store import (
    MAX_UNLISTED_IN_USAGE,
    QuotaStore,
    Reservation,
    Statement,
    Usage,
    as_numbers,
    rate_limit_headers,
)
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.quotas import Lease, RateLimiter, Spending
from kvgate.policies.request import Caller
from kvgate.policies.spend import PICOS, Charge, picos

_OUTAGE_RETRY_S = 2.0
_LOOKS_AT_ONCE = 128  # during a resync, so that a request waits behind no more than these


class _AccountSnapshot(NamedTuple):
    """A tenant's account, as `snapshot` in accounts.lua writes it."""

    granted: bool
    now_s: float
    day: int
    origin: int  # differs once Redis has lost the account and made it anew
    unlisted: int  # tenants with usage today that the contract does not list
    spending: Spending
    statement: str  # of its ledger, if it has a spend limit

    @classmethod
    def parse(cls, answer: str) -> Self:
        account, statement = answer.split(";")
        granted, now_s, day, origin, unlisted, requests, tokens, *counts, whole, rest = account.split()
        costs = int(whole) * PICOS + int(rest), cost_in(statement) if statement else 0
        spending = Spending._make((float(requests), float(tokens), *map(int, counts), *costs))
        return cls(granted == "1", float(now_s), int(day), int(origin), int(unlisted), spending, statement)


@dataclass(slots=True)
class _CachedUsage:
    day: int
    origin: int = 0
    stored: int = 0  # tokens, as Redis last reported
    known: int = 0  # those, and what this gateway has charged since


class _UsageCache:
    """A cache of each tenant's tokens today, as far as this gateway knows. Other gateways may have added to them."""

    def __init__(self) -> None:
        self.entries: dict[str, _CachedUsage] = {}
        self._day = -1  # by this gateway's clock, which may differ a little from Redis's

    def advance_to(self, day: int) -> None:
        if day != self._day:
            self._day, self.entries = day, {name: each for name, each in self.entries.items() if each.day >= day}

    def update(self, tenant: str, snapshot: _AccountSnapshot) -> None:
        entry, tokens = self.entries.get(tenant), snapshot.spending.tokens_today
        known = max(tokens, entry.known) if entry and entry.day == snapshot.day else tokens
        if known:
            self.entries[tenant] = _CachedUsage(snapshot.day, snapshot.origin, tokens, known)
        elif entry:
            del self.entries[tenant]

    def charge(self, tenant: str, tokens: int) -> int:
        """Returns the day to which the tokens count."""
        if (entry := self._current(tenant)) is None:
            entry = self.entries[tenant] = _CachedUsage(self._day)
        entry.known += tokens
        return entry.day

    def tokens_today(self, tenant: str) -> int:
        return entry.known if (entry := self._current(tenant)) else 0

    def last_stored(self, tenant: str) -> tuple[int, ...]:
        """The day, tokens and origin that Redis last reported, if any. Later charges reach Redis by themselves."""
        entry = self.entries.get(tenant)
        return (entry.day, entry.stored, entry.origin) if entry and entry.stored else ()

    def _current(self, tenant: str) -> _CachedUsage | None:
        entry = self.entries.get(tenant)
        return entry if entry and entry.day >= self._day else None


class SharedQuotaStore(QuotaStore):
    """A QuotaStore in Redis. A tenant with no quota waits for no round trip, and does not notice an outage."""

    def __init__(self, redis: RedisClient, clock: Callable[[], float] = time.time) -> None:
        super().__init__(clock, redis.limits)
        self._redis = redis
        self._refuses_in_outage = False
        self._unlisted: OrderedDict[str, Caller] = OrderedDict()  # the latest few, for `usage`
        self._leases: dict[Lease, bool] = {}  # open ones, and whether Redis granted each
        self._local = RateLimiter()  # of what this gateway has admitted; it decides in an outage
        self._usage_cache = _UsageCache()
        self._owed: Counter[tuple[str, int]] = Counter()  # tokens that Redis has not heard of, by tenant and day
        self._ledger = SharedLedger(redis, lambda tenant: tenant in self._listed)
        redis.on_join.append(self._resync)

    async def open(self, contract: Contract) -> None:
        self._listed, self._refuses_in_outage = self._listed_in(contract), contract.on_outage == "refuse"
        self._sync(self._looks(()))

    async def reserve(self, caller: Caller, tokens: int, in_lane: bool = False, cost: int = 0) -> Reservation:
        if not _is_limited(caller):
            return Reservation(Lease(caller, tokens, self._clock(), in_lane), {})
        if caller.tenant not in self._listed:
            self._unlisted[caller.tenant] = caller
            self._unlisted.move_to_end(caller.tenant)
            if len(self._unlisted) > MAX_UNLISTED_IN_USAGE:
                self._unlisted.popitem(last=False)
        if not self._redis.up:
            return self._grant(caller, tokens, cost, in_lane, None)
        day = self.today()
        granted: asyncio.Future[Reservation] = asyncio.get_running_loop().create_future()

        def on_result(answer: str | None) -> None:
            try:
                reservation = self._grant(caller, tokens, cost, in_lane, self._on_answer(caller.tenant, answer, day))
            except RefusedError as error:
                if not granted.cancelled():
                    granted.set_exception(error)
            else:
                self._refund(reservation) if granted.cancelled() else granted.set_result(reservation)

        command = ["reserve", self._account_ref(caller.tenant), *_limits(caller), self._max_unlisted, tokens, in_lane]
        self._redis.send(RedisCall([*command, *self._spend(caller, day, cost)], on_result))
        try:
            return await granted
        except asyncio.CancelledError:  # the caller may have left just as it was granted
            if not (granted.cancelled() or granted.exception()):
                self._refund(granted.result())
            raise

    async def check(self, caller: Caller, tokens: int, cost: int = 0) -> None:
        if _is_limited(caller):
            self._check(caller, tokens, cost, False, await self._look(caller))

    def today(self) -> int:
        self._now_s()
        return self._local.calendar.day

    async def settle(self, reservation: Reservation, charge: Charge | None) -> None:
        """Waits for Redis, so that the caller's next request finds room at any gateway."""
        if settlement := self._close(reservation.lease, charge):
            await self._redis.ask(*settlement)  # queued in this very turn, so no cancel or outage can lose it

    async def usage(self) -> Usage:
        callers = list(filter(_is_limited, (self._unlisted | self._listed).values()))
        usage: Usage = {}
        for caller, snapshot in zip(callers, await asyncio.gather(*map(self._look, callers)), strict=True):
            if snapshot or not self._refuses_in_outage:
                limiter, now_s = self._limiter_for(caller, snapshot)
                usage[caller.tenant] = as_numbers(limiter.allowances(caller, now_s))
        return usage

    async def statement(self, caller: Caller) -> Statement:
        day = self.today()
        looks = self._look(caller), self._redis.ask(*self._ledger.look(caller.tenant, day))
        snapshot, statement = await asyncio.gather(*looks)
        if snapshot is None or statement is None:
            raise _unreachable("state.redis")
        limiter, now_s = self._limiter_for(caller, snapshot)
        return Statement(limiter.allowances(caller, now_s), day, *totals_in(statement))

    async def close(self) -> None:
        """Nothing to do: the Redis client, which its owner closes, sends what is left."""

    def _grant(
        self, caller: Caller, tokens: int, cost: int, in_lane: bool, snapshot: _AccountSnapshot | None
    ) -> Reservation:
        if snapshot and snapshot.granted:
            limiter, now_s = self._limiter_for(caller, snapshot)
        else:
            limiter, now_s = self._check(caller, tokens, cost, in_lane, snapshot)
            assert snapshot is None, "Redis and the rate limiter disagree"
        lease = Lease(caller, tokens, now_s, in_lane, cost)
        self._local.adopt(lease, self._now_s() if snapshot else now_s)
        self._leases[lease] = snapshot is not None
        return Reservation(lease, rate_limit_headers(limiter.allowances(caller, now_s)))

    def _check(
        self, caller: Caller, tokens: int, cost: int, in_lane: bool, snapshot: _AccountSnapshot | None
    ) -> tuple[RateLimiter, float]:
        limiter, now_s = self._limiter_for(caller, snapshot)
        unlisted = snapshot.unlisted if snapshot else len(self._usage_cache.entries) - len(self._listed)
        self._enforce(limiter, caller, tokens, cost, now_s, in_lane, unlisted)
        return limiter, now_s

    def _limiter_for(self, caller: Caller, snapshot: _AccountSnapshot | None) -> tuple[RateLimiter, float]:
        """A limiter that holds the caller's account, and the time: by Redis's snapshot, or else this gateway's own."""
        if snapshot:
            return RateLimiter.of(caller, snapshot.spending, snapshot.now_s, snapshot.day), snapshot.now_s
        if self._refuses_in_outage:
            raise _unreachable("state.on_outage")
        now_s, tenant = self._now_s(), caller.tenant
        self._local.restore(caller, self._usage_cache.tokens_today(tenant), now_s, self._ledger.known_cost(tenant))
        return self._local, now_s

    def _now_s(self) -> float:
        """This gateway's own time, to which it also advances the local limiter and the cache."""
        now_s = self._clock()
        self._local.drop_idle(now_s)
        self._usage_cache.advance_to(day := self._local.calendar.today(now_s))
        self._ledger.advance_to(day)
        return now_s

    def _account_ref(self, tenant: str) -> list[Any]:
        """Names an account, with the usage last seen, so that no command is judged by a Redis that has lost it."""
        return [tenant, tenant not in self._listed, partial(self._usage_cache.last_stored, tenant)]

    def _spend(self, caller: Caller, day: int, cost: int = 0) -> list[dict[str, Any]]:
        """The last argument of `look` and `reserve`, if the caller has a spend limit."""
        if (limit := caller.terms.quotas.cost_per_month) is None:
            return []
        amounts = {"limit": divmod(picos(limit), PICOS), "cost": divmod(cost, PICOS)}
        return [{"ledger": self._ledger.reference(caller.tenant, day), **amounts}]

    def _on_answer(self, tenant: str, answer: str | None, day: int = 0) -> _AccountSnapshot | None:
        if answer is None:
            return None
        self._usage_cache.update(tenant, snapshot := _AccountSnapshot.parse(answer))
        if snapshot.statement:
            self._ledger.note(tenant, day, snapshot.statement)
        return snapshot

    def _call(self, name: str, tenant: str, *arguments: Any, fallback: Command | None = None) -> RedisCall:
        return RedisCall([name, self._account_ref(tenant), *arguments], partial(self._on_answer, tenant), fallback)

    async def _look(self, caller: Caller) -> _AccountSnapshot | None:
        day = self.today()
        command = ["look", self._account_ref(caller.tenant), *_limits(caller)[:2], *self._spend(caller, day)]
        answer = await self._redis.ask(command, partial(self._on_answer, caller.tenant, day=day))
        return None if answer is None else _AccountSnapshot.parse(answer)

    def _looks(self, others: Iterable[str]) -> Iterator[RedisCall]:
        """The calls that exchange usage with Redis: that of these tenants, and of listed ones whose quotas need it."""
        listed = [name for name, caller in self._listed.items() if caller.terms.quotas.need_storage]
        for tenant in dict.fromkeys([*listed, *others]):
            yield self._call("look", tenant)
            yield self._ledger.look(tenant, self.today())

    def _sync(self, calls: Iterator[RedisCall]) -> None:
        """Sends a page at a time, until all are done or there is an outage."""
        if self._redis.up and (page := list(islice(calls, _LOOKS_AT_ONCE))):
            *some, last = page
            for call in some:
                self._redis.send(call)

            def go_on(answer: str | None) -> None:
                assert last.on_result is not None
                last.on_result(answer)
                self._sync(calls)

            self._redis.send(last._replace(on_result=go_on))

    def _refund(self, reservation: Reservation) -> None:
        if settlement := self._close(reservation.lease, None):
            self._redis.send(settlement)

    def _close(self, lease: Lease, charge: Charge | None) -> RedisCall | None:
        """Settles a lease locally, and posts its charge. Returns the call that settles it in Redis, if one is due."""
        if lease.settled:
            return None
        tenant, quotas, was_granted = lease.caller.tenant, lease.caller.terms.quotas, self._leases.pop(lease, None)
        if charge:  # before the lease is released, so that no reservation finds the money in neither place
            self._ledger.post(tenant, charge, is_needed=quotas.need_storage and not lease.is_waived)
        if not _is_limited(lease.caller):
            lease.settled = True
            return None
        used_tokens = charge.tokens if charge else None
        charged = self._local.settle(lease, used_tokens, self._now_s())
        day = self._usage_cache.charge(tenant, charged) if charged else None
        if not self._redis.up:
            if day is not None:
                if self._owed and next(iter(self._owed))[1] < (today := self._local.calendar.day):
                    self._owed = Counter({key: owed for key, owed in self._owed.items() if key[1] >= today})
                self._owed[tenant, day] += charged
            return None
        requests = -1 if was_granted and used_tokens is None and quotas.requests_per_minute else 0
        tokens = (used_tokens or 0) - lease.tokens if was_granted and quotas.tokens_per_minute else 0
        if lease.is_waived:
            call = self._call("charge", tenant, day, charged, self._max_unlisted)
            return call._replace(fallback=call.command) if charged else None
        fallback = self._call("charge", tenant, day, charged).command if charged else None
        settlement = lease.tokens, charged, lease.taken_s, requests, tokens, lease.in_lane, divmod(lease.cost, PICOS)
        return self._call("settle", tenant, *settlement, fallback=fallback)

    def _resync(self) -> None:
        running, reserved, cost = Counter[str](), Counter[str](), Counter[str]()
        for lease in self._leases:
            running[lease.caller.tenant] += not lease.in_lane
            reserved[lease.caller.tenant] += lease.tokens
            cost[lease.caller.tenant] += lease.cost
        for tenant, count in running.items():
            part = count, reserved[tenant], divmod(cost[tenant], PICOS)
            self._redis.send(RedisCall(["hold", self._account_ref(tenant), *part]))
        self._ledger.pay_debts()
        for (tenant, day), tokens in self._owed.items():
            charge = self._call("charge", tenant, day, tokens)
            self._redis.send(charge._replace(fallback=charge.command))
        self._owed.clear()
        self._sync(self._looks([*self._usage_cache.entries, *self._ledger.cache]))


def _unreachable(rule: str) -> RefusedError:
    message = f"The store that holds quotas cannot be reached. Retry in {_OUTAGE_RETRY_S:g} s."
    return RefusedError(Reason.BACKEND_UNAVAILABLE, message, rule=rule, retry_after_s=_OUTAGE_RETRY_S)


def _is_limited(caller: Caller) -> bool:
    return any(_limits(caller)) or caller.terms.quotas.cost_per_month is not None


def _limits(caller: Caller) -> list[int]:
    quotas = caller.terms.quotas
    limits = quotas.requests_per_minute, quotas.tokens_per_minute, quotas.tokens_per_day, quotas.max_concurrent_requests
    return [limit or 0 for limit in limits]
