"""The GPU benchmark at a tiny size on the CPU, so that it still runs when a GPU is at hand."""

import importlib
import re
from pathlib import Path

import pytest
import torch

from kvgate.engine.kernels.reference import ReferenceKernels
from kvgate.engine.model.config import ModelConfig


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module("gpu")


def test_it_prints_a_result_beside_every_target(gpu, capsys):
    sizes = gpu.Sizes(
        config=ModelConfig(96, 32, 64, 1, 2, 1, 16, 64, 1e-5, (0.5,) * 8),
        copy_bytes=4096,
        decodes=((2, 32),),
        prefills=((2, 20),),
        product_rows=(1, 3),
        requests=3,
        even_tokens=4,
        ttft_tokens=20,
        mixed_prompt_tokens=(2, 20),
        mixed_output_tokens=(2, 6),
        transformers_batch=2,
    )
    parts = ReferenceKernels(), torch.device("cpu"), torch.float32
    gpu.measure_kernels(sizes, gpu.KernelBench(sizes.config, *parts), ["int8", "int4", "fp8"])
    gpu.measure_engines(sizes, *parts)
    targets = re.findall(r"  \d.* target (.*): (?:met|MISSED)$", capsys.readouterr().out, re.MULTILINE)
    assert targets == ["80%", "80%", "over 8,000", "80%", "under 100", "10 times"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_a_gpu_it_says_so(gpu, capsys):
    assert gpu.main() == 2
    assert "needs a GPU. There is no device cuda" in capsys.readouterr().err
