"""Ordering between gateways that share a backend."""

from dataclasses import replace
from random import Random

from kvgate.policies.admission.fair_queue import FairQueue
from kvgate.policies.admission.peers import PeerWaiter
from support.virtual import request, simulation_of, traffic_class

CLASSES = {name: traffic_class(priority=name) for name in ("high", "low")}


def admission_of(simulation, name, tenant):
    return simulation.dispatcher.preview(simulation.classify(request(0, name, tenant=tenant)))


def test_some_gateway_always_goes_however_much_their_counts_disagree():
    simulation, random, yielded = simulation_of(CLASSES), Random(0), 0
    for _ in range(300):
        peers, leads = [], []
        for _ in range(random.randint(2, 5)):
            admission, queue = admission_of(simulation, random.choice([*CLASSES]), random.choice("abc")), FairQueue()
            admission.revise(replace(admission.estimate, due_s=random.uniform(0, 3)))
            queue.add(admission)
            for tenant in random.choices("abc", k=6):
                queue.charge_elsewhere(tenant, random.uniform(0, 500))
            leads.append(queue.lead_of(admission, admission.estimate))
            peers.append(PeerWaiter.of(admission, admission.estimate, leads[-1], random.choice([2, 2, 1]), 0))
        yields = [own.must_yield(leads[index], peers[:index] + peers[index + 1 :]) for index, own in enumerate(peers)]
        assert not all(yields)
        yielded += any(yields)
    assert yielded > 200


def test_using_spare_capacity_at_another_gateway_runs_up_no_debt():
    simulation, queue = simulation_of(CLASSES), FairQueue()
    for _ in range(1000):
        queue.charge_elsewhere("busy", 110)
    for tenant in ["busy", "newcomer"] * 10:
        queue.add(admission_of(simulation, "low", tenant))
    assert [admission.tenant for admission in queue].index("busy") <= 4
