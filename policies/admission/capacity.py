"""The capacity model: whether a replica has room for one more request, and if not, when it will.

A running sequence holds three things until it ends: KV blocks, a slot in the batch, and a part of every decode step.
Each has a limit. Blocks may fill the pool up to the contract's guard, slots are the server's batch size, and the
decodes together must fit the tightest TPOT target, less half of the part that prefill has in the recent mix of work.
A class with error budget saved may overrun that a little, since its replies are then ahead of their budgets. Each limit
applies a second time, and more tightly, to lower priorities, which keeps headroom for those above.

Blocks are counted at their future peak. Reserving every `max_tokens` would leave most of the pool empty, and counting
only the blocks held now would lead to preemptions. All sequences grow by a token a step, so the peak comes just as one
of them ends. With sequences sorted by the tokens that they have to come, r(1) >= r(2) >= ..., and holding h(i) tokens
now,

    peak = max over k of  h(1) + ... + h(k) + k * r(k)

as in LightLLM's past-future scheduler. The tokens to come are predicted from recent replies, in `demand`.

If a limit is exceeded, the wait is the time by which enough running requests will have ended to make up the excess and
the needs of the waiters ahead. This assumes that steps keep their present length, and that nobody else takes the room.

All that takes time for each running sequence. So a limit is first held against the most that they could all need.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from math import inf, sqrt
from operator import attrgetter, neg
from typing import Literal, NamedTuple

from kvgate.costs.pacing import NO_OVERDRAFT, Overdraft
from kvgate.costs.step import StepCosts
from kvgate.policies.admission.constraints import KVCap, SloConstraints, WaitReason, owners_of, tpot_target_s
from kvgate.policies.admission.demand import Demand
from kvgate.policies.admission.fair_queue import Backlog
from kvgate.policies.admission.replica_load import ReplicaLoad
from kvgate.policies.admission.request import AdmissionRequest, Estimate
from kvgate.policies.contract.model import Priority
from kvgate.policies.data_struct import DataStruct
from kvgate.policies.decisions import Reason

# The risks that a class runs when it has saved all the error budget that it can.
_MOST_OVERDRAFT = 0.6  # of the time that its TPOT budget gives a mean reply
_MOST_OVERRUN = 0.1  # of its TPOT budget, by the decodes alone
_LAST_CHANCE = 3  # times the overdraft

EXTERNAL_REPLY_TOKENS = 64
_KEPT_FOR_EACH_PRIORITY_ABOVE = 0.2  # of the slots and of the decodes' time, at most
_MAX_HEADROOM = 0.5  # of the blocks under the guard

_NO_SLOT = WaitReason(Reason.BACKEND_BUSY, None, "the backend runs as many sequences as it may", "decode")
_TOO_SLOW = WaitReason(Reason.BACKEND_BUSY, None, "one more sequence would slow replies past a p95_tpot_ms", "decode")


def can_keep_tpot(tpot_s: float, decode_s: float, costs: StepCosts) -> bool:
    """Whether a sequence that adds `decode_s` to each step could keep this TPOT, at least alone."""
    return costs.step_s + decode_s < tpot_s


class ForecastContext(NamedTuple):
    """The inputs that the forecasts of all of one backend's replicas share."""

    demand: Demand
    constraints: SloConstraints
    replicas: int

    def overdraft(self, priority: int, now_s: float) -> Overdraft:
        """What the classes whose replies a prefill of this priority slows can all afford.

        Replies catch up in lulls between prefills. With few of those, an overdraft would only leave them all behind.
        """
        usual_s = own_s = inf
        most = _MOST_OVERDRAFT * min(2 * self.demand.lull_share, 1.0) ** 2
        for each, demand in self.demand.active(self.constraints.classes, now_s):
            if each.p95_tpot_ms is not None and each.priority <= priority:
                most_s = most * demand.mean_tokens * tpot_target_s(each.p95_tpot_ms)
                usual_s = min(usual_s, most_s * demand.error_budget.risk(for_lower_priority=each.priority < priority))
                own_s = min(own_s, most_s * demand.error_budget.risk(for_lower_priority=False))
        return NO_OVERDRAFT if own_s == inf else Overdraft(usual_s, _LAST_CHANCE * own_s)


class RunningRequest(DataStruct):
    """A running sequence as the capacity model sees it: when it will end, and what it then gives back."""

    ends_in_s: float
    request: AdmissionRequest | None  # None: a part of the external load
    priority: int
    tokens: float
    tokens_to_come: float
    blocks: float  # at its end
    decode_s: float  # its part of each step
    slots: float = 1


class Limit(DataStruct, frozen=True):
    """A limit on one thing that sequences hold, and what a new request asks of it."""

    wait_reason: WaitReason
    of: Literal["blocks", "slots", "decode_s"]
    from_rank: int  # it is on the sequences of this priority and below
    capacity: float
    wanted: float  # by the new request
    wanted_ahead: float  # by the waiters before it


class PeakBlocks:
    """The most KV blocks that a set of growing sequences will hold at once, with or without newcomers."""

    def __init__(self, sequences: Iterable[tuple[float, float]], claimed_blocks: int, block_tokens: int) -> None:
        """Each sequence is its tokens to come and its tokens so far. `claimed_blocks` counts a shared prefix once."""
        self._block_tokens = block_tokens
        longest_first = sorted(sequences, reverse=True)
        held = [tokens + block_tokens - 1 for _, tokens in longest_first]
        unshared = min(1.0, (claimed_blocks + len(held)) * block_tokens / sum(held)) if held else 1.0
        self._steps = [steps for steps, _ in longest_first]
        self._held_by_first = [unshared * tokens for tokens in accumulate(held, initial=0)]
        self._at_ends = [self._held_by_first[alive] + alive * steps for alive, steps in enumerate(self._steps, 1)]
        self._peak_without = max(self._at_ends, default=0.0)
        # With the reply of a newcomer that outlives sequence i, and so all after it.
        outlived = [tokens + steps for tokens, steps in zip(self._at_ends, self._steps, strict=True)]
        self._peak_from = [*accumulate(reversed(outlived), max, initial=0.0)][::-1]

    def with_more(self, prompt_tokens: int, reply_tokens: float, sequences: int) -> float:
        """`prompt_tokens` is what the newcomers start with in all."""
        outlasting = bisect_right(self._steps, -reply_tokens, key=neg)
        at_own_end = self._held_by_first[outlasting] + (outlasting + sequences) * reply_tokens
        earlier = self._peak_from[outlasting]
        if sequences > 1:
            ends = zip(self._at_ends[outlasting:], self._steps[outlasting:], strict=True)
            earlier = max((tokens + sequences * steps for tokens, steps in ends), default=0.0)
        with_it = prompt_tokens + sequences * (self._block_tokens - 1) + max(at_own_end, earlier)
        return max(self._peak_without, with_it) / self._block_tokens


class CapacityLimits:
    """The limits of one replica, as of its present load."""

    def __init__(self, load: ReplicaLoad, context: ForecastContext) -> None:
        self._load = load
        self._demand, self._constraints, self._replicas = context
        self.guard = load.limits.blocks_within(self._constraints.guard_percent)
        self._allowances: dict[int, float] = {}

    def within_reach(
        self, request: AdmissionRequest, estimate: Estimate, tpot_s: float, ahead: Backlog, now_s: float
    ) -> list[Limit]:
        """Those that the request might exceed. One that is alone always has room."""
        load, external, candidate = self._load, self._load.external, request.candidate
        if not (slots := len(load.running) + external.decodes):
            return []
        sums, block_tokens = load.sums, load.limits.block_tokens
        tokens = sums.most_tokens + external.decodes * EXTERNAL_REPLY_TOKENS
        most = {
            "blocks": tokens / block_tokens + external.blocks + slots + candidate.sequences,  # with all last blocks
            "slots": slots,
            "decode_s": load.costs.of_decodes(slots, sums.context_tokens + external.context_tokens),
        }
        limits = self._all(request, estimate, tpot_s, ahead, now_s)
        return [each for each in limits if most[each.of] + each.wanted + each.wanted_ahead > each.capacity]

    def _all(
        self, request: AdmissionRequest, estimate: Estimate, tpot_s: float, ahead: Backlog, now_s: float
    ) -> list[Limit]:
        """The limits on all requests, then those that keep headroom for the priorities above its own."""
        load, costs, rank, constraints = self._load, self._load.costs, request.rank, self._constraints
        slots, sequences = min(load.spec.step_sequences, load.spec.step_tokens), request.candidate.sequences
        block_tokens = load.limits.block_tokens
        blocks = (load.limits.tokens_at_start(request.candidate) + sequences * estimate.reply_tokens) / block_tokens
        blocks_ahead, decode_ahead_s = ahead.tokens / block_tokens, costs.of_decodes(ahead.requests, ahead.tokens)
        fixed_s = costs.fixed_s(load.decode_work.rows + sequences)
        limits = [
            Limit(constraints.kv_full, "blocks", 0, self.guard, blocks, blocks_ahead),
            Limit(_NO_SLOT, "slots", 0, slots, sequences, ahead.requests),
        ]
        decode_part = 1 - self._demand.prefill_part(now_s) / 2
        if tpot_s < inf:
            risked_s = _MOST_OVERRUN * tpot_s * sqrt(self._demand.of(request).error_budget.saved)
            spare_s = decode_part * (tpot_s - fixed_s) + risked_s
            limits.append(Limit(_TOO_SLOW, "decode_s", 0, spare_s, estimate.decode_s, decode_ahead_s))

        if levels_above := constraints.levels_above[rank]:
            limits.append(Limit(constraints.kv_kept, "blocks", rank, self.allowance(rank, now_s), blocks, blocks_ahead))
            own_part = 1 - levels_above * _KEPT_FOR_EACH_PRIORITY_ABOVE * (
                1 - self._lent_by_those_above(request, now_s)
            )
            limits.append(Limit(_NO_SLOT, "slots", rank, own_part * slots, sequences, ahead.requests))
            above_s = constraints.tpot_above_s[rank]
            if above_s < inf and can_keep_tpot(above_s, costs.decode_s, costs):
                spare_s = own_part * decode_part * (above_s - fixed_s)
                limits.append(Limit(_TOO_SLOW, "decode_s", 0, spare_s, estimate.decode_s, decode_ahead_s))
        return limits

    def _lent_by_those_above(self, request: AdmissionRequest, now_s: float) -> float:
        """The part of their headroom that it may use, as far as they have error budget left. It must need it."""
        if not request.has_ttft_deadline:
            return 0.0
        above = self._demand.active(self._constraints.classes_above[request.rank], now_s)
        return min([demand.error_budget.saved for _, demand in above], default=1.0)

    def allowance(self, rank: int, now_s: float) -> float:
        """The blocks under the guard, less what the classes above have lately needed and their largest request."""
        if rank not in self._allowances:
            above = self._constraints.classes_above[rank]
            seen = [self._demand.by_class[c.name] for c in above if c.name in self._demand.by_class]
            largest = max((c.max_prompt_tokens + c.max_output_tokens for c in above), default=0)
            lately = sum(demand.peak_blocks.at(now_s) for demand in seen) / self._replicas
            headroom = self._load.limits.blocks_for(largest) + lately
            self._allowances[rank] = self.guard - min(headroom, _MAX_HEADROOM * self.guard)
        return self._allowances[rank]


class CapacityModel:
    """A snapshot of one replica's running requests, in the order in which they are expected to end."""

    def __init__(
        self, load: ReplicaLoad, running: Sequence[RunningRequest], limits: CapacityLimits, context: ForecastContext
    ) -> None:
        self._load = load
        self._limits = limits
        _, self._constraints, self._replicas = context
        self.by_end = sorted(running, key=attrgetter("ends_in_s"))
        self._totals: dict[Hashable, list[float]] = {}
        sequences = [(each.tokens_to_come, each.tokens) for each in running]
        self._peak = PeakBlocks(sequences, load.claimed_blocks, load.limits.block_tokens)

    @property
    def empty_in_s(self) -> float:
        return self.by_end[-1].ends_in_s if self.by_end else 0.0

    def peak_blocks(self, request: AdmissionRequest, estimate: Estimate) -> float:
        tokens = self._load.limits.tokens_at_start(request.candidate)
        return self._peak.with_more(tokens, estimate.reply_tokens, request.candidate.sequences)

    def is_above_guard(self, rank: int, now_s: float) -> bool:
        """Whether pressure that is above the guard stays so without what the engine would preempt for this rank."""
        overgrowth = self._overgrowth_below(rank, now_s)
        return not overgrowth or self._total_from(0, "blocks")[-1] - overgrowth > self._limits.guard

    def wait(
        self, request: AdmissionRequest, estimate: Estimate, limits: Iterable[Limit], most_s: float, now_s: float
    ) -> tuple[float, WaitReason | None]:
        """The time until there is room for it and for the waiters ahead, and at most `most_s` for any among decodes."""
        longest_s, wait_reason = 0.0, None
        for limit in limits:
            if limit.wait_reason is _TOO_SLOW and self._load.is_empty and self._load.needs_trial(now_s):
                continue
            freed = self._total_from(limit.from_rank, limit.of)
            if limit.wait_reason is self._constraints.kv_full:
                wanted = self.peak_blocks(request, estimate) - self._overgrowth_below(request.rank, now_s)
            else:
                wanted = freed[-1] + limit.wanted
            wait_s = self._wait_s(freed, limit.capacity, wanted, limit.wanted_ahead)
            if wait_s is not None and limit.wait_reason is _TOO_SLOW:
                wait_s = min(wait_s, most_s) if most_s > 0 else None
            if wait_s is not None and (wait_reason is None or wait_s > longest_s):
                longest_s, wait_reason = wait_s, limit.wait_reason
        return longest_s, wait_reason

    def wait_under(self, cap: KVCap, ahead: Backlog, request: AdmissionRequest) -> float:
        """The time until the cap has room for the request and for the waiters that it holds ahead."""
        load, owner = self._load, cap.owner

        def held(each: RunningRequest) -> int:
            return load.worst_blocks(other) if (other := each.request) and owner in owners_of(other.classified) else 0

        freed, blocks = self._total(owner, held), cap.blocks / self._replicas
        wanted, wanted_ahead = freed[-1] + load.worst_blocks(request), ahead.tokens / load.limits.block_tokens
        return self._wait_s(freed, blocks, wanted, wanted_ahead) or 0.0

    def _wait_s(self, freed: Sequence[float], capacity: float, wanted: float, wanted_ahead: float) -> float | None:
        """`freed` has running totals, as the running requests end. `wanted` is in all, with the new request."""
        excess, held = wanted - capacity, freed[-1]
        if excess + wanted_ahead <= 0 or not held:
            return None
        needed = min(excess, held) + wanted_ahead
        round_s = self.by_end[bisect_left(freed, min(needed, held)) - 1].ends_in_s
        # Past those now running, each further pool-full is taken to last as long as they do.
        return round_s * (1 + max(0.0, needed - held) / max(capacity, held))

    def _overgrowth_below(self, rank: int, now_s: float) -> float:
        """Blocks by which lower priorities' replies outgrow their allowance. The engine preempts them for it."""
        if rank == Priority.LOW or not (blocks := self._total_from(rank + 1, "blocks")[-1]):
            return 0.0
        block_tokens = self._load.limits.block_tokens

        def prompt_blocks(of: RunningRequest) -> float:
            request = of.request
            return request.prompt_tokens / block_tokens - request.shared_blocks if request and of.priority > rank else 0

        prompts = self._total(("prompts", rank), prompt_blocks)[-1]
        return max(0.0, blocks - max(self._limits.allowance(rank + 1, now_s), prompts))

    def _total_from(self, rank: int, resource: str) -> list[float]:
        amount = attrgetter(resource)
        return self._total((resource, rank), (lambda o: amount(o) if o.priority >= rank else 0) if rank else amount)

    def _total(self, key: Hashable, amount: Callable[[RunningRequest], float]) -> list[float]:
        if key not in self._totals:
            self._totals[key] = list(accumulate(map(amount, self.by_end), initial=0.0))
        return self._totals[key]
