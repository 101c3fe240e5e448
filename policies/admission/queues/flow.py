"""One tenant's waiters in a fair queue."""

from bisect import bisect, bisect_left

from kvgate.policies.admission.ticket import Ticket

_MOST_WAITERS_COUNTED = 256  # on either side of a place; a sample of this many stands for more


class Flow:
    """Parallel lists, so that the work ahead of a place is a sum at C speed."""

    __slots__ = (
        "first_key",
        "keys",
        "prefill_s",
        "serial",
        "served",
        "tenant",
        "tickets",
        "tokens",
        "total_prefill_s",
        "total_tokens",
        "weight",
    )

    def __init__(self, tenant: str, served: float, first_key: float, serial: int) -> None:
        self.tenant = tenant
        self.first_key = first_key  # as the queue last sorted it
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

    def work_before(self, place: int) -> tuple[float, float]:
        """Prefill time and tokens. Only the shorter side of the place is read."""
        if place <= max(len(self.keys) - place, _MOST_WAITERS_COUNTED):
            return _sum(self.prefill_s, 0, place), _sum(self.tokens, 0, place)
        prefill_s, tokens = (_sum(values, place, len(values)) for values in (self.prefill_s, self.tokens))
        return max(0.0, self.total_prefill_s - prefill_s), max(0.0, self.total_tokens - tokens)

    def served_when_empty(self) -> float:
        return self.served + self.total_tokens / self.weight

    def _place_of(self, ticket: Ticket) -> int:
        return self.tickets.index(ticket, bisect_left(self.keys, ticket.queue_key))


def _sum(values: list[float], start: int, end: int) -> float:
    if end - start <= _MOST_WAITERS_COUNTED:
        return sum(values[start:end])
    sample = values[start : end : (end - start) // _MOST_WAITERS_COUNTED | 1]  # odd, for two sizes that alternate
    return sum(sample) * (end - start) / len(sample)


def key_of(ticket: Ticket) -> float:
    """Of two with nearly the same deadline, the shorter prefill goes first."""
    return ticket.due_s + ticket.prefill_s
