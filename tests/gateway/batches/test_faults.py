"""Whatever stops a job, each of its lines has exactly one result in the end."""

import shutil
import signal
import sqlite3
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import openai
import psutil
import pytest

from kvgate.gateway.batches.worker import MAX_LINE_FAILURES
from support.batches import QUICK, as_tenant, ended, held_by, line, lines, results, start, texts, upload, wait_for
from support.command import running
from support.gate import Gate, until
from support.programs import redis_server
from support.server import reply_to, serving, write_contract
from support.tokenizer import write_tokenizer
from support.upstream import DIE, DONE, HANG, chunk, error, fronting, honest, wait_for_states

COUNT = 200
EXPECTED = [(f"id-{index}", reply_to(f"Prompt {index}", 4)) for index in range(COUNT)]
DAY = 100_000
METERED = {"*": {"quotas": {"tokens_per_day": DAY}}, "acme": {"quotas": {"tokens_per_day": DAY}}}
SAMPLE = Path(__file__).with_name("version-1")

# With a file `die`, it is killed when a result file is in its place and the database does not know yet.
# With `die-saving`, it is killed when lines have run and their answers are not yet saved.
MAIN = """
import os, signal, sys
from pathlib import Path
from kvgate.cli import main
from kvgate.gateway.backends import fleet
from kvgate.gateway.batches.storage import files, jobs
from support.gate import Gate

fleet.ModelLoader = lambda *spec, **more: Gate(Path.cwd())
if Path("die").exists():
    files.sync = lambda path: os.kill(os.getpid(), signal.SIGKILL)
if Path("die-saving").exists():
    jobs.save_responses = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
sys.exit(main(["serve", "contract.yaml", "--port", "0", "--model", "model", "--request-log", os.devnull]))
"""


@contextmanager
def process(folder, **sections):
    if not (folder / "main.py").exists():
        write_tokenizer(folder / "model")
        write_contract(folder / "contract.yaml", **sections)
        (folder / "main.py").write_text(MAIN)
    with running(folder, sys.executable, "main.py") as command:
        yield command


def run_part(gate, client):
    """Leaves the gate shut on a job that has some of its results."""
    gate.shut()
    batch = start(client, lines(COUNT))
    gate.allow(10)
    batch = wait_for(client, batch, lambda now: now.request_counts.completed)
    assert batch.request_counts.completed < COUNT
    return batch


def check_whole(client, batch):
    batch = ended(client, batch)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    assert batch.request_counts.to_dict() == {"total": COUNT, "completed": COUNT, "failed": 0}
    assert batch.usage.output_tokens == 4 * COUNT
    assert texts(client, batch) == EXPECTED
    return batch


def charged(server):
    return DAY - server.status()["tenants"]["acme"]["quotas"]["tokens_per_day"]["remaining"]


def test_lines_that_run_again_after_a_kill_are_charged_once(tmp_path):
    gate = Gate(tmp_path)
    gate.set("die-saving")
    with redis_server(tmp_path) as redis:  # which hears of a charge at once
        with (
            process(tmp_path, tenants=METERED, state={"redis": {"url": redis.url}}) as command,
            closing(command.caller()) as caller,
        ):
            gate.shut()
            batch = start(as_tenant(caller, "acme"), lines(COUNT))
            gate.open()
            assert command.exit_status() == -signal.SIGKILL
        gate.clear("die-saving")
        with process(tmp_path) as command, closing(command.caller()) as caller:
            batch = check_whole(as_tenant(caller, "acme"), batch)
            assert int(redis.client.hget("kvgate:v1:{test}:tenant:acme", "today")) == batch.usage.total_tokens
            caller.check_idle()


@pytest.mark.parametrize("fault", ["the gateway stops", "the engine crashes"])
def test_a_line_that_is_cut_short_and_runs_again_is_charged_once(tmp_path, fault):
    settings = {"limits": QUICK | {"drain_s": 0}, "tenants": METERED}
    with ExitStack() as stack:
        server = stack.enter_context(serving(tmp_path, **settings))
        batch = begin_long_line(server)
        if fault == "the gateway stops":
            server.signal_stop()
            until(server.records)
            stack.close()
            server.gate.open()
            server = stack.enter_context(serving(tmp_path, **settings))
        else:
            server.gate.set("crash")
            server.gate.open()
        assert ended(as_tenant(server, "acme"), batch).usage.total_tokens == len("Hello") + 50 == charged(server)


def test_a_line_in_flight_when_its_job_is_cancelled_is_charged_the_work_done(tmp_path):
    with serving(tmp_path, limits=QUICK, tenants=METERED) as server:
        client = as_tenant(server, "acme")
        ended(client, client.batches.cancel(begin_long_line(server).id))
        assert charged(server) == len("Hello") + 1
        server.gate.open()


def begin_long_line(server):
    """Leaves the gate shut after its first token."""
    server.gate.shut()
    batch = start(as_tenant(server, "acme"), line("long", max_tokens=50))
    server.gate.allow()
    until(lambda: server.backend()["queues"]["decode"])
    return batch


def test_a_job_survives_kill_9_in_mid_run_and_again_while_finalizing(tmp_path):
    gate, stored = Gate(tmp_path), tmp_path / "state" / "batches" / "test"
    with process(tmp_path) as command, closing(command.caller()) as caller:
        batch = run_part(gate, caller.openai)
        command.process.kill()
    gate.open()
    gate.set("die")
    with process(tmp_path) as command:
        assert command.exit_status() == -signal.SIGKILL
    assert len(list(stored.glob("files/*"))) == 2
    gate.clear("die")
    with process(tmp_path) as command, closing(command.caller()) as caller:
        batch = check_whole(caller.openai, batch)
        assert {path.name for path in stored.glob("files/*")} == {batch.input_file_id, batch.output_file_id}
        assert not list(stored.glob("gateways/*/*"))
        caller.check_idle()


@pytest.mark.skipif(not psutil.LINUX, reason="sets another process's limit on the size of a file")
def test_a_disk_that_takes_no_more_is_reported_and_loses_nothing(tmp_path):
    gate = Gate(tmp_path)
    with process(tmp_path) as command, closing(command.caller()) as caller:
        client, gateway = caller.openai, psutil.Process(command.process.pid)
        batch = run_part(gate, client)
        usual = gateway.rlimit(psutil.RLIMIT_FSIZE)
        gateway.rlimit(psutil.RLIMIT_FSIZE, (20_000, usual[1]))
        gate.open()
        with pytest.raises(openai.InternalServerError, match="disk is full") as refused:
            upload(client, b"x" * 30_000)
        assert refused.value.status_code == 507
        until(lambda: held_by(caller) in (["disk_full"], ["storage_unavailable"]))
        assert client.batches.retrieve(batch.id).status == "in_progress"
        assert caller.complete().status_code == 200
        assert "cannot keep batch files and jobs in" in command.stderr

        gateway.rlimit(psutil.RLIMIT_FSIZE, usual)
        check_whole(client, batch)
        assert len(client.files.list().data) == 2
        caller.check_idle()


@pytest.mark.skipif(not psutil.LINUX, reason="sets another process's limit on the size of a file")
def test_files_are_deleted_for_good_on_a_disk_that_takes_no_more(tmp_path):
    gate, stored = Gate(tmp_path), tmp_path / "state" / "batches" / "test" / "files"
    with process(tmp_path) as command, closing(command.caller()) as caller:
        client, gateway = caller.openai, psutil.Process(command.process.pid)
        kept, unwanted = upload(client, b"kept"), upload(client, b"x" * 30_000)
        batch = run_part(gate, client)
        gateway.rlimit(psutil.RLIMIT_FSIZE, (0, gateway.rlimit(psutil.RLIMIT_FSIZE)[1]))
        for file_id in (unwanted.id, batch.input_file_id):
            assert caller.http.delete(f"/v1/files/{file_id}").status_code == 200
            assert caller.http.get(f"/v1/files/{file_id}/content").status_code == 404
        assert client.files.list(limit=1).data == [kept]
        assert not (stored / unwanted.id).exists()
        command.process.kill()
    gate.open()
    with process(tmp_path) as command, closing(command.caller()) as caller:
        batch = check_whole(caller.openai, batch)
        files = caller.openai.files.list().data
        assert [file.id for file in files] == [batch.output_file_id, kept.id]
        until(lambda: {path.name for path in stored.iterdir()} == {batch.output_file_id, kept.id})
        until(lambda: caller.status()["batches"]["stored_bytes"] == sum(file.bytes for file in files))
        caller.check_idle()


@pytest.mark.skipif(not psutil.LINUX, reason="sets another process's limit on the size of a file")
def test_a_job_is_cancelled_for_good_on_a_disk_that_takes_no_more(tmp_path):
    gate, stored = Gate(tmp_path), tmp_path / "state" / "batches" / "test" / "files"
    with process(tmp_path) as command, closing(command.caller()) as caller:
        client, gateway = caller.openai, psutil.Process(command.process.pid)
        batch = run_part(gate, client)
        gateway.rlimit(psutil.RLIMIT_FSIZE, (0, gateway.rlimit(psutil.RLIMIT_FSIZE)[1]))
        cancelling = client.batches.cancel(batch.id)
        assert cancelling.status == "cancelling"
        assert client.batches.list().data == [client.batches.retrieve(batch.id)] == [cancelling]
        gate.open()
        caller.check_idle()
        command.process.kill()
    with process(tmp_path) as command, closing(command.caller()) as caller:
        batch = ended(caller.openai, batch)
        assert (batch.status, batch.cancelling_at) == ("cancelled", cancelling.cancelling_at)
        assert len(texts(caller.openai, batch)) == cancelling.request_counts.completed
        until(lambda: all(path.name.startswith("file-") for path in stored.iterdir()))


def test_contents_that_are_away_for_a_while_are_not_taken_for_deleted(tmp_path):
    stored, away = tmp_path / "state" / "batches" / "test" / "files", tmp_path / "away"
    with serving(tmp_path, limits=QUICK) as server:
        kept = upload(server.openai, b"kept")
    stored.rename(away)  # as while a backup is being restored
    with serving(tmp_path, limits=QUICK) as server:
        ended(server.openai, start(server.openai, lines(1)))  # by now it has swept
        (away / kept.id).rename(stored / kept.id)
        assert server.http.get(f"/v1/files/{kept.id}/content").content == b"kept"


def test_one_gateway_on_a_folder_runs_a_job_and_another_goes_on_when_it_stops(tmp_path):
    settings = {"limits": QUICK, "state": {"dir": str(tmp_path / "state")}}
    with serving(tmp_path / "second", **settings) as second:
        with serving(tmp_path / "first", **settings) as first:
            batch = run_part(first.gate, first.openai)
            ended(second.openai, start(second.openai, line("its own")))
            assert second.openai.batches.retrieve(batch.id).status == "in_progress"
            assert len(until(second.records)) == 1
            first.signal_stop()
            until(lambda: any(record["finish_reason"] != "length" for record in first.records()))
        check_whole(second.openai, batch)
    answered = [record for record in first.records() + second.records() if record["finish_reason"] == "length"]
    assert len(answered) == COUNT + 2  # with its own job's line and the idle check: none was run twice


def test_an_engine_restart_fails_no_line_but_one_that_always_breaks_gets_an_error(tmp_path):
    with serving(tmp_path, limits=QUICK) as server:
        client = server.openai
        batch = run_part(server.gate, client)
        server.gate.set("crash")
        server.gate.open()
        check_whole(client, batch)
        assert server.backend()["restarts"] == 1

        batch = ended(client, start(client, line("a") + b"\n" + line("broken", "[nan]", request_id="broken")))
        [row] = results(client, batch.error_file_id)
        assert (row["custom_id"], row["response"]["status_code"], batch.request_counts.completed) == ("broken", 503, 1)
        until(lambda: sum(record["request_id"] == "broken" for record in server.records()) == MAX_LINE_FAILURES)


def test_a_line_that_is_in_every_engine_crash_is_given_up(tmp_path):
    with serving(tmp_path, limits=QUICK | {"restart_stable_s": 0}) as server:

        def line_is_running():
            backend = server.backend()
            if backend["state"] == "up" and backend["queues"]["decode"]:
                return backend["pid"]
            if (server.gate.folder / "waiting").exists():
                server.gate.allow(5)  # a restart takes steps too, and the line needs far more than it gets
            return None

        server.gate.shut()
        batch = start(server.openai, line("a", max_tokens=1000))
        for crashes in range(1, MAX_LINE_FAILURES + 1):
            pid = until(line_is_running)
            server.gate.shut()
            psutil.Process(pid).kill()
            until(lambda crashes=crashes: server.backend()["restarts"] == crashes)
        assert ended(server.openai, batch).request_counts.failed == 1


def test_an_upstream_outage_fails_no_line(tmp_path):
    with fronting(tmp_path, limits=QUICK) as (server, upstream):
        client = server.openai
        upstream.script.extend([[chunk("a"), DIE], error(429, retry_after="0"), error(503)])
        upstream.otherwise = lambda body: honest(body) if len(upstream.requests) < 10 else error(500)
        upstream.answer_probe = lambda _: error(500)
        batch = start(client, lines(30))
        until(lambda: server.backend()["replicas"][0]["ejections"])
        upstream.stop()
        until(lambda: server.backend()["state"] == "down")
        upstream.otherwise, upstream.answer_probe = None, honest
        upstream.start()
        server.skip(600)
        wait_for_states(server, "up")
        assert ended(client, batch).request_counts.to_dict() == {"total": 30, "completed": 30, "failed": 0}


def test_a_last_line_whose_reply_an_upstream_always_spoils_is_given_up(tmp_path):
    with fronting(tmp_path, limits=QUICK) as (server, upstream):
        upstream.otherwise = lambda _: [chunk("Not JSON", "stop"), DONE]
        batch = ended(server.openai, start(server.openai, lines(1, response_format={"type": "json_object"})))
        [result] = results(server.openai, batch.error_file_id)
        assert (batch.status, result["response"]["status_code"]) == ("completed", 503)
        assert len(upstream.requests) == MAX_LINE_FAILURES


@pytest.mark.parametrize("kind", ["vllm", "openai"])
def test_a_line_that_is_withdrawn_for_live_requests_runs_again_and_is_charged_once(tmp_path, kind):
    keys = {"kind": kind, "max_concurrent_requests": 1}
    with fronting(tmp_path, keys=keys, limits=QUICK, tenants=METERED) as (server, upstream):
        client, withdrawals = as_tenant(server, "acme"), MAX_LINE_FAILURES + 1
        upstream.otherwise = lambda _: [chunk("lost"), HANG]
        batch = start(client, lines(1))
        for tries in range(1, withdrawals + 1):
            until(lambda tries=tries: len(upstream.requests) == 2 * tries - 1, "the line to run")
            if tries == withdrawals:
                upstream.otherwise = None
            upstream.script.append([answers := threading.Event(), *honest({"max_tokens": 4})])
            live = server.begin()
            until(lambda tries=tries: len(upstream.requests) == 2 * tries and upstream.open == 1, "its withdrawal")
            answers.set()
            assert live.response.status == 200
        batch = ended(client, batch)
        assert texts(client, batch) == [("id-0", "aaaa")]
        until(lambda: charged(server) == batch.usage.total_tokens, "the one charge")


def test_a_job_whose_line_an_upstream_keeps_refusing_says_so(tmp_path):
    with fronting(tmp_path, limits=QUICK) as (server, upstream):
        upstream.otherwise = upstream.answer_probe = lambda _: error(429, retry_after="0")
        batch = start(server.openai, lines(1))
        until(lambda: held_by(server) == ["backend_busy"])
        upstream.otherwise = None
        assert ended(server.openai, batch).request_counts.completed == 1


def restore_sample(folder):
    stored = folder / "state" / "batches" / "test"
    shutil.copytree(SAMPLE / "files", stored / "files")
    with closing(sqlite3.connect(stored / "jobs.sqlite3")) as db:
        db.executescript((SAMPLE / "jobs.sql").read_text())
    return stored


@pytest.mark.parametrize("key", [None, "ci"])
def test_a_version_1_folder_opens_and_its_job_goes_on(tmp_path, key):
    database = restore_sample(tmp_path) / "jobs.sqlite3"
    if key:
        with closing(sqlite3.connect(database)) as db:
            db.executescript((SAMPLE / "key-names.sql").read_text())
    with serving(tmp_path, limits=QUICK, tenants={"acme": {}, "*": {}}) as server:
        client = as_tenant(server, "acme")
        [batch] = client.batches.list().data
        batch = ended(client, batch)
        assert (batch.metadata, batch.errors.data[0].line) == ({"team": "search"}, 3)
        assert texts(client, batch) == [("first", "kept"), ("second", reply_to("Hello", 4))]
        assert client.files.retrieve(batch.input_file_id).filename == "input.jsonl"
    assert server.records()[0]["key"] == key
    with closing(sqlite3.connect(database)) as db:  # so the release that wrote it can be rolled back to
        assert db.execute("PRAGMA user_version").fetchone() == (1,)


def test_a_lost_input_file_fails_its_job_and_keeps_the_results(tmp_path):
    shutil.rmtree(restore_sample(tmp_path) / "files")
    with serving(tmp_path, limits=QUICK) as server:
        client = as_tenant(server, "acme")
        batch = ended(client, client.batches.list().data[0])
        assert (batch.status, batch.errors.data[0].code) == ("failed", "input_file_lost")
        assert texts(client, batch) == [("first", "kept")]


def test_a_folder_of_a_later_version_is_left_alone_and_the_rest_is_served(tmp_path, caplog):
    database = restore_sample(tmp_path) / "jobs.sqlite3"
    with closing(sqlite3.connect(database)) as db:
        db.execute("PRAGMA user_version = 2")
    before = database.read_bytes()
    with serving(tmp_path, limits=QUICK) as server, pytest.raises(openai.InternalServerError, match="cannot use its"):
        server.openai.batches.list()
    assert caplog.text.count("format version 2, and this kvgate reads up to 1") == 1
    assert database.read_bytes() == before
