"""Whose fault a failure is: the request's, the replica's or the gateway's own."""

import asyncio
import errno
import json
import threading
import time

import pytest
from aiohttp import web

from kvgate.gateway.backends.upstream import connections
from kvgate.policies.admission import controller
from support.batches import QUICK, ended, line, lines, results, start
from support.gate import until
from support.llama import llama_server, write_gguf
from support.server import CHAT, serving, text_of, user
from support.tokenizer import LLAMA_TEMPLATE
from support.upstream import (
    DIE,
    DONE,
    HANG,
    backend,
    chunk,
    error,
    event,
    fronting,
    honest,
    replica_states,
    upstreams,
    wait_for_states,
)

MANY = 8  # more failures in a row than it takes to doubt a replica
KINDS = pytest.mark.parametrize("kind", ["vllm", "openai"])
PATIENT = {"upstream_check_timeout_s": 60}  # for a canary's answer, however slow this machine is
NO_WAITING = {"chat": {"max_prompt_tokens": 1000, "max_output_tokens": 1000, "queue_policy": "refuse"}}
TRUNCATED_CALL = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": '{"zone": "Eur'}}


def ejections(server):
    return [replica["ejections"] for replica in server.backend()["replicas"]]


def failing(marker, failure):
    return lambda body: failure() if marker in body.get("prompt", "") else honest(body)


def no_credit(_):
    said = {"message": "Check your plan.", "type": "insufficient_quota", "code": "insufficient_quota"}
    return web.json_response({"error": said}, status=429)


def queue_ms(server, tenant):
    asked = {"prompt_tokens": 1, "max_tokens": 1, "tenant_id": tenant}
    return server.http.post("/kvgate/decide", json=asked).json()["forecast"]["queue_ms"]


def test_a_history_that_llama_server_cannot_parse_fails_alone_and_is_not_to_be_retried(tmp_path):
    history = [*user("Hi"), {"role": "assistant", "tool_calls": [TRUNCATED_CALL]}]
    history.append({"role": "tool", "tool_call_id": "c", "content": "Noon"})
    with llama_server(write_gguf(tmp_path / "gguf", LLAMA_TEMPLATE)) as llama:
        backends = {"main": backend(llama, kind="llama.cpp")}
        with serving(tmp_path, backends=backends, traffic_classes=NO_WAITING, limits=PATIENT) as server:
            asked = {"messages": history, "max_tokens": 2, "tenant_id": "agent"}
            replies = [server.http.post("/v1/chat/completions", json=asked) for _ in range(MANY)]
            assert (server.complete(tenant_id="other").status_code, ejections(server)) == (200, [0])
            assert {(reply.status_code, reply.headers.get("x-should-retry")) for reply in replies} == {(503, "false")}
            assert "tool call arguments" in replies[-1].text


def breaks_after(tokens):
    return [chunk("a")] * tokens  # with no finish


@KINDS
@pytest.mark.parametrize(
    "failure",
    [lambda: error(404), lambda: [event({"error": {"message": "In any words"}})], lambda: breaks_after(1)],
    ids=["status", "event", "mid-reply"],
)
def test_a_requests_own_failure_ejects_no_replica_and_spends_nobodys_retries(tmp_path, monkeypatch, kind, failure):
    monkeypatch.setattr(controller, "_MAX_RETRIES_SAVED", 1)
    with fronting(tmp_path, keys={"kind": kind}, limits=PATIENT) as (server, upstream):
        upstream.otherwise = failing("bad", failure)
        assert {server.complete("bad").status_code for _ in range(MANY)} == {503}
        upstream.script.append(error(500))
        assert (server.complete(tenant_id="other").status_code, ejections(server)) == (200, [0])


def test_a_requests_own_failure_does_not_count_against_the_promise(tmp_path):
    with fronting(tmp_path, limits=PATIENT) as (server, upstream):
        upstream.script.extend([error(500), error(500), error(500), error(502)])
        assert [server.complete(request_id=label).status_code for label in ("alike", "unlike")] == [503, 503]
        assert [server.record(label)["outcome"] for label in ("alike", "unlike")] == ["rejected", "failed"]


def test_one_tenants_429s_spend_nobodys_retries(tmp_path, monkeypatch):
    monkeypatch.setattr(controller, "_MAX_RETRIES_SAVED", 1)
    with fronting(tmp_path, keys={"kind": "openai"}) as (server, upstream):
        upstream.otherwise = failing("large", lambda: error(429, retry_after_ms="1"))
        assert server.complete("large").status_code == 503
        upstream.script.append(error(500))
        assert server.complete(tenant_id="other").status_code == 200


def test_an_upstreams_word_that_a_request_is_not_to_be_retried_reaches_its_caller(tmp_path):
    with fronting(tmp_path, keys={"kind": "kvgate"}, limits=PATIENT) as (server, upstream):
        upstream.otherwise = failing("bad", lambda: error(503, x_should_retry="false"))
        assert server.complete("bad").headers.get("x-should-retry") == "false"


def test_a_server_that_lacks_one_route_is_not_ejected_by_those_who_call_it(tmp_path):
    with fronting(tmp_path, keys={"kind": "openai"}, limits=PATIENT) as (server, upstream):
        upstream.otherwise = upstream.answer_probe = lambda body: error(404) if "messages" in body else honest(body)
        for _ in range(MANY):
            assert server.http.post("/v1/chat/completions", json={"messages": user("Hi")}).status_code == 503
        assert ejections(server) == [0]


@KINDS
def test_a_replica_that_fails_everything_stays_out_until_it_serves_and_callers_may_retry(tmp_path, kind):
    with fronting(tmp_path, keys={"kind": kind}, limits=PATIENT) as (server, upstream):
        upstream.otherwise = upstream.answer_probe = lambda _: error(500)
        reply = server.complete()
        assert (reply.status_code, reply.headers.get("x-should-retry"), ejections(server)) == (503, None, [1])
        canaries = len(upstream.probes)
        until(lambda: len(upstream.probes) > canaries + 2, "it to be tried again")
        assert replica_states(server) == ["down"]
        assert "is down: it answered 500" in server.complete().text
        upstream.answer_probe = honest
        wait_for_states(server, "up")


def test_a_replica_that_fails_what_another_serves_is_ejected_though_it_serves_a_canary(tmp_path, caplog):
    with fronting(tmp_path, 2, keys={"kind": "openai"}) as (server, broken, _):
        broken.otherwise = lambda _: error(500)
        for session in range(60):
            assert server.complete(max_tokens=1, prompt_cache_key=f"s{session}").status_code == 200
        assert (ejections(server)[0] > 0, ejections(server)[1], "others served" in caplog.text) == (True, 0, True)
        wait_for_states(server, "up", "up")


@pytest.mark.parametrize(
    ("tokens", "tenants", "is_ejected"),
    [(20, "a", True), (20, "ab", True), (20, "b", False), (1, "ab", False), (40, "ab", False)],
    ids=["its only tenant's", "two tenants'", "one tenant's of two", "within a canary", "longer than any finished"],
)
def test_replies_that_break_off_eject_a_replica_only_if_they_cannot_be_at_fault(tmp_path, tokens, tenants, is_ejected):
    with fronting(tmp_path, 2, keys={"max_concurrent_requests": 1}) as (server, *mocks):
        go_on, mocks[1].script = threading.Event(), mocks[0].script
        mocks[0].script.append([chunk("a"), go_on, *[chunk("a")] * 29, chunk("", "stop"), DONE])
        elsewhere = server.begin_stream(max_tokens=50)  # which leaves one replica for the rest
        elsewhere.event()
        for tenant in (tenants * MANY)[:MANY]:
            assert server.complete(max_tokens=1, tenant_id="a").status_code == 200  # a short reply does not clear it
            mocks[0].script.append(breaks_after(tokens))
            assert server.complete(max_tokens=50, tenant_id=tenant).status_code == 503
        go_on.set()
        elsewhere.events()
        checks = mocks[0].asked["/health"] + mocks[1].asked["/health"]
        until(lambda: sum(mock.asked["/health"] for mock in mocks) > checks + 6, "the pool to be looked over")
        assert ejections(server) == [is_ejected and len(mock.requests) > 1 for mock in mocks]
        wait_for_states(server, "up", "up")


def test_a_health_check_that_times_out_while_tokens_flow_ejects_nobody(tmp_path):
    with fronting(tmp_path, limits={"upstream_check_timeout_s": 1}) as (server, upstream):
        gates = [threading.Event() for _ in range(3)]
        upstream.script.append([chunk("a"), *(step for gate in gates for step in (gate, chunk("a"))), HANG])
        call = server.begin_stream(max_tokens=10)
        call.event()
        upstream.pages["/health"] = HANG
        for checks, gate in enumerate(gates, upstream.asked["/health"] + 1):
            until(lambda checks=checks: upstream.asked["/health"] >= checks, "a check to begin")
            gate.set()
            call.event()
        upstream.pages["/health"] = ""
        assert ejections(server) == [0]
        call.hang_up()


def test_a_gateway_that_runs_out_of_open_files_ejects_nobody(tmp_path, monkeypatch):
    refused, connect, is_out = [], connections.start_connection, threading.Event()

    async def connecting(*arguments, **options):
        if is_out.is_set():
            refused.append(None)
            raise OSError(errno.EMFILE, "Too many open files")
        return await connect(*arguments, **options)

    monkeypatch.setattr(connections, "start_connection", connecting)
    monkeypatch.setattr(connections, "_KEEP_ALIVE_S", 0)
    with fronting(tmp_path) as (server, _):
        is_out.set()
        until(lambda: len(refused) > MANY, "some checks to fail")
        assert "too many open files" in server.complete().text
        is_out.clear()
        assert ejections(server) == [0]


def test_a_hosted_api_whose_list_of_models_fails_is_used_while_it_serves(tmp_path):
    with upstreams(1) as [upstream]:
        upstream.pages["/v1/models"] = 503
        with serving(tmp_path, backends={"main": backend(upstream, kind="openai")}, limits=PATIENT) as server:
            assert replica_states(server) == ["up"]


def test_one_requests_429_holds_back_nobody_else(tmp_path):
    with fronting(tmp_path, keys={"kind": "openai"}, traffic_classes=NO_WAITING) as (server, upstream):
        upstream.script.append(error(429, retry_after="30"))
        refused = server.begin(tenant_id="a", max_tokens=1)
        server.wait_for_queued(1)
        assert [server.complete(tenant_id=tenant).status_code for tenant in "ba"] == [200, 200]
        server.skip(38)
        assert refused.response.status == 200


@pytest.mark.parametrize(("tenants", "others_wait"), [("a" * MANY, False), ("abcdefgh", True)])
def test_refusals_in_a_row_pause_one_tenant_by_degrees_and_everyone_if_they_spread(tmp_path, tenants, others_wait):
    with fronting(tmp_path, keys={"kind": "openai"}) as (server, upstream):
        upstream.otherwise = failing("large", lambda: error(429, retry_after="60"))
        for refusals, tenant in enumerate(tenants, 1):
            server.skip(0.25 * 2 ** (refusals - 3))  # the pause that the last refusal has earned
            assert queue_ms(server, tenant) == 0
            server.begin("large", tenant_id=tenant)
            until(lambda refusals=refusals: len(upstream.requests) == refusals, "it to be sent")
            server.wait_for_queued(refusals)
        assert 0 < queue_ms(server, "a") <= 16_000
        server.begin(tenant_id="a")
        server.wait_for_queued(MANY + 1)
        assert (queue_ms(server, "another") > 0) == others_wait
        server.skip(20)


def test_after_a_429_other_replicas_are_tried_first_but_not_waited_for(tmp_path):
    with fronting(tmp_path, 2, keys={"kind": "openai", "max_concurrent_requests": 1}) as (server, *mocks):
        mocks[1].script = mocks[0].script
        mocks[0].script.append(error(429, retry_after="60"))
        for session in range(MANY):
            assert server.complete(prompt_cache_key=f"s{session}").status_code == 200
        busy, free = sorted(mocks, key=lambda mock: len(mock.requests))
        assert len(busy.requests) == 1
        free.script.append([chunk("a"), HANG])
        server.begin_stream().event()
        server.begin(max_tokens=1)
        until(lambda: len(busy.requests) == 2, "the replica that was busy to be used")


@pytest.mark.parametrize("refusal", [no_credit, lambda _: error(402)], ids=["insufficient_quota", "402"])
def test_an_empty_balance_is_logged_and_named_until_it_is_paid(tmp_path, caplog, refusal):
    with fronting(tmp_path, keys={"kind": "openai"}, limits=PATIENT) as (server, upstream):
        upstream.otherwise = upstream.answer_probe = refusal
        for said in (server.complete().text, server.complete().text, server.backend()["last_failure"], caplog.text):
            assert "no credit left (insufficient_quota)" in said
        assert len(upstream.requests) == 1
        upstream.answer_probe = honest
        wait_for_states(server, "up")


@pytest.mark.parametrize(
    "failure", [lambda: error(500), lambda: [DIE], lambda: error(429, retry_after_ms="1")], ids=["500", "dies", "429"]
)
def test_a_last_line_that_always_fails_before_any_token_ends_in_the_error_file(tmp_path, failure):
    with fronting(tmp_path, limits=QUICK | PATIENT) as (server, upstream):
        upstream.otherwise = failing("bad", failure)
        batch = start(server.openai, line("good") + b"\n" + line("bad", "bad"))

        def has_ended():
            assert len(upstream.requests) <= 11, "it was tried more than five times, twice each"
            return server.openai.batches.retrieve(batch.id).status == "completed"

        until(has_ended, "the job to end")
        [row] = results(server.openai, ended(server.openai, batch).error_file_id)
        assert (row["custom_id"], row["response"]["status_code"], ejections(server)) == ("bad", 503, [0])


def test_a_rate_limit_that_refuses_everything_fails_no_line(tmp_path):
    with fronting(tmp_path, keys={"kind": "openai"}, limits=QUICK | PATIENT) as (server, upstream):
        upstream.otherwise = upstream.answer_probe = lambda _: error(429, retry_after_ms="1")
        batch = start(server.openai, lines(1))
        until(lambda: len(upstream.requests) > 10, "it to be tried more often than a line that is at fault")
        upstream.otherwise = None
        assert ended(server.openai, batch).request_counts.completed == 1


def test_an_empty_balance_fails_no_line(tmp_path):
    with fronting(tmp_path, keys={"kind": "openai"}, limits=QUICK | PATIENT) as (server, upstream):
        upstream.otherwise = upstream.answer_probe = no_credit
        batch = start(server.openai, lines(3))
        until(lambda: len(upstream.probes) > MANY, "it to have failed for a while")
        upstream.otherwise = upstream.answer_probe = honest
        assert ended(server.openai, batch).request_counts.completed == 3


def test_a_gateway_that_stalls_while_it_connects_ejects_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "CONNECT_TIMEOUT_S", 0.5)
    stalls, connect = [], connections.start_connection

    async def stalling(*arguments, **options):
        if stalls:
            time.sleep(stalls.pop())  # noqa: ASYNC251 (the stall)
            await asyncio.Future()  # the timeout comes before the connection is noticed
        return await connect(*arguments, **options)

    monkeypatch.setattr(connections, "start_connection", stalling)
    monkeypatch.setattr(connections, "_KEEP_ALIVE_S", 0)
    with fronting(tmp_path) as (server, _):
        stalls.append(0.6)
        assert server.complete().status_code == 200
        assert ejections(server) == [0]


def test_a_gateway_that_stalls_cuts_no_reply_short(tmp_path):
    with fronting(tmp_path, limits={"upstream_idle_s": 2}) as (server, upstream):
        go_on = threading.Event()
        upstream.script.append([chunk("a"), go_on, chunk("b", "stop"), DONE])
        call = server.begin_stream(max_tokens=2)
        first = call.event()

        async def stall():
            time.sleep(2.5)  # noqa: ASYNC251
            asyncio.get_running_loop().call_later(0.05, go_on.set)  # the server stood still too, as on a paused machine

        server.run(stall())
        assert text_of([first, *call.events()]) == "ab"


def test_a_gateway_that_stalls_restarts_no_engine(tmp_path):
    with serving(tmp_path, limits={"step_timeout_s": 2}) as server:
        call = server.occupy(max_tokens=2)

        async def stall():
            time.sleep(3)  # noqa: ASYNC251
            asyncio.get_running_loop().call_later(0.3, server.gate.open)

        server.run(stall())
        assert (call.events()[-1].get("error"), server.backend()["restarts"]) == (None, 0)


def test_a_canary_that_may_be_queued_behind_a_silent_reply_ends_nothing(tmp_path):
    """Ollama has one slot unless it is told otherwise, holds back tool calls, and says neither."""
    with fronting(tmp_path, keys={"kind": "openai"}, limits={"upstream_idle_s": 0.05}) as (server, upstream):
        go_on = threading.Event()
        upstream.script.append([chunk("a"), go_on, chunk("b", "stop"), DONE])
        upstream.answer_probe = lambda body: [go_on, *honest(body)]
        call = server.begin_stream(max_tokens=1000)
        first = call.event()
        time.sleep(0.5)
        go_on.set()
        assert (ejections(server), text_of([first, *call.events()])) == ([0], "ab")


@KINDS
@pytest.mark.parametrize("said", ["", "a"], ids=["from the start", "in mid-reply"])
def test_a_healthy_replica_may_be_silent_for_as_long_as_the_rest_of_the_reply_could_take(tmp_path, kind, said):
    classes = {"chat": CHAT | {"max_output_tokens": 10_000}}
    with upstreams(1) as [upstream]:
        upstream.pages["/v1/models"] = json.dumps({"data": [{"id": "m", "max_model_len": 16_000}]})
        main = backend(upstream, kind=kind, max_concurrent_requests=2)
        with serving(tmp_path, backends={"main": main}, traffic_classes=classes) as server:
            go_on = threading.Event()
            upstream.script.append([chunk(said), b": keep-alive\n\n", go_on, chunk("b", "stop"), DONE])
            call = server.begin(max_tokens=10_000)
            upstream.wait_for_open(1)
            until(lambda: server.backend()["queues"]["decode"] == len(said), "what it has said")
            canaries = len(upstream.probes)
            server.skip(200)
            until(lambda: len(upstream.probes) > canaries or not upstream.open, "the silence to be noticed")
            go_on.set()
            assert (call.response.status, len(upstream.requests)) == (200, 1)
            assert call.json()["choices"][0]["text"] == f"{said}b"


@pytest.mark.parametrize("fault", ["its health route", "its engine"])
def test_a_silent_replica_that_is_not_healthy_is_not_waited_for(tmp_path, fault):
    limits = {"upstream_idle_s": 0.3} if fault == "its engine" else {}
    keys = {"kind": "openai" if limits else "vllm", "max_concurrent_requests": 2}
    with fronting(tmp_path, keys=keys, limits=limits) as (server, upstream):
        upstream.script.append([chunk("a"), HANG])
        if limits:
            upstream.answer_probe = lambda _: [HANG]
        call = server.begin_stream(max_tokens=1000)
        call.event()
        if not limits:
            upstream.pages["/health"] = 500
        wait_for_states(server, "down")
        server.skip(31)
        assert "no token" in call.events()[-1]["error"]["message"]
        upstream.pages["/health"], upstream.answer_probe = "", honest
        wait_for_states(server, "up")
