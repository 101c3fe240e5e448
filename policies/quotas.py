"""The rate limiter: token buckets and counters for each tenant's quotas.

Each per-minute quota is a token bucket that holds one minute's limit and refills at limit / 60 a second. So a tenant
may burst a whole minute's worth, and a request for `amount` must wait

    (spent + amount - limit) * 60 / limit

seconds, which is its Retry-After. The daily quota is a counter over the UTC day, the spend limit one over the calendar
month, and concurrency is a count of leases.

A reply's length is not known in advance, so a request reserves its prompt and all of its max_tokens, from every quota
or from none, and gets a lease. Settling the lease replaces the reservation with what was really used. Reserving the
worst case is what keeps many concurrent requests from overrunning a quota together.

An observed request that a quota would refuse gets a waived lease. It holds nothing, as the refused request would have
held nothing, so later requests get the rulings that enforcing would give, and no bucket runs into debt. What it uses is
still charged to its day.

There is no I/O here. Time is an argument, in Unix seconds, and may step either way. The limits come with each call, so
a reload needs no notice. `gateway/cluster/accounts.lua` repeats this arithmetic in Redis.
"""

from collections import OrderedDict
from collections.abc import Container, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from decimal import Decimal
from math import ceil, floor
from typing import NamedTuple, Self

from kvgate.policies.contract.model import Quotas
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Decision, Reason, RefusedError, quoted, rule_of
from kvgate.policies.request import Caller, ClassifiedRequest
from kvgate.policies.rules.fitting import fitted_to_day
from kvgate.policies.spend import Backends, SpendRefusal, cost_to_reserve, fitted_to_month, money, month_of, picos

MINUTE_S = 60
DAY_S = 86_400
# Nothing says when a running request will end, so a caller that waits for one is asked to look again soon.
_RUNNING_RETRY_S = 1.0
_KEPT_FROM_LANE = 0.5  # of each minute's allowance, so that a batch job leaves its tenant's other requests room
_CLOCK_GRAIN_S = 1e-6  # a float holds Unix time no finer


def utc_day(now_s: float) -> int:
    return int(now_s // DAY_S)


@dataclass(slots=True)
class Calendar:
    """The day to which tokens are counted. It is the clock's day, except that it does not run backwards.

    When the clock is set back over midnight, the day that had begun goes on, and does not begin again at that midnight.
    Any other midnight begins a day, or a clock that was once years ahead would stop the calendar for as long.
    """

    day: int = -1
    clock_day: int = -1  # at the last look

    def today(self, now_s: float) -> int:
        if (clock_day := utc_day(now_s)) > self.clock_day:
            self.day = clock_day
        self.clock_day = clock_day
        return self.day

    def until_midnight_s(self, now_s: float) -> float:
        """Until the one that ends `day`."""
        return DAY_S - now_s % DAY_S + (DAY_S if self.day == utc_day(now_s) + 1 else 0)


def tokens_to_reserve(classified: ClassifiedRequest) -> int:
    """Enough for the request wherever it ends up running."""
    tokens = classified.primary.most_tokens
    for route in filter(None, classified.routes):
        tokens = max(tokens, route.most_tokens)
    return tokens


def fitted_to_quota(classified: ClassifiedRequest, error: RefusedError, backends: Backends) -> ClassifiedRequest:
    """A smaller form of the request, which the quota that refused it may take. Or raises the error."""
    if isinstance(error.ruling, SpendRefusal):
        return fitted_to_month(classified, error, backends)
    return fitted_to_day(classified, error)


def would_be_refused(observed: ClassifiedRequest) -> bool:
    return bool(observed.would) and observed.would[-1].decision is Decision.REFUSE


def noting(observed: ClassifiedRequest, enforced: ClassifiedRequest | RefusedError) -> ClassifiedRequest:
    """The observed request as it was, with what its quotas made of it added to `would`."""
    if isinstance(enforced, RefusedError):
        return replace(observed, would=(*observed.would, enforced.ruling))
    added = [ruling for ruling in enforced.primary.rulings if ruling not in observed.primary.rulings]
    return replace(observed, would=(*observed.would, *added)) if added else observed


class Allowance(DataStruct, frozen=True):
    """The state of one quota, as the rate-limit headers give it."""

    limit: int | Decimal  # money is a Decimal
    remaining: int | Decimal
    reset_s: float | None  # until it is whole again; None if that depends on running requests


class Spending(NamedTuple):
    """The amount that a tenant has taken of each quota."""

    requests: float
    tokens: float
    tokens_today: int = 0
    reserved_tokens: int = 0
    running: int = 0
    reserved_cost: int = 0
    cost_this_month: int = 0


class Lease(DataStruct, eq=False):
    """One request's reservation, held until it is settled."""

    caller: Caller
    tokens: int
    taken_s: float
    in_lane: bool = False  # a batch job's line, which does not count as running
    cost: int = 0
    is_waived: bool = False  # it holds nothing, and is only charged
    settled: bool = False


@dataclass(slots=True)
class _TokenBucket:
    """A token bucket. It counts what is spent, not what is left, so that a new limit applies to the same spending."""

    limit: int | None = None
    spent: float = 0.0
    full_s: float = 0.0  # when it was last seen with nothing spent

    def advance(self, elapsed_s: float, limit: int | None, now_s: float) -> None:
        if self.limit is not None:
            self.spent = max(0.0, self.spent - elapsed_s * self.limit / MINUTE_S)
        if limit is not None and limit != self.limit:
            # A lower limit empties the bucket at worst; the old spending could take hours to repay at the new rate.
            self.limit, self.spent = limit, min(self.spent, limit)
        if self.spent == 0:
            self.full_s = now_s

    def wait_s(self, amount: int, in_lane: bool = False) -> float:
        assert self.limit is not None
        needed = min(amount + _KEPT_FROM_LANE * self.limit, self.limit) if in_lane else amount
        return max(0.0, (self.spent + needed - self.limit) * MINUTE_S / self.limit)

    def correct(self, difference: int, taken_s: float) -> None:
        # Once the bucket has refilled, a refund would return the same tokens a second time.
        if difference > 0 or self.full_s <= taken_s:
            self.spent = max(0.0, self.spent + difference)

    def allowance(self) -> Allowance:
        assert self.limit is not None
        return Allowance(self.limit, max(0, floor(self.limit - self.spent)), self.wait_s(self.limit))


@dataclass(slots=True)
class _Account:
    caller: Caller  # as last seen
    seen_s: float
    day: int
    requests: _TokenBucket = field(default_factory=_TokenBucket)
    tokens: _TokenBucket = field(default_factory=_TokenBucket)
    tokens_today: int = 0  # settled ones
    restored: bool = False
    reserved_tokens: int = 0
    running: int = 0
    cost_this_month: int = 0  # settled, too
    reserved_cost: int = 0

    def advance(self, quotas: Quotas, now_s: float, day: int) -> None:
        elapsed_s = max(0.0, now_s - self.seen_s)  # a clock that is set back refills nothing
        if quotas.requests_per_minute or self.requests.limit:
            self.requests.advance(elapsed_s, quotas.requests_per_minute, now_s)
        if quotas.tokens_per_minute or self.tokens.limit:
            self.tokens.advance(elapsed_s, quotas.tokens_per_minute, now_s)
        if day != self.day:
            if day not in month_of(self.day):
                self.cost_this_month = 0
            self.day, self.tokens_today, self.restored = day, 0, self.is_restored_for(day)
        self.seen_s = now_s

    def is_restored_for(self, day: int) -> bool:
        """The next day starts from nothing. A clock that leaps further may land on a day with stored usage.

        A month's cost is read again each day, for what another gateway added to the file during a restart.
        """
        return self.restored and (
            day == self.day or (day == self.day + 1 and not self.caller.terms.quotas.cost_per_month)
        )

    def take(self, lease: Lease) -> None:
        quotas = lease.caller.terms.quotas
        if quotas.requests_per_minute is not None:
            self.requests.spent += 1
        if quotas.tokens_per_minute is not None:
            self.tokens.spent += lease.tokens
        self.reserved_tokens += lease.tokens
        self.reserved_cost += lease.cost
        self.running += not lease.in_lane

    def release(self, lease: Lease, used_tokens: int | None) -> None:
        quotas = lease.caller.terms.quotas
        self.reserved_tokens -= lease.tokens
        self.reserved_cost -= lease.cost
        self.running -= not lease.in_lane
        if used_tokens is None and quotas.requests_per_minute is not None:
            self.requests.correct(-1, lease.taken_s)
        if quotas.tokens_per_minute is not None:
            self.tokens.correct((used_tokens or 0) - lease.tokens, lease.taken_s)

    def waits(self, tokens: int, cost: int, in_lane: bool) -> Iterator[tuple[float, str]]:
        """Seconds until each quota has room for one more request, with the quota's key."""
        quotas = self.caller.terms.quotas
        if quotas.requests_per_minute is not None:
            yield self.requests.wait_s(1, in_lane), "requests_per_minute"
        if quotas.tokens_per_minute is not None:
            yield self.tokens.wait_s(tokens, in_lane), "tokens_per_minute"
        if quotas.tokens_per_day is not None:
            if self.tokens_today + tokens > quotas.tokens_per_day:
                yield self._until_midnight_s(), "tokens_per_day"
            elif self.tokens_today + self.reserved_tokens + tokens > quotas.tokens_per_day:
                yield _RUNNING_RETRY_S, "tokens_per_day"
        if cost and quotas.cost_per_month is not None:  # what is free is served, however much has been spent
            if cost > (left := picos(quotas.cost_per_month) - self.cost_this_month):
                yield self._until_next_month_s(), "cost_per_month"
            elif cost > left - self.reserved_cost:
                yield _RUNNING_RETRY_S, "cost_per_month"
        if (limit := quotas.max_concurrent_requests) is not None and self.running >= limit and not in_lane:
            yield _RUNNING_RETRY_S, "max_concurrent_requests"

    def allowances(self) -> dict[str, Allowance]:
        quotas = self.caller.terms.quotas
        allowances = {}
        if quotas.requests_per_minute is not None:
            allowances["requests_per_minute"] = self.requests.allowance()
        if quotas.tokens_per_minute is not None:
            allowances["tokens_per_minute"] = self.tokens.allowance()
        if (limit := quotas.tokens_per_day) is not None:
            remaining = max(0, limit - self.tokens_today - self.reserved_tokens)
            allowances["tokens_per_day"] = Allowance(limit, remaining, self._until_midnight_s())
        if (most := quotas.cost_per_month) is not None:
            unspent = Decimal(money(max(0, picos(most) - self.cost_this_month - self.reserved_cost)))
            allowances["cost_per_month"] = Allowance(most, unspent, self._until_next_month_s())
        if (limit := quotas.max_concurrent_requests) is not None:
            allowances["max_concurrent_requests"] = Allowance(limit, max(0, limit - self.running), None)
        return allowances

    def _until_midnight_s(self) -> float:
        return Calendar(self.day).until_midnight_s(self.seen_s)

    def _until_next_month_s(self) -> float:
        return self._until_midnight_s() + (month_of(self.day)[-1] - self.day) * DAY_S


class RateLimiter:
    """The quota accounts of all tenants. No call waits, so on one thread each is atomic."""

    def __init__(self) -> None:
        self.calendar = Calendar()
        self._accounts: OrderedDict[str, _Account] = OrderedDict()  # the longest unseen first

    @classmethod
    def of(cls, caller: Caller, spending: Spending, now_s: float, day: int) -> Self:
        """One account, as a store that is kept elsewhere has it now."""
        limiter = cls()
        limiter.calendar = Calendar(day, utc_day(now_s))
        account = limiter._account(caller, now_s)
        account.requests.spent, account.tokens.spent, account.tokens_today, account.reserved_tokens = spending[:4]
        account.running, account.reserved_cost, account.cost_this_month = spending[4:]
        return limiter

    def check(self, caller: Caller, tokens: int, now_s: float, in_lane: bool = False, cost: int = 0) -> None:
        """Raises RefusedError if any quota lacks room, naming the one that will have it last."""
        if not (quotas := caller.terms.quotas).limit_use:
            return
        for key, limit in (("tokens_per_minute", quotas.tokens_per_minute), ("tokens_per_day", quotas.tokens_per_day)):
            if limit is not None and tokens > limit:
                rule = rule_of(caller.terms, f"quotas.{key}")
                fact = f"The request needs {tokens} tokens, and the whole allowance is {limit} ({rule})"
                message = f"{fact}. Shorten the prompt, or lower any max_tokens."
                raise RefusedError(Reason.EXCEEDS_TENANT_LIMIT, message, rule=rule)
        account = self._account(caller, now_s)
        wait_s, key = max(account.waits(tokens, cost, in_lane), default=(0.0, ""))
        if wait_s > _CLOCK_GRAIN_S:
            allowance, wait_s = account.allowances()[key], ceil(wait_s * 1000) / 1000
            if key == "cost_per_month":
                raise _spend_refusal(account, cost, wait_s)
            error = _refusal(caller, key, allowance, tokens, wait_s)
            if key == "tokens_per_day" and (left := int(allowance.limit) - account.tokens_today) < tokens:
                error.ruling = replace(error.ruling, tokens_left=left)
            raise error

    def reserve(self, caller: Caller, tokens: int, now_s: float, in_lane: bool = False, cost: int = 0) -> Lease:
        """Takes from every quota, or raises RefusedError and takes from none."""
        self.check(caller, tokens, now_s, in_lane, cost)
        self.adopt(lease := Lease(caller, tokens, now_s, in_lane, cost), now_s)
        return lease

    def fit(self, classified: ClassifiedRequest, backends: Backends, now_s: float) -> ClassifiedRequest:
        """The form of the request that `reserve` would take now. Raises RefusedError."""
        while True:
            try:
                cost = cost_to_reserve(classified, backends)
                self.check(classified.caller, tokens_to_reserve(classified), now_s, classified.batch, cost)
            except RefusedError as error:
                if classified.batch and error.ruling.retry_after_s is not None:
                    raise
                classified = fitted_to_quota(classified, error, backends)
            else:
                return classified

    def admit(self, classified: ClassifiedRequest, backends: Backends, now_s: float) -> tuple[Lease, ClassifiedRequest]:
        """Fits and reserves, as the gateway does. Raises RefusedError, except for a request that is observed."""
        try:
            if not would_be_refused(classified):
                enforced = self.fit(classified, backends, now_s)
                tokens, cost = tokens_to_reserve(enforced), cost_to_reserve(enforced, backends)
                self.adopt(lease := Lease(enforced.caller, tokens, now_s, enforced.batch, cost), now_s)
                return lease, noting(classified, enforced) if classified.is_observed else enforced
        except RefusedError as error:
            if not classified.is_observed:
                raise
            classified = noting(classified, error)
        return Lease(classified.caller, 0, now_s, is_waived=True), classified

    def adopt(self, lease: Lease, now_s: float) -> None:
        """Counts a lease that another store has granted, whether or not it fits here."""
        self._account(lease.caller, now_s).take(lease)

    def settle(self, lease: Lease, used_tokens: int | None, now_s: float, cost: int = 0) -> int:
        """Returns the tokens charged to today. None is a refusal, which costs nothing. A repeat does nothing."""
        if lease.settled:
            return 0
        lease.settled = True
        # The account keeps its latest terms, which a reload may have changed since the lease was taken.
        account = self._account(self._accounts.get(lease.caller.tenant, lease).caller, now_s)
        if not lease.is_waived:
            account.release(lease, used_tokens)
        charged = used_tokens or 0 if lease.caller.terms.quotas.need_storage else 0
        account.cost_this_month += cost
        account.tokens_today += charged
        return charged

    def allowances(self, caller: Caller, now_s: float) -> dict[str, Allowance]:
        """What is left of each quota that the caller has, by its key in the contract. Changes nothing."""
        if not caller.terms.quotas.limit_use:
            return {}
        day = self.calendar.today(now_s)
        stored = self._accounts.get(caller.tenant) or _Account(caller, now_s, day)
        if stored is self._accounts.get(caller.tenant) and stored.caller is caller and stored.seen_s == now_s:
            return stored.allowances()
        account = replace(stored, caller=caller, requests=copy(stored.requests), tokens=copy(stored.tokens))
        account.advance(caller.terms.quotas, now_s, day)
        return account.allowances()

    def callers(self) -> Iterator[Caller]:
        """The callers with an account, the most recently seen first."""
        return (account.caller for account in reversed(self._accounts.values()))

    def tokens_today(self, tenant: str) -> int:
        """The settled tokens, as of the last call that checked or changed its account."""
        return self._accounts[tenant].tokens_today

    def cost_this_month(self, tenant: str) -> int:
        return self._accounts[tenant].cost_this_month if tenant in self._accounts else 0

    def is_restored(self, tenant: str, now_s: float) -> bool:
        return tenant in self._accounts and self._accounts[tenant].is_restored_for(self.calendar.today(now_s))

    def restore(self, caller: Caller, tokens_today: int, now_s: float, cost_this_month: int = 0) -> None:
        """Raises the day's count and the month's to stored figures."""
        account = self._account(caller, now_s)
        account.cost_this_month = max(account.cost_this_month, cost_this_month)
        account.tokens_today, account.restored = max(account.tokens_today, tokens_today), True

    def drop_idle(self, now_s: float, keep: Container[str] = ()) -> None:
        """Forgets tenants unseen for a minute. The count for the day goes too, so the caller must have stored it."""
        while self._accounts:
            tenant, account = next(iter(self._accounts.items()))
            if abs(now_s - account.seen_s) < MINUTE_S:
                return
            self._account(account.caller, now_s)
            holds_leases = account.running or account.reserved_tokens
            if not (holds_leases or account.requests.spent or account.tokens.spent or tenant in keep):
                del self._accounts[tenant]

    def _account(self, caller: Caller, now_s: float) -> _Account:
        account, day = self._accounts.get(caller.tenant), self.calendar.today(now_s)
        if account is None:
            account = self._accounts[caller.tenant] = _Account(caller, now_s, day)
        self._accounts.move_to_end(caller.tenant)
        account.caller = caller
        account.advance(caller.terms.quotas, now_s, day)
        return account


def _spend_refusal(account: _Account, cost: int, wait_s: float) -> RefusedError:
    caller = account.caller
    assert caller.terms.quotas.cost_per_month is not None
    limit, rule = picos(caller.terms.quotas.cost_per_month), rule_of(caller.terms, "quotas.cost_per_month")
    left = max(0, limit - account.cost_this_month)
    unreserved = max(0, left - account.reserved_cost)
    fact = (
        f"Tenant {quoted(caller.tenant)} has {money(unreserved)} of its {money(limit)} a month left to spend, "
        f"and this request reserves {money(cost)} for its prompt and any max_tokens ({rule})"
    )
    reason, retry_s = (Reason.EXCEEDS_TENANT_LIMIT, None) if cost > limit else (Reason.QUOTA_EXCEEDED, wait_s)
    when = "when its running requests have ended" if cost <= left else "next month, by UTC"
    advice = f"Retry {when}, or ask for fewer tokens" if retry_s else "Shorten the prompt, or lower any max_tokens"
    error = RefusedError(reason, message := f"{fact}. {advice}.")
    error.ruling = SpendRefusal(
        Decision.REFUSE, reason, rule, message, retry_after_s=retry_s, left=left, unreserved=unreserved
    )
    return error


def _refusal(caller: Caller, key: str, allowance: Allowance, tokens: int, wait_s: float) -> RefusedError:
    rule = rule_of(caller.terms, f"quotas.{key}")
    advice = f"Retry in {wait_s:g} s"
    if key == "max_concurrent_requests":
        fact, advice = f"is at its limit of {allowance.limit} requests at once", "Retry when one has ended"
    elif key == "requests_per_minute":
        fact = f"has used its {allowance.limit} requests a minute"
    else:
        fact = (
            f"has {allowance.remaining} of its {allowance.limit} tokens a {key.removeprefix('tokens_per_')} left, "
            f"and this request reserves {tokens} for its prompt and any max_tokens"
        )
        if key == "tokens_per_day":
            waits_for_running = wait_s <= _RUNNING_RETRY_S
            advice = "Retry when its running requests have ended" if waits_for_running else "Retry at 00:00 UTC"
        advice += ", or ask for fewer tokens"
    message = f"Tenant {quoted(caller.tenant)} {fact} ({rule}). {advice}."
    return RefusedError(Reason.QUOTA_EXCEEDED, message, rule=rule, retry_after_s=wait_s)
