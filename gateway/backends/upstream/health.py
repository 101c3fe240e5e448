"""Health checking of one replica: when it joins the pool, when it is ejected, and when its requests have timed out.

A replica joins once its health route answers, its size has been read and a probe has timed it. It is ejected when it
misses its checks, serves another model than it did, or trips its circuit breaker. A silent request is given long
timeouts, since a server may hold back a whole tool call, or all of a model's reasoning, and work on it all the while.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import Literal

from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, blocks_for
from kvgate.gateway.backend_state import UNLIMITED_TOKENS
from kvgate.gateway.backends.clock import AwakeClock
from kvgate.gateway.backends.interface import PoolObserver
from kvgate.gateway.backends.upstream.cache_owner import CacheOwner
from kvgate.gateway.backends.upstream.circuit_breaker import CircuitBreaker
from kvgate.gateway.backends.upstream.client import UpstreamClient
from kvgate.gateway.backends.upstream.cost_estimator import HostedCostEstimator, StepCostEstimator
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.pooling.probe import UNPROBED_POOLING, PoolingProbe
from kvgate.gateway.backends.upstream.probe import UNPROBED, Probe
from kvgate.gateway.backends.upstream.replica import UpstreamReplica
from kvgate.gateway.backends.upstream.request import UpstreamRequest
from kvgate.gateway.backends.upstream.server_info import (
    LOAD_SOURCES,
    ServerInfo,
    ServerLoad,
    model_in,
    read_server_info,
    read_server_load,
)
from kvgate.gateway.backends.upstream.tracking import InFlightRequest
from kvgate.gateway.limits import Limits
from kvgate.policies.admission.replica_load import ExternalLoad
from kvgate.policies.contract.model import Task, UpstreamKind, UpstreamSpec

log = logging.getLogger(__name__)

_NO_LOGITS = "does not logits computation"  # llama.cpp's 500 for a completion by an encoder
MISSED_CHECKS_TO_EJECT = 2
_USUAL_SEQUENCES, _HOSTED_SEQUENCES = 256, 100_000
_TURNS_IN_A_HOSTED_CHECK = 10
_PROBE_PROMPT_TOKENS, _PROBE_SPARE_TOKENS = 8192, 16
_SLOW_FACTOR = 5  # over the forecast


class ServedModel:
    """The identity of the model behind a replica. Not every server minds which one a request names."""

    def __init__(self, wanted: str, names: dict[str, str], origin: str) -> None:
        """`names` has the first that was seen at each origin. The addresses of a DNS name have one origin."""
        self._wanted = wanted
        self._names = names
        self._origin = origin
        self._name: str | None = None
        self._weights: dict[str, str] = {}
        self._has_other_weights = False

    def recognize(self, name: str | None, weights: Mapping[str, str]) -> None:
        """Raises UpstreamError. What the server leaves unsaid is taken to be as it was."""
        if name is not None and name not in (first := self._names.setdefault(self._origin, name), self._wanted):
            raise _other_model(f"{name!r} in place of {first!r}. If that is meant, restart the gateway")
        if name not in (None, self._name):  # it has been given the right model, so the wrong one's weights do not bind
            self._name, self._weights = name, {}
        for fact, value in weights.items():
            if (first := self._weights.setdefault(fact, value)) != value:
                self._has_other_weights = True
                raise _other_model(f"its {fact} is {value!r}, and was {first!r}. If that is meant, reload (SIGHUP)")

    def accept_other_weights(self) -> bool:
        """Whether it had any."""
        had_other, self._has_other_weights = self._has_other_weights, False
        if had_other:
            self._weights.clear()
        return had_other


def _other_model(detail: str) -> UpstreamError:
    error = UpstreamError(FailureKind.UNFIT, "it serves another model", detail)
    error.hide("")
    return error


@dataclass(frozen=True, slots=True)
class PoolSettings:
    """The settings that the replicas of one backend share."""

    backend: str
    spec: UpstreamSpec
    vocab_size: int
    observer: PoolObserver
    limits: Limits
    clock: Callable[[], float]
    is_observed: Callable[[], bool] = lambda: False  # by any class, so that no probe may disturb its live traffic

    def capacity(self, info: ServerInfo, chunk_tokens: int) -> Capacity:
        spec = self.spec
        if spec.task is not Task.GENERATE:  # its slots and its KV hold a few inputs at a time, and not whole requests
            info = ServerInfo(info.context_tokens)
        blocks = max(1, (spec.kv_tokens or info.kv_tokens or UNLIMITED_TOKENS) // BLOCK_TOKENS)
        usual = _HOSTED_SEQUENCES if spec.kind is UpstreamKind.OPENAI else _USUAL_SEQUENCES
        sequences = spec.max_concurrent_requests or info.sequences or usual
        context_tokens = info.context_tokens or UNLIMITED_TOKENS
        return Capacity(blocks, context_tokens, self.vocab_size, chunk_tokens, sequences, 0, spec.model, spec.kind)


class HealthChecker:
    """The state of one replica in its pool, and the periodic checks that change it."""

    def __init__(
        self,
        settings: PoolSettings,
        name: str,
        client: UpstreamClient,
        clock: AwakeClock,
        model: ServedModel,
        blame: Callable[[str], None],
    ) -> None:
        """`blame` is told which replica had failed a request that this one has served."""
        self.name = name
        self.state: Literal["loading", "up", "down", "leaving"] = "loading"
        self.last_failure: str | None = None
        self.ejections = 0
        self._generates = generates = settings.spec.task is Task.GENERATE
        self.load_source = LOAD_SOURCES.get(settings.spec.kind) if generates else None  # else its gauges count inputs
        self.load_failure: str | None = None
        self.was_tried = asyncio.Event()
        self.breaker = CircuitBreaker(client, settings.limits, clock, self._eject, settings.spec.task)
        self.replica = UpstreamReplica(
            settings.backend,
            name,
            client,
            settings.observer,
            clock,
            self._note_outcome,
            self.breaker.is_healthy,
            settings.spec.task,
        )
        self._clock = clock
        self._model = model
        self._blame = blame
        self._settings = settings
        self._outside = ExternalLoad()
        self._read_at_s = -inf
        self._info = ServerInfo()
        self._slots = self._missed_checks = self._longest_reply = 0
        self._down_for = ""
        self._is_lost = False  # so are its requests, unlike those of one that drains

    @property
    def load_age_s(self) -> float:
        return self._settings.clock() - self._read_at_s

    @property
    def outside(self) -> ExternalLoad | None:
        """None is unknown."""
        return self._outside if self.load_age_s <= self._settings.limits.upstream_stale_s else None

    async def keep_checking(self) -> None:
        for turn in count():
            if self.breaker.checks_to_skip:
                self.breaker.checks_to_skip -= 1
            elif not (self.state == "up" and self.replica.client.dialect.is_hosted and turn % _TURNS_IN_A_HOSTED_CHECK):
                await self._check()
            if self.state != "loading":
                self.was_tried.set()
            await asyncio.sleep(self._settings.limits.upstream_check_every_s)

    async def keep_reading(self) -> None:
        """Apart from the checks, since a busy llama.cpp is slow to give its metrics and is healthy all the same."""
        while self.load_source:
            await asyncio.sleep(self._settings.limits.upstream_check_every_s)
            if self.state == "up":
                await self._read_load()

    async def keep_testing(self) -> None:
        await self.breaker.keep_testing(self._is_stuck)

    def accept_other_weights(self) -> None:
        if self._model.accept_other_weights():
            self.replica.estimator = HostedCostEstimator()  # so that it is timed again

    def leave(self) -> None:
        """It finishes what it has."""
        self.state = "leaving"
        self.was_tried.set()
        self._settings.observer.replica_retired(self._settings.backend, self.name)

    def share(self, if_unknown: ExternalLoad) -> None:
        """Tells admission of the load that is not this gateway's, and of cancelled requests that may still run."""
        replica, now_s, outside = self.replica, self._clock(), self.outside
        if outside is None:
            outside = if_unknown
            replica.in_flight.forget_gauges()
        replica.aborted = [entry for entry in replica.aborted if entry[0] > now_s]
        tokens = sum(tokens for _, tokens in replica.aborted)
        outside = ExternalLoad(*map(max, outside, ExternalLoad(0, len(replica.aborted), tokens, blocks_for(tokens))))
        if outside != replica.outside:
            replica.outside = outside
            self._settings.observer.backend_shared(self._settings.backend, self.name, outside)

    def end_overdue(self, now_s: float) -> None:
        replica, limits = self.replica, self._settings.limits
        silent, is_healthy = _silent_requests(replica, limits, now_s), not (self._is_lost or self.breaker.is_open)
        for active, late_s in silent.items():
            if late_s > (_rest_of_reply_s(replica, active, self._info.context_tokens) if is_healthy else 0):
                replica.fail(active, UpstreamError(FailureKind.BROKEN, "it sent no token in time"))
        # A health route goes on answering when the engine behind it hangs.
        is_due = now_s - max(replica.last_token_s, self.breaker.tested_s) > limits.upstream_idle_s
        if silent and is_healthy and is_due and self._has_a_free_slot():
            self.breaker.request_canary()

    def take_longest_reply(self) -> int:
        """The tokens of the longest that it has finished since the last call."""
        tokens, self._longest_reply = self._longest_reply, 0
        return tokens

    def compare_lengths(self, longest_reply: int) -> None:
        if self.state == "up":
            running = (active.tokens for active in self.replica.in_flight.requests.values())
            self.breaker.compare_lengths(longest_reply, running)

    def _has_a_free_slot(self) -> bool:
        return len(self.replica.in_flight.requests) + self.replica.outside.decodes < self._slots

    def _is_stuck(self) -> bool:
        """Nothing explains why it has left a canary unanswered: no queue, no long prefill, and no other reply."""
        replica, limits, now_s = self.replica, self._settings.limits, self._clock()
        is_late = not replica.in_flight.requests or bool(_silent_requests(replica, limits, now_s))
        return is_late and self._has_a_free_slot() and now_s - replica.last_token_s > limits.upstream_idle_s / 2

    async def _check(self) -> None:
        asked_s = self._clock()
        try:
            await self._ask_for_health(self.replica.client)
        except UpstreamError as error:
            was_answering = error.timeout_s and self.replica.last_token_s > asked_s
            is_ours = error.fault is FailureKind.GATEWAY or self._clock.slept_through(error.timeout_s, asked_s)
            if not (was_answering or is_ours):
                self._miss_a_check(error)
            return
        self._missed_checks, self._is_lost = 0, False
        if self.state in ("loading", "down") and not self.breaker.checks_to_skip:
            try:
                await self._join()
            except UpstreamError as error:
                self._eject(error)

    def _miss_a_check(self, error: UpstreamError) -> None:
        self._missed_checks += 1
        is_sure = error.fault is not FailureKind.BROKEN or self._missed_checks >= MISSED_CHECKS_TO_EJECT
        if is_sure or self.state != "up":
            self._eject(error, may_serve=error.fault is not FailureKind.UNREACHABLE)  # no call has failed
        if is_sure and error.fault is not FailureKind.BUSY:  # one that says so itself is draining
            self._is_lost = True
            for active in list(self.replica.in_flight.prefilling.values()):
                self.replica.fail(active, UpstreamError(FailureKind.BROKEN, error.cause))

    async def _ask_for_health(self, client: UpstreamClient) -> None:
        dialect, timeout_s = client.dialect, self._settings.limits.upstream_check_timeout_s
        try:
            page = await client.get(dialect.health_path, timeout_s)
        except UpstreamError as error:
            if not dialect.is_hosted or error.fault is FailureKind.UNREACHABLE:
                raise
            # Not every hosted API lists its models, nor lets every key list them, nor as often as it is asked.
            # So a canary decides: now, or if it has failed one, before it is let in.
            if not (400 <= (error.status or 0) < 500 or self.breaker.is_open or await self.breaker.is_healthy()):
                raise
            if self.state == "loading":
                log.warning("backend %s does not list its models: %s", self._settings.backend, error.in_full)
            return
        if self._settings.spec.kind is UpstreamKind.KVGATE:  # it lists its backends' names, which a reload may change
            return
        if dialect.health_path != "models":
            with suppress(UpstreamError):
                page = await client.get("models", timeout_s)
        self._model.recognize(*model_in(page, client))

    async def _join(self) -> None:
        settings, replica = self._settings, self.replica
        client, timeout_s = replica.client, settings.limits.upstream_check_timeout_s
        info = self._info = await read_server_info(client, settings.spec.kind, timeout_s)
        self._model.recognize(None, info.weights)
        client.shows_tools = info.shows_tools
        if info.is_unused:
            replica.cache_owner = CacheOwner(is_unused=True)
        capacity = settings.capacity(info, 0)
        reported = await self._read_load() if self.load_source else None
        if not (client.dialect.is_hosted or isinstance(replica.estimator, StepCostEstimator)):
            replica.estimator = await self._probe(capacity, reported.running if reported else 0)
        await self.breaker.reset()  # last, so that no canary can fail between this and its joining
        estimator = replica.estimator
        capacity = settings.capacity(info, estimator.chunk_tokens)
        replica.total_blocks, replica.outside = capacity.total_blocks, ExternalLoad(-1)
        replica.slots = info.sequences or capacity.step_sequences
        replica.prefixes.reset(capacity.total_blocks if info.caches_prefixes and not client.dialect.is_hosted else 0)
        # A hosted API may have a single slot, as Ollama does, and a canary would then wait behind any reply.
        self._slots = (
            (settings.spec.max_concurrent_requests or 1) if client.dialect.is_hosted else capacity.step_sequences
        )
        self.state = "up"
        settings.observer.backend_up(
            settings.backend, replica, capacity, estimator.costs, self.name, estimator.prefill_order
        )
        self.share(ExternalLoad())
        replica.report_soon()
        log.info("backend %s: %s is up%s", settings.backend, self.name, self._described(capacity))

    async def _probe(self, capacity: Capacity, others: int) -> StepCostEstimator:
        settings, client, timeout_s = self._settings, self.replica.client, self._settings.limits.upstream_probe_s
        if settings.is_observed():
            return StepCostEstimator(UNPROBED if self._generates else UNPROBED_POOLING, self._clock())
        if not self._generates:
            traits = await PoolingProbe(client, settings.spec.task, self._clock).run(timeout_s)
            return StepCostEstimator(traits, self._clock())
        room = min(capacity.context_tokens, capacity.total_blocks * BLOCK_TOKENS) // 2 - _PROBE_SPARE_TOKENS
        longest = max(1, min(room, _PROBE_PROMPT_TOKENS))
        probe = Probe(client, settings.vocab_size, longest, capacity.step_sequences, others, self._clock)
        try:
            return StepCostEstimator(await probe.run(timeout_s), self._clock())
        except UpstreamError as error:
            if error.status == 404 or _NO_LOGITS in error.detail:
                error.cause += " (if its model embeds or ranks, set `task`)"
            raise

    def _described(self, capacity: Capacity) -> str:
        if self.replica.client.dialect.is_hosted:
            return ""
        if self._settings.is_observed():
            return "; it is observed, so its speed is learned from its traffic and not from a probe"
        estimator = self.replica.estimator
        costs, chunk = estimator.costs, estimator.chunk_tokens
        if not self._generates:
            return f"; it reads {chunk / (costs.step_s + costs.of_prefill(0, chunk)):.0f} tokens a second"
        tokens = capacity.total_blocks * BLOCK_TOKENS
        kv = f"KV for {tokens} tokens" if tokens < UNLIMITED_TOKENS else "KV of unknown size (set kv_cache.tokens)"
        return (
            f", with {kv}; it prefills {estimator.prefill_order.replace('_', ' ')}, {chunk} tokens a step; "
            f"tokens a second: {chunk / (costs.step_s + costs.of_prefill(0, chunk)):.0f} "
            f"of prompt, {1 / (costs.step_s + costs.decode_s):.0f} of one reply"
        )

    async def _read_load(self) -> ServerLoad | None:
        settings, asked_s = self._settings, self._settings.clock()
        try:
            reported = await read_server_load(self.replica.client, settings.spec.kind, settings.limits.upstream_stale_s)
        except UpstreamError as error:
            self.load_failure = error.cause
            return None
        kv_tokens = self._info.kv_tokens or settings.spec.kv_tokens
        self._outside = self.replica.in_flight.compare(reported, kv_tokens and kv_tokens // BLOCK_TOKENS)
        self._read_at_s, self.load_failure = asked_s, None
        return reported

    def _note_outcome(self, request: UpstreamRequest, error: UpstreamError | None) -> None:
        if error is None:
            self.breaker.note_reply(request)
            self._longest_reply = max(self._longest_reply, request.parser.tokens)
            if request.failed_on is not None:
                self._blame(request.failed_on)
        elif self.state == "up" and error.fault is FailureKind.UNREACHABLE:
            self._eject(error)
        elif self.state == "up" and error.fault in (FailureKind.BROKEN, FailureKind.UNFIT):
            if error.fault is FailureKind.UNFIT and self.last_failure != error.cause:
                log.warning("backend %s: %s refused a request: %s", self._settings.backend, self.name, error.cause)
            self.last_failure = error.cause
            self.breaker.note_failure(request)
            self._longest_reply = 0  # or it could be held against this very replica

    def _eject(self, error: UpstreamError, *, may_serve: bool = False) -> None:
        if self.state == "leaving":
            return
        if self.state != "down" or (error.fault is FailureKind.UNFIT and error.cause != self._down_for):
            log.warning("backend %s: %s is down: %s", self._settings.backend, self.name, error.in_full)
        self.ejections += self.state == "up"
        self.state, self.last_failure, self._down_for, self._read_at_s = "down", error.in_full, error.cause, -inf
        may_serve |= error.fault is FailureKind.BROKEN and error.timeout_s > 0  # so it may only be slow
        self._settings.observer.replica_retired(
            self._settings.backend, self.name, error.cause, fails_calls=not may_serve
        )


def _silent_requests(replica: UpstreamReplica, limits: Limits, now_s: float) -> dict[InFlightRequest, float]:
    """Those that a server which streams each token would have answered by now, and by how many seconds."""
    costs, in_flight = replica.estimator.costs, replica.in_flight
    prefill_s = sum(costs.of_prefill(0, active.prompt_tokens) for active in in_flight.prefilling.values())
    first_s, idle_s = (s + _SLOW_FACTOR * prefill_s for s in (limits.upstream_first_token_s, limits.upstream_idle_s))
    return {
        f: late_s
        for f in in_flight.requests.values()
        if (late_s := now_s - _silent_since_s(replica, f) - (idle_s if f.tokens else first_s)) > 0
    }


def _silent_since_s(replica: UpstreamReplica, active: InFlightRequest) -> float:
    """An observed request was sent whatever the load, so it may be queued for as long as others are served."""
    return max(active.last_token_s, replica.last_token_s) if active.request.is_observed else active.last_token_s


def _rest_of_reply_s(replica: UpstreamReplica, active: InFlightRequest, window_tokens: int | None) -> float:
    """The longest that it could take, beside all else that the replica has."""
    most = min(active.request.max_tokens, window_tokens or UNLIMITED_TOKENS)  # an observed request may state none
    tokens, in_flight, outside = max(0, most - active.tokens), replica.in_flight, replica.outside
    context = in_flight.tokens + outside.context_tokens + tokens
    return _SLOW_FACTOR * tokens * replica.estimator.cautious_gap_s(len(in_flight.requests) + outside.decodes, context)
