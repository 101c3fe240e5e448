"""The choices of one request are ordinary jobs with one prompt and one cache scope."""

import pytest

from kvgate.engine.scheduling.scheduler import STARVATION_STEPS
from support.runner import expected_output
from support.scheduling import Bench, prompt

CHOICES = 4


def choices_of(tokens, **settings):
    bench = Bench(step_tokens=16, **settings)
    for job_id in range(CHOICES):
        bench.submit(job_id, tokens, 8, scope=b"request")
    return bench


@pytest.mark.parametrize("blocks", [1, 3, 4 * STARVATION_STEPS])
def test_the_full_blocks_are_computed_and_held_once_and_each_choice_has_its_own_last_block(blocks):
    bench, computed = choices_of(tokens := prompt(16 * blocks + 5), total_blocks=blocks + 2 * CHOICES), 0
    while len(bench.times) < CHOICES or not all(bench.times.values()):
        assert bench.scheduler.load().claimed_blocks == blocks + CHOICES
        computed += sum(count for job_id, count in bench.step().items() if not bench.outputs[job_id][1:])
    assert computed == 16 * blocks + 5 * CHOICES
    assert bench.scheduler.load().held_blocks == blocks + CHOICES
    bench.finish()
    assert list(bench.outputs.values()) == [expected_output(tokens, 8)] * CHOICES


def test_a_long_prompt_is_computed_once_when_the_pool_could_hold_it_many_times():
    bench = choices_of(prompt(length := 16 * 4 * STARVATION_STEPS + 5), total_blocks=1024)
    assert sum(sum(plan.values()) for plan in bench.finish()) == length + 5 * (CHOICES - 1) + 7 * CHOICES


def test_waiting_choices_preempt_nothing_for_blocks_that_they_will_share():
    bench = Bench(step_tokens=17, total_blocks=22)
    bench.submit(9, prompt(5, 1), 25, rank=1)
    bench.submit(8, prompt(100, 2), 25, rank=1)
    for _ in range(7):
        bench.step()
    for job_id in range(2):
        bench.submit(job_id, prompt(130), 4, scope=b"request")
    bench.finish()
    assert not bench.preempted


@pytest.mark.parametrize("steps", range(7))
@pytest.mark.parametrize("cancelled", [0, 2])
def test_cancelling_a_choice_at_any_time_costs_the_others_nothing(cancelled, steps):
    bench = choices_of(tokens := prompt(53))
    plans = [bench.step() for _ in range(steps)]
    bench.scheduler.cancel(cancelled)
    plans += bench.finish()
    assert sum(sum(plan.values()) for plan in plans) <= 48 + (5 + 7) * CHOICES
    assert [bench.outputs[job_id] for job_id in bench.ended] == [expected_output(tokens, 8)] * (CHOICES - 1)
