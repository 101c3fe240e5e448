import json
import os
import signal
import socket
import sys
from contextlib import closing, contextmanager

import psutil
import pytest

from kvgate.cli import main
from kvgate.cli.commands import serve
from support.command import has_exited, running
from support.gate import Gate, until
from support.server import reply_to, text_of, write_contract
from support.tokenizer import write_tokenizer

# It has no `__main__` guard, so an engine process that imported it again would never come up.
FAKE_MODEL = """
import sys
from pathlib import Path
from kvgate.cli import main
from kvgate.gateway.backends import fleet
from support.gate import Gate

fleet.ModelLoader = lambda *spec: Gate(Path.cwd())
status = main(["serve", "--port", "0", "--model", "model", *sys.argv[1:]])
assert "torch" not in sys.modules
sys.exit(status)
"""


@contextmanager
def serving_a_fake(folder, *arguments):
    write_tokenizer(folder / "model")
    (folder / "main.py").write_text(FAKE_MODEL)
    with running(folder, sys.executable, "main.py", *arguments) as command:
        yield command


def refusal(folder, *arguments):
    with running(folder, sys.executable, "-m", "kvgate.cli", "serve", "--port", "0", *arguments) as command:
        status = command.exit_status()
        assert "Traceback" not in command.stderr
        return status, command.stderr


def test_more_replicas_than_cores_are_refused_before_any_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("_KVGATE_CORES", "1")
    contract = write_contract(tmp_path / "c.yaml", backends={"main": {"engine": {"device": "cpu", "replicas": 2}}})
    status, said = refusal(tmp_path, str(contract))
    assert status == 1
    assert "backends.main.engine.replicas is 2" in said
    assert "may use 1. Write 1." in said
    assert "loading" not in said


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_every_process_drains_and_exits_cleanly(tmp_path, stop):
    gate = Gate(tmp_path)
    with serving_a_fake(tmp_path) as command, closing(command.caller()) as caller:
        engine = psutil.Process(caller.backend()["pid"])
        gate.shut()
        gate.allow()
        call = caller.begin_stream(max_tokens=9)
        first = call.event()
        engine.send_signal(stop)
        os.killpg(command.process.pid, stop)
        caller.wait_until("draining")
        gate.open()
        assert text_of([first, *call.events()]) == reply_to("Hello", 9)
        assert command.exit_status() == 0, command.stderr
        assert has_exited(engine)
        assert [json.loads(line)["finish_reason"] for line in command.stdout.splitlines()] == ["length"]
        assert "ERROR" not in command.stderr


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_an_engine_in_mid_load_exits_with_its_parent(tmp_path, stop):
    gate = Gate(tmp_path)
    gate.set("slow_load")
    with serving_a_fake(tmp_path) as command:
        gate.wait_for("loading")
        [engine] = psutil.Process(command.process.pid).children()
        command.process.send_signal(stop)
        assert command.exit_status() == (0 if stop is signal.SIGINT else -stop)
        until(lambda: has_exited(engine), "the engine to exit")
        assert "Traceback" not in command.stderr


def test_sighup_reloads_though_no_file_has_changed_and_the_log_goes_to_its_file(tmp_path):
    write_contract(tmp_path / "contract.yaml", tenants={"acme": {"api_keys": [{"file": "key"}]}})
    (tmp_path / "key").write_text("secret")
    arguments = "contract.yaml", "--request-log", "log.jsonl"
    with serving_a_fake(tmp_path, *arguments) as command, closing(command.caller()) as caller:
        caller.headers = {"Authorization": "Bearer secret"}
        assert caller.complete().status_code == 401
        command.process.send_signal(signal.SIGHUP)
        until(lambda: "reloaded the contract" in command.stderr)
        caller.check_idle()
        until(lambda: len((tmp_path / "log.jsonl").read_text().splitlines()) == 2)
        assert not command.stdout


def test_a_model_that_cannot_load_ends_it_with_the_cause(tmp_path):
    Gate(tmp_path).set("broken")
    with serving_a_fake(tmp_path) as command:
        assert command.exit_status() == 1
        assert "backend default did not start: The weights are damaged." in command.stderr
        assert "Traceback" not in command.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["--model", "./nowhere"], 1, "'./nowhere' is not a folder"),
        (["absent.yaml"], 2, "cannot read absent.yaml: No such file"),
        (["typo.yaml"], 1, "typo.yaml:1:1: error[unknown-key]"),
        (["keyed.yaml"], 1, "KVGATE_TEST_UNSET is not set"),
        (["--host", "0.0.0.0"], 1, "write `identity: header`"),
        (["--request-log", "no/such/folder"], 1, "Cannot append to the request log"),
        (["--port", "65536"], 2, "is not a port"),
    ],
)
def test_what_cannot_be_served_is_explained(tmp_path, arguments, status, complaint):
    (tmp_path / "typo.yaml").write_text("servise: x")
    write_contract(tmp_path / "keyed.yaml", tenants={"acme": {"api_keys": [{"env": "KVGATE_TEST_UNSET"}]}})
    found, stderr = refusal(tmp_path, *arguments)
    assert (found, complaint in stderr) == (status, True), stderr


def test_a_port_in_use_is_found_before_anything_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, stderr = refusal(tmp_path, "--port", str(taken.getsockname()[1]))
    assert (status, "the port is in use" in stderr, "loading" in stderr) == (1, True, False)


def test_without_the_serve_extra_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(serve, "find_spec", lambda name: name != "torch")
    assert main(["serve"]) == 2
    assert "(no torch). Install kvgate again with it" in capsys.readouterr().err
