"""The table that tenants share."""

from collections import Counter
from random import Random

from kvgate.gateway.sessions.table import TenantTable


def test_a_flood_displaces_only_its_own_entries():
    table = TenantTable(10, 60.0)
    for tenant, marks in (("quiet", 4), ("flood", 1000)):
        for mark in range(marks):
            table.put(tenant, mark, tenant, 0.0)
    assert [table.get("quiet", mark, 0.0) for mark in range(5)] == ["quiet"] * 4 + [None]
    assert [mark for mark in range(1000) if table.get("flood", mark, 0.0)] == list(range(994, 1000))


def test_it_is_always_a_tenant_that_holds_most_that_loses_an_entry():
    table, random, held = TenantTable(20, 60.0), Random(1), set()
    for _ in range(2000):
        held.add(entry := (str(int(random.paretovariate(0.7))), random.randrange(30)))
        table.put(*entry, "value", 0.0)
        sizes = Counter(tenant for tenant, _ in held)
        lost = {each for each in held if not table.get(*each, 0.0)}
        assert [sizes[tenant] for tenant, _ in lost] == [max(sizes.values())] * (len(held) > 20)
        held -= lost
        assert len(table) == len(held)


def test_an_entry_lasts_from_when_it_was_last_put_and_then_makes_room():
    table = TenantTable(100, 60.0)
    for mark in range(10):
        table.put(f"gone-{mark % 2}", mark, "old", 0.0)
    table.put("gone-0", 0, "renewed", 30.0)
    assert [table.get("gone-0", mark, 60.0) for mark in (0, 2)] == ["renewed", None]
    for _ in range(10):
        table.put("here", 0, "new", 90.0)
    assert len(table) == 1
