"""The load balancer: which replica of a pool takes a request.

A count of open requests says little about an LLM server, whose requests differ in cost by orders of magnitude and whose
prefix cache may already hold most of a prompt. So the request is forecast on each replica, and goes where this is
least:

    cost = TTFT + _PREFILL_WEIGHT * prefill time + min(reply tokens, _REPLY_TOKENS_WEIGHED) * TPOT

The prefill is already part of the TTFT. It is counted again because it also delays the replica's other requests and
pushes their prefixes out of the cache, and that term is what makes routing prefix-aware. Whatever the cost, a replica
that would be late comes last, and one that has lately said that it is busy comes after those that are free. If any
replica has room now, the request starts now, on the best of those where nothing worse than prefill is in its way.

A session sticks to the replica of its last turn. A new one begins where rendezvous hashing puts it, among the replicas
that have no more than their share of sessions, so gateways mostly agree without talking. An unnamed request that is
unlikely to be continued sticks to none. The stickiness is only a discount on the cost, so a session leaves a replica
that is overloaded. In a large pool a full forecast for every replica would be too slow, so three cheap measures first
make a shortlist.
"""

from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from heapq import nsmallest
from typing import NamedTuple

from kvgate.policies.admission.forecast import PREFILL_AHEAD, RelativeForecast
from kvgate.policies.admission.pool import Replica
from kvgate.policies.admission.request import AdmissionRequest, Estimate
from kvgate.policies.decisions import Forecast

_SHORTLIST = 2  # by each measure
_PREFILL_WEIGHT = 6.0
_REPLY_TOKENS_WEIGHED = 16  # enough to spread decodes, too few to outweigh a long cached prefix
_STICKY_DISCOUNT = 0.5  # a session moves only to a replica that is twice as good


class ReplicaChoice(NamedTuple):
    """A replica, with a request's estimate and forecast there."""

    replica: Replica
    estimate: Estimate
    forecast: RelativeForecast

    def is_trial(self, now_s: float) -> bool:
        """Whether it would start now and test costs that have aged. See `cost_age`."""
        return self.forecast.wait_reason is None and self.replica.load.needs_trial(now_s)

    def since_arrival(self, request: AdmissionRequest, now_s: float) -> Forecast:
        """The forecast as the caller is told it."""
        forecast, waited_s = self.forecast, now_s - request.arrived_s
        ttft_s = waited_s + forecast.ttft_s
        return Forecast(
            queue_ms=1000 * (waited_s + forecast.wait_s) if forecast.wait_reason else 0.0,
            ttft_ms=round(1000 * ttft_s, 1),
            tpot_ms=1000 * forecast.tpot_s,
            total_ms=1000 * (ttft_s + (self.estimate.reply_tokens - 1) * forecast.tpot_s),
            kv_peak_percent=forecast.kv_peak_percent,
        )


def shortlist(request: AdmissionRequest, members: Sequence[Replica], now_s: float) -> Sequence[Replica]:
    """The replicas that are worth a full forecast. A session's sticky replica comes first."""
    if len(members) == 1:
        return members
    others = [replica for replica in members if replica.name != request.failed_on] or members
    unpaused = [replica for replica in others if replica.paused_until_s(request) <= now_s] or others
    homes = [replica for replica in unpaused if replica.name in request.turn.replicas] or unpaused
    sticky = [max(homes, key=partial(_rendezvous_hash, request.classified.session))] if _is_sticky(request) else []
    if len(unpaused) <= 3 * _SHORTLIST:
        return list(dict.fromkeys([*sticky, *unpaused]))

    def rough_cost_s(replica: Replica) -> float:
        load = replica.load
        _, own_s = load.prefill_of(request.candidate)
        return load.backlog_s + (1 + _PREFILL_WEIGHT) * own_s + _REPLY_TOKENS_WEIGHED * load.decode_step_s

    measures = rough_cost_s, lambda replica: replica.load.pressure_percent, lambda replica: replica.load.backlog_s
    return list(dict.fromkeys([*sticky, *(best for key in measures for best in nsmallest(_SHORTLIST, unpaused, key))]))


def choose(request: AdmissionRequest, choices: Sequence[ReplicaChoice], now_s: float) -> ReplicaChoice:
    """The best of the choices, which are in the order of the shortlist."""
    any_avoided = any(now_s < choice.replica.backoff.avoid_until_s for choice in choices)

    def cost(choice: ReplicaChoice) -> tuple[bool, bool, float]:
        replica, estimate, forecast = choice
        reply_s = min(estimate.reply_tokens, _REPLY_TOKENS_WEIGHED) * forecast.tpot_s
        cost_s = forecast.ttft_s + _PREFILL_WEIGHT * estimate.prefill_s + reply_s
        is_sticky = _is_sticky(request) and choice is choices[0]
        is_late = now_s + forecast.cautious_ttft_s > request.ttft_deadline_s
        # A replica that has lately refused a request comes after those that are free, but not after a queue.
        is_doubtful = any_avoided and (forecast.wait_reason is not None or now_s < replica.backoff.avoid_until_s)
        return is_late, is_doubtful, cost_s * (_STICKY_DISCOUNT if is_sticky else 1)

    if all(choice.forecast.wait_reason for choice in choices):
        return min(choices, key=cost)
    # To prefill a session's history elsewhere costs more than a short wait for the replica that holds it.
    home = choices[0]
    is_held = request.continues_session and home.estimate.cached_tokens > 0
    if is_held and home.forecast.wait_reason not in (None, PREFILL_AHEAD) and min(choices, key=cost) is home:
        return home
    # Waiting here for a better replica would leave the free one idle, so it waits in the better one's own queue.
    best = min((choice for choice in choices if choice.forecast.wait_reason in (None, PREFILL_AHEAD)), key=cost)
    best.forecast.wait_reason, best.forecast.wait_s = None, 0.0
    return best


def _is_sticky(request: AdmissionRequest) -> bool:
    return request.classified.session_is_named or bool(request.turn.replicas)


def _rendezvous_hash(session: bytes, replica: Replica) -> bytes:
    return blake2b(session + replica.name.encode(), digest_size=8).digest()
