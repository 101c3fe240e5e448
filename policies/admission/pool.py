"""The replica pool of one backend: its members, the backoff from each, and what is counted across them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from kvgate.costs.step import StepCosts
from kvgate.policies.admission.capacity import ForecastContext
from kvgate.policies.admission.constraints import KVCap, Owner, kv_caps_of, owners_of
from kvgate.policies.admission.engine_forecast import EngineForecaster
from kvgate.policies.admission.forecast import Forecaster, RelativeForecast
from kvgate.policies.admission.lane_history import LaneProgress, LiveTraffic
from kvgate.policies.admission.replica_load import PrefillOrder, ReplicaLoad, ReplicaSpec
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.admission.upstream_forecast import UpstreamForecaster
from kvgate.policies.request import BackendLimits

_FIRST_PAUSE_S = 0.25
_MAX_DOUBLINGS = 10
_REMEMBERED_S = 120.0  # longer than any pause

# Past this many running, which only a hosted API takes, a forecast outlives a few changes: making one costs time.
_EXACT_UP_TO = 512
_RUNNING_PER_IGNORED_CHANGE = 8
_UNLOADED_UP_TO = 0.25  # of a hosted API's slots and of its blocks


@dataclass(slots=True)
class _Streak:
    """One tenant's refusals, with none of its requests served between them."""

    rounds: int = 0
    refused_s: float = -inf
    paused_until_s: float = -inf


class Backoff:
    """Exponential backoff from a replica that says that it is busy.

    One refusal may be about one request, which is too large for a rate limit, or about one tenant. So it delays only
    that request. Its tenant is paused if the refusals go on, and everyone if they reach other tenants. Both pauses
    double from a short one, and neither outlasts what the replica asked for.
    """

    def __init__(self) -> None:
        self.paused_until_s = -inf  # for everyone
        self.avoid_until_s = -inf  # other replicas are preferred
        self._streaks: dict[str, _Streak] = {}  # by tenant, least recent first
        self._tenants_in_a_row: set[str] = set()
        self._last_refused: int | None = None

    @property
    def refuses_one_tenant(self) -> bool:
        return len(self._tenants_in_a_row) == 1

    def tenant_paused_until_s(self, tenant: str) -> float:
        return streak.paused_until_s if (streak := self._streaks.get(tenant)) else -inf

    def refuses_others(self, request: AdmissionRequest, now_s: float) -> bool:
        return now_s < self.avoid_until_s and self._last_refused != request.id

    def note_refusal(self, request: AdmissionRequest, asked_s: float, now_s: float) -> None:
        assert request.started_s is not None
        tenant = request.tenant
        streak = self._streaks[tenant] = self._streaks.pop(tenant, _Streak())
        if request.started_s >= streak.refused_s:  # requests that were in flight together are one round
            streak.rounds += 1
            streak.paused_until_s = now_s + _pause_s(streak.rounds, asked_s)
        streak.refused_s = now_s
        while self._streaks[oldest := next(iter(self._streaks))].refused_s < now_s - _REMEMBERED_S:
            del self._streaks[oldest]
            self._tenants_in_a_row.discard(oldest)
        self._tenants_in_a_row.add(tenant)
        self.paused_until_s = max(self.paused_until_s, now_s + _pause_s(len(self._tenants_in_a_row), asked_s))
        self.avoid_until_s, self._last_refused = max(self.avoid_until_s, now_s + asked_s), request.id

    def note_reply(self, request: AdmissionRequest) -> None:
        if self._streaks:
            self._streaks.pop(request.tenant, None)
            self._tenants_in_a_row.clear()


class Replica:
    """One server of a pool: its load, its backoff, and a forecaster that is kept until the load changes."""

    def __init__(self, name: str, spec: ReplicaSpec, costs: StepCosts) -> None:
        self.name = name
        self.load = ReplicaLoad(spec, costs)
        self.up = True
        self.retired = False  # it finishes what it has, and takes no more
        self.fails_calls = False  # while it is retired, so that nothing is gained by waiting for it
        self.backoff = Backoff()
        self.lane_progress = LaneProgress()
        self._forecaster: Forecaster | None = None
        self._forecast_of = 0

    @property
    def takes_work(self) -> bool:
        return self.up and not self.retired

    def paused_until_s(self, request: AdmissionRequest) -> float:
        """The end of any pause that applies to this request."""
        return max(self.backoff.paused_until_s, self.own_pause_until_s(request))

    def own_pause_until_s(self, request: AdmissionRequest) -> float:
        """The end of the pause for this request or its tenant, which holds back nobody else."""
        until_s = self.backoff.tenant_paused_until_s(request.tenant)
        return max(until_s, request.retry_at_s) if request.failed_on == self.name else until_s

    def note_reply(self, request: AdmissionRequest, now_s: float) -> None:
        self.backoff.note_reply(request)
        if request.in_batch_lane:
            self.lane_progress.note_progress(now_s)

    def remove(self, request: AdmissionRequest) -> None:
        self.load.remove(request)
        if not self.load.running:
            self._forecaster = None  # or it would hold the last prompts until the next request

    def forecaster(self, context: ForecastContext, now_s: float) -> Forecaster:
        load, last = self.load, self._forecaster
        tolerated = max(0, len(load.running) - _EXACT_UP_TO) // _RUNNING_PER_IGNORED_CHANGE
        if last and last.context is context and load.running and load.changes - self._forecast_of <= tolerated:
            return last
        kind = EngineForecaster if load.spec.prefill_order is PrefillOrder.BY_BUDGET else UpstreamForecaster
        self._forecaster, self._forecast_of = kind(load, context, now_s), load.changes
        return self._forecaster

    def forecast_if_unloaded(self, request: AdmissionRequest) -> RelativeForecast | None:
        """Far from its stated limits, a hosted API needs no forecast from all that it runs, which may be thousands."""
        load = self.load
        if load.spec.prefill_order is not PrefillOrder.AT_ONCE:
            return None
        sequences = len(load.running) + load.external.decodes + request.candidate.sequences
        traffic_class = request.classified.traffic_class
        largest = traffic_class.max_prompt_tokens + traffic_class.max_output_tokens
        blocks = max(load.claimed_blocks, sequences * load.limits.blocks_for(largest))
        if max(sequences / load.spec.step_sequences, blocks / load.limits.total_blocks) > _UNLOADED_UP_TO:
            return None
        step_s = load.costs.step_s
        return RelativeForecast(
            None, 0.0, step_s, step_s, step_s, load.pressure_percent if request.is_preview else None
        )


class ReplicaPool:
    """The replicas of one backend. The last never leaves, so that its limits still describe the backend."""

    limits: BackendLimits  # for one request, wherever it runs
    _total_limits: BackendLimits  # with the blocks of all replicas

    def __init__(self) -> None:
        self.replicas: dict[str, Replica] = {}
        self.members: list[Replica] = []  # those that take work; while none does, all
        self.up = False
        self.running = 0  # requests, outside the batch lane
        self.blocks_by_owner: Counter[Owner] = Counter()  # KV caps are hard, so this counts the worst case
        self.live_traffic = LiveTraffic()

    @property
    def pressure_percent(self) -> float:
        return min(replica.load.pressure_percent for replica in self.members)

    @property
    def fails_calls(self) -> bool:
        return all(replica.fails_calls for replica in self.members)

    def requests(self) -> Iterator[AdmissionRequest]:
        """The sequences that run outside the batch lane."""
        for replica in self.replicas.values():
            yield from replica.load.running.values()

    def join(self, name: str, spec: ReplicaSpec, costs: StepCosts) -> None:
        if (replica := self.replicas.get(name)) and replica.up:
            replica.retired = replica.fails_calls = False
            replica.load.resize(spec, costs)
        else:
            self.replicas[name] = Replica(name, spec, costs)
        self._update_members()

    def lose(self, replica: Replica) -> None:
        replica.up = False
        self._update_members()

    def retire(self, replica: Replica, *, fails_calls: bool) -> None:
        replica.retired, replica.fails_calls = True, fails_calls
        self._update_members()

    def add(self, request: AdmissionRequest) -> None:
        for each in request.sequences:
            self.replicas[request.replica].load.add(each)
        self._count(request, 1)
        if request.in_batch_lane:
            self.replicas[request.replica].lane_progress.note_start(request)
        else:
            self.live_traffic.note_start(request)

    def remove(self, request: AdmissionRequest) -> None:
        replica = self.replicas[request.replica]
        for each in filter(replica.load.holds, request.sequences):
            replica.remove(each)
        self._count(request, -1)
        if replica.retired and replica.load.is_empty:
            self._update_members()

    def kv_caps_of(self, request: AdmissionRequest) -> list[KVCap]:
        return [] if request.in_batch_lane else kv_caps_of(request.classified, self._total_limits)

    def spare_under(self, cap: KVCap) -> float:
        """An owner with nothing running may always start one, even if a restart has shrunk the pool under it."""
        held = self.blocks_by_owner[cap.owner]
        return cap.blocks - held if held else inf

    def worst_blocks(self, request: AdmissionRequest) -> int:
        return self.members[0].load.worst_blocks(request)

    def _count(self, request: AdmissionRequest, sign: int) -> None:
        if request.in_batch_lane:
            return
        self.running += sign
        blocks = sign * self.worst_blocks(request)
        for owner in owners_of(request.classified):
            if held := self.blocks_by_owner.get(owner, 0) + blocks:
                self.blocks_by_owner[owner] = held
            else:
                self.blocks_by_owner.pop(owner, None)

    def _update_members(self) -> None:
        for replica in list(self.replicas.values()):
            if replica.retired and replica.load.is_empty and len(self.replicas) > 1:
                del self.replicas[replica.name]
        working = [replica for replica in self.replicas.values() if replica.takes_work]
        self.up, self.members = bool(working), working or list(self.replicas.values())
        each = [replica.load.limits for replica in self.members]
        context_tokens, blocks = min(one.context_tokens for one in each), [one.total_blocks for one in each]
        self.limits = BackendLimits(context_tokens, min(blocks), each[0].block_tokens)
        self._total_limits = BackendLimits(context_tokens, sum(blocks), each[0].block_tokens)


def _pause_s(degree: int, asked_s: float) -> float:
    return 0.0 if degree < 2 else min(_FIRST_PAUSE_S * 2.0 ** min(degree - 2, _MAX_DOUBLINGS), asked_s)
