"""Finds out, with a few small requests, what a server is and how it must be asked. They also warm it up."""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import aiohttp

from kvgate.lab.load import BenchError
from kvgate.lab.load.client.keys import contract_keys
from kvgate.lab.load.client.prompts import Dialect
from kvgate.lab.load.client.reply import Reply, read_at_most
from kvgate.lab.load.client.target import Target, bearing
from kvgate.lab.traffic import Arrival

_DIALECTS = (Dialect(), Dialect(chat=True), Dialect(chat=True, ignore_eos=False))
_NOT_UNDERSTOOD = (400, 404, 405, 415, 422, 500, 501)
_SHORT, _LONGER = 4, 12  # tokens or words
_MAX_CALLERS_TRIED = 4
_MAX_PAGE_BYTES = 16 << 20
_PAGE_TIMEOUT = aiohttp.ClientTimeout(total=10)


async def survey(target: Target, arrivals: Iterable[Arrival]) -> Target:
    """The target with its keys, model and dialect filled in. Raises BenchError."""
    callers = dict.fromkeys((arrival.tenant, arrival.traffic_class, arrival.structured) for arrival in arrivals)
    if not callers:
        raise BenchError("the traffic has no request at this --rate and within these --seconds")
    target = await _identify(target, list(dict.fromkeys(tenant for tenant, *_ in callers)))
    errors = []
    # Several, since a recorded trace may open with a caller whom the contract rejects.
    for tenant, traffic_class, structured in list(callers)[:_MAX_CALLERS_TRIED]:
        probe = Arrival(0, _SHORT, 1, traffic_class=traffic_class, tenant=tenant, structured=structured)
        for dialect in _DIALECTS:
            candidate = replace(target, dialect=dialect)
            reply = await candidate.send(probe, secrets.token_hex(8), 0)
            if reply.error is None:
                return await _count_words(candidate, probe, reply) if dialect.chat else candidate
            errors.append(target.quote(reply))
            if reply.status not in _NOT_UNDERSTOOD:
                break
        if reply.status is None:
            break
    advice = " Name the key's variable with --key." if reply.status == 401 else ""
    said = " Then ".join(list(dict.fromkeys(errors))[:2])
    raise BenchError(f"{target.url} did not serve a first, small request. It gave {said}{advice}")


async def fetch(session: aiohttp.ClientSession, url: str, headers: Mapping[str, str]) -> tuple[int, bytes]:
    """Raises BenchError."""
    try:
        async with session.get(url, headers=headers, allow_redirects=False, timeout=_PAGE_TIMEOUT) as response:
            return response.status, await read_at_most(response, _MAX_PAGE_BYTES)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise BenchError(f"cannot reach {url}: {str(error) or 'it does not answer'}") from None


async def answers(target: Target) -> bool:
    try:
        await fetch(target.session, f"{target.url}/models", {})
    except BenchError:
        return False
    return True


async def _identify(target: Target, tenants: list[str | None]) -> Target:
    headers = bearing(target.key_of(tenants[0]))
    status, page = await fetch(target.session, f"{target.url}/models", headers)
    model, error = _first_model_and_error(page)
    if model.get("owned_by") == "kvgate" or "rule" in error:
        # The contract's keys go to a kvgate alone: no other server has any use for them.
        keyless = [tenant for tenant in tenants if tenant is not None and not target.key_of(tenant)]
        keys = contract_keys(target.contract, keyless) if target.contract.identity == "keys" else {}
        return replace(target, is_kvgate=True, keys={**target.keys, **keys})
    if target.model or isinstance(model.get("id"), str):
        return replace(target, model=target.model or model["id"], hangs_up=model.get("owned_by") == "llamacpp")
    advice = "Name the key's variable with --key" if status in (401, 403) else "Check --url, or name one with --model"
    raise BenchError(f"{target.url}/models gave HTTP {status} and no model. {advice}")


def _first_model_and_error(page: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        body = json.loads(page)
        return dict((body.get("data") or [{}])[0]), dict(body.get("error") or {})
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
        return {}, {}


async def _count_words(target: Target, probe: Arrival, short: Reply) -> Target:
    """Two prompts give the tokens of a word and those of the chat template. Without counts, a word is a token."""
    longer = await target.send(replace(probe, prompt_tokens=_LONGER), secrets.token_hex(8), 0)
    if not short.prompt_tokens or (longer.prompt_tokens or 0) <= short.prompt_tokens:
        return target
    per_word = ((longer.prompt_tokens or 0) - short.prompt_tokens) / (_LONGER - _SHORT)
    template = short.prompt_tokens - _SHORT * per_word
    return replace(target, dialect=replace(target.dialect, tokens_per_word=per_word, template_tokens=template))
