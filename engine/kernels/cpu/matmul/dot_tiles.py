"""The register tile on dot-product instructions, and the rounding of its inputs.

Each word of a vector of weights holds consecutive inputs' weights for one column: two in bfloat16, or four codes. Codes
are raised until they are unsigned, as the instructions require. In INT4 a byte has column i's in its low four bits, and
that of column LANES + i in the high four.

For codes, inputs are rounded to 8 bits with a scale for each group of a row, so that an outlier coarsens only its
neighbours. For each group, a tile of inputs has a cache line of the rows' scales, one of their sums, and then a turn of
each row after another. A group's products are added exactly, and then scaled and added in float32.
"""

from enum import Enum
from functools import partial, reduce

from llvmlite import ir
from numba.core import cgutils

from kvgate.engine.kernels.cpu import emit, target
from kvgate.engine.kernels.cpu.dots import bfloat16_dot, byte_dot, half_of, to_pairs
from kvgate.engine.kernels.cpu.emit import FLOAT, FLOATS, I32, I64, ROUNDER, WORDS, advance, constant, loop, pointers
from kvgate.engine.kernels.cpu.formats import BYTES, LARGEST_CODE, LEAST_PEAK, Format, widen
from kvgate.engine.kernels.cpu.matmul.layout import (
    LARGEST_ROTATED_GROUP,
    TABLE_BYTES,
    TABLES_AHEAD_BYTES,
    WORD_RUN,
    WORD_TURN,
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
from kvgate.engine.kernels.cpu.tiles import Tile, passes


class DotWeights(Enum):
    """The kinds of weights that a dot-product tile takes."""

    BFLOAT16 = 0
    INT8_ROWS = 1  # one scale for each output and no zeros, which leaves the least to do for each group
    INT8_ROTATED = 2  # the same, for inputs that are rotated before they are rounded
    INT8 = 3
    INT4 = 4

    @property
    def by_row(self) -> bool:
        return self in (DotWeights.INT8_ROWS, DotWeights.INT8_ROTATED)

    @property
    def word_inputs(self) -> int:
        return 2 if self == DotWeights.BFLOAT16 else 4

    @property
    def word_bytes(self) -> int:
        """What a panel's weights take for one word of inputs."""
        return 4 * (LANES if self == DotWeights.INT4 else TILE_COLUMNS)

    @property
    def code_offset(self) -> int:
        return 8 if self == DotWeights.INT4 else 128


_HEAD_BYTES = 2 * LINE_BYTES  # a group's scales and sums
_TURN_OFFSETS = range(0, 4 * WORD_TURN, 4 * LANES)


def dot_tile(
    builder: ir.IRBuilder,
    kind: DotWeights,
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
    table_turns: ir.Value,
    scale: ir.Value,
) -> None:
    """As `float_tile`, for a tile of inputs that `round_row` wrote. `scale` is the address of the matrix's own."""
    sums, inputs, weights, ahead, tables, scale = pointers(builder, sums, inputs, weights, ahead, tables, scale)
    is_float = kind == DotWeights.BFLOAT16
    add, native = (bfloat16_dot, target.TARGET.bfloat16_dot) if is_float else (byte_dot, target.TARGET.byte_dot)
    turn_words, run_words = WORD_TURN // kind.word_inputs, WORD_RUN // kind.word_inputs
    word_stride = builder.udiv(builder.add(ahead_stride, I64(run_words - 1)), I64(run_words))
    if not is_float:
        table_count, table_groups = builder.udiv(turns, table_turns), builder.udiv(table_turns, group_turns)

    def add_turn(tiles: list[Tile], panels: list[ir.Value], turn: ir.Value, factors: ir.Value) -> None:
        runs, passed = run_numbers(builder, panels, turn, turns)
        for plane in emit.repeat(builder, PLANES, unrolled=bool(native)):
            source = advance(builder, weights, builder.mul(plane, plane_bytes))
            upcoming = advance(builder, ahead, builder.mul(plane, ahead_plane_bytes))
            for tile, run, before in zip(tiles, runs, passed, strict=True):
                packed = advance(builder, source, run, run_words * kind.word_bytes)
                wanted = advance(builder, upcoming, builder.mul(before, ahead_stride))
                # Each panel loads the inputs again, as there are no registers to keep them in.
                column = emit.opaque(builder, advance(builder, factors, plane, 4 * run_words), distinct=True)
                for word in range(run_words):
                    emit.prefetch(builder, wanted, kind.word_bytes)
                    wanted = emit.opaque(builder, advance(builder, wanted, word_stride))  # or each offset is kept
                    vectors = _load_words(builder, kind, advance(builder, packed, I64(word), kind.word_bytes))
                    tile.accumulate(advance(builder, column, I64(word), 4), turn_words, vectors, add)

    for rows, panels in passes(builder, height):
        totals = [advance(builder, sums, panel, 4 * TILE_COLUMNS) for panel in panels]
        if is_float:
            tiles = [Tile(builder, rows) for _ in panels]
            with loop(builder, I64(0), turns) as turn:
                add_turn(tiles, panels, turn, advance(builder, inputs, turn, TILE_ROWS * LINE_BYTES))
            for tile, total in zip(tiles, totals, strict=True):
                tile.write(total, TASK_COLUMNS)
            continue

        with loop(builder, I64(0), table_count) as index, loop(builder, I64(0), table_groups) as within:
            group = builder.add(builder.mul(index, table_groups), within)
            head = advance(builder, inputs, builder.mul(group, _group_bytes(builder, group_turns)))
            tiles = [_start_group(builder, kind, rows, head) for _ in panels]
            with loop(builder, I64(0), group_turns) as step:
                factors = advance(builder, advance(builder, head, I64(_HEAD_BYTES)), step, TILE_ROWS * WORD_TURN)
                add_turn(tiles, panels, builder.add(builder.mul(group, group_turns), step), factors)
            for tile, panel, total in zip(tiles, panels, totals, strict=True):
                table = advance(builder, tables, builder.add(builder.mul(panel, table_count), index), TABLE_BYTES)
                _add_group(builder, kind, tile, table, head, total, builder.icmp_signed("==", group, I64(0)))
        for panel, total in zip(panels, totals, strict=True):
            _finish(builder, kind, rows, advance(builder, tables, panel, TABLE_BYTES), scale, total)


def _group_bytes(builder: ir.IRBuilder, group_turns: ir.Value) -> ir.Value:
    return builder.add(builder.mul(group_turns, I64(TILE_ROWS * WORD_TURN)), I64(_HEAD_BYTES))


def _load_words(builder: ir.IRBuilder, kind: DotWeights, source: ir.Value) -> list[ir.Value]:
    first = emit.load(builder, source, 0, WORDS)
    if kind != DotWeights.INT4:
        return [first, emit.load(builder, source, 4 * LANES, WORDS)]
    halves = first, builder.lshr(first, constant(4, WORDS))
    return [builder.and_(half, constant(0x0F0F0F0F, WORDS)) for half in halves]


def _start_group(builder: ir.IRBuilder, kind: DotWeights, rows: int, head: ir.Value) -> Tile:
    """With no zeros to take off later, sums start below nothing by what raising the codes will add."""
    tile = Tile(builder, rows, WORDS)
    for row, pair in enumerate(tile.sums if kind.by_row else []):
        for total in pair:
            builder.store(emit.splat(builder, emit.load(builder, head, LINE_BYTES + 4 * row, I32)), total)
    return tile


def _table(builder: ir.IRBuilder, kind: DotWeights, table: ir.Value, half: int) -> tuple[ir.Value, ir.Value]:
    """The scales of a vector of columns, and the raised codes that stand for zero."""
    scales, zeros = (widen(builder, Format.FLOAT16, table, 2 * LANES * (first + half)) for first in (0, 2))
    return scales, builder.fadd(zeros, constant(kind.code_offset))


def _add_group(
    builder: ir.IRBuilder,
    kind: DotWeights,
    tile: Tile,
    table: ir.Value,
    head: ir.Value,
    totals: ir.Value,
    is_first: ir.Value,
) -> None:
    kept = emit.splat(builder, emit.opaque(builder, builder.select(is_first, I32(0), I32(-1))))  # bits of the totals
    if by_group := not kind.by_row:
        emit.prefetch(builder, advance(builder, table, I64(TABLES_AHEAD_BYTES)), TABLE_BYTES)
    for half in range(2):
        scales, zeros = _table(builder, kind, table, half) if by_group else (None, None)
        for row, pair in enumerate(tile.sums):
            factor = emit.splat(builder, emit.load(builder, head, 4 * row, FLOAT))
            total = builder.sitofp(builder.load(pair[half]), FLOATS)
            if by_group:
                less_sum = emit.splat(builder, emit.load(builder, head, LINE_BYTES + 4 * row, FLOAT))
                total, factor = emit.fma(builder, zeros, less_sum, total), builder.fmul(factor, scales)
            offset = 4 * (row * TASK_COLUMNS + half * LANES)
            before = builder.bitcast(builder.and_(emit.load(builder, totals, offset, WORDS), kept), FLOATS)
            emit.store(builder, totals, offset, emit.fma(builder, total, factor, before))


def _finish(
    builder: ir.IRBuilder, kind: DotWeights, rows: int, table: ir.Value, scale: ir.Value, totals: ir.Value
) -> None:
    common = emit.splat(builder, emit.load(builder, scale, 0, FLOAT))
    for half in range(2):
        factor = builder.fmul(common, _table(builder, kind, table, half)[0]) if kind.by_row else common
        for offset in range(4 * half * LANES, 4 * rows * TASK_COLUMNS, 4 * TASK_COLUMNS):
            emit.store(builder, totals, offset, builder.fmul(emit.load(builder, totals, offset), factor))


def round_row(
    builder: ir.IRBuilder,
    kind: DotWeights,
    tile: ir.Value,
    row: ir.Value,
    source: ir.Value,
    turns: ir.Value,
    group_turns: ir.Value,
) -> None:
    """Make `row` of a tile of inputs from the row of floats, in tile order, that starts at `source`."""
    tile, source = pointers(builder, tile, source)

    def floats(turn: ir.Value) -> list[ir.Value]:
        start = advance(builder, source, turn, 4 * WORD_TURN * TILE_ROWS)
        places = (divmod(column, LINE_FLOATS) for column in range(0, WORD_TURN, LANES))
        return [emit.load(builder, start, line * TILE_ROWS * LINE_BYTES + 4 * lane) for line, lane in places]

    if kind == DotWeights.BFLOAT16:
        with loop(builder, I64(0), turns) as turn:
            place = advance(builder, advance(builder, tile, turn, TILE_ROWS * LINE_BYTES), row, LINE_BYTES)
            vectors = floats(turn)
            for index in range(0, len(vectors), 2):
                emit.store(builder, place, 2 * LANES * index, to_pairs(builder, *vectors[index : index + 2]))
        return

    # Without their signs, floats are in the order of their bits, and NaN is highest. So it reaches the scale.
    higher = partial(emit.call, builder, f"llvm.smax.v{LANES}i32", WORDS)
    kept = builder.bitcast(cgutils.alloca_once(builder, FLOATS, LARGEST_ROTATED_GROUP // LANES), tile.type)
    with loop(builder, I64(0), builder.udiv(turns, group_turns)) as group:
        head = advance(builder, tile, builder.mul(group, _group_bytes(builder, group_turns)))
        first = builder.mul(group, group_turns)
        peaks = cgutils.alloca_once_value(builder, builder.bitcast(constant(LEAST_PEAK), WORDS))
        with loop(builder, I64(0), group_turns) as step:
            vectors = floats(builder.add(first, step))
            vectors = _rotate(builder, vectors) if kind == DotWeights.INT8_ROTATED else vectors
            for offset, vector in zip(_TURN_OFFSETS, vectors, strict=True):
                emit.store(builder, advance(builder, kept, step, 4 * WORD_TURN), offset, vector)
            sizes = (builder.bitcast(emit.magnitude(builder, vector), WORDS) for vector in vectors)
            builder.store(reduce(higher, sizes, builder.load(peaks)), peaks)
        peak = builder.extract_element(builder.bitcast(emit.fold(builder, builder.load(peaks), higher), FLOATS), I32(0))
        factor = emit.splat(builder, builder.fdiv(FLOAT(LARGEST_CODE), peak))

        sums = cgutils.alloca_once_value(builder, constant(0, WORDS))
        with loop(builder, I64(0), group_turns) as step:
            place = advance(builder, advance(builder, head, step, TILE_ROWS * WORD_TURN), row, WORD_TURN)
            for index, offset in enumerate(_TURN_OFFSETS):
                vector = emit.load(builder, advance(builder, kept, step, 4 * WORD_TURN), offset)
                shifted = builder.bitcast(emit.fma(builder, vector, factor, constant(ROUNDER)), WORDS)
                emit.store(builder, place, _HEAD_BYTES + index * LANES, builder.trunc(shifted, BYTES))
                codes = builder.sub(shifted, builder.bitcast(constant(ROUNDER), WORDS))
                builder.store(builder.sub(builder.load(sums), codes), sums)
        less_sum = builder.extract_element(emit.fold(builder, builder.load(sums), builder.add), I32(0))
        own = advance(builder, head, row, 4)
        emit.store(builder, own, 0, builder.fmul(peak, FLOAT(1 / LARGEST_CODE)))
        if kind.by_row:
            emit.store(builder, own, LINE_BYTES, builder.mul(less_sum, I32(kind.code_offset)))
        else:
            emit.store(builder, own, LINE_BYTES, builder.sitofp(less_sum, FLOAT))


def _rotate(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """A turn of inputs times Sylvester's Hadamard matrix."""
    for distance in (1 << stage for stage in range(WORD_TURN.bit_length() - 1)):
        if distance < LANES:
            signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            partners = WORDS([lane ^ distance for lane in range(LANES)])
            vectors = [emit.fma(builder, x, signs, builder.shuffle_vector(x, x, partners)) for x in vectors]
        else:
            apart = distance // LANES
            vectors = [
                (builder.fsub if index & apart else builder.fadd)(vectors[index & ~apart], vectors[index | apart])
                for index in range(len(vectors))
            ]
    return vectors


def read_dot_row(
    builder: ir.IRBuilder,
    kind: DotWeights,
    out: ir.Value,
    width: ir.Value,
    panel: ir.Value,
    lane: ir.Value,
    plane_bytes: ir.Value,
    tables: ir.Value,
    group: ir.Value,
) -> None:
    """As `read_row`."""
    out, panel, tables = pointers(builder, out, panel, tables)
    with loop(builder, I64(0), width) as column:
        plane, place = locate(builder, panel, plane_bytes, column, WORD_RUN)
        word, within = builder.udiv(place, I64(kind.word_inputs)), builder.urem(place, I64(kind.word_inputs))
        shift = emit.splat(builder, builder.trunc(builder.mul(within, I64(32 // kind.word_inputs)), I32))
        halves = []
        for half, words in enumerate(_load_words(builder, kind, advance(builder, plane, word, kind.word_bytes))):
            if kind == DotWeights.BFLOAT16:
                halves.append(half_of(builder, builder.lshr(words, shift), 0))
                continue
            table = advance(builder, tables, builder.udiv(column, group), TABLE_BYTES)
            scales, zeros = _table(builder, kind, table, half)
            codes = builder.sitofp(builder.and_(builder.lshr(words, shift), constant(255, WORDS)), FLOATS)
            halves.append(builder.fmul(builder.fsub(codes, zeros), scales))
        emit.store(builder, advance(builder, out, column, 4), 0, pick_column(builder, halves, lane))
    if kind == DotWeights.INT8_ROTATED:
        with loop(builder, I64(0), builder.udiv(width, I64(WORD_TURN))) as turn:
            place = advance(builder, out, turn, 4 * WORD_TURN)
            vectors = _rotate(builder, [emit.load(builder, place, offset) for offset in _TURN_OFFSETS])
            for offset, vector in zip(_TURN_OFFSETS, vectors, strict=True):
                emit.store(builder, place, offset, vector)
