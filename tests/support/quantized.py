"""The reference for what a `QuantizedMatrix` stands for."""

from kvgate.engine.model.weights.base import GROUP_MULTIPLE, rotate


def dequantize(matrix):
    """Float32 [out, in]."""

    def spread(table):
        return table.repeat_interleave(matrix.group, dim=1)[:, : matrix.shape[1]]

    values = matrix.codes.float()
    if matrix.zeros is not None:
        values -= spread(matrix.zeros)
    values *= spread(matrix.scales)
    return rotate(values) * GROUP_MULTIPLE if matrix.rotated else values
