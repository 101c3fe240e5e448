"""What a refusal tells its caller, and what it teaches the gate."""

from dataclasses import replace

from kvgate.policies.admission.forecast.retries import MAX_RETRY_AFTER_S
from kvgate.policies.admission.gate import Gate
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.decisions import Reason, Ruling

_MIN_RETRY_AFTER_S = 0.05
_RESTART_RETRY_AFTER_S = 5.0


def retry_after_s(gate: Gate, ticket: Ticket, refusal: Ruling, now_s: float) -> float:
    """When the work now ahead of it is done, and so is that of those refused before it."""
    if refusal.reason is Reason.BACKEND_UNAVAILABLE:
        return max(_RESTART_RETRY_AFTER_S, ticket.paused_until_s - now_s)
    if ticket.in_batch_lane:
        return MAX_RETRY_AFTER_S
    retry = replace(ticket, arrived_s=now_s, favoured=False, displaces=False, relegated=False, is_waiting=False)
    replica, outlook, _ = gate.option_on_arrival(retry, now_s)
    clear_in_s = outlook.wait_s
    if now_s + outlook.cautious_first_token_s - outlook.wait_s > retry.promised_s:  # only an idle backend takes it
        clear_in_s += gate.forecaster(replica, now_s).room.empty_in_s
    retries, tenant = gate.demand.of(ticket).retries, ticket.order.caller.tenant
    return retries.wait_s(tenant, max(clear_in_s, _MIN_RETRY_AFTER_S), _turn_s(gate, retry, now_s), now_s)


def remember_refusal(gate: Gate, ticket: Ticket, refusal: Ruling, retry_in_s: float, now_s: float) -> None:
    if refusal.reason in (Reason.BACKEND_UNAVAILABLE, Reason.DEADLINE_UNREACHABLE) or ticket.in_batch_lane or gate.idle:
        return
    if gate.singles_out_until_s(ticket, now_s) > now_s:  # so it says nothing of the room for others
        return
    demand = gate.demand.of(ticket)
    gate.demand.pushed_back.add(demand)
    demand.retries.book(ticket.order.caller.tenant, retry_in_s, _turn_s(gate, ticket, now_s), now_s)

    # Shorter replies help only where replies are a fair part of the cost.
    floor, reply_s = ticket.order.traffic_class.min_output_tokens, ticket.decode_s * ticket.reply_tokens
    if floor is not None and (3 * reply_s > ticket.prefill_s or refusal.reason is Reason.KV_PRESSURE):
        demand.reply_caps[gate.is_under_share(ticket)].shrink(ticket.reply_tokens, floor, now_s)

    # Others need not make way for one that more room would not have helped.
    if ticket.arrived_s + ticket.prefill_s < ticket.promised_s and not gate.held_by(ticket):
        gate.demand.observe_crowded_out(ticket, now_s)


def _turn_s(gate: Gate, ticket: Ticket, now_s: float) -> float:
    members = gate.pool.members
    return gate.forecaster(members[0], now_s).time_for(ticket.work_s, ticket.order.priority) / len(members)
