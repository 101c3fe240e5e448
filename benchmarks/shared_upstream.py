"""kvgate in front of a real llama-server: a batch job beside light live traffic, and recovery from a slow spell.

The budgets and the rate of chats are multiples of the time that one chat takes here. The job's spare capacity is its
rate alone, times the share of the time in which the same chats alone leave the server idle. The slow spell comes of
pausing the server's process, while another client keeps one reply running there. Prints a JSON line for each case.
"""

import argparse
import asyncio
import json
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, count, takewhile
from random import Random
from statistics import median
from typing import Any

from batch_jobs import client_of, requests, start_job
from harness.serving import Timing, complete, free_port, get, offer, random_prompt, serve, verdict

from kvgate.lab.traffic import Arrival
from kvgate.policies.contract.model import DEFAULT_MODEL

PROMPT_TOKENS, REPLY_TOKENS = 64, 8
SIZES = {"max_prompt_tokens": 256, "max_output_tokens": 64}
_LIGHT_LOAD = 0.25
_SLOWDOWN, _PAUSE_CYCLE_S = 12, 0.2
_OUTSIDE_REPLY_TOKENS = 512


@contextmanager
def llama_server(model: str, threads: int) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    port = free_port()
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), "-t", str(threads)]
    command += ["--metrics", "--parallel", "4", "-c", "8192"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_up(port):
                if server.poll() is not None:
                    raise SystemExit(f"it did not start: {' '.join(command)}")
                time.sleep(0.25)
            yield server, port
        finally:
            server.kill()


def _is_up(port: int) -> bool:
    with suppress(OSError):
        return bool(get(port, "/health"))
    return False


def chats(gaps_s: Iterator[float], seconds: float) -> list[Arrival]:
    times_s = takewhile(lambda at_s: at_s < seconds, accumulate(gaps_s))
    return [Arrival(at_s, PROMPT_TOKENS, REPLY_TOKENS, traffic_class="chat") for at_s in times_s]


def busy_s(arrivals: list[Arrival], timings: list[Timing]) -> float:
    """The time in which at least one of them was open."""
    total_s = until_s = 0.0
    for arrival, timing in zip(arrivals, timings, strict=True):
        ended_s = max(arrival.at_s + timing.ended_s, until_s)
        total_s, until_s = total_s + ended_s - max(arrival.at_s, until_s), ended_s
    return total_s


def verdicts(arrivals: list[Arrival], timings: list[Timing], classes: dict[str, Any]) -> list[str]:
    return [verdict(arrival, timing, classes) for arrival, timing in zip(arrivals, timings, strict=True)]


def job_beside_chats(port: int, classes: dict[str, Any], chat_s: float, seconds: float, seed: int) -> dict[str, Any]:
    client, rng = client_of(port), Random(seed)
    arrivals = chats((rng.expovariate(_LIGHT_LOAD / chat_s) for _ in count()), seconds)
    lines = round(16 + 8 * seconds / chat_s)  # more than four slots could finish
    job = start_job(client, requests(lines, (PROMPT_TOKENS, 2 * PROMPT_TOKENS), (REPLY_TOKENS // 2, 2 * REPLY_TOKENS)))

    def progress() -> tuple[int, float]:
        return client.batches.retrieve(job).request_counts.completed, time.perf_counter()

    def rate_since(before: tuple[int, float]) -> float:
        done, now_s = progress()
        return (done - before[0]) / (now_s - before[1])

    while not (before := progress())[0]:
        time.sleep(0.1)
    time.sleep(seconds / 2)
    alone, before = rate_since(before), progress()
    with_job = asyncio.run(offer(port, arrivals))
    time.sleep(max(0.0, before[1] + seconds - time.perf_counter()))
    beside = rate_since(before)
    client.batches.cancel(job)
    time.sleep(2)
    without_job = asyncio.run(offer(port, arrivals))
    spare = alone * (1 - busy_s(arrivals, without_job) / seconds)
    return {
        "lines_a_second": {"alone": round(alone, 3), "spare": round(spare, 3), "beside_chats": round(beside, 3)},
        "share_of_spare": round(beside / spare, 2) if spare > 0 else None,
        "chats": len(arrivals),
        "with_job": Counter(verdicts(arrivals, with_job, classes)),
        "without_job": Counter(verdicts(arrivals, without_job, classes)),
    }


async def slow_spell(
    port: int, server: subprocess.Popen[bytes], server_port: int, classes: dict[str, Any], chat_s: float, seconds: float
) -> dict[str, Any]:
    async def other_client() -> None:
        while True:
            await complete(server_port, random_prompt(Random(), PROMPT_TOKENS), _OUTSIDE_REPLY_TOKENS, {})

    async def slow_down() -> None:
        until_s = time.perf_counter() + seconds
        while time.perf_counter() < until_s:
            server.send_signal(signal.SIGSTOP)
            await asyncio.sleep(_PAUSE_CYCLE_S * (1 - 1 / _SLOWDOWN))
            server.send_signal(signal.SIGCONT)
            await asyncio.sleep(_PAUSE_CYCLE_S / _SLOWDOWN)

    outside = asyncio.create_task(other_client())
    await asyncio.sleep(2)  # until the gateway has read that it is there
    gap_s = max(1.0, 2 * chat_s)
    arrivals = chats(iter(lambda: gap_s, None), 1.75 * seconds)
    timings, _ = await asyncio.gather(offer(port, arrivals), slow_down())
    outside.cancel()
    results = verdicts(arrivals, timings, classes)
    during = sum(arrival.at_s < seconds for arrival in arrivals)
    first = next((index for index in range(during, len(results)) if results[index] == "within_budget"), None)
    return {
        "a_chat_every_s": round(gap_s, 2),
        "in_the_spell": results[:during],
        "after_it": results[during:],
        "served_again_after_s": None if first is None else round(arrivals[first].at_s - seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cases", nargs="+", choices=["job", "spell"], default=["job", "spell"])
    parser.add_argument("--seconds", type=float, default=50, help="of chats beside the job; the spell is half as long")
    parser.add_argument("--budget", type=float, default=8, help="as a multiple of what a chat takes alone")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    with llama_server(args.model, args.threads) as (server, server_port):
        prompts = [random_prompt(Random(seed), PROMPT_TOKENS) for seed in range(3)]
        lone = [asyncio.run(complete(server_port, prompt, REPLY_TOKENS, {})) for prompt in prompts]
        ttft_s, tpot_s = median(each.first_token_s or 0.0 for each in lone), median(each.tpot_s for each in lone)
        chat_s = median(each.ended_s for each in lone)
        budgets = {"p95_ttft_ms": round(args.budget * 1e3 * ttft_s), "p95_tpot_ms": round(args.budget * 1e3 * tpot_s)}
        classes = {"chat": SIZES | budgets}
        print(json.dumps({"a_chat_alone_s": round(chat_s, 2), **budgets}), flush=True)
        upstream = {"kind": "llama.cpp", "urls": [f"http://127.0.0.1:{server_port}/v1"], "model": args.tokenizer}
        contract = {"service": "shared", "traffic_classes": classes, "backends": {"default": {"upstream": upstream}}}
        with serve(contract) as port:
            for case in args.cases:
                if case == "job":
                    result = job_beside_chats(port, classes, chat_s, args.seconds, args.seed)
                else:
                    result = asyncio.run(slow_spell(port, server, server_port, classes, chat_s, args.seconds / 2))
                print(json.dumps({"case": case, **result}), flush=True)


if __name__ == "__main__":
    main()
