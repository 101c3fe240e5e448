"""Which tensors hold one quantized matrix in each layout, and how they become a `Quantized`.

Packed codes are unsigned, and fill an int32 from its lowest bits up.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.engine.model.published.scheme import Scheme
from kvgate.engine.model.weights.quantized import Quantized

FLOATS = ("BF16", "F16", "F32")

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight neighbouring outputs is


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS


def headers(scheme: Scheme, rows: int, columns: int, has: Container[str]) -> dict[str, Header]:
    """By the last part of each tensor's name. `has` holds those that the checkpoint has for this matrix."""
    per_word = 32 // _bits(scheme)
    scale_rows, groups = _ceil(rows, scheme.scale_rows), _ceil(columns, scheme.group)

    def words(*shape: int) -> Header:
        return Header(shape, ("I32",))

    if scheme.layout == "plain":
        codes = Header((rows, columns), ("F8_E4M3" if scheme.kind == "fp8" else "I8",))
        zeros = Header((scale_rows, groups), ("I8",))
        found = {"weight": codes, _scale_name(has): Header((scale_rows, groups))}
    elif scheme.layout == "packed":
        zeros = (
            words(_ceil(scale_rows, per_word), groups)
            if scheme.scale_rows == 1
            else Header((scale_rows, groups), ("I8",))
        )
        found = {"weight_packed": words(rows, _ceil(columns, per_word)), "weight_scale": Header((scale_rows, groups))}
    else:
        shape = (columns, _ceil(rows, per_word)) if scheme.layout == "awq" else (_ceil(columns, per_word), rows)
        return {
            "qweight": words(*shape),
            "qzeros": words(groups, _ceil(rows, per_word)),
            "scales": Header((groups, rows)),
        }
    return found | {"weight_zero_point": zeros} if scheme.has_zeros else found


def unpack(scheme: Scheme, rows: int, columns: int, has: Container[str], read: Callable[[str], Tensor]) -> Quantized:
    bits, zeros = _bits(scheme), None
    if scheme.layout == "awq":
        codes, zeros = (
            torch.unflatten(_signed(read(name), bits), 1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        scales = read("scales").T
    elif scheme.layout in ("gptq", "gptq_v2"):
        # The first version stores each zero point less one, and a borrow runs on into the next of its word.
        ones = 0 if scheme.layout == "gptq_v2" else 0x11111111 if bits == 4 else 0x01010101
        codes, zeros, scales = (
            _signed(read("qweight").T, bits),
            _signed(read("qzeros") + ones, bits).T,
            read("scales").T,
        )
    else:
        codes = read("weight") if scheme.layout == "plain" else _signed(read("weight_packed"), bits)
        scales = read(_scale_name(has))
        if scheme.has_zeros:
            zeros = read("weight_zero_point")
            zeros = _signed(zeros.T, bits).T if zeros.dtype == torch.int32 else zeros

    def by_row(table: Tensor) -> Tensor:
        return table.float().reshape(-1, _ceil(columns, scheme.group))[torch.arange(rows) // scheme.scale_rows]

    # Symmetric GPTQ stores zero points too, all in the middle. Without them the kernels have less to read.
    zeros = by_row(zeros) if zeros is not None and zeros.any() else None
    return Quantized(scheme.kind, codes[:rows, :columns], by_row(scales), zeros, min(scheme.group, columns))


def _signed(words: Tensor, bits: int) -> Tensor:
    """Each row's words as int8 codes, less the middle of their range."""
    codes = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), dim=2).flatten(1)
    return (codes - (1 << (bits - 1))).view(torch.int8)


def _scale_name(has: Container[str]) -> str:
    """Despite the name, codes are multiplied by either."""
    return "weight_scale_inv" if "weight_scale_inv" in has else "weight_scale"


def _bits(scheme: Scheme) -> int:
    return 4 if scheme.kind == "int4" else 8


def _ceil(count: int, size: int) -> int:
    return -(-count // size)
