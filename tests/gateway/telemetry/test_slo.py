import json

import pytest

from kvgate.policies.contract.load import parse_contract
from kvgate.policies.decisions import Decision, Reason, Reduction, Ruling
from kvgate.policies.request import AdmissionParams
from support.telemetry import ACCEPT, TEXT, refusal, refused, served, values

OUTCOMES = ["within_budget", "late", "reduced", "batch_lane", "refused", "failed", "rejected", "cancelled"]
OUTCOMES += ["batch_job"]


def reduced(reason, field):
    return [Ruling(Decision.REDUCE, Reason(reason), None, "", reduction=Reduction(field, 99, 50))]


@pytest.mark.parametrize(
    ("record", "outcome"),
    [
        (served(), "within_budget"),
        (served(tokens=1, tpot_s=9), "within_budget"),
        (served(name="bulk", ttft_s=99, tpot_s=9), "within_budget"),
        (served(rulings=reduced("output_exceeds_class_budget", "max_tokens"), finish_reason="length"), "within_budget"),
        (served(rulings=reduced("kv_pressure", "max_tokens")), "within_budget"),
        (served(rulings=reduced("kv_pressure", "max_tokens"), finish_reason="length"), "reduced"),
        (served(rulings=reduced("prompt_exceeds_class_budget", "prompt_tokens")), "reduced"),
        (served(rulings=reduced("prompt_exceeds_class_budget", "prompt_tokens"), ttft_s=1), "late"),
        (served(ttft_s=0.901), "late"),
        (served(tpot_s=0.081), "late"),
        (served(finish_reason="deadline", rulings=[ACCEPT, refusal("deadline_unreachable")]), "late"),
        (served(finish_reason="cancelled", tokens=0, ttft_s=5), "late"),
        (served(finish_reason="cancelled", tokens=0), "cancelled"),
        (served(finish_reason="cancelled"), "cancelled"),
        (served(batch=True, ttft_s=99), "batch_lane"),
        (served(batch=True, ttft_s=99, finish_reason="cancelled"), "cancelled"),
        (served(batch=True, ttft_s=99, params=AdmissionParams(batch=True)), "batch_job"),
        (refused("queue_full", tenant="acme", traffic_class="chat", params=AdmissionParams(batch=True)), "batch_job"),
        (served(finish_reason="error", rulings=[ACCEPT, refusal("backend_unavailable")]), "failed"),
        (refused("budget_unreachable", tenant="acme", traffic_class="chat"), "refused"),
        (refused("quota_exceeded", tenant="acme", traffic_class="chat"), "rejected"),
        (refused("exceeds_kv_capacity", tenant="acme", traffic_class="chat"), "rejected"),
    ],
)
def test_each_request_has_exactly_one_outcome(start, record, outcome):
    telemetry = start()
    telemetry.record(record)
    status = telemetry.attainment()
    for report in (status["classes"][record.traffic_class], status["tenants"]["acme"]):
        assert {name: report["total"][name] for name in OUTCOMES} == {name: int(name == outcome) for name in OUTCOMES}
        assert report["total"]["offered"] == int(outcome not in ("rejected", "cancelled", "batch_job"))
    assert values(telemetry, "kvgate_requests_total", kvgate_outcome=outcome) == [1]
    assert len(telemetry.recent_decisions) == int(outcome != "batch_job")


def test_refusals_for_load_spend_the_error_budget_and_the_callers_own_faults_do_not(start):
    telemetry = start()
    for index in range(98):
        telemetry.record(served(ttft_s=(index + 1) / 200))
    for reason in ["queue_full"] * 2 + ["quota_exceeded"] * 50:
        telemetry.record(refused(reason, tenant="acme", traffic_class="chat"))
    chat = telemetry.attainment()["classes"]["chat"]
    assert chat["budget"] == {"p95_ttft_ms": 900, "p95_tpot_ms": 80}
    expected = {"offered": 100, "attainment": 0.98, "error_budget_left": 0.6, "p95_ttft_ms": 470, "p95_tpot_ms": 62.5}
    assert expected.items() <= chat["recent"].items()
    assert values(telemetry, "kvgate_class_attainment", kvgate_class="chat") == [0.98]
    assert values(telemetry, "kvgate_tenant_error_budget_left", kvgate_tenant="acme") == [0.6]
    assert values(telemetry, "kvgate_class_p95_seconds", kvgate_latency="ttft") == [0.47]


def test_the_recent_window_forgets_and_the_total_does_not(start, clock):
    telemetry = start()
    telemetry.record(served(ttft_s=5))
    clock.now_s += 200
    telemetry.record(served())
    assert telemetry.attainment()["classes"]["chat"]["recent"]["attainment"] == 0.5
    clock.now_s += 100
    chat = telemetry.attainment()["classes"]["chat"]
    assert (chat["recent"]["attainment"], chat["recent"]["p95_ttft_ms"], chat["total"]["attainment"]) == (1, 500, 0.5)
    clock.now_s += 300
    assert json.loads(json.dumps(telemetry.attainment()))["classes"]["chat"]["recent"]["attainment"] is None
    assert values(telemetry, "kvgate_class_attainment") == []


def test_the_batch_lane_stays_out_of_the_p95(start):
    telemetry = start()
    telemetry.record(served(batch=True, ttft_s=99))
    assert telemetry.attainment()["classes"]["chat"]["recent"]["p95_ttft_ms"] is None


def test_a_reload_keeps_the_counts_and_follows_the_new_classes(start):
    telemetry = start()
    telemetry.record(served())
    telemetry.reload(parse_contract(TEXT.replace("900", "750").replace("bulk", "slow")))
    telemetry.record(served(name="bulk"))
    classes = telemetry.attainment()["classes"]
    assert list(classes) == ["chat", "slow"]
    assert (classes["chat"]["budget"]["p95_ttft_ms"], classes["chat"]["total"]["offered"]) == (750, 1)


def test_rejections_are_counted_by_reason_whether_or_not_they_had_a_class_or_a_tenant(start, clock):
    telemetry = start()
    for reason in ("quota_exceeded", "quota_exceeded", "class_not_allowed", "queue_full"):
        telemetry.record(refused(reason, tenant="acme", traffic_class="chat"))
    telemetry.record(refused("unknown_class", tenant="acme"))
    telemetry.record(refused("invalid_api_key"))
    status, in_chat = telemetry.attainment(), {"quota_exceeded": 2, "class_not_allowed": 1}
    assert status["classes"]["chat"]["recent"]["rejected_for"] == in_chat
    assert status["tenants"]["acme"]["recent"]["rejected_for"] == in_chat | {"unknown_class": 1}
    before_a_class = {"rejected": 2, "rejected_for": {"unknown_class": 1, "invalid_api_key": 1}}
    assert status["unclassified"] == {"total": before_a_class, "recent": before_a_class}
    clock.now_s += 310
    forgotten = {"rejected": 0, "rejected_for": {}}
    assert telemetry.attainment()["unclassified"] == {"total": before_a_class, "recent": forgotten}
