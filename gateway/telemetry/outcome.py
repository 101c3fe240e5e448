"""A request's outcome against its SLO, and for a miss the stage that is at fault.

Attainment is the share of offered requests that ended `within_budget`. Refusing everything would keep any p95, so a
request that is shed for load counts as offered, and as a miss. One that its own caller spoiled does not count at all.
"""

from enum import StrEnum

from kvgate.gateway.errors import STATUS_OF_REASON
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.policies.attainment import missed_budget, within_budget
from kvgate.policies.decisions import Decision, Reason, Ruling

_LOAD_REASONS = {reason for reason, status in STATUS_OF_REASON.items() if status == 503}


class Outcome(StrEnum):
    """The result of a request, as its SLO counts it."""

    WITHIN_BUDGET = "within_budget"
    LATE = "late"
    REDUCED = "reduced"
    BATCH_LANE = "batch_lane"
    REFUSED = "refused"
    FAILED = "failed"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    BATCH_JOB = "batch_job"


# What the caller brought on itself is no test of the SLO, and a batch job has none.
NOT_OFFERED = frozenset({Outcome.REJECTED, Outcome.CANCELLED, Outcome.BATCH_JOB})


class Stage(StrEnum):
    """The queue at fault for a miss. A wait at the gateway is charged to the resource that it waited for."""

    ADMISSION = "admission"
    PREFILL = "prefill"
    DECODE = "decode"
    KV = "kv"
    BACKEND = "backend"


def outcome_of(record: RequestRecord) -> Outcome:
    if record.params.batch:
        return Outcome.BATCH_JOB
    admission, finish, refusal = record.admission, record.finish_reason, record.refusal
    if refusal and refusal.retry_is_futile and refusal.reason is Reason.BACKEND_UNAVAILABLE:
        return Outcome.REJECTED  # the backend serves others, and has failed this one twice alike
    if finish is None and refusal is not None:
        # A deadline that even an idle backend could not meet is the caller's own fault.
        impossible = refusal.retry_is_futile and not (admission and admission.has_waited)
        return Outcome.REFUSED if refusal.reason in _LOAD_REASONS and not impossible else Outcome.REJECTED
    if finish in (None, "error"):
        return Outcome.FAILED
    if record.in_batch_lane:
        return Outcome.CANCELLED if finish == "cancelled" else Outcome.BATCH_LANE
    if finish == "cancelled":
        # Otherwise callers who time out would hide the very misses that made them leave.
        return Outcome.LATE if admission and missed_budget(admission, record.ended_s) else Outcome.CANCELLED
    if finish == "deadline" or admission is None or not within_budget(admission):
        return Outcome.LATE
    for ruling in record.rulings:
        if _cost_the_caller(ruling, finish):
            return Outcome.REDUCED
    return Outcome.WITHIN_BUDGET


def _cost_the_caller(ruling: Ruling, finish: str | None) -> bool:
    """Whether a reduction cut the prompt or the reply."""
    if ruling.reduction is None:
        return False
    if ruling.reduction.field == "prompt_tokens":
        return True
    # The class's own limit is all that was promised, and a cap that the reply never reached cost it nothing.
    return ruling.reason is not Reason.OUTPUT_EXCEEDS_CLASS_BUDGET and finish == "length"


def missed_in(record: RequestRecord, outcome: Outcome) -> Stage | None:
    """The stage at fault, or None unless the outcome counts against attainment."""
    if outcome is Outcome.WITHIN_BUDGET or outcome in NOT_OFFERED:
        return None
    admission, reasons = record.admission, {ruling.reason for ruling in record.rulings}
    if outcome is Outcome.FAILED or Reason.BACKEND_UNAVAILABLE in reasons:
        return Stage.BACKEND
    held_back = _held_back_by(record)
    if admission is None or admission.started_s is None or outcome in (Outcome.REDUCED, Outcome.BATCH_LANE):
        return held_back
    budget_ms, first_s = admission.classified.traffic_class.p95_ttft_ms, admission.usage.first_token_s
    if first_s is not None and (budget_ms is None or first_s - admission.arrived_s <= budget_ms / 1000):
        return Stage.DECODE
    prefill_s = (record.ended_s if first_s is None else first_s) - admission.started_s
    return held_back if admission.started_s - admission.arrived_s > prefill_s else Stage.PREFILL


def _held_back_by(record: RequestRecord) -> Stage:
    if any(ruling.reason is Reason.KV_PRESSURE for ruling in record.rulings):
        return Stage.KV
    if record.admission is None or any(map(_is_by_rule_alone, record.rulings)):
        return Stage.ADMISSION
    if (wait_reason := record.admission.wait_reason) and wait_reason.bottleneck:
        return Stage(wait_reason.bottleneck)
    # With nothing in its way, its own prompt was too long for the time left.
    return Stage.PREFILL if any(r.reason is Reason.BUDGET_UNREACHABLE for r in record.rulings) else Stage.ADMISSION


def _is_by_rule_alone(ruling: Ruling) -> bool:
    """Whether a limit on waiting or on size decided, whatever the latency budgets would have allowed."""
    if ruling.decision is Decision.ROUTE:
        return ruling.reason in (Reason.BACKEND_BUSY, Reason.QUEUE_TIMEOUT)
    if ruling.decision is Decision.REFUSE:
        return ruling.reason is Reason.QUEUE_FULL or (ruling.rule or "").endswith((".queue_policy", ".max_queue_ms"))
    return ruling.reduction is not None and ruling.reduction.field == "prompt_tokens"
