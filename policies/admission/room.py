"""Whether a backend has room for one more sequence, and when it will: blocks, ceilings and decode time."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from math import inf
from typing import NamedTuple

from kvgate.policies.admission.demand import Demand
from kvgate.policies.admission.fair_queue import Backlog
from kvgate.policies.admission.ledger import Ledger
from kvgate.policies.admission.safeguards import Safeguards
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.decisions import Reason

# Of the time that the tightest pace allows a step, decodes may take this much. The rest keeps prefills moving.
_DECODE_SHARE = 0.8
_LOWER_PRIORITY_DECODE_SHARE = 0.6
_MAX_HEADROOM = 0.5  # of the blocks under the guard


class Obstacle(NamedTuple):
    reason: Reason
    rule: str | None
    cause: str  # completes "It cannot start now: ..."
    is_own_ceiling: bool = False  # others may go ahead of it at no cost to it


class Occupant(NamedTuple):
    """A running request."""

    ticket: Ticket
    tokens_to_come: float
    ends_in_s: float
    decode_s: float  # its part of each step
    final_blocks: float


class _Limit(NamedTuple):
    obstacle: Obstacle
    key: Hashable  # names what `held` measures
    held: Callable[[Occupant], float]
    capacity: float
    wanted: float  # in all, with the new request
    wanted_ahead: float = 0.0  # by the waiters before it


class Room:
    """A view of the ledger at one moment."""

    def __init__(self, ledger: Ledger, occupants: Sequence[Occupant], safeguards: Safeguards, demand: Demand) -> None:
        self._ledger = ledger
        self._safeguards = safeguards
        self._demand = demand
        self._by_end = sorted(occupants, key=lambda occupant: occupant.ends_in_s)
        self._freed: dict[Hashable, list[float]] = {}
        self._headroom: dict[int, float] = {}
        self._peak = _FuturePeak(occupants, ledger)

    @property
    def empty_in_s(self) -> float:
        return self._by_end[-1].ends_in_s if self._by_end else 0.0

    def peak_blocks(self, ticket: Ticket) -> float:
        return self._peak.with_one_more(ticket.prompt_tokens, ticket.reply_tokens)

    def wait(self, ticket: Ticket, gap_s: float, ahead: Backlog, now_s: float) -> tuple[float, Obstacle | None]:
        """Until there is room for it and for those ahead. A request that is alone always has room."""
        longest_s, obstacle = 0.0, None
        for limit in self._limits(ticket, gap_s, ahead, now_s) if self._by_end else ():
            excess = limit.wanted - limit.capacity
            if excess + limit.wanted_ahead <= 0:
                continue
            freed = self._freed_by(limit.key, limit.held)
            if not freed[-1]:
                continue
            needed = min(excess, freed[-1]) + limit.wanted_ahead
            if needed <= freed[-1]:
                wait_s = self._by_end[bisect_left(freed, needed)].ends_in_s
            else:
                wait_s = self.empty_in_s * (1 + (needed - freed[-1]) / max(limit.capacity, freed[-1]))
            if obstacle is None or wait_s > longest_s:
                longest_s, obstacle = wait_s, limit.obstacle
        return longest_s, obstacle

    def _limits(self, ticket: Ticket, gap_s: float, ahead: Backlog, now_s: float) -> Iterator[_Limit]:
        yield from self._block_limits(ticket, ahead, now_s)
        yield from self._ceilings(ticket)
        yield from self._decode_limits(ticket, gap_s, ahead)

    def _block_limits(self, ticket: Ticket, ahead: Backlog, now_s: float) -> Iterator[_Limit]:
        limits, rule, rank = self._ledger.limits, self._safeguards.guard_rule, ticket.rank
        guard = limits.blocks_within(self._safeguards.guard_percent)
        blocks_ahead = ahead.tokens / limits.block_tokens
        full = Obstacle(Reason.KV_PRESSURE, rule, "the KV pool has no room for it")
        yield _Limit(full, "blocks", lambda o: o.final_blocks, guard, self.peak_blocks(ticket), blocks_ahead)

        if self._safeguards.classes_above[rank]:

            def held(occupant: Occupant) -> float:
                return occupant.final_blocks if occupant.ticket.order.priority >= rank else 0.0

            reserved = Obstacle(Reason.KV_PRESSURE, rule, "the KV blocks left are kept for higher priorities")
            own = (ticket.prompt_tokens + ticket.reply_tokens) / limits.block_tokens
            wanted = self._freed_by(("blocks", rank), held)[-1] + own
            capacity = guard - min(self._headroom_above(rank, now_s), _MAX_HEADROOM * guard)
            yield _Limit(reserved, ("blocks", rank), held, capacity, wanted, blocks_ahead)

    def _ceilings(self, ticket: Ticket) -> Iterator[_Limit]:
        ledger, traffic_class, caller = self._ledger, ticket.order.traffic_class, ticket.order.caller
        if traffic_class.max_kv_percent is not None:
            rule = f"traffic_classes.{traffic_class.name}.max_kv_percent"
            yield _Limit(
                Obstacle(Reason.KV_PRESSURE, rule, "its class holds all the KV blocks that it may", True),
                ("class", traffic_class.name),
                lambda o: ledger.worst_blocks(o.ticket) * (o.ticket.order.traffic_class.name == traffic_class.name),
                ledger.limits.blocks_within(traffic_class.max_kv_percent),
                ledger.blocks_by_class[traffic_class.name] + ledger.worst_blocks(ticket),
            )
        if caller.terms.quotas.max_kv_percent is not None:
            tenant_rule = caller.terms.rules.get("quotas.max_kv_percent")
            yield _Limit(
                Obstacle(Reason.KV_PRESSURE, tenant_rule, "its tenant holds all the KV blocks that it may", True),
                ("tenant", caller.tenant),
                lambda o: ledger.worst_blocks(o.ticket) * (o.ticket.order.caller.tenant == caller.tenant),
                ledger.limits.blocks_within(caller.terms.quotas.max_kv_percent),
                ledger.blocks_by_tenant[caller.tenant] + ledger.worst_blocks(ticket),
            )

    def _decode_limits(self, ticket: Ticket, gap_s: float, ahead: Backlog) -> Iterator[_Limit]:
        costs, machine, rank = self._ledger.costs, self._ledger.machine, ticket.rank
        full = Obstacle(Reason.BACKEND_BUSY, None, "the backend runs as many sequences as it can")
        sequences = min(machine.step_sequences, machine.step_tokens)
        yield _Limit(full, "sequences", lambda _: 1.0, sequences, len(self._by_end) + 1, ahead.requests)

        own_s = costs.of_decodes(1, ticket.prompt_tokens + ticket.reply_tokens / 2)
        ahead_s = costs.of_decodes(ahead.requests, ahead.tokens)
        slow = Obstacle(Reason.BACKEND_BUSY, None, "one more sequence would slow replies past a p95_tpot_ms")
        for from_rank, pace_s, share in (
            (0, gap_s, _DECODE_SHARE),
            (rank, self._safeguards.gap_above_s[rank], _LOWER_PRIORITY_DECODE_SHARE),
        ):
            # Nothing is kept for a higher class whose pace the backend could not keep anyway.
            if pace_s < inf and (from_rank == 0 or pace_s > costs.step_s):

                def held(occupant: Occupant, from_rank: int = from_rank) -> float:
                    return occupant.decode_s if occupant.ticket.order.priority >= from_rank else 0.0

                wanted_s = self._freed_by(("decode", from_rank), held)[-1] + own_s
                yield _Limit(slow, ("decode", from_rank), held, share * (pace_s - costs.step_s), wanted_s, ahead_s)

    def _freed_by(self, key: Hashable, held: Callable[[Occupant], float]) -> list[float]:
        """Running totals, as the occupants end."""
        if key not in self._freed:
            self._freed[key] = list(accumulate(map(held, self._by_end)))
        return self._freed[key]

    def _headroom_above(self, rank: int, now_s: float) -> float:
        """What the higher classes have lately needed at most, and one of their largest requests on top."""
        if rank not in self._headroom:
            above = self._safeguards.classes_above[rank]
            seen = [self._demand.by_class[c.name] for c in above if c.name in self._demand.by_class]
            largest = self._ledger.limits.blocks_for(max(c.max_prompt_tokens + c.max_output_tokens for c in above))
            self._headroom[rank] = largest + sum(demand.peak_blocks.at(now_s) for demand in seen)
        return self._headroom[rank]


class _FuturePeak:
    """The most blocks that will be held at once. Sequences grow together, so it comes just as one of them ends."""

    def __init__(self, occupants: Sequence[Occupant], ledger: Ledger) -> None:
        self._block_tokens = ledger.limits.block_tokens
        longest_first = sorted(occupants, key=lambda occupant: -occupant.tokens_to_come)
        held = [self._padded(occupant.ticket.context_tokens) for occupant in longest_first]
        unshared = min(1.0, (ledger.claimed_blocks + len(held)) * self._block_tokens / sum(held)) if held else 1.0
        self._negated_steps = [-occupant.tokens_to_come for occupant in longest_first]
        self._held = [0.0, *(unshared * tokens for tokens in accumulate(held))]
        at_ends = [self._held[alive] - alive * steps for alive, steps in enumerate(self._negated_steps, 1)]
        self._peak_without = max(at_ends, default=0.0)
        # With a newcomer that outlives occupant i and all after it, less the newcomer's prompt.
        outlived = [tokens - steps for tokens, steps in zip(at_ends, self._negated_steps, strict=True)]
        self._peak_from = [*accumulate(reversed(outlived), max, initial=0.0)][::-1]

    def with_one_more(self, prompt_tokens: int, reply_tokens: float) -> float:
        outlasting = bisect_right(self._negated_steps, -reply_tokens)
        at_own_end = self._held[outlasting] + (outlasting + 1) * reply_tokens
        with_it = self._padded(prompt_tokens) + max(at_own_end, self._peak_from[outlasting])
        return max(self._peak_without, with_it) / self._block_tokens

    def _padded(self, tokens: int) -> int:
        return tokens + self._block_tokens - 1
