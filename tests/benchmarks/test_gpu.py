"""The GPU check at a tiny size on the CPU, so that it still runs when a GPU is at hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.py"
TARGETS = {
    "kernels": {"80%"},
    "steps": {"15%"},
    "offline": {"over 8,000", "80%", "under 100", "10 times"},
    "overload": {"95%", "15%"},
    "flood": {"under 300", "90%", "15%"},
}


def check(*arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True, env=environment)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("stage", TARGETS)
def test_a_stage_saves_a_result_beside_every_target(stage, tmp_path):
    done = check(stage, "--tiny", "--output", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results = lines_of(tmp_path / f"{stage}.jsonl")
    assert {result["target"] for result in results if "target" in result} == TARGETS[stage]
    assert all(result["result"] in done.stdout for result in results if "result" in result)
    if stage in ("overload", "flood"):
        assert any(step["top_p_rows"] for step in lines_of(tmp_path / f"{stage}-steps.jsonl"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would use the GPU")
def test_the_stage_of_tests_finds_them_on_a_host_without_the_other_tests_clients(tmp_path, monkeypatch):
    for module in ("openai", "selenium", "gguf"):
        (tmp_path / f"{module}.py").write_text("raise ModuleNotFoundError(__name__)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert check("tests", "--tiny", "--output", tmp_path).returncode == 0
    assert (tmp_path / "tests.xml").read_text().count("<skipped") > 100


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_a_gpu_it_says_so(tmp_path):
    done = check("--output", tmp_path)
    assert done.returncode == 2
    assert "needs a GPU. There is no device cuda" in done.stderr
