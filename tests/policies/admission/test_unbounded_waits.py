"""The ends of a wait on which the contract sets no limit."""

from kvgate.policies.admission.replica_load import ExternalLoad
from kvgate.policies.contract.model import Priority
from support.virtual import request, simulation_of, traffic_class


def test_a_backlog_with_no_budget_overflows_to_its_route():
    backends = {name: {"engine": {"model": "m"}} for name in ("main", "spare")}
    classes = {"any": traffic_class(queue_policy="delay_or_route", route_to=["spare"])}
    outcomes = simulation_of(classes, backends=backends).run([request(0, "any", 4000, 2) for _ in range(20)])
    assert all(outcome.finish for outcome in outcomes)
    assert {outcome.admission.candidate.backend for outcome in outcomes} == {"main", "spare"}


def test_a_request_that_lowered_its_priority_times_out_while_its_class_only_passes_it():
    simulation = simulation_of({"any": traffic_class(priority="high")}, sequences=1)
    for _ in range(12):
        simulation.add(request(0, "any", 4000, 2))
    low = simulation.add(request(0.1, "any", priority=Priority.LOW))
    simulation.clock.run(61)
    assert low.refusal.reason == "queue_timeout"


def test_a_promoted_request_times_out_when_other_clients_keep_the_backend_full():
    simulation = simulation_of({"busy": traffic_class(), "rare": traffic_class()}, sequences=4)
    simulation.run([request(0, "busy")])
    dispatcher = simulation.dispatcher
    [replica] = dispatcher._controller.queues["default"].pool.replicas
    dispatcher.backend_shared("default", replica, ExternalLoad(decodes=4, context_tokens=400, blocks=25))
    rare = simulation.add(request(1, "rare"))
    simulation.clock.run(50)
    assert rare.admission.standing.promoted
    simulation.clock.run(80)
    assert rare.refusal.reason == "queue_timeout"
