"""Each tenant's share of the work that the backends were asked for, and the tenant that asks for far too much.

Work is a backend's time by admission's estimate, since one long prompt can cost as much as a hundred short ones. A
request that is refused for load counts in full: a flood that is mostly refused still fills the queues. One that never
reached admission, as for a quota, cost the backends nothing, and a batch job takes only what is spare.
"""

from collections.abc import Mapping
from typing import NamedTuple

from kvgate.gateway.telemetry.labels import OTHER
from kvgate.policies.admission.request import AdmissionRequest

_LEAST_TOKEN_S = 1e-8  # far below any real cost, so that tokens decide only where the fit has found none
_LEAST_EXCESS = 0.25  # of all the work, beyond its fair share
_TIMES_THE_NEXT = 3  # weight for weight


class TenantWork(NamedTuple):
    """The work that one tenant asked for, and its weight in the fair queue."""

    work_s: float = 0.0
    weight: float = 1.0

    def plus(self, request: AdmissionRequest) -> "TenantWork":
        return TenantWork(self.work_s + work_s_of(request), request.classified.caller.terms.weight)


class Share(NamedTuple):
    """The part of all the work that a tenant asked for, and the part that its weight would give it."""

    work_share: float = 0.0
    fair_share: float = 0.0

    @property
    def excess(self) -> float:
        return self.work_share - self.fair_share


def work_s_of(request: AdmissionRequest) -> float:
    """The estimate takes a reply to be as long as its class's usually are, so the real length corrects it."""
    if request.classified.batch:
        return 0.0
    estimate, reply_tokens = request.estimate, request.usage.generated_tokens / request.candidate.sequences
    if not request.usage.stopped:
        reply_tokens = max(reply_tokens, estimate.reply_tokens)
    return max(estimate.prefill_s + reply_tokens * estimate.decode_s, _LEAST_TOKEN_S * estimate.total_tokens)


def shares_of(tenants: Mapping[str, TenantWork]) -> dict[str, Share]:
    """Among the tenants that asked for any work, since the fair queue keeps nothing back for an idle one."""
    active = {name: each for name, each in tenants.items() if each.work_s}
    work_s, weight = sum(each.work_s for each in active.values()), sum(each.weight for each in active.values())
    return {name: Share(each.work_s / work_s, each.weight / weight) for name, each in active.items()}


def dominant_tenant(shares: Mapping[str, Share]) -> str | None:
    """The one that is far over its fair share, and far beyond the largest of the others. `other` is many tenants."""
    name = max(shares, key=lambda each: shares[each].excess, default=None)
    if name is None or name == OTHER or shares[name].excess < _LEAST_EXCESS:
        return None
    own, runner_up = shares[name], max(share for other, share in shares.items() if other != name)
    is_far_beyond = own.work_share / own.fair_share >= _TIMES_THE_NEXT * runner_up.work_share / runner_up.fair_share
    return name if is_far_beyond else None
