"""The gateway's parts, and their life together: start, reload, drain and stop. No HTTP."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kvgate.engine.tracebacks import trace_of
from kvgate.gateway.backends.embedded import Phase
from kvgate.gateway.backends.fleet import Fleet, RunnerChoice, model_loader
from kvgate.gateway.backends.upstream.pool import Resolver, resolve_by_system
from kvgate.gateway.burst import Burst
from kvgate.gateway.cluster.node import ClusterNode
from kvgate.gateway.config.contract_file import ContractFile
from kvgate.gateway.config.policy import compile_policy, needing_restart
from kvgate.gateway.config.tokens import KeySet, TokenVerifier
from kvgate.gateway.dispatcher import TICK_S, Dispatcher
from kvgate.gateway.errors import StartError
from kvgate.gateway.histories import HistoryCache
from kvgate.gateway.limits import Limits
from kvgate.gateway.prompts.grammar_cache import GrammarCache
from kvgate.gateway.quotas.held_media import HeldMedia
from kvgate.gateway.quotas.local import LocalQuotaStore
from kvgate.gateway.quotas.store import QuotaStore
from kvgate.gateway.sessions.recogniser import SessionRecogniser
from kvgate.gateway.telemetry.recorder import Telemetry
from kvgate.policies.contract.diagnostics import ContractError
from kvgate.policies.contract.load import CheckResult
from kvgate.policies.contract.model import Contract
from kvgate.policies.decisions import Reason, RefusedError
from kvgate.policies.feasibility import oversized_limits, unkeepable_budgets
from kvgate.policies.request import BackendCandidate

log = logging.getLogger(__name__)

_LOADING_RETRY_S = 5.0
_DRAINING_RETRY_S = 1.0  # by then a load balancer has another gateway to offer


@dataclass(frozen=True, slots=True)
class GatewayOptions:
    """The command line's settings, and the seams that tests replace."""

    model: str | None = None  # in place of the first backend's
    request_log: Path | None = None  # None: standard output
    step_log: Path | None = None  # None: steps are not logged
    public_bind: bool = False  # known to listen beyond loopback
    limits: Limits = field(default_factory=Limits)
    runner_for: RunnerChoice = model_loader
    resolve: Resolver = resolve_by_system
    clock: Callable[[], float] = time.monotonic


@dataclass(frozen=True, slots=True)
class Reload:
    """The outcome of the last attempt to reload the contract."""

    outcome: Literal["applied", "rejected"]
    at: float  # Unix time
    message: str | None


class InFlight:
    """The requests that a drain waits for. Each is inside a `with` block of this."""

    def __init__(self) -> None:
        self.count = 0
        self._emptied = asyncio.Event()

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1
        if not self.count:
            self._emptied.set()

    async def wait_for_none(self) -> None:
        if self.count:
            self._emptied.clear()
            await self._emptied.wait()


class Gateway:
    """The running service. `telemetry`, `quotas` and `fleet` exist once it has `started`."""

    telemetry: Telemetry
    quotas: QuotaStore
    fleet: Fleet

    def __init__(self, source: Contract | Path, options: GatewayOptions) -> None:
        """Raises ContractError, OSError for a file that cannot be read, and StartError."""
        self.options = options
        self.limits = options.limits
        self.clock = options.clock
        self.file: ContractFile | None = None
        if isinstance(source, Path):
            self.file = ContractFile(source)
            source = _accept(self.file.read())
        self.policy = compile_policy(source, model=options.model, public_bind=options.public_bind)
        self.tokens: TokenVerifier | None = None  # under `identity: jwt`
        self.tokens = self._verifier_for(self.policy.contract)
        self.dispatcher = Dispatcher(self.policy.contract, self.clock)
        self.burst = Burst()
        self.grammars = GrammarCache()
        self.sessions = SessionRecogniser()
        self.histories = HistoryCache(self.clock)
        self.held_media = HeldMedia(self.limits.held_media_bytes)
        self.cluster: ClusterNode | None = None  # with `state.redis`
        self.last_reload: Reload | None = None
        self.failure: str | None = None  # why it never came up, or cannot go on
        self.loading_over = asyncio.Event()
        self.started = False
        self.draining = False
        self.in_flight = InFlight()
        self.background: list[Callable[[], Coroutine[None, None, None]]] = []  # other parts' tasks, to run with it
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def state(self) -> Literal["loading", "ready", "restarting", "draining", "failed"]:
        phases = {engines.phase for engines in self.fleet.engines.values()}
        if self.failure is not None or Phase.FAILED in phases:
            return "failed"
        if self.draining:
            return "draining"
        # With none of the issuer's keys it can serve nobody, so a rollout must not put it in place of one that can.
        if not self.loading_over.is_set() or (self.tokens and not self.tokens.key_set.keys):
            return "loading"
        return "restarting" if Phase.RESTARTING in phases else "ready"

    def health(self) -> dict[str, object]:
        """The body of /health and /ready. They are public, so it names no backend."""
        replicas = [engine.phase for engine in self.fleet.every_engine if engine.replica]
        return {"state": self.state, "replicas": replicas} if replicas else {"state": self.state}

    def model_of(self, candidate: BackendCandidate) -> str:
        return candidate.adapter or self.policy.contract.backends[candidate.backend].model

    def check_open(self) -> None:
        """Raises RefusedError. A restart does not close it, since another backend may take the request."""
        if self.draining:
            message = "This gateway is shutting down. Retry, and another will answer."
            raise RefusedError(Reason.SHUTTING_DOWN, message, retry_after_s=_DRAINING_RETRY_S)
        engines = self.fleet.engines
        failed = [each.phase for each in engines.values()].count(Phase.FAILED) if engines else 0
        if self.failure is not None or failed == len(self.policy.contract.backends):
            message = "This gateway has failed, and its log says why. Retry when it has been replaced."
            raise RefusedError(Reason.BACKEND_UNAVAILABLE, message, retry_after_s=_LOADING_RETRY_S)
        if not self.loading_over.is_set():
            message = f"The model is still loading. Retry in {_LOADING_RETRY_S:g} s, or wait for /ready to answer 200."
            raise RefusedError(Reason.BACKEND_UNAVAILABLE, message, retry_after_s=_LOADING_RETRY_S)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters at once, while the models load. Raises StartError."""
        contract, options, dispatcher = self.policy.contract, self.options, self.dispatcher
        async with AsyncExitStack() as stack:
            stack.callback(self.grammars.close)
            self.telemetry = Telemetry(contract, dispatcher.states, options.request_log, self.clock, options.step_log)
            stack.callback(self.telemetry.close)
            self.quotas = await self._open_store(contract, stack)
            stack.push_async_callback(self.quotas.close)
            await self.quotas.open(contract)
            self.fleet = Fleet(
                self.policy, options.runner_for, options.resolve, dispatcher, self.telemetry, self.limits, self.clock
            )
            stack.push_async_callback(self._stop)
            self._spawn(self._load())
            self._spawn(self._tick())
            self._spawn(self.histories.sweep())
            self._spawn(self._keep_keys_fresh())
            self._spawn(self.telemetry.keep_gauges_fresh())
            if self.cluster:
                self._spawn(self.cluster.run())
            if self.file is not None:
                self._spawn(self._follow(self.file))
            for run in self.background:
                self._spawn(run())
            self.started = True
            yield

    async def drain(self) -> None:
        """Takes no new work, and returns when the rest has ended, by itself or at the deadline."""
        self.draining = True
        if self.in_flight.count:
            log.info("draining for up to %g s; requests in flight: %d", self.limits.drain_s, self.in_flight.count)
            with suppress(TimeoutError):
                async with asyncio.timeout(self.limits.drain_s):
                    await self.in_flight.wait_for_none()
        self.dispatcher.shut_down()

    async def _open_store(self, contract: Contract, stack: AsyncExitStack) -> QuotaStore:
        if contract.redis_url is None:
            return LocalQuotaStore(contract.state_dir, contract.service, limits=self.limits)
        cluster = self.cluster = ClusterNode(contract.redis_url, contract.service, self.dispatcher, self.limits)
        await cluster.redis.open()
        stack.push_async_callback(cluster.redis.close)
        self.telemetry.store_is_up = lambda: cluster.redis.up
        return cluster.quotas

    def _spawn(self, coroutine: Coroutine[None, None, None]) -> None:
        async def watched() -> None:
            try:
                await coroutine
            except Exception as error:  # without the task it cannot be trusted, so /health must say so
                self.failure = str(error) if isinstance(error, StartError) else f"internal error: {trace_of(error)}"
                log.error("%s", self.failure)
                self.loading_over.set()

        self._tasks.append(asyncio.create_task(watched()))

    async def _stop(self) -> None:
        self.draining = True
        self.dispatcher.shut_down()
        await asyncio.sleep(0)  # lets the requests just ended leave their records
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        if self.tokens:
            self.tokens.key_set.close()
        await self.fleet.stop()

    async def _load(self) -> None:
        for engine in self.fleet.every_engine:
            await self.fleet.load(engine)
            self._spawn(engine.supervise())
        for name in [name for name in self.policy.contract.backends if name not in self.fleet.engines]:
            self._spawn((await self.fleet.load_upstream(name)).run())
        for pool in self.fleet.upstreams.values():
            await pool.was_tried.wait()
        if self.tokens:
            await self.tokens.key_set.refresh_if_due()
        self._warn_of_limits()
        self.loading_over.set()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self.dispatcher.tick()

    def _verifier_for(self, contract: Contract) -> TokenVerifier | None:
        """The keys of the same URL carry over, so a reload does not depend on the issuer."""
        if (spec := contract.jwt) is None:
            return None
        if self.tokens and self.tokens.key_set.url == spec.jwks:
            return TokenVerifier(spec, self.tokens.key_set)
        return TokenVerifier(spec, KeySet(spec.jwks, self.limits, self.clock))

    async def _keep_keys_fresh(self) -> None:
        while True:
            if self.tokens:
                await self.tokens.key_set.refresh_if_due()
            await asyncio.sleep(self.limits.watch_every_s)

    async def _follow(self, file: ContractFile) -> None:
        while True:
            try:
                note = await self._switch_to(_accept(await file.next_reading(self.limits.watch_every_s)))
            except (ContractError, OSError, StartError) as error:
                self.last_reload = Reload("rejected", time.time(), str(error))
                log.error("the contract was not reloaded, and the old one stays in force:\n%s", error)
            else:
                self.last_reload = Reload("applied", time.time(), note)
                remark = f". {note}" if note else ""
                log.info("reloaded the contract (digest %s)%s", self.policy.contract.digest, remark)
            self.telemetry.metrics.add("kvgate.reloads", 1, self.last_reload.outcome)

    async def _switch_to(self, contract: Contract) -> str | None:
        options = self.options
        policy = await asyncio.to_thread(compile_policy, contract, model=options.model, public_bind=options.public_bind)
        contract = policy.contract
        if fixed := needing_restart(self.policy.contract, contract):
            raise StartError(f"a change to {', '.join(fixed)} needs a restart, so nothing in the file was applied")
        tokens = self._verifier_for(contract)
        if tokens and not (self.tokens and self.tokens.key_set is tokens.key_set):
            await tokens.key_set.refresh_if_due()
            if not tokens.key_set.keys:  # nobody could call
                raise StartError(f"jwt.jwks: {tokens.key_set.last_failure or 'none of its keys can verify tokens'}")
        await self.quotas.open(contract)
        # Nothing below fails or waits, so no request sees half of the change.
        self.policy, self.tokens = policy, tokens
        self.dispatcher.reload(contract)
        self.fleet.follow(policy)
        self._warn_of_limits()
        return self.telemetry.reload(contract)

    def _warn_of_limits(self) -> None:
        contract, limits = self.policy.contract, self.dispatcher.limits()
        costs = {name: state.costs for name, state in self.dispatcher.states().items() if state.up}
        for warning in (*oversized_limits(contract, limits), *unkeepable_budgets(contract, costs, limits)):
            log.warning("%s", warning)
        for tenant in contract.tenants.values():
            for index, key in enumerate(tenant.api_keys):
                if key.expires and key.expires.timestamp() <= time.time():
                    log.warning("tenants.%s.api_keys[%d] has expired", tenant.name, index)


def _accept(checked: CheckResult) -> Contract:
    contract = checked.unwrap()
    for diagnostic in checked.diagnostics:
        if diagnostic.severity == "warning":
            log.warning("the contract has a warning:\n%s", diagnostic)
    return contract
