"""Steps that run out of memory, after they have written their KV."""

import mmap
import weakref
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import pytest
import torch

from kvgate.engine.core import EngineCore
from kvgate.engine.execution.devices import StepLimits
from kvgate.engine.runner import OverlappingRunner
from kvgate.engine.scheduling.job import Job, Sampling
from kvgate.engine.scheduling.oom_retry import NO_MEMORY, if_memory_allows
from kvgate.engine.speculation.speculator import SpeculativeRunner
from support.checkpoints import write_checkpoint
from support.decoders import load, run_jobs
from support.runner import FakeRunner, expected_logprob, expected_output
from support.scheduling import prompt

JOBS = [Job(job_id, prompt(20 + 9 * job_id, job_id % 2), 12, cache_scope=b"a") for job_id in range(6)]
EXPECTED = {job.id: expected_output(job.prompt, job.max_tokens) for job in JOBS}


def rows(plan):
    return sum(len(chunk.tokens) + len(chunk.draft_tokens) for chunk in plan)


@dataclass
class Cramped(FakeRunner):
    fits: object = lambda plan: True
    ooms: int = 0
    busy_s: float = 0.0

    def run(self, plan):
        results = super().run(plan)
        self.busy_s += 0.02 + 0.001 * rows(plan)
        if not self.fits(plan):
            self.ooms += 1
            raise MemoryError
        return results


def device_allocation():
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    "allocate",
    [device_allocation, lambda: torch.empty(2**58), lambda: np.empty(2**58), lambda: mmap.mmap(-1, 2**60)],
    ids=["device", "torch", "numpy", "mmap"],
)
def test_each_allocator_s_refusal_is_out_of_memory(allocate):
    assert if_memory_allows(allocate) is None


def test_another_error_is_not():
    with pytest.raises(RuntimeError, match="negative"):
        if_memory_allows(lambda: torch.empty(-1))


@pytest.mark.parametrize("most_rows", [1, 5, 40])
def test_a_step_that_is_too_large_runs_in_parts_and_changes_no_reply_or_logprob(most_rows, caplog):
    runner = Cramped(fits=lambda plan: rows(plan) <= most_rows)
    outcome = run_jobs(EngineCore(runner), [replace(job, wants_prompt_logprobs=job.id == 3) for job in JOBS])
    assert outcome.tokens == EXPECTED
    assert outcome.prompt_logprobs[3] == [expected_logprob(token, 0) for token in JOBS[3].prompt[1:]]
    assert caplog.text.count("ran out of memory") == 1


@pytest.mark.parametrize("position", [40, 70], ids=["in its prompt", "in its reply"])
def test_only_the_job_that_cannot_run_alone_fails(position):
    def fits(plan):
        return not any(chunk.job_id == 5 and chunk.start + len(chunk.tokens) > position for chunk in plan)

    core = EngineCore(Cramped(fits=fits))
    outcome = run_jobs(core, JOBS, may_fail=True)
    assert outcome.errors == {5: NO_MEMORY}
    assert outcome.tokens == EXPECTED | {5: EXPECTED[5][: max(0, position + 1 - len(JOBS[5].prompt))]}
    assert run_jobs(core, [replace(JOBS[5], id=6)]).tokens == {6: EXPECTED[5]}  # from what it left in the cache


def test_an_engine_that_can_run_nothing_gives_up_so_that_it_is_restarted():
    with pytest.raises(MemoryError):
        run_jobs(EngineCore(Cramped(fits=lambda plan: False)), JOBS)


def test_a_failed_try_s_tensors_are_freed_before_the_next():
    tried = []

    def fits(plan):
        assert not any(tensor() is not None for tensor in tried)
        if rows(plan) > 8:
            tried.append(weakref.ref(activations := torch.empty(1)))
            raise MemoryError(len(activations))
        return True

    assert run_jobs(EngineCore(Cramped(fits=fits)), JOBS).tokens == EXPECTED
    assert tried


@pytest.mark.parametrize("short", ["target", "draft"])
def test_draft_tokens_are_given_up_before_a_job_is(short):
    runners = {"target": Cramped(), "draft": Cramped()}
    target, draft = runners.values()
    core = EngineCore(SpeculativeRunner(target, draft=draft), lambda: target.busy_s + draft.busy_s / 10)
    core.calibrate()
    runners[short].fits = lambda plan: short == "target" and not any(chunk.draft_tokens for chunk in plan)
    outcome = run_jobs(core, JOBS[:1])
    assert (outcome.tokens, outcome.accepted_tokens) == ({0: EXPECTED[0]}, 0)
    assert runners[short].ooms


def test_overlapped_steps_of_a_real_model_draw_the_same_tokens_through_oom_errors(tmp_path, monkeypatch):
    config, decoder = load("cpu", write_checkpoint(tmp_path))
    samplings = Sampling(), Sampling(1.0, seed=1, frequency_penalty=0.5), Sampling(0.8, logprobs=2)
    stops = frozenset(range(100, 106))
    jobs = [Job(i, list(b"Once upon a time, in a land"[i:]), 40, samplings[i % 3], stops, b"a") for i in range(8)]
    expected = run_jobs(EngineCore(OverlappingRunner(config, decoder, 64)), jobs)
    forward, rng, behind_another = decoder.forward, Random(0), []

    def cramped(batch, tokens=None):
        logits = forward(batch, tokens)
        if len(batch.tokens) > 1 and rng.random() < 0.4:
            behind_another.append(tokens is not None)
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(decoder, "forward", cramped)
    found = run_jobs(EngineCore(OverlappingRunner(config, decoder, 7, StepLimits(11, 8))), jobs)
    assert (found.tokens, found.logprobs) == (expected.tokens, expected.logprobs)
    assert sum(behind_another) > 5
    assert found.preemptions
