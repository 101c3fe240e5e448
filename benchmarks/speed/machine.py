"""The most that this machine's cores can do: multiply-adds on registers alone, and plain reads of memory.

A library's matrix product may reach half of that, so the loops are written in LLVM IR. torch's products are timed too,
since they may use instructions that the loops do not, such as AMX.
"""

import ctypes
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import llvmlite.binding as llvm
import numpy as np
import torch

from kvgate.engine.host import usable_cores

NumberType = Literal["float32", "bfloat16", "int8"]  # from the widest

_TRY_FOR_S = 0.15
_TURNS = 2_000_000  # of a multiply-add loop: about 10 ms
_PRODUCT_SIDE = 1024
_LEAST_READ_BYTES = 1 << 30
_READ_STREAMS = (1, 2, 4, 8)  # a core's prefetchers may keep more reads in flight for several


class Machine(NamedTuple):
    peaks: Mapping[NumberType, float]  # operations a second, of which a multiply-add is two
    read_bytes_per_s: float
    cache_bytes: int

    def best_with(self, other: "Machine") -> "Machine":
        peaks = {kind: max(peak, other.peaks[kind]) for kind, peak in self.peaks.items()}
        return self._replace(peaks=peaks, read_bytes_per_s=max(self.read_bytes_per_s, other.read_bytes_per_s))


class Instruction(NamedTuple):
    number_type: NumberType
    feature: str  # as LLVM names it
    assembly: str  # $0 is a sum, and $1 both factors
    vector_bytes: int
    multiply_adds: int
    sums: int  # enough to hide its latency, and few enough to stay in registers


INSTRUCTIONS = (
    Instruction("float32", "avx512f", "vfmadd231ps $1, $1, $0", 64, 16, 24),
    Instruction("float32", "fma", "vfmadd231ps $1, $1, $0", 32, 8, 12),
    Instruction("float32", "neon", "fmla $0.4s, $1.4s, $1.4s", 16, 4, 24),
    Instruction("bfloat16", "avx512bf16", "vdpbf16ps $1, $1, $0", 64, 32, 24),
    Instruction("bfloat16", "bf16", "bfmmla $0.4s, $1.8h, $1.8h", 16, 16, 24),
    Instruction("int8", "avx512vnni", "vpdpbusd $1, $1, $0", 64, 64, 24),
    Instruction("int8", "avxvnni", "{vex} vpdpbusd $1, $1, $0", 32, 32, 12),
    # Without VNNI, a dot product of bytes takes two multiplications, and its addition runs beside them.
    Instruction("int8", "avx512bw", "vpmaddubsw $1, $1, $0; vpmaddwd $1, $0, $0", 64, 64, 24),
    Instruction("int8", "avx2", "vpmaddubsw $1, $1, $0; vpmaddwd $1, $0, $0", 32, 32, 12),
    Instruction("int8", "dotprod", "sdot $0.4s, $1.16b, $1.16b", 16, 16, 24),
    Instruction("int8", "i8mm", "smmla $0.4s, $1.16b, $1.16b", 16, 32, 24),
)


def measure_machine() -> Machine:
    """The best of many tries, on all cores. A narrow type can be computed in a wider one, so it is never slower."""
    cores, cache_bytes = usable_cores(), _cache_bytes()
    with ThreadPoolExecutor(cores) as threads:
        rates = [*_register_rates(threads, cores)]
        read_bytes_per_s = _read_rate(threads, cores, max(_LEAST_READ_BYTES, 8 * cache_bytes))
    rates += _torch_rates(cores)  # last, since its threads spin afterwards
    kinds = get_args(NumberType)
    peaks = {kind: max(rate for of, rate in rates if of in kinds[: index + 1]) for index, kind in enumerate(kinds)}
    return Machine(peaks, read_bytes_per_s, cache_bytes)


def _register_rates(threads: ThreadPoolExecutor, cores: int) -> Iterator[tuple[NumberType, float]]:
    features = llvm.get_host_cpu_features()
    for each in INSTRUCTIONS:
        if features.get(each.feature):
            loop = _compile(multiply_add_loop(each))
            seconds = _least_seconds(partial(_on_all, threads, loop, [0] * cores, _TURNS))
            yield each.number_type, cores * _TURNS * each.sums * each.multiply_adds * 2 / seconds


def _read_rate(threads: ThreadPoolExecutor, cores: int, size_bytes: int) -> float:
    shares = np.ones((cores, size_bytes // cores // 4096 * 4096), np.uint8)  # numpy asks for huge pages
    starts, seconds = [-(-share.ctypes.data // 64) * 64 for share in shares], math.inf
    lines = shares.shape[1] // 64 - max(_READ_STREAMS)
    for streams in _READ_STREAMS:
        loop = _compile(_read_loop(streams))
        seconds = min(seconds, _least_seconds(partial(_on_all, threads, loop, starts, lines // streams)))
    return cores * lines * 64 / seconds


def _torch_rates(cores: int) -> Iterator[tuple[NumberType, float]]:
    torch.set_num_threads(cores)
    square, features = torch.rand(_PRODUCT_SIDE, _PRODUCT_SIDE), llvm.get_host_cpu_features()
    products: dict[NumberType, Callable[[], object]] = {"float32": partial(torch.mm, square, square)}
    if features.get("amx-bf16") or features.get("sve"):  # elsewhere torch has nothing faster than the loops
        halves, bytes_ = square.bfloat16(), square.mul(100).to(torch.int8)
        products |= {"bfloat16": partial(torch.mm, halves, halves), "int8": partial(torch._int_mm, bytes_, bytes_)}
    for kind, product in products.items():
        product()
        yield kind, 2 * _PRODUCT_SIDE**3 / _least_seconds(product)


def multiply_add_loop(instruction: Instruction) -> str:
    """Assembly, so that LLVM can neither drop nor merge an instruction."""
    vector, sums = f"<{instruction.vector_bytes // 4} x float>", range(instruction.sums)
    register_class = "w" if instruction.vector_bytes == 16 else "v"  # Arm's, or x86's
    call = f'call {vector} asm sideeffect "{instruction.assembly}", "=&{register_class},{register_class},0"'
    return _loop(
        [f"%sum{i} = phi {vector} [zeroinitializer, %start], [%new{i}, %turn]" for i in sums]
        + [f"%new{i} = {call}({vector} zeroinitializer, {vector} %sum{i})" for i in sums]
    )


def _read_loop(streams: int) -> str:
    """One word of each cache line brings the whole line."""
    body = []
    for i in range(streams):
        body += [f"%first{i} = mul i64 %turns, {i}", f"%line{i} = add i64 %first{i}, %done"]
        body += [f"%at{i} = getelementptr [64 x i8], ptr %data, i64 %line{i}", f"load volatile i64, ptr %at{i}"]
    return _loop(body)


def _loop(body: list[str]) -> str:
    return "\n".join(
        [
            'define void @loop(ptr %data, i64 %turns) "min-legal-vector-width"="512" {',
            "start: br label %turn",
            "turn: %done = phi i64 [0, %start], [%next, %turn]",
            *body,
            "%next = add i64 %done, 1",
            "%more = icmp slt i64 %next, %turns",
            "br i1 %more, label %turn, label %end",
            "end: ret void }",
        ]
    )


@cache
def _compile(source: str) -> Callable[[int, int], None]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), target)
    engine.finalize_object()
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address("loop"))
    loop.engine = engine  # which owns the code
    return loop


def _on_all(threads: ThreadPoolExecutor, loop: Callable[[int, int], None], starts: list[int], turns: int) -> None:
    list(threads.map(loop, starts, [turns] * len(starts)))  # ctypes releases the GIL


def _least_seconds(work: Callable[[], object]) -> float:
    least_s, until_s = math.inf, time.perf_counter() + _TRY_FOR_S
    while (started_s := time.perf_counter()) < until_s:
        work()
        least_s = min(least_s, time.perf_counter() - started_s)
    return least_s


def _cache_bytes() -> int:
    """Of every cache that a usable core has, since a level need not repeat what the one before it holds."""
    sizes = {}
    for core in os.sched_getaffinity(0):
        for size in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*/size"):
            sharers = size.with_name("shared_cpu_list").read_text()
            sizes[size.parent.name, sharers] = int(size.read_text().strip().removesuffix("K")) << 10
    return sum(sizes.values())
