import asyncio
import random

from kvgate.gateway.api.response_store import HistoryItem, ResponseStore

ITEM_BYTES = 10_000


def item(label):
    return HistoryItem("user", str(label).ljust(ITEM_BYTES))


def put(store, tenant, name, history=()):
    store.put(tenant, name, history, [item(name)], outcome=b"{}", settings=b"t" * ITEM_BYTES)


def test_a_conversation_costs_each_item_once_even_if_it_is_sent_whole_each_time():
    store = ResponseStore(1 << 30, 60, lambda: 0)
    for count in range(100):
        put(store, "a", str(count), [item(earlier) for earlier in range(count)])
    assert 100 * ITEM_BYTES < store.size < 120 * ITEM_BYTES


def test_a_chain_outlives_its_first_link():
    store = ResponseStore(1 << 30, 60, lambda: 0)
    put(store, "a", "1")
    put(store, "a", "2", store.get("a", "1").history())
    store.delete("a", "1")
    assert store.get("a", "2").history() == [item(1), item(2)]
    store.delete("a", "2")
    assert store.size == 0


def test_a_flood_costs_only_its_own_tenant_and_spares_what_is_in_use():
    store = ResponseStore(30 * ITEM_BYTES, 60, lambda: 0)
    put(store, "quiet", "old")
    put(store, "loud", "cited")
    for count in range(100):
        put(store, "loud", str(count))
        assert store.get("loud", "cited")
    assert [bool(store.get("loud", name)) for name in ("0", "99")] == [False, True]
    assert store.get("quiet", "old")


def test_the_bound_holds_and_everything_leaves_when_it_expires():
    rng, now_s = random.Random(1), 0
    store, histories = ResponseStore(40 * ITEM_BYTES, 60, lambda: now_s), {}
    for name in map(str, range(500)):
        tenant, cited = rng.choice("abc"), str(int(name) - rng.randint(1, 4))
        history = stored.history() if (stored := store.get(tenant, cited)) else []
        assert history == (histories[cited] if stored else [])
        put(store, tenant, name, history)
        histories[name] = [*history, item(name)]
        assert 0 < store.size <= 40 * ITEM_BYTES
    now_s = 61

    async def sweep():
        task = asyncio.create_task(store.sweep())
        for _ in range(100):
            await asyncio.sleep(0)
        task.cancel()

    asyncio.run(sweep())
    assert store.size == 0
