"""The real core, proposers and cost fit, on models that take just the time that their costs say."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from random import Random

import pytest

from kvgate.costs.step import StepCosts, StepWork
from kvgate.engine.core import EngineCore
from kvgate.engine.scheduling.job import Job, Urgency
from kvgate.engine.scheduling.plan import work_of
from kvgate.engine.speculation.ngram import NgramProposer
from kvgate.engine.speculation.speculator import SpeculativeRunner
from support.runner import EOS, FakeRunner, expected_output

COSTS = StepCosts(0.02, 1.6e-3, 6e-7, 2e-3, 2e-6)
DRAFT_COSTS = COSTS.at_pace(1 / 5, error=0)
PASSAGE = b"A guess stands only if the model drew that very token, so guessing cannot change a reply."
QUOTING = list(b"[[" + PASSAGE + b"]]")


@dataclass
class Model:
    rig: "Rig"
    runner: FakeRunner
    costs: StepCosts
    accuracy: float = 1.0
    steps: int = 0

    @property
    def capacity(self):
        return self.runner.capacity

    def run(self, plan):
        self.steps += 1
        self.rig.now_s += self.costs.of_step(work_of(plan))
        return [[t if self.rig.rng.random() < self.accuracy else 0 for t in drawn] for drawn in self.runner.run(plan)]


class Rig:
    def __init__(self, ngram=False, draft_accuracy=None, briefly=False, **sizes):
        self.now_s, self.rng = 0.0, Random(0)
        self.outputs, self.times, self.totals = defaultdict(list), defaultdict(list), Counter()
        self.draft = None if draft_accuracy is None else Model(self, FakeRunner(**sizes), DRAFT_COSTS, draft_accuracy)
        target = Model(self, FakeRunner(**sizes), COSTS)
        self.core = EngineCore(SpeculativeRunner(target, ngram, self.draft), lambda: self.now_s)
        self.core.calibrate(briefly=briefly)

    def step(self):
        report = self.core.step()
        self.core.audit()
        self.totals.update(
            draft_tokens=report.draft_tokens, accepted_tokens=report.accepted_tokens, preemptions=report.preemptions
        )
        for progress in report.progress:
            self.outputs[progress.job_id] += progress.tokens
            self.times[progress.job_id] += [self.now_s] * len(progress.tokens)

    def seconds_for(self, jobs):
        started_s = self.now_s
        for job in jobs:
            self.core.submit(job)
        while self.core.busy:
            self.step()
        return self.now_s - started_s


def ordinary(count, max_tokens, **settings):
    return [Job(job_id, [job_id] * 20, max_tokens, **settings) for job_id in range(count)]


def test_a_reply_that_quotes_its_prompt_is_the_same_and_much_faster():
    job = Job(0, QUOTING, 200, stop_tokens=frozenset([EOS]))
    rig = Rig(ngram=True)
    assert rig.seconds_for([job]) < Rig().seconds_for([job]) / 2
    assert rig.outputs[0] == [*PASSAGE, EOS]
    assert len(PASSAGE) / 2 < rig.totals["accepted_tokens"] <= rig.totals["draft_tokens"]


@pytest.mark.parametrize("length", range(40, 48))
def test_a_run_of_accepted_drafts_ends_at_max_tokens_or_at_a_stop_token(length):
    rig = Rig(ngram=True)
    marked = [*PASSAGE[: length - 1], ord("#")]
    stopping = Job(1, [*b"[[", *marked, *PASSAGE[length:], *b"]]"], 200, stop_tokens=frozenset(b"#"))
    rig.seconds_for([Job(0, QUOTING, length), stopping])
    assert rig.outputs == {0: list(PASSAGE[:length]), 1: marked}


def test_a_good_draft_model_speeds_up_an_ordinary_reply():
    rig = Rig(draft_accuracy=0.9)
    assert rig.seconds_for(ordinary(1, 150)) < Rig().seconds_for(ordinary(1, 150)) / 1.4


@pytest.mark.parametrize(("streams", "tokens", "accuracy"), [(1, 400, 0.0), (4, 150, 0.3), (16, 50, 0.7)])
def test_draft_tokens_that_would_not_pay_cost_under_three_percent(streams, tokens, accuracy):
    jobs = ordinary(streams, tokens)
    assert Rig(ngram=True, draft_accuracy=accuracy).seconds_for(jobs) < 1.03 * Rig().seconds_for(jobs)


@pytest.mark.parametrize("streams", [1, 3, 16])
def test_a_slow_search_for_ngrams_rests_while_it_finds_nothing_and_still_finds_a_quotation(streams, monkeypatch):
    rig, propose = Rig(ngram=True), NgramProposer.propose

    def slowly(proposer, slots, *arguments):
        rig.now_s += 0.05 * COSTS.step_s * len(slots)
        propose(proposer, slots, *arguments)

    monkeypatch.setattr(NgramProposer, "propose", slowly)
    jobs = ordinary(streams, 200)
    assert rig.seconds_for(jobs) < 1.01 * Rig().seconds_for(jobs)
    job = Job(99, QUOTING, 200, stop_tokens=frozenset([EOS]))
    assert rig.seconds_for([job]) < Rig().seconds_for([job]) / 1.5


def test_a_brief_calibration_is_enough_to_speed_up_a_quotation():
    rig, job = Rig(ngram=True, briefly=True), Job(0, QUOTING, 200, stop_tokens=frozenset([EOS]))
    assert rig.now_s < 20 * COSTS.step_s
    assert rig.seconds_for([job]) < Rig().seconds_for([job]) / 2


def test_under_load_the_draft_model_does_not_even_read_the_prompts():
    rig = Rig(draft_accuracy=0.9)
    calibration_steps = rig.draft.steps
    for job in ordinary(24, 100):
        rig.core.submit(job)
    for _ in range(40):
        rig.step()
    assert rig.draft.steps == calibration_steps


def test_a_draft_model_that_was_given_up_is_tried_again():
    rig = Rig(draft_accuracy=0.0)
    rig.seconds_for(ordinary(1, 100))
    rig.draft.accuracy = 1.0
    for _ in range(3):
        rig.seconds_for(ordinary(1, 100))
    assert rig.totals["accepted_tokens"] > 50


def test_rejected_drafts_never_cost_a_reply_its_tpot_budget():
    gap_s = 1.1 * COSTS.of_step(StepWork.of([(60, 1)]))
    rig = Rig(draft_accuracy=0.0)
    rig.seconds_for(ordinary(1, 60, urgency=Urgency(token_gap_s=gap_s)))
    first_s, *rest = rig.times[0]
    assert rig.totals["draft_tokens"]
    assert max((at_s - first_s) / count for count, at_s in enumerate(rest, 1)) <= gap_s


def test_the_costs_that_the_gateway_sees_stay_those_of_plain_steps():
    rig = Rig(ngram=True, draft_accuracy=0.9)
    for streams in (1, 3, 1):
        rig.seconds_for(ordinary(streams, 150))
    assert rig.totals["accepted_tokens"] > 300
    for chunks in ([(100, 1)], [(200, 1)] * 16, [(0, 64)]):
        assert rig.core.costs.of_step(StepWork.of(chunks)) == pytest.approx(COSTS.of_step(StepWork.of(chunks)), 0.03)


def test_both_models_read_only_their_own_kv_through_preemptions_cancels_and_shared_prefixes():
    rig, rng = Rig(ngram=True, draft_accuracy=0.85, total_blocks=10), Random(1)
    jobs, cancelled, stem = [], set(), [7] * 20
    while len(jobs) < 80 or rig.core.busy:
        if len(jobs) < 80 and rng.random() < 0.06:
            prompt = [*stem[: rng.randint(0, 60)], rng.randrange(90)]
            jobs.append(Job(len(jobs), prompt, rng.randint(1, 80), cache_scope=b"a", urgency=Urgency(rng.randrange(3))))
            rig.core.submit(jobs[-1])
            stem = prompt + expected_output(prompt, 60)
        if jobs and rng.random() < 0.005:
            cancelled.add(jobs[-1].id)
            rig.core.cancel(jobs[-1].id)
        rig.step()
    for job in jobs:
        length = len(rig.outputs[job.id]) if job.id in cancelled else job.max_tokens
        assert rig.outputs[job.id] == expected_output(job.prompt, length)
    assert rig.totals["preemptions"] > 5
    assert rig.totals["draft_tokens"] > rig.totals["accepted_tokens"] > 500
