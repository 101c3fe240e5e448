"""The gateway's CPU time for a request on each API, beside that for the same request as a chat.

The upstream answers at once. The long request is a later turn of an agent's session: 50 tools, a history of about
100,000 tokens that the gateway has seen, and one new message. The APIs take turns, and each figure is the median of the
rounds.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from http.client import HTTPConnection
from itertools import count
from math import inf
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

import psutil
from harness.serving import free_port, serve_command, started

from kvgate.policies.contract.model import DEFAULT_MODEL

TARGET = 1.2  # times a chat's
LATER_TURN_MS = 3.0
CHAT = "/v1/chat/completions"
_NEW = "NEW_TEXT"  # where each request differs from the last
_STEP_CHARS = 4300  # of a tool's result; with its call, about a thousand tokens of English
_numbers = count()


class Step(NamedTuple):
    """One round of an agent's loop."""

    call_id: str
    remark: str
    tool: str
    arguments: dict[str, Any]
    result: str


class Task(NamedTuple):
    system: str
    tools: list[dict[str, Any]]  # name, description and parameters
    steps: list[Step]
    question: str


def agent_task(rng: Random, text: str, steps: int, tools: int) -> Task:
    def prose(chars: int) -> str:
        start = rng.randrange(len(text) - chars)
        return text[start : start + chars]

    def tool(index: int) -> dict[str, Any]:
        fields = {name: {"type": "string", "description": prose(60)} for name in ("path", "pattern", "mode")}
        parameters = {"type": "object", "properties": fields, "required": ["path"]}
        return {"name": f"tool_{index}", "description": prose(300), "parameters": parameters}

    calls = [(f"call_{at:024}", prose(150), "tool_0", {"path": prose(20)}) for at in range(steps)]
    history = [Step(*call, prose(_STEP_CHARS)) for call in calls]
    question = f"{_NEW} {prose(10 + 10 * steps)}"
    return Task(prose(50 + 50 * steps), [tool(index) for index in range(tools)], history, question)


def as_chat(task: Task) -> dict[str, Any]:
    messages: list[Any] = [{"role": "system", "content": task.system}]
    for step in task.steps:
        function = {"name": step.tool, "arguments": json.dumps(step.arguments)}
        call = {"id": step.call_id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": step.remark, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": step.call_id, "content": step.result})
    tools = [{"type": "function", "function": tool} for tool in task.tools]
    return {"messages": [*messages, {"role": "user", "content": task.question}], "tools": tools, "max_tokens": 500}


def as_response(task: Task) -> dict[str, Any]:
    items: list[Any] = []
    for step in task.steps:
        call = {"call_id": step.call_id, "name": step.tool, "arguments": json.dumps(step.arguments)}
        remark = [{"type": "output_text", "text": step.remark}]
        items.append({"type": "message", "role": "assistant", "content": remark})
        items.append({"type": "function_call", **call})
        items.append({"type": "function_call_output", "call_id": step.call_id, "output": step.result})
    items.append({"role": "user", "content": task.question})
    tools = [{"type": "function", **tool} for tool in task.tools]
    return {"instructions": task.system, "input": items, "tools": tools, "max_output_tokens": 500}


def as_message(task: Task) -> dict[str, Any]:
    messages: list[Any] = []
    for step in task.steps:
        call = {"type": "tool_use", "id": step.call_id, "name": step.tool, "input": step.arguments}
        result = {"type": "tool_result", "tool_use_id": step.call_id, "content": step.result}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": step.remark}, call]})
        messages.append({"role": "user", "content": [result]})
    messages.append({"role": "user", "content": task.question})
    tools = [{"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in task.tools]
    return {"system": task.system, "messages": messages, "tools": tools, "max_tokens": 500}


GENERATING = {CHAT: as_chat, "/v1/responses": as_response, "/v1/messages": as_message}


def text_bodies(texts: list[str]) -> dict[str, dict[str, Any]]:
    """The same texts on each API, all new to the gateway."""
    texts = [f"{_NEW} {text}" for text in texts]
    return {
        CHAT: {"messages": [{"role": "user", "content": text} for text in texts], "max_tokens": 500},
        "/v1/embeddings": {"model": "embedder", "input": texts, "encoding_format": "base64"},
        "/v1/rerank": {"model": "ranker", "query": "When does the tide turn?", "documents": texts},
    }


def cases(seed: int, text: str) -> dict[str, dict[str, dict[str, Any]]]:
    """Each case's bodies, by route."""
    short, long = agent_task(Random(seed), text, steps=0, tools=0), agent_task(Random(seed), text, steps=100, tools=50)
    found = {
        f"{size}, {'streamed' if stream else 'whole'}": {
            path: body(task) | {"stream": stream} for path, body in GENERATING.items()
        }
        for size, task in (("Short", short), ("Later turn", long))
        for stream in (False, True)
    }
    return found | {"One text": text_bodies([short.system]), "Long texts": text_bodies([s.result for s in long.steps])}


def contract(url: str, args: argparse.Namespace) -> dict[str, Any]:
    mock = {"kind": "openai", "urls": [url], "tokenizer": args.tokenizer, "model": "instant"}
    tasks = {"main": "generate", "embedder": "embed", "ranker": "rerank"}
    budgets = {"p95_ttft_ms": 60_000, "p95_tpot_ms": 2000}
    upstreams = {name: mock | {"task": task} for name, task in tasks.items()}
    upstreams["main"] |= {"kind": args.kind, "kv_cache": {"tokens": 1 << 21}}
    return {
        "service": "overhead",
        "backends": {name: {"upstream": upstream} for name, upstream in upstreams.items()},
        "traffic_classes": {"any": {"max_prompt_tokens": args.max_prompt_tokens, "max_output_tokens": 500, **budgets}},
    }


def asker(connection: HTTPConnection, path: str, body: Mapping[str, Any]) -> Callable[[], None]:
    parts = json.dumps({"model": "main", **body}).encode().split(_NEW.encode())

    def ask() -> None:
        connection.request("POST", path, (b"Question %d." % next(_numbers)).join(parts))
        reply = connection.getresponse()
        content = reply.read()
        if reply.status != 200 or b'"error":{' in content.replace(b" ", b""):
            raise SystemExit(f"{path} failed: {content[:500]!r}")

    return ask


def cpu_ms(gateway: psutil.Process, ask: Callable[[], None], seconds: float) -> float:
    """For one request, in all the gateway's threads."""
    before_s, until_s, asked = sum(gateway.cpu_times()[:2]), time.perf_counter() + seconds, 0
    while time.perf_counter() < until_s:
        ask()
        asked += 1
    return 1000 * (sum(gateway.cpu_times()[:2]) - before_s) / asked


def compare(
    gateway: psutil.Process, asks: Mapping[str, Callable[[], None]], most_ms: float, args: argparse.Namespace
) -> bool:
    times_ms = defaultdict(list)
    for ask in asks.values():
        cpu_ms(gateway, ask, args.seconds / 4)
    for _ in range(args.rounds):
        for path, ask in asks.items():
            times_ms[path].append(cpu_ms(gateway, ask, args.seconds))
    ratios = {path: median(map(float.__truediv__, each, times_ms[CHAT])) for path, each in times_ms.items()}
    missed = [path for path, ratio in ratios.items() if ratio > TARGET or median(times_ms[path]) >= most_ms]
    for path, ratio in ratios.items():
        verdict = "MISSED" if path in missed else ""
        print(f"  {path:<22}{median(times_ms[path]):8.2f} ms  {ratio:.2f} times a chat  {verdict}".rstrip(), flush=True)
    return not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=1.5, help="of each turn")
    add("--rounds", type=int, default=5)
    add("--seed", type=int, default=1)
    add("--tokenizer", default=DEFAULT_MODEL)
    add("--kind", default="vllm", help="of upstream")
    add("--text", type=Path, default=Path(__file__).parent / "english.txt", help="from which the messages are cut")
    add("--max-prompt-tokens", type=int, default=200_000, help="of the traffic class")
    add("--only", default="", help="the cases whose names begin so")
    args = parser.parse_args()

    with ExitStack() as stack:
        folder, mock_port, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port(), free_port()
        mock = [sys.executable, str(Path(__file__).parent / "harness/instant_upstream.py"), str(mock_port)]
        stack.enter_context(started(mock, mock_port, "/", {}))
        command = serve_command(contract(f"http://127.0.0.1:{mock_port}/v1", args), port, folder)
        gateway = stack.enter_context(started(command, port, "/ready", {}))
        connection, is_met = HTTPConnection("127.0.0.1", port), True
        for name, bodies in cases(args.seed, args.text.read_text(encoding="utf-8")).items():
            if name.lower().startswith(args.only.lower()):
                most_ms = LATER_TURN_MS if name.startswith("Later turn") else inf
                print(name + f" (target: under {most_ms:g} ms)" * (most_ms < inf))
                asks = {path: asker(connection, path, body) for path, body in bodies.items()}
                is_met &= compare(gateway, asks, most_ms, args)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
