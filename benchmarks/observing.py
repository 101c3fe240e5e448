"""`mode: observe` in front of a running server, beside the server alone, below its capacity and far above it.

The contract is the one that `kvgate init` writes, with a budget and a limit that would refuse and cut much of the
traffic. The same greedy chats go to the server alone and through the gateway. A server whose arithmetic depends on its
batch does not always repeat itself, so it is also compared with a second run of its own, at slightly other times. Turn
its prompt cache off.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

import aiohttp
import yaml
from harness.results import Results, add_run_arguments
from harness.serving import serve

from kvgate.policies.attainment import p95_ms

_WORDS = (Path(__file__).parent / "english.txt").read_text().split()
_CAPACITY_REQUESTS = 24
_JITTER_S = 0.02  # enough to put a request into another of the server's steps, as any proxy may
_BUDGET_IN_REQUESTS = 6  # the TTFT budget, in the time that the server takes for each request at capacity


class Reply(NamedTuple):
    status: int
    choice: tuple[str, str] | None  # its text and its finish reason
    took_s: float


def chat(rng: Random, model: str) -> dict[str, Any]:
    text = " ".join(rng.choices(_WORDS, k=rng.randint(20, 250)))
    messages = [{"role": "user", "content": f"{text}\nWrite a story with these words."}]
    return {"model": model, "messages": messages, "temperature": 0, "max_tokens": rng.randint(8, 64)}


async def offer(url: str, timed: list[tuple[float, dict[str, Any]]]) -> list[Reply]:
    """Open loop."""
    connector, no_timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=no_timeout) as session:

        async def ask(at_s: float, body: dict[str, Any]) -> Reply:
            await asyncio.sleep(at_s)
            sent_s = time.perf_counter()
            async with session.post(f"{url}/chat/completions", json=body) as response:
                choice = (await response.json()).get("choices", [None])[0]
            said = choice and (choice["message"]["content"], choice["finish_reason"])
            return Reply(response.status, said, time.perf_counter() - sent_s)

        return await asyncio.gather(*(ask(*each) for each in timed))


def observed(url: str, budget_ms: int, timed: list[tuple[float, dict[str, Any]]]) -> tuple[list[Reply], list[Any]]:
    """The replies and the log of a gateway that starts with no knowledge of the server's speed."""
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch) / "kvgate.yaml"
        subprocess.run([sys.executable, "-m", "kvgate.cli", "init", written, "--upstream", url], check=True, stdout=2)
        tight = {"chat": {"max_prompt_tokens": 1024, "max_output_tokens": 56, "p95_ttft_ms": budget_ms}}
        with serve(yaml.safe_load(written.read_text()) | {"traffic_classes": tight}, folder=Path(scratch)) as port:
            replies = asyncio.run(offer(f"http://127.0.0.1:{port}/v1", timed))
        return replies, [json.loads(line) for line in (Path(scratch) / "requests.jsonl").read_text().splitlines()]


def agreeing(replies: list[Reply], others: list[Reply]) -> int:
    return sum(one.choice == other.choice for one, other in zip(replies, others, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the server's base, such as http://127.0.0.1:8080/v1")
    parser.add_argument("--model", default="any")
    parser.add_argument("--loads", type=float, nargs="+", default=[0.5, 2], help="as multiples of its capacity")
    add_run_arguments(parser, seconds=30)
    args = parser.parse_args()
    results, rng = Results(args.output, "observing"), Random(0)
    at_once = asyncio.run(offer(args.url, [(0, chat(rng, args.model)) for _ in range(_CAPACITY_REQUESTS)]))
    per_second = _CAPACITY_REQUESTS / max(reply.took_s for reply in at_once)
    budget_ms = round(1000 * _BUDGET_IN_REQUESTS / per_second)
    results.show("capacity", f"{per_second:.2f} requests a second; TTFT budget {budget_ms} ms")

    for load, seed in [(load, seed) for load in args.loads for seed in args.seeds]:
        rng, count = Random(f"{load} {seed}"), round(load * per_second * args.seconds)
        timed = [(rng.uniform(0, args.seconds), chat(rng, args.model)) for _ in range(count)]
        through, log = observed(args.url, budget_ms, timed)  # first, so that the server's cache is cold for it
        jittered = [(at_s + rng.uniform(0, _JITTER_S), body) for at_s, body in timed]
        alone, again = asyncio.run(offer(args.url, timed)), asyncio.run(offer(args.url, jittered))
        name, refused = f"{load:g}x, seed {seed}", sum(reply.status != 200 for reply in through)
        results.show(f"{name}: refused", f"{refused} of {count}", "0", not refused)
        same, repeats = agreeing(through, alone), agreeing(again, alone)
        target = "all" if repeats == count else ""
        results.show(f"{name}: same reply as alone", f"{same}; its own second run, {repeats}", target, same == count)
        times = [p95_ms(reply.took_s for reply in replies) for replies in (through, alone)]
        results.show(f"{name}: p95 time to the whole reply", "{:,.0f} ms; alone, {:,.0f} ms".format(*times))
        ratios = [line["time_to_first_token"] / line["forecast_ttft"] for line in log if line["time_to_first_token"]]
        close = sum(0.5 <= ratio <= 2 for ratio in ratios) / len(ratios)
        results.show(f"{name}: TTFT over its forecast", f"median {median(ratios):.2f}; {close:.0%} within 2x")
        late = {line["id"] for line in log if line["outcome"] == "late"}
        would = {line["id"] for line in log if "refuse" in line["would_decide"]}
        results.show(f"{name}: late; would refuse; both", f"{len(late)}; {len(would)}; {len(late & would)}")
    sys.exit(results.missed)


if __name__ == "__main__":
    main()
