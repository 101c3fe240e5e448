"""Two engine processes behind one backend."""

import psutil
import pytest

from support.gate import until
from support.programs import redis_server
from support.server import reply_to, serving, text_of
from support.upstream import replica_states, wait_for_states

TWO = {"main": {"engine": {"replicas": 2}}}
PREFIXES = ["a" * 400, "b" * 400]


@pytest.fixture(scope="module")
def shared_pair(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("replicas"), backends=TWO) as server:
        yield server


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    for gate in shared_pair.gates.values():
        gate.open()
    wait_for_states(shared_pair, "up", "up")
    shared_pair.check_idle()


def occupy_both(server, prompts):
    """A stream on each replica, stopped before its first step. By replica."""
    gates = list(server.gates.values())
    for gate in gates:
        gate.shut()
    one = server.begin_stream(prompts[0], max_tokens=9)
    [first] = until(lambda: [index for index, gate in enumerate(gates) if (gate.folder / "waiting").exists()])
    another = server.begin_stream(prompts[1], max_tokens=9)
    gates[1 - first].wait_for_a_step()
    return {first: one, 1 - first: another}


def test_each_replica_is_a_process_and_the_backend_is_their_sum(pair):
    backend = pair.backend()
    replicas = backend["replicas"]
    assert [(each["name"], each["state"]) for each in replicas] == [("0", "up"), ("1", "up")]
    assert len({each["pid"] for each in replicas if psutil.pid_exists(each["pid"])}) == 2
    assert backend["kv"]["total_blocks"] == sum(each["kv"]["total_blocks"] for each in replicas)
    assert [each["kv"]["bytes_per_token"] for each in replicas] == [backend["kv"]["bytes_per_token"]] * 2
    assert pair.http.get("/health").json() == {"state": "ready", "replicas": ["up", "up"]}
    assert pair.metric("kvgate_replica_up") == pair.metric("kvgate_backend_replicas") == 2


def test_a_lone_engine_shows_no_replicas(server):
    assert "replicas" not in server.backend()
    assert "kvgate_replica_" not in server.metrics()
    assert server.http.get("/health").json() == {"state": "ready"}


def test_load_spreads_and_a_prompt_returns_to_the_replica_that_has_its_prefix(pair):
    calls = occupy_both(pair, PREFIXES)
    for gate in pair.gates.values():
        gate.open()
    assert {text_of(call.events()) for call in calls.values()} == {reply_to(prefix, 9) for prefix in PREFIXES}
    for prefix in 2 * PREFIXES:
        assert pair.complete(f"{prefix}, and more").json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 400


def test_a_replica_that_dies_fails_only_its_answering_requests_and_restarts_alone(tmp_path, caplog):
    with serving(tmp_path, backends=TWO) as server:
        calls, (doomed, other) = occupy_both(server, ["Hello", "Howdy"]), server.gates.values()
        for gate in (doomed, other):
            gate.allow()
        firsts = {index: call.event() for index, call in calls.items()}
        unanswered = occupy_more(server)
        pids = [each["pid"] for each in server.backend()["replicas"]]
        doomed.set("slow_load")
        psutil.Process(pids[0]).kill()

        assert calls[0].events()[-1]["error"]["reason"] == "backend_unavailable"
        other.open()
        assert len(text_of([firsts[1], *calls[1].events()])) == 9
        assert [text_of([call.json()]) for call in unanswered] == [reply_to(prefix, 3) for prefix in PREFIXES]
        ready = server.http.get("/ready")
        assert (ready.status_code, ready.json()["replicas"]) == (200, ["restarting", "up"])
        assert server.metric("kvgate_replica_up", 'kvgate_replica="0"') == 0
        assert server.complete().status_code == 200

        doomed.open()
        doomed.clear("slow_load")
        wait_for_states(server, "up", "up")
        backend = server.backend()
        assert [(each["restarts"], each["pid"] in pids) for each in backend["replicas"]] == [(1, False), (0, True)]
        assert backend["last_failure"].startswith("replica 0: the engine process was killed")
        assert "replica 0 of backend main is down" in caplog.text


def occupy_more(server):
    """One more request on each replica, as the gateway counts them."""
    calls = []
    for prefix in PREFIXES:
        calls.append(server.begin(prefix, max_tokens=3))
        server.wait_for_requests(2 + len(calls))
    until(lambda: all(each["kv"]["pressure_percent"] > 5 for each in server.backend()["replicas"]))
    return calls


def test_health_fails_only_when_every_replica_is_given_up(tmp_path):
    with serving(tmp_path, backends=TWO, limits={"restart_tries": 0}) as server:
        first, second = (psutil.Process(each["pid"]) for each in server.backend()["replicas"])
        first.kill()
        wait_for_states(server, "failed", "up")
        assert (server.http.get("/health").status_code, server.complete().status_code) == (200, 200)
        second.kill()
        server.wait_until("failed")
        assert (server.http.get("/health").status_code, server.complete().status_code) == (503, 503)
        server.signal_stop()


def test_a_replica_does_not_come_back_with_other_weights_than_the_rest(tmp_path):
    with serving(tmp_path, backends=TWO, limits={"restart_tries": 1}) as server:
        server.gate.set("retrained")
        psutil.Process(server.backend()["replicas"][0]["pid"]).kill()
        wait_for_states(server, "failed", "up")
        assert "files have changed" in server.backend()["last_failure"]


def test_a_reload_cannot_change_the_number_of_replicas(pair):
    outcome = pair.reload(backends={"main": {"engine": {"replicas": 3}}})
    assert (outcome["outcome"], replica_states(pair)) == ("rejected", ["up", "up"])
    assert "backends.main.engine needs a restart" in outcome["message"]


def test_replicas_are_not_shared_with_other_gateways(tmp_path):
    with (
        redis_server(tmp_path) as redis,
        serving(tmp_path, backends=TWO, state={"redis": {"url": redis.url}}) as server,
    ):
        until(lambda: server.status()["store"]["up"])
        occupy_both(server, PREFIXES)
        assert redis.client.keys("kvgate:*")
        assert not redis.client.keys("*main*")
