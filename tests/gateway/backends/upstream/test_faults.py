"""Upstreams that fail, stall or say that they are busy, and callers who leave."""

import json
import threading
import time

import pytest

from kvgate.gateway.backends.upstream import replica
from kvgate.gateway.backends.upstream.client import UpstreamClient
from kvgate.gateway.dispatcher import TICK_S
from kvgate.policies.admission import controller
from support.gate import PATIENCE_S, until
from support.server import CHAT, text_of
from support.upstream import DIE, DONE, HANG, chunk, error, event, fronting, replica_states, usage, wait_for_states

DAILY = 1_000_000
MANY = 10  # more failures in a row than it takes to doubt a replica
METERED = {"*": {"quotas": {"tokens_per_day": DAILY, "max_concurrent_requests": 500}}}


def charged(server, tenant):
    server.wait_for_requests(0)
    quotas = server.status()["tenants"][tenant].get("quotas")
    return DAILY - quotas["tokens_per_day"]["remaining"] if quotas else 0


def test_a_tenant_pays_for_work_done_whether_or_not_the_upstream_counts_it(tmp_path):
    with fronting(tmp_path, tenants=METERED) as (server, upstream):
        cases = {
            "counted": ([[chunk("abc", "stop"), usage(9, 2), DONE]], 11),
            "uncounted": ([[chunk("abc"), chunk("de", "stop"), DONE]], 5 + 5),
            "failed": ([error(500), error(500)], 0),
            "rejected": ([error(400)], 0),
        }
        for tenant, (script, tokens) in cases.items():
            upstream.script.extend(script)
            server.complete(tenant_id=tenant, max_tokens=100)
            assert (tenant, charged(server, tenant)) == (tenant, tokens)

        heard = threading.Event()
        upstream.script.append([chunk("abc"), heard, DIE])
        call = server.begin_stream(tenant_id="broken", max_tokens=100)
        call.event()
        heard.set()
        call.events()
        assert charged(server, "broken") == 5 + 3

        upstream.script.append([chunk("abcd"), HANG])
        call = server.begin_stream(tenant_id="left", max_tokens=100)
        call.event()
        call.hang_up()
        assert charged(server, "left") == 5 + 4


@pytest.mark.parametrize("before_hanging", [[], [chunk("a")]], ids=["unanswered", "answering"])
def test_callers_who_leave_leave_nothing_open_at_the_upstream(tmp_path, before_hanging):
    with fronting(tmp_path, keys={"kind": "openai"}) as (server, upstream):
        upstream.otherwise = lambda _: [*before_hanging, HANG]
        calls = [server.begin(stream=bool(index % 2)) for index in range(120)]  # more than aiohttp's usual pool
        upstream.wait_for_open(len(calls))
        for call in calls:
            call.hang_up()
        upstream.wait_for_open(0)

        assert server.complete(deadline_ms=200).json()["error"]["reason"] == "deadline_unreachable"
        upstream.wait_for_open(0)


def test_a_reply_that_breaks_off_is_an_error_and_is_never_tried_again(tmp_path):
    with fronting(tmp_path, 2) as (server, *mocks):
        mocks[1].script = mocks[0].script
        for index, ending in enumerate(
            [[DIE], [], [chunk("", "abort"), DONE], [event({"error": {"message": "boom"}})], [HANG]]
        ):
            heard = threading.Event()
            mocks[0].script.append([chunk("ab"), heard, *ending])
            call = server.begin_stream(request_id=f"r{index}", max_tokens=4)
            first = call.event()
            heard.set()
            if ending == [HANG]:
                server.skip(60)
            [last] = call.events()
            assert (text_of([first]), first["choices"][0]["finish_reason"]) == ("ab", None)
            assert last["error"]["reason"] == "backend_unavailable"
            assert server.record(f"r{index}")["outcome"] == "failed"
            assert sum(len(mock.requests) for mock in mocks) == index + 1


@pytest.mark.parametrize(
    "failure",
    [lambda: error(500), lambda: [DIE], lambda: [event({"error": {"code": 503}})], lambda: [HANG]],
    ids=["500", "dies", "refuses in the stream", "stalls"],
)
def test_a_request_that_fails_before_its_first_token_is_answered_by_another_replica(tmp_path, failure):
    with fronting(tmp_path, 2) as (server, first, second):
        second.script = first.script
        first.script.append(steps := failure())
        call = server.begin(max_tokens=2)
        if steps == [HANG]:
            until(lambda: first.open + second.open, "the request to arrive")
            server.skip(200)
        assert call.json()["choices"][0]["text"] == "aa"
        assert (len(first.requests), len(second.requests)) == (1, 1)


def test_a_request_is_tried_twice_at_most(tmp_path):
    with fronting(tmp_path) as (server, upstream):
        upstream.script.extend([error(500), error(502)])
        assert (server.complete().status_code, len(upstream.requests)) == (503, 2)


def test_a_request_is_tried_once_when_the_retry_budget_is_spent(tmp_path, monkeypatch):
    monkeypatch.setattr(controller, "_MAX_RETRIES_SAVED", 1)
    with fronting(tmp_path) as (server, upstream):
        upstream.otherwise = lambda _: error(500 + 2 * (len(upstream.requests) % 2))
        for sent in (2, 3, 4):
            reply = server.complete()
            assert (reply.status_code, "retry-after" in reply.headers, len(upstream.requests)) == (503, True, sent)


def test_a_requests_own_fault_is_passed_on_and_neither_retried_nor_held_against_the_replica(tmp_path):
    with fronting(tmp_path) as (server, upstream):
        upstream.otherwise = lambda _: error(400, "This model's maximum context length is 9 tokens")
        for sent in range(1, MANY):
            reply = server.complete(request_id=f"r{sent}")
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
            assert len(upstream.requests) == sent
        assert "is 9 tokens" in reply.text
        assert (server.record("r1")["outcome"], server.backend()["replicas"][0]["ejections"]) == ("rejected", 0)


def test_a_refused_request_waits_as_long_as_the_replica_asks_and_the_replica_stays_up(tmp_path, monkeypatch):
    monkeypatch.setattr(replica, "uniform", max)  # the most jitter
    with fronting(tmp_path) as (server, upstream):
        upstream.script.append(error(429, retry_after="60"))
        call = server.begin(max_tokens=1)
        server.wait_for_queued(1)
        server.skip(61)
        time.sleep(3 * TICK_S)  # so that a retry that was due would be sent
        assert (server.complete().status_code, len(upstream.requests)) == (200, 2)
        server.skip(20)
        assert call.response.status == 200

        upstream.otherwise = lambda _: error(503, retry_after_ms="1")
        for _ in range(MANY):
            assert "it is busy (503)" in server.complete().text
        assert server.backend()["replicas"][0]["ejections"] == 0


def test_a_frozen_replica_gives_its_unanswered_requests_to_another(tmp_path, monkeypatch):
    with fronting(tmp_path, 2, limits={"upstream_check_timeout_s": PATIENCE_S}) as (server, first, second):
        second.script = first.script
        first.script.append([HANG])
        call = server.begin(max_tokens=1)
        [frozen] = until(lambda: [mock for mock in (first, second) if mock.open], "the request to arrive")
        get, hurried = UpstreamClient.get, threading.Event()

        def get_in_a_hurry_if_frozen(link, path, timeout_s):
            if f":{frozen.port}/" not in link._address.url:
                return get(link, path, timeout_s)
            hurried.set()
            return get(link, path, timeout_s / 200)

        monkeypatch.setattr(UpstreamClient, "get", get_in_a_hurry_if_frozen)
        assert hurried.wait(PATIENCE_S)  # no patient check is left in flight
        frozen.pages["/health"] = HANG
        assert call.response.status == 200
        assert replica_states(server)[(first, second).index(frozen)] == "down"


def test_a_draining_replica_finishes_its_requests_and_gets_no_more(tmp_path):
    with fronting(tmp_path, keys={"kind": "kvgate"}) as (server, upstream):
        go_on = threading.Event()
        upstream.script.append([go_on, chunk("ab", "stop"), DONE])
        call = server.begin()
        upstream.wait_for_open(1)
        upstream.pages["/ready"] = 503
        wait_for_states(server, "down")
        assert server.complete().headers["x-kvgate-reason"] == "backend_unavailable"
        go_on.set()
        assert call.json()["choices"][0]["text"] == "ab"
        upstream.pages["/ready"] = ""
        wait_for_states(server, "up")


def test_the_request_that_finds_the_only_replica_dead_is_refused_at_once_like_the_next(tmp_path):
    with fronting(tmp_path, traffic_classes={"chat": CHAT}, limits={"upstream_check_every_s": 2}) as (server, upstream):
        upstream.stop()
        first, second = server.begin().response, server.complete()
        assert (first.status, first.headers["x-kvgate-reason"]) == (503, "backend_unavailable")
        assert json.load(first)["error"]["message"] == second.json()["error"]["message"]
        upstream.start()
        wait_for_states(server, "up")


def test_waiters_are_refused_when_the_only_replica_dies(tmp_path):
    with fronting(tmp_path, keys={"max_concurrent_requests": 2}) as (server, upstream):
        upstream.otherwise = lambda _: [HANG]
        calls = [server.begin() for _ in range(4)]
        upstream.wait_for_open(2)
        server.wait_for_queued(2)
        upstream.stop()
        assert [call.json()["error"]["reason"] for call in calls] == ["backend_unavailable"] * 4
        upstream.start()
        wait_for_states(server, "up")


def test_an_admitted_request_waits_for_a_replica_that_is_only_silent(tmp_path):
    with fronting(tmp_path, limits={"upstream_check_timeout_s": 0.3}) as (server, upstream):
        upstream.script.append([HANG])
        call = server.begin()
        upstream.wait_for_open(1)
        upstream.pages["/health"] = HANG
        wait_for_states(server, "down")
        server.wait_for_queued(1)
        upstream.pages["/health"] = ""
        assert call.response.status == 200


def test_one_bad_answer_to_a_health_check_refuses_no_waiter(tmp_path):
    with fronting(tmp_path, keys={"max_concurrent_requests": 1}) as (server, upstream):
        go = threading.Event()
        upstream.script.append([go, chunk("a", "length"), DONE])
        calls = [server.begin()]
        upstream.wait_for_open(1)
        calls.append(server.begin())
        server.wait_for_queued(1)
        upstream.pages["/health"] = 503
        wait_for_states(server, "down")
        upstream.pages["/health"] = ""
        go.set()
        assert [call.response.status for call in calls] == [200, 200]
