"""`min_tokens` and the thinking budget, in each of the ways that a step may be run."""

import re
from dataclasses import replace

import pytest

from kvgate.engine.arguments import grammar_of
from kvgate.engine.sampling import grammars
from kvgate.engine.scheduling.job import FREE_TEXT, Job, Sampling
from kvgate.engine.scheduling.report import Finish
from kvgate.engine.thinking import Part, ThinkingState, ThinkingTags
from support.runner import EOS
from support.sampling import WAYS

THINKING = ThinkingState(ThinkingTags("<think>", "</think>"), Part.THINKING)


def eager_job(job_id, max_tokens=60, **settings):
    """It stops as soon as it may."""
    sampling = Sampling(1.0, seed=job_id, logit_bias=((EOS, 100.0),))
    return Job(job_id, list(b"Tell me"), max_tokens, sampling, frozenset({EOS}), **settings)


@pytest.mark.parametrize("way", WAYS)
def test_a_reply_stops_just_after_its_min_tokens_however_it_is_run(tiny, way):
    jobs = [eager_job(job_id, min_tokens=least) for job_id, least in enumerate([40, 41, 42, 43, 44, 1, 0])]
    jobs.append(eager_job(7, 5, min_tokens=9))
    replies = tiny.run(jobs).tokens
    assert [reply.index(EOS) for reply in map(replies.get, range(7))] == [40, 41, 42, 43, 44, 1, 0]
    outcome = tiny.run_another_way(way, jobs, replies)
    assert (outcome.tokens, outcome.finishes[7]) == (replies, Finish.LENGTH)


def test_a_grammar_that_is_complete_ends_a_reply_before_its_min_tokens(tiny):
    job = eager_job(0, min_tokens=5, grammar=grammar_of({"regex": "a+"}))
    outcome = tiny.run([job, replace(job, id=1, grammar=grammar_of({"regex": "a{1,3}"}))])
    assert outcome.tokens == {0: [*b"aaaaa", EOS], 1: list(b"aaa")}


@pytest.mark.parametrize("way", WAYS)
def test_thinking_ends_at_its_budget_and_the_grammar_follows_however_it_is_run(tiny, way, monkeypatch):
    grammar = grammar_of({"regex": "[a-f]{12}"})
    jobs = [eager_job(job_id, grammar=grammar, thinking=THINKING, thinking_budget=9 * job_id) for job_id in range(5)]
    jobs.append(eager_job(5, grammar=FREE_TEXT, thinking=THINKING, thinking_budget=20, min_tokens=40))
    jobs = [replace(job, max_tokens=70) for job in jobs]
    replies = tiny.run(jobs).tokens
    for job in jobs:
        rest = bytes(token for token in replies[job.id][job.thinking_budget :] if token < 256)
        assert re.fullmatch(rb"</think>\n{0,2}[a-f]{12}" if job.grammar else rb"(?s)</think>.+", rest)
    monkeypatch.setattr(grammars, "LEAST_SHARED_OUT", 2)
    assert tiny.run_another_way(way, jobs, replies).tokens == replies
