"""Real clients, given only a base URL, a key and a model, finish a streamed tool loop or embed some texts.

Prints each run, and then a table of the runs that passed. Exits with 1 if a run through kvgate failed.
docs/reference/clients.md says what to install.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from clients.programs import COMMAND_LINES, EMBEDDERS, LIBRARIES, PACKAGES, Clients, Outcome, Task
from clients.scripted_upstream import scripted_upstream
from harness.serving import free_port, serve, started
from huggingface_hub import snapshot_download

MODEL, EMBEDDING_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
BASELINE = "direct"
SIDES = ["engine", "llama.cpp", BASELINE, "scripted"]

Judge = Callable[[Task, Outcome], str | None]

_SAMPLING = {"temperature": 0.2, "top_p": 0.9}  # as the model's card advises, since the clients state none
_CITIES = ["Lisbon", "Oslo", "Nairobi", "Lima", "Hanoi"]
_MARKUP = re.compile(r'</?tool|<\|\w+\|>|"arguments"|get_weather\(')
_TEMPLATE = Path(__file__).parent / "clients/smollm2.jinja"


def task_of(seed: int) -> Task:
    city, degrees = _CITIES[seed % len(_CITIES)], Random(seed).randrange(11, 40)
    question, weather = f"What is the weather in {city}?", f"{degrees} degrees Celsius and foggy"
    return {
        "city": city,
        "degrees": degrees,
        "question": question,
        "weather": weather,
        "texts": [question, "Déjà vu 🌫"],
    }


def loop_fault(task: Task, outcome: Outcome) -> str | None:
    """A command line reports no cities: only its tool can have read the weather."""
    if "cities" in outcome and set(outcome["cities"]) != {task["city"]}:
        return "the tool did not run for the city"
    if not re.search(rf"\b{task['degrees']} ?(degrees|°)", outcome["answer"]):
        return "the answer lacks the tool's result"
    return "markup leaked into the answer" if _MARKUP.search(outcome["answer"]) else None


def vector_fault(port: int, task: Task, outcome: Outcome) -> str | None:
    """The vectors must be those that the server on `port` gives for the texts themselves."""
    body = json.dumps({"input": task["texts"]}).encode()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/embeddings", body) as reply:
        wanted = [each["embedding"] for each in json.load(reply)["data"]]
    distance = max(math.dist(*pair) for pair in zip(outcome["vectors"], wanted, strict=True))
    return f"a vector is {distance:.2f} from its text's" if distance > 0.01 else None


def gateway(backends: dict[str, Any], max_prompt_tokens: int = 7000) -> AbstractContextManager[int]:
    classes = {"agent": {"max_prompt_tokens": max_prompt_tokens, "max_output_tokens": 1024}}
    return serve({"service": "clients", "backends": backends, "traffic_classes": classes})


def upstream(port: int, kind: str, model: str, **more: str) -> dict[str, Any]:
    return {"upstream": {"kind": kind, "urls": [f"http://127.0.0.1:{port}/v1"], "model": model, **more}}


@contextmanager
def checkpoint() -> Iterator[str]:
    """A folder that links to the model's files, and has the sampling in its generation_config.json."""
    with tempfile.TemporaryDirectory() as folder:
        for file in Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])).iterdir():
            if file.name == "generation_config.json":
                Path(folder, file.name).write_text(json.dumps(json.loads(file.read_text()) | _SAMPLING))
            else:
                Path(folder, file.name).symlink_to(file)
        yield folder


@contextmanager
def llama_server(gguf: Path, *flags: object) -> Iterator[int]:
    port = free_port()
    command = ["llama-server", "--model", str(gguf), "--host", "127.0.0.1", "--port", str(port), "--log-disable"]
    with started([*command, "--metrics", *map(str, flags)], port, "/health", {}):
        yield port


@contextmanager
def routes(side: str, args: argparse.Namespace) -> Iterator[list[tuple[str, int, Judge]]]:
    """Each client of a side, with the port that it calls and the judge of its outcome."""
    if side == "engine":
        with checkpoint() as folder, gateway({"main": {"engine": {"model": folder}}}) as port:
            yield [(client, port, loop_fault) for client in LIBRARIES]
    elif side == "scripted":
        with scripted_upstream() as script, gateway({"main": upstream(script, "openai", MODEL)}, 100_000) as port:
            yield [(client, port, loop_fault) for client in COMMAND_LINES]
    else:
        with ExitStack() as stack:
            flags = ["-c", 8192, "--temp", _SAMPLING["temperature"], "--top-p", _SAMPLING["top_p"]]
            chats = stack.enter_context(llama_server(args.gguf, *flags, "--chat-template-file", _TEMPLATE))
            embeds = stack.enter_context(llama_server(args.embedding_gguf, "--embeddings"))
            judge = partial(vector_fault, embeds)
            if side != BASELINE:
                embedder = upstream(embeds, "llama.cpp", EMBEDDING_MODEL, task="embed", caller_tokenizer=args.cl100k)
                backends = {"main": upstream(chats, "llama.cpp", MODEL), "embedder": embedder}
                chats = embeds = stack.enter_context(gateway(backends))
            yield [(name, chats, loop_fault) for name in LIBRARIES] + [(name, embeds, judge) for name in EMBEDDERS]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", type=Path, required=True, help="of the environment that has the Python clients")
    parser.add_argument("--node-modules", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, required=True, help=f"of {MODEL}")
    parser.add_argument("--embedding-gguf", type=Path, required=True, help=f"of {EMBEDDING_MODEL}")
    parser.add_argument("--cl100k", type=os.path.abspath, required=True, help="a folder with that tokenizer.json")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--clients", nargs="+", choices=PACKAGES, default=list(PACKAGES))
    parser.add_argument("--runs", type=int, default=5, help="for each client on each side")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    clients = Clients(args.python.absolute(), args.node_modules.absolute())
    passes: defaultdict[tuple[str, str], list[bool]] = defaultdict(list)
    for side in args.sides:
        with routes(side, args) as found:
            for (client, port, judge), run in product(found, range(args.runs)):
                if client in args.clients:
                    task = task_of(args.seed + run)
                    outcome = clients.run(client, f"http://127.0.0.1:{port}", task)
                    fault = outcome.get("error") or judge(task, outcome)
                    passes[client, side].append(not fault)
                    print(f"{side}, {client}: {fault or 'passed'}: {outcome.get('answer', '')!r}", flush=True)
    print("\n| Client | Version |", " | ".join(args.sides), "|")
    for client in args.clients:
        keys = [(client, side) for side in args.sides]
        cells = [f"{sum(passes[key])} of {args.runs}" if passes[key] else "" for key in keys]
        print(f"| {client} | {clients.version(client)} |", " | ".join(cells), "|")
    return not all(all(runs) for (_, side), runs in passes.items() if side != BASELINE)


if __name__ == "__main__":
    sys.exit(main())
