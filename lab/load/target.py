"""The server under test: its API keys, a probe of how it must be called, and how an arrival is sent to it."""

import json
import math
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from kvgate.gateway.config.secret import read_secret
from kvgate.gateway.errors import StartError
from kvgate.lab import LabError
from kvgate.lab.load.client import ChatHistory, ObservedReply, RequestStyle, Timeouts, read_at_most, send_request
from kvgate.lab.load.judge import Classifier, max_tokens_of
from kvgate.lab.traffic import Arrival
from kvgate.policies.contract.diagnostics import printable, quote
from kvgate.policies.contract.model import Contract, KeySource

SILENCE_S = 120.0  # on top of what the class allows
_MAX_QUOTED_CHARS = 300
_IDLE_CONNECTION_S = 2.0  # servers close theirs after 5 s, and a request sent just then would fail

Keys = Mapping[str | None, str]  # by tenant; None has the key of every other

_Caller = tuple[str | None, str | None, bool]  # a tenant, a class, and whether it asks for a format

_CHAT_STYLES = (RequestStyle(chat=True), RequestStyle(chat=True, ignore_eos=False))
_STYLES = (RequestStyle(), *_CHAT_STYLES)
_NO_HISTORY = ChatHistory()
_NOT_UNDERSTOOD = (400, 404, 405, 415, 422, 500, 501)
_SHORT, _LONGER = 4, 12  # tokens or words
_MAX_CALLERS_TRIED = 4
_MAX_PAGE_BYTES = 16 << 20
_PAGE_TIMEOUT = aiohttp.ClientTimeout(total=10)


def base_url(text: str) -> str:
    """An OpenAI client's base URL. A bare address gets /v1. Raises LabError."""
    try:
        url = urlsplit(text.strip())
        is_usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_usable = False
    if not is_usable or url.query or url.fragment:
        raise LabError("--url takes a base URL with no query, such as http://127.0.0.1:8000/v1")
    if "@" in url.netloc:
        raise LabError("--url must not hold a password; name the key's variable with --key")
    return url._replace(path=url.path.rstrip("/") or "/v1").geturl()


def open_session() -> aiohttp.ClientSession:
    """A session with no limit on connections, since a request that waited for one would close the loop."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_CONNECTION_S)
    return aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
    )


def bearer_header(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


@dataclass(frozen=True, slots=True)
class ServerUnderTest:
    """A server, and all that is needed to send it a request."""

    session: aiohttp.ClientSession
    url: str
    classifier: Classifier
    keys: Keys = field(repr=False)
    model: str | None = None  # None: each request's own, or none
    is_kvgate: bool = False
    hangs_up: bool = False  # after each stream, unannounced, so a request sent on that connection would be lost
    style: RequestStyle = field(default_factory=RequestStyle)
    session_style: RequestStyle = _CHAT_STYLES[0]  # a reply comes as text, so it cannot join a prompt of token ids

    def key_of(self, tenant: str | None) -> str | None:
        return self.keys.get(tenant) or self.keys.get(None)

    async def send(self, arrival: Arrival, salt: str, serial: int, history: ChatHistory = _NO_HISTORY) -> ObservedReply:
        style = self.session_style if arrival.script else self.style
        traffic_class = self.classifier.class_of(arrival)
        body = style.body(arrival, max_tokens_of(arrival, traffic_class), salt, serial, history)
        if model := self.model or arrival.model:
            body["model"] = model
        stated = {
            "x-tenant-id": arrival.tenant,
            "x-tenant-plan": arrival.plan,
            "x-traffic-class": arrival.traffic_class,
            "x-session-id": arrival.session and f"{salt}-{arrival.session}",
            "x-priority": None if arrival.priority is None else arrival.priority.name.lower(),
            "x-deadline-ms": None if arrival.deadline_ms is None else f"{arrival.deadline_ms:f}",
        }
        headers = {name: printable(value) for name, value in stated.items() if value}
        headers |= {"content-type": "application/json", **bearer_header(self.key_of(arrival.tenant))}
        if self.hangs_up:
            headers["connection"] = "close"
        timeouts = Timeouts(
            SILENCE_S + max(traffic_class.p95_ttft_ms or 0, traffic_class.max_queue_ms or 0) / 1000,
            math.inf if arrival.timeout_s is None else arrival.timeout_s,
            math.inf if arrival.leaves_after_s is None else arrival.leaves_after_s,
        )
        sequences = arrival.n if style.chat else arrival.sequences  # a chat has one prompt
        return await send_request(self.session, f"{self.url}/{style.route}", headers, body, timeouts, sequences)

    def quote(self, reply: ObservedReply) -> str:
        """An error in the server's words, which may well repeat the key that it was sent."""
        message = reply.message
        for key in self.keys.values():
            message = message.replace(key, "***")
        message = " ".join(message.split())
        return printable(f"{reply.error}: {message[:_MAX_QUOTED_CHARS]}{'...' * (len(message) > _MAX_QUOTED_CHARS)}")


async def probe_server(target: ServerUnderTest, arrivals: Iterable[Arrival]) -> ServerUnderTest:
    """Finds the server's kind, keys, model and styles with a few small requests. Raises LabError."""
    seen = dict.fromkeys(((a.tenant, a.traffic_class, a.structured), a.script is not None) for a in arrivals)
    if not seen:
        raise LabError("the traffic has no request at this --rate and within these --seconds")
    target = await _identify(target, list(dict.fromkeys(tenant for (tenant, *_), _ in seen)))
    if callers := [caller for caller, is_session in seen if not is_session]:
        target = replace(target, style=await _find_style(target, callers, _STYLES))
    if callers := [caller for caller, is_session in seen if is_session]:
        style = await _find_style(target, callers, _CHAT_STYLES, has_turns=True)
        target = replace(target, session_style=style)
    return target


async def _find_style(
    target: ServerUnderTest,
    callers: Sequence[_Caller],
    styles: Sequence[RequestStyle],
    *,
    has_turns: bool = False,
) -> RequestStyle:
    errors = []
    # Several, since a recorded trace may open with a caller whom the contract rejects.
    for tenant, traffic_class, structured in callers[:_MAX_CALLERS_TRIED]:
        probe = Arrival(0, _SHORT, 1, traffic_class=traffic_class, tenant=tenant, structured=structured)
        for style in styles:
            candidate = replace(target, style=style)
            reply = await candidate.send(probe, secrets.token_hex(8), 0)
            if reply.error is None:
                return await _count_words(candidate, probe, reply, has_turns) if style.chat else style
            errors.append(target.quote(reply))
            if reply.status not in _NOT_UNDERSTOOD:
                break
        if reply.status is None:
            break
    advice = " Name the key's variable with --key." if reply.status == 401 else ""
    said = " Then ".join(list(dict.fromkeys(errors))[:2])
    what = "chat, and sessions are played as chats" if has_turns else "request"
    raise LabError(f"{target.url} did not serve a first, small {what}. It gave {said}{advice}")


async def fetch(session: aiohttp.ClientSession, url: str, headers: Mapping[str, str]) -> tuple[int, bytes]:
    """Raises LabError."""
    try:
        async with session.get(url, headers=headers, allow_redirects=False, timeout=_PAGE_TIMEOUT) as response:
            return response.status, await read_at_most(response, _MAX_PAGE_BYTES)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise LabError(f"cannot reach {url}: {str(error) or 'it does not answer'}") from None


async def is_reachable(target: ServerUnderTest) -> bool:
    try:
        await fetch(target.session, f"{target.url}/models", {})
    except LabError:
        return False
    return True


async def _identify(target: ServerUnderTest, tenants: list[str | None]) -> ServerUnderTest:
    headers = bearer_header(target.key_of(tenants[0]))
    status, page = await fetch(target.session, f"{target.url}/models", headers)
    model, error = _first_model_and_error(page)
    if model.get("owned_by") == "kvgate" or "rule" in error:
        # The contract's keys go to a kvgate alone: no other server has any use for them.
        keyless = [tenant for tenant in tenants if tenant is not None and not target.key_of(tenant)]
        contract = target.classifier.contract
        keys = _contract_keys(contract, keyless) if contract.identity == "keys" else {}
        return replace(target, is_kvgate=True, keys={**target.keys, **keys})
    if target.model or isinstance(model.get("id"), str):
        return replace(target, model=target.model or model["id"], hangs_up=model.get("owned_by") == "llamacpp")
    advice = "Name the key's variable with --key" if status in (401, 403) else "Check --url, or name one with --model"
    raise LabError(f"{target.url}/models gave HTTP {status} and no model. {advice}")


def _first_model_and_error(page: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        body = json.loads(page)
        return dict((body.get("data") or [{}])[0]), dict(body.get("error") or {})
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
        return {}, {}


async def _count_words(target: ServerUnderTest, probe: Arrival, short: ObservedReply, has_turns: bool) -> RequestStyle:
    """Two prompts give the tokens of a word and those of the chat template, and a third those of a later turn.

    Without counts, a word is a token.
    """
    longer = await target.send(replace(probe, prompt_tokens=_LONGER), secrets.token_hex(8), 0)
    if not short.prompt_tokens or (longer.prompt_tokens or 0) <= short.prompt_tokens:
        return target.style
    per_word = ((longer.prompt_tokens or 0) - short.prompt_tokens) / (_LONGER - _SHORT)
    style = replace(target.style, tokens_per_word=per_word, template_tokens=short.prompt_tokens - _SHORT * per_word)
    if not has_turns:
        return style
    [asked] = target.style.messages(probe, secrets.token_hex(8), 0, _NO_HISTORY)
    history = ChatHistory((asked, {**asked, "role": "assistant"}))
    counted = (await target.send(probe, secrets.token_hex(8), 0, history)).prompt_tokens or 0
    return replace(style, turn_template_tokens=max(0, counted - short.prompt_tokens - 2 * _SHORT * per_word))


def stated_keys(options: Sequence[str]) -> dict[str | None, str]:
    """The keys of `--key [TENANT=]VARIABLE`. No message repeats the option, in case it is the key itself."""
    keys: dict[str | None, str] = {}
    for option in options:
        tenant, _, variable = option.rpartition("=")
        if (tenant or None) in keys:
            raise LabError("--key is given twice for one tenant")
        if variable not in os.environ:
            raise LabError(
                "--key takes the name of an environment variable that holds the key, and that one is not set"
            )
        keys[tenant or None] = read_key(KeySource("env", variable))
    return keys


def _contract_keys(contract: Contract, tenants: Iterable[str]) -> dict[str | None, str]:
    """For each tenant, the first of its keys that can be read here."""
    keys: dict[str | None, str] = {}
    for name in tenants:
        sources = contract.tenants[name].api_keys if name in contract.tenants else ()
        if (source := next(filter(_is_readable, sources), None)) is None:
            raise LabError(
                f"the server wants API keys, and the contract has none for tenant {quote(name)} that can be read here. "
                f"Put one in an environment variable, and add --key {name}=VARIABLE"
            )
        keys[name] = read_key(source)
    return keys


def read_key(source: KeySource) -> str:
    try:
        return read_secret(source).reveal()
    except StartError as error:
        raise LabError(str(error)) from None


def _is_readable(source: KeySource) -> bool:
    if source.kind == "env":
        return source.value in os.environ
    return source.kind == "file" and os.access(source.value, os.R_OK)
