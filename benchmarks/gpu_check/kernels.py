"""The kernels one by one: against the card's measured ceilings and torch's, and with other tile shapes."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from harness.results import Results

from gpu_check.kernel_bench import KernelBench
from gpu_check.sizes import Sizes
from kvgate.engine.execution.devices import choose_device
from kvgate.engine.model.families import read_config
from kvgate.engine.model.weights.base import Kind

Call = Callable[[], object]


def run(sizes: Sizes, results: Results) -> None:
    device = choose_device(sizes.device)
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    from kvgate.engine.kernels.triton import Gpu, TritonKernels

    torch.manual_seed(0)
    gpu, dtype = (Gpu(90, 132), torch.float16) if device.type == "cpu" else (Gpu.of(device), torch.bfloat16)
    dense, mixture = (read_config(Path(model.write(results.folder))) for model in (sizes.dense, sizes.mixture))
    bench = KernelBench(dense, TritonKernels(gpu), device, dtype)
    _compare(sizes, results, bench, ["int8", "int4", "fp8"] if gpu.capability >= 89 else ["int8", "int4"])
    _sweep(sizes, results, bench, replace(bench, config=mixture), gpu)


def _compare(sizes: Sizes, results: Results, bench: KernelBench, kinds: list[Kind]) -> None:
    show, bandwidth = results.show, bench.copy_bytes_per_s(sizes.copy_bytes)
    show("bandwidth of a copy", f"{bandwidth / 1e9:,.0f} GB/s")
    show("rate of a large product", f"{bench.product_flops_per_s(sizes.product_side) / 1e12:,.0f} TFLOP/s")
    for sequences, context in sizes.decodes:
        share, int8 = (bench.decode_bytes_per_s(sequences, context, int8) / bandwidth for int8 in (False, True))
        show(f"decode attention, {sequences} x {context:,} tokens", f"{share:.1%} of bandwidth", "80%", share >= 0.8)
        show("  with int8 KV", f"{int8:.1%} of bandwidth")
    for sequences, tokens in sizes.prefills:
        share, baseline = bench.prefill_share(sequences, tokens)
        show(f"prefill attention, {sequences} x {tokens:,} tokens", f"{share:.1%} of {baseline}", "80%", share >= 0.8)
    for kind in kinds:
        speedups = ", ".join(f"{speedup:.2f}" for speedup in bench.product_speedups(kind, sizes.product_rows))
        show(f"{kind} product, rows {', '.join(map(str, sizes.product_rows))}", f"{speedups} times unquantized")


def _sweep(sizes: Sizes, results: Results, dense: KernelBench, mixture: KernelBench, gpu: object) -> None:
    from kvgate.engine.kernels.triton import TritonKernels
    from kvgate.engine.kernels.triton.tiles import AttentionTile, ExpertTile

    def sweep(kernel: str, chooser: str, tiles: Sequence[object], inputs: dict[str, Sequence[object]]) -> None:
        """`chooser` is the method of `Gpu` that picks this kernel's tile."""
        tiles = tiles[: sizes.swept_tiles]
        gpus = [gpu, *(_WithTile(gpu, chooser, tile) for tile in tiles)]
        for shape, arguments in inputs.items():
            calls = [partial(getattr(TritonKernels(each), kernel), *arguments) for each in gpus]
            # The compiler releases the GIL. The interpreter is not safe in threads.
            with ThreadPoolExecutor(1 if dense.device.type == "cpu" else None) as threads:
                fitting = list(threads.map(_fits, calls))
            chosen_s = dense.seconds(calls[0])
            others = zip(tiles, calls[1:], fitting[1:], strict=True)
            times = sorted((dense.seconds(call), tile) for tile, call, fits in others if fits)
            result = f"{1e6 * chosen_s:,.0f} us; {1e6 * times[0][0]:,.0f} with {tuple(times[0][1])}"
            results.show(f"tiles of {shape}", result, chosen_s=chosen_s, others=times)

    decodes = {f"decode, {count} x {tokens:,}": dense.step(count, 1, tokens) for count, tokens in sizes.decodes}
    tiles = [AttentionTile(16, *rest) for rest in product((32, 64, 128), (2, 4), (3, 5))]
    sweep("attention", "decode_tile", tiles, decodes)

    prefills = {f"prefill, {count} x {tokens:,}": dense.step(count, tokens, tokens) for count, tokens in sizes.prefills}
    short, context = sizes.chunks[1], sizes.contexts[-1]
    prefills[f"prefill, {short} on {context:,}"] = dense.step(1, short, context)
    shapes = product(((64, 4), (128, 4), (128, 8)), (32, 64, 128), (3, 5))
    sweep(
        "attention",
        "prefill_tile",
        [AttentionTile(rows, keys, warps, n) for (rows, warps), keys, n in shapes],
        prefills,
    )

    routed = {f"experts, {rows:,} rows": mixture.routed(rows) for rows in sizes.product_rows}
    shapes = product((16, 64, 128), (64, 128, 256), (64, 128))
    sweep("experts", "expert_tile", [ExpertTile(*shape, 8 if shape[0] == 128 else 4, 3) for shape in shapes], routed)


class _WithTile:
    def __init__(self, gpu: object, chooser: str, tile: object) -> None:
        self._gpu = gpu
        setattr(self, chooser, lambda *_: tile)

    def __getattr__(self, name: str) -> object:
        return getattr(self._gpu, name)


def _fits(call: Call) -> bool:
    from triton.runtime.errors import OutOfResources

    try:
        call()
    except OutOfResources:
        return False
    return True
