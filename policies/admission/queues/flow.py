"""One tenant's waiters in a fair queue."""

from bisect import bisect, bisect_left

from kvgate.policies.admission.ticket import Ticket


class Flow:
    """Parallel lists, so that the work ahead of a place is a sum at C speed."""

    __slots__ = (
        "keys",
        "prefill_s",
        "serial",
        "served",
        "tickets",
        "tokens",
        "total_prefill_s",
        "total_tokens",
        "weight",
    )

    def __init__(self, served: float, serial: int) -> None:
        self.serial = serial  # breaks ties
        self.served = served  # tokens over weight
        self.weight = 1.0
        self.keys: list[float] = []
        self.tickets: list[Ticket] = []
        self.prefill_s: list[float] = []
        self.tokens: list[float] = []
        self.total_prefill_s = self.total_tokens = 0.0

    def insert(self, ticket: Ticket) -> None:
        key, tokens = key_of(ticket), ticket.expected_tokens
        place = bisect(self.keys, key)
        self.weight = ticket.order.caller.terms.weight
        ticket.queue_key = key
        self.keys.insert(place, key)
        self.tickets.insert(place, ticket)
        self.prefill_s.insert(place, ticket.prefill_s)
        self.tokens.insert(place, tokens)
        self.total_prefill_s += ticket.prefill_s
        self.total_tokens += tokens

    def remove(self, ticket: Ticket) -> None:
        place = self._place_of(ticket)
        del self.keys[place], self.tickets[place]
        self.total_prefill_s -= self.prefill_s.pop(place)
        self.total_tokens -= self.tokens.pop(place)

    def refresh(self, ticket: Ticket) -> None:
        place = self._place_of(ticket)
        self.total_prefill_s += ticket.prefill_s - self.prefill_s[place]
        self.total_tokens += ticket.expected_tokens - self.tokens[place]
        self.prefill_s[place], self.tokens[place] = ticket.prefill_s, ticket.expected_tokens

    def served_when_empty(self) -> float:
        return self.served + self.total_tokens / self.weight

    def _place_of(self, ticket: Ticket) -> int:
        return self.tickets.index(ticket, bisect_left(self.keys, ticket.queue_key))


def key_of(ticket: Ticket) -> float:
    """Of two with nearly the same deadline, the shorter prefill goes first."""
    return ticket.due_s + ticket.prefill_s
