"""Tokens a second through HTTP, on the real model, with no latency budget in the way."""

import argparse
import asyncio
import time
from random import Random
from statistics import median
from typing import NamedTuple

from serving import complete, random_prompt, serve

CONTRACT = {"service": "throughput", "traffic_classes": {"any": {"max_prompt_tokens": 4096, "max_output_tokens": 512}}}


class Workload(NamedTuple):
    streams: int
    prompt_tokens: int
    output_tokens: int

    @property
    def counted_tokens(self) -> int:
        """Output tokens, unless the work is all prompt."""
        return self.streams * (self.output_tokens if self.output_tokens > 1 else self.prompt_tokens)


WORKLOADS = {
    "one stream": Workload(1, 64, 128),
    "sixteen streams": Workload(16, 64, 96),
    "prompts only": Workload(4, 1024, 1),
    "long prompts": Workload(4, 2048, 64),
}


async def tokens_per_second(port: int, workload: Workload, rng: Random) -> float:
    prompts = [random_prompt(rng, workload.prompt_tokens) for _ in range(workload.streams)]
    started_s = time.perf_counter()
    timings = await asyncio.gather(*[complete(port, p, workload.output_tokens, {"X-Tenant-Id": "a"}) for p in prompts])
    if any(timing.output_tokens != workload.output_tokens for timing in timings):
        raise SystemExit(f"a request was not served whole: {timings}")
    return workload.counted_tokens / (time.perf_counter() - started_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, rng = parser.parse_args().runs, Random()
    with serve(CONTRACT) as port:
        for name, workload in WORKLOADS.items():
            rates = [asyncio.run(tokens_per_second(port, workload, rng)) for _ in range(runs)]
            print(
                f"{name}, {workload}: {median(rates):.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f})", flush=True
            )


if __name__ == "__main__":
    main()
