"""The rulings that admission gives, with their messages. Each names the rule, the numbers and what to do."""

from dataclasses import replace

from kvgate.policies.admission.constraints import GUARD_RULE, WaitReason
from kvgate.policies.admission.request import AdmissionRequest, FailedAttempt
from kvgate.policies.decisions import Decision, Forecast, Reason, Reduction, Ruling

_RETRY = "Retry later."


def accepted(request: AdmissionRequest, forecast: Forecast) -> Ruling:
    message = f"It starts now; first token in about {forecast.ttft_ms:,.0f} ms."
    budget_ms = request.classified.traffic_class.p95_ttft_ms
    if budget_ms is None or forecast.ttft_ms <= budget_ms:
        return Ruling(Decision.ACCEPT, None, None, message, forecast)
    message += f" That will miss its class's {budget_ms:,.0f} ms, but refusing it would help nobody."
    return Ruling(Decision.ACCEPT, None, _rule(request, "p95_ttft_ms"), message, forecast)


def passed_on(forecast: Forecast) -> Ruling:
    message = f"Its class is only observed, so it starts now; first token in about {forecast.ttft_ms:,.0f} ms."
    return Ruling(Decision.ACCEPT, None, None, message, forecast)


def delayed(request: AdmissionRequest, wait_reason: WaitReason, forecast: Forecast) -> Ruling:
    message = (
        f"It cannot start now: {wait_reason.cause}. It waits about {forecast.queue_ms:,.0f} ms, "
        f"for a first token in about {forecast.ttft_ms:,.0f} ms."
    )
    rule = wait_reason.rule or _rule(request, "queue_policy")
    return Ruling(Decision.DELAY, wait_reason.reason, rule, message, forecast)


def routed(request: AdmissionRequest, target: str, instead_of: Ruling, forecast: Forecast | None) -> Ruling:
    reason = Reason.BACKEND_BUSY if instead_of.reason is Reason.QUEUE_FULL else instead_of.reason
    message = f"{_grounds(instead_of)} It goes to `{target}` instead."
    return Ruling(Decision.ROUTE, reason, _rule(request, "route_to"), message, forecast or instead_of.forecast)


def unrouted(request: AdmissionRequest, refusal: Ruling) -> Ruling:
    if not (request.classified.routes and refusal.message.endswith(_RETRY)):
        return refusal
    return replace(refusal, message=f"{_grounds(refusal)} No route_to target can take it either. {_RETRY}")


def in_lane(starts_now: bool) -> Ruling:
    decision, reason = (Decision.ACCEPT, None) if starts_now else (Decision.DELAY, Reason.BACKEND_BUSY)
    return Ruling(decision, reason, None, "It runs on spare capacity.")


def withdrawn() -> Ruling:
    message = "It was withdrawn to make room for live requests, and its job will run it again."
    return Ruling(Decision.REFUSE, Reason.BUDGET_UNREACHABLE, None, message, retry_after_s=0.0)


def reduced(request: AdmissionRequest, max_tokens: int, reason: Reason | None) -> Ruling:
    before = request.candidate.max_tokens
    why = "To meet its deadline" if reason is Reason.DEADLINE_UNREACHABLE else "Under load"
    message = f"{why}, max_tokens was lowered from {before:,} to {max_tokens:,}."
    reduction = Reduction("max_tokens", before, max_tokens)
    return Ruling(Decision.REDUCE, reason, _rule(request, "reduce.output"), message, reduction=reduction)


def may_not_wait(request: AdmissionRequest, wait_reason: WaitReason, forecast: Forecast) -> Ruling:
    traffic_class = request.classified.traffic_class
    reason = Reason.KV_PRESSURE if wait_reason.reason is Reason.KV_PRESSURE else Reason.QUEUE_FULL
    message = (
        f"It cannot start for about {forecast.queue_ms:,.0f} ms: {wait_reason.cause}. "
        f"Class `{traffic_class.name}` has queue_policy {traffic_class.queue_policy}, so it does not wait."
    )
    return _retry_later(reason, _rule(request, "queue_policy"), message, forecast)


def budget_unreachable(
    request: AdmissionRequest, wait_reason: WaitReason | None, forecast: Forecast, cautious_ms: float
) -> Ruling:
    cause = wait_reason.cause if wait_reason else "its prompt is too long for the time that running requests leave"
    takes = f"about {forecast.ttft_ms:,.0f} ms"
    if cautious_ms > forecast.ttft_ms:
        takes += f", or {cautious_ms:,.0f} ms with a margin for error"
    return _over_budget(request, f"This one would take {takes}: {cause}.", forecast)


def overtaken(request: AdmissionRequest) -> Ruling:
    return _over_budget(request, "Its prefill had begun, but more urgent work has put that out of reach.")


def wait_too_long(request: AdmissionRequest, forecast: Forecast) -> Ruling:
    message = f"It would wait about {forecast.queue_ms:,.0f} ms, and may wait {1000 * request.max_wait_s:,.0f} ms."
    return _retry_later(Reason.BUDGET_UNREACHABLE, _max_wait_rule(request), message, forecast)


def deadline_unreachable(request: AdmissionRequest, reply_tokens: float, forecast: Forecast, is_alone: bool) -> Ruling:
    advice = "The backend is idle, so raise deadline_ms or ask for less" if is_alone else "Ask for less, or retry later"
    message = (
        f"The deadline is {request.classified.deadline_ms:,.0f} ms. The first token would take about "
        f"{forecast.ttft_ms:,.0f} ms, and a {reply_tokens:,.0f}-token reply {forecast.total_ms:,.0f} ms. {advice}."
    )
    reason = Reason.DEADLINE_UNREACHABLE
    return Ruling(Decision.REFUSE, reason, None, message, forecast, param="deadline_ms", retry_is_futile=is_alone)


def deadline_passed(request: AdmissionRequest) -> Ruling:
    message = (
        f"The deadline of {request.classified.deadline_ms:,.0f} ms passed after {request.usage.generated_tokens:,} "
        "tokens. Raise deadline_ms, or lower max_tokens."
    )
    reason = Reason.DEADLINE_UNREACHABLE
    return Ruling(Decision.REFUSE, reason, None, message, param="deadline_ms", retry_is_futile=True)


def waited_too_long(request: AdmissionRequest) -> Ruling:
    message = f"It waited {1000 * request.max_wait_s:,.0f} ms, the most that it may, and could not start."
    on_budget = request.classified.traffic_class.max_queue_ms is None and request.has_ttft_deadline
    reason = Reason.BUDGET_UNREACHABLE if on_budget else Reason.QUEUE_TIMEOUT
    return _retry_later(reason, _max_wait_rule(request), message)


def above_guard(pressure_percent: float, guard_percent: float | None, forecast: Forecast) -> Ruling:
    message = f"KV pressure is {pressure_percent:.1f}%, above the guard of {guard_percent:g}%."
    return _retry_later(Reason.KV_PRESSURE, GUARD_RULE, message, forecast)


def sessions_full(load: float, retry_after_s: float) -> Ruling:
    kept_for = "the sessions that have begun" if load > 1 else "tenants that have less than their share"
    message = (
        f"The backend's room is kept for {kept_for}. With this request, its load would reach {100 * load:,.0f}% of "
        "what it can serve within the budgets."
    )
    return replace(_retry_later(Reason.SESSIONS_FULL, None, message), retry_after_s=retry_after_s)


def follows_session(request: AdmissionRequest, target: str) -> Ruling:
    message = f"Its session was routed to `{target}`, and stays where its KV is."
    return Ruling(Decision.ROUTE, Reason.BACKEND_BUSY, _rule(request, "route_to"), message)


def queue_full(limit: int) -> Ruling:
    return _retry_later(Reason.QUEUE_FULL, None, f"The queue holds {limit:,} requests with a better claim.")


def backend_down(backend: str, cause: str | None) -> Ruling:
    message = f"Backend `{backend}` is down: {cause}." if cause else f"Backend `{backend}` is down."
    return _retry_later(Reason.BACKEND_UNAVAILABLE, f"backends.{backend}", message)


def backend_failed(backend: str, cause: str | None) -> Ruling:
    return _retry_later(Reason.BACKEND_UNAVAILABLE, f"backends.{backend}", f"Backend `{backend}` failed: {cause}.")


def failed_twice(backend: str, failure: FailedAttempt) -> Ruling:
    said = f" It said: {failure.detail}" if failure.detail else ""
    message = (
        f"Backend `{backend}` serves other requests, and failed this one twice alike: {failure.cause}. "
        f"Do not retry it unchanged.{said}"
    )
    return Ruling(Decision.REFUSE, Reason.BACKEND_UNAVAILABLE, f"backends.{backend}", message, retry_is_futile=True)


def stale_adapter(backend: str, adapter: str | None) -> Ruling:
    message = (
        f"Backend `{backend}` cannot load adapter `{adapter}`: its files have changed or gone since they were checked. "
        "An operator must put them back, or reload the contract (SIGHUP) to accept the new ones."
    )
    return Ruling(Decision.REFUSE, Reason.BACKEND_UNAVAILABLE, f"backends.{backend}", message)


def shutting_down() -> Ruling:
    message = "This gateway is shutting down. Retry, and another will answer."
    return Ruling(Decision.REFUSE, Reason.SHUTTING_DOWN, None, message, retry_after_s=1.0)


def _over_budget(request: AdmissionRequest, why: str, forecast: Forecast | None = None) -> Ruling:
    traffic_class = request.classified.traffic_class
    message = f"Class `{traffic_class.name}` promises a first token within {traffic_class.p95_ttft_ms:,.0f} ms. {why}"
    return _retry_later(Reason.BUDGET_UNREACHABLE, _rule(request, "p95_ttft_ms"), message, forecast)


def _retry_later(reason: Reason, rule: str | None, message: str, forecast: Forecast | None = None) -> Ruling:
    return Ruling(Decision.REFUSE, reason, rule, f"{message} {_RETRY}", forecast)


def _grounds(refusal: Ruling) -> str:
    return refusal.message.removesuffix(f" {_RETRY}")


def _rule(request: AdmissionRequest, key: str) -> str:
    return f"traffic_classes.{request.classified.traffic_class.name}.{key}"


def _max_wait_rule(request: AdmissionRequest) -> str:
    traffic_class = request.classified.traffic_class
    if request.in_batch_lane:
        return _rule(request, "route_to")
    if traffic_class.max_queue_ms is not None:
        return _rule(request, "max_queue_ms")
    return _rule(request, "queue_policy" if traffic_class.p95_ttft_ms is None else "p95_ttft_ms")
