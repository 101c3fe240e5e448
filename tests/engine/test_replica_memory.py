"""The KV pools of replicas that share a host's memory."""

import psutil
import pytest

from kvgate.engine import loading
from kvgate.engine.options import EngineOptions
from support.checkpoints import write_checkpoint

SPARE_BYTES = 2**26


@pytest.fixture
def load(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path)
    monkeypatch.setattr(loading, "take_share", lambda index, count: None)  # it would pin the tests' process
    monkeypatch.setattr(loading, "step_bytes", lambda *_: 0)
    monkeypatch.setattr(loading, "free_bytes", lambda _: SPARE_BYTES)
    return lambda tokens, replicas: loading.load_runner(EngineOptions(str(folder), "cpu", tokens, replicas=replicas))


def test_pools_of_no_stated_size_share_what_is_free(load):
    assert load(None, replicas=2).capacity.total_blocks == load(None, replicas=1).capacity.total_blocks // 2


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_stated_pool_takes_its_memory_at_once_and_may_take_all_that_the_others_left(load, replicas):
    tokens = SPARE_BYTES // load(16, replicas=1).capacity.kv_bytes_per_token
    before = psutil.Process().memory_info().rss
    runner = load(tokens, replicas)
    assert psutil.Process().memory_info().rss - before > 0.75 * SPARE_BYTES
    assert runner.capacity.total_blocks == tokens // 16
