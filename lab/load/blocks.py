"""Checks that a server's KV blocks come back once its requests have ended."""

import asyncio
import json
import os
import re
from dataclasses import dataclass
from time import monotonic

from kvgate.lab.load import BenchError
from kvgate.lab.load.client.keys import read_key
from kvgate.lab.load.client.survey import fetch
from kvgate.lab.load.client.target import Target, bearing
from kvgate.lab.load.result import Blocks
from kvgate.policies.contract.model import KeySource

WAIT_S = 40.0  # an idle SGLang refreshes its gauges only every 30 s
_POLL_S = 0.25
_ADMIN_KEY = "KVGATE_ADMIN_KEY"
_GAUGES = (
    "vllm:kv_cache_usage_perc",
    "vllm:gpu_cache_usage_perc",
    "sglang:token_usage",
    "llamacpp:requests_processing",  # it has no gauge of KV, and a request holds its slot's
)


@dataclass(frozen=True, slots=True)
class _Reading:
    gauge: str
    value: float


class BlockWatch:
    """`start`, then `watch` while the traffic runs, then `verdict`."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._root = target.url.removesuffix("/v1")
        self._before: _Reading | None = None
        self._trouble = ""
        # kvgate's status is always current. A metric that never moved may be stale, and would prove nothing.
        self._is_live = target.is_kvgate

    async def start(self) -> None:
        self._before = await self._read()

    async def watch(self) -> None:
        while self._before and not self._is_live:
            await asyncio.sleep(_POLL_S)
            now = await self._read()
            self._is_live = now is not None and now.value > self._before.value

    async def verdict(self) -> Blocks:
        before, give_up_s = self._before, monotonic() + WAIT_S
        while before and (now := await self._read()):
            if now.value <= before.value:
                if not self._is_live:
                    return Blocks(None, f"{now.gauge} never rose during the run")
                return Blocks(True, f"{now.gauge} is back at {now.value:g}")
            if monotonic() > give_up_s:
                fact = f"{now.gauge} was {before.value:g} before the run and {now.value:g} {WAIT_S:g} s after it"
                return Blocks(None, f"{fact}, so others are using the server") if before.value else Blocks(False, fact)
            await asyncio.sleep(_POLL_S)
        return Blocks(None, self._trouble)

    async def _read(self) -> _Reading | None:
        try:
            return await (self._read_status() if self._target.is_kvgate else self._read_metrics())
        except BenchError as error:
            self._trouble = str(error)
            return None

    async def _read_status(self) -> _Reading:
        key = read_key(KeySource("env", _ADMIN_KEY)) if _ADMIN_KEY in os.environ else None
        status, page = await fetch(self._target.session, f"{self._root}/kvgate/status", bearing(key))
        try:
            held = sum(int(backend["kv"]["held_blocks"]) for backend in json.loads(page)["backends"].values())
        except (ValueError, TypeError, AttributeError, LookupError):
            advice = f"; set {_ADMIN_KEY} to the gateway's admin key" if status == 401 else " and no count of blocks"
            raise BenchError(f"/kvgate/status gave HTTP {status}{advice}") from None
        return _Reading("held_blocks", held)

    async def _read_metrics(self) -> _Reading:
        _, page = await fetch(self._target.session, f"{self._root}/metrics", bearing(self._target.key_of(None)))
        text = page.decode(errors="replace")
        for gauge in _GAUGES:
            if values := re.findall(rf"^{gauge}(?:\{{.*\}})? +(\d+\.?\d*(?:[eE][+-]?\d+)?)(?: |\r?$)", text, re.M):
                return _Reading(gauge, sum(map(float, values)))
        raise BenchError(
            "/metrics has no gauge of vLLM, SGLang (--enable-metrics) or llama.cpp (--metrics) that counts them"
        )
