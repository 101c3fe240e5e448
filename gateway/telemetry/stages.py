"""Where a request was when its promise broke."""

from enum import StrEnum

from kvgate.gateway.telemetry.outcome import NOT_OFFERED, Outcome
from kvgate.gateway.telemetry.record import Record
from kvgate.policies.decisions import Reason


class Stage(StrEnum):
    ADMISSION = "admission"
    PREFILL = "prefill"
    DECODE = "decode"
    KV = "kv"
    BACKEND = "backend"


def missed_in(record: Record, outcome: Outcome, ended_s: float) -> Stage | None:
    """None unless the outcome counts against attainment."""
    if outcome is Outcome.WITHIN_BUDGET or outcome in NOT_OFFERED:
        return None
    ticket, reasons = record.ticket, {ruling.reason for ruling in record.rulings}
    if outcome is Outcome.FAILED or Reason.BACKEND_UNAVAILABLE in reasons:
        return Stage.BACKEND
    held_back = Stage.KV if Reason.KV_PRESSURE in reasons else Stage.ADMISSION
    if ticket is None or ticket.started_s is None or outcome in (Outcome.REDUCED, Outcome.BATCH_LANE):
        return held_back
    budget_ms, first_s = ticket.order.traffic_class.p95_ttft_ms, ticket.first_token_s
    if first_s is not None and (budget_ms is None or first_s - ticket.arrived_s <= budget_ms / 1000):
        return Stage.DECODE
    prefill_s = (ended_s if first_s is None else first_s) - ticket.started_s
    return held_back if ticket.started_s - ticket.arrived_s > prefill_s else Stage.PREFILL
