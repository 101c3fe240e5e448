"""Access control: operators' keys, and web pages only where the contract lets them in.

A browser will call any address for a page, this machine's loopback included. It names the page in `Origin` if the
address is another site's. A page can avoid that by pointing its own name at the address, which then shows in `Host`.
"""

import hmac
import os
import re
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvgate.gateway.config.policy import key_digest
from kvgate.gateway.http.anthropic import errors_for
from kvgate.gateway.http.headers import peek_header, read_headers
from kvgate.gateway.requests.lifecycle import new_request_id
from kvgate.gateway.requests.preprocess import bearer_key
from kvgate.gateway.service import Gateway
from kvgate.policies.contract.model import Contract, KeySource
from kvgate.policies.decisions import Decision, Reason, RefusedError, Ruling, quoted

ADMIN_KEY = "KVGATE_ADMIN_KEY"
METRICS_KEY = "KVGATE_METRICS_KEY"
_PROXY_HEADERS = {"forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"}
_PORT = re.compile(r":[0-9]*$")
_PREFLIGHT_LASTS_S = 600
_GRANT_OF_QUESTION = {
    b"access-control-request-method": b"access-control-allow-methods",
    b"access-control-request-headers": b"access-control-allow-headers",
    b"access-control-request-private-network": b"access-control-allow-private-network",
}


class OperatorKeys:
    """The keys that open some operator routes, read from the environment variables of these names."""

    def __init__(self, *names: str, public_bind: bool) -> None:
        """Raises StartError for a key that is set but unusable."""
        self._digests = {name: key_digest(KeySource("env", name)) for name in names if name in os.environ}
        self.need_no_key = not (public_bind or self._digests)

    def check(self, scope: Scope) -> None:
        """Raises RefusedError unless the request bears one of the keys, or none is set and it came from this host."""
        if self._digests:
            offered = sha256((bearer_key(read_headers(scope)) or "").encode(errors="surrogateescape")).hexdigest()
            if not any(hmac.compare_digest(offered, digest) for digest in self._digests.values()):
                raise _closed(f"Send `Authorization: Bearer` with {' or '.join(self._digests)}")
        elif not (self.need_no_key and is_loopback((scope.get("server") or [""])[0])):
            raise _closed(f"Off loopback, it is closed until the server has {ADMIN_KEY} set")
        elif not _PROXY_HEADERS.isdisjoint(read_headers(scope)):  # a proxy on this host may be serving anyone
            raise _closed(f"Through a proxy, it is closed until the server has {ADMIN_KEY} set")


def _closed(advice: str) -> RefusedError:
    return RefusedError(Reason.INVALID_API_KEY, f"This is an operator route. {advice}.")


@dataclass(frozen=True, slots=True)
class CrossOrigin:
    """CORS middleware. It refuses another site's page, or answers its preflight and lets it read replies."""

    app: ASGIApp
    gateway: Gateway

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        origin = peek_header(scope, b"origin") if scope["type"] == "http" else ""
        # The scheme is left out, since a proxy may have ended TLS.
        if not origin or origin.partition("://")[2] == (peek_header(scope, b"host") or None):
            return self.app(scope, receive, send)
        if {origin, "*"}.isdisjoint(self.gateway.policy.contract.cors_origins):
            message = f"Pages from {quoted(origin)} may not call this service, since `cors.origins` does not list it."
            ruling = Ruling(Decision.REFUSE, Reason.ORIGIN_NOT_ALLOWED, "cors.origins", message)
            response = errors_for(scope).refusal(ruling)
            response.headers["x-request-id"] = new_request_id()
            return response(scope, receive, send)
        return self._admit(origin, scope, receive, send)

    async def _admit(self, origin: str, scope: Scope, receive: Receive, send: Send) -> None:
        grant = [(b"access-control-allow-origin", origin.encode("latin-1")), (b"vary", b"Origin")]

        async def send_readable(message: Message) -> None:
            if message["type"] == "http.response.start":
                exposed = b"access-control-expose-headers", b", ".join(name for name, _ in message["headers"])
                message = {**message, "headers": [*message["headers"], *grant, exposed]}
            await send(message)

        if scope["method"] == "OPTIONS" and peek_header(scope, b"access-control-request-method"):
            grant += [(_GRANT_OF_QUESTION[name], what) for name, what in scope["headers"] if name in _GRANT_OF_QUESTION]
            grant.append((b"access-control-max-age", b"%d" % _PREFLIGHT_LASTS_S))
            await send({"type": "http.response.start", "status": 204, "headers": grant})
            await send({"type": "http.response.body"})
        else:
            await self.app(scope, receive, send_readable)


def foreign_host(contract: Contract, scope: Scope) -> Ruling | None:
    """The refusal of a request whose `Host` is a name that anyone's DNS could have pointed here."""
    host = peek_header(scope, b"host")
    if _is_own_host(host, (scope.get("server") or [""])[0], contract.allowed_hosts):
        return None
    message = (
        f"This route needs no key, so it does not answer to the host {quoted(host)}. "
        "Call it by its address, or ask its operator to add the name to `allowed_hosts`."
    )
    return Ruling(Decision.REFUSE, Reason.HOST_NOT_ALLOWED, "allowed_hosts", message)


@lru_cache(maxsize=16)
def _is_own_host(host: str, server: str, allowed: tuple[str, ...]) -> bool:
    name = _PORT.sub("", host).removesuffix(".")
    if name in ("", "localhost", server) or name.endswith(".localhost"):
        return True
    return not {host, name, "*"}.isdisjoint(allowed) or _address(name.removeprefix("[").removesuffix("]")) is not None


def is_loopback(host: str) -> bool:
    """False for a name: only an address can be judged."""
    address = _address(host)
    return address is not None and (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None
