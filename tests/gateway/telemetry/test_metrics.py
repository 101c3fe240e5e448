import asyncio
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from kvgate.gateway.backend_state import ReplicaState
from kvgate.policies.admission.replica_load import ExternalLoad
from kvgate.policies.contract.load import parse_contract
from kvgate.policies.decisions import Decision, Forecast, Reason, Ruling
from support.telemetry import STATE, TEXT, families, refusal, refused, report, scrape, served, values

TTFT = "gen_ai_server_time_to_first_token_seconds"
TPOT = "gen_ai_server_time_per_output_token_seconds"


def test_latencies_are_counted_by_class_tenant_and_prompt_size_with_each_budget_as_a_bound(start):
    telemetry = start()
    telemetry.record(served(ttft_s=0.89, tpot_s=0.079))
    telemetry.record(served(ttft_s=0.91, tpot_s=0.081))
    labels = {"kvgate_class": "chat", "kvgate_tenant": "acme", "kvgate_prompt_size": "257-1024"}
    assert values(telemetry, f"{TTFT}_bucket", le="0.9", **labels) == [1]
    assert values(telemetry, f"{TPOT}_bucket", le="0.08", **labels) == [1]
    assert values(telemetry, f"{TTFT}_sum", gen_ai_request_model="org/model") == [pytest.approx(1.8)]
    assert values(telemetry, "kvgate_queue_time_seconds_sum") == [0.25]
    assert scrape(telemetry)[1].startswith("text/plain; version=0.0.4")


def test_scrapes_at_the_same_time_each_get_everything(start):
    telemetry = start()
    for tenant in range(20):
        telemetry.record(served(tenant=str(tenant)))

    async def together():
        return await asyncio.gather(*(telemetry.scrape() for _ in range(4)))

    assert asyncio.run(together()) == [scrape(telemetry)] * 4


def test_only_successes_have_a_ttft_and_the_rest_carry_an_error_type(start):
    telemetry = start()
    telemetry.record(served(finish_reason="cancelled"))
    telemetry.record(refused("unknown_model"))
    assert values(telemetry, f"{TTFT}_count") == []
    for error in ("cancelled", "unknown_model"):
        assert values(telemetry, "gen_ai_server_request_duration_seconds_count", error_type=error) == [1]


def test_every_decision_is_counted_with_its_reason(start):
    telemetry = start()
    telemetry.record(refused("queue_timeout", rulings=[Ruling(Decision.DELAY, Reason.BACKEND_BUSY, None, "")] * 2))
    telemetry.record(refused("queue_timeout"))
    assert values(telemetry, "kvgate_decisions_total", kvgate_decision="delay", kvgate_reason="backend_busy") == [2]
    assert values(telemetry, "kvgate_decisions_total", kvgate_decision="refuse", kvgate_reason="queue_timeout") == [1]


def test_gauges_show_the_backends_state_at_the_time_of_the_scrape(start):
    states = {}
    telemetry = start(states=lambda: states)
    assert (values(telemetry, "kvgate_backend_up"), values(telemetry, "kvgate_kv_blocks")) == ([0], [])
    states["default"] = STATE
    telemetry.record(served())
    expected = {
        "kvgate_backend_up": [1],
        "kvgate_queue_requests": [4, 2, 3, 0],
        "kvgate_batch_lane_requests": [1],
        "kvgate_kv_pressure": [0.25],
        "kvgate_kv_blocks": [20, 30, 50],
        "kvgate_kv_per_active_token_bytes": [800],
        "kvgate_kv_empty_slots": [7],
        "kvgate_prefix_hit_rate": [1 / 3],
        "kvgate_cost_model_error": [0.125],
        "kvgate_tokens_total": [300, 100, 9],
    }
    assert {name: values(telemetry, name, kvgate_backend="default") for name in expected} == expected
    states["default"] = replace(STATE, up=False)
    assert values(telemetry, "kvgate_backend_up") == [0]


def test_utilization_is_the_share_of_recent_time_inside_steps(start, clock):
    telemetry = start()
    for _ in range(40):
        clock.now_s += 0.5
        telemetry.observe_report("default", report(step_s=0.125, preemptions=1))
    assert values(telemetry, "kvgate_device_utilization") == [0.25]
    clock.now_s += 10
    assert values(telemetry, "kvgate_device_utilization") == [0]
    assert values(telemetry, "kvgate_device_busy_seconds_total") == [5]
    assert values(telemetry, "kvgate_preemptions_total") == [40]


def test_draft_tokens_and_their_acceptance_are_counted(start):
    telemetry = start()
    for confirmed in (7, 2):
        telemetry.observe_report("default", replace(report(step_s=0.1), draft_tokens=7, accepted_tokens=confirmed))
    assert values(telemetry, "kvgate_speculation_guessed_total") == [14]
    assert values(telemetry, "kvgate_speculation_accepted_total") == [9]


def test_rare_events_start_from_zero_and_apps_do_not_share_them(start):
    first, second = start(), start()
    first.metrics.add("kvgate.engine.restarts", 1, "default")
    first.metrics.add("kvgate.kv.leaks", 1, "default")
    first.metrics.add("kvgate.reloads", 1, "rejected")
    for telemetry, count in ((first, 1), (second, 0)):
        assert values(telemetry, "kvgate_engine_restarts_total") == [count]
        assert values(telemetry, "kvgate_kv_leaks_total") == [count]
        assert values(telemetry, "kvgate_reloads_total", kvgate_outcome="rejected") == [count]


def test_tenants_past_the_cap_add_no_series(start):
    telemetry = start(parse_contract(TEXT + "tenants: {acme: {}, '*': {}}\nobservability: {max_tenant_labels: 2}"))
    for tenant in ('fi"rst\\', "second", "acme"):
        telemetry.record(served(tenant=tenant))
    series = sum(len(family.samples) for family in families(telemetry))
    for index in range(1000):
        telemetry.record(served(tenant=f"junk-{index}", request_id=f"junk-{index}", prompt_tokens=257 + index // 2))
    assert sum(len(family.samples) for family in families(telemetry)) == series
    assert set(telemetry.attainment()["tenants"]) == {"acme", 'fi"rst\\', "other"}
    assert values(telemetry, "kvgate_requests_total", kvgate_tenant="other") == [1001]
    assert values(telemetry, "kvgate_requests_total", kvgate_tenant='fi"rst\\') == [1]


def test_a_newly_listed_tenant_gets_a_label_even_when_the_cap_is_reached(start):
    capped = TEXT + "observability: {max_tenant_labels: 1}\n"
    telemetry = start(parse_contract(capped))
    telemetry.record(served(tenant="early"))
    telemetry.reload(parse_contract(capped + "tenants: {acme: {}}"))
    telemetry.record(served(tenant="acme"))
    assert values(telemetry, "kvgate_requests_total", kvgate_tenant="acme") == [1]
    assert list(telemetry.attainment()["tenants"]) == ["acme"]


def test_a_reload_says_which_budgets_become_bucket_bounds_only_after_a_restart(start):
    telemetry = start()
    assert telemetry.reload(parse_contract(TEXT.replace("900", "750"))) is None
    assert "restart for histogram bucket bounds at 1234 ms" in telemetry.reload(
        parse_contract(TEXT.replace("900", "1234"))
    )
    assert "`service`" in telemetry.reload(parse_contract(TEXT.replace("service: api", "service: new")))


def test_the_docs_list_exactly_the_metrics_and_labels_that_are_shown(start):
    contract = parse_contract(TEXT + "backends: {default: {engine: {replicas: 2, kv_cache: {host_tokens: 64}}}}")
    load = replace(STATE.load, host_blocks=4)
    replica = ReplicaState(True, False, load, ExternalLoad(), STATE.costs, 25.0)
    replicas = dict.fromkeys(contract.backends["default"].engine.replica_names, replica)
    telemetry = start(contract, lambda: {"default": replace(STATE, load=load, replicas=replicas)})
    telemetry.record(served())
    telemetry.record(served(batch=True, turn=2))
    observed = served(rulings=[Ruling(Decision.ACCEPT, None, None, "", Forecast(0, 400, 50, 900, 1))])
    observed.admission.note_would([refusal("budget_unreachable")])
    telemetry.record(observed)
    telemetry.record(served(finish_reason="error", rulings=[refusal("backend_unavailable")]))
    telemetry.metrics.token_gap(0.05, ("chat",))
    telemetry.observe_report("default", report(step_s=0.1))
    telemetry.metrics.add("kvgate.unknown_routes", 1, "other")
    shown = {
        family.name + ("_total" if family.type == "counter" else ""): (
            family.type,
            {label.removeprefix("kvgate_") for sample in family.samples for label in sample.labels if label != "le"},
        )
        for family in families(telemetry)
        if family.name != "target_info"
    }
    page = (Path(__file__).parents[3] / "docs" / "reference" / "telemetry.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\| (counter|gauge|histogram) \|([^|]*)\|", page, re.MULTILINE)
    assert {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows} == shown


def test_budgets_past_the_limit_add_no_bucket_bound_and_the_log_says_so(start, caplog):
    def bounds(budgets):
        sizes = {"max_prompt_tokens": 9, "max_output_tokens": 9}
        classes = {f"c{index}": sizes | {"p95_ttft_ms": 1001 + index} for index in range(budgets)}
        telemetry = start(parse_contract(json.dumps({"service": "api", "traffic_classes": classes})))
        telemetry.record(served())
        return len(values(telemetry, f"{TTFT}_bucket")), "only the first 32" in caplog.text

    assert bounds(32) == (51, False)
    assert bounds(200) == (51, True)
