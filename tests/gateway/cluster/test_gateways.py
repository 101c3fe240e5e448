"""Two real gateways, one Redis and the same upstream replicas."""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager

import pytest

from support.gate import PATIENCE_S, until
from support.programs import redis_server
from support.server import serving
from support.upstream import DONE, HANG, backend, chunk, upstreams, usage

PATIENT = {"store_timeout_s": PATIENCE_S, "lease_s": 5}


@pytest.fixture
def redis(tmp_path):
    with redis_server(tmp_path) as server:
        yield server


@contextmanager
def gateways(folder, redis, replicas=1, keys=None, on_outage="local", **sections):
    with upstreams(replicas) as mocks, ExitStack() as stack:
        for mock in mocks:
            del mock.pages["/metrics"]  # so that all they know of each other comes through the store
        state = {"redis": {"url": redis.url}, "on_outage": on_outage}
        settings = {"backends": {"main": backend(*mocks, **keys or {})}, "state": state, "limits": PATIENT, **sections}
        pair = [stack.enter_context(serving(folder / name, **settings)) for name in ("one", "other")]
        yield *pair, mocks
        for mock in mocks:
            mock.otherwise = None
        for gateway in pair:
            for call in gateway._calls:
                call.hang_up()


def test_a_tenants_limit_holds_over_both_gateways(tmp_path, redis):
    tenants = {"*": {"quotas": {"max_concurrent_requests": 1}}}
    with gateways(tmp_path, redis, tenants=tenants) as (one, other, [mock]):
        assert [gateway.complete().status_code for gateway in [one, other] * 3] == [200] * 6
        mock.script.append([chunk("a"), HANG])
        assert one.begin_stream().response.status == 200
        assert other.complete().json()["error"]["reason"] == "quota_exceeded"
        until(lambda: one.status()["store"] == {"up": True, "gateways": 2, "last_failure": None}, "both to be counted")


def test_two_bursts_at_once_do_not_overfill_a_replica(tmp_path, redis):
    keys = {"max_concurrent_requests": 2, "kv_cache": {"tokens": 4000}}
    with gateways(tmp_path, redis, 2, keys) as (one, other, mocks):
        for mock in mocks:
            mock.otherwise = lambda _: [chunk("a"), HANG]
        for index, gateway in enumerate([one, other] * 4):
            gateway.begin_stream(f"{index} " * 100, max_tokens=10)
        until(lambda: sum(g.backend()["queues"]["admission"] for g in (one, other)) == 4, "half of them to wait")
        for mock in mocks:
            mock.wait_for_open(2)
        assert [len(mock.requests) for mock in mocks] == [2, 2]


def test_what_a_tenant_is_served_at_one_gateway_counts_against_it_at_the_other(tmp_path, redis):
    with gateways(tmp_path, redis, keys={"max_concurrent_requests": 2}) as (one, other, [mock]):
        go_on = threading.Event()
        mock.script.append([chunk("a"), HANG])
        one.begin_stream("keeps it busy", {"x-tenant-id": "bystander"}).event()
        mock.script.append([chunk("a"), go_on, chunk("a", "stop"), usage(900, 2), DONE])
        until(lambda: other.backend()["replicas"][0]["outside"]["decodes"] == 1, "the other to hear of it")
        other.begin_stream("x" * 900, {"x-tenant-id": "greedy"}).event()
        until(lambda: one.backend()["replicas"][0]["outside"]["decodes"] == 1, "the first to hear of it")
        until(lambda: "greedy" in str(redis.client.xrange("kvgate:v1:{test}:served")), "its share to be published")
        heard = redis.client.info("commandstats")["cmdstat_xrange"]["calls"]
        until(lambda: redis.client.info("commandstats")["cmdstat_xrange"]["calls"] > heard + 6, "it to be read")
        calls = []
        for tenant in ("greedy", "modest"):
            calls.append(one.begin(tenant, {"x-tenant-id": tenant}))
            one.wait_for_queued(len(calls))
        go_on.set()
        assert [call.response.status for call in calls] == [200, 200]
        assert [request["prompt"] for request in mock.requests[2:]] == ["modest", "greedy"]


@pytest.mark.parametrize(("on_outage", "status"), [("local", 200), ("refuse", 503)])
def test_losing_redis_under_load_loses_no_request_and_mends_itself(tmp_path, redis, on_outage, status):
    with gateways(tmp_path, redis, on_outage=on_outage) as (one, other, [mock]):
        go_on = threading.Event()
        mock.script.append([chunk("a"), go_on, chunk("b", "stop"), DONE])
        stream = one.begin_stream()
        stream.event()
        calls = [gateway.begin(max_tokens=2) for gateway in [one, other] * 10]
        redis.kill()
        answers = Counter(call.json().get("error", {}).get("reason") for call in calls)
        assert set(answers) <= {None, "backend_unavailable" if status == 503 else None}
        until(lambda: not one.metric("kvgate_store_up"), "the outage to show")
        assert (one.complete().status_code, one.http.get("/ready").status_code) == (status, 200)
        go_on.set()
        assert stream.events()[-1]["choices"][0]["finish_reason"] == "stop"
        redis.start()
        until(lambda: all(g.status()["store"]["gateways"] == 2 for g in (one, other)), "both to return")


def test_the_url_may_be_a_secret_and_changing_it_needs_a_restart(tmp_path, redis, monkeypatch, caplog):
    redis.client.config_set("requirepass", "SECRET")
    monkeypatch.setenv("STORE_URL", redis.url.replace("//", "//:SECRET@"))
    with serving(tmp_path, state={"redis": {"url": {"env": "STORE_URL"}}}, limits=PATIENT) as server:
        assert server.status()["store"]["up"]
        assert "state.redis needs a restart" in server.reload(state={"redis": {"url": redis.url}})["message"]
        assert "SECRET" not in f"{server.status()} {server.metrics()} {caplog.text}"
