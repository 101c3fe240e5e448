"""Costs that were learned in a slow spell, or from a server that the model fits badly. All in virtual time."""

from itertools import pairwise

import pytest

from kvgate.costs.fit import STALE_AFTER_S, TwoPaceFit
from kvgate.costs.step import StepWork
from kvgate.gateway.backends.upstream.cost_estimator import HostedCostEstimator
from kvgate.gateway.backends.upstream.tracking import InFlightRequest
from support.fronted import Fronted
from support.stepping import COSTS, SteppingServer
from support.virtual import request, traffic_class

CLASSES = {"chat": traffic_class(priority="high", p95_ttft_ms=1300, p95_tpot_ms=150), "any": traffic_class()}
RECOVERS_S = 20


def chats(seconds):
    return [request(at_s + 0.1, "chat", 250, 8) for at_s in range(seconds)]


@pytest.mark.parametrize("limits", [(256, 32), (512, 512)], ids=["together", "in turn"])
@pytest.mark.parametrize(
    ("from_s", "outside", "beside"),
    [(3, 1, []), (3, 0, [request(0, "any", 20, 500)]), (-10, 1, [])],
    ids=["beside other clients", "beside a long reply", "slow when probed"],
)
def test_a_slow_server_gets_few_requests_and_all_of_them_once_it_has_recovered(limits, from_s, outside, beside):
    fronted = Fronted(SteppingServer(*limits), CLASSES)
    fronted.run(beside + chats(30), slowness=lambda now_s: 5 if from_s < now_s < RECOVERS_S else 1, outside=outside)
    trials = [chat for chat in fronted.of_class("chat")[11:RECOVERS_S] if chat.started_s is not None]
    assert 1 <= len(trials) <= 2
    assert all(later.started_s >= earlier.usage.first_token_s + STALE_AFTER_S for earlier, later in pairwise(trials))
    last = fronted.of_class("chat")[RECOVERS_S + 5 :]
    assert fronted.kept(last) == last


def on_a_cpu(work):
    """As llama.cpp was timed with BLAS, which it uses only for a step of 32 rows or more."""
    rows_s = 0.03 + 0.1 * work.rows if work.rows < 32 else 0.2 + 0.005 * work.rows
    return rows_s + 2e-6 * work.prefill_pairs + 1e-4 * work.decode_context


@pytest.mark.parametrize("decode_slowness", [1, 3])
def test_a_cpu_servers_long_prompts_are_priced_neither_by_tiny_ones_nor_by_its_decodes(decode_slowness):
    server = SteppingServer(2048, 2048, on_a_cpu, slots=4)
    fronted = Fronted(server, CLASSES, slots=4)
    fronted.run([request(0, "any", 100, 60)], slowness=lambda now_s: decode_slowness if now_s > 2 else 1)
    costs, long = fronted.estimator.costs, StepWork.of([(0, 1500)])
    assert costs.of_step(long) == pytest.approx(on_a_cpu(long), rel=0.35)
    decode = StepWork.of([(150, 1)])
    assert costs.of_step(decode) == pytest.approx(decode_slowness * on_a_cpu(decode), rel=0.2)


def test_one_quick_reply_after_a_silence_restores_a_hosted_apis_pace():
    def reply(at_s, gap_s):
        estimator.end(InFlightRequest(None, 1, 0, 1, at_s + 10 * gap_s, tokens=11, first_token_s=at_s), failed=False)

    estimator = HostedCostEstimator()
    for at_s in range(40):
        reply(at_s, 0.2)
    assert estimator.costs.step_s == pytest.approx(0.2, rel=0.05)
    reply(45, 0.03)
    assert estimator.costs.step_s == pytest.approx(0.03)


def test_replies_that_speed_up_bring_the_next_trial_forward_and_it_is_believed_at_once():
    fronted = Fronted(SteppingServer(256, 32), CLASSES)
    fronted.run([request(0, "any", 20, 500), *chats(26)], slowness=lambda now_s: 5 if 3 < now_s < RECOVERS_S else 1)
    after = fronted.of_class("chat")[RECOVERS_S + 1 :]
    assert fronted.kept(after) == after
    assert after[1].rulings[0].forecast.ttft_ms < CLASSES["chat"]["p95_ttft_ms"]


def test_a_quick_prompt_does_not_make_replies_cheaper_than_they_were_ever_timed():
    decode, prompt = StepWork.of([(100, 1)]), StepWork.of([(0, 500)])
    fit = TwoPaceFit([(work, COSTS.of_step(work)) for work in (decode, prompt, StepWork.of([(10, 1)] * 8))], now_s=0)
    fit.observe_stretch(prompt, COSTS.of_step(prompt) / 2, began_s=10, now_s=11)
    assert fit.costs.of_step(prompt) == pytest.approx(COSTS.of_step(prompt) / 2, rel=0.1)
    assert fit.costs.of_step(decode) == pytest.approx(COSTS.of_step(decode), rel=0.01)
