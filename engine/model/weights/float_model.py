"""The unquantized model as calibration runs it: a layer at a time, with gradients, showing each product to a hook.

A decoder cannot serve here, since it holds every layer and writes its KV in place.
"""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import fields, replace

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.rope import rope_tables
from kvgate.engine.model.weights.base import LayerWeights, Weights

Hook = Callable[[str, Tensor, Tensor], None]  # given a matrix's name, inputs and outputs, with a row for each token

_PROGRESS_EVERY_S = 15

_log = logging.getLogger(__name__)


class FloatModel:
    """A dense model on `device`, for windows of one length. Hidden states are float32 [windows, tokens, hidden]."""

    def __init__(self, config: ModelConfig, weights: Weights, device: torch.device, tokens: int) -> None:
        self.config, self.device = config, device
        self._weights = weights
        has_bf16 = device.type != "cpu" or "avx512_bf16" in _cpu_features()
        self.dtype = torch.bfloat16 if has_bf16 else torch.float32  # of the products
        self._cos, self._sin = (table.to(device) for table in rope_tables(replace(config, context_tokens=tokens)))
        positions = torch.arange(tokens, device=device)
        self._ages = positions[:, None] - positions

    def embed(self, windows: Tensor) -> Tensor:
        return self._weights.embedding()[windows].to(self.device, torch.float32)

    def layers(self, task: str, *, backward: bool = False) -> Iterator[tuple[int, LayerWeights[Tensor]]]:
        """Each with its index, on the device and in the checkpoint's dtype. A slow `task` logs its progress."""
        count, logged_s = self.config.layers, time.monotonic()
        for done, index in enumerate(range(count)[:: -1 if backward else 1]):
            if time.monotonic() - logged_s > _PROGRESS_EVERY_S:
                _log.info("%s: %d of %d layers done", task, done, count)
                logged_s = time.monotonic()
            layer = self._weights.layer(index)
            parts = {field.name: getattr(layer, field.name) for field in fields(layer)}
            parts |= {name: part.to(self.device) for name, part in parts.items() if part is not None}
            yield index, LayerWeights(**parts)

    def head(self) -> tuple[Tensor, Tensor]:
        """The final norm and the head."""
        head = self._weights.head()
        assert isinstance(head, Tensor)
        return self._weights.final_norm().to(self.device), head.to(self.device)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight.shape, weight.float(), self.config.norm_eps)

    def run(self, index: int, layer: LayerWeights[Tensor], hidden: Tensor, hook: Hook = lambda *_: None) -> Tensor:
        def product(name: str, x: Tensor) -> Tensor:
            inputs = x.flatten(0, 1).to(self.dtype)
            outputs = linear(inputs, getattr(layer, name).to(self.dtype))
            hook(name, inputs, outputs)
            return outputs.float().view(*x.shape[:2], -1)

        qkv = product("qkv", self.norm(hidden, layer.attention_norm))
        attended = self._attend(index, layer, qkv if layer.qkv_bias is None else qkv + layer.qkv_bias)
        hidden = hidden + product("attention_out", attended)
        gate, up = product("gate_up", self.norm(hidden, layer.mlp_norm)).chunk(2, dim=2)
        return hidden + product("down", silu(gate) * up)

    def _attend(self, index: int, layer: LayerWeights[Tensor], qkv: Tensor) -> Tensor:
        """Written out, because the gradients of a GPU's fused attention differ from run to run."""
        config, (windows, tokens, _) = self.config, qkv.shape
        heads = qkv.view(windows, tokens, -1, config.head_dim).transpose(1, 2)
        query, key, value = heads.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            query, key = self.norm(query, layer.query_norm), self.norm(key, layer.key_norm)
        query = torch.unflatten(self._rotated(query) * config.head_dim**-0.5, 1, (config.kv_heads, -1))
        unseen = (self._ages < 0) | (self._ages >= (config.window(index) or tokens))
        scores = (query @ self._rotated(key)[:, :, None].mT).masked_fill_(unseen, -torch.inf)
        return (scores.softmax(4) @ value[:, :, None]).permute(0, 3, 1, 2, 4).flatten(2)

    def _rotated(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=3)
        return torch.cat([first * self._cos - second * self._sin, second * self._cos + first * self._sin], dim=3)


def _cpu_features() -> set[str]:
    """An older torch does not tell."""
    if not hasattr(torch.cpu, "get_capabilities"):
        return set()
    return {name for name, present in torch.cpu.get_capabilities().items() if present}
