"""Quotas for one gateway: in memory, with each day's tokens also on disk."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from kvgate.gateway.quotas.daily import DailyUsage, StateError
from kvgate.gateway.quotas.store import (
    MAX_UNLISTED_IN_USAGE,
    Reservation,
    Usage,
    check_quotas,
    listed_callers,
    rate_limit_headers,
)
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.quotas import Ledger, utc_day
from kvgate.policies.request import Caller

_UNREADABLE_RETRY_S = 5.0

_log = logging.getLogger(__name__)


class LocalQuotaStore:
    """A QuotaStore for one event loop. It suspends only to read a tenant's stored day, so `settle` never does."""

    def __init__(self, state_dir: Path | None, service: str, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._ledger = Ledger()
        self._daily = DailyUsage(state_dir, service)
        self._listed: dict[str, Caller] = {}

    async def open(self, contract: Contract) -> None:
        callers = listed_callers(contract)
        terms = [*contract.plans.values(), *(tenant.terms for tenant in contract.tenants.values())]
        if any(each.quotas.tokens_per_day is not None for each in terms):
            await self._restore([caller for caller in callers.values() if self._needs_restoring(caller)])
        self._listed = callers

    async def reserve(self, caller: Caller, tokens: int, in_lane: bool = False) -> Reservation:
        now_s = await self._check(caller, tokens, in_lane)
        lease = self._ledger.reserve(caller, tokens, now_s, in_lane)
        return Reservation(lease, rate_limit_headers(self._ledger.allowances(caller, now_s)))

    async def check(self, caller: Caller, tokens: int) -> None:
        await self._check(caller, tokens)

    async def settle(self, reservation: Reservation, used_tokens: int | None) -> None:
        now_s = self._clock()
        if charged := self._ledger.settle(reservation.lease, used_tokens, now_s):
            self._daily.add(reservation.lease.caller.tenant, utc_day(now_s), charged)

    async def usage(self) -> Usage:
        now_s = self._clock()
        self._ledger.drop_idle(now_s, keep=self._listed)
        unlisted = (caller for caller in self._ledger.callers() if caller.tenant not in self._listed)
        usage: Usage = {}
        for caller in [*self._listed.values(), *islice(unlisted, MAX_UNLISTED_IN_USAGE)]:
            if allowances := self._ledger.allowances(caller, now_s):
                usage[caller.tenant] = {key: asdict(allowance) for key, allowance in allowances.items()}
        return usage

    async def close(self) -> None:
        await asyncio.to_thread(self._daily.close)

    async def _check(self, caller: Caller, tokens: int, in_lane: bool = False) -> float:
        """Returns the time at which the request fits. Nothing suspends after the check."""
        self._ledger.drop_idle(self._clock(), keep=self._listed)
        if self._needs_restoring(caller):
            try:
                await self._restore([caller])
            except StateError as error:
                _log.error("%s", error)
                raise RefusedError(
                    Reason.BACKEND_UNAVAILABLE,
                    "The tenant's daily usage cannot be read from state.dir, so its quota cannot be checked. "
                    f"Retry in {_UNREADABLE_RETRY_S:g} s.",
                    rule="state.dir",
                    retry_after_s=_UNREADABLE_RETRY_S,
                ) from error
        now_s = self._clock()
        check_quotas(self._ledger, caller, tokens, now_s, in_lane)
        return now_s

    def _needs_restoring(self, caller: Caller) -> bool:
        return caller.terms.quotas.tokens_per_day is not None and not self._ledger.is_restored(caller.tenant)

    async def _restore(self, callers: Sequence[Caller]) -> None:
        day = utc_day(self._clock())
        stored = await asyncio.to_thread(self._daily.read, [caller.tenant for caller in callers], day)
        now_s = self._clock()
        for caller in callers:
            self._ledger.restore(caller, stored[caller.tenant] if utc_day(now_s) == day else 0, now_s)
