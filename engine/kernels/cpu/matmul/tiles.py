"""The inner loops of matrix multiplication: the register tile applied to one strip of packed weights.

`float_tile` widens each vector of weights to float32 as it loads it, with no loss, so 16-bit weights take half the
memory traffic and round nothing.

`integer_tile` multiplies int8 and int4 weights in integer arithmetic. Its inputs are quantized to 16 bits, so that one
x86 instruction multiplies twice as many as it would floats. A lane takes two consecutive inputs at a time. A group's
sums are exact, and are then scaled and added in float32.

For a pair of inputs, INT8 stores the two bytes of each column in turn. INT4 stores half as many: column i's code in the
high four bits, and that of column LANES + i, raised by 8, in the low four.

`read_row` reads one token's row back out of the same layout, so that a tied embedding is held once.
"""

from itertools import product

from llvmlite import ir

from kvgate.engine.kernels.cpu import emit, target
from kvgate.engine.kernels.cpu.emit import FLOAT, FLOATS, I8, I16, I32, I64, WORDS, advance, constant, loop, pointers
from kvgate.engine.kernels.cpu.formats import BITS, Format, widen, widen_pair
from kvgate.engine.kernels.cpu.matmul.layout import (
    FLOAT_RUN,
    FLOAT_TURN,
    TABLE_BYTES,
    TABLES_AHEAD_BYTES,
    WORD_RUN,
    locate,
    pick_column,
    run_numbers,
)
from kvgate.engine.kernels.cpu.target import (
    LANES,
    LINE_BYTES,
    LINE_FLOATS,
    PLANES,
    TASK_COLUMNS,
    TILE_COLUMNS,
    TILE_ROWS,
)
from kvgate.engine.kernels.cpu.tiles import SHORT_ROWS, Tile, passes

LOW_CODE_OFFSET = 8

_PAIRS = ir.VectorType(I16, 2 * LANES)
_TALLEST_UNROLLED = 8  # LLVM spills the sums of taller tiles, and of any without `PAIR_PRODUCT`


def float_tile(
    builder: ir.IRBuilder,
    stored: Format,
    sums: ir.Value,
    height: ir.Value,
    inputs: ir.Value,
    weights: ir.Value,
    turns: ir.Value,
    plane_bytes: ir.Value,
    ahead: ir.Value,
    ahead_plane_bytes: ir.Value,
    ahead_stride: ir.Value,
) -> None:
    """sums[height, TASK_COLUMNS] = inputs[height, depth] @ a strip, for inputs in tile order.

    Meanwhile it prefetches in every plane from `ahead`, moving on `ahead_stride` bytes for each turn of each panel.
    """
    sums, inputs, weights, ahead = pointers(builder, sums, inputs, weights, ahead)
    # LLVM turns a known mask into a blend, which takes a multiply-add's port on AMD.
    high_halves = emit.splat(builder, emit.opaque(builder, I32(-1 << 16)))
    input_bytes = TILE_COLUMNS * BITS[stored] // 8
    run_bytes = FLOAT_RUN * input_bytes

    for rows, panels in passes(builder, height):
        tiles = [Tile(builder, rows) for _ in panels]
        with loop(builder, I64(0), turns) as turn:
            first = builder.mul(turn, I64(FLOAT_TURN))
            line = builder.mul(builder.and_(first, I64(-LINE_FLOATS)), I64(TILE_ROWS))
            place = builder.add(line, builder.and_(first, I64(LINE_FLOATS - 1)))
            column = advance(builder, inputs, place, 4)
            runs, passed = run_numbers(builder, panels, turn, turns)
            for plane in emit.repeat(builder, PLANES, unrolled=rows > SHORT_ROWS):
                source = advance(builder, weights, builder.mul(plane, plane_bytes))
                upcoming = advance(builder, ahead, builder.mul(plane, ahead_plane_bytes))
                for run in passed:
                    emit.prefetch(builder, advance(builder, upcoming, builder.mul(run, ahead_stride)), run_bytes)
                for index, (tile, run) in product(range(FLOAT_RUN), zip(tiles, runs, strict=True)):
                    packed = advance(builder, advance(builder, source, run, run_bytes), I64(index), input_bytes)
                    factors = advance(builder, advance(builder, column, plane, 4 * FLOAT_RUN), I64(index), 4)
                    tile.accumulate(factors, LINE_FLOATS, _widen_weights(builder, stored, packed, high_halves))
        for tile, panel in zip(tiles, panels, strict=True):
            tile.write(advance(builder, sums, panel, 4 * TILE_COLUMNS), TASK_COLUMNS)


def _widen_weights(builder: ir.IRBuilder, stored: Format, source: ir.Value, high_halves: ir.Value) -> list[ir.Value]:
    """One input's weights. In BFLOAT16, word i holds columns i and LANES + i, so a shift and a mask widen them."""
    if stored != Format.BFLOAT16:
        return widen_pair(builder, stored, source)
    words = emit.load(builder, source, 0, WORDS)
    halves = builder.shl(words, constant(16, WORDS)), builder.and_(words, high_halves)
    return [builder.bitcast(half, FLOATS) for half in halves]


def integer_tile(
    builder: ir.IRBuilder,
    stored: Format,
    sums: ir.Value,
    height: ir.Value,
    inputs: ir.Value,
    weights: ir.Value,
    turns: ir.Value,
    plane_bytes: ir.Value,
    ahead: ir.Value,
    ahead_plane_bytes: ir.Value,
    ahead_stride: ir.Value,
    tables: ir.Value,
    group_turns: ir.Value,
) -> None:
    """As `float_tile`, for a tile of inputs that `quantize_inputs` wrote."""
    sums, inputs, weights, ahead, tables = pointers(builder, sums, inputs, weights, ahead, tables)
    pair_bytes = 2 * TILE_COLUMNS * BITS[stored] // 8
    run_bytes = WORD_RUN // 2 * pair_bytes
    groups = builder.udiv(turns, group_turns)
    group_lines = builder.add(builder.mul(group_turns, I64(TILE_ROWS)), I64(1))

    for rows, panels in passes(builder, height):
        unrolled = bool(target.PAIR_PRODUCT) and rows <= _TALLEST_UNROLLED
        totals = [advance(builder, sums, panel, 4 * TILE_COLUMNS) for panel in panels]
        for total in totals:
            Tile(builder, rows).write(total, TASK_COLUMNS)
        with loop(builder, I64(0), groups) as group:
            factors = advance(builder, inputs, builder.mul(group, group_lines), LINE_BYTES)
            tiles = [Tile(builder, rows, WORDS) for _ in panels]
            with loop(builder, I64(0), group_turns) as step:
                turn = builder.add(builder.mul(group, group_turns), step)
                lines = advance(builder, advance(builder, factors, I64(LINE_BYTES)), step, TILE_ROWS * LINE_BYTES)
                runs, passed = run_numbers(builder, panels, turn, turns)
                with loop(builder, I64(0), I64(PLANES)) as plane:
                    source = advance(builder, weights, builder.mul(plane, plane_bytes))
                    upcoming = advance(builder, ahead, builder.mul(plane, ahead_plane_bytes))
                    for run in passed:
                        emit.prefetch(builder, advance(builder, upcoming, builder.mul(run, ahead_stride)), run_bytes)
                    for pair in emit.repeat(builder, WORD_RUN // 2, unrolled=unrolled):
                        for tile, run in zip(tiles, runs, strict=True):
                            packed = advance(builder, advance(builder, source, run, run_bytes), pair, pair_bytes)
                            column = advance(builder, advance(builder, lines, plane, 2 * WORD_RUN), pair, 4)
                            _accumulate(builder, tile, column, _load_codes(builder, stored, packed))
            for tile, panel, total in zip(tiles, panels, totals, strict=True):
                table = advance(builder, tables, builder.add(builder.mul(panel, groups), group), TABLE_BYTES)
                emit.prefetch(builder, advance(builder, table, I64(TABLES_AHEAD_BYTES)), TABLE_BYTES)
                _add_group(builder, stored, tile, table, factors, total)


def _load_codes(builder: ir.IRBuilder, stored: Format, source: ir.Value) -> list[ir.Value]:
    """For INT4 the first vector is whole bytes: `_dequantize` takes the second out of it, once for a sum."""
    kind = ir.VectorType(I8, 2 * LANES)
    first = builder.sext(emit.load(builder, source, 0, kind), _PAIRS)
    if stored == Format.INT4:
        return [first, builder.and_(first, _PAIRS([15] * 2 * LANES))]
    return [first, builder.sext(emit.load(builder, source, 2 * LANES, kind), _PAIRS)]


def _dequantize(
    builder: ir.IRBuilder, stored: Format, sums: list[ir.Value], input_sum: ir.Value, table: ir.Value
) -> list[tuple[ir.Value, ir.Value]]:
    """From sums of inputs times `_load_codes`, the sums with zeros taken off, each with its scale."""
    if stored == Format.INT4:
        sums = [builder.ashr(builder.sub(*sums), constant(4, WORDS)), sums[1]]
    results = []
    for half, total in enumerate(sums):
        scales, zeros = (widen(builder, Format.FLOAT16, table, 2 * LANES * (first + half)) for first in (0, 2))
        if stored == Format.INT4 and half:
            zeros = builder.fadd(zeros, constant(LOW_CODE_OFFSET))
        results.append((emit.fma(builder, builder.fneg(zeros), input_sum, builder.sitofp(total, FLOATS)), scales))
    return results


def _accumulate(builder: ir.IRBuilder, tile: Tile, inputs: ir.Value, codes: list[ir.Value]) -> None:
    for row, pair in enumerate(tile.sums):
        factors = builder.bitcast(emit.splat(builder, emit.load(builder, inputs, row * LINE_BYTES, I32)), _PAIRS)
        for total, vector in zip(pair, codes, strict=True):
            tile.update(total, _add_products(builder, builder.load(total), vector, factors))


def _add_products(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Each lane of `total` gains the two products in that lane."""
    if target.PAIR_PRODUCT:
        return builder.add(total, emit.call(builder, target.PAIR_PRODUCT, WORDS, a, b))
    for parity in range(2):
        total = builder.add(total, builder.mul(_every_other(builder, a, parity), _every_other(builder, b, parity)))
    return total


def _every_other(builder: ir.IRBuilder, pairs: ir.Value, parity: int) -> ir.Value:
    return builder.sext(builder.shuffle_vector(pairs, pairs, WORDS(list(range(parity, 2 * LANES, 2)))), WORDS)


def _add_group(
    builder: ir.IRBuilder, stored: Format, tile: Tile, table: ir.Value, input_sums: ir.Value, totals: ir.Value
) -> None:
    for row, pair in enumerate(tile.sums):
        input_sum = emit.splat(builder, emit.load(builder, input_sums, 4 * row, FLOAT))
        sums = [builder.load(total) for total in pair]
        for half, (total, scales) in enumerate(_dequantize(builder, stored, sums, input_sum, table)):
            offset = 4 * (row * TASK_COLUMNS + half * LANES)
            emit.store(builder, totals, offset, emit.fma(builder, total, scales, emit.load(builder, totals, offset)))


def read_row(
    builder: ir.IRBuilder,
    stored: Format,
    out: ir.Value,
    width: ir.Value,
    panel: ir.Value,
    lane: ir.Value,
    plane_bytes: ir.Value,
    tables: ir.Value,
    group: ir.Value,
) -> None:
    out, panel, tables = pointers(builder, out, panel, tables)
    run, input_bytes = FLOAT_RUN if stored < Format.INT8 else WORD_RUN, TILE_COLUMNS * BITS[stored] // 8
    with loop(builder, I64(0), width) as column:
        plane, place = locate(builder, panel, plane_bytes, column, run)
        if stored < Format.INT8:
            source = advance(builder, plane, place, input_bytes)
            halves = _widen_weights(builder, stored, source, constant(-1 << 16, WORDS))
        else:
            pairs = _load_codes(builder, stored, advance(builder, plane, builder.and_(place, I64(-2)), input_bytes))
            odd = builder.trunc(column, ir.IntType(1))
            codes = [builder.select(odd, _every_other(builder, two, 1), _every_other(builder, two, 0)) for two in pairs]
            table = advance(builder, tables, builder.udiv(column, group), TABLE_BYTES)
            halves = [builder.fmul(*factors) for factors in _dequantize(builder, stored, codes, constant(1.0), table)]
        emit.store(builder, advance(builder, out, column, 4), 0, pick_column(builder, halves, lane))
