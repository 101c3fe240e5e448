import asyncio
import sqlite3
import subprocess
import sys
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest

from kvgate.gateway.errors import StateError
from kvgate.gateway.quotas.local import LocalQuotaStore
from kvgate.gateway.quotas.store import QuotaExceededError
from kvgate.policies.decisions import RefusedError
from support.quotas import DAILY, NOON, Clock, caller, charge, contract, left_today, spend

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def opened(folder, of=DAILY, clock=None, service="api"):
    store = LocalQuotaStore(folder, service, clock or Clock())
    try:
        await store.open(of)
        yield store
    finally:
        await store.close()


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "usage.sqlite3")) as file, file:
        return file.execute(statement).fetchall()


def restore_sample(folder, name="usage-v1.sql"):
    with closing(sqlite3.connect(folder / "usage.sqlite3")) as file:
        file.executescript(Path(__file__).with_name(name).read_text())


def wait_until(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.02)


async def test_settling_never_suspends_so_back_to_back_calls_fit_a_limit_of_one(tmp_path):
    limited = contract("max_concurrent_requests: 1, tokens_per_day: 1000")
    async with opened(tmp_path, limited) as store:
        for _ in range(5):
            reservation = await store.reserve(caller(limited), 100)
            for _ in range(2):
                with pytest.raises(StopIteration):
                    store.settle(reservation, charge(store, 10)).send(None)
        assert await store.usage() == {
            "acme": {
                "tokens_per_day": {"limit": 1000, "remaining": 950, "reset_s": 43_200},
                "max_concurrent_requests": {"limit": 1, "remaining": 1, "reset_s": None},
            }
        }


async def test_daily_usage_survives_a_restart_for_its_own_service_and_day(tmp_path):
    async with opened(tmp_path) as store:
        await spend(store, 300)
    async with opened(tmp_path) as store:
        assert await left_today(store) == 700
    async with opened(tmp_path, service="another") as store:
        assert await left_today(store) == 1000
    async with opened(tmp_path, clock=Clock(NOON + 43_200)) as store:
        assert await left_today(store) == 1000


async def test_gateways_that_overlap_add_their_usage_up(tmp_path):
    async with opened(tmp_path) as old, opened(tmp_path) as new:
        await spend(old, 300)
        await spend(new, 200)
    async with opened(tmp_path) as store:
        assert await left_today(store) == 500


async def test_a_forgotten_tenant_comes_back_with_its_day(tmp_path):
    clock = Clock()
    async with opened(tmp_path, clock=clock) as store:
        await spend(store, 900, "unlisted")
        assert set(await store.usage()) == {"acme", "unlisted"}
        for _ in range(2):
            clock.now_s += 40
            shown = set(await store.usage())
        assert shown == {"acme"}
        with pytest.raises(QuotaExceededError, match="has 100 of its 1000"):
            await spend(store, 101, "unlisted")


async def test_made_up_tenants_stop_adding_rows_at_the_stated_cap(tmp_path):
    restore_sample(tmp_path)
    numbers = "WITH RECURSIVE made_up(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM made_up WHERE n < 99999)"
    sql(tmp_path, f"INSERT INTO daily_usage {numbers} SELECT 'api', '2024-10-04', n, 1 FROM made_up")
    async with opened(tmp_path) as store:
        await spend(store, 1, "the last")
        with pytest.raises(QuotaExceededError, match="100000 unlisted tenants"):
            await spend(store, 1, "one too many")
    today = "SELECT count(*) FROM daily_usage WHERE service = 'api' AND day = '2024-10-04' AND tenant != 'acme'"
    assert sql(tmp_path, today) == [(100_000,)]


def test_daily_usage_survives_a_kill(tmp_path):
    script = f"""
import asyncio, time
from kvgate.gateway.quotas.local import LocalQuotaStore
from kvgate.policies.contract.model import Quotas, Terms
from kvgate.policies.request import Caller
from kvgate.policies.spend import Charge
from pathlib import Path
async def main():
    store = LocalQuotaStore(Path({str(tmp_path)!r}), "api", lambda: {NOON})
    held = await store.reserve(Caller("acme", Terms(quotas=Quotas(tokens_per_day=1000))), 500)
    await store.settle(held, Charge(300, day=store.today()))
    print("settled", flush=True)
    time.sleep(60)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"settled\n"
            wait_until(lambda: sql(tmp_path, "SELECT * FROM daily_usage"))
        finally:
            child.kill()

    async def restart():
        async with opened(tmp_path) as store:
            return await left_today(store)

    assert asyncio.run(restart()) == 700


async def test_the_first_stored_format_still_opens_and_old_days_are_pruned(tmp_path):
    restore_sample(tmp_path)
    async with opened(tmp_path) as store:
        assert await left_today(store) == 360
        await spend(store, 10)
    assert sql(tmp_path, "SELECT * FROM daily_usage") == [
        ("api", "2024-10-03", "acme", 999),
        ("api", "2024-10-04", "acme", 650),
        ("other-api", "2024-10-04", "acme", 5),
    ]


@pytest.mark.parametrize(
    ("sample", "month"),
    [("usage-v1.sql", (1, 0, 0, 0, 1)), ("usage-v1-charges.sql", (13, 1500, 64, 139, 12_000_000_250_000_000_002))],
)
async def test_a_stored_file_takes_new_charges_and_stays_one_that_the_first_release_opens(tmp_path, sample, month):
    restore_sample(tmp_path, sample)
    before = sql(tmp_path, "SELECT * FROM daily_usage WHERE day > '2024-10'")
    async with opened(tmp_path) as store:
        await store.settle(await store.reserve(caller(DAILY), 1), charge(store, 0, cost=1))
        statement = await store.statement(caller(DAILY))
    assert statement.allowances["tokens_per_day"].remaining == 360
    assert statement.this_month == month
    assert sql(tmp_path, "SELECT * FROM daily_usage") == before
    assert sql(tmp_path, "PRAGMA user_version") == [(1,)]


async def test_the_file_is_made_by_the_first_charge_or_by_a_contract_that_needs_it(tmp_path, monkeypatch):
    by_minute = contract("tokens_per_minute: 1000")
    for name, use in (("charge", lambda store: spend(store, 1)), ("contract", lambda store: store.open(DAILY))):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / name))
        async with opened(None, by_minute) as store:
            assert not (tmp_path / name).exists()
            await use(store)
        assert (tmp_path / name / "kvgate" / "usage.sqlite3").is_file()


async def test_without_prices_or_stored_quotas_an_unwritable_folder_costs_only_the_statement(tmp_path, caplog):
    (tmp_path / "a-file").touch()
    by_minute = contract("tokens_per_minute: 1000")
    async with opened(tmp_path / "a-file" / "state", by_minute) as store:
        await store.settle(await store.reserve(caller(by_minute), 100), charge(store, 100))
        for _ in range(3):
            with pytest.raises(RefusedError, match=r"cannot be read from state\.dir"):
                await store.statement(caller(by_minute))
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "Set `state.dir`" in caplog.text


def spoil_a_page(folder):
    restore_sample(folder)
    with (folder / "usage.sqlite3").open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 4096)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: (folder / "usage.sqlite3").write_text("not a database" * 99), "move it away"),
        (spoil_a_page, "move it away"),
        (lambda folder: sql(folder, "CREATE TABLE theirs (x)"), "not a kvgate usage file"),
        (lambda folder: sql(folder, "PRAGMA user_version = 2"), "format version 2"),
    ],
)
async def test_an_unusable_file_is_a_clear_error_at_start_and_is_left_alone(tmp_path, spoil, words):
    spoil(tmp_path)
    before = (tmp_path / "usage.sqlite3").read_bytes()
    with pytest.raises(StateError, match=words) as caught:
        await LocalQuotaStore(tmp_path, "api").open(DAILY)
    assert str(tmp_path) in str(caught.value)
    assert (tmp_path / "usage.sqlite3").read_bytes() == before


async def test_an_unwritable_folder_is_a_clear_error_at_start(tmp_path):
    (tmp_path / "a-file").touch()
    with pytest.raises(StateError, match=r"Set `state\.dir`"):
        await LocalQuotaStore(tmp_path / "a-file" / "state", "api").open(DAILY)


async def test_a_failing_file_lifts_no_limit_and_loses_no_usage(tmp_path, caplog):
    async with opened(tmp_path) as store:
        sql(tmp_path, "ALTER TABLE daily_usage RENAME TO away")
        await spend(store, 300)
        wait_until(lambda: "Cannot save daily usage" in caplog.text)
        with pytest.raises(RefusedError) as caught:
            await spend(store, 1, "unlisted")
        assert (caught.value.ruling.reason, caught.value.ruling.rule) == ("backend_unavailable", "state.dir")
        sql(tmp_path, "ALTER TABLE away RENAME TO daily_usage")
    assert sql(tmp_path, "SELECT tenant, tokens FROM daily_usage") == [("acme", 300)]
    assert [record.levelname for record in caplog.records] == ["ERROR", "WARNING"]
