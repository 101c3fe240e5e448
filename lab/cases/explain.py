"""A trace of one request through the rules. The server's code decides, and this records each check."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvgate.gateway.decision_json import decision_json
from kvgate.lab.cases.load import StatedLoad, under_load
from kvgate.lab.simulator import Hardware, Simulation
from kvgate.lab.traffic import Arrival
from kvgate.policies.admission.constraints import GUARD_RULE
from kvgate.policies.admission.request import AdmissionRequest
from kvgate.policies.contract.model import ANONYMOUS, Contract, Mode
from kvgate.policies.decisions import Decision, Reason, RefusedError, Ruling, quoted, rule_of
from kvgate.policies.quotas import tokens_to_reserve
from kvgate.policies.request import ClassifiedRequest
from kvgate.policies.rules.fitting import prompt_limits, total_limits
from kvgate.policies.spend import cost_to_reserve, money

PASS, OVER = "pass", "over"

_IDENTITY_REASONS = (Reason.MISSING_TENANT, Reason.INVALID_API_KEY, Reason.UNKNOWN_TENANT, Reason.INVALID_REQUEST)
_SELECTION_REASONS = (Reason.UNKNOWN_CLASS, Reason.CLASS_NOT_ALLOWED, Reason.UNKNOWN_MODEL, Reason.MODEL_NOT_ALLOWED)


@dataclass(frozen=True, slots=True)
class RuleCheck:
    """One rule that a request met, and its result."""

    stage: str  # identity, selection, size, quota, forecast or admission
    result: str  # PASS, OVER or a decision
    rule: str | None
    detail: str


@dataclass(slots=True)
class Explanation:
    """The checks that a request went through, the state that it found, and the decision."""

    earlier: dict[str, int]  # what has become of the load's requests
    backends: dict[str, dict[str, Any]]  # as the request finds them
    steps: list[RuleCheck] = field(default_factory=list)
    answer: dict[str, Any] = field(default_factory=dict)  # as from /kvgate/decide
    admission: AdmissionRequest | None = None

    @property
    def misses_promise(self) -> bool:
        """Whether the request is within its limits and quotas, and still would not be served in time."""
        if self.admission is None:
            return False
        late = any(step.result == OVER and step.rule != GUARD_RULE for step in self.steps)
        return late or self.admission.in_batch_lane or self.answer["decision"] is Decision.REFUSE


def explain(
    contract: Contract,
    hardware: Mapping[str, Hardware],
    request: Arrival,
    load: StatedLoad,
    progress: Callable[[float], None],
) -> Explanation:
    """A class that is only observed is enforced here, since the question is what its terms do. Raises CaseError."""
    contract = contract.with_mode(Mode.ENFORCE)
    simulation, earlier = under_load(contract, hardware, load, progress)
    backends = {
        name: {"up": state.up, "waiting": state.admission, "kv_pressure_percent": round(state.pressure_percent, 1)}
        for name, state in simulation.dispatcher.states().items()
    }
    explanation, stage = Explanation(earlier, backends), None
    name = request.traffic_class or request.model
    name = name if name in contract.traffic_classes else None
    identified = RuleCheck("identity", PASS, None, f"The tenant is {quoted(request.tenant or ANONYMOUS)}.")
    try:
        classified = simulation.classify(request)
        explanation.steps += [identified, *_selection(classified, name), *_sizes(classified, contract, simulation)]
        name, stage = classified.traffic_class.name, "quota"
        if load.tokens_today is not None:
            simulation.quotas.restore(classified.caller, load.tokens_today, simulation.clock())
        sized, classified = classified.primary.rulings, simulation.fitted_to_quotas(classified)
        explanation.steps += [_check_of(stage, ruling) for ruling in classified.primary.rulings[len(sized) :]]
        explanation.steps += _quotas(classified, contract, simulation)
    except RefusedError as error:
        stage = stage or _stage_of(error.ruling)
        if stage != "identity" and not explanation.steps:
            explanation.steps.append(identified)
        if stage == "size" and name:
            explanation.steps.append(RuleCheck("selection", PASS, None, f"The request names class {name}."))
        explanation.steps.append(_check_of(stage, error.ruling))
        explanation.answer = decision_json([error.ruling], name, None)
        return explanation
    admission = explanation.admission = simulation.dispatcher.preview(classified)
    reported = {ruling.message for ruling in classified.primary.rulings}
    explanation.steps += _forecast(admission, contract)
    explanation.steps += [
        _check_of("admission", ruling) for ruling in admission.rulings if ruling.message not in reported
    ]
    explanation.answer = decision_json(admission.rulings, name, admission)
    return explanation


def _stage_of(refusal: Ruling) -> str:
    if refusal.reason in _SELECTION_REASONS or refusal.param in ("model", "response_format"):
        return "selection"
    return "identity" if refusal.reason in _IDENTITY_REASONS else "size"


def _check_of(stage: str, ruling: Ruling) -> RuleCheck:
    return RuleCheck(stage, ruling.decision.value, ruling.rule, ruling.message)


def _selection(classified: ClassifiedRequest, named_class: str | None) -> Iterator[RuleCheck]:
    traffic_class, rules = classified.traffic_class, classified.caller.terms.rules
    why = "as the request names" if traffic_class.name == named_class else "chosen by the prompt's length"
    detail = f"The class is {traffic_class.name}, {why}; the priority is {classified.priority.name.lower()}."
    yield RuleCheck("selection", PASS, rules.get("classes"), detail)
    under = f"traffic_classes.{traffic_class.name}"
    pinned = f"{under}.backend" if traffic_class.backend == classified.primary.backend else None
    routes = ", then ".join(candidate.backend if candidate else "the batch lane" for candidate in classified.routes)
    detail = f"The backend is {classified.primary.backend}" + (f"; it may be routed to {routes}." if routes else ".")
    yield RuleCheck("selection", PASS, pinned or rules.get("backends"), detail)
    if classified.primary.adapter:
        yield RuleCheck("selection", PASS, rules.get("adapters"), f"The adapter is {classified.primary.adapter}.")
    if traffic_class.require_structured_output:
        rule = f"{under}.require_structured_output"
        yield RuleCheck("selection", PASS, rule, "The request asks for structured output.")


def _sizes(classified: ClassifiedRequest, contract: Contract, simulation: Simulation) -> Iterator[RuleCheck]:
    candidate, traffic_class = classified.primary, classified.traffic_class
    yield from (_check_of("size", ruling) for ruling in candidate.rulings)
    limits, terms = simulation.dispatcher.limits()[candidate.backend], classified.caller.terms
    prompt = len(candidate.prompt.tokens)

    def within(rule: str, tokens: int, most: int, what: str) -> RuleCheck:
        return RuleCheck("size", PASS, rule, f"{tokens:,} of {most:,} {what}.")

    for each in prompt_limits(traffic_class, terms):
        yield within(each.rule, prompt, each.tokens, "prompt tokens")
    output_rule = f"traffic_classes.{traffic_class.name}.max_output_tokens"
    yield within(output_rule, candidate.max_tokens, traffic_class.max_output_tokens, "reply tokens")
    for each in total_limits(traffic_class, terms, contract.backends[candidate.backend].path, limits):
        yield within(each.rule, each.need(candidate, candidate.max_tokens, limits), each.tokens, "tokens in all")


def _quotas(classified: ClassifiedRequest, contract: Contract, simulation: Simulation) -> Iterator[RuleCheck]:
    """Raises RefusedError."""
    caller, limiter, now_s = classified.caller, simulation.quotas, simulation.clock()
    tokens, cost = tokens_to_reserve(classified), cost_to_reserve(classified, contract.backends)
    limiter.check(caller, tokens, now_s, cost=cost)
    for key, left in limiter.allowances(caller, now_s).items():
        taken = money(cost) if key == "cost_per_month" else f"{tokens if key.startswith('tokens') else 1:,}"
        detail = f"It takes {taken}; {left.remaining:,} of {left.limit:,} are left."
        yield RuleCheck("quota", PASS, rule_of(caller.terms, f"quotas.{key}"), detail)


def _forecast(admission: AdmissionRequest, contract: Contract) -> Iterator[RuleCheck]:
    forecast = next((ruling.forecast for ruling in reversed(admission.rulings) if ruling.forecast), None)
    if forecast is None or forecast.kv_peak_percent is None:
        return
    traffic_class, guard = admission.classified.traffic_class, contract.guards.reject_if_kv_pressure_above_percent
    under = f"traffic_classes.{traffic_class.name}"
    for rule, figure, limit, words, unit in (
        (f"{under}.p95_ttft_ms", forecast.ttft_ms, traffic_class.p95_ttft_ms, "A first token in about", " ms"),
        (f"{under}.p95_tpot_ms", forecast.tpot_ms, traffic_class.p95_tpot_ms, "Then a token about every", " ms"),
        (GUARD_RULE, forecast.kv_peak_percent, guard, "KV would peak at", "%"),
    ):
        if limit is None:
            yield RuleCheck("forecast", PASS, None, f"{words} {figure:,.0f}{unit}.")
        else:
            detail = f"{words} {figure:,.0f}{unit}, against {limit:,.10g}{unit}."
            yield RuleCheck("forecast", OVER if figure > limit else PASS, rule, detail)
