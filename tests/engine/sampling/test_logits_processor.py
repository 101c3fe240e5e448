"""Biases, penalties, min_p and logprobs."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from kvgate.engine.core import EngineCore
from kvgate.engine.runner import OverlappingRunner
from kvgate.engine.sampling.cpu_sampler import CpuSampler
from kvgate.engine.scheduling.job import Job, Sampling
from kvgate.engine.scheduling.plan import PENDING, Chunk, LogitsState
from kvgate.engine.scheduling.report import Finish
from support.decoders import run_jobs
from support.no_waits import never_waiting
from support.sampling import WAYS

PROMPT = list(b"Once upon a time, in a land far away")
BIAS = ((97, 3.0), (98, 3.5), (32, 2.5), (200, -100.0))  # so that tokens repeat, and penalties have work to do
OPTIONS = [
    {"logit_bias": BIAS},
    {"logit_bias": BIAS, "presence_penalty": 1.5},
    {"logit_bias": BIAS, "frequency_penalty": 0.4},
    {"logit_bias": BIAS, "repetition_penalty": 1.8},
    {"repetition_penalty": 0.5, "presence_penalty": -0.5, "frequency_penalty": 0.3},
]


@pytest.fixture(scope="module")
def reference(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny.folder).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0]


def test_greedy_replies_follow_the_published_formulas(tiny, reference):
    jobs = [Job(index, PROMPT, 30, Sampling(**options)) for index, options in enumerate([{}, *OPTIONS])]
    replies = tiny.run(jobs).tokens
    assert len(set(map(tuple, replies.values()))) == len(jobs)
    for job in jobs:
        reply, sampling = replies[job.id], job.sampling
        for index, logits in enumerate(reference(PROMPT + reply)[len(PROMPT) - 1 : -1]):
            for token, bias in sampling.logit_bias:
                logits[token] += bias
            repetition = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
            [logits] = repetition(torch.tensor([PROMPT + reply[:index]]), logits[None])
            for token, count in Counter(reply[:index]).items():
                logits[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
            assert reply[index] == logits.argmax()


def test_min_p_keeps_the_tokens_that_transformers_keeps_and_no_other_row_feels_it():
    logits = torch.linspace(0, -6, 20)
    samplings = [Sampling(2.0, min_p=0.4 * (row % 2)) for row in range(4000)]
    tokens = CpuSampler(logits.shape[-1]).sample(logits.expand(4000, -1), samplings, range(4000))
    kept = MinPLogitsWarper(0.4)(None, logits[None] / 2)[0].isfinite().nonzero().flatten().tolist()
    assert (set(tokens[1::2]), set(tokens[::2])) == (set(kept), set(range(20)))


def test_logprobs_are_the_model_s_own_whatever_processes_the_logits(tiny, reference):
    sampling = Sampling(0.7, top_k=5, logprobs=3, **OPTIONS[3])
    outcome = tiny.run([Job(0, PROMPT, 9), Job(1, PROMPT, 9, sampling, wants_prompt_logprobs=True)])
    tokens = PROMPT + outcome.tokens[1]
    assert (len(outcome.prompt_logprobs[1]), outcome.logprobs[0]) == (len(PROMPT) - 1, [])
    expected = reference(tokens)[:-1].log_softmax(1)
    for entry, token, logprobs in zip(
        outcome.prompt_logprobs[1] + outcome.logprobs[1], tokens[1:], expected, strict=True
    ):
        top = logprobs.topk(3)
        assert entry.logprob == pytest.approx(logprobs[token].item(), abs=1e-4)
        assert [token for token, _ in entry.top] == top.indices.tolist()
        assert [logprob for _, logprob in entry.top] == pytest.approx(top.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_a_reply_and_its_logprobs_are_the_same_however_it_is_run(tiny, way):
    samplings = [
        Sampling(0.8 * (index % 2), seed=index, min_p=0.05, logprobs=[None, 0, 4][index % 3], **options)
        for index, options in enumerate([{}, *OPTIONS, *OPTIONS])
    ]
    jobs = [
        Job(index, PROMPT[: 36 - index], 40, each, frozenset({5, 6}), b"scope", wants_prompt_logprobs=index % 4 == 2)
        for index, each in enumerate(samplings)
    ]
    alone = tiny.run_alone(jobs, way)
    outcome = tiny.run_another_way(way, jobs, alone.tokens)
    assert (outcome.tokens, outcome.finishes) == (alone.tokens, alone.finishes)
    assert (outcome.logprobs, outcome.prompt_logprobs) == (alone.logprobs, alone.prompt_logprobs)


def test_a_prompt_gets_all_its_logprobs_in_bounded_pieces_though_it_is_cached(tiny):
    core, job = EngineCore(tiny.runner(step_sequences=16)), Job(0, PROMPT * 3, 1, cache_scope=b"scope")
    run_jobs(core, [job])
    core.submit(replace(job, id=1, wants_prompt_logprobs=True))
    core.submit(replace(job, id=2, wants_prompt_logprobs=True, cache_scope=None))
    core.submit(Job(3, [1], 1))
    reports = [core.step() for _ in range(7)]
    assert [(each.job_id, each.computed_tokens) for each in reports[0].progress] == [(1, 16), (3, 1)]
    assert len(reports[-1].progress[0].prompt_logprobs) == len(job.prompt) - 1


def test_a_prompt_of_one_token_has_no_logprobs(tiny):
    outcome = tiny.run([Job(0, [1], 2, Sampling(logprobs=1), wants_prompt_logprobs=True)])
    assert (outcome.prompt_logprobs[0], len(outcome.logprobs[0])) == ([], 2)


@pytest.mark.parametrize("wrong", [{"logit_bias": ((288, 1.0),)}, {"logit_bias": ((-1, 1.0),)}, {"logprobs": 289}])
def test_an_id_outside_the_vocabulary_ends_its_job_alone(tiny, wrong):
    outcome = tiny.run([Job(0, PROMPT, 3, Sampling(**wrong)), Job(1, PROMPT, 3)], may_fail=True)
    assert outcome.finishes == {0: Finish.ERROR, 1: Finish.LENGTH}
    assert outcome.errors[0].startswith(*wrong)


def test_a_bias_min_p_and_logprobs_never_wait_for_the_step_before(tiny):
    runner, sampling = tiny.runner(OverlappingRunner), Sampling(1.0, min_p=0.1, logit_bias=((9, 100.0),), logprobs=2)
    logits_state = LogitsState([1, 2, 3], 3, 2)
    with never_waiting():
        first = runner.queue([Chunk(0, [1, 2, 3], 0, [0], sampling, logits_state=logits_state, logprob_rows=2)])
        second = runner.queue([Chunk(0, PENDING, 3, [0], sampling, logits_state=logits_state)])
    assert (first(), second()) == ([[9]], [[9]])
