"""The live state that /kvgate/status shows."""

from dataclasses import asdict
from typing import Any

from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.gateway.backend_state import BackendState
from kvgate.gateway.backends.embedded import EmbeddedEngine
from kvgate.gateway.service import Gateway

_BLOCK_COUNTS = ("total_blocks", "held_blocks", "cached_blocks", "free_blocks")


async def status_of(gateway: Gateway) -> dict[str, Any]:
    usage = await gateway.quotas.usage()
    contract, states, scores = gateway.policy.contract, gateway.dispatcher.states(), gateway.telemetry.attainment()
    tenants = scores["tenants"]
    for tenant, quotas in usage.items():
        tenants.setdefault(tenant, {})["quotas"] = quotas
    return {
        "state": gateway.state,
        "requests_in_flight": gateway.in_flight,
        "contract": {
            "service": contract.service,
            "digest": contract.digest,
            "kv_guard_percent": contract.guards.reject_if_kv_pressure_above_percent,
            "last_reload": gateway.last_reload and asdict(gateway.last_reload),
        },
        "backends": {
            name: {"model": gateway.model_of(name), **_of_engine(engine), **_of_state(states.get(name))}
            for name, engine in gateway.fleet.engines.items()
        },
        "classes": scores["classes"],
        "tenants": tenants,
        "decisions": gateway.telemetry.latest.report(),
    }


def _of_engine(engine: EmbeddedEngine) -> dict[str, Any]:
    return {"state": engine.phase, "pid": engine.pid, "restarts": engine.restarts, "last_failure": engine.last_failure}


def _of_state(state: BackendState | None) -> dict[str, Any]:
    """A backend that is still loading has the same keys, with nothing in them."""
    blocks = {name: getattr(state.load, name) if state else 0 for name in _BLOCK_COUNTS}
    return {
        "device": state and state.capacity.device,
        "context_tokens": state and state.capacity.context_tokens,
        "kv": {
            **blocks,
            "block_tokens": BLOCK_TOKENS,
            "bytes_per_token": state.capacity.kv_bytes_per_token if state else 0,
            "pressure_percent": state.pressure_percent if state else 0.0,
        },
        "queues": {
            "admission": state.admission if state else 0,
            "prefill": state.load.prefill if state else 0,
            "decode": state.load.decode if state else 0,
        },
        "batch_lane": state.batch_lane if state else 0,
        "costs": state and asdict(state.costs),
    }
