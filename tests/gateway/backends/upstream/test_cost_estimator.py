"""Learning a server's speed and habits from when its tokens come, against a model of one on a virtual clock."""

import asyncio
from dataclasses import replace
from functools import partial
from random import Random
from statistics import fmean

import pytest

from kvgate.costs.step import StepCosts, StepWork
from kvgate.gateway.backends.clock import AwakeClock
from kvgate.gateway.backends.upstream.cost_estimator import StepCostEstimator
from kvgate.gateway.backends.upstream.replica import UpstreamReplica
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.stream import StreamParser
from kvgate.policies.admission.replica_load import PrefillOrder
from support.stepping import COSTS, SteppingServer

TYPICAL_STEPS = [StepWork.of([(300, 1)] * 4), StepWork.of([(200, 64), (300, 1), (300, 1)])]


def ratios(costs, slowness=1):
    return [costs.of_step(work) / (slowness * COSTS.of_step(work)) for work in TYPICAL_STEPS]


@pytest.mark.parametrize(
    ("limits", "order", "chunk_tokens"),
    [
        ((64, 20), PrefillOrder.TOGETHER, 20),
        ((128, 128), PrefillOrder.IN_TURN, 128),
        ((2048, 2048), PrefillOrder.IN_TURN, 2048),
    ],
)
def test_the_probe_finds_how_a_server_divides_prefills_and_what_steps_cost(limits, order, chunk_tokens):
    habits = asyncio.run(SteppingServer(*limits).probed())
    assert (habits.prefill_order, habits.chunk_tokens) == (order, pytest.approx(chunk_tokens, rel=0.25))
    assert ratios(StepCostEstimator(habits, 0).costs) == pytest.approx([1, 1], rel=0.2)


def test_the_probe_prices_a_full_step_when_a_small_chunk_hides_behind_reading_the_weights():
    def time_of(work):
        return max(0.035, 0.002 * (work.prefill_tokens + work.decodes))

    costs = StepCostEstimator(asyncio.run(SteppingServer(64, 20, time_of).probed()), 0).costs
    full = StepWork.of([(100, 20)] * 3 + [(100, 1)] * 4)
    assert costs.of_step(full) == pytest.approx(time_of(full), rel=0.3)


@pytest.mark.parametrize(
    "is_read",
    [
        lambda call, tokens: len(call.prompt) != 32,
        lambda call, tokens: tokens < 3,
        lambda call, tokens: tokens % 4 == 0,
        lambda call, tokens: False,
    ],
    ids=["one reply", "the end of each", "in fours", "every reply"],
)
def test_the_probe_is_not_fooled_by_tokens_that_are_read_in_a_clump(is_read):
    server = SteppingServer(2048, 2048)
    server.is_read = is_read
    assert ratios(StepCostEstimator(asyncio.run(server.probed()), 0).costs) == pytest.approx([1, 1], rel=0.2)


def test_the_probe_is_not_fooled_by_a_clump_whose_reading_is_interrupted():
    class Interrupted(SteppingServer):
        async def generate(self, call, on_news):
            def read():
                on_news()
                self.now_s += 0.012 * (call.parser.tokens == 4)

            await super().generate(call, read)

    server = Interrupted(2048, 2048, slots=1)
    server.is_read = lambda call, tokens: False
    costs, reply = StepCostEstimator(asyncio.run(server.probed()), 0).costs, StepWork.of([(300, 1)])
    assert costs.of_step(reply) == pytest.approx(COSTS.of_step(reply), rel=0.2)


class Deaf:
    def backend_reported(self, name, report, replica):
        pass


@pytest.mark.parametrize("limits", [(256, 20), (2048, 2048)])
def test_the_costs_follow_a_server_that_becomes_twice_as_slow_and_then_recovers(limits):
    async def run():
        server, rng, seen, found = SteppingServer(*limits), Random(1), [], []
        replica = UpstreamReplica("main", "r", server, Deaf(), AwakeClock(lambda: server.now_s), lambda *_: None, None)
        replica.estimator = StepCostEstimator(await server.probed(), server.now_s)

        def keep_busy(until_s):
            if len(replica.in_flight.requests) < 4:
                prompt, count = (1,) * rng.randrange(50, 500), rng.randrange(10, 60)
                replica.submit(
                    UpstreamRequest(rng.getrandbits(60), prompt, count, prompt_input=prompt, parser=StreamParser(count))
                )
            seen.append(ratios(replica.estimator.costs, server.slowness))
            return server.now_s > until_s

        for server.slowness in (2, 1):
            for seconds in (10, 20):  # to learn, and then to be judged
                seen.clear()
                await server.step_until(partial(keep_busy, server.now_s + seconds))
            found += map(fmean, zip(*seen, strict=True))
        await replica.close()
        return found

    assert asyncio.run(run()) == pytest.approx([1] * 4, rel=0.25)


def test_time_spent_on_images_does_not_make_a_server_look_slow():
    async def run():
        server, rng = SteppingServer(2048, 2048), Random(1)
        replica = UpstreamReplica("main", "r", server, Deaf(), AwakeClock(lambda: server.now_s), lambda *_: None, None)
        replica.estimator = StepCostEstimator(await server.probed(), server.now_s)

        def keep_busy(until_s):
            if not replica.in_flight.requests:
                job = rng.getrandbits(60), (1,) * 300, 20
                replica.submit(UpstreamRequest(*job, prompt_input="", parser=StreamParser(20), has_media=True))
            server.slowness = 10 if replica.in_flight.prefilling else 1
            return server.now_s > until_s

        await server.step_until(partial(keep_busy, server.now_s + 60))
        await replica.close()
        return ratios(replica.estimator.costs)

    assert asyncio.run(run()) == pytest.approx([1, 1], rel=0.25)


FAST = StepCosts(0.006, 0.0001, 2e-9, 0.0001, 3e-8)
REPLY, PROMPT = StepWork.of([(300, 1)]), StepWork.of([(0, 500)])


def costs_after(requests, true, probed, at_once=1, slowness=lambda ended, is_prefilling: 1):
    """Once that many requests have ended, on a server whose probe found the costs `probed`."""

    async def run():
        server, rng, sent = SteppingServer(2048, 2048, lambda work: true.of_step(work) * pace()), Random(1), []
        replica = UpstreamReplica("main", "r", server, Deaf(), AwakeClock(lambda: server.now_s), lambda *_: None, None)

        def ended():
            return len(sent) - len(replica.in_flight.requests)

        def pace():
            return slowness(ended(), bool(replica.in_flight.prefilling))

        def keep_busy():
            if len(replica.in_flight.requests) < at_once:
                prompt, count = (1,) * rng.randrange(150, 500), rng.randrange(20, 60)
                sent.append(UpstreamRequest(len(sent), prompt, count, prompt_input=prompt, parser=StreamParser(count)))
                replica.submit(sent[-1])
            return ended() >= requests

        traits = await SteppingServer(2048, 2048, true.of_step).probed()
        samples = [(work, probed.of_step(work)) for work, _ in traits.samples]
        replica.estimator = StepCostEstimator(replace(traits, samples=samples), server.now_s)
        await server.step_until(keep_busy)
        await replica.close()
        return [replica.estimator.costs.of_step(work) / true.of_step(work) for work in (REPLY, PROMPT)]

    return asyncio.run(run())


@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.parametrize(
    ("true", "of_prompts", "of_replies"),
    [(COSTS, 1, 0.01), (FAST, 1, 100), (FAST, 100, 1), (FAST, 100, 100)],
)
def test_a_few_requests_correct_a_probe_that_was_a_hundred_times_off(true, of_prompts, of_replies, at_once):
    found = costs_after(6, true, true.at_paces(of_prompts, of_replies, 0), at_once)
    assert all(0.5 < ratio < 2 for ratio in found), found


def test_first_tokens_that_are_held_back_do_not_overturn_the_price_of_prompts():
    def slowness(ended, is_prefilling):
        return 20 if is_prefilling else 1

    assert costs_after(4, FAST, FAST, slowness=slowness)[1] < 3


def test_one_stalled_request_does_not_overturn_a_good_probe():
    def slowness(ended, is_prefilling):
        return 100 if ended == 1 and is_prefilling else 1

    assert all(0.5 < ratio < 2 for ratio in costs_after(4, COSTS, COSTS, slowness=slowness))


def test_prompts_that_an_older_cache_made_quick_are_dear_again_after_one_that_it_lacks():
    def slowness(ended, is_prefilling):
        return 0.1 if ended < 4 and is_prefilling else 1

    assert costs_after(4, COSTS, COSTS, slowness=slowness)[1] < 0.2
    assert all(0.5 < ratio < 2 for ratio in costs_after(5, COSTS, COSTS, slowness=slowness))
