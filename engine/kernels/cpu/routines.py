"""Inner loops that are compiled apart from the step, which calls them by address.

There is one for each format of weights and of pages. So the step is compiled once for all of them, and only the
formats in use are ever compiled.
"""

import inspect
from collections.abc import Callable
from enum import Enum
from functools import cache
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from kvgate.engine.kernels.cpu.emit import I64, pointer
from kvgate.engine.kernels.cpu.jit import callback, instruction

Emitter = Callable[..., None]


def routine(emit: Emitter, variant: Enum) -> int:
    """The address of the code that `emit(builder, variant, *integers)` writes."""
    return int(compile_routine(emit, variant).address)


@cache
def compile_routine(emit: Emitter, variant: Enum) -> Any:
    integers = ir.ArrayType(I64, len(inspect.signature(emit).parameters) - 2)

    @instruction(numba.void)
    def _body(builder: ir.IRBuilder, arguments: ir.Value) -> None:
        emit(builder, variant, *cgutils.unpack_tuple(builder, builder.load(pointer(builder, arguments, integers))))

    # A closure would not do: numba keys its cache by a closure's contents, which differ in every process.
    function = FunctionType(_enter.__code__, {"__name__": __name__, "_body": _body})
    function.__qualname__ = f"{emit.__name__}_{variant.name}"
    return callback(function, numba.void(numba.int64))


_body: Emitter


def _enter(arguments: int) -> None:
    _body(arguments)  # noqa: F821


@instruction(numba.void)
def invoke(builder: ir.IRBuilder, address: ir.Value, arguments: ir.Value) -> None:
    """Call a routine with a tuple of 64-bit integers.

    It gets their address. Passed by value, they are copied in vectors, and each copy waits for every earlier store.
    """
    assert arguments.type.element == I64
    stored = builder.ptrtoint(cgutils.alloca_once_value(builder, arguments), I64)
    builder.call(pointer(builder, address, ir.FunctionType(ir.VoidType(), [I64])), [stored])
