from dataclasses import replace

import pytest

from kvgate.lab.results import Outcome
from kvgate.lab.simulator import Simulation
from support.virtual import contract_of, hardware, request, traffic_class

CLASSES = {
    "chat": traffic_class(priority="high", p95_ttft_ms=2000, p95_tpot_ms=100),
    "bulk": traffic_class(p95_ttft_ms=3000, max_queue_ms=100),
}


def run(arrivals, replicas=1):
    contract = contract_of(CLASSES, guards={"reject_if_kv_pressure_above_percent": 20})
    fleet = {"default": replace(hardware(), replicas=replicas)}
    return Simulation(contract, fleet, fast_forward=True, without_admission=True).run(arrivals)


def test_a_flood_is_served_whole_by_priority_and_then_in_order_and_is_judged_late():
    *bulk, chat = run([*(request(index / 1000, "bulk", 400, 2) for index in range(60)), request(5, "chat", 50, 1)])
    firsts_s = [attempt.admission.usage.first_token_s for attempt in bulk]
    assert firsts_s == sorted(firsts_s)
    assert chat.result().ttft_s < 2.5 < firsts_s[-1] - 5
    outcomes = [attempt.result().outcome for attempt in bulk]
    assert (outcomes[0], set(outcomes[5:])) == (Outcome.WITHIN_BUDGET, {Outcome.LATE})


def test_the_engine_does_not_pace_a_prefill_for_a_reply():
    chat, _ = run([request(0, "chat", 20, 20), request(0.1, "bulk", 2000, 2)])
    assert chat.result().tpot_s > 0.15


def test_holding_the_tail_of_a_queue_back_changes_no_time(monkeypatch):
    flood = [request(index / 100, "bulk", 150, 4) for index in range(80)]
    held = [attempt.ended_s for attempt in run(flood)]
    monkeypatch.setattr("kvgate.lab.simulator.baseline._HEAD_JOBS", len(flood))
    assert held == pytest.approx([attempt.ended_s for attempt in run(flood)])


def test_size_limits_choices_and_what_callers_do_still_apply():
    attempts = run(
        [
            request(0, "chat", prompt=4001),
            request(0, "chat", n=3),
            request(10, "chat", output=900, deadline_ms=1000),
            request(20, "chat", output=900, leaves_after_s=1),
            request(30, "bulk", batch=True),
        ]
    )
    outcomes = [Outcome.REJECTED, Outcome.WITHIN_BUDGET, Outcome.LATE, Outcome.CANCELLED, Outcome.BATCH_JOB]
    assert [attempt.result().outcome for attempt in attempts] == outcomes
    assert (attempts[1].result().generated_tokens, attempts[2].ended_s) == (30, 11)


def test_a_request_goes_to_the_replica_with_the_fewest_open():
    attempts = run([request(0, "chat", output=900), request(0, "chat"), request(5, "chat")], replicas=2)
    long, short, later = (attempt.admission.replica for attempt in attempts)
    assert long != short == later
