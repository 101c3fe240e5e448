"""From a backend's `urls` to its replicas' addresses."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence

from yarl import URL

from kvgate.gateway.backends.upstream.wire.link import Address

log = logging.getLogger(__name__)

DNS_PREFIX = "dns+"
MAX_ADDRESSES = 1024  # of one name
_LOOKUP_TIMEOUT_S = 5.0

Resolver = Callable[[str], Awaitable[Sequence[str]]]  # raises OSError


async def resolve_by_system(host: str) -> list[str]:
    """IPv4 if it has any, since a server with both would count as two."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in [entry for entry in found if entry[0] == socket.AF_INET] or found]


class Discovery:
    def __init__(self, resolve: Resolver) -> None:
        self.failures: dict[str, str] = {}  # by URL
        self._resolve = resolve
        self._known: dict[str, list[Address]] = {}

    async def addresses(self, urls: Sequence[str]) -> dict[str, Address]:
        """By the replica's name. A name that cannot be looked up keeps its last addresses, and health decides."""
        self._known = dict(zip(urls, await asyncio.gather(*map(self._expand, urls)), strict=True))
        self.failures = {url: cause for url, cause in self.failures.items() if url in urls}
        return {address.url: address for addresses in self._known.values() for address in addresses}

    async def _expand(self, written: str) -> list[Address]:
        url = URL(written.removeprefix(DNS_PREFIX).rstrip("/"))
        if not written.startswith(DNS_PREFIX):
            return [Address(str(url))]
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S):
                hosts = sorted(set(await self._resolve(url.raw_host or "")))
            if len(hosts) > MAX_ADDRESSES:
                raise OSError(0, f"it has more than {MAX_ADDRESSES} addresses")
        except (OSError, UnicodeError) as error:
            if written not in self.failures:
                log.warning("cannot look up %s: %s", url.host, error or "no answer")
            self.failures[written] = f"cannot look up {url.host}"
            return self._known.get(written, [])
        self.failures.pop(written, None)
        return [Address(str(url.with_host(host)), url.raw_authority) for host in hosts]
