import math
from dataclasses import replace

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvgate.engine.kernels.cpu.threads import ThreadPool
from kvgate.engine.sampling import cpu_sampler, sampler
from kvgate.engine.sampling.cpu_sampler import CpuSampler
from kvgate.engine.scheduling.job import GREEDY_BELOW, Sampling
from support.statistics import fit_chance

VOCAB = 300  # ends in a partial group
DRAWS = 12_000
MIXED = [Sampling(), Sampling(1.0), Sampling(1.3, top_p=0.6), Sampling(1.5, top_k=20), Sampling(1.0, 0.8, 9)]


def random_logits(rows, vocab=VOCAB, seed=0):
    return 2 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(seed))


def sample(logits, samplings, positions):
    return CpuSampler(logits.shape[1]).sample(logits, samplings, positions)


def sample_in_torch(logits, samplings, positions):
    return sampler.sample(logits, samplings, positions).tolist()


def draw(row, sampling, count):
    return sample(row.expand(count, -1), [sampling] * count, range(count))


def probabilities(row, sampling):
    scores = TemperatureLogitsWarper(sampling.temperature)(None, row.double())
    scores = TopKLogitsWarper(sampling.top_k or VOCAB)(None, scores)
    return TopPLogitsWarper(sampling.top_p)(None, scores).softmax(1)[0]


def assert_distributed_as(tokens, chances):
    assert fit_chance(tokens, chances) > 1e-4


@pytest.mark.parametrize("sampling", [*MIXED[1:], Sampling(0.6), Sampling(3.0, top_p=0.1), Sampling(1.0, top_p=0.9)])
def test_draws_follow_the_distribution_that_transformers_defines(sampling):
    row = random_logits(1)
    assert_distributed_as(draw(row, sampling, DRAWS), probabilities(row, sampling))


def test_neighbouring_seeds_draw_independently():
    row = random_logits(1)
    tokens = sample(row.expand(DRAWS, -1), [Sampling(1.0, seed=seed) for seed in range(DRAWS)], [7] * DRAWS)
    assert_distributed_as(tokens, probabilities(row, Sampling(1.0)))


def test_a_row_draws_the_same_token_alone_and_in_a_mixed_batch():
    logits = random_logits(60)
    before = logits.clone()
    samplings = [replace(MIXED[row % len(MIXED)], seed=row) for row in range(60)]
    alone = [sample(logits[row, None], [samplings[row]], [100 + row])[0] for row in range(60)]
    assert sample(logits, samplings, range(100, 160)) == alone
    assert logits.equal(before)


def test_rounding_in_the_logits_seldom_changes_a_draw():
    row, sampling = random_logits(1, vocab=49_152), Sampling(1.0)
    rounded = row + 1e-3 * random_logits(1, vocab=49_152, seed=1)
    pairs = zip(draw(row, sampling, 200), draw(rounded, sampling, 200), strict=True)
    assert sum(first != second for first, second in pairs) <= 2


def test_every_bit_of_a_64_bit_seed_counts():
    seeds = [0, 1, 2**32, 2**62, -(2**63), 2**64 - 1]
    assert len({tuple(draw(random_logits(1), Sampling(1.0, seed=seed), 20)) for seed in seeds}) == len(seeds)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(1e-300),
        Sampling(GREEDY_BELOW),
        Sampling(2.0, top_k=1),
        Sampling(2.0, top_p=0.0),
        Sampling(2.0, top_p=1e-300),
    ],
)
def test_the_narrowest_settings_pick_the_likeliest_token(sampling):
    logits = random_logits(50) - 100
    assert sample(logits, [sampling] * 50, range(50)) == logits.argmax(1).tolist()


def test_greedy_picks_the_first_of_tied_tokens():
    row = torch.zeros(1, VOCAB).index_fill(1, torch.tensor([130, 140, 290]), 1)
    assert set(draw(row, Sampling(GREEDY_BELOW / 2), 20)) == {130}


@pytest.mark.parametrize("sampling", [Sampling(1.0, top_k=2), Sampling(1.0, top_p=0.01)])
def test_tokens_tied_at_a_cut_are_all_kept(sampling):
    row = torch.zeros(1, VOCAB).index_fill(1, torch.tensor([130, 140, 290]), 1)
    assert set(draw(row, sampling, 50)) == {130, 140, 290}


@pytest.mark.parametrize("top_k", [VOCAB, VOCAB + 1, 2**70])
def test_a_top_k_past_the_vocabulary_is_no_filter(top_k):
    row = random_logits(1)
    assert draw(row, Sampling(5.0, top_k=top_k), 200) == draw(row, Sampling(5.0), 200)


def test_a_huge_temperature_is_uniform():
    assert_distributed_as(draw(random_logits(1), Sampling(1e300), DRAWS), torch.ones(VOCAB).double() / VOCAB)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("row", range(len(MIXED)))
def test_a_row_that_is_not_finite_fails_alone(poison, row):
    logits = random_logits(len(MIXED))
    expected = sample(logits, MIXED, range(len(MIXED)))
    logits[row, 200], expected[row] = poison, sampler.NOT_FINITE
    for either in (sample, sample_in_torch):
        assert either(logits, MIXED, range(len(MIXED))) == expected


def test_the_warm_up_runs_every_operation_that_a_mixed_batch_needs():
    def operations(action):
        with torch.profiler.profile() as profile:
            action()
        return {event.name for event in profile.events()}

    logits = random_logits(len(MIXED))
    warmed = operations(lambda: sampler.warm_up(VOCAB, 4, logits.device))
    assert operations(lambda: sampler.sample(logits, MIXED, range(len(MIXED)))) <= warmed


@pytest.fixture
def _three_threads(monkeypatch):
    monkeypatch.setattr(cpu_sampler, "shared_thread_pool", lambda: ThreadPool(3))


@pytest.mark.usefixtures("_three_threads")
@pytest.mark.parametrize(("vocab", "rows"), [(3, 100), (VOCAB, 1000), (1024, 1000), (40_001, 100)])
def test_a_cpu_draws_the_tokens_that_torch_draws(vocab, rows):
    logits, ways = random_logits(rows, vocab), [*MIXED, Sampling(0.7, 0.3, min_p=0.02), Sampling(1e300, 0.5, 200)]
    samplings = [replace(ways[row % len(ways)], seed=row) for row in range(rows)]
    assert sample(logits, samplings, range(rows)) == sample_in_torch(logits, samplings, range(rows))


@pytest.mark.usefixtures("_three_threads")
@pytest.mark.parametrize("vocab", [20, VOCAB, 1024, 40_001])
def test_a_cpu_s_logprobs_are_the_log_softmax_of_the_rows_that_ask(vocab):
    logits, counts = random_logits(40, vocab + 7)[:, :vocab], {row: row % 21 for row in range(1, 40, 2)}
    tokens = [vocab - 1 - row // 2 for row in counts]
    found = CpuSampler(vocab).logprobs(logits, counts, tokens)
    for (row, count), token, logprob in zip(counts.items(), tokens, found, strict=True):
        expected = logits[row].double().log_softmax(0)
        assert logprob.logprob == pytest.approx(expected[token].item(), abs=1e-5)
        assert [token for token, _ in logprob.top] == expected.topk(count).indices.tolist()
        assert [value for _, value in logprob.top] == pytest.approx(expected.topk(count).values.tolist(), abs=1e-5)


@pytest.mark.parametrize("logits", [torch.zeros(2, VOCAB), torch.zeros(1, 9), torch.zeros(1, VOCAB).half()])
def test_a_cpu_refuses_logits_that_it_would_read_past(logits):
    with pytest.raises(ValueError, match="logits"):
        CpuSampler(VOCAB).sample(logits, [Sampling()], [0])
