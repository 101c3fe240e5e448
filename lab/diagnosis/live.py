"""Evidence from a running server's /kvgate/status."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

from kvgate.gateway.telemetry.labels import OTHER
from kvgate.gateway.telemetry.outcome import Outcome, Stage
from kvgate.gateway.telemetry.sessions import SessionTotals
from kvgate.gateway.telemetry.slo import WINDOW_S
from kvgate.lab import LabError
from kvgate.lab.diagnosis.evidence import NO_CLASS, Evidence, ForecastAccuracy, RequestStats
from kvgate.policies.decisions import Decision

MAX_STATUS_BYTES = 64 << 20
_TIMEOUT_S = 10
_MAX_FIGURE = 10**15


def read_server(url: str, admin_key: str | None) -> Evidence:
    """`url` is the server's root, or the base URL that its clients use. Raises LabError."""
    url = re.sub(r"(/v1|/kvgate(/status)?)?/*$", "", url, count=1) + "/kvgate/status"
    if "@" in url.split("/")[2]:
        raise LabError("the URL holds a user name or a password; put the key in KVGATE_ADMIN_KEY instead")
    if admin_key and not (admin_key.isascii() and admin_key.isprintable()):
        raise LabError("KVGATE_ADMIN_KEY should hold one key, on one line, in printable ASCII")
    try:
        request = Request(url)
        if admin_key:
            request.add_unredirected_header("Authorization", f"Bearer {admin_key}")
        # A proxy would be shown the key, and would take 127.0.0.1 for itself.
        with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT_S) as reply:
            body = reply.read(MAX_STATUS_BYTES)
    except HTTPError as error:
        wants_key = error.code == HTTPStatus.UNAUTHORIZED
        advice = "set KVGATE_ADMIN_KEY to the gateway's admin key" if wants_key else "is it a kvgate server?"
        raise LabError(f"{url} answered {error.code}; {advice}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise LabError(f"cannot reach {url}: {error.reason if isinstance(error, URLError) else error}") from None
    try:
        return _evidence(json.loads(body))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise LabError(f"{url} did not answer with a kvgate server's status") from None


def _evidence(status: Mapping[str, Any]) -> Evidence:
    """An earlier release's status lacks some keys."""
    backends, store = status["backends"], status.get("store")
    classes = {name: _class_stats(each) for name, each in status["classes"].items()}
    if unclassified := status.get("unclassified", {}).get("recent"):
        rejected = Counter({Outcome.REJECTED: int(_figure(unclassified["rejected"]))})
        classes[NO_CLASS] = RequestStats(rejected, rejected_for=_counts(unclassified["rejected_for"]))
    tenants = {name: _stats(each["recent"], {}) for name, each in status["tenants"].items() if "recent" in each}
    return Evidence(
        window=f"the last {WINDOW_S // 60} minutes",
        classes=classes,
        tenants=tenants,
        backends=sorted(backends, key=lambda name: -sum(backends[name]["queues"].values())),
        upstreams=[name for name, each in backends.items() if "replicas" in each and "pid" not in each],
        down={
            name: each["state"] + (f" ({each['last_failure']})" if each.get("last_failure") else "")
            for name, each in backends.items()
            if each["state"] != "up"
        },
        now=[
            f"Backend {name} now has {each['queues']['admission']:,} waiting, {each['queues']['prefill']:,} in prefill "
            f"and {each['queues']['decode']:,} in decode, at {each['kv']['pressure_percent']:.0f}% KV pressure."
            for name, each in backends.items()
        ],
        pooled_tenant=OTHER,
        dominant_tenant=name if (name := status.get("dominant_tenant")) in tenants else None,
        store_failure=str(store["last_failure"] or "no answer") if store and not store["up"] else None,
        warnings=list(_warnings(status)),
        rules={
            (row["tenant"], row["reason"]): str(row["rule"])
            for row in reversed(status.get("decisions", ()))
            if row["rule"] and row["decision"] == Decision.REFUSE
        },
    )


def _warnings(status: Mapping[str, Any]) -> Iterator[str]:
    if status.get("state") == "draining":
        yield "The gateway is draining."
    for name, backend in status["backends"].items():
        replicas = backend.get("replicas", ())
        if backend["state"] == "up" and (out := sum(each["state"] != "up" for each in replicas)):
            yield f"Backend {name} has {out:,} of {len(replicas):,} replicas out."
    if (status.get("contract", {}).get("last_reload") or {}).get("outcome") == "rejected":
        yield "The last edit of the contract was rejected, so the one before it still serves."


def _class_stats(of_class: Mapping[str, Any]) -> RequestStats:
    stats = _stats(of_class["recent"], of_class["budget"])
    stats.would = _counts({key: count for key, count in of_class.get("would", {}).items() if key != "observed"})
    if (forecast := of_class.get("forecast")) and (requests := int(_figure(forecast["requests"]))):
        stats.forecast = ForecastAccuracy(requests, _figure(forecast["median_ratio"]), _figure(forecast["within_2x"]))
    return stats


def _counts(by_name: Mapping[str, float]) -> Counter[str]:
    return +Counter({name: int(_figure(count)) for name, count in by_name.items()})


def _stats(recent: Mapping[str, Any], budget: Mapping[str, Any]) -> RequestStats:
    def milliseconds(value: Any) -> float | None:
        return None if value is None else _figure(value)

    return RequestStats(
        Counter({outcome: int(_figure(recent.get(outcome, 0))) for outcome in Outcome}),
        Counter({stage: int(_figure(recent["missed_in"][stage])) for stage in Stage}),
        milliseconds(recent["p95_ttft_ms"]),
        milliseconds(recent["p95_tpot_ms"]),
        milliseconds(budget.get("p95_ttft_ms")),
        milliseconds(budget.get("p95_tpot_ms")),
        rejected_for=_counts(recent.get("rejected_for", {})),
        work_share=_figure(recent.get("work_share", 0)),
        sessions=SessionTotals(
            *(int(_figure(recent.get("sessions", {}).get(key, 0))) for key in SessionTotals._fields)
        ),
    )


def _figure(value: float) -> float:
    if not 0 <= value < _MAX_FIGURE:
        raise ValueError
    return float(value)
