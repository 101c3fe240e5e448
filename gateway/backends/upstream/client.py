"""HTTP to one server. Every way in which it can fail is an UpstreamError, and every exit closes the request."""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar
from urllib.parse import unquote

from yarl import URL

from kvgate.gateway.backends.upstream.connections import ConnectionPool, Endpoint, UpstreamConnection
from kvgate.gateway.backends.upstream.dialects import Dialect
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError, error_of_reply
from kvgate.gateway.backends.upstream.request import UpstreamRequest, body_of
from kvgate.gateway.config.secret import Secret
from kvgate.gateway.generation import Chat, offered_tools

log = logging.getLogger(__name__)

_TRAILER_TIMEOUT_S = 1.0
_MAX_ERROR_BYTES = 16 << 10
_MAX_PAGE_BYTES = 16 << 20
_STREAM_OPTIONS = re.compile("stream_options|include_usage|continuous_usage_stats")
_COMMON_HEADERS = "User-Agent: kvgate\r\nAccept: */*\r\nAccept-Encoding: identity\r\nContent-Type: application/json\r\n"

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Address:
    """A replica's URL."""

    url: str  # the base, as an OpenAI client is given it
    authority: str | None = None  # the name and port behind it, where `url` has one of that name's addresses


class UpstreamClient:
    """The HTTP client of one replica."""

    def __init__(
        self, connections: ConnectionPool, address: Address, model: str, dialect: Dialect, key: Secret | None
    ) -> None:
        self.model = model
        self.dialect = dialect
        self.key = key
        self.shows_tools = True
        self._connections = connections
        self._address = address
        self._routes: dict[str, tuple[Endpoint, str]] = {}  # by path, with the part of the head that never changes
        self._takes_stream_options: dict[str, bool] = {}  # by path, once a request has shown which
        self._may_refuse_priorities = bool(dialect.priorities)

    def drops_priorities(self, error: UpstreamError) -> bool:
        """Whether a request failed for its priority, in which case no more are sent.

        Older vLLM and SGLang refuse one unless they were started to use it. A complaint may quote the caller's own
        words, so none is believed once a request with a priority has been served.
        """
        if not (self._may_refuse_priorities and "priority" in error.detail.lower()):
            return False
        if self.dialect.priorities:
            self.dialect = replace(self.dialect, priorities=())
            log.warning("priorities will not be sent for model %s, since it refused one", self.model)
        return True

    def note_served(self) -> None:
        """Of a request that was sent with a priority, if any are."""
        self._may_refuse_priorities &= not self.dialect.priorities

    async def get(self, path: str, timeout_s: float) -> bytes:
        key = self.key  # a reload may replace it before the server has quoted it back
        try:
            async with asyncio.timeout(timeout_s):
                with await self._send(path, None, {}, key) as reply:
                    return await _read_up_to(reply, _MAX_PAGE_BYTES)
        except (UpstreamError, OSError) as error:
            raise _worded(error, key, timeout_s) from None

    async def generate(self, request: UpstreamRequest, on_data: Callable[[], None]) -> None:
        """Feeds the request's parser, and calls `on_data` after each read."""
        if not self.shows_tools and offered_tools(request.prompt_input):
            request.ignored.append("tools")
        parser, key = request.parser, self.key

        def read(data: bytes) -> bool:
            parser.feed(data) if data else parser.end()
            if parser.is_behind:
                return True
            on_data()
            return parser.is_over

        try:
            with await self._open_stream(request, key) as reply:
                if self.dialect.is_kvgate and (names := reply.headers.get(b"x-kvgate-ignored")):
                    request.ignored.extend(map(unquote, names.strip().split(b",")))
                while not parser.is_over:
                    try:
                        await reply.relay(read)
                    except ConnectionError:
                        if parser.finish_reason is None:
                            raise
                        read(b"")  # only the usage is lost
                    if parser.is_behind:
                        await parser.catch_up()
                        on_data()
                if not reply.is_whole:  # a connection can be used again only if its reply is read to the end
                    with suppress(OSError):
                        async with asyncio.timeout(_TRAILER_TIMEOUT_S):
                            await reply.relay(bool)
        except (UpstreamError, OSError) as error:
            raise _worded(error, key) from None

    async def post(
        self, path: str, body: bytes, headers: dict[str, str], on_data: Callable[[bytes], None], end: Callable[[], T]
    ) -> T:
        """For a reply that is no stream. `on_data` gets its bytes as they come, and `end` gives the result."""
        key = self.key
        try:
            with await self._send(path, body, headers, key) as reply:
                await reply.relay(lambda data: on_data(data) if data else None)
            return end()
        except (UpstreamError, OSError) as error:
            raise _worded(error, key) from None

    async def _open_stream(self, request: UpstreamRequest, key: Secret | None) -> UpstreamConnection:
        """The first request that is served settles it, so no caller can talk the gateway out of asking for usage."""
        takes = self._takes_stream_options.get(path := request.path)
        if takes is not False:
            try:
                response = await self._post(request, self.dialect, key)
            except UpstreamError as error:
                if takes or error.fault is not FailureKind.REQUEST or not _STREAM_OPTIONS.search(error.detail):
                    raise
            else:
                self._takes_stream_options[path] = True
                return response
        response = await self._post(replace(request, states_stream_options=False), self.dialect, key)
        self._takes_stream_options.setdefault(path, False)
        return response

    async def _post(self, request: UpstreamRequest, dialect: Dialect, key: Secret | None) -> UpstreamConnection:
        """A new spelling is kept only once it has worked, since a complaint may quote the caller's own words."""
        body = body_of(request, self.model, dialect)
        try:
            return await self._send(request.path, body, request.headers, key, is_last=dialect.hangs_up)
        except UpstreamError as error:
            # If the limit does not fit the server's window, the end of that window is a stricter one.
            if error.is_overflow and request.may_lift_limit and request.states_limit and not dialect.is_hosted:
                return await self._post(replace(request, states_limit=False), dialect, key)
            is_of_a_chat = error.fault is FailureKind.REQUEST and isinstance(request.prompt_input, Chat)
            if not (is_of_a_chat and (respelled := dialect.respelled(error.detail))):
                raise
        before = self.dialect
        response = await self._post(request, respelled, key)
        if self.dialect is before:  # else a further spelling has been kept
            self.dialect = respelled
        return response

    async def _send(
        self, path: str, body: bytes | None, headers: Mapping[str, str], key: Secret | None, *, is_last: bool = False
    ) -> UpstreamConnection:
        endpoint, fixed = self._routes.get(path) or self._routes.setdefault(path, _route(self._address, path))
        head = f"GET {fixed}" if body is None else f"POST {fixed}Content-Length: {len(body)}\r\n"
        for name, value in headers.items():
            assert value.isprintable()  # a line break would begin another header
            head += f"{name}: {value}\r\n"
        if key is not None:
            head += f"Authorization: Bearer {key.reveal()}\r\n"
        head += "Connection: close\r\n\r\n" if is_last else "\r\n"
        reply = await self._connections.request(endpoint, head.encode(), body or b"", is_last=is_last)
        if reply.status == 200:
            return reply
        with reply:
            said = {name.decode("latin-1"): value.decode("latin-1").strip() for name, value in reply.headers.items()}
            raise error_of_reply(reply.status, await _read_up_to(reply, _MAX_ERROR_BYTES), said)


def _route(address: Address, path: str) -> tuple[Endpoint, str]:
    """A path that starts with a slash is beside /v1, and any other is under it."""
    url = URL((address.url.removesuffix("/v1") if path.startswith("/") else f"{address.url}/") + path)
    named = URL(f"//{address.authority}") if address.authority else url
    tls_name = (named.raw_host or "").rstrip(".") if url.scheme == "https" else None
    start = f"{url.raw_path_qs} HTTP/1.1\r\nHost: {address.authority or url.host_port_subcomponent}\r\n"
    return Endpoint(url.raw_host or "", url.port or 0, tls_name), start + _COMMON_HEADERS


def _worded(error: UpstreamError | OSError, key: Secret | None, timeout_s: float = 0.0) -> UpstreamError:
    if isinstance(error, TimeoutError):
        error = UpstreamError(FailureKind.BROKEN, "it did not answer in time", timeout_s=timeout_s)
    elif isinstance(error, OSError):
        error = UpstreamError(FailureKind.BROKEN, "its connection broke", str(error))
    error.hide(key.reveal() if key else "")
    return error


async def _read_up_to(reply: UpstreamConnection, limit: int) -> bytes:
    body = bytearray()

    def read(data: bytes) -> bool:
        body.extend(data)
        return len(body) >= limit

    await reply.relay(read)
    return bytes(body[:limit])
