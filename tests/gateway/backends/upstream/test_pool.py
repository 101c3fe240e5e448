"""Replicas that come and go, the choice among them, and what their metrics change."""

import json
import socket
import threading
from contextlib import closing

import pytest

from support.gate import until
from support.server import CHAT, serving
from support.upstream import (
    DONE,
    HANG,
    Upstream,
    backend,
    chunk,
    error,
    fronting,
    honest,
    upstreams,
    vllm_metrics,
    wait_for_states,
)


def replica(server, index=0):
    return server.backend()["replicas"][index]


def test_a_gateway_is_ready_while_its_upstream_is_down_and_routes_around_it_until_it_comes(tmp_path):
    routing = CHAT | {"backend": "main", "queue_policy": "delay_or_route", "route_to": ["spare"]}
    with upstreams(2) as (main, spare):
        main.stop()
        backends = {"main": backend(main), "spare": backend(spare, tokenizer=str(tmp_path / "model"))}
        with serving(tmp_path, backends=backends, traffic_classes={"chat": routing, "fixed": CHAT}) as server:
            assert server.backend()["last_failure"] == "it cannot be reached: Connection refused"
            assert server.complete().headers["x-kvgate-backend"] == "spare"
            refused = server.complete(task_type="fixed")
            assert (refused.status_code, str(main.port) in refused.text) == (503, False)
            main.start()
            wait_for_states(server, "up")
            assert server.complete().headers["x-kvgate-backend"] == "main"


def test_a_reload_adds_a_replica_and_lets_a_removed_one_finish(tmp_path):
    with upstreams(2) as (old, new), serving(tmp_path, backends={"main": backend(old)}) as server:
        go_on = threading.Event()
        old.script.append([chunk("a"), go_on, chunk("b", "stop"), DONE])
        call = server.begin()
        old.wait_for_open(1)
        assert server.reload(backends={"main": backend(new)})["outcome"] == "applied"
        wait_for_states(server, "leaving", "up")
        assert (server.complete().status_code, len(new.requests)) == (200, 1)
        go_on.set()
        assert call.json()["choices"][0]["text"] == "ab"
        wait_for_states(server, "up")

        reload = server.reload(backends={"main": backend(new, kind="sglang")})
        assert "backends.main.upstream needs a restart" in reload["message"]


def test_the_addresses_of_a_dns_name_are_replicas_and_outlast_a_failed_lookup(tmp_path):
    addresses = ["127.0.0.1"]

    async def resolve(host):
        assert host == "pods.test"
        if not addresses:
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")
        return list(addresses)

    with upstreams(1) as [first], closing(Upstream("127.0.0.2", first.port)) as second:
        pods = backend(urls=[f"dns+http://pods.test:{first.port}/v1"])
        with serving(tmp_path, backends={"main": pods}, resolve=resolve) as server:
            addresses.append("127.0.0.2")
            wait_for_states(server, "up", "up")
            addresses.pop(0)
            wait_for_states(server, "up")
            addresses.clear()
            until(lambda: server.backend()["last_failure"] == "cannot look up pods.test", "the lookup to fail")
            assert server.complete().status_code == 200
            assert [request["headers"]["host"] for request in second.requests] == [f"pods.test:{first.port}"]


def test_a_burst_is_spread_though_no_reading_shows_it(tmp_path):
    with fronting(tmp_path, 3, keys={"max_concurrent_requests": 4}) as (server, *mocks):
        for mock in mocks:
            mock.otherwise = lambda _: [chunk("a"), HANG]
        for _ in range(14):
            server.begin_stream()
        for mock in mocks:
            mock.wait_for_open(4)
        server.wait_for_queued(2)


def test_a_session_stays_on_one_replica_and_sessions_use_them_all(tmp_path):
    with fronting(tmp_path, 3, keys={"kind": "openai"}) as (server, *mocks):
        for mock in mocks:
            mock.otherwise = lambda _: [chunk("a", "stop"), DONE]
        for session in range(30):
            server.complete(f"{session}", headers={"X-Session-Id": f"s{session}"})
            server.complete(f"{session}", prompt_cache_key=f"s{session}")
        prompts = [[request["prompt"] for request in mock.requests] for mock in mocks]
        assert all(prompts)
        assert all(each[::2] == each[1::2] for each in prompts)


def test_others_load_counts_while_it_is_fresh_and_a_stale_replica_is_taken_to_be_like_the_rest(tmp_path):
    with fronting(tmp_path, 2) as (server, crowded, free):
        crowded.pages["/metrics"] = vllm_metrics(running=256, kv_share=0.9)
        until(lambda: replica(server)["kv"]["pressure_percent"] == 90, "the reading")
        for _ in range(3):
            server.complete()
        assert (len(crowded.requests), len(free.requests)) == (0, 3)

        free.pages["/metrics"] = vllm_metrics(running=2, kv_share=0.3)
        crowded.pages["/metrics"] = vllm_metrics(running="NaN")
        until(lambda: replica(server)["reading"]["last_failure"], "the reading to fail")
        server.skip(10)
        until(lambda: replica(server)["kv"]["pressure_percent"] == 30, "the reading to be stale")
        stale = replica(server)
        assert (stale["state"], stale["reading"]["is_known"], stale["reading"]["age_s"] > 10) == ("up", False, True)
        free.pages["/metrics"] = 404
        until(lambda: replica(server, 1)["reading"]["last_failure"], "the reading to fail")
        server.skip(10)


def test_the_gateways_own_requests_are_not_counted_twice(tmp_path):
    with fronting(tmp_path) as (server, upstream):
        upstream.script.append([chunk("a"), HANG])
        server.begin_stream("x" * 799).event()
        upstream.pages["/metrics"] = vllm_metrics(running=3, kv_share=0.25)
        outside = until(lambda: replica(server)["outside"]["decodes"] and replica(server)["outside"], "the reading")
        assert (outside["decodes"], outside["blocks"], replica(server)["kv"]["pressure_percent"]) == (2, 200, 25)
        upstream.pages["/metrics"] = vllm_metrics()


SGLANG = {
    "/get_server_info": json.dumps({"max_total_num_tokens": 8000, "max_running_requests": None}),
    "/metrics": 'sglang:num_running_reqs{dp_rank="0"} 1.0\nsglang:num_running_reqs{dp_rank="1"} 2.0\n'
    'sglang:num_queue_reqs{dp_rank="0"} 1.0\n'
    'sglang:token_usage{dp_rank="0"} 0.5\nsglang:token_usage{dp_rank="1"} 0.1\n',
}


def test_sglangs_size_and_load_are_read_across_its_ranks(tmp_path):
    with upstreams(1) as [upstream]:
        upstream.pages |= SGLANG
        with serving(tmp_path, backends={"main": backend(upstream, kind="sglang")}) as server:
            found = replica(server)
            assert (found["kv"]["total_blocks"], found["outside"]["decodes"], found["outside"]["blocks"]) == (
                500,
                4,
                150,
            )
            assert server.backend()["context_tokens"] == 4096
            upstream.pages["/metrics"] = "sglang:num_running_reqs 0\n"


@pytest.mark.parametrize(("status", "state"), [(400, "up"), (404, "down")])
def test_a_server_that_refuses_the_probe_is_used_and_one_that_lacks_the_model_is_not(tmp_path, status, state):
    with upstreams(1) as [upstream]:
        upstream.answer_probe = lambda _: error(status, "no such model")
        with serving(tmp_path, backends={"main": backend(upstream)}) as server:
            assert server.backend()["state"] == state
            failure = "it answered 404 (if its model embeds or ranks, set `task`): no such model"
            assert server.backend()["last_failure"] == (None if state == "up" else failure)
            upstream.answer_probe = honest
            wait_for_states(server, "up")


def test_a_hosted_api_that_will_not_list_its_models_is_used_and_a_failed_handshake_is_named(tmp_path):
    with upstreams(1) as [upstream]:
        upstream.pages["/v1/models"] = 401
        hosted = backend(kind="openai", urls=[upstream.url, upstream.url.replace("http:", "https:")])
        with serving(tmp_path, backends={"main": hosted}) as server:
            wait_for_states(server, "up", "down")
            assert "TLS failed: [SSL" in replica(server, 1)["last_failure"]


def test_a_server_that_refuses_priorities_gets_none(tmp_path):
    with upstreams(1) as [upstream]:
        upstream.answer_probe = lambda body: (
            error(400, "Priority is not enabled") if "priority" in body else honest(body)
        )
        with serving(tmp_path, backends={"main": backend(upstream)}) as server:
            server.complete()
            assert "priority" not in upstream.requests[0]
