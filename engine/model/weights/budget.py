"""The bits that `quantization: int4` may spend, and which matrices get them. It imports no torch."""

from collections.abc import Mapping
from itertools import pairwise

from kvgate.engine.model.config import ModelConfig, fused_shapes

MatrixId = tuple[int, str]  # a layer's index, and a name in `fused_shapes`
Groups = Mapping[MatrixId, int | None]  # the inputs that share a 4-bit grid, or None for a matrix that is int8

FINEST_GROUP = 32
NARROW_MODEL = 1024  # a model with a smaller hidden size loses much more to rounding, and is small anyway
# For each group: the bits of a weight, with a float16 scale and zero point, and about how much a matrix then loses.
_BITS = {128: 4.25, 64: 4.5, FINEST_GROUP: 5, None: 8}
_RELATIVE_LOSS = {128: 2, 64: 1.45, FINEST_GROUP: 1, None: 0}


def mean_int4_bits(hidden_size: int, layer_parameters: int, head_parameters: int) -> float:
    """In the layers. With the head, that comes to about the size of llama.cpp's Q4_K_M, whose head has 6.5 bits."""
    if hidden_size < NARROW_MODEL:
        return 5.5
    return max(4.4, 4.75 - 1.5 * head_parameters / max(1, layer_parameters))


def choose_groups(config: ModelConfig, losses: Mapping[MatrixId, float] | None = None) -> Groups:
    """Every matrix starts coarse, and the steps that save most loss for their bits are taken while the budget lasts.

    `losses` are those in the finest group. Without them, every weight counts the same.
    """
    sizes, groups, steps = {}, {}, []
    for index in range(config.layers):
        for name, (inputs, widths) in fused_shapes(config).items():
            sizes[index, name] = size = inputs * sum(widths)
            choices = [group for group in _BITS if group in (None, FINEST_GROUP) or inputs % (group or 1) == 0]
            groups[index, name] = choices[0]
            for coarse, fine in pairwise(choices):
                bits = size * (_BITS[fine] - _BITS[coarse])
                saved = (losses[index, name] if losses else size) * (_RELATIVE_LOSS[coarse] - _RELATIVE_LOSS[fine])
                steps.append((saved / bits, bits, (index, name), coarse, fine))
    total = sum(sizes.values())
    spare = total * mean_int4_bits(config.hidden_size, total, config.vocab_size * config.hidden_size)
    spare -= sum(size * _BITS[groups[matrix]] for matrix, size in sizes.items())
    for _, bits, matrix, coarse, fine in sorted(steps, key=lambda step: -step[0]):
        if groups[matrix] == coarse and bits <= spare:
            groups[matrix], spare = fine, spare - bits
    return groups
