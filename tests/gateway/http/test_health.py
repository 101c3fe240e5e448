import asyncio
import re
import select
import socket
from contextlib import ExitStack

import openai
import psutil
import pytest

from support.gate import PATIENCE_S, until
from support.server import reply_to, serving, text_of, user


def probes(server):
    return server.http.get("/health").status_code, server.http.get("/ready").status_code


def test_the_port_answers_while_the_model_loads(tmp_path):
    with serving(tmp_path, ready=False, prepare=lambda gate: gate.set("slow_load")) as server:
        server.gate.wait_for("loading")
        assert probes(server) == (200, 503)
        early = server.complete()
        assert (early.status_code, early.headers["x-kvgate-reason"]) == (503, "backend_unavailable")
        assert "retry-after" in early.headers
        assert (server.backend()["state"], server.backend()["kv"]["total_blocks"]) == ("loading", 0)
        assert server.metric("kvgate_backend_up") == 0
        server.gate.clear("slow_load")


def test_backends_load_one_after_another(tmp_path):
    backends = {"first": {"engine": {"model": "replaced"}}, "second": {"engine": {"model": str(tmp_path / "model")}}}
    with serving(tmp_path, ready=False, backends=backends, prepare=lambda gate: gate.set("slow_load")) as server:
        server.gate.wait_for("loading")
        assert server.backend("second")["pid"] is None
        server.gate.clear("slow_load")


def test_a_busy_engine_is_ready(server):
    server.occupy()
    assert probes(server) == (200, 200)


def test_a_probe_behind_many_connections_does_not_wait_a_turn_of_the_loop_for_each(server):
    async def turns_until_answered(probe):
        probe.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        turns = 0
        while not select.select([probe], [], [], 0)[0]:
            turns += 1
            await asyncio.sleep(0)
        return turns

    async def crowd():
        with ExitStack() as stack:
            callers = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(64)]
            return await turns_until_answered(callers[-1])

    assert asyncio.run_coroutine_threadsafe(crowd(), server._loop).result(PATIENCE_S) < 32


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("crash", "exited with status 70"), ("raise", "RuntimeError"), ("kill", "SIGKILL")],
)
def test_a_crash_fails_running_requests_keeps_waiting_ones_and_restarts(tmp_path, fault, cause):
    with serving(tmp_path, sizes={"step_sequences": 1}) as server:
        running = server.occupy(max_tokens=9, request_id="running")
        waiting = server.begin(max_tokens=3)
        server.wait_for_queued(1)
        server.gate.set("slow_load")
        if fault == "kill":
            psutil.Process(server.backend()["pid"]).kill()
        else:
            server.gate.set(fault)
        server.gate.open()

        [last] = running.events()
        assert last["error"]["reason"] == "backend_unavailable"
        assert cause not in last["error"]["message"]
        assert server.record("running")["finish_reason"] == "error"
        assert probes(server) == (200, 503)
        assert server.complete().status_code == 503

        server.gate.clear("slow_load")
        assert text_of([waiting.json()]) == reply_to("Hello", 3)
        assert cause in server.backend()["last_failure"]
        assert server.metric("kvgate_engine_restarts_total") == server.backend()["restarts"] == 1


def test_an_engines_exception_is_logged_with_its_place_and_without_its_message(tmp_path, capfd, caplog):
    with serving(tmp_path) as server:
        server.gate.set("raise")
        answer = server.complete()
        until(lambda: server.backend()["restarts"])
        server.wait_until("ready")
        log = capfd.readouterr().err + caplog.text
        assert "Error: the device" not in f"{log} {server.status()} {server.records()} {answer.text}"
        assert re.search(r'Traceback.*gate\.py", line \d+, in run.*RuntimeError', log, re.DOTALL)


def test_an_engine_killed_while_idle_is_restarted(tmp_path):
    with serving(tmp_path) as server:
        psutil.Process(server.backend()["pid"]).kill()
        assert "SIGKILL" in until(lambda: server.backend()["last_failure"])


def test_an_engine_with_work_and_no_progress_is_restarted(tmp_path):
    with serving(tmp_path) as server:
        stuck_pid = server.backend()["pid"]
        server.skip(3600)  # an idle engine owes no step
        call = server.occupy()
        assert server.backend()["restarts"] == 0
        server.skip(3600)
        assert call.events()[-1]["error"]["reason"] == "backend_unavailable"
        assert "took no step" in server.backend()["last_failure"]
        until(lambda: not psutil.pid_exists(stuck_pid))


def test_an_engine_is_not_restarted_for_being_idle_or_busy(tmp_path):
    def stays_up_through(seconds):
        server.skip(seconds)
        server.run(asyncio.sleep(0.3)).result()  # on its own loop, so that the watch has had a turn
        return (probes(server), server.backend()["last_failure"]) == ((200, 200), None)

    with serving(tmp_path, limits={"step_timeout_s": 1000}) as server:
        server.complete()
        assert stays_up_through(3600)
        call = server.occupy()
        for _ in range(2):
            assert stays_up_through(600)
            server.gate.allow()
            call.event()


def test_a_leak_is_logged_counted_and_cured_by_a_restart(tmp_path, caplog):
    with serving(tmp_path) as server:
        server.gate.set("leak")
        server.complete(max_tokens=1)
        until(lambda: server.metric("kvgate_kv_leaks_total") == 1)
        assert "the KV audit failed" in caplog.text


def test_the_audit_runs_only_while_the_contract_requires_it(tmp_path):
    with serving(tmp_path, guards=None) as server:
        server.gate.set("leak")
        for _ in range(2):
            assert server.complete(max_tokens=1).status_code == 200
        assert (server.backend()["kv"]["held_blocks"], server.backend()["restarts"]) == (1, 0)
        server.reload(guards={"cancel_releases_kv_blocks": "required"})
        until(lambda: server.backend()["restarts"])


def test_health_fails_once_the_restarts_are_used_up(tmp_path):
    with serving(tmp_path, limits={"restart_tries": 2}) as server:
        server.gate.set("broken")
        server.gate.set("crash")
        assert server.complete().status_code == 503
        server.wait_until("failed")
        assert probes(server) == (503, 503)
        assert (server.backend()["restarts"], server.backend()["last_failure"]) == (2, "The weights are damaged.")
        assert server.complete().status_code == 503
        server.signal_stop()


def test_an_engine_that_stayed_up_has_its_tries_back(tmp_path):
    with serving(tmp_path, limits={"restart_tries": 1}) as server:
        for _ in range(2):
            server.skip(3600)
            server.gate.set("crash")
            assert server.complete().status_code == 503
            server.wait_until("ready")


def test_a_restart_that_never_loads_is_given_up(tmp_path):
    with serving(tmp_path, limits={"restart_tries": 1, "restart_timeout_s": 0.05}) as server:
        server.gate.set("slow_load")
        server.gate.set("crash")
        server.complete()
        server.wait_until("failed")
        assert "did not load within" in server.backend()["last_failure"]
        server.signal_stop()


def test_a_drain_refuses_new_work_and_lets_running_and_waiting_work_finish(tmp_path):
    with serving(tmp_path, sizes={"step_sequences": 1}, limits={"drain_s": 3600}) as server:
        engine_pid = server.backend()["pid"]
        running = server.occupy(max_tokens=9)
        waiting = server.begin(max_tokens=3)
        server.wait_for_queued(1)
        server.signal_stop()
        server.wait_until("draining")
        assert probes(server) == (200, 503)
        refused = server.complete()
        assert (refused.status_code, refused.headers["x-kvgate-reason"]) == (503, "shutting_down")
        assert refused.headers["connection"] == "close"
        server.gate.open()
        assert text_of([running.first, *running.events()]) == reply_to("Hello", 9)
        assert text_of([waiting.json()]) == reply_to("Hello", 3)
    assert not psutil.pid_exists(engine_pid)


@pytest.mark.parametrize(("drain_s", "signals"), [(0.01, 1), (3600, 2)], ids=["deadline", "second signal"])
def test_what_outlasts_a_drain_ends_with_an_error_event(tmp_path, drain_s, signals):
    with serving(tmp_path, limits={"drain_s": drain_s}) as server:
        server.gate.shut()
        server.gate.allow()
        stream = server.openai.chat.completions.create(model="", messages=user("Hello"), stream=True)
        next(stream)
        for _ in range(signals):
            server.signal_stop()
        with pytest.raises(openai.APIError) as raised:
            next(stream)
        assert raised.value.body["reason"] == "shutting_down"
    assert server.records()[-1]["rejection_reason"] == "shutting_down"
