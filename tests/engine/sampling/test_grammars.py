import json
import re
import sys
import threading
from dataclasses import replace

import jsonschema
import pytest
from llguidance import LLMatcher

from kvgate.engine.arguments import grammar_of
from kvgate.engine.core import EngineCore
from kvgate.engine.sampling import grammars
from kvgate.engine.scheduling.job import Job, Sampling
from kvgate.engine.scheduling.report import Finish
from kvgate.engine.text.tokenizer import Tokenizer
from support.decoders import run_jobs
from support.runner import EOS, FakeRunner
from support.sampling import WAYS

SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "integer", "minimum": 10, "maximum": 99}, "tag": {"enum": ["é", "yes", None]}},
    "required": ["id", "tag"],
    "additionalProperties": False,
}
PATTERNS = ["[a-f]{30}-[0-9]{3}", "(ab|cd){10,16}", "é{12}[xyz]+"]


def job_for(job_id, pattern, max_tokens=60, **settings):
    grammar = pattern and grammar_of({"regex": pattern})
    job = Job(job_id, list(b"Tell me"), max_tokens, Sampling(1.0, seed=job_id), frozenset({EOS}), grammar=grammar)
    return replace(job, **settings)


def text_of(tokens):
    return bytes(token for token in tokens if token != EOS).decode()


@pytest.mark.parametrize("way", WAYS)
def test_replies_fit_their_grammars_and_are_the_same_however_they_are_run(tiny, way, monkeypatch):
    jobs = [job_for(index, pattern) for index, pattern in enumerate([*PATTERNS, None, *PATTERNS])]
    jobs[4] = replace(jobs[4], sampling=Sampling(logprobs=2, frequency_penalty=1.0, logit_bias=((ord("z"), 100.0),)))
    jobs.append(job_for(7, None, 120, grammar=grammar_of({"json": SCHEMA})))
    alone = tiny.run_alone(jobs, way)
    for job_id, pattern in enumerate([*PATTERNS, None, *PATTERNS]):
        assert pattern is None or re.fullmatch(pattern, text_of(alone.tokens[job_id]))
    jsonschema.validate(json.loads(text_of(alone.tokens[7])), SCHEMA)

    monkeypatch.setattr(grammars, "LEAST_SHARED_OUT", 2)
    outcome = tiny.run_another_way(way, jobs, alone.tokens)
    assert (outcome.tokens, outcome.finishes, outcome.logprobs) == (alone.tokens, alone.finishes, alone.logprobs)


def test_a_grammar_that_cannot_take_a_draft_token_back_gives_the_same_reply(tiny):
    grammar = LLMatcher.grammar_from_lark('start: word "!" word\nword[max_tokens=20]: /[a-z]+/')
    jobs = [job_for(0, None, grammar=grammar), job_for(1, None)]
    alone = tiny.run_alone(jobs)
    assert tiny.run_another_way("speculating", jobs, alone.tokens).tokens == alone.tokens


@pytest.mark.parametrize(("max_tokens", "finish"), [(2, Finish.LENGTH), (3, Finish.STOP), (9, Finish.STOP)])
def test_a_reply_stops_with_the_token_that_completes_it_and_needs_no_stop_token(tiny, max_tokens, finish):
    outcome = tiny.run([job_for(0, "abc", max_tokens, stop_tokens=frozenset())])
    assert (text_of(outcome.tokens[0]), outcome.finishes[0]) == ("abc"[:max_tokens], finish)


def test_a_stop_token_ends_a_reply_only_where_the_grammar_could(tiny):
    eager = Sampling(logit_bias=((EOS, 50.0), (ord(";"), 100.0)))
    job = job_for(0, "a;b;(c;)*", sampling=eager, stop_tokens=frozenset({EOS, ord(";")}))
    outcome = tiny.run([job, replace(job, id=1, stop_tokens=frozenset())])
    assert outcome.tokens == {0: list(b"a;b;"), 1: [*b"a;b;", EOS]}
    assert set(outcome.finishes.values()) == {Finish.STOP}


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ("start: missing", "does not compile"),
        ('start: "ab" loop\nloop: "c" loop2\nloop2: loop2 "d"', "allows no token here"),
    ],
)
def test_a_grammar_that_fails_ends_its_job_alone(tiny, grammar, message):
    jobs = [job_for(0, None, grammar=LLMatcher.grammar_from_lark(grammar)), job_for(1, "[ab]{9}")]
    outcome = tiny.run(jobs, may_fail=True)
    assert outcome.finishes == {0: Finish.ERROR, 1: Finish.STOP}
    assert re.search(message, outcome.errors[0])


def test_without_llguidance_only_jobs_with_a_grammar_fail(tiny, monkeypatch):
    jobs = [job_for(0, "abc"), job_for(1, None, 3)]
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert tiny.run(jobs, may_fail=True).errors == {
        0: "structured output needs the llguidance package, which is not installed"
    }


def test_other_jobs_run_while_a_grammar_compiles(tiny, monkeypatch):
    release = threading.Event()
    slow = grammars.GrammarCompiler(lambda: release.wait(60) and Tokenizer(tiny.folder).for_grammars(258))
    monkeypatch.setattr("support.runner.byte_grammars", lambda _: slow)
    core = EngineCore(FakeRunner())
    for job in (job_for(0, "abc"), job_for(1, None, 3), job_for(2, "abc")):
        core.submit(job)
    assert [[each.job_id for each in core.step().progress] for _ in range(4)] == [[1], [1], [1], []]
    core.cancel(2)
    release.set()
    assert run_jobs(core, []).tokens == {0: list(b"abc")}


def test_the_cache_keeps_the_latest_grammars_within_its_count_and_size(tiny, monkeypatch):
    monkeypatch.setattr(grammars, "CACHED_GRAMMARS", 2)
    cache = grammars.GrammarCompiler(lambda: Tokenizer(tiny.folder).for_grammars(258))
    a, b, c = (grammar_of({"regex": letter}) for letter in "abc")
    first_a, first_b = cache.compile(a), cache.compile(b)
    assert cache.compile(a) is first_a
    cache.compile(c)
    assert cache.compile(a) is first_a
    assert cache.compile(b) is not first_b
    monkeypatch.setattr(grammars, "CACHED_CHARACTERS", len(a))
    cache.compile(b)
    assert cache.compile(a) is not first_a
