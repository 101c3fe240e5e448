"""What a running server is, as GET requests tell it. None of them runs the model, or has a router load one."""

import ipaddress
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote as url_quote

from yarl import URL

from kvgate.gateway.backends.upstream.client import Address, UpstreamClient
from kvgate.gateway.backends.upstream.connections import ConnectionPool
from kvgate.gateway.backends.upstream.dialects import DIALECTS
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from kvgate.gateway.backends.upstream.server_info import ServerInfo, read_server_info
from kvgate.gateway.config.secret import Secret
from kvgate.lab import LabError
from kvgate.policies.contract.diagnostics import nearest, quote
from kvgate.policies.contract.model import Task, UpstreamKind

TIMEOUT_S = 10.0
_LISTED_MODELS = 20
_OWNERS = {"llamacpp": UpstreamKind.LLAMA_CPP} | {kind.value: kind for kind in UpstreamKind}
_ROUTE = re.compile(r"/(chat/completions|completions|responses|messages|embeddings|rerank|models|health|props)$")
_WINDOW_KEYS = ("max_model_len", "context_length", "context_window", "max_context_length")  # as hosted APIs name it
_TASK_ROUTES = {Task.GENERATE: "chat/completions", Task.EMBED: "embeddings", Task.RERANK: "rerank"}
_ENCODER_VOCABULARIES = (3, 4)  # llama.cpp's numbers for WordPiece and Unigram
_MISSHAPEN = (ValueError, TypeError, LookupError, RecursionError)

Card = dict[str, Any]


@dataclass(frozen=True, slots=True)
class DiscoveredServer:
    """A server and one of its models. None is what it does not tell."""

    url: str
    kind: UpstreamKind
    model: str
    task: Task
    context_tokens: int | None
    slots: int | None
    kv_tokens: int | None
    checkpoints: tuple[str, ...]  # its names for where the model came from
    adapters: tuple[str, ...]
    has_other_models: bool
    is_router: bool  # a llama.cpp router tells a gateway nothing of its models' sizes


class _RoutedClient(UpstreamClient):
    """Asks a llama.cpp router about one model."""

    async def get(self, path: str, timeout_s: float) -> bytes:
        return await super().get(f"{path}?autoload=false&model={url_quote(self.model, safe='')}", timeout_s)


async def discover(pasted: str, key: Secret | None, model: str | None, task: Task | None) -> DiscoveredServer:
    """`model` and `task` are the user's word, where the server leaves a choice. Raises LabError."""
    bases = base_urls(pasted)
    async with ConnectionPool() as connections:
        try:
            url, cards = await _find_listing(connections, bases, key, model)
            client = _client(connections, url, key)
            kind = await _kind_of(client, cards) if url.endswith("/v1") else UpstreamKind.OPENAI
            if not await _shows_health(client, kind):  # a proxy passes only /v1, so the rest is of no use
                kind = UpstreamKind.OPENAI
            is_router = kind is UpstreamKind.LLAMA_CPP and await _is_router(client)
        except UpstreamError as error:
            raise LabError(_explained(error, bases[0], key)) from None
        own = [card for card in cards if not card.get("parent")] or cards  # the rest are adapters
        card = _chosen(own, kind, model)
        name = card["id"]
        client = (_RoutedClient if is_router else UpstreamClient)(connections, Address(url), name, DIALECTS[kind], key)
        info = await read_server_info(client, kind, TIMEOUT_S)
        task = task or await _task_of(client, kind, card, info)
    stated = (value for key in _WINDOW_KEYS if type(value := card.get(key)) is int and value > 1)
    sources = (name, card.get("root"), *info.weights.values())
    return DiscoveredServer(
        url,
        kind,
        name,
        task,
        info.context_tokens or next(stated, None),
        info.sequences,
        info.kv_tokens,
        tuple(dict.fromkeys(source for source in sources if isinstance(source, str))),
        tuple(each["id"] for each in cards if each.get("parent") == name and each is not card),
        len(own) > 1 and kind is not UpstreamKind.KVGATE,
        is_router,
    )


def base_urls(pasted: str) -> list[str]:
    """The base URLs that an address may stand for, the likeliest first. Raises LabError."""
    text = pasted.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme not in ("http", "https") or not url.host or url.port == 0:
            raise ValueError
    except ValueError:
        raise LabError("--upstream takes a server's address, such as http://127.0.0.1:8080") from None
    if url.user or url.password or url.query_string:  # so it is not repeated
        raise LabError("the URL must have no password or query. Name a key's variable with --api-key-env")
    if "://" not in text and (url.explicit_port == 443 or (url.explicit_port is None and _is_public_name(url.host))):
        url = url.with_scheme("https")
    if url.host == "0.0.0.0":  # as a server prints it
        url = url.with_host("127.0.0.1")
    path = _ROUTE.sub("", url.raw_path.rstrip("/"))
    base = f"{url.origin()}{path}"
    return [base] if path.endswith("/v1") else [f"{base}/v1", base]


def _is_public_name(host: str) -> bool:
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return False
    return "." in host


def _client(connections: ConnectionPool, url: str, key: Secret | None) -> UpstreamClient:
    return UpstreamClient(connections, Address(url), "", DIALECTS[UpstreamKind.OPENAI], key)


async def _find_listing(
    connections: ConnectionPool, bases: list[str], key: Secret | None, model: str | None
) -> tuple[str, list[Card]]:
    for url in bases:
        try:
            listing = json.loads(await _client(connections, url, key).get("models", TIMEOUT_S))
            cards = listing if isinstance(listing, list) else listing["data"] or []
            if all(isinstance(card["id"], str) for card in cards):
                return url, cards
        except UpstreamError as error:
            if error.status not in (404, 405):
                raise
        except _MISSHAPEN:
            continue
    if model is None:
        raise LabError(
            f"{bases[0]}/models is no list of models. Give the base URL that an OpenAI client would use. "
            "If this is it, and the API has no such list, name the model with --model"
        )
    return bases[0], []


async def _kind_of(client: UpstreamClient, cards: list[Card]) -> UpstreamKind:
    if cards and (kind := _OWNERS.get(str(cards[0].get("owned_by")))):
        return kind
    with suppress(UpstreamError):
        if found := re.search(rb"^(vllm|sglang|llamacpp):", await client.get("/metrics", TIMEOUT_S), re.MULTILINE):
            return _OWNERS[found[1].decode()]
    return UpstreamKind.OPENAI


async def _shows_health(client: UpstreamClient, kind: UpstreamKind) -> bool:
    try:
        await client.get(DIALECTS[kind].health_path, TIMEOUT_S)
    except UpstreamError as error:
        if error.status not in (404, 405):
            raise
        return False
    return True


async def _is_router(client: UpstreamClient) -> bool:
    """llama.cpp lists its models to anyone, so this is also where it asks for its key."""
    try:
        return bool(json.loads(await client.get("/props", TIMEOUT_S))["role"] == "router")
    except UpstreamError as error:
        if error.status != 404:
            raise
    except _MISSHAPEN:
        pass
    return False


def _chosen(cards: list[Card], kind: UpstreamKind, model: str | None) -> Card:
    by_name = {card["id"]: card for card in cards}
    if model in by_name:
        return by_name[model]
    if model is None and (len(by_name) == 1 or (cards and kind is UpstreamKind.KVGATE)):  # it lists its classes too
        return cards[0]
    if not cards:
        if model is None:
            raise LabError("the server lists no model. Load one, or name it with --model")
        return {"id": model}
    more = f" and {len(by_name) - _LISTED_MODELS} more" if len(by_name) > _LISTED_MODELS else ""
    listed = ", ".join(list(by_name)[:_LISTED_MODELS]) + more
    if model is None:
        raise LabError(f"the server has {len(by_name)} models. Choose one with --model: {listed}")
    hint = f"Did you mean {near}?" if (near := nearest(model, by_name)) else f"It has {listed}"
    raise LabError(f"the server has no model {quote(model)}. {hint}")


async def _task_of(client: UpstreamClient, kind: UpstreamKind, card: Card, info: ServerInfo) -> Task:
    """No server states it in one way, and llama.cpp not at all, so the last word is the model's name."""
    names = " ".join(re.split(r"[/\\]", name)[-1] for name in (card["id"], *info.weights.values())).lower()
    pools = "embed" in names or "rerank" in names
    with suppress(UpstreamError, *_MISSHAPEN):
        if kind is UpstreamKind.LLAMA_CPP:
            pools |= card["meta"]["vocab_type"] in _ENCODER_VOCABULARIES
        elif kind is UpstreamKind.SGLANG:
            pools = not json.loads(await client.get("/get_model_info", TIMEOUT_S))["is_generation"]
        elif kind is UpstreamKind.VLLM:  # it has only the routes that its model can serve
            tasks = [task for task, path in _TASK_ROUTES.items() if await _has_route(client, path)]
            if len(tasks) == 1:
                return tasks[0]
            pools |= bool(tasks) and Task.GENERATE not in tasks
    return Task.GENERATE if not pools else Task.RERANK if re.search("rerank|marco", names) else Task.EMBED


async def _has_route(client: UpstreamClient, path: str) -> bool:
    try:
        await client.get(path, TIMEOUT_S)
    except UpstreamError as error:
        return error.status == 405
    return False


def _explained(error: UpstreamError, url: str, key: Secret | None) -> str:
    if error.status in (401, 403) and key is None:
        return f"{url} needs a key. Put it in an environment variable, and name that with --api-key-env NAME"
    if error.status in (401, 403):
        return f"{url} refused the key of --api-key-env: {error.in_full}"
    if error.fault is FailureKind.BUSY:
        return f"{url} is not ready, and may still be loading its model: {error.in_full}. Try again when it is"
    if error.status is None:
        return f"{url}: {error.in_full}. Check that the server is running, and its port and scheme"
    if 300 <= error.status < 400:
        return f"{url} redirects, and a gateway follows no redirect. Give the address that it leads to"
    return f"{url} did not say what it is: {error.in_full}"
