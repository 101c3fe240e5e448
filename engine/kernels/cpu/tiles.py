"""The register tile, in which nearly all of a step's arithmetic happens.

A core can multiply faster than it can load, so a fast loop must use each load many times. A tile holds up to
`TILE_ROWS` by `TILE_COLUMNS` sums in vector registers. Each pass of its loop loads two vectors of weights, keys or
values, and adds their products with one input from each row. The sums go to memory only when the loop ends. The code is
written as IR, once for each height, because a compiler left to itself spills the sums to the stack.

Every sum is one chain of multiply-adds in a fixed order, so its bits do not depend on the tile's height or on the rows
beside it.
"""

from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir
from numba.core import cgutils

from kvgate.engine.kernels.cpu import emit, target
from kvgate.engine.kernels.cpu.emit import FLOATS, I64, advance, constant, loop
from kvgate.engine.kernels.cpu.target import LANES, TASK_PANELS, TILE_ROWS

# A tile of no more rows takes all of a strip's panels at once. It may fill the registers only where `update` pins them.
WIDE_ROWS = (TILE_ROWS if target.PAIR_PRODUCT else TILE_ROWS - 1) // TASK_PANELS
SHORT_ROWS = 2  # a tile of no more waits for memory, and has registers to spare

_VECTOR_BYTES = 4 * LANES


Product = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]  # a sum, plus the product of two vectors


def add_floats(builder: ir.IRBuilder, total: ir.Value, vector: ir.Value, factor: ir.Value) -> ir.Value:
    return emit.fma(builder, factor, vector, total)


class Tile:
    """The sums of a register tile of one height. Its methods write IR."""

    def __init__(self, builder: ir.IRBuilder, height: int, kind: ir.VectorType = FLOATS) -> None:
        self._builder = builder
        self.sums = [[cgutils.alloca_once(builder, kind) for _ in range(2)] for _ in range(height)]
        for pair in self.sums:
            for total in pair:
                builder.store(constant(0, kind), total)

    def read(self, source: ir.Value, stride: int) -> None:
        builder = self._builder
        for row, pair in enumerate(self.sums):
            start = advance(builder, source, I64(row * stride), 4)
            for half, total in enumerate(pair):
                builder.store(emit.load(builder, start, half * _VECTOR_BYTES), total)

    def write(self, place: ir.Value, stride: int) -> None:
        builder = self._builder
        for row, pair in enumerate(self.sums):
            start = advance(builder, place, I64(row * stride), 4)
            for half, total in enumerate(pair):
                emit.store(builder, start, half * _VECTOR_BYTES, builder.load(total))

    def accumulate(self, inputs: ir.Value, stride: int, vectors: Sequence[ir.Value], add: Product = add_floats) -> None:
        """Each row gains `vectors` times one word of its inputs. Rows of those are `stride` words apart."""
        builder = self._builder
        for row, pair in enumerate(self.sums):
            factor = emit.splat(builder, emit.load(builder, inputs, 4 * row * stride, vectors[0].type.element))
            for total, vector in zip(pair, vectors, strict=True):
                self.update(total, add(builder, builder.load(total), vector, factor))

    def update(self, total: ir.Value, value: ir.Value) -> None:
        """Store a new sum. On x86 it passes through an empty instruction, across which LLVM regroups nothing.

        In a tall tile that also keeps the loads in order. Left alone, LLVM starts them early and spills sums.
        """
        if target.PAIR_PRODUCT:
            kind = ir.FunctionType(value.type, [value.type])
            value = self._builder.asm(kind, "", "=v,0", [value], side_effect=len(self.sums) > SHORT_ROWS)
        self._builder.store(value, total)


def heights(builder: ir.IRBuilder, height: ir.Value) -> Iterator[int]:
    """A switch: what the caller writes for each number of rows runs when `height` equals it."""
    after = builder.append_basic_block()
    switch = builder.switch(height, after)
    for rows in range(1, TILE_ROWS + 1):
        builder.position_at_end(block := builder.append_basic_block())
        switch.add_case(I64(rows), block)
        yield rows
        builder.branch(after)
    builder.position_at_end(after)


def passes(builder: ir.IRBuilder, height: ir.Value) -> Iterator[tuple[int, list[ir.Value]]]:
    """As `heights`, with the panels of a strip to take together: all if the registers hold their sums, else each."""
    for rows in heights(builder, height):
        if rows <= WIDE_ROWS:
            yield rows, [I64(panel) for panel in range(TASK_PANELS)]
        else:
            with loop(builder, I64(0), I64(TASK_PANELS)) as panel:
                yield rows, [panel]
