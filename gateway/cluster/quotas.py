"""Quotas that gateways share. In an outage each keeps its own, or refuses, as the contract says."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from kvgate.gateway.cluster.link import Call, Command, Link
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
from kvgate.policies.quotas import Lease, Ledger, Spending, utc_day
from kvgate.policies.request import Caller

_OUTAGE_RETRY_S = 2.0


class SharedQuotaStore:
    """A QuotaStore. A tenant with no quota costs no round trip, and does not notice an outage."""

    def __init__(self, link: Link, clock: Callable[[], float] = time.time) -> None:
        self._link = link
        self._clock = clock
        self._refuses_in_outage = False
        self._listed: dict[str, Caller] = {}
        self._unlisted: OrderedDict[str, Caller] = OrderedDict()  # the latest few, for `usage`
        self._leases: dict[Lease, bool] = {}  # open ones, and whether the store granted each
        self._alone = Ledger()  # what this gateway has admitted in outages
        self._owed: Counter[tuple[str, int]] = Counter()  # tokens that the store has not heard of, by tenant and day
        link.on_join.append(self._restate)

    async def open(self, contract: Contract) -> None:
        self._listed, self._refuses_in_outage = listed_callers(contract), contract.on_outage == "refuse"

    async def reserve(self, caller: Caller, tokens: int, in_lane: bool = False) -> Reservation:
        if not any(limits := _limits(caller)):
            return Reservation(Lease(caller, tokens, self._clock(), in_lane), {})
        if caller.tenant not in self._listed:
            self._unlisted[caller.tenant] = caller
            self._unlisted.move_to_end(caller.tenant)
            if len(self._unlisted) > MAX_UNLISTED_IN_USAGE:
                self._unlisted.popitem(last=False)
        if not self._link.up:
            return self._grant(caller, tokens, in_lane, None)
        granted: asyncio.Future[Reservation] = asyncio.get_running_loop().create_future()

        def then(result: Sequence[str] | None) -> None:
            try:
                reservation = self._grant(caller, tokens, in_lane, result)
            except RefusedError as error:
                if not granted.cancelled():
                    granted.set_exception(error)
            else:
                self._give_back(reservation) if granted.cancelled() else granted.set_result(reservation)

        self._link.send(Call(["reserve", caller.tenant, *limits, tokens, in_lane], then))
        try:
            return await granted
        except asyncio.CancelledError:  # the caller may have left just as it was granted
            if not (granted.cancelled() or granted.exception()):
                self._give_back(granted.result())
            raise

    async def check(self, caller: Caller, tokens: int) -> None:
        if any(_limits(caller)):
            ledger, now_s = self._ledger(caller, await self._link.ask(_look(caller)))
            check_quotas(ledger, caller, tokens, now_s)

    async def settle(self, reservation: Reservation, used_tokens: int | None) -> None:
        """Waits for the store, so that the caller's next request finds room at any gateway."""
        if settlement := self._close(reservation.lease, used_tokens):
            await self._link.ask(*settlement)  # queued in this very turn, so no cancel or outage can lose it

    async def usage(self) -> Usage:
        callers = [caller for caller in (self._unlisted | self._listed).values() if any(_limits(caller))]
        usage: Usage = {}
        for caller, result in zip(
            callers, await asyncio.gather(*map(self._link.ask, map(_look, callers))), strict=True
        ):
            if result or not self._refuses_in_outage:
                ledger, now_s = self._ledger(caller, result)
                usage[caller.tenant] = {key: asdict(left) for key, left in ledger.allowances(caller, now_s).items()}
        return usage

    async def close(self) -> None:
        """The link, which it does not own, sends what is left."""

    def _grant(self, caller: Caller, tokens: int, in_lane: bool, result: Sequence[str] | None) -> Reservation:
        ledger, now_s = self._ledger(caller, result)
        if result and result[0] == "1":
            lease = Lease(caller, tokens, now_s, in_lane)
        else:
            check_quotas(ledger, caller, tokens, now_s, in_lane)
            assert result is None, "the store and the ledger disagree"
            lease = ledger.reserve(caller, tokens, now_s, in_lane)
        self._leases[lease] = result is not None
        return Reservation(lease, rate_limit_headers(ledger.allowances(caller, now_s)))

    def _ledger(self, caller: Caller, result: Sequence[str] | None) -> tuple[Ledger, float]:
        """The caller's account and the time, by the store's answer or else this gateway's own."""
        if result:
            now_s, requests, tokens, *counts = map(float, result[1:])
            return Ledger.of(caller, Spending(requests, tokens, *map(int, counts)), now_s), now_s
        if self._refuses_in_outage:
            message = f"The store that holds quotas cannot be reached. Retry in {_OUTAGE_RETRY_S:g} s."
            raise RefusedError(
                Reason.BACKEND_UNAVAILABLE, message, rule="state.on_outage", retry_after_s=_OUTAGE_RETRY_S
            )
        now_s = self._clock()
        self._alone.drop_idle(now_s, keep=self._listed)
        self._alone.restore(caller, self._owed[caller.tenant, utc_day(now_s)], now_s)
        return self._alone, now_s

    def _give_back(self, reservation: Reservation) -> None:
        if settlement := self._close(reservation.lease, None):
            self._link.send(Call(settlement[0]))

    def _close(self, lease: Lease, used_tokens: int | None) -> tuple[Command, Command | None] | None:
        """What to tell the store, and what to tell it later if that fails. None if there is nothing to tell now."""
        if (was_granted := self._leases.pop(lease, None)) is None:
            return None
        now_s, tenant, quotas = self._clock(), lease.caller.tenant, lease.caller.terms.quotas
        if not was_granted:
            self._alone.settle(lease, used_tokens, now_s)
        charged = (used_tokens or 0) if quotas.tokens_per_day else 0
        if not self._link.up:
            if self._owed and next(iter(self._owed))[1] < utc_day(now_s):
                self._owed.clear()  # the store counts only today's
            self._owed.update({(tenant, utc_day(now_s)): charged} if charged else {})
            return None
        requests = -1 if was_granted and used_tokens is None and quotas.requests_per_minute else 0
        tokens = (used_tokens or 0) - lease.tokens if was_granted and quotas.tokens_per_minute else 0
        settle = ["settle", tenant, lease.tokens, charged, lease.taken_s, requests, tokens, lease.in_lane]
        return settle, ["charge", tenant, utc_day(now_s), charged] if charged else None

    def _restate(self) -> Iterator[Call]:
        running, reserved = Counter[str](), Counter[str]()
        for lease in self._leases:
            running[lease.caller.tenant] += not lease.in_lane
            reserved[lease.caller.tenant] += lease.tokens
        yield from (Call(["hold", tenant, count, reserved[tenant]]) for tenant, count in running.items())
        charges = [["charge", tenant, day, tokens] for (tenant, day), tokens in self._owed.items()]
        self._owed.clear()
        yield from (Call(charge, otherwise=charge) for charge in charges)


def _limits(caller: Caller) -> list[int]:
    quotas = caller.terms.quotas
    limits = quotas.requests_per_minute, quotas.tokens_per_minute, quotas.tokens_per_day, quotas.max_concurrent_requests
    return [limit or 0 for limit in limits]


def _look(caller: Caller) -> list[Any]:
    return ["look", caller.tenant, *_limits(caller)[:2]]
