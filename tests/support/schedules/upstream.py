"""A hosted API's servers, in place of a pool of connections. They misbehave, go away and come back."""

import asyncio
import json
from contextlib import nullcontext

from kvgate.gateway.backends.upstream.errors import FailureKind, UpstreamError
from support.runner import expected_output
from support.scripted import event, token

_GAP_S = 0.02
_OWN_LIMIT = 48  # over any class's


class Servers(nullcontext):
    def __init__(self, world):
        super().__init__(self)
        self.away = set()  # hosts
        self.open_replies = 0
        self.world = world

    async def request(self, endpoint, head, body, **_):
        rng, seen = self.world.rng, self.world.seen
        await asyncio.sleep(self.world.loop.lag_s())
        if endpoint.host in self.away:
            raise UpstreamError(FailureKind.UNREACHABLE, "it cannot be reached")
        if head.startswith(b"GET "):
            return _Reply(self, endpoint.host, 200, [])
        pieces = _pieces(json.loads(body))
        if self.world.is_stormy and rng.random() < 0.25:
            seen["upstream faults"] += 1
            if status := rng.choice((400, 429, 500, None, None)):
                return _Reply(self, endpoint.host, status, [])
            pieces[rng.randrange(len(pieces) - 2) :] = [rng.choice((b"", b"data: {\n\n", None))]
        return _Reply(self, endpoint.host, 200, pieces)


def _pieces(body):
    prompt = body.get("prompt") or body["messages"][-1]["content"]
    count = body.get("max_tokens") or body.get("max_completion_tokens") or _OWN_LIMIT
    text = bytes(expected_output(prompt.encode(), count)).decode()
    ends = [text.index(stop) for stop in body.get("stop", ()) if stop in text]
    text = text[: min(ends, default=count)]
    usage = event(choices=[], usage={"completion_tokens": len(text) + bool(ends)})
    pieces = [token(text[at : at + 4]) for at in range(0, len(text), 4)]
    return [*pieces, token("", "stop" if ends else "length"), usage, b"data: [DONE]\n\n"]


class _Reply:
    """A piece that is None never comes."""

    def __init__(self, servers, host, status, pieces):
        self.status, self.headers, self.is_whole = status, {b"retry-after-ms": b"100"}, True
        self._servers, self._host, self._pieces = servers, host, pieces

    def __enter__(self):
        self._servers.open_replies += 1
        return self

    def __exit__(self, *_):
        self._servers.open_replies -= 1

    async def relay(self, reader):
        while self._pieces:
            await asyncio.sleep(_GAP_S)
            if self._host in self._servers.away:
                raise ConnectionResetError
            piece = self._pieces.pop(0)
            if reader(await asyncio.Future() if piece is None else piece):
                return
        reader(b"")
