"""The body of /kvgate/status: a snapshot of backends, queues, attainment, quotas and batch jobs."""

from collections.abc import Iterable
from dataclasses import asdict
from math import isfinite
from typing import Any

from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.engine.scheduling.report import Load
from kvgate.gateway.backend_state import UNLIMITED_TOKENS, BackendState, ReplicaState, host_blocks, is_sized
from kvgate.gateway.backends.embedded import EmbeddedEngine
from kvgate.gateway.backends.engine import EngineBackend
from kvgate.gateway.backends.upstream.health import HealthChecker
from kvgate.gateway.batches.runner import BatchRunner
from kvgate.gateway.config.tokens import KeySet
from kvgate.gateway.service import Gateway
from kvgate.gateway.telemetry.labels import TenantLabels
from kvgate.gateway.telemetry.slo import empty_report
from kvgate.gateway.telemetry.work_share import Share, TenantWork, dominant_tenant, shares_of
from kvgate.policies.contract.model import Contract

_BLOCK_COUNTS = ("total_blocks", "held_blocks", "cached_blocks", "free_blocks")


async def status_of(gateway: Gateway, batches: BatchRunner) -> dict[str, Any]:
    usage = await gateway.quotas.usage()
    contract, states, attainment = gateway.policy.contract, gateway.dispatcher.states(), gateway.telemetry.attainment()
    tenants = attainment["tenants"]
    shares = _add_work_shares(tenants, states.values(), contract)
    for tenant, quotas in usage.items():
        tenants.setdefault(tenant, {})["quotas"] = quotas
    return {
        "state": gateway.state,
        "requests_in_flight": gateway.in_flight.count,
        "contract": {
            "service": contract.service,
            "digest": contract.digest,
            "kv_guard_percent": contract.guards.reject_if_kv_pressure_above_percent,
            "last_reload": gateway.last_reload and asdict(gateway.last_reload),
        },
        "backends": {name: _backend_status(gateway, name, states.get(name)) for name in contract.backends},
        "store": gateway.cluster and gateway.cluster.status(),
        "issuer": gateway.tokens and _issuer_status(gateway.tokens.key_set),
        "classes": attainment["classes"],
        "unclassified": attainment["unclassified"],
        "tenants": tenants,
        "dominant_tenant": dominant_tenant(shares),
        "batches": batches.status(),
        "decisions": gateway.telemetry.recent_decisions,
    }


def _add_work_shares(tenants: dict[str, Any], states: Iterable[BackendState], contract: Contract) -> dict[str, Share]:
    """Waiting and running requests count too, or a tenant would show only once its long requests had ended."""
    work = {name: TenantWork(each["recent"]["work_s"], each["recent"]["weight"]) for name, each in tenants.items()}
    labels = TenantLabels(contract, seen=tenants)
    for state in states:
        for request in state.live_requests():
            label = labels.label(request.tenant)
            work[label] = work.get(label, TenantWork()).plus(request)
    shares = shares_of(work)
    for name, own in work.items():
        tenants[name] = tenants.get(name) or empty_report()
        tenants[name]["recent"] |= own._asdict() | shares.get(name, Share())._asdict()
    return shares


def _issuer_status(key_set: KeySet) -> dict[str, Any]:
    return {"keys": len(key_set.keys), "last_failure": key_set.last_failure}


def _backend_status(gateway: Gateway, name: str, state: BackendState | None) -> dict[str, Any]:
    """A backend that is still loading has the same keys, with nothing in them."""
    context_tokens = state.capacity.context_tokens if state else UNLIMITED_TOKENS
    return {
        "model": gateway.policy.contract.backends[name].model,
        **_backend_health(gateway, name, state),
        "device": state and state.capacity.device,
        "dtype": state and state.capacity.dtype,
        "context_tokens": context_tokens if context_tokens < UNLIMITED_TOKENS else None,
        **(_load_status(state, state.admission, state.capacity.kv_bytes_per_token) if state else _load_status(None)),
        "batch_lane": state.batch_lane if state else 0,
    }


def _backend_health(gateway: Gateway, name: str, state: BackendState | None) -> dict[str, Any]:
    if engines := gateway.fleet.engines.get(name):
        states = state.replicas if state else {}
        replicas = [_engine_replica_status(each, states.get(each.replica)) for each in engines.replicas]
        weights = {"weights": gateway.policy.contract.backends[name].engine.weights}
        return weights | _process_status(engines) | ({"replicas": replicas} if len(replicas) > 1 else {})
    pool = gateway.fleet.upstreams.get(name)
    if pool is None or state is None:
        return {"state": "loading", "last_failure": None, "replicas": []}
    replicas = [_upstream_replica_status(each, state.replicas.get(each.name)) for each in pool.checkers.values()]
    phase = "up" if state.up else "down" if pool.was_tried.is_set() else "loading"
    return {"state": phase, "last_failure": pool.last_failure, "replicas": replicas}


def _process_status(engine: EngineBackend | EmbeddedEngine) -> dict[str, Any]:
    return {"state": engine.phase, "pid": engine.pid, "restarts": engine.restarts, "last_failure": engine.last_failure}


def _engine_replica_status(engine: EmbeddedEngine, state: ReplicaState | None) -> dict[str, Any]:
    return {
        "name": engine.replica,
        **_process_status(engine),
        "device": engine.device,
        **_load_status(state, bytes_per_token=engine.capacity.kv_bytes_per_token if engine.capacity else 0),
    }


def _upstream_replica_status(checker: HealthChecker, state: ReplicaState | None) -> dict[str, Any]:
    age_s = checker.load_age_s
    return {
        "name": checker.name,
        "state": checker.state,
        "last_failure": checker.last_failure,
        "ejections": checker.ejections,
        **_load_status(state),
        "outside": state and state.external._asdict(),
        "reading": {
            "source": checker.load_source,
            "age_s": round(age_s, 3) if isfinite(age_s) else None,
            "is_known": checker.outside is not None,
            "last_failure": checker.load_failure,
        },
    }


def _load_status(
    state: BackendState | ReplicaState | None, admission: int = 0, bytes_per_token: int = 0
) -> dict[str, Any]:
    load, pressure_percent = (state.load, state.pressure_percent) if state else (Load.empty(0), 0.0)
    blocks = {name: getattr(load, name) for name in _BLOCK_COUNTS}
    if not is_sized(load):
        blocks["total_blocks"] = blocks["free_blocks"] = None
    return {
        "kv": {
            **blocks,
            "block_tokens": BLOCK_TOKENS,
            "bytes_per_token": bytes_per_token,
            "pressure_percent": pressure_percent,
            "host": _host_tier_status(load) if load.host_blocks else None,
        },
        "queues": {"admission": admission, "prefill": load.prefill, "decode": load.decode, "swapped": load.swapped},
        "costs": state and asdict(state.costs),
    }


def _host_tier_status(load: Load) -> dict[str, int]:
    return {"total_blocks": load.host_blocks} | {f"{kind}_blocks": count for kind, count in host_blocks(load).items()}
