"""What one gateway process adds in front of an upstream that answers at once, beside the LiteLLM proxy.

kvgate has keys, every quota, /metrics and the request log on, and exports a tenth of its traces. The mock alone, kvgate
and LiteLLM take turns, and each figure is the median of the rounds. Then kvgate holds many slow streams open.
"""

import argparse
import asyncio
import json
import os
import secrets
import shlex
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import httptools
import psutil
import uvloop
from harness.instant_upstream import SLOWLY, TEXT
from harness.serving import free_port, get, serve_command, started

from kvgate.cli.open_files import allow_many_connections
from kvgate.policies.contract.model import DEFAULT_MODEL

KEY = os.environ.get("LITELLM_MASTER_KEY") or f"sk-{secrets.token_hex(16)}"
_PLENTY = 10**12
_OPENING_AT_ONCE = 32
_numbers = count()


class Client(asyncio.Protocol):
    """One kept-alive connection. It costs far less than any server here, with which it shares the cores."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self._parser = transport, httptools.HttpResponseParser(self)

    def send(self, stream: bool, question: str = "How often does the tide turn?") -> asyncio.Future[None]:
        messages = [{"role": "user", "content": f"Question {next(_numbers)}. {question}"}]
        body = json.dumps({"model": "instant", "messages": messages, "max_tokens": 500, "stream": stream})
        head = f"Host: 127.0.0.1\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json"
        self.reply, self._ended = b"", asyncio.get_running_loop().create_future()
        request = f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        self.transport.write(request.encode())
        return self._ended

    async def timed(self, stream: bool) -> float:
        started_s = time.perf_counter()
        await self.send(stream)
        if self._parser.get_status_code() != 200 or TEXT.split()[-1].encode() not in self.reply:
            raise SystemExit(f"a request failed: {self.reply[:500]!r}")
        return time.perf_counter() - started_s

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self.reply += body

    def on_message_complete(self) -> None:
        self._ended.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        self.reply = b"the connection closed"
        self._ended.done() or self._ended.set_result(None)


async def connect(port: int) -> Client:
    return (await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", port))[1]


async def drive(port: int, connections: int, seconds: float, stream: bool) -> tuple[float, float]:
    """Requests a second, and the median latency in milliseconds."""
    latencies_s, started_s = [], time.perf_counter()

    async def keep_asking() -> None:
        client = await connect(port)
        while time.perf_counter() < started_s + seconds:
            latencies_s.append(await client.timed(stream))
        client.transport.close()

    await asyncio.gather(*(keep_asking() for _ in range(connections)))
    return len(latencies_s) / (time.perf_counter() - started_s), 1000 * median(latencies_s)


async def hold(port: int, streams: int, seconds: float, gateway: psutil.Process) -> str:
    clients = []
    for _ in range(streams):
        clients.append(client := await connect(port))
        client.send(stream=True, question=SLOWLY)
        while not clients[max(0, len(clients) - _OPENING_AT_ONCE)].reply:  # noqa: ASYNC110
            await asyncio.sleep(0.002)
    before, peak_bytes = [len(client.reply) for client in clients], 0
    for _ in range(max(2, round(seconds))):
        await asyncio.sleep(1)
        peak_bytes = max(peak_bytes, gateway.memory_info().rss)
    flowing = sum(len(c.reply) > size and b"error" not in c.reply for c, size in zip(clients, before, strict=True))
    for client in clients:
        client.transport.close()
    return f"{flowing:,} of {streams:,} streams open and flowing, in {peak_bytes / 1e6:.0f} MB"


def contract(upstream: str, folder: Path, tokenizer: str) -> dict[str, Any]:
    mock = {"kind": "openai", "urls": [upstream], "model": "instant", "api_key": {"env": "KEY"}, "tokenizer": tokenizer}
    quotas = ("requests_per_minute", "tokens_per_minute", "tokens_per_day", "max_concurrent_requests")
    chat = {"max_prompt_tokens": 2000, "max_output_tokens": 500, "p95_ttft_ms": 5000, "p95_tpot_ms": 2000}
    return {
        "service": "overhead",
        "backends": {"main": {"upstream": mock}},
        "traffic_classes": {"chat": chat},
        "tenants": {"acme": {"api_keys": [{"env": "KEY"}], "quotas": dict.fromkeys(quotas, _PLENTY)}},
        "state": {"dir": str(folder)},
    }


def start_litellm(stack: ExitStack, command: str, upstream: str, folder: Path) -> int:
    model = {
        "model_name": "instant",
        "litellm_params": {"model": "openai/instant", "api_base": upstream, "api_key": KEY},
    }
    (config := folder / "litellm.yaml").write_text(json.dumps({"model_list": [model]}))
    port, environment = free_port(), {"LITELLM_MASTER_KEY": KEY, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    flags = ["--config", str(config), "--host", "127.0.0.1", "--port", str(port)]
    stack.enter_context(started([*shlex.split(command), *flags], port, "/health/liveliness", environment))
    return port


def compare(ports: Mapping[str, int], args: argparse.Namespace, stream: bool) -> None:
    rates, latencies_ms = defaultdict(list), defaultdict(list)
    for port in ports.values():
        uvloop.run(drive(port, args.connections, min(args.seconds, 2), stream))
    for _ in range(args.rounds):
        for name, port in ports.items():
            latencies_ms[name].append(uvloop.run(drive(port, 1, args.seconds / 2, stream))[1])
            rates[name].append(uvloop.run(drive(port, args.connections, args.seconds, stream))[0])
    added_ms = {name: median(each) - median(latencies_ms["mock"]) for name, each in latencies_ms.items()}
    print("Streamed" if stream else "Whole")
    for name, each in rates.items():
        print(
            f"  {name}: {median(each):,.0f} a second ({min(each):,.0f} to {max(each):,.0f}); +{added_ms[name]:.2f} ms"
        )
    if "LiteLLM" in ports:
        times, part = median(rates["kvgate"]) / median(rates["LiteLLM"]), added_ms["LiteLLM"] / added_ms["kvgate"]
        print(f"  kvgate handles {times:.1f} times the requests, and adds 1/{part:.1f} of the latency", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, peer = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    peer("--litellm", metavar="COMMAND", help="the `litellm` program, which is then configured and started here")
    peer("--litellm-url", help="one running on 127.0.0.1, with LITELLM_MASTER_KEY and model `instant` at --mock-port")
    add("--mock-port", type=int, default=free_port())
    add("--seconds", type=float, default=4, help="of each turn")
    add("--rounds", type=int, default=3)
    add("--connections", type=int, default=32)
    add("--streams", type=int, default=2000)
    add("--tokenizer", default=DEFAULT_MODEL)
    args = parser.parse_args()
    allow_many_connections()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ports, root = {"mock": args.mock_port, "kvgate": free_port()}, f"http://127.0.0.1:{args.mock_port}"
        mock = [sys.executable, str(Path(__file__).parent / "harness/instant_upstream.py"), str(args.mock_port)]
        stack.enter_context(started(mock, args.mock_port, "/", {}))
        sampling = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.1"}
        environment = {"KEY": KEY, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{root}/v1/traces", **sampling}
        command = serve_command(contract(f"{root}/v1", folder, args.tokenizer), ports["kvgate"], folder)
        gateway = stack.enter_context(started(command, ports["kvgate"], "/ready", environment))
        if args.litellm or args.litellm_url:
            given = args.litellm_url and urlsplit(args.litellm_url).port
            ports["LiteLLM"] = given or start_litellm(stack, args.litellm, f"{root}/v1", folder)

        for stream in (False, True):
            compare(ports, args, stream)
        if args.streams:
            print(uvloop.run(hold(ports["kvgate"], args.streams, args.seconds, gateway)))
        with (folder / "requests.jsonl").open() as log:
            traced = ['"trace_id":null' not in line for line in log]
        exports = get(args.mock_port, "/")["seen"].get("/v1/traces", 0)
        print(f"kvgate logged {len(traced):,} requests and traced {sum(traced):,}, in {exports} exports")


if __name__ == "__main__":
    main()
