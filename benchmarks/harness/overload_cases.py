"""The overload benchmark's contract and traffic. Rate 1 is about all that 450 prompt tokens a second can serve."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from kvgate.lab.traffic import Arrival, SteadySource, generate
from kvgate.policies.contract.model import DEFAULT_MODEL, UpstreamKind


def _class(prompt: int, output: int, priority: str, ttft_ms: int, tpot_ms: int) -> dict[str, Any]:
    limits = {"max_prompt_tokens": prompt, "max_output_tokens": output}
    return limits | {"priority": priority, "p95_ttft_ms": ttft_ms, "p95_tpot_ms": tpot_ms}


CLASSES = {
    "chat_short": _class(256, 64, "high", 2_000, 200),
    "structured_extraction": _class(1024, 32, "normal", 8_000, 400),
    "long_summary": _class(2560, 64, "normal", 20_000, 400),
}
CONTRACT = {"service": "overload", "traffic_classes": CLASSES, "guards": {"reject_if_kv_pressure_above_percent": 92}}

CHAT = SteadySource("chat_short", 0.5, (48, 160), (16, 48))
MIX = (
    CHAT,
    SteadySource("structured_extraction", 0.15, (500, 900), (8, 24)),
    SteadySource("long_summary", 0.1, (1500, 2400), (32, 64)),
)
_CHAT_TOKENS = (sum(CHAT.prompt_tokens) + sum(CHAT.output_tokens)) / 2
_CANCELLING_SHARE = 0.2
_LONGEST_STAY_S = 4.0
_JOB_LINES = 10_000


@dataclass(frozen=True)
class Case:
    contract: dict[str, Any]
    traffic: Callable[[float, int, float], list[Arrival]]  # from seconds, a seed and the engine's tokens a second
    job_lines: int = 0  # of a batch job that runs all the while


def first_come_first_served(cap: int) -> dict[str, Any]:
    """One priority, no TTFT budget and a fixed cap on requests in the house. Prefills still yield to decodes."""
    kept = ("max_prompt_tokens", "max_output_tokens", "p95_tpot_ms")
    classes = {name: {key: limits[key] for key in kept} for name, limits in CLASSES.items()}
    tenants = {"*": {"quotas": {"max_concurrent_requests": cap}}}
    return {"service": "overload", "traffic_classes": classes, "tenants": tenants}


def add_upstream_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--kind", type=UpstreamKind, choices=list(UpstreamKind), default=UpstreamKind.VLLM)
    add("--model", default=DEFAULT_MODEL, help="its name on the server, and its tokenizer")
    add("--max-concurrent-requests", type=int, help="the server's own limit, where it does not tell")


def in_front_of(args: Namespace) -> dict[str, Any]:
    """The contract, with the server at `args.url` for its backend."""
    upstream = {"kind": args.kind, "urls": [args.url], "model": args.model}
    if args.max_concurrent_requests:
        upstream["max_concurrent_requests"] = args.max_concurrent_requests
    return CONTRACT | {"backends": {"default": {"upstream": upstream}}}


def mixed(rate: float, contract: dict[str, Any] = CONTRACT) -> Case:
    return Case(contract, lambda seconds, seed, _: generate(MIX, seconds, seed, rate))


def _chats(tenant: str, times_capacity: float, tokens_per_second: float) -> SteadySource:
    return replace(CHAT, tenant=tenant, per_second=times_capacity * tokens_per_second / _CHAT_TOKENS)


def _flood(seconds: float, seed: int, speed: float) -> list[Arrival]:
    return generate([_chats("flood", 10, speed), replace(CHAT, tenant="modest")], seconds, seed)


def _two_saturating(seconds: float, seed: int, speed: float) -> list[Arrival]:
    return generate([_chats("double", 2, speed), _chats("single", 2, speed)], seconds, seed)


def _with_cancels(seconds: float, seed: int, _: float) -> list[Arrival]:
    arrivals, rng = generate(MIX, seconds, seed), Random(seed)
    for index in rng.sample(range(len(arrivals)), round(_CANCELLING_SHARE * len(arrivals))):
        arrivals[index] = replace(arrivals[index], leaves_after_s=rng.uniform(0.05, _LONGEST_STAY_S))
    return arrivals


_BEST_CAPS = {1: 12, 2: 4, 3: 3}  # by rate, of 1 to 12 in virtual time; at rate 3, caps 3 to 6 tie
_TENANTS = CONTRACT | {"tenants": {"double": {"weight": 2}, "*": {"weight": 1}}}
_SMALL_POOL = CONTRACT | {"backends": {"default": {"engine": {"kv_cache": {"tokens": 3500}}}}}


def cases(fcfs_cap: int | None = None, scale: float = 1) -> dict[str, Case]:
    baselines = {rate: first_come_first_served(fcfs_cap or cap) for rate, cap in _BEST_CAPS.items()}
    return {
        **{f"rate-{rate}": mixed(scale * rate) for rate in (0.5, 1, 2, 3)},
        **{f"fcfs-{rate}": mixed(scale * rate, contract) for rate, contract in baselines.items()},
        **{f"batch-{rate}": replace(mixed(scale * rate), job_lines=_JOB_LINES) for rate in (0.5, 1, 2)},
        "flood": Case(_TENANTS, _flood),
        "weights": Case(_TENANTS, _two_saturating),
        "small-pool": Case(_SMALL_POOL, _with_cancels),
    }
