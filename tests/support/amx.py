"""AMX's instructions as Intel's manual defines them, as functions that compiled code can call in their place."""

import ctypes
import os
import threading
import traceback

import llvmlite.binding as llvm
import numpy as np

PREFIX = "emulated_amx_"
_REGISTER, _ADDRESS = ctypes.c_uint8, ctypes.c_int64
_state = threading.local()
_callbacks = []
calls = set()


def _instruction(*operands):
    def register(function):
        def run(*arguments):
            try:
                function(*arguments)
                calls.add(function.__name__)
            except Exception:  # a processor would fault, and ctypes would only print
                traceback.print_exc()
                os._exit(1)

        _callbacks.append(ctypes.CFUNCTYPE(None, *operands)(run))
        llvm.add_symbol(PREFIX + function.__name__, ctypes.cast(_callbacks[-1], ctypes.c_void_p).value)

    return register


def _memory(tile, address, stride):
    rows, width = _state.tiles[tile].shape
    assert rows
    buffer = (ctypes.c_uint8 * ((rows - 1) * stride + width)).from_address(address)
    return np.ndarray((rows, width), np.uint8, buffer, strides=(stride, 1))


@_instruction(_ADDRESS)
def ldtilecfg(address):
    data = ctypes.string_at(address, 64)
    widths, heights = np.frombuffer(data[16:48], "<u2"), np.frombuffer(data[48:], np.uint8)
    assert data[:16] == bytes([1] + [0] * 15)
    assert widths.max() <= 64
    assert heights.max() <= 16
    assert not widths[8:].any()
    assert ((widths == 0) == (heights == 0)).all()
    _state.tiles = [np.zeros(shape, np.uint8) for shape in zip(heights[:8], widths[:8], strict=True)]


@_instruction(_REGISTER, _ADDRESS, _ADDRESS)
def tileloadd64(tile, address, stride):
    _state.tiles[tile][:] = _memory(tile, address, stride)


@_instruction(_REGISTER, _ADDRESS, _ADDRESS)
def tilestored64(tile, address, stride):
    _memory(tile, address, stride)[:] = _state.tiles[tile]


@_instruction(_REGISTER, _REGISTER, _REGISTER)
def tdpbf16ps(total, left, right):
    assert len({total, left, right}) == 3
    a, b = ((_state.tiles[tile].view(np.uint16).astype(np.uint32) << 16).view(np.float32) for tile in (left, right))
    sums = _state.tiles[total].view(np.float32)
    assert (len(a), a.shape[1] // 2, b.shape[1] // 2) == (len(sums), len(b), sums.shape[1])
    sums += (a.reshape(len(a), -1, 1, 2) * b.reshape(len(b), -1, 2)).sum((1, 3))
