from random import Random

import pytest

from kvgate.costs.fit import CostFit
from kvgate.costs.step import StepCosts, StepWork

TRUTH = StepCosts(0.012, 1.6e-3, 6e-7, 2e-3, 3e-6)
PROBES = [StepWork.of(chunks) for chunks in ([(1500, 100)], [(0, 60), (90, 1)], [(1800, 1)] * 6, [(50, 1)] * 12)]


def steps(rng):
    while True:
        decodes = [(rng.randrange(2000), 1) for _ in range(rng.randrange(1, 10))]
        yield StepWork.of(decodes + [(rng.randrange(2000), rng.randrange(2, 120))] * rng.randrange(2))


def calibrated(costs):
    source = steps(Random(0))
    return CostFit([(work, costs.of_step(work)) for work, _ in zip(source, range(20), strict=False)])


def observe(fit, seconds, slowdown=1.0, noise=0.0):
    rng = Random(1)
    for work in steps(rng):
        step_s = slowdown * TRUTH.of_step(work) * rng.lognormvariate(0, noise)
        fit.observe(work, step_s)
        if (seconds := seconds - step_s) <= 0:
            return


def assert_predicts(fit, slowdown, within):
    for work in PROBES:
        assert fit.costs.of_step(work) == pytest.approx(slowdown * TRUTH.of_step(work), rel=within)


def test_calibration_recovers_the_costs():
    assert_predicts(calibrated(TRUTH), 1, within=0.02)


def test_real_steps_correct_a_calibration_that_missed_the_cost_of_context():
    fit = calibrated(StepCosts(0.012, 1.6e-3, 1e-7, 2e-3, 1e-6))
    observe(fit, 120, noise=0.1)
    assert_predicts(fit, 1, within=0.12)


def test_it_follows_a_machine_that_halves_in_speed_within_seconds_and_back():
    fit = calibrated(TRUTH)
    observe(fit, 60)
    observe(fit, 4, slowdown=2)
    assert_predicts(fit, 2, within=0.1)
    assert fit.costs.error > 0.05
    observe(fit, 5)
    assert_predicts(fit, 1, within=0.1)


def test_its_error_is_the_noise_that_it_cannot_explain():
    quiet, noisy = calibrated(TRUTH), calibrated(TRUTH)
    observe(quiet, 30)
    observe(noisy, 30, noise=0.2)
    assert quiet.costs.error < 0.01
    assert 0.1 < noisy.costs.error < 0.25


def test_one_frozen_step_teaches_little():
    fit = calibrated(TRUTH)
    fit.observe(PROBES[3], 30.0)
    assert_predicts(fit, 1, within=0.25)


@pytest.mark.parametrize("start", [0, 700, 8000])
def test_prefill_within_gives_the_largest_chunk_that_fits(start):
    count = TRUTH.prefill_within(0.2, start, 5000)
    assert TRUTH.of_prefill(start, count) <= 0.2 < TRUTH.of_prefill(start, count + 1)
    assert TRUTH.prefill_within(-1, start, 5000) == 0
    assert TRUTH.prefill_within(1e9, start, 5000) == 5000
