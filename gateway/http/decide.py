"""/kvgate/decide: what a request would be told now, with nothing run, queued or charged."""

from collections.abc import Sequence
from dataclasses import asdict
from math import ceil, isfinite
from typing import Any

from starlette.types import Receive

from kvgate.gateway.http.facts import Headers, identify, identify_before_body, named_class
from kvgate.gateway.http.intake import Intake
from kvgate.gateway.http.replies import Whole, json_reply, place_of
from kvgate.gateway.openai.request import parse_description
from kvgate.gateway.prompt import RequestPrompt
from kvgate.gateway.quotas import tokens_to_reserve
from kvgate.gateway.service import Gateway
from kvgate.policies.admission.ticket import Ticket
from kvgate.policies.decisions import Decision, Reason, RefusedError, Ruling
from kvgate.policies.request import Prompt, StatedPrompt

# These refuse the question itself; every other refusal is its answer.
_NOT_ANSWERS = (Reason.INVALID_API_KEY, Reason.INVALID_REQUEST, Reason.BODY_TOO_LARGE)


async def decide(gateway: Gateway, intake: Intake, headers: Headers, receive: Receive) -> Whole:
    """Raises RefusedError and ClientDisconnect."""
    policy, traffic_class, label, ticket = gateway.policy, None, None, None
    rulings: Sequence[Ruling]
    try:
        caller = identify_before_body(policy, headers)
        with intake.body() as body:
            await body.receive(headers, receive)
            asked = await body.parse(lambda content: parse_description(content, headers))
            traffic_class, label = named_class(policy, asked.ask), asked.request_id
            caller = caller or identify(policy, headers, asked.tenant_id)
            gateway.check_open()
            prompt: Prompt
            if isinstance(asked.source, int):
                prompt = StatedPrompt(asked.source)
            else:
                prompt = RequestPrompt(asked.source, gateway.fleet.readers, caller.tenant, asked.cache_salt)
            limits = gateway.dispatcher.limits()
            order = await body.run(lambda: policy.rules.order(caller, asked.ask, prompt, limits))
        traffic_class = order.traffic_class.name
        await gateway.quotas.check(caller, tokens_to_reserve(order))
        ticket = gateway.dispatcher.preview(order)
        rulings = ticket.rulings
    except RefusedError as error:
        if error.ruling.reason in _NOT_ANSWERS:
            raise
        rulings = [error.ruling]
    reply = json_reply(_answer(rulings, traffic_class, ticket))
    return Whole(200, reply.body, {"x-request-id": label} if label else {})


def _answer(rulings: Sequence[Ruling], traffic_class: str | None, ticket: Ticket | None) -> dict[str, Any]:
    """Headed by the last ruling that did more than accept."""
    deciding = next((r for r in reversed(rulings) if r.decision is not Decision.ACCEPT), None) or rulings[0]
    forecast = next((r.forecast for r in reversed(rulings) if r.forecast), None)
    runs = ticket if deciding.decision is not Decision.REFUSE else None
    return {
        **_grounds(deciding),
        "traffic_class": traffic_class,
        "backend": runs and place_of(runs),
        "prompt_tokens": runs and len(runs.form.prompt.tokens),
        "max_tokens": runs and runs.form.max_tokens,
        "retry_after_ms": None if deciding.retry_after_s is None else ceil(deciding.retry_after_s * 1000),
        "forecast": forecast and {key: round(v, 1) if isfinite(v) else None for key, v in asdict(forecast).items()},
        "rulings": [_grounds(ruling) for ruling in rulings],
    }


def _grounds(ruling: Ruling) -> dict[str, Any]:
    return {"decision": ruling.decision, "reason": ruling.reason, "rule": ruling.rule, "message": ruling.message}
