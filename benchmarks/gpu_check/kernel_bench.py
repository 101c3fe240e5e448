"""Makes the inputs of single kernels, and times them."""

import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, pad, scaled_dot_product_attention

from kvgate.engine.kernels.interface import AttentionMetadata, Kernels, KvCache
from kvgate.engine.kernels.packed import pack
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.weights.base import Kind
from kvgate.engine.model.weights.rounding import quantize
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, blocks_for

FUSED_SDPA = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
REPEATS = 25
FILLER_BYTES = 2**31


@dataclass(frozen=True)
class KernelBench:
    config: ModelConfig
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype

    def copy_bytes_per_s(self, size_bytes: int) -> float:
        """Reads and writes together."""
        source = self._normal(size_bytes // self.dtype.itemsize)
        return 2 * size_bytes / self.seconds(partial(torch.empty_like(source).copy_, source))

    def product_flops_per_s(self, side: int) -> float:
        return 2 * side**3 / self.seconds(partial(linear, *self._normal(2, side, side)))

    def decode_bytes_per_s(self, sequences: int, context: int, int8: bool = False) -> float:
        query, cache, pages = self.step(sequences, 1, context)
        if int8:
            scales = torch.ones(2, *cache.keys.shape[:3], device=self.device)
            cache = KvCache(cache.keys.to(torch.int8), cache.values.to(torch.int8), *scales)
        kv_bytes = sum(part.nbytes for part in cache if part is not None)
        return kv_bytes / self.seconds(partial(self.kernels.attention, query, cache, pages))

    def prefill_share(self, sequences: int, tokens: int) -> tuple[float, str]:
        """Our speed as a share of that of the fastest SDPA on contiguous KV, and its name."""
        config = self.config
        ours_s = self.seconds(partial(self.kernels.attention, *self.step(sequences, tokens, tokens)))
        query = self._normal(sequences, config.heads, tokens, config.head_dim)
        rivals = []
        for kv_heads in (config.kv_heads, config.heads):  # not every backend takes grouped heads
            key, value = self._normal(2, sequences, kv_heads, tokens, config.head_dim)
            grouped = kv_heads < config.heads
            sdpa = partial(scaled_dot_product_attention, query, key, value, is_causal=True, enable_gqa=grouped)
            for backend in FUSED_SDPA:
                with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                    try:
                        sdpa()
                    except RuntimeError:
                        continue  # it has no kernel for this device or shape
                    rivals.append((self.seconds(sdpa), backend.name.lower()))
        sdpa_s, name = min(rivals)
        return sdpa_s / ours_s, name

    def product_speedups(self, kind: Kind, row_counts: tuple[int, ...]) -> list[float]:
        """Of a layer's largest matrix, over torch's product with the same one unquantized."""
        matrix = self._normal(2 * self.config.intermediate_size, self.config.hidden_size)
        packed = pack(quantize(matrix, kind), self.device)
        return [
            self.seconds(partial(linear, x, matrix)) / self.seconds(partial(self.kernels.quantized_matmul, x, packed))
            for x in (self._normal(rows, self.config.hidden_size) for rows in row_counts)
        ]

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def step(self, sequences: int, rows: int, context: int) -> tuple[Tensor, KvCache, AttentionMetadata]:
        """Equal sequences whose pages are scattered over the pool."""
        config, blocks = self.config, sequences * blocks_for(context)
        longest_context = config.context_tokens if rows == 1 else context  # a decode's graph allows for any length
        tables = pad(torch.randperm(blocks).view(sequences, -1), (0, blocks_for(longest_context) - blocks_for(context)))
        pages = AttentionMetadata(
            starts=(torch.arange(sequences + 1) * rows).to(self.device, torch.int32),
            context_lengths=torch.full((sequences,), context).to(self.device, torch.int32),
            block_tables=tables.to(self.device, torch.int32),
            decodes=sequences if rows == 1 else 0,
            longest_context=longest_context,
        )
        cache = KvCache(*self._normal(2, blocks, config.kv_heads, BLOCK_TOKENS, config.head_dim))
        return self._normal(sequences * rows, config.heads, config.head_dim), cache, pages

    def routed(self, rows: int) -> tuple[Tensor, ...]:
        """The arguments of `experts`, with every expert as likely as the others."""
        mixture, hidden = self.config.mixture, self.config.hidden_size
        assert mixture
        gate_up = self._normal(mixture.experts, 2 * mixture.inner_size, hidden) * hidden**-0.5
        down = self._normal(mixture.experts, hidden, mixture.inner_size)
        shares, choices = self._normal(rows, mixture.experts).float().softmax(1).topk(mixture.chosen)
        return self._normal(rows, hidden), gate_up, down, choices.int(), shares

    def seconds(self, call: Callable[[], object]) -> float:
        """On a GPU, the median time of one call from a cold L2 cache."""
        call()  # compiles
        if self.device.type != "cuda":
            started_s = time.perf_counter()
            call()
            return time.perf_counter() - started_s
        # Clearing this evicts the cache, and takes long enough that the host has queued the call by the time it ends.
        filler = torch.empty(FILLER_BYTES, dtype=torch.uint8, device=self.device)
        spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(REPEATS)]
        for start, end in spans:
            filler.zero_()
            start.record()
            call()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in spans) / 1e3
