"""The kernels and the engine on one GPU, in the shape of Llama-3-8B, each result beside its target for an H100.

    PYTHONPATH=.src python benchmarks/gpu.py

The weights are random, so it needs no network. It takes about 35 GiB of GPU memory.
"""

import gc
import math
import random
import statistics
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from adapters import ADAPTERS, ALL_SEVEN, random_adapter
from harness.gpu_engines import OurEngine, Request, Transformers
from harness.gpu_kernels import KernelBench

from kvgate.engine import ModelError
from kvgate.engine.gpu.stack import installed_stack
from kvgate.engine.kernels.interface import Kernels
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.devices import choose_device
from kvgate.engine.model.rope import plain_frequencies
from kvgate.engine.model.weights.quantized import Kind
from kvgate.engine.scheduling.plan import blocks_for

LLAMA_3_8B = ModelConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    context_tokens=8192,
    norm_eps=1e-5,
    rope_frequencies=tuple(plain_frequencies(128, 500_000.0).tolist()),
)


@dataclass(frozen=True)
class Sizes:
    config: ModelConfig = LLAMA_3_8B
    copy_bytes: int = 2**30  # far more than any L2 cache
    decodes: tuple[tuple[int, int], ...] = ((16, 8192), (128, 1024), (128, 4096))  # sequences, and tokens of each
    prefills: tuple[tuple[int, int], ...] = ((1, 1024), (8, 1024), (1, 8192))
    product_rows: tuple[int, ...] = (1, 64, 2048)
    requests: int = 128
    even_tokens: int = 256  # of each prompt and each reply, for throughput
    ttft_tokens: int = 1000
    mixed_prompt_tokens: tuple[int, int] = (32, 1024)  # drawn evenly on a logarithmic scale
    mixed_output_tokens: tuple[int, int] = (16, 512)
    transformers_batch: int = 32


def show(name: str, result: str, target: str = "", met: bool = False) -> None:
    verdict = f"target {target}: {'met' if met else 'MISSED'}" if target else ""
    print(f"{name:<46}{result:<46}{verdict}".rstrip(), flush=True)


def measure_kernels(sizes: Sizes, bench: KernelBench, kinds: list[Kind]) -> None:
    bandwidth = bench.copy_bytes_per_s(sizes.copy_bytes)
    show("bandwidth of a copy", f"{bandwidth / 1e9:,.0f} GB/s")
    for sequences, context in sizes.decodes:
        shape = f"{sequences} x {context:,} tokens"
        share = bench.decode_bytes_per_s(sequences, context) / bandwidth
        show(f"decode attention, {shape}", f"{share:.1%} of bandwidth", "80%", share >= 0.8)
        show(
            "  with int8 KV", f"{bench.decode_bytes_per_s(sequences, context, int8=True) / bandwidth:.1%} of bandwidth"
        )
    for sequences, tokens in sizes.prefills:
        share, rival = bench.prefill_share(sequences, tokens)
        show(f"prefill attention, {sequences} x {tokens:,} tokens", f"{share:.1%} of {rival}", "80%", share >= 0.8)
    for kind in kinds:
        speedups = ", ".join(f"{speedup:.2f}" for speedup in bench.product_speedups(kind, sizes.product_rows))
        show(f"{kind} product, rows {', '.join(map(str, sizes.product_rows))}", f"{speedups} times unquantized")


def measure_engines(sizes: Sizes, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    config, rng = sizes.config, random.Random(0)

    def request(prompt_tokens: int, output_tokens: int) -> Request:
        return Request(rng.choices(range(config.vocab_size), k=prompt_tokens), output_tokens)

    def length(bounds: tuple[int, int]) -> int:
        return round(math.exp(rng.uniform(*map(math.log, bounds))))

    even = [request(sizes.even_tokens, sizes.even_tokens) for _ in range(sizes.requests)]
    mixed = [request(length(sizes.mixed_prompt_tokens), length(sizes.mixed_output_tokens)) for _ in even]
    lone = [request(sizes.ttft_tokens, 1)]
    total_blocks = max(
        sum(blocks_for(len(each.prompt) + each.output_tokens) + 1 for each in load) for load in (even, mixed, lone)
    )
    ours = OurEngine(config, kernels, device, dtype, total_blocks)
    ours.seconds([replace(each, output_tokens=2) for each in mixed])  # warms up

    rate = sizes.requests * sizes.even_tokens / ours.seconds(even)
    name = f"{sizes.requests} requests, {sizes.even_tokens} tokens in and {sizes.even_tokens} out"
    show(name, f"{rate:,.0f} output tokens/s, prefill included", "over 8,000", rate > 8000)
    with TemporaryDirectory() as folder:
        adapters = [random_adapter(Path(folder, str(index)), config, 16, ALL_SEVEN) for index in range(ADAPTERS)]
        adapted = [replace(each, adapter=adapter) for each, adapter in zip(even, cycle(adapters))]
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
    theirs = Transformers(config, device, dtype, sizes.transformers_batch)
    theirs.seconds([replace(each, output_tokens=2) for each in mixed])
    ratio = theirs.seconds(mixed) / ours_s
    show(name, f"{ratio:.1f} times", "10 times", ratio >= 10)


def main() -> int:
    try:
        device = choose_device("cuda")
    except ModelError as error:
        print(f"This benchmark needs a GPU. {error}", file=sys.stderr)
        return 2
    from kvgate.engine.kernels.triton import Gpu, TritonKernels

    print(f"{torch.cuda.get_device_name(device)} with {installed_stack()}. The targets are for an H100.")
    torch.manual_seed(0)
    gpu, sizes = Gpu.of(device), Sizes()
    kernels = TritonKernels(gpu)
    kinds: list[Kind] = ["int8", "int4", "fp8"] if gpu.capability >= 89 else ["int8", "int4"]
    measure_kernels(sizes, KernelBench(sizes.config, kernels, device, torch.bfloat16), kinds)
    measure_engines(sizes, kernels, device, torch.bfloat16)
    return 0


if __name__ == "__main__":
    sys.exit(main())
