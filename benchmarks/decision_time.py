"""How long one decision takes, static rules and quotas included, with a full backend and many requests waiting."""

import argparse
import time
from random import Random

from harness.hardware import HARDWARE

from kvgate.lab.simulator import Simulation
from kvgate.lab.traffic import Arrival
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


def measure(waiting: int, tenants: int) -> str:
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
    seconds.sort()
    median_ms, p99_ms = (1000 * seconds[int(len(seconds) * share)] for share in (0.5, 0.99))
    running = state.load.decode + state.load.prefill
    return f"{waiting} waiting, {running} running, {tenants} tenants: median {median_ms:.3f} ms, p99 {p99_ms:.3f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, default=1000)
    waiting = parser.parse_args().waiting
    for tenants in (1, 20, 1000):
        print(measure(waiting, tenants), flush=True)


if __name__ == "__main__":
    main()
