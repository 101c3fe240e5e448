"""The load that sessions put on a backend, where 1 is the most that it can carry within their budgets.

A session is either in a turn or in a pause, so n of them are a finite source, as in Engset's model of a telephone
exchange. A replica can run `most` turns at once: as many as it has slots and KV blocks for, and as keep a step within
the tightest TPOT budget. With that many running, a turn takes `turn_s`, and a session is in one with the chance

    busy = turn_s / (turn_s + pause + half the wait that its class allows)

The number in a turn is then binomial. A crowd that clears within the allowed wait harms nobody, so that number is
averaged over the wait, and the load is its 95th percentile over `most`. What this model misses shows as late turns,
which raise their class's margin.

The KV of paused sessions is no hard limit, since a turn can prefill its history again. If the sessions' contexts
outgrow the pool, the excess is charged to every turn as prefill. That stops long agents soon after their KV is full,
and lets short chats with long pauses far outnumber what the pool could hold. But on a backend with no idle time, such
prefill is taken from other turns, so one more session means that fewer finish. While new sessions are in surplus, the
load is therefore at least the lesser of the pool's fill and the backend's utilization.

Sessions grow, and a wave that began together peaks together, so a class's load is the highest over its outlook. First
turns, and so all one-shot requests, are open traffic beside the sessions: they count by the time that they have lately
taken.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from math import ceil, inf, log, sqrt
from typing import NamedTuple

from kvgate.policies.admission.backend_queue import BackendQueue
from kvgate.policies.admission.constraints import tpot_target_s
from kvgate.policies.admission.request import DEFAULT_MAX_WAIT_S, AdmissionRequest
from kvgate.policies.admission.session_demand import TENANTS_COMPARED, WORK_HALF_LIFE_S, ClassSessions, Cohort, View

_P95_DEVIATIONS = 1.645


class _ClassLoad(NamedTuple):
    mean: float
    variance: float
    cycle_s: float  # from one turn to the next
    utilization: float  # the share of the time that its turns would take, if none slowed another


_NO_LOAD = _ClassLoad(0.0, 0.0, 0.0, 0.0)


@dataclass(slots=True)
class _TenantPart:
    by_class: dict[ClassSessions, float]
    load: float = 0.0
    weight: float = 1.0

    def add(self, of_class: ClassSessions, load: float) -> None:
        self.by_class[of_class] = self.by_class.get(of_class, 0.0) + load
        self.load += load


class SessionLoad:
    """A snapshot of the load at a request's priority and above.

    The first turn of a class that has sessions counts as one more.
    """

    def __init__(
        self,
        queue: BackendQueue,
        holding: list[ClassSessions],
        request: AdmissionRequest,
        now_s: float,
        view: View = View.NOW,
    ) -> None:
        self._queue, self._request, self._now_s = queue, request, now_s
        self._own = own = queue.sessions.of(request)
        self._replica, self._replicas = queue.pool.members[0].load, len(queue.pool.members)
        self._guard_blocks = self._replica.limits.blocks_within(queue.constraints.guard_percent)
        self._useful_share = queue.constraints.useful_share(self._replica.costs) * self._replicas
        self._open = queue.sessions.with_first_turns(own.priority, now_s)
        self._tpot_s = min([tpot_target_s(each.traffic_class.p95_tpot_ms) for each in (*holding, *self._open)])

        begins = request.turn.needs_room and own in holding
        self._newcomer = own.chance_after(1) if begins else 0.0
        newcomers = {own: request.prompt_tokens} if begins else {}
        outlooks = {each: cohorts for each in holding if (cohorts := each.outlook(view, newcomers.get(each)))}
        cache_tokens = self._cache_tokens(outlooks)
        peaks = {each: max(map(_most_tokens, cohorts)) for each, cohorts in outlooks.items()}
        all_tokens = sum(peaks.values())
        self._loads = {
            each: max([self._load_of(each, cohort, all_tokens - peaks[each], cache_tokens) for cohort in cohorts])
            for each, cohorts in outlooks.items()
        }
        means, variances, _, utilizations = zip(*self._loads.values(), _NO_LOAD, strict=True)
        to_p95 = 1 + _P95_DEVIATIONS * sqrt(sum(variances)) / sum(means) if sum(means) else 1.0
        self._sessions = {each: load.mean * to_p95 * each.margin for each, load in self._loads.items()}
        self._first_turns = sum([each.first_turns_s.per_second(now_s) for each in self._open]) / self._useful_share
        of_sessions = sum(self._sessions.values())
        self.total = of_sessions + self._first_turns
        least = min(all_tokens / cache_tokens, sum(utilizations) + self._first_turns)
        if own.is_in_surplus and of_sessions and least > self.total:
            scale = (least - self._first_turns) / of_sessions
            self._sessions, self.total = {each: scale * load for each, load in self._sessions.items()}, least

    @property
    def of_sessions(self) -> float:
        return self.total - self._first_turns

    def within_share(self) -> float:
        """The load if no tenant had more for its weight than the request's own. This is max-min fairness.

        A tenant's one-shot requests yield to its sessions at once, so they count for no more than those do.
        """
        tenant, weight = self._request.tenant, self._request.classified.caller.terms.weight
        parts = self._parts_of([tenant, *self._busiest_tenants()])
        by_class = parts.pop(tenant).by_class
        own_class = by_class.get(self._own, 0.0)
        yielded = sum([max(0.0, load - own_class) for each, load in by_class.items() if each not in self._sessions])
        level = (sum(by_class.values()) - yielded) / weight
        return self.total - yielded - sum([max(0.0, other.load - level * other.weight) for other in parts.values()])

    def owed(self) -> float:
        """What the tenants that are being refused sessions lack, to be level with the request's own as it is."""
        tenant, weight = self._request.tenant, self._request.classified.caller.terms.weight
        refusals = self._queue.sessions.recent_refusals(self._request, self._now_s)
        claimants = {name: each.weight for name, each in refusals.items() if each.was_full}
        if not (claimants and (level := self._parts_of([tenant], with_newcomer=False)[tenant].load / weight)):
            return 0.0
        parts = self._parts_of(claimants)
        return sum([max(0.0, level * w - parts[name].load) for name, w in claimants.items()])

    def has_more_than(self, tenants: Mapping[str, float], times: float) -> bool:
        """Whether the request's tenant would still have this much more than one of these, had it given it a session.

        `tenants` has their weights.
        """
        one, weight = self._one_session(), self._request.classified.caller.terms.weight
        parts = self._parts_of([self._request.tenant, *tenants])
        least = min([(parts[name].load + one) / its_weight for name, its_weight in tenants.items()], default=inf)
        return (parts[self._request.tenant].load - one) / weight > times * least

    def time_to_shed_s(self, excess: float) -> float:
        """How long it takes for this much load to end, if nothing takes its place. Sessions end whole."""
        per_second = self._first_turns * log(2) / WORK_HALF_LIFE_S
        for each, load in self._sessions.items():
            per_second += load / (each.later_turns * self._loads[each].cycle_s)
        if self._newcomer and (one := self._one_session()):
            excess = one * ceil(excess / one)
        return excess / per_second if per_second else inf

    def _one_session(self) -> float:
        """The load of a session of the request's class."""
        return self._sessions.get(self._own, 0.0) / max(1.0, self._own.live.sessions + self._newcomer)

    def _cache_tokens(self, with_sessions: Container[ClassSessions]) -> int:
        """The room for sessions' contexts that one-shot requests leave."""
        in_use = self._queue.pool.blocks_by_owner
        one_shots = sum([in_use["class", each.traffic_class.name] for each in self._open if each not in with_sessions])
        return max(1, self._replicas * self._guard_blocks - one_shots) * self._replica.limits.block_tokens

    def _load_of(self, of_class: ClassSessions, cohort: Cohort, others_tokens: float, cache_tokens: int) -> _ClassLoad:
        """`others_tokens` is the context of other classes' sessions, which share the cache."""
        costs, spec, tokens = self._replica.costs, self._replica.spec, cohort.tokens
        missed = max(of_class.missed.value, 1 - cache_tokens / (_most_tokens(cohort) + others_tokens + 1))
        fresh = int(min(max((of_class.fresh if of_class.fresh.count else of_class.growth).value, 0), tokens))
        reply = max(1.0, of_class.reply.value)
        history = int(tokens) - fresh
        work_s = costs.of_prefill(history, fresh) + missed * costs.of_prefill(0, history)
        work_s += reply * costs.of_decodes(1, tokens + reply / 2)

        sessions = cohort.sessions / self._replicas
        most = min(spec.step_sequences, self._guard_blocks * spec.limits.block_tokens / (tokens + reply))
        fixed_s = costs.fixed_s(min(most, max(sessions, 1.0)))
        if work_s and self._tpot_s > fixed_s:
            most = min(most, reply * (self._tpot_s - fixed_s) / work_s)
        most = max(1.0, most)
        turn_s, budget_ms = reply * fixed_s + most * work_s, of_class.traffic_class.p95_ttft_ms
        wait_s = DEFAULT_MAX_WAIT_S if budget_ms is None else budget_ms / 1000
        cycle_s = turn_s + of_class.pause_s + wait_s / 2
        busy = turn_s / cycle_s
        variance = sessions * busy * (1 - busy) * turn_s / (turn_s + wait_s)
        utilization = sessions * work_s / (of_class.pause_s + reply * fixed_s + work_s)
        return _ClassLoad(sessions * busy / most, variance / most**2, cycle_s, utilization)

    def _busiest_tenants(self) -> Iterable[str]:
        """Those most lately active, since to compare all would be slow. Any other counts in full."""
        names = [name for each in self._sessions for name in islice(reversed(each.by_tenant), TENANTS_COMPARED)]
        return [*names, *(name for each in self._open for name in each.first_turns_by_tenant)]

    def _parts_of(self, tenants: Iterable[str], with_newcomer: bool = True) -> dict[str, _TenantPart]:
        """These tenants' load at the request's priority. Each class is read once, for the tenants that it has."""
        parts, priority = {name: _TenantPart({}) for name in dict.fromkeys(tenants)}, self._own.priority
        for each, load in self._sessions.items():
            if each.priority == priority:
                newcomer, held = self._newcomer if each is self._own else 0.0, {}
                for name in parts.keys() & each.by_tenant.keys():
                    held[name], parts[name].weight = each.by_tenant[name].sessions, each.by_tenant[name].weight
                if with_newcomer and (own := self._request.tenant) in parts:
                    held[own] = held.get(own, 0.0) + newcomer
                for name, sessions in held.items():
                    if sessions > 0:
                        parts[name].add(each, load * sessions / max(each.live.sessions + newcomer, sessions))
        for each in self._open:
            if each.priority == priority:
                for name in parts.keys() & each.first_turns_by_tenant.keys():
                    work_s, parts[name].weight = each.first_turns_by_tenant[name]
                    parts[name].add(each, work_s.per_second(self._now_s) / self._useful_share)
        return parts


def _most_tokens(cohort: Cohort) -> float:
    """The context of a cohort at p95: which of its sessions end is chance."""
    return (cohort.sessions + _P95_DEVIATIONS * sqrt(cohort.sessions / 4)) * cohort.tokens
