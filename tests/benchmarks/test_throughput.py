import sys

import psutil
import pytest
from harness.serving import free_port
from speed.limits import Machine, Model, limit
from speed.servers import launch
from speed.tables import Run, memory_verdict, speed_table
from speed.workloads import WORKLOADS, NotServedError

from kvgate.engine.model.config import ModelConfig
from support.server import until

# It has a worker in a session of its own, and never gives more than 40 tokens.
PEER = """
import json, subprocess, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.answer('{"data": [{"id": "its-model"}]}')

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert asked["model"] == "its-model"
        usage = {"prompt_tokens": len(asked["prompt"]), "completion_tokens": min(40, asked["max_tokens"])}
        self.answer(f"data: {json.dumps({'usage': usage})}\\n\\n")

subprocess.Popen(["sleep", "60"], start_new_session=True)
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def peer():
    port = free_port()
    return launch("peer", [sys.executable, "-c", PEER, str(port)], port)


def test_a_server_and_its_workers_are_stopped_between_runs_and_gone_afterwards():
    with peer() as server:
        [worker] = server.process.children()
        assert server.rate(WORKLOADS["prefill"], "seed") > 0
        until(lambda: server.process.status() == worker.status() == psutil.STATUS_STOPPED)
        assert server.resident_bytes > worker.memory_info().rss
    assert not server.process.is_running()
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_a_server_that_does_less_than_was_asked_gets_no_rate():
    with peer() as server, pytest.raises(NotServedError, match=r"peer: asked for 128 tokens .* and 40 tokens"):
        server.rate(WORKLOADS["single"], "seed")


def test_a_server_that_exits_is_reported_with_its_last_words():
    command = [sys.executable, "-c", "raise SystemExit('no such model')"]
    with pytest.raises(NotServedError, match="no such model"), launch("peer", command, free_port()):
        pass


def test_one_stream_is_bound_by_memory_and_prompts_by_arithmetic():
    config = ModelConfig(49152, 576, 1536, 30, 9, 3, 64, 8192, 1e-5, (), tied_head=True)
    model = Model(config, step_weight_bytes=269e6, kv_bytes_per_token=0)
    assert limit(WORKLOADS["single"], model, Machine(1e20, 26.9e9)) == pytest.approx(100 * 128 / 127)
    token_flops = 212.3e6 + 512 * 69_120
    assert limit(WORKLOADS["prefill"], model, Machine(100 * token_flops, 1e20)) == pytest.approx(100, rel=0.001)


def test_the_ratio_is_to_the_fastest_peer_in_the_same_run():
    machine = Machine(1e9, 1e9)
    runs = [Run(machine, 20 * speed, {"slow": speed, "kvgate": 6 * speed, "fast": 4 * speed}) for speed in (1, 5, 2)]
    assert "| batch | kvgate | 12.0 (6.0 to 30.0) | 30 (30 to 30) | 1.50 (1.50 to 1.50) |" in speed_table(
        {"batch": runs}
    )


def test_memory_past_the_allowance_is_called_over():
    assert "599 MB more: within" in memory_verdict(899e6, 100e6, 200e6)
    assert "601 MB more: over" in memory_verdict(901e6, 100e6, 200e6)
