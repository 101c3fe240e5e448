"""Tokens a second through HTTP on this machine's CPU: kvgate beside its peers, and beside the machine's limit.

A peer is an OpenAI-compatible server of the same model. Give its URL, or a command that starts it on {port}:

    throughput.py --peer vllm:batch,long http://127.0.0.1:8001 \\
                  --peer llama.cpp:single 'llama-server -m model.gguf --port {port}'

A command is fairer: that server is stopped (SIGSTOP) whenever another is timed.
"""

import argparse
import secrets
import shlex
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

from harness.serving import free_port, get, serve_command
from speed.limits import Model, limit, measure_machine
from speed.servers import Server, connect, launch
from speed.tables import OURS, Run, footprint_table, memory_verdict, speed_table
from speed.workloads import WORKLOADS, NotServedError

from kvgate.engine.checkpoint import ModelError, find_checkpoint
from kvgate.engine.model.families import read_config
from kvgate.engine.model.weights.quantize import weight_bytes
from kvgate.engine.model.weights.stored import StoredWeights
from kvgate.engine.options import KvDtype, Quantization
from kvgate.policies.contract.model import DEFAULT_MODEL

KV_TOKENS = 16_384  # room for any workload, and small enough that the prefix cache fills it


class Peer(NamedTuple):
    workloads: Sequence[str]
    target: str  # a URL or a command


def contract(args: argparse.Namespace) -> dict[str, Any]:
    """No latency budget, so nothing is delayed or refused."""
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    kv_cache = {"tokens": KV_TOKENS, "dtype": args.kv_dtype}
    engine = {"model": model, "device": "cpu", "quantization": args.quantization, "kv_cache": kv_cache}
    classes = {"any": {"max_prompt_tokens": 3072, "max_output_tokens": 512}}
    return {"service": "throughput", "backends": {"main": {"engine": engine}}, "traffic_classes": classes}


def start_peer(name: str, target: str, stack: ExitStack) -> Server:
    if target.startswith("http://"):
        url = urlsplit(target)
        return connect(name, url.hostname or "", url.port or 80)
    port = free_port()
    return stack.enter_context(launch(name, shlex.split(target.replace("{port}", str(port))), port))


def time_once(workload: str, servers: Sequence[Server], model: Model) -> Run:
    machine, seed = measure_machine(), secrets.token_hex()
    rates = {server.name: server.rate(WORKLOADS[workload], seed) for server in servers}
    print(f"{workload}:", ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()), file=sys.stderr)
    return Run(machine, limit(WORKLOADS[workload], model, machine), rates)


def kv_status(ours: Server) -> Mapping[str, int]:
    with ours.awake():
        return get(ours.endpoint.port, "/kvgate/status")["backends"]["main"]["kv"]


def compare(args: argparse.Namespace, peers: Mapping[str, Peer], stack: ExitStack) -> None:
    folder = find_checkpoint(args.model, weights=True)
    config = read_config(folder)
    stored = StoredWeights(folder, config)
    held_bytes = stored.file_bytes if stored.scheme else weight_bytes(config, args.quantization, stored.float_bytes)
    embedding_bytes = 0 if config.tied_head else config.vocab_size * config.hidden_size * stored.float_bytes

    port, scratch = free_port(), Path(stack.enter_context(tempfile.TemporaryDirectory()))
    ours = stack.enter_context(launch(OURS, serve_command(contract(args), port, scratch), port))
    model = Model(config, held_bytes - embedding_bytes, kv_status(ours)["bytes_per_token"])
    others = [start_peer(name, peer.target, stack) for name, peer in peers.items()]

    results: dict[str, list[Run]] = {workload: [] for workload in args.workloads}
    written_tokens = 0  # a page of the pool is resident only once it has been written
    for round_number in range(args.runs):
        for workload, runs in results.items():
            servers = [ours, *(server for server in others if workload in peers[server.name].workloads)]
            runs.append(time_once(workload, servers[:: -1 if round_number % 2 else 1], model))
            kv = kv_status(ours)
            written_tokens = max(written_tokens, (kv["total_blocks"] - kv["free_blocks"]) * kv["block_tokens"])

    print(f"{args.model}, quantization {args.quantization}, KV {args.kv_dtype}, runs: {args.runs}")
    print("", *speed_table(results), "", *footprint_table([ours, *others]), "", sep="\n")
    print(memory_verdict(ours.resident_bytes, held_bytes, written_tokens * model.kv_bytes_per_token), flush=True)


def _workloads(text: str) -> list[str]:
    if not set(names := text.split(",")) <= WORKLOADS.keys():
        raise argparse.ArgumentTypeError(f"{text!r} is not a comma-separated choice from {','.join(WORKLOADS)}")
    return names


def _peers(pairs: Sequence[Sequence[str]]) -> dict[str, Peer]:
    peers: dict[str, Peer] = {}
    for label, target in pairs:
        name, _, workloads = label.partition(":")
        if name in (OURS, *peers):
            raise argparse.ArgumentTypeError(f"two servers are named {name!r}")
        if not target.startswith("http://") and "{port}" not in target:
            raise argparse.ArgumentTypeError(f"{target!r} is neither an http:// URL nor a command with {{port}} in it")
        peers[name] = Peer(_workloads(workloads) if workloads else list(WORKLOADS), target)
    return peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", choices=get_args(Quantization), default="none")
    parser.add_argument("--kv-dtype", choices=get_args(KvDtype), default="auto")
    parser.add_argument("--workloads", type=_workloads, default=list(WORKLOADS), help=",".join(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME[:WORKLOADS]", "URL_OR_COMMAND"))
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    # A stopped server would stay for ever if this process ended without unwinding.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        with ExitStack() as stack:
            compare(args, _peers(args.peer), stack)
    except (argparse.ArgumentTypeError, ModelError, NotServedError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
