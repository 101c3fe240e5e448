"""An engine as a library, in a process of its own: `library.py kvgate|vllm MODEL`. It imports only that engine.

Each line of standard input is a call. Its answer, on standard output, is the seconds that it took and the tokens made.
"""

import json
import os
import sys
import time
from collections.abc import Callable

Generate = Callable[[list[list[int]], int], list[int]]  # from prompts and max_tokens to each reply's length


def load_kvgate(model: str) -> Generate:
    from kvgate.engine import Engine

    engine = Engine(model, device="cpu", kv_tokens=16_384, ngram_speculation=False)
    return lambda prompts, most: [
        len(reply.tokens) for reply in engine.generate(prompts, max_tokens=most, ignore_eos=True)
    ]


def load_vllm(model: str) -> Generate:
    from vllm import LLM, SamplingParams

    engine = LLM(model, max_model_len=4096)

    def generate(prompts: list[list[int]], most: int) -> list[int]:
        sampling = SamplingParams(temperature=0, max_tokens=most, ignore_eos=True)
        replies = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
        return [len(reply.outputs[0].token_ids) for reply in replies]

    return generate


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output
    generate = {"kvgate": load_kvgate, "vllm": load_vllm}[sys.argv[1]](sys.argv[2])
    for line in sys.stdin:
        call, started_s = json.loads(line), time.perf_counter()
        tokens = sum(generate(*call))
        print(time.perf_counter() - started_s, tokens, file=answers, flush=True)


if __name__ == "__main__":
    main()
