"""When the batch lane may start one more request: only on the time, slots and blocks that others leave."""

from kvgate.policies.admission.forecast.ledger import Ledger, PrefillOrder
from kvgate.policies.admission.forecast.peak import FuturePeak
from kvgate.policies.admission.gate import Gate
from kvgate.policies.admission.replicas.replica import Replica
from kvgate.policies.admission.ticket import Ticket


def find_spare_room(gate: Gate, ticket: Ticket, now_s: float) -> bool:
    """If a replica has room, the ticket is left naming it."""
    for replica in sorted(gate.pool.members, key=lambda replica: len(replica.ledger.in_lane)):
        if replica.busy_until_s <= now_s and _has_spare_room(gate, replica, ticket, now_s):
            ticket.replica = replica.name
            return True
    return False


def _has_spare_room(gate: Gate, replica: Replica, ticket: Ticket, now_s: float) -> bool:
    ledger = replica.ledger
    lane = ledger.in_lane.values()
    if ledger.is_unused and not lane:
        return True
    if len(ledger.running) + len(lane) + ticket.form.sequences > ledger.machine.step_sequences:
        return False
    prefill_s = ledger.backlog_s + sum([ledger.prefill_left_s(other) for other in lane if other.prefilling])
    spare_blocks = ledger.limits.blocks_within(gate.safeguards.guard_percent) - ledger.claimed_blocks
    fits_at_worst = sum(map(ledger.worst_blocks, [*lane, ticket])) <= spare_blocks
    if ledger.machine.prefill_order is not PrefillOrder.BY_BUDGET:  # such a server would not make it yield
        return fits_at_worst and ledger.is_unused and not prefill_s
    if prefill_s > gate.forecaster(replica, now_s).in_hand_s:
        return False
    return fits_at_worst or _expected_peak_blocks(gate, ledger, ticket) <= spare_blocks


def _expected_peak_blocks(gate: Gate, ledger: Ledger, ticket: Ticket) -> float:
    """The worst case would leave most of the pool empty: replies end before max_tokens, and lines share prefixes."""
    lane, limits = list(ledger.in_lane.values()), ledger.limits
    sequences: list[tuple[float, int]] = []
    for demand, tickets in gate.demand.grouped(lane):
        sequences += zip(demand.tokens_to_come_of_each(tickets), [t.context_tokens for t in tickets], strict=True)
    reply_tokens = gate.demand.of(ticket).tokens_to_come(ticket.form.max_tokens)  # its estimate may be hours old
    peak = FuturePeak(sequences, ledger.lane_blocks, limits.block_tokens)
    return peak.with_more(limits.tokens_at_start(ticket.form), reply_tokens, ticket.form.sequences)
