"""Tenants' shares of the work in /kvgate/status, and the one that it names."""

import pytest

from kvgate.gateway.telemetry.work_share import TenantWork, dominant_tenant, shares_of
from support.server import serving


@pytest.mark.parametrize(
    ("tenants", "named"),
    [
        ({}, None),
        ({"alone": (100, 1), "idle": (0, 1)}, None),
        ({"a": (60, 1), "b": (40, 1)}, None),
        ({"a": (85, 1), "b": (15, 1)}, "a"),
        ({"a": (90, 9), "b": (10, 1)}, None),
        ({"a": (55, 9), "b": (45, 1)}, "b"),
        ({"a": (50, 1), "b": (42, 1)} | {f"small {n}": (1, 1) for n in range(8)}, None),
        ({"a": (50, 1)} | {f"small {n}": (5, 1) for n in range(10)}, "a"),
        ({"a": (5, 1)} | {f"small {n}": (1, 1) for n in range(95)}, None),
        ({"other": (90, 1), "b": (10, 1)}, None),
    ],
)
def test_only_a_tenant_far_over_its_fair_share_and_far_beyond_the_rest_is_named(tenants, named):
    assert dominant_tenant(shares_of({name: TenantWork(*each) for name, each in tenants.items()})) == named


def shares(server):
    tenants = server.status()["tenants"]
    return {name: each["recent"]["work_share"] for name, each in tenants.items() if "recent" in each}


def test_running_and_waiting_requests_count_once_before_and_after_they_end(tmp_path):
    with serving(tmp_path, sizes={"step_sequences": 1}) as server:
        first = server.occupy(prompt="a" * 50, headers={"x-tenant-id": "running"}, max_tokens=5)
        second = server.begin("b" * 900, {"x-tenant-id": "waiting"}, max_tokens=45)
        server.wait_for_queued(1)
        before = shares(server)
        assert 0 < before["running"] < 0.25
        assert sum(before.values()) == pytest.approx(1)
        server.gate.open()
        first.events(), second.json()
        assert 0 < shares(server)["running"] < 0.25
        server.skip(310)
        assert shares(server) == {"running": 0, "waiting": 0}


def test_a_flood_that_is_refused_for_load_counts_and_one_that_is_rejected_does_not(tmp_path):
    classes = {"chat": {"max_prompt_tokens": 1000, "max_output_tokens": 1000, "queue_policy": "refuse"}}
    tenants = {"capped": {"quotas": {"max_prompt_tokens": 10}}, "paying": {"weight": 3}, "*": {}}
    with serving(tmp_path, sizes={"step_sequences": 1}, traffic_classes=classes, tenants=tenants) as server:
        server.occupy(headers={"x-tenant-id": "paying"}, max_tokens=4)
        for _ in range(10):
            assert server.complete(headers={"x-tenant-id": "flood"}).status_code == 503
            assert server.complete("x" * 500, headers={"x-tenant-id": "capped"}).status_code == 400
        status = server.status()
        flood, capped = (status["tenants"][name]["recent"] for name in ("flood", "capped"))
        assert (flood["work_share"] > 0.75, flood["fair_share"], capped["work_share"]) == (True, 0.25, 0)
        assert status["dominant_tenant"] == "flood"


def test_a_running_tenant_beyond_the_cap_on_labels_counts_as_other(tmp_path):
    with serving(tmp_path, observability={"max_tenant_labels": 1}) as server:
        server.complete(headers={"x-tenant-id": "first"})
        server.occupy(headers={"x-tenant-id": "second"})
        assert shares(server).keys() == {"first", "other"}
