"""The first contract for a discovered server: it observes, and has no number that the server did not give."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvgate.engine.checkpoint import ModelError, find_checkpoint
from kvgate.engine.text.tokenizer import load_tokenizer
from kvgate.gateway.backends.upstream.vocabulary import may_name_a_tokenizer
from kvgate.lab import LabError
from kvgate.lab.discovery.server import DiscoveredServer
from kvgate.policies.contract.load import check_text
from kvgate.policies.contract.model import DEFAULT_MODEL, Task, UpstreamKind

UNKNOWN_WINDOW_TOKENS = 131_072
_HOSTED_OUTPUT_TOKENS = 4096  # an API refuses a limit above its model's, and few allow less than this
_POOLED_INPUTS = 2048  # the most that OpenAI takes in a request
_MAX_LABEL_CHARS = 200


class TokenizerChoice(NamedTuple):
    """The tokenizer that will count prompts."""

    name: str | None  # None: a llama.cpp server's own, which the gateway asks for
    is_stand_in: bool = False


def choose_tokenizer(server: DiscoveredServer, stated: str | None) -> TokenizerChoice:
    """Loads it, so that the gateway will find it in the cache. Raises LabError."""
    if stated is not None:
        try:
            return TokenizerChoice(_loaded(stated))
        except ModelError as error:
            raise LabError(f"--tokenizer: {error}") from None
    if server.kind is UpstreamKind.LLAMA_CPP:
        return TokenizerChoice(None)
    for name in filter(may_name_a_tokenizer, server.checkpoints):
        with suppress(ModelError):
            return TokenizerChoice(_loaded(name))
    try:
        return TokenizerChoice(_loaded(DEFAULT_MODEL), is_stand_in=True)
    except ModelError:
        raise LabError(
            "found no tokenizer to count prompts with, here or on the Hugging Face hub. "
            "Give --tokenizer a folder that has the model's tokenizer.json"
        ) from None


def _loaded(name: str) -> str:
    """Its name in a contract, where a relative path would start from the contract's folder."""
    load_tokenizer(name, only_counts=True)
    folder = find_checkpoint(name, weights=False)
    return str(folder.absolute()) if folder == Path(name).expanduser() else name


def first_contract(server: DiscoveredServer, tokenizer: TokenizerChoice, key_env: str | None, path: Path) -> str:
    """The text of a valid contract, to be saved at `path`. Raises LabError."""
    model = server.model
    if server.kind is UpstreamKind.LLAMA_CPP and not server.is_router:  # it answers to any name
        model = _label(model) or "model"
    lines = [
        "# A kvgate contract, written by `kvgate init`. `kvgate schema` describes every key.",
        "version: 1",
        f"service: {_text(_label(path.stem) or 'kvgate')}",
        "",
        "# Nothing is delayed, cut or refused for load, size or quota. The log records what `enforce` would have done.",
        "mode: observe",
        "",
        "backends:",
        "  main:",
        *_backend(server, model, tokenizer, key_env),
        "",
        "# One class takes every request. `kvgate suggest` writes classes, budgets and quotas from the request log.",
        "traffic_classes:",
        f"  {'general-use' if 'general' in (model, *server.adapters) else 'general'}:",
        *_class_limits(server),
        "",
        "state:",
        f"  dir: {_text(f'./{_label(path.stem)}-state')}  # daily usage and batch jobs; to move it takes a restart",
    ]
    text = "\n".join(lines) + "\n"
    for problem in check_text(text).diagnostics:
        line = lines[problem.line - 1].strip()[:_MAX_LABEL_CHARS]
        raise LabError(f"no contract can hold this server's {line}: {problem.message}")
    return text


def _backend(server: DiscoveredServer, model: str, tokenizer: TokenizerChoice, key_env: str | None) -> list[str]:
    lines = [f"kind: {server.kind}", f"urls: [{_text(server.url)}]", f"model: {_text(model)}"]
    if server.task is not Task.GENERATE:
        lines.append(f"task: {server.task}")
    if server.adapters:
        lines.append(f"adapters: [{', '.join(map(_text, server.adapters))}]")
    if key_env:
        lines.append(f"api_key: {{env: {_text(key_env)}}}")
    if tokenizer.name is None:
        lines.append("# Prompts are counted with the server's own tokenizer, which the gateway asks it for.")
    elif tokenizer.name != model:
        note = "  # another model's, so sizes are estimates; name your model's if it has one" * tokenizer.is_stand_in
        lines.append(f"tokenizer: {_text(tokenizer.name)}{note}")
    if server.is_router and server.slots and server.kv_tokens:
        lines += [f"max_concurrent_requests: {server.slots}", f"kv_cache: {{tokens: {server.kv_tokens}}}"]
    elif server.slots:
        lines.append(f"# It has {server.slots} slots. The gateway reads that from the server, so it follows a change.")
    names = f"    model_names: [{_text(model)}]  # a request for another of the server's models is refused"
    return [*[names] * server.has_other_models, "    upstream:", *(f"      {line}" for line in lines)]


def _class_limits(server: DiscoveredServer) -> list[str]:
    window = min(server.context_tokens or UNKNOWN_WINDOW_TOKENS, server.kv_tokens or UNKNOWN_WINDOW_TOKENS**2)
    if server.task is not Task.GENERATE:
        total = window * _POOLED_INPUTS
        return ["    backend: main", f"    max_prompt_tokens: {total}  # of all its inputs", "    max_output_tokens: 1"]
    output = max(1, window // 4)
    if server.kind is UpstreamKind.OPENAI:
        output = min(output, _HOSTED_OUTPUT_TOKENS)
    note = "with the reply, the model's window" if server.context_tokens else "the server does not tell its window"
    return [f"    max_prompt_tokens: {window - output}  # {note}", f"    max_output_tokens: {output}"]


def _label(name: str) -> str:
    """As much of a name as a contract takes: printable, on one line, and with nothing like a placeholder."""
    kept = "".join(
        char if char.isprintable() and char not in "{\u2018\u2019\u201c\u201d\u201e" else " " for char in name
    )
    return " ".join(kept.split())[-_MAX_LABEL_CHARS:].strip()


def _text(value: str) -> str:
    """JSON's strings are YAML's too."""
    return json.dumps(value, ensure_ascii=not value.isprintable())
