"""What the interpreter cannot tell: whether the kernels compile for a GPU, and to what. None of this needs one.

Builds are slow, so the usual run makes a few. ALL_TRITON_BUILDS=1 makes those of every architecture and format.
"""

import os
import re
from dataclasses import replace
from itertools import product

import pytest
import torch

from kvgate.engine.kernels.interface import AttentionMetadata, KvCache
from kvgate.engine.kernels.lora import TILE_ROWS, AdapterStack
from kvgate.engine.kernels.packed import pack
from kvgate.engine.model.weights.rounding import quantize
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, blocks_for

pytest.importorskip("triton")

from kvgate.engine.kernels.triton import Gpu, TritonKernels
from support.triton_builds import SHARED_MEMORY_BYTES, building_for, stack_bytes, uses_tensor_cores

KERNELS = TritonKernels(Gpu(90, multiprocessors=132))
HEADS, KV_HEADS, HEAD_DIM, HIDDEN, INTERMEDIATE = 32, 8, 128, 4096, 14336  # Llama-3-8B
NAMES = {"_rms_norm", "_rope", "_write_kv", "_decode", "_merge_splits", "_prefill", "_swiglu"}


def cases(every, usual):
    return list(every) if os.environ.get("ALL_TRITON_BUILDS") else usual


def floats(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def indices(*shape, misalign=0):
    return torch.empty(misalign + torch.Size(shape).numel(), dtype=torch.int32)[misalign:].view(shape)


def pages_of(decodes, chunk, context, misalign=0):
    sequences = decodes + bool(chunk)
    shapes = [(sequences + 1,), (sequences,), (sequences, blocks_for(context))]
    return AttentionMetadata(*(indices(*shape, misalign=misalign) for shape in shapes), decodes, context)


def launch_layer(kernels, decodes=2, chunk=5, context=1000, misalign=0, dtype=torch.bfloat16, cache_dtype=None):
    rows = decodes + chunk
    query, key, value = floats(rows, HEADS + 2 * KV_HEADS, HEAD_DIM, dtype=dtype).split([HEADS, KV_HEADS, KV_HEADS], 1)
    scales = torch.empty(2, 4, KV_HEADS, BLOCK_TOKENS) if cache_dtype == torch.int8 else []
    cache = KvCache(*floats(2, 4, KV_HEADS, BLOCK_TOKENS, HEAD_DIM, dtype=cache_dtype or dtype), *scales)
    kernels.rms_norm(floats(rows, HIDDEN, dtype=dtype), floats(HIDDEN, dtype=dtype), 1e-5)
    kernels.rope(query, key, indices(rows, misalign=misalign), *torch.empty(2, 8192, HEAD_DIM // 2))
    kernels.write_kv(key, value, cache, indices(rows, misalign=misalign))
    kernels.attention(query, cache, pages_of(decodes, chunk, context, misalign))
    kernels.swiglu(floats(rows, 2 * INTERMEDIATE, dtype=dtype))


def layer_builds(capability, **step):
    with building_for(capability) as (kernels, builds):
        launch_layer(kernels, **step)
    assert {build.name for build in builds} == NAMES
    return {build.name: build for build in builds}


def assert_fits(build, capability):
    assert build.metadata.shared <= SHARED_MEMORY_BYTES[capability], build.name
    assert stack_bytes(build) == 0, build.name


def assert_sound(build, capability):
    assert_fits(build, capability)
    # No sm_90 product outlives its step: ptxas before 13.3 may overwrite operands that are in registers.
    assert set(re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", build.asm["ptx"])) <= {"0"}, build.name


@pytest.mark.parametrize(
    ("capability", "cache_dtype"),
    cases(
        product(SHARED_MEMORY_BYTES, ["bfloat16", "float16", "int8"]),
        usual=[(80, "bfloat16"), (86, "bfloat16"), (90, "bfloat16"), (90, "int8")],
    ),
)
def test_every_kernel_fits_in_shared_memory_and_registers(capability, cache_dtype):
    for name, build in layer_builds(capability, cache_dtype=getattr(torch, cache_dtype)).items():
        assert_sound(build, capability)
        assert uses_tensor_cores(build) == (name in ("_prefill", "_decode")), name


def packed(kind, inputs, group=None):
    """With a group, it has float32 scales as a published checkpoint would."""
    matrix = quantize(torch.ones(128, inputs), kind)
    if group:
        matrix = replace(matrix, scales=torch.full((128, inputs // group), 0.1), zeros=None, group=group)
    return pack(matrix, torch.device("cpu"))


FORMATS = [("int8", None), ("int4", None), ("fp8", None), ("int8", 32), ("int4", 32), ("int4", 128), ("fp8", 128)]


@pytest.mark.parametrize(
    ("capability", "kind", "group", "rows"),
    cases(
        (
            (capability, kind, group, rows)
            for capability, (kind, group), rows in product(SHARED_MEMORY_BYTES, FORMATS, [1, 64, 256])
            if kind != "fp8" or capability >= 89
        ),
        usual=[(90, "int8", None, 256), (90, "int4", None, 1), (90, "fp8", None, 1), (80, "int4", None, 64)],
    ),
)
def test_a_packed_product_fits_and_runs_on_tensor_cores_with_its_weights_fetched_ahead(capability, kind, group, rows):
    with building_for(capability) as (kernels, builds):
        kernels.quantized_matmul(floats(rows, 1024), packed(kind, 1024, group), floats(rows, 128))
    assert [build.name for build in builds] == ["_product", "_sum_splits"]
    for build in builds:
        assert_sound(build, capability)
    assert uses_tensor_cores(builds[0])
    fetched_ahead = re.findall(r"async_copy_global_to_local.* -> <\d+x\d+x(\w+)", builds[0].asm["ttgir"])
    assert {"f8E4M3FN" if kind == "fp8" else "i8", "bf16"} <= set(fetched_ahead)


@pytest.mark.parametrize("capability", cases(SHARED_MEMORY_BYTES, usual=[90]))
def test_the_adapters_kernels_fit_and_run_on_tensor_cores_in_one_build_for_any_batch(capability):
    stack = AdapterStack.empty(2, 64, HIDDEN, (HIDDEN, 1024, 1024), like=floats(1))
    with building_for(capability) as (kernels, builds):
        for rows in (1, 16, 35):
            kernels.add_lora(floats(rows, 6144), floats(rows, HIDDEN), stack, indices(rows, 1 + TILE_ROWS))
    assert sorted({build.hash: build.name for build in builds}.values()) == ["_expand", "_shrink"]
    for build in builds[:2]:
        assert_sound(build, capability)
        assert uses_tensor_cores(build)


@pytest.mark.parametrize(
    ("capability", "rows"), cases(product(SHARED_MEMORY_BYTES, [1, 128, 1024]), usual=[(90, 1), (90, 1024)])
)
def test_the_experts_kernel_fits_and_runs_on_tensor_cores(capability, rows):
    x, matrices = floats(rows, 512), (floats(8, 2 * 768, 512), floats(8, 512, 768))
    with building_for(capability) as (kernels, builds):
        kernels.experts(x, *matrices, indices(rows, 2), torch.empty(rows, 2))
    assert len(builds) == 2
    for build in builds:
        assert_fits(build, capability)
        assert uses_tensor_cores(build)


@pytest.mark.parametrize("capability", cases(SHARED_MEMORY_BYTES, usual=[90]))
def test_attention_with_a_window_fits(capability):
    cache = KvCache(*floats(2, 4, KV_HEADS, BLOCK_TOKENS, HEAD_DIM))
    with building_for(capability) as (kernels, builds):
        kernels.attention(floats(7, HEADS, HEAD_DIM), cache, pages_of(2, 5, 5000), 4096)
    assert len(builds) == 3
    for build in builds:
        assert_sound(build, capability)


def test_the_matrices_and_batches_of_one_tile_share_a_build():
    with building_for(90) as (kernels, builds):
        for rows, inputs in product([1, 2, 16], [128, 1024, 4096]):
            kernels.quantized_matmul(floats(rows, inputs), packed("int4", inputs), floats(rows, 128))
    assert len({build.hash for build in builds}) == 2


@pytest.mark.parametrize(("capability", "prefill_product"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
def test_attention_uses_tensor_cores_and_fetches_pages_asynchronously(capability, prefill_product):
    builds = layer_builds(capability)
    for name, instruction in [("_prefill", prefill_product), ("_decode", "mma.sync")]:
        assert instruction in builds[name].asm["ptx"], name
        assert "cp.async.cg" in builds[name].asm["ptx"], name  # the 16-byte form


def test_float32_attention_keeps_off_the_tensor_cores_which_would_round_it():
    builds = layer_builds(90, dtype=torch.float32)
    for name in ["_prefill", "_decode"]:
        assert not uses_tensor_cores(builds[name]), name


def test_no_batch_makes_a_kernel_compile_again():
    with building_for(90) as (kernels, builds):
        for decodes, chunk in [(1, 0), (16, 0), (0, 16), (1, 2), (16, 16), (3, 4)]:
            for misalign, context in enumerate([16, 256, 300, 1024, 4096, 100_000]):
                launch_layer(kernels, decodes, chunk, context, misalign)
    assert sorted({build.hash: build.name for build in builds}.values()) == sorted(NAMES)


def attend(query=(2, 4, 32), cache=(3, 2, BLOCK_TOKENS, 32), cache_dtype=torch.bfloat16, pages=None):
    KERNELS.attention(floats(*query), KvCache(*floats(2, *cache, dtype=cache_dtype)), pages or pages_of(2, 0, 20))


def write(key, cache, slots):
    KERNELS.write_kv(key, key, KvCache(cache, cache), slots)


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
    "key has 1 heads and the cache has 2": lambda: write(KEY[:, :1], CACHE, indices(2)),
    "must be contiguous": lambda: write(KEY, CACHE[::2], indices(2)),
    "cache.keys has shape": lambda: attend(cache=(3, BLOCK_TOKENS, 2, 32)),
    "cache.keys is torch.int8": lambda: attend(cache_dtype=torch.int8),
    r"x has shape \[2, 32\]; expected \[any, 64\]": lambda: KERNELS.quantized_matmul(floats(2, 32), packed("int8", 64)),
    "addend has shape": lambda: KERNELS.quantized_matmul(floats(2, 64), packed("int8", 64), floats(3, 128)),
    "5 query heads do not divide": lambda: attend(query=(2, 5, 32)),
    "at most 256": lambda: attend(query=(2, 4, 512), cache=(3, 2, BLOCK_TOKENS, 512)),
    "3 decodes in a step": lambda: attend(pages=pages_of(3, 0, 20)),
    "cannot hold a context of 17": lambda: attend(
        pages=AttentionMetadata(indices(3), indices(2), indices(2, 1), 2, 17)
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_tensor_that_a_kernel_would_misread_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
