"""The whole engine as it is loaded for each device. On a GPU its steps overlap."""

import re

import pytest
import torch

from kvgate.engine import Engine
from kvgate.engine.loading import load_runner
from kvgate.engine.options import EngineOptions
from kvgate.engine.sampling.cpu_sampler import CpuSampler
from kvgate.engine.sampling.sampler import sample
from kvgate.engine.scheduling.job import Sampling
from kvgate.engine.scheduling.plan import PENDING, Chunk, LogitsState

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PROMPTS = ["Once upon a time, in a land far away. " * 8, "Hi", *(f"Number {number}" for number in range(10))]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def engine(request, tiny):
    return Engine(tiny.folder, device=request.param, kv_tokens=512)  # too small for all the prompts at once


def test_a_penalty_counts_every_token_even_the_newest(engine):
    bias = {97: 100, 98: 100, 99: 100}
    options = {"max_tokens": 30, "logit_bias": bias, "repetition_penalty": 100, "frequency_penalty": 2}
    for reply in engine.generate([[1, 2], [3] * 20], ignore_eos=True, **options):
        assert set(reply.tokens[:3]) == set(bias)


def test_no_stop_token_comes_before_min_tokens(engine):
    replies = engine.generate(PROMPTS, max_tokens=30, min_tokens=20, logit_bias={97: 100}, stop_token_ids=[97])
    assert {(reply.tokens.index(97), reply.finish_reason) for reply in replies} == {(20, "stop")}


def test_logprobs_are_close_to_the_cpu_s(engine, tiny):
    options = {"logprobs": 3, "prompt_logprobs": True, "ignore_eos": True}
    replies = engine.generate(PROMPTS, max_tokens=9, temperature=1, min_p=0.1, seed=0, **options)
    whole = [[*prompt.encode(), *reply.tokens] for prompt, reply in zip(PROMPTS, replies, strict=True)]
    expected = Engine(tiny.folder, device="cpu", kv_tokens=512).generate(whole, max_tokens=1, **options)
    for reply, echo in zip(replies, expected, strict=True):
        for got, wanted in zip(reply.prompt_logprobs + reply.logprobs, echo.prompt_logprobs, strict=True):
            assert (got.logprob, got.top[2][1]) == pytest.approx((wanted.logprob, wanted.top[2][1]), abs=0.2)


def test_replies_fit_their_grammar(engine):
    pytest.importorskip("llguidance")
    pattern = "(ab|c[0-9]){12,20}é"
    replies = engine.generate(PROMPTS, max_tokens=50, temperature=1, logprobs=0, structured_outputs={"regex": pattern})
    assert all(re.fullmatch(pattern, reply.text) and reply.finish_reason == "stop" for reply in replies)


@pytest.mark.gpu
@needs_gpu
def test_min_p_draws_on_a_gpu_what_it_draws_on_a_cpu():
    logits = torch.randn(64, 1000, generator=torch.Generator().manual_seed(0))
    samplings = [Sampling(1.0, seed=row, min_p=row % 4 / 5) for row in range(64)]
    on_gpu = sample(logits.cuda(), samplings, range(64))
    assert on_gpu.tolist() == CpuSampler(1000).sample(logits, samplings, range(64))


@pytest.mark.gpu
@needs_gpu
def test_a_gpu_queues_a_bias_and_logprobs_with_no_wait(tiny):
    runner = load_runner(EngineOptions(str(tiny.folder), "cuda", kv_tokens=64))
    sampling, logits_state = (
        Sampling(1.0, min_p=0.1, logit_bias=((9, 100.0),), logprobs=2),
        LogitsState([1, 2, 3], 3, 2),
    )
    plans = [
        [Chunk(0, [1, 2, 3], 0, [0], sampling, logits_state=logits_state, logprob_rows=2)],
        [Chunk(0, PENDING, 3, [0], sampling, logits_state=logits_state)],
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = map(runner.queue, plans)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (first(), second()) == ([[9]], [[9]])
