"""A batch job's throughput on an otherwise idle engine, over that of the same requests sent directly.

The direct requests are tried at several concurrencies, and the best counts. Job and direct runs take turns, with
fresh prompts of the same lengths, so that neither has the other's cache. A job is timed from its upload to its
downloaded output.
"""

import argparse
import asyncio
import json
import statistics
import time
from random import Random
from typing import Any

import aiohttp
from harness.serving import random_prompt, serve
from openai import OpenAI

ENDPOINT = "/v1/completions"
HOUR_MS = 3_600_000
# No budget, so that nothing holds the direct requests back.
CONTRACT = {
    "service": "batch-jobs",
    "traffic_classes": {"any": {"max_prompt_tokens": 2048, "max_output_tokens": 256, "max_queue_ms": HOUR_MS}},
}


def requests(count: int, prompt_tokens: tuple[int, int], output_tokens: tuple[int, int]) -> list[dict[str, Any]]:
    lengths, words = Random(1), Random()
    greedy = {"temperature": 0, "ignore_eos": True}
    sizes = [(lengths.randint(*prompt_tokens), lengths.randint(*output_tokens)) for _ in range(count)]
    return [{"prompt": random_prompt(words, prompt), "max_tokens": output, **greedy} for prompt, output in sizes]


def client_of(port: int) -> OpenAI:
    return OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", default_headers={"X-Tenant-Id": "jobs"})


def start_job(client: OpenAI, bodies: list[dict[str, Any]]) -> str:
    lines = ({"custom_id": str(n), "method": "POST", "url": ENDPOINT, "body": body} for n, body in enumerate(bodies))
    file = client.files.create(file=("input.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=ENDPOINT, completion_window="24h").id


def as_a_job(port: int, bodies: list[dict[str, Any]]) -> float:
    """Tokens a second, prompts included."""
    client, started_s = client_of(port), time.perf_counter()
    batch_id = start_job(client, bodies)
    while (batch := client.batches.retrieve(batch_id)).status in ("validating", "in_progress", "finalizing"):
        time.sleep(0.2)
    if batch.request_counts.completed != len(bodies):
        raise SystemExit(f"the job did not complete: {batch}")
    client.files.content(batch.output_file_id).read()
    return batch.usage.total_tokens / (time.perf_counter() - started_s)


async def directly(port: int, bodies: list[dict[str, Any]], concurrency: int) -> float:
    started_s, left = time.perf_counter(), iter(bodies)

    async def caller(session: aiohttp.ClientSession) -> int:
        tokens = 0
        for body in left:
            async with session.post(f"http://127.0.0.1:{port}{ENDPOINT}", json=body, raise_for_status=True) as reply:
                tokens += (await reply.json())["usage"]["total_tokens"]
        return tokens

    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=patience) as session:
        tokens = sum(await asyncio.gather(*(caller(session) for _ in range(concurrency))))
    return tokens / (time.perf_counter() - started_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--prompt-tokens", type=int, nargs=2, default=(48, 160), metavar=("LEAST", "MOST"))
    parser.add_argument("--output-tokens", type=int, nargs=2, default=(16, 48), metavar=("LEAST", "MOST"))
    parser.add_argument("--concurrency", type=int, nargs="+", default=[16, 64, 200])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engine", type=json.loads, default={}, help="the contract's `engine` keys, as JSON")
    args = parser.parse_args()

    def fresh(count: int = args.lines) -> list[dict[str, Any]]:
        return requests(count, args.prompt_tokens, args.output_tokens)

    speeds: dict[int | str, list[float]] = {way: [] for way in ("job", *args.concurrency)}
    with serve(CONTRACT | {"backends": {"default": {"engine": args.engine}}}) as port:
        asyncio.run(directly(port, fresh(4), 4))
        for way in [*speeds] * args.rounds:
            speed = as_a_job(port, fresh()) if isinstance(way, str) else asyncio.run(directly(port, fresh(), way))
            speeds[way].append(round(speed, 1))
    medians = {way: statistics.median(each) for way, each in speeds.items()}
    best = max(args.concurrency, key=medians.__getitem__)
    share = round(medians["job"] / medians[best], 3)
    print(json.dumps({"tokens_per_second": speeds, "best_concurrency": best, "job_over_best_direct": share}))


if __name__ == "__main__":
    main()
