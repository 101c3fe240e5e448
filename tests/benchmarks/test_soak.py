"""Each of the soak's checks passes a sound run, and fails on the fault that it is there for."""

from dataclasses import replace
from math import inf

import pytest
from endurance import checks, traffic
from endurance.checks import Outage, Sample
from endurance.clients import Request

from kvgate.policies import load_contract
from support.server import write_contract

OUTAGE = Outage(killed_at=100, unready_at=100.2, ready_at=110)


def run(**changes):
    """One request that was running at the kill, and one that was waiting."""
    requests = {
        "running": Request(traffic.WITNESS, True, 100.1, 200, "backend_unavailable"),
        "waiting": Request(traffic.WITNESS, True, 120, 200, "served"),
    }
    common = {"arrived_at": 90, "backend": "main", "status": 200}
    records = [common | {"request_id": label, "queue_time": s} for label, s in (("running", 1), ("waiting", 20))]
    return {label: replace(each, **changes.get(label, {})) for label, each in requests.items()}, records


def test_a_sound_run_passes():
    assert checks.replies(*run(), OUTAGE)["passed"]
    assert checks.request_log(*run())["passed"]
    assert checks.engine_kill(*run(), OUTAGE, 1)["passed"]


@pytest.mark.parametrize(
    "fault",
    [{"status": 500}, {"outcome": "cut_short"}, {"outcome": "backend_unavailable", "ended_at": 500}],
)
def test_a_reply_that_is_neither_whole_nor_rightly_refused_fails(fault):
    assert not checks.replies(*run(waiting=fault), OUTAGE)["passed"]


def test_a_missing_or_repeated_record_fails():
    requests, records = run()
    assert checks.request_log(requests, records[:1])["missing"] == ["waiting"]
    assert not checks.request_log(requests, records * 2)["passed"]


def test_a_kill_fails_on_a_lost_waiter_a_late_error_no_return_or_a_second_restart():
    assert not checks.engine_kill(*run(waiting={"outcome": "backend_unavailable"}), OUTAGE, 1)["passed"]
    assert not checks.engine_kill(*run(running={"ended_at": 115}), OUTAGE, 1)["passed"]
    assert not checks.engine_kill(*run(), replace(OUTAGE, ready_at=inf), 1)["passed"]
    assert not checks.engine_kill(*run(), OUTAGE, 2)["passed"]


def test_each_process_is_measured_once_it_is_warm_and_its_pool_is_touched():
    def failing(gateway_leak=0.0, engine_leak=0.0, pool_fills_s=40):
        samples = []
        for at in range(200):
            used = min(1, at % 100 / pool_fills_s)
            engine_mib = 500 + 200 * used + engine_leak * max(0, at - 100)
            samples.append(Sample(at, 80 + min(at, 20) + gateway_leak * at, 1 + at // 100, engine_mib, used))
        found = checks.memory(samples, warm_up_s=20, window_s=10)
        return [name for name in ("gateway", "engine", "restarted_engine") if not found[name]["passed"]]

    assert failing() == []
    assert failing(gateway_leak=0.04) == ["gateway"]
    assert failing(engine_leak=1) == ["restarted_engine"]
    assert failing(pool_fills_s=500) == ["engine", "restarted_engine"]


def test_every_revision_of_the_contract_is_valid_and_new(tmp_path):
    path = tmp_path / "contract.yaml"
    revisions = [traffic.contract("org/model", tmp_path, revision) for revision in range(5)]
    assert len({load_contract(write_contract(path, **each)).digest for each in revisions}) == 5


def test_the_rate_is_the_mean_with_its_bursts_and_a_fifth_cancel():
    arrivals = list(traffic.arrivals(10, 600, 60, seed=1))
    assert len(arrivals) == pytest.approx(6000, rel=0.05)
    assert sum(each.leaves_after_s is not None for each in arrivals) == pytest.approx(1200, rel=0.1)
