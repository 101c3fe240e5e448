"""What each matrix would cost the model's predictions in 4 bits, measured in one pass forward and one back.

To second order, errors e in a matrix's outputs add (g . e)² / 2 to the KL divergence from the unquantized model, where
g is the gradient of the loss on tokens that the model itself draws. Rounding errors are taken to be independent.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from kvgate.engine.model.weights.base import LayerWeights
from kvgate.engine.model.weights.budget import FINEST_GROUP, MatrixId
from kvgate.engine.model.weights.float_model import FloatModel
from kvgate.engine.model.weights.rounding import dequantize, round_int4, row_slices


def int4_losses(model: FloatModel, windows: Tensor) -> dict[MatrixId, float]:
    """It needs gradients to be enabled."""
    states = [model.embed(windows)]
    for index, layer in model.layers("running the calibration text"):
        states.append(model.run(index, layer, states[-1]))
    gradient = _loss_gradient(model, states.pop())
    losses: dict[MatrixId, float] = {}
    for index, layer in model.layers("measuring each matrix's sensitivity", backward=True):
        gradient, found = _back_through(model, index, layer, states.pop(), gradient)
        losses |= found
    return losses


def _loss_gradient(model: FloatModel, hidden: Tensor) -> Tensor:
    norm, head = model.head()
    head = head.to(model.dtype)
    draws = torch.rand(*hidden.shape[:2], 1, generator=torch.Generator().manual_seed(0)).to(model.device)
    gradients = []
    for window, draw in zip(hidden, draws, strict=True):
        normed = model.norm(state := window.detach().requires_grad_(), norm)
        shares = linear(normed.detach().to(model.dtype), head).softmax(1, torch.float32)
        drawn = (shares.cumsum(1) < draw).sum(1).clamp_(max=len(head) - 1)
        gradients += torch.autograd.grad(normed, state, (shares.to(model.dtype) @ head).float() - head[drawn])
    return torch.stack(gradients)


def _back_through(
    model: FloatModel, index: int, layer: LayerWeights[Tensor], hidden: Tensor, gradient: Tensor
) -> tuple[Tensor, dict[MatrixId, float]]:
    """The gradient at a layer's input, given that at its output, and the losses of its matrices."""
    inputs, outputs = {}, []

    def keep(name: str, given: Tensor, made: Tensor) -> None:
        inputs[name] = given.detach()
        outputs.append(made)

    after = model.run(index, layer, hidden.requires_grad_(), keep)
    gradient, *at_outputs = torch.autograd.grad(after, [hidden, *outputs], gradient)
    return gradient, {
        (index, name): _loss(getattr(layer, name), given, at_output)
        for (name, given), at_output in zip(inputs.items(), at_outputs, strict=True)
    }


def _loss(matrix: Tensor, inputs: Tensor, gradients: Tensor) -> float:
    squares = gradients.float().square()
    by_output = squares.sum(0) / squares.sum().clamp_(min=1e-30)
    by_input = squares.sum(1) @ inputs.float().square() + 1e-30
    errors = (dequantize(round_int4(rows, by_input, FINEST_GROUP)) - rows for rows in row_slices(matrix))
    return float(by_output @ torch.cat([each.square_() @ by_input for each in errors]))
