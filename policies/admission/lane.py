"""When the batch lane may start one more request: only on the time, slots and blocks that others leave."""

from kvgate.policies.admission.forecast.ledger import Ledger, PrefillOrder
from kvgate.policies.admission.forecast.peak import FuturePeak
from kvgate.policies.admission.gate import Gate
from kvgate.policies.admission.replicas.replica import Replica
from kvgate.policies.admission.ticket import Ticket


def find_spare_room(gate: Gate, ticket: Ticket, now_s: float) -> bool:
    """If a replica has room, the ticket is left naming it."""

    def rank(replica: Replica) -> tuple[bool, int]:
        return replica.name == ticket.failed_on or now_s < replica.backoff.wary_until_s, len(replica.ledger.in_lane)

    for replica in sorted(gate.pool.members, key=rank):
        if replica.paused_until_s(ticket) <= now_s and _has_spare_room(gate, replica, ticket, now_s):
            ticket.replica = replica.name
            return True
    return False


def _has_spare_room(gate: Gate, replica: Replica, ticket: Ticket, now_s: float) -> bool:
    ledger = replica.ledger
    lane = ledger.in_lane.values()
    if ledger.is_unused and not lane:
        return True
    yields = ledger.machine.prefill_order is PrefillOrder.BY_BUDGET  # other servers cannot be told to preempt it
    # The engine runs a line's other sequences as slots come free. Waiting here for them all would hold up the lane.
    if len(ledger.running) + len(lane) + (1 if yields else ticket.form.sequences) > ledger.machine.step_sequences:
        return False
    spare_blocks = ledger.limits.blocks_within(gate.safeguards.guard_percent) - ledger.claimed_blocks
    fits_at_worst = sum(map(ledger.worst_blocks, [*lane, ticket])) <= spare_blocks
    if not yields:
        return fits_at_worst and ledger.is_unused and _keeps_prefill_short(ledger, ticket)
    prefill_s = ledger.backlog_s + sum([ledger.prefill_left_s(other) for other in lane if other.prefilling])
    if prefill_s > gate.forecaster(replica, now_s).in_hand_s:
        return False
    return fits_at_worst or _expected_peak_blocks(gate, ledger, ticket) <= spare_blocks


def _keeps_prefill_short(ledger: Ledger, ticket: Ticket) -> bool:
    """So that an arrival waits for one line's prefill, or for one step's."""
    machine = ledger.machine
    in_hand = sum([other.prompt_tokens for other in ledger.in_lane.values() if other.prefilling])
    shares_a_step = in_hand + ticket.prompt_tokens <= machine.step_tokens
    return shares_a_step or not in_hand or machine.prefill_order is PrefillOrder.AT_ONCE


def _expected_peak_blocks(gate: Gate, ledger: Ledger, ticket: Ticket) -> float:
    """The worst case would leave most of the pool empty: replies end before max_tokens, and lines share prefixes."""
    lane, limits = list(ledger.in_lane.values()), ledger.limits
    sequences: list[tuple[float, int]] = []
    for demand, tickets in gate.demand.grouped(lane):
        sequences += zip(demand.tokens_to_come_of_each(tickets), [t.context_tokens for t in tickets], strict=True)
    reply_tokens = gate.demand.of(ticket).tokens_to_come(ticket.form.max_tokens)  # its estimate may be hours old
    peak = FuturePeak(sequences, ledger.lane_blocks, limits.block_tokens)
    return peak.with_more(limits.tokens_at_start(ticket.form), reply_tokens, ticket.form.sequences)
