"""The live page in Chromium, against a real gateway."""

import threading
import time

import pytest

from support.batches import as_tenant, ended, lines, start
from support.server import CHAT, HOUR_MS, serving
from support.upstream import DIE, chunk, fronting, wait_for_states

MARKUP = "<img src=x onerror=alert(1)>"
KEY = "a-key-for-operators"
CLASSES = {"chat": CHAT | {"p95_ttft_ms": HOUR_MS}, "strict": CHAT | {"p95_ttft_ms": 60_000}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("page"), traffic_classes=CLASSES) as served:
        yield served


def test_it_follows_the_gateway_from_idle_to_a_missed_promise(browser, server):
    browser.open(f"{server.url}/kvgate/")
    browser.wait_for("#verdict", "No recent traffic")

    server.complete(headers={"x-tenant-id": "acme"})
    browser.wait_for("#verdict", "The promise holds1 of 1 requests")
    assert "100%" in browser.wait_for("#classes article", "chat")
    assert browser.seen("#tenants td.name") == ["acme"]

    server.gate.shut()
    late = server.begin(headers={"x-traffic-class": "strict"}, max_tokens=1)
    server.gate.wait_for_a_step()
    server.skip(61)
    server.gate.open()
    late.json()
    assert "1 of 1 misses happened in prefill" in browser.wait_for("#verdict", "The promise is missed for strict")
    assert browser.texts("#queues .at-fault h3") == ["Prefill"]
    assert browser.complaints() == []


def test_a_broken_session_misses_the_promise_until_its_retry_is_served(browser, tmp_path):
    with fronting(tmp_path) as (server, upstream):
        for _ in range(20):
            server.complete(prompt_cache_key="agent")
        upstream.script.append([chunk("a"), heard := threading.Event(), DIE])
        server.begin_stream(prompt_cache_key="agent").event()
        heard.set()
        browser.open(f"{server.url}/kvgate/")
        browser.wait_for("#verdict", "The promise is missed for chatIn chat, 1 of 1 sessions broke midway.")
        assert browser.texts("#classes .good .figure") == ["95.2%"]
        browser.check_readable()
        server.complete(prompt_cache_key="agent")
        browser.wait_for("#verdict", "The promise holds")
        browser.wait_for("#classes .sessions", "0 broken of 1 begun0 first turns got sessions_full")
        assert browser.complaints() == []


def test_a_session_that_outgrows_its_class_is_broken_until_a_shorter_turn_is_served(browser, tmp_path):
    with fronting(tmp_path) as (server, _):
        for _ in range(20):
            server.complete(prompt_cache_key="agent")
        assert server.complete("x" * 2000, prompt_cache_key="agent").status_code == 400
        browser.open(f"{server.url}/kvgate/")
        browser.wait_to_see("#verdict", "In chat, 1 of 1 sessions broke midway.")
        assert "misses" not in browser.seen("#verdict")[0]
        server.complete(prompt_cache_key="agent")
        browser.wait_to_see("#verdict", "The promise holds")


def test_it_shows_running_requests_and_their_blocks(browser, server):
    call = server.occupy(prompt="x" * 40)
    browser.open(f"{server.url}/kvgate/")
    browser.wait_for("#backends", "3 held")
    assert browser.texts("#queues .figure")[:3] == ["0", "0", "1"]
    call.hang_up()
    server.gate.open()
    browser.wait_for("#backends", "0 held")


def test_it_shows_a_batch_job_until_it_ends(browser, tmp_path):
    with serving(tmp_path) as server:
        client = as_tenant(server, "acme")
        server.gate.shut()
        batch = start(client, lines(3) + b"\nnot JSON")
        browser.open(f"{server.url}/kvgate/")
        assert f"acme{batch.id}in progress" in browser.wait_for("#batches", "1 of 4 lines")
        server.gate.open()
        ended(client, batch)
        browser.wait_for("#batch-jobs[hidden]", "0 unfinished")


def test_markup_in_names_stays_text_and_long_names_keep_it_readable(browser, server):
    server.complete(headers={"x-tenant-id": MARKUP, "x-request-id": f"</td>{MARKUP}"})
    server.complete(headers={"x-tenant-id": "w" * 128, "x-request-id": "r" * 128})
    server.complete("a secret prompt " * 100)
    browser.open(f"{server.url}/kvgate/")
    browser.wait_for("#decisions", f"{MARKUP}</td>{MARKUP}")
    assert any(name.startswith(MARKUP) for name in browser.seen("#tenants td.name"))
    assert browser.texts("img") == []
    assert "prompt_exceeds_class_budget" in browser.texts("#decisions code")
    assert "secret" not in str(server.status())
    browser.check_readable()
    assert browser.complaints() == []


def test_it_says_so_when_an_upstreams_size_is_unknown(browser, tmp_path):
    with fronting(tmp_path, keys={"kind": "openai"}) as (server, _):
        browser.open(f"{server.url}/kvgate/")
        browser.wait_for("#backends", "0 held, 0 cached, size unknown")
        assert browser.complaints() == []


def test_it_shows_each_replica_of_an_upstream(browser, tmp_path):
    with fronting(tmp_path, 2) as (server, *upstreams):
        wait_for_states(server, "up", "up")
        browser.open(f"{server.url}/kvgate/")
        browser.wait_for("#backends", "main")
        for shown, upstream in zip(browser.texts("#backends td.replica"), upstreams, strict=True):
            assert shown in upstream.url
        assert browser.texts("#backends .pill.good") == ["up"] * 3
        browser.check_readable()
        assert browser.complaints() == []


def test_pause_holds_the_figures_until_resume(browser, server):
    browser.open(f"{server.url}/kvgate/")
    browser.wait_for("#classes", "chat")
    browser.click("#pause")
    browser.wait_for("#verdict", "Paused")
    server.complete(headers={"x-request-id": "while-paused"})
    time.sleep(1.2)  # longer than a poll
    assert "while-paused" not in browser.texts("#decisions")[0]
    browser.click("#pause")
    browser.wait_for("#decisions", "while-paused")


def test_it_asks_for_the_admin_key_and_says_when_the_gateway_has_gone(browser, tmp_path, monkeypatch):
    monkeypatch.setenv("KVGATE_ADMIN_KEY", KEY)
    with serving(tmp_path, service="private-service") as server:
        browser.open(f"{server.url}/kvgate/")
        browser.wait_for("#verdict", "This page is for operators")
        browser.submit("#key", "wrong")
        browser.wait_for("#verdict", "That key was refused")
        assert "private-service" not in browser.driver.page_source

        browser.submit("#key", KEY)
        browser.wait_for("h1", "private-service")
        assert KEY not in browser.driver.current_url + browser.driver.page_source

        server.signal_stop()
        assert "The figures below are from" in browser.wait_for("#verdict", "The gateway is not answering")
        assert browser.texts("main.stale #classes h3") == ["chat"]
