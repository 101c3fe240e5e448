"""The server's own rules, admission and scheduler, driven in virtual time. Quotas are not applied."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from kvgate.engine.scheduling.job import Job
from kvgate.engine.scheduling.report import Finish
from kvgate.gateway.dispatcher import TICK_S, Dispatcher
from kvgate.lab.traffic import Arrival
from kvgate.lab.virtual import Hardware, VirtualBackend, VirtualClock
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.attainment import within_budget
from kvgate.policies.contract.model import Contract, PromptStrategy
from kvgate.policies.decisions import Decision, RefusedError, Ruling
from kvgate.policies.identity import Identity
from kvgate.policies.request import Ask, Encoded, Order
from kvgate.policies.rules import Rules


@dataclass(slots=True)
class Outcome:
    """What became of an arrival. It is also the dispatcher's client."""

    arrival: Arrival
    ticket: Ticket | None = None
    finish: Finish | None = None
    refusal: Ruling | None = None
    cancelled: bool = False

    @property
    def ended(self) -> bool:
        return bool(self.finish or self.refusal or self.cancelled)

    @property
    def kept_promise(self) -> bool:
        """Served whole and within budget."""
        if not (self.ticket and self.finish) or self.ticket.in_batch_lane:
            return False
        return within_budget(self.ticket) and all(r.decision is not Decision.REDUCE for r in self.ticket.rulings)

    def job(self, ticket: Ticket) -> Job:
        last_position = ticket.prompt_tokens + self.arrival.output_tokens - 1
        return Job(
            ticket.id, bytes(ticket.prompt_tokens), ticket.form.max_tokens, stop_tokens=frozenset([last_position])
        )

    def on_tokens(self, ticket: Ticket, tokens: Sequence[int], finish: Finish | None) -> None:
        assert not self.ended
        self.finish = finish

    def on_refusal(self, ticket: Ticket, ruling: Ruling) -> None:
        assert not self.ended
        self.refusal = ruling


@dataclass(frozen=True, slots=True)
class _CountedPrompt:
    tokens: int

    def encode(self, backend: str) -> Encoded:
        return Encoded(range(self.tokens))

    def shorten(self, backend: str, strategy: PromptStrategy, max_tokens: int) -> Encoded:
        return Encoded(range(min(self.tokens, max_tokens)))


class Simulation:
    def __init__(self, contract: Contract, hardware: Mapping[str, Hardware], seed: int = 0) -> None:
        self.clock = VirtualClock()
        self.dispatcher = Dispatcher(contract, self.clock)
        self.backends = {
            name: VirtualBackend(name, hardware[name], self.clock, self.dispatcher, seed) for name in contract.backends
        }
        self._identity, self._rules = Identity(contract, {}), Rules(contract)
        self._open: list[Outcome] = []

    def run(self, arrivals: Iterable[Arrival]) -> list[Outcome]:
        """Until every request has ended."""
        outcomes = [self.add(arrival) for arrival in arrivals]
        self.clock.run()
        return outcomes

    def add(self, arrival: Arrival) -> Outcome:
        """The outcome fills in as the clock runs."""
        outcome = Outcome(arrival)
        self.clock.call_at(arrival.at_s, partial(self._arrive, outcome))
        return outcome

    def order(self, arrival: Arrival) -> Order:
        caller = self._identity.identify(api_key=None, tenant_id=arrival.tenant, plan=None)
        ask = Ask(traffic_class=arrival.traffic_class, max_tokens=arrival.max_tokens, deadline_ms=arrival.deadline_ms)
        return self._rules.order(caller, ask, _CountedPrompt(arrival.prompt_tokens), self.dispatcher.limits())

    def _arrive(self, outcome: Outcome) -> None:
        try:
            outcome.ticket = self.dispatcher.submit(self.order(outcome.arrival), self.clock(), outcome)
        except RefusedError as error:
            outcome.refusal = error.ruling
            return
        if outcome.arrival.leaves_after_s is not None:
            self.clock.call_at(self.clock() + outcome.arrival.leaves_after_s, partial(self._leave, outcome))
        if not self._open:
            self.clock.call_at(self.clock() + TICK_S, self._tick)
        self._open.append(outcome)

    def _leave(self, outcome: Outcome) -> None:
        if outcome.ticket and not outcome.ended:
            outcome.cancelled = True
            self.dispatcher.release(outcome.ticket)

    def _tick(self) -> None:
        self.dispatcher.tick()
        while self._open and self._open[-1].ended:
            self._open.pop()
        if self._open:
            self.clock.call_at(self.clock() + TICK_S, self._tick)
