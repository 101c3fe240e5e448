"""The test that llm-d publishes: a few chats a second beside a flood of batch requests, here a batch job.

Full throughput is that of the same traffic with no budgets. Both are counted from the step log, once the flood has
filled the engine, and the job is then cancelled.
"""

import asyncio
import json
import time
from random import Random

import aiohttp
from harness.attainment import admitting_all, percentile
from harness.results import Results
from harness.serving import offer, random_prompt

from gpu_check.server import CHAT, TOP_P, Server, scaled, serving
from gpu_check.sizes import Sizes
from kvgate.lab.traffic import SteadySource, generate

CLASSES = {"chat": CHAT}
CHATS = SteadySource("chat", 4, (280, 280), (128, 128))
FLOOD = SteadySource("chat", 0, (770, 770), (256, 256))
_ENDPOINT = "/v1/completions"


def run(sizes: Sizes, results: Results) -> None:
    with serving(sizes, results, "flood", admitting_all(CLASSES)) as server:
        full, ttft_s = asyncio.run(_flood(sizes, server, seed=1))
        results.show("with no budgets", f"{full:,.0f} tokens/s; chats' p99 TTFT {1e3 * ttft_s:,.0f} ms")
        server.enforce(CLASSES)
        rate, ttft_s = asyncio.run(_flood(sizes, server, seed=2))
        results.show("under the contract, chats' p99 TTFT", f"{1e3 * ttft_s:,.0f} ms", "under 300", ttft_s < 0.3)
        results.show("  throughput", f"{rate:,.0f} tokens/s, {rate / full:.1%} of full", "90%", rate >= 0.9 * full)
        server.show_forecasts(results)


async def _flood(sizes: Sizes, server: Server, seed: int) -> tuple[float, float]:
    """Prompt and output tokens a second, and the chats' p99 TTFT, in which one that is not served is endless."""
    line, rng = scaled(FLOOD, sizes), Random(seed)
    body = {"max_tokens": line.output_tokens[0], "ignore_eos": True, **TOP_P}
    bodies = (body | {"prompt": random_prompt(rng, line.prompt_tokens[0])} for _ in range(sizes.flood_requests))
    lines = ({"custom_id": str(n), "method": "POST", "url": _ENDPOINT, "body": body} for n, body in enumerate(bodies))
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", "\n".join(map(json.dumps, lines)).encode(), filename="flood.jsonl")

    async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}", raise_for_status=True) as session:

        async def call(method: str, path: str, **content: object) -> dict:
            async with session.request(method, path, **content) as reply:
                return await reply.json()

        file = await call("POST", "/v1/files", data=form)
        job = {"input_file_id": file["id"], "endpoint": _ENDPOINT, "completion_window": "24h"}
        path = f"/v1/batches/{(await call('POST', '/v1/batches', json=job))['id']}"
        filling_s, seconds = sizes.seconds / 2, 2 * sizes.seconds
        started_s = time.time() + filling_s
        timings = await offer(server.port, generate([scaled(CHATS, sizes)], filling_s + seconds, seed), TOP_P)
        await asyncio.sleep(started_s + seconds - time.time())
        if (job := await call("GET", path))["status"] == "failed" or job["request_counts"]["failed"]:
            raise SystemExit(f"the job failed: {job}")
        if job["status"] in ("validating", "in_progress"):
            await call("POST", f"{path}/cancel")

    # A fast card may finish the job early, and the chats alone would then count as the flood's throughput.
    steps = server.steps(started_s, started_s + seconds)
    fullest = max(step["decodes"] for step in steps)
    end = max(at for at, step in enumerate(steps) if 2 * step["decodes"] >= fullest) + 1
    tokens = sum(step["prefill_tokens"] + step["decodes"] for step in steps[:end])
    ttft_s = percentile([timing.first_token_s or float("inf") for timing in timings], 0.99)
    return tokens / (steps[end - 1]["ended_at"] - started_s), ttft_s
