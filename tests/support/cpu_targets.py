"""Run as `cpu_targets.py FEATURES TRIPLE CPU`, to try the CPU kernels in the shape that they take on that processor.

It compares them with the reference, compiled for this host, and then prints the tiles' assembly for the other.
The kernels are imported late, because they take their shape on import.
"""

import sys

import llvmlite.binding as llvm
import numba
from numba.core.registry import cpu_target


def check():
    import torch

    from support.cpu_decoder import SHAPES, assert_batch_invariant, assert_matches_reference

    for config in SHAPES.values():
        assert_matches_reference(config, torch.bfloat16)
    for dtype in (torch.float16, torch.float32):
        assert_matches_reference(SHAPES["no size fits a tile"], dtype)
    assert_batch_invariant(SHAPES["groups of three, tied"])


def assemble(triple, cpu):
    from kvgate.engine.kernels.cpu.attention_tiles import score_tile, value_tile
    from kvgate.engine.kernels.cpu.matrix_tiles import matrix_tile

    @numba.njit("void(int64[::1])", no_cpython_wrapper=True, no_cfunc_wrapper=True)
    def tiles(a):
        matrix_tile(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9])
        score_tile(a[0], a[1], a[2], a[3], a[4], a[5], a[6])
        value_tile(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8])

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3, codemodel="small")
    module = llvm.parse_assembly(tiles.inspect_llvm(tiles.signatures[0]))
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(module)


if __name__ == "__main__":
    features, triple, cpu = sys.argv[1:]
    cpu_target.target_context.codegen()  # numba has now chosen its target, so only the kernels see the change
    numba.config.CPU_FEATURES = features
    check()
    print(assemble(triple, cpu))
