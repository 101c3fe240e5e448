"""Tokens a second through HTTP on this machine's CPU: kvgate beside its peers, and beside the machine's limit.

A peer is an OpenAI-compatible server of the same model. Give its URL, or a command that starts it on {port}:

    throughput.py --peer vllm:batch,long http://127.0.0.1:8001 \\
                  --peer llama.cpp:single 'llama-server -m model.gguf --port {port}'

A command is fairer: that server is stopped (SIGSTOP) whenever another is timed. Each --quantization starts a kvgate
of its own. kvgate does not speculate here. The ratios to a peer named vllm are shown beside their targets.
"""

import argparse
import secrets
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

from harness.serving import free_port, get, serve_command
from speed.limits import Model
from speed.machine import NumberType, measure_machine
from speed.servers import Server, awake, connect, launch, unwind_on_signals
from speed.tables import OURS, TARGETS, Rates, footprint_table, memory_verdict, speed_table
from speed.workloads import STANDARD, WORKLOADS, NotServedError, Workload

from kvgate.engine.checkpoint import ModelError, find_checkpoint, find_config
from kvgate.engine.kernels.cpu.target import TARGET, arithmetic_for
from kvgate.engine.model.families import read_config
from kvgate.engine.model.weights.quantize import weight_bytes
from kvgate.engine.model.weights.stored import StoredWeights
from kvgate.engine.options import Dtype, KvDtype, Quantization
from kvgate.policies.contract.model import DEFAULT_MODEL

SPARE_KV_TOKENS = 2048  # over what the largest workload needs; peers need memory too
COMPRESSED_BYTES = 12.3 / 8  # for a weight of SmolLM2, with its tables and patches


class Peer(NamedTuple):
    workloads: Sequence[str]
    target: str  # a URL or a command


def contract(args: argparse.Namespace, quantization: str, workloads: Sequence[Workload]) -> dict[str, Any]:
    """No latency budget, so nothing is delayed or refused."""
    engine = {
        "model": str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model,
        "device": "cpu",
        "weights": args.weights,
        "dtype": args.dtype,
        "quantization": quantization,
        "kv_cache": {"tokens": SPARE_KV_TOKENS + max(each.kv_tokens for each in workloads), "dtype": args.kv_dtype},
        "speculation": {"ngram": False},
    }
    prompt_tokens = max(each.shared_tokens + each.own_tokens for each in workloads)
    classes = {"any": {"max_prompt_tokens": prompt_tokens, "max_output_tokens": 128}}
    return {"service": "throughput", "backends": {"main": {"engine": engine}}, "traffic_classes": classes}


def start_ours(args: argparse.Namespace, quantization: str, workloads: Sequence[str], stack: ExitStack) -> Server:
    port, scratch = free_port(), Path(stack.enter_context(tempfile.TemporaryDirectory()))
    command = serve_command(contract(args, quantization, [WORKLOADS[name] for name in workloads]), port, scratch)
    return stack.enter_context(launch(OURS if quantization == "none" else f"{OURS} {quantization}", command, port))


def start_peer(name: str, target: str, stack: ExitStack) -> Server:
    if target.startswith("http://"):
        url = urlsplit(target)
        return connect(name, url.hostname or "", url.port or 80)
    port = free_port()
    return stack.enter_context(launch(name, shlex.split(target.replace("{port}", str(port))), port))


def time_once(workload: str, servers: Sequence[Server]) -> Rates:
    seed = secrets.token_hex()
    rates = {server.name: server.rate(WORKLOADS[workload], seed) for server in servers}
    print(f"{workload}:", ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items()), file=sys.stderr)
    return rates


def kv_status(ours: Server) -> Mapping[str, int]:
    with awake(ours.process):
        return get(ours.endpoint.port, "/kvgate/status")["backends"]["main"]["kv"]


def compare(args: argparse.Namespace, peers: Mapping[str, Peer], stack: ExitStack) -> None:
    is_random = args.weights == "random"
    folder = find_config(args.model) if is_random else find_checkpoint(args.model, weights=True)
    config = read_config(folder)
    stored = None if is_random else StoredWeights(folder, config)
    float_bytes: float = stored.float_bytes if stored else 2
    if arithmetic_for(args.dtype).bfloat16:
        float_bytes = COMPRESSED_BYTES if TARGET.compresses_bfloat16 else 2
    embedding = 0 if config.tied_head else config.vocab_size * config.hidden_size
    embedding_bytes = int(embedding * float_bytes)
    float_type: NumberType = "float32" if args.dtype == "float32" else "bfloat16"

    ours, models, targets = [], {}, {}
    workloads_of = {name: peer.workloads for name, peer in peers.items()}
    for quantization, workloads in dict(args.quantization).items():
        ours.append(server := start_ours(args, quantization, workloads or args.workloads, stack))
        workloads_of[server.name] = workloads or args.workloads
        is_prequantized = stored and stored.scheme
        held_bytes = stored.file_bytes if is_prequantized else weight_bytes(config, quantization, float_bytes)
        matrix_type = "int8" if is_prequantized or quantization != "none" else float_type
        kv_bytes = kv_status(server)["bytes_per_token"]
        models[server.name] = Model(config, held_bytes - embedding_bytes, kv_bytes, matrix_type, float_type)
        fitting = (each for (name, kind), each in TARGETS.items() if name in args.model and kind == quantization)
        targets[server.name] = next(fitting, {}) if float_type == "bfloat16" else {}
    others = [start_peer(name, peer.target, stack) for name, peer in peers.items()]
    kv_bytes = 2 * 2 * config.layers * config.kv_heads * config.head_dim
    in_16_bits = Model(config, weight_bytes(config, "none", 2) - 2 * embedding, kv_bytes, "bfloat16", "bfloat16")
    models |= dict.fromkeys(peers, in_16_bits)

    results: dict[str, list[Rates]] = {workload: [] for workload in args.workloads}
    machine = measure_machine()
    for round_number in range(args.runs):
        for workload, runs in results.items():
            servers = [server for server in (*ours, *others) if workload in workloads_of[server.name]]
            runs.append(time_once(workload, servers[:: -1 if round_number % 2 else 1]))
            machine = machine.best_with(measure_machine())

    print(f"{args.model}, dtype {args.dtype}, KV {args.kv_dtype}, runs: {args.runs}")
    print("", *speed_table(results, machine, models, targets), "", *footprint_table([*ours, *others]), "", sep="\n")
    for server in ours:
        model, kv = models[server.name], kv_status(server)
        pool_bytes = kv["total_blocks"] * kv["block_tokens"] * model.kv_bytes_per_token
        held = model.step_weight_bytes + embedding_bytes, pool_bytes
        print(memory_verdict(server.name, server.resident_bytes, *held), flush=True)


def _workloads(text: str) -> list[str]:
    if not set(names := text.split(",")) <= WORKLOADS.keys():
        raise argparse.ArgumentTypeError(f"{text!r} is not a comma-separated choice from {','.join(WORKLOADS)}")
    return names


def _variant(text: str) -> tuple[str, list[str]]:
    quantization, _, workloads = text.partition(":")
    if quantization not in (kinds := get_args(Quantization)):
        raise argparse.ArgumentTypeError(f"{quantization!r} is not one of {', '.join(kinds)}")
    return quantization, _workloads(workloads) if workloads else []


def _peers(pairs: Sequence[Sequence[str]]) -> dict[str, Peer]:
    peers: dict[str, Peer] = {}
    for label, target in pairs:
        name, _, workloads = label.partition(":")
        if name in peers or name.partition(" ")[0] == OURS:
            raise argparse.ArgumentTypeError(f"two servers are named {name!r}")
        if not target.startswith("http://") and "{port}" not in target:
            raise argparse.ArgumentTypeError(f"{target!r} is neither an http:// URL nor a command with {{port}} in it")
        peers[name] = Peer(_workloads(workloads) if workloads else list(WORKLOADS), target)
    return peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", choices=("checkpoint", "random"), default="checkpoint")
    parser.add_argument("--quantization", nargs="+", type=_variant, default=[("none", [])], metavar="KIND[:WORKLOADS]")
    parser.add_argument("--dtype", choices=get_args(Dtype), default="auto")
    parser.add_argument("--kv-dtype", choices=get_args(KvDtype), default="auto")
    parser.add_argument("--workloads", type=_workloads, default=list(STANDARD), help=",".join(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME[:WORKLOADS]", "URL_OR_COMMAND"))
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    unwind_on_signals()
    try:
        with ExitStack() as stack:
            compare(args, _peers(args.peer), stack)
    except (argparse.ArgumentTypeError, ModelError, NotServedError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
