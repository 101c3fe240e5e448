"""The generated dashboard and alerts, checked by promtool and by a real Prometheus that scrapes a gateway."""

import json
import subprocess
from contextlib import suppress

import httpx2
import yaml

from kvgate.cli import main
from support.gate import until
from support.programs import free_port, output_of, program
from support.server import CHAT, HOUR_MS, serving, write_contract

CLASSES = {"chat": CHAT | {"p95_ttft_ms": HOUR_MS, "p95_tpot_ms": HOUR_MS}}


def generate(contract, folder):
    assert main(["monitoring", str(contract), "--output", str(folder)]) == 0
    [group] = yaml.safe_load((folder / "alerts.yaml").read_text())["groups"]
    return json.loads((folder / "dashboard.json").read_text()), group["rules"]


def test_a_class_is_alerted_on_by_how_fast_it_burns_its_budget_and_breaks_its_sessions(tmp_path):
    missed_of_100 = {"fine": 4, "slow": 10, "fast": 80, "all": 100}
    classes = dict.fromkeys([*missed_of_100, "idle"], CHAT)
    generate(
        write_contract(tmp_path / "c.yaml", traffic_classes=classes, state={"redis": {"url": "redis://a"}}), tmp_path
    )
    series = [
        {
            "series": f'kvgate_requests_total{{job="kvgate", kvgate_class="{name}", kvgate_outcome="{outcome}"}}',
            "values": f"0+{count}x20",
        }
        for name, missed in missed_of_100.items()
        for outcome, count in {"refused": missed, "within_budget": 100 - missed, "rejected": 900}.items()
        if count
    ]
    series += [
        {
            "series": f'kvgate_session_events_total{{job="kvgate", kvgate_class="{name}", kvgate_event="{event}"}}',
            "values": f"0+{count}x20",
        }
        for name, broken in missed_of_100.items()
        for event, count in {"begun": 100 * (broken < 100), "interrupted": broken + 50, "resumed": 50}.items()
    ]
    firing = 'count by (kvgate_class) (ALERTS{{alertname="{}", alertstate="firing"}})'
    expected = [{"labels": f'{{kvgate_class="{n}"}}', "value": v} for n, v in {"slow": 1, "fast": 3, "all": 3}.items()]
    checks = [
        {"expr": firing.format(alert), "eval_time": "15m", "exp_samples": expected}
        for alert in ("KvgateErrorBudgetBurn", "KvgateSessionsBreaking")
    ]
    test = {"input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": ["alerts.yaml"], "tests": [test | {"interval": "1m"}]})
    )
    assert "SUCCESS" in output_of("promtool", "check", "rules", "--lint-fatal", tmp_path / "alerts.yaml")
    assert "SUCCESS" in output_of("promtool", "test", "rules", tmp_path / "test.yaml")


def test_every_panel_and_alert_finds_its_series_in_a_prometheus_that_scrapes_kvgate(tmp_path):
    tenants = {"limited": {"quotas": {"requests_per_minute": 1}}, "*": {"weight": 1}}
    with serving(tmp_path, traffic_classes=CLASSES, tenants=tenants) as server:
        dashboard, rules = generate(server.contract, tmp_path)
        target = {"job_name": "kvgate", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [target]}
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        panels = [each["expr"] for panel in dashboard["panels"] for each in panel.get("targets", ())]
        faults = [rule["expr"].replace("== 0", ">= 0").replace("> 0", ">= 0") for rule in rules[7:]]
        empty = [expression.replace("$__rate_interval", "1m") for expression in panels + faults]
        assert len(empty) > 15

        def all_have_data():
            for tenant in ("limited", "other-one"):
                server.complete(headers={"x-tenant-id": tenant, "x-session-id": "one"})
            with suppress(httpx2.TransportError, json.JSONDecodeError):
                while empty and client.get("/api/v1/query", params={"query": empty[0]}).json()["data"]["result"]:
                    del empty[0]
            return not empty

        with (
            httpx2.Client(base_url=f"http://{address}", trust_env=False) as client,
            subprocess.Popen([program("prometheus"), *flags], cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus,
        ):
            try:
                until(all_have_data, empty)
            finally:
                prometheus.kill()


def test_a_bad_contract_or_folder_writes_nothing_and_says_why(tmp_path, capsys):
    contract = write_contract(tmp_path / "c.yaml")
    assert main(["monitoring", str(contract), "--output", str(contract)]) == 2
    contract.write_text("service: [")
    assert main(["monitoring", str(contract), "--output", str(tmp_path / "out")]) == 1
    said = capsys.readouterr().err
    assert ("cannot write" in said, "c.yaml:1" in said, (tmp_path / "out").exists()) == (True, True, False)
