"""A Grafana dashboard: a row for each class against its budgets, then the backends, then the tenants."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any, NamedTuple

from kvgate.lab.monitoring.queries import Queries, of_class
from kvgate.policies.contract.model import Contract, TrafficClass

_WINDOW = "$__rate_interval"
_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLUMNS, _WIDTH, _HEIGHT = 4, 6, 7


class _Chart(NamedTuple):
    title: str
    unit: str
    lines: Mapping[str, str]  # PromQL, by legend
    limit: float | None = None  # drawn as a dashed line


def dashboard(contract: Contract, job: str) -> dict[str, Any]:
    queries = Queries(job)
    rows = {f"Class {name}": _of_class(each, queries) for name, each in contract.traffic_classes.items()}
    rows |= {f"Backend {name}": _of_backend(name, contract, queries) for name in contract.backends}
    rows["Tenants"] = _of_tenants(queries)
    panels: list[dict[str, Any]] = []
    top = 0
    for title, charts in rows.items():
        panels.append({"type": "row", "title": title, "gridPos": {"x": 0, "y": top, "w": _COLUMNS * _WIDTH, "h": 1}})
        for index, chart in enumerate(charts):
            line, column = divmod(index, _COLUMNS)
            place = {"x": column * _WIDTH, "y": top + 1 + line * _HEIGHT, "w": _WIDTH, "h": _HEIGHT}
            panels.append(_panel(chart) | {"gridPos": place})
        top = panels[-1]["gridPos"]["y"] + _HEIGHT
    return {
        "uid": f"kvgate-{sha256(f'{job} {contract.service}'.encode()).hexdigest()[:12]}",
        "title": f"kvgate: {contract.service}",
        "tags": ["kvgate"],
        "schemaVersion": 39,
        "time": {"from": "now-1h", "to": "now"},
        "refresh": "30s",
        "graphTooltip": 1,
        "templating": {"list": [{"name": "datasource", "type": "datasource", "query": "prometheus"}]},
        "panels": [panel | {"id": number} for number, panel in enumerate(panels, 1)],
    }


def _of_class(traffic_class: TrafficClass, queries: Queries) -> Iterator[_Chart]:
    only = of_class(traffic_class.name)
    kept = f"1 - {queries.missed_share(_WINDOW, only)}"
    yield _Chart("Served whole and within budget", "percentunit", {"of offered": kept}, 0.95)
    for latency, histogram, budget_ms in (
        ("TTFT", "gen_ai_server_time_to_first_token_seconds", traffic_class.p95_ttft_ms),
        ("TPOT", "gen_ai_server_time_per_output_token_seconds", traffic_class.p95_tpot_ms),
    ):
        yield _Chart(
            f"p95 {latency}", "s", {"p95": queries.p95(histogram, _WINDOW, only)}, budget_ms and budget_ms / 1000
        )
    decisions = queries.rate("kvgate_decisions_total", _WINDOW, only, by="kvgate_decision, kvgate_reason")
    yield _Chart("Decisions", "reqps", {"{{kvgate_decision}} {{kvgate_reason}}": decisions})
    left, live, paused, tokens = (
        queries.series(f"kvgate_sessions_{metric}", only)
        for metric in ("error_budget_left", "live", "paused", "kept_tokens")
    )
    yield _Chart("Sessions unbroken", "percentunit", {"{{instance}}": f"0.95 + 0.05 * {left}"}, 0.95)
    events = queries.rate("kvgate_session_events_total", _WINDOW, only, by="kvgate_event")
    yield _Chart("Sessions a second", "short", {"{{kvgate_event}}": events})
    yield _Chart("Sessions now", "short", {"live": f"sum({live})", "paused": f"sum({paused})"})
    yield _Chart("KV kept for paused sessions", "short", {"tokens": f"sum({tokens})"})


def _of_backend(name: str, contract: Contract, queries: Queries) -> Iterator[_Chart]:
    only = f'kvgate_backend="{name}"'
    waiting, pressure, demand, replicas = (
        queries.series(f"kvgate_{metric}", only)
        for metric in ("queue_requests", "kv_pressure", "demand_replicas", "backend_replicas")
    )
    yield _Chart("Queues", "short", {"{{kvgate_queue}}": f"sum by (kvgate_queue) ({waiting})"})
    guard = contract.guards.reject_if_kv_pressure_above_percent
    yield _Chart("KV pressure", "percentunit", {"{{instance}}": pressure}, guard and guard / 100)
    # Gateways share an upstream's replicas, and each has an embedded engine of its own.
    combine = "max" if contract.backends[name].upstream else "sum"
    yield _Chart("Replicas", "short", {"needed": f"sum({demand})", "up": f"{combine}({replicas})"})
    tokens = queries.rate("kvgate_tokens_total", _WINDOW, only, by="kvgate_kind")
    yield _Chart("Tokens a second", "short", {"{{kvgate_kind}}": tokens})


def _of_tenants(queries: Queries) -> Iterator[_Chart]:
    legend, by = "{{kvgate_tenant}}", "kvgate_tenant"
    tokens = queries.rate("kvgate_tokens_total", _WINDOW, 'kvgate_kind!="cached"', by=by)
    over_quota = queries.rate("kvgate_decisions_total", _WINDOW, 'kvgate_reason="quota_exceeded"', by=by)
    yield _Chart("Missed", "percentunit", {legend: f"topk(10, {queries.missed_share(_WINDOW, by=by)})"}, 0.05)
    yield _Chart("Tokens a second", "short", {legend: f"topk(10, {tokens})"})
    yield _Chart("Over quota", "reqps", {legend: f"topk(10, {over_quota})"})


def _panel(chart: _Chart) -> dict[str, Any]:
    field: dict[str, Any] = {"unit": chart.unit, "min": 0}
    if chart.limit is not None:
        steps = [{"color": "transparent", "value": None}, {"color": "red", "value": chart.limit}]
        field["thresholds"] = {"mode": "absolute", "steps": steps}
        field["custom"] = {"thresholdsStyle": {"mode": "dashed"}, "axisSoftMax": chart.limit}
    targets = [
        {"refId": chr(ord("A") + index), "datasource": _SOURCE, "expr": expression, "legendFormat": legend}
        for index, (legend, expression) in enumerate(chart.lines.items())
    ]
    return {
        "type": "timeseries",
        "title": chart.title,
        "datasource": _SOURCE,
        "fieldConfig": {"defaults": field, "overrides": []},
        "targets": targets,
    }
