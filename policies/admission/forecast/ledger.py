"""The gateway's own account of one backend, so that a burst cannot outrun the backend's last report."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from kvgate.costs.step import StepCosts
from kvgate.policies.admission.obstacle import Ceiling, Owner, owners_of
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.request import BackendLimits


@dataclass(frozen=True, slots=True)
class Machine:
    limits: BackendLimits
    step_tokens: int
    step_sequences: int


@dataclass(frozen=True, slots=True)
class Reading:
    """What a backend said of itself after a step."""

    costs: StepCosts
    claimed_blocks: int
    last_ticket_id: int | None  # the last that it had been handed by then
    cache_changes: Mapping[bytes, bool]


class Ledger:
    def __init__(self, machine: Machine, costs: StepCosts) -> None:
        self.machine = machine
        self.limits = machine.limits
        self.costs = costs
        self.running: dict[int, Ticket] = {}
        self.in_lane: dict[int, Ticket] = {}
        self.blocks_by_owner: Counter[Owner] = Counter()  # ceilings are hard, so this counts the worst case
        self._reported_blocks = 0
        self._unreported: dict[int, int] = {}  # prompt blocks by ticket, in the order handed over
        self._cached_keys: set[bytes] = set()

    @property
    def claimed_blocks(self) -> int:
        """With nothing running, whatever the last report held is on its way back."""
        return self._reported_blocks + sum(self._unreported.values()) if self.running else 0

    @property
    def pressure_percent(self) -> float:
        return 100 * self.claimed_blocks / self.limits.total_blocks

    def worst_blocks(self, ticket: Ticket) -> int:
        return self.limits.blocks_for(ticket.prompt_tokens + ticket.form.max_tokens)

    def spare_under(self, ceiling: Ceiling) -> float:
        """An owner with nothing running may always start one, even if a restart has shrunk the pool under it."""
        held = self.blocks_by_owner[ceiling.owner]
        return ceiling.blocks - held if held else inf

    def prefill_left_s(self, ticket: Ticket) -> float:
        return self.costs.of_prefill(ticket.kv_tokens, ticket.context_tokens - ticket.kv_tokens)

    def cached_tokens(self, ticket: Ticket) -> int:
        keys = ticket.form.prompt.block_keys
        if not keys or keys[0] not in self._cached_keys:
            return 0
        # Tails are evicted first, so what is cached of a prompt is a prefix of it.
        reusable = min(len(keys), (ticket.prompt_tokens - 1) // self.limits.block_tokens)
        hits = bisect_left(keys, True, hi=reusable, key=lambda key: key not in self._cached_keys)
        return hits * self.limits.block_tokens

    def read(self, reading: Reading) -> None:
        self.costs = reading.costs
        self._reported_blocks = reading.claimed_blocks
        while reading.last_ticket_id in self._unreported:
            del self._unreported[next(iter(self._unreported))]
        for key, cached in reading.cache_changes.items():
            if cached:
                self._cached_keys.add(key)
            else:
                self._cached_keys.discard(key)

    def add(self, ticket: Ticket) -> None:
        self._unreported[ticket.id] = 0 if ticket.in_batch_lane else self.limits.blocks_for(ticket.prompt_tokens)
        if ticket.in_batch_lane:
            self.in_lane[ticket.id] = ticket
        else:
            self.running[ticket.id] = ticket
            self._count(ticket, self.worst_blocks(ticket))

    def remove(self, ticket: Ticket) -> None:
        if ticket.in_batch_lane:
            del self.in_lane[ticket.id]
        else:
            del self.running[ticket.id]
            self._count(ticket, -self.worst_blocks(ticket))

    def _count(self, ticket: Ticket, blocks: int) -> None:
        for owner in owners_of(ticket):
            self.blocks_by_owner[owner] += blocks
            if not self.blocks_by_owner[owner]:
                del self.blocks_by_owner[owner]
