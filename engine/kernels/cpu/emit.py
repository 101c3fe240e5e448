"""Helpers that write portable LLVM IR: types, loops, memory access, and arithmetic on vectors of `LANES` floats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from kvgate.engine.kernels.cpu.target import LANES, LINE_BYTES

I8, I16, I32, I64, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)

# 2 ** x on [-0.5, 0.5] to within float32 rounding, highest power first. It is exactly 1 at 0.
_EXP2_POLYNOMIAL = (1.535336e-4, 1.339887e-3, 9.618437e-3, 5.550332e-2, 2.402265e-1, 6.931472e-1, 1.0)
_ROUGH_EXP2_POLYNOMIAL = (5.500893e-2, 2.422110e-1, 6.932829e-1, 1.0)  # to within 0.0001
# Smaller powers of two are raised to this, so that no product with one is subnormal: those are slow.
_EXP2_FLOOR = -80.0
# Adding this rounds to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23
_ROUND_TO_EXPONENT = ROUNDER + 127
LOG2_E = 1.4426950408889634


@contextmanager
def loop(builder: ir.IRBuilder, start: ir.Value, end: ir.Value) -> Iterator[ir.Value]:
    """A loop that runs at least once. LLVM must not unroll it, as it would spill sums to make room for early loads."""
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


def repeat(builder: ir.IRBuilder, count: int, *, unrolled: bool) -> Iterator[ir.Value]:
    if unrolled:
        yield from map(I64, range(count))
    else:
        with loop(builder, I64(0), I64(count)) as index:
            yield index


def opaque(builder: ir.IRBuilder, value: ir.Value, *, distinct: bool = False) -> ir.Value:
    """The same integer or pointer, about which LLVM then knows nothing: if `distinct`, not even that two are equal."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=distinct)


def pointers(builder: ir.IRBuilder, *addresses: ir.Value) -> list[ir.Value]:
    return [builder.inttoptr(address, I8.as_pointer()) for address in addresses]


def advance(builder: ir.IRBuilder, source: ir.Value, count: ir.Value, item_bytes: int = 1) -> ir.Value:
    return builder.gep(source, [builder.mul(count, I64(item_bytes))])


def load(builder: ir.IRBuilder, source: ir.Value, offset: int, kind: ir.Type = FLOATS) -> ir.Value:
    return builder.load(builder.bitcast(builder.gep(source, [I64(offset)]), kind.as_pointer()), align=1)


def store(builder: ir.IRBuilder, place: ir.Value, offset: int, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(builder.gep(place, [I64(offset)]), value.type.as_pointer()), align=1)


def prefetch(builder: ir.IRBuilder, source: ir.Value, size_bytes: int, level: int = 2) -> None:
    for_reading, locality, data = I32(0), I32(4 - level), I32(1)
    for offset in range(0, size_bytes, LINE_BYTES):
        line = builder.gep(source, [I64(offset)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, locality, data)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def constant(value: float, kind: ir.VectorType = FLOATS) -> ir.Constant:
    return ir.Constant(kind, [value] * LANES)


def pointer(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.inttoptr(address, kind.as_pointer())


def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(single, single, constant(0, WORDS))


def join(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    count = 2 * first.type.count
    return builder.shuffle_vector(first, second, ir.VectorType(I32, count)(list(range(count))))


def fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, addend: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, addend)


def magnitude(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x)


def maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def exp2s(builder: ir.IRBuilder, xs: list[ir.Value]) -> list[ir.Value]:
    """For x <= 0. NaN stays NaN. Each is a long chain of dependent steps, so several advance together."""
    xs = [maximum(builder, constant(_EXP2_FLOOR), x) for x in xs]
    shifted = [builder.fadd(x, constant(_ROUND_TO_EXPONENT)) for x in xs]
    wholes = [builder.fsub(x, constant(_ROUND_TO_EXPONENT)) for x in shifted]
    powers = _polynomials(builder, _EXP2_POLYNOMIAL, list(map(builder.fsub, xs, wholes)))
    scales = [builder.bitcast(builder.shl(builder.bitcast(x, WORDS), constant(23, WORDS)), FLOATS) for x in shifted]
    return list(map(builder.fmul, powers, scales))


def rough_exp2s(builder: ir.IRBuilder, xs: list[ir.Value]) -> list[ir.Value]:
    """As `exp2s`, but only well enough to round to bfloat16, and exactly 0 at minus infinity."""
    xs = [maximum(builder, constant(-127.0), x) for x in xs]
    shifted = [builder.fadd(x, constant(ROUNDER)) for x in xs]
    fractions = [builder.fsub(x, builder.fsub(each, constant(ROUNDER))) for x, each in zip(xs, shifted, strict=True)]
    powers = _polynomials(builder, _ROUGH_EXP2_POLYNOMIAL, fractions)
    exponents = [builder.shl(builder.bitcast(x, WORDS), constant(23, WORDS)) for x in shifted]
    words = map(builder.add, (builder.bitcast(power, WORDS) for power in powers), exponents)
    return [builder.bitcast(each, FLOATS) for each in words]


def _polynomials(builder: ir.IRBuilder, coefficients: tuple[float, ...], xs: list[ir.Value]) -> list[ir.Value]:
    values = [constant(coefficients[0])] * len(xs)
    for coefficient in coefficients[1:]:
        values = [fma(builder, *factors, constant(coefficient)) for factors in zip(values, xs, strict=True)]
    return values


def exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return exp2s(builder, [x])[0]


def fold(builder: ir.IRBuilder, vector: ir.Value, combine: Callable[[Any, Any], Any]) -> ir.Value:
    """Leaves the result in every lane. The order is fixed, so that the rounding is."""
    distance = LANES
    while distance := distance // 2:
        partners = ir.Constant(WORDS, [lane ^ distance for lane in range(LANES)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, partners))
    return vector
