"""The ways in which numbers are stored, and their conversions to and from float32."""

from enum import IntEnum

from llvmlite import ir

from kvgate.engine.kernels.cpu import emit
from kvgate.engine.kernels.cpu.emit import FLOATS, I8, I16, ROUNDER, WORDS, constant
from kvgate.engine.kernels.cpu.target import LANES, TARGET


class Format(IntEnum):
    """A storage format of weights or of the KV cache."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    INT4 = 4
    INT16 = 5


BITS = {Format.FLOAT32: 32, Format.BFLOAT16: 16, Format.FLOAT16: 16, Format.INT8: 8, Format.INT4: 4, Format.INT16: 16}
SHORTS, BYTES = ir.VectorType(I16, LANES), ir.VectorType(I8, LANES)
LARGEST_CODE = 127  # of INT8, with a scale and no zero point
LEAST_PEAK = 1e-30  # so that a vector of zeros has a scale

_HALVES = ir.VectorType(ir.HalfType(), LANES)
_HALF_BIAS = 2.0**112  # between the exponents of float16 and float32
_HALF_INFINITY, _HALF_SIGN = 0x7C00, 0x8000


def widen_pair(builder: ir.IRBuilder, stored: Format, source: ir.Value) -> list[ir.Value]:
    """Two vectors of consecutive numbers."""
    return [widen(builder, stored, source, half * LANES * BITS[stored] // 8) for half in range(2)]


def widen(builder: ir.IRBuilder, stored: Format, source: ir.Value, offset: int) -> ir.Value:
    match stored:
        case Format.FLOAT32:
            return emit.load(builder, source, offset)
        case Format.BFLOAT16:
            words = builder.zext(emit.load(builder, source, offset, SHORTS), WORDS)
            return builder.bitcast(builder.shl(words, _words(16)), FLOATS)
        case Format.FLOAT16 if TARGET.converts_float16:
            return builder.fpext(emit.load(builder, source, offset, _HALVES), FLOATS)
        case Format.FLOAT16:
            words = builder.sext(emit.load(builder, source, offset, SHORTS), WORDS)
            moved = builder.bitcast(builder.and_(builder.shl(words, _words(13)), _words(~(7 << 28))), FLOATS)
            finite = builder.icmp_signed("!=", builder.and_(words, _words(_HALF_INFINITY)), _words(_HALF_INFINITY))
            return builder.fmul(moved, builder.select(finite, constant(_HALF_BIAS), constant(float("inf"))))
        case _:
            kind = {Format.INT8: BYTES, Format.INT16: SHORTS}[stored]
            return builder.sitofp(builder.sext(emit.load(builder, source, offset, kind), WORDS), FLOATS)


def narrow(builder: ir.IRBuilder, stored: Format, vector: ir.Value) -> ir.Value:
    """Round a float32 vector to the nearest in `stored`, with ties to even. For INT8 the numbers must be in range."""
    match stored:
        case Format.FLOAT32:
            return vector
        case Format.BFLOAT16:
            return builder.trunc(_drop_bits(builder, vector, 16), SHORTS)
        case Format.FLOAT16 if TARGET.converts_float16:
            return builder.bitcast(builder.fptrunc(vector, _HALVES), SHORTS)
        case Format.FLOAT16:
            words = _drop_bits(builder, builder.fmul(emit.magnitude(builder, vector), constant(1 / _HALF_BIAS)), 13)
            finite = builder.icmp_signed("<", words, _words(_HALF_INFINITY))
            sign = builder.and_(builder.lshr(builder.bitcast(vector, WORDS), _words(16)), _words(_HALF_SIGN))
            return builder.trunc(builder.or_(builder.select(finite, words, _words(_HALF_INFINITY)), sign), SHORTS)
        case _:
            assert stored == Format.INT8
            return builder.trunc(builder.bitcast(builder.fadd(vector, constant(ROUNDER)), WORDS), BYTES)


def _drop_bits(builder: ir.IRBuilder, vector: ir.Value, count: int) -> ir.Value:
    words = builder.bitcast(vector, WORDS)
    odd = builder.and_(builder.lshr(words, _words(count)), _words(1))
    return builder.lshr(builder.add(builder.add(words, _words((1 << count - 1) - 1)), odd), _words(count))


def _words(value: int) -> ir.Constant:
    return constant(value, WORDS)
