"""The Triton kernels against the reference: in the interpreter, and with `-m gpu` on a device."""

from dataclasses import replace
from itertools import accumulate, takewhile
from types import SimpleNamespace

import pytest
import torch

from kvgate.engine.core import EngineCore
from kvgate.engine.execution.devices import StepLimits
from kvgate.engine.execution.eager import EagerDecoder
from kvgate.engine.kernels.interface import AttentionMetadata, KvCache
from kvgate.engine.model.config import ModelConfig
from kvgate.engine.model.weights.random import RandomWeights
from kvgate.engine.runner import OverlappingRunner
from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, blocks_for
from support.kernel_targets import EVERY_TARGET, GPU_BFLOAT16, REFERENCE, TOLERANCE, on, targets

pytest.importorskip("triton")


def poisoned_cache(target, blocks, kv_heads, head_dim, dtype=None):
    shape = (2, blocks, kv_heads, BLOCK_TOKENS, head_dim)
    if dtype == torch.int8:
        return KvCache(*torch.full(shape, -128, dtype=dtype, device=target.device), *target.nans(*shape[:-1]).float())
    return KvCache(*target.nans(*shape).to(dtype or target.dtype))


def paged_step(target, chunks, heads, kv_heads, head_dim, cache_dtype=None):
    """Attention's arguments for (rows, context) chunks. Pages are scattered, and every unwritten slot is NaN."""
    rows, contexts = zip(*chunks, strict=True)
    total_blocks = 1 + sum(map(blocks_for, contexts))
    free = (1 + torch.randperm(total_blocks - 1)).tolist()  # block 0 pads the tables, and stays NaN
    tables = [[free.pop() for _ in range(blocks_for(context))] for context in contexts]
    slots = [
        table[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS
        for table, context in zip(tables, contexts, strict=True)
        for position in range(context)
    ]
    cache = poisoned_cache(target, total_blocks, kv_heads, head_dim, cache_dtype)
    REFERENCE.write_kv(*target.normal(2, len(slots), kv_heads, head_dim), cache, target.indices(slots))
    pages = AttentionMetadata(
        starts=target.indices([0, *accumulate(rows)]),
        context_lengths=target.indices(contexts),
        block_tables=target.indices([table + [0] * (blocks_for(max(contexts)) - len(table)) for table in tables]),
        decodes=len(list(takewhile(lambda count: count == 1, rows))),
        longest_context=max(contexts),
    )
    return target.normal(sum(rows), heads + 2 * kv_heads, head_dim)[:, :heads], cache, pages


@on(EVERY_TARGET)
@pytest.mark.parametrize("shape", [(0, 64), (5, 100), (3, 4096), (7, 3, 80)], ids=str)
def test_rms_norm_matches_the_reference(target, shape):
    x = target.normal(*shape[:-1], shape[-1] + 8)[..., 8:]
    weight = target.normal(shape[-1])
    target.assert_close(target.kernels.rms_norm(x, weight, 0.01), REFERENCE.rms_norm(x, weight, 0.01))


@on(EVERY_TARGET)
def test_rms_norm_takes_values_whose_squares_overflow_float16(target):
    x, weight = 1000 * target.normal(2, 64), target.normal(64)
    target.assert_close(target.kernels.rms_norm(x, weight, 1e-5), REFERENCE.rms_norm(x, weight, 1e-5))


@on(EVERY_TARGET)
@pytest.mark.parametrize("width", [24, 1536])
def test_swiglu_matches_the_reference(target, width):
    gate_up = 4 * target.normal(3, 2 * width + 8)
    target.assert_close(target.kernels.swiglu(gate_up[:, 8:]), REFERENCE.swiglu(gate_up[:, 8:]))


@on(EVERY_TARGET)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 8), (7, 1, 80), (20, 10, 256)])
def test_rope_rotates_query_and_key_and_leaves_value_alone(target, heads, kv_heads, head_dim):
    actual = target.normal(4, heads + 2 * kv_heads, head_dim)
    expected = actual.clone()
    angles = 6 * torch.rand(50, head_dim // 2, device=target.device)
    for kernels, fused in [(target.kernels, actual), (REFERENCE, expected)]:
        query, key, _ = fused.split([heads, kv_heads, kv_heads], dim=1)
        kernels.rope(query, key, target.indices([49, 0, 17, 17]), angles.cos(), angles.sin())
    target.assert_close(actual, expected)


@on(EVERY_TARGET)
@pytest.mark.parametrize(("kv_heads", "head_dim"), [(3, 8), (1, 80), (10, 256)])
def test_write_kv_fills_its_slots_and_no_others(target, kv_heads, head_dim):
    key = target.normal(5, kv_heads, head_dim)
    value = target.normal(5, 3 * kv_heads, head_dim)[:, -kv_heads:]
    actual, expected = (poisoned_cache(target, 4, kv_heads, head_dim) for _ in range(2))
    slots = target.indices([63, 0, 15, 16, 37])
    target.kernels.write_kv(key, value, actual, slots)
    REFERENCE.write_kv(key, value, expected, slots)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@on(targets("cpu", "float16") + GPU_BFLOAT16)
def test_an_int8_cache_holds_each_vector_to_half_a_step_of_its_own_scale(target):
    key, value = target.normal(2, 4, 3, 80)
    key[0], key[1], value[2] = 0, key[1] * 1000, value[2] / 1000
    key[3, 1, 7] = torch.nan
    slots = target.indices([63, 0, 16, 37])
    for kernels in (target.kernels, REFERENCE):
        cache = poisoned_cache(target, 4, 3, 80, torch.int8)
        kernels.write_kv(key, value, cache, slots)
        for vectors, pool, table in [(key, cache.keys, cache.key_scales), (value, cache.values, cache.value_scales)]:
            codes, scales = (part.transpose(1, 2).flatten(0, 1)[slots] for part in (pool, table[..., None]))
            torch.testing.assert_close(scales, vectors.float().abs().amax(2, keepdim=True) / 127, equal_nan=True)
            assert not ((codes * scales - vectors).abs() > 0.501 * scales).any()
            assert (pool != -128).any(3).sum() == 4 * 3


@on(targets("cpu", "float32", "float16") + GPU_BFLOAT16)
@pytest.mark.parametrize("cache_dtype", [torch.int8, torch.float16], ids=str)
def test_attention_reads_a_cache_of_another_dtype(target, cache_dtype):
    step = paged_step(target, [(1, 270), (1, 5), (9, 150)], heads=6, kv_heads=2, head_dim=24, cache_dtype=cache_dtype)
    target.assert_close(target.kernels.attention(*step), REFERENCE.attention(*step))


@on(targets("cpu", "float16"))
@pytest.mark.parametrize("capability", [80, 86, 120])
def test_attention_is_right_with_the_tiles_of_other_architectures(target, capability):
    step = paged_step(target, [(1, 270), (50, 150)], heads=3, kv_heads=1, head_dim=16)
    target.assert_close(target.kernels.with_tiles_of(capability).attention(*step), REFERENCE.attention(*step))


@on(EVERY_TARGET)
@pytest.mark.parametrize(
    "chunks",
    [
        pytest.param([(2, 2), (16, 16), (75, 75)], id="whole prompts"),
        pytest.param([(45, 171), (3, 64), (2, 65), (5, 67), (5, 68)], id="later chunks"),
        pytest.param([(1, 1), (1, 16), (1, 17), (1, 64), (1, 131)], id="decodes"),
        pytest.param([(1, 513), (1, 256), (1, 3), (1, 257)], id="split decodes"),
        pytest.param([(1, 40), (1, 270), (20, 90), (1, 64), (4, 4)], id="mixed"),
    ],
)
def test_attention_matches_the_reference_on_ragged_batches(target, chunks):
    step = paged_step(target, chunks, heads=6, kv_heads=2, head_dim=32)
    target.assert_close(target.kernels.attention(*step), REFERENCE.attention(*step))


@on(targets("cpu", "float16") + targets("cuda", "float32") + GPU_BFLOAT16)
@pytest.mark.parametrize("window", [1, 24, 300])
def test_attention_sees_only_its_window(target, window):
    chunks = [(1, 700), (1, 301), (1, 5), (140, 140), (70, 650)]
    query, *rest = paged_step(target, chunks, heads=2, kv_heads=1, head_dim=16)
    query = 3 * query  # so that one key more or less would show
    target.assert_close(target.kernels.attention(query, *rest, window), REFERENCE.attention(query, *rest, window))


@on(EVERY_TARGET)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(2, 2, 8), (7, 1, 80), (4, 1, 128), (2, 1, 256), (36, 2, 20)]
)
def test_attention_takes_any_group_and_head_dim(target, heads, kv_heads, head_dim):
    step = paged_step(target, [(1, 260), (1, 5), (9, 77)], heads, kv_heads, head_dim)
    target.assert_close(target.kernels.attention(*step), REFERENCE.attention(*step))


@on(targets("cpu", "float16") + GPU_BFLOAT16)
def test_attention_survives_scores_too_large_to_exponentiate(target):
    query, *rest = paged_step(target, [(1, 300), (4, 140)], heads=6, kv_heads=2, head_dim=32)
    target.assert_close(target.kernels.attention(100 * query, *rest), REFERENCE.attention(100 * query, *rest))


@on(targets("cpu", "float16") + GPU_BFLOAT16)
def test_a_context_too_long_for_the_shortest_splits_gets_longer_ones(target):
    query, *rest = paged_step(target, [(1, 16_500)], heads=2, kv_heads=1, head_dim=16)
    query = 4 * query  # or the mean of so many values would be within the tolerance of zero
    target.assert_close(target.kernels.attention(query, *rest), REFERENCE.attention(query, *rest))


@on(GPU_BFLOAT16)
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.int8], ids=str)
def test_attention_matches_the_reference_at_full_size(target, cache_dtype):
    chunks = [(1, 1 + 37 * index) for index in range(100)] + [(1, 20_000), (1000, 1000), (700, 5000)]
    query, *rest = paged_step(target, chunks, heads=32, kv_heads=8, head_dim=128, cache_dtype=cache_dtype)
    target.assert_close(target.kernels.attention(3 * query, *rest), REFERENCE.attention(3 * query, *rest))


@on(GPU_BFLOAT16)
def test_pages_past_the_range_of_int32_offsets_are_written_and_read(target):
    query, _, pages = paged_step(target, [(1, 9), (5, 5)], heads=4, kv_heads=2, head_dim=32)
    far_block = 2**31 // (2 * BLOCK_TOKENS * 32)
    pool = torch.empty(far_block + 4, 2, BLOCK_TOKENS, 32, device=target.device, dtype=target.dtype)
    cache = KvCache(pool[:-2], pool[2:])  # they overlap to save 4 GiB, but not in the two blocks in use
    key, value = target.normal(2, 2 * BLOCK_TOKENS, 2, 32)
    slots = target.indices(range(far_block * BLOCK_TOKENS, (far_block + 2) * BLOCK_TOKENS))
    target.kernels.write_kv(key, value, cache, slots)
    assert torch.equal(cache.keys[far_block:].transpose(1, 2).flatten(0, 1), key)
    pages = replace(pages, block_tables=target.indices([[far_block], [far_block + 1]]))
    target.assert_close(target.kernels.attention(query, cache, pages), REFERENCE.attention(query, cache, pages))


TINY = ModelConfig(
    vocab_size=200,
    hidden_size=48,
    intermediate_size=80,
    layers=2,
    heads=3,
    kv_heads=1,
    head_dim=24,
    context_tokens=128,
    norm_eps=1e-5,
    rope_frequencies=tuple(0.5**pair for pair in range(12)),
    qkv_bias=True,
    qk_norm=True,
)


def tiny_decoder(target, kernels):
    return EagerDecoder(TINY, RandomWeights(TINY, target.dtype, seed=0), kernels, target.device, target.dtype)


def generate(decoder):
    """Two jobs with a common prefix, longer than a step, that outgrow the pool together."""
    core = EngineCore(OverlappingRunner(TINY, decoder, total_blocks=4, limits=StepLimits(tokens=20, sequences=2)))
    prefix = list(range(100, 116))
    core.submit(Job(0, [*prefix, *range(13)], max_tokens=8, cache_scope=b""))
    core.submit(Job(1, [*prefix, *range(50, 64)], max_tokens=8, cache_scope=b""))
    tokens, cached_tokens, preemptions = {0: [], 1: []}, 0, 0
    while core.busy:
        report = core.step()
        preemptions += report.preemptions
        for progress in report.progress:
            assert progress.error is None
            tokens[progress.job_id] += progress.tokens
            cached_tokens = max(cached_tokens, progress.cached_tokens)
    assert cached_tokens >= len(prefix)
    assert preemptions > 0
    assert [len(reply) for reply in tokens.values()] == [8, 8]
    return tokens


@on(targets("cpu", "float32") + targets("cuda", "float32"))
def test_the_engine_generates_the_same_tokens_as_with_the_reference(target):
    assert generate(tiny_decoder(target, target.kernels)) == generate(tiny_decoder(target, REFERENCE))


@on(targets("cpu", "float16") + GPU_BFLOAT16)
def test_the_engine_gets_the_reference_logits_in_16_bits_where_near_ties_may_change_a_token(target):
    ours, reference = tiny_decoder(target, target.kernels), tiny_decoder(target, REFERENCE)

    def allocate(total_blocks):
        ours.allocate(total_blocks)
        reference.allocate(total_blocks)

    def forward(batch, tokens=None):
        logits = ours.forward(batch, tokens)
        torch.testing.assert_close(logits, reference.forward(batch, tokens), atol=10 * TOLERANCE[target.dtype], rtol=0)
        return logits

    generate(SimpleNamespace(kv_bytes_per_token=ours.kv_bytes_per_token, allocate=allocate, forward=forward))
