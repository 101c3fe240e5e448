"""Structured output on the real model: whether replies fit their schemas, and what masking costs in throughput.

Each constrained run is paired with a free one of the same prompts and the same numbers of tokens, and the two take
turns to go first. Prompts are cached beforehand, so that prefill does not thin out the cost.
"""

import argparse
import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median, quantiles
from typing import NamedTuple

from harness.schemas import SCHEMAS
from jsonschema import Draft202012Validator

from kvgate.engine.arguments import grammar_of
from kvgate.engine.core import EngineCore
from kvgate.engine.loading import load_runner
from kvgate.engine.options import EngineOptions
from kvgate.engine.scheduling.job import Job, Sampling
from kvgate.engine.scheduling.report import Finish
from kvgate.engine.text.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Run(NamedTuple):
    tokens: dict[int, list[int]]
    finishes: dict[int, Finish | None]
    seconds: float


class Bench:
    def __init__(self, model: str = MODEL, device: str = "auto") -> None:
        self._core = EngineCore(load_runner(EngineOptions(model, device, kv_tokens=16_384)))
        self._tokenizer = load_tokenizer(model)

    def jobs(self, names: Sequence[str], max_tokens: int, temperature: float, seed: int = 0) -> list[Job]:
        return [
            Job(
                index,
                self._tokenizer.encode_chat([{"role": "user", "content": f"In JSON, give {name}."}]),
                max_tokens,
                Sampling(temperature, seed=seed + index),
                self._tokenizer.stop_tokens,
                cache_scope=b"structured",
                grammar=grammar_of({"json": SCHEMAS[name]}),
            )
            for index, name in enumerate(names)
        ]

    def run(self, jobs: Sequence[Job]) -> Run:
        tokens: dict[int, list[int]] = defaultdict(list)
        finishes, started_s = {}, time.perf_counter()
        for job in jobs:
            self._core.submit(job)
        while self._core.busy:
            for progress in self._core.step().progress:
                tokens[progress.job_id] += progress.tokens
                finishes[progress.job_id] = progress.finish
        return Run(tokens, finishes, time.perf_counter() - started_s)

    def verdicts(self, names: Sequence[str], run: Run) -> Counter[str]:
        """`valid`, `invalid`, `length` or `error`, counted."""
        verdicts: Counter[str] = Counter()
        for index, name in enumerate(names):
            reply = b"".join(map(self._tokenizer.token_bytes, run.tokens[index]))
            verdict = str(run.finishes[index])
            if verdict == Finish.STOP:
                verdict = "valid" if fits(name, reply) else "invalid"
            if verdict in ("invalid", "error"):
                print(f"{verdict}: {name}: {reply!r}")
            verdicts[verdict] += 1
        return verdicts

    def cost(self, jobs: Sequence[Job], known: Run, batch: int, rounds: int) -> str:
        pairs = []
        for turn, start in enumerate(list(range(0, len(jobs), batch)) * rounds):
            masked = jobs[start : start + batch]
            free = [
                replace(job, grammar=None, stop_tokens=frozenset(), max_tokens=len(known.tokens[job.id]))
                for job in masked
            ]
            order = -1 if turn % 2 else 1
            pairs.append([self.run(each).seconds for each in (masked, free)[::order]][::order])
        masked_s, free_s = map(sum, zip(*pairs, strict=True))
        costs = [1 - free / masked for masked, free in pairs]
        low, _, high = quantiles(costs)
        tokens = rounds * sum(map(len, known.tokens.values()))
        return (
            f"{tokens / masked_s:.0f} tokens/s masked and {tokens / free_s:.0f} free, so masking costs "
            f"{1 - free_s / masked_s:.1%}; by pair {median(costs):.1%} (quartiles {low:.1%} and {high:.1%})"
        )


def fits(name: str, reply: bytes) -> bool:
    validator = Draft202012Validator(SCHEMAS[name], format_checker=Draft202012Validator.FORMAT_CHECKER)
    try:
        return bool(validator.is_valid(json.loads(reply)))
    except ValueError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, len(SCHEMAS)], help="none: only validate")
    parser.add_argument("--pairs", type=int, default=8, help="at least this many for each batch size")
    args, names = parser.parse_args(), list(SCHEMAS)
    bench, failures = Bench(args.model, args.device), 0
    for temperature in (0.0, 1.5, 0.7):
        jobs = bench.jobs(names, args.max_tokens, temperature)
        verdicts = bench.verdicts(names, run := bench.run(jobs))
        failures += verdicts["invalid"] + verdicts["error"]
        counts = ", ".join(f"{verdicts[each]} {each}" for each in ("valid", "invalid", "length", "error"))
        print(f"{len(names)} schemas at temperature {temperature}: {counts}", flush=True)
    for batch in args.batches:
        rounds = -(-args.pairs * batch // len(jobs))
        print(f"{batch} at a time: {bench.cost(jobs, run, batch, rounds)}", flush=True)
    if failures:
        raise SystemExit(f"{failures} replies were invalid or failed")


if __name__ == "__main__":
    main()
