"""Write a starter contract, or one that observes a running server."""

import argparse
import shlex
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit

from kvgate.cli.commands.serve import DEFAULT_PORT
from kvgate.cli.output import fail
from kvgate.lab import LabError
from kvgate.policies.contract.diagnostics import printable
from kvgate.policies.contract.model import KeySource, Task, UpstreamKind

_SERVERS = {
    UpstreamKind.VLLM: "vLLM",
    UpstreamKind.SGLANG: "SGLang",
    UpstreamKind.LLAMA_CPP: "llama.cpp",
    UpstreamKind.KVGATE: "another kvgate",
    UpstreamKind.OPENAI: "an OpenAI-compatible API",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", default="kvgate.yaml", metavar="FILE", help="where to write it; default: %(default)s")
    add("--force", action="store_true", help="replace FILE if it exists")
    add("--upstream", metavar="URL", help="ask this server what it is, and write a contract that observes it")
    add("--api-key-env", metavar="NAME", help="the environment variable that holds the server's key")
    add("--model", metavar="NAME", help="which model, if the server has several")
    add("--task", choices=list(map(str, Task)), help="what the model does; default: what the server suggests")
    add("--tokenizer", metavar="ID", help="the model's hub id or folder, if the server's name for it is neither")


def run(args: argparse.Namespace) -> int:
    path, command = Path(args.file), f"kvgate serve {shlex.quote(args.file)}"
    if args.upstream is None:
        if stray := [name for name in ("api_key_env", "model", "task", "tokenizer") if getattr(args, name) is not None]:
            return fail("init", f"--{stray[0].replace('_', '-')} needs --upstream")
        _write(path, files("kvgate.contracts").joinpath("starter.yaml").read_bytes(), args.force)
        print(f"Wrote {args.file}. Run it with: {command}")
        return 0
    try:
        text, findings, port = _ask(args, path)
    except ModuleNotFoundError as error:
        advice = "Install kvgate again with it: in a clone, pip install '.[gateway]'"
        return fail("init", f"--upstream needs the `gateway` extra (no {error.name}). {advice}")
    _write(path, text.encode(), args.force)
    print(*map(printable, findings), sep="\n")
    print(f"Wrote {args.file}, in observe mode. Run it, and point your clients at http://127.0.0.1:{port}/v1:")
    print(f"{command}{f' --port {port}' * (port != DEFAULT_PORT)} --request-log requests.jsonl")
    return 0


def _ask(args: argparse.Namespace, path: Path) -> tuple[str, list[str], int]:
    """The contract, what to tell the user, and a port for the gateway. Raises LabError."""
    import asyncio

    from kvgate.gateway.config.secret import read_secret
    from kvgate.gateway.errors import StartError
    from kvgate.lab.discovery.contract import choose_tokenizer, first_contract
    from kvgate.lab.discovery.server import discover

    try:
        key = None if args.api_key_env is None else read_secret(KeySource("env", args.api_key_env))
    except StartError as error:  # a key given in place of its variable must not be printed
        cause = str(error).replace(f"variable {args.api_key_env}", "variable that --api-key-env names", 1)
        raise LabError(cause) from None
    server = asyncio.run(discover(args.upstream, key, args.model, args.task and Task(args.task)))
    tokenizer = choose_tokenizer(server, args.tokenizer)
    text = first_contract(server, tokenizer, args.api_key_env, path)

    facts = [f"model {server.model}"]
    facts += [f"a window of {server.context_tokens} tokens"] * bool(server.context_tokens)
    facts += [f"{server.slots} slot{'s' * (server.slots != 1)}"] * bool(server.slots)
    findings = [f"Found {_SERVERS[server.kind]} at {server.url}: {', '.join(facts)}."]
    if server.task is not Task.GENERATE and not args.task:
        findings.append(f"The model seems to {server.task}. If it does not, run this again with --task and --force.")
    if tokenizer.is_stand_in:
        findings.append(
            f"The model's tokenizer was not found, so prompts are estimated with that of {tokenizer.name}. "
            "Quotas use the server's own counts. --tokenizer names a better one."
        )
    is_taken = urlsplit(server.url).port == DEFAULT_PORT  # as vLLM's is
    return text, findings, DEFAULT_PORT + is_taken


def _write(path: Path, content: bytes, force: bool) -> None:
    try:
        with path.open("wb" if force else "xb") as file:
            file.write(content)
    except OSError as error:
        cause = error.strerror
        if isinstance(error, FileExistsError):
            cause = "it is a folder; name a file in it" if path.is_dir() else "it exists; pass --force to replace it"
        raise OSError(f"cannot write {path}: {cause}") from None
