"""HTTP to one server. Every way in which it can fail is an UpstreamError, and every exit closes the request."""

import asyncio
import errno
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar
from urllib.parse import unquote

import aiohttp
from yarl import URL

from kvgate.gateway.backends.upstream.dialects import Dialect
from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError, error_of_reply
from kvgate.gateway.backends.upstream.request import UpstreamRequest, body_of
from kvgate.gateway.config.secret import Secret
from kvgate.gateway.generation import Chat, offered_tools

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 3.0
_KEEP_ALIVE_S = 3.0  # under the 5 s of uvicorn and llama.cpp, so that it is never they who close on our request
_TRAILER_TIMEOUT_S = 1.0
_MAX_ERROR_BYTES = 16 << 10
_MAX_PAGE_BYTES = 16 << 20
_STREAM_OPTIONS = re.compile("stream_options|include_usage|continuous_usage_stats")
_NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Address:
    """A replica's URL."""

    url: str  # the base, as an OpenAI client is given it
    authority: str | None = None  # the name and port behind it, where `url` has one of that name's addresses


def open_session() -> aiohttp.ClientSession:
    """Admission bounds the requests in flight, so the connections need no bound of their own."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )


class UpstreamClient:
    """The HTTP client of one replica."""

    def __init__(
        self, session: aiohttp.ClientSession, address: Address, model: str, dialect: Dialect, key: Secret | None
    ) -> None:
        self.model = model
        self.dialect = dialect
        self.key = key
        self.shows_tools = True
        self._session = session
        self._base = address.url
        self._urls: dict[str, URL] = {}
        self._headers = {"User-Agent": "kvgate", "Accept-Encoding": "identity", "Content-Type": "application/json"}
        self._takes_stream_options: dict[str, bool] = {}  # by path, once a request has shown which
        self._may_refuse_priorities = bool(dialect.priorities)
        self._tls_name = None
        if address.authority:
            self._headers["Host"] = address.authority
            self._tls_name = URL(f"//{address.authority}").host if address.url.startswith("https:") else None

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
            async with asyncio.timeout(timeout_s), await self._send("GET", path, None, {}, key) as response:
                return await _read_up_to(response, _MAX_PAGE_BYTES)
        except (UpstreamError, *_NETWORK_ERRORS) as error:
            raise _worded(error, key, timeout_s) from None

    async def generate(self, request: UpstreamRequest, on_data: Callable[[], None]) -> None:
        """Feeds the request's parser, and calls `on_data` after each read."""
        if not self.shows_tools and offered_tools(request.prompt_input):
            request.ignored.append("tools")
        parser, key = request.parser, self.key
        try:
            async with await self._open_stream(request, key) as response:
                if self.dialect.is_kvgate and (names := response.headers.get("x-kvgate-ignored")):
                    request.ignored.extend(map(unquote, names.split(",")))
                content = response.content
                while not parser.is_over:
                    try:
                        data = await content.readany()
                    except _NETWORK_ERRORS:
                        if parser.finish_reason is None:
                            raise
                        data = b""  # only the usage is lost
                    parser.feed(data) if data else parser.end()
                    if parser.is_behind:
                        await parser.catch_up()
                    on_data()
                if not content.is_eof():  # a connection can be used again only if its reply is read to the end
                    with suppress(*_NETWORK_ERRORS):
                        async with asyncio.timeout(_TRAILER_TIMEOUT_S):
                            await content.readany()
        except (UpstreamError, *_NETWORK_ERRORS) as error:
            raise _worded(error, key) from None

    async def post(
        self, path: str, body: bytes, headers: dict[str, str], on_data: Callable[[bytes], None], end: Callable[[], T]
    ) -> T:
        """For a reply that is no stream. `on_data` gets its bytes as they come, and `end` gives the result."""
        key, payload = self.key, aiohttp.BytesPayload(body, content_type="application/json")
        try:
            async with await self._send("POST", path, payload, headers, key) as response:
                while data := await response.content.readany():
                    on_data(data)
            return end()
        except (UpstreamError, *_NETWORK_ERRORS) as error:
            raise _worded(error, key) from None

    async def _open_stream(self, request: UpstreamRequest, key: Secret | None) -> aiohttp.ClientResponse:
        """The first request that is served settles it, so no caller can talk the gateway out of asking for usage."""
        takes = self._takes_stream_options.get(request.path)
        if takes is not False:
            try:
                response = await self._post(request, self.dialect, key)
            except UpstreamError as error:
                if takes or error.fault is not FailureKind.REQUEST or not _STREAM_OPTIONS.search(error.detail):
                    raise
            else:
                self._takes_stream_options[request.path] = True
                return response
        response = await self._post(replace(request, states_stream_options=False), self.dialect, key)
        self._takes_stream_options.setdefault(request.path, False)
        return response

    async def _post(self, request: UpstreamRequest, dialect: Dialect, key: Secret | None) -> aiohttp.ClientResponse:
        """A new spelling is kept only once it has worked, since a complaint may quote the caller's own words."""
        body = aiohttp.BytesPayload(body_of(request, self.model, dialect), content_type="application/json")
        headers = dict(request.headers) | ({"Connection": "close"} if dialect.hangs_up else {})
        try:
            return await self._send("POST", request.path, body, headers, key)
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
        self, method: str, path: str, body: aiohttp.Payload | None, headers: dict[str, str], key: Secret | None
    ) -> aiohttp.ClientResponse:
        if path not in self._urls:
            root = self._base.removesuffix("/v1") if path.startswith("/") else f"{self._base}/"
            self._urls[path] = URL(root + path)
        headers |= self._headers
        if key is not None:
            headers["Authorization"] = f"Bearer {key.reveal()}"
        response = await self._session.request(
            method, self._urls[path], data=body, headers=headers, allow_redirects=False, server_hostname=self._tls_name
        )
        if response.status == 200:
            return response
        async with response:
            raise error_of_reply(response.status, await _read_up_to(response, _MAX_ERROR_BYTES), response.headers)


def _worded(error: Exception, key: Secret | None, timeout_s: float = 0.0) -> UpstreamError:
    """aiohttp's own errors print a request's headers, the key among them."""
    if isinstance(error, aiohttp.ClientSSLError):
        error = UpstreamError(FailureKind.UNREACHABLE, "it cannot be reached", f"TLS failed: {error.__cause__}")
    elif isinstance(error, aiohttp.ClientConnectorError) and error.errno in (errno.EMFILE, errno.ENFILE):
        error = UpstreamError(FailureKind.GATEWAY, "kvgate has too many open files to call it")
    elif isinstance(error, aiohttp.ClientConnectorError):
        detail = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error.strerror)
        error = UpstreamError(FailureKind.UNREACHABLE, "it cannot be reached", detail)
    elif isinstance(error, aiohttp.ConnectionTimeoutError):
        detail = f"no answer in {CONNECT_TIMEOUT_S:g} s"
        error = UpstreamError(FailureKind.UNREACHABLE, "it cannot be reached", detail, timeout_s=CONNECT_TIMEOUT_S)
    elif isinstance(error, TimeoutError):
        error = UpstreamError(FailureKind.BROKEN, "it did not answer in time", timeout_s=timeout_s)
    elif not isinstance(error, UpstreamError):
        error = UpstreamError(FailureKind.BROKEN, "its connection broke", type(error).__name__)
    error.hide(key.reveal() if key else "")
    return error


async def _read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    body = bytearray()
    while len(body) < limit and (data := await response.content.read(limit - len(body))):
        body += data
    return bytes(body)
