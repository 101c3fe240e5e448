"""Prices, spend limits and /kvgate/usage, as a tenant and the request log show them."""

from collections import Counter
from contextlib import closing
from decimal import Decimal

import pytest

from support.batches import QUICK, as_tenant, ended, lines, start
from support.gate import until
from support.pooling import EMBEDDINGS, PoolingUpstream, write_encoder_tokenizer
from support.programs import redis_server
from support.server import serving
from support.upstream import DONE, backend, chunk, upstreams, usage

PRICE = {"input_per_million": 0.2, "cached_input_per_million": 0.000003, "output_per_million": 0.7}
ONE_A_TOKEN = {"input_per_million": 1_000_000, "output_per_million": 1_000_000}
TENANTS = {"acme": {"plan": "paid"}, "*": {}}
PLANS = {"paid": {"quotas": {"cost_per_month": 500, "requests_per_minute": 6000, "max_prompt_tokens": 900}}}
PRICED = {"backends": {"main": {"price": PRICE}}, "plans": PLANS, "tenants": TENANTS}


def own_usage(server, tenant):
    return server.http.get("/kvgate/usage", headers={"X-Tenant-Id": tenant}).raise_for_status().json()


def logged(records, tenant):
    """In the form of a period of /kvgate/usage."""
    charges = [record["charge"] for record in records if record["tenant"] == tenant and record["charge"]]
    tokens = {kind: sum(charge[kind] for charge in charges) for kind in ("prompt", "cached", "generated")}
    cost = sum(Decimal(charge["cost"]) for charge in charges).normalize()
    return {
        "requests": len(charges),
        "tokens": tokens | {"total": tokens["prompt"] + tokens["generated"]},
        "cost": f"{cost:f}",
    }


def test_each_kind_of_request_is_charged_its_tokens_with_cached_ones_at_their_own_price(tmp_path):
    with serving(tmp_path, **PRICED) as server:
        for label, fields in (("cold", {}), ("warm", {}), ("three", {"n": 3})):
            said = server.complete("x" * 70, tenant_id="acme", request_id=label, **fields).json()["usage"]
            prompt, cached = said["prompt_tokens"], said["prompt_tokens_details"]["cached_tokens"]
            assert cached == (0 if label == "cold" else 64)
            cost = (
                (prompt - cached) * Decimal("0.2")
                + cached * Decimal("3e-6")
                + said["completion_tokens"] * Decimal("0.7")
            )
            record = server.record(label)
            assert record["charge"] == {
                "day": own_usage(server, "acme")["today"]["day"],
                "prompt": prompt,
                "cached": cached,
                "generated": said["completion_tokens"],
                "cost": f"{cost.scaleb(-6).normalize():f}",
            }
        server.complete(headers={"X-Tenant-Id": "new", "X-Tenant-Plan": "paid"}, request_id="on a plan")
        assert [server.record(label)["plan"] for label in ("cold", "on a plan")] == [None, "paid"]
        server.occupy(request_id="left", max_tokens=900).hang_up()
        assert server.record("left")["charge"]["cost"] == "0.0000017"
        server.complete("x" * 950, tenant_id="acme", request_id="refused")
        assert server.record("refused")["charge"] is None


def reply_with(cached):
    return [chunk("a", "length"), usage(150, 1, prompt_tokens_details={"cached_tokens": cached}), DONE]


@pytest.mark.parametrize(
    ("kind", "hits"),
    [("openai", [128]), ("vllm", [128, 0]), ("vllm", [0, 128])],
    ids=["perhaps on another tenant's prompt", "on its second choice's", "on its first choice's"],
)
def test_a_cache_hit_that_the_reply_does_not_show_is_not_in_the_charge(tmp_path, kind, hits):
    with upstreams(1) as [mock]:
        price = ONE_A_TOKEN | {"cached_input_per_million": 0}
        with serving(
            tmp_path, **PRICED | {"backends": {"main": backend(mock, kind=kind) | {"price": price}}}
        ) as server:
            mock.script.extend(map(reply_with, hits))
            said = server.complete(tenant_id="acme", n=len(hits)).json()["usage"]
            today = own_usage(server, "acme")["today"]
    assert (said["prompt_tokens_details"]["cached_tokens"], today["tokens"]["cached"]) == (0, 0)
    assert today["cost"] == str(said["total_tokens"])


def test_a_tenant_sees_its_own_quotas_and_use_and_a_new_price_is_a_reload(tmp_path):
    with serving(tmp_path, **PRICED) as server:
        server.complete(tenant_id="acme")
        assert server.reload(**PRICED | {"backends": {"main": {"price": ONE_A_TOKEN}}})["outcome"] == "applied"
        server.complete(tenant_id="acme")
        shown, stranger = own_usage(server, "acme"), own_usage(server, "stranger")
    assert (shown["tenant"], shown["plan"], shown["today"]["cost"]) == ("acme", "paid", "9.0000038")
    assert shown["this_month"]["tokens"] == {"prompt": 10, "cached": 0, "generated": 8, "total": 18}
    assert shown["quotas"].keys() == PLANS["paid"]["quotas"].keys()
    assert shown["quotas"]["cost_per_month"].items() >= {"limit": "500", "remaining": "490.9999962"}.items()
    assert (stranger["quotas"], stranger["this_month"]["requests"], stranger["this_month"]["cost"]) == ({}, 0, "0")


def test_without_a_price_tokens_are_counted_and_cost_is_null(tmp_path):
    with serving(tmp_path) as server:
        server.complete(tenant_id="acme", request_id="free")
        today = own_usage(server, "acme")["today"]
        assert (server.record("free")["charge"]["cost"], today["cost"], today["tokens"]["total"]) == (None, None, 9)


def test_an_embedding_is_charged_its_input_and_held_to_the_limit(tmp_path):
    with closing(PoolingUpstream()) as mock:
        embedder = backend(mock, task="embed", tokenizer=write_encoder_tokenizer(tmp_path / "encoder"))
        backends = {"main": {}, "embedder": embedder | {"price": {"input_per_million": 50_000_000}}}
        with serving(tmp_path, **PRICED | {"backends": backends}) as server:
            replies = [server.http.post(EMBEDDINGS, json={"input": ["ab", "cde"], "tenant_id": "acme"}) for _ in "12"]
            assert [reply.status_code for reply in replies] == [200, 429]
            assert replies[1].headers["x-should-retry"] == "false"
            charge = server.record(replies[0].headers["x-request-id"])["charge"]
            assert (charge["prompt"], charge["generated"], charge["cost"]) == (9, 0, "450")


def test_overflow_is_charged_at_the_routes_price_and_stops_at_the_limit_while_the_own_backend_goes_on(tmp_path):
    classes = {
        "chat": {"max_prompt_tokens": 50, "max_output_tokens": 900, "queue_policy": "route", "route_to": ["dear"]}
    }
    tenants = {"acme": {"quotas": {"cost_per_month": 20}}, "*": {}}
    with upstreams(1) as [mock]:
        dear = backend(mock, tokenizer=str(tmp_path / "model")) | {"price": ONE_A_TOKEN}
        settings = {"backends": {"own": {}, "dear": dear}, "traffic_classes": classes, "tenants": tenants}
        with serving(tmp_path, sizes={"step_sequences": 1}, **settings) as server:
            occupant = server.occupy(max_tokens=900)
            replies = [server.complete(tenant_id="acme") for _ in range(3)]
            assert [reply.headers.get("x-kvgate-backend") for reply in replies[:2]] == ["dear", "dear"]
            assert (replies[2].status_code, len(mock.requests)) == (503, 2)
            occupant.hang_up()
            server.gate.open()
            server.wait_for_free_blocks()
            assert server.complete(tenant_id="acme").headers["x-kvgate-backend"] == "own"
            assert own_usage(server, "acme")["this_month"]["cost"] == "18"


def test_a_batch_line_that_runs_twice_is_charged_once_in_the_log_and_in_the_store(tmp_path):
    with upstreams(1) as [mock]:
        backends = {"main": backend(mock) | {"price": ONE_A_TOKEN}}
        with serving(tmp_path, **PRICED | {"backends": backends}, limits=QUICK) as server:
            mock.script.append([chunk("a"), b"data: not JSON\n\n"])
            client = as_tenant(server, "acme")
            assert ended(client, start(client, lines(1))).request_counts.completed == 1
            until(lambda: len(server.records()) == 2)
            failed, served = server.records()
            assert (failed["generated_tokens"], failed["charge"], served["charge"]["cost"]) == (1, None, "12")
            assert own_usage(server, "acme")["today"].items() >= logged([served], "acme").items()


@pytest.mark.parametrize("store", ["file", "redis"])
def test_over_a_restart_and_across_gateways_the_logs_charges_add_up_to_the_tenants_usage(tmp_path, store):
    def work(server):
        for tenant in ("acme", "unlisted"):
            for length in (3, 40, 40, 2000):
                server.complete("x" * length, tenant_id=tenant, n=1 + length % 3, stream=length == 3)
            client = as_tenant(server, tenant)
            ended(client, start(client, lines(5)))
            server.occupy(tenant_id=tenant, max_tokens=900).hang_up()
            server.wait_for_requests(0)
            server.gate.open()

    with redis_server(tmp_path) as redis:

        def gateway(name):
            state = {"dir": str(tmp_path / "state")}
            if store == "redis":
                state = {"dir": str(tmp_path / name / "state"), "redis": {"url": redis.url}}
            return serving(tmp_path / name, **PRICED, state=state, limits=QUICK)

        with gateway("one") as one, gateway("other") as other:
            work(one)
            work(other)
        with gateway("one") as restarted:
            work(restarted)
            shown = {tenant: own_usage(restarted, tenant) for tenant in ("acme", "unlisted")}
    records = restarted.records() + other.records()
    for tenant, usage_shown in shown.items():
        month = usage_shown["this_month"].pop("month")
        in_month = [record for record in records if record["charge"] and record["charge"]["day"].startswith(month)]
        assert usage_shown["this_month"] == logged(in_month, tenant)
    assert Counter(record["tenant"] for record in records if record["charge"])["acme"] == 27
    assert shown["acme"]["this_month"]["tokens"]["cached"] > 0
