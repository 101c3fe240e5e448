"""Looks after one replica: lets it in, checks its health, reads its load, times its requests out and ejects it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import Literal

from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity, blocks_for
from kvgate.gateway.backend_state import UNLIMITED_TOKENS
from kvgate.gateway.backends.interface import PoolObserver
from kvgate.gateway.backends.upstream.replica import Replica
from kvgate.gateway.backends.upstream.shadow.probe import Probe
from kvgate.gateway.backends.upstream.shadow.speed import SteppedSpeed
from kvgate.gateway.backends.upstream.wire.failure import Fault, UpstreamError
from kvgate.gateway.backends.upstream.wire.link import Link
from kvgate.gateway.backends.upstream.wire.survey import LOAD_SOURCES, Gauges, Size, read_gauges, read_size
from kvgate.gateway.limits import Limits
from kvgate.policies.admission.forecast.ledger import Outside
from kvgate.policies.contract.model import UpstreamKind, UpstreamSpec

log = logging.getLogger(__name__)

FAILURES_TO_EJECT = 5  # of requests, in a row
MISSED_CHECKS_TO_EJECT = 2
_USUAL_SEQUENCES, _HOSTED_SEQUENCES = 256, 100_000
_TURNS_IN_A_HOSTED_CHECK = 10
_MAX_EJECTED_CHECKS = 32
_SLOW_FACTOR = 5
_PROBE_PROMPT_TOKENS, _PROBE_SPARE_TOKENS = 8192, 16


@dataclass(frozen=True, slots=True)
class Setup:
    """What the replicas of one backend have in common."""

    backend: str
    spec: UpstreamSpec
    vocab_size: int
    observer: PoolObserver
    limits: Limits
    clock: Callable[[], float]

    def capacity(self, size: Size, chunk_tokens: int) -> Capacity:
        spec = self.spec
        blocks = max(1, (spec.kv_tokens or size.kv_tokens or UNLIMITED_TOKENS) // BLOCK_TOKENS)
        usual = _HOSTED_SEQUENCES if spec.kind is UpstreamKind.OPENAI else _USUAL_SEQUENCES
        sequences = spec.max_concurrent_requests or size.sequences or usual
        context_tokens = size.context_tokens or UNLIMITED_TOKENS
        return Capacity(blocks, context_tokens, self.vocab_size, chunk_tokens, sequences, 0, spec.model, spec.kind)


class Watch:
    def __init__(self, setup: Setup, name: str, link: Link) -> None:
        self.name = name
        self.state: Literal["loading", "up", "down", "leaving"] = "loading"
        self.last_failure: str | None = None
        self.ejections = 0
        self.load_source = LOAD_SOURCES.get(setup.spec.kind)
        self.load_failure: str | None = None
        self.was_tried = asyncio.Event()
        self.replica = Replica(setup.backend, name, link, setup.observer, setup.clock, self._note_outcome)
        self._setup = setup
        self._outside = Outside()
        self._read_at_s = -inf
        self._size = Size()
        self._failures = self._missed_checks = self._checks_to_skip = 0
        self._next_checks_to_skip = 1

    @property
    def load_age_s(self) -> float:
        return self._setup.clock() - self._read_at_s

    @property
    def outside(self) -> Outside | None:
        """None is unknown."""
        return self._outside if self.load_age_s <= self._setup.limits.upstream_stale_s else None

    async def keep_checking(self) -> None:
        for turn in count():
            if self._checks_to_skip:
                self._checks_to_skip -= 1
            elif not (self.state == "up" and self.replica.link.dialect.is_hosted and turn % _TURNS_IN_A_HOSTED_CHECK):
                await self._check()
            self.was_tried.set()
            await asyncio.sleep(self._setup.limits.upstream_check_every_s)

    async def keep_reading(self) -> None:
        """Apart from the checks, since a busy llama.cpp is slow to give its metrics and is healthy all the same."""
        while self.load_source:
            await asyncio.sleep(self._setup.limits.upstream_check_every_s)
            if self.state == "up":
                await self._read_load()

    def leave(self) -> None:
        """It finishes what it has."""
        self.state = "leaving"
        self.was_tried.set()
        self._setup.observer.replica_retired(self._setup.backend, self.name)

    def share(self, if_unknown: Outside) -> None:
        """Tells admission of the load that is not this gateway's, and of cancelled requests that may still run."""
        replica, now_s, outside = self.replica, self._setup.clock(), self.outside
        if outside is None:
            outside = if_unknown
            replica.tally.forget_gauges()
        replica.aborted = [entry for entry in replica.aborted if entry[0] > now_s]
        tokens = sum(tokens for _, tokens in replica.aborted)
        outside = Outside(*map(max, outside, Outside(0, len(replica.aborted), tokens, blocks_for(tokens))))
        if outside != replica.outside:
            replica.outside = outside
            self._setup.observer.backend_shared(self._setup.backend, self.name, outside)

    def end_overdue(self) -> None:
        limits, replica, now_s = self._setup.limits, self.replica, self._setup.clock()
        prefill_s = sum(replica.speed.costs.of_prefill(0, f.prompt_tokens) for f in replica.tally.prefilling.values())
        first_s, idle_s = (
            s + _SLOW_FACTOR * prefill_s for s in (limits.upstream_first_token_s, limits.upstream_idle_s)
        )
        for flight in [
            f for f in replica.tally.flights.values() if now_s - f.heard_s > (idle_s if f.tokens else first_s)
        ]:
            replica.fail(flight, UpstreamError(Fault.BROKEN, f"it sent no token for {now_s - flight.heard_s:.0f} s"))

    async def _check(self) -> None:
        link = self.replica.link
        try:
            await self._ask_for_health(link)
            self._missed_checks = 0
            if self.state != "up" and not self._checks_to_skip:
                await self._let_in()
        except UpstreamError as error:
            self._missed_checks += 1
            is_sure = error.fault is not Fault.BROKEN or self._missed_checks >= MISSED_CHECKS_TO_EJECT
            if is_sure or self.state != "up":
                self._eject(error.in_full)
            if is_sure and error.fault is not Fault.BUSY:  # one that says so itself is draining, and will answer them
                for flight in list(self.replica.tally.prefilling.values()):
                    self.replica.fail(flight, UpstreamError(Fault.BROKEN, error.cause))

    async def _ask_for_health(self, link: Link) -> None:
        try:
            await link.get(link.dialect.health_path, self._setup.limits.upstream_check_timeout_s)
        except UpstreamError as error:
            # Not every hosted API lists its models, nor lets every key list them, nor as often as it is asked.
            if not (link.dialect.is_hosted and 400 <= (error.status or 0) < 500):
                raise
            if self.state == "loading":
                log.warning("backend %s does not list its models: %s", self._setup.backend, error.in_full)

    async def _let_in(self) -> None:
        setup, replica = self._setup, self.replica
        link, timeout_s = replica.link, setup.limits.upstream_check_timeout_s
        size = self._size = await read_size(link, setup.spec.kind, timeout_s)
        link.shows_tools = size.shows_tools
        capacity = setup.capacity(size, 0)
        gauges = await self._read_load() if self.load_source else None
        if not (link.dialect.is_hosted or isinstance(replica.speed, SteppedSpeed)):
            room = min(capacity.context_tokens, capacity.total_blocks * BLOCK_TOKENS) // 2 - _PROBE_SPARE_TOKENS
            longest, others = max(1, min(room, _PROBE_PROMPT_TOKENS)), gauges.running if gauges else 0
            probe = Probe(link, setup.vocab_size, longest, capacity.step_sequences, others, setup.clock)
            replica.speed = SteppedSpeed(await probe.run(setup.limits.upstream_probe_s), setup.clock())
        speed = replica.speed
        capacity = setup.capacity(size, speed.chunk_tokens)
        replica.total_blocks, replica.outside = capacity.total_blocks, Outside(-1)
        replica.prefixes.reset(capacity.total_blocks if size.caches_prefixes and not link.dialect.is_hosted else 0)
        self.state, self._failures = "up", 0
        setup.observer.backend_up(setup.backend, replica, capacity, speed.costs, self.name, speed.prefill_order)
        self.share(Outside())
        replica.report_soon()
        log.info("backend %s: %s is up%s", setup.backend, self.name, self._described(capacity))

    def _described(self, capacity: Capacity) -> str:
        if self.replica.link.dialect.is_hosted:
            return ""
        speed, costs = self.replica.speed, self.replica.speed.costs
        tokens = capacity.total_blocks * BLOCK_TOKENS
        kv = f"KV for {tokens} tokens" if tokens < UNLIMITED_TOKENS else "KV of unknown size (set kv_cache.tokens)"
        return (
            f", with {kv}; it prefills {speed.prefill_order.replace('_', ' ')}, {speed.chunk_tokens} tokens a step; "
            f"tokens a second: {speed.chunk_tokens / (costs.step_s + costs.of_prefill(0, speed.chunk_tokens)):.0f} "
            f"of prompt, {1 / (costs.step_s + costs.decode_s):.0f} of one reply"
        )

    async def _read_load(self) -> Gauges | None:
        setup, asked_s = self._setup, self._setup.clock()
        try:
            gauges = await read_gauges(self.replica.link, setup.spec.kind, setup.limits.upstream_stale_s)
        except UpstreamError as error:
            self.load_failure = error.cause
            return None
        kv_tokens = self._size.kv_tokens or setup.spec.kv_tokens
        self._outside = self.replica.tally.compare(gauges, kv_tokens and kv_tokens // BLOCK_TOKENS)
        self._read_at_s, self.load_failure = asked_s, None
        return gauges

    def _note_outcome(self, error: UpstreamError | None) -> None:
        if error is None:
            self._failures, self._next_checks_to_skip = 0, 1
        elif self.state == "up" and error.fault is Fault.UNREACHABLE:
            self._eject(error.in_full)
        elif self.state == "up" and error.fault is Fault.BROKEN:
            self._failures, self.last_failure = self._failures + 1, error.cause
            if self._failures >= FAILURES_TO_EJECT:
                # Its health route may well say 200, so it stays out for longer each time.
                self._checks_to_skip = self._next_checks_to_skip
                self._next_checks_to_skip = min(2 * self._checks_to_skip, _MAX_EJECTED_CHECKS)
                self._eject(f"{self._failures} requests in a row failed; the last because {error.cause}")

    def _eject(self, cause: str) -> None:
        if self.state != "down":
            log.warning("backend %s: %s is down: %s", self._setup.backend, self.name, cause)
        self.ejections += self.state == "up"
        self.state, self.last_failure, self._read_at_s = "down", cause, -inf
        self._setup.observer.replica_retired(self._setup.backend, self.name)
