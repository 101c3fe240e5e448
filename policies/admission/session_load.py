"""The load that sessions put on a backend, where 1 is the most that it can carry within their budgets.

A session is either in a turn or in a pause, so n of them are a finite source, as in Engset's model of a telephone
exchange. A replica can run `most` turns at once: as many as it has slots and KV blocks for, and as keep a step within
the tightest TPOT budget. With that many running, a turn takes `turn_s`, and a session is in one with the chance

    busy = turn_s / (turn_s + pause + the wait that its class allows)

The number in a turn is then binomial, and the load is its 95th percentile over `most`.

The KV of paused sessions is no hard limit, since a turn can prefill its history again. If the sessions' contexts
outgrow the pool, the excess is charged to every turn as prefill. That stops long agents soon after their KV is full,
and lets short chats with long pauses far outnumber what the pool could hold.

Sessions grow, and a wave that began together peaks together, so a class's load is the highest over its outlook. First
turns, and so all one-shot requests, are open traffic beside the sessions: they count by the time that they have lately
taken.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import inf, log, sqrt
from typing import NamedTuple

from kvgate.policies.admission.backend_queue import BackendQueue
from kvgate.policies.admission.constraints import tpot_target_s
from kvgate.policies.admission.request import DEFAULT_MAX_WAIT_S, AdmissionRequest
from kvgate.policies.admission.session_demand import WORK_HALF_LIFE_S, ClassSessions, Cohort

_P95_DEVIATIONS = 1.645
_MOST_TENANTS_COUNTED = 64  # an even sample of this many stands for more


class _ClassLoad(NamedTuple):
    mean: float
    variance: float
    sessions: float
    cycle_s: float  # from one turn to the next


@dataclass(slots=True)
class TenantLoad:
    """One tenant's part of the load at one priority."""

    weight: float
    load: float = 0.0


class SessionLoad:
    """The load at a request's priority and above. It is a snapshot."""

    def __init__(
        self, queue: BackendQueue, holding: list[ClassSessions], request: AdmissionRequest, now_s: float
    ) -> None:
        """A first turn of a class with sessions counts as one more, and all at their peak. Others see the present."""
        self._queue, self._request, self._now_s = queue, request, now_s
        self._own = own = queue.sessions.of(request)
        self._replica, self._replicas = queue.pool.members[0].load, len(queue.pool.members)
        self._tpot_s = min(tpot_target_s(each.traffic_class.p95_tpot_ms) for each in holding)
        self._useful_share = queue.constraints.useful_share(self._replica.costs) * self._replicas

        begins = request.turn.number == 1 and own in holding
        outlooks = {each: each.outlook(request.prompt_tokens if begins and each is own else None) for each in holding}
        outlooks = {each: cohorts if begins else cohorts[:1] for each, cohorts in outlooks.items() if cohorts}
        peaks = {each: max(c.sessions * c.tokens for c in cohorts) for each, cohorts in outlooks.items()}
        spare_tokens = self._cache_tokens() - sum(peaks.values())
        self._loads = {
            each: max(self._load_of(each, c, spare_tokens + peaks[each], sum(peaks.values()) - peaks[each]) for c in cs)
            for each, cs in outlooks.items()
        }
        mean = sum(load.mean for load in self._loads.values())
        margin = _P95_DEVIATIONS * sqrt(sum(load.variance for load in self._loads.values()))
        self._with_margin = 1 + margin / mean if mean else 1.0
        self._newcomer = own.chance_after(1) if begins else 0.0

        self.tenants: dict[str, TenantLoad] = {}  # at its own priority
        self.above = 0.0  # higher priorities
        self._own_tenant = defaultdict[ClassSessions, float](float)
        self._first_turns = 0.0
        self._apportion()
        self.total = self.above + sum(tenant.load for tenant in self.tenants.values())

    def within_share(self) -> float:
        """The load if no tenant had more for its weight than the request's own. This is max-min fairness.

        A tenant's one-shot requests yield to its sessions at once, so they count for no more than those do.
        """
        own_class = self._own_tenant[self._own]
        own = sum(load if each in self._loads else min(load, own_class) for each, load in self._own_tenant.items())
        level = own / self._request.classified.caller.terms.weight
        return self.above + sum(min(tenant.load, level * tenant.weight) for tenant in self.tenants.values())

    def level_of(self, tenant: str) -> float:
        """Its load for its weight."""
        return own.load / own.weight if (own := self.tenants.get(tenant)) else 0.0

    def time_to_shed_s(self, excess: float) -> float:
        """How long it takes for this much load to end, if nothing takes its place."""
        per_second = self._first_turns * log(2) / WORK_HALF_LIFE_S
        for each, load in self._loads.items():
            per_second += self._with_margin * load.mean / (each.later_turns() * load.cycle_s)
        return excess / per_second if per_second else inf

    def _cache_tokens(self) -> float:
        """The KV that the running requests of classes without sessions leave."""
        queue, limits = self._queue, self._replica.limits
        others = {name for (name, _), each in queue.sessions.by_class.items() if not each.by_tenant}
        taken = sum(queue.pool.blocks_by_owner["class", name] for name in others)
        return (
            max(0, self._replicas * limits.blocks_within(queue.constraints.guard_percent) - taken) * limits.block_tokens
        )

    def _load_of(self, of_class: ClassSessions, cohort: Cohort, room_tokens: float, others_tokens: float) -> _ClassLoad:
        """`room_tokens` is the KV that other classes' sessions leave, which hold `others_tokens`."""
        costs, spec, traffic_class = self._replica.costs, self._replica.spec, of_class.traffic_class
        held_tokens, tokens = cohort.sessions * cohort.tokens, cohort.tokens
        missed = max(of_class.missed.value, (held_tokens - room_tokens) / max(1.0, held_tokens + others_tokens))
        fresh, reply = min(of_class.fresh.value, tokens), max(1.0, of_class.reply.value)
        work_s = costs.of_prefill(int(tokens - fresh), int(fresh)) + missed * costs.of_prefill(0, int(tokens - fresh))
        work_s += reply * costs.of_decodes(1, tokens + reply / 2)

        pool_tokens = spec.limits.blocks_within(self._queue.constraints.guard_percent) * spec.limits.block_tokens
        most = min(spec.step_sequences, pool_tokens / (tokens + reply))
        fixed_s = costs.fixed_s(min(most, cohort.sessions / self._replicas))
        if work_s and self._tpot_s > fixed_s:
            most = min(most, reply * (self._tpot_s - fixed_s) / work_s)
        most = max(1.0, most)
        turn_s = reply * fixed_s + most * work_s
        budget_ms = traffic_class.p95_ttft_ms
        cycle_s = turn_s + of_class.pause_s + (DEFAULT_MAX_WAIT_S if budget_ms is None else budget_ms / 1000) / 2
        busy, each_replica = turn_s / cycle_s, cohort.sessions / self._replicas
        return _ClassLoad(
            each_replica * busy / most, each_replica * busy * (1 - busy) / most**2, cohort.sessions, cycle_s
        )

    def _apportion(self) -> None:
        request, sessions = self._request, self._queue.sessions
        tenant, weight = request.tenant, request.classified.caller.terms.weight
        self._add(self._own, tenant, weight, 0.0)
        for each, load in self._loads.items():
            newcomer = self._newcomer if each is self._own else 0.0
            counted = newcomer + sum([tally.sessions for tally in each.by_tenant.values()])
            per_session = self._with_margin * load.mean / counted if counted > 0 else 0.0
            self._add(each, tenant, weight, newcomer * per_session)
            for name, tally in each.by_tenant.items():
                self._add(each, name, tally.weight, tally.sessions * per_session)
        for each, works in sessions.first_turns.items():
            if each.priority <= request.classified.priority:
                for name, work in works.items():
                    share = work.work_s.per_second(self._now_s) / self._useful_share
                    self._first_turns += share
                    self._add(each, name, work.weight, share)

    def _add(self, of_class: ClassSessions, tenant: str, weight: float, load: float) -> None:
        if of_class.priority < self._own.priority:
            self.above += load
            return
        self.tenants.setdefault(tenant, TenantLoad(weight)).load += load
        if tenant == self._request.tenant:
            self._own_tenant[of_class] += load
