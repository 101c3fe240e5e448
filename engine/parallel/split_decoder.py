"""The decoder of a rank that shares its layers with others."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from kvgate.engine.kernels.interface import Kernels
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.eager import EagerDecoder, Layer, Placed
from kvgate.engine.model.weights.fused import Weights
from kvgate.engine.options import KvDtype
from kvgate.engine.parallel.layout import Place
from kvgate.engine.parallel.links import Links

_WIDENED_WEIGHTS = 2**18  # at a time, so that the float32 copy stays in the processor's cache


class SplitDecoder(EagerDecoder):
    """Every rank of a stage has the same hidden states, and its own slice of the logits. `config` is the whole model's.

    On a CPU it computes in float32 and keeps 16-bit matrices as they are, or half of them would fill as much as all.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
        kv_dtype: KvDtype,
        place: Place,
        links: Links,
    ) -> None:
        self._links = links
        self._tensor_size, self._stage_size = place.tensor_size, place.stage_size
        self._first_token, self._first_expert = place.vocabulary(config).start, place.experts(config).start
        shard = place.narrow(config)
        super().__init__(shard, weights, kernels, device, dtype, kv_dtype, first=place.first, last=place.last)

    def _embed(self, tokens: Tensor) -> Tensor:
        rows = tokens - self._first_token
        own_rows = rows.clamp(0, self.config.vocab_size - 1)
        found = super()._embed(own_rows).to(self.dtype).masked_fill_((rows != own_rows)[:, None], 0)
        return self._links.sum(found, self._stage_size)

    def _layer_product(self, adapted: Tensor | None, index: int, name: str, x: Tensor, addend: Tensor | None) -> Tensor:
        if name not in ("attention_out", "down"):
            return super()._layer_product(adapted, index, name, x, addend)
        assert addend is not None
        return addend.add_(self._links.sum(super()._layer_product(adapted, index, name, x, None), self._tensor_size))

    def _run_experts(self, layer: Layer, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        return self._links.sum(super()._run_experts(layer, x, choices - self._first_expert, shares), self._stage_size)

    def _product(self, x: Tensor, matrix: Placed, addend: Tensor | None = None) -> Tensor:
        if not isinstance(matrix, Tensor) or matrix.dtype == x.dtype:
            return super()._product(x, matrix, addend)
        slices = torch.split(matrix, max(1, _WIDENED_WEIGHTS // matrix.shape[1]))
        out = torch.cat([linear(x, rows.to(x.dtype)) for rows in slices], dim=1)
        return out if addend is None else out.add_(addend)

    def _place_floats(self, tensor: Tensor) -> Tensor:
        return tensor if self.device.type == "cpu" and tensor.ndim > 1 else super()._place_floats(tensor)
