"""Spend limits and ledgers, in both stores."""

import asyncio
from decimal import Decimal

import pytest

from kvgate.gateway.quotas.store import LaneQuotas, QuotaExceededError, ask_quotas
from kvgate.policies.contract.load import parse_contract
from kvgate.policies.decisions import RefusedError
from kvgate.policies.quotas import DAY_S
from kvgate.policies.request import BackendCandidate, ClassifiedRequest, TokenizedPrompt
from kvgate.policies.spend import PICOS, money
from support.gate import PATIENCE_S
from support.quotas import MIDNIGHT, NOON, Clock, caller, charge, contract, pay

pytestmark = pytest.mark.anyio

TEN = contract("cost_per_month: 10")
NOVEMBER = MIDNIGHT + 27 * DAY_S
PRICED = parse_contract("""
service: api
backends:
  free:
  cheap: {price: {input_per_million: 10000, output_per_million: 10000}}
  dear: {price: {input_per_million: 40000, output_per_million: 80000}}
traffic_classes: {chat: {max_prompt_tokens: 50, max_output_tokens: 50}}
tenants: {acme: {quotas: {cost_per_month: 10}}, "*": {}}
""")


def request(*backends, **candidate):
    """It may cost 1 on `cheap`, and 6 on `dear`."""
    chat = PRICED.traffic_classes["chat"]
    primary, *routes = (BackendCandidate(name, TokenizedPrompt(range(50)), 50, **candidate) for name in backends)
    return ClassifiedRequest(caller(PRICED), chat, chat.priority, None, primary, tuple(routes))


async def granted(store, *backends, **candidate):
    reservation, fitted = await ask_quotas(store.reserve, request(*backends, **candidate), PRICED.backends)
    return [each.backend for each in (fitted.primary, *fitted.routes)], money(reservation.lease.cost), fitted.primary


async def test_with_money_for_three_exactly_three_of_fifty_get_in(opened):
    async with opened(TEN) as store:
        attempts = [store.reserve(caller(TEN, "unlisted"), 1, cost=3 * PICOS) for _ in range(50)]
        results = await asyncio.gather(*attempts, return_exceptions=True)
    assert sum(isinstance(result, QuotaExceededError) for result in results) == 47
    assert {result.ruling.retry_after_s for result in results if isinstance(result, Exception)} == {1}


@pytest.mark.parametrize("name", ["acme", "unlisted"])
async def test_the_largest_limit_holds_to_the_last_pico_across_days_and_restarts(opened, name):
    vast, clock = contract("cost_per_month: 999999999999.999999"), Clock()
    for cost in (999_999_999_998 * PICOS + 999_999_999_999, 999_999_000_000):
        async with opened(vast, clock) as store:
            await pay(store, vast, cost, name)
        clock.now_s += DAY_S
    async with opened(vast, clock) as store:
        with pytest.raises(QuotaExceededError, match=r"has 0\.000000000001 of its 999999999999\.999999") as caught:
            await pay(store, vast, 2, name)
        assert caught.value.ruling.retry_after_s == NOVEMBER - clock.now_s
        await pay(store, vast, 1, name)
        statement = await store.statement(caller(vast, name))
    assert (statement.today.cost, money(statement.this_month.cost)) == (1, "999999999999.999999")


async def test_a_new_month_begins_from_nothing_but_the_requests_that_are_running(opened):
    clock = Clock(NOVEMBER - 1)
    async with opened(TEN, clock) as store:
        await pay(store, TEN, 7 * PICOS)
        running = await store.reserve(caller(TEN), 1, cost=3 * PICOS)
        clock.now_s = NOVEMBER
        assert (await store.statement(caller(TEN))).allowances["cost_per_month"].remaining == 7
        await store.settle(running, charge(store, 1, PICOS // 2))
        statement = await store.statement(caller(TEN))
    assert (statement.allowances["cost_per_month"].remaining, statement.this_month.requests) == (Decimal("9.5"), 1)


@pytest.mark.parametrize("name", ["acme", "unlisted"])
async def test_a_limit_that_a_reload_adds_counts_what_was_spent_without_one(opened, name):
    unlimited, clock = contract(""), Clock()
    async with opened(unlimited, clock) as store:
        await pay(store, unlimited, 9 * PICOS, name)
        clock.now_s += DAY_S
        await store.open(TEN)
        with pytest.raises(QuotaExceededError, match="has 1 of its 10"):
            await pay(store, TEN, 2 * PICOS, name)


async def test_a_request_reserves_its_dearest_route_and_loses_any_that_it_cannot_afford(opened):
    async with opened(PRICED) as store:
        assert (await granted(store, "cheap", "dear", "free"))[:2] == (["cheap", "dear", "free"], "6")
        assert (await granted(store, "cheap", "dear", "free"))[:2] == (["cheap", "free"], "1")


async def test_a_tenant_that_cannot_afford_its_backend_takes_a_route_that_it_can(opened):
    async with opened(PRICED) as store:
        await pay(store, PRICED, 9 * PICOS)
        backends, cost, primary = await granted(store, "dear", "cheap", "free")
        assert (backends, cost, primary.rulings[-1].decision) == (["cheap", "free"], "1", "route")
        assert (await granted(store, "dear", "cheap", "free"))[:2] == (["free"], "0")
        with pytest.raises(QuotaExceededError, match=r"reserves 1 for .* when its running requests have ended"):
            await granted(store, "cheap", "dear")


async def test_only_a_ceiling_is_lowered_to_what_the_month_has_left(opened):
    async with opened(PRICED) as store:
        await pay(store, PRICED, 7 * PICOS)
        with pytest.raises(QuotaExceededError, match="Retry next month"):
            await granted(store, "dear")
        _, cost, primary = await granted(store, "dear", shortest_reply=1)
    assert (cost, str(primary.rulings[-1].reduction)) == ("2.96", "max_tokens=50->12")


async def test_a_line_that_waits_for_next_month_does_not_hold_up_those_for_a_free_backend(opened):
    async with opened(TEN) as store:
        await pay(store, TEN, 10 * PICOS)
        lane = LaneQuotas(store)
        priced, free = (asyncio.create_task(lane.reserve(lambda: caller(TEN), 1, cost)) for cost in (1, 0))
        done, _ = await asyncio.wait([priced, free], timeout=PATIENCE_S, return_when=asyncio.FIRST_COMPLETED)
        priced.cancel()
    assert done == {free}


async def test_a_request_that_costs_more_than_a_whole_month_is_not_told_to_retry(opened):
    async with opened(TEN) as store:
        with pytest.raises(RefusedError) as caught:
            await pay(store, TEN, 11 * PICOS)
    assert (caught.value.ruling.reason, caught.value.ruling.retry_after_s) == ("exceeds_tenant_limit", None)


async def test_past_the_cap_a_new_unlisted_tenant_is_refused_if_it_has_a_limit_and_is_not_stored_if_not(opened):
    unlimited = contract("")
    for names, of in ((["a", "b"], TEN), (["c", "a", "acme"], unlimited)):
        async with opened(of, Clock(NOON), unlisted_tenants_a_day=2) as store:
            for name in names:
                await pay(store, of, 1, name)
    async with opened(TEN, unlisted_tenants_a_day=2) as store:
        with pytest.raises(QuotaExceededError, match=r"2 unlisted tenants .*cost_per_month"):
            await pay(store, TEN, 1, "d")
        costs = [(await store.statement(caller(TEN, name))).today.cost for name in ("a", "b", "c", "acme")]
    assert costs == [2, 1, 0, 1]
