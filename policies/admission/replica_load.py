"""The load of one replica as the gateway counts it, so that a burst cannot outrun the replica's last report."""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from operator import attrgetter
from typing import NamedTuple

from kvgate.costs.step import NO_WORK, StepCosts, StepWork
from kvgate.costs.tiers import TierCosts
from kvgate.policies.admission.cost_age import CostAge
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.admission.running_sums import RunningSums
from kvgate.policies.admission.tier_mirror import SharedTierMirror, TierMirror
from kvgate.policies.request import BackendCandidate, BackendLimits, TokenizedPrompt

_IS_PREFILLING = attrgetter("prefilling")


class PrefillOrder(StrEnum):
    """The way in which a server divides a step's prefill among the prompts that it holds."""

    BY_BUDGET = "by_budget"  # kvgate's engine: by rank and deadline, in chunks that the decodes have slack for
    IN_TURN = "in_turn"  # `step_tokens` a step, first come first served
    TOGETHER = "together"  # `step_tokens` of each a step, so a short prompt gets past a long one
    AT_ONCE = "at_once"  # a hosted API: no request waits for another


@dataclass(frozen=True, slots=True)
class ReplicaSpec:
    """The sizes of one replica, and how it schedules prefills."""

    limits: BackendLimits
    step_tokens: int
    step_sequences: int
    prefill_order: PrefillOrder = PrefillOrder.BY_BUDGET


class ExternalLoad(NamedTuple):
    """A replica's load from other gateways and other clients."""

    prefill_tokens: int = 0  # still to be computed
    decodes: int = 0  # sequences, prefilling ones included
    context_tokens: int = 0
    blocks: int = 0


class ReplicaLoad:
    """The sequences that run on one replica, the KV blocks that they claim, and a mirror of its prefix cache."""

    def __init__(self, spec: ReplicaSpec, costs: StepCosts) -> None:
        self.spec = spec
        self.limits = spec.limits
        self.costs = costs
        self.cost_age = CostAge()
        self.running: dict[int, AdmissionRequest] = {}
        self.in_lane: dict[int, AdmissionRequest] = {}
        self.external = ExternalLoad()
        self.tiers: TierMirror | None = None  # from the first report of an engine that has any
        self.changes = 0  # a version number, for whatever is computed from this
        self._sums: RunningSums | None = None  # until a sequence moves on or leaves
        self._decode_work = -1, NO_WORK  # with the version that it is of
        self._reported_blocks = self._reported_lane_blocks = 0
        self._unreported: dict[int, int] = {}  # prompt blocks by request, in the order handed over
        self._cached_keys: set[bytes] = set()

    @property
    def claimed_blocks(self) -> int:
        """With nothing running, whatever the last report held is on its way back."""
        return self.external.blocks + (self._reported_blocks + sum(self._unreported.values()) if self.running else 0)

    @property
    def lane_blocks(self) -> int:
        """The blocks that the batch lane holds, a shared prefix once, and that its newest requests will need."""
        waiting = [each for each in self.in_lane.values() if not (each.usage.peak_blocks and each.usage.kv_tokens)]
        needed = [self.limits.blocks_for(each.context_tokens - self._tokens_in_pool(each)) for each in waiting]
        return self._reported_lane_blocks + sum(needed)

    @property
    def is_empty(self) -> bool:
        return not (self.running or self.in_lane)

    @property
    def is_unused(self) -> bool:
        """Whether nothing but the batch lane runs here, from this gateway or from elsewhere."""
        return not (self.running or self.external.decodes)

    @property
    def is_oversubscribed(self) -> bool:
        """Whether it has been sent more than it has slots for, which only observed requests bring about."""
        return len(self.running) > self.spec.step_sequences

    @property
    def sums(self) -> RunningSums:
        if self._sums is None:
            self._sums = RunningSums()
            for request in self.running.values():
                self._add_to(self._sums, request)
        return self._sums

    @property
    def backlog_s(self) -> float:
        """The prefill that is still to be done."""
        return sum(self.sums.prefill_left_s) + self.costs.of_prefill(0, self.external.prefill_tokens)

    @property
    def has_backlog(self) -> bool:
        """The newest are asked first, as they are the likeliest to be in prefill."""
        return bool(self.external.prefill_tokens) or any(map(_IS_PREFILLING, reversed(self.running.values())))

    @property
    def decode_work(self) -> StepWork:
        """A step with no prefill in it, were all that it holds decoding."""
        if self._decode_work[0] != self.changes:
            context = self.sums.context_tokens + self.external.context_tokens
            sequences = len(self.running) + self.external.decodes
            share = self.spec.step_sequences / sequences if self.is_oversubscribed else 1
            self._decode_work = self.changes, self.costs.decoding(share * sequences, share * context)
        return self._decode_work[1]

    @property
    def decode_step_s(self) -> float:
        return self.costs.of_step(self.decode_work)

    @property
    def pressure_percent(self) -> float:
        return 100 * self.claimed_blocks / self.limits.total_blocks

    def needs_trial(self, now_s: float) -> bool:
        """Whether its costs are too old to refuse a request by. The engine learns them all from any step."""
        if self.spec.prefill_order is PrefillOrder.BY_BUDGET and not self.is_empty:
            return False
        if not (self.cost_age.is_stale(now_s) or self.cost_age.have_fallen(self.costs)):
            return False
        return not any(each.prefilling for each in (*self.running.values(), *self.in_lane.values()))

    def worst_blocks(self, request: AdmissionRequest) -> int:
        return self.limits.blocks_of(request.candidate, request.candidate.max_tokens) - request.shared_blocks

    def decodes_s(self, sequences: Collection[AdmissionRequest]) -> float:
        """What they add to each step."""
        return self.costs.of_decodes(len(sequences), sum([each.context_tokens for each in sequences]))

    def prefill_left_s(self, request: AdmissionRequest) -> float:
        kv_tokens = request.usage.kv_tokens
        return self.costs.of_prefill(kv_tokens, request.context_tokens - kv_tokens)

    def requests(self) -> list[AdmissionRequest]:
        """Each request once, however many sequences it has here."""
        return list(dict.fromkeys(request.root for request in (*self.running.values(), *self.in_lane.values())))

    def holds(self, request: AdmissionRequest) -> bool:
        return request.id in self.running or request.id in self.in_lane

    def cached_tokens(self, prompt: TokenizedPrompt) -> int:
        """The tokens of a prompt that need no prefill here, because the pool or a tier has them."""
        return self._lookup(prompt, self.tiers)[0]

    def prefill_of(self, candidate: BackendCandidate) -> tuple[int, float]:
        """A new request's prompt tokens that are cached here, and the time to restore them and prefill the rest."""
        costs, block_tokens = self.costs, self.limits.block_tokens
        all_cached, prefill_s = 0, 0.0
        for prompt in candidate.prompts or (candidate.prompt,):
            tokens, (cached, restore_s) = len(prompt.tokens), self._lookup(prompt, self.tiers)
            all_cached += cached
            prefill_s += restore_s + costs.of_prefill(cached, tokens - cached)
            if candidate.prompts:
                shared = self.limits.shared_blocks(tokens) * block_tokens
                prefill_s += (candidate.n - 1) * costs.of_prefill(shared, tokens - shared)
        return all_cached, prefill_s

    def resize(self, spec: ReplicaSpec, costs: StepCosts) -> None:
        self.spec, self.limits, self.costs = spec, spec.limits, costs
        self.changes, self._sums = self.changes + 1, None

    def set_external(self, external: ExternalLoad) -> None:
        if external != self.external:
            self.external = external
            self.changes += 1

    def apply_report(self, costs: StepCosts, claimed_blocks: int, held_blocks: int, last_id: int | None) -> None:
        """Takes in the replica's own counts, as of the request `last_id`. Held blocks include the batch lane's."""
        self.changes, self._sums = self.changes + 1, None
        if costs is not self.costs and self.spec.prefill_order is not PrefillOrder.BY_BUDGET:
            self.cost_age.note_peak(costs)
        self.costs = costs
        self._reported_blocks, self._reported_lane_blocks = claimed_blocks, max(0, held_blocks - claimed_blocks)
        while last_id in self._unreported:
            del self._unreported[next(iter(self._unreported))]

    def mirror_cache(self, changes: Mapping[bytes, bool]) -> None:
        _mirror(self._cached_keys, changes)

    def mirror_tiers(
        self, costs: TierCosts, host_blocks: int, host_changes: Mapping[bytes, bool], shared: SharedTierMirror | None
    ) -> None:
        self.tiers = self.tiers or TierMirror(host_blocks, self.limits.block_tokens, costs, shared)
        self.tiers.costs = costs
        _mirror(self.tiers.host_keys, host_changes)

    def add(self, request: AdmissionRequest) -> None:
        self.changes += 1
        self.cost_age.note_start(request, self.costs)
        blocks = self.limits.blocks_for(request.prompt_tokens) - request.shared_blocks
        self._unreported[request.id] = 0 if request.in_batch_lane else blocks
        (self.in_lane if request.in_batch_lane else self.running)[request.id] = request
        if self._sums is not None and not request.in_batch_lane:
            self._add_to(self._sums, request)

    def remove(self, request: AdmissionRequest) -> None:
        self.changes, self._sums = self.changes + 1, None
        del (self.in_lane if request.in_batch_lane else self.running)[request.id]
        if request.id in self._unreported:  # it keeps its place, since a report may yet name it as the last
            self._unreported[request.id] = 0

    def _add_to(self, sums: RunningSums, request: AdmissionRequest) -> None:
        sums.add(request, self.prefill_left_s(request) if request.prefilling else None)

    def _lookup(self, prompt: TokenizedPrompt, tiers: TierMirror | None) -> tuple[int, float]:
        """A prompt's cached tokens, and the time to bring back those that are in these tiers."""
        keys, hits, restored, restore_s = prompt.block_keys, 0, 0, 0.0
        is_in_pool = bool(keys) and keys[0] in self._cached_keys
        if not (is_in_pool or tiers):
            return 0, 0.0
        reusable = min(len(keys), self.limits.shared_blocks(len(prompt.tokens)))
        if is_in_pool:  # tails are evicted first, so what is cached of a prompt is a prefix of it
            hits = bisect_left(keys, True, hi=reusable, key=lambda key: key not in self._cached_keys)
        if tiers:
            restored, restore_s = tiers.restore(keys, hits, reusable, self.costs, beside_steps=not self.is_empty)
        return (hits + restored) * self.limits.block_tokens, restore_s

    def _tokens_in_pool(self, request: AdmissionRequest) -> int:
        """Those of a request that has no blocks yet. What comes from a tier saves it time, but takes new blocks."""
        if self.tiers is None or request.shared_blocks:
            return request.usage.kv_tokens
        return min(request.usage.kv_tokens, self._lookup(request.candidate.prompt, None)[0])


def _mirror(keys: set[bytes], changes: Mapping[bytes, bool]) -> None:
    for key, is_there in changes.items():
        if is_there:
            keys.add(key)
        else:
            keys.discard(key)
