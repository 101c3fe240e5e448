"""The closed-loop workloads, and how one is timed against a server."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from random import Random
from typing import NamedTuple

from harness.serving import complete, random_prompt

_GIVE_UP_S = 900


class Workload(NamedTuple):
    requests: int
    streams: int  # requests in flight at once
    shared_tokens: int  # with which every prompt begins
    own_tokens: int
    output_tokens: int  # of each choice
    options: Mapping[str, float] = {}  # more fields for a request, which is greedy without them

    @property
    def choices(self) -> int:
        return int(self.options.get("n", 1))

    @property
    def kv_tokens(self) -> int:
        """At most, with nothing shared."""
        return self.streams * self.choices * (self.shared_tokens + self.own_tokens + self.output_tokens)

    @property
    def counted_tokens(self) -> int:
        """Output tokens, unless the work is all prompt."""
        if self.output_tokens == 1:
            return self.requests * (self.shared_tokens + self.own_tokens)
        return self.requests * self.choices * self.output_tokens


_BATCH = Workload(requests=16, streams=16, shared_tokens=0, own_tokens=64, output_tokens=96)
STANDARD = {
    "single": Workload(requests=2, streams=1, shared_tokens=0, own_tokens=64, output_tokens=128),
    "batch": _BATCH,
    "prefill": Workload(requests=4, streams=4, shared_tokens=0, own_tokens=1024, output_tokens=1),
    "prefix": Workload(requests=16, streams=8, shared_tokens=1024, own_tokens=32, output_tokens=32),
    "long": Workload(requests=4, streams=4, shared_tokens=0, own_tokens=2048, output_tokens=64),
}
WORKLOADS = STANDARD | {
    "top-p": _BATCH._replace(options={"temperature": 0.8, "top_p": 0.9}),
    "logprobs": _BATCH._replace(options={"logprobs": 5}),
    "choices": _BATCH._replace(requests=4, streams=4, own_tokens=250, options={"n": 4, "temperature": 1}),
    "context": Workload(requests=1, streams=1, shared_tokens=0, own_tokens=8000, output_tokens=128),
}


class Endpoint(NamedTuple):
    host: str
    port: int
    model: str


class NotServedError(Exception):
    """A rate means nothing unless the server did all the work."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def tokens_per_second(endpoint: Endpoint, workload: Workload, seed: str) -> float:
    """One seed gives every server the same prompts. A seed that a server has seen would hit its prefix cache."""
    rng = Random(seed)
    shared = random_prompt(rng, workload.shared_tokens)
    prompts = [shared + random_prompt(rng, workload.own_tokens) for _ in range(workload.requests)]
    return workload.counted_tokens / asyncio.run(_seconds(endpoint, workload, prompts))


async def _seconds(endpoint: Endpoint, workload: Workload, prompts: list[list[int]]) -> float:
    (host, port, model), asked = endpoint, workload.choices * workload.output_tokens
    send = partial(complete, port, headers={"X-Tenant-Id": "bench"}, host=host, model=model, more=workload.options)

    async def stream() -> None:
        while prompts:
            prompt = prompts.pop()
            reply = await send(prompt, workload.output_tokens, hang_up_after_s=_GIVE_UP_S)
            if (reply.status, reply.prompt_tokens, reply.output_tokens) != (200, len(prompt), asked):
                raise NotServedError(
                    f"asked for {asked} tokens after a prompt of {len(prompt)}, it answered with status {reply.status} "
                    f"and {reply.output_tokens} tokens after {reply.prompt_tokens}",
                    reply.status,
                )

    started_s = time.perf_counter()
    await asyncio.gather(*(stream() for _ in range(workload.streams)))
    return time.perf_counter() - started_s
