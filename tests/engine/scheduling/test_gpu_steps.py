"""Planning where a step's time is not linear in its work, and where its rows are padded."""

from dataclasses import replace

import pytest

from kvgate.costs.step import StepCosts
from support.scheduling import Bench, prompt

DENSE = StepCosts(0.006, 2e-5, 1e-9, 3e-5, 4e-8)
MIXTURE = replace(DENSE, bends=((4, 0.004), (48, 0.018)))
ROOMY = {"step_tokens": 2048, "total_blocks": 1024, "context_tokens": 8192}


def beside_a_reply(bench, gap_s, tokens=3000, **urgency):
    """The chunks of a prompt that arrives beside it, and the reply's mean gap."""
    bench.submit(0, prompt(8), 40, token_gap_s=gap_s)
    bench.step()
    bench.submit(1, prompt(tokens, salt=1), 1, **urgency)
    plans = bench.finish()
    times = bench.times[0]
    return [plan[1] for plan in plans if 1 in plan and 0 in plan], (times[-1] - times[0]) / (len(times) - 1)


def test_a_chunk_that_is_cut_ends_where_a_bucket_does():
    buckets = (64, 128, 256, 384, 512, 1024)
    chunks, gap_s = beside_a_reply(Bench(DENSE, buckets, **ROOMY), 0.012)
    assert sum(chunks) == 3000
    assert {count + 1 for count in chunks[:-1]} <= set(buckets)
    assert gap_s <= 0.012


def test_where_any_chunk_has_every_expert_read_slack_is_banked_for_large_ones():
    chunks, gap_s = beside_a_reply(Bench(MIXTURE, **ROOMY), 0.015)
    assert sum(chunks) == 3000
    assert min(chunks[:-1]) > 500
    assert gap_s <= 0.015


def test_a_launch_floor_above_the_pace_is_paid_from_banked_slack():
    chunks, gap_s = beside_a_reply(Bench(replace(DENSE, prefill_floor_s=0.02), **ROOMY), 0.012)
    assert sum(chunks) == 3000
    assert gap_s <= 0.012


def test_a_context_on_which_any_chunk_outlasts_the_bound_still_gets_full_chunks():
    costs = replace(DENSE, chunk_context_s=1e-5)
    chunks, _ = beside_a_reply(Bench(costs, **ROOMY), 1.0, max_prefill_s=0.01)
    assert sum(chunks) == 3000


def test_the_batch_lanes_decodes_come_before_the_chunks():
    bench = Bench(DENSE, **ROOMY)
    bench.submit(0, prompt(8), 40, background=True)
    bench.step()
    bench.submit(1, prompt(100, salt=1))
    assert list(bench.step().items()) == [(0, 1), (1, 100)]


def first_token_s(costs, lane_replies, gap_s, **urgency):
    """Of a long prompt that arrives beside one live reply."""
    bench = Bench(costs, step_sequences=128, **ROOMY)
    for job in range(2, 2 + lane_replies):
        bench.submit(job, prompt(4, salt=job), 100, background=True)
    bench.step()
    bench.submit(0, prompt(8), 100, token_gap_s=gap_s)
    bench.step()
    bench.submit(1, prompt(3000, salt=1), 1, **urgency)
    submitted_s = bench.now_s
    bench.finish()
    return bench.times[1][0] - submitted_s


@pytest.mark.parametrize(
    ("costs", "gap_s", "urgency"),
    [
        pytest.param(replace(DENSE, decode_s=2e-4), 1.0, {"max_prefill_s": 0.01}, id="cut by its bound"),
        pytest.param(MIXTURE, 0.015, {}, id="banking slack for the experts"),
        pytest.param(replace(DENSE, prefill_floor_s=0.02, decode_s=2e-4), 0.012, {}, id="banking slack for a floor"),
    ],
)
def test_the_batch_lane_takes_no_time_from_a_live_prompt(costs, gap_s, urgency):
    assert first_token_s(costs, 100, gap_s, **urgency) < 1.25 * first_token_s(costs, 0, gap_s, **urgency)


def test_a_bound_that_reaches_no_bucket_still_gets_a_chunk_in_every_step():
    bench = Bench(DENSE, (1, 256, 512), **ROOMY)
    chunks, _ = beside_a_reply(bench, 1.0, tokens=1000, max_prefill_s=0.002)
    assert sum(chunks) == 1000
