"""The base of the two quota stores, with the checks and the rate limit headers that they share.

A request's cost is known only at its end. So it first takes a lease on the most tokens that it could use, from the
token buckets of the minute and from the day's count. When it ends, the lease is settled: the tenant is charged what
was used, and the rest is refunded. A spend limit holds money in the same way.

Each store also keeps a ledger: the totals of every tenant's charges by day, whether or not it has quotas.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from decimal import Decimal
from math import ceil
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

from kvgate.gateway.limits import Limits
from kvgate.policies.contract.model import OTHER_TENANTS, Contract
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Decision, Reason, RefusedError, Ruling, quoted, rule_of
from kvgate.policies.quotas import (
    Allowance,
    Lease,
    RateLimiter,
    fitted_to_quota,
    noting,
    tokens_to_reserve,
    would_be_refused,
)
from kvgate.policies.request import Caller, ClassifiedRequest
from kvgate.policies.spend import Backends, Charge, Totals, cost_to_reserve

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MAX_UNLISTED_IN_USAGE = 100
_LEAST_SLEEP_S = 0.02
_MOST_SLEEP_S = 1.0  # a refund at any gateway, or a reload, can make room sooner than the store foresaw

# Tenant, then quota key, then `limit`, `remaining` and `reset_s`.
Usage = dict[str, dict[str, dict[str, float | None]]]


class Reservation(DataStruct, frozen=True):
    """A granted lease, with the rate limit headers for its request's response."""

    lease: Lease
    headers: Mapping[str, str]  # x-ratelimit-*, with this request counted


class Statement(NamedTuple):
    """One tenant's quotas, and its charges."""

    allowances: Mapping[str, Allowance]
    day: int
    today: Totals
    this_month: Totals


class QuotaCall(Protocol[T_co]):
    """A store's `reserve` or `check`."""

    def __call__(self, caller: Caller, tokens: int, /, *, cost: int) -> Awaitable[T_co]: ...


class QuotaExceededError(RefusedError):
    """A refusal with the x-ratelimit-* headers for its 429."""

    def __init__(self, ruling: Ruling, headers: Mapping[str, str]) -> None:
        super().__init__(Reason.QUOTA_EXCEEDED, ruling.message)
        self.ruling = ruling
        self.headers = headers


async def ask_quotas(
    ask: QuotaCall[T], classified: ClassifiedRequest, backends: Backends
) -> tuple[T | None, ClassifiedRequest]:
    """Asks again for as long as a smaller form of the request may fit. Raises RefusedError.

    An observed request is neither changed nor refused. If enforcing would have refused it, there is no answer.
    """
    enforced = classified
    try:
        while not would_be_refused(classified):
            try:
                cost = cost_to_reserve(enforced, backends)
                answer = await ask(enforced.caller, tokens_to_reserve(enforced), cost=cost)
            except RefusedError as error:
                enforced = fitted_to_quota(enforced, error, backends)
            else:
                return answer, noting(classified, enforced) if classified.is_observed else enforced
    except RefusedError as error:
        if not classified.is_observed:
            raise
        classified = noting(classified, error)
    return None, classified


class QuotaStore(ABC):
    """A rate limiter with storage: `LocalQuotaStore` for one gateway, and `SharedQuotaStore` for several."""

    def __init__(self, clock: Callable[[], float], limits: Limits) -> None:
        self._clock = clock
        self._max_unlisted = limits.unlisted_tenants_a_day
        self._listed: dict[str, Caller] = {}

    @abstractmethod
    async def open(self, contract: Contract) -> None:
        """Call at start, and before a reload takes effect. Raises StateError if the contract cannot be served."""

    @abstractmethod
    async def reserve(self, caller: Caller, tokens: int, in_lane: bool = False, cost: int = 0) -> Reservation:
        """Checks and takes from every quota in one step. Raises RefusedError, for a 429 QuotaExceededError.

        `in_lane` is for a batch job's line. It takes no concurrent request, and leaves half of each minute's allowance.
        """

    def waive(self, caller: Caller) -> Reservation:
        """For an observed request that enforcing would have refused."""
        return Reservation(Lease(caller, 0, self._clock(), is_waived=True), {})

    @abstractmethod
    async def check(self, caller: Caller, tokens: int, cost: int = 0) -> None:
        """Raises what `reserve` would, and takes nothing."""

    @abstractmethod
    def today(self) -> int:
        """The day in which to count a charge that is settled now."""

    @abstractmethod
    async def settle(self, reservation: Reservation, charge: Charge | None) -> None:
        """Charges what was used and returns the rest. None is a refusal, which costs nothing.

        Safe to repeat, and it takes effect even if the caller is cancelled while it waits.
        """

    @abstractmethod
    async def usage(self) -> Usage:
        """The remaining allowance of each tenant that has quotas."""

    @abstractmethod
    async def statement(self, caller: Caller) -> Statement:
        """Raises RefusedError if the store cannot be read."""

    @abstractmethod
    async def close(self) -> None: ...

    @staticmethod
    def _listed_in(contract: Contract) -> dict[str, Caller]:
        return {name: Caller(name, tenant.terms) for name, tenant in contract.tenants.items() if name != OTHER_TENANTS}

    def _enforce(
        self, limiter: RateLimiter, caller: Caller, tokens: int, cost: int, now_s: float, in_lane: bool, unlisted: int
    ) -> None:
        """Raises what `reserve` does. `unlisted` is how many tenants outside the contract have usage today."""
        try:
            limiter.check(caller, tokens, now_s, in_lane, cost)
        except RefusedError as error:
            if error.ruling.reason is not Reason.QUOTA_EXCEEDED:
                raise
            raise QuotaExceededError(error.ruling, rate_limit_headers(limiter.allowances(caller, now_s))) from None
        # Each costs a row or a key, and anyone can make up more. Serving one without storing its usage voids its quota.
        if unlisted < self._max_unlisted or caller.tenant in self._listed:
            return
        if (quotas := caller.terms.quotas).need_storage and not limiter.tokens_today(caller.tenant):
            rule = rule_of(caller.terms, f"quotas.{'tokens_per_day' if quotas.tokens_per_day else 'cost_per_month'}")
            message = (
                f"Tenant {quoted(caller.tenant)} is not listed under `tenants`, and {self._max_unlisted} unlisted "
                f"tenants have been served today, which is the most that a quota ({rule}) is kept for. "
                "Retry at 00:00 UTC, or ask the operator to list it."
            )
            wait_s = limiter.calendar.until_midnight_s(now_s)
            refusal = Ruling(Decision.REFUSE, Reason.QUOTA_EXCEEDED, rule, message, retry_after_s=wait_s)
            raise QuotaExceededError(refusal, {})


class LaneQuotas:
    """A blocking front to a store, for a batch job's lines: they wait for quota where other requests get a 429.

    A tenant's lines wait in order, so only the first polls the store, and small ones cannot starve a large one. Those
    that reserve no money have a queue of their own, or a spend limit would stop the jobs of a free backend too.
    """

    def __init__(self, store: QuotaStore, sleep: Callable[[float], Awaitable[None]] = asyncio.sleep) -> None:
        self._store = store
        self._sleep = sleep
        self._locks = WeakValueDictionary[tuple[str, bool], asyncio.Lock]()

    async def reserve(self, current_caller: Callable[[], Caller], tokens: int, cost: int = 0) -> Reservation:
        """`current_caller` gives the terms now in force. Raises RefusedError only if waiting cannot help."""
        async with self._locks.setdefault((current_caller().tenant, cost > 0), asyncio.Lock()):
            while True:
                try:
                    return await self._store.reserve(current_caller(), tokens, in_lane=True, cost=cost)
                except RefusedError as error:
                    if (wait_s := error.ruling.retry_after_s) is None:
                        raise
                await self._sleep(min(max(wait_s, _LEAST_SLEEP_S), _MOST_SLEEP_S))


def as_numbers(allowances: Mapping[str, Allowance]) -> dict[str, dict[str, float | None]]:
    """For /kvgate/status, where money is only shown, and may be a float."""
    return {
        key: {name: float(value) if isinstance(value, Decimal) else value for name, value in asdict(each).items()}
        for key, each in allowances.items()
    }


def rate_limit_headers(allowances: Mapping[str, Allowance]) -> dict[str, str]:
    """OpenAI's headers have room for one token quota, so they show the one with less left."""
    headers = {}
    for unit, keys in (("requests", ["requests_per_minute"]), ("tokens", ["tokens_per_minute", "tokens_per_day"])):
        if present := [allowances[key] for key in keys if key in allowances]:
            tightest = min(present, key=lambda allowance: allowance.remaining)
            headers[f"x-ratelimit-limit-{unit}"] = str(tightest.limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(tightest.remaining)
            headers[f"x-ratelimit-reset-{unit}"] = _duration(tightest.reset_s or 0.0)
    return headers


def _duration(seconds: float) -> str:
    """As OpenAI writes one: 20ms, 1.5s, 6m0s, 3h0m12s."""
    milliseconds = ceil(seconds * 1000)
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, milliseconds = divmod(milliseconds, 60_000)
    hours, minutes = divmod(minutes, 60)
    larger = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{larger}{milliseconds / 1000:g}s"
