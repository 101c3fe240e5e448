"""What the processor that numba compiles for can do, and the shape of the register tile on it."""

import ctypes
import sys
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numba
from numba.core.codegen import get_host_cpu_features

from kvgate.engine.kernels.arithmetic import Arithmetic
from kvgate.engine.options import Dtype

# LLVM knows these to have `bfdot` and `usdot`, though it does not list them among a host's features.
_ARM_WITH_DOTS = ("neoverse-v1", "neoverse-v2", "neoverse-v3", "neoverse-n2", "neoverse-n3", "grace")


@dataclass(frozen=True, slots=True)
class CpuTarget:
    """A processor's vector width, tile shape and multiplying instructions.

    A tile is `tile_rows` by two vectors of sums, and leaves registers for two vectors of weights, an input and a mask.
    """

    lanes: int
    tile_rows: int
    converts_float16: bool
    pair_product: str  # the x86 instruction that multiplies vectors of 16-bit integers and adds neighbours, if any
    task_panels: int = 1  # two where one row's two sums cannot keep up with memory, as each waits on its last addition
    planes: int = 4  # the places from which weights are read at once
    # The dot products that it has. x86's are assembly, as LLVM has changed the signatures of their intrinsics.
    bfloat16_dot: str = ""
    byte_dot: str = ""  # of unsigned by signed bytes
    bfloat16_pack: str = ""  # rounds $1 and then $2 into $0
    amx: str = ""  # the prefix of AMX's intrinsics
    prefers_bfloat16: bool = False  # it multiplies those faster than float32
    compresses_bfloat16: bool = False  # it has units to spare that restore weights while the others multiply


def target_for(features: str, name: str = "") -> CpuTarget:
    """`features` is LLVM's list, such as "+avx2,-avx512f", and `name` is LLVM's for the processor."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if "avx512f" in present:
        product = "llvm.x86.avx512.pmaddw.d.512" if "avx512bw" in present else ""
        target = CpuTarget(lanes=16, tile_rows=12, converts_float16=True, pair_product=product)
        if "avx512vnni" in present:
            target = replace(target, byte_dot="vpdpbusd $2, $1, $0")
        if "avx512bf16" in present:
            target = replace(target, bfloat16_dot="vdpbf16ps $2, $1, $0", bfloat16_pack="vcvtne2ps2bf16 $1, $2, $0")
            if "sse4a" in present:  # AMD's alone. Intel's `vdpbf16ps` is no faster than two float32 multiply-adds.
                target = replace(target, prefers_bfloat16=True, compresses_bfloat16=True, planes=1)
            if "amx-bf16" in present:
                target = replace(target, amx="llvm.x86.", prefers_bfloat16=True, planes=1)
        return target
    if "avx2" in present:
        dot = "{vex} vpdpbusd $2, $1, $0" if "avxvnni" in present else ""
        return CpuTarget(8, 6, "f16c" in present, "llvm.x86.avx2.pmadd.wd", task_panels=2, byte_dot=dot)
    if "neon" in present:  # two of its 32 registers make a vector; LLVM spills taller tiles
        target = CpuTarget(lanes=8, tile_rows=4, converts_float16=True, pair_product="", task_panels=2)
        if name in _ARM_WITH_DOTS:
            target = replace(target, bfloat16_dot="llvm.aarch64.neon.bfdot.v4f32.v8bf16", prefers_bfloat16=True)
            target = replace(target, byte_dot="llvm.aarch64.neon.usdot.v4i32.v16i8")
        return target
    product = "llvm.x86.sse2.pmadd.wd" if "sse2" in present else ""
    return CpuTarget(lanes=4, tile_rows=3, converts_float16=False, pair_product=product)


def arithmetic_for(dtype: Dtype) -> Arithmetic:
    if dtype == "float32":
        return Arithmetic()
    return Arithmetic(dtype == "bfloat16" or TARGET.prefers_bfloat16, bool(TARGET.byte_dot))


def _obtain_amx() -> bool:
    """Linux kills a process that uses AMX without asking."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)


FEATURES: str = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
TARGET = target_for(FEATURES, numba.config.CPU_NAME or llvm.get_host_cpu_name())
if TARGET.amx and not _obtain_amx():
    TARGET = replace(TARGET, amx="", prefers_bfloat16=False)
PAIR_PRODUCT = TARGET.pair_product
LANES = TARGET.lanes
TILE_ROWS = TARGET.tile_rows
TILE_COLUMNS = 2 * LANES
TASK_PANELS = TARGET.task_panels
TASK_COLUMNS = TASK_PANELS * TILE_COLUMNS
PLANES = TARGET.planes
LINE_BYTES = 64
LINE_FLOATS = LINE_BYTES // 4
