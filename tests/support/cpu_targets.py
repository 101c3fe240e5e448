"""Run as `cpu_targets.py FEATURES TRIPLE CPU`, to try the CPU kernels in the shape that they take on that processor.

It compares them with the reference, compiled for this host, and then prints the tiles' assembly for the other.
The kernels are imported late, because they take their shape on import.
"""

import inspect
import json
import sys
from dataclasses import replace

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core.registry import cpu_target

from support import amx


def check():
    import torch

    from kvgate.engine.kernels.cpu import target
    from support import cpu_adapters
    from support import cpu_decoder as checks

    for config in checks.SHAPES.values():
        checks.assert_matches_reference(config, torch.bfloat16)
    awkward = replace(checks.SHAPES["no size fits a tile"], tied_head=True)
    for dtype in (torch.float16, torch.float32):
        checks.assert_matches_reference(awkward, dtype)
    for kind in ("int8", "int4"):
        checks.assert_matches_dequantized(awkward, checks.random_codes(kind, 32, zeros=True))
    for kv_dtype in ("float16", "int8"):
        checks.assert_near_a_float32_pool(awkward, kv_dtype)
    for config in (awkward, checks.shape()):
        weights = checks.RandomWeights(config, torch.bfloat16, seed=1)
        cpu_adapters.assert_matches_merged(config, weights, weights, 3e-4)
    tied = checks.SHAPES["groups of three, tied"]
    checks.assert_batch_invariant(tied)
    checks.assert_matches_reference(awkward, torch.bfloat16, checks.ROUNDED)
    checks.assert_batch_invariant(tied, arithmetic=checks.ROUNDED)
    if target.TARGET.compresses_bfloat16:
        checks.assert_compression_changes_no_bit(tied)
    for codes in (checks.random_codes("int8", rotated=True), checks.random_codes("int4", 32, zeros=True)):
        checks.assert_matches_dequantized(tied, codes, checks.ROUNDED)


def assemble(triple, cpu):
    """The assembly of each kind of tile, by name."""
    from kvgate.engine.kernels.cpu import target
    from kvgate.engine.kernels.cpu.attention.pages import score_tiles, value_tiles
    from kvgate.engine.kernels.cpu.attention.pairs import score_pairs, weigh_pairs
    from kvgate.engine.kernels.cpu.formats import Format
    from kvgate.engine.kernels.cpu.matmul.amx import amx_tile
    from kvgate.engine.kernels.cpu.matmul.compressed import compressed_tile
    from kvgate.engine.kernels.cpu.matmul.dot_tiles import DotWeights, dot_tile
    from kvgate.engine.kernels.cpu.matmul.tiles import float_tile, integer_tile

    tiles = [(score_tiles, Format.FLOAT32), (value_tiles, Format.FLOAT32), (float_tile, Format.BFLOAT16)]
    tiles += [(integer_tile, Format.INT8), (integer_tile, Format.INT4)]
    if target.TARGET.bfloat16_dot:
        tiles += [(score_pairs, Format.BFLOAT16), (weigh_pairs, Format.BFLOAT16), (dot_tile, DotWeights.BFLOAT16)]
    if target.TARGET.byte_dot:
        tiles += [(dot_tile, DotWeights.INT8_ROTATED), (dot_tile, DotWeights.INT4)]
    if target.TARGET.compresses_bfloat16:
        tiles.append((compressed_tile, DotWeights.BFLOAT16))
    if target.TARGET.amx:
        tiles.append((amx_tile, DotWeights.BFLOAT16))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3, codemodel="small")
    assemblies = {}
    for emit, stored in tiles:
        integers = [ir.IntType(64)] * (len(inspect.signature(emit).parameters) - 2)
        function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), integers), "tile")
        emit(builder := ir.IRBuilder(function.append_basic_block()), stored, *function.args)
        builder.ret_void()
        module = llvm.parse_assembly(str(function.module))
        module.triple, module.data_layout = triple, str(machine.target_data)
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
        passes.getModulePassManager().run(module, passes)
        assemblies[f"{emit.__name__} {stored.name}"] = machine.emit_assembly(module)
    return assemblies


if __name__ == "__main__":
    features, triple, cpu = sys.argv[1:]
    cpu_target.target_context.codegen()  # numba has now chosen its target, so only the kernels see the change
    host = numba.config.CPU_NAME
    numba.config.CPU_FEATURES, numba.config.CPU_NAME = features, cpu
    from kvgate.engine.kernels.cpu import target

    numba.config.CPU_NAME = host
    # This host may lack the instructions, so plain ones do their arithmetic.
    real, target.PAIR_PRODUCT = target.target_for(features, cpu), ""
    target.TARGET = replace(real, bfloat16_dot="", byte_dot="", bfloat16_pack="", amx=real.amx and amx.PREFIX)
    check()
    assert ("tdpbf16ps" in amx.calls) == bool(real.amx)
    target.TARGET, target.PAIR_PRODUCT = real, real.pair_product
    print(json.dumps(assemble(triple, cpu)))
