"""Two servers and a Redis: the second's TTFT on a prompt that the first has seen, against its TTFT on a new one.

Needs redis-server on PATH. Exits 1 if a text differs, or the median gain is under 5 times.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple
from urllib.request import Request, urlopen

from harness.serving import free_port, get, serve

from kvgate.engine.text.tokenizer import load_tokenizer

LEAST_GAIN = 5
REPLY_TOKENS = 32
ENGLISH = Path(__file__).with_name("english.txt")


class Answer(NamedTuple):
    ttft_s: float
    cached_tokens: int
    text: str


@contextmanager
def redis_url() -> Iterator[str]:
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as redis,
    ):
        try:
            assert redis.stdout
            if not any(b"Ready to accept" in line for line in redis.stdout):
                raise SystemExit("redis-server did not start")
            yield f"redis://127.0.0.1:{port}"
        finally:
            redis.kill()


def ask(port: int, prompt: list[int]) -> Answer:
    """Returns once the server has sent its new blocks."""
    fields = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True}
    body = json.dumps({**fields, "stream": True, "stream_options": {"include_usage": True}}).encode()
    request = Request(f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"})
    started_s, times_s, text = time.perf_counter(), [], ""
    with urlopen(request, timeout=300) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                times_s.append(time.perf_counter() - started_s)
                event = json.loads(line.removeprefix(b"data: "))
                text += "".join(choice["text"] for choice in event["choices"])
    while get(port, "/kvgate/status")["backends"]["main"]["kv"]["host"]["held_blocks"]:
        time.sleep(0.02)
    return Answer(times_s[0], event["usage"]["prompt_tokens_details"]["cached_tokens"], text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=5)
    args, rng = parser.parse_args(), Random(0)
    tokenizer, sentences = load_tokenizer(args.model), ENGLISH.read_text().split(". ")

    def new_prompt() -> list[int]:
        text = f"Notes {rng.random()}: " + ". ".join(rng.choices(sentences, k=args.tokens // 4))
        return tokenizer.encode(text)[: args.tokens]

    with redis_url() as url:
        kv_cache = {"tokens": 4 * args.tokens, "host_tokens": 4 * args.tokens, "shared": {"url": url}}
        contract = {
            "service": "shared-tier",
            "backends": {"main": {"engine": {"model": args.model, "device": args.device, "kv_cache": kv_cache}}},
            "traffic_classes": {"any": {"max_prompt_tokens": args.tokens, "max_output_tokens": REPLY_TOKENS}},
        }
        with serve(contract) as first, serve(contract) as second:
            gains, is_same = [], True
            for _ in range(args.runs):
                cold = ask(second, new_prompt())
                seen = ask(first, prompt := new_prompt())
                shared = ask(second, prompt)
                gains.append(cold.ttft_s / shared.ttft_s)
                is_same &= shared.text == seen.text
                print(
                    f"TTFT {1000 * cold.ttft_s:.0f} ms cold, {1000 * shared.ttft_s:.0f} ms through the shared tier: "
                    f"{gains[-1]:.1f} times sooner; {shared.cached_tokens} of {len(prompt)} tokens cached; "
                    f"{'the same' if shared.text == seen.text else 'ANOTHER'} text",
                    flush=True,
                )
    print(f"median: {median(gains):.1f} times sooner")
    sys.exit(0 if is_same and median(gains) >= LEAST_GAIN else 1)


if __name__ == "__main__":
    main()
