"""Planning where a step's time is not linear in its work, and where its rows are padded."""

from dataclasses import replace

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
