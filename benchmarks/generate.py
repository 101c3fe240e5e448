"""`Engine.generate` beside vLLM's `LLM.generate`, on this machine's CPU, with no speculation.

    generate.py --vllm 'env VLLM_CPU_KVCACHE_SPACE=3 /path/to/its/python'

Each runs in a process of its own, which is stopped (SIGSTOP) while the other is timed.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from statistics import median

import psutil
from harness.serving import random_prompt
from speed.servers import awake, end, unwind_on_signals

from kvgate.policies.contract.model import DEFAULT_MODEL

CALLS = {"one prompt": (1, 64, 128), "64 prompts": (64, 64, 64)}  # how many, and the tokens of a prompt and a reply
Rate = Callable[[list[list[int]], int], float]


@contextmanager
def library(name: str, python: Sequence[str], model: str) -> Iterator[Rate]:
    command = [*python, str(Path(__file__).parent / "speed/library.py"), name, model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(command, **pipes, stderr=log, start_new_session=True) as child,
    ):

        def rate(prompts: list[list[int]], max_tokens: int) -> float:
            with awake(child):
                print(json.dumps([prompts, max_tokens]), file=child.stdin, flush=True)
                seconds, _, tokens = child.stdout.readline().partition(" ")
            if int(tokens or 0) != len(prompts) * max_tokens:
                log.seek(0)
                raise SystemExit(f"{name} did not make the tokens asked for. Its output ends:\n{log.read()[-2000:]}")
            return int(tokens) / float(seconds)

        try:
            rate([random_prompt(Random(), 32)], 4)
            yield rate
        finally:
            end(child)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--vllm", metavar="COMMAND", help="that starts the Python of vLLM's environment")
    parser.add_argument("--runs", type=int, default=3)
    args, rng = parser.parse_args(), Random()
    pythons = {"kvgate": [sys.executable]} | ({"vllm": shlex.split(args.vllm)} if args.vllm else {})
    unwind_on_signals()
    with ExitStack() as stack:
        engines = {name: stack.enter_context(library(name, python, args.model)) for name, python in pythons.items()}
        for title, (count, prompt_tokens, max_tokens) in CALLS.items():
            runs = []
            for run in range(args.runs):
                prompts = [random_prompt(rng, prompt_tokens) for _ in range(count)]
                runs.append({name: engines[name](prompts, max_tokens) for name in [*engines][:: (-1) ** run]})
            rates = ", ".join(f"{name} {median(run[name] for run in runs):.1f}" for name in engines)
            ratio = f"; {median(run['kvgate'] / run['vllm'] for run in runs):.2f} times vllm" if args.vllm else ""
            print(f"{title}, tokens a second: {rates}{ratio}", flush=True)


if __name__ == "__main__":
    main()
