"""Prometheus rules: how fast each class misses requests and breaks sessions, and faults of the gateway's parts."""

from collections.abc import Iterator
from typing import Any

from kvgate.lab.monitoring.queries import Queries, of_class
from kvgate.policies.contract.model import Contract, TrafficClass

_ALLOWED_MISSES = 0.05
# Times the allowed rate, over a long window and a short one that ends the alert soon after the trouble.
_BURNS = ((14.4, "1h", "5m", "page"), (6, "6h", "30m", "page"), (1, "3d", "6h", "ticket"))

Rule = dict[str, Any]


def alert_rules(contract: Contract, job: str) -> dict[str, Any]:
    queries = Queries(job)
    burns = [rule for each in contract.traffic_classes.values() for rule in _burns(each, queries)]
    for rule in (rules := [*burns, *_faults(contract, queries)]):
        rule["labels"]["job"] = job
    return {"groups": [{"name": f"kvgate {contract.service}", "rules": rules}]}


def _burns(traffic_class: TrafficClass, queries: Queries) -> Iterator[Rule]:
    name = traffic_class.name
    budgets = {"TTFT": traffic_class.p95_ttft_ms, "TPOT": traffic_class.p95_tpot_ms}
    within = " and ".join(f"{ms:,g} ms {latency}" for latency, ms in budgets.items() if ms is not None)
    for times, long, short, severity in _BURNS:
        share = round(times * _ALLOWED_MISSES, 4)
        yield _rule(
            "KvgateErrorBudgetBurn",
            " and ".join(f"{queries.missed_share(window, of_class(name))} > {share}" for window in (long, short)),
            f"Over {share:.0%} of {name} requests in the last {long} were not served whole"
            + (f" within {within}" if within else "")
            + ". `kvgate diagnose` names the bottleneck.",
            {"severity": severity, "kvgate_class": name, "window": long},
            hold="2m",
        )
        # No ratio, since sessions can break while none begins.
        rates = (queries.sessions(window, of_class(name)) for window in (long, short))
        yield _rule(
            "KvgateSessionsBreaking",
            " and ".join(f"{broken} > {share} * {begun}" for broken, begun in rates),
            f"Over {share:.0%} of {name} sessions in the last {long} broke midway. `kvgate diagnose` says why.",
            {"severity": severity, "kvgate_class": name, "window": long},
            hold="2m",
        )


def _faults(contract: Contract, queries: Queries) -> Iterator[Rule]:
    series, page, ticket = queries.series, {"severity": "page"}, {"severity": "ticket"}
    yield _rule("KvgateDown", f"absent({series('up')} == 1)", "No gateway answers Prometheus.", page, hold="2m")
    summary = "Backend {{ $labels.kvgate_backend }} takes no requests at {{ $labels.instance }}."
    yield _rule("KvgateBackendDown", f"{series('kvgate_backend_up')} == 0", summary, page, hold="5m")
    if any(spec.engine.replicas > 1 for spec in contract.backends.values()):
        replica = "Replica {{ $labels.kvgate_replica }} of backend {{ $labels.kvgate_backend }}"
        summary = replica + " takes no requests at {{ $labels.instance }}."
        yield _rule("KvgateReplicaDown", f"{series('kvgate_replica_up')} == 0", summary, ticket, hold="15m")
    if contract.redis_url:
        refuses = contract.on_outage == "refuse"
        effect = "refuses tenants with quotas" if refuses else "grants each tenant a full allowance of its own"
        summary = f"{{{{ $labels.instance }}}} cannot use Redis, so it {effect}."
        yield _rule("KvgateStoreDown", f"{series('kvgate_store_up')} == 0", summary, page if refuses else ticket, "1m")
    for name, counter, what in (
        ("KvgateReloadRejected", series("kvgate_reloads_total", 'kvgate_outcome="rejected"'), "rejected a contract"),
        ("KvgateEngineRestarted", series("kvgate_engine_restarts_total"), "restarted an engine"),
        ("KvgateKvLeak", series("kvgate_kv_leaks_total"), "found a leaked KV block"),
        ("KvgateRequestLogLost", series("kvgate_request_log_lost_total"), "lost lines of the request log"),
    ):
        summary = f"{{{{ $labels.instance }}}} {what}. Its log has the cause."
        yield _rule(name, f"increase({counter}[15m]) > 0", summary, ticket)


def _rule(name: str, expression: str, summary: str, labels: dict[str, str], hold: str = "0s") -> Rule:
    return {"alert": name, "expr": expression, "for": hold, "labels": dict(labels), "annotations": {"summary": summary}}
