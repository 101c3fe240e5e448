"""The rounding of one matrix to codes: to the nearest, or with GPTQ's error compensation (Frantar et al., 2022).

If a row's weights are off by d, its output is off by d H d' in the mean square, where the Hessian H holds the mean
products of the inputs. With H = C C' and C lower triangular, that is the sum over i of (d[i:] . C[i:, i])². So the
columns are rounded from the last to the first, and each aims at the value that cancels, in its own term, the errors of
those before it. What is left of its own error costs C[i, i]², which is therefore its weight in fitting the grids. The
grids are fitted beforehand, so the columns can go in any order: the strongest inputs go first.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgate.engine.model.weights.base import GROUP_MULTIPLE, Kind, QuantizedMatrix, concatenate, rotate
from kvgate.engine.model.weights.budget import FINEST_GROUP

INT4_REFITS = 2
# Rounded at a time: on a CPU so that the float32 copies stay in its cache, and on a GPU so that launches are few.
_CPU_SLICE_WEIGHTS, _GPU_SLICE_WEIGHTS = 2**16, 2**25
_SPANS = (1.05, 0.98, 0.91, 0.84)  # the shares of a group's range that the search for its grid starts from
_KEPT_CORRELATION = 0.6  # a short text overstates correlations, and trusting them all does worse on other texts
_RUN_COLUMNS = 32  # their errors reach the other columns in one product

_LARGEST_CODE = {"int8": 127, "fp8": 448}
_LEAST_SCALE = 2**-14  # the smallest normal float16


def quantize(matrix: Tensor, kind: Kind, group: int = FINEST_GROUP, *, rotated: bool = False) -> QuantizedMatrix:
    """To the nearest. Only int4 has groups. The others have a scale for each row, and int8 may be `rotated` first."""
    if kind == "int4":
        return round_int4(matrix, torch.ones(matrix.shape[1], device=matrix.device), group)
    if rotated and matrix.shape[1] % GROUP_MULTIPLE == 0:
        return replace(concatenate([_by_row(rotate(rows.float()), kind) for rows in row_slices(matrix)]), rotated=True)
    return concatenate([_by_row(rows.float(), kind) for rows in row_slices(matrix)])


def round_int4(matrix: Tensor, importance: Tensor, group: int, spans: Sequence[float] = (1,)) -> QuantizedMatrix:
    """To the nearest, on grids that favour the columns of greater `importance`."""
    return concatenate([_by_group(rows.float(), importance, group, spans) for rows in row_slices(matrix)])


def round_int4_compensated(matrix: Tensor, hessians: Sequence[Tensor], group: int) -> QuantizedMatrix:
    """Each Hessian is of the next so many columns, which are whole groups. It needs a positive diagonal."""
    blocks = matrix.split_with_sizes([len(hessian) for hessian in hessians], dim=1)
    parts = [_compensated(block, hessian, group) for block, hessian in zip(blocks, hessians, strict=True)]
    codes, scales, zeros = (
        torch.cat([getattr(part, name) for part in parts], dim=1) for name in ("codes", "scales", "zeros")
    )
    return replace(parts[0], codes=codes, scales=scales, zeros=zeros)


def dequantize(matrix: QuantizedMatrix) -> Tensor:
    groups = torch.arange(matrix.shape[1], device=matrix.codes.device) // matrix.group
    values = matrix.codes.float()
    values = (values if matrix.zeros is None else values - matrix.zeros[:, groups]) * matrix.scales[:, groups]
    return rotate(values) * GROUP_MULTIPLE if matrix.rotated else values


def row_slices(matrix: Tensor) -> Sequence[Tensor]:
    weights = _CPU_SLICE_WEIGHTS * torch.get_num_threads() if matrix.is_cpu else _GPU_SLICE_WEIGHTS
    return torch.split(matrix, max(1, weights // matrix.shape[1]))


def _by_row(values: Tensor, kind: Kind) -> QuantizedMatrix:
    scales = values.abs().amax(1, keepdim=True).clamp_(min=1e-20) / _LARGEST_CODE[kind]
    values = values / scales
    codes = values.to(torch.float8_e4m3fn) if kind == "fp8" else values.round_().to(torch.int8)
    return QuantizedMatrix(kind, codes, scales, None, values.shape[1])


def _by_group(values: Tensor, importance: Tensor, group: int, spans: Sequence[float]) -> QuantizedMatrix:
    """From each span, refit a group's grid to its codes by weighted least squares, and keep the best grid."""
    columns = values.shape[1]
    padding = (0, -columns % group)
    groups = pad(values, padding, "replicate").reshape(len(values), -1, group)
    shares = pad(importance, padding).view(-1, group)
    shares = shares / shares.sum(1, keepdim=True)
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    mean = (groups * shares).sum(2, keepdim=True)
    # In a nearly constant group, this floor keeps the zero point within what a float16 holds to a fraction of a code.
    least_scales = (mean.abs() / 64).clamp_(min=_LEAST_SCALE)
    grids, errors = [], []
    for span in spans:
        scales = ((high - low) * (span / 15)).maximum(least_scales)
        zeros = -0.5 - (high + low) / 2 / scales
        for _ in range(INT4_REFITS):
            codes = _nearest(groups, scales, zeros)
            mean_code = (codes * shares).sum(2, keepdim=True)
            weighted = codes.sub_(mean_code) * shares
            spread = codes.mul_(weighted).sum(2, keepdim=True).clamp_(min=1e-6)
            scales = (weighted.mul_(groups).sum(2, keepdim=True) / spread).maximum(least_scales)
            zeros = mean_code - mean / scales
        grids.append(torch.stack([scales, zeros]))
        missed = _nearest(groups, scales, zeros).sub_(zeros).mul_(scales).sub_(groups)
        errors.append(missed.square_().mul_(shares).sum(2, keepdim=True))
    best = torch.stack(errors).min(0).indices
    scales, zeros = torch.stack(grids).take_along_dim(best[None, None], 0)[0].half().float()
    codes = _nearest(groups, scales, zeros).flatten(1)[:, :columns].to(torch.int8)
    return QuantizedMatrix("int4", codes, scales[..., 0], zeros[..., 0], min(group, columns))


def _nearest(values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return values.mul(1 / scales).add_(zeros).round_().clamp_(-8, 7)


def _compensated(matrix: Tensor, hessian: Tensor, group: int) -> QuantizedMatrix:
    order = hessian.diagonal().argsort(stable=True)
    places = order.argsort()
    hessian = hessian[order][:, order]
    factor = torch.linalg.cholesky(hessian.lerp(hessian.diagonal().diag(), 1 - _KEPT_CORRELATION))
    grids = round_int4(matrix, factor.diagonal().square()[places], group, _SPANS)
    assert grids.zeros is not None
    # From here on a column is a row, and they are in `order`.
    feedback = (factor / factor.diagonal()).T.contiguous()
    scales, zeros = grids.scales.T.contiguous().unbind(), grids.zeros.T.contiguous().unbind()
    groups: list[int] = (order // group).tolist()
    errors = matrix.T[order].float().contiguous()  # each holds its weights until it is rounded
    codes = torch.empty_like(errors, dtype=torch.int8)
    for end in range(len(errors), 0, -_RUN_COLUMNS):
        start = max(0, end - _RUN_COLUMNS)
        aims = errors[start:end].addmm(feedback[start:end, end:], errors[end:])
        for column in reversed(range(start, end)):
            scale, zero, done = scales[groups[column]], zeros[groups[column]], slice(column + 1, end)
            aim = aims[column - start].addmv_(errors[done].T, feedback[column, done])
            codes[column] = code = zero.addcdiv(aim, scale).round_().clamp_(-8, 7)
            errors[column].addcmul_(code.sub_(zero), scale, value=-1)
    return replace(grids, codes=codes[places].T)
