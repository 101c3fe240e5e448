"""All of a contract's backends: loads them in turn, and passes what they report to those who need it."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from threading import Thread
from typing import Any

from kvgate.costs.step import NO_WORK, StepCosts
from kvgate.engine.channel import RunnerFactory
from kvgate.engine.checkpoint import ModelError
from kvgate.engine.host import usable_cores
from kvgate.engine.options import EngineOptions, TierOptions
from kvgate.engine.process import ModelLoader
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity
from kvgate.engine.scheduling.report import Report
from kvgate.engine.text.tokenizer import Tokenizer, load_tokenizer
from kvgate.gateway.backends.base import Backend
from kvgate.gateway.backends.embedded import EmbeddedEngine, LoadError, label_of
from kvgate.gateway.backends.engine import EngineBackend
from kvgate.gateway.backends.interface import ModelServer, PoolObserver
from kvgate.gateway.backends.upstream.backend import UpstreamBackend
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.health import PoolSettings
from kvgate.gateway.backends.upstream.pool import Resolver, UpstreamPool
from kvgate.gateway.backends.upstream.validation import ReplyValidator
from kvgate.gateway.backends.upstream.vocabulary import fetch_tokenizer, may_name_a_tokenizer
from kvgate.gateway.config.policy import Policy
from kvgate.gateway.config.secret import read_redis_url
from kvgate.gateway.errors import StartError
from kvgate.gateway.limits import Limits
from kvgate.gateway.prompts.prompt import BackendTokenizer
from kvgate.gateway.sampling import model_defaults
from kvgate.gateway.telemetry.recorder import Telemetry
from kvgate.policies.admission.replica_load import PrefillOrder
from kvgate.policies.contract.model import BackendSpec, Mode, UpstreamKind, UpstreamSpec

log = logging.getLogger(__name__)

_NOT_THERE = (502, 504)  # a proxy's answers for a server that has yet to start

RunnerChoice = Callable[[BackendSpec, int], RunnerFactory]  # for the replica of that number


def model_loader(spec: BackendSpec, replica: int = 0) -> RunnerFactory:
    """Raises StartError for a secret that cannot be read."""
    engine = spec.engine
    options = EngineOptions(
        engine.model,
        engine.device,
        engine.kv_tokens,
        random_weights=engine.weights == "random",
        dtype=engine.dtype,
        quantization=engine.quantization,
        kv_dtype=engine.kv_dtype,
        ngram_speculation=engine.ngram_speculation,
        draft_model=engine.draft_model,
        max_resident_adapters=engine.max_resident_adapters,
        max_adapter_rank=engine.max_adapter_rank,
        expects_adapters=bool(spec.adapters),
        tensor_parallel=engine.tensor_parallel,
        pipeline_parallel=engine.pipeline_parallel,
        expert_parallel=engine.expert_parallel,
        replica=replica,
        replicas=engine.replicas,
        tiers=_tiers(spec),
    )
    return ModelLoader(options)


def _tiers(spec: BackendSpec) -> TierOptions | None:
    engine, url = spec.engine, spec.engine.shared_url
    if engine.host_tokens is None:
        return None
    try:
        url = None if url is None else read_redis_url(url)
        return TierOptions(
            engine.host_tokens, engine.prefix_sharing != "none", url, 60 * engine.shared_lifetime_minutes
        )
    except (StartError, ValueError) as error:
        raise StartError(f"{spec.path}.kv_cache.shared.url: {error}") from None


class Fleet:
    """The contract's backends by name, and the observer of its engines."""

    def __init__(
        self,
        policy: Policy,
        runner_for: RunnerChoice,
        resolve: Resolver,
        dispatcher: PoolObserver,
        telemetry: Telemetry,
        limits: Limits,
        clock: Callable[[], float],
    ) -> None:
        self.backends: dict[str, Backend] = {}  # each from when it can read prompts
        self.upstreams: dict[str, UpstreamPool] = {}  # each from when its tokenizer is loaded
        self._specs = policy.contract.backends
        self._resolve = resolve
        self._limits = limits
        self._clock = clock
        self._dispatcher = dispatcher
        self._telemetry = telemetry
        self._tokenizers: dict[str, Tokenizer] = {}
        self._validator = ReplyValidator()
        loading = asyncio.Lock()
        self.engines = {
            name: EngineBackend(
                name,
                [
                    EmbeddedEngine(name, replica, runner_for(spec, index), self, telemetry, limits, clock, loading)
                    for index, replica in enumerate(spec.engine.replica_names)
                ],
                self._validator,
            )
            for name, spec in self._specs.items()
            if spec.upstream is None
        }
        self.every_engine = [engine for engines in self.engines.values() for engine in engines.replicas]
        for engine in self.every_engine:
            engine.others = [other for other in self.every_engine if other is not engine]
        self.follow(policy)

    async def load(self, engine: EmbeddedEngine) -> None:
        """Raises StartError."""
        spec = self._specs[engine.name]
        model = spec.engine.model
        if "cpu" in (spec.engine.device, *(other.device for other in engine.siblings)):  # `auto` shows only once loaded
            _require_cores(spec)
        log.info("loading %s as %s; a first start also downloads it and compiles kernels", model, engine.label)
        if is_random := spec.engine.weights == "random":
            log.warning("%s has random weights, so its replies are nonsense. They are for measuring.", engine.label)
        try:
            if engine.name not in self._tokenizers:
                tokenizer = self._tokenizers[engine.name] = await _load_tokenizer(model, generated=is_random)
                self.engines[engine.name].sampling_defaults = model_defaults(tokenizer.generation_config)
            await engine.start()
        except (ModelError, LoadError) as error:
            raise StartError(f"{engine.label} did not start: {error}") from None

    async def load_upstream(self, name: str) -> UpstreamPool:
        """The caller runs it. Raises StartError."""
        spec = self._specs[name].upstream
        assert spec is not None
        try:
            tokenizer = await self._upstream_tokenizer(name, spec)
        except ModelError as error:
            advice = f"Set backends.{name}.upstream.tokenizer to the model's, or to that of one like it"
            raise StartError(f"backend {name} has no tokenizer to count prompts with. {error} {advice}") from None
        of_callers = None
        if spec.caller_tokenizer:
            try:
                of_callers = await _load_tokenizer(spec.caller_tokenizer, only_counts=True)
            except ModelError as error:
                raise StartError(f"backends.{name}.upstream.caller_tokenizer: {error}") from None
        settings = PoolSettings(
            name,
            spec,
            tokenizer.vocab_size,
            self._dispatcher,
            self._limits,
            self._clock,
            lambda: any(each.mode is Mode.OBSERVE for each in self._policy.contract.classes_on(name)),
        )
        pool = self.upstreams[name] = UpstreamPool(settings, self._resolve)
        self.backends[name] = UpstreamBackend(
            name, spec, tokenizer, self._validator, self._clock, pool.shows_tools, of_callers
        )
        self.follow(self._policy)
        return pool

    async def _upstream_tokenizer(self, name: str, spec: UpstreamSpec) -> Tokenizer:
        """Raises ModelError. A llama.cpp server seldom calls its model by a hub id, but it can be asked."""
        if spec.tokenizer or spec.kind is not UpstreamKind.LLAMA_CPP:
            return await _load_tokenizer(spec.tokenizer or spec.model, only_counts=True)
        if may_name_a_tokenizer(spec.model):
            with suppress(ModelError):
                return await _load_tokenizer(spec.model, only_counts=True)
        cause = None
        while True:
            urls = (self._policy.contract.backends[name].upstream or spec).urls  # a reload may correct them
            try:
                key = self._policy.upstream_keys.get(name)
                return await fetch_tokenizer(replace(spec, urls=urls), key, self._resolve)
            except UpstreamError as error:
                if error.fault not in (FailureKind.UNREACHABLE, FailureKind.BUSY) and error.status not in _NOT_THERE:
                    raise ModelError(f"Its server was asked for one, but {error.in_full}.") from None
                if error.cause != cause:
                    log.warning("backend %s waits for its server, which has its tokenizer: %s", name, error.in_full)
                cause = error.cause
            await asyncio.sleep(self._limits.upstream_check_every_s)

    def follow(self, policy: Policy) -> None:
        """Takes up what a reload may change."""
        self._policy = policy
        for engine in self.every_engine:
            engine.set_auditing(policy.contract.guards.cancel_releases_kv_blocks)
        for name, spec in policy.contract.backends.items():
            if spec.upstream and name in self.upstreams:
                self.upstreams[name].set_endpoints(spec.upstream.urls, policy.upstream_keys.get(name))

    async def stop(self) -> None:
        self._validator.close()
        await asyncio.gather(*(engine.stop() for engine in self.every_engine))

    def backend_up(
        self,
        name: str,
        backend: ModelServer[Any],
        capacity: Capacity,
        costs: StepCosts,
        replica: str = "",
        prefill_order: PrefillOrder = PrefillOrder.BY_BUDGET,
    ) -> None:
        engine, sharing = self.engines[name], self._specs[name].engine.prefix_sharing
        engine.tokenizer = BackendTokenizer(self._tokenizers[name], capacity.vocab_size, capacity.weights_id, sharing)
        self.backends[name] = engine
        self._dispatcher.backend_up(name, backend, capacity, costs, replica, prefill_order)
        log.info(
            "%s is up on %s, with KV for %d tokens; tokens a second: %.0f of prompt, %.0f of one reply",
            label_of(name, replica),
            f"{capacity.device} in {capacity.dtype}" if capacity.dtype else capacity.device,
            capacity.total_blocks * BLOCK_TOKENS,
            capacity.step_tokens / costs.of_step(NO_WORK.with_chunk(0, capacity.step_tokens)),
            1 / (costs.step_s + costs.decode_s),
        )

    def backend_reported(self, name: str, report: Report, replica: str = "") -> None:
        self._dispatcher.backend_reported(name, report, replica)
        self._telemetry.observe_report(name, report, replica)

    def backend_down(self, name: str, cause: str, replica: str = "") -> None:
        self._dispatcher.backend_down(name, cause, replica)


def _require_cores(spec: BackendSpec) -> None:
    """Replicas that share a core only slow each other down. The engine's own process counts the GPUs."""
    if (replicas := spec.engine.replicas) > (cores := usable_cores()):
        counts = {1: "1", 2: "1 or 2"}.get(cores, f"a number from 1 to {cores}")
        raise StartError(
            f"{spec.path}.replicas is {replicas}, but on a CPU each needs a core of its own, "
            f"and this process may use {cores}. Write {counts}."
        )


async def _load_tokenizer(model: str, *, generated: bool = False, only_counts: bool = False) -> Tokenizer:
    """In a daemon thread, so that Ctrl-C does not wait for a download."""
    result: Future[Tokenizer] = Future()
    result.set_running_or_notify_cancel()

    def load() -> None:
        try:
            result.set_result(load_tokenizer(model, generated=generated, only_counts=only_counts))
        except Exception as error:
            result.set_exception(error)

    Thread(target=load, name="kvgate-tokenizer", daemon=True).start()
    return await asyncio.wrap_future(result)
