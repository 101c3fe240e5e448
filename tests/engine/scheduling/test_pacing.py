"""How far a prefill may slow the running replies. A step of one decode takes 12 ms, and a prompt token 1 ms."""

from itertools import pairwise

import pytest

from kvgate.costs.pacing import Overdraft
from support.scheduling import Bench, prompt

GAP_S = 0.05
REPLY, PROMPT = 1, 2


def replying(tokens=40, **urgency):
    bench = Bench(step_tokens=512)
    bench.submit(REPLY, prompt(5), tokens, token_gap_s=GAP_S, **urgency)
    bench.step()
    return bench


def lags_s(bench):
    """How far behind its TPOT budget the reply was at each token."""
    times = bench.times[REPLY]
    return [at_s - times[0] - gaps * GAP_S for gaps, at_s in enumerate(times)]


def test_a_reply_borrows_until_the_length_that_it_is_trusted_to_reach_and_repays_by_then():
    bench = replying(tokens=20, least_tokens=12)
    bench.submit(PROMPT, prompt(1000, 1))
    bench.finish()
    lags = lags_s(bench)
    assert lags[1] == pytest.approx(10 * (GAP_S - 0.012) / 2, abs=0.002)  # half of what ten more steps could save
    assert all(later < earlier for earlier, later in pairwise(lags[1:11]))
    assert all(-0.002 < lag_s < 1e-9 for lag_s in lags[11:])


@pytest.mark.parametrize("usual_s", [0.0, 0.2])
def test_a_prefill_puts_a_reply_behind_by_its_overdraft_and_no_more(usual_s):
    bench = replying()
    bench.submit(PROMPT, prompt(600, 1), 1, overdraft=Overdraft(usual_s))
    bench.finish()
    assert max(lags_s(bench)) == pytest.approx(usual_s, abs=0.002)
    assert lags_s(bench)[-1] < 0


def test_an_overdraft_below_zero_leaves_the_reply_that_much_slack():
    bench = replying(tokens=20)
    bench.submit(PROMPT, prompt(1000, 1), overdraft=Overdraft(-0.1))
    bench.finish()
    assert lags_s(bench)[-1] == pytest.approx(-0.1, abs=0.002)


@pytest.mark.parametrize(
    ("due_in_s", "max_prefill_s", "is_last_chance"),
    [(0.2, 0.2, True), (0.1, 0.2, False), (1.0, 0.2, False), (0.2, 0.1, False)],
    ids=["just in time", "late anyway", "time to spare", "too long for one step"],
)
def test_the_last_chance_is_only_for_a_prompt_that_this_step_would_save(due_in_s, max_prefill_s, is_last_chance):
    bench = replying()
    due_s, overdraft = bench.now_s + due_in_s, Overdraft(last_chance_s=0.5)
    bench.submit(PROMPT, prompt(150, 1), due_s=due_s, max_prefill_s=max_prefill_s, overdraft=overdraft)
    assert bench.step()[PROMPT] in ((150,) if is_last_chance else (37, 38))


@pytest.mark.parametrize(("rank", "tokens"), [(0, 150), (1, 19), (2, 0)], ids=["higher", "same", "lower"])
def test_a_reply_that_is_behind_shares_its_catching_up_only_with_its_own_priority(rank, tokens):
    bench = replying(rank=1)
    bench.now_s += 1.0
    bench.submit(PROMPT, prompt(150, 1), rank=rank)
    assert bench.step().get(PROMPT, 0) == pytest.approx(tokens, rel=0.06)
