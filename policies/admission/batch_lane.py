"""Spare capacity: whether a replica can take one more request of the batch lane at no cost to live traffic."""

from kvgate.policies.admission.backend_queue import BackendQueue
from kvgate.policies.admission.capacity import PeakBlocks
from kvgate.policies.admission.pool import Replica
from kvgate.policies.admission.replica_load import PrefillOrder, ReplicaLoad
from kvgate.policies.admission.request import AdmissionRequest


def spare_replica(queue: BackendQueue, request: AdmissionRequest, now_s: float) -> Replica | None:
    """A replica with spare capacity for one more request of the batch lane."""

    def preference(replica: Replica) -> tuple[bool, int]:
        return replica.name == request.failed_on or now_s < replica.backoff.avoid_until_s, len(replica.load.in_lane)

    for replica in sorted(queue.pool.members, key=preference):
        if replica.paused_until_s(request) <= now_s and _has_spare_capacity(queue, replica, request, now_s):
            return replica
    return None


def _has_spare_capacity(queue: BackendQueue, replica: Replica, request: AdmissionRequest, now_s: float) -> bool:
    load = replica.load
    lane = load.in_lane.values()
    if load.is_unused and not lane:
        return True
    preempts = load.spec.prefill_order is PrefillOrder.BY_BUDGET  # other servers cannot be told to preempt the lane
    # The engine runs a request's other sequences as slots come free. Waiting here for them all would hold up the lane.
    if len(load.running) + len(lane) + (1 if preempts else request.candidate.sequences) > load.spec.step_sequences:
        return False
    spare_blocks = load.limits.blocks_within(queue.constraints.guard_percent) - load.claimed_blocks
    fits_at_worst = sum(map(load.worst_blocks, [*lane, request])) <= spare_blocks
    if not preempts:
        return fits_at_worst and load.is_unused and _keeps_prefill_short(load, request)
    prefill_s = load.backlog_s + sum([load.prefill_left_s(other) for other in lane if other.prefilling])
    if prefill_s > queue.forecaster(replica, now_s).pipeline_s:
        return False
    return fits_at_worst or _expected_peak_blocks(queue, load, request) <= spare_blocks


def _keeps_prefill_short(load: ReplicaLoad, request: AdmissionRequest) -> bool:
    """Whether an arrival would still wait for no more than one batch request's prefill, or one step's."""
    pending_tokens = sum([other.prompt_tokens for other in load.in_lane.values() if other.prefilling])
    shares_a_step = pending_tokens + request.prompt_tokens <= load.spec.step_tokens
    return shares_a_step or not pending_tokens or load.spec.prefill_order is PrefillOrder.AT_ONCE


def _expected_peak_blocks(queue: BackendQueue, load: ReplicaLoad, request: AdmissionRequest) -> float:
    """The worst case would leave most of the pool empty: replies end before max_tokens, and prompts share prefixes."""
    sequences: list[tuple[float, int]] = []
    for demand, requests in queue.demand.grouped(load.in_lane.values()):
        sequences += zip(demand.tokens_to_come_of_each(requests), [r.context_tokens for r in requests], strict=True)
    candidate, peak = request.candidate, PeakBlocks(sequences, load.lane_blocks, load.limits.block_tokens)
    reply_tokens = queue.demand.of(request).tokens_to_come(candidate.max_tokens)  # its estimate may be hours old
    return peak.with_more(load.limits.tokens_at_start(candidate), reply_tokens, candidate.sequences)
