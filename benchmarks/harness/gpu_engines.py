"""The engines' half of gpu.py: ours, and transformers' `generate`, on the same requests."""

import itertools
import time
from dataclasses import dataclass

import torch
from adapters import ADAPTERS
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvgate.engine.core import EngineCore
from kvgate.engine.gpu.graphs import GraphDecoder
from kvgate.engine.gpu.overlap import OverlappingRunner
from kvgate.engine.kernels.interface import Kernels
from kvgate.engine.model.adapters.slots import AdapterSlots
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.devices import STEP_LIMITS
from kvgate.engine.model.eager import EagerDecoder
from kvgate.engine.model.weights.fused import LayerWeights
from kvgate.engine.model.weights.random import RandomWeights
from kvgate.engine.scheduling.job import Adapter, Job


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    output_tokens: int
    adapter: Adapter | None = None


class _RepeatedLayer(RandomWeights):
    """Drawing 8 billion numbers takes minutes. Each layer still gets a copy of its own on the GPU."""

    _drawn: LayerWeights | None = None

    def layer(self, index: int) -> LayerWeights:
        self._drawn = self._drawn or super().layer(index)
        return self._drawn


class OurEngine:
    """With no prefix cache, so that a request which is run twice is computed twice."""

    def __init__(
        self, config: ModelConfig, kernels: Kernels, device: torch.device, dtype: torch.dtype, total_blocks: int
    ) -> None:
        decoder = GraphDecoder(EagerDecoder(config, _RepeatedLayer(config, dtype, seed=0), kernels, device, dtype))
        adapters = AdapterSlots(config, decoder, ADAPTERS, max_rank=64)
        runner = OverlappingRunner(config, decoder, total_blocks, STEP_LIMITS[device.type], adapters=adapters)
        self._core = EngineCore(runner)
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

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype, batch_requests: int) -> None:
        from transformers import AutoModelForCausalLM, LlamaConfig

        shape = LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            num_key_value_heads=config.kv_heads,
            head_dim=config.head_dim,
            max_position_embeddings=config.context_tokens,
            eos_token_id=None,
        )
        with device:
            self._model = AutoModelForCausalLM.from_config(shape, dtype=dtype).eval()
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
