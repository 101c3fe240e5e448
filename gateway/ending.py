"""How a request that reached admission ended, and what it costs its tenant. The server and the simulator share it."""

from typing import Literal

from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.decisions import Reason, Ruling

_TURNED_AWAY_ONCE_STARTED = (Reason.BUDGET_UNREACHABLE, Reason.INVALID_REQUEST, Reason.EXCEEDS_MODEL_CONTEXT)


def finish_reason_of(ticket: Ticket, refusal: Ruling) -> Literal["deadline", "error"] | None:
    """None if the refusal turned it away, rather than cut it short."""
    if _turned_away(ticket, refusal):
        return None
    return "deadline" if refusal.reason is Reason.DEADLINE_UNREACHABLE else "error"


def tokens_used(ticket: Ticket, generated_tokens: int, refusal: Ruling | None) -> int | None:
    """The work done. None for a refusal, which does not count as a request either."""
    if generated_tokens:
        return ticket.prompt_tokens + generated_tokens
    if refusal is not None and _turned_away(ticket, refusal):
        return None
    return ticket.computed_tokens or (None if refusal else 0)


def _turned_away(ticket: Ticket, refusal: Ruling) -> bool:
    """Refused by admission, which may withdraw even a started prefill, or by an upstream."""
    return ticket.started_s is None or refusal.reason in _TURNED_AWAY_ONCE_STARTED
