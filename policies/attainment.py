"""Whether one request got what its class promises."""

from kvgate.policies.admission.ticket import Ticket


def ttft_s(ticket: Ticket) -> float | None:
    """From arrival at the gateway to the first token, queueing included. None until there is one."""
    return None if ticket.first_token_s is None else ticket.first_token_s - ticket.arrived_s


def tpot_s(ticket: Ticket) -> float | None:
    """The mean gap between its streamed tokens. None until there are two. Of several sequences, the slowest counts."""
    if ticket.parts:
        return max((gap_s for part in ticket.parts if (gap_s := tpot_s(part)) is not None), default=None)
    gaps = ticket.generated_tokens - ticket.hidden_tokens - 1
    if ticket.first_token_s is None or ticket.last_token_s is None or gaps < 1:
        return None
    return (ticket.last_token_s - ticket.first_token_s) / gaps


def within_budget(ticket: Ticket) -> bool:
    """It produced a token and kept each budget that its class has. Says nothing of how it ended."""
    promise = ticket.order.traffic_class
    first_s = ttft_s(ticket)
    return first_s is not None and _keeps(first_s, promise.p95_ttft_ms) and _keeps(tpot_s(ticket), promise.p95_tpot_ms)


def missed_budget(ticket: Ticket, now_s: float) -> bool:
    """It has already broken a budget, whether or not it has a token yet."""
    if ticket.first_token_s is None:
        return not _keeps(now_s - ticket.arrived_s, ticket.order.traffic_class.p95_ttft_ms)
    return not within_budget(ticket)


def _keeps(seconds: float | None, budget_ms: float | None) -> bool:
    return seconds is None or budget_ms is None or seconds <= budget_ms / 1000
