"""A discrete-event simulation of a gateway, its backends and its clients.

Identity, the static rules, quotas, admission control and the engine's scheduler do no I/O and take the time as an
argument. The simulation therefore runs the server's own code for all of them, and replaces only what surrounds it:
clients are arrivals with sizes and no text, the model is a cost model, and time is a virtual clock that jumps from one
event to the next.

An arrival is classified, reserves its quota and is submitted to the dispatcher, as in the server. When it ends, its
quota is settled, and its client may retry or send its session's next turn. A turn from a request log is sent at its
logged time, but no sooner than the end of a reply that it followed. Events at the same time run in the order in which
they were scheduled, and all noise is seeded, so the same inputs always give the same result.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from hashlib import sha256
from itertools import count
from math import inf

from kvgate.engine.scheduling.plan import BLOCK_TOKENS
from kvgate.engine.scheduling.prefix import cache_scope
from kvgate.gateway.backends.upstream.cache_owner import claim_of
from kvgate.gateway.charge import itemized
from kvgate.gateway.dispatcher import TICK_S, Dispatcher
from kvgate.lab.results import Outcome
from kvgate.lab.simulator.backend import Hardware, VirtualBackend, VirtualReplica
from kvgate.lab.simulator.baseline import PlainBalancer
from kvgate.lab.simulator.clock import VirtualClock
from kvgate.lab.simulator.llama import VirtualLlamaServer
from kvgate.lab.simulator.request import SimulatedRequest, VirtualPrompt
from kvgate.lab.traffic import Arrival
from kvgate.policies.contract.model import OTHER_TENANTS, Contract, UpstreamKind
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.identity import Identity
from kvgate.policies.quotas import RateLimiter
from kvgate.policies.request import ClassifiedRequest
from kvgate.policies.rules.classify import Rules

_shared_scope = lru_cache(maxsize=4096)(cache_scope)
_SERIALS = 1 << 40  # more than any traffic has requests
_MOST_QUOTA_WAIT_S = 1.0
_QUIET_TICK_S = 1.0  # when fast-forwarding, while no open request can time out or be overtaken


class Simulation:
    """A gateway and its backends in virtual time."""

    def __init__(
        self,
        contract: Contract,
        hardware: Mapping[str, Hardware],
        seed: int = 0,
        on_end: Callable[[SimulatedRequest], None] = lambda _: None,
        fast_forward: bool = False,
        without_admission: bool = False,
    ) -> None:
        """`on_end` is called once for every attempt. Time 0 is 00:00 UTC, with every quota full.

        `fast_forward` saves time where only outcomes matter: the state at a given moment may be a few tokens behind.
        `without_admission` puts a plain balancer in the dispatcher's place.
        """
        self.clock = VirtualClock()
        self._gateway = PlainBalancer(self.clock) if without_admission else Dispatcher(contract, self.clock)
        self._contract = contract
        self.replicas = {
            name: [self._replica(name, hardware[name], seed, index) for index in range(hardware[name].replicas)]
            for name in contract.backends
        }
        self.backends = {name: replicas[0] for name, replicas in self.replicas.items()}
        self.quotas = RateLimiter()
        # A trace holds no API keys, so a listed tenant's name stands for its key.
        key_owners = {sha256(name.encode()).hexdigest(): name for name in contract.tenants if name != OTHER_TENANTS}
        self._identity, self._rules = Identity(contract, key_owners), Rules(contract)
        self._on_end, self._fast_forward = on_end, fast_forward
        self._serials = count()
        self._open = 0  # requests that the dispatcher has
        self._next_tick_s = inf
        self._at_risk: OrderedDict[SimulatedRequest, None] = OrderedDict()  # has each open one that a tick could end
        self._logged_turns: dict[
            bytes, deque[SimulatedRequest]
        ] = {}  # by session: one that is open, and those it holds
        # Batch lines, by tenant.
        self._awaiting_quota: dict[str, deque[tuple[SimulatedRequest, ClassifiedRequest]]] = {}

    @property
    def dispatcher(self) -> Dispatcher:
        assert isinstance(self._gateway, Dispatcher), "a simulation without admission has no dispatcher"
        return self._gateway

    def play(self, arrivals: Iterable[Arrival]) -> None:
        """Runs until every request has ended. Arrivals must be in order of time, and only open ones are kept."""
        for arrival in arrivals:
            self.add(arrival)
            self.clock.run(arrival.at_s)
        self.clock.run()

    def run(self, arrivals: Iterable[Arrival]) -> list[SimulatedRequest]:
        """Runs until every request has ended, and returns the first attempts. Arrivals may be in any order."""
        attempts = [self.add(arrival) for arrival in arrivals]
        self.clock.run()
        return attempts

    def add(self, arrival: Arrival) -> SimulatedRequest:
        attempt = SimulatedRequest(arrival, next(self._serials), self._end)
        self.clock.call_at(arrival.at_s + arrival.preprocess_s, partial(self._send, attempt))
        return attempt

    def classify(self, arrival: Arrival) -> ClassifiedRequest:
        """Applies identity and the static rules. Raises RefusedError."""
        return self._classify(SimulatedRequest(arrival, next(self._serials), self._end))

    def fitted_to_quotas(self, classified: ClassifiedRequest) -> ClassifiedRequest:
        """As the gateway would fit it to what is left of its quotas. Raises RefusedError."""
        return self.quotas.fit(classified, self._contract.backends, self.clock())

    def _replica(self, name: str, hardware: Hardware, seed: int, index: int) -> VirtualReplica:
        given = name, hardware, self.clock, self._gateway, seed, str(index or "")
        if (upstream := self._contract.backends[name].upstream) and upstream.kind is UpstreamKind.LLAMA_CPP:
            return VirtualLlamaServer(*given, partial(claim_of, self._contract, name, is_salted=False))
        return VirtualBackend(*given)

    def _send(self, attempt: SimulatedRequest) -> None:
        if session := attempt.arrival.unnamed_session:
            turns = self._logged_turns.setdefault(session, deque())
            if turns and attempt.arrival.follows_reply:
                turns.append(attempt)
                return
            if not turns:
                turns.append(attempt)
        self._arrive(attempt)

    def _send_held_turn(self, ended: SimulatedRequest) -> None:
        turns = self._logged_turns.get(ended.arrival.unnamed_session)
        if not turns or turns[0] is not ended:
            return
        turns.popleft()
        if turns:
            held, now_s = turns[0], self.clock()
            held.arrival = replace(held.arrival, at_s=now_s)
            self.clock.call_at(now_s + held.arrival.preprocess_s, partial(self._arrive, held))
        else:
            del self._logged_turns[ended.arrival.unnamed_session]

    def _arrive(self, attempt: SimulatedRequest) -> None:
        attempt.fast_forward = self._fast_forward
        try:
            classified = self._classify(attempt)
            if not classified.batch:
                attempt.lease, classified = self.quotas.admit(classified, self._contract.backends, self.clock())
        except RefusedError as error:
            attempt.refusal = error.ruling
            self._end(attempt)
            return
        if not classified.batch:
            self._submit(attempt, classified)
        elif lines := self._awaiting_quota.get(classified.caller.tenant):
            lines.append((attempt, classified))
        else:
            self._awaiting_quota[classified.caller.tenant] = lines = deque([(attempt, classified)])
            self._submit_batch_lines(lines)

    def _submit_batch_lines(self, lines: deque[tuple[SimulatedRequest, ClassifiedRequest]]) -> None:
        """Submits one tenant's batch lines in turn, as its quotas allow."""
        while lines:
            attempt, classified = lines[0]
            try:
                attempt.lease, classified = self.quotas.admit(classified, self._contract.backends, self.clock())
            except RefusedError as error:
                if (wait_s := error.ruling.retry_after_s) is None:  # it can never fit
                    attempt.refusal = error.ruling
                    self._end(lines.popleft()[0])
                    continue
                if self._open:  # a request that ends can make room sooner
                    wait_s = min(wait_s, _MOST_QUOTA_WAIT_S)
                self.clock.call_at(self.clock() + wait_s, partial(self._submit_batch_lines, lines))
                return
            lines.popleft()
            self._submit(attempt, classified)

    def _submit(self, attempt: SimulatedRequest, classified: ClassifiedRequest) -> None:
        arrival, now_s = attempt.arrival, self.clock()
        self._open += 1
        if warm_keys := classified.primary.prompt.block_keys[: arrival.warm_tokens // BLOCK_TOKENS]:
            replicas = self.replicas[classified.primary.backend]
            replicas[attempt.serial % len(replicas)].warm(warm_keys)
        arrived_s = now_s - arrival.preprocess_s
        attempt.admission = self._gateway.submit(classified, arrived_s, attempt)
        if attempt.ended:
            return
        if arrival.leaves_after_s is not None:
            self.clock.call_at(arrived_s + arrival.leaves_after_s, partial(self._leave, attempt))
        if arrival.timeout_s is not None:
            self.clock.call_at(now_s + arrival.timeout_s, partial(self._time_out, attempt))
        if isinstance(self._gateway, Dispatcher):
            self._at_risk[attempt] = None
            self._tick_by(now_s + TICK_S)

    def _classify(self, attempt: SimulatedRequest) -> ClassifiedRequest:
        arrival, limits = attempt.arrival, self._gateway.limits()
        if arrival.traffic_class in self._contract.traffic_classes:
            attempt.traffic_class = arrival.traffic_class
        caller = self._identity.identify(api_key=arrival.tenant, tenant_id=arrival.tenant, plan=arrival.plan)
        adapter = self._rules.catalog.adapter(arrival.model)
        scopes = {}
        for name, spec in self._contract.backends.items():
            if spec.prefix_sharing == "none":  # its choices still share their prompt
                scopes[name] = cache_scope("", salt=str(attempt.serial)) if arrival.n > 1 else None
            else:
                tenant = caller.tenant if spec.prefix_sharing == "tenant" else None
                scopes[name] = _shared_scope("", adapter=adapter, tenant=tenant)
        serials = range(attempt.serial, arrival.prompts * _SERIALS, _SERIALS)
        attempt.prompts = tuple(
            [VirtualPrompt(arrival, serial, scopes, limits, attempt.known_keys) for serial in serials]
        )
        # A gateway cannot tell a lone request from a first turn, so each has the key of a session.
        params = replace(arrival.params, unnamed_session=arrival.unnamed_session or b"#%d" % attempt.serial)
        classified = self._rules.classify(caller, params, attempt.prompts, limits)
        attempt.traffic_class, primary = classified.traffic_class.name, classified.primary
        if classified.is_observed:  # the gateway passes it on whatever its size, and the server turns it away
            capacity = self.backends[primary.backend].capacity
            if problem := capacity.why_too_long("the prompt", len(primary.prompt.tokens), primary.max_tokens):
                raise RefusedError(Reason.EXCEEDS_MODEL_CONTEXT, problem, rule=f"backends.{primary.backend}")
        return classified

    def _leave(self, attempt: SimulatedRequest) -> None:
        if attempt.admission and not attempt.ended:
            attempt.cancelled = True
            self._gateway.release(attempt.admission)
            self._end(attempt)

    def _time_out(self, attempt: SimulatedRequest) -> None:
        if attempt.admission and not attempt.ended and attempt.admission.usage.first_token_s is None:
            self._leave(attempt)
            self._follow(attempt, attempt.arrival.retry(self.clock()))

    def _end(self, attempt: SimulatedRequest) -> None:
        admission, refusal = attempt.admission, attempt.refusal
        attempt.ended_s, attempt.prompts = self.clock(), ()
        if admission and attempt.lease:
            self._open -= 1
            self._at_risk.pop(attempt, None)
            used = itemized(admission, refusal, self._contract.backends)
            tokens, cost = (used.tokens, used.cost or 0) if used else (None, 0)
            self.quotas.settle(attempt.lease, tokens, self.clock(), cost)
        self._on_end(attempt)
        self._send_held_turn(attempt)
        has_begun = admission is not None and admission.usage.generated_tokens > 0
        if refusal and refusal.retry_after_s is not None and not (refusal.retry_is_futile or has_begun):
            was_rejected = attempt.result().outcome is Outcome.REJECTED
            self._follow(attempt, attempt.arrival.retry(self.clock(), refusal.retry_after_s, was_rejected=was_rejected))
        elif attempt.arrival.script and (result := attempt.result()).was_answered:
            self._follow(attempt, attempt.arrival.next_turn(self.clock(), result.generated_tokens))

    def _follow(self, attempt: SimulatedRequest, again: Arrival | None) -> None:
        """Schedules the same client's next request, if it has one."""
        if again:
            following = SimulatedRequest(again, attempt.serial, self._end, attempt.known_keys)
            self.clock.call_at(again.at_s, partial(self._arrive, following))

    def _tick_by(self, at_s: float) -> None:
        if at_s < self._next_tick_s:
            self._next_tick_s = at_s
            self.clock.call_at(at_s, partial(self._tick, at_s))

    def _tick(self, at_s: float) -> None:
        if at_s != self._next_tick_s:  # an earlier one took its place
            return
        self._next_tick_s = inf
        self.dispatcher.tick()
        while self._at_risk and not next(iter(self._at_risk)).is_at_risk:
            self._at_risk.popitem(last=False)
        if self._open:
            self._tick_by(self.clock() + (TICK_S if self._at_risk or not self._fast_forward else _QUIET_TICK_S))
