"""The forward pass as a sequence of torch matrix products and kernel calls, on any device."""

from dataclasses import fields, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding, linear

from kvgate.engine.kernels.interface import Kernels, Pages
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.decoder import Batch
from kvgate.engine.model.rope import rope_tables
from kvgate.engine.model.weights import LayerWeights, Weights
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

# Triton compiles a kernel anew for each pattern of 16-byte alignment among its pointers.
ALIGNED_INT32S = 4


class EagerDecoder:
    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._config = config
        self._kernels = kernels
        self._device = device
        self._dtype = dtype
        self._embedding = weights.embedding().to(device, dtype)
        self._layers = [self._place(weights.layer(index)) for index in range(config.layers)]
        self._final_norm = weights.final_norm().to(device, dtype)
        self._head = self._embedding if config.tied_head else weights.head().to(device, dtype)
        self._cos, self._sin = (table.to(device) for table in rope_tables(config))
        self._caches: list[tuple[Tensor, Tensor]] = []

    @property
    def kv_bytes_per_token(self) -> int:
        config = self._config
        return 2 * config.layers * config.kv_heads * config.head_dim * self._dtype.itemsize

    def allocate(self, total_blocks: int) -> None:
        config = self._config
        self._caches = []  # two pools may not fit at once
        shape = (config.layers, 2, total_blocks, config.kv_heads, BLOCK_TOKENS, config.head_dim)
        pool = torch.empty(shape, dtype=self._dtype, device=self._device)
        self._caches = [(keys, values) for keys, values in pool]

    def forward(self, batch: Batch) -> Tensor:
        # Triton launches on the thread's current GPU, wherever the tensors are.
        with torch.accelerator.device_index(self._device.index):
            return self._forward(batch)

    def _forward(self, batch: Batch) -> Tensor:
        kernels, eps = self._kernels, self._config.norm_eps
        tokens, positions, slots, logit_rows, starts, context_lengths, block_tables = self._upload(
            batch.tokens,
            batch.positions,
            batch.slots,
            batch.logit_rows,
            batch.starts,
            batch.context_lengths,
            batch.block_tables,
        )
        chunk_rows = np.diff(batch.starts)
        pages = Pages(
            starts,
            context_lengths,
            block_tables,
            decodes=int(np.logical_and.accumulate(chunk_rows == 1).sum()),
            longest_chunk=int(chunk_rows.max()),
            longest_context=int(batch.context_lengths.max()),
        )

        hidden = embedding(tokens, self._embedding)
        for layer, (key_cache, value_cache) in zip(self._layers, self._caches, strict=True):
            query, key, value = self._project(layer, kernels.rms_norm(hidden, layer.attention_norm, eps))
            kernels.rope(query, key, positions, self._cos, self._sin)
            kernels.write_kv(key, value, key_cache, value_cache, slots)
            attended = kernels.attention(query, key_cache, value_cache, pages)
            hidden.addmm_(attended.flatten(1), layer.attention_out.T)
            gate_up = linear(kernels.rms_norm(hidden, layer.mlp_norm, eps), layer.gate_up)
            hidden.addmm_(kernels.swiglu(gate_up), layer.down.T)

        if len(batch.logit_rows) == 0:
            return torch.empty(0, self._config.vocab_size, device=self._device)
        return linear(kernels.rms_norm(hidden[logit_rows], self._final_norm, eps), self._head).float()

    def _project(self, layer: LayerWeights, normed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and value, each [rows, its heads, head_dim]."""
        config = self._config
        heads = linear(normed, layer.qkv, layer.qkv_bias).view(len(normed), -1, config.head_dim)
        query, key, value = heads.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            query = self._kernels.rms_norm(query, layer.query_norm, config.norm_eps)
            key = self._kernels.rms_norm(key, layer.key_norm, config.norm_eps)
        return query, key, value

    def _place(self, layer: LayerWeights) -> LayerWeights:
        tensors = {field.name: getattr(layer, field.name) for field in fields(layer)}
        placed = {name: tensor.to(self._device, self._dtype) for name, tensor in tensors.items() if tensor is not None}
        return replace(layer, **placed)

    def _upload(self, *arrays: NDArray[np.int32]) -> list[Tensor]:
        """Move all of a step's indices in one copy."""
        offsets = [0]
        for array in arrays:
            offsets.append(offsets[-1] + array.size + -array.size % ALIGNED_INT32S)
        packed = np.zeros(offsets.pop(), np.int32)
        for array, offset in zip(arrays, offsets, strict=True):
            packed[offset : offset + array.size] = array.ravel()
        moved = torch.from_numpy(packed).to(self._device)
        return [
            moved[offset : offset + array.size].view(array.shape) for array, offset in zip(arrays, offsets, strict=True)
        ]
