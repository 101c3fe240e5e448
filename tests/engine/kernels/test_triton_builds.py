"""What the interpreter cannot tell: whether the kernels compile for a GPU, and to what. None of this needs one."""

import pytest
import torch

from kvgate.engine.kernels.interface import Pages
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, blocks_for

pytest.importorskip("triton")

from kvgate.engine.kernels.triton import TritonKernels
from support.triton_builds import SHARED_MEMORY_BYTES, building_for, stack_bytes

KERNELS = TritonKernels()
HEADS, KV_HEADS, HEAD_DIM, HIDDEN, INTERMEDIATE = 32, 8, 128, 4096, 14336  # Llama-3-8B
NAMES = {"_rms_norm", "_rope", "_write_kv", "_decode", "_merge_splits", "_prefill", "_swiglu"}


def floats(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def indices(*shape, misalign=0):
    return torch.empty(misalign + torch.Size(shape).numel(), dtype=torch.int32)[misalign:].view(shape)


def pages_of(decodes, chunk, context, misalign=0):
    sequences = decodes + bool(chunk)
    shapes = [(sequences + 1,), (sequences,), (sequences, blocks_for(context))]
    return Pages(*(indices(*shape, misalign=misalign) for shape in shapes), decodes, max(1, chunk), context)


def launch_layer(decodes=2, chunk=5, context=1000, misalign=0, dtype=torch.bfloat16):
    rows = decodes + chunk
    query, key, value = floats(rows, HEADS + 2 * KV_HEADS, HEAD_DIM, dtype=dtype).split([HEADS, KV_HEADS, KV_HEADS], 1)
    caches = floats(2, 4, KV_HEADS, BLOCK_TOKENS, HEAD_DIM, dtype=dtype)
    KERNELS.rms_norm(floats(rows, HIDDEN, dtype=dtype), floats(HIDDEN, dtype=dtype), 1e-5)
    KERNELS.rope(query, key, indices(rows, misalign=misalign), *torch.empty(2, 8192, HEAD_DIM // 2))
    KERNELS.write_kv(key, value, *caches, indices(rows, misalign=misalign))
    KERNELS.attention(query, *caches, pages_of(decodes, chunk, context, misalign))
    KERNELS.swiglu(floats(rows, 2 * INTERMEDIATE, dtype=dtype))


def layer_builds(capability, **step):
    with building_for(capability) as builds:
        launch_layer(**step)
    assert {build.name for build in builds} == NAMES
    return {build.name: build for build in builds}


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_every_kernel_fits_in_shared_memory_and_registers(capability):
    for name, build in layer_builds(capability).items():
        assert build.metadata.shared <= SHARED_MEMORY_BYTES[capability], name
        assert stack_bytes(build) == 0, name


@pytest.mark.parametrize(("capability", "prefill_product"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
def test_attention_uses_tensor_cores_and_fetches_pages_asynchronously(capability, prefill_product):
    builds = layer_builds(capability)
    for name, product in [("_prefill", prefill_product), ("_decode", "mma.sync")]:
        assert product in builds[name].asm["ptx"], name
        assert "cp.async.cg" in builds[name].asm["ptx"], name  # the 16-byte form


def test_float32_attention_keeps_off_the_tensor_cores_which_would_round_it():
    builds = layer_builds(90, dtype=torch.float32)
    for name in ["_prefill", "_decode"]:
        assert "mma.sync" not in builds[name].asm["ptx"], name
        assert "wgmma.mma_async" not in builds[name].asm["ptx"], name


def test_no_batch_makes_a_kernel_compile_again():
    with building_for(90) as builds:
        for decodes, chunk in [(1, 0), (16, 0), (0, 16), (1, 2), (16, 16), (3, 4)]:
            for misalign, context in enumerate([16, 256, 300, 1024, 4096, 100_000]):
                launch_layer(decodes, chunk, context, misalign)
    assert sorted({build.hash: build.name for build in builds}.values()) == sorted(NAMES)


def attend(query=(2, 4, 32), cache=(3, 2, BLOCK_TOKENS, 32), cache_dtype=torch.bfloat16, pages=None):
    KERNELS.attention(floats(*query), *floats(2, *cache, dtype=cache_dtype), pages or pages_of(2, 0, 20))


def write(key, cache, slots):
    KERNELS.write_kv(key, key, cache, cache, slots)


KEY, CACHE, ANGLES = floats(2, 2, 32), floats(3, 2, BLOCK_TOKENS, 32), torch.empty(9, 16)
REFUSALS = {
    r"weight has shape \[7\]; expected \[8\]": lambda: KERNELS.rms_norm(floats(2, 8), floats(7), 1e-5),
    "weight is on meta": lambda: KERNELS.rms_norm(floats(2, 8), floats(8).to("meta"), 1e-5),
    "last dimension must be dense": lambda: KERNELS.swiglu(floats(4, 8).T),
    "gate_up is torch.float64": lambda: KERNELS.swiglu(floats(2, 8).double()),
    "gate_up has 7 columns": lambda: KERNELS.swiglu(floats(2, 7)),
    "positions has shape": lambda: KERNELS.rope(KEY, KEY, indices(3), ANGLES, ANGLES),
    "head_dim is 31": lambda: KERNELS.rope(KEY[..., 1:], KEY[..., 1:], indices(2), ANGLES, ANGLES),
    "slots is torch.int64": lambda: write(KEY, CACHE, indices(2).long()),
    "key has 1 heads and the caches have 2": lambda: write(KEY[:, :1], CACHE, indices(2)),
    "must be contiguous": lambda: write(KEY, CACHE[::2], indices(2)),
    "key_cache has shape": lambda: attend(cache=(3, BLOCK_TOKENS, 2, 32)),
    "key_cache is torch.float16": lambda: attend(cache_dtype=torch.float16),
    "5 query heads do not divide": lambda: attend(query=(2, 5, 32)),
    "at most 256": lambda: attend(query=(2, 4, 512), cache=(3, 2, BLOCK_TOKENS, 512)),
    "3 decodes in a step": lambda: attend(pages=pages_of(3, 0, 20)),
    "cannot hold a context of 17": lambda: attend(pages=Pages(indices(3), indices(2), indices(2, 1), 2, 1, 17)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_tensor_that_a_kernel_would_misread_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
