"""Everything that comes before admission: identify the caller, parse the body, tokenize, classify and compile."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from kvgate.engine.text.tools import ToolCallFormat
from kvgate.gateway.backends.base import Backend, PreparedRequest
from kvgate.gateway.config.policy import Policy
from kvgate.gateway.fields import invalid
from kvgate.gateway.generation import GenerateRequest
from kvgate.gateway.histories import UNCACHED, HistoryReader
from kvgate.gateway.prompts.grammar_cache import Grammar
from kvgate.gateway.prompts.inputs import PoolingPrompt
from kvgate.gateway.prompts.prompt import Needs, RequestPrompt
from kvgate.gateway.requests.api_format import PendingRequest
from kvgate.gateway.requests.body import Headers, RequestBody
from kvgate.gateway.service import Gateway
from kvgate.gateway.sessions.recogniser import RecognisedTurn
from kvgate.gateway.telemetry.record import RequestRecord
from kvgate.policies.decisions import RefusedError
from kvgate.policies.quotas import noting
from kvgate.policies.request import AdmissionParams, BackendCandidate, Caller, ClassifiedRequest, StatedPrompt
from kvgate.policies.rules.session_key import session_key

MAX_LOGPROBS = 1 << 19  # in one reply, each of the likeliest tokens counted too

RequestParser = Callable[[bytes, Headers, HistoryReader], GenerateRequest | PendingRequest]


async def prepare(
    gateway: Gateway,
    body: RequestBody,
    parse: RequestParser,
    record: RequestRecord,
    job_owner: Caller | None = None,
    *,
    must_count: bool = False,
) -> PreparedRequest:
    """Fills `record` in as it goes. `job_owner` is given for a line of a batch job, which has no headers.

    Raises RefusedError and ClientDisconnect.
    """
    request, caller, policy = await read_request(gateway, body, parse, record, job_owner)
    await gateway.burst.catch_up()
    needs: Needs = "ids" if request.echo else "count" if must_count or _uses_count(request) else "estimate"
    if request.params.batch or request.pooling:
        return await _classified(gateway, body, request, caller, policy, record, None, needs)
    turn = gateway.sessions.recognise(caller.tenant, request, record.id.encode(), gateway.clock())
    try:
        return await _classified(gateway, body, request, caller, policy, record, turn, needs)
    except BaseException:  # so that a retry is the same turn
        gateway.sessions.finish(turn, request, (), gateway.clock())
        raise


async def _classified(
    gateway: Gateway,
    body: RequestBody,
    request: GenerateRequest,
    caller: Caller,
    policy: Policy,
    record: RequestRecord,
    turn: RecognisedTurn | None,
    needs: Needs,
) -> PreparedRequest:
    params = request.params
    if turn and not params.session:
        params = replace(params, unnamed_session=turn.session_id)
    backends, limits = gateway.fleet.backends, gateway.dispatcher.limits()
    tokenizers = {name: backend.tokenizer for name, backend in backends.items()}
    check = partial(_check_backend, request, backends, [])
    adapter_on = partial(_adapter_id, policy, policy.rules.catalog.adapter(request.params.model))
    prompts = [
        RequestPrompt(
            prompt,
            tokenizers,
            caller.tenant,
            request.cache_salt,
            adapter_on=adapter_on,
            check=check,
            has_several_choices=request.params.n > 1,
            wants_logprobs=request.wants_prompt_logprobs,
            suffix=str(request.extensions.get("suffix", "")),
            needs=needs,
        )
        for prompt in request.prompts
    ]
    if request.pooling:
        prompts = [
            PoolingPrompt(request, tokenizers, caller.tenant, adapter_on, lambda name: backends[name].ignored(request))
        ]
    elif gateway.burst.has_several and body.is_tiny and not (params.batch or request.stated_tokens):
        # Rendering and counting are a stage each. `classify` will meet a refusal again, in its place among the others.
        with suppress(RefusedError):
            backend, limit = policy.rules.first_reading(caller, params)
            prompts[0].render(backend)
            await gateway.burst.catch_up()
            prompts[0].encode(backend, limit)
        await gateway.burst.catch_up()

    def classify() -> ClassifiedRequest:
        stated = request.stated_tokens
        try:
            prompt = StatedPrompt(stated) if stated else tuple(prompts) if len(prompts) > 1 else prompts[0]
            classified = policy.rules.classify(caller, params, prompt, limits)
            if stated:
                check(classified.primary.backend)
            classified = _with_logprobs_checked(request, classified)
        except RefusedError:  # another contract might take the request, so a replay needs its size too
            record.prompt_tokens = stated or _count_tokens(prompts, None)
            raise
        record.prompt_tokens = stated or _count_tokens(prompts, classified.primary.backend)
        return classified

    try:
        classified = await body.run(classify, may_be_quick=len(prompts) == 1 and not request.pooling)
    except RefusedError:
        if turn and turn.number > 1 and (tokens := record.prompt_tokens):  # its session may have outgrown its class
            with suppress(RefusedError):
                record.traffic_class = record.traffic_class or policy.rules.class_by_size(caller, params, tokens).name
                record.session, record.turn = session_key(caller.tenant, params), turn.number
        raise
    record.classified, record.traffic_class = classified, classified.traffic_class.name
    if turn:
        record.session, record.turn = classified.session, turn.number
    grammars: Mapping[ToolCallFormat, Grammar] = {}
    if request.structure or request.tools:
        classified, grammars = await _with_grammars(gateway, request, classified)
    return PreparedRequest(
        request, classified, policy, prompts, grammars, record, turn, _longest_reply(request, classified)
    )


async def _with_grammars(
    gateway: Gateway, request: GenerateRequest, classified: ClassifiedRequest
) -> tuple[ClassifiedRequest, Mapping[ToolCallFormat, Grammar]]:
    """Only engines need them. If they cannot be had, a request that is bound for an upstream loses those routes."""
    backends = gateway.fleet.backends
    enforced = classified.primary, *classified.routes
    names = [each.backend for each in classified.unchanged or enforced if each]
    engines = {name for name in names if backends[name].needs_grammars}
    if not engines:
        return classified, {}
    formats, tenant = {backends[name].tokenizer.base.call_format for name in engines}, classified.caller.tenant
    try:
        return classified, await gateway.grammars.prepare(request.structure, request.prompts[0], tenant, formats)
    except RefusedError:
        if names[0] in engines:
            raise
    routes = tuple(each for each in classified.routes if each is None or each.backend not in engines)
    unchanged = tuple(each for each in classified.unchanged if each.backend not in engines)
    return replace(classified, routes=routes, unchanged=unchanged), {}


async def read_request(
    gateway: Gateway, body: RequestBody, parse: RequestParser, record: RequestRecord, job_owner: Caller | None = None
) -> tuple[GenerateRequest, Caller, Policy]:
    """The first half of `prepare`. A stranger is refused before a byte of the body is read."""
    caller = job_owner
    if caller is None and (gateway.policy.contract.identity != "header" or body.headers.get("x-tenant-id")):
        caller = await identify(gateway, body.headers)
    policy = gateway.policy
    if caller:
        record.attribute_to(caller)
    gateway.check_open()
    may_keep = not job_owner and all(spec.prefix_sharing != "none" for spec in policy.contract.backends.values())
    histories = HistoryReader(gateway.histories, caller.tenant if caller else None) if may_keep else UNCACHED
    request = await body.parse(lambda content, headers: parse(content, headers, histories))
    if isinstance(request, PendingRequest):
        if caller is None or not (job_owner or gateway.policy is policy):
            caller, policy = await identify(gateway, body.headers, request.tenant_id), gateway.policy
        record.attribute_to(caller)
        request = await request.complete(caller.tenant, body)
    if job_owner:
        request = replace(request, params=replace(request.params, batch=True))
    elif gateway.policy is not policy:  # its key may have been revoked, and its old terms may name classes now gone
        policy, caller = gateway.policy, None
    record.request_id = request.request_id or record.request_id
    record.prompts = len(request.pooling.inputs if request.pooling else request.prompts)
    record.stream, record.params = request.stream, _recordable(policy, request.params)
    record.traffic_class = record.params.traffic_class
    if job_owner and request.stream:
        raise invalid("stream", "must be false in a batch, whose replies are written to a file")
    if caller is None:
        caller, policy = await identify(gateway, body.headers, request.tenant_id), gateway.policy
    record.attribute_to(caller)
    return request, caller, policy


async def identify(gateway: Gateway, headers: Headers, body_tenant_id: str | None = None) -> Caller:
    """The caller under the policy that is in force when this returns. Raises RefusedError."""
    # Anthropic's clients, and Azure's, have headers of their own.
    key = bearer_key(headers) or (headers.get("x-api-key") or headers.get("api-key") or "").strip() or None
    while tokens := gateway.tokens:
        claims = await tokens.verify(key)
        if gateway.tokens is tokens:
            return gateway.policy.identity.identify(api_key=None, tenant_id=claims.tenant, plan=claims.plan)
    tenant_id, plan = headers.get("x-tenant-id") or body_tenant_id, headers.get("x-tenant-plan")
    return gateway.policy.identity.identify(api_key=key, tenant_id=tenant_id, plan=plan, now_s=time.time())


def bearer_key(headers: Headers) -> str | None:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


def _recordable(policy: Policy, params: AdmissionParams) -> AdmissionParams:
    """With only the contract's own names, since any other is a caller's free text."""
    model = params.model if policy.rules.catalog.knows(params.model) else None
    named = params.traffic_class or params.model
    traffic_class = named if named in policy.contract.traffic_classes else None
    if (model, traffic_class, None) == (params.model, params.traffic_class, params.session):
        return params
    return replace(params, model=model, traffic_class=traffic_class, session=None)


def _uses_count(request: GenerateRequest) -> bool:
    """Whether the prompt's length is shown or sent before an upstream can tell it. A batch line is in no hurry."""
    has_penalty = request.sampling.repetition_penalty != 1  # llama.cpp is told how far to look back
    return request.continuous_usage or request.params.batch or has_penalty or "echo" in request.extensions


def _count_tokens(prompts: Sequence[RequestPrompt], backend: str | None) -> int | None:
    """As they were sent. None if one cannot be read."""
    counts = [prompt.count(backend) for prompt in prompts]
    return None if None in counts else sum(filter(None, counts))


def _adapter_id(policy: Policy, name: str | None, backend: str) -> str | None:
    """Of an upstream's adapter, only the name is known."""
    return name and (adapter.digest if (adapter := policy.adapters.get((backend, name))) else name)


def _check_backend(request: GenerateRequest, backends: Mapping[str, Backend], seen: list[str], name: str) -> None:
    """Token ids in a field are those of the first backend to be checked, whose fingerprint `seen` remembers."""
    backends[name].check(request)
    reader = backends[name].tokenizer
    for field, ids in (("logit_bias", dict(request.sampling.logit_bias)), ("stop_token_ids", request.stop_tokens)):
        if ids:
            seen.append(reader.base.fingerprint)
            if seen[-1] != seen[0]:
                raise invalid(field, f"holds token ids, which mean other text to backend `{name}`. Name the class")
            if max(ids) >= reader.vocab_size:
                raise invalid(field, f"holds {max(ids)}, and the model's token ids are 0 to {reader.vocab_size - 1}")


def _with_logprobs_checked(request: GenerateRequest, classified: ClassifiedRequest) -> ClassifiedRequest:
    """An observed request is not refused for what its reply could come to. The reply ends at the limit instead."""
    if (top := request.sampling.logprobs) is None:
        return classified
    tokens = max(
        candidate.sequences * candidate.max_tokens + _echoed_tokens(request, candidate)
        for candidate in (classified.primary, *classified.routes)
        if candidate is not None
    )
    if (asked := tokens * (1 + top)) <= MAX_LOGPROBS:
        return classified
    advice = "Lower it, `max_tokens` or the number of choices"
    error = invalid("logprobs", f"could come to {asked} entries, and a reply holds {MAX_LOGPROBS}. {advice}")
    if not classified.is_observed:
        raise error
    return noting(classified, error)


def _longest_reply(request: GenerateRequest, classified: ClassifiedRequest) -> int:
    """The tokens at which each reply of an observed request has all the logprobs that it may. Raises RefusedError."""
    if (top := request.sampling.logprobs) is None or not classified.is_observed:
        return sys.maxsize
    tokens = MAX_LOGPROBS // (1 + top)
    if (most := min((tokens - _echoed_tokens(request, each)) // each.sequences for each in classified.unchanged)) < 1:
        raise invalid("logprobs", f"of the echoed prompts alone fill the {MAX_LOGPROBS} that a reply holds. Lower it")
    return most


def _echoed_tokens(request: GenerateRequest, candidate: BackendCandidate) -> int:
    return request.echo * request.params.n * candidate.prompt_tokens
