"""Dot-product instructions, which multiply the numbers in each 32-bit word of two vectors and add them to one sum.

A word is a pair of bfloat16 or four bytes, so an instruction does two or four times the work of a float32 multiply-add.
Where the processor lacks one, plain instructions do the same arithmetic more slowly.
"""

import llvmlite.binding as llvm
from llvmlite import ir

from kvgate.engine.kernels.cpu import emit, target
from kvgate.engine.kernels.cpu.emit import FLOATS, I8, I32, WORDS, constant
from kvgate.engine.kernels.cpu.formats import Format, narrow
from kvgate.engine.kernels.cpu.target import LANES

llvm.initialize_native_asmparser()


class _BfloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BfloatType()
_ARM_LANES = 4


def bfloat16_dot(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """`total` is floats, and `a` and `b` are words."""
    if target.TARGET.bfloat16_dot:
        return _native(builder, target.TARGET.bfloat16_dot, _BFLOAT, total, a, b)
    for half in (1, 0):
        total = emit.fma(builder, half_of(builder, a, half), half_of(builder, b, half), total)
    return total


def byte_dot(builder: ir.IRBuilder, total: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    if target.TARGET.byte_dot:
        return _native(builder, target.TARGET.byte_dot, I8, total, unsigned, signed)
    for shift in range(0, 32, 8):
        a, b = (builder.shl(words, constant(shift, WORDS)) for words in (unsigned, signed))
        factors = builder.lshr(a, constant(24, WORDS)), builder.ashr(b, constant(24, WORDS))
        total = builder.add(total, builder.mul(*factors))
    return total


def half_of(builder: ir.IRBuilder, pairs: ir.Value, half: int) -> ir.Value:
    """The first or second bfloat16 of each word, as floats."""
    words = builder.and_(pairs, constant(-1 << 16, WORDS)) if half else builder.shl(pairs, constant(16, WORDS))
    return builder.bitcast(words, FLOATS)


def to_pairs(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Two vectors of floats, rounded to bfloat16 and kept in order, as one of words."""
    if pack := target.TARGET.bfloat16_pack:
        return builder.asm(ir.FunctionType(WORDS, [FLOATS, FLOATS]), pack, "=v,v,v", [first, second], side_effect=False)
    halves = (narrow(builder, Format.BFLOAT16, vector) for vector in (first, second))
    return builder.bitcast(emit.join(builder, *halves), WORDS)


def _native(builder: ir.IRBuilder, name: str, item: ir.Type, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    if not name.startswith("llvm."):
        kind, register = ir.FunctionType(total.type, [WORDS, WORDS, total.type]), "v" if LANES == 16 else "x"
        # As a side effect it keeps its place. Otherwise LLVM starts a whole turn's loads early, and spills them.
        return builder.asm(kind, name, f"={register},{register},{register},0", [a, b, total], side_effect=True)
    items, parts = ir.VectorType(item, 4 * _ARM_LANES // (1 if item == I8 else 2)), []
    for first in (0, _ARM_LANES):
        lanes = ir.VectorType(I32, _ARM_LANES)(list(range(first, first + _ARM_LANES)))
        part, *factors = (builder.shuffle_vector(each, each, lanes) for each in (total, a, b))
        parts.append(emit.call(builder, name, part.type, part, *(builder.bitcast(each, items) for each in factors)))
    return emit.join(builder, *parts)
