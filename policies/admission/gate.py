"""The door of one backend: who may start, who may wait, and who can no longer make it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import inf

from kvgate.costs.step import StepCosts
from kvgate.policies.admission import wording
from kvgate.policies.admission.demand import Demand
from kvgate.policies.admission.fair_queue import Backlog
from kvgate.policies.admission.forecast import Forecaster, Outlook
from kvgate.policies.admission.ledger import Ledger, Machine, Reading
from kvgate.policies.admission.safeguards import Safeguards
from kvgate.policies.admission.ticket import DEFAULT_PATIENCE_S, Ticket, target_gap_s
from kvgate.policies.admission.waiting import WaitingRoom
from kvgate.policies.decisions import Forecast, Reason, Ruling

# Smaller requests may pass one that waits for blocks: this many at a time, for the first half of its patience.
_MAX_PASSED = 8
_FAR_OVER = 3  # times as many running requests for its weight
_REVIEWS_IN_SLACK = 8  # a waiter with time to spare is looked at less often
_MAX_LOOKED_AT = 64  # in one step, counting those held by their own ceilings


class Gate:
    def __init__(self, name: str, safeguards: Safeguards, machine: Machine, costs: StepCosts) -> None:
        self.name = name
        self.safeguards = safeguards
        self.up = True
        self.ledger = Ledger(machine, costs)
        self.waiting = WaitingRoom()
        self.demand = Demand()
        self._forecaster: Forecaster | None = None

    @property
    def idle(self) -> bool:
        """The batch lane does not count: it yields to anyone."""
        return not (self.ledger.running or self.waiting.foreground)

    def restart(self, machine: Machine, costs: StepCosts) -> None:
        self.up, self.ledger, self._forecaster = True, Ledger(machine, costs), None

    def reload(self, safeguards: Safeguards) -> None:
        self.safeguards, self._forecaster = safeguards, None

    def read(self, reading: Reading) -> None:
        self.ledger.read(reading)
        self._forecaster = None

    def forecaster(self, now_s: float) -> Forecaster:
        if self._forecaster is None or self.idle:
            self._forecaster = Forecaster(self.ledger, self.demand, self.safeguards, now_s)
        return self._forecaster

    def judge(self, ticket: Ticket, now_s: float, may_wait: bool) -> Ruling:
        """Accept, delay or refuse one that is neither waiting nor running. Changes nothing but its estimates."""
        if not self.up:
            return wording.backend_unavailable(self.name, "is down")
        self.estimate(ticket)
        ahead = self.waiting.ahead_of(ticket).plus(self._favoured_ahead_of(ticket))
        # One long prefill costs several short ones their place, so it yields while those are being refused.
        exempt = ticket.favoured or self.waiting.queue_of(ticket).is_under_share(ticket)
        yields_share = 0.0 if exempt else self.demand.crowded_out_share(ticket, now_s)
        outlook = self.forecaster(now_s).outlook(ticket, ahead, now_s, yields_share)
        forecast = _forecast(ticket, outlook, now_s)
        guard_percent = self.safeguards.guard_percent
        if guard_percent is not None and self.ledger.pressure_percent > guard_percent and not ticket.has_waited:
            return wording.above_guard(self.ledger.pressure_percent, guard_percent, forecast)
        if outlook.obstacle and not may_wait:
            return wording.may_not_wait(ticket, outlook.obstacle, forecast)
        if refusal := self._why_hopeless(ticket, outlook, now_s, cautious=True):
            return refusal
        return wording.delayed(ticket, outlook.obstacle, forecast) if outlook.obstacle else wording.accepted(forecast)

    def clear_in_s(self, ticket: Ticket, now_s: float) -> float:
        """Until nothing that is here now stands in the way of a request like this one."""
        forecaster = self.forecaster(now_s)
        self.estimate(ticket)
        ticket = replace(ticket, favoured=False, due_s=inf)  # a retry's deadline is later than everyone's
        outlook = forecaster.outlook(ticket, self.waiting.ahead_of(ticket), now_s)
        budget_s = ticket.promised_s - ticket.arrived_s
        needs_idle = outlook.cautious_first_token_s - outlook.wait_s > budget_s
        return outlook.wait_s + needs_idle * forecaster.room.empty_in_s

    def decode_s(self, ticket: Ticket) -> float:
        """Its part of each step, on average over its reply."""
        return self.ledger.costs.of_decodes(1, ticket.prompt_tokens + ticket.reply_tokens / 2)

    def may_favour(self, ticket: Ticket, now_s: float) -> bool:
        """One request at a time, of a class that gets next to nothing."""
        if (
            ticket.favoured
            or ticket.in_batch_lane
            or self.waiting.favoured
            or not self.demand.is_starved(ticket, now_s)
        ):
            return False
        return not any(other.favoured and other.first_token_s is None for other in self.ledger.running.values())

    def may_displace(self, ticket: Ticket) -> bool:
        """Its tenant is under its share, and every prefill in its way is from one that is far over."""
        if not self.waiting.queue_of(ticket).is_under_share(ticket):
            return False
        peers = [other for other in self.ledger.running.values() if other.rank == ticket.rank]
        running = Counter(other.order.caller.tenant for other in [*peers, ticket])

        def share(of: Ticket) -> float:
            return running[of.order.caller.tenant] / of.order.caller.terms.weight

        in_its_way = [o for o in peers if o.prefilling and o.order.caller.tenant != ticket.order.caller.tenant]
        return bool(in_its_way) and all(share(o) >= _FAR_OVER * share(ticket) and not o.favoured for o in in_its_way)

    def next_to_start(self, now_s: float) -> tuple[Ticket, Ruling | None] | None:
        """The waiter whose turn has come, with a refusal if its turn came too late."""
        if not (self.up and self.waiting):
            return None
        if not self.waiting.foreground:
            ticket = next(iter(self.waiting.lane))
            return (ticket, None) if self.lane_has_room(ticket, now_s) else None
        for ticket, outlook in self._candidates(now_s):
            if outlook.obstacle is None:
                return ticket, self._why_hopeless(ticket, outlook, now_s, cautious=True)
        return None

    def lane_has_room(self, ticket: Ticket, now_s: float) -> bool:
        """Spare blocks and spare prefill time only."""
        ledger, costs = self.ledger, self.ledger.costs
        started = [*ledger.running.values(), *ledger.in_lane.values()]
        prefill_s = sum(costs.of_prefill(t.kv_tokens, t.context_tokens - t.kv_tokens) for t in started if t.prefilling)
        blocks = ledger.claimed_blocks + sum(map(ledger.worst_blocks, [*ledger.in_lane.values(), ticket]))
        return not started or (
            prefill_s <= self.forecaster(now_s).in_hand_s
            and len(started) < ledger.machine.step_sequences
            and blocks <= ledger.limits.blocks_within(self.safeguards.guard_percent)
        )

    def review(self, now_s: float) -> list[tuple[Ticket, Ruling]]:
        """Bring the waiters' estimates up to date, and name those that can no longer make it."""
        lost, ahead = [], (0.0, 0.0, 0.0)
        for ticket in self.waiting:
            if now_s >= ticket.review_at_s and (refusal := self._review(ticket, Backlog(*ahead), now_s)):
                lost.append((ticket, refusal if self.up else wording.backend_unavailable(self.name, "is down")))
            elif not ticket.favoured:
                ahead = (
                    ahead[0] + 1,
                    ahead[1] + ticket.prefill_s,
                    ahead[2] + ticket.prompt_tokens + ticket.reply_tokens,
                )
        return lost

    def withdrawals(self, now_s: float) -> list[Ticket]:
        """Started requests that have been overtaken beyond hope, while others could use their place."""
        unanswered = [ticket for ticket in self.ledger.running.values() if ticket.first_token_s is None]
        if len(unanswered) + self.waiting.foreground < 2 or not any(t.has_ttft_promise for t in unanswered):
            return []
        doomed = [ticket for ticket in self.forecaster(now_s).doomed(now_s) if ticket.first_token_s is None]
        # A class with routes or a max_queue_ms would rather be late than refused.
        return [t for t in doomed if not t.order.routes and t.order.traffic_class.max_queue_ms is None]

    def estimate(self, ticket: Ticket) -> None:
        costs = self.ledger.costs
        ticket.kv_tokens = self.ledger.cached_tokens(ticket)
        ticket.prefill_s = costs.of_prefill(ticket.kv_tokens, ticket.prompt_tokens - ticket.kv_tokens)
        ticket.reply_tokens = self.demand.of(ticket).tokens_to_come(ticket.form.max_tokens)
        unpromised_s = ticket.arrived_s + max(DEFAULT_PATIENCE_S, ticket.patience_s)
        # A caller's own deadline earns no earlier place than its class's budget gives everyone.
        ticket.due_s = ticket.promised_s if ticket.has_ttft_promise else min(unpromised_s, ticket.deadline_s)
        if ticket.displaces:
            ticket.due_s = ticket.arrived_s

    def start(self, ticket: Ticket, now_s: float) -> None:
        costs = self.ledger.costs
        if ticket.is_waiting:
            self.waiting.remove(ticket)
        self.estimate(ticket)
        if now_s + ticket.prefill_s > ticket.promised_s:
            ticket.relegated = True
            self.estimate(ticket)
        decode_s = self.decode_s(ticket)
        gap_s = target_gap_s(ticket.order.traffic_class.p95_tpot_ms)
        ticket.token_gap_s = gap_s if gap_s > costs.step_s + decode_s and not ticket.in_batch_lane else inf
        ticket.max_prefill_s = self.forecaster(now_s).max_prefill_s
        ticket.started_s = now_s
        self.waiting.queue_of(ticket).charge_start(ticket)
        self.ledger.add(ticket)
        self._forecaster = None
        if not ticket.in_batch_lane:
            self.demand.observe_start(ticket, ticket.prefill_s + ticket.reply_tokens * decode_s, now_s)
            peak = self.demand.of(ticket).peak_blocks
            peak.set(max(peak.at(now_s), self.ledger.blocks_by_class[ticket.order.traffic_class.name]), now_s)

    def remove(self, ticket: Ticket) -> None:
        if ticket.is_waiting:
            self.waiting.remove(ticket)
            return
        self.ledger.remove(ticket)
        self._forecaster = None
        self.waiting.queue_of(ticket).charge_end(ticket)
        if ticket.generated_tokens:
            self.demand.of(ticket).observe_reply(ticket.generated_tokens, ticket.form.max_tokens)
        if self.idle:
            self.waiting.forgive()
            for demand in self.demand.by_class.values():
                demand.relax()

    def _review(self, ticket: Ticket, ahead: Backlog, now_s: float) -> Ruling | None:
        gives_up_s = ticket.arrived_s + ticket.patience_s
        if now_s >= gives_up_s:
            return wording.waited_too_long(ticket)
        self.estimate(ticket)
        self.waiting.refresh(ticket)
        if not ticket.has_promise or ticket.in_batch_lane:
            ticket.review_at_s = min(gives_up_s, now_s + ticket.patience_s / _REVIEWS_IN_SLACK)
            return None
        outlook = self.forecaster(now_s).outlook(ticket, ahead.plus(self._favoured_ahead_of(ticket)), now_s)
        slack_s = min(gives_up_s, ticket.promised_s, ticket.deadline_s) - now_s - outlook.first_token_s
        ticket.review_at_s = now_s + slack_s / _REVIEWS_IN_SLACK
        return self._why_hopeless(ticket, outlook, now_s, cautious=False)

    def _candidates(self, now_s: float) -> Iterator[tuple[Ticket, Outlook]]:
        """In order, up to the first that holds the line."""
        forecaster = self.forecaster(now_s)
        if favoured := self.waiting.favoured:
            yield favoured, forecaster.outlook(favoured, Backlog(), now_s)
        for queue in self.waiting.by_priority():
            passed = 0
            for ticket in islice(queue, _MAX_LOOKED_AT):
                if self._favoured_ahead_of(ticket).requests:
                    return
                outlook = forecaster.outlook(ticket, Backlog(), now_s)
                yield ticket, outlook
                if outlook.obstacle and not outlook.obstacle.is_own_ceiling:
                    passed += 1
                    impatient = now_s > ticket.arrived_s + ticket.patience_s / 2
                    if outlook.obstacle.reason is not Reason.KV_PRESSURE or impatient or passed > _MAX_PASSED:
                        return
            if passed:
                return

    def _favoured_ahead_of(self, ticket: Ticket) -> Backlog:
        favoured = self.waiting.favoured
        if favoured is None or favoured is ticket:
            return Backlog()
        if ticket.rank >= favoured.order.priority:
            return Backlog.of(favoured)
        # Higher priorities pause for it only when they alone are in its way, and still overtake its prefill.
        in_its_way = (other.order.priority >= favoured.order.priority for other in self.ledger.running.values())
        return Backlog() if any(in_its_way) else Backlog.of(favoured)._replace(prefill_s=0.0)

    def _why_hopeless(self, ticket: Ticket, outlook: Outlook, now_s: float, cautious: bool) -> Ruling | None:
        """Entering needs a margin and staying does not, so that noise in the forecast evicts nobody."""
        if ticket.order.deadline_ms is not None:
            # A class's own limit, which a caller who states none gets, says little of a reply's length.
            unknown = ticket.form.max_tokens >= ticket.order.traffic_class.max_output_tokens
            tokens = 1 if unknown and not self.demand.of(ticket).knows_replies else ticket.reply_tokens
            if now_s + outlook.first_token_s + (tokens - 1) * outlook.gap_s > ticket.deadline_s:
                return wording.deadline_unreachable(ticket, _forecast(ticket, outlook, now_s))
        alone = not self.ledger.running and self.waiting.foreground <= ticket.is_waiting
        if alone or ticket.relegated:
            return None
        first_token_s = outlook.cautious_first_token_s if cautious else outlook.first_token_s
        if now_s + first_token_s > ticket.promised_s:
            cautious_ms = 1000 * (now_s + outlook.cautious_first_token_s - ticket.arrived_s)
            return wording.budget_unreachable(ticket, outlook.obstacle, _forecast(ticket, outlook, now_s), cautious_ms)
        if outlook.obstacle and now_s + outlook.wait_s > ticket.arrived_s + ticket.patience_s:
            return wording.wait_too_long(ticket, _forecast(ticket, outlook, now_s))
        return None


def _forecast(ticket: Ticket, outlook: Outlook, now_s: float) -> Forecast:
    waited_s = now_s - ticket.arrived_s
    ttft_s = waited_s + outlook.first_token_s
    return Forecast(
        queue_ms=round(1000 * (waited_s + outlook.wait_s) if outlook.obstacle else 0.0, 1),
        ttft_ms=round(1000 * ttft_s, 1),
        tpot_ms=round(1000 * outlook.gap_s, 1),
        total_ms=round(1000 * (ttft_s + (ticket.reply_tokens - 1) * outlook.gap_s), 1),
        kv_peak_percent=round(outlook.kv_peak_percent, 1),
    )
