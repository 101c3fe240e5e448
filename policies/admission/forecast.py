"""When a request's first token would come, at what pace it would decode, and whom it would push past a budget.

The backend is treated as a fluid. The running decodes take their part of every step, and prefills share the rest in the
engine's own order, less what higher priorities have lately been taking.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from kvgate.policies.admission.demand import Demand
from kvgate.policies.admission.fair_queue import Backlog
from kvgate.policies.admission.ledger import Ledger
from kvgate.policies.admission.room import Obstacle, Occupant, Room
from kvgate.policies.admission.safeguards import Safeguards
from kvgate.policies.admission.ticket import LANE_RANK, Ticket, target_gap_s
from kvgate.policies.decisions import Reason

# The backend starts a step before the gateway has heard of the last, so it needs two steps of work in hand.
_STEPS_IN_HAND = 2

_LEAST_PREFILL_SHARE = 1 / 16  # the engine's floor against starvation
_LEAST_MARGIN = 0.05
_ARRIVAL_BURST = 1.5  # a cautious forecast expects this many times the recent higher-priority arrivals

_BUSY = Obstacle(Reason.BACKEND_BUSY, None, "there is prefill work ahead of it")
_PROTECTED = Obstacle(Reason.BACKEND_BUSY, None, "it would push a started request past its budget")


@dataclass(slots=True)
class Outlook:
    """Durations count from now."""

    obstacle: Obstacle | None  # None: it can start now
    wait_s: float
    first_token_s: float
    cautious_first_token_s: float
    gap_s: float
    kv_peak_percent: float


class _Step(NamedTuple):
    decode_s: float  # with no prefill in it
    prefill_s: float  # the prefill that the budgets leave room for

    @property
    def prefill_share(self) -> float:
        return self.prefill_s / (self.decode_s + self.prefill_s)


class Forecaster:
    """Good until the ledger next changes."""

    def __init__(self, ledger: Ledger, demand: Demand, safeguards: Safeguards, now_s: float) -> None:
        self._ledger = ledger
        self._costs = costs = ledger.costs
        self._margin = 1 + _LEAST_MARGIN + 2 * costs.error
        self._overtaking = [demand.overtaking_share(rank, now_s) for rank in range(LANE_RANK + 1)]
        # A step that is mostly overhead would waste the backend, whatever the budgets.
        self.max_prefill_s = max(safeguards.max_prefill_s, 4 * costs.step_s)
        self._full_prefill_s = min(self.max_prefill_s, costs.of_prefill(0, ledger.machine.step_tokens))

        running = ledger.running.values()
        self._gap_s = min([ticket.token_gap_s for ticket in running], default=inf)
        self._decode_s = costs.step_s + costs.of_decodes(len(running), sum([t.context_tokens for t in running]))
        self._prefilling = sorted([t for t in running if t.prefilling], key=_engine_order)
        work = [costs.of_prefill(t.kv_tokens, t.context_tokens - t.kv_tokens) for t in self._prefilling]
        self._work_before = [*accumulate(work, initial=0.0)]

        self.room = Room(ledger, list(self._occupants(demand)), safeguards, demand)

    @property
    def in_hand_s(self) -> float:
        return _STEPS_IN_HAND * self._full_prefill_s

    def time_for(self, work_s: float, rank: int) -> float:
        """How long this much work takes at this rank, with the backend as busy as it is."""
        share = self._step(0.0, inf).prefill_share
        return self._margin * work_s / share * _stretch(share, self._overtaking[rank])

    def doomed(self, now_s: float) -> list[Ticket]:
        """Started prefills that would be late even if nothing else arrived, and are not in their last step."""
        step, doomed, spared_s = self._step(0.0, inf), [], 0.0
        for ticket, (before_s, after_s) in zip(self._prefilling, pairwise(self._work_before), strict=True):
            work_s = after_s - spared_s
            if work_s > step.prefill_s and now_s + work_s / step.prefill_share > ticket.promised_s:
                doomed.append(ticket)
                spared_s += after_s - before_s
        return doomed

    def outlook(self, ticket: Ticket, ahead: Backlog, now_s: float, yields_share: float = 0.0) -> Outlook:
        """`yields_share` of the backend's time is left to others in the cautious figure."""
        own_gap_s = target_gap_s(ticket.order.traffic_class.p95_tpot_ms)
        step = self._step(self._costs.of_decodes(1, ticket.prompt_tokens), own_gap_s)
        # Its own pace binds only once it decodes, but that of the waiters ahead is likely the same.
        before = step if ahead.requests else self._step(0.0, inf)

        place = bisect(self._prefilling, _engine_order(ticket), key=_engine_order)
        behind_protected = self._last_protected(ticket, place, ahead.prefill_s + ticket.prefill_s, step, now_s)
        started_s = self._work_before[max(place, behind_protected)]
        room_s, obstacle = self.room.wait(ticket, min(self._gap_s, own_gap_s), ahead, now_s)
        share = before.prefill_share
        prefills_done_s = (started_s + ahead.prefill_s) / share
        turn_s = max(prefills_done_s, room_s + ahead.prefill_s)
        if ahead.requests and prefills_done_s == turn_s:
            obstacle = _BUSY
        elif obstacle is None and behind_protected > place:
            obstacle = _PROTECTED
        elif obstacle is None and (ahead.requests or started_s > _STEPS_IN_HAND * before.prefill_s):
            obstacle = _BUSY

        unhindered_s = turn_s + ticket.prefill_s / share
        # It waits for the step in progress, and its last chunk may share a step with others'.
        rounding_s = 1.5 * (before.decode_s + before.prefill_s * bool(self._prefilling or ahead.requests))
        rounding_s *= bool(self._ledger.running or self._ledger.in_lane)
        overtaking = self._overtaking[ticket.rank]
        cautious_stretch = self._margin * _stretch(share, _ARRIVAL_BURST * overtaking + yields_share)
        return Outlook(
            obstacle=obstacle,
            wait_s=turn_s * _stretch(share, overtaking) if obstacle else 0.0,
            first_token_s=unhindered_s * _stretch(share, overtaking) + rounding_s,
            cautious_first_token_s=unhindered_s * cautious_stretch + rounding_s,
            gap_s=self._expected_gap_s(step, self._work_before[-1] - started_s, ticket.reply_tokens),
            kv_peak_percent=100 * self.room.peak_blocks(ticket) / self._ledger.limits.total_blocks,
        )

    def _occupants(self, demand: Demand) -> Iterator[Occupant]:
        step, block_tokens = self._step(0.0, inf), self._ledger.limits.block_tokens
        work_until_s = {ticket.id: s for ticket, s in zip(self._prefilling, self._work_before[1:], strict=True)}
        by_class = defaultdict[str, list[Ticket]](list)
        for ticket in self._ledger.running.values():
            by_class[ticket.order.traffic_class.name].append(ticket)
        for name, tickets in by_class.items():
            for ticket, to_come in zip(tickets, demand.by_class[name].tokens_to_come_of_each(tickets), strict=True):
                context = ticket.context_tokens
                ends_in_s = work_until_s.get(ticket.id, 0.0) / step.prefill_share + to_come * step.decode_s
                decode_s = self._costs.of_decodes(1, context + to_come / 2)
                yield Occupant(ticket, to_come, ends_in_s, decode_s, (context + to_come) / block_tokens + 1)

    def _step(self, extra_decode_s: float, gap_s: float) -> _Step:
        decode_s = self._decode_s + extra_decode_s
        attainable_s = min([s for s in (self._gap_s, gap_s) if s > decode_s], default=inf)
        slack_s = max(attainable_s - decode_s, _LEAST_PREFILL_SHARE * decode_s)
        return _Step(decode_s, min(slack_s, self._full_prefill_s))

    def _last_protected(self, ticket: Ticket, place: int, work_s: float, step: _Step, now_s: float) -> int:
        """How many started prefills it must let finish. Only a higher priority may cost one its budget."""
        for count in range(len(self._prefilling), place, -1):
            other = self._prefilling[count - 1]
            if other.has_promise and (ticket.favoured or (other.rank == ticket.rank and not ticket.displaces)):
                stretch = _stretch(step.prefill_share, _ARRIVAL_BURST * self._overtaking[other.rank])
                needs_s = self._margin * stretch * (self._work_before[count] + work_s) / step.prefill_share
                if now_s + needs_s + step.decode_s + step.prefill_s > other.due_s:
                    return count
        return 0

    def _expected_gap_s(self, step: _Step, prefill_behind_s: float, reply_tokens: float) -> float:
        prefill_share = min(self._overtaking[LANE_RANK], step.prefill_share)
        gap_s = (step.decode_s + prefill_behind_s / reply_tokens) / (1 - prefill_share)
        return min(gap_s, step.decode_s + step.prefill_s)


def _engine_order(ticket: Ticket) -> tuple[int, float]:
    return ticket.rank, ticket.due_s


def _stretch(prefill_share: float, overtaking_share: float) -> float:
    return 1 / max(1 - overtaking_share / prefill_share, _LEAST_PREFILL_SHARE)
