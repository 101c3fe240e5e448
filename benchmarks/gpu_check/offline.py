"""The engine with no gateway: its throughput, with adapters too, and beside transformers' `generate`."""

import gc
import itertools
import math
import random
import statistics
import time
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from adapters import ADAPTERS, ALL_SEVEN, random_adapter
from harness.results import Results
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_check.sizes import Sizes
from kvgate.engine.core import EngineCore
from kvgate.engine.loading import load_runner
from kvgate.engine.model.families import read_config
from kvgate.engine.options import EngineOptions
from kvgate.engine.scheduling.job import Adapter, Job


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    output_tokens: int
    adapter: Adapter | None = None


def run(sizes: Sizes, results: Results) -> None:
    model, show = sizes.dense.write(results.folder), results.show
    config, rng = read_config(Path(model)), random.Random(0)

    def request(prompt_tokens: int, output_tokens: int) -> Request:
        return Request(rng.choices(range(config.vocab_size), k=prompt_tokens), output_tokens)

    def length(bounds: tuple[int, int]) -> int:
        return round(math.exp(rng.uniform(*map(math.log, bounds))))

    even = [request(sizes.even_tokens, sizes.even_tokens) for _ in range(sizes.requests)]
    mixed = [request(length(sizes.mixed_prompt_tokens), length(sizes.mixed_output_tokens)) for _ in even]
    lone = [request(sizes.ttft_tokens, 1)]
    ours = OurEngine(model, sizes.device)
    ours.seconds([replace(each, output_tokens=2) for each in mixed])  # warms up

    rate = sizes.requests * sizes.even_tokens / ours.seconds(even)
    name = f"{sizes.requests} requests, {sizes.even_tokens} tokens in and {sizes.even_tokens} out"
    show(name, f"{rate:,.0f} output tokens/s, prefill included", "over 8,000", rate > 8000)
    with TemporaryDirectory() as folder:
        adapters = [random_adapter(Path(folder, str(index)), config, 16, ALL_SEVEN) for index in range(ADAPTERS)]
        adapted = [replace(each, adapter=adapter) for each, adapter in zip(even, itertools.cycle(adapters))]
        ours.seconds([replace(each, output_tokens=2) for each in adapted])  # loads them
        share = sizes.requests * sizes.even_tokens / ours.seconds(adapted) / rate
    show(f"  with {ADAPTERS} adapters of rank 16", f"{share:.1%} of that", "80%", share >= 0.8)
    show("1 such request", f"{sizes.even_tokens / ours.seconds(even[:1]):,.0f} output tokens/s")
    ttft_ms = 1e3 * statistics.median(ours.seconds(lone) for _ in range(5))
    show(f"TTFT for {sizes.ttft_tokens:,} tokens", f"{ttft_ms:,.1f} ms", "under 100", ttft_ms < 100)
    mixed_tokens, ours_s = sum(each.output_tokens for each in mixed), ours.seconds(mixed)
    show(f"{sizes.requests} requests of mixed lengths", f"{mixed_tokens / ours_s:,.0f} output tokens/s")

    del ours
    gc.collect()
    name = f"  against transformers, in batches of {sizes.transformers_batch}"
    if find_spec("transformers") is None:
        show(name, "not measured: transformers is not installed", "10 times")
        return
    theirs = Transformers(model, sizes.device, sizes.transformers_batch)
    theirs.seconds([replace(each, output_tokens=2) for each in mixed])
    ratio = theirs.seconds(mixed) / ours_s
    show(name, f"{ratio:.1f} times", "10 times", ratio >= 10)


class OurEngine:
    """With no prefix cache, so that a request which is run twice is computed twice."""

    def __init__(self, model: str, device: str) -> None:
        self._core = EngineCore(load_runner(EngineOptions(model, device, expects_adapters=True, random_weights=True)))
        self._core.calibrate()
        self._ids = itertools.count()

    def seconds(self, requests: list[Request]) -> float:
        """From their arrival, all at once, to the last token."""
        started_s, tokens = time.perf_counter(), 0
        for request in requests:
            self._core.submit(Job(next(self._ids), request.prompt, request.output_tokens, adapter=request.adapter))
        while self._core.busy:
            for progress in self._core.step().progress:
                if progress.error:
                    raise RuntimeError(f"job {progress.job_id} failed: {progress.error}")
                tokens += len(progress.tokens)
        assert tokens == sum(request.output_tokens for request in requests)
        return time.perf_counter() - started_s


class Transformers:
    """Static batches in order of arrival: each is padded to its longest prompt, and runs to its longest reply."""

    def __init__(self, model: str, device: str, batch_requests: int) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        with torch.device(device):
            self._model = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(model), dtype=torch.bfloat16
            ).eval()
        self._batch_requests = batch_requests

    def seconds(self, requests: list[Request]) -> float:
        started_s = time.perf_counter()
        for first in range(0, len(requests), self._batch_requests):
            batch = requests[first : first + self._batch_requests]
            width, new_tokens = max(len(each.prompt) for each in batch), max(each.output_tokens for each in batch)
            padded = [[-1] * (width - len(each.prompt)) + each.prompt for each in batch]
            prompts = torch.tensor(padded, device=self._model.device)
            # cuDNN's attention plans anew for each length, which would slow every decode step.
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
                replies = self._model.generate(
                    prompts.clamp(min=0),
                    attention_mask=(prompts >= 0).long(),
                    max_new_tokens=new_tokens,
                    do_sample=False,
                    pad_token_id=0,
                ).cpu()
            assert replies.shape[1] == width + new_tokens
        return time.perf_counter() - started_s
