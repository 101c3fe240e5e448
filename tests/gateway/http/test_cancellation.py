import http.client
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvgate.gateway.http import connection
from support.gate import until
from support.server import CHAT, reply_to, serving, text_of


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hello", "long " * 100], ids=["decoding", "mid-prefill"])
def test_a_hang_up_frees_every_block_within_one_step(server, request, stream, prompt):
    label = request.node.name
    server.gate.shut()
    server.gate.allow()
    call = server.begin(prompt, stream=stream, max_tokens=500, request_id=label, cache_salt=label)
    until(lambda: server.backend()["kv"]["held_blocks"])
    call.hang_up()
    assert server.record(label)["finish_reason"] == "cancelled"
    server.gate.allow()
    server.wait_for_free_blocks()
    server.gate.open()
    assert text_of([server.complete(prompt, cache_salt=label).json()]) == reply_to(prompt, 4)


def test_a_hang_up_leaves_other_streams_untouched(server):
    staying = server.occupy(prompt="staying", max_tokens=40)
    alone = server.backend()["kv"]["pressure_percent"]
    leaving = server.begin_stream("leaving", max_tokens=500, request_id="leaving")
    until(lambda: server.backend()["kv"]["pressure_percent"] > alone)
    server.gate.allow(5)
    leaving.event()
    server.gate.wait_for_a_step()  # which has a token for the one that leaves
    leaving.hang_up()
    server.record("leaving")
    server.gate.open()
    assert text_of([staying.first, *staying.events()]) == reply_to("staying", 40)


def test_a_waiter_that_hangs_up_never_runs(tmp_path):
    with serving(tmp_path, sizes={"step_sequences": 1}) as server:
        running = server.occupy(max_tokens=5)
        waiter = server.begin(request_id="waiter")
        server.wait_for_queued(1)
        waiter.hang_up()
        server.wait_for_queued(0)
        server.gate.open()
        running.events()
        record = server.record("waiter")
        assert (record["finish_reason"], record["status"], record["backend"]) == ("cancelled", None, None)


def test_a_preempted_request_that_hangs_up_never_resumes(tmp_path):
    classes = {"chat": CHAT, "bulk": CHAT | {"queue_policy": "route", "route_to": ["batch"]}}
    with serving(tmp_path, traffic_classes=classes, sizes={"step_sequences": 1}) as server:
        server.occupy(max_tokens=2)
        bulk = server.begin_stream("bulk", task_type="bulk", max_tokens=500, request_id="bulk")
        until(lambda: server.backend()["batch_lane"])
        server.gate.allow(2)
        bulk.event()
        server.gate.wait_for_a_step()
        chat = server.begin_stream(max_tokens=40)
        until(lambda: server.backend()["kv"]["pressure_percent"])
        server.gate.allow(2)
        first = chat.event()
        assert server.metric("kvgate_preemptions_total") == server.backend()["queues"]["prefill"] == 1

        bulk.hang_up()
        record = server.record("bulk")
        assert (record["finish_reason"], record["generated_tokens"]) == ("cancelled", 2)
        server.gate.allow(2)
        until(lambda: not server.backend()["queues"]["prefill"])
        server.gate.open()
        assert text_of([first, *chat.events()]) == reply_to("Hello", 40)


def test_a_hang_up_in_mid_body_leaves_one_record(server):
    call = server.connect()
    call.send_head({"Content-Length": "100", "X-Request-Id": "half"}, b'{"prompt":')
    server.wait_for_requests(1)
    call.hang_up()
    assert server.record("half")["finish_reason"] == "cancelled"


def test_a_crowd_on_a_small_pool_leaks_nothing_and_leaves_one_record_each(tmp_path):
    def call_and_maybe_leave(seed):
        chance = random.Random(seed)
        prompt, stream = "".join(chance.choices("abc", k=chance.randint(1, 120))), chance.random() < 0.5
        call = server.begin(prompt, {"X-Request-Id": f"crowd-{seed}"}, max_tokens=40, stream=stream)
        if chance.random() < 0.7:
            assert text_of(call.events() if stream else [call.json()]) == reply_to(prompt, 40), seed
        elif stream and chance.random() < 0.5:
            call.event()
        call.hang_up()

    with serving(tmp_path, sizes={"total_blocks": 32}) as server:
        with ThreadPoolExecutor(20) as pool:
            list(pool.map(call_and_maybe_leave, range(100)))
        assert {server.record(f"crowd-{seed}")["finish_reason"] for seed in range(100)} == {"length", "cancelled"}
        assert server.backend()["restarts"] == 0


def deaf_stream(server, label="deaf"):
    """A caller that asks for a long stream and reads none of it."""
    call = server.connect()
    call.connection.sock = socket.socket()
    call.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    # With loopback's large segments so small a window is never announced, and reading it later takes a minute.
    call.connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
    call.connection.sock.connect(("127.0.0.1", server.port))
    server.gate.shut()
    body = {"prompt": "Hi", "temperature": 0, "stream": True, "request_id": label}
    call.connection.request("POST", "/v1/completions", json.dumps(body))
    server.gate.allow(999)  # one short of the end, so only the gateway can end it
    return call


@pytest.mark.parametrize(
    ("limits", "complaint"),
    [({"unsent_bytes": 20_000}, "fell too far behind"), ({"stall_timeout_s": 0.05}, "stopped reading")],
)
def test_a_caller_that_stops_reading_is_dropped(tmp_path, caplog, limits, complaint):
    with serving(tmp_path, limits=limits) as server:
        call = deaf_stream(server)
        assert server.record("deaf")["finish_reason"] == "cancelled"
        assert complaint in caplog.text
        with pytest.raises(http.client.IncompleteRead):
            call.response.read()


def test_a_caller_that_falls_behind_and_catches_up_gets_every_token_in_order(server, monkeypatch):
    pauses, pause = [], connection.Connection.pause_writing
    monkeypatch.setattr(connection.Connection, "pause_writing", lambda self: pauses.append(pause(self)))
    call = deaf_stream(server, "behind")
    until(lambda: pauses, "its socket to fill")
    events = [call.event() for _ in range(100)]
    server.gate.allow()
    assert text_of(events + call.events()) == reply_to("Hi", 1000)


def test_a_connection_that_is_never_read_is_reset(server, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_TIMEOUT_S", 0.01)
    call = deaf_stream(server)
    assert server.record("deaf")["finish_reason"] == "cancelled"
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        call.response.read()
