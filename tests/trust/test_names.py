"""Tenant ids and request ids stay text, and there can be any number of them."""

import asyncio
import gc
import json
from pathlib import Path
from types import FunctionType, ModuleType

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvgate.cli import main
from kvgate.gateway.cluster import quotas as shared_quotas
from kvgate.gateway.prompts import grammar_cache
from kvgate.gateway.telemetry import recorder
from kvgate.policies import quotas
from kvgate.policies.admission import fair_queue
from kvgate.policies.admission.sessions import MAX_PAUSE_S
from support.batches import as_tenant, upload
from support.gate import until
from support.quotas import Clock, shared_store, spend
from support.server import CHAT, serving
from support.upstream import backend, fronting, upstreams

PROFILE = Path(__file__).parents[2] / "examples" / "planning" / "llama-2-70b-4xh100.json"
ODD_NAMES = ["=HYPERLINK(1)", '"} 1 # \\n', "</script><img src=x onerror=alert(1)>", "%s {0} ${x}", "'; DROP TABLE x"]
BROKEN_NAMES = ["a\r\nx-forged: 1", "a\nERROR forged", "a\x1b[2Jforged", "a\u2028forged", "a\u202eforged"]
HASTY = {"max_prompt_tokens": 100, "max_output_tokens": 100, "queue_policy": "refuse"}
ROOMY = {"requests_per_minute": 10**6, "tokens_per_day": 10**6, "max_concurrent_requests": 9, "max_kv_percent": 90}


def test_an_odd_name_is_kept_as_it_is_and_a_broken_one_is_refused(tmp_path, logged, browser):
    with fronting(tmp_path, tenants={"*": {"quotas": ROOMY}}) as (server, upstream):
        for name in ODD_NAMES:
            reply = server.complete(tenant_id=name, headers={"x-request-id": name})
            assert (reply.status_code, reply.headers["x-request-id"]) == (200, name)
            assert server.record(name)["tenant"] == name
            assert name not in upstream.requests[-1]["headers"].values()
        for name in BROKEN_NAMES:
            for field in ("tenant_id", "request_id"):
                reply = server.complete(**{field: name})
                assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
                assert reply.json()["error"]["message"].isprintable()
                assert "forged" not in str(reply.headers)
        series = [sample for family in text_string_to_metric_families(server.metrics()) for sample in family.samples]
        assert {sample.labels.get("kvgate_tenant", "") for sample in series} == {*ODD_NAMES, ""}
        assert "forged" not in f"{logged()}{server.status()}{server.records()}"

        browser.open(f"{server.url}/kvgate/")
        shown = browser.wait_for("#decisions", ODD_NAMES[0])
        assert [shown.count(name) for name in ODD_NAMES] == [2] * len(ODD_NAMES)
        assert sorted(browser.texts("#tenants td.name")) == sorted(ODD_NAMES)
        assert (browser.texts("img"), browser.complaints()) == ([], [])


@pytest.mark.parametrize(
    "command",
    [
        "simulate new.yaml --trace log.jsonl --html report.html",
        "diff old.yaml new.yaml --trace log.jsonl --html report.html",
        "diagnose log.jsonl",
    ],
)
def test_names_in_a_file_cannot_forge_a_line_or_an_element_of_a_report(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    for file, most in (("old.yaml", 900), ("new.yaml", 90)):
        classes = {"chat": CHAT | {"max_prompt_tokens": most}}
        Path(file).write_text(json.dumps({"service": "s", "traffic_classes": classes}))
    row = {"version": 1, "prompt_tokens": 500, "generated_tokens": 5, "outcome": "rejected", "class": "chat"}
    rows = [row | {"arrived_at": at, "tenant": name} for at, name in enumerate(BROKEN_NAMES * 2 + ODD_NAMES)]
    Path("log.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in rows))
    assert main([*command.split(), *(["--profile", str(PROFILE)] * ("html" in command))]) in (0, 1)
    printed = capsys.readouterr().out
    assert "HYPERLINK" in printed or "forged" in printed
    assert all(line.isprintable() and not line.startswith(("ERROR", "x-forged")) for line in printed.split("\n"))
    if "html" in command:
        assert "&lt;img" in Path("report.html").read_text()
        assert "<img" not in Path("report.html").read_text()


def texts_held_by(root, prefix):
    """Every such string that can be reached from `root`, but not through a module."""
    found, seen, pending = set(), set(), [root]
    while pending:
        if isinstance(each := pending.pop(), str):
            found.update([each] if each.startswith(prefix) else [])
        elif id(each) not in seen and not isinstance(each, type | ModuleType):
            seen.add(id(each))
            if isinstance(each, FunctionType):
                pending += each.__closure__ or ()
            else:
                pending += [*gc.get_referents(each), *(list(each) if isinstance(each, dict) else ())]
    return found


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "on Redis"])
def test_unknown_tenants_leave_nothing_behind_but_the_first_few_labels(tmp_path, monkeypatch, request, shared):
    """Each bound is made small, so that a second wave pushes the first out of every map that has one."""
    monkeypatch.setattr(fair_queue, "_MIN_TENANTS_KEPT", 2)
    monkeypatch.setattr(recorder, "RECENT_DECISIONS", 4)
    monkeypatch.setattr(grammar_cache, "MAX_CACHED_BYTES", 2000)
    monkeypatch.setattr(shared_quotas, "MAX_UNLISTED_IN_USAGE", 4)
    redis = request.getfixturevalue("redis") if shared else None
    settings = {
        "state": {"dir": str(tmp_path), **({"redis": {"url": redis.url}} if redis else {})},
        "tenants": {"*": {"quotas": ROOMY}},
        "observability": {"max_tenant_labels": 2},
        "traffic_classes": {"chat": CHAT, "hasty": HASTY},
        "limits": {"store_timeout_s": 60, "disk_spare_bytes": 0},
        "sizes": {"step_sequences": 1},
    }

    def send_wave(name):
        tenants = [f"{name}-{number}" for number in range(8)]
        for tenant in tenants:
            assert server.complete(tenant_id=tenant, response_format={"type": "json_object"}).status_code == 200
            assert server.complete(tenant_id=tenant, model="far").status_code == 200
            upload(as_tenant(server, tenant), b"{}")
        occupant = server.occupy(tenant_id=tenants[-1])
        assert {server.complete(tenant_id=tenant, task_type="hasty").status_code for tenant in tenants} == {503}
        occupant.hang_up()
        server.gate.open()
        server.wait_for_requests(0)
        return {row.rpartition(" ")[0] for row in server.metrics().splitlines() if "kvgate_requests_total" in row}

    with upstreams(1) as [upstream]:
        backends = {"own": {"engine": {"model": "x"}}, "far": backend(upstream, tokenizer=str(tmp_path / "model"))}
        with serving(tmp_path, backends=backends, **settings) as server:
            series = send_wave("early")
            assert len(texts_held_by(server, "early-")) > 2
            server.skip(MAX_PAUSE_S + 1)  # a session keeps its name for that long
            monkeypatch.setattr(quotas, "MINUTE_S", 0.001)  # the ledger keeps the real time
            if shared:  # it remembers a day's usage until the day is over, in case Redis forgets
                monkeypatch.setattr(quotas, "utc_day", lambda now_s, today=quotas.utc_day: today(now_s) + 1)
            assert send_wave("late") <= series
            # Daily usage holds a name until its next write to disk.
            until(lambda: texts_held_by(server, "early-") == {"early-0", "early-1"}, "all but two names to be let go")
            if redis:
                lasting = {key.split(":")[3] for key in redis.client.scan_iter() if redis.client.ttl(key) == -1}
                assert lasting == {"gateways"}


def test_a_long_outage_of_redis_keeps_only_todays_tenants(redis):
    async def through_two_days(clock):
        async with shared_store(redis.url, clock=clock) as store:
            await spend(store, 1, "early")
            clock.now_s += quotas.DAY_S
            await spend(store, 1, "late")
            return texts_held_by(store._owed, ("early", "late"))

    redis.kill()
    assert asyncio.run(through_two_days(Clock())) == {"late"}
