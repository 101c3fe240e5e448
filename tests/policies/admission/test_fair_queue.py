"""The fair queue with many tenants."""

from random import Random

import pytest

from kvgate.policies.admission.queues.fair import FairQueue
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.contract.model import Terms, TrafficClass
from kvgate.policies.request import Caller, Encoded, Form, Order

CLASS = TrafficClass("any", 4000, 100)


def ticket(tenant, tokens, due_s=0.0):
    form = Form("main", Encoded(range(tokens)), 100)
    order = Order(Caller(tenant, Terms()), CLASS, CLASS.priority, None, form)
    return Ticket(0, order, 0.0, form, due_s=due_s, prefill_s=tokens / 1000)


@pytest.mark.parametrize("tenants", [50, 1500])
def test_the_work_said_to_be_ahead_of_an_arrival_is_what_then_starts_before_it(tenants):
    rng, queue = Random(0), FairQueue()
    for index in range(3 * tenants):
        queue.add(ticket(f"t{rng.randrange(tenants)}", rng.randint(100, 3000), index))
        if index % 3 == 0:
            first = next(iter(queue))
            queue.remove(first)
            queue.charge_start(first)
    assert queue.total() == pytest.approx((len(queue), *(sum(t.prompt_tokens for t in queue) / n for n in (1000, 1))))
    late = ticket(list(queue)[len(queue) // 2].order.caller.tenant, 500, due_s=1e9)
    said = queue.ahead_of(late)
    queue.add(late)
    ahead = list(queue)[: list(queue).index(late)]
    assert said[:2] == pytest.approx((len(ahead), sum(other.prefill_s for other in ahead)), rel=0.12)


@pytest.mark.parametrize("share", [0.05, 0.4, 0.6, 0.95, 2])
def test_the_work_ahead_in_one_tenants_long_line_is_sampled_closely(share):
    rng, queue = Random(0), FairQueue()
    for index in range(2000):
        queue.add(ticket("flood", rng.randint(100, 3000), 10 * index))
    arrival = ticket("flood", 500, 20_000 * share)
    said = queue.ahead_of(arrival)
    queue.add(arrival)
    ahead = list(queue)[: list(queue).index(arrival)]
    assert said[:2] == pytest.approx((len(ahead), sum(other.prefill_s for other in ahead)), rel=0.08)


def test_the_first_and_the_last_waiter_stay_true_through_every_change():
    rng, queue, waiting = Random(0), FairQueue(), []
    for _ in range(1500):
        if len(waiting) < 30 or rng.random() < 0.45:
            waiting.append(ticket(f"t{rng.randrange(20)}", rng.choice([100, 900]), rng.random()))
            waiting[-1].reply_tokens = rng.random()
            queue.add(waiting[-1])
        else:
            queue.remove(gone := waiting.pop(rng.randrange(len(waiting))))
            if rng.random() < 0.3:
                queue.charge_start(gone)
        served = {each: queue.lead_of(each) for each in waiting}
        assert next(iter(queue)) is min(waiting, key=lambda each: (served[each], each.queue_key))
        reach = {each.order.caller.tenant: served[each] for each in waiting}
        for each in waiting:
            reach[each.order.caller.tenant] += each.expected_tokens
        assert queue.last().order.caller.tenant == max(reach, key=reach.get)
