"""The quota store of a lone gateway: a rate limiter in memory, with each day's usage also on disk."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from kvgate.gateway.errors import StateError
from kvgate.gateway.limits import Limits
from kvgate.gateway.quotas.daily import DailyUsage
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
from kvgate.policies.quotas import Lease, RateLimiter, utc_day
from kvgate.policies.request import Caller
from kvgate.policies.spend import Charge, Totals, month_of

_UNREADABLE_RETRY_S = 5.0


class LocalQuotaStore(QuotaStore):
    """A QuotaStore for one event loop. It suspends only to read a tenant's stored day, so `settle` never does."""

    def __init__(
        self, state_dir: Path | None, service: str, clock: Callable[[], float] = time.time, limits: Limits | None = None
    ) -> None:
        super().__init__(clock, limits or Limits())
        self._limiter = RateLimiter()
        self._daily = DailyUsage(state_dir, service, self._max_unlisted)
        self._unlisted: Counter[int] = Counter()  # by day, the tenants with usage that are not listed

    async def open(self, contract: Contract) -> None:
        callers = self._listed_in(contract)
        terms = [*contract.plans.values(), *(tenant.terms for tenant in contract.tenants.values())]
        has_prices = any(spec.price for spec in contract.backends.values())
        if needs_file := has_prices or any(each.quotas.need_storage for each in terms):
            day = await self._resume_day()
            self._unlisted[day] = len((await asyncio.to_thread(self._daily.tenants, day)).difference(callers))
            await self._restore([caller for caller in callers.values() if self._needs_restoring(caller)])
        self._listed, self._daily.is_required = callers, needs_file

    async def reserve(self, caller: Caller, tokens: int, in_lane: bool = False, cost: int = 0) -> Reservation:
        now_s = await self._check(caller, tokens, cost, in_lane)
        self._limiter.adopt(lease := Lease(caller, tokens, now_s, in_lane, cost), now_s)
        allowances = self._limiter.allowances(caller, now_s)
        return Reservation(lease, rate_limit_headers(allowances) if allowances else {})

    async def check(self, caller: Caller, tokens: int, cost: int = 0) -> None:
        await self._check(caller, tokens, cost)

    def today(self) -> int:
        return self._limiter.calendar.today(self._clock())

    async def settle(self, reservation: Reservation, charge: Charge | None) -> None:
        lease, limiter = reservation.lease, self._limiter
        if charge is None or lease.settled:
            limiter.settle(lease, None, self._clock())
            return
        tenant, totals, now_s = lease.caller.tenant, Totals.of(charge), self._clock()
        is_this_month = charge.day in month_of(limiter.calendar.today(now_s))
        tokens = limiter.settle(lease, charge.tokens, now_s, totals.cost if is_this_month else 0)
        is_listed = tenant in self._listed
        if not is_listed and tokens and limiter.tokens_today(tenant) == tokens:
            self._unlisted[charge.day] += 1
        is_needed = is_listed or (tokens > 0 and not lease.is_waived)
        self._daily.add(tenant, charge.day, tokens, totals, is_needed=is_needed)

    async def statement(self, caller: Caller) -> Statement:
        await self._ensure_restored(caller)
        day = self.today()
        try:
            stored = (await asyncio.to_thread(self._daily.read, [caller.tenant], day))[caller.tenant]
        except StateError as error:
            raise self._unreadable(error) from error
        return Statement(self._limiter.allowances(caller, self._clock()), day, stored.today, stored.this_month)

    async def usage(self) -> Usage:
        now_s = self._clock()
        self._limiter.drop_idle(now_s, keep=self._listed)
        unlisted = (caller for caller in self._limiter.callers() if caller.tenant not in self._listed)
        usage: Usage = {}
        for caller in [*self._listed.values(), *islice(unlisted, MAX_UNLISTED_IN_USAGE)]:
            if allowances := self._limiter.allowances(caller, now_s):
                usage[caller.tenant] = as_numbers(allowances)
        return usage

    async def close(self) -> None:
        await asyncio.to_thread(self._daily.close)

    async def _check(self, caller: Caller, tokens: int, cost: int, in_lane: bool = False) -> float:
        """Returns the time at which the request fits. Nothing suspends after the check."""
        await self._ensure_restored(caller)
        now_s = self._clock()
        unlisted = self._unlisted[self._limiter.calendar.today(now_s)]
        self._enforce(self._limiter, caller, tokens, cost, now_s, in_lane, unlisted)
        return now_s

    async def _ensure_restored(self, caller: Caller) -> None:
        self._limiter.drop_idle(self._clock(), keep=self._listed)
        while self._needs_restoring(caller):
            try:
                await self._restore([caller])
            except StateError as error:
                raise self._unreadable(error) from error

    async def _resume_day(self) -> int:
        """Usage that is stored for tomorrow shows that the clock has been set back over midnight."""
        calendar, tomorrow = self._limiter.calendar, utc_day(self._clock()) + 1
        has_begun = await asyncio.to_thread(self._daily.tenants, tomorrow)
        if calendar.today(self._clock()) < tomorrow and has_begun:
            calendar.day = tomorrow
        return calendar.day

    def _needs_restoring(self, caller: Caller) -> bool:
        return caller.terms.quotas.need_storage and not self._limiter.is_restored(caller.tenant, self._clock())

    async def _restore(self, callers: Sequence[Caller]) -> None:
        """A tenant that is charged during the read stays as it was, since the read may have missed that charge."""
        limiter, day = self._limiter, self.today()
        before = {caller.tenant: limiter.cost_this_month(caller.tenant) for caller in callers}
        stored = await asyncio.to_thread(self._daily.read, list(before), day)
        if limiter.calendar.today(now_s := self._clock()) == day:
            for caller in callers:
                if limiter.cost_this_month(caller.tenant) == before[caller.tenant]:
                    usage = stored[caller.tenant]
                    limiter.restore(caller, usage.tokens, now_s, usage.this_month.cost)

    def _unreadable(self, error: StateError) -> RefusedError:
        self._daily.report(error)
        message = f"The tenant's usage cannot be read from state.dir. Retry in {_UNREADABLE_RETRY_S:g} s."
        return RefusedError(Reason.BACKEND_UNAVAILABLE, message, rule="state.dir", retry_after_s=_UNREADABLE_RETRY_S)
