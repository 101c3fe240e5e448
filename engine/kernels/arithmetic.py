"""What the CPU kernels round before they multiply."""

from typing import NamedTuple


class Arithmetic(NamedTuple):
    """How products are made. The default rounds no float."""

    bfloat16: bool = False  # floats are rounded to it, and only their sums are float32
    byte_inputs: bool = False  # integer weights meet inputs of 8 bits, not 16
