"""Greedy replies of the real model against transformers in float32, however the engine comes to compute them."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvgate.engine import Engine
from kvgate.engine.checkpoint import find_checkpoint
from kvgate.engine.scheduling.job import Job, Sampling
from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from support.checkpoints import REAL_MODEL
from support.decoders import DECODERS, fresh_core, load, run_jobs

pytestmark = pytest.mark.real_model

NEW_TOKENS = 12
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick and wrote the weather in his log. "
    "One night in November, with a storm coming in from the west, he opened the log and found that",
]
LONG = 2
CROWDED_BLOCKS = 7  # two long prompts can start, but not both finish


@pytest.fixture(scope="module")
def folder():
    return find_checkpoint(REAL_MODEL, weights=True)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def prompts(tokenizer):
    return [tokenizer.encode(prompt) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def expected(folder, prompts):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    replies = (model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False) for prompt in prompts)
    return {index: reply[0, len(prompts[index]) :].tolist() for index, reply in enumerate(replies)}


@pytest.fixture(scope="module", params=DECODERS)
def model(request, folder):
    return load(request.param, folder)


def jobs_for(prompts):
    return [Job(index, prompt, NEW_TOKENS) for index, prompt in enumerate(prompts)]


def test_a_prompt_alone(model, prompts, expected):
    assert run_jobs(fresh_core(*model), jobs_for(prompts[:1])).tokens == {0: expected[0]}


@pytest.mark.parametrize("step_tokens", [7, 16, 29])
def test_a_batch_that_mixes_decodes_with_chunks_of_prompts(model, prompts, expected, step_tokens):
    outcome = run_jobs(fresh_core(*model, step_tokens=step_tokens), jobs_for(prompts))
    assert outcome.mixed_steps
    assert outcome.tokens == expected


def test_chunks_of_one_token(model, prompts, expected):
    assert len(prompts[1]) > BLOCK_TOKENS
    assert run_jobs(fresh_core(*model, step_tokens=1), [Job(1, prompts[1], NEW_TOKENS)]).tokens == {1: expected[1]}


def test_a_warm_cache(model, prompts, expected):
    core = fresh_core(*model)
    run_jobs(core, [Job(0, prompts[LONG], 1, cache_scope=b"a")])
    outcome = run_jobs(core, [Job(1, prompts[LONG], NEW_TOKENS, cache_scope=b"a")])
    assert outcome.cached_tokens == {1: 2 * BLOCK_TOKENS}
    assert outcome.tokens == {1: expected[LONG]}


@pytest.mark.parametrize("scopes", [(None, None), (b"a", b"b")], ids=["recomputed", "resumed-from-the-cache"])
def test_after_preemption(model, prompts, expected, scopes):
    jobs = [Job(index, prompts[LONG], NEW_TOKENS, cache_scope=scope) for index, scope in enumerate(scopes)]
    outcome = run_jobs(fresh_core(*model, total_blocks=CROWDED_BLOCKS), jobs)
    assert outcome.preemptions
    assert outcome.tokens == {0: expected[LONG], 1: expected[LONG]}


def test_a_seeded_reply_is_the_same_in_a_batch_and_after_preemption(model, prompts, expected):
    jobs = [Job(index, prompts[LONG], NEW_TOKENS, Sampling(1.0, top_p=0.95, seed=3)) for index in range(2)]
    alone = run_jobs(fresh_core(*model), jobs[:1]).tokens[0]
    crowded = run_jobs(fresh_core(*model, total_blocks=CROWDED_BLOCKS), jobs)
    assert crowded.preemptions
    assert crowded.tokens == {0: alone, 1: alone}
    assert alone != expected[LONG]


def test_after_a_cancel_in_mid_prefill(model, prompts, expected):
    core = fresh_core(*model, step_tokens=25)
    core.submit(Job(0, prompts[LONG], NEW_TOKENS, cache_scope=b"a"))
    assert [progress.computed_tokens for progress in core.step().progress] == [25]
    core.cancel(0)
    outcome = run_jobs(core, [Job(1, prompts[LONG], NEW_TOKENS, cache_scope=b"a")])
    assert outcome.cached_tokens == {1: BLOCK_TOKENS}  # not the block that was half written
    assert outcome.tokens == {1: expected[LONG]}


def test_the_text_of_the_public_engine(tokenizer, expected):
    completions = Engine(REAL_MODEL, device="cpu", dtype="float32", kv_tokens=256).generate(
        PROMPTS, max_tokens=NEW_TOKENS
    )
    assert [completion.text for completion in completions] == [tokenizer.decode(reply) for reply in expected.values()]


def test_bfloat16_scores_a_prompt_nearly_as_float32_does():
    exact, rounded = (
        Engine(REAL_MODEL, device="cpu", dtype=dtype, kv_tokens=256).generate(PROMPTS, max_tokens=1, logprobs=1)
        for dtype in ("float32", "bfloat16")
    )
    scores = [[completion.logprobs[0].logprob for completion in completions] for completions in (exact, rounded)]
    assert scores[1] != scores[0]
    assert scores[1] == pytest.approx(scores[0], abs=0.15)
