"""The arithmetic that a `dtype` means on this processor."""

from typing import NamedTuple

from kvgate.engine.kernels.cpu.target import TARGET
from kvgate.engine.options import Dtype


class Arithmetic(NamedTuple):
    """How products are made. The default rounds no float."""

    bfloat16: bool = False  # floats are rounded to it, and only their sums are float32
    byte_inputs: bool = False  # integer weights meet inputs of 8 bits, not 16


def arithmetic_for(dtype: Dtype) -> Arithmetic:
    if dtype == "float32":
        return Arithmetic()
    return Arithmetic(dtype == "bfloat16" or TARGET.prefers_bfloat16, bool(TARGET.byte_dot))
