"""Adds each row's adapter to a product."""

from typing import NamedTuple

import numpy as np

from kvgate.engine.kernels.cpu.adapters.tiles import BLOCK_RANKS, STRIP_VECTORS
from kvgate.engine.kernels.cpu.jit import compiled
from kvgate.engine.kernels.cpu.memory import Floats, Indices, Records
from kvgate.engine.kernels.cpu.routines import invoke
from kvgate.engine.kernels.cpu.threads import Member, claim, claimed
from kvgate.engine.kernels.cpu.vectors import at

# One adapter's share of one fused matrix, whose parts' ranks lie end to end. All zeros where it has none.
FACTORS = np.dtype(
    [
        ("blocks", np.int64),  # of `BLOCK_RANKS`
        ("block_bytes", np.int64),
        ("lines", np.int64),  # of inputs
        ("depth", np.int64),  # ranks that one vector of outputs takes
        ("strip_bytes", np.int64),
        ("down", np.int64),  # the address of [ranks, inputs]
        ("up", np.int64),  # of [strips, depth, TASK_COLUMNS]
        ("scales", np.int64),  # of float32 [ranks], for both factors
        ("first_ranks", np.int64),  # of int16 [strips, STRIP_VECTORS]
        ("shrink", np.int64),  # routines
        ("expand", np.int64),
    ]
)


class Mix(NamedTuple):
    """Which adapter each of a step's rows has. With no groups, none has any."""

    factors: Records  # [matrices, slots]; never changed, as a late thread counts a finished step's tasks from it
    slots: Indices  # [rows], or -1
    rows: Indices  # those with an adapter, by slot
    groups: Indices  # [groups, 3]: a slot, and where some of its rows start and end in `rows`
    shrunk: Floats  # [rows, ranks]


@compiled
def shrink(member: Member, inputs: Floats, index: int, mix: Mix) -> bool:
    """One phase, in which a task is a block of ranks for a group. False if no row's adapter has matrix `index`."""
    factors, _, rows, groups, shrunk = mix
    blocks = 0
    for group in range(len(groups)):
        blocks = max(blocks, factors[index, groups[group, 0]].blocks)
    if not blocks:
        return False
    while claim(member, len(groups) * blocks):
        group, block = divmod(claimed(member), blocks)
        own, start = factors[index, groups[group, 0]], groups[group, 1]
        if block < own.blocks:
            arguments = (
                at(shrunk, (0, block * BLOCK_RANKS)), shrunk.strides[0], at(inputs, (0, 0)), inputs.strides[0],
                at(rows, (start,)), groups[group, 2] - start, own.down + block * own.block_bytes, own.lines,
                own.scales + 4 * BLOCK_RANKS * block,
            )  # fmt: skip
            invoke(own.shrink, arguments)
    return True


@compiled
def expand(sums: Floats, first_row: int, height: int, strip: int, index: int, mix: Mix) -> None:
    """Add to one tile's sums, for each run of its rows that share an adapter."""
    factors, slots, _, _, shrunk = mix
    start = 0
    for end in range(1, height + 1):
        slot = slots[first_row + start]
        if end < height and slots[first_row + end] == slot:
            continue
        if slot >= 0 and factors[index, slot].blocks:
            own = factors[index, slot]
            arguments = (
                at(sums, (start, 0)), end - start, at(shrunk, (first_row + start, 0)), shrunk.strides[0],
                own.first_ranks + 2 * STRIP_VECTORS * strip, own.up + strip * own.strip_bytes, own.depth,
            )  # fmt: skip
            invoke(own.expand, arguments)
        start = end
