"""`Weights` fused from tensors that go by their names in a checkpoint, wherever those come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.reading.expert_names import ExpertNames
from kvgate.engine.model.weights.fused import LayerWeights
from kvgate.engine.model.weights.quantized import Matrix

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head"
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")

Cut = Callable[[str, Any], Any]  # from a tensor's name and the tensor, or its `Quantized`, to the part that is wanted


def whole(_name: str, tensor: Any) -> Any:
    return tensor


class NamedWeights(ABC):
    _expert_names: ExpertNames

    def __init__(self, config: ModelConfig, cut: Cut) -> None:
        self._config = config
        self._cut = cut

    def embedding(self) -> Tensor:
        return self._read(EMBEDDING)

    def layer(self, index: int, experts: range | None = None) -> LayerWeights:
        """With `experts`, it reads no others. The router is whole all the same."""

        def vector(*names: str) -> Tensor:
            return self._read(*(f"model.layers.{index}.{name}" for name in names))

        def matrix(*names: str) -> Matrix:
            return self._matrix(*(f"model.layers.{index}.{name}" for name in names))

        config, router = self._config, None
        gate_up: Matrix
        down: Matrix
        if config.mixture and config.has_experts(index):
            wanted = experts or range(config.mixture.experts)
            router, gate_up, down = self._expert_names.read(index, wanted, self._view, self._cut)
        else:
            gate_up, down = matrix(*GATE_UP), matrix("mlp.down_proj")
        return LayerWeights(
            attention_norm=vector("input_layernorm.weight"),
            qkv=matrix(*QKV),
            qkv_bias=vector(*(f"{part}.bias" for part in QKV)) if config.qkv_bias else None,
            query_norm=vector("self_attn.q_norm.weight") if config.qk_norm else None,
            key_norm=vector("self_attn.k_norm.weight") if config.qk_norm else None,
            attention_out=matrix("self_attn.o_proj"),
            mlp_norm=vector("post_attention_layernorm.weight"),
            gate_up=gate_up,
            down=down,
            router=router,
        )

    def final_norm(self) -> Tensor:
        return self._read(FINAL_NORM)

    def head(self) -> Matrix:
        return self.embedding() if self._config.tied_head else self._matrix(HEAD)

    def _matrix(self, *names: str) -> Matrix:
        return self._read(*(f"{name}.weight" for name in names))

    def _read(self, *names: str) -> Tensor:
        """Always a copy: a view of a mapped file would change, or fault, when the file is overwritten."""
        return torch.cat([self._cut(name, self._view(name)) for name in names])

    @abstractmethod
    def _view(self, name: str) -> Tensor: ...
