"""The server under test, and how an arrival becomes a request to it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp

from kvgate.lab.load import BenchError
from kvgate.lab.load.client.prompts import Dialect
from kvgate.lab.load.client.reply import Patience, Reply, exchange
from kvgate.lab.load.judge import class_of, max_tokens_of
from kvgate.lab.traffic import Arrival
from kvgate.policies.contract.diagnostics import printable
from kvgate.policies.contract.model import Contract

SILENCE_S = 120.0  # on top of what the class allows
_MAX_QUOTED_CHARS = 300
_IDLE_CONNECTION_S = 2.0  # servers close theirs after 5 s, and a request sent just then would fail

Keys = Mapping[str | None, str]  # by tenant; None has the key of every other


def base_url(text: str) -> str:
    """An OpenAI client's base URL. A bare address gets /v1. Raises BenchError."""
    try:
        url = urlsplit(text.strip())
        is_usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_usable = False
    if not is_usable or url.query or url.fragment:
        raise BenchError("--url takes a base URL with no query, such as http://127.0.0.1:8000/v1")
    if "@" in url.netloc:
        raise BenchError("--url must not hold a password; name the key's variable with --key")
    return url._replace(path=url.path.rstrip("/") or "/v1").geturl()


def open_session() -> aiohttp.ClientSession:
    """With no limit on connections, since a request that waited for one would close the loop."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_CONNECTION_S)
    return aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
    )


def bearing(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


@dataclass(frozen=True, slots=True)
class Target:
    session: aiohttp.ClientSession
    url: str
    contract: Contract
    keys: Keys = field(repr=False)
    model: str | None = None  # None: each request's own, or none
    is_kvgate: bool = False
    hangs_up: bool = False  # after each stream, unannounced, so a request sent on that connection would be lost
    dialect: Dialect = field(default_factory=Dialect)

    def key_of(self, tenant: str | None) -> str | None:
        return self.keys.get(tenant) or self.keys.get(None)

    async def send(self, arrival: Arrival, salt: str, serial: int) -> Reply:
        traffic_class = class_of(self.contract, arrival)
        body = self.dialect.body(arrival, max_tokens_of(arrival, traffic_class), salt, serial)
        if model := self.model or arrival.model:
            body["model"] = model
        facts = {
            "x-tenant-id": arrival.tenant,
            "x-traffic-class": arrival.traffic_class,
            "x-priority": None if arrival.priority is None else arrival.priority.name.lower(),
            "x-deadline-ms": None if arrival.deadline_ms is None else f"{arrival.deadline_ms:f}",
        }
        headers = {name: printable(value) for name, value in facts.items() if value}
        headers |= {"content-type": "application/json", **bearing(self.key_of(arrival.tenant))}
        if self.hangs_up:
            headers["connection"] = "close"
        patience = Patience(
            SILENCE_S + max(traffic_class.p95_ttft_ms or 0, traffic_class.max_queue_ms or 0) / 1000,
            math.inf if arrival.timeout_s is None else arrival.timeout_s,
            math.inf if arrival.leaves_after_s is None else arrival.leaves_after_s,
        )
        sequences = arrival.n if self.dialect.chat else arrival.sequences  # a chat has one prompt
        return await exchange(self.session, f"{self.url}/{self.dialect.route}", headers, body, patience, sequences)

    def quote(self, reply: Reply) -> str:
        """An error in the server's words, which may well repeat the key that it was sent."""
        message = reply.message
        for key in self.keys.values():
            message = message.replace(key, "***")
        message = " ".join(message.split())
        return printable(f"{reply.error}: {message[:_MAX_QUOTED_CHARS]}{'...' * (len(message) > _MAX_QUOTED_CHARS)}")
