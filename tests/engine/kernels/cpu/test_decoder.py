import gc
import threading
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvgate.engine.host import usable_cores
from kvgate.engine.kernels.cpu.decoder import CpuDecoder
from kvgate.engine.kernels.cpu.matmul.compressed import compressing_scale
from kvgate.engine.kernels.cpu.step import run_step
from kvgate.engine.kernels.cpu.target import TARGET
from kvgate.engine.model.decoder import PipelineStage
from kvgate.engine.model.weights.base import QuantizedMatrix
from kvgate.engine.model.weights.quantize import QuantizedWeights
from kvgate.engine.model.weights.random import RandomWeights
from kvgate.engine.runner import build_batch
from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from support.cpu_decoder import (
    EXACT,
    KV_TOLERANCES,
    POOL_BLOCKS,
    ROUNDED,
    SHAPES,
    Converted,
    Sequence,
    assert_batch_invariant,
    assert_compression_changes_no_bit,
    assert_matches_dequantized,
    assert_matches_reference,
    assert_near_a_float32_pool,
    cpu_decoder,
    logits,
    ragged_steps,
    random_codes,
    scattered_blocks,
    shape,
)

NAN_TOKEN = 0  # `Sequence` never draws it


class PoisonedWeights(RandomWeights):
    def embedding(self):
        return super().embedding().index_fill(0, torch.tensor(NAN_TOKEN), torch.nan)


@pytest.fixture(params=[EXACT, ROUNDED], ids=["exact", "rounded"])
def arithmetic(request):
    return request.param


@pytest.fixture
def decoder():
    return cpu_decoder(shape(), RandomWeights(shape(), torch.bfloat16, seed=1))


@pytest.fixture(params=["floats", "int8 weights", "experts", *KV_TOLERANCES])
def poisonable(request, arithmetic):
    config = SHAPES.get(request.param, SHAPES["no size fits a tile"])
    weights = PoisonedWeights(config, torch.bfloat16, seed=1)
    if request.param == "int8 weights":
        weights = QuantizedWeights(weights, "int8")
    return cpu_decoder(config, weights, request.param if request.param in KV_TOLERANCES else "auto", arithmetic)


@pytest.mark.parametrize("name", SHAPES)
def test_ragged_steps_match_the_reference(name, arithmetic):
    config = SHAPES[name]
    if arithmetic.bfloat16 and config.mixture:  # rounding may tip a near tie between experts, unless all are chosen
        config = replace(config, mixture=replace(config.mixture, chosen=config.mixture.experts))
    assert_matches_reference(config, torch.bfloat16, arithmetic)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_weight_types_match_the_reference(dtype, arithmetic):
    assert_matches_reference(replace(SHAPES["no size fits a tile"], tied_head=True), dtype, arithmetic)


@pytest.mark.parametrize("name", ["groups of three, tied", "no size fits a tile", "deep product", "windows", "experts"])
def test_logits_are_the_same_bits_in_any_batch_and_chunking(name, arithmetic):
    assert_batch_invariant(SHAPES[name], arithmetic=arithmetic)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize(("group", "zeros"), [(None, False), (32, True), (128, False), (1024, True)])
@pytest.mark.parametrize("name", ["groups of three, tied", "no size fits a tile", "deep product"])
def test_packed_integers_match_their_dequantized_weights(name, kind, group, zeros, arithmetic):
    assert_matches_dequantized(SHAPES[name], random_codes(kind, group, zeros), arithmetic)


@pytest.mark.parametrize("name", ["groups of three, tied", "largest head"])
def test_rotated_integers_match_their_dequantized_weights_in_any_batch(name):
    assert_matches_dequantized(SHAPES[name], random_codes("int8", rotated=True), ROUNDED)
    assert_batch_invariant(SHAPES[name], random_codes("int8", rotated=True), arithmetic=ROUNDED)


@pytest.mark.skipif(not TARGET.compresses_bfloat16, reason="test_builds.py checks it in Zen's shape")
@pytest.mark.parametrize("factor", [1e-3, 1, 30])
@pytest.mark.parametrize("config", [SHAPES["groups of three, tied"], shape(intermediate=3072)], ids=["tied", "deep"])
def test_weights_in_twelve_bits_give_the_same_logits_as_in_sixteen(config, factor):
    assert_compression_changes_no_bit(config, factor)


def test_a_sparse_matrix_is_not_compressed_as_it_would_grow():
    matrix = torch.randn(64, 256, generator=torch.Generator().manual_seed(1)).bfloat16()
    assert compressing_scale(matrix)
    assert compressing_scale(matrix * (torch.arange(256) % 4 < 2)) is None


def test_rotated_integers_are_refused_where_inputs_would_not_be_rotated():
    weights = Converted(shape(), RandomWeights(shape(), torch.bfloat16, seed=1), random_codes("int8", rotated=True))
    with pytest.raises(ValueError, match="rotated weights need 8-bit inputs"):
        cpu_decoder(shape(), weights)


def test_the_largest_products_do_not_overflow(arithmetic):
    config = shape(hidden=2048, layers=1, tied_head=True)

    def lowest(matrix):
        codes = torch.full(matrix.shape, -128, dtype=torch.int8)
        return QuantizedMatrix("int8", codes, torch.full((len(matrix), 1), 2.0**-16), None, matrix.shape[1])

    weights = Converted(config, RandomWeights(config, torch.bfloat16, seed=1), lowest)
    weights.final_norm = lambda: torch.ones(2048)  # so every input of the head is the largest
    result = logits(cpu_decoder(config, weights, arithmetic=arithmetic), Sequence(1, 100, [0]).chunk(0, 1))
    torch.testing.assert_close(result.abs(), torch.full_like(result, 2048 * 128 * 2.0**-16), atol=0, rtol=1e-3)


def test_fp8_weights_are_refused():
    with pytest.raises(ValueError, match="not fp8"):
        CpuDecoder(shape(), QuantizedWeights(RandomWeights(shape(), torch.float32, seed=1), "fp8"), EXACT)


@pytest.mark.parametrize("kv_dtype", KV_TOLERANCES)
@pytest.mark.parametrize("name", ["groups of three, tied", "no size fits a tile", "largest head", "windows"])
def test_a_narrow_pool_gives_nearly_the_same_logits(name, kv_dtype):
    assert_near_a_float32_pool(SHAPES[name], kv_dtype)


@pytest.mark.parametrize(
    ("kv_dtype", "head_bytes"), [("float32", 256), ("float16", 128), ("bfloat16", 128), ("int8", 68)]
)
def test_a_narrow_pool_takes_fewer_bytes(kv_dtype, head_bytes):
    config = shape(head_dim=64, layers=3, kv_heads=1)
    assert (
        CpuDecoder(config, RandomWeights(config, torch.bfloat16, seed=1), EXACT, kv_dtype).kv_bytes_per_token
        == 6 * head_bytes
    )


@pytest.mark.parametrize(("kind", "kv_dtype"), [("int8", "float16"), ("int4", "int8")])
def test_quantized_logits_are_the_same_bits_in_any_batch_and_chunking(kind, kv_dtype, arithmetic):
    assert_batch_invariant(SHAPES["groups of three, tied"], random_codes(kind, 32, zeros=True), kv_dtype, arithmetic)


@pytest.mark.parametrize("windows", [(), (560, None)])
def test_sequences_that_share_pages_get_the_bits_that_they_get_alone(windows, arithmetic):
    config, free = replace(SHAPES["groups of three, tied"], windows=windows), scattered_blocks()
    decoder = cpu_decoder(config, RandomWeights(config, torch.bfloat16, seed=1), arithmetic=arithmetic)
    trunk = Sequence(600, config.vocab_size, free)
    logits(decoder, trunk.chunk(0, 600))
    chunks = []
    for seed, (shared, own, rows) in enumerate([(512, 1, 1), (528, 250, 3), (512, 9, 9), (272, 300, 1), (592, 7, 5)]):
        branch = Sequence(own, config.vocab_size, free, seed)
        branch.tokens, branch.blocks = (
            trunk.tokens[:shared] + branch.tokens,
            trunk.blocks[: shared // 16] + branch.blocks,
        )
        logits(decoder, branch.chunk(shared, shared + own))
        chunks.append(branch.chunk(shared + own - rows, shared + own))
    chunks.insert(1, Sequence(20, config.vocab_size, free).chunk(0, 20))

    for batch in (chunks, chunks[:3], chunks[::-1]):
        assert torch.equal(logits(decoder, *batch), torch.cat([logits(decoder, chunk) for chunk in batch]))


def test_several_rows_of_a_sequence_get_the_bits_that_they_get_one_by_one(decoder):
    sequence, rows = Sequence(262, 100, scattered_blocks()), [250, 254, 255, 256, 257, 261]
    together = decoder.forward(
        replace(build_batch([sequence.chunk(0, 262)]), logit_rows=np.array(rows, np.int32))
    ).clone()
    assert torch.equal(together, torch.cat([logits(decoder, sequence.chunk(row, row + 1)) for row in rows]))


def test_tokens_given_apart_replace_the_batchs_own(decoder):
    batch = build_batch([Sequence(2, 100, [0]).chunk(0, 2)])
    expected = decoder.forward(batch).clone()
    assert torch.equal(decoder.forward(replace(batch, tokens=0 * batch.tokens), torch.tensor(batch.tokens)), expected)


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_blocks_that_are_read_out_serve_at_other_places_in_another_decoder(kv_dtype, arithmetic):
    config = SHAPES["no size fits a tile"]
    source, target = (
        cpu_decoder(config, RandomWeights(config, torch.bfloat16, seed=1), kv_dtype, arithmetic) for _ in range(2)
    )
    here, there = Sequence(40, 100, [7, 2, 9]), Sequence(40, 100, [0, 159, 3])
    expected = logits(source, here.chunk(0, 40))
    data = source.read_blocks(here.blocks[:2])
    assert data.shape == (2, BLOCK_TOKENS * source.kv_bytes_per_token)

    target.write_blocks(there.blocks[:2], data)
    assert torch.equal(logits(target, there.chunk(32, 40)), expected)
    with pytest.raises(ValueError, match="block -1 is outside"):
        target.read_blocks([-1])
    with pytest.raises(ValueError, match="these blocks take"):
        target.write_blocks([1, 2], data[:1])


@pytest.mark.parametrize("tied", [False, True])
def test_stages_of_a_pipeline_give_the_bits_of_the_whole_model(tied, arithmetic):
    config = replace(SHAPES["no size fits a tile"], layers=3, tied_head=tied)
    weights, stages = RandomWeights(config, torch.bfloat16, seed=1), []
    for index in range(3):
        first, last = index == 0, index == 2
        own = SimpleNamespace(layer=lambda _, index=index: weights.layer(index))
        if first or last:
            own.embedding, own.head, own.final_norm = weights.embedding, weights.head, weights.final_norm
        stages.append(CpuDecoder(replace(config, layers=1), own, arithmetic, stage=PipelineStage(first, last)))
        stages[-1].allocate(POOL_BLOCKS)

    whole = cpu_decoder(config, weights, arithmetic=arithmetic)
    for step in ragged_steps(config.vocab_size):
        passed = None
        for stage in stages:
            passed = stage.forward(build_batch(step), passed)
        assert torch.equal(passed, logits(whole, *step))


def test_one_compiled_step_serves_every_shape_and_weight_type():
    for config, dtype in product([*SHAPES.values(), shape(kv_heads=1, layers=1)], [torch.bfloat16, torch.float32]):
        logits(cpu_decoder(config, RandomWeights(config, dtype, seed=1)), Sequence(2, 100, [0]).chunk(0, 2))
    assert len(run_step.signatures) == 1


@pytest.mark.parametrize("name", ["groups of three, tied", "many experts"])
def test_more_threads_than_cores_give_the_same_bits(monkeypatch, name, arithmetic):
    config = SHAPES[name]
    results = []
    for threads in (1, 7):
        monkeypatch.setattr("os.sched_getaffinity", lambda _, threads=threads: range(threads), raising=False)
        decoder = cpu_decoder(config, RandomWeights(config, torch.bfloat16, seed=1), arithmetic=arithmetic)
        results.append(torch.cat([logits(decoder, *step) for step in ragged_steps(config.vocab_size)]))
    assert torch.equal(*results)


def test_nan_left_in_every_slot_changes_nothing(poisonable):
    steps = ragged_steps(vocab=100)
    clean = [logits(poisonable, *step) for step in steps]

    flood = Sequence(POOL_BLOCKS * BLOCK_TOKENS, 100, scattered_blocks())
    flood.tokens = [NAN_TOKEN] * len(flood.tokens)
    assert logits(poisonable, flood.chunk(0, len(flood.tokens))).isnan().all()

    assert all(torch.equal(logits(poisonable, *step), expected) for step, expected in zip(steps, clean, strict=True))


def test_nan_reaches_neither_a_neighbour_nor_its_own_cached_prefix(poisonable):
    free = scattered_blocks()
    sick, neighbour = Sequence(20, 100, free), Sequence(9, 100, free)
    expected_prefix = logits(poisonable, sick.chunk(0, 16))
    expected_neighbour = logits(poisonable, neighbour.chunk(0, 9))

    sick.tokens[16] = NAN_TOKEN
    sick_logits, neighbour_logits = logits(poisonable, sick.chunk(0, 20), neighbour.chunk(0, 9))

    assert sick_logits.isnan().all()
    assert torch.equal(neighbour_logits, expected_neighbour[0])
    assert torch.equal(logits(poisonable, sick.chunk(15, 16)), expected_prefix)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("tokens", [1, 128], "token 128 is outside"),
        ("tokens", [-1, 1], "token -1 is outside"),
        ("slots", [0, POOL_BLOCKS * BLOCK_TOKENS], "slot 2560 is outside"),
        ("block_tables", [[POOL_BLOCKS]], "block 160 is outside"),
        ("context_lengths", [17], "context of 17 tokens does not fit"),
        ("context_lengths", [1], "context of 1 tokens does not fit"),
        ("logit_rows", [2], "logit row 2 is outside"),
        ("logit_rows", [1, 0], "do not rise"),
        ("starts", [0, 3], "number of rows"),
        ("context_lengths", [2, 2], "number of sequences"),
    ],
)
def test_a_batch_that_points_outside_memory_is_refused(decoder, field, value, message):
    batch = build_batch([Sequence(2, 100, [0]).chunk(0, 2)])
    with pytest.raises(ValueError, match=message):
        decoder.forward(replace(batch, **{field: np.array(value, np.int32)}))


def test_an_oversized_head_is_refused():
    config = shape(head_dim=512)
    with pytest.raises(ValueError, match="at most 256, not 512"):
        CpuDecoder(config, RandomWeights(config, torch.float32, seed=1), EXACT)


def test_decoders_share_their_threads_which_end_with_the_last(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(5), raising=False)
    before = set(threading.enumerate())
    decoders = [cpu_decoder(shape(), RandomWeights(shape(), torch.bfloat16, seed)) for seed in range(2)]
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == usable_cores() - 1

    del decoders
    gc.collect()
    for helper in helpers:
        helper.join(timeout=30)
        assert not helper.is_alive()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000"}, 64),
        ("0::/pod/app", {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("0::/hidden/from/the/container", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/app", {"cpu/app/cpu.cfs_quota_us": "400000", "cpu/app/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cgroup_quota_limits_the_cores(monkeypatch, tmp_path, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    tree = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
