"""Engines with real decoders that share a real Redis."""

import os
import shutil
import signal
import time
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from kvgate.costs.step import StepCosts
from kvgate.engine import loading
from kvgate.engine.checkpoint import ModelError
from kvgate.engine.core import EngineCore
from kvgate.engine.kernels.cpu import target
from kvgate.engine.loading import load_runner
from kvgate.engine.options import EngineOptions, TierOptions
from kvgate.engine.scheduling.job import Job, Sampling
from kvgate.engine.tiers import store
from support.checkpoints import edit_config, write_checkpoint
from support.gate import PATIENCE_S, until
from support.programs import redis_server
from support.scheduling import prompt

PROMPT = prompt(100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("shared"))


@pytest.fixture
def redis(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RETRY_S", 0.02)
    monkeypatch.setattr(store, "TIMEOUT_S", PATIENCE_S)
    monkeypatch.setattr(store, "_BATCH_BYTES", 2**15)  # two blocks
    with redis_server(tmp_path) as server:
        yield server


@pytest.fixture
def start(folder, redis):
    started = []

    def start(model=folder, url=redis.url, **choices):
        tiers = TierOptions(1024, shared_url=url, shared_lifetime_s=600)
        started.append(Instance(EngineOptions(str(model), "cpu", 512, tiers=tiers, **choices)))
        return started[-1]

    yield start
    for instance in started:
        instance.store.close()


class Instance:
    """By its costs a prefill takes minutes, so a job waits for any answer."""

    def __init__(self, options):
        self._runner = load_runner(options)
        self.store = self._runner.tiers.store
        self.forget()

    def forget(self):
        """Empty the pool and the host tier."""
        self.now_s = 0.0  # added to the clock
        self.core = EngineCore(self._runner, clock=lambda: time.monotonic() + self.now_s)
        self.core.costs = StepCosts(0.0, 1.0, 0.0, 0.0, 0.0)
        self.events = Counter()
        self._ids = count()

    def answer(self, tokens=PROMPT, scope=b"a", **fields):
        """The cached tokens, and the reply with its logprobs."""
        self.core.submit(Job(next(self._ids), tokens, 6, Sampling(logprobs=0), cache_scope=scope, **fields))
        reply = []
        while self.core.busy:
            report = self.core.step()
            self.core.audit()
            self.events.update(report.tier_events)
            for news in report.progress:
                cached_tokens = news.cached_tokens
                reply += [*news.prompt_logprobs, *zip(news.tokens, news.logprobs, strict=True)]
        assert report.load.held_blocks == report.load.host_held_blocks == 0
        return cached_tokens, reply


def test_a_copy_of_the_weights_elsewhere_hits_and_gives_the_same_logprobs(start, redis, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    os.utime(copy / "model.safetensors", (0, 0))
    first, second = start(), start(copy)
    assert first.core.capacity.weights_id == second.core.capacity.weights_id
    cached, reply = first.answer()
    assert (cached, redis.client.dbsize()) == (0, 6)
    for name in redis.client.scan_iter():
        assert redis.client.ttl(name) > 500
        redis.client.expire(name, 100)
    assert second.answer() == (96, reply)
    assert min(map(redis.client.ttl, redis.client.keys())) > 500


@pytest.mark.parametrize("tier", ["pool", "host"])
def test_a_local_hit_renews_its_blocks_and_sends_only_those_that_redis_lost(start, redis, tier):
    first = start()
    first.answer(PROMPT[:17])
    [head] = redis.client.keys()
    reply = first.answer()[1]
    names = redis.client.keys()
    if tier == "host":
        first.answer(prompt(500, salt=1), scope=None)
    for name in names:
        redis.client.expire(name, 100)
    redis.client.delete(head)
    first.now_s += 10
    first.events.clear()
    assert first.answer() == (96, reply)
    assert (first.events["sent"], first.events["fetched"], bool(first.events["restored"])) == (1, 0, tier == "host")
    assert min(map(redis.client.ttl, names)) > 500
    assert start().answer() == (96, reply)


def test_a_hot_prefix_returns_as_soon_as_an_empty_redis_does(start, redis):
    first = start()
    for _ in range(2):
        first.answer(PROMPT[:17])
    redis.kill()
    first.answer(prompt(100, salt=1))
    redis.start()
    until(lambda: first.store.takes_blocks, "the breaker to close")
    cached, reply = first.answer()
    assert (cached, start().answer()) == (16, (96, reply))


def test_nothing_hits_across_scopes_weights_or_layouts(start, tmp_path, monkeypatch):
    first = start(kv_dtype="float16")
    first.answer()
    assert start(kv_dtype="float16").answer(scope=b"b")[0] == 0
    retrained = write_checkpoint(tmp_path / "retrained", seed=1)
    others = [start(kv_dtype="bfloat16"), start(kv_dtype="float16", quantization="int8")]
    for other in (*others, start(retrained, kv_dtype="float16")):
        assert other.core.capacity.weights_id != first.core.capacity.weights_id
        assert other.answer()[0] == 0
    assert start(kv_dtype="float16").answer()[0] == 96
    monkeypatch.setattr(target, "TILE_COLUMNS", 2 * target.TILE_COLUMNS)
    assert start(kv_dtype="float16").answer()[0] == 0


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mistral", {"sliding_window": 20}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_nothing_hits_across_configs_of_the_same_weight_files(start, tmp_path, family, change):
    folder = write_checkpoint(tmp_path / "model", family)
    _, reply = start(folder).answer()
    assert start(folder).answer() == (96, reply)
    edit_config(folder, **change)
    cached, changed = start(folder).answer()
    assert (cached, changed != reply) == (0, True)


def test_nothing_hits_across_versions_of_transformers(start, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "model", "gpt2")
    start(folder).answer()
    monkeypatch.setattr("kvgate.engine.transformers.loading.VERSION", "99.0.0")
    assert start(folder).answer()[0] == 0


def test_weights_that_are_replaced_as_they_load_are_not_shared_under_the_new_ones_name(start, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "model")
    monkeypatch.setattr(loading, "return_freed_memory", lambda: write_checkpoint(folder, seed=1))  # once they are read
    with pytest.raises(ModelError, match="changed while the model was loading"):
        start(folder)


def test_a_job_that_wants_prompt_logprobs_computes_all_of_it(start):
    expected = start().answer(wants_prompt_logprobs=True)
    assert start().answer(wants_prompt_logprobs=True) == expected
    assert start().answer()[0] == 96


DAMAGE = {
    "overwritten": lambda client, name, other: client.setrange(name, 5000, "damage"),
    "truncated": lambda client, name, other: client.eval(
        "redis.call('set', KEYS[1], redis.call('getrange', KEYS[1], 0, -2))", 1, name
    ),
    "lengthened": lambda client, name, other: client.append(name, "x"),
    "another block's": lambda client, name, other: client.copy(other, name, replace=True),
    "not a string": lambda client, name, other: (client.delete(name), client.rpush(name, "x")),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_block_is_computed_and_replaced(start, redis, caplog, damage):
    first = start()
    first.answer(PROMPT[:33])
    before = set(redis.client.keys())
    first.answer(PROMPT[:49])
    [third] = set(redis.client.keys()) - before
    reply = first.answer()[1]
    damage(redis.client, third, before.pop())
    second = start()
    assert second.answer() == (32, reply)
    assert (second.events["corrupt"], caplog.text.count("damaged block")) == (1, 1)
    assert start().answer() == (96, reply)


@pytest.mark.parametrize("outage", ["stopped", "killed"])
def test_an_outage_costs_a_recompute_and_one_log_line_and_ends_by_itself(start, redis, caplog, monkeypatch, outage):
    first = start()
    reply = first.answer()[1]
    if outage == "stopped":
        monkeypatch.setattr(store, "TIMEOUT_S", 0.5)
    second = start()
    redis.process.send_signal(signal.SIGSTOP) if outage == "stopped" else redis.kill()
    assert second.answer() == (0, reply)
    second.answer(prompt(100, salt=1))
    assert second.events["unreachable"] <= 1
    assert (second.events["dropped"], caplog.text.count("cannot be used")) == (12, 1)

    pool = second.store._redis.connection_pool  # patient again, or a stall of this machine would be a second outage
    pool.connection_kwargs.update(socket_timeout=PATIENCE_S, socket_connect_timeout=PATIENCE_S)
    pool.reset()
    redis.process.send_signal(signal.SIGCONT) if outage == "stopped" else redis.start()
    until(lambda: second.store.takes_blocks, "the breaker to close")
    reply = second.answer(prompt(100, salt=2))[1]
    assert first.answer(prompt(100, salt=2)) == (96, reply)
    assert caplog.text.count("is back") == 1


def test_a_slow_redis_is_left_behind_and_then_passed_over_until_its_record_fades(start, redis):
    reply = start().answer()[1]
    second = start()
    second.core.costs = StepCosts(0.0, 0.002, 0.0, 0.0, 0.0)
    redis.process.send_signal(signal.SIGSTOP)
    second.core.submit(Job(-1, PROMPT, 1, cache_scope=b"a"))
    [news] = until(lambda: second.core.step().progress)
    assert (news.cached_tokens, list(news.tokens)) == (0, [reply[0][0]])
    redis.process.send_signal(signal.SIGCONT)
    second.answer(prompt(5))
    assert second.events["fetched"] == 6
    assert not second.store.may_deliver(6, within_s=0.01)
    assert any(second.store.may_deliver(6, within_s=0.01) for _ in range(100))


def test_the_time_of_a_fetch_is_forecast_from_writes_before_any_block_has_been_read(start):
    first = start()
    assert first.store.fetch_costs.block_s == 0
    first.answer()
    assert first.events["fetched"] == 0 < first.store.fetch_costs.block_s


def test_parallel_ranks_share_only_with_their_like(start):
    start().answer()
    group = start(tensor_parallel=2)
    cached, reply = group.answer()
    group.forget()
    assert (cached, group.answer(), group.events["fetched"]) == (0, (96, reply), 6)


@pytest.mark.parametrize("stale", [False, True])
def test_writes_follow_a_failover_that_leaves_the_connection_open(start, redis, stale):
    first, salts = start(), count(1)
    first.answer()
    with redis.failed_over(stale=stale):
        until(lambda: first.answer(prompt(17, salt=next(salts))) and redis.client.dbsize(), "a write to the new one")
    assert first.events["unreachable" if stale else "refused"]


def test_a_full_redis_is_still_read(start, redis, caplog):
    reply = start().answer()[1]
    redis.client.config_set("maxmemory", 1)
    second = start()
    second.answer(prompt(100, salt=1))
    assert second.answer() == (96, reply)
    assert second.events["refused"]  # once for each piece of the prompt that was on its way
    assert (second.events["dropped"], caplog.text.count("refuses new blocks")) == (6, 1)


def test_the_url_shows_nowhere(start, redis, caplog):
    url = redis.url.replace("//", "//marker:marker@")
    instance = start(url=url)
    assert instance.answer()[0] == 0
    assert "AuthenticationError" in caplog.text
    with pytest.raises(ModelError, match="not a redis://") as refusal:
        start(url=url.replace("redis:", "marker:"))
    shown = caplog.text + str(refusal.value) + repr(replace(TierOptions(16), shared_url=url))
    assert "marker" not in shown
    assert "127.0.0.1" not in shown
