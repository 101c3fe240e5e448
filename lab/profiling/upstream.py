"""An upstream's step costs, from the probe that a gateway gives each new replica and then from a longer workload."""

import asyncio
import time
from collections.abc import Callable

from kvgate.costs.profile import MAX_TOKENS, Origin, Profile, ProfileCapacity, ProfileError
from kvgate.engine.checkpoint import ModelError
from kvgate.engine.scheduling.plan import BLOCK_TOKENS, Capacity
from kvgate.engine.text.tokenizer import load_tokenizer
from kvgate.gateway.backends.upstream.cost_estimator import StepCostEstimator
from kvgate.gateway.backends.upstream.errors import UpstreamError
from kvgate.gateway.backends.upstream.health import PoolSettings
from kvgate.gateway.backends.upstream.pool import UpstreamPool, resolve_by_system
from kvgate.gateway.backends.upstream.vocabulary import fetch_tokenizer
from kvgate.gateway.config.secret import read_secret
from kvgate.gateway.dispatcher import Dispatcher
from kvgate.gateway.errors import StartError
from kvgate.gateway.limits import Limits
from kvgate.gateway.telemetry.replay import server_id
from kvgate.lab.profiling.conversations import Conversations
from kvgate.lab.profiling.measure import fit_steps
from kvgate.policies.contract.model import Contract, UpstreamKind, UpstreamSpec

_PROBE_TIMEOUT_S = 120.0
_LEAST_LONGEST_PROMPT = 1024  # whatever the classes allow, since they may change


def measure_upstream(
    contract: Contract, backend: str, spec: UpstreamSpec, seconds: float, progress: Callable[[float], None]
) -> tuple[Profile, int]:
    """The profile of the server at its first URL, and the longest prompt that was timed. Raises ProfileError."""
    under = f"backends.{backend}.upstream"
    if spec.kind is UpstreamKind.OPENAI:
        raise ProfileError(f"backend {backend} is a hosted API, whose speed does not depend on one caller's load")
    try:
        sizes, timed = asyncio.run(_measure(contract, backend, spec, seconds, progress))
    except UpstreamError as error:
        raise ProfileError(f"{spec.urls[0]} could not be measured: {error.in_full}") from None
    except ModelError as error:
        raise ProfileError(f"{error} Set {under}.tokenizer to the model's") from None
    except StartError as error:
        raise ProfileError(f"{under}.api_key: {error}") from None
    server = server_id(contract.backends[backend])
    profile = Profile(spec.model, spec.kind.value, Origin.MEASURED, fit_steps(timed.steps), sizes, server)
    return profile, timed.longest_prompt


def _sizes(capacity: Capacity, backend: str) -> ProfileCapacity:
    if (kv_tokens := capacity.total_blocks * BLOCK_TOKENS) > MAX_TOKENS:
        key = f"backends.{backend}.upstream.kv_cache.tokens"
        raise ProfileError(f"the server does not tell the size of its KV pool; set {key}")
    window = capacity.context_tokens if capacity.context_tokens <= MAX_TOKENS else kv_tokens
    return ProfileCapacity(
        kv_tokens, window, capacity.step_tokens, capacity.step_sequences, capacity.kv_bytes_per_token
    )


async def _measure(
    contract: Contract,
    backend: str,
    spec: UpstreamSpec,
    seconds: float,
    progress: Callable[[float], None],
) -> tuple[ProfileCapacity, Conversations]:
    key = read_secret(spec.api_key) if spec.api_key else None
    if spec.kind is UpstreamKind.LLAMA_CPP and not spec.tokenizer:
        vocab_size = (await fetch_tokenizer(spec, key, resolve_by_system)).vocab_size
    else:
        vocab_size = load_tokenizer(spec.tokenizer or spec.model).vocab_size
    dispatcher = Dispatcher(contract, time.monotonic)
    limits = Limits(upstream_probe_s=_PROBE_TIMEOUT_S)
    pool = UpstreamPool(PoolSettings(backend, spec, vocab_size, dispatcher, limits, time.monotonic), resolve_by_system)
    pool.set_endpoints(spec.urls[:1], key)
    running = asyncio.create_task(pool.run())
    try:
        await pool.was_tried.wait()
        state, failure = dispatcher.states()[backend], pool.last_failure
        for estimator in (checker.replica.estimator for checker in pool.checkers.values()):
            # A gateway goes on with a guess, which its traffic soon corrects. A file would keep it.
            if isinstance(estimator, StepCostEstimator) and estimator.probe_cut_short:
                failure = f"its probe was cut short, because {estimator.probe_cut_short}"
        if not failure and state.up:
            sizes = _sizes(state.capacity, backend)
            client = next(checker.replica.client for checker in pool.checkers.values() if checker.state == "up")
            longest = max([_LEAST_LONGEST_PROMPT, *(each.max_prompt_tokens for each in contract.classes_on(backend))])
            conversations = Conversations(client, state.capacity, state.costs, longest)
            async with asyncio.timeout(seconds + _PROBE_TIMEOUT_S):
                await conversations.run(seconds, progress)
            return sizes, conversations
    except UpstreamError as error:
        failure = error.in_full
    except TimeoutError:
        failure = "it stopped answering"
    finally:
        running.cancel()
        await asyncio.wait([running])
    raise ProfileError(f"{spec.urls[0]} could not be measured: {failure}")
