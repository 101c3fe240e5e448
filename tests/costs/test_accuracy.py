"""Forecasts of steps that the costs were not fitted to: on a model of a GPU, and on the recorded steps of real ones."""

import csv
from collections import defaultdict
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from random import Random
from statistics import mean, median

import pytest

from kvgate.costs.fit import CostFit
from kvgate.costs.regression import fit_curve, fit_line
from kvgate.costs.step import StepCosts, StepWork
from kvgate.engine.calibration import GREEDY, TOP_P, time_steps
from kvgate.engine.scheduling.plan import Capacity, Chunk, work_of

# From `benchmarks/gpu.py steps overload`. Those of kind `served` are another run's, consecutive, at twice capacity.
H100_STEPS = Path(__file__).with_name("h100-steps.csv")
SPLITWISE = Path(__file__).parents[3] / "shared/traces/splitwise_step_times.csv"


@dataclass
class Roofline:
    """An H100 on paper. Only its decode steps are graphs, so a step with a chunk waits for its launches."""

    shared_weights: float
    expert_weights: float
    chosen_share: float
    kv_bytes: int
    layers: int
    launches_s: float
    now_s: float = 0.0
    noise: Random = field(default_factory=lambda: Random(0))
    capacity = Capacity(16_384, 32_768, 128_256, 8192, 256, 1, "paper", "paper")

    def run(self, plan):
        self.now_s += self.seconds(plan) * self.noise.lognormvariate(0, 0.02)

    def seconds(self, plan):
        bytes_per_s, flops = 2.6e12, 6.5e14
        chunks = [chunk for chunk in plan if len(chunk.tokens) > 1]
        rows = sum(len(chunk.tokens) + len(chunk.draft_tokens) for chunk in plan)
        rows = rows if chunks or rows <= 8 else 16 * ceil(rows / 16)
        read = self.shared_weights + self.expert_weights * (1 - (1 - self.chosen_share) ** rows)
        used = self.shared_weights + self.expert_weights * self.chosen_share
        products_s = max(2 * read / bytes_per_s, 2 * rows * used / flops)
        context = sum(chunk.start * (1 + len(chunk.draft_tokens)) for chunk in plan if len(chunk.tokens) == 1)
        # A program takes 32 tokens of one of 8 KV heads through their whole context, and 132 run at a time.
        programs = [(8 * ceil(len(c.tokens) / 32), c.start + len(c.tokens) / 2) for c in chunks]
        keys = max([sum(count * keys for count, keys in programs) / 132, *(keys for _, keys in programs)])
        sorts = sum(1 + len(chunk.draft_tokens) for chunk in plan if chunk.sampling is TOP_P)
        attention_s = context * self.kv_bytes / bytes_per_s + keys * self.layers * 1.4e-8
        device_s = products_s + attention_s + sorts * 2e-5 + self.layers * 2e-5
        return max(device_s, self.launches_s) if chunks else device_s


ON_PAPER = {
    "dense": (7.5e9, 0, 0, 2**17, 32, 0.005),
    "dense, on a slow host": (7.5e9, 0, 0, 2**17, 32, 0.016),
    "experts": (1.2e9, 29e9, 1 / 16, 98_304, 48, 0.012),
    "experts, on a slow host": (1.2e9, 29e9, 1 / 16, 98_304, 48, 0.055),
}


def decodes(rows, context, sampling=GREEDY, drafts=0):
    return [Chunk(row, [0], context, (), sampling, [0] * drafts) for row in range(rows)]


def chunk(start, count):
    return [Chunk(0, [0] * count, start, (), GREEDY)]


KINDS = {
    "few decodes": [decodes(rows, context) for rows in (1, 3, 6, 11) for context in (300, 9000)],
    "many decodes": [decodes(rows, context) for rows in (24, 50, 100, 230) for context in (300, 1500)],
    "top-p": [decodes(rows, 800, TOP_P) for rows in (3, 40, 200)],
    "guesses": [decodes(rows, context, drafts=3) for rows in (1, 5) for context in (500, 12_000)],
    "short prompts": [chunk(0, count) for count in (20, 50, 100, 200)],
    "long prompts": [chunk(0, count) for count in (700, 1500, 3000, 7000)],
    "short chunks on long contexts": [chunk(start, count) for start in (9000, 30_000) for count in (24, 100, 300)],
    "long chunks on long contexts": [chunk(start, count) for start in (9000, 24_000) for count in (1500, 5000)],
    "mixed": [decodes(rows, 900, TOP_P) + chunk(500, count) for rows in (5, 60, 200) for count in (50, 400, 3000)],
}


def mean_miss(costs, samples):
    return mean(abs(costs.of_step(work) / seconds - 1) for work, seconds in samples)


def misses_on_paper(gpu, first_fit=fit_curve):
    costs = CostFit(time_steps(gpu, lambda: gpu.now_s), first_fit).costs
    return {kind: mean_miss(costs, [(work_of(p), gpu.seconds(p)) for p in plans]) for kind, plans in KINDS.items()}


@pytest.mark.parametrize("model", ON_PAPER)
def test_calibration_forecasts_every_kind_of_step_on_a_roofline_where_a_line_does_not(model):
    assert {kind: miss for kind, miss in misses_on_paper(Roofline(*ON_PAPER[model])).items() if miss >= 0.15} == {}
    assert max(misses_on_paper(Roofline(*ON_PAPER[model]), fit_line).values()) > 0.25


def test_a_stall_at_the_first_run_of_each_size_teaches_nothing():
    gpu, seen = Roofline(*ON_PAPER["dense"]), set()
    run = gpu.run

    def compiling(plan):
        size = work_of(plan).rows
        gpu.now_s += 0 if size in seen else 2
        seen.add(size)
        run(plan)

    gpu.run = compiling
    assert max(misses_on_paper(gpu).values()) < 0.15


def test_noise_on_a_linear_machine_seldom_passes_for_a_bend():
    truth = StepCosts(0.012, 1.6e-3, 6e-7, 2e-3, 3e-6)

    def is_bent(seed):
        gpu = Roofline(*ON_PAPER["dense"], noise=Random(seed))
        gpu.seconds = lambda plan: truth.of_step(work_of(plan)) * gpu.noise.lognormvariate(0, 0.08)
        costs = CostFit(time_steps(gpu, lambda: gpu.now_s)).costs
        return bool(costs.bends or costs.prefill_floor_s or costs.chunk_context_s)

    assert sum(map(is_bent, range(30))) <= 4


def test_the_report_names_a_rare_shape_that_is_far_off_although_the_mean_error_is_small():
    truth = StepCosts(0.006, 2e-5, 1e-9, 3e-5, 4e-8)
    usual = [work_of(plan) for plan in (*KINDS["many decodes"], *KINDS["long prompts"])]
    fit, rare = CostFit([(work, truth.of_step(work)) for work in usual]), work_of(chunk(24_000, 32))
    for _ in range(5):
        for work in usual * 10:
            fit.observe(work, truth.of_step(work))
        fit.observe(rare, 2.5 * truth.of_step(rare))
    for work in usual * 10:
        fit.observe(work, truth.of_step(work))
    assert fit.costs.error < 0.03
    assert fit.costs.worst_shape == "a chunk on a long context, 16 to 63 rows"
    assert fit.costs.worst_error > 1


def recorded(model):
    by_kind = defaultdict(list)
    with H100_STEPS.open() as file:
        for row in csv.DictReader(file):
            if row["model"] == model:
                work = StepWork(1, *(int(row[name]) for name in StepWork._fields[1:]))
                by_kind[row["kind"]].append((work, int(row["microseconds"]) / 1e6))
    return by_kind


def misses_by_kind(steps, calibration, first_fit=fit_curve):
    costs = CostFit(calibration, first_fit).costs
    return {kind: mean_miss(costs, samples) for kind, samples in steps.items() if kind != "calibration"}


@pytest.mark.parametrize("model", ["llama-3-8b", "qwen3-30b-a3b"])
def test_calibration_forecasts_every_kind_of_step_on_an_h100_and_the_worst_better_than_a_line(model):
    steps = recorded(model)
    curve, line = (misses_by_kind(steps, steps["calibration"], fit) for fit in (fit_curve, fit_line))
    assert len(curve) >= 7
    assert max(curve.values()) < min(0.15, max(line.values()))


def test_the_fit_follows_an_h100_as_it_serves():
    steps = recorded("llama-3-8b")
    fit, misses = CostFit(steps["calibration"]), []
    for work, seconds in steps["served"]:
        misses.append(abs(fit.costs.of_step(work) / seconds - 1))
        fit.observe(work, seconds)
    assert mean(misses) < 0.06
    assert fit.costs.error == pytest.approx(mean(misses), rel=0.5)
    assert fit.costs.top_p_share > 0.95


@pytest.mark.skipif(not SPLITWISE.exists(), reason="needs Splitwise's step times beside the repository")
def test_each_shape_in_splitwises_table_is_forecast_from_the_others():
    systems = defaultdict(lambda: defaultdict(list))
    with SPLITWISE.open() as file:
        for row in csv.DictReader(file):
            prompt, batch, reply = (int(row[name]) for name in ("prompt_size", "batch_size", "token_size"))
            if "pcap" not in row["hardware"] and (row["tensor_parallel"], batch) != ("2", 64):  # those are out of line
                times = systems[row["model"], row["hardware"], row["tensor_parallel"]]
                times[StepWork.of([(0, prompt)] * batch)].append(float(row["prompt_time"]) / 1000)
                times[StepWork.of([(prompt + reply // 2, 1)] * batch)].append(float(row["token_time"]) / 1000)
    misses = []
    for times in systems.values():
        shapes = [(work, median(seconds)) for work, seconds in times.items()]
        misses += [mean_miss(fit_curve([other for other in shapes if other != each]), [each]) for each in shapes]
    assert mean(misses) < 0.05
