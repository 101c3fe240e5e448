"""Snapshots of a backend for the status route and the metrics: each replica, and their sum."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import chain

from kvgate.costs.step import StepCosts
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity
from kvgate.engine.scheduling.report import Load
from kvgate.policies.admission.backend_queue import BackendQueue
from kvgate.policies.admission.replica_load import ExternalLoad
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.admission.session_demand import SessionCounts

UNLIMITED_TOKENS = 2**36  # what admission is told of a size that an upstream does not give


def is_sized(load: Load) -> bool:
    return load.total_blocks * BLOCK_TOKENS < UNLIMITED_TOKENS


def host_blocks(load: Load) -> dict[str, int]:
    held, cached = load.host_held_blocks, load.host_cached_blocks
    return {"held": held, "cached": cached, "free": load.host_blocks - held - cached}


@dataclass(frozen=True, slots=True)
class ReplicaState:
    """A snapshot of one replica."""

    up: bool
    retired: bool
    load: Load
    external: ExternalLoad
    costs: StepCosts
    pressure_percent: float


@dataclass(frozen=True, slots=True)
class BackendState:
    """A snapshot of one backend."""

    up: bool
    capacity: Capacity  # of one replica
    load: Load  # of all that are up
    costs: StepCosts
    pressure_percent: float  # of the least loaded
    admission: int  # waiting at the gateway
    batch_lane: int  # waiting or running in the batch lane
    demand_replicas: float = 0.0  # how many the recent arrivals would keep busy, refused ones included
    replicas: Mapping[str, ReplicaState] = field(default_factory=dict)
    sessions: Mapping[str, SessionCounts] = field(default_factory=dict)  # by class
    # Listed on demand, since a queue can be long.
    live_requests: Callable[[], Iterable[AdmissionRequest]] = field(default=tuple, compare=False)


def state_of(queue: BackendQueue, capacity: Capacity, loads: Mapping[str, Load], now_s: float) -> BackendState:
    pool, costs = queue.pool, queue.pool.members[0].load.costs
    counted = [loads[name] for name, replica in pool.replicas.items() if replica.up] or [loads[pool.members[0].name]]
    sums = {spec.name: sum(getattr(load, spec.name) for load in counted) for spec in fields(Load)}
    in_lane = len(queue.waiting.batch_lane) + sum(request.in_batch_lane for request in queue.waiting.paused)
    return BackendState(
        up=queue.up,
        capacity=capacity,
        load=replace(counted[0], **sums),
        costs=costs,
        pressure_percent=pool.pressure_percent,
        admission=len(queue.waiting) - in_lane,
        batch_lane=in_lane + sum(len(replica.load.in_lane) for replica in pool.replicas.values()),
        demand_replicas=queue.demand.offered_s.per_second(now_s) / queue.constraints.useful_share(costs),
        replicas={
            name: ReplicaState(r.up, r.retired, loads[name], r.load.external, r.load.costs, r.load.pressure_percent)
            for name, r in pool.replicas.items()
        },
        sessions=queue.sessions.counts(now_s),
        live_requests=partial(_live_requests, queue),
    )


def _live_requests(queue: BackendQueue) -> Iterator[AdmissionRequest]:
    waiting = queue.waiting
    yield from chain(waiting.ready, *waiting.parked.values(), waiting.paused, waiting.batch_lane)
    if waiting.promoted:
        yield waiting.promoted
    for replica in queue.pool.replicas.values():
        yield from replica.load.requests()
