"""The constraints that a contract puts on one backend, and the reason that a request is given when one binds."""

from math import inf
from typing import Literal, NamedTuple

from kvgate.costs.step import NO_WORK, StepCosts
from kvgate.policies.contract.model import Contract, Priority, TrafficClass
from kvgate.policies.decisions import Reason
from kvgate.policies.request import BackendLimits, ClassifiedRequest

GUARD_RULE = "guards.reject_if_kv_pressure_above_percent"

_TPOT_TARGET_SHARE = 0.99  # of the TPOT budget; the rest absorbs delivery
# An arrival waits out the step in progress, then fills a step of its own, so steps must be short beside its budget.
_STEPS_IN_TIGHTEST_TTFT = 10
_PREFILL_TO_OVERHEAD = 8  # but a step that is mostly overhead wastes the backend, so it may be longer
_LEAST_STEPS_IN_TIGHTEST_TTFT = 4  # for as long as the budget has room for these, and half as long in any case
_MOST_STEP_ROWS = 8192
_LEAST_USEFUL_SHARE = 0.2  # a TPOT that no number of replicas could keep must not ask for them all

Owner = tuple[str, str]  # ("class" or "tenant", its name)


class WaitReason(NamedTuple):
    """The reason why a request cannot start now."""

    reason: Reason
    rule: str | None
    cause: str  # completes "It cannot start now: ..."
    bottleneck: Literal["prefill", "decode", "kv"] | None = None


class KVCap(NamedTuple):
    """A class's or a tenant's `max_kv_percent`, in blocks. It holds back its owner's requests and nobody else's."""

    owner: Owner
    blocks: int
    wait_reason: WaitReason


class SloConstraints:
    """The latency budgets and the KV guard of all the classes that can reach one backend."""

    def __init__(self, contract: Contract, backend: str) -> None:
        every_class = contract.traffic_classes.values()
        self.classes = classes = [c for c in every_class if c.backend in (None, backend) or backend in c.route_to]
        self.guard_percent = contract.guards.reject_if_kv_pressure_above_percent
        rule = None if self.guard_percent is None else GUARD_RULE
        self.kv_full = WaitReason(Reason.KV_PRESSURE, rule, "the KV pool has no room for it", "kv")
        self.kv_kept = WaitReason(Reason.KV_PRESSURE, rule, "the KV blocks left are kept for higher priorities", "kv")
        self._tightest_ttft_s = min((c.p95_ttft_ms for c in classes if c.p95_ttft_ms is not None), default=inf) / 1000
        self._tightest_tpot_s = _tightest_tpot_s(classes)
        # Indexed by priority: the classes above it, how many priorities they have, and their tightest TPOT target.
        self.classes_above = [[c for c in classes if c.priority < priority] for priority in Priority]
        self.levels_above = [len({c.priority for c in above}) for above in self.classes_above]
        self.tpot_above_s = [_tightest_tpot_s(above) for above in self.classes_above]

    def max_prefill_s(self, costs: StepCosts) -> float:
        """The most prefill that one step may hold."""
        ttft_s, efficient_s = self._tightest_ttft_s, _PREFILL_TO_OVERHEAD * costs.step_s
        affordable_s = min(efficient_s, ttft_s / _LEAST_STEPS_IN_TIGHTEST_TTFT)
        return max(ttft_s / _STEPS_IN_TIGHTEST_TTFT, affordable_s, efficient_s / 2)

    def useful_share(self, costs: StepCosts) -> float:
        """The share of a busy backend's time that is not overhead, with steps as long as the budgets allow."""
        longest_step_s = min(self._tightest_tpot_s, costs.step_s + self.max_prefill_s(costs))
        fixed_s = costs.fixed_s(costs.chunk_within(longest_step_s, NO_WORK, 0, _MOST_STEP_ROWS))
        return max(1 - fixed_s / longest_step_s, _LEAST_USEFUL_SHARE)


def tpot_target_s(p95_tpot_ms: float | None) -> float:
    """The time per output token to aim for under this budget."""
    return inf if p95_tpot_ms is None else _TPOT_TARGET_SHARE * p95_tpot_ms / 1000


def _tightest_tpot_s(classes: list[TrafficClass]) -> float:
    return min((tpot_target_s(c.p95_tpot_ms) for c in classes), default=inf)


def owners_of(request: ClassifiedRequest) -> tuple[Owner, Owner]:
    return ("class", request.traffic_class.name), ("tenant", request.caller.tenant)


def kv_caps_of(request: ClassifiedRequest, limits: BackendLimits) -> list[KVCap]:
    traffic_class, terms = request.traffic_class, request.caller.terms
    percents = traffic_class.max_kv_percent, terms.quotas.max_kv_percent
    if percents == (None, None):
        return []
    rules = f"traffic_classes.{traffic_class.name}.max_kv_percent", terms.rules.get("quotas.max_kv_percent")
    caps = []
    for (kind, name), percent, rule in zip(owners_of(request), percents, rules, strict=True):
        if percent is not None:
            wait_reason = WaitReason(Reason.KV_PRESSURE, rule, f"its {kind} holds all the KV blocks that it may", "kv")
            caps.append(KVCap((kind, name), limits.blocks_within(percent), wait_reason))
    return caps
