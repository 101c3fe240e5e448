"""The door of one backend: its waiters, its replicas, and whether one more request may start or wait."""

from collections.abc import Iterator
from math import inf

from kvgate.policies.admission import wording
from kvgate.policies.admission.forecast.demand import Demand
from kvgate.policies.admission.forecast.forecaster import Forecaster
from kvgate.policies.admission.forecast.room import Setting, can_keep_pace
from kvgate.policies.admission.obstacle import Ceiling, Obstacle, Owner, owners_of
from kvgate.policies.admission.queues.fair import Backlog
from kvgate.policies.admission.queues.waiting import WaitingRoom
from kvgate.policies.admission.replicas.choice import Option, choose, shortlist
from kvgate.policies.admission.replicas.pool import Pool
from kvgate.policies.admission.replicas.replica import Replica
from kvgate.policies.admission.replicas.rivals import NEWS_S, Rival, must_yield
from kvgate.policies.admission.safeguards import Safeguards
from kvgate.policies.admission.ticket import DEFAULT_PATIENCE_S, LANE_PATIENCE_S, Ticket, target_gap_s
from kvgate.policies.decisions import Reason, Ruling

_PAUSED = Obstacle(Reason.BACKEND_BUSY, None, "the server has just failed or said that it is busy")
_OTHERS_TURN = Obstacle(Reason.BACKEND_BUSY, None, "a request at another gateway is ahead of it")


class Gate:
    def __init__(self, name: str, safeguards: Safeguards) -> None:
        self.name = name
        self.safeguards = safeguards
        self.pool = Pool()
        self.waiting = WaitingRoom()
        self.demand = Demand()
        self.outage: str | None = None  # why its last replica went down
        self.rivals: list[Rival] = []
        self._setting = Setting(self.demand, safeguards, 1)

    @property
    def up(self) -> bool:
        return self.pool.up

    @property
    def idle(self) -> bool:
        """The batch lane does not count: it yields to anyone."""
        return not (self.pool.running or self.waiting.contenders)

    def down(self) -> Ruling:
        return wording.backend_down(self.name, self.outage)

    def forecaster(self, replica: Replica, now_s: float) -> Forecaster:
        if self._setting.safeguards is not self.safeguards or self._setting.replicas != len(self.pool.members):
            self._setting = Setting(self.demand, self.safeguards, len(self.pool.members))
        return replica.forecaster(self._setting, now_s)

    def estimate(self, ticket: Ticket, replica: Replica | None = None) -> None:
        """For the given replica, or for any."""
        ledger = (replica or self.pool.members[0]).ledger
        costs = ledger.costs
        ticket.reply_tokens = self.demand.of(ticket).tokens_to_come(ticket.form.max_tokens)
        ledger.estimate(ticket)
        # Holding others back for a pace that it would miss even alone helps nobody.
        gap_s = target_gap_s(ticket.order.traffic_class.p95_tpot_ms)
        keepable = can_keep_pace(gap_s, ticket.decode_s, costs) and not ticket.in_batch_lane
        ticket.token_gap_s = gap_s if keepable else inf
        if ticket.displaces:
            ticket.due_s = ticket.arrived_s
        elif ticket.has_ttft_promise:
            ticket.due_s = ticket.promised_s
        elif ticket.in_batch_lane:
            ticket.due_s = ticket.arrived_s + LANE_PATIENCE_S
        else:  # a caller's own deadline buys no earlier place
            ticket.due_s = ticket.arrived_s + max(DEFAULT_PATIENCE_S, ticket.patience_s)

    def judge(self, ticket: Ticket, now_s: float, may_wait: bool) -> Ruling:
        """Accept, delay or refuse one that is neither waiting nor running. Changes nothing but its estimates."""
        if not self.up:
            return self.down()
        option = self.option_on_arrival(ticket, now_s)
        outlook = option.outlook
        forecast = outlook.forecast(ticket, now_s)
        if not ticket.has_waited and self._is_above_guard(ticket, now_s):
            return wording.above_guard(self.pool.pressure_percent, self.safeguards.guard_percent, forecast)
        if outlook.obstacle and not may_wait:
            return wording.may_not_wait(ticket, outlook.obstacle, forecast)
        if refusal := self.why_hopeless(ticket, option, now_s, cautious=True):
            return refusal
        return (
            wording.delayed(ticket, outlook.obstacle, forecast)
            if outlook.obstacle
            else wording.accepted(ticket, forecast)
        )

    def option_on_arrival(self, ticket: Ticket, now_s: float) -> Option:
        self.estimate(ticket)
        ahead = self.waiting.line.ahead_of(ticket) if self.waiting.contenders and not ticket.favoured else Backlog()
        # One long prefill costs several short ones their place, so it yields while those are being refused.
        exempt = ticket.favoured or self.is_under_share(ticket)
        yields_share = 0.0 if exempt else self.demand.crowded_out_share(ticket, now_s)
        return self.option(
            ticket, ahead.plus(self.favoured_ahead_of(ticket)), now_s, self.held_by(ticket), yields_share
        )

    def option(
        self,
        ticket: Ticket,
        ahead: Backlog,
        now_s: float,
        held: tuple[Ceiling, Backlog] | None = None,
        yields_share: float = 0.0,
    ) -> Option:
        """Its best replica, for which the ticket is left named and estimated. All replicas work on those ahead."""
        members = self.pool.members
        if (count := len(members)) > 1:
            ahead, held = ahead.shared_by(count), held and (held[0], held[1].shared_by(count))
        options, yields = [], bool(self.rivals) and self._yields(ticket, now_s)
        for replica in shortlist(ticket, members, now_s):
            if count > 1:
                self.estimate(ticket, replica)
            outlook = None if held or ahead.requests else replica.outlook_if_roomy(ticket)
            outlook = outlook or self.forecaster(replica, now_s).outlook(
                ticket, ahead, now_s, held, yields_share / count
            )
            if (paused_s := replica.paused_until_s(ticket) - now_s) > 0:
                outlook.postpone(paused_s, _PAUSED)
            if yields:
                outlook.postpone(NEWS_S, _OTHERS_TURN)
            options.append(Option(replica, outlook, ticket.prefill_s))
        best = options[0] if len(options) == 1 else choose(ticket, options, now_s)
        if best is not options[-1]:
            self.estimate(ticket, best.replica)
        ticket.replica = best.replica.name
        if best.outlook.obstacle:
            ticket.waited_for = best.outlook.obstacle.scarce
        return best

    def why_hopeless(self, ticket: Ticket, option: Option, now_s: float, cautious: bool) -> Ruling | None:
        """Entering needs a margin and staying does not, so that noise in the forecast evicts nobody."""
        replica, outlook, _ = option
        others_waiting = self.waiting.contenders - (1 if ticket.is_waiting else 0)
        is_alone = replica.ledger.is_unused and not others_waiting and replica.paused_until_s(ticket) <= now_s
        if ticket.order.deadline_ms is not None:
            # A class's own limit, which a caller who states none gets, says little of a reply's length.
            unstated = ticket.form.max_tokens >= ticket.order.traffic_class.max_output_tokens
            tokens = 1 if unstated and not self.demand.of(ticket).knows_replies else ticket.reply_tokens
            if now_s + outlook.first_token_s + (tokens - 1) * outlook.gap_s > ticket.deadline_s:
                return wording.deadline_unreachable(
                    ticket, outlook.forecast(ticket, now_s), is_alone and not ticket.has_waited
                )
        if ticket.relegated or is_alone:
            return None
        first_token_s = outlook.cautious_first_token_s if cautious else outlook.first_token_s
        if now_s + first_token_s > ticket.promised_s:
            cautious_ms = 1000 * (now_s + outlook.cautious_first_token_s - ticket.arrived_s)
            return wording.budget_unreachable(ticket, outlook.obstacle, outlook.forecast(ticket, now_s), cautious_ms)
        if outlook.obstacle and now_s + outlook.wait_s > ticket.gives_up_s:
            return wording.wait_too_long(ticket, outlook.forecast(ticket, now_s))
        return None

    def first_waiter(self, now_s: float) -> Rival | None:
        """For the other gateways to make way for."""
        ticket, replicas = self.waiting.favoured or next(iter(self.waiting.line), None), self._usable(now_s)
        if ticket and replicas and now_s >= ticket.arrived_s + NEWS_S:
            return Rival.of(ticket, self.waiting.queue_of(ticket), replicas, now_s)
        return None

    def is_under_share(self, ticket: Ticket) -> bool:
        return self.waiting.queue_of(ticket).is_under_share(ticket)

    def held_by(self, ticket: Ticket) -> tuple[Ceiling, Backlog] | None:
        """The ceiling that would hold an arrival back, and the waiters that it holds ahead of it."""
        for ceiling in self.pool.ceilings_of(ticket):
            parked = self.waiting.parked.get(ceiling.owner)
            ahead = parked.ahead_of(ticket) if parked else Backlog()
            if ahead.requests or self.pool.spare_under(ceiling) < self.pool.worst_blocks(ticket):
                return ceiling, ahead
        return None

    def favoured_ahead_of(self, ticket: Ticket) -> Backlog:
        favoured = self.waiting.favoured
        if favoured is None or favoured is ticket:
            return Backlog()
        if ticket.rank >= favoured.order.priority:
            return Backlog.of(favoured)
        # Higher priorities pause for it only when they alone are in its way, and still overtake its prefill.
        in_its_way = (other.order.priority >= favoured.order.priority for other in self.pool.tickets())
        return Backlog() if any(in_its_way) else Backlog.of(favoured)._replace(prefill_s=0.0)

    def singles_out_until_s(self, ticket: Ticket, now_s: float) -> float:
        """Until when every replica is paused for this request or its tenant."""
        until_s = inf
        for replica in self.pool.members:
            if (until_s := min(until_s, replica.singles_out_until_s(ticket))) <= now_s:
                break
        return until_s

    def enqueue(self, ticket: Ticket, now_s: float) -> None:
        if (until_s := self.singles_out_until_s(ticket, now_s)) > now_s:
            self.waiting.pause(ticket, until_s)
        else:
            held = self.held_by(ticket)
            self.waiting.add(ticket, held[0].owner if held else None)

    def requeue(self, ticket: Ticket, now_s: float) -> None:
        self.waiting.remove(ticket)
        self.enqueue(ticket, now_s)
        for owner in owners_of(ticket):  # it may have been let out under a ceiling in another's place
            self._unpark(owner)

    def resume_paused(self, now_s: float) -> None:
        for ticket in [ticket for ticket, until_s in self.waiting.paused.items() if until_s <= now_s]:
            self.requeue(ticket, now_s)

    def park(self, ticket: Ticket, owner: Owner) -> None:
        self.waiting.remove(ticket)
        self.waiting.add(ticket, owner)
        for other in set(owners_of(ticket)) - {owner}:  # it may have been let out under that one in another's place
            self._unpark(other)

    def start(self, ticket: Ticket, now_s: float, ids: Iterator[int]) -> None:
        """On the replica that it names. Its parts, if it needs any, take the next `ids`."""
        replica = self.pool.replicas[ticket.replica]
        if ticket.is_waiting:
            self.waiting.remove(ticket)
        self.estimate(ticket, replica)
        if now_s + ticket.prefill_s > ticket.promised_s:
            ticket.relegated = True
            self.estimate(ticket, replica)
        ticket.max_prefill_s = self.safeguards.max_prefill_s(replica.ledger.costs)
        ticket.started_s = now_s
        if ticket.form.prompts:
            ticket.split(ids, replica.ledger.limits)
            for part in ticket.parts:
                replica.ledger.estimate(part)
        self.waiting.queue_of(ticket).charge_start(ticket)
        self.pool.add(ticket)
        if not ticket.in_batch_lane:
            self.demand.observe_start(ticket, self.pool.blocks_by_owner[owners_of(ticket)[0]], now_s)

    def remove(self, ticket: Ticket) -> None:
        if ticket.is_waiting:
            self.waiting.remove(ticket)
        else:
            self.pool.remove(ticket)
            ticket.gather()
            self.waiting.queue_of(ticket).charge_end(ticket)
            for each in ticket.sequences:
                self.demand.of(ticket).observe_reply(each.generated_tokens, each.ended_by_itself)
        for owner in owners_of(ticket):
            self._unpark(owner)
        if self.idle:
            for queue in self.waiting.line.queues:
                queue.forgive()
            self.demand.relax()

    def _usable(self, now_s: float) -> int:
        return sum(replica.takes_work and replica.backoff.paused_until_s <= now_s for replica in self.pool.members)

    def _yields(self, ticket: Ticket, now_s: float) -> bool:
        queue = self.waiting.queue_of(ticket)
        return not ticket.favoured and must_yield(ticket, queue, self.rivals, self._usable(now_s), now_s)

    def _is_above_guard(self, ticket: Ticket, now_s: float) -> bool:
        if self.safeguards.guard_percent is None or self.pool.pressure_percent <= self.safeguards.guard_percent:
            return False
        return all(self.forecaster(r, now_s).room.is_above_guard(ticket, now_s) for r in self.pool.members)

    def _unpark(self, owner: Owner) -> None:
        """As many as now fit under its ceiling. Any that no longer do when their turn comes are parked again."""
        wanted = 0
        while parked := self.waiting.parked.get(owner):
            ticket = next(iter(parked))
            [ceiling] = [ceiling for ceiling in self.pool.ceilings_of(ticket) if ceiling.owner == owner]
            wanted += self.pool.worst_blocks(ticket)
            if wanted > min(self.pool.spare_under(ceiling), max(ceiling.blocks, self.pool.worst_blocks(ticket))):
                return
            queue = self.waiting.place_of(ticket)
            self.waiting.remove(ticket)
            queue.charge_start(ticket)
            self.waiting.add(ticket)
