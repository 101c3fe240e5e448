"""Evidence from a running server's /kvgate/status."""

import json
import re
from collections import Counter
from collections.abc import Mapping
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
from kvgate.lab.diagnosis.evidence import Evidence, RequestStats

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
    backends = status["backends"]
    return Evidence(
        window=f"the last {WINDOW_S // 60} minutes",
        classes={name: _stats(each["recent"], each["budget"]) for name, each in status["classes"].items()},
        tenants={name: _stats(each["recent"], {}) for name, each in status["tenants"].items() if "recent" in each},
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
    )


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
        sessions=SessionTotals(
            *(int(_figure(recent.get("sessions", {}).get(key, 0))) for key in SessionTotals._fields)
        ),
    )


def _figure(value: float) -> float:
    if not 0 <= value < _MAX_FIGURE:
        raise ValueError
    return float(value)
