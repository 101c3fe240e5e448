"""A vector of `LANES` floats for compiled code, in portable LLVM IR.

Memory is reached by address, without bounds checks: `load(at(array, (row, column)))`.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from kvgate.engine.kernels.cpu.jit import instruction
from kvgate.engine.kernels.cpu.target import LANES

I8, I16, I32, I64, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)

# 2 ** x on [-0.5, 0.5] to within float32 rounding, highest power first. It is exactly 1 at 0.
_EXP2_POLYNOMIAL = (1.535336e-4, 1.339887e-3, 9.618437e-3, 5.550332e-2, 2.402265e-1, 6.931472e-1, 1.0)
# Smaller powers of two are raised to this, so that no product with one is subnormal: those are slow.
_EXP2_FLOOR = -80.0
# Adding this rounds to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23
_ROUND_TO_EXPONENT = ROUNDER + 127
LOG2_E = 1.4426950408889634


class _VectorType(numba.types.Type):  # type: ignore[misc]
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR = _VectorType("kvgate.vector")


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def constant(value: float, kind: ir.VectorType = FLOATS) -> ir.Constant:
    return ir.Constant(kind, [value] * LANES)


def pointer(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.inttoptr(address, kind.as_pointer())


def emit_splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(single, single, constant(0, WORDS))


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, addend: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, addend)


def emit_magnitude(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_exp2s(builder: ir.IRBuilder, xs: list[ir.Value]) -> list[ir.Value]:
    """For x <= 0. NaN stays NaN. Each is a long chain of dependent steps, so several advance together."""
    xs = [_emit_maximum(builder, constant(_EXP2_FLOOR), x) for x in xs]
    shifted = [builder.fadd(x, constant(_ROUND_TO_EXPONENT)) for x in xs]
    wholes = [builder.fsub(x, constant(_ROUND_TO_EXPONENT)) for x in shifted]
    fractions = list(map(builder.fsub, xs, wholes))
    powers = [constant(_EXP2_POLYNOMIAL[0])] * len(xs)
    for coefficient in _EXP2_POLYNOMIAL[1:]:
        powers = [emit_fma(builder, *factors, constant(coefficient)) for factors in zip(powers, fractions, strict=True)]
    scales = [builder.bitcast(builder.shl(builder.bitcast(x, WORDS), constant(23, WORDS)), FLOATS) for x in shifted]
    return list(map(builder.fmul, powers, scales))


def _emit_exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return emit_exp2s(builder, [x])[0]


def emit_fold(builder: ir.IRBuilder, vector: ir.Value, combine: Callable[[Any, Any], Any]) -> ir.Value:
    """Leaves the result in every lane. The order is fixed, so that the rounding is."""
    distance = LANES
    while distance := distance // 2:
        partners = ir.Constant(WORDS, [lane ^ distance for lane in range(LANES)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, partners))
    return vector


def _address(_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> Any:
        parts = zip(cgutils.unpack_tuple(builder, values[1]), index, strict=True)
        indices = [context.cast(builder, value, kind, numba.int64) for value, kind in parts]
        indices += [I64(0)] * (array.ndim - len(indices))
        fields = context.make_array(array)(context, builder, values[0])
        return builder.ptrtoint(cgutils.get_item_pointer(context, builder, array, fields, indices), I64)

    return numba.int64(array, index), generate


at = intrinsic(_address)  # the address of `array[index]`, where `index` is a tuple


@instruction(VECTOR)
def load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load(pointer(builder, address, FLOATS), align=4)


@instruction(numba.void)
def store(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, pointer(builder, address, FLOATS), align=4)


@instruction(VECTOR)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_splat(builder, value if value.type == FLOAT else builder.fptrunc(value, FLOAT))


@instruction(VECTOR)
def add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fadd(a, b)


@instruction(VECTOR)
def subtract(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fsub(a, b)


@instruction(VECTOR)
def times(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fmul(a, b)


fma = instruction(VECTOR)(emit_fma)
magnitude = instruction(VECTOR)(emit_magnitude)
maximum = instruction(VECTOR)(_emit_maximum)
exp2 = instruction(VECTOR)(_emit_exp2)


@instruction(VECTOR)
def silu(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    decay = _emit_exp2(builder, builder.fmul(emit_magnitude(builder, x), constant(-LOG2_E)))
    numerator = builder.select(builder.fcmp_ordered("<", x, constant(0.0)), builder.fmul(x, decay), x)
    return builder.fdiv(numerator, builder.fadd(decay, constant(1.0)))


@instruction(numba.float32)
def lane_sum(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.extract_element(emit_fold(builder, vector, builder.fadd), I32(0))


@instruction(numba.float32)
def lane_maximum(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.extract_element(emit_fold(builder, vector, lambda a, b: _emit_maximum(builder, a, b)), I32(0))
