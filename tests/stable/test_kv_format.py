"""Blocks that an earlier engine left in the shared tier. If this fails, the layout needs a new FORMAT_VERSION."""

from pathlib import Path
from pkgutil import resolve_name

import pytest

from kvgate.costs.step import StepCosts
from kvgate.engine.core import EngineCore
from kvgate.engine.kernels.cpu.target import TILE_COLUMNS
from kvgate.engine.loading import load_runner
from kvgate.engine.options import EngineOptions, TierOptions
from kvgate.engine.scheduling.job import Job, Sampling
from support.programs import redis_server

MODEL = Path(__file__).parents[1] / "engine" / "model" / "weights" / "quantized_checkpoints" / "w8a16"
BLOCKS = Path(__file__).with_name("samples") / "kv"  # a folder for each width of tile, and a file for each key
PROMPT = [7 * index % 13 for index in range(35)]


def answer(runner, scope):
    """The cached tokens, and the scores of the next token."""
    core = EngineCore(runner)
    core.costs = StepCosts(0.0, 1.0, 0.0, 0.0, 0.0)  # a prefill so slow that it waits for any fetch
    core.submit(Job(0, PROMPT, 1, Sampling(logprobs=5), cache_scope=scope))
    news = []
    while core.busy:
        news += core.step().progress
    return news[-1].cached_tokens, news[-1].logprobs[0]


def runner_on(url):
    return load_runner(EngineOptions(str(MODEL), "cpu", 256, tiers=TierOptions(256, shared_url=url), dtype="float32"))


@pytest.mark.skipif(not (BLOCKS / str(TILE_COLUMNS)).is_dir(), reason="there is no sample for this processor")
def test_stored_blocks_are_found_and_give_the_scores_of_a_fresh_prefill(tmp_path):
    with redis_server(tmp_path) as redis:
        for block in (BLOCKS / str(TILE_COLUMNS)).iterdir():
            redis.client.set(f"kvgate:kv:v1:{block.name}", block.read_bytes())
        runner = runner_on(redis.url)
        try:
            (cached, fetched), (_, computed) = answer(runner, b"acme"), answer(runner, None)
        finally:
            runner.tiers.store.close()
    assert cached == 32
    assert dict(fetched.top) == pytest.approx(dict(computed.top), abs=1e-4)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("kernels.cpu.decoder", "CpuDecoder"),
        ("execution.cuda_graphs", "GraphDecoder"),
        ("parallel.group", "GroupDecoder"),
        ("transformers.decoder", "TransformersDecoder"),
    ],
)
def test_each_decoder_keeps_the_class_name_that_its_stored_blocks_are_named_by(module, name):
    assert resolve_name(f"kvgate.engine.{module}:{name}").__name__ == name
