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
