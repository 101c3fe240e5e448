"""The register tile, in which nearly all of a step's arithmetic happens.

A tile holds up to `TILE_ROWS` by `TILE_COLUMNS` sums. Each pass of its loop loads two vectors of weights, keys or
values, and adds their products with one input from each row. Every sum is one chain of multiply-adds in a fixed
order, so its bits do not depend on the tile's height or on the rows beside it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from itertools import product

import numba
from llvmlite import ir
from numba.core import cgutils

from kvgate.engine.kernels.cpu.jit import instruction
from kvgate.engine.kernels.cpu.target import (
    LANES,
    LINE_BYTES,
    LINE_FLOATS,
    TARGET,
    TASK_COLUMNS,
    TILE_COLUMNS,
    TILE_ROWS,
)
from kvgate.engine.kernels.cpu.vectors import FLOAT, FLOATS, I32, I64, WORDS, call, constant, emit_fma, emit_splat
from kvgate.engine.scheduling.plan import BLOCK_TOKENS

# A core reads memory faster from several places at once. So a matrix is dealt into this many planes, a run of
# inputs (a cache line of 16-bit weights) to each in rotation, and a turn of the tile's loop takes a run from each.
STREAMS = 4
RUN_DEPTH = LINE_BYTES // (2 * TILE_COLUMNS)
TURN_DEPTH = STREAMS * RUN_DEPTH
# Floats between rows of attention's buffers. A constant, so that one register addresses every row;
# an odd number of cache lines, so that the rows fall in different cache sets.
ATTENTION_STRIDE = 256 + LINE_FLOATS

_HEIGHTS = range(1, TILE_ROWS + 1)
_GROUP_TOKENS = STREAMS * BLOCK_TOKENS
_BYTE = ir.IntType(8)
_VECTOR_BYTES = 4 * LANES


class Format(IntEnum):
    """How a panel stores the `TILE_COLUMNS` weights that multiply one input."""

    FLOAT32 = 0
    BFLOAT16 = 1  # word i holds columns i and LANES + i, so that a shift and a mask widen them
    FLOAT16 = 2


FORMATS = [stored for stored in Format if stored != Format.FLOAT16 or TARGET.widens_float16]


class _Tile:
    """Writes the IR of a tile of one height."""

    def __init__(self, builder: ir.IRBuilder, height: int) -> None:
        self._builder = builder
        self._sums = [[cgutils.alloca_once(builder, FLOATS) for _ in range(2)] for _ in range(height)]
        for pair in self._sums:
            for total in pair:
                builder.store(constant(0.0), total)

    def read(self, source: ir.Value, stride: int) -> None:
        builder = self._builder
        for row, pair in enumerate(self._sums):
            for total, vector in zip(
                pair, _load_pair(builder, _advance(builder, source, I64(row * stride), 4)), strict=True
            ):
                builder.store(vector, total)

    def write(self, target: ir.Value, stride: int) -> None:
        builder = self._builder
        for row, pair in enumerate(self._sums):
            _store_pair(
                builder, _advance(builder, target, I64(row * stride), 4), [builder.load(total) for total in pair]
            )

    def accumulate(self, inputs: ir.Value, stride: int, vectors: Sequence[ir.Value]) -> None:
        builder = self._builder
        for row, pair in enumerate(self._sums):
            factor = emit_splat(builder, _load(builder, inputs, 4 * row * stride, FLOAT))
            for total, vector in zip(pair, vectors, strict=True):
                builder.store(emit_fma(builder, factor, vector, builder.load(total)), total)


@instruction(numba.void)
def matrix_tile(
    builder: ir.IRBuilder,
    sums: ir.Value,
    height: ir.Value,
    inputs: ir.Value,
    weights: ir.Value,
    weight_format: ir.Value,
    depth: ir.Value,
    plane_bytes: ir.Value,
    ahead: ir.Value,
    ahead_plane_bytes: ir.Value,
    ahead_stride: ir.Value,
) -> None:
    """sums[height, TASK_COLUMNS] = inputs[height, depth] @ a task's panels, for inputs in tile order.

    Meanwhile it prefetches in every plane from `ahead`, moving on `ahead_stride` bytes for each turn of each panel.
    """
    sums, inputs, weights, ahead = _pointers(builder, sums, inputs, weights, ahead)
    turns = builder.udiv(depth, I64(TURN_DEPTH))
    high_halves = _opaque(builder, -1 << 16)

    def multiply(panels: list[ir.Value], rows: int, stored: Format) -> None:
        weight_bytes = TILE_COLUMNS * (4 if stored == Format.FLOAT32 else 2)
        tiles = [_Tile(builder, rows) for _ in panels]
        with _loop(builder, I64(0), turns) as turn:
            first = builder.mul(turn, I64(TURN_DEPTH))
            line = builder.mul(builder.and_(first, I64(-LINE_FLOATS)), I64(TILE_ROWS))
            column = _advance(builder, inputs, builder.add(line, builder.and_(first, I64(LINE_FLOATS - 1))), 4)
            for plane, (tile, panel) in product(range(STREAMS), zip(tiles, panels, strict=True)):
                run = builder.add(builder.mul(panel, turns), turn)
                upcoming = _advance(builder, ahead, builder.mul(run, ahead_stride))
                _prefetch(builder, _advance(builder, upcoming, ahead_plane_bytes, plane), RUN_DEPTH * weight_bytes)
                source = _advance(
                    builder, _advance(builder, weights, run, RUN_DEPTH * weight_bytes), plane_bytes, plane
                )
                for index in range(RUN_DEPTH):
                    vectors = _widen(builder, _advance(builder, source, I64(index), weight_bytes), stored, high_halves)
                    tile.accumulate(_advance(builder, column, I64(plane * RUN_DEPTH + index), 4), LINE_FLOATS, vectors)
        for tile, panel in zip(tiles, panels, strict=True):
            tile.write(_advance(builder, sums, panel, 4 * TILE_COLUMNS), TASK_COLUMNS)

    for stored in _cases(builder, weight_format, FORMATS):
        for rows in _cases(builder, height, _HEIGHTS):
            if (
                rows * TARGET.task_panels < TILE_ROWS or TARGET.task_panels == 1
            ):  # the registers hold every panel's sums
                multiply([I64(panel) for panel in range(TARGET.task_panels)], rows, Format(stored))
            else:
                with _loop(builder, I64(0), I64(TARGET.task_panels)) as panel:
                    multiply([panel], rows, Format(stored))


@instruction(numba.void)
def score_tile(
    builder: ir.IRBuilder,
    scores: ir.Value,
    height: ir.Value,
    queries: ir.Value,
    first: ir.Value,
    pages: ir.Value,
    aheads: ir.Value,
    head_dim: ir.Value,
) -> None:
    """scores[height, TILE_COLUMNS] = queries[height, head_dim] @ the keys of the tokens from `first` on.

    `pages` lists the addresses of pages of [head_dim, BLOCK_TOKENS]. Unless `aheads` is 0, it lists pages to prefetch.
    """
    scores, queries, pages, aheads = _pointers(builder, scores, queries, pages, aheads)
    keys = []
    for token in (first, builder.add(first, I64(LANES))):
        page = _listed(builder, pages, builder.udiv(token, I64(BLOCK_TOKENS)))
        keys.append(_advance(builder, page, builder.urem(token, I64(BLOCK_TOKENS)), 4))
    first_piece = builder.mul(builder.udiv(builder.urem(first, I64(_GROUP_TOKENS)), I64(TILE_COLUMNS)), head_dim)
    for tile in _tiles(builder, height):
        with _loop(builder, I64(0), builder.udiv(head_dim, I64(2))) as pair:
            dims = [builder.add(builder.mul(pair, I64(2)), I64(index)) for index in range(2)]
            _prefetch_pieces(builder, aheads, first, [builder.add(first_piece, dim) for dim in dims])
            for dim in dims:
                vectors = [_load(builder, _advance(builder, run, dim, 4 * BLOCK_TOKENS), 0) for run in keys]
                tile.accumulate(_advance(builder, queries, dim, 4), ATTENTION_STRIDE, vectors)
        tile.write(scores, ATTENTION_STRIDE)


@instruction(numba.void)
def value_tile(
    builder: ir.IRBuilder,
    sums: ir.Value,
    height: ir.Value,
    weights: ir.Value,
    start: ir.Value,
    end: ir.Value,
    column: ir.Value,
    pages: ir.Value,
    aheads: ir.Value,
    head_dim: ir.Value,
) -> None:
    """sums[height, TILE_COLUMNS] += weights[height, start:end] @ values[start:end, column:], reading no other token.

    `pages` lists the addresses of pages of [BLOCK_TOKENS, head_dim]. Unless `aheads` is 0, it lists pages to prefetch.
    """
    sums, weights, pages, aheads = _pointers(builder, sums, weights, pages, aheads)
    page_count = builder.udiv(builder.add(end, I64(BLOCK_TOKENS - 1)), I64(BLOCK_TOKENS))
    first_piece = builder.mul(builder.udiv(column, I64(TILE_COLUMNS)), I64(_GROUP_TOKENS))
    for tile in _tiles(builder, height):
        tile.read(sums, ATTENTION_STRIDE)
        with _loop(builder, builder.udiv(start, I64(BLOCK_TOKENS)), page_count) as page:
            values = _advance(builder, _listed(builder, pages, page), column, 4)
            before = builder.mul(page, I64(BLOCK_TOKENS))
            page_piece = builder.add(first_piece, builder.urem(before, I64(_GROUP_TOKENS)))
            first = call(builder, "llvm.smax.i64", I64, builder.sub(start, before), I64(0))
            last = call(builder, "llvm.smin.i64", I64, builder.sub(end, before), I64(BLOCK_TOKENS))
            with _loop(builder, first, last) as token:
                _prefetch_pieces(builder, aheads, before, [builder.add(page_piece, token)])
                vectors = _load_pair(builder, _advance(builder, values, builder.mul(token, head_dim), 4))
                tile.accumulate(_advance(builder, weights, builder.add(before, token), 4), ATTENTION_STRIDE, vectors)
        tile.write(sums, ATTENTION_STRIDE)


@instruction(numba.void)
def unpack(builder: ir.IRBuilder, target: ir.Value, weights: ir.Value, panel_format: ir.Value) -> None:
    """Write one input's `TILE_COLUMNS` weights as floats."""
    target, weights = _pointers(builder, target, weights)
    for stored in _cases(builder, panel_format, FORMATS):
        _store_pair(builder, target, _widen(builder, weights, Format(stored), constant(-1 << 16, WORDS)))


@instruction(numba.void)
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """One row of a task's output."""
    _prefetch(builder, _pointers(builder, address)[0], 4 * TASK_COLUMNS)


def _prefetch_pieces(builder: ir.IRBuilder, aheads: ir.Value, token: ir.Value, pieces: Sequence[ir.Value]) -> None:
    """Pages are fetched in groups of `STREAMS`, a piece of `TILE_COLUMNS` floats from each in rotation."""
    with builder.if_then(cgutils.is_not_null(builder, aheads)):
        group = _advance(builder, aheads, builder.udiv(token, I64(_GROUP_TOKENS)), 8 * STREAMS)
        for piece in pieces:
            page = _listed(builder, group, builder.urem(piece, I64(STREAMS)))
            _prefetch(
                builder, _advance(builder, page, builder.udiv(piece, I64(STREAMS)), 4 * TILE_COLUMNS), 4 * TILE_COLUMNS
            )


def _listed(builder: ir.IRBuilder, addresses: ir.Value, index: ir.Value) -> ir.Value:
    return _pointers(builder, _load(builder, _advance(builder, addresses, index, 8), 0, I64))[0]


def _widen(builder: ir.IRBuilder, source: ir.Value, stored: Format, high_halves: ir.Value) -> list[ir.Value]:
    match stored:
        case Format.FLOAT32:
            return _load_pair(builder, source)
        case Format.BFLOAT16:
            words = _load(builder, source, 0, WORDS)
            halves = builder.shl(words, constant(16, WORDS)), builder.and_(words, high_halves)
            return [builder.bitcast(half, FLOATS) for half in halves]
        case Format.FLOAT16:
            narrow = ir.VectorType(ir.HalfType(), LANES)
            return [builder.fpext(_load(builder, source, half * 2 * LANES, narrow), FLOATS) for half in range(2)]


def _opaque(builder: ir.IRBuilder, word: int) -> ir.Value:
    """Hide a constant from LLVM. It turns a known mask into a blend, which takes a multiply-add's port on AMD."""
    return emit_splat(builder, builder.asm(ir.FunctionType(I32, [I32]), "", "=r,0", [I32(word)], side_effect=False))


def _load_pair(builder: ir.IRBuilder, source: ir.Value) -> list[ir.Value]:
    return [_load(builder, source, half * _VECTOR_BYTES) for half in range(2)]


def _store_pair(builder: ir.IRBuilder, target: ir.Value, vectors: Sequence[ir.Value]) -> None:
    for half, vector in enumerate(vectors):
        builder.store(
            vector, builder.bitcast(_advance(builder, target, I64(half), _VECTOR_BYTES), FLOATS.as_pointer()), 4
        )


def _tiles(builder: ir.IRBuilder, height: ir.Value) -> Iterator[_Tile]:
    return (_Tile(builder, rows) for rows in _cases(builder, height, _HEIGHTS))


def _cases(builder: ir.IRBuilder, value: ir.Value, cases: Sequence[int]) -> Iterator[int]:
    """A switch: what the caller writes for each case runs when `value` equals it."""
    after = builder.append_basic_block()
    switch = builder.switch(value, after)
    for case in cases:
        builder.position_at_end(block := builder.append_basic_block())
        switch.add_case(I64(int(case)), block)
        yield case
        builder.branch(after)
    builder.position_at_end(after)


@contextmanager
def _loop(builder: ir.IRBuilder, start: ir.Value, end: ir.Value) -> Iterator[ir.Value]:
    """Runs at least once. LLVM must not unroll it, as it would then spill sums to make room for early loads."""
    before, body = builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(start, before)
    yield index
    following = builder.add(index, I64(1))
    index.add_incoming(following, builder.block)
    after = builder.append_basic_block()
    branch = builder.cbranch(builder.icmp_signed("<", following, end), body, after)
    module = builder.module
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, module.add_metadata(["llvm.loop.unroll.disable"]))
    branch.set_metadata("llvm.loop", loop)
    builder.position_at_end(after)


def _pointers(builder: ir.IRBuilder, *addresses: ir.Value) -> list[ir.Value]:
    return [builder.inttoptr(address, _BYTE.as_pointer()) for address in addresses]


def _advance(builder: ir.IRBuilder, source: ir.Value, count: ir.Value, item_bytes: int = 1) -> ir.Value:
    return builder.gep(source, [builder.mul(count, I64(item_bytes))])


def _load(builder: ir.IRBuilder, source: ir.Value, offset: int, kind: ir.Type = FLOATS) -> ir.Value:
    return builder.load(builder.bitcast(builder.gep(source, [I64(offset)]), kind.as_pointer()), align=4)


def _prefetch(builder: ir.IRBuilder, source: ir.Value, size_bytes: int) -> None:
    for_reading, into_second_level, data = I32(0), I32(2), I32(1)
    for offset in range(0, size_bytes, LINE_BYTES):
        line = builder.gep(source, [I64(offset)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, into_second_level, data)
