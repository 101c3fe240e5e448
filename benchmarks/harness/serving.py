"""Starting `kvgate serve` on loopback, and timing streamed requests from the outside."""

import asyncio
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import psutil

from kvgate.lab.traffic import Arrival

_START_TIMEOUT_S = 300
_REPLY_TIMEOUT_S = 120


@dataclass
class Timing:
    status: int | None = None  # None if no status line came
    first_token_s: float | None = None
    ended_s: float = 0.0
    last_token_s: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    retry_after_s: float | None = None
    hung_up: bool = False

    @property
    def tpot_s(self) -> float:
        return (self.last_token_s - (self.first_token_s or 0.0)) / max(1, self.output_tokens - 1)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_contract(contract: Mapping[str, Any], folder: Path) -> Path:
    """By a rename, so that a server that is running never reads half of it.

    An engine speculates only if the contract says so: replies to random prompts go in loops, which would flatter it.
    """
    backends = {
        name: {**backend, "engine": {"speculation": {"ngram": False}, **backend["engine"]}}
        if "engine" in backend
        else backend
        for name, backend in contract.get("backends", {"default": {"engine": {}}}).items()
    }
    whole = {"state": {"dir": str(folder)}, **contract, "backends": backends}
    (draft := folder / "draft.yaml").write_text(json.dumps(whole))
    return draft.replace(folder / "contract.yaml")


def serve_command(contract: Mapping[str, Any], port: int, folder: Path) -> list[str]:
    """The contract, the state and the request log go in `folder`."""
    path = write_contract(contract, folder)
    flags = ["--port", str(port), "--request-log", str(folder / "requests.jsonl")]
    return [sys.executable, "-m", "kvgate.cli", "serve", str(path), *flags]


@contextmanager
def serve(
    contract: Mapping[str, Any], *flags: str, folder: Path | None = None, checkout: Path | None = None
) -> Iterator[int]:
    """Yields the port once the server is ready. It runs the code in `checkout`, if one is given."""
    port = free_port()
    environment = checkout and os.environ | {"PYTHONPATH": str(checkout.resolve() / ".src")}
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen([*serve_command(contract, port, folder or Path(scratch)), *flags], env=environment) as server,
    ):
        try:
            _wait_until_ready(server, port)
            yield port
        finally:
            server.terminate()


@contextmanager
def started(command: Sequence[str], port: int, probe: str, environment: Mapping[str, str]) -> Iterator[psutil.Process]:
    with psutil.Popen(command, env={**os.environ, **environment}, stdout=subprocess.DEVNULL) as process:
        try:
            give_up_s = time.monotonic() + _START_TIMEOUT_S
            while not _answers(port, probe):
                if process.poll() is not None or time.monotonic() > give_up_s:
                    raise SystemExit(f"{shlex.join(command)} did not start")
                time.sleep(0.25)
            yield process
        finally:
            process.terminate()


def _answers(port: int, path: str) -> bool:
    with suppress(OSError):
        return get(port, path) is not None
    return False


def get(port: int, path: str, host: str = "127.0.0.1") -> Any:
    with urllib.request.urlopen(f"http://{host}:{port}{path}", timeout=10) as reply:
        return json.load(reply)


def random_prompt(rng: Random, tokens: int) -> list[int]:
    return rng.choices(range(500, 32_000), k=tokens)


async def complete(
    port: int,
    prompt: list[int],
    max_tokens: int,
    headers: Mapping[str, str],
    hang_up_after_s: float | None = None,
    *,
    host: str = "127.0.0.1",
    model: str = "any",
    more: Mapping[str, object] | None = None,
) -> Timing:
    """One greedy request that runs to its max_tokens. Times count from the call."""
    fields = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps({**fields, "stream": True, "stream_options": {"include_usage": True}, **(more or {})}).encode()
    # HTTP/1.0 spares the client chunked framing: the reply ends when the connection does.
    lines = ["POST /v1/completions HTTP/1.0", "Content-Type: application/json", f"Content-Length: {len(body)}"]
    lines += [f"{name}: {value}" for name, value in {"Host": host, "Connection": "close", **headers}.items()]
    timing, started_s = Timing(), time.perf_counter()
    reader, writer = await asyncio.open_connection(host, port)
    try:
        writer.write("\r\n".join(lines).encode() + b"\r\n\r\n" + body)
        async with asyncio.timeout(hang_up_after_s or _REPLY_TIMEOUT_S):
            async for line in reader:
                _read_line(timing, line, time.perf_counter() - started_s)
    except TimeoutError:
        timing.hung_up = hang_up_after_s is not None
    finally:
        writer.close()
    timing.ended_s = time.perf_counter() - started_s
    return timing


async def offer(port: int, arrivals: list[Arrival], more: Mapping[str, object] | None = None) -> list[Timing]:
    """Open loop: each request is sent at its time, whatever became of the others."""
    rng, started_s, sent = Random(), time.perf_counter(), []
    for arrival in arrivals:
        prompt = random_prompt(rng, arrival.prompt_tokens)
        headers = {"X-Tenant-Id": arrival.tenant, "X-Traffic-Class": str(arrival.traffic_class)}
        await asyncio.sleep(started_s + arrival.at_s - time.perf_counter())
        request = complete(port, prompt, arrival.output_tokens, headers, arrival.leaves_after_s, more=more)
        sent.append(asyncio.create_task(request))
    return await asyncio.gather(*sent)


def verdict(arrival: Arrival, timing: Timing, classes: Mapping[str, Mapping[str, Any]]) -> str:
    if timing.hung_up:
        return "cancelled"
    if timing.status in (429, 503):
        return "refused"
    served = timing.status, timing.prompt_tokens, timing.output_tokens
    if timing.first_token_s is None or served != (200, arrival.prompt_tokens, arrival.output_tokens):
        return "failed"
    budget = classes[str(arrival.traffic_class)]
    in_time = 1000 * timing.first_token_s <= budget["p95_ttft_ms"] and 1000 * timing.tpot_s <= budget["p95_tpot_ms"]
    return "within_budget" if in_time else "late"


def _read_line(timing: Timing, line: bytes, now_s: float) -> None:
    if timing.status is None:
        timing.status = int(line.split()[1])
    elif line.lower().startswith(b"retry-after-ms:"):
        timing.retry_after_s = float(line.partition(b":")[2]) / 1000
    elif line.startswith(b"data: {"):
        event = json.loads(line.removeprefix(b"data: "))
        if event.get("choices"):
            timing.first_token_s = timing.first_token_s or now_s
            timing.last_token_s = now_s
        if usage := event.get("usage"):
            timing.prompt_tokens, timing.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]


def _wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    give_up_s = time.monotonic() + _START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < give_up_s:
        with suppress(OSError):
            get(port, "/ready")
            return
        time.sleep(0.25)
    raise SystemExit("kvgate did not become ready")
