"""The Triton kernels and the engine on one GPU, in the shape of Llama-3-8B. Random weights, so no network.

    PYTHONPATH=.src python benchmarks/gpu.py

The engine's weights and KV pool take 23 GiB of GPU memory.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvgate.engine.core import EngineCore
from kvgate.engine.kernels.interface import Kernels, Pages
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.devices import STEP_LIMITS
from kvgate.engine.model.eager import EagerDecoder
from kvgate.engine.model.random_weights import RandomWeights
from kvgate.engine.model.rope import plain_frequencies
from kvgate.engine.model.weights import LayerWeights
from kvgate.engine.runner import DecoderRunner
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, blocks_for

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
COPY_BYTES = 2**30  # far more than any L2 cache
FUSED_SDPA = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
WARM_UP_TOKENS = 4


class RepeatedLayer(RandomWeights):
    """Drawing 8 billion numbers takes minutes. Each layer still gets a copy of its own on the device."""

    _drawn: LayerWeights | None = None

    def layer(self, index: int) -> LayerWeights:
        self._drawn = self._drawn or super().layer(index)
        return self._drawn


class Bench:
    def __init__(self, config: ModelConfig, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
        self._config = config
        self._kernels = kernels
        self._device = device
        self._dtype = dtype

    def copy(self, size_bytes: int) -> float:
        """Bytes read and written a second."""
        source = self._normal(size_bytes // self._dtype.itemsize)
        bytes_per_s = 2 * size_bytes / device_seconds(partial(torch.empty_like(source).copy_, source))
        print(f"copy: {bytes_per_s / 1e9:,.0f} GB/s, reads and writes together")
        return bytes_per_s

    def decode(self, sequences: int, context: int, copy_bytes_per_s: float) -> None:
        kv_bytes = 2 * sequences * context * self._config.kv_heads * self._config.head_dim * self._dtype.itemsize
        bytes_per_s = kv_bytes / device_seconds(partial(self._kernels.attention, *self._step(sequences, 1, context)))
        print(
            f"decode attention, {sequences} x {context:,} tokens: {bytes_per_s / 1e9:,.0f} GB/s, "
            f"{bytes_per_s / copy_bytes_per_s:.0%} of the copy"
        )

    def prefill(self, sequences: int, tokens: int) -> None:
        config = self._config
        ours_s = device_seconds(partial(self._kernels.attention, *self._step(sequences, tokens, tokens)))
        query = self._normal(sequences, config.heads, tokens, config.head_dim)
        key, value = self._normal(2, sequences, config.kv_heads, tokens, config.head_dim)
        sdpa = partial(scaled_dot_product_attention, query, key, value, is_causal=True, enable_gqa=True)
        rivals = []
        for backend in FUSED_SDPA:
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                try:
                    sdpa()
                except RuntimeError:
                    continue  # this backend has no kernel for the device or for grouped heads
                rivals.append((device_seconds(sdpa), backend.name.lower()))
        flops = 2 * sequences * config.heads * tokens * tokens * config.head_dim  # two products, half masked
        against = [f"{sdpa_s / ours_s:.0%} of the speed of SDPA's {name}" for sdpa_s, name in sorted(rivals)]
        print(
            f"prefill attention, {sequences} x {tokens:,} tokens: {flops / ours_s / 1e12:,.1f} TFLOP/s, "
            + (", ".join(against) or "no fused SDPA runs here")
        )

    def engine(self, requests: int, prompt_tokens: int, output_tokens: int) -> None:
        config = self._config
        weights = RepeatedLayer(config, self._dtype, seed=0)
        decoder = EagerDecoder(config, weights, self._kernels, self._device, self._dtype)
        total_blocks = requests * (blocks_for(prompt_tokens + output_tokens) + 1)
        core = EngineCore(DecoderRunner(config, decoder, total_blocks, STEP_LIMITS["cuda"]))
        prompts = torch.randint(config.vocab_size, (requests, prompt_tokens)).tolist()
        first_id = 0
        for batch in (prompts[:1], prompts):
            for max_tokens in (WARM_UP_TOKENS, output_tokens):
                jobs = [Job(first_id + index, prompt, max_tokens) for index, prompt in enumerate(batch)]
                first_id += len(jobs)
                first_token_s, tokens_per_s = generate(core, jobs)
            print(
                f"engine, {len(batch)} x ({prompt_tokens} prompt + {output_tokens} output tokens): "
                f"{tokens_per_s:,.0f} output tokens/s, prefill included, first token in {first_token_s * 1e3:,.0f} ms"
            )

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self._device, dtype=self._dtype)

    def _step(self, sequences: int, rows: int, context: int) -> tuple[Tensor, Tensor, Tensor, Pages]:
        """Equal sequences whose pages are scattered over the pool."""
        config, blocks = self._config, sequences * blocks_for(context)
        pages = Pages(
            starts=(torch.arange(sequences + 1) * rows).to(self._device, torch.int32),
            context_lengths=torch.full((sequences,), context).to(self._device, torch.int32),
            block_tables=torch.randperm(blocks).view(sequences, -1).to(self._device, torch.int32),
            decodes=sequences if rows == 1 else 0,
            longest_chunk=rows,
            longest_context=context,
        )
        keys, values = self._normal(2, blocks, config.kv_heads, BLOCK_TOKENS, config.head_dim)
        return self._normal(sequences * rows, config.heads, config.head_dim), keys, values, pages


def device_seconds(call: Callable[[], object], repeats: int = 25) -> float:
    """The median time of one call on the GPU, from a cold L2 cache."""
    call()  # compiles
    # Clearing this evicts the cache, and takes long enough that the host has queued the call by the time it ends.
    filler = torch.empty(2 * COPY_BYTES, dtype=torch.uint8, device="cuda")
    spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
    for start, end in spans:
        filler.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans) / 1e3


def generate(core: EngineCore, jobs: list[Job]) -> tuple[float, float]:
    """Seconds to the first token of any job, and output tokens a second over the whole run."""
    started_s = time.perf_counter()
    for job in jobs:
        core.submit(job)
    token_times_s = []
    while core.busy:
        report = core.step()
        elapsed_s = time.perf_counter() - started_s
        for progress in report.progress:
            if progress.error:
                raise RuntimeError(f"job {progress.job_id} failed: {progress.error}")
            token_times_s += [elapsed_s] * len(progress.tokens)
    return token_times_s[0], len(token_times_s) / token_times_s[-1]


def main() -> int:
    if not torch.cuda.is_available():
        print(f"This benchmark needs a CUDA GPU, and torch {torch.__version__} sees none.", file=sys.stderr)
        return 2
    import triton

    from kvgate.engine.kernels.triton import TritonKernels

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}, bfloat16")
    torch.manual_seed(0)
    bench = Bench(LLAMA_3_8B, TritonKernels(), torch.device("cuda", 0), torch.bfloat16)
    copy_bytes_per_s = bench.copy(COPY_BYTES)
    for sequences, context in [(1, 32_768), (16, 4096), (128, 1024), (128, 4096)]:
        bench.decode(sequences, context, copy_bytes_per_s)
    for sequences, tokens in [(1, 1024), (8, 1024), (1, 8192)]:
        bench.prefill(sequences, tokens)
    bench.engine(requests=128, prompt_tokens=256, output_tokens=256)
    return 0


if __name__ == "__main__":
    sys.exit(main())
