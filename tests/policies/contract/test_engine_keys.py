"""Parallelism, replicas and KV tiers, from the contract's text to the engine's options."""

import pickle

import pytest

from kvgate.gateway.backends.fleet import model_loader
from kvgate.gateway.errors import StartError
from kvgate.lab.diff.meaning import changes_between
from kvgate.policies.contract.load import check_text, parse_contract

TIERS = "kv_cache: {host_tokens: 4096, shared: {url: {env: KV_URL}, lifetime_minutes: 5}}"
URL = "redis://:hunter2hunter2@127.0.0.1:1/0"


def text_with(engine):
    return f"""
service: s
backends:
  main:
    engine: {{{engine}}}
traffic_classes:
  chat: {{max_prompt_tokens: 100, max_output_tokens: 50}}
"""


def loader_of(engine, replica=0):
    return model_loader(parse_contract(text_with(engine)).backends["main"], replica)


def test_each_replica_is_told_its_place_and_its_sizes():
    options = loader_of("replicas: 3, tensor_parallel: 2, pipeline_parallel: 4, expert_parallel: 1", 2).options
    assert (options.replica, options.replicas, options.tensor_parallel, options.pipeline_parallel) == (2, 3, 2, 4)


def test_the_shared_tiers_url_is_read_only_to_serve_and_is_never_shown(monkeypatch):
    monkeypatch.delenv("KV_URL", raising=False)
    assert check_text(text_with(TIERS)).diagnostics == ()
    with pytest.raises(StartError, match=r"backends\.main\.engine\.kv_cache\.shared\.url: .* KV_URL is not set"):
        loader_of(TIERS)
    monkeypatch.setenv("KV_URL", URL)
    loader = pickle.loads(pickle.dumps(loader_of(TIERS)))
    tiers = loader.options.tiers
    assert (tiers.host_tokens, tiers.shared_url, tiers.shared_lifetime_s) == (4096, URL, 300)
    assert "hunter2" not in repr(loader)


@pytest.mark.parametrize(
    ("engine", "code", "words"),
    [
        ("replicas: 0", "out-of-range", "at least 1"),
        ("tensor_parallel: 65", "out-of-range", "at most 64"),
        ("replicas: 9, tensor_parallel: 8", "out-of-range", "`tensor_parallel: 8` times `replicas: 9` is 72 processes"),
        ("device: cpu, dtype: bfloat16, tensor_parallel: 2", "invalid-value", "`tensor_parallel`, a CPU computes in"),
        ("device: cpu, dtype: bfloat16, expert_parallel: 2", "invalid-value", "`expert_parallel`, a CPU computes in"),
        ("expert_parallel: two", "wrong-type", "expert_parallel"),
        ("kv_cache: {shared: {url: {env: U}}}", "missing-key", "`shared` needs `host_tokens`"),
        ("kv_cache: {host_tokens: 16, shared: {}}", "missing-key", "needs `url`"),
        ("kv_cache: {host_tokens: 16, prefix_sharing: none, shared: {url: {env: U}}}", "contradiction", "reuses none"),
        (f"kv_cache: {{host_tokens: 16, shared: {{url: '{URL}'}}}}", "invalid-value", "cannot be this value"),
        ("kv_cache: {host_tokens: 16, shared: {url: {hunter2hunter2: U}}}", "unknown-key", "exactly one of"),
    ],
)
def test_a_mistake_gets_one_diagnostic_that_shows_no_password(engine, code, words):
    [found] = check_text(text_with(engine)).diagnostics
    assert found.code == code
    assert words in found.message
    assert "hunter2" not in str(found)


@pytest.mark.parametrize(
    "keys", ["tensor_parallel: 2", "device: cuda, expert_parallel: 2", "device: cpu, pipeline_parallel: 2, replicas: 2"]
)
def test_bfloat16_passes_where_the_engine_may_take_it(keys):
    assert check_text(text_with(f"dtype: bfloat16, {keys}")).diagnostics == ()


@pytest.mark.parametrize(
    ("host_tokens", "long_class", "needed"),
    [
        (199, "backend: other", 200),
        (200, "backend: other", None),
        (200, "backend: main", 2000),
        (200, "backend: other, queue_policy: route, route_to: [main]", 2000),
        (200, "priority: low", 2000),
    ],
)
def test_a_shared_tier_wants_a_host_tier_of_twice_the_longest_prompt_it_can_get(host_tokens, long_class, needed):
    text = text_with(TIERS.replace("4096", str(host_tokens))).replace("traffic_", "  other: {engine: {}}\ntraffic_")
    found = check_text(f"{text}  long: {{max_prompt_tokens: 1000, max_output_tokens: 9, {long_class}}}").diagnostics
    expected = [("host-tier-too-small", "warning", True)] if needed else []
    assert [(each.code, each.severity, f"raise it to {needed}" in str(each)) for each in found] == expected


def test_a_diff_names_each_key_and_says_that_it_needs_a_restart():
    old, new = (parse_contract(text_with(engine)) for engine in ("", f"tensor_parallel: 2, replicas: 2, {TIERS}"))
    changes = changes_between(old, new)
    assert [(change.path.removeprefix("backends.main.engine."), change.new) for change in changes] == [
        ("tensor_parallel", "2"),
        ("replicas", "2"),
        ("kv_cache.host_tokens", "4096"),
        ("kv_cache.shared.url", "{env: KV_URL}"),
        ("kv_cache.shared.lifetime_minutes", "5"),
    ]
    assert {change.remarks for change in changes} == {("needs a restart",)}
