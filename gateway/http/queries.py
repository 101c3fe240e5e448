"""The routes that answer questions about a request or a tenant, and run, queue and charge nothing."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from kvgate.gateway.api.messages import parse_message
from kvgate.gateway.api.openai import json_response
from kvgate.gateway.api.openai_body import parse_description, parse_tokenizing
from kvgate.gateway.backend_state import UNLIMITED_TOKENS
from kvgate.gateway.decision_json import decision_json
from kvgate.gateway.fields import invalid
from kvgate.gateway.http.headers import field_list, read_headers
from kvgate.gateway.prompts.prompt import Needs, RequestPrompt, form_of
from kvgate.gateway.quotas.store import ask_quotas
from kvgate.gateway.requests.body import BodyReader
from kvgate.gateway.requests.lifecycle import new_record
from kvgate.gateway.requests.preprocess import RequestParser, identify, prepare, read_request
from kvgate.gateway.service import Gateway
from kvgate.policies.decisions import Reason, RefusedError, Ruling
from kvgate.policies.spend import Totals, date_of, money

# These refuse the question itself; every other refusal is its answer.
_NOT_ANSWERS = (Reason.INVALID_API_KEY, Reason.INVALID_REQUEST, Reason.BODY_TOO_LARGE)
_IDS_AT_ONCE = 1 << 14  # the encoder holds the GIL


async def decide(gateway: Gateway, bodies: BodyReader, http: Request) -> Response:
    """/kvgate/decide: what a request would be told now."""
    record, admission = new_record(gateway), None
    record.request_id = ""  # only the caller's own label is of use here
    rulings: Sequence[Ruling]
    ignored: list[str] = []
    try:
        with bodies.body(read_headers(http.scope), http.receive) as body:
            prepared = await prepare(gateway, body, parse_description, record, must_count=True)
        if prepared.turn:
            gateway.sessions.finish(prepared.turn, prepared.request, (), gateway.clock())
        _, classified = await ask_quotas(gateway.quotas.check, prepared.classified, prepared.policy.contract.backends)
        admission = gateway.dispatcher.preview(classified)
        rulings = admission.rulings
        backend = gateway.fleet.backends[admission.candidate.backend]
        ignored = [*prepared.request.ignored, *backend.ignored(prepared.request)]
    except RefusedError as error:
        if error.ruling.reason in _NOT_ANSWERS:
            raise
        rulings = [error.ruling]
    response = json_response(decision_json(rulings, record.traffic_class, admission))
    if record.request_id:
        response.headers["x-request-id"] = record.request_id
    return _naming(ignored, response)


async def own_usage(gateway: Gateway, http: Request) -> Response:
    """/kvgate/usage: the caller's quotas and charges. Nothing in the request can name another tenant's."""
    caller = await identify(gateway, read_headers(http.scope))
    statement = await gateway.quotas.statement(caller)
    has_prices = any(spec.price for spec in gateway.policy.contract.backends.values())
    limits = {key: {"limit": limit} for key, limit in asdict(caller.terms.quotas).items() if limit is not None}
    for key, allowance in statement.allowances.items():
        limits[key] = {name: f"{n:f}" if isinstance(n, Decimal) else n for name, n in asdict(allowance).items()}

    def shown(totals: Totals) -> dict[str, Any]:
        tokens = {"prompt": totals.prompt, "cached": totals.cached, "generated": totals.generated}
        cost = money(totals.cost) if has_prices or totals.cost else None
        return {
            "requests": totals.requests,
            "tokens": tokens | {"total": totals.prompt + totals.generated},
            "cost": cost,
        }

    date = date_of(statement.day)
    periods = {"today": {"day": date, **shown(statement.today)}}
    periods["this_month"] = {"month": date[:7], **shown(statement.this_month)}
    response = json_response({"tenant": caller.tenant, "plan": caller.terms.plan, "quotas": limits, **periods})
    response.headers["cache-control"] = "no-store"  # a shared cache may not know which headers name the tenant
    return response


async def tokenize(gateway: Gateway, bodies: BodyReader, http: Request) -> Response:
    """/tokenize: a prompt's tokens, as its backend would be given them."""
    return await _about_prompt(gateway, bodies, http, parse_tokenizing, _tokens, "ids")


async def count_tokens(gateway: Gateway, bodies: BodyReader, http: Request) -> Response:
    """/v1/messages/count_tokens: the length that admission would take a prompt to have."""

    def count(prompt: RequestPrompt, backend: str, window: int | None) -> Response:
        return json_response({"input_tokens": len(prompt.encode(backend).tokens)})

    return await _about_prompt(gateway, bodies, http, parse_message, count, "count")


async def _about_prompt(
    gateway: Gateway,
    bodies: BodyReader,
    http: Request,
    parse: RequestParser,
    answer: Callable[[RequestPrompt, str, int | None], Response],
    needs: Needs,
) -> Response:
    """`answer` is given the prompt, its backend and that backend's window."""
    with bodies.body(read_headers(http.scope), http.receive) as body:
        request, caller, policy = await read_request(gateway, body, parse, new_record(gateway))
        name = policy.rules.catalog.named_backend(caller, request.params)
        window = gateway.dispatcher.limits()[name].context_tokens
        readers = {name: gateway.fleet.backends[name].tokenizer}
        prompt = RequestPrompt(request.prompts[0], readers, caller.tenant, None, needs=needs)
        response = await body.run(lambda: answer(prompt, name, window if window < UNLIMITED_TOKENS else None))
    return _naming([*request.ignored, *request.extensions], response)


def _naming(ignored: Sequence[str], response: Response) -> Response:
    if ignored:
        response.headers["x-kvgate-ignored"] = field_list(ignored)
    return response


def _tokens(prompt: RequestPrompt, backend: str, window: int | None) -> Response:
    if (form := form_of(prompt.encode(backend))).media_tokens:
        raise invalid("messages", "holds media, which has no token ids. Ask /kvgate/decide for a count")
    tokens = form.ids
    ids = ", ".join(json.dumps(tokens[at : at + _IDS_AT_ONCE])[1:-1] for at in range(0, len(tokens), _IDS_AT_ONCE))
    content = f'{{"count": {len(tokens)}, "max_model_len": {json.dumps(window)}, "tokens": [{ids}]}}'
    return Response(content, media_type="application/json")
