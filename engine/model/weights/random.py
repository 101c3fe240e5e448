"""Weights for a model of any shape, with no files: for tests, and for measuring hardware before a download."""

import random
from dataclasses import replace

import torch
from torch import Tensor

from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.weights.fused import LayerWeights


class RandomWeights:
    """A tensor depends on the seed and on its own name, so decoders may read them in any order."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, seed: int) -> None:
        self._config = config
        self._dtype = dtype
        self._seed = seed

    def embedding(self) -> Tensor:
        return self._matrix("embedding", self._config.vocab_size, self._config.hidden_size)

    def layer(self, index: int) -> LayerWeights:
        config, hidden = self._config, self._config.hidden_size
        qkv_rows = (config.heads + 2 * config.kv_heads) * config.head_dim
        layer = LayerWeights(
            attention_norm=self._norm(f"{index}.attention_norm", hidden),
            qkv=self._matrix(f"{index}.qkv", qkv_rows, hidden),
            qkv_bias=self._normal(f"{index}.qkv_bias", (qkv_rows,), 0, 0.2) if config.qkv_bias else None,
            query_norm=self._norm(f"{index}.query_norm", config.head_dim) if config.qk_norm else None,
            key_norm=self._norm(f"{index}.key_norm", config.head_dim) if config.qk_norm else None,
            attention_out=self._matrix(f"{index}.attention_out", hidden, config.heads * config.head_dim),
            mlp_norm=self._norm(f"{index}.mlp_norm", hidden),
            gate_up=self._matrix(f"{index}.gate_up", 2 * config.intermediate_size, hidden),
            down=self._matrix(f"{index}.down", hidden, config.intermediate_size),
        )
        if config.mixture is None or index in config.mixture.dense_layers:
            return layer
        experts, inner = config.mixture.experts, config.mixture.inner_size
        return replace(
            layer,
            gate_up=self._matrix(f"{index}.gate_up", experts * 2 * inner, hidden).view(experts, -1, hidden),
            down=self._matrix(f"{index}.down", experts * hidden, inner).view(experts, -1, inner),
            router=self._matrix(f"{index}.router", experts, hidden),
        )

    def final_norm(self) -> Tensor:
        return self._norm("final_norm", self._config.hidden_size)

    def head(self) -> Tensor:
        if self._config.tied_head:
            return self.embedding()
        return self._matrix("head", self._config.vocab_size, self._config.hidden_size)

    def _matrix(self, name: str, rows: int, columns: int) -> Tensor:
        return self._normal(name, (rows, columns), 0, columns**-0.5)  # keeps activations near 1 at any width

    def _norm(self, name: str, width: int) -> Tensor:
        return self._normal(name, (width,), 1, 0.2)

    def _normal(self, name: str, shape: tuple[int, ...], mean: float, deviation: float) -> Tensor:
        generator = torch.Generator().manual_seed(random.Random(f"{self._seed}/{name}").getrandbits(32))
        return torch.empty(shape).normal_(mean, deviation, generator=generator).to(self._dtype)
