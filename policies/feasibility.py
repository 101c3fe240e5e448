"""Feasibility and capacity planning: whether a contract's budgets can be kept, and with how many replicas.

A budget is infeasible if a backend would miss it even with nothing else to do. More replicas cannot mend that.

The replicas that the `expected` traffic needs come from averages alone. Suppose that prompts and replies need `work`
seconds of every second, and n replicas share them. What is left of each replica's time goes to the fixed cost of steps,
so a step lasts `step_s * n / (n - work)`. A reply stays for one step a token, which by Little's law gives the sequences
and the KV tokens held. Each limit on those is then a least n.
"""

from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import ceil, inf

from kvgate.costs.profile import Profile
from kvgate.costs.step import NO_WORK, StepCosts
from kvgate.policies.admission.constraints import SloConstraints
from kvgate.policies.contract.diagnostics import Code, Finding
from kvgate.policies.contract.model import Contract, Expected, Mode, Task, Terms, TrafficClass
from kvgate.policies.request import BackendLimits
from kvgate.policies.rules.fitting import total_limits

TARGET_UTILIZATION = 0.7  # requests come in clumps, and a p95 is lost well before a backend is full


@dataclass(frozen=True, slots=True)
class Sizing:
    """One backend's utilization under the expected traffic, and the replicas that it needs."""

    backend: str
    profile: str  # its label
    replicas: int
    requests_per_minute: float = 0
    utilization: float | None = None  # of those replicas; None with no expected traffic
    replicas_needed: int | None = None
    limited_by: str | None = None  # prefill, decode, kv or sequences


def oversized_limits(contract: Contract, limits: Mapping[str, BackendLimits]) -> list[str]:
    """A warning for each class that allows requests which a backend it can run on could never hold."""
    warnings = []
    for traffic_class in contract.traffic_classes.values():
        if traffic_class.mode is Mode.OBSERVE:  # the reload that enforces it warns
            continue
        largest = traffic_class.max_prompt_tokens + traffic_class.max_output_tokens
        for backend in [traffic_class.backend] if traffic_class.backend else contract.backends:
            if backend not in limits or contract.backends[backend].task is not Task.GENERATE:
                continue
            on_total = total_limits(traffic_class, Terms(), contract.backends[backend].path, limits[backend])
            tightest = min(on_total, key=lambda each: each.tokens)
            if largest > tightest.tokens:
                warnings.append(
                    f"traffic_classes.{traffic_class.name} allows {traffic_class.max_prompt_tokens} prompt and "
                    f"{traffic_class.max_output_tokens} output tokens, more than backend {backend} can take. "
                    f"{tightest}. A larger request is refused at once, unless its class can reduce or route it."
                )
    return warnings


def unkeepable_budgets(
    contract: Contract, costs: Mapping[str, StepCosts], limits: Mapping[str, BackendLimits]
) -> list[str]:
    """Warnings for a server's log, from the costs that it has measured. Prompts that could never run are left out."""
    findings: list[Finding] = []
    for backend, own in costs.items():
        classes = _classes_on(contract, backend)
        enforced = [each for each in classes if each.mode is Mode.ENFORCE]
        if contract.backends[backend].upstream and enforced != classes:
            continue  # it gets no probe, so its costs may be a guess
        constraints, sizes = SloConstraints(contract, backend), limits[backend]
        room_tokens = min(sizes.context_tokens, sizes.total_blocks * sizes.block_tokens)
        for traffic_class in enforced:
            findings += _budgets(constraints, traffic_class, backend, own, room_tokens, inf)
    consequence = "Such requests run late on an idle backend, and a busy one may turn them away."
    return [f"{finding.message}. {consequence}" for finding in findings]


def feasibility_findings(contract: Contract, profiles: Mapping[str, Profile]) -> Iterator[Finding]:
    """The budgets and sizes that a class cannot get, on each backend that a request can choose for it."""
    for backend, profile in profiles.items():
        constraints, costs, sizes = SloConstraints(contract, backend), profile.costs, profile.capacity
        for traffic_class in _classes_on(contract, backend):
            room_tokens, holder = _room(traffic_class, backend, profile)
            yield from _budgets(constraints, traffic_class, backend, costs, room_tokens, sizes.step_tokens)
            routes = [name for name in traffic_class.route_to if name in profiles]
            elsewhere = [_room(traffic_class, name, profiles[name])[0] for name in routes]
            needed = traffic_class.max_prompt_tokens + traffic_class.max_output_tokens
            if needed > max([room_tokens, *elsewhere]) and traffic_class.prompt_strategy is None:
                yield _too_large(traffic_class, room_tokens, holder)


def _classes_on(contract: Contract, backend: str) -> list[TrafficClass]:
    """None on a pooling backend, since the costs and sizes here are those of one prompt and its reply."""
    return contract.classes_on(backend) if contract.backends[backend].task is Task.GENERATE else []


def _budgets(
    constraints: SloConstraints,
    traffic_class: TrafficClass,
    backend: str,
    costs: StepCosts,
    room_tokens: int,
    step_tokens: float,
) -> Iterator[Finding]:
    path, max_prefill_s = ("traffic_classes", traffic_class.name), constraints.max_prefill_s(costs)
    prompt_tokens = max(1, min(traffic_class.max_prompt_tokens, room_tokens - 1))

    def ttft_ms(tokens: int) -> float:
        prefill_s = costs.of_prefill(0, tokens)
        steps = max(1, ceil(tokens / step_tokens), ceil(prefill_s / max_prefill_s))
        return 1000 * (prefill_s + steps * (costs.step_s + costs.surcharge_s(NO_WORK, 0, ceil(tokens / steps))))

    def tpot_ms(tokens: int) -> float:
        return 1000 * (costs.step_s + costs.of_decodes(1, tokens + traffic_class.max_output_tokens / 2))

    prompts = range(1, prompt_tokens + 1)
    if (budget_ms := traffic_class.p95_ttft_ms) is not None and (takes_ms := ttft_ms(prompt_tokens)) > budget_ms:
        fitting = bisect(prompts, budget_ms, key=ttft_ms)
        message = (
            f"{traffic_class.name} needs {1000 * prompt_tokens / budget_ms:,.0f} prompt tokens a second for a "
            f"{prompt_tokens:,}-token prompt; backend {backend} does {1000 * prompt_tokens / takes_ms:,.0f}; "
            f"{_largest(fitting)}"
        )
        yield Finding(Code.TTFT_UNREACHABLE, (*path, "p95_ttft_ms"), message, _remedy("p95_ttft_ms", takes_ms, fitting))
    if (budget_ms := traffic_class.p95_tpot_ms) is not None and (takes_ms := tpot_ms(prompt_tokens)) > budget_ms:
        fitting = bisect(prompts, budget_ms, key=tpot_ms)
        message = (
            f"{traffic_class.name} promises a token every {budget_ms:,g} ms; backend {backend} takes "
            f"{takes_ms:,.1f} ms for one reply alone, after a {prompt_tokens:,}-token prompt; {_largest(fitting)}"
        )
        yield Finding(Code.TPOT_UNREACHABLE, (*path, "p95_tpot_ms"), message, _remedy("p95_tpot_ms", takes_ms, fitting))


def _largest(fitting_tokens: int) -> str:
    return f"the largest prompt that fits is {fitting_tokens:,}" if fitting_tokens else "no prompt is short enough"


def _remedy(key: str, takes_ms: float, fitting_tokens: int) -> str:
    lower = f"lower max_prompt_tokens to {fitting_tokens}, " if fitting_tokens else ""
    return f"raise {key} to at least {ceil(takes_ms)}, {lower}or use a faster backend; more replicas will not help"


def _room(traffic_class: TrafficClass, backend: str, profile: Profile) -> tuple[int, str]:
    """The most tokens that one request can have, and what holds no more."""
    sizes, percent = profile.capacity, traffic_class.max_kv_percent
    pool = f"the KV pool of backend {backend}"
    share = (sizes.kv_tokens, pool)
    if percent is not None:
        share = int(sizes.kv_tokens * percent / 100), f"its max_kv_percent of {pool}"
    return min((sizes.context_tokens, f"the model's window on backend {backend}"), share)


def _too_large(traffic_class: TrafficClass, room_tokens: int, holder: str) -> Finding:
    message = (
        f"{traffic_class.name} allows {traffic_class.max_prompt_tokens:,} prompt and "
        f"{traffic_class.max_output_tokens:,} output tokens, and {holder} holds {room_tokens:,} in all; "
        "larger requests will be refused"
    )
    spare = room_tokens - traffic_class.max_output_tokens
    lower = f"lower max_prompt_tokens to {spare}" if spare > 0 else "lower both limits"
    fix = f"{lower}, set reduce.prompt, or give the class more room"
    return Finding(Code.TOO_LARGE, ("traffic_classes", traffic_class.name, "max_prompt_tokens"), message, fix)


def size_backend(contract: Contract, backend: str, profile: Profile, replicas: int | None) -> Sizing:
    """With None for `replicas`, it has as many as it needs."""
    traffic = list(_expected_on(contract, backend).values())
    if not traffic:
        return Sizing(backend, profile.label, replicas or 1)
    costs, sizes, constraints = profile.costs, profile.capacity, SloConstraints(contract, backend)
    prefill = prompt_tokens = reply_tokens = context_tokens = 0.0  # each for one second of traffic
    for expected in traffic:
        per_s = expected.requests_per_minute / 60
        prefill += per_s * costs.of_prefill(0, expected.prompt_tokens)
        prompt_tokens += per_s * expected.prompt_tokens
        decoded = per_s * (expected.output_tokens - 1)  # the first comes with the prompt
        reply_tokens += decoded
        context_tokens += decoded * (expected.prompt_tokens + expected.output_tokens / 2)
    decode = costs.of_decodes(reply_tokens, context_tokens)
    work, pool_tokens = prefill + decode, sizes.kv_tokens * (constraints.guard_percent or 100) / 100
    if reply_tokens:  # only whole requests fit, which strands half of one on average
        pool_tokens -= min(context_tokens / reply_tokens, pool_tokens) / 2

    def fixed_s(steps: float) -> float:
        """Of a second's traffic, in this many steps."""
        return steps * costs.fixed_s((prompt_tokens + reply_tokens) / steps) if steps else 0.0

    demand, limit = max(
        (work / constraints.useful_share(costs), "prefill" if prefill > decode else "decode"),
        (work + fixed_s(context_tokens / pool_tokens), "kv"),
        (work + fixed_s(reply_tokens / sizes.step_sequences), "sequences"),
        key=lambda pair: pair[0],
    )
    per_minute = sum(expected.requests_per_minute for expected in traffic)
    needed = max(1, ceil(demand / TARGET_UTILIZATION))
    replicas = replicas or needed
    return Sizing(backend, profile.label, replicas, per_minute, demand / replicas, needed, limit)


def sizing_findings(contract: Contract, sizings: Iterable[Sizing]) -> Iterator[Finding]:
    """One finding for each backend, so that every report names the profiles that it rests on."""
    for sizing in sizings:
        backend = sizing.backend
        if sizing.utilization is None or sizing.replicas_needed is None:
            message = f"backend {backend} was checked against {sizing.profile}"
            fix = "give its classes `expected` traffic, to learn its utilization and the replicas needed"
            yield Finding(Code.CAPACITY, ("backends", backend), message, fix)
            continue
        path = ("traffic_classes", next(iter(_expected_on(contract, backend))), "expected")
        message = (
            f"{sizing.requests_per_minute:,.10g} requests a minute use {sizing.utilization:,.0%} of "
            f"{_replicas(sizing.replicas)} of backend {backend}, limited by {sizing.limited_by}; "
            f"it needs {_replicas(sizing.replicas_needed)} to stay under {TARGET_UTILIZATION:.0%} ({sizing.profile})"
        )
        if sizing.replicas_needed <= sizing.replicas:
            yield Finding(Code.CAPACITY, path, message, "these are averages; `kvgate simulate` tries bursts too")
        else:
            code = Code.OVER_CAPACITY if sizing.utilization > 1 else Code.LITTLE_HEADROOM
            fix = f"run {sizing.replicas_needed} and pass --replicas {sizing.replicas_needed}, or use a faster backend"
            yield Finding(code, path, message, fix)


def _expected_on(contract: Contract, backend: str) -> dict[str, Expected]:
    """A class with no backend of its own is counted on the first that generates."""
    first = next((name for name, spec in contract.backends.items() if spec.task is Task.GENERATE), None)
    classes = contract.traffic_classes.values()
    return {each.name: each.expected for each in classes if each.expected and (each.backend or first) == backend}


def _replicas(count: int) -> str:
    return f"{count:,} replica{'s' * (count > 1)}"
