"""The forecast for a server that knows nothing of budgets.

It takes a fixed chunk of each prompt a step, whoever is decoding, and either finishes prompts in the order of their
arrival or advances them all together. Nothing can be changed once a request is there, so every promise is kept by
what the gateway holds back.
"""

from functools import cached_property
from math import inf

from kvgate.policies.admission.forecast.forecaster import (
    ARRIVAL_BURST,
    BUSY,
    PROTECTED,
    Forecaster,
    Step,
    Turn,
    stretch,
)
from kvgate.policies.admission.forecast.ledger import PrefillOrder
from kvgate.policies.admission.obstacle import Obstacle
from kvgate.policies.admission.queues.fair import Backlog
from kvgate.policies.admission.ticket import Ticket

_STALLS = Obstacle(BUSY.reason, None, "its prefill would slow started replies past a p95_tpot_ms", "prefill")


class OpaqueForecaster(Forecaster):
    def _step(self, rank: int, extra_decode_s: float = 0.0, gap_s: float = inf) -> Step:
        return Step(self._decode_s + extra_decode_s, self._costs.of_prefill(0, self._ledger.machine.step_tokens))

    def _turn(self, ticket: Ticket, ahead: Backlog, step: Step, with_it: Step, now_s: float) -> Turn:
        own_s, share = ticket.prefill_s, step.prefill_share
        left = self._left
        outside_s = self._work_before[0]
        if self._is_shared:
            in_its_way_s = outside_s + sum(work_s for other, work_s in left if other.rank <= ticket.rank)
            beside_s = sum(min(work_s, own_s) for other, work_s in left if other.rank > ticket.rank)
        else:
            in_its_way_s, beside_s = self._work_before[-1], 0.0

        wait_s, obstacle = (in_its_way_s + ahead.prefill_s) / share, None
        if (held_s := self._stall_wait_s(ticket, with_it, now_s)) is not None:
            wait_s, obstacle = max(wait_s, held_s + ahead.prefill_s / share), _STALLS
        elif self._is_shared and self._costs_a_peer_its_budget(ticket, step, now_s):
            obstacle = PROTECTED
        elif in_its_way_s > self.in_hand_s:
            obstacle = BUSY
        return Turn(wait_s, obstacle, own_s / share + beside_s, 0.0, overtaken_once_started=self._is_shared)

    @property
    def _is_shared(self) -> bool:
        return self._ledger.machine.prefill_order is PrefillOrder.TOGETHER

    @cached_property
    def _left(self) -> list[tuple[Ticket, float]]:
        return [(ticket, self._ledger.prefill_left_s(ticket)) for ticket in self._prefilling]

    def _costs_a_peer_its_budget(self, ticket: Ticket, step: Step, now_s: float) -> bool:
        for other, left_s in self._left:
            if other.rank <= ticket.rank and other.has_ttft_promise:
                beside_s = min(ticket.prefill_s, left_s) + sum(min(s, left_s) for o, s in self._left if o is not other)
                overtaken = stretch(step.prefill_share, ARRIVAL_BURST * self._overtaking[other.rank])
                if now_s + self._margin * overtaken * (left_s / step.prefill_share + beside_s) > other.promised_s:
                    return True
        return False

    def _stall_wait_s(self, ticket: Ticket, step: Step, now_s: float) -> float | None:
        """Until the last reply ends that its prefill would push past a pace budget. It may do that to lower ranks."""
        if self._gap_s[ticket.rank] == inf:
            return None
        work_s = self._work_before[-1] + ticket.prefill_s
        in_a_step_s = step.prefill_s * (len(self._prefilling) + 1 if self._is_shared else 1)
        wait_s = None
        for occupant in self.room.by_end:
            other, steps = occupant.ticket, occupant.tokens_to_come
            if other is None or other.rank > ticket.rank or other.token_gap_s == inf:
                continue
            spent_s = now_s - (now_s if other.first_token_s is None else other.first_token_s)
            slack_s = (other.generated_tokens + steps - 1) * other.token_gap_s - spent_s - steps * step.decode_s
            # One that has yet to answer sits through only what follows its own prefill.
            stall_s = ticket.prefill_s if other.prefilling and not self._is_shared else work_s
            if 0 < slack_s < self._margin * min(stall_s, steps * in_a_step_s):
                wait_s = occupant.ends_in_s
        return wait_s
