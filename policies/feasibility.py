"""Budgets that a backend could not keep even with nothing else to do."""

from collections.abc import Iterator, Mapping

from kvgate.costs.step import StepCosts
from kvgate.policies.contract.model import Contract, TrafficClass


def unkeepable_budgets(contract: Contract, costs: Mapping[str, StepCosts]) -> list[str]:
    """A warning for each, on each backend that the class can run on."""
    return [
        f"traffic_classes.{traffic_class.name} on backend {backend}: {shortfall}"
        for traffic_class in contract.traffic_classes.values()
        for backend in costs
        if traffic_class.backend in (None, backend)
        for shortfall in _shortfalls(traffic_class, costs[backend])
    ]


def _shortfalls(promise: TrafficClass, costs: StepCosts) -> Iterator[str]:
    if promise.p95_ttft_ms is not None:
        fitting = costs.prefill_within(promise.p95_ttft_ms / 1000 - costs.step_s, 0, promise.max_prompt_tokens)
        if fitting < promise.max_prompt_tokens:
            yield (
                f"p95_ttft_ms {promise.p95_ttft_ms:g} leaves time for about {fitting} uncached prompt tokens, and "
                f"max_prompt_tokens is {promise.max_prompt_tokens}. Longer prompts run late on an idle backend, and "
                "a busy one turns them away."
            )
    gap_ms = 1000 * (costs.step_s + costs.decode_s)
    if promise.p95_tpot_ms is not None and gap_ms > promise.p95_tpot_ms:
        yield f"p95_tpot_ms is {promise.p95_tpot_ms:g}, and a token takes about {gap_ms:.0f} ms. Replies will be late."
