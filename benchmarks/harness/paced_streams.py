"""Many streams held open through a gateway, and what they cost it."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import psutil

_OPENING_AT_ONCE = 32
_FIRST_BYTE_TIMEOUT_S = 120


class Stream(asyncio.Protocol):
    """A reader that only counts, since it shares the cores with the gateway."""

    def __init__(self, request: bytes, token: bytes) -> None:
        self.tokens = self.events = 0
        self.first = asyncio.get_running_loop().create_future()
        self._request, self._token = request, token

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self.tokens += data.count(self._token)
        self.events += data.count(b"data: ")
        if not self.first.done():
            self.first.set_result(data)


def cpu_s(process: psutil.Process) -> float:
    """Of all its threads, in the kernel too, and of none of its children."""
    return sum(process.cpu_times()[:2])


@asynccontextmanager
async def streaming(
    port: int, path: str, fields: Mapping[str, Any], key: str, count: int, token: str
) -> AsyncIterator[list[Stream]]:
    """Enters once each has begun. `token` is the text by which tokens are counted."""
    body = json.dumps({**fields, "stream": True})
    head = f"Host: 127.0.0.1\r\nAuthorization: Bearer {key}\r\nContent-Type: application/json"
    request = f"POST {path} HTTP/1.1\r\n{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    loop, streams = asyncio.get_running_loop(), []
    try:
        while len(streams) < count:
            for _ in range(min(_OPENING_AT_ONCE, count - len(streams))):
                streams.append(Stream(request, token.encode()))
                await loop.create_connection(lambda: streams[-1], "127.0.0.1", port)
            for stream in streams[-_OPENING_AT_ONCE:]:
                if not (first := await asyncio.wait_for(stream.first, _FIRST_BYTE_TIMEOUT_S)).startswith(
                    b"HTTP/1.1 200"
                ):
                    raise SystemExit(f"a stream failed: {first[:1000]!r}")
        yield streams
    finally:
        for stream in streams:
            stream.transport.close()


async def relayed(streams: list[Stream], gateway: psutil.Process, seconds: float) -> tuple[int, int, float]:
    """The tokens and the events that come in this time, and the gateway's CPU seconds."""

    def so_far() -> tuple[int, int, float]:
        return sum(each.tokens for each in streams), sum(each.events for each in streams), cpu_s(gateway)

    before = so_far()
    await asyncio.sleep(seconds)
    return tuple(after - then for after, then in zip(so_far(), before, strict=True))
