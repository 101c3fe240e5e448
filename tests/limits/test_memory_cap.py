"""Input far past a limit is refused by a process that has too little memory to hold it."""

import gzip
import json
import shutil
import socket
import subprocess
import sys
from contextlib import closing, suppress
from itertools import chain, repeat
from pathlib import Path

import psutil
import pytest

from support.batches import ended, results, start
from support.command import running
from support.gate import PATIENCE_S
from support.server import user, write_contract
from support.tokenizer import write_tokenizer
from support.upstream import backend, error, upstreams

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="RLIMIT_DATA covers all of the heap only on Linux")

MIB = 1 << 20
SPARE_BYTES = 160 * MIB
PLANNING = Path(__file__).parents[2] / "examples/planning"
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
UPLOAD = b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def cap(process):
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES,) * 2)


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capped")
    with upstreams(1) as [upstream]:
        main = backend(upstream, tokenizer=str(write_tokenizer(folder / "model")))
        contract = write_contract(folder / "contract.yaml", backends={"main": main})
        serve = (sys.executable, "-m", "kvgate.cli", "serve", str(contract), "--port", "0")
        with running(folder, *serve) as command, closing(command.caller()) as caller:
            caller.upstream = upstream
            for size in (10, 10_000, 100_000, 600_000):  # each starts threads, whose stacks count
                caller.complete("a", user="a" * size)
            ended(caller.openai, start(caller.openai, b"{}"))
            cap(psutil.Process(command.process.pid))
            yield caller, command


@pytest.fixture
def server(capped):
    caller, command = capped
    yield caller
    caller.check_idle()
    assert "MemoryError" not in command.stderr


FLOODS = {
    "request line": (b"GET /", b"a", b"over the limit of 65536"),
    "header": (POST + b"a: ", b"a", b"over the limit of 65536"),
    "headers": (POST, b"a: b\r\n", b"400"),
    "trailers": (POST + CHUNKED + b"0\r\n", b"a: b\r\n", b"400"),
    "trailer": (POST + CHUNKED + b"0\r\na: ", b"a", b"over the limit of 65536"),
    "pipeline": (b"", b"GET /health HTTP/1.1\r\n\r\n", b"without reading a reply"),
    "stated body": (POST + b"Content-Length: 1000000000000\r\n\r\n", b"a", b"413"),
    "chunked body": (POST + CHUNKED, chunk(b"a" * 65536), b"413"),
    "stated upload": (UPLOAD + b"Content-Length: 1000000000000\r\n\r\n", b"a", b"file_too_large"),
    "form's header": (UPLOAD + CHUNKED + chunk(b"--b\r\na: "), chunk(b"a" * 65536), b"400"),
}


@pytest.mark.parametrize("name", FLOODS)
def test_a_flood_on_one_connection_is_refused(server, name):
    opening, piece, expected = FLOODS[name]
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as peer:
        with suppress(ConnectionError):
            for data in chain([opening], repeat(piece * (MIB // len(piece)), 2 * SPARE_BYTES // MIB)):
                peer.sendall(data)
        reply = b""
        while expected not in reply:
            data = peer.recv(MIB)
            assert data, reply
            reply += data


def listed(item):
    return b"[" + (item + b",") * (8_000_000 // (len(item) + 1)) + item + b"]"


def field(name, value):
    return b'{"prompt": "a", "%b": %b}' % (name.encode(), value)


BODIES = {  # each is just within the limit on a body
    "nesting": (lambda: field("stop", b"[" * 8_000_000), "too many values"),
    "objects": (lambda: field("stop", listed(b"{}")), "too many values"),
    "strings": (lambda: field("stop", listed(b'"ab"')), "too many values"),
    "token ids": (lambda: b'{"prompt": %b}' % listed(b"999"), "too many values"),
    "digits": (lambda: field("seed", b"9" * 8_000_000), "too many digits"),
    "text": (lambda: b'{"prompt": "%b"}' % (b"a " * 4_000_000), "at most 2097152 bytes"),
    "grammar": (lambda: field("structured_outputs", b'{"regex": "%b"}' % (b"a" * 8_000_000)), "262144"),
    "messages": (lambda: json.dumps({"messages": user("a" * 100) * 60_000}).encode(), "4096"),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_body_that_would_be_far_larger_once_read_is_refused(server, name):
    make, expected = BODIES[name]
    reply = server.http.post("/v1/chat/completions" if name == "messages" else "/v1/completions", content=make())
    assert (reply.status_code, expected in reply.text) == (400, True), reply.text[:500]


def test_a_batch_line_that_would_be_far_larger_once_read_is_refused(server):
    content = b'{"body": %b}\n%b\n' % (listed(b"{}"), b"a" * 40 * MIB)
    batch = ended(server.openai, start(server.openai, content))
    codes = [row["error"]["code"] for row in results(server.openai, batch.error_file_id)]
    assert (codes or [each.code for each in batch.errors.data]) == ["invalid_json_line", "line_too_long"]


def test_an_upstreams_endless_event_or_huge_error_is_cut_off(server):
    server.upstream.script += [chain([b"data: "], repeat(b"a" * MIB)) for _ in ("first try", "retry")]
    assert server.complete().status_code == 503
    server.upstream.script.append(error(400, "a" * 20 * MIB))
    reply = server.complete()
    assert (reply.status_code, len(reply.text) < 2000) == (400, True)


COMMANDS = """
import json, resource, sys
from kvgate.cli import main
resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))
for command in json.loads(sys.argv[1]):
    print("status", main(command.split()), file=sys.stderr, end="\\0", flush=True)
"""


def test_the_commands_refuse_files_that_are_far_too_large(tmp_path):
    shutil.copy(PLANNING / "contract.yaml", tmp_path / "c.yaml")
    shutil.copy(PLANNING / "llama-2-70b-4xh100.json", tmp_path / "p.json")
    (tmp_path / "model").mkdir()
    for name in ("huge", "model/config.json"):
        with (tmp_path / name).open("wb") as file:
            file.write(b"a" * 2 * MIB)
            file.truncate(4 << 30)  # a hole, which takes no disk
    head = b"time,prompt_tokens,output_tokens\n"
    for name, opening, piece in (
        ("line", head, b"1"),
        ("row", head, b'"' + b"a" * 999 + b'\n",'),
        ("mix.yaml", b"", b"#" * 99 + b"\n"),
    ):
        (tmp_path / name).write_bytes(
            gzip.compress(opening + piece) + gzip.compress(piece * (MIB // len(piece))) * 4096
        )
    (tmp_path / "aliases").write_text(
        "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(99))
    )
    (tmp_path / "nested").write_text("[" * MIB)
    expected = {
        "validate huge": "larger than",
        "validate aliases": "aliases written out",
        "validate nested": "levels deep",
        "test c.yaml huge": "larger than",
        "explain c.yaml huge": "larger than",
        "validate c.yaml --profile huge": "65536",
        "simulate c.yaml --profile p.json --trace line": "line is longer than",
        "simulate c.yaml --profile p.json --trace row": "row is longer than",
        "simulate c.yaml --profile p.json --trace mix.yaml": "a mix has at most",
        "diagnose line": "line is longer than",
        "profile --gpu h100 --model model --output out.json": "larger than",
    }
    command = [sys.executable, "-c", COMMANDS, json.dumps(list(expected))]
    said = subprocess.run(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    reports = said.stdout.split("\0")[:-1]
    assert len(reports) == len(expected), said.stdout[-2000:]
    for report, complaint in zip(reports, expected.values(), strict=True):
        assert complaint in report
        assert report.endswith(("status 1", "status 2"))
