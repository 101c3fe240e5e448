"""The gauges, and how each is read from the gateway's state."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.metrics import Observation

from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.gateway.backend_state import BackendState, host_blocks, is_sized
from kvgate.policies.contract.model import BackendSpec

UTILIZATION_WINDOW_S = 10.0

# Name: unit and description.
GAUGES = {
    "kvgate.backend.up": ("", "1 while the backend takes requests"),
    "kvgate.backend.replicas": ("{replica}", "Replicas that take requests"),
    "kvgate.demand.replicas": ("{replica}", "Replicas that recent arrivals, refused ones too, would keep busy"),
    "kvgate.replica.up": ("", "1 while this replica of an engine takes requests"),
    "kvgate.replica.requests": ("{request}", "Sequences in prefill, in decode or swapped on this replica of an engine"),
    "kvgate.replica.kv.pressure": ("{ratio}", "KV pressure of this replica of an engine"),
    "kvgate.store.up": ("", "0 while Redis is away and state.on_outage applies"),
    "kvgate.queue.requests": ("{request}", "Requests in the admission, prefill, decode and swapped queues"),
    "kvgate.batch_lane.requests": ("{request}", "Requests waiting or running in the batch lane"),
    "kvgate.kv.pressure": ("{ratio}", "Share of the pool held by, or promised to, admitted requests"),
    "kvgate.kv.blocks": ("{block}", "Blocks that are held, cached or free"),
    "kvgate.kv.host.blocks": ("{block}", "Blocks of the host tier that are held, cached or free"),
    "kvgate.kv.per_active_token": ("By", "Bytes of held blocks for each token of a running sequence"),
    "kvgate.kv.empty_slots": ("{slot}", "Token slots of held blocks that hold no token"),
    "kvgate.prefix.hit_rate": ("{ratio}", "Share of prompt tokens that the prefix cache supplied, since start"),
    "kvgate.device.utilization": ("{ratio}", "Share of recent wall time spent inside engine steps"),
    "kvgate.cost_model.error": ("{ratio}", "Recent mean relative error of predicted step times"),
    "kvgate.class.attainment": ("{ratio}", "Recent requests served whole and within budget, over those offered"),
    "kvgate.class.error_budget_left": ("{ratio}", "What recent misses leave of the 5% that a p95 allows"),
    "kvgate.class.p95": ("s", "Recent p95 of TTFT and TPOT"),
    "kvgate.class.budget": ("s", "The contract's p95 budgets for TTFT and TPOT"),
    "kvgate.tenant.attainment": ("{ratio}", "Recent requests served whole and within budget, over those offered"),
    "kvgate.tenant.error_budget_left": ("{ratio}", "What recent misses leave of the 5% that a p95 allows"),
}

Readings = Mapping[str, list[Observation]]
_Reading = tuple[str, float | None, dict[str, str]]  # None: nothing to show


@dataclass(slots=True)
class Activity:
    """What one backend has done, as far as its state does not tell."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    _steps: deque[tuple[float, float]] = field(default_factory=deque)  # start and end

    def add_step(self, step_s: float, now_s: float) -> None:
        self._steps.append((now_s - step_s, now_s))
        while self._steps[0][1] < now_s - UTILIZATION_WINDOW_S:
            self._steps.popleft()

    def utilization(self, now_s: float, replicas: int) -> float:
        since_s = now_s - UTILIZATION_WINDOW_S
        busy_s = sum(end_s - max(start_s, since_s) for start_s, end_s in self._steps if end_s > since_s)
        return min(1.0, busy_s / UTILIZATION_WINDOW_S / replicas)  # reports that arrive in a bunch seem to overlap


def read_gauges(
    backends: Mapping[str, BackendSpec],
    states: Mapping[str, BackendState],
    activities: Mapping[str, Activity],
    attainment: Mapping[str, Any],
    store_is_up: bool,
    now_s: float,
) -> Readings:
    readings: defaultdict[str, list[Observation]] = defaultdict(list)

    def keep(found: Iterable[_Reading], attributes: dict[str, str]) -> None:
        for name, value, more in found:
            if value is not None:
                readings[name].append(Observation(value, attributes | more))

    keep([("kvgate.store.up", int(store_is_up), {})], {})
    for backend in dict.fromkeys([*backends, *states]):
        keep(_of_backend(states.get(backend), activities.get(backend, Activity()), now_s), {"kvgate.backend": backend})
    for backend, spec in backends.items():
        for replica in filter(None, spec.engine.replica_names):
            keep(_of_replica(states.get(backend), replica), {"kvgate.backend": backend, "kvgate.replica": replica})
    for name, score in attainment["classes"].items():
        keep([*_of_score("class", score), *_of_latency(score)], {"kvgate.class": name})
    for name, score in attainment["tenants"].items():
        keep(_of_score("tenant", score), {"kvgate.tenant": name})
    return dict(readings)


def _of_backend(state: BackendState | None, activity: Activity, now_s: float) -> Iterator[_Reading]:
    yield "kvgate.backend.up", int(state is not None and state.up), {}
    if state is None:
        return
    yield "kvgate.backend.replicas", sum(each.up and not each.retired for each in state.replicas.values()), {}
    yield "kvgate.demand.replicas", state.demand_replicas, {}
    load = state.load
    queues = {"admission": state.admission, "prefill": load.prefill, "decode": load.decode, "swapped": load.swapped}
    for queue, length in queues.items():
        yield "kvgate.queue.requests", length, {"kvgate.queue": queue}
    yield "kvgate.batch_lane.requests", state.batch_lane, {}
    yield "kvgate.kv.pressure", state.pressure_percent / 100, {}
    for kind, blocks in (("held", load.held_blocks), ("cached", load.cached_blocks), ("free", load.free_blocks)):
        if kind != "free" or is_sized(load):
            yield "kvgate.kv.blocks", blocks, {"kvgate.state": kind}
    if load.host_blocks:
        for kind, blocks in host_blocks(load).items():
            yield "kvgate.kv.host.blocks", blocks, {"kvgate.state": kind}
    held_bytes = load.held_blocks * BLOCK_TOKENS * state.capacity.kv_bytes_per_token
    yield "kvgate.kv.per_active_token", _ratio(held_bytes, load.active_tokens), {}
    yield "kvgate.kv.empty_slots", load.empty_slots, {}
    yield "kvgate.prefix.hit_rate", _ratio(activity.cached_tokens, activity.prompt_tokens), {}
    yield "kvgate.device.utilization", activity.utilization(now_s, len(state.replicas) or 1), {}
    yield "kvgate.cost_model.error", state.costs.error, {}


def _of_replica(backend: BackendState | None, name: str) -> Iterator[_Reading]:
    state = backend.replicas.get(name) if backend else None
    yield "kvgate.replica.up", int(state is not None and state.up), {}
    if state is not None:
        yield "kvgate.replica.requests", state.load.prefill + state.load.decode + state.load.swapped, {}
        yield "kvgate.replica.kv.pressure", state.pressure_percent / 100, {}


def _of_score(kind: str, score: Mapping[str, Any]) -> Iterator[_Reading]:
    for figure in ("attainment", "error_budget_left"):
        yield f"kvgate.{kind}.{figure}", score["recent"][figure], {}


def _of_latency(score: Mapping[str, Any]) -> Iterator[_Reading]:
    for name, part in (("kvgate.class.p95", "recent"), ("kvgate.class.budget", "budget")):
        for latency in ("ttft", "tpot"):
            milliseconds = score[part][f"p95_{latency}_ms"]
            yield name, None if milliseconds is None else milliseconds / 1000, {"kvgate.latency": latency}


def _ratio(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
