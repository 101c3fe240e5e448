"""A vector of `LANES` floats for compiled code, with the operators `+`, `-`, `*` and `abs`.

Memory is reached by address, without bounds checks: `load(at(array, (row, column)))`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from kvgate.engine.kernels.cpu import emit
from kvgate.engine.kernels.cpu.dots import to_pairs
from kvgate.engine.kernels.cpu.emit import FLOAT, FLOATS, I32, I64, LOG2_E, constant
from kvgate.engine.kernels.cpu.jit import instruction


class _VectorType(numba.types.Type):  # type: ignore[misc]
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR = _VectorType("kvgate.vector")


def _define(operation: Callable[..., Any], write: Callable[..., ir.Value], operands: int) -> None:
    """Make `operation` on vectors compile to the IR of `write(builder, *vectors)`."""
    kinds = (VECTOR,) * operands

    @infer_global(operation)
    class Typing(ConcreteTemplate):  # type: ignore[misc]
        cases = (VECTOR(*kinds),)

    lower_builtin(operation, *kinds)(lambda _context, builder, _signature, values: write(builder, *values))


_define(operator.add, ir.IRBuilder.fadd, operands=2)
_define(operator.sub, ir.IRBuilder.fsub, operands=2)
_define(operator.mul, ir.IRBuilder.fmul, operands=2)
_define(abs, emit.magnitude, operands=1)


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
    return builder.load(emit.pointer(builder, address, FLOATS), align=4)


@instruction(numba.void)
def store(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, emit.pointer(builder, address, FLOATS), align=4)


@instruction(numba.void)
def prefetch_to_write(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Another core may hold the line, and a store that waits for it holds up all those after it."""
    line, for_writing, into_first_level, data = emit.pointers(builder, address)[0], I32(1), I32(3), I32(1)
    emit.call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_writing, into_first_level, data)


@instruction(VECTOR)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit.splat(builder, value if value.type == FLOAT else builder.fptrunc(value, FLOAT))


fma = instruction(VECTOR)(emit.fma)
maximum = instruction(VECTOR)(emit.maximum)
exp2 = instruction(VECTOR)(emit.exp2)


@instruction(VECTOR)
def in_pairs(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """The bits of both in bfloat16, which are good only for storing."""
    return builder.bitcast(to_pairs(builder, first, second), FLOATS)


@instruction(VECTOR)
def silu(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    decay = emit.exp2(builder, builder.fmul(emit.magnitude(builder, x), constant(-LOG2_E)))
    numerator = builder.select(builder.fcmp_ordered("<", x, constant(0.0)), builder.fmul(x, decay), x)
    return builder.fdiv(numerator, builder.fadd(decay, constant(1.0)))


@instruction(numba.float32)
def lane_sum(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.extract_element(emit.fold(builder, vector, builder.fadd), I32(0))


@instruction(numba.float32)
def lane_maximum(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.extract_element(emit.fold(builder, vector, lambda a, b: emit.maximum(builder, a, b)), I32(0))
