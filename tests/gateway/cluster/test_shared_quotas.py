"""Several gateways on one real Redis, and what happens when one of them or the store dies."""

import asyncio
import signal
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from kvgate.gateway.errors import StateError
from kvgate.gateway.quotas.store import QuotaExceededError
from kvgate.policies.contract.load import parse_contract
from kvgate.policies.decisions import RefusedError
from kvgate.policies.spend import PICOS
from support.gate import PATIENCE_S
from support.programs import free_port, redis_server
from support.quotas import (
    DAILY,
    MIDNIGHT,
    TEXT,
    Clock,
    caller,
    charge,
    contract,
    left_for,
    left_today,
    pay,
    shared_store,
    spend,
)

pytestmark = pytest.mark.anyio

TWO_AT_ONCE = contract("max_concurrent_requests: 2, tokens_per_day: 1000")
TEN = contract("cost_per_month: 10")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def redis(tmp_path):
    with redis_server(tmp_path) as server:
        yield server


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def back(store):
    await until(lambda: store.redis.up and store.redis.last_failure is None)


async def free_slots(store):
    return (await store.usage())["acme"]["max_concurrent_requests"]["remaining"]


@pytest.mark.parametrize(
    "quotas", ["requests_per_minute: 3", "tokens_per_minute: 300", "tokens_per_day: 300", "max_concurrent_requests: 3"]
)
async def test_two_gateways_admit_no_more_than_one_quota(redis, quotas):
    limited = contract(quotas)
    async with shared_store(redis.url, limited) as one, shared_store(redis.url, limited) as other:
        attempts = [store.reserve(caller(limited), 100) for store in [one, other] * 25]
        results = await asyncio.gather(*attempts, return_exceptions=True)
    assert sum(isinstance(result, QuotaExceededError) for result in results) == 47
    assert sum(not isinstance(result, Exception) for result in results) == 3


async def test_a_reservation_is_one_round_trip_and_a_burst_shares_one(redis):
    async with shared_store(redis.url, lease_s=3600) as store:
        await store.usage()
        for count in (1, 50):
            redis.client.config_resetstat()
            await asyncio.gather(*[store.reserve(caller(DAILY), 1) for _ in range(count)])
            assert redis.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 1


async def test_services_on_one_store_share_nothing(redis):
    async with shared_store(redis.url) as one, shared_store(redis.url, service="another") as other:
        await spend(one, 300)
        assert (await left_today(one), await left_today(other)) == (700, 1000)


@pytest.mark.parametrize("in_lane", [False, True])
async def test_leases_last_as_long_as_their_gateway(redis, in_lane):
    clock = Clock()
    async with (
        shared_store(redis.url, TWO_AT_ONCE, clock, lease_s=1) as survivor,
        shared_store(redis.url, TWO_AT_ONCE, clock, lease_s=1) as doomed,
    ):
        await doomed.reserve(caller(TWO_AT_ONCE), 400, in_lane)
        await survivor.reserve(caller(TWO_AT_ONCE), 100)
        for _ in range(4):
            clock.now_s += 0.6
            await doomed.redis.ask(["renew"])
            await survivor.redis.ask(["renew"])
        assert (await free_slots(survivor), await left_today(survivor)) == (in_lane, 500)
        doomed.task.cancel()
        clock.now_s += 1.1
        assert await survivor.redis.ask(["renew"]) == 1
        assert (await free_slots(survivor), await left_today(survivor)) == (1, 900)


async def test_a_caller_who_leaves_in_mid_reservation_holds_nothing(redis):
    async with shared_store(redis.url, TWO_AT_ONCE) as store:
        for turns in range(1, 12):
            attempt = asyncio.create_task(store.reserve(caller(TWO_AT_ONCE), 100))
            for _ in range(turns):
                await asyncio.sleep(0)
            if not attempt.cancel():
                await store.settle(attempt.result(), None)
            await asyncio.wait([attempt])
            await store.usage()
            assert (await free_slots(store), await left_today(store)) == (2, 1000)


async def test_in_an_outage_each_gateway_keeps_the_limits_and_the_store_catches_up_afterwards(redis):
    async with shared_store(redis.url, TWO_AT_ONCE) as store:
        before = await store.reserve(caller(TWO_AT_ONCE), 100)
        redis.kill()
        await until(lambda: store.redis.last_failure)
        first = await store.reserve(caller(TWO_AT_ONCE), 100)
        with pytest.raises(QuotaExceededError):
            await store.reserve(caller(TWO_AT_ONCE), 100)
        await store.settle(first, charge(store, 30))
        await store.reserve(caller(TWO_AT_ONCE), 100)
        redis.start()
        await back(store)
        async with shared_store(redis.url, TWO_AT_ONCE) as other:
            assert (await free_slots(other), await left_today(other)) == (0, 770)
            await store.settle(before, charge(store, 5))
            assert (await free_slots(other), await left_today(other)) == (1, 865)


@asynccontextmanager
async def stalled(redis, store):
    """The store is in a hurry only meanwhile, so that a stall of this machine is no outage."""
    patient = store.redis.limits
    store.redis.limits = replace(patient, store_timeout_s=0.3)
    await store.redis.ask(["renew"])  # no patient call is left in flight
    redis.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:  # or a failure would hang in closing the store
        store.redis.limits = patient
        redis.process.send_signal(signal.SIGCONT)


@asynccontextmanager
async def killed(redis):
    redis.kill()
    try:
        yield
    finally:
        redis.start()


@asynccontextmanager
async def outage(redis, *stores, is_a_stall=False):
    """After a stall Redis has all that it had. After any other outage it is empty."""
    async with stalled(redis, *stores) if is_a_stall else killed(redis):
        await until(lambda: all(store.redis.last_failure for store in stores))
        yield
    for store in stores:
        await back(store)
        await store.usage()


@pytest.mark.parametrize("is_a_stall", [True, False], ids=["stall", "empty restart"])
@pytest.mark.parametrize("name", ["acme", "unlisted"])
async def test_an_outage_grants_no_fresh_day(redis, name, is_a_stall):
    clock = Clock()
    async with shared_store(redis.url, DAILY, clock, lease_s=3) as store:
        await back(store)
        await spend(store, 600, name)
        clock.now_s += 3600
        running = await store.reserve(caller(DAILY, name), 100)
        async with outage(redis, store, is_a_stall=is_a_stall):
            assert await left_for(store, name) == 300
            await spend(store, 50, name)
            await store.settle(running, charge(store, 10))
            assert await left_for(store, name) == 340
        async with shared_store(redis.url, DAILY, clock) as newcomer:
            assert await left_for(newcomer, name) == 340


async def cost_so_far(store, name="acme"):
    statement = await store.statement(caller(TEN, name))
    assert statement.today == statement.this_month
    return statement.today.cost


@pytest.mark.parametrize("is_a_stall", [True, False], ids=["stall", "empty restart"])
@pytest.mark.parametrize("name", ["acme", "unlisted"])
async def test_an_outage_grants_no_fresh_month_and_loses_no_charge(redis, name, is_a_stall):
    async with shared_store(redis.url, TEN, lease_s=3) as store:
        await back(store)
        await pay(store, TEN, 6 * PICOS + 1, name)
        await store.reserve(caller(TEN, name), 1, cost=PICOS)
        async with outage(redis, store, is_a_stall=is_a_stall):
            await pay(store, TEN, 2 * PICOS, name)
            with pytest.raises(QuotaExceededError, match=r"has 0\.999999999999 of"):
                await pay(store, TEN, PICOS, name)
            with pytest.raises(RefusedError, match="cannot be reached"):
                await store.statement(caller(TEN, name))
        async with shared_store(redis.url, TEN) as newcomer:
            assert await cost_so_far(newcomer, name) == 8 * PICOS + 1
            with pytest.raises(QuotaExceededError, match=r"has 0\.999999999999 of"):
                await pay(newcomer, TEN, PICOS, name)


@pytest.mark.parametrize("of", [TEN, contract("")], ids=["with a limit", "with no quota"])
async def test_gateways_restore_the_charges_that_they_both_saw_once(redis, of):
    async with shared_store(redis.url, of) as one, shared_store(redis.url, of) as other:
        for store, cost in ((one, 500), (other, 100)):
            await pay(store, of, cost)
            await cost_so_far(store)
        for total in (680, 760):
            async with outage(redis, one, other):
                await pay(one, of, 50)
                await pay(other, of, 30)
            assert [await cost_so_far(store) for store in (one, other, one)][1:] == [total, total]


async def test_the_money_that_a_dead_gateway_held_is_released(redis):
    clock = Clock()
    async with shared_store(redis.url, TEN, clock) as survivor, shared_store(redis.url, TEN, clock) as doomed:
        await doomed.reserve(caller(TEN), 1, cost=9 * PICOS + 7)
        await survivor.reserve(caller(TEN), 1, cost=PICOS // 2)
        doomed.task.cancel()
        clock.now_s += 1
        await survivor.redis.ask(["renew"])
        assert (await survivor.usage())["acme"]["cost_per_month"]["remaining"] == 9.5


async def test_the_first_stored_ledger_still_opens(redis):
    ledger = {"origin": "1728043100000000", "2024-10-04": "2 30 8 4 1 5", "month": "3 40 8 6 2 500000000005"}
    redis.client.hset("kvgate:v1:{api}:ledger:2024-10:acme", mapping=ledger)
    async with shared_store(redis.url, TEN) as store:
        _, _, today, this_month = await store.statement(caller(TEN))
    assert (today, this_month) == ((2, 30, 8, 4, PICOS + 5), (3, 40, 8, 6, 2_500_000_000_005))


async def test_a_new_gateway_knows_listed_tenants_days_before_their_first_request(redis):
    async with shared_store(redis.url) as earlier:
        await spend(earlier, 600)
    async with shared_store(redis.url) as store:
        await spend(store, 1, "unlisted")
        async with outage(redis, store):
            assert await left_today(store) == 400


async def test_gateways_restore_what_they_both_saw_once_and_add_what_each_served_alone(redis):
    async with shared_store(redis.url) as one, shared_store(redis.url) as other:
        await spend(one, 500)
        await spend(other, 100)
        for left in (320, 240):
            async with outage(redis, one, other):
                await spend(one, 50)
                await spend(other, 30)
            assert (await left_today(one), await left_today(other)) == (left, left)


async def test_every_tenant_is_restored_however_many_there_are(redis):
    names = [f"tenant-{number}" for number in range(300)]
    async with shared_store(redis.url) as store:
        await asyncio.gather(*[spend(store, 7, name) for name in names])
        async with outage(redis, store):
            pass
    async with shared_store(redis.url) as newcomer:
        assert set(await asyncio.gather(*[left_for(newcomer, name) for name in names])) == {993}


@pytest.mark.parametrize("loss", [("DEL",), ("HSET", "today", 100)], ids=["evicted", "rolled back"])
async def test_an_account_that_the_store_loses_without_an_outage_is_restored(redis, loss):
    async with shared_store(redis.url) as store:
        await spend(store, 600)
        redis.client.execute_command(loss[0], "kvgate:v1:{api}:tenant:acme", *loss[1:])
        assert await left_for(store, "acme") == 400


async def test_a_store_that_comes_back_empty_with_its_clock_set_back_keeps_the_day(redis):
    clock = Clock(MIDNIGHT + 10)
    async with shared_store(redis.url, DAILY, clock) as store:
        await spend(store, 600)
        async with outage(redis, store):
            clock.now_s -= 20
            await spend(store, 50)
        async with shared_store(redis.url, DAILY, clock) as newcomer:
            assert await left_today(newcomer) == 350
            clock.now_s += 11
            assert await left_today(newcomer) == 350


async def test_what_was_seen_yesterday_is_not_held_against_today(redis):
    clock = Clock(MIDNIGHT - 1)
    async with shared_store(redis.url, DAILY, clock) as store:
        await spend(store, 600)
        async with outage(redis, store):
            await spend(store, 100)
            clock.now_s += 2
            await spend(store, 50)
            assert await left_today(store) == 950
        assert await left_today(store) == 950


async def test_the_cap_on_unlisted_tenants_holds_in_an_outage_and_after_it(redis):
    async with shared_store(redis.url, unlisted_tenants_a_day=2) as store:
        for name in ("acme", "a"):
            await spend(store, 1, name)
        async with outage(redis, store):
            await spend(store, 1, "b")
            with pytest.raises(QuotaExceededError, match="2 unlisted tenants"):
                await spend(store, 1, "c")
        with pytest.raises(QuotaExceededError, match="2 unlisted tenants"):
            await spend(store, 1, "c")
    assert {key.rpartition(":")[2] for key in redis.client.keys("*:tenant:*")} == {"acme", "a", "b"}


async def test_the_script_touches_only_keys_that_it_was_given(redis):
    clock = Clock()
    with redis.client.monitor() as monitor:
        async with shared_store(redis.url, DAILY, clock) as store, shared_store(redis.url, DAILY, clock) as doomed:
            await doomed.reserve(caller(DAILY, "orphan"), 1)
            await store.reserve(caller(DAILY, "running"), 1)
            await spend(store, 1)
            for command in (["load", "r", [0] * 5], ["unload", "r"], ["waiting", "b", "1", 1], ["served", "", "1"]):
                await store.redis.ask(command)
            doomed.task.cancel()
            clock.now_s += 1
            assert await store.redis.ask(["renew"]) == 1
        redis.client.echo("end")
        given, touched = [], set()
        while (seen := monitor.next_command())["command"] != "ECHO end":
            name, *words = seen["command"].split()
            if name == "EVALSHA":
                given = words[2 : 2 + int(words[1])]
            elif seen["client_type"] == "lua" and name != "TIME":
                assert words[0] in given
                touched.add(words[0].split(":")[3])
    assert touched == {"gateways", "calendar", "batch", "held", "tenant", "ledger", "replica", "waiting", "served"}


async def test_a_contract_may_refuse_in_an_outage_but_only_tenants_with_quotas():
    strict = parse_contract(
        TEXT.replace("QUOTAS", "tokens_per_day: 1000") + "state: {redis: {url: 'redis://x'}, on_outage: refuse}"
    )
    async with shared_store(f"redis://127.0.0.1:{free_port()}", strict) as store:
        with pytest.raises(RefusedError) as caught:
            await store.reserve(caller(strict), 1)
        await store.settle(await store.reserve(caller(contract("")), 1), charge(store, 1))
        assert await store.usage() == {}
    assert (caught.value.ruling.reason, caught.value.ruling.rule) == ("backend_unavailable", "state.on_outage")


async def test_a_store_that_hangs_holds_nobody_up_and_what_reached_it_late_counts_once(redis):
    async with shared_store(redis.url, TWO_AT_ONCE, lease_s=3) as store:
        await back(store)
        reservation = await store.reserve(caller(TWO_AT_ONCE), 100)
        async with stalled(redis, store), asyncio.timeout(PATIENCE_S):
            _, during = await asyncio.gather(
                store.settle(reservation, charge(store, 70)), store.reserve(caller(TWO_AT_ONCE), 200)
            )
            assert "no answer" in store.redis.last_failure
            await store.settle(during, charge(store, 5))
        await back(store)
        async with shared_store(redis.url, TWO_AT_ONCE) as other:
            assert (await free_slots(other), await left_today(other)) == (2, 925)


async def test_a_request_that_ends_just_as_an_outage_begins_is_still_charged(redis):
    async with shared_store(redis.url, TWO_AT_ONCE) as store:
        settling = asyncio.create_task(store.settle(await store.reserve(caller(TWO_AT_ONCE), 100), charge(store, 70)))
        await asyncio.sleep(0)
        store.redis._fail(ConnectionResetError("reset"))
        await settling
        await back(store)
        assert (await free_slots(store), await left_today(store)) == (2, 930)


async def test_an_emptied_store_is_told_what_is_running(redis):
    async with shared_store(redis.url, TWO_AT_ONCE) as store:
        await store.reserve(caller(TWO_AT_ONCE), 100)
        redis.client.flushall()
        await until(lambda: redis.client.hget("kvgate:v1:{api}:tenant:acme", "running") == "1")


async def test_a_charge_that_had_to_be_sent_again_outlives_a_second_loss(redis):
    async with shared_store(redis.url, lease_s=60) as store:
        reservation = await store.reserve(caller(DAILY), 100)
        rejoins = []
        store.redis.on_join.append(lambda: rejoins.append(redis.client.flushall()))  # just after the charge is resent
        redis.client.flushall()
        await store.settle(reservation, charge(store, 100))
        await until(lambda: rejoins)
        await back(store)
        assert await left_today(store) == 900


@pytest.mark.parametrize("stale", [False, True])
async def test_a_failover_that_leaves_the_connection_open_is_followed(redis, stale):
    async with shared_store(redis.url, TWO_AT_ONCE) as store:
        await store.reserve(caller(TWO_AT_ONCE), 100)
        with redis.failed_over(stale=stale):
            await until(lambda: redis.client.hget("kvgate:v1:{api}:tenant:acme", "running") == "1")


@pytest.mark.parametrize("denied", ["evalsha", "time", "zadd"])
async def test_a_user_who_lacks_a_permission_stops_the_start(redis, denied):
    redis.client.execute_command("ACL", "SETUSER", "kv", "on", ">word", "~kvgate:*", "+@all", f"-{denied}")
    with pytest.raises(StateError, match="lacks a permission"):
        async with shared_store(redis.url.replace("//", "//kv:word@")):
            pass


async def test_the_first_stored_format_still_opens(redis):
    redis.client.hset("kvgate:v1:{api}:tenant:acme", mapping={"seen_s": Clock()() - 60, "today": 640})
    async with shared_store(redis.url) as store:
        assert await left_today(store) == 360


async def test_a_wrong_password_or_scheme_stops_the_start_and_is_not_shown(redis):
    redis.client.config_set("requirepass", "right")
    for url, words in ((redis.url.replace("//", "//:SECRET@"), "password"), ("http://:SECRET@x", "redis://")):
        with pytest.raises(StateError, match=words) as caught:
            async with shared_store(url):
                pass
        assert "SECRET" not in str(caught.value)
