"""The quantization of a checkpoint, one layer at a time, by what its matrices read while it runs on calibration.txt."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.model.config import ModelConfig, fused_shapes
from kvgate.engine.model.weights.base import Kind, LayerWeights, QuantizedMatrix, Weights, concatenate
from kvgate.engine.model.weights.budget import choose_groups
from kvgate.engine.model.weights.float_model import FloatModel
from kvgate.engine.model.weights.rounding import quantize, round_int4_compensated, row_slices
from kvgate.engine.model.weights.sensitivity import int4_losses
from kvgate.engine.model.weights.smoothing import SMOOTHED, Factors, column_factors, smoothed

METHOD_VERSION = 2  # raise it with any change that gives other codes, or cached weights stay as they were
CALIBRATION_TEXT = Path(__file__).with_name("calibration.txt")
MAX_CALIBRATION_TOKENS = 4608

_WINDOW_TOKENS = 256
_FEW_WINDOWS = 5  # enough for mean squares, and the most that run at once. Hessians need all the text.
_HESSIAN_COLUMNS = 2048  # wider matrices are rounded in blocks, which keeps the time linear in a model's size
_DAMPING = 0.3  # of the median mean square, for inputs that other texts use more than this one


class _InputStatistics:
    """The mean squares of a matrix's inputs and, if asked, the diagonal blocks of its Hessian, as sums."""

    def __init__(self, *, correlates: bool) -> None:
        self._correlates = correlates
        self._squares = torch.zeros(())
        self._blocks: list[Tensor] = []

    def add(self, inputs: Tensor) -> None:
        self._squares = self._squares + inputs.float().square_().sum(0)
        if self._correlates:
            blocks = [(part.T @ part).float() for part in torch.split(inputs, _HESSIAN_COLUMNS, dim=1)]
            self._blocks = list(map(Tensor.add_, blocks, self._blocks)) or blocks

    def squares(self) -> Tensor:
        if not self._squares.isfinite().all():
            raise ModelError("The model cannot be quantized, because it computes numbers that are not finite.")
        return self._squares + (_DAMPING * self._squares.median()).clamp_(min=1e-12)

    def hessians(self, factors: Tensor) -> list[Tensor]:
        """Of the inputs times `factors`."""
        parts = (torch.split(each, _HESSIAN_COLUMNS) for each in (self.squares(), factors))
        return [
            block.diagonal_scatter(squares) * scale * scale[:, None]
            for block, squares, scale in zip(self._blocks, *parts, strict=True)
        ]


class Quantizer:
    """It quantizes a dense model's `weights` on `device`. Take all its `layers`, and then its `head`."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        kind: Kind,
        device: torch.device,
        encode: Callable[[str], list[int]],
        rotated: bool = False,
    ) -> None:
        self._rotated = rotated
        windows = _windows(config, encode)
        few = windows[:: -(-len(windows) // _FEW_WINDOWS)]
        self._row_kind: Kind = "fp8" if kind == "fp8" else "int8"  # of the matrices that have no group
        with torch.inference_mode(False), torch.enable_grad():  # whatever the calling program has set
            self._model = FloatModel(config, weights, device, windows.shape[1])
            self._groups = choose_groups(config, int4_losses(self._model, few)) if kind == "int4" else {}
        self._hidden = list(torch.split(self._model.embed(windows if kind == "int4" else few), _FEW_WINDOWS))

    def layers(self) -> Iterator[tuple[LayerWeights[QuantizedMatrix], Factors]]:
        """Each with the factors by which it was smoothed."""
        return starmap(self._quantized, self._model.layers("rounding"))

    def head(self) -> tuple[Tensor, QuantizedMatrix]:
        """The final norm and the head, which is int8: its errors reach the logits with nothing to average them out."""
        norm, head = self._model.head()
        inputs = _InputStatistics(correlates=False)
        for hidden in self._hidden:
            inputs.add(self._model.norm(hidden, norm).flatten(0, 1))
        factors = column_factors(head, inputs.squares())
        if self._model.config.tied_head:  # tokens are looked up in it too
            factors.fill_(1)
        return norm * factors, concatenate(
            [quantize(rows / factors, "int8", rotated=self._rotated) for rows in row_slices(head)]
        )

    def _quantized(self, index: int, layer: LayerWeights[Tensor]) -> tuple[LayerWeights[QuantizedMatrix], Factors]:
        model = self._model
        groups = {name: self._groups.get((index, name)) for name in fused_shapes(model.config)}
        inputs = {name: _InputStatistics(correlates=group is not None) for name, group in groups.items()}
        run = partial(model.run, index, layer, hook=lambda name, given, _: inputs[name].add(given))
        self._hidden = list(map(run, self._hidden))
        factors = {name: column_factors(getattr(layer, name), inputs[name].squares()) for name in SMOOTHED}
        layer = smoothed(layer, factors)

        def rounded(name: str) -> QuantizedMatrix:
            matrix = getattr(layer, name)
            if (group := groups[name]) is None:
                return quantize(matrix, self._row_kind, rotated=self._rotated)
            own_factors = factors.get(name, torch.ones(matrix.shape[1], device=model.device))
            return round_int4_compensated(matrix, inputs[name].hessians(own_factors), group)

        matrices: dict[str, Any] = {name: rounded(name) for name in groups}
        return cast(LayerWeights[QuantizedMatrix], replace(layer, **matrices)), factors


def _windows(config: ModelConfig, encode: Callable[[str], list[int]]) -> Tensor:
    """[windows, tokens], from all over the text. Each starts as a prompt does."""
    start = encode("")[:1]
    text = [token for token in encode(CALIBRATION_TEXT.read_text("utf-8"))[len(start) :] if token < config.vocab_size]
    if not text:
        raise ModelError("The model cannot be quantized, because its tokenizer gives no token that the model has.")
    length = max(1, min(min(_WINDOW_TOKENS, config.context_tokens) - len(start), len(text)))
    count = min(len(text) // length, MAX_CALIBRATION_TOKENS // _WINDOW_TOKENS)
    firsts = [len(text) * index // count for index in range(count)]
    return torch.tensor([start + text[first : first + length] for first in firsts])
