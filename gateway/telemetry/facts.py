"""What a request's log line and its span both say."""

from typing import Any

from kvgate.gateway.telemetry.outcome import Outcome, refusal_of
from kvgate.gateway.telemetry.record import Record
from kvgate.gateway.telemetry.stages import missed_in
from kvgate.policies.attainment import tpot_s, ttft_s
from kvgate.policies.decisions import Decision


def backend_of(record: Record) -> str | None:
    """None unless a backend was given the request."""
    ticket = record.ticket
    return ticket.form.backend if ticket is not None and ticket.started_s is not None else None


def queue_s(record: Record, ended_s: float) -> float | None:
    """From arrival until a backend took it, or until its end if none did."""
    if record.ticket is None:
        return None
    return (ended_s if record.ticket.started_s is None else record.ticket.started_s) - record.arrived_s


def facts_of(record: Record, outcome: Outcome, ended_s: float, emitted: tuple[str, ...]) -> dict[str, Any]:
    """None stands for a fact that the request never came to have."""
    ticket, ask, refusal = record.ticket, record.ask, refusal_of(record)
    optional = {
        "time_to_first_token": _rounded(ttft_s(ticket)) if ticket else None,
        "time_per_output_token": _rounded(tpot_s(ticket)) if ticket else None,
        "queue_time": _rounded(queue_s(record, ended_s)),
        "prompt_tokens": record.prompt_tokens,
        "generated_tokens": ticket.generated_tokens if ticket else 0,
        "kv_blocks_allocated": ticket.peak_blocks if ticket else 0,
        "finish_reason": record.finish_reason,
        "rejection_reason": refusal.reason.value if refusal and refusal.reason else None,
    }
    counts, flags = {"n": ask.n, "prompts": record.prompts}, {"structured": ask.structured, "batch": ask.batch}
    reasons = [r.reason.value for r in record.rulings if r.reason and r.decision is not Decision.REFUSE]
    return {
        "id": record.id,
        "request_id": record.request_id,
        "tenant": record.tenant,
        "class": record.traffic_class,
        "decision": ",".join(ruling.decision for ruling in record.rulings) or None,
        "reason": ",".join(reasons) or None,
        "backend": backend_of(record),
        "model": record.model,
        "outcome": outcome.value,
        "missed_in": stage.value if (stage := missed_in(record, outcome, ended_s)) else None,
        "status": record.status,
        "operation": record.operation,
        "stream": record.stream,
        "asked_class": ask.traffic_class,
        "asked_model": ask.model,
        "max_tokens": ask.max_tokens,
        "priority": None if ask.priority is None else ask.priority.name.lower(),
        "deadline_ms": ask.deadline_ms,
        **{name: value for name, value in counts.items() if value > 1},
        **{name: True for name, value in flags.items() if value},
        **{name: optional[name] for name in emitted},
    }


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)
