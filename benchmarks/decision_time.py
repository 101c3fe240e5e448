"""How long one decision takes on a full backend: with many requests waiting, and among agents' sessions."""

import argparse
import json
import time
from random import Random
from unittest.mock import patch

from harness.hardware import HARDWARE

from kvgate.lab.simulator import Simulation
from kvgate.lab.traffic import Arrival
from kvgate.lab.traffic.arrival import ScriptedTurn, SessionScript
from kvgate.policies.admission.controller import AdmissionController
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.contract.load import parse_contract
from kvgate.policies.decisions import Decision

# Budgets long enough that the waiters stay.
CONTRACT = """
service: decisions
traffic_classes:
  chat: {max_prompt_tokens: 2000, max_output_tokens: 500, priority: high, p95_ttft_ms: 3600000, p95_tpot_ms: 200}
  summary: {max_prompt_tokens: 8000, max_output_tokens: 500, priority: high, p95_ttft_ms: 7200000}
guards: {reject_if_kv_pressure_above_percent: 92}
"""
_SAMPLES = 1000


_AGENT = {"max_prompt_tokens": 32_000, "max_output_tokens": 500, "p95_ttft_ms": 3000, "p95_tpot_ms": 100}
_SESSION_EVERY_S = 2  # about twice as many as the backend can finish


def with_waiters(waiting: int, tenants: int) -> str:
    """Static rules and quotas are included."""
    rng, simulation = Random(0), Simulation(parse_contract(CONTRACT), {"default": HARDWARE})
    dispatcher, clock = simulation.dispatcher, simulation.clock
    seconds: list[float] = []
    while len(seconds) < _SAMPLES:
        state = dispatcher.states()["default"]
        arrival = Arrival(clock(), rng.randint(100, 3000), rng.randint(100, 400), tenant=f"t{rng.randrange(tenants)}")
        attempt = simulation.add(arrival)
        started_s = time.perf_counter()
        clock.run(clock())
        admission = attempt.admission
        assert admission is not None
        if admission.rulings[-1].decision is Decision.REFUSE:
            raise SystemExit(f"refused with {state.admission} waiting: {admission.rulings[-1].message}")
        if state.admission >= waiting:
            seconds.append(time.perf_counter() - started_s)
            dispatcher.release(admission)
            clock.run(clock() + 0.1)  # the backend moves on between arrivals
    running = state.load.decode + state.load.prefill
    return f"{waiting} waiting, {running} running, {tenants} tenants: {spread(seconds)}"


def among_sessions(classes: int) -> str:
    """Admission alone, since a simulated engine takes a step as it is given a request."""
    contract = {"service": "decisions", "traffic_classes": {f"c{index}": _AGENT for index in range(classes)}}
    simulation = Simulation(parse_contract(json.dumps(contract)), {"default": HARDWARE}, fast_forward=True)
    rng, arrive, first_s, later_s = Random(0), AdmissionController.arrive, list[float](), list[float]()

    def timed(controller: AdmissionController, request: AdmissionRequest, now_s: float) -> None:
        started_s = time.perf_counter()
        arrive(controller, request, now_s)
        (later_s if request.continues_session else first_s).append(time.perf_counter() - started_s)

    with patch.object(AdmissionController, "arrive", timed):
        for index in range(_SAMPLES // 4):
            turns = [
                ScriptedTurn(rng.uniform(1, 10), rng.randint(100, 700), 100, 500) for _ in range(rng.randint(10, 20))
            ]
            keys = {"tenant": f"t{rng.randrange(20)}", "session": str(index), "script": SessionScript(tuple(turns))}
            simulation.clock.run(index * _SESSION_EVERY_S)
            simulation.add(Arrival(simulation.clock(), 2000, 100, 500, f"c{index % classes}", **keys))
    live = sum(each.live for each in simulation.dispatcher.states()["default"].sessions.values())
    return f"{live} sessions in {classes} classes: {spread(first_s + later_s)}; first turns alone: {spread(first_s)}"


def spread(seconds: list[float]) -> str:
    median_ms, p99_ms = (1000 * sorted(seconds)[int(len(seconds) * share)] for share in (0.5, 0.99))
    return f"median {median_ms:.3f} ms, p99 {p99_ms:.3f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, default=1000)
    waiting = parser.parse_args().waiting
    for tenants in (1, 20, 1000):
        print(with_waiters(waiting, tenants), flush=True)
    for classes in (1, 4, 16):
        print(among_sessions(classes), flush=True)


if __name__ == "__main__":
    main()
