"""Judges a soak by what its callers saw, its request log and its processes. Each check has `passed` and its figures."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from statistics import median
from typing import Any, NamedTuple

from endurance.clients import Request
from endurance.traffic import PATIENT

MAX_GROWTH = 0.05
_TOUCHED_SHARE = 0.98  # of the pool, in use at once; a block that was never taken is not resident
_PROMPTLY_S = 10.0
_EXAMPLES = 5
_UNAVAILABLE = "backend_unavailable"
_OVERLOADED = {"budget_unreachable", "kv_pressure", "queue_full", "queue_timeout", "sessions_full"}
_EXPECTED = {"served", "cancelled", "stalled", "quota_exceeded", *_OVERLOADED}

Check = dict[str, Any]
Record = Mapping[str, Any]  # a line of the request log


class Sample(NamedTuple):
    at: float  # Unix time, as are all times here
    gateway_mib: float
    engine_pid: int | None  # None unless it is up
    engine_mib: float
    pool_used: float  # the share of its blocks that are held or cached


@dataclass(slots=True)
class Outage:
    killed_at: float = inf
    unready_at: float = inf
    ready_at: float = inf


def replies(requests: Mapping[str, Request], records: Sequence[Record], outage: Outage) -> Check:
    """Each request is served whole, cancelled by its caller, or refused for a reason that holds."""

    def is_expected(request: Request) -> bool:
        in_outage = outage.killed_at <= request.ended_at <= outage.ready_at + _PROMPTLY_S
        return request.outcome in _EXPECTED or (request.outcome == _UNAVAILABLE and in_outage)

    status_500 = {label for label, request in requests.items() if request.status == 500}
    status_500 |= {record["request_id"] for record in records if record["status"] == 500}
    unexpected = [f"{label} {each.outcome} {each.message}" for label, each in requests.items() if not is_expected(each)]
    return {
        "passed": not (status_500 or unexpected),
        "status_500": len(status_500),
        "unexpected": len(unexpected),
        "examples": unexpected[:_EXAMPLES],
        "outcomes": _outcomes(list(requests.values())),
    }


def coverage(requests: Mapping[str, Request], records: Sequence[Record]) -> Check:
    """A soak in which one of these never happened would prove less than it claims."""
    outcomes = Counter(request.outcome for request in requests.values())
    served = [request.arrival for request in requests.values() if request.outcome == "served"]
    stalled = {label for label, request in requests.items() if request.outcome == "stalled"}
    cancelled = [record for record in records if record["finish_reason"] == "cancelled" and record["generated_tokens"]]
    counts = {
        "refused_for_load": sum(outcomes[reason] for reason in _OVERLOADED),
        "refused_for_quota": outcomes["quota_exceeded"],
        "cancelled_in_mid_reply": sum(record["request_id"] not in stalled for record in cancelled),
        "stalled_readers_dropped": sum(record["request_id"] in stalled for record in cancelled),
        "structured_served": sum(arrival.structured for arrival in served),
        "several_choices_served": sum(arrival.n > 1 for arrival in served),
    }
    return {"passed": all(counts.values()), **counts}


def request_log(requests: Mapping[str, Request], records: Sequence[Record]) -> Check:
    sent = Counter(label for label, request in requests.items() if request.is_sent)
    logged = Counter(record["request_id"] for record in records)
    missing, extra = sent - logged, logged - sent
    return {
        "passed": not (missing or extra),
        "requests": sent.total(),
        "records": logged.total(),
        "missing": list(missing)[:_EXAMPLES],
        "extra": list(extra)[:_EXAMPLES],
    }


def held(status: Mapping[str, Any]) -> dict[str, float]:
    """By /kvgate/status. All are 0 in a gateway that has given everything back."""
    [backend] = status["backends"].values()
    kv, quotas = backend["kv"], [tenant["quotas"] for tenant in status["tenants"].values() if "quotas" in tenant]
    leases = [each["max_concurrent_requests"] for each in quotas]
    return {
        "blocks": kv["total_blocks"] - kv["free_blocks"] - kv["cached_blocks"],
        "kv_pressure_percent": kv["pressure_percent"],
        "leases": sum(lease["limit"] - lease["remaining"] for lease in leases),
        "queued": sum(backend["queues"].values()),
        "in_flight": status["requests_in_flight"],
    }


def memory(samples: Sequence[Sample], warm_up_s: float, window_s: float) -> Check:
    """Each process against itself, under load: its first window after warm-up, and its last."""
    processes = {"gateway": _growth([(s.at, s.gateway_mib) for s in samples], warm_up_s, window_s)}
    pids = list(dict.fromkeys(sample.engine_pid for sample in samples if sample.engine_pid))
    for name, pid in zip(("engine", "restarted_engine"), [*pids, None, None], strict=False):
        own = [sample for sample in samples if pid and sample.engine_pid == pid]
        touched_s = next((sample.at - own[0].at for sample in own if sample.pool_used >= _TOUCHED_SHARE), inf)
        processes[name] = _growth([(s.at, s.engine_mib) for s in own], max(warm_up_s, touched_s), window_s)
    return {"passed": all(each["passed"] for each in processes.values()), **processes}


def engine_kill(requests: Mapping[str, Request], records: Sequence[Record], outage: Outage, restarts: int) -> Check:
    """A request was running if the engine had taken it by the time that readiness dropped."""
    running, waiting = [], []
    for record in records:
        request = requests.get(record["request_id"])
        if request and request.outcome != "stalled" and record["arrived_at"] < outage.killed_at < request.ended_at:
            was_taken = record["backend"] and record["arrived_at"] + record["queue_time"] < outage.unready_at
            (running if was_taken else waiting).append(request)
    patient = [each for each in waiting if each.arrival.traffic_class == PATIENT and each.outcome != "cancelled"]
    told_at = max((each.ended_at for each in running), default=inf)
    served_at = min(
        (each.ended_at for each in requests.values() if each.outcome == "served" and each.ended_at > outage.ready_at),
        default=inf,
    )
    conditions = (
        restarts == 1,
        outage.unready_at < outage.killed_at + _PROMPTLY_S,
        told_at < outage.killed_at + _PROMPTLY_S,
        any(each.outcome == _UNAVAILABLE for each in running),
        {each.outcome for each in patient} == {"served"},
        served_at < inf,
    )
    times = {"unready": outage.unready_at, "running_told": told_at, "ready": outage.ready_at, "served": served_at}
    return {
        "passed": all(conditions),
        "restarts": restarts,
        "seconds_until": {name: round(at - outage.killed_at, 2) if at < inf else None for name, at in times.items()},
        "running": _outcomes(running),
        "error": next((each.message for each in running if each.outcome == _UNAVAILABLE), None),
        "waiting_with_time": _outcomes(patient),
        "waiting_with_a_budget": _outcomes([each for each in waiting if each.arrival.traffic_class != PATIENT]),
    }


def _growth(series: Sequence[tuple[float, float]], warm_up_s: float, window_s: float) -> Check:
    warm = [(at, mib) for at, mib in series if at >= series[0][0] + warm_up_s]
    if not warm or (warm_s := warm[-1][0] - warm[0][0]) < 2 * window_s:
        return {"passed": False, "cause": "it was not warm for long enough to measure"}
    first = median(mib for at, mib in warm if at <= warm[0][0] + window_s)
    last = median(mib for at, mib in warm if at >= warm[-1][0] - window_s)
    return {
        "passed": last <= (1 + MAX_GROWTH) * first,
        "warm_mib": round(first, 1),
        "end_mib": round(last, 1),
        "growth_percent": round(100 * (last / first - 1), 2),
        "over_s": round(warm_s),
    }


def _outcomes(requests: Sequence[Request]) -> dict[str, int]:
    return dict(Counter(request.outcome for request in requests).most_common())
