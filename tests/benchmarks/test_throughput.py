import sys

import llvmlite.binding as llvm
import psutil
import pytest
from harness.serving import free_port
from speed.limits import Model, limit
from speed.machine import INSTRUCTIONS, Machine, multiply_add_loop
from speed.servers import launch
from speed.tables import memory_verdict, speed_table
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


CONFIG = ModelConfig(49152, 576, 1536, 30, 9, 3, 64, 8192, 1e-5, (), tied_head=True)
MODEL = Model(CONFIG, 269e6, 0, "bfloat16", "bfloat16")


def machine_with(peak=1e20, read_bytes_per_s=1e20, cache_bytes=0):
    return Machine({"float32": peak / 2, "bfloat16": peak, "int8": 2 * peak}, read_bytes_per_s, cache_bytes)


def test_one_stream_is_bound_by_reading_what_the_caches_cannot_hold():
    machine = machine_with(read_bytes_per_s=20e9, cache_bytes=69e6)
    assert limit(WORKLOADS["single"], MODEL, machine) == pytest.approx(100 * 128 / 127)


def test_prompts_are_bound_by_the_peak_of_the_types_in_use():
    matrices, attention = 29 / 30 * 212.3e6 + 4 * 192 * 576, 29 * 512 * 2304
    machine, quantized = machine_with(1e12), MODEL._replace(matrix_type="int8")
    assert limit(WORKLOADS["prefill"], MODEL, machine) == pytest.approx(1e12 / (matrices + attention), rel=0.001)
    assert limit(WORKLOADS["prefill"], quantized, machine) == pytest.approx(1e12 / (matrices / 2 + attention), 0.001)


@pytest.mark.parametrize("instruction", INSTRUCTIONS, ids=lambda each: each.feature)
def test_a_peak_s_loop_keeps_every_sum_in_a_register_of_its_own(instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    is_arm = instruction.vector_bytes == 16
    if is_arm != bool(llvm.get_host_cpu_features().get("neon")):
        pytest.skip("llvmlite can parse only this machine's kind of assembly")
    target = llvm.Target.from_default_triple().create_target_machine(features=f"+{instruction.feature}")
    assembly = target.emit_assembly(llvm.parse_assembly(multiply_add_loop(instruction)))
    mnemonic = instruction.assembly.removeprefix("{vex} ").split()[0]
    assert len({line for line in assembly.splitlines() if mnemonic in line}) == instruction.sums


def test_a_ratio_is_to_each_peer_in_the_same_run_and_that_to_vllm_has_its_target():
    runs = [{"other": speed, "kvgate": 6 * speed, "kvgate int8": 7 * speed, "vllm": 4 * speed} for speed in (1, 5, 2)]
    models = dict.fromkeys(["kvgate", "kvgate int8", "vllm", "other"], MODEL)
    targets = {"kvgate": {"batch": 1.5}, "kvgate int8": {"batch": 2}}
    ours, quantized = list(speed_table({"batch": runs}, machine_with(), models, targets))[2:4]
    assert ours.startswith("| batch | kvgate | 12.0 (6.0 to 30.0) |")
    assert ours.endswith("| 1.50 (1.50 to 1.50) | 1.5: met | 6.00 (6.00 to 6.00) |")
    assert quantized.endswith("| 1.75 (1.75 to 1.75) | 2: MISSED | 7.00 (7.00 to 7.00) |")


def test_memory_past_the_allowance_is_called_over():
    assert "599 MB more: within" in memory_verdict("kvgate", 899e6, 100e6, 200e6)
    assert "601 MB more: over" in memory_verdict("kvgate", 901e6, 100e6, 200e6)
