"""What holds for the embedded store and for Redis alike."""

import asyncio
from contextlib import AsyncExitStack
from random import Random

import pytest

from kvgate.gateway.quotas.store import LaneQuotas, QuotaExceededError
from kvgate.policies.decisions import RefusedError
from kvgate.policies.quotas import DAY_S
from support.quotas import (
    DAILY,
    MIDNIGHT,
    NOON,
    Clock,
    caller,
    charge,
    contract,
    embedded_store,
    left_for,
    left_today,
    shared_store,
    spend,
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "quotas", ["requests_per_minute: 3", "tokens_per_minute: 300", "tokens_per_day: 300", "max_concurrent_requests: 3"]
)
async def test_with_room_for_three_exactly_three_of_fifty_get_in(opened, quotas):
    limited = contract(quotas)
    async with opened(limited) as store:
        attempts = [store.reserve(caller(limited, "unlisted"), 100) for _ in range(50)]
        results = await asyncio.gather(*attempts, return_exceptions=True)
    assert sum(isinstance(result, QuotaExceededError) for result in results) == 47
    assert sum(not isinstance(result, Exception) for result in results) == 3


async def test_admissions_and_refusals_both_carry_rate_limit_headers(opened):
    limited = contract("requests_per_minute: 120, tokens_per_minute: 600, tokens_per_day: 700")
    clock = Clock()
    async with opened(limited, clock) as store:
        reservation = await store.reserve(caller(limited), 600)
        assert reservation.headers == {
            "x-ratelimit-limit-requests": "120",
            "x-ratelimit-remaining-requests": "119",
            "x-ratelimit-reset-requests": "500ms",
            "x-ratelimit-limit-tokens": "600",
            "x-ratelimit-remaining-tokens": "0",
            "x-ratelimit-reset-tokens": "1m0s",
        }
        await store.settle(reservation, charge(store, 600))
        clock.now_s += 58.5
        with pytest.raises(QuotaExceededError) as caught:
            await store.reserve(caller(limited), 200)
    assert caught.value.ruling.rule == "tenants.acme.quotas.tokens_per_day"
    assert caught.value.headers["x-ratelimit-remaining-tokens"] == "100"
    assert caught.value.headers["x-ratelimit-reset-tokens"] == "11h59m1.5s"


async def test_a_check_refuses_like_a_reservation_and_charges_nothing(opened):
    async with opened() as store:
        await store.check(caller(DAILY), 1000)
        await spend(store, 1000)
        with pytest.raises(QuotaExceededError):
            await store.check(caller(DAILY), 1)


async def test_a_reload_keeps_balances_and_leases(opened):
    async with opened() as store:
        await spend(store, 300)
        running = await store.reserve(caller(DAILY), 200)
        await store.open(contract("tokens_per_day: 2000, max_concurrent_requests: 5"))
        assert [quota["remaining"] for quota in (await store.usage())["acme"].values()] == [1500, 4]
        await store.settle(running, charge(store, 50))
        assert [quota["remaining"] for quota in (await store.usage())["acme"].values()] == [1650, 5]


async def test_back_to_back_calls_fit_a_limit_of_one_and_a_second_settlement_does_nothing(opened):
    limited = contract("max_concurrent_requests: 1, tokens_per_day: 1000")
    async with opened(limited) as store:
        for _ in range(5):
            reservation = await store.reserve(caller(limited), 100)
            await store.settle(reservation, charge(store, 10))
            await store.settle(reservation, charge(store, 10))
        assert await left_today(store) == 950


async def test_a_day_outlasts_its_gateway_and_ends_at_midnight(opened):
    async with opened() as store:
        await spend(store, 300)
    async with opened() as store:
        assert await left_today(store) == 700
    async with opened(clock=Clock(NOON + 43_200)) as store:
        assert await left_today(store) == 1000


@pytest.mark.parametrize("name", ["acme", "unlisted"])
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_clock_set_back_over_midnight_grants_no_fresh_day(opened, name, restarts):
    clock = Clock(MIDNIGHT + 5)
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(opened(DAILY, clock))
        await spend(store, 600, name)
        for at_s, left in ((-100, 400), (-10, 300), (5, 200), (DAY_S, 1000)):
            clock.now_s = MIDNIGHT + at_s
            if restarts:
                await stack.aclose()
                store = await stack.enter_async_context(opened(DAILY, clock))
            assert await left_for(store, name) == left
            await spend(store, 100, name)


async def test_a_refusal_after_the_clock_was_set_back_names_the_midnight_that_will_help(opened):
    clock = Clock(MIDNIGHT)
    async with opened(DAILY, clock) as store:
        await spend(store, 1000)
        clock.now_s -= 10
        with pytest.raises(QuotaExceededError) as caught:
            await spend(store, 1)
    assert caught.value.ruling.retry_after_s == DAY_S + 10


async def test_a_clock_that_was_years_out_neither_refills_the_day_nor_stops_the_next(opened):
    clock = Clock(NOON + 3650 * DAY_S)
    async with opened(DAILY, clock) as store:
        await spend(store, 600)
        for now_s, left in ((NOON, 400), (MIDNIGHT, 1000), (DAY_S, 900), (MIDNIGHT + 60, 800)):
            clock.now_s = now_s
            assert await left_for(store, "acme") == left
            await spend(store, 100)


async def test_past_the_cap_a_new_unlisted_tenant_is_refused_until_midnight_and_nobody_else_notices(opened):
    clock, by_minute = Clock(), contract("tokens_per_minute: 1000")
    async with opened(DAILY, clock, unlisted_tenants_a_day=2) as store:
        await store.settle(await store.reserve(caller(DAILY, "refused"), 100), None)
        for name in ("a", "a", "b"):
            await spend(store, 100, name)
        with pytest.raises(QuotaExceededError, match="2 unlisted tenants have been served today") as caught:
            await spend(store, 1, "c")
        assert caught.value.ruling.retry_after_s == MIDNIGHT - NOON
        await spend(store, 100)
        await store.settle(await store.reserve(caller(by_minute, "without a daily quota"), 1), charge(store, 1))
    clock.now_s += 3600
    async with opened(DAILY, clock, unlisted_tenants_a_day=2) as store:
        with pytest.raises(QuotaExceededError):
            await store.check(caller(DAILY, "c"), 1)
        assert [await left_for(store, name) for name in ("a", "b", "acme")] == [800, 900, 900]
        clock.now_s = MIDNIGHT
        for name in ("acme", "c", "d"):
            await spend(store, 1, name)


def lane_of(store, clock, naps):
    async def sleep(seconds):
        naps.append(seconds)
        clock.now_s += seconds
        await asyncio.sleep(0)

    return LaneQuotas(store, sleep)


async def test_lines_wait_in_turn_for_a_quota_and_only_the_first_keeps_asking(opened):
    limited, clock, naps, granted = contract("tokens_per_minute: 600"), Clock(), [], []
    async with opened(limited, clock) as store:
        lane = lane_of(store, clock, naps)

        async def line(tokens):
            await lane.reserve(lambda: caller(limited), tokens)
            granted.append((tokens, round(clock.now_s - NOON)))

        await asyncio.gather(*map(line, [100, 600, *[10] * 20]))
    # The large one needs a full bucket. The rest wait until it is half full again.
    assert granted[:4] == [(100, 0), (600, 10), (10, 41), (10, 42)]
    assert len(naps) <= 61


async def test_lines_take_no_concurrent_request_but_do_hold_their_tokens(opened):
    limited = contract("max_concurrent_requests: 1, tokens_per_day: 1000")
    async with opened(limited) as store:
        lines = [await LaneQuotas(store).reserve(lambda: caller(limited), 100) for _ in range(3)]
        await store.reserve(caller(limited), 100)
        lines.append(await LaneQuotas(store).reserve(lambda: caller(limited), 100))
        assert await left_today(store) == 500
        for line in lines:
            await store.settle(line, charge(store, 10))
        assert [quota["remaining"] for quota in (await store.usage())["acme"].values()] == [860, 0]


async def test_a_waiting_line_follows_a_reload_and_never_waits_for_what_cannot_fit(opened):
    clock, naps = Clock(), []
    async with opened(DAILY, clock) as store:
        lane = lane_of(store, clock, naps)
        await spend(store, 900)
        await lane.reserve(lambda: caller(DAILY if len(naps) < 5 else contract("tokens_per_day: 2000")), 500)
        with pytest.raises(RefusedError, match="whole allowance is 1000"):
            await lane.reserve(lambda: caller(DAILY), 1001)
    assert naps == [1] * 5


async def answer(store, who, *asked):
    try:
        reservation = await store.reserve(who, *asked)
    except RefusedError as error:
        return None, error.ruling
    return reservation, reservation.headers


@pytest.mark.parametrize("seed", range(4))
async def test_both_stores_give_the_same_answers_to_any_calls(redis, tmp_path, seed):
    redis.client.flushall()
    rng, clock, running, answers = Random(seed), Clock(NOON + seed % 2 * 27 * DAY_S + 42_700), [], set()
    fixed = "tokens_per_day: 9000, max_concurrent_requests: 4"
    terms = [
        contract(f"requests_per_minute: {r}, tokens_per_minute: {t}, cost_per_month: {c}, {fixed}")
        for r, t, c in ((20, 1000, 300_000_000_000), (5, 2500, 200_000_000_000.25))
    ]
    of = terms[0]
    async with embedded_store(tmp_path, of, clock) as one, shared_store(redis.url, of, clock) as other:
        for _ in range(400):
            clock.now_s += rng.choice([0, 0, 0.25, 1, 8])
            if running and rng.random() < 0.4:
                used, cost = rng.choice([None, rng.randrange(500)]), rng.randrange(10**23 // 3)
                for store, reservation in zip((one, other), running.pop(rng.randrange(len(running))), strict=True):
                    await store.settle(reservation, charge(store, used, cost))
                continue
            of, tokens = rng.choice(terms) if rng.random() < 0.03 else of, rng.randrange(1, 400)
            asked = caller(of), tokens, rng.random() < 0.3, rng.randrange(10**23)
            held, said = zip(*[await answer(store, *asked) for store in (one, other)], strict=True)
            assert said[0] == said[1]
            answers.add(None if held[0] else said[0].rule)
            running += [held] if held[0] else []
        assert (await one.statement(caller(of)))[1:] == (await other.statement(caller(of)))[1:]
    assert len(answers) >= 3
    assert "tenants.acme.quotas.cost_per_month" in answers
