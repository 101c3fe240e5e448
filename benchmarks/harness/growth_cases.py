"""The work that growth.py measures. Each case prepares itself at a scale of 1 or 10, and yields what is to be timed."""

import asyncio
import gzip
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from harness.hardware import HARDWARE
from harness.serving import free_port
from kvgate.engine.scheduling.prefix import block_keys
from kvgate.engine.text.tokenizer import Tokenizer, load_tokenizer
from kvgate.gateway.http.routes import build_router
from kvgate.gateway.prompts.truncation import truncate_chat
from kvgate.gateway.service import Gateway, GatewayOptions
from kvgate.lab.profiling.profile_file import read_profile
from kvgate.lab.simulator import Hardware, SimulatedRequest, Simulation
from kvgate.lab.traffic import Arrival, TrafficError, open_traffic
from kvgate.policies.admission.controller import MAX_WAITING
from kvgate.policies.contract.load import check_file, check_text, parse_contract
from kvgate.policies.contract.model import DEFAULT_MODEL, PromptStrategy
from kvgate.policies.feasibility import feasibility_findings

Work = Iterator[Callable[[], object]]

# At a scale of 1.
TENANTS, CLASSES, WAITERS, PROMPT_TOKENS = 1000, 20, 1000, 12_800
_REQUESTS = 1000
_MIB = 1 << 20
_DAY_MS = 86_400_000
_BENCHMARKS = Path(__file__).parents[1]


class Case(NamedTuple):
    work_ratio: int  # 1 where the same work is done in a larger setting
    prepare: Callable[[int], AbstractContextManager[Callable[[], object]]]


def _contract(scale: int, head: str = "service: growth") -> str:
    """Every class has budgets of its own, and every tenant a key, a plan and a quota."""
    lines = [head, "plans: {paid: {quotas: {requests_per_minute: 1000000, tokens_per_day: 1000000000}}}"]
    lines.append("traffic_classes:")
    for index in range(CLASSES * scale):
        priority, budgets = ("high", "normal", "low")[index % 3], f"p95_ttft_ms: {60_000 + index}"
        sizes = "max_prompt_tokens: 2000, max_output_tokens: 500"
        lines.append(f"  c{index}: {{{sizes}, priority: {priority}, {budgets}, p95_tpot_ms: {2000 + index}}}")
    lines.append("tenants:")
    for index in range(TENANTS * scale):
        lines += [f"  t{index}:", f"    api_keys: [{{sha256: {sha256(b't%d' % index).hexdigest()}}}]"]
        lines += ["    plan: paid", "    quotas: {tokens_per_minute: 1000000}"]
    return "\n".join(lines)


@contextmanager
def _validating(scale: int) -> Work:
    text, profile = _contract(scale), read_profile(_BENCHMARKS.parent / "examples/planning/llama-2-70b-4xh100.json")
    yield lambda: check_text(text, review=lambda read: feasibility_findings(read, {"default": profile})).unwrap()


class _Served:
    """A whole gateway in this process, called as an ASGI app, before an upstream that answers at once."""

    def __init__(self, scale: int, stack: ExitStack) -> None:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        command = [sys.executable, str(_BENCHMARKS / "harness/instant_upstream.py"), str(port)]
        stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        upstream = {"kind": "openai", "urls": [f"http://127.0.0.1:{port}/v1"], "model": "m", "tokenizer": DEFAULT_MODEL}
        head = f"service: growth\nstate: {{dir: {folder}}}\nbackends: {json.dumps({'main': {'upstream': upstream}})}"
        (path := folder / "contract.yaml").write_text(_contract(scale, head))
        self._scale, self._gateway = scale, Gateway(path, GatewayOptions(request_log=folder / "requests.jsonl"))
        self._app, self._run = build_router(self._gateway), stack.enter_context(asyncio.Runner()).run
        running = AsyncExitStack()
        self._run(running.enter_async_context(self._gateway.running()))
        stack.callback(lambda: self._run(running.aclose()))
        self._wait_for(lambda: any(state.up for state in self._gateway.dispatcher.states().values()))
        self._wait_for(self._gateway.loading_over.is_set)

    def reload(self) -> None:
        assert self._gateway.file is not None
        self._gateway.file.ask_for_reload()
        self._wait_for(lambda: self._gateway.last_reload)

    def chat(self, requests: int = _REQUESTS) -> None:
        """The tenants take turns, and each keeps to one class."""
        for index in range(requests):
            tenant = index * 7 % (TENANTS * self._scale)
            body = {"model": f"c{tenant % (CLASSES * self._scale)}", "messages": [{"role": "user", "content": "Hi"}]}
            self._run(self._call("POST", "/v1/chat/completions", f"t{tenant}", json.dumps(body).encode()))

    def read(self, path: str) -> None:
        self._run(self._call("GET", path))

    def send_too_much(self, *pieces: bytes) -> None:
        self._run(self._call("POST", "/v1/completions", "t0", *pieces, statuses=(400, 413)))

    async def _call(
        self, method: str, path: str, key: str = "", *body: bytes, statuses: Container[int] = (200,)
    ) -> None:
        headers = [(b"host", b"127.0.0.1"), *([(b"authorization", f"Bearer {key}".encode())] if key else [])]
        scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": headers}
        inbox, sent = asyncio.Queue[Any](), asyncio.Queue[Any]()
        for number, piece in enumerate(body, 1):
            inbox.put_nowait({"type": "http.request", "body": piece, "more_body": number < len(body)})
        await self._app(scope | {"client": ("127.0.0.1", 1), "server": ("127.0.0.1", 1)}, inbox.get, sent.put)
        if sent.get_nowait()["status"] not in statuses:
            raise RuntimeError(f"{path} failed: {sent.get_nowait()}")

    def _wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._run(asyncio.sleep(0.05))


@contextmanager
def _reloading(scale: int) -> Work:
    with ExitStack() as stack:
        yield _Served(scale, stack).reload


@contextmanager
def _serving(path: str | None, scale: int) -> Work:
    with ExitStack() as stack:
        served = _Served(scale, stack)
        served.chat(10 * CLASSES * scale)
        yield served.chat if path is None else lambda: [served.read(path) for _ in range(3)]


@contextmanager
def _refusing_bodies(scale: int) -> Work:
    """One far over the limit on bytes, and one that is within it but would be many times as large once parsed."""
    flood, crowded = [bytes(_MIB)] * 100 * scale, b'{"stop": [%b{}]}' % (b"{}," * 2 * _MIB)
    with ExitStack() as stack:
        served = _Served(1, stack)
        yield lambda: (served.send_too_much(*flood), served.send_too_much(crowded))


@contextmanager
def _refusing_files(scale: int) -> Work:
    def refuse() -> None:
        assert check_file(contract).contract is None
        try:
            open_traffic(trace)
        except TrafficError:
            return
        raise RuntimeError("the trace was read")

    with tempfile.TemporaryDirectory() as folder:
        contract, trace = Path(folder, "contract.yaml"), Path(folder, "trace.csv")
        with contract.open("wb") as file:
            file.truncate(1000 * _MIB * scale)
        row = gzip.compress(b'"%b\n",' % (b"1" * 1000) * 1000) * 1000 * scale
        trace.write_bytes(gzip.compress(b"time,prompt_tokens,output_tokens\n") + row)
        yield refuse


_QUEUE_CONTRACT = f"""
service: growth
traffic_classes:
  soon: {{max_prompt_tokens: 200000, max_output_tokens: 500, p95_ttft_ms: {_DAY_MS // 2}}}
  later: {{max_prompt_tokens: 200000, max_output_tokens: 500, p95_ttft_ms: {_DAY_MS}}}
"""


class _Queue:
    """The server's own admission and scheduler in virtual time. Requests of one size tie, which is the hardest case."""

    def __init__(self, tenants: int) -> None:
        hardware = Hardware(HARDWARE.costs, replace(HARDWARE.capacity, step_sequences=8))
        self._simulation = Simulation(parse_contract(_QUEUE_CONTRACT), {"default": hardware})
        self._tenants = tenants
        self._attempts: list[SimulatedRequest] = []

    def admit(self, requests: int) -> None:
        clock = self._simulation.clock
        for index in range(len(self._attempts), len(self._attempts) + requests):
            name, tenant = ("soon", "later")[index % 2], f"t{index % self._tenants}"
            self._attempts.append(self._simulation.add(Arrival(index / 10**7, 100, 2, 2, name, tenant, _DAY_MS)))
        clock.run(len(self._attempts) / 10**7)

    def cancel(self) -> None:
        for attempt in Random(0).sample(self._attempts, len(self._attempts)):
            assert attempt.admission is not None
            self._simulation.dispatcher.release(attempt.admission)

    def drain(self) -> None:
        self._simulation.clock.run()
        if not all(attempt.finish for attempt in self._attempts):
            raise RuntimeError("some waiters were never served")


@contextmanager
def _waiting(action: str, each_its_own_tenant: bool, scale: int) -> Work:
    queue = _Queue(WAITERS * scale if each_its_own_tenant else 1)
    if action == "admit":
        yield partial(queue.admit, WAITERS * scale)
    else:
        queue.admit(WAITERS * scale)
        yield getattr(queue, action)


@contextmanager
def _overflowing(scale: int) -> Work:
    queue = _Queue(TENANTS * scale)
    queue.admit(MAX_WAITING + 100)
    yield partial(queue.admit, _REQUESTS)


def _english(tokenizer: Tokenizer, tokens: int) -> str:
    text = (_BENCHMARKS / "english.txt").read_text(encoding="utf-8")
    chars = tokens * len(text) // len(tokenizer.encode(text))
    return (text * (chars // len(text) + 1))[:chars]


@contextmanager
def _reading(strategy: PromptStrategy | None, scale: int) -> Work:
    tokenizer = load_tokenizer(DEFAULT_MODEL)
    text = _english(tokenizer, PROMPT_TOKENS * scale)
    turns = [text[start : start + 400] for start in range(0, len(text), 400)]
    chat = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    if strategy is None:
        yield lambda: (tokenizer.encode(text), tokenizer.encode_chat(chat, b"scope"))
    else:
        tokens = tokenizer.encode_chat(chat)
        yield partial(truncate_chat, chat, tokens, tokenizer.encode_chat, strategy, len(tokens) // 2)


@contextmanager
def _hashing(scale: int) -> Work:
    tokens = list(range(PROMPT_TOKENS * scale))
    yield lambda: sum(len(block_keys(b"%d" % scope, tokens)) for scope in range(50))


@contextmanager
def _scheduling(scale: int) -> Work:
    """Ten prompts in turn, each of which fills the window and is read 512 tokens a step."""
    tokens = PROMPT_TOKENS * scale
    capacity = replace(HARDWARE.capacity, context_tokens=tokens + 2, total_blocks=tokens // 4, step_tokens=512)
    simulation = Simulation(parse_contract(_QUEUE_CONTRACT), {"default": Hardware(HARDWARE.costs, capacity)})

    def schedule() -> None:
        if not all(attempt.finish for attempt in simulation.run(Arrival(1000.0 * n, tokens, 2, 2) for n in range(10))):
            raise RuntimeError("a prompt was never served")

    yield schedule


CASES = {
    "Contract: load and validate": Case(10, _validating),
    "Contract: reload": Case(10, _reloading),
    "Contract: 1,000 requests": Case(1, partial(_serving, None)),
    "Contract: 3 scrapes of /metrics": Case(10, partial(_serving, "/metrics")),
    "Contract: 3 reads of /kvgate/status": Case(10, partial(_serving, "/kvgate/status")),
    **{
        f"Waiters of {'a tenant each' if many else 'one tenant'}: {action}": Case(10, partial(_waiting, action, many))
        for many in (False, True)
        for action in ("admit", "cancel", "drain")
    },
    "Waiters: 1,000 arrivals at a full queue": Case(1, _overflowing),
    "Prompt: tokenize": Case(10, partial(_reading, None)),
    **{f"Prompt: {strategy}": Case(10, partial(_reading, strategy)) for strategy in PromptStrategy},
    "Prompt: hash 50 times": Case(10, _hashing),
    "Prompt: schedule 10": Case(10, _scheduling),
    "Refuse: a body of 100 MiB, and a crowded one": Case(1, _refusing_bodies),
    "Refuse: a contract and a trace's row of 1 GB": Case(1, _refusing_files),
}
