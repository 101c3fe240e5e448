"""Whole steps by rows, chunk, context and sampler: against the card's ceilings, and against calibration's forecast."""

import gc
import time
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from pathlib import Path
from statistics import mean

import torch
from harness.results import Results
from torch.profiler import ProfilerActivity, profile

from gpu_check.kernel_bench import KernelBench
from gpu_check.sizes import Model, Sizes
from kvgate.costs.fit import CostFit
from kvgate.costs.step import StepWork
from kvgate.engine.calibration import GREEDY, TOP_P, DummySequence, StepTimer, time_steps
from kvgate.engine.execution.cuda_graphs import MIXED_BUCKETS
from kvgate.engine.execution.devices import choose_device
from kvgate.engine.kernels.reference import ReferenceKernels
from kvgate.engine.loading import load_runner
from kvgate.engine.model.config import ModelConfig, expert_parameters, matrix_shapes
from kvgate.engine.model.families import read_config
from kvgate.engine.options import EngineOptions
from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.scheduling.plan import Plan, Runner, blocks_for

SAMPLERS = {"greedy": GREEDY, "temperature": Sampling(temperature=1.0), "top-p": TOP_P}
_MOST_WRITTEN_TOKENS = 130_000  # for one context, since computing them is most of this stage's time
_DRAFT_TOKENS = 4
_KERNELS_SHOWN = 6


def run(sizes: Sizes, results: Results) -> None:
    device = choose_device(sizes.device)
    config = read_config(Path(sizes.dense.write(results.folder)))
    bench = KernelBench(config, ReferenceKernels(), device, torch.bfloat16)
    ceilings = bench.copy_bytes_per_s(sizes.copy_bytes), bench.product_flops_per_s(sizes.product_side)
    results.show("ceilings", f"{ceilings[0] / 1e9:,.0f} GB/s and {ceilings[1] / 1e12:,.0f} TFLOP/s")
    for model in (sizes.dense, sizes.mixture):
        _measure(sizes, results, model, ceilings)
        gc.collect()


def _measure(sizes: Sizes, results: Results, model: Model, ceilings: tuple[float, float]) -> None:
    folder, started_s = model.write(results.folder), time.monotonic()
    runner = load_runner(EngineOptions(folder, sizes.device, random_weights=True))
    config, loaded_s = read_config(Path(folder)), time.monotonic()
    samples = time_steps(runner, time.perf_counter)
    results.show(
        model.name, f"loaded in {loaded_s - started_s:.0f} s, calibrated in {time.monotonic() - loaded_s:.1f} s"
    )
    for work, seconds in samples:
        results.save("step", model=model.name, kind="calibration", **work._asdict(), measured_s=seconds)

    costs, timer = CostFit(samples).costs, StepTimer(runner, time.perf_counter)
    misses, shares = defaultdict(list), defaultdict(list)
    for kind, shape, plan in _plans(sizes, runner, timer):
        work, seconds = timer.time(plan)
        floor_s, forecast_s = _floor_s(config, runner, work, *ceilings), costs.of_step(work)
        times = {"measured_s": seconds, "forecast_s": forecast_s, "floor_s": floor_s}
        results.save("step", model=model.name, kind=kind, shape=shape, **work._asdict(), **times)
        misses[kind].append(abs(forecast_s / seconds - 1))
        shares[kind].append(floor_s / seconds)
    for kind, missed in misses.items():
        result = (
            f"{min(shares[kind]):.0%} to {max(shares[kind]):.0%} of the ceiling; forecast off by {mean(missed):.1%}"
        )
        results.show(f"  {len(missed)} steps of {kind}", result, "15%", mean(missed) < 0.15)

    rows, context = sizes.rows[len(sizes.rows) * 2 // 3], sizes.contexts[1]
    timer.write(dummies := timer.dummies(rows, context))
    _show_kernels(results, runner, "one decode", [dummies[0].chunk(context)])
    _show_kernels(results, runner, f"{rows} decodes, top-p", [each.chunk(context, 1, TOP_P) for each in dummies])
    [long] = timer.dummies(1, chunk := sizes.chunks[len(sizes.chunks) * 2 // 3])
    _show_kernels(results, runner, f"a prompt of {chunk:,}", [long.chunk(chunk, chunk)])


def _plans(sizes: Sizes, runner: Runner, timer: StepTimer) -> Iterator[tuple[str, str, Plan]]:
    """Each must be run before the next is asked for, since the next may need other sequences in the pool."""
    for context in sizes.contexts:
        room = min(runner.capacity.total_blocks // blocks_for(context), _MOST_WRITTEN_TOKENS // context)
        row_counts = [rows for rows in sizes.rows if rows < room]
        timer.write(dummies := timer.dummies(row_counts[-1] + 1, context))
        prompt: DummySequence = dummies.pop()
        for rows in row_counts:
            shape = f"{rows} x {context}"
            for name, sampling in SAMPLERS.items():
                yield f"decodes, {name}", shape, [each.chunk(context, 1, sampling) for each in dummies[:rows]]
            if rows * (1 + _DRAFT_TOKENS) <= runner.capacity.step_sequences:
                yield "guesses", shape, [each.chunk(context, drafts=_DRAFT_TOKENS) for each in dummies[:rows]]
        if context == sizes.contexts[-1]:  # just under each graph's size, so that a slow one shows
            for count in [count - 10 for count in MIXED_BUCKETS if count <= context]:
                yield "prompts", f"{count}", [prompt.chunk(count, count)]
        for count in [count for count in sizes.chunks if count <= context]:
            yield "chunks on a context", f"{count} ending at {context}", [prompt.chunk(context, count)]
            for rows in row_counts[1::3]:
                decodes = [each.chunk(context, 1, TOP_P) for each in dummies[:rows]]
                shape = f"{count} beside {rows} x {context}"
                yield "chunks beside decodes", shape, [*decodes, prompt.chunk(context, count)]


def _floor_s(config: ModelConfig, runner: Runner, work: StepWork, bytes_per_s: float, flops_per_s: float) -> float:
    """The time to read the weights and the KV once, or to do the products if longer. Experts are chosen evenly."""
    rows, head = work.rows, config.vocab_size * config.hidden_size
    read = used = sum(prod(shape) for name, shape in matrix_shapes(config).items() if name != "lm_head")
    if config.mixture:
        share = config.mixture.chosen / config.mixture.experts
        read += expert_parameters(config) * (1 - (1 - share) ** rows)
        used += expert_parameters(config) * share
    kv_bytes = runner.capacity.kv_bytes_per_token * (work.decode_context + work.chunk_context)
    pairs = work.prefill_pairs + work.decode_context + work.guess_pairs
    products = rows * used + work.decodes * head
    flops = 2 * products + 4 * pairs * config.layers * config.heads * config.head_dim
    return max((2 * (read + head) + kv_bytes) / bytes_per_s, flops / flops_per_s)


def _show_kernels(results: Results, runner: Runner, shape: str, plan: Plan) -> None:
    is_cpu = runner.capacity.device == "cpu"
    runner.run(plan)
    with profile(activities=[ProfilerActivity.CPU if is_cpu else ProfilerActivity.CUDA], acc_events=True) as profiler:
        runner.run(plan)
    spent = [
        (each.self_cpu_time_total if is_cpu else each.self_device_time_total, each.count, each.key)
        for each in profiler.key_averages()
    ]
    spent = sorted((each for each in spent if each[0]), reverse=True)
    total_us, launches = sum(each[0] for each in spent), sum(each[1] for each in spent)
    results.show(f"  kernels of {shape}", f"{launches:,} launches, {total_us / 1000:.1f} ms", kernels=spent)
    for microseconds, count, name in spent[:_KERNELS_SHOWN]:
        print(f"    {microseconds / total_us:4.0%} {count:5} x {name[:90]}")
