"""What one gateway process costs in front of an upstream that answers at once, beside vllm-router and LiteLLM.

short, long  wrk sends chats of 50 and of 20,000 words, each of them new, and the servers take turns.
streams      The tokens relayed for each second of the gateway's CPU, through each API.
held         The memory for many slow streams.
engine       The gateway's CPU for a token from the embedded engine. It runs only if it is named.

kvgate always records its metrics and its request log. `kvgate, all on` also checks a key and every quota, and exports a
tenth of its traces. A rate of requests is the median of the rounds.
"""

import argparse
import asyncio
import json
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

import psutil
import uvloop
from harness.instant_upstream import DRIP, paced
from harness.paced_streams import cpu_s, relayed, streaming
from harness.results import Results
from harness.serving import free_port, get, serve_command, started

from kvgate.cli.open_files import allow_many_connections
from kvgate.policies.contract.model import DEFAULT_MODEL

KEY = f"sk-{secrets.token_hex(16)}"
HERE = Path(__file__).parent
PARTS = ("short", "long", "streams", "held", "engine")
CHATS = {"short": (50, 1 / 5), "long": (20_000, 1 / 10)}  # the words, and the target as a share of vllm-router's rate
TOKENS_A_CPU_SECOND = 50_000
# The streams, the events of one write, and the milliseconds between writes. Each offers more than the target, since a
# busy gateway stays at a full core by joining tokens into events, and so never shows more than it is offered.
PACES = {"a write each": (1000, 1, 16), "bursts of 16": (100, 16, 20)}
PLAIN, ALL_ON = "kvgate", "kvgate, all on"
_KEPT_UP = 0.98  # of the tokens offered, since some are on their way when the count is taken
_PLENTY = 10**12
_LONGEST_REPLY = 30_000
_PROSE_BYTES = 8 << 20


class Server(NamedTuple):
    port: int
    process: psutil.Process


class Turn(NamedTuple):
    rate: float
    cpu_us: float  # of the server, for each request
    latency_ms: float


def write_prose(path: Path) -> float:
    """English sentences in a random order, in paragraphs. Returns the bytes of a word."""
    text = (HERE / "english.txt").read_text(encoding="utf-8").encode("ascii", "ignore").decode()
    sentences, rng = re.split(r"(?<=\.) ", " ".join(re.sub(r'["\\]', "", text).split())), Random(1)
    picked = rng.choices(sentences, k=_PROSE_BYTES * len(sentences) // len(text))
    path.write_text(" ".join(sentence + "\\n\\n" * (rng.random() < 0.2) for sentence in picked))
    return len(text) / len(text.split())


def contract(upstream: str, args: argparse.Namespace, *, all_on: bool) -> dict[str, Any]:
    mock = {"kind": args.kind, "urls": [upstream], "model": "instant", "tokenizer": args.tokenizer}
    quotas = ("requests_per_minute", "tokens_per_minute", "tokens_per_day", "max_concurrent_requests")
    sizes = {"max_prompt_tokens": 64_000, "max_output_tokens": _LONGEST_REPLY}
    tenants = {"acme": {"api_keys": [{"env": "KEY"}], "quotas": dict.fromkeys(quotas, _PLENTY)}}
    return {
        "service": "overhead",
        "backends": {"main": {"upstream": mock | {"max_concurrent_requests": 100_000}}},
        "traffic_classes": {"chat": {**sizes, "p95_ttft_ms": 5000, "p95_tpot_ms": 2000}},
        **({"tenants": tenants} if all_on else {}),
    }


def start(stack: ExitStack, command: list[str], port: int, probe: str, environment: Mapping[str, str] = {}) -> Server:
    return Server(port, stack.enter_context(started(command, port, probe, environment)))


def start_kvgate(stack: ExitStack, terms: Mapping[str, Any], environment: Mapping[str, str] = {}) -> Server:
    port, folder = free_port(), Path(stack.enter_context(tempfile.TemporaryDirectory()))
    return start(stack, serve_command(terms, port, folder), port, "/ready", environment)


def start_servers(stack: ExitStack, args: argparse.Namespace, folder: Path) -> dict[str, Server]:
    port = free_port()
    servers = {"mock": start(stack, [sys.executable, str(HERE / "harness/instant_upstream.py"), str(port)], port, "/")}
    root = f"http://127.0.0.1:{port}"
    sampling = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.1"}
    environment = {"KEY": KEY, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{root}/v1/traces", **sampling}
    servers[PLAIN] = start_kvgate(stack, contract(f"{root}/v1", args, all_on=False))
    servers[ALL_ON] = start_kvgate(stack, contract(f"{root}/v1", args, all_on=True), environment)
    if args.vllm_router:
        port = free_port()
        flags = f"--host 127.0.0.1 --port {port} --worker-urls {root} --policy cache_aware --log-level error"
        flags += f" --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        servers["vllm-router"] = start(stack, shlex.split(f"{args.vllm_router} {flags}"), port, "/v1/models")
    if args.litellm:
        params = {"model": "openai/instant", "api_base": f"{root}/v1", "api_key": KEY}
        port, config = free_port(), folder / "litellm.yaml"
        config.write_text(json.dumps({"model_list": [{"model_name": "instant", "litellm_params": params}]}))
        command = [*shlex.split(args.litellm), "--config", str(config), "--host", "127.0.0.1", "--port", str(port)]
        environment = {"LITELLM_MASTER_KEY": KEY, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        servers["LiteLLM"] = start(stack, command, port, "/health/liveliness", environment)
    return servers


def drive(name: str, server: Server, connections: int, seconds: int, prose: Path, size: int, stream: bool) -> Turn:
    flags = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", "-s", str(HERE / "harness/new_chats.lua")]
    if name in (ALL_ON, "LiteLLM"):
        flags += ["-H", f"Authorization: Bearer {KEY}"]
    url, seed = f"http://127.0.0.1:{server.port}/v1/chat/completions", secrets.randbits(31)
    before_s = cpu_s(server.process)
    command = ["wrk", *flags, url, "--", str(prose), str(size), str(seed), json.dumps(stream)]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    requests, failed, took_s, latency_ms = map(float, said.splitlines()[-1].split())
    if failed or not requests:
        raise SystemExit(f"{name} failed {failed:.0f} of {requests:.0f} requests")
    return Turn(requests / took_s, 1e6 * (cpu_s(server.process) - before_s) / requests, latency_ms)


def chats(part: str, servers: Mapping[str, Server], args: argparse.Namespace, prose: Path, results: Results) -> None:
    words, target = CHATS[part]
    prompts = prose, round(words * write_prose(prose)), args.stream
    turns, alone_ms = defaultdict(list), {}
    for name, server in servers.items():
        drive(name, server, args.connections, 1, *prompts)
        alone_ms[name] = drive(name, server, 1, 1, *prompts).latency_ms
    for _ in range(args.rounds):
        for name, server in servers.items():
            turns[name].append(drive(name, server, args.connections, args.seconds, *prompts))
    for name, each in turns.items():
        rates, cpu_us = [turn.rate for turn in each], median(turn.cpu_us for turn in each)
        rate = f"{median(rates):,.0f} a second ({min(rates):,.0f} to {max(rates):,.0f})"
        added = f"adds {alone_ms[name] - alone_ms['mock']:.2f} ms"
        results.show(f"{words:,} words: {name}", f"{rate}, {cpu_us:,.0f} us of CPU, {added}")
    for name, peer in ((PLAIN, "vllm-router"), (ALL_ON, "LiteLLM")):
        if peer in turns:
            share = median(ours.rate / theirs.rate for ours, theirs in zip(turns[name], turns[peer], strict=True))
            goal = f"{target:.2f}" if peer == "vllm-router" else ""
            results.show(f"{words:,} words: {name} over {peer}", f"{share:.3f}", goal, share >= target)


def requests_for(text: str, max_tokens: int = _LONGEST_REPLY) -> dict[str, dict[str, Any]]:
    chat = {"model": "instant", "messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
    return {
        "/v1/chat/completions": chat,
        "/v1/completions": {"model": "instant", "prompt": text, "max_tokens": max_tokens},
        "/v1/responses": {"model": "instant", "input": text, "max_output_tokens": max_tokens},
        "/v1/messages": chat,
    }


async def streams(gateway: Server, mock: Server, args: argparse.Namespace, results: Results) -> None:
    """Tokens that are read together leave in one event, as they also do once the gateway falls behind."""
    for pace, (count, burst, every_ms) in PACES.items():
        for path, fields in requests_for(paced(burst, every_ms)).items():
            async with streaming(gateway.port, path, fields, KEY, count, DRIP) as opened:
                get(mock.port, "/go")
                rounds = [await relayed(opened, gateway.process, args.seconds / 3) for _ in range(args.rounds)]
            tokens, events, used_s = map(sum, zip(*rounds, strict=True))
            rate, flow = tokens / used_s, tokens / (args.rounds * args.seconds / 3)
            goal = f"{TOKENS_A_CPU_SECOND:,}" if path == "/v1/chat/completions" else ""
            result = f"{rate:,.0f} tokens a CPU second, in {events / used_s:,.0f} events; {flow:,.0f} a second flowed"
            results.show(f"{path}, {pace}", result, goal, min(rate, flow / _KEPT_UP) >= TOKENS_A_CPU_SECOND)


async def held(gateway: Server, mock: Server, args: argparse.Namespace, results: Results) -> None:
    path, fields = next(iter(requests_for(paced(1, 1000)).items()))
    async with streaming(gateway.port, path, fields, KEY, args.streams, DRIP) as opened:
        get(mock.port, "/go")
        before = [stream.tokens for stream in opened]
        await asyncio.sleep(3)
        flowing = sum(stream.tokens > tokens for stream, tokens in zip(opened, before, strict=True))
        megabytes = gateway.process.memory_info().rss / 1e6
    results.show("Slow streams", f"{flowing:,} of {args.streams:,} flowing, in {megabytes:.0f} MB")


async def engine(gateway: Server, args: argparse.Namespace, results: Results) -> None:
    path, fields = next(iter(requests_for("Tell me about the tides.", 2000).items()))
    for count in (1, 16):
        async with streaming(gateway.port, path, fields | {"ignore_eos": True}, KEY, count, DRIP) as opened:
            _, events, used_s = await relayed(opened, gateway.process, seconds := args.seconds * args.rounds)
        result = f"{1e6 * used_s / events:.0f} us of gateway CPU an event, {used_s / seconds:.1%} of a core"
        results.show(f"The embedded engine, {count} at once", result)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", default=PARTS[:-1])
    add("--vllm-router", metavar="COMMAND", help="that program, which is then configured and started here")
    add("--litellm", metavar="COMMAND", help="likewise")
    add("--kind", choices=("openai", "vllm"), default="openai", help="of upstream, in kvgate's contract")
    add("--stream", action="store_true", help="the chats ask for streams, and not for whole replies")
    add("--seconds", type=int, default=3, help="of each turn")
    add("--rounds", type=int, default=3)
    add("--connections", type=int, default=32)
    add("--streams", type=int, default=2000, help="that are held")
    add("--tokenizer", default=DEFAULT_MODEL)
    add("--output", type=Path, default=HERE.parent / "build/benchmarks", metavar="DIR")
    args = parser.parse_args()
    if unknown := set(args.parts).difference(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}. Choose among {', '.join(PARTS)}")
    if not (CHATS.keys().isdisjoint(args.parts) or shutil.which("wrk")):
        parser.error("the chats need `wrk` on PATH")
    allow_many_connections()
    results = Results(args.output, "gateway_overhead")

    if set(args.parts) != {"engine"}:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            servers = start_servers(stack, args, folder)
            for part in filter(CHATS.__contains__, args.parts):
                chats(part, servers, args, folder / "prose.txt", results)
            if "streams" in args.parts:
                uvloop.run(streams(servers[PLAIN], servers["mock"], args, results))
            if "held" in args.parts:
                uvloop.run(held(servers[ALL_ON], servers["mock"], args, results))
            results.show("Exports of traces", str(get(servers["mock"].port, "/")["seen"].get("/v1/traces", 0)))
    if "engine" in args.parts:
        with ExitStack() as stack:
            classes = {"chat": {"max_prompt_tokens": 100, "max_output_tokens": 2000}}
            gateway = start_kvgate(stack, {"service": "overhead", "traffic_classes": classes})
            uvloop.run(engine(gateway, args, results))
    return int(results.missed)


if __name__ == "__main__":
    sys.exit(main())
